"""An argument from another library, or with another meaning here, gets an error that teaches."""

import inspect

import pytest
from helpers import loader, photos
from scan_files import pairs

import packhorse as ph

TABLE = ph.from_dict({"x": [1.0, 2.0], "y": [0, 1]})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ph.Loader(TABLE, batch_size=2),
            "ph.Loader has no argument batch_size=. The data says what the batches are, as in "
            "ph.Loader(data.shuffle(seed=0).batch(32)).",
        ),
        (lambda: ph.Loader(TABLE, 2), "ph.Loader takes the data, and all else by name. The data"),
        (lambda: ph.Loader(TABLE, num_workers=2), "has no argument num_workers=. Write workers=."),
        (lambda: TABLE.batch(batch_size=2), ".batch() has no argument batch_size=. Write size=."),
        (lambda: TABLE.batch(2, label="y"), "Did you mean labels=?"),
        (lambda: TABLE.stream().shuffle(buffer_size=9), "Write buffer=."),
        (lambda: TABLE.take(1, colour=2), "has no argument colour=. Its arguments are: n."),
        (
            lambda: TABLE.take(),
            ".take() missing 1 required positional argument: 'n'. Its arguments",
        ),
    ],
)
def test_a_call_that_does_not_fit_says_what_would(call, message):
    with pytest.raises(TypeError) as caught:
        call()
    assert message in str(caught.value)


def test_a_type_error_of_the_users_code_and_the_signatures_stay_as_they_are():
    with pytest.raises(TypeError, match=r"^unsupported operand"):
        TABLE.filter(lambda row: row["x"] + None, workers=0)
    assert list(inspect.signature(TABLE.take).parameters) == ["n"]
    assert "workers" in inspect.signature(ph.Loader).parameters


def test_fit_says_its_name_for_the_other_kind_of_picture(tmp_path):
    folder, scans = photos(tmp_path / "photos", {"a": 1, "b": 1}), pairs(tmp_path)[0]
    with pytest.raises(ph.PipelineError, match='"stretch" changes its shape as "resize" does'):
        ph.read(folder, size=4, fit="resize")
    with pytest.raises(ph.PipelineError, match='"resize" scales it, as "stretch" does'):
        scans.slices(size=4, fit="stretch")
    assert ph.read(folder, size=4, fit="stretch")[0]["image"].size == (4, 4)
    assert scans.slices(size=4, fit="resize")[0]["image"].shape == (1, 4, 4)


def test_labels_says_what_it_means_where_it_stands(tmp_path):
    paths = {"image": [tmp_path / "ct_0.nii.gz"], "y": [1]}
    pairs(tmp_path)
    for labels in ("y", True):
        with pytest.raises(ph.PackhorseError, match=r"pass its column as labels= to \.batch"):
            ph.volumes(paths, labels=labels)
    assert loader(ph.volumes(paths).batch(1, labels="y"))[0]["labels"].tolist() == [1]
    with pytest.raises(ph.PipelineError, match=r"pass labels= to \.batch"):
        ph.read(photos(tmp_path / "photos", {"a": 1}), labels="label")
    for labels in (True, ["y"]):
        with pytest.raises(ph.PackhorseError, match="makes that column the labels"):
            TABLE.batch(2, labels=labels)
