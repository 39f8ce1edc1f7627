"""Samples with a pure-Python loop, which only processes can share out."""

import statistics
import time

import packhorse as ph
from benchmarks.harness import Contender, bar, count_rows, race
from benchmarks.samples import Samples
from benchmarks.torch_samples import torch_loader

ROWS, SIZE, EPOCHS, WORK = 6400, 64, 4, 8000


def run(options):
    plain = Samples(ROWS, WORK)
    running = []

    def ours(epochs=EPOCHS, **settings):
        with ph.Loader(ph.from_dataset(plain).shuffle().batch(SIZE), **settings) as loader:
            for _ in range(epochs):
                began = time.perf_counter()
                rows = sum(len(labels) for _, labels in loader)
                seconds = time.perf_counter() - began
        if not settings:
            running.append(rows / seconds)
        return rows * epochs

    rates = race(
        f"{ROWS:,} samples with a Python loop, batches of {SIZE}, {EPOCHS} epochs",
        "rows",
        [
            Contender("ph.Loader", ours),
            Contender("inline", lambda: ours(1, workers=0), "one epoch"),
            Contender(
                "torch",
                lambda: count_rows(torch_loader(plain, SIZE, 2), EPOCHS),
                "2 persistent, forked",
            ),
        ],
        options.rounds,
    )
    bar("against torch", rates["ph.Loader"] / rates["torch"], least=0.8)
    bar(
        "the last epoch against inline", statistics.median(running[1:]) / rates["inline"], least=1.8
    )
