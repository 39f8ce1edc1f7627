"""Shuffled batches of a store that is over twice what the page cache can hold. Needs Linux.

It takes all but 2 GB of the machine's free memory while it runs, and 5 GB of disk.
"""

import itertools
import mmap
import time
from functools import partial

import numpy as np
import psutil

import packhorse as ph
from benchmarks.harness import Contender, bar, race

DOCUMENTS, SPARE_BYTES, SECONDS = 7_000_000, 2e9, 3


def write(folder):
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(5.6, 0.9, DOCUMENTS).astype(np.int64).clip(2, 2048)
    offsets = np.cumsum([0, *lengths])
    ids = np.resize(generator.integers(0, 50_257, 1 << 24, dtype=np.uint16), offsets[-1])
    ph.from_tokens(ids, offsets).save(folder)


def run(options):
    write(folder := options.folder / "beyond")
    ballast = np.ones(max(0, int(psutil.virtual_memory().available - SPARE_BYTES)), np.uint8)
    docs, turns, read = ph.read(folder), itertools.count(), {}

    def for_a_while(name, batches):
        process, end, count = psutil.Process(), time.perf_counter() + SECONDS, 0
        before = process.io_counters().read_bytes
        for _ in itertools.takewhile(lambda _: time.perf_counter() < end, batches):
            count += 1
        read[name] = (process.io_counters().read_bytes - before) / count
        return count

    def ours(name, batches):
        with ph.Loader(batches, tensors="numpy", epoch=next(turns)) as loader:
            return for_a_while(name, loader)

    def by_hand(name, advice):
        with open(folder / "input_ids.values.npy", "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.madvise(advice)
        ids, generator = np.frombuffer(mapped, np.uint16), np.random.default_rng(next(turns))
        windows = np.lib.stride_tricks.sliding_window_view(ids, 1025)
        starts = (generator.integers(0, len(windows), 32) for _ in itertools.count())
        return for_a_while(name, (windows[some].astype(np.int64) for some in starts))

    shuffled = docs.shuffle(seed=0)
    runs = {
        "Packhorse, packs of 8 × 2,048": (ours, shuffled.pack(2048).batch(8)),
        "Packhorse, windows of 32 × 1,024": (ours, shuffled.windows(1024).batch(32)),
        "NumPy's windows": (by_hand, mmap.MADV_NORMAL),
        "NumPy's windows, MADV_RANDOM": (by_hand, mmap.MADV_RANDOM),
    }
    rates = race(
        f"A store of {2 * docs.num_tokens / 1e9:.1f} GB, with {SPARE_BYTES / 1e9:.0f} GB of memory "
        "free",
        "batches",
        [Contender(name, partial(work, name, given)) for name, (work, given) in runs.items()],
        options.rounds,
    )
    del ballast
    _, windows, *peers = rates.values()
    bar("windows against the faster NumPy", windows / max(peers))
    for name, size in read.items():
        bar(f"read for a batch: {name}", size / 1e3, form="{:,.0f} kB")
