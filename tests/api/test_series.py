"""A Series of pandas is paired with rows by position only if its index allows that."""

import numpy as np
import pytest

import packhorse as ph

pd = pytest.importorskip("pandas")
HALVES = {"a": 0.5, "b": 0.5}
FRAME = pd.DataFrame({"n": range(12), "y": [1, 2, 3] * 4})
USES = {
    "stratify": lambda data, y: data.split(HALVES, stratify=y)["a"]["n"],
    "group": lambda data, y: data.split(HALVES, group=y)["a"]["n"],
    "folds": lambda data, y: data.folds(2, group=y)[0]["val"]["n"],
    "order": lambda data, y: data.split(HALVES, order=y)["a"]["n"],
    "weights": lambda data, y: data.sample(weights=y).probabilities,
    "balance": lambda data, y: data.sample(balance=y).probabilities,
    "lengths": lambda data, y: [len(data.bucket(max_tokens=4, lengths=y))],
    "add_column": lambda data, y: data.add_column("z", y)["z"],
    "mask": lambda data, y: data.select(y > 1)["n"],
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_series_of_other_rows_is_refused(use):
    by_y = FRAME.sort_values("y")
    for data, series in [
        (ph.from_dict(FRAME), by_y.y),
        (ph.from_dict(by_y), FRAME.y),
        (ph.from_dict(FRAME).sort("y"), FRAME.y),
        (ph.from_dict(FRAME[:6]), FRAME.y[6:].iloc[::-1]),
        (ph.from_dict(FRAME).skip(6), FRAME.y[::2]),
        (ph.from_dict(FRAME[::2]), FRAME.y[1::2]),
    ]:
        with pytest.raises(ph.PipelineError, match=r"pandas Series.*to_numpy"):
            use(data, series)
        use(data, series.to_numpy())


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_frame_goes_with_its_own_series(use):
    some, by_y = FRAME[FRAME.n % 4 > 0], FRAME.sort_values("y", kind="stable")
    for data, series in [
        (ph.from_dict(some), some.y),
        (ph.from_dict(some).cache(), some.y),
        (ph.from_dict(some), some.y.reset_index(drop=True)),
        (ph.from_dict(some.to_dict("list")), some.y),
        (ph.from_dict(by_y), by_y.y),
        (ph.from_dict(dict(by_y)), by_y.y),
        (ph.from_dict(FRAME).sort("y"), by_y.y),
        (ph.from_dict(FRAME).select(FRAME.n % 4 > 0), some.y),
    ]:
        assert list(use(data, series)) == list(use(data, np.array(data["y"])))


def test_columns_that_are_series_must_be_in_one_order():
    by_y = FRAME.sort_values("y")
    for n, y in [(FRAME.n, by_y.y), (by_y.n, FRAME.y)]:
        with pytest.raises(ph.PipelineError, match='Column "y" is a pandas Series'):
            ph.from_dict({"n": n, "y": y})
        with pytest.raises(ph.PipelineError, match='Column "y" is a pandas Series'):
            ph.volumes({"n": n, "y": y}, load=lambda _: np.ones((2, 2, 2)))


@pytest.mark.parametrize(
    "arguments",
    [
        lambda other: (FRAME.n, {"ids": "case " + other.n.astype(str)}),
        lambda other: (FRAME.n, {"columns": {"y": other.y}}),
        lambda other: ({"image": FRAME.n}, {"columns": other[["y"]]}),
        lambda other: (range(12), {"ids": "case " + FRAME.n.astype(str), "columns": other[["y"]]}),
    ],
)
def test_scans_and_their_ids_and_columns_must_be_in_one_order(arguments):
    def opened(other):
        keys, more = arguments(other)
        return ph.volumes(keys, load=lambda _: np.ones((2, 2, 2)), **more)

    assert len(opened(FRAME)) == 12
    with pytest.raises(ph.PipelineError, match="is a pandas Series"):
        opened(FRAME.sort_values("y"))
