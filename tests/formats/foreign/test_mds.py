import decimal
import io
import json
import os
import pickle
import struct

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from formats.foreign.writers import mds
from helpers import loader, real, same_batches
from PIL import Image
from servers import s3_server

import packhorse as ph
from packhorse.formats.foreign import mds as reader
from packhorse.reporting.lineage import lineage_of

ENCODINGS = {"n": "int", "text": "str", "meta": "json"}
ROWS = [{"meta": {"k": [n]}, "n": n, "text": "é" * n} for n in range(60)]


def plain(value, encoding):
    if isinstance(value, list) and encoding != "json":
        return [plain(each, encoding) for each in value]
    if isinstance(value, bytes) and encoding != "bytes":
        value = Image.open(io.BytesIO(value))
    if isinstance(value, Image.Image):
        return {"mode": value.mode, "size": list(value.size), "pixels": value.tobytes().hex()}
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "values": value.tolist()}
    if isinstance(value, decimal.Decimal):
        return str(value)
    return value.hex() if isinstance(value, bytes) else value


@pytest.mark.parametrize("compression", ["raw", "zstd", "gz", "bz2", "br", "snappy"])
def test_every_encoding_is_read_as_mosaic_reads_it(compression):
    folder = real("formats/mds-encodings")
    theirs = json.loads((folder / "expected.json").read_text())
    data = ph.read(folder / compression, columns=list(theirs[0]))
    for rows in (list(data), [data[n] for n in range(len(data))]):
        assert [{name: plain(v, name) for name, v in row.items()} for row in rows] == theirs


@pytest.mark.parametrize(
    ("encoding", "value", "dtype", "ndim"),
    [
        ("int", 1, np.int64, 0),
        ("str", "a", str, 0),
        ("png", b"a", bytes, 0),
        ("json", [1], None, None),
        ("ndarray:int32", [1, 2], np.int32, None),
        ("ndarray:uint16:4", [1, 2, 3, 4], np.uint16, 1),
    ],
)
def test_a_column_has_the_type_that_its_encoding_states(tmp_path, encoding, value, dtype, ndim):
    mds(tmp_path, {"x": encoding}, [{"x": value}])
    field = ph.read(tmp_path)._pipeline.source.schema["x"]
    assert (field.dtype and field.dtype.type, field.ndim) == (dtype and np.dtype(dtype).type, ndim)


def test_a_published_dataset():
    data = ph.read(real("formats/mds"))
    assert data["dummy_text"] == [f"Dummy text {id}" for id in data["id"]]
    assert len(set(data["id"].tolist())) == len(data) == 9999


@pytest.mark.parametrize("zstd", [False, True])
def test_rows_come_in_any_order(tmp_path, zstd):
    data = ph.read(mds(tmp_path, ENCODINGS, ROWS, zstd=zstd))
    order = np.random.default_rng(0).integers(0, 60, 200)
    assert list(data.select(order)) == [ROWS[n] for n in order]
    assert list(data.take(0)) == []
    assert data.origin(7).endswith(f"shard.00001.mds{'.zstd' * zstd}, row 3")
    assert list(ph.read(tmp_path / "index.json", cache=True)) == ROWS


IMAGE = struct.pack("<III", 2, 1, 1) + b"L\x07\x08"


@pytest.mark.parametrize(
    ("encoding", "data", "value"),
    [
        ("ndarray", b"\x11\x08\x01\x02\xff\xff\x02\x00", {"dtype": "int16", "values": [[-1, 2]]}),
        ("ndarray", b"\x08\x05\x02\x00\x07\x08", {"dtype": "uint8", "values": [7, 8]}),
        ("pil", IMAGE, {"mode": "L", "size": [2, 1], "pixels": "0708"}),
        (
            "list[pil]",
            struct.pack("<III", 0, 1, 15) + IMAGE,
            [{"mode": "L", "size": [2, 1], "pixels": "0708"}],
        ),
        ("str_int", b"-" + b"9" * 30, 1 - 10**30),
        ("str_float", b"0.1", 0.1),
        ("str_decimal", b"0.10", "0.10"),
    ],
)
def test_an_encoding_by_its_layout(tmp_path, encoding, data, value):
    rows = ph.read(mds(tmp_path, {"x": encoding}, [{"x": data}] * 2))
    assert [plain(row["x"], encoding) for row in rows] == [value] * 2


