import json
import shutil

import fsspec
import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import loader
from PIL import Image

import packhorse as ph

ROWS = [
    {"file_name": "b/2.png", "text": "two", "label": 7},
    {"file_name": "a/1.png", "text": "one", "label": 3},
]


def pictures(folder, *names):
    """Each is as wide as the number in its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (int((folder / name).stem), 1)).save(folder / name)


def described(folder, rows=ROWS, kind="jsonl", names=("a/1.png", "b/2.png")):
    pictures(folder, *names)
    options = {"jsonl": {"orient": "records", "lines": True}}.get(kind, {"index": False})
    save = getattr(pd.DataFrame(rows), "to_" + kind.removesuffix("l"))
    save(folder / f"metadata.{kind}", **options)
    return folder


def seen(data):
    return [dict(row, image=row["image"].width) for row in data]


EXPECTED = [{"image": 2, "text": "two", "label": 7}, {"image": 1, "text": "one", "label": 3}]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_metadata_gives_the_rows_and_the_columns(tmp_path, kind):
    folder = described(tmp_path / "set", kind=kind)
    shutil.make_archive(tmp_path / "set", "zip", folder)
    ways = [ph.read(path) for path in (folder, folder / "*", tmp_path / "set.zip")]
    for data in (*ways, ph.read(folder, format="images"), ph.stream(folder), ways[0].cache()):
        assert seen(data) == EXPECTED
    batch = loader(ph.read(folder, size=4, columns=["label", "image"]).batch(2))[0]
    assert (list(batch), batch["image"].shape) == (["label", "image"], (2, 3, 4, 4))


@pytest.mark.slow
def test_metadata_is_read_as_by_datasets(tmp_path):
    import datasets

    folder = described(tmp_path / "set")
    theirs = datasets.load_dataset("imagefolder", data_dir=folder, cache_dir=tmp_path / "cache")
    assert seen(ph.read(folder)) == seen(theirs["train"])


def test_a_remote_folder_has_its_metadata_too(tmp_path):
    fsspec.filesystem("memory").put(str(described(tmp_path)), url := f"/{tmp_path.name}", True)
    assert seen(ph.read(f"memory:/{url}")) == EXPECTED


def test_metadata_takes_a_tables_options_and_may_name_several_files(tmp_path):
    pictures(tmp_path, "1.png", "2.png")
    text = "file_name,depth_file_name,label\n1.png,2.png,é\n"
    (tmp_path / "metadata.csv").write_text(text, "cp1252")
    row = ph.read(tmp_path, encoding="cp1252", classes=["a", "é"])[0]
    assert (row["image"].width, row["depth"].width, row["label"]) == (1, 2, 1)


def test_a_split_has_its_own_metadata_or_a_part_of_that_above_it(tmp_path):
    for split in ("train", "test"):
        described(tmp_path / "own" / split)
    names = ["train/2.png", "test/1.png"]
    rows = [row | {"file_name": name} for row, name in zip(ROWS, names, strict=True)]
    described(tmp_path / "above", rows, names=names)
    for name, expected in {"own": EXPECTED, "above": EXPECTED[1:]}.items():
        with pytest.raises(ph.DataError, match="needs split="):
            ph.read(tmp_path / name)
        assert seen(ph.read(tmp_path / name, split="test")) == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[:1], r"has no row for 1 file: .*1\.png"),
        ([*ROWS, {"file_name": "../3.png"}], r'line 3: the metadata names "\.\./3\.png"'),
        ([{"path": "a/1.png"}], 'has no column "file_name"'),
    ],
)
def test_metadata_that_does_not_match_the_files_is_refused(tmp_path, rows, message):
    described(tmp_path, rows)
    with pytest.raises(ph.DataError, match=rf'{message}.*\.images\(.*"\*\*/\*\.png"'):
        ph.read(tmp_path)
    assert len(ph.read(tmp_path / "metadata.jsonl").images(next(iter(rows[0])))) == len(rows)
    assert ph.read(tmp_path / "**/*.png")["label"].tolist() == [0, 1]


def test_the_metadata_of_sound_may_list_segments(tmp_path):
    samples = np.arange(8000, dtype=np.float32) / 8000
    soundfile.write(tmp_path / "a.wav", samples, 8000, "FLOAT")
    (tmp_path / "metadata.csv").write_text("file_name,offset,duration\na.wav,0.5,0.25\n")
    assert np.array_equal(ph.read(tmp_path, columns="audio")[0]["audio"], samples[4000:6000])
    assert len(ph.read(tmp_path, offset=None)[0]["audio"]) == 8000


def test_a_stray_text_is_left_out_but_captions_are_not(tmp_path):
    pictures(tmp_path, "a/1.png", "b/2.png")
    (tmp_path / "a/notes.txt").write_text("x")
    with pytest.warns(ph.PackhorseWarning, match=r"left out 1 file.*notes\.txt"):
        assert ph.read(tmp_path)["label"].tolist() == [0, 1]
    (tmp_path / "a/notes.txt").rename(tmp_path / "a/1.txt")
    with pytest.raises(ph.DataError, match="must have one format"):
        ph.read(tmp_path)


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize("first", ["images", "annotations"])
def test_a_coco_file_is_refused_as_what_it_is(tmp_path, indent, first):
    tables = {
        "images": [{"id": 1, "file_name": "1.png"}],
        "annotations": [{"segmentation": {"counts": "a} {"}, "image_id": 1, "category_id": 2}],
    }
    (tmp_path / "a.json").write_text(json.dumps({first: tables[first]} | tables, indent=indent))
    for opened in (ph.read, ph.stream):
        with pytest.raises(ph.DataError, match=r"a\.json is a COCO annotation file.*format=.coco"):
            list(opened(tmp_path / "a.json"))
    for name, rows in {"b.jsonl": 1, "b.json": 2}.items():
        (tmp_path / name).write_text(f"{json.dumps(tables)}\n" * rows)
        assert len(ph.read(tmp_path / name)) == rows


def test_the_masks_in_a_folders_metadata_wait_for_their_mode(tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    (mask := Image.new("P", (2, 2), 5)).putpalette([200, 30, 9] * 6)
    mask.save(tmp_path / "m.png")
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "a.png", "mask_file_name": "m.png"}')
    batches = ph.read(tmp_path).images("mask", mode="P").batch(1)
    assert ph.Loader(batches, tensors="numpy")[0]["mask"].tolist() == [[[5, 5], [5, 5]]]
