"""Joins, new columns, sorting and masks give each row the values that pandas gives it."""

import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from helpers import loader, photos
from PIL import Image
from scan_files import made, pairs

import packhorse as ph

pd = pytest.importorskip("pandas")


def frames(seed=0):
    random = np.random.default_rng(seed)
    left = pd.DataFrame({"id": random.integers(0, 30, 80), "site": random.choice(["a", "b"], 80)})
    right = pd.DataFrame({"id": np.repeat(np.arange(30), 2), "site": ["a", "b"] * 30})
    return left, right.assign(y=np.arange(60) * 3).sample(frac=1, random_state=seed)


def csv(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize("form", ["frame", "arrow", "dict", "dataset", "shuffled", "path"])
def test_a_join_equals_that_of_pandas_whatever_the_table_is(form, tmp_path):
    left, right = frames()
    right.to_csv(tmp_path / "t.csv", index=False)
    table = {
        "frame": right,
        "arrow": pa.Table.from_pandas(right, preserve_index=False),
        "dict": right.to_dict("list"),
        "dataset": ph.from_dict(right),
        "shuffled": ph.from_dict(right).shuffle(3),
        "path": tmp_path / "t.csv",
    }[form]
    joined = ph.from_dict(left).join(table, on=["id", "site"])
    assert list(joined) == left.merge(right, "left", ["id", "site"]).to_dict("records")


@pytest.mark.parametrize("repeated", ["first", "last"])
def test_missing_and_repeated_keys_do_as_they_are_told(repeated):
    left, right = frames(1)
    right = right[right.id % 4 > 0]
    one = right.drop_duplicates("id", keep=repeated)[["id", "y"]]
    options = {"on": "id", "columns": "y", "repeated": repeated}
    dropped = ph.from_dict(left).join(right, missing="drop", **options)
    assert list(dropped) == left.merge(one, "left", "id").dropna().to_dict("records")
    kept = ph.from_dict(left).join(right, missing="keep", **options)
    assert kept["y"] == [None if y != y else y for y in left.merge(one, "left", "id").y]
    with pytest.raises(ph.DataError, match="missing value"):
        list(loader(kept.batch(80)))
    assert next(iter(loader(kept.fill_missing(-1).batch(1))))["y"].dtype == np.int64


def test_a_missing_or_repeated_key_is_an_error_with_its_line(tmp_path):
    data = ph.read(csv(tmp_path / "a.csv", "id,x\nk1,1\nk2,2\n,3\n"))
    with pytest.raises(ph.DataError, match=r'a.csv, line 3, column "id": "k2" is not in.*2 of 3'):
        data.join({"id": ["k1"], "y": [1]}, on="id")
    with pytest.raises(ph.DataError, match=r"a.csv, line 4.*is no key"):
        data.join({"id": ["k1", "k2", None, ""], "y": [1, 2, 3, 4]}, on="id")
    with pytest.raises(ph.DataError, match=r"t.csv, line 4.*twice, first in .*t.csv, line 2"):
        data.join(csv(tmp_path / "t.csv", "id,y\nk1,1\nk2,2\nk1,3\n"), on="id")


def joined(ours, theirs, **options):
    table = {"k": theirs, "y": list(range(len(theirs)))}
    return list(ph.from_dict({"k": ours}).join(table, on="k", **options)["y"])


def test_keys_of_other_types_and_spellings_match_only_where_that_is_certain():
    assert joined([7, 10], ["10", "7"]) == joined([7.0, 10.0], [10, 7]) == [1, 0]
    assert joined(["7", "007"], ["007", "7"]) == [1, 0]
    assert joined([unicodedata.normalize("NFD", "café")], ["cafe", "café"]) == [1]
    assert joined([2**62 + 1], np.array([2**62, 2**62 + 1], np.uint64)) == [1]
    assert joined([pd.Timestamp("2020-01-02").date()], ["2020-01-01", "2020-01-02"]) == [1]
    with pytest.raises(ph.DataError, match="ignore_zeros=True"):
        joined([7], ["007", "7"])
    assert joined([7, 0], ["000", "007"], ignore_zeros=True) == [1, 0]
    with pytest.raises(ph.DataError, match="twice"):
        joined([7], ["007", "7"], ignore_zeros=True)
    for rounded in ([1.5], [2.0**53], np.array([2**24], np.float32)):
        with pytest.raises(ph.DataError, match="is a float"):
            joined(rounded, [1])
    with pytest.raises(ph.DataError, match="of one kind"):
        joined([1, "a"], [1])


@pytest.mark.parametrize("missing", ["drop", "keep"])
def test_rows_are_not_lost_to_a_spelling(missing):
    for ours in ("B7 ", "b7", "012"):
        with pytest.raises(ph.DataError, match=r"It has .*If they are one key"):
            joined(["a", ours], ["a", "B7", "12"], missing=missing)
    with pytest.raises(ph.DataError, match='first key is "x"'):
        joined(["a"], ["x"], missing=missing)
    with pytest.raises(ph.DataError, match="no rows"):
        joined(["a"], [], missing=missing)


def test_paths_match_names_and_stems():
    files = ["cat/a.JPG", "dog/b.v2.nii.gz"]
    for match, theirs in {
        "path": ["C:\\data\\dog\\b.v2.nii.gz", "./cat/a.JPG"],
        "name": ["old/b.v2.nii.gz", "old/a.JPG"],
        "stem": ["b.v2", "a", "b"],
    }.items():
        with pytest.raises(ph.DataError, match=f'pass match="{match}"'):
            joined(files, theirs)
        assert joined(files, theirs, match=match) == [1, 0]
    with pytest.raises(ph.DataError, match="same values"):
        joined(["cat/1.png", "dog/1.png"], [1], match="stem")
    with pytest.raises(ph.DataError, match=r'"val/1.png" is not in'):
        joined(["2.png", "val/1.png"], ["train/1.png", "2.png"], match="path")


def test_only_the_first_key_is_taken_for_a_file():
    data = ph.from_dict({"file": ["a.png"], "day": ["1/2/2020"]})
    table = {"file": ["a", "a"], "day": ["3/4/2020", "1/2/2020"], "y": [0, 1]}
    assert data.join(table, on=["file", "day"], match="stem", repeated="first")[0]["y"] == 1


def test_parts_that_are_joined_after_a_split_number_their_classes_alike():
    table = {"k": range(4), "y": list("abcd")}
    for part in ph.from_dict({"k": range(4)}).split({"train": 0.5, "val": 0.5}).values():
        (batch,) = loader(part.join(table, on="k").batch(2, labels="y"))
        assert list(batch["labels"]) == list(batch["k"])


def test_a_column_is_never_replaced():
    data, table = ph.from_dict({"k": [1], "y": [2]}), {"k": [1], "y": [3], "z": [4]}
    with pytest.raises(ph.PipelineError, match='column "y" already'):
        data.join(table, on="k")
    with pytest.raises(ph.PipelineError, match='column "y" already'):
        data.add_column("y", [1])
    assert data.join(table, on="k", columns={"y": "new"})[0] == {"k": 1, "y": 2, "new": 3}


def test_images_are_joined_by_path_or_class_without_being_decoded(tmp_path, monkeypatch):
    images = ph.read(photos(tmp_path / "p", {"cat": 2, "dog": 2}), size=4)
    table = {"file": [f"p/{c}/{n}.png" for c in ("dog", "cat") for n in (1, 0)], "y": [3, 2, 1, 0]}
    legs = {"label": ["dog", "cat"], "says": ["woof", "mew"]}
    with monkeypatch.context() as patch:
        patch.setattr(type(images._pipeline.source.step), "__call__", None)
        data = images.join(table, on={"image": "file"}, match="path").join(legs, on="label")
        data = data.sort("y", descending=True).select([True, False, True, True])
    for each in (data, data.cache()):
        assert [(r["label"], r["y"], r["says"]) for r in each] == [
            (1, 3, "woof"),
            (0, 1, "mew"),
            (0, 0, "mew"),
        ]
        assert each.origin(0).endswith("dog/1.png")
        assert each[0]["image"].getpixel((0, 0)) == (10, 0, 255)
    assert images.cache().join(legs, on="label")["says"] == ["mew", "mew", "woof", "woof"]
    swapped = ph.from_dict(table).join(images, on={"file": "image"}, match="path")
    assert swapped.classes.names == ["cat", "dog"]
    assert next(iter(loader(swapped.batch(4))))["image"].shape == (4, 3, 4, 4)


def test_joined_paths_begin_at_the_folder_of_their_own_table(tmp_path):
    for folder, red in (("a", 1), ("b", 2)):
        (tmp_path / folder).mkdir()
        Image.new("RGB", (1, 1), (red, 0, 0)).save(tmp_path / folder / "x.png")
    data = ph.read(csv(tmp_path / "a/t.csv", "id,n\n1,2\n"))
    data = data.join(csv(tmp_path / "b/t.csv", "id,image\n1,x.png\n"), on="id")
    assert data.images()[0]["image"].getpixel((0, 0)) == (2, 0, 0)


def test_scans_carry_joined_columns_into_their_pieces(tmp_path):
    scans, arrays = pairs(tmp_path, (2, 3, 1))
    by_id = scans.join({"volume": ["P2", "P0", "P1"], "age": [52, 50, 51]}, on="volume")
    by_file = {"case": ["ct_1", "ct_2", "ct_0"], "age": [51, 52, 50]}
    for data in (by_id, scans.join(by_file, on={"image": "case"}, match="stem")):
        slices = data.sort("age", descending=True).slices()
        assert list(slices["age"]) == list(slices.cache()["age"]) == [52, 51, 51, 51, 50, 50]
        assert (slices[0]["image"][0] == arrays[2][..., 0]).all()
    later = scans.slices().join(by_file, on={"image": "case"}, match="stem")
    assert list(later["age"]) == [50, 50, 51, 51, 51, 52]
    parts = later.split({"train": 0.6, "val": 0.4}, order="age")
    assert set(parts["train"]["volume"]).isdisjoint(parts["val"]["volume"])


def test_patches_of_cached_scans_know_what_was_joined_before_or_after(tmp_path):
    scans = pairs(tmp_path, (2, 3))[0]

    def patches(ages, first):
        table = {"volume": ["P1", "P0"], "age": ages}
        data = (
            scans.join(table, on="volume").cache() if first else scans.cache().join(table, "volume")
        )
        return loader(data.patches(2, count=2).shuffle().batch(4))

    for first in (True, False):
        (batch,) = patches([51, 50], first)
        assert set(zip(batch["volume"], batch["age"], strict=True)) == {("P0", 50), ("P1", 51)}
        with pytest.raises(ph.StateError):
            patches([50, 51], first).load_state_dict(patches([51, 50], first).state_dict())


def test_paths_that_may_name_a_patient_stay_out_of_errors(tmp_path):
    (tmp_path / "Doe").mkdir()
    scans, files = pairs(tmp_path / "Doe", (1, 1))[0], ph.from_dict({"image": ["Doe/ct_0.dcm"]})
    for data in (scans, files):
        for key in ("Doe/ct_0", "Doe/other"):
            with pytest.raises(ph.DataError, match="its path is not in") as error:
                data.join({"image": [key], "y": [1]}, on="image")
            assert "Doe" not in str(error.value)


def test_scans_without_ids_are_not_joined_by_their_positions():
    scans, calls = made([2, 3])
    with pytest.raises(ph.PipelineError, match="only counts the scans"):
        scans.join({"volume": [1, 0], "age": [3, 4]}, on="volume")
    slices = scans.add_column("age", [30, 40]).slices()
    assert slices.column_names
    calls.clear()
    assert (list(slices["age"]), calls) == ([30, 30, 40, 40, 40], [])


def test_tokens_keep_their_lengths_on_either_side():
    texts = ph.from_dict({"id": [1, 2], "text": ["ab", "cde"]}).tokenize("bytes")
    scores = ph.from_dict({"id": [2, 1], "score": [0.5, 1.5]})
    for data in (texts.join(scores, on="id"), scores.join(texts, on="id").sort("id")):
        assert (data.vocab_size, list(data["score"])) == (257, [1.5, 0.5])
        assert list(data.pack(7, method="greedy")[0]["input_ids"]) == [
            97,
            98,
            256,
            99,
            100,
            101,
            256,
        ]


def test_caches_and_states_know_the_joined_values(tmp_path):
    def batches(text):
        table = csv(tmp_path / "t.csv", text)
        return ph.from_dict({"id": [1, 2]}).join(table, on="id")

    first = batches("id,y\n1,5\n2,6\n")
    assert list(first.cache()["y"]) == [5, 6]
    state = loader(first.batch(1)).state_dict()
    for text, wanted in (("id,y\n1,5\n2,7\n", [5, 7]), ("id,y\n2,5\n1,6\n", [6, 5])):
        assert list(batches(text).cache()["y"]) == wanted
        with pytest.raises(ph.StateError):
            loader(batches(text).batch(1)).load_state_dict(state)


def test_a_new_column_stays_with_the_rows_as_they_were_shown():
    data = ph.from_dict({"x": range(20)}).shuffle(1)
    data = data.add_column("twice", data["x"] * 2).select(data["x"] > 3)
    for batch in loader(data.batch(20), epoch=3):
        assert sorted(batch["x"]) == list(range(4, 20))
        assert (batch["twice"] == 2 * batch["x"]).all()


def test_values_that_may_be_for_other_rows_are_refused():
    frame = pd.DataFrame({"x": [3, 1, 2] * 6})
    data = ph.from_dict(frame)
    assert list(data.add_column("y", frame.x + 1)["y"]) == list(frame.x + 1)
    assert list(data[frame.x > 1]["x"]) == list(frame.x[frame.x > 1])
    for call in (lambda d, v: d.add_column("y", v), ph.Dataset.select):
        with pytest.raises(ph.PipelineError, match="each of the 18 rows, found 2"):
            call(data, [True, False])
        with pytest.raises(ph.PipelineError, match="its index begins"):
            call(data, frame.sort_values("x").x > 1)
        for moved in (data.sort("x"), data.shuffle()):
            with pytest.raises(ph.PipelineError, match="shuffled or sorted"):
                call(moved, frame.x > 1)
    with pytest.raises(ph.PipelineError, match="as in a mask"):
        data.select((frame.x > 1).astype(int).tolist())
    with pytest.raises(ph.PipelineError, match="found None for row 1"):
        data.select([True, None, False] * 6)


@pytest.mark.parametrize("descending", [False, True, [True, False]])
def test_sorting_is_stable_and_puts_gaps_last(descending):
    frame = frames()[0].assign(n=range(80))
    frame["id"] = frame.id.where(frame.id % 7 > 0)
    wanted = frame.sort_values(["id", "site"], ascending=np.logical_not(descending).tolist())
    assert list(ph.from_dict(frame).sort(["id", "site"], descending=descending)["n"]) == list(
        wanted.n
    )
    with pytest.raises(ph.PipelineError, match="would undo"):
        ph.from_dict(frame).shuffle().sort("id")
