"""A stream's peak private memory and its time to the first batch, as the data grows. Needs Linux."""

import os
import statistics
import sys

from benchmarks.corpora import paragraphs, write_shards
from benchmarks.harness import bar, watched

FILES, ROWS = 20, 200_000
EPOCH = """import sys, time, packhorse as ph
began = time.perf_counter()
batches = ph.stream(sys.argv[1]).tokenize("bytes").shuffle().pack(2048).batch(8)
for batch in ph.Loader(batches, tensors="numpy"):
    if not batch.step:
        print(time.perf_counter() - began, file=open(sys.argv[2], "a"))"""


def run(options):
    rows = paragraphs(options, ROWS)
    for ending in ("parquet", "jsonl.gz"):
        print(f"\nOne packed epoch of {ending}, in a new process")
        paths = write_shards(folder := options.folder / f"memory-{ending}", rows, ending, FILES)
        peaks, firsts = [], []
        for times in (1, 10):
            for copy in range(1, times):
                for number, path in enumerate(paths):
                    os.link(path, folder / f"{copy}-{number}.{ending}")
            log = options.folder / f"{times}-{ending}.log"
            command = [sys.executable, "-c", EPOCH, folder, log]
            peaks.append(statistics.median(watched(command) for _ in range(options.rounds)) / 1e6)
            firsts.append(statistics.median(map(float, log.read_text().split())))
            print(
                f"  {ROWS * times:>10,} rows: {peaks[-1]:.0f} MB, first batch after {firsts[-1]:.2f} s"
            )
        bar("memory, at ten times the data", peaks[1] / peaks[0], most=1.15)
        bar("time to the first batch", firsts[1] / firsts[0], most=1.15)
