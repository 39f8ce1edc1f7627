"""Runs that are changed and resumed, over documents in which no token occurs twice."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from helpers import loader, write_jsonl

import packhorse as ph

PER_FILE = 10_000


def documents_of(number):
    """The documents of one file. Its tokens count up from a multiple of PER_FILE."""
    lengths = 2 + np.arange(45) * (7 + 2 * number) % 37
    return np.split(number * PER_FILE + 1 + np.arange(lengths.sum()), lengths.cumsum()[:-1])


def tokens_of(files):
    return np.concatenate([each for number in files for each in documents_of(number)])


def write_files(folder, count):
    for number in range(count):
        rows = [{"input_ids": each.tolist()} for each in documents_of(number)]
        write_jsonl(folder / f"{number}.jsonl", rows)
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{number}.parquet", row_group_size=9)


def opened(folder, kind, files):
    """Some files as one kind of data, in an order."""
    ending = "parquet" if kind == "in place" else "jsonl"
    paths = [folder / f"{number}.{ending}" for number in files]
    if "stream" in kind:
        data = ph.stream(paths)
        return data if kind == "stream in order" else data.shuffle(seed=1, buffer=30, open_blocks=2)
    if kind == "in place":
        return ph.read(paths, cache=False).shuffle(seed=1, open_blocks=2)
    if kind == "at a URL":  # It has the first three files.
        return ph.read("memory://changes").shuffle(seed=1, open_blocks=2)
    if kind == "repeated":
        return ph.read(paths).shuffle(seed=1).repeat(1)
    return ph.read(paths) if kind == "in order" else ph.read(paths).shuffle(seed=1)


SHAPES = {
    "packs": lambda data, length: data.pack(length, window=40),
    "rows": lambda data, length: data,
    "windows": lambda data, length: data.windows(length, tail="pad"),
    "labels": lambda data, length: data.windows(length, tail="pad", labels=True),
    "isolated": lambda data, length: data.windows(length, tail="pad", isolate=True),
}


def ranks(batches, world_size, state=None, allow=(), **options):
    loaders = [
        loader(batches, rank=rank, world_size=world_size, **{"workers": 0} | options)
        for rank in range(world_size)
    ]
    for each in loaders if state is not None else ():
        each.load_state_dict(state, allow=allow)
    return loaders


def run(loaders, steps=None):
    """The batches of so many steps, or of the rest of the epoch, rank after rank."""
    each = [one if steps is None else one.take(steps) for one in loaders]
    return [batch for step in zip(*each, strict=True) for batch in step]


def tokens_in(batches):
    rows = [batch["input_ids"].ravel() for batch in batches if not batch.filler]
    tokens = np.concatenate([np.empty(0, np.int64), *rows])
    return np.sort(tokens[tokens != 0])


def learned_pairs(batches):
    """Yield each token that is learned, after the one from which it is predicted."""
    for batch in batches:
        ids = batch["input_ids"]
        if "targets" in batch:
            before, wanted = ids, batch["targets"]
        elif "labels" in batch:
            before, wanted = ids[:, :-1], batch["labels"][:, 1:]
        else:
            continue
        yield from zip(
            before[wanted != -100].tolist(), wanted[wanted != -100].tolist(), strict=True
        )
