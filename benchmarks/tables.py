"""Shuffled batches of a table of numbers: from an array, and from a Parquet file once it is stored."""

from functools import partial
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import packhorse as ph
from benchmarks.harness import Contender, bar, count_batches, race

ROWS, COLUMNS, SIZE = 1_000_000, 16, 256


def ours(data):
    with ph.Loader(data.shuffle(seed=0).batch(SIZE), epoch=0) as loader:
        return count_batches(loader)


def run(options):
    matrix = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)
    in_memory(matrix, options.rounds)
    names = [f"x{number}" for number in range(COLUMNS)]
    layouts = {
        "one column of vectors": {"x": pa.FixedSizeListArray.from_arrays(matrix.ravel(), COLUMNS)},
        f"{COLUMNS} columns": dict(zip(names, matrix.T, strict=True)),
    }
    for number, (layout, columns) in enumerate(layouts.items()):
        pq.write_table(pa.table(columns), path := options.folder / f"table{number}.parquet")
        from_parquet(layout, path, options)


def in_memory(matrix, rounds):
    def with_torch(workers):
        rows = torch.utils.data.TensorDataset(torch.from_numpy(matrix))
        return count_batches(
            torch.utils.data.DataLoader(rows, SIZE, shuffle=True, num_workers=workers)
        )

    def bare():
        order = np.random.default_rng(0).permutation(ROWS)
        return count_batches(
            torch.from_numpy(matrix.take(order[at : at + SIZE], 0)) for at in range(0, ROWS, SIZE)
        )

    rates = race(
        f"One shuffled epoch of {ROWS:,} × {COLUMNS} float32, in batches of {SIZE}",
        "batches",
        [
            Contender("Packhorse", lambda: ours(ph.from_dict({"x": matrix}))),
            Contender("Bare NumPy take", bare, "with tensors"),
            *(
                Contender("torch DataLoader", partial(with_torch, n), f"num_workers={n}")
                for n in (0, 2)
            ),
        ],
        2 * rounds,
    )
    bar("against torch's DataLoader", rates["Packhorse"] / rates["torch DataLoader"], least=50)
    bar("against bare NumPy take", rates["Packhorse"] / rates["Bare NumPy take"], least=0.8)


def from_parquet(layout, path, options):
    data = ph.read(path)
    len(data)
    theirs = datasets.load_dataset(
        "parquet", data_files=str(path), split="train", cache_dir=str(options.folder / "datasets")
    )

    def with_datasets(in_memory):
        rows = (held if in_memory else theirs).shuffle(seed=0, keep_in_memory=True)
        # A tenth of the epoch; its shuffle is a small part of even that.
        return count_batches(islice(rows.with_format("torch").iter(SIZE), ROWS // SIZE // 10))

    held = datasets.Dataset(theirs.data.table.combine_chunks())
    contenders = [
        Contender("Packhorse", partial(ours, data)),
        Contender("datasets", partial(with_datasets, False), "mapped"),
        Contender("datasets", partial(with_datasets, True), "in memory, in one chunk"),
    ]
    if len(data.column_names) > 1:
        stacked = data.stack(data.column_names)
        contenders.append(Contender("Packhorse, stacked", partial(ours, stacked)))
    rates = race(f"The same from Parquet, as {layout}", "batches", contenders, options.rounds)
    bar("against datasets", rates["Packhorse"] / rates["datasets"], least=20)
