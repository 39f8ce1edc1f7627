"""Handing rows to other libraries, and saving them as files."""

import csv
import datetime
import gzip
import io
import json
import math
import random
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_jsonl

import packhorse as ph

slow = pytest.mark.slow
FORMULAS = ["=1+1", "+1+a", "-a", "@SUM(A1)", "\t=a", "\r=a", " =a", "＝a", '=HYPERLINK("a","b")']
CONVERTED = [
    "007",
    "12",
    "1e5",
    "2.50",
    "1/2",
    "2024-01-02",
    "12:30 PM",
    "5%",
    "TRUE",
    "SEPT2",
    "#N/A",
]
PLAIN = ["café 日本", 'a "b", c', "a\r\nb\rc\nd", "", " ", "NA", "Total", "3 cats", "a\tb", "a;b"]
TEXTS = [*FORMULAS, *CONVERTED, *PLAIN, "'", "'=a", "'Tis", "inf", "nan", None]
CHATS = [
    {"messages": [{"role": "user", "content": f"q{n}"}], "extra": extra, "score": score}
    for n, (extra, score) in enumerate([({"a": 1}, 1), ({"b": [2]}, 2.5), ("c", None)])
]


def plain(rows):
    return [{k: v.tolist() if hasattr(v, "tolist") else v for k, v in row.items()} for row in rows]


def address(column, buffer=-1):
    return column.chunk(0).buffers()[buffer].address


@pytest.fixture
def chats(tmp_path):
    write_jsonl(tmp_path / "chats.jsonl", CHATS)
    return ph.read(tmp_path / "chats.jsonl")


@pytest.fixture
def docs(tmp_path):
    write_jsonl(
        tmp_path / "docs.jsonl",
        [{"text": "ab" * (n + 1), "n": n, "y": "pq"[n % 2]} for n in range(9)],
    )
    return ph.read(tmp_path / "docs.jsonl")


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.take(0),
        lambda data: data.shuffle(3).skip(2),
        lambda data: data.sample(balance="y", size=20),
        lambda data: data.map(lambda row: {"half": row["n"] / 2}).rename_columns({"n": "m"}),
        pytest.param(lambda data: data.tokenize("bytes").shuffle(1), marks=slow),
        pytest.param(lambda data: data.tokenize("bytes").windows(4), marks=slow),
        pytest.param(lambda data: data.tokenize("bytes").pack(20), marks=slow),
    ],
)
def test_a_table_has_the_rows_that_iterating_gives(docs, change):
    data = change(docs)
    assert data.to_arrow().column_names == data.column_names
    assert data.to_arrow().to_pylist() == plain(data)


def test_arrow_shares_the_memory_of_arrays_and_stores(docs):
    x, ids = np.arange(12.0).reshape(6, 2), np.arange(9, dtype=np.uint16)
    assert address(ph.from_dict({"x": x}).skip(2).to_arrow()["x"]) == x[2:].ctypes.data
    assert (
        address(ph.from_tokens(ids, offsets=[0, 4, 9]).to_arrow()["input_ids"]) == ids.ctypes.data
    )
    stored = docs._pipeline.source.store.store.column("text").buffers()[-1].address
    assert address(docs.select_columns("text").skip(3).to_arrow()["text"]) == stored


def test_json_gets_plain_types_only_where_they_keep_its_values(chats):
    table = chats.to_arrow()
    assert table["messages"].to_pylist() == [row["messages"] for row in CHATS]
    assert table["score"].to_pylist() == [1, 2.5, None]
    assert list(map(json.loads, table["extra"].to_pylist())) == [row["extra"] for row in CHATS]


def test_batches_are_refused(docs):
    with pytest.raises(ph.PipelineError, match="Leave out .batch"):
        docs.batch(2).to_arrow()


@slow
def test_pandas_gets_the_values_and_shares_memory(chats, docs):
    pytest.importorskip("pandas")
    assert chats.to_pandas()["extra"].tolist() == [row["extra"] for row in CHATS]
    x = np.arange(300_000.0)
    assert ph.from_dict({"x": x, "y": x}).to_pandas()["y"].to_numpy().ctypes.data == x.ctypes.data
    assert ph.from_dict({"id": [2**60 + 1, None]}).to_pandas()["id"][0] == 2**60 + 1
    ids = docs.tokenize("bytes").skip(1).to_pandas()["input_ids"][0]
    assert (ids.dtype, ids.tolist()) == (np.int64, [97, 98, 97, 98, 256])


