import numpy as np
import pytest
from helpers import loader

import packhorse as ph


def topics(*names):
    return ph.from_dict({"text": ["x"] * len(names), "topic": list(names)})


def test_a_folder_s_name_that_is_not_utf_8_is_saved_as_it_is(tmp_path):
    ph.Classes(["caf\udce9", "é"]).save(tmp_path / "c.json")
    assert ph.Classes.load(tmp_path / "c.json").names == ["caf\udce9", "é"]


def test_a_raised_limit_of_size_takes_no_memory(tmp_path, monkeypatch):
    ph.Classes(["a"]).save(tmp_path / "c.json")
    monkeypatch.setenv("PACKHORSE_MAX_INDEX_BYTES", str(2**62))
    assert ph.Classes.load(tmp_path / "c.json").names == ["a"]


def test_classes_are_fitted_on_one_split_saved_and_applied_to_another(tmp_path):
    ph.Classes.fit(topics("sport", "art", "news"), "topic").save(tmp_path / "c.json")
    classes = ph.Classes.load(tmp_path / "c.json")
    assert (classes.names, classes.index("news"), classes[2]) == (
        ["art", "news", "sport"],
        1,
        "sport",
    )
    val = topics("sport", "news").apply(classes)
    kept = val.tokenize("bytes").rename_columns({"topic": "y"}).save(tmp_path / "store")
    assert (kept["y"].tolist(), kept.classes.names) == ([2, 1], classes.names)
    with pytest.raises(ph.DataError, match='Row 1, column "topic": expected one of .*found "law"'):
        topics("art", "law").apply(classes)[1]


def test_numbers_are_classes_too():
    wine = ph.from_dict({"quality": [10, 3, 9]})
    assert wine.apply(ph.Classes.fit(wine, "quality"))["quality"].tolist() == [2, 0, 1]


def test_names_as_labels_have_the_same_ids_in_every_part():
    data = topics("a", "b", "c", "c")
    batch = loader(data.skip(2).tokenize("bytes").batch(2, labels="topic"))[0]
    np.testing.assert_array_equal(batch["labels"], np.array([2, 2]), strict=True)
    assert list(batch) == ["input_ids", "attention_mask", "labels"]


def test_files_whose_classes_would_get_other_ids_are_noticed():
    train = topics("law", "pets", "war").batch(2, labels="topic")
    with pytest.warns(ph.PackhorseWarning, match=r'id 1 is "war" here, and "pets" .*ph\.Classes'):
        topics("law", "war").batch(2, labels="topic")
    assert len(train.classes) == 3


@pytest.mark.parametrize("twin", ["Cafe\u0301", "café", "Café "])
def test_two_spellings_of_a_class_warn(twin):
    with pytest.warns(ph.PackhorseWarning, match="are two classes"):
        ph.Classes.fit(topics("Café", twin), "topic")


def test_fitting_on_held_out_data_warns():
    test = ph.from_dict({"text": ["a a"] * 4, "x": range(4)}).split({"train": 0.5, "test": 0.5})[
        "test"
    ]
    for kind, column in ((ph.Vocab, "text"), (ph.Classes, "text"), (ph.Standardizer, "x")):
        with pytest.warns(ph.PackhorseWarning, match='is given the split "test"'):
            kind.fit(test, column)


def test_names_that_are_changed_after_a_split_are_numbered_as_they_are_then():
    data = topics("A", "B", "A", "C")
    lower = [
        part.map(lambda row: {"topic": row["topic"].lower()})
        for part in (data.take(2), data.skip(2))
    ]
    first = lower[0].batch(2, labels="topic")
    with pytest.warns(ph.PackhorseWarning, match='id 1 is "c" here, and "b"'):
        lower[1].batch(2, labels="topic")
    assert first.classes.names == ["a", "b"]


def test_an_empty_cell_is_no_class():
    with pytest.raises(ph.DataError, match=r'Row 1, column "topic".*missing value'):
        topics("a", "").batch(2, labels="topic")
    assert topics("a", "").drop_missing()["topic"] == ["a"]
    assert topics("a", "").fill_missing("b")["topic"] == ["a", "b"]
    with pytest.warns(ph.PackhorseWarning, match=r'"NA" is taken for a class.*missing='):
        ph.Classes.fit(topics("a", "NA"), "topic")
