"""Damage to any field is a clear error. Only a value itself can change unnoticed."""

import copy
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from formats.foreign import writers
from helpers import loader

import packhorse as ph

DOCUMENTS = [[1, 2, 3], [4], list(range(5, 15)), [15, 16], [17]]
IDS = list(range(1, 18))
ROWS = [{"input_ids": ids, "n": n, "text": "é" * n} for n, ids in enumerate(DOCUMENTS)]
ENCODINGS = {"input_ids": "ndarray:int32", "n": "int", "text": "str"}


def outcome(folder, **options):
    """All rows, once they have been through the kernels too; or None if they are refused."""
    try:
        data = ph.read(folder, **options)
        rows = list(data)
        if "input_ids" in data.column_names:
            list(loader(data.shuffle().pack(4).batch(2), workers=0))
    except ph.DataError:
        return None
    return rows


def ids_of(rows):
    return [int(id) for row in rows for id in row["input_ids"]]


def damaged(path, places, seed=0, widths=(1,)):
    """Each of some changes to a file in turn: other bytes at each of the places, and cuts."""
    whole, rng = path.read_bytes(), np.random.default_rng(seed)
    for at in places:
        for width in widths:
            for fill in (b"\xff" * width, bytes(width), rng.bytes(width)):
                changed = (whole[:at] + fill + whole[at + width :])[: len(whole)]
                if changed != whole:
                    path.write_bytes(changed)
                    yield at
    path.write_bytes(whole)


def cut(path, step=1):
    whole = path.read_bytes()
    for size in [*range(0, len(whole), step), len(whole) + 1]:
        path.write_bytes((whole + b"\1")[:size])
        yield size
    path.write_bytes(whole)


@pytest.fixture(autouse=True)
def _no_huge_allocation():
    # Compiling the kernels is not to be counted.
    list(loader(ph.from_tokens(DOCUMENTS).shuffle().pack(4).batch(2), workers=0))
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000_000


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_every_byte_of_a_megatron_index(tmp_path, shards):
    index = writers.megatron(tmp_path / "a", DOCUMENTS).with_suffix(".idx")
    if shards == 2:
        writers.megatron(tmp_path / "b", [[]])
    documents_begin = index.stat().st_size - 8 * 6
    for at in damaged(index, range(index.stat().st_size), widths=(1, 8)[:shards]):
        rows = outcome(tmp_path)
        # A document's first sequence may become another that is as plausible, as may the sign.
        assert rows is None or ((at + 8 > documents_begin or at == 17) and ids_of(rows) == IDS), at
    for path in (index, index.with_suffix(".bin")):
        assert all(outcome(tmp_path) is None for _ in cut(path))


def test_every_field_of_the_header_of_llm_c(tmp_path):
    path = writers.llm_c(tmp_path / "a.bin", IDS)
    assert all(outcome(path, eos=4) is None for _ in damaged(path, range(12), widths=(1, 4)))
    assert all(outcome(path) is None for _ in cut(path, 7))


@pytest.mark.slow
@pytest.mark.parametrize("zstd", [False, True])
def test_every_field_of_an_mds_shard(tmp_path, zstd):
    (shard,) = writers.mds(tmp_path, ENCODINGS, ROWS, zstd=zstd).glob("shard.*")
    size = shard.stat().st_size
    # The offsets, some of the JSON, and the last three samples.
    places = (
        range(0, size, 3) if zstd else [*range(28), *range(28, 200, 9), *range(size - 130, size)]
    )
    for at in damaged(shard, places):
        if (rows := outcome(tmp_path)) is not None:
            assert [len(row["input_ids"]) for row in rows] == list(map(len, DOCUMENTS)), at
            assert zstd or at >= 4 * 7
    assert all(outcome(tmp_path) is None for _ in cut(shard, 11))


@pytest.mark.slow
def test_bytes_all_over_an_arrow_stream(tmp_path):
    table = pa.Table.from_pylist([row | {"tags": [[row["text"]]], "x": [0.5]} for row in ROWS])
    path = writers.saved(tmp_path, table, files=1, batch=3) / "data-1.arrow"
    for at in damaged(path, range(0, path.stat().st_size, 4)):
        rows = outcome(tmp_path)
        assert rows is None or len(rows) == 5, at
    assert all(outcome(tmp_path) is None for _ in cut(path, 8))


@pytest.mark.slow
def test_the_headers_of_a_tar(tmp_path):
    path = writers.tar(tmp_path / "a.tar", [{"txt": "a", "npy": np.arange(2)}] * 2)
    whole = outcome(path)
    for at in damaged(
        path, (1024 + n for n in (0, 100, 108, 116, 124, 134, 136, 148, 156, 157, 257, 345))
    ):
        assert outcome(path) in (None, whole), at
    for at in damaged(path, range(1536, 1536 + 80, 4)):
        rows = outcome(path)
        assert rows is None or rows[1]["txt"] == "a", at


def changes_to(value):
    """A JSON value with each of its parts removed, or replaced with something else."""
    yield from (None, -1, 2**40, 3, 0.5, "x", [], {}, [None], True)
    keys = range(len(value)) if type(value) is list else value if type(value) is dict else ()
    for key in keys:
        changed = copy.copy(value)
        del changed[key]
        yield changed
        for other in changes_to(value[key]):
            changed = copy.copy(value)
            changed[key] = other
            yield changed


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("index.json", marks=pytest.mark.slow),
        "state.json",
        "dataset_info.json",
    ],
)
def test_every_field_of_an_index_in_json(tmp_path, name):
    if name == "index.json":
        writers.mds(tmp_path, ENCODINGS, ROWS, zstd=True)
    else:
        classes = {"n": {"_type": "ClassLabel", "names": list("abcde")}}
        writers.saved(tmp_path, pa.Table.from_pylist(ROWS), files=1, features=classes)
    path, whole = tmp_path / name, repr(outcome(tmp_path))
    assert whole != "None"
    for changed in changes_to(json.loads(path.read_text())):
        path.write_text(json.dumps(changed))
        assert repr(outcome(tmp_path)) in ("None", whole), changed
