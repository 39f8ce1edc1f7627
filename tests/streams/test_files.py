import gzip
import io
import json
import pickle
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from helpers import loader, photos, real, write_jsonl

import packhorse as ph
from packhorse.formats import jsonl
from packhorse.util.compare import frozen

ROWS = [{"id": n, "text": f"é {n}\n" * (n % 4 + 1), "x": n / 4} for n in range(300)]
NESTED = [
    {"n": [n + 0.5, n, None][n % 3], "ids": [1] * (n // 100), "m": {"a": [n]} if n % 2 else {}}
    for n in range(300)
]


def tar_of(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.csv", pd.DataFrame(ROWS).to_csv(index=False))


WRITERS = {
    "a.jsonl": lambda path: write_jsonl(path, NESTED),
    "a.json": lambda path: path.write_text(json.dumps(NESTED, indent=1)),
    "a.jsonl.gz": lambda path: path.write_bytes(
        gzip.compress("\n".join(map(json.dumps, ROWS)).encode())
    ),
    "a.csv": lambda path: pd.DataFrame(ROWS).to_csv(path, sep=";", decimal=",", index=False),
    "a.xlsx": lambda path: pd.DataFrame(ROWS).to_excel(path, index=False),
    "a.parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=70),
    "a.feather": lambda path: pd.DataFrame(ROWS).to_feather(path),
    "a.npz": lambda path: np.savez(path, x=np.arange(600.0).reshape(300, 2)),
    "a.txt": lambda path: path.write_text("some text"),
    "a.zip": zipped,
    "a.tar": lambda path: tar_of(path, [(f"{n}.txt", b"%d" % n) for n in range(99)]),
    "photos": lambda path: photos(path, {"a": 2, "b": 3}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_stream_has_the_values_that_read_gives_and_writes_nothing(
    tmp_path, cache, tiny_parts, name
):
    WRITERS[name](tmp_path / name)
    streamed = list(ph.stream(tmp_path / name))
    assert not list(cache.iterdir())
    expected = list(ph.read(tmp_path / name))
    assert frozen(streamed) == frozen(expected)
    assert name == "photos" or repr(streamed) == repr(expected)


def test_batches_have_the_types_that_read_gives(tmp_path, tiny_parts):
    write_jsonl(tmp_path / "a.jsonl", [{"x": 0.5 if n < 2 else n, "n": n} for n in range(400)])
    for ours, theirs in zip(
        *(loader(way(tmp_path).batch(50)) for way in (ph.stream, ph.read)), strict=True
    ):
        assert ph.testing.same_batch(ours, theirs)


@pytest.mark.parametrize("size", [37, 64, 1000])
@pytest.mark.parametrize("how", ["\n", "\r\n", "\r", "utf-16", "array"])
def test_byte_ranges_hold_every_line_once(tmp_path, monkeypatch, size, how):
    monkeypatch.setattr(jsonl, "SHARD_BYTES", size)
    text = json.dumps(ROWS[:40]) if how == "array" else "\n".join(map(json.dumps, ROWS[:40]))
    text = text.replace("\n", how) if how.isspace() else text
    (tmp_path / "a.jsonl").write_bytes(text.encode("utf-16" if how == "utf-16" else "utf-8-sig"))
    stream = ph.stream(tmp_path)
    assert stream.num_shards == -(-(tmp_path / "a.jsonl").stat().st_size // size)
    assert list(stream) == ROWS[:40]


def test_row_groups_are_shards(tmp_path):
    WRITERS["a.parquet"](tmp_path / "a.parquet")
    stream = ph.stream(tmp_path, columns="id")
    assert (stream.num_shards, stream.column_names) == (5, ["id"])
    with pytest.raises(ZeroDivisionError) as caught:
        list(stream.map(lambda row: 1 / (row["id"] - 211) and row))
    assert "a.parquet, row 212" in caught.value.__notes__[0]


def test_a_tar_that_webdataset_wrote(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "a.tar.gz")) as writer:
        for n in range(3):
            sample = {
                "txt": f"é{n}",
                "cls": n,
                "json": {"a": [n]},
                "npy": np.full(2, n),
                "pyd": [n],
            }
            writer.write({"__key__": f"d.v1/{n}", "seg.PGM": b"P5 1 1 255 \x07", **sample})
    row = list(ph.stream(tmp_path).images("seg.pgm", mode="L"))[2]
    assert (row["__key__"], row["txt"], row["cls"], row["json"]) == ("d.v1/2", "é2", 2, {"a": [2]})
    assert (row["npy"], row["seg.pgm"].getpixel((0, 0))) == ([2, 2], 7)
    assert isinstance(row["pyd"], bytes)


def test_real_tars_have_the_keys_that_webdataset_finds():
    for path in sorted(real("formats/webdataset").glob("*.t*")):
        theirs = webdataset.WebDataset(str(path), shardshuffle=False)
        assert [row["__key__"] for row in ph.stream(path)] == [row["__key__"] for row in theirs]


def test_members_go_nowhere_and_nothing_is_unpickled(tmp_path):
    np.save(objects := io.BytesIO(), np.array([{}]), allow_pickle=True)
    folder = tmp_path / "in"
    folder.mkdir()
    tar_of(folder / "a.tar", [("../x.pkl", pickle.dumps(1)), ("../x.npy", objects.getvalue())])
    with pytest.raises(ph.DataError, match=r'row 1, column "npy" can\'t be read'):
        list(ph.stream(folder))
    assert list(ph.stream(folder, columns="pkl")) == [{"pkl": pickle.dumps(1)}]
    assert [path.name for path in tmp_path.rglob("*")] == ["in", "a.tar"]


def damaged(folder, how):
    good = [{"id": n} for n in range(3)]
    if how.startswith("tar"):
        tar_of(folder / "a.tar", [(f"{n}.id", b"%d" % n) for n in range(3)])
        whole = tar_of(folder / "b.tar", [(f"{n}.id", b"%d" % n) for n in (3, 4, 5)]).read_bytes()
        (folder / "b.tar").write_bytes(whole[: 2048 if how == "tar at a header" else 2100])
    elif how == "csv type":
        (folder / "a.csv").write_text("id,x\n0,a\n1,b\n2,c\n")
        (folder / "b.csv").write_text("id,x\n007,d\n")
    else:
        write_jsonl(folder / "a.jsonl", good)
        late = {"type": '{"id": "4"}', "fraction": '{"id": 4.5}', "line": '{"id": '}.get(how)
        if how == "gzip":
            (folder / "b.jsonl.gz").write_bytes(gzip.compress(b'{"id": 3}\n' * 99)[:-12])
        else:
            (folder / "b.jsonl").write_text(
                "" if late is None else f'{{"id": 3}}\n{late}\n{{"id": 5}}'
            )
    return ph.stream(folder).select_columns("id").batch(2)


@pytest.mark.parametrize(
    ("how", "message", "ids", "skipped"),
    [
        ("type", r'b\.jsonl, line 2, column "id": expected a whole number.*"4"', [3, 5], (1, 0)),
        ("fraction", r'b\.jsonl, line 2, column "id": expected a whole.*4\.5', [3, 5], (1, 0)),
        ("line", r"b\.jsonl, line 2: expected one JSON object", [3, 5], (1, 0)),
        ("empty", r"b\.jsonl has no rows", [], (0, 1)),
        ("gzip", r"b\.jsonl\.gz can't be read", [], (0, 1)),
        ("csv type", r'b\.csv, line 2, column "id": expected a whole.*types=', [], (0, 1)),
        ("tar at a header", r"b\.tar, after row 1, can't be read.*cut short", [3], (0, 1)),
        ("tar in a header", r"b\.tar, after row 1, can't be read.*cut short", [3], (0, 1)),
    ],
)
def test_a_fault_is_an_error_or_a_counted_skip_and_never_the_end(
    tmp_path, how, message, ids, skipped
):
    batches = damaged(tmp_path, how)
    with pytest.raises(ph.DataError, match=message):
        list(loader(batches))
    source = loader(batches, on_error="skip")
    assert [id for batch in source for id in batch["id"].tolist()] == [0, 1, 2, *ids]
    assert (source.stats().skipped_rows, source.stats().skipped_shards) == skipped
    with pytest.raises(ph.DataError, match="max_skipped="):
        list(loader(batches, on_error="skip", max_skipped=0))


def test_a_record_past_the_limit_is_refused(tmp_path):
    with gzip.open(tmp_path / "a.jsonl.gz", "wb", compresslevel=1) as file:
        file.write(b" " * 20_000_000)
    tar_of(tmp_path / "a.tar", [("a.txt", bytes(9000))])
    for name in ("a.jsonl.gz", "a.tar"):
        with pytest.raises(ph.DataError, match=r"at most 5\.0 kB.*max_row_bytes="):
            list(ph.stream(tmp_path / name, max_row_bytes=5000))


@pytest.mark.parametrize(("first", "late"), [(1, 1.5), ([1, 2], ["a"]), ("a", {"b": 1}), (True, 1)])
@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_a_late_type_would_change_the_batches_and_is_refused(tmp_path, first, late, ending):
    for name, value in (("a", first), ("b", late)):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"x": value}])
        pq.write_table(pa.table({"x": [value]}), tmp_path / f"{name}.parquet")
    with pytest.raises(ph.DataError, match=rf'b\.{ending}, \w+ 1, column "x": expected'):
        list(ph.stream(tmp_path / f"*.{ending}"))
