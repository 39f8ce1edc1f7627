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


def test_files_whose_classes_would_get_other_ids_are_refused():
    train = topics("law", "pets", "war").batch(2, labels="topic")
    with pytest.raises(ph.DataError, match=r'id 1 is "war" here, and "pets" .*ph\.Classes'):
        topics("law", "war").batch(2, labels="topic")
    assert len(train.classes) == 3


@pytest.mark.parametrize("twin", ["Cafe\u0301", "café", "Café "])
def test_two_spellings_of_a_class_are_refused(twin):
    data = topics("Café", twin)
    for number in (lambda: ph.Classes.fit(data, "topic"), lambda: data.batch(2, labels="topic")):
        with pytest.raises(ph.DataError, match=r"differ only in.*\.map\(\).*ph\.Classes"):
            number()
    mended = data.take(2).map(lambda row: {"topic": "Café"})
    assert len(set(loader(mended.batch(2, labels="topic"))[0]["labels"])) == 1
    assert data.apply(ph.Classes(["Café", twin], "topic"))["topic"].tolist() == [0, 1]


def test_fitting_on_held_out_data_is_refused():
    data = ph.from_dict({"text": ["a a"] * 4, "x": range(4)})
    train, test = data.split({"train": 0.5, "test": 0.5}).values()
    for kind, column in ((ph.Vocab, "text"), (ph.Standardizer, "x")):
        with pytest.raises(ph.PipelineError, match='is given the split "test"'):
            kind.fit(test, column)
        kind.fit(train, column)
    assert ph.Classes.fit(test, "text").names == ["a a"]
    part = data.split({"train": 0.5, "test": 0.5}, group=[1, 1, 0, 0])
    lacking = next(name for name, each in part.items() if each["x"][0] == 2)
    names = ["test" if name == lacking else "train" for name in part]
    test = data.split(dict.fromkeys(names, 0.5), group=[1, 1, 0, 0])["test"]
    with pytest.raises(ph.DataError, match="id 0 is 2 here, and 0 in the data that was split"):
        ph.Classes.fit(test, "x")


def test_names_that_are_changed_after_a_split_are_numbered_as_they_are_then():
    data = topics("A", "B", "A", "C")
    lower = [
        part.map(lambda row: {"topic": row["topic"].lower()})
        for part in (data.take(2), data.skip(2))
    ]
    first = lower[0].batch(2, labels="topic")
    with pytest.raises(ph.DataError, match='id 1 is "c" here, and "b"'):
        lower[1].batch(2, labels="topic")
    assert first.classes.names == ["a", "b"]


def test_an_empty_cell_is_no_class():
    with pytest.raises(ph.DataError, match=r'Row 1, column "topic".*missing value'):
        topics("a", "").batch(2, labels="topic")
    assert topics("a", "").drop_missing()["topic"] == ["a"]
    assert topics("a", "").fill_missing("b")["topic"] == ["a", "b"]


def test_a_class_that_may_mark_a_missing_value_is_refused(tmp_path):
    (path := tmp_path / "a.csv").write_text("x,topic\n1,a\n2,NA\n")
    with pytest.raises(ph.DataError, match=r'line 3.*"NA" may mark.*missing=.*ph\.Classes'):
        ph.Classes.fit(ph.read(path), "topic")
    assert ph.Classes.fit(ph.read(path, missing=["NA"]).drop_missing(), "topic").names == ["a"]
    assert ph.read(path).apply(ph.Classes(["a", "NA"], "topic"))["topic"].tolist() == [0, 1]
