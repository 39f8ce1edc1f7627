"""The cases of test_recordings.py, each a function that makes its inputs and gives a pipeline.

Functions that the library runs have names, since messages know a lambda by its line. Where one is
part of a cache key it is a builtin, since byte code differs between versions of Python.
"""

import dataclasses
from functools import partial

import numpy as np
import pyarrow as pa
from golden import recorded_inputs as data
from golden.recorded_inputs import DOCUMENTS, EOS, LENGTHS, ROWS, TEXTS, jsonl, tokens, write
from golden.recorder import IN, OUT, Run, inline, of_batches, of_refusal, of_rows

import packhorse as ph


@dataclasses.dataclass
class Sample:
    x: np.ndarray
    y: int


def doubled(row):
    return {"twice": row["n"] * 2}


def all_doubled(columns):
    return {"twice": np.asarray(columns["n"]) * 2}


def jittered(row, rng):
    return {"n": row["n"] + 100 * int(rng.integers(9))}


def shifted(row):
    return {"input_ids": np.asarray(row["input_ids"]) + 1}


def shortened(row):
    return {"input_ids": row["input_ids"][1:]}


def words(columns):
    return {"text": [word for text in columns["text"] for word in text.split()]}


def is_kept(row):
    return row["n"] % 4 != 1


def failing(row):
    if row["n"] == 5:
        raise ZeroDivisionError("five")
    return row


def halved(scan):
    return {"image": scan["image"] / 2}


def brightest(row):
    return {"top": row["scan"]["image"].max()}


def summed(rows):
    return {
        "sum": np.array([sum(row["n"] for row in rows)]),
        "texts": [row["text"] for row in rows],
    }


def generate(shard):
    for n in range(shard, 22, 4):
        yield {"input_ids": DOCUMENTS[n], "n": n}


def generate_all():
    yield from ROWS


def breaking():
    yield from ROWS[:3]
    raise ZeroDivisionError("broken")


