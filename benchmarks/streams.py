"""Shuffled batches of rows, streamed from Parquet and from gzip JSON Lines."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import datasets
import litdata
import pyarrow as pa
import pyarrow.json
import torch
import webdataset
import zephon
from isal import igzip
from zephon.io import Dataset as ZephonDataset
from zephon.work import MixtureSpec, StaticMixtureWorkSource

import packhorse as ph
from benchmarks.corpora import paragraphs, write_shards
from benchmarks.harness import Contender, bar, race

ROWS, FILES, SIZE, BUFFER = 200_000, 10, 256, 10_000
FLOOR = "Only inflating and parsing"


def ours(paths):
    with ph.Loader(ph.stream(paths).shuffle(buffer=BUFFER).batch(SIZE), epoch=0) as loader:
        return sum(len(batch["text"]) for batch in loader)


def only_parsing(paths):
    """Each file to Python's values, on all cores, with no check, no shuffle and no batch."""

    def rows_in(path):
        text = pa.py_buffer(igzip.decompress(Path(path).read_bytes()))
        table = pyarrow.json.read_json(text, pyarrow.json.ReadOptions(use_threads=False))
        return len(table["text"].to_numpy())

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return sum(pool.map(rows_in, paths))


def with_datasets(paths, kind, how):
    rows = datasets.load_dataset(kind, data_files=paths, split="train", streaming=True)
    rows = rows.shuffle(seed=0, buffer_size=BUFFER)
    if how == "two workers":
        batches = torch.utils.data.DataLoader(rows, SIZE, num_workers=2)
    elif how == "arrow batches":
        batches = (table.to_pydict() for table in rows.with_format("arrow").iter(SIZE))
    else:
        batches = rows.iter(SIZE)
    return sum(len(batch["text"]) for batch in batches)


def with_zephon(folder, runner):
    source = ZephonDataset.from_path("train", str(folder))
    work = StaticMixtureWorkSource(
        [source], MixtureSpec({"train": 1.0}), chunk_size=BUFFER, shuffle_within_shard=True
    )
    pipeline = zephon.Pipeline(work).batch(SIZE, drop_last=False)
    return sum(map(len, pipeline.options(runner=runner, auto_validation="off")))


def with_litdata(folder, workers):
    loader = litdata.streaming.item_loader.ParquetLoader(low_memory=False)
    rows = litdata.StreamingDataset(str(folder), item_loader=loader, shuffle=True)
    start = {"num_workers": workers, "multiprocessing_context": "spawn" if workers else None}
    batches = litdata.StreamingDataLoader(rows, batch_size=SIZE, **start)
    return sum(len(batch["text"]) for batch in batches)


def with_webdataset(paths, workers):
    rows = webdataset.WebDataset(paths, shardshuffle=FILES).shuffle(BUFFER).decode()
    batches = webdataset.WebLoader(
        rows.to_tuple("txt", "cls").batched(SIZE), None, num_workers=workers
    )
    return sum(len(texts) for texts, _ in batches)


def ours_from_tars(paths):
    with ph.Loader(ph.stream(paths).shuffle(buffer=BUFFER).batch(SIZE), epoch=0) as loader:
        return sum(len(batch["txt"]) for batch in loader)


def run(options):
    rows = paragraphs(options, ROWS)
    gc.freeze()  # Or every collection would walk these rows.
    for ending, kind, least in (("parquet", "parquet", 10), ("jsonl.gz", "json", 1.5)):
        paths = write_shards(options.folder / ending, rows, ending, FILES)
        contenders = [Contender("Packhorse", partial(ours, paths))]
        for how in ("lists", "arrow batches", "two workers"):
            contenders.append(Contender("datasets", partial(with_datasets, paths, kind, how), how))
        write_shards(few := options.folder / f"few-{ending}", rows[: ROWS // 10], ending, 2)
        for runner in ("inline", "threads"):  # On a tenth of the rows, as it takes far longer.
            contenders.append(Contender("Zephon", partial(with_zephon, few, runner), runner))
        if ending == "jsonl.gz":
            contenders.append(Contender(FLOOR, partial(only_parsing, paths)))
        if ending == "parquet":
            write_shards(indexed := options.folder / "litdata", rows, ending, FILES)
            litdata.index_parquet_dataset(str(indexed))
            for n in (0, 2):
                contenders.append(
                    Contender("LitData", partial(with_litdata, indexed, n), f"num_workers={n}")
                )
        rates = race(
            f"{ROWS:,} rows from {FILES} files of {ending}", "rows", contenders, options.rounds
        )
        bar("against datasets", rates["Packhorse"] / rates["datasets"], least=least)
        if FLOOR in rates:
            bar(f"{FLOOR}, against datasets", rates[FLOOR] / rates["datasets"])

    paths = [str(options.folder / f"{n}.tar") for n in range(FILES)]
    for number, path in enumerate(paths):
        with webdataset.TarWriter(path) as writer:
            for row in rows[number : ROWS // 10 : FILES]:
                writer.write({"__key__": str(row["id"]), "txt": row["text"], "cls": row["label"]})
    contenders = [Contender("Packhorse", partial(ours_from_tars, paths))]
    contenders += [
        Contender("WebDataset", partial(with_webdataset, paths, n), f"num_workers={n}")
        for n in (0, 2)
    ]
    rates = race(f"{ROWS // 10:,} rows from {FILES} tars", "rows", contenders, options.rounds)
    bar("against WebDataset", rates["Packhorse"] / rates["WebDataset"])
