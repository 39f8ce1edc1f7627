import json

import numpy as np
import pyarrow as pa
import pytest
from formats.foreign.writers import saved
from helpers import loader, same_batches

import packhorse as ph

COLUMNS = {
    "n": pa.array(range(12), pa.int16()),
    "x": [n / 4 for n in range(11)] + [None],
    "yes": [n % 2 == 0 for n in range(12)],
    "text": [None, *("é" * n for n in range(11))],
    "even": [[n, n] for n in range(12)],
    "late": [[0.5, 1.5]] * 10 + [[2.5], [3.5, 4.5]],
    "grid": [[[n, 1], [2, 3]] for n in range(12)],
    "meta": [{"a": n, "b": ["x"] * n} for n in range(12)],
    "input_ids": [[n] * (n + 1) for n in range(12)],
}


@pytest.mark.slow
def test_what_datasets_saved_is_read_as_datasets_reads_it(tmp_path, cache):
    import datasets
    from PIL import Image

    size = 2500
    theirs = datasets.Dataset.from_dict(
        {
            "input_ids": [[n] * (n % 9) for n in range(size)],
            "text": [f"é{n}" for n in range(size)],
            "label": [n % 3 for n in range(size)],
            "grid": [[[n, 1], [2, 3]] for n in range(size)],
            "meta": [{"a": n} if n % 2 else {"b": [n]} for n in range(size)],
            "image": [Image.new("L", (1, 1), n % 256) for n in range(size)],
        },
        datasets.Features(
            input_ids=datasets.List(datasets.Value("int32")),
            text=datasets.Value("string"),
            label=datasets.ClassLabel(names=["z", "b", "m"]),
            grid=datasets.Array2D((2, 2), "int32"),
            meta=datasets.Json(),
            image=datasets.Image(),
        ),
    ).shuffle(0)
    both = datasets.DatasetDict(train=theirs, test=theirs.take(5))
    both.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    with pytest.raises(ph.DataError, match='needs split=. Its splits are: "train", "test"'):
        ph.read(tmp_path)
    ours = ph.read(tmp_path, split="train")
    rows = [row | {"input_ids": row["input_ids"].tolist()} for row in ours.remove_columns("image")]
    assert rows == list(theirs.remove_columns("image"))
    assert ours.images(mode="L")[1700]["image"].tobytes() == theirs[1700]["image"].tobytes()
    assert ph.Classes.fit(ours).names == ["z", "b", "m"]
    assert ours.origin(1250).endswith("data-00001-of-00002.arrow, row 1")
    assert len(ph.read(tmp_path / "test")) == 5
    assert list(cache.iterdir()) == []


@pytest.mark.parametrize("size", [1, 2, 5])
def test_rows_and_batches_are_those_of_the_table_whichever_rows_meet(tmp_path, size):
    table = pa.table(COLUMNS)
    ours, whole = ph.read(saved(tmp_path, table)), ph.from_dict(table).save(tmp_path / "store")
    assert [row | {"input_ids": list(row["input_ids"])} for row in ours] == table.to_pylist()
    copied = ph.read([tmp_path / "data-2.arrow", tmp_path / "data-1.arrow"])
    assert same_batches(
        *(loader(d.remove_columns("x").shuffle().batch(size)) for d in (ours, copied))
    )
    assert ours["x"] == copied["x"] == whole["x"]
    assert ours.cache()[3:9]["meta"] == COLUMNS["meta"][3:9]


def test_a_missing_document_is_an_empty_one(tmp_path):
    data = ph.read(saved(tmp_path, pa.table({"input_ids": [[1, 2], None, [3]]})))
    assert data.pack(3)[0]["input_ids"].tolist() == [1, 2, 3]


def test_text_is_tokenized_from_where_it_is(tmp_path):
    data = ph.read(saved(tmp_path, pa.table({"text": ["a", "bc"], "n": [1, 2]}))).tokenize("bytes")
    assert (data[1]["input_ids"].tolist(), data[1]["n"]) == ([98, 99, 256], 2)


def test_several_folders_and_their_splits(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        saved(tmp_path / name / "train", pa.table({"x": [name] * 2}))
        (tmp_path / name / "dataset_dict.json").write_text(json.dumps({"splits": ["train"]}))
    assert ph.read(tmp_path / "*")["x"] == list("aabb")
    assert ph.read([tmp_path / "b/train", tmp_path / "a/train"])["x"] == list("bbaa")
    (tmp_path / "more.txt").write_text("a")
    with pytest.raises(ph.DataError, match=r'also .*more\.txt.* pass format="datasets"'):
        ph.read(tmp_path / "*")
    assert ph.read(tmp_path / "*", format="datasets")["x"] == list("aabb")
    with pytest.raises(ph.DataError, match='has no split "test"'):
        ph.read(tmp_path / "a", split="test")
    with pytest.raises(ph.PipelineError, match="has no splits"):
        ph.read(tmp_path / "a/train", split="train")
    with pytest.raises(ph.DataError, match="a folder twice"):
        ph.read([tmp_path / "a", tmp_path / "a"])
    other = saved(
        tmp_path / "c",
        pa.table({"x": [0]}),
        1,
        features={"x": {"_type": "ClassLabel", "names": ["q"]}},
    )
    with pytest.raises(ph.DataError, match="other columns or classes"):
        ph.read([tmp_path / "a", other])


def test_a_stream_that_stops_between_two_batches_is_not_taken_for_whole(tmp_path):
    short = (
        (saved(tmp_path / "a", pa.table({"x": np.arange(4)}), 1) / "data-1.arrow").stat().st_size
    )
    path = saved(tmp_path / "b", pa.table({"x": np.arange(8)}), 1) / "data-1.arrow"
    path.write_bytes(path.read_bytes()[: short - 8])
    with pytest.raises(ph.DataError, match=r"data-1\.arrow is damaged or cut short"):
        ph.read(tmp_path / "b")


def test_the_names_of_classes_are_kept_or_refused(tmp_path):
    def read(kind):
        features = {"y": {"_type": kind, "names": ["z", "a"]}}
        return ph.read(saved(tmp_path, pa.table({"y": [1, 0]}), features=features))

    assert ph.Classes.fit(read("ClassLabel"), "y").names == ["z", "a"]
    with pytest.raises(ph.DataError, match='"y" has the type "classlabel"'):
        read("classlabel")


def test_text_that_is_not_utf8_is_named(tmp_path):
    path = (
        saved(tmp_path, pa.table({"text": ["a", "b", "wrong"], "n": [1, 2, 3]}), 1) / "data-1.arrow"
    )
    path.write_bytes(path.read_bytes().replace(b"wrong", b"wr\xffng"))
    with pytest.raises(ph.DataError, match=r'row 3, column "text".*UTF-8.*columns='):
        list(ph.read(tmp_path))
    assert ph.read(tmp_path, columns="n")["n"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", ["../a.arrow", "/a.arrow", "C:\\a.arrow", "a\0"])
def test_an_index_can_not_lead_out_of_its_folder(tmp_path, name):
    saved(tmp_path, pa.table({"x": [1, 2]}))
    (tmp_path / "state.json").write_text(json.dumps({"_data_files": [{"filename": name}]}))
    with pytest.raises(ph.DataError, match="not the name of a file in its folder"):
        ph.read(tmp_path)
