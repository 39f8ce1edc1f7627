"""Packs that carry one float for each token, against plain packs of the same documents."""

from functools import partial

import numpy as np
import pyarrow as pa

import packhorse as ph
from benchmarks.harness import Contender, bar, count_batches, race

DOCUMENTS, LENGTH, SIZE = 100_000, 2048, 8


def run(options):
    generator = np.random.default_rng(0)
    offsets = np.cumsum([0, *generator.lognormal(5.6, 0.9, DOCUMENTS).astype(int).clip(2, LENGTH)])
    columns = {
        "input_ids": generator.integers(0, 50_257, offsets[-1], dtype=np.uint16),
        "weight": generator.random(offsets[-1], np.float32),
    }
    table = pa.table({k: pa.LargeListArray.from_arrays(offsets, v) for k, v in columns.items()})
    ph.from_dict(table).save(options.folder / "kept")

    def epoch(keep):
        docs = ph.read(options.folder / "kept", columns=["input_ids", *keep])
        with ph.Loader(docs.shuffle().pack(LENGTH, keep=keep).batch(SIZE), epoch=0) as loader:
            return count_batches(loader)

    rates = race(
        f"Packed batches of {SIZE} × {LENGTH:,}, from a store to the end of an epoch",
        "batches",
        [
            Contender("plain", partial(epoch, [])),
            Contender("one float", partial(epoch, ["weight"])),
        ],
        options.rounds,
    )
    bar("against plain packs", rates["one float"] / rates["plain"], least=0.6)