@slow
def test_datasets_gets_classes_images_and_json_and_shares_memory(chats, docs, tmp_path):
    datasets, image = pytest.importorskip("datasets"), pytest.importorskip("PIL.Image")
    assert list(chats.to_datasets()) == CHATS
    data = docs.apply(ph.Classes(["q", "p"], "y"))
    theirs = data.to_datasets()
    assert theirs.features["y"] == datasets.ClassLabel(names=["q", "p"])
    assert list(theirs) == plain(data)
    for name in ("text", "n"):
        assert address(theirs.data.column(name)) == address(docs.to_arrow()[name])
    data.save(tmp_path / "a.parquet")
    assert datasets.Features.from_arrow_schema(pq.read_schema(tmp_path / "a.parquet"))[
        "y"
    ].names == ["q", "p"]
    pictures = [image.new("RGB", (2, 3), (n, 0, 9)) for n in range(2)]
    shown = ph.from_dict({"image": pictures}).to_datasets()
    assert [row["image"].tobytes() for row in shown] == [each.tobytes() for each in pictures]


@slow
def test_trl_and_transformers_take_the_ids_and_labels(docs):
    trl, transformers = pytest.importorskip("trl"), pytest.importorskip("transformers")
    data = docs.tokenize("bytes").select_columns("input_ids").skip(1)
    labelled = data.map(lambda row: {"labels": row["input_ids"].astype(np.uint16)}).cache()
    theirs = labelled.to_datasets()
    assert {each.feature.dtype for each in theirs.features.values()} == {"int32"}
    packed = trl.pack_dataset(theirs, 64)
    assert sum(map(len, packed["input_ids"])) == data.num_tokens
    batch = transformers.default_data_collator([theirs.with_format("torch")[2]])
    config = transformers.GPT2Config(vocab_size=257, n_embd=4, n_layer=1, n_head=1)
    assert transformers.GPT2LMHeadModel(config)(**batch).loss.isfinite()


@pytest.mark.parametrize("streamed", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize(
    "ending",
    ["parquet", "jsonl", "csv"]
    + [
        pytest.param(each, marks=slow)
        for each in ("TSV", "csv.gz", "jsonl.zst", "tsv.xz", "csv.bz2")
    ],
)
def test_a_file_gives_the_same_values_back(tmp_path, ending, streamed):
    size, path = len(TEXTS), tmp_path / f"out.{ending}"
    columns = {
        "=text": TEXTS,
        " 7": ["007"] * size,
        "empty": [""] * size,
        "none": [None] * size,
        "int": [-(2**63), None, *range(size - 2)],
        "float": [-0.0, 1.7e308, 5e-324, 1e15, None, *map(float, range(size - 5))],
        "single": np.linspace(-1, 1, size, dtype=np.float32),
        "bool": [None, *[True, False] * size][:size],
    }
    data = ph.from_dict(columns)
    saved = (data.stream() if streamed else data).save(path)
    for back in (saved, ph.read(path), *[ph.stream(path)] * streamed):
        assert repr(plain(back)) == repr(plain(data))
    assert [each.name for each in tmp_path.iterdir()] == [path.name]


def test_a_spreadsheet_finds_no_formula_and_converts_no_text(tmp_path):
    texts = FORMULAS + CONVERTED + PLAIN
    numbers = [-1.5, -math.inf, math.nan] * 10
    ph.from_dict({"@a": texts, "n": [-3] * 30, "x": numbers}).save(tmp_path / "a.csv")
    written = (tmp_path / "a.csv").read_bytes()
    assert written.startswith(b"\xef\xbb\xbf")
    header, *rows = csv.reader(io.StringIO(written.decode("utf-8-sig"), newline=""))
    assert header == ["'@a", "n", "x"]
    assert [row[0] for row in rows] == [f"'{each}" for each in FORMULAS + CONVERTED] + PLAIN
    assert [row[1:] for row in rows[:2]] == [["-3", "-1.5"], ["-3", "-1e999"]]
    assert repr(ph.read(tmp_path / "a.csv")["x"].tolist()) == repr(numbers)


def test_apostrophes_stay_in_other_peoples_files(tmp_path):
    for number, end in enumerate(["\n", "\r\n"]):
        text = end.join(['\ufeff"a","n"', '"\'=b",1', '"\'Tis",2', ""])
        (path := tmp_path / f"{number}.csv").write_bytes(text.encode())
        assert ph.read(path)["a"] == ["'=b", "'Tis"]


@slow
def test_a_saved_csv_takes_the_options_of_any(tmp_path):
    ph.from_dict({"a": ["007", "-", "8"], "b": [1, -9, 3], "c": ["x\ny"] * 3}).save(
        path := tmp_path / "a.csv"
    )
    data = ph.read(path, types={"a": "int"}, missing=["-", -9], columns=["b", "a"])
    assert list(data) == [{"b": 1, "a": 7}, {"b": None, "a": None}, {"b": 3, "a": 8}]
    assert data.origin(2).endswith("line 6")
    path.write_bytes(path.read_bytes() + b"1,2\n")
    with pytest.raises(ph.DataError, match="changed since it was saved"):
        ph.read(path)


@slow
def test_random_text_comes_back_from_a_csv_of_many_blocks(tmp_path):
    draw, signs = random.Random(0), [*"'\"\r\n\t ,;=-+.e019a\0\ufeff", "true", "inf", "é" * 300]
    columns = {
        n: ["".join(draw.choices(signs, k=draw.randrange(5))) for _ in range(15_000)] for n in "ab"
    }
    assert ph.from_dict(columns).save(tmp_path / "a.csv")[:] == columns
    for number, text in enumerate(columns["a"][:25]):
        assert list(ph.from_dict({text: [text]}).save(tmp_path / f"{number}.tsv")) == [{text: text}]


@slow
@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_nested_values_come_back(chats, docs, tmp_path, ending):
    assert list(chats.save(tmp_path / f"a.{ending}")) == CHATS
    pairs = pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2))
    others = ph.from_dict({"x": np.ones((3, 2, 2), np.float16), "e": [{}] * 3, "p": pairs})
    for number, data in enumerate([docs.tokenize("bytes").shuffle(), others]):
        assert plain(data.save(tmp_path / f"{number}.{ending}")) == plain(data)


