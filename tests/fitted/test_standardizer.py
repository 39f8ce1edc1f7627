import numpy as np
import pytest
import torch
from helpers import loader

import packhorse as ph


def test_a_number_too_large_for_a_float_is_refused():
    with pytest.raises(ph.PipelineError, match="finite mean"):
        ph.Standardizer({"x": 10**400}, {"x": 1})


def test_it_is_fitted_on_one_split_saved_and_applied_to_another(tmp_path):
    rng = np.random.default_rng(0)
    x, v = 1e9 + rng.normal(size=40_000), rng.normal(5, 3, (40_000, 2))
    parts = ph.from_dict({"x": x, "v": v, "same": np.full(40_000, 0.1)}).split(
        {"train": 0.9, "val": 0.1}
    )
    ph.Standardizer.fit(parts["train"], ["x", "v", "same"]).save(tmp_path / "s.json")
    scaler = ph.Standardizer.load(tmp_path / "s.json")
    batch = loader(parts["val"].apply(scaler).batch(4000))[0]
    for name in "xv":
        train, val = parts["train"][name], parts["val"][name]
        np.testing.assert_allclose(batch[name], (val - train.mean(0)) / train.std(0), atol=1e-5)
        assert batch[name].dtype == np.float32
    assert np.abs(batch["same"]).max() < 1e-9
    back = scaler.inverse("v", torch.from_numpy(batch["v"]))
    np.testing.assert_allclose(back, parts["val"]["v"], atol=1e-5)


def test_missing_values_are_passed_over_and_can_be_filled_with_the_mean():
    data = ph.from_dict({"x": [1, None, 3]})
    assert data.apply(ph.Standardizer.fit(data, "x")).fill_missing(0)["x"].tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("values", "message"),
    [(["a"], "expected numbers"), ([1.0, np.inf], "Row 1.*finite"), ([None], "only missing")],
)
def test_what_has_no_mean_is_refused(values, message):
    with pytest.raises(ph.DataError, match=message):
        ph.Standardizer.fit(ph.from_dict({"x": values}), "x")