@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        ("str", b"\xff"),
        ("json", b"[" * 100_000),
        ("str_decimal", b"one"),
        ("ndarray", b"\x63\x04\x01\x00"),
        ("ndarray", b"\x08\x07" + b"\xff" * 8 + b"\0"),
        ("ndarray:int32", b"\x04\x02\0\0\0\0"),
        ("ndarray:int32", b""),
        ("pil", struct.pack("<III", 2**31, 2**31, 3) + b"RGB123"),
        ("pil", struct.pack("<III", 0, 2**31, 1) + b"L"),
        ("jpeg_array", struct.pack("<II", 2**32 - 1, 5)),
        ("list[png]", struct.pack("<III", 0, 1, 9) + b"short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_refused_with_its_place(tmp_path, encoding, data):
    mds(tmp_path, {"x": encoding, "n": "int"}, [{"x": data, "n": 1}])
    with pytest.raises(ph.DataError, match=r'shard\.00000\.mds, row 1, column "x".*columns='):
        ph.read(tmp_path)[0]
    assert ph.read(tmp_path, columns="n")[0] == {"n": 1}


def test_a_pickled_column_is_refused_unless_it_is_left_out(tmp_path):
    mds(tmp_path, {"n": "int", "x": "pkl"}, [{"n": 1, "x": pickle.dumps(2)}])
    with pytest.raises(ph.DataError, match=r'"x" is pickled.*columns=; the others are: "n"'):
        ph.read(tmp_path)
    assert list(ph.read(tmp_path, columns=["n"]).cache()) == [{"n": 1}]


@pytest.mark.parametrize("encoding", ["ndarray:uint16:4", "ndarray:int32", "json"])
@pytest.mark.parametrize("name", ["input_ids", "tokens"])
def test_token_ids_in_any_encoding_can_be_packed(tmp_path, encoding, name):
    documents = np.arange(1, 49).reshape(12, 4).tolist()
    data = ph.read(mds(tmp_path, {name: encoding}, [{name: ids} for ids in documents]))
    data = data.rename_columns({name: "input_ids"})
    assert same_batches(
        *(loader(d.shuffle().pack(8).batch(2)) for d in (data, ph.from_tokens(documents)))
    )


def test_text_is_not_taken_for_token_ids(tmp_path):
    with pytest.raises(ph.DataError, match="list of whole numbers"):
        ph.read(mds(tmp_path, {"input_ids": "str"}, [{"input_ids": "a"}])).pack(4)


def test_a_negative_id_reaches_no_pack(tmp_path):
    mds(tmp_path, {"input_ids": "ndarray:int32"}, [{"input_ids": [1]}, {"input_ids": [2, -3]}])
    with pytest.raises(ph.DataError, match=r"row 2.*must not be negative, found -3"):
        ph.read(tmp_path).pack(4)[0]


# With no process group, a rank would read a stream's other lanes to count them.
@pytest.mark.parametrize(("streamed", "world"), [(False, 2), (True, 1)])
def test_a_rank_unpacks_about_its_share_of_the_shards(tmp_path, monkeypatch, streamed, world):
    unpacked, real_unpacked = [], reader._unpacked
    monkeypatch.setattr(reader, "_KEPT_BYTES", 0)
    monkeypatch.setattr(reader, "_unpacked", lambda s: unpacked.append(s) or real_unpacked(s))
    mds(tmp_path, {"n": "int"}, [{"n": n} for n in range(3000)], each=50, zstd=True)
    seen = []
    for rank in range(world):
        unpacked.clear()
        data = ph.stream(tmp_path).shuffle(buffer=200) if streamed else ph.read(tmp_path).shuffle()
        for batch in loader(data.batch(25), rank=rank, world_size=world, workers=0):
            seen += batch["n"].tolist()
        assert 60 // world <= len(unpacked) <= 60 // world + 4
    assert sorted(seen) == list(range(3000))


def test_packs_are_made_from_few_shards_at_a_time(tmp_path, monkeypatch):
    unpacked, real_unpacked = [], reader._unpacked
    monkeypatch.setattr(reader, "_KEPT_BYTES", 0)
    monkeypatch.setattr(reader, "_unpacked", lambda s: unpacked.append(s) or real_unpacked(s))
    rows = [{"input_ids": [n + 1] * (n % 7 + 1)} for n in range(6000)]
    mds(tmp_path, {"input_ids": "ndarray:int32"}, rows, each=100, zstd=True)
    stream = ph.stream(tmp_path).shuffle(buffer=100, open_blocks=2).pack(8, window=100).batch(4)
    next(iter(loader(stream, workers=0)))
    assert len(unpacked) < 12
    data = ph.read(tmp_path)
    assert data.num_tokens == sum(len(row["input_ids"]) for row in rows)
    unpacked.clear()
    list(loader(data.shuffle().pack(8).batch(16), rank=0, world_size=2, workers=0))
    assert len(unpacked) < 45


def test_a_stream_can_skip_a_bad_row_and_a_bad_shard_and_resume(tmp_path):
    rows = [{"n": n, "text": b"\xff" if n == 3 else "a"} for n in range(15)]
    mds(tmp_path, {"n": "int", "text": "str"}, rows, zstd=True)
    shard = tmp_path / "shard.00001.mds.zstd"
    ph.testing.check_pipeline(ph.stream(tmp_path, columns="n").shuffle(buffer=4).batch(2))
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(ph.DataError, match=r'00000\.mds\.zstd, row 4, column "text"'):
        list(ph.stream(tmp_path))
    own = loader(ph.stream(tmp_path).batch(2), on_error="skip")
    assert [n for batch in own for n in batch["n"].tolist()] == [0, 1, 2, 4, *range(10, 15)]
    assert (own.stats().skipped_rows, own.stats().skipped_shards) == (1, 1)


def test_a_report_knows_the_files_of_a_stream_of_compressed_shards(tmp_path):
    mds(tmp_path, {"n": "int"}, [{"n": n} for n in range(10)], zstd=True)
    shards = {os.path.realpath(path) for path in tmp_path.glob("shard.*")}
    assert len(shards) == 2
    assert shards <= set(lineage_of(ph.stream(tmp_path)._pipeline).paths)


def test_a_state_goes_on_after_mosaic_has_unpacked_shards(tmp_path):
    before = loader(ph.read(mds(tmp_path, ENCODINGS, ROWS, zstd=True)).shuffle().batch(4))
    list(before.take(2))
    state, rest = before.state_dict(), list(before.take(9))
    for path in sorted(tmp_path.glob("*.zstd"))[::2]:
        path.with_suffix("").write_bytes(pa.CompressedInputStream(path, "zstd").read())
        os.remove(path)
    after = loader(ph.read(tmp_path).shuffle().batch(4))
    after.load_state_dict(state)
    assert same_batches(after.take(9), rest)


def test_a_shard_can_not_unpack_to_more_than_is_allowed(tmp_path):
    mds(tmp_path, ENCODINGS, ROWS[:5], zstd=True)
    with pytest.raises(ph.DataError, match="Raise max_block_bytes="):
        ph.read(tmp_path, max_block_bytes=100)
    bomb = pa.compress(bytes(50_000_000), "zstd", asbytes=True)
    (tmp_path / "shard.00000.mds.zstd").write_bytes(bomb)
    index = json.loads((tmp_path / "index.json").read_text())
    index["shards"][0]["zip_data"]["bytes"] = len(bomb)
    (tmp_path / "index.json").write_text(json.dumps(index))
    with pytest.raises(ph.DataError, match=r"does not hold the \d+ bytes"):
        ph.read(tmp_path)[0]


def test_several_folders_are_named_by_a_pattern(tmp_path):
    mds(tmp_path / "0", ENCODINGS, ROWS[:7])
    mds(tmp_path / "1", ENCODINGS, ROWS[7:], zstd=True)
    with pytest.raises(ph.DataError, match=r'through its index\.json.*"data/\*"'):
        ph.read(tmp_path)
    assert list(ph.read(tmp_path / "*")) == list(ph.read(tmp_path / "*/index.json")) == ROWS
    mds(tmp_path / "2", {"n": "int"}, ROWS)
    with pytest.raises(ph.DataError, match="other columns or encodings"):
        ph.read(tmp_path / "*")
    os.remove(tmp_path / "0/shard.00001.mds")
    with pytest.raises(ph.DataError, match=r'lists "shard\.00001\.mds", which is not there'):
        ph.read(tmp_path / "0")


@pytest.mark.parametrize("zstd", [False, True])
def test_a_url_is_read_by_shards(tmp_path, zstd):
    mds(tmp_path, ENCODINGS, ROWS, zstd=zstd)
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"/{tmp_path.name}/", recursive=True)
    data = ph.read(f"memory://{tmp_path.name}")
    assert list(data) == ROWS
    assert sorted(row["n"] for row in data.shuffle()) == list(range(60))


@pytest.mark.slow
def test_s3_with_worker_processes(tmp_path, tmp_path_factory):
    mds(tmp_path, ENCODINGS, ROWS, zstd=True)
    with s3_server(tmp_path_factory.mktemp("s3")) as (options, system):
        system.put(f"{tmp_path}/", "data/mds/", recursive=True)
        batches = ph.read("s3://data/mds", storage_options=options).shuffle().batch(7)
        with loader(batches, workers=2, executor="processes") as far:
            assert same_batches(far, loader(ph.read(tmp_path).shuffle().batch(7)))
