"""States and folders that were stored when fingerprints and cache keys covered less."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import loader, rows_in, write_jsonl

import packhorse as ph
from packhorse.formats import files

HERE = Path(__file__).parent / "keys-v1"


def parquet():
    return ph.read(HERE / "rows.parquet", cache=False)


def large_bin():
    np.resize(np.arange(50_000, dtype="<u2"), 34_000_000).tofile("large.bin")
    return ph.read("large.bin", dtype="uint16").windows(8)


def subset():
    data = pytest.importorskip("torch.utils.data")
    return ph.from_dataset(data.Subset(range(100), range(10, 60)), fingerprint="v1")


PIPELINES = {
    "parquet": lambda: parquet().shuffle(1),
    "part of parquet": lambda: parquet().skip(3).select_columns("x"),
    "streamed parquet": lambda: parquet().stream(2),
    "mixture": lambda: ph.mix({"a": parquet(), "b": ph.from_dict({"x": range(30)})}),
    "images": lambda: ph.read(HERE / "images").shuffle(2),
    "large array": lambda: ph.from_dict({"x": np.arange(8_500_000, dtype="<i8")}).shuffle(3),
    "large bin": large_bin,
    "objects": lambda: ph.from_dict({"x": [{"a": np.arange(n)} for n in range(20)]}),
    "list": lambda: ph.from_dataset([{"x": n} for n in range(20)]).shuffle(4),
    "subset": subset,
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_state_resumes_although_the_fingerprint_covers_more(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    golden = json.loads((HERE / "states.json").read_text())[name]
    batches = loader(PIPELINES[name]().batch(1), workers=0)
    batches.load_state_dict({"packhorse": golden["state"]})
    assert "~" in batches.state_dict()["packhorse"]
    assert rows_in(batches.take(3)) == golden["rows"]


def large_file(letter):
    """A file whose full path and time are the same in every test."""
    if not os.path.isdir("/proc/self/cwd"):
        pytest.skip("the path needs Linux")
    path = write_jsonl(Path("/proc/self/cwd/a.jsonl"), [{"text": f"{letter}{n}"} for n in range(5)])
    os.utime(path, (10**9, 10**9))
    return ph.read(path)


def own_rows(letter):
    return ph.from_dataset([{"text": f"{letter}{n}"} for n in range(5)], fingerprint="v1")


FOLDERS = {
    "file": lambda letter, out, **more: large_file(letter).tokenize("bytes", out=out, **more),
    "own": lambda letter, out, **more: own_rows(letter).map(dict, version=1).save(out, **more),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_is_taken_for_the_same_data_and_for_no_other(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(files, "_SMALL_BYTES", 0)
    out = shutil.copytree(HERE / name, tmp_path / "out")
    made = (out / "packhorse.schema.npy").stat()

    def first(data):
        return data[0].get("text") or bytes(data[0]["input_ids"][:-1].tolist()).decode()

    for _ in range(2):
        assert first(FOLDERS[name]("a", out)) == "a0"
    assert (out / "packhorse.schema.npy").stat().st_ctime_ns == made.st_ctime_ns
    with pytest.raises(ph.StoreError, match=r"other rows than your code .* overwrite=True"):
        FOLDERS[name]("b", out)
    assert first(FOLDERS[name]("b", out, overwrite=True)) == "b0"