def test_parquet_keeps_the_names_of_classes(docs, tmp_path):
    docs.apply(ph.Classes(["q", "p"], "y")).save(tmp_path / "a.parquet")
    assert list(ph.read(tmp_path / "a.parquet").classes.names) == ["q", "p"]


@slow
@pytest.mark.parametrize(
    ("ending", "values", "way_out"),
    [
        ("csv", [[1], [2, 3]], "jsonl"),
        ("csv", [1, "a"], "jsonl"),
        ("csv", [2**60 + 1, 0.5], "jsonl"),
        ("csv", [datetime.date(2020, 1, 2)], "parquet"),
        ("csv", np.array([1, 2**63], np.uint64), "parquet"),
        ("csv", [1, None], "parquet"),
        ("jsonl", [b"a"], "parquet"),
        ("jsonl", [[1.0], [math.inf]], "parquet"),
        ("jsonl", [{"a": "NaN"}, {"b": -math.inf}], "parquet"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, ending, values, way_out):
    data = ph.from_dict({"odd": values})
    with pytest.raises(ph.DataError, match=rf'olumn "odd".* as \.{way_out}'):
        data.save(tmp_path / f"a.{ending}")
    assert list(tmp_path.iterdir()) == []
    assert plain(data.save(tmp_path / f"a.{way_out}")) == plain(data)


@slow
@pytest.mark.parametrize("ending", ["parquet", "jsonl", "csv"])
def test_types_may_widen_and_columns_appear_late(tmp_path, monkeypatch, ending):
    monkeypatch.setattr("packhorse.loader.streams.storing._ROWS", 1000)
    rows = [{"x": n, "y": None} for n in range(3000)] + [{"x": 0.5, "y": "a"}]
    assert list(ph.from_generator(lambda: iter(rows)).save(tmp_path / f"a.{ending}")) == rows


def test_a_file_is_replaced_only_when_asked_and_only_by_a_whole_one(docs, tmp_path):
    docs.save(path := tmp_path / "a.jsonl.gz")
    before = path.stat()
    docs.save(path)
    with pytest.raises(ph.StoreError, match="overwrite=True"):
        docs.take(2).save(path)
    with pytest.raises(ZeroDivisionError):
        docs.map(lambda row: {"z": 1 / (8 - row["n"])}).save(path, overwrite=True)
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    docs.take(2).save(path, overwrite=True)
    assert list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines())) == list(docs)[:2]


@slow
def test_the_input_is_never_replaced(docs, tmp_path):
    (link := tmp_path / "link.jsonl").symlink_to(path := tmp_path / "docs.jsonl")
    streams = [
        ph.stream(path).take(2),
        docs.stream(),
        ph.mix({"a": ph.stream(path), "b": ph.stream(path)}),
    ]
    for data in (docs.take(2), docs.tokenize("bytes"), docs.cache(), *streams):
        with pytest.raises(ph.StoreError, match="came from"):
            data.save(link, overwrite=True)


def test_a_store_with_the_name_of_a_file_still_opens(docs, tmp_path):
    docs.save(path := tmp_path / "old.parquet", format="store")
    assert path.is_dir()
    assert list(ph.read(path)) == list(ph.stream(path)) == list(docs)
    with pytest.raises(ph.StoreError, match='format="store"'):
        docs.save(path, overwrite=True)


@slow
def test_a_stream_is_saved_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("packhorse.store.parts.PART_BYTES", 1 << 20)
    stream = ph.from_generator(lambda: ({"text": f"a{n:9}" * 200} for n in range(20_000)))
    stream.take(2).save(tmp_path / "warm.jsonl")
    tracemalloc.start()
    try:
        stream.save(tmp_path / "a.jsonl")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "a.jsonl").stat().st_size / 3