def second_half(at, length):
    return int(at >= length // 2)


def label(at, length):
    return -100 if at < length // 3 else at + 1


def weight(at, length):
    return at / 4


def table():
    return ph.read(jsonl())


def csv():
    return ph.read(data.csv())


def text_tokens():
    return table().tokenize("bytes")


def streamed():
    return ph.stream(data.shards())


def streamed_tokens():
    return streamed().tokenize("bytes")


def in_place(kept="rows", **options):
    return ph.read(data.parquet(kept), cache=False, **options)


def own_tokens():
    return ph.from_dataset([{"input_ids": ids, "n": n} for n, ids in enumerate(DOCUMENTS)])


def own_images():
    rows = [
        {"input_ids": ids, "labels": ids, "images": [np.full((3, 2, 2), n, "f4")] * (n % 3)}
        for n, ids in enumerate(DOCUMENTS)
    ]
    return ph.from_dataset(rows)


def tuples():
    return ph.from_dataset([(n, n) for n in range(4)])


def arrays():
    columns = {"x": np.arange(26, dtype="f2").reshape(13, 2), "y": np.arange(13, dtype="u1")}
    return ph.from_dict(columns | {"ragged": [[n / 2] * (n % 4) for n in range(13)]})


def two_sources():
    return {"a": tokens(), "b": ph.read(data.megatron()).take(9)}


def stored(rows, **options):
    rows.save(OUT / "a")
    return ph.read(OUT / "a", **options)


def in_splits():
    jsonl(ROWS[:9], "train.jsonl")
    return jsonl(ROWS[9:], "test.jsonl").parent


def in_parts(**options):
    paths = data.shards()
    return [ph.prepare(paths, OUT / "a", part=(n, 2), **options) for n in (1, 0)][-1]


def as_megatron(documents):
    documents.save(OUT / "a", format="megatron")
    return tokens()  # The new files have the time of their writing, which a key would hold.


def read_text(**options):
    return ph.read(write("a.txt", "one two\r\nred\n\nsum <end> is\n\n\ncafé<end>a\n"), **options)


def read_cells(text, name="a.csv", **options):
    return ph.read(write(name, text), **options)


SCALER = ph.Standardizer({"x": 0.5, "n": 8.0}, {"x": 0.25, "n": 4.0})
HALVES = {"train": 0.7, "val": 0.3}
NESTED = [{"a": {"k": [n]}, "b": [1, 2.5, None, "x"][n], "c": [[n]] * n} for n in range(4)]

FORMATS = {
    "text": read_text,
    "text lines": lambda: read_text(rows="line", blank_lines="drop"),
    "text paragraphs": lambda: read_text(rows="paragraph", encoding="utf-8", max_row_bytes=999),
    "text separator": lambda: read_text(separator="<end>", line_ends="keep"),
    "text gzip": lambda: ph.read(write("a.txt.gz", data.gzipped(b"a\nb\n")), rows="line"),
    "text parallel": lambda: ph.read(data.parallel_text(), rows="line", blank_lines="keep"),
    "jsonl": table,
    "jsonl options": lambda: ph.read(jsonl(), columns=["n", "text"], max_row_bytes=999),
    "jsonl encoding": lambda: read_cells(
        b'{"a": "\xe9"}', "a.x", format="jsonl", encoding="cp1252"
    ),
    "jsonl nested": lambda: ph.read(jsonl(NESTED)),
    "jsonl shards": lambda: ph.read(data.shards()),
    "jsonl partitions": lambda: ph.read(data.partitions("jsonl")),
    "jsonl zip": lambda: ph.read(write("a.zip", data.zipped({"a.jsonl": data.lines_of(ROWS)}))),
    "jsonl split": lambda: ph.read(in_splits(), split="test"),
    "jsonl at a url": lambda: ph.read(data.served(jsonl().parent) + "a.jsonl"),
    "json array": lambda: read_cells('[{"a": 1, "b": "x"},\n {"a": 2}]', "a.json"),
    "json array columns": lambda: read_cells('[{"a": 1, "b": "x"}]', "a.json", columns="b"),
    "csv": csv,
    "csv options": lambda: read_cells(
        "title\nid;price;note\n1;2,5;'a;b'\n2;?;café\n".encode("cp1252"),
        delimiter=";",
        quote="'",
        header=1,
        types={"id": "string"},
        missing={"price": ["?"]},
        decimal=",",
        extra_rows="keep",
        encoding="cp1252",
        line_ends="keep",
        max_row_bytes=999,
    ),
    "csv names": lambda: read_cells("1,2\n3,-\n", header=["a", "b"], types="float", missing=["-"]),
    "csv respelled": lambda: read_cells("code,n\n250.10,1\n250.1,2\n3.5,3\n"),
    "tsv": lambda: read_cells(data.table_of(ROWS, "\t"), "a.tsv"),
    "tsv options": lambda: read_cells('a"\t1\nb\t2\n', "a.tsv", header=False, quote=None),
    "sheet": lambda: ph.read(data.workbook(one=ROWS)),
    "sheet options": lambda: ph.read(
        data.workbook(one=ROWS[:5], two=ROWS[5:]),
        sheet="two",
        header=0,
        types={"n": "float"},
        missing=["a"],
        extra_rows="keep",
        columns=["n", "topic"],
    ),
    "parquet": lambda: ph.read(data.parquet()),
    "parquet columns": lambda: ph.read(data.parquet(), columns=["x", "text"]),
    "parquet typed": lambda: ph.read(data.parquet("typed")),
    "parquet partitions": lambda: ph.read(data.partitions("parquet")),
    "parquet in place": in_place,
    "parquet in place options": lambda: in_place(columns=["x", "n"], max_block_bytes=99_999),
    "parquet in place typed": lambda: in_place("typed"),
    "parquet in place partitions": lambda: ph.read(data.partitions("parquet"), cache=False),
    "arrow": lambda: ph.read(data.arrow()),
    "arrow stream columns": lambda: ph.read(data.arrow(pa.ipc.new_stream), columns="topic"),
    "npy": lambda: read_cells(data.npy(np.arange(24, dtype="f4").reshape(4, 3, 2)), "a.npy"),
    "npz columns": lambda: read_cells(
        data.zipped({f"{name}.npy": data.npy(np.arange(5, dtype="i2")) for name in "ab"}),
        "a.npz",
        columns="b",
    ),
    "tar": lambda: ph.read(data.tars()),
    "tar columns": lambda: ph.read(data.tars(), columns=["cls", "txt"], max_row_bytes=9999),
    "tar copied": lambda: ph.read(data.tars(), cache=True, max_row_bytes=9999),
    "tar gzip": lambda: read_cells(data.gzipped((data.tars() / "00.tar").read_bytes()), "a.tgz"),
    "image folders": lambda: ph.read(data.class_folders()),
    "image folders options": lambda: ph.read(
        data.class_folders(), size=(4, 8), fit="pad", mode="L", page=0, classes=["cat", "dog"]
    ),
    "image metadata": lambda: ph.read(data.with_metadata()),
    "image metadata options": lambda: ph.read(data.with_metadata(table="csv"), size=4, mode="RGBA"),
    "audio folders": lambda: ph.read(data.class_folders(data.wav, "wav")),
    "audio folders options": lambda: ph.read(
        data.class_folders(partial(data.wav, channels=2), "wav"), mono=False, rate=8000
    ),
    "audio metadata": lambda: ph.read(data.with_metadata(data.wav, "wav")),
    "flat": lambda: ph.read(data.flat(), dtype="uint16"),
    "flat eos": lambda: ph.read(data.flat(), dtype="uint16", eos=EOS, eos_at="end"),
    "llm.c": lambda: ph.read(data.llm_c(), eos=EOS),
    "megatron": lambda: ph.read(data.megatron()),
    "megatron sequences": lambda: ph.read(data.megatron(dtype="int32"), rows="sequence"),
    "megatron copied": lambda: ph.read(data.megatron_shards(), cache=True),
    "mds": lambda: ph.read(data.mds()),
    "mds columns": lambda: ph.read(data.mds(), columns=["text", "n"]),
    "mds zstd": lambda: ph.read(data.mds(zstd=True)),
    "save_to_disk": lambda: ph.read(data.saved_to_disk()),
    "save_to_disk copied": lambda: ph.read(data.saved_to_disk(), columns="label", cache=True),
    "store": lambda: stored(text_tokens(), verify=True),
    "store at a url": lambda: data.at_url(text_tokens()),
    "from_dict": arrays,
    "from_dict arrow": lambda: ph.from_dict(pa.Table.from_pylist(ROWS)),
    "from_tokens": lambda: ph.from_tokens(np.arange(9, dtype="u2"), [0, 2, 2, 9], pad_id=7),
    "from_dataset": own_tokens,
    "from_dataset fingerprint": lambda: ph.from_dataset(ROWS, fingerprint="v1"),
    "scans": data.scans,
    "scans options": lambda: data.scans(
        ids=list("abcd"), columns={"age": [30, 41, 52, 63]}, orientation="LPS"
    ),
    "scans npy": lambda: data.npy_scans(fourth="channels"),
    "scans loaded": data.loaded_scans,
}

STEPS = {
    "stack": lambda: table().stack(["x", "n"]),
    "stack into": lambda: arrays().stack(["y", "x"], into="both"),
    "fill_missing": lambda: csv().fill_missing(0),
    "fill_missing by column": lambda: csv().fill_missing({"x": 2.5, "text": "none"}),
    "drop_missing": lambda: csv().drop_missing("x"),
    "standardizer": lambda: csv().apply(SCALER),
    "standardizer fitted": lambda: (rows := table().take(16)).apply(ph.Standardizer.fit(rows, "n")),
    "classes": lambda: ph.from_dict({"kind": list("abca")}).apply(
        ph.Classes(["c", "a", "b"], "kind")
    ),
    "classes fitted": lambda: (rows := csv()).apply(ph.Classes.fit(rows, "topic"), SCALER),
    "vocab": lambda: (rows := table()).tokenize(ph.Vocab.fit(rows)),
    "vocab options": lambda: table().tokenize(ph.Vocab(["one", "a"], lower=True, form="NFKC")),
    "images": lambda: data.manifest().images("file"),
    "images options": lambda: data.manifest().images(
        "file", size=(4, 4), mode="F", fit="crop", page=0, root=IN / "media"
    ),
    "images masks": lambda: data.manifest(data.mask, "pgm").images("file", mode="P", size=(2, 3)),
    "images of bytes": lambda: ph.read(data.tars(), columns="png").images("png"),
    "audio": lambda: data.manifest(data.wav, "wav").audio("file"),
    "audio segments": lambda: data.manifest(data.wav, "wav", offset=0.0005, duration=0.001).audio(
        "file", rate=8000, mono=False
    ),
    "audio ends": lambda: data.manifest(data.wav, "wav", a=0.0005, b=0.001).audio(
        "file", offset="a", end="b"
    ),
    "rename_columns": lambda: table().rename_columns({"n": "number"}),
    "select_columns": lambda: in_place().select_columns(["topic", "n"]),
    "remove_columns": lambda: ph.read(data.mds()).remove_columns("text"),
    "select": lambda: table().select([5, 1, 5, 20]),
    "take and skip": lambda: table().skip(3).take(6),
    "shuffle and take": lambda: tokens().shuffle(3).take(6),
    "split": lambda: table().split(HALVES, seed=1, stratify="topic")["val"],
    "split stable": lambda: table().split(HALVES, group="text", stable=True)["train"],
    "folds": lambda: table().folds(3, group="x")[1]["val"],
    "map": lambda: table().map(doubled, remove_columns="x"),
    "map version": lambda: (
        table().map(partial(dict, more=1), version=1, remove_columns="x").cache()
    ),
    "map version batched": lambda: table().map(dict, batched=True, version="b").tokenize("bytes"),
    "map more rows": lambda: (
        table().select_columns("text").map(words, batched=True).cache(workers=0)
    ),
    "filter": lambda: table().filter(is_kept, workers=0).cache(),
    "cache of a store": lambda: text_tokens().select_columns("input_ids").cache(),
    "learned tokens": lambda: data.token_rows(labels=label, loss_mask=second_half).cache(),
    "slices": lambda: data.scans().slices(),
    "slices options": lambda: data.scans().slices(
        "coronal", context=1, size=(6, 4), fit="crop", fill={"mask": -100}, geometry=True
    ),
    "slices chosen": lambda: data.scans(ids=list("abcd")).slices(indices={"b": [4, 1], "d": [0]}),
    "slices labelled": lambda: data.scans().slices(0, only_labelled=True, size=6),
    "slices in time": lambda: data.npy_scans(fourth="time").take(1).slices(),
    "slices of a map": lambda: data.scans().map(dict, version=1, shapes="measure").slices(),
    "patches": lambda: data.scans().patches((4, 4, 3), stride=2),
    "patches padded": lambda: data.scans().patches(5, fit="pad", fill=-1, geometry=True),
    "tokenize": text_tokens,
    "tokenize out": lambda: csv().tokenize("bytes", column="topic", eos=False, out=OUT / "a"),
    "tokenize file": lambda: table().tokenize(data.tokenizer_file(), eos="</s>", out=OUT / "a"),
    "tokenize specials": lambda: ph.from_dict({"text": ["a </s> a", "", None]}).tokenize(
        data.tokenizer_file(), eos=1, special_tokens=True
    ),
    "chat": data.chats,
    "chat options": lambda: data.chats(
        [{"q": text, "a": "red"} for text in TEXTS[:5]],
        fields={"prompt": "q", "completion": "a"},
        roles={"customer": "user"},
        learn="last",
        system="sum",
        template=data.TEMPLATE + " ",
        template_options={"unused": 1},
        special_tokens=True,
        parse_arguments=True,
        drop_weights=True,
        nulls="drop",
    ),
    "chat skips": lambda: data.chats(
        [*data.CHATS[:3], {"messages": data.turns("a")}, {"messages": [{"role": "cook"}]}],
        on_error="skip",
    ),
    "chat pairs": lambda: data.chats(data.PAIRS, learn="all"),
    "chat images": data.image_chats,
    "stream saved": lambda: streamed().filter(is_kept).tokenize("bytes").save(OUT / "a"),
    "stream cached": lambda: ph.stream(data.csv()).fill_missing(0).stack(["x", "n"]).cache(),
    "prepare": lambda: ph.prepare(data.shards(), OUT / "a", tokenizer="bytes"),
    "prepare rows": lambda: ph.prepare(data.csv(), OUT / "a", columns=["x", "text"]),
    "prepare in parts": lambda: in_parts(tokenizer="bytes", eos=False),
    "prepare chats": lambda: ph.prepare(
        jsonl(data.CHATS), OUT / "a", chat=data.chat_model(), chat_options={"learn": "last"}
    ),
    "megatron output": lambda: as_megatron(text_tokens()),
    "megatron output wide": lambda: as_megatron(ph.from_tokens([[70_000, 1], [], [2]])),
}

BATCHES = {
    "memory": lambda: arrays().batch(4),
    "memory single rows": lambda: arrays().take(5).shuffle(1),
    "memory drop_last": lambda: arrays().shuffle(1).batch(3, drop_last=True),
    "memory accumulate": lambda: Run(arrays().shuffle(2).batch(2), {"accumulate": 2}),
    "table labels": lambda: (
        csv().fill_missing(0).apply(SCALER).stack(["x", "n"]).shuffle(2).batch(5, labels="topic")
    ),
    "table split": lambda: table().split(HALVES, stratify="topic")["train"].shuffle(3).batch(4),
    "table sample": lambda: table().sample(balance="topic", size=14, seed=1).batch(4),
    "table sample weights": lambda: table().sample(weights="x", replace=False).batch(5),
    "table repeat": lambda: table().take(7).shuffle(1).repeat(2).batch(4),
    "table collate": lambda: table().shuffle(4).batch(6, collate=summed),
    "table nested": lambda: ph.read(jsonl(NESTED), columns="a").batch(3),
    "map": lambda: table().map(doubled).filter(is_kept, workers=0).shuffle(1).batch(5),
    "map batched": lambda: in_place().map(all_doubled, batched=True).batch(6),
    "map random": lambda: (
        table().map(jittered, random=True).sample(weights=LENGTHS, size=12).batch(4)
    ),
    "map skips": lambda: Run(table().map(failing).shuffle(1).batch(6), {"on_error": "skip"}),
    "own tuples": lambda: ph.from_dataset([(np.full(2, n), n, str(n)) for n in range(9)]).batch(4),
    "own dataclasses": lambda: (
        ph.from_dataset([Sample(np.full(2, n, "f4"), n) for n in range(7)]).shuffle(1).batch(3)
    ),
    "own arrays": lambda: ph.from_dataset(np.arange(18, dtype="i2").reshape(9, 2)).batch(4),
    "own padded": lambda: own_tokens().shuffle(1).batch(6, labels=True),
    "own bucket": lambda: own_tokens().shuffle(1).bucket(max_tokens=50),
    "own pack": lambda: own_tokens().shuffle(1).pack(16, lengths=LENGTHS).batch(3),
    "own windows": lambda: own_tokens().windows(12).batch(4),
    "own images": lambda: own_images().shuffle(1).pack(24, max_images=3).batch(2),
    "padded": lambda: tokens().batch(6),
    "padded left": lambda: (
        tokens().shuffle(1).batch(6, labels=True, side="left", pad_to=8, pad_id=9)
    ),
    "padded truncate": lambda: text_tokens().batch(
        6, max_length=9, pad_to="max_length", labels=True
    ),
    "padded drop": lambda: tokens().shuffle(2).batch(5, max_length=9, overflow="drop"),
    "padded topics": lambda: text_tokens().shuffle(2).batch(6, labels="topic"),
    "padded per token": lambda: data.token_rows(weights=weight, tags=second_half).batch(
        6, max_length=10, side="left"
    ),
    "padded masks": lambda: data.token_rows(assistant_masks=second_half).batch(6, labels=True),
    "padded labels": lambda: (
        data.token_rows(labels=label).sample(weights=LENGTHS, size=12).batch(4)
    ),
    "bucket": lambda: tokens().bucket(5),
    "bucket tokens": lambda: (
        text_tokens().shuffle(1).bucket(max_tokens=120, labels=True, window=12)
    ),
    "bucket drop": lambda: (
        tokens().sample(weights=LENGTHS, seed=2).bucket(4, max_length=9, overflow="drop", jitter=0)
    ),
    "bucket by column": lambda: table().shuffle(1).bucket(6, lengths="n", collate=summed),
    "pack ffd": lambda: tokens().shuffle(1).pack(16).batch(3),
    "pack greedy split": lambda: tokens().pack(8, method="greedy", overflow="split").batch(6),
    "pack balanced": lambda: text_tokens().shuffle(2).pack(32, method="balanced").batch(4),
    "pack truncate flat": lambda: tokens().pack(10, overflow="truncate", layout="flat").batch(4),
    "pack drop window": lambda: tokens().shuffle(3).pack(10, overflow="drop", window=8).batch(3),
    "pack single": lambda: ph.from_tokens([[1, 2], [], [3], [4, 5, 6], [7, 8]]).pack(3),
    "pack accumulate": lambda: Run(
        tokens().sample(weights=LENGTHS).pack(16).batch(2), {"accumulate": 2}
    ),
    "pack mapped": lambda: tokens().map(shifted).shuffle(1).pack(16).batch(3),
    "pack labels": lambda: data.token_rows(labels=label).shuffle(1).pack(12).batch(3),
    "pack masks": lambda: data.token_rows(completion_mask=second_half).shuffle(1).pack(9).batch(5),
    "pack gaps": lambda: ph.read(jsonl([{"input_ids": [1, 2]}, {"a": 1}] * 3)).pack(4).batch(1),
    "pack repeat": lambda: tokens().take(9).shuffle(1).repeat(2).pack(16).batch(3),
    "windows": lambda: text_tokens().windows(24).shuffle(1).batch(4),
    "windows stride": lambda: tokens().shuffle(1).windows(16, stride=9, tail="pad").batch(5),
    "windows within": lambda: tokens().windows(6, within_documents=True, labels=True).batch(5),
    "windows masks": lambda: data.token_rows(loss_mask=second_half).windows(12).batch(4),
    "windows mapped": lambda: tokens().map(shifted).windows(12, labels=True).map(dict).batch(4),
    "windows split": lambda: tokens().windows(8, stride=6).split(HALVES)["train"].batch(5),
    "store": lambda: stored(text_tokens()).shuffle(1).pack(32).batch(4),
    "url rows": lambda: data.at_url(data.many_tokens()).shuffle(1, open_blocks=2).batch(9000),
    "url pack": lambda: data.at_url(data.many_tokens()).shuffle(1).pack(128).batch(150),
    "url windows": lambda: data.at_url(tokens()).windows(12).shuffle(1).batch(4),
    "url bucket": lambda: data.at_url(text_tokens()).bucket(8),
    "flat windows": lambda: ph.read(data.flat(), dtype="uint16").windows(12).shuffle(1).batch(4),
    "flat pack": lambda: ph.read(data.flat(), dtype="uint16", eos=EOS).shuffle(1).pack(16).batch(4),
    "llm.c padded": lambda: ph.read(data.llm_c(), eos=EOS).shuffle(1).batch(6, labels=True),
    "llm.c windows": lambda: ph.read(data.llm_c()).windows(12).batch(4),
    "megatron pack": lambda: ph.read(data.megatron_shards()).shuffle(1).pack(12).batch(4),
    "megatron windows": lambda: ph.read(data.megatron_shards()).skip(2).windows(12).batch(4),
    "megatron bucket": lambda: (
        ph.read(data.megatron()).sample(weights=LENGTHS).bucket(max_tokens=48)
    ),
    "mds pack": lambda: ph.read(data.mds()).shuffle(1).pack(16, method="greedy").batch(4),
    "mds zstd": lambda: ph.read(data.mds(zstd=True)).shuffle(1, open_blocks=2).batch(4),
    "mds zstd pack": lambda: ph.read(data.mds(zstd=True)).shuffle(1).pack(16).batch(3),
    "save_to_disk": lambda: ph.read(data.saved_to_disk()).shuffle(1).bucket(6, labels="label"),
    "save_to_disk pack": lambda: ph.read(data.saved_to_disk()).pack(16).batch(3),
    "tar images": lambda: ph.read(data.tars()).images("png").shuffle(1).batch(6),
    "tar pack": lambda: data.tar_tokens().shuffle(1).pack(16).batch(3),
    "parquet blocks": lambda: in_place().shuffle(1, open_blocks=2).batch(4),
    "parquet split": lambda: in_place().split(HALVES)["train"].shuffle(2, lanes=2).batch(4),
    "parquet pack": lambda: in_place("tokens").shuffle(1, open_blocks=2).pack(16).batch(3),
    "parquet bucket": lambda: in_place("tokens").shuffle(1).bucket(max_tokens=60),
    "images": lambda: ph.read(data.class_folders(), size=4).shuffle(1).batch(4),
    "image masks": lambda: data.manifest(data.mask, "pgm").images("file", mode="P").batch(3),
    "audio": lambda: ph.read(data.class_folders(data.wav, "wav")).batch(4, max_length=30),
    "audio bucket": lambda: (
        data.manifest(data.wav, "wav").audio("file").shuffle(1).bucket(max_tokens=80)
    ),
    "scans whole": lambda: data.scans().shuffle(1).batch(1),
    "slices": lambda: (
        data.scans(columns={"age": range(4)}).slices().shuffle(1, open_blocks=2).batch(4)
    ),
    "slices whole_scans": lambda: data.scans().slices(0, size=6).batch(4, whole_scans=True),
    "slices mapped": lambda: (
        data.scans().map(halved).slices(with_volume=True).map(brightest).batch(5)
    ),
    "slices loaded": lambda: (
        data.loaded_scans().slices().split(HALVES)["train"].shuffle(1).batch(4)
    ),
    "patches": lambda: data.scans().patches(3, stride=3).shuffle(1).batch(8),
    "patches drawn": lambda: (
        data.scans().patches(3, count=3, foreground=0.5, seed=1).shuffle(2).batch(4)
    ),
    "chats padded": lambda: data.chats().shuffle(1).batch(4),
    "chats truncate": lambda: data.chats().batch(
        4, max_length=12, overflow="truncate", side="left"
    ),
    "chats bucket": lambda: data.chats().shuffle(1).bucket(max_tokens=64, max_length=20),
    "chats pack": lambda: data.chats().shuffle(1).pack(24).batch(2),
    "chats pack truncate": lambda: (
        data.chats().pack(14, overflow="truncate", layout="flat").batch(4)
    ),
    "pairs padded": lambda: data.chats(data.PAIRS).shuffle(1).batch(3),
    "pairs pack": lambda: data.chats(data.PAIRS).pack(52).batch(2),
    "image chats padded": lambda: data.image_chats().batch(2, dummy_image=True),
    "image chats pack": lambda: data.image_chats().shuffle(1).pack(32, max_images=2).batch(2),
    "fillers of a table": lambda: table().take(2).batch(2, labels="topic"),
    "fillers of collate": lambda: table().take(2).batch(2, collate=summed),
    "fillers of tuples": lambda: tuples().batch(1),
    "fillers of padding": lambda: tokens().take(4).bucket(1, labels=True, side="left"),
    "fillers of packs": lambda: data.token_rows(labels=label).take(3).pack(16).batch(2),
    "fillers of windows": lambda: tokens().take(3).windows(4).batch(2),
    "fillers of audio": lambda: data.manifest(data.wav, "wav").audio("file").take(2).batch(2),
    "fillers of chats": lambda: data.image_chats().take(2).batch(2),
    "stream": lambda: streamed().batch(6),
    "stream shuffle": lambda: streamed().shuffle(1, buffer=5, open_blocks=2).batch(4),
    "stream code": lambda: (
        streamed().filter(is_kept).map(jittered, random=True).shuffle(1).batch(5)
    ),
    "stream more rows": lambda: (
        ph.stream(jsonl(), columns="text").map(words, batched=True).batch(20)
    ),
    "stream skips": lambda: Run(
        ph.stream(write("a.jsonl", data.lines_of(ROWS[:7]) + "{\n")).map(failing).batch(3),
        {"on_error": "skip"},
    ),
    "stream take": lambda: streamed().shuffle(1, lanes=1).skip(2).take(7).repeat(2).batch(5),
    "stream csv": lambda: (
        ph.stream(data.csv()).fill_missing(0).apply(SCALER).stack(["x", "n"]).batch(8)
    ),
    "stream text": lambda: ph.stream(write("a.txt", "\n".join(TEXTS)), rows="line").batch(8),
    "stream parquet": lambda: (
        ph.stream(data.parquet()).rename_columns({"n": "m"}).shuffle(1).batch(5)
    ),
    "stream tars": lambda: ph.stream(data.tars()).images("png").shuffle(1, buffer=4).batch(6),
    "stream mds": lambda: ph.stream(data.mds()).shuffle(1).pack(16).batch(3),
    "stream at a url": lambda: ph.stream(data.served(data.shards()) + "{0..1}.jsonl").batch(4),
    "stream pack": lambda: streamed_tokens().shuffle(1, buffer=8).pack(32).batch(3),
    "stream pack drop": lambda: (
        streamed_tokens().pack(16, method="greedy", overflow="drop").batch(4)
    ),
    "stream pack labels": lambda: (
        data.token_rows(labels=label).stream(2).pack(12, labels=True).batch(4)
    ),
    "stream pack masks": lambda: data.token_rows(loss_mask=second_half).stream().pack(9).batch(6),
    "stream bucket": lambda: streamed_tokens().shuffle(1).bucket(max_tokens=90, max_length=18),
    "stream windows": lambda: streamed_tokens().windows(24, tail="pad").batch(5),
    "stream chats": lambda: data.chats(opened=ph.stream).shuffle(1).pack(24).batch(3),
    "stream image chats": lambda: data.image_chats(ph.stream).batch(4, dummy_image=True),
    "stream of a dataset": lambda: tokens().stream(shards=4).shuffle(1).batch(5, labels=True),
    "stream of slices": lambda: data.scans().slices().stream(2).batch(6),
    "stream of an iterable": lambda: ph.stream(range(9), fingerprint="v1").batch(4),
    "generator": lambda: ph.from_generator(generate_all).batch(8, collate=summed),
    "generator shards": lambda: (
        ph.from_generator(generate, shards=range(4)).shuffle(1).pack(16).batch(3)
    ),
    "mix rows": lambda: ph.mix({"a": table(), "b": in_place()}, {"a": 2, "b": 1}).batch(8),
    "mix all": lambda: ph.mix(two_sources(), stop="all", seed=1).bucket(8, labels=True),
    "mix tokens": lambda: (
        ph.mix({"a": text_tokens(), "b": streamed_tokens()}, by="tokens")
        .pack(20, overflow={"b": "drop"}, window=16)
        .batch(8)
    ),
    "mix never": lambda: Run(
        ph.mix({"a": data.many_tokens(), "b": data.many_tokens().skip(1)}, stop="never").batch(3),
        steps=2,
    ),
    "mix schedule": lambda: (
        ph.mix(two_sources(), {"a": 1, "b": 0}, schedule={8: {"a": 1, "b": 2}}).pack(16).batch(3)
    ),
    "mix windows": lambda: ph.mix(two_sources(), lanes=1).windows(12).batch(4),
    "mix chats": lambda: (
        ph.mix({"chats": data.chats(), "text": table().tokenize(data.chat_model())})
        .pack(24)
        .batch(4)
    ),
}


def drain(batches, **options):
    return list(inline(batches, **options))


def load(saved, batches):
    first, second = inline(saved), inline(batches)
    list(first.take(1))
    second.load_state_dict(first.state_dict())
    return list(second)


REFUSALS = {
    "pack without tokens": lambda: table().pack(8),
    "pack without tokens in place": lambda: in_place().pack(8),
    "pack without tokens of own": lambda: ph.from_dataset(ROWS).pack(8),
    "pack without tokens of a stream": lambda: drain(streamed().pack(8).batch(2)),
    "pack of floats": lambda: drain(
        ph.from_dict({"input_ids": [[0.5], [1.5, 2]]}).pack(8).batch(2)
    ),
    "pack of tuples": lambda: tuples().pack(8),
    "pack of a shortening map": lambda: drain(tokens().map(shortened).pack(16).batch(2)),
    "pack of wrong lengths": lambda: drain(own_tokens().pack(16, lengths=[3] * 22).batch(2)),
    "pack with a per-token column": lambda: drain(
        data.token_rows(weights=weight).pack(16).batch(2)
    ),
    "pack with a bad mask": lambda: drain(data.token_rows(loss_mask=max).pack(16).batch(2)),
    "pack with padding": lambda: drain(
        data.token_rows(attention_mask=second_half).pack(16).batch(2)
    ),
    "windows without tokens": lambda: csv().windows(8),
    "windows in place": lambda: in_place("tokens").windows(8),
    "windows after a random map": lambda: text_tokens().map(jittered, random=True).windows(8),
    "windows that leak": lambda: tokens().windows(8, stride=2).shuffle(1).skip(3),
    "bucket without lengths": lambda: table().bucket(4),
    "overflow of pack": lambda: text_tokens().pack(8, overflow="error"),
    "overflow of batch": lambda: text_tokens().batch(4, max_length=8, overflow="error"),
    "overflow of bucket": lambda: ph.read(data.megatron()).bucket(
        4, max_length=8, overflow="error"
    ),
    "overflow of max_tokens": lambda: drain(tokens().bucket(max_tokens=8)),
    "overflow of own": lambda: drain(own_tokens().batch(4, max_length=8, overflow="error")),
    "overflow of chat": lambda: data.chats().pack(12, overflow="error"),
    "overflow of chat split": lambda: data.chats().pack(12, overflow="split"),
    "overflow of chat images": lambda: data.image_chats().pack(64, max_images=2, overflow="error"),
    "overflow of stream pack": lambda: drain(streamed_tokens().pack(8, overflow="error").batch(2)),
    "overflow of stream batch": lambda: drain(
        streamed_tokens().batch(4, max_length=8, overflow="error")
    ),
    "overflow of mix": lambda: drain(
        ph.mix(two_sources()).pack(8, overflow={"b": "error"}).batch(2)
    ),
    "columns of tuples": lambda: drain(tuples().select_columns("a").batch(2)),
    "save of tuples": lambda: tuples().save(OUT / "a"),
    "tokenize of tuples": lambda: tuples().tokenize("bytes"),
    "missing column": lambda: table().select_columns("txet"),
    "missing column in place": lambda: in_place(columns="txet"),
    "missing column of mds": lambda: ph.read(data.mds()).tokenize("bytes", column="txet"),
    "missing value": lambda: drain(csv().shuffle(1).batch(4)),
    "missing value of a stream": lambda: drain(ph.stream(data.csv()).batch(4)),
    "stack of text": lambda: table().stack(["n", "text"])[0],
    "unknown class": lambda: list(table().apply(ph.Classes(["one"], "text"))),
    "tokenize of numbers": lambda: table().tokenize("bytes", column="n"),
    "failing map": lambda: drain(table().skip(2).map(failing).shuffle(1).batch(4)),
    "failing map in memory": lambda: drain(ph.from_dict({"n": range(9)}).map(failing).batch(4)),
    "failing map in place": lambda: drain(in_place().map(failing).batch(4)),
    "failing map of mds": lambda: drain(ph.read(data.mds()).map(failing).batch(4)),
    "failing map of own": lambda: drain(own_tokens().map(failing).pack(16).batch(4)),
    "failing map of slices": lambda: drain(
        data.scans(columns={"n": [3, 4, 5, 6]}).slices().map(failing).batch(4)
    ),
    "failing map of a stream": lambda: drain(streamed().map(failing).batch(4)),
    "failing map of a mix": lambda: drain(ph.mix({"a": table(), "b": csv()}).map(failing).batch(1)),
    "failing filter": lambda: table().filter(failing, workers=0),
    "failing generator": lambda: drain(ph.from_generator(breaking).batch(2)),
    "map of more rows": lambda: drain(table().map(words, batched=True).batch(4)),
    "cache of a random map": lambda: table().map(jittered, random=True).cache(),
    "save of drawn patches": lambda: data.scans().patches(3, count=2).save(OUT / "a"),
    "missing image": lambda: ph.read(jsonl([{"file": "no.png"}])).images("file")[0],
    "images of two sizes": lambda: drain(
        ph.from_dict({"image": [data.png(0), data.png(1, 2)]}).images().batch(2)
    ),
    "row out of range": lambda: table()[22],
    "length of a stream": lambda: len(inline(streamed().batch(2))),
    "split of a stream": lambda: streamed().split(HALVES),
    "slices of a table": lambda: table().slices(),
    "sample of slices": lambda: data.scans().slices().sample(balance="volume"),
    "sample in place": lambda: in_place().sample(weights=LENGTHS),
    "sample at a url": lambda: data.at_url(tokens()).sample(weights=LENGTHS),
    "whole_scans of a table": lambda: table().batch(2, whole_scans=True),
    "mix of other columns": lambda: drain(ph.mix({"a": table(), "b": arrays()}).batch(2)),
    "mix of two tokenizers": lambda: ph.mix(
        {"a": text_tokens(), "b": table().tokenize(ph.Vocab(["a"]))}
    ).pack(8),
    "parallel text": lambda: ph.read(data.parallel_text(), rows="line"),
    "option of another format": lambda: ph.read(jsonl(), delimiter=";"),
    "other store": lambda: [each.save(OUT / "a") for each in (table(), csv())],
    "megatron output of labels": lambda: as_megatron(data.token_rows(labels=label)),
    "state of nothing": lambda: inline(tokens().batch(2)).load_state_dict({"step": 3}),
    "state of other data": lambda: load(tokens().batch(2), text_tokens().batch(2)),
    "state of another order": lambda: load(tokens().shuffle(1).batch(2), tokens().batch(2)),
    "state of another shape": lambda: load(tokens().pack(8).batch(2), tokens().windows(8).batch(2)),
    "state of a stream": lambda: load(streamed().batch(2), table().batch(2)),
    "state of a dataset": lambda: load(table().batch(2), streamed().batch(2)),
    "state of other weights": lambda: load(
        ph.mix(two_sources()).batch(2), ph.mix(two_sources(), {"a": 2, "b": 1}).batch(2)
    ),
}

CASES = {
    f"{group}-{name}".replace(" ", "_"): (how, make)
    for group, how, cases in [
        ("format", of_rows, FORMATS),
        ("step", of_rows, STEPS),
        ("batches", of_batches, BATCHES),
        ("refusal", of_refusal, REFUSALS),
    ]
    for name, make in cases.items()
}

_KEYS = ("keys", "manifests")
VARYING = {
    # They hold the server's port.
    "format-jsonl_at_a_url": (*_KEYS, "arrays"),
    "format-store_at_a_url": _KEYS,
    **{f"batches-url_{name}": _KEYS for name in ("rows", "pack", "windows", "bucket")},
    # They hold digests of compressed bytes, which differ between versions of zstd.
    **{name: (*_KEYS, "states") for name in CASES if "zstd" in name},
}
"""For some cases, the aspects that are not the same on every machine, and so are not compared."""
