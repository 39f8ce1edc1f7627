"""One of 1,024 ranks plans packs of a billion documents, and reads no token. Needs Linux and 8 GB.

The index is a real mapped file. Each measurement is a process of its own.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
import psutil

import packhorse as ph
from benchmarks.harness import private_bytes
from packhorse.formats.remote_store import BLOCK_BYTES
from packhorse.pipeline import Pipeline
from packhorse.plan.deal import Cursor
from packhorse.sources.base import SourceInfo
from packhorse.sources.blocks import Blocks
from packhorse.sources.root import Root
from packhorse.sources.schema import Field, Role, Schema
from packhorse.sources.sequences import Sequences, lengths_in

DOCUMENTS, RANKS, RANK, STEPS = 10**9, 1024, 517, 1500
ID_BYTES, PAGE = 2, 4096


class Index(Root):
    """A store without its tokens: on a disk, or with the blocks that it has at a URL."""

    info, fingerprint = SourceInfo("index"), "index"
    schema = Schema([Field("input_ids", Role.TOKENS)])

    def __init__(self, path, far):
        self.offsets, self.packs_by_block = np.asarray(np.memmap(path, np.int64, "r")), far
        cuts = np.arange(0, self.offsets[-1], BLOCK_BYTES // ID_BYTES) if far else []
        self._blocks = np.unique(np.append(np.searchsorted(self.offsets, cuts), len(self)))
        self.pages = None

    def __len__(self):
        return len(self.offsets) - 1

    @property
    def blocks(self):
        return Blocks(self._blocks, packs_by_block=True) if self.packs_by_block else Blocks()

    def sequences(self, column):
        one = ph.from_tokens(np.zeros(1, np.uint16))._pipeline.source.sequences("input_ids")
        found = Sequences(self.lengths, one.locate, offsets=lambda: self.offsets)
        return found if column == "input_ids" else None

    def lengths(self, rows):
        if self.pages is not None:
            self.pages[rows * 8 // PAGE] = True
        return lengths_in(self.offsets, rows, self.offsets[-1])

    def read(self, rows, columns, visit):
        raise NotImplementedError


def write_index(path):
    generator, total, size = np.random.default_rng(0), 0, 10**7
    lengths = generator.lognormal(6.3, 1.1, 2 * size).astype(np.int64) + 1  # A mean of 1,000.
    with open(path, "wb") as file:
        file.write(bytes(8))
        for start in generator.integers(0, size, DOCUMENTS // size):
            ends = total + np.cumsum(lengths[start : start + size])
            file.write(ends.data)
            total = ends[-1]


def measure(path, far, late):
    """The beginning of the epoch, or a resume from a state at nine tenths of its windows."""
    list(ph.Loader(ph.from_tokens([[1]]).shuffle().pack(2).batch(1), tensors="numpy"))  # Kernels.
    process = psutil.Process()
    peak = [before := private_bytes(process)]

    def watch():
        while True:
            peak[0] = max(peak[0], private_bytes(process))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    began, source = time.perf_counter(), Index(path, far)
    source.pages = np.zeros(len(source) * 8 // PAGE + 1, bool)
    batches = ph.Dataset(Pipeline(source)).shuffle().pack(2048).batch(8)
    loader = ph.Loader(batches, rank=RANK, world_size=RANKS, tensors="numpy")
    if late:
        cursor = Cursor(0, loader._schedule._epoch(0).windows * 9 // 10, 0, RANKS * 8 * 50_000)
        loader._move_to(cursor)
        loader.load_state_dict(loader.state_dict())
    tasks = loader._schedule.tasks(loader._position.now)
    next(tasks)
    found = {"first": time.perf_counter() - began, "index": int(source.pages.sum()) * PAGE}
    if late:
        return found | {"state": loader.state_dict()["packhorse"]}
    began, tokens, blocks, source.pages = time.perf_counter(), 0, set(), None
    for task in itertools.islice(tasks, STEPS):
        tokens += int(task.plan.lengths.sum())
        if far:
            blocks.update(np.searchsorted(source.blocks.bounds, task.plan.rows, "right").tolist())
    found |= {"step": (time.perf_counter() - began) / STEPS, "memory": peak[0] - before}
    found |= {"used": tokens * ID_BYTES, "fetched": len(blocks) * BLOCK_BYTES}
    return found | {"padding": 1 - tokens / (STEPS * 8 * 2048)}


def measure_length(path, far):
    """``len`` on a rank that is alone, and again when the cache has the counts."""
    found = {}
    for name in ("counted", "cached"):
        began = time.perf_counter()
        batches = ph.Dataset(Pipeline(Index(path, far))).shuffle().pack(2048).batch(8)
        found["steps"] = len(ph.Loader(batches, rank=RANK, world_size=RANKS, tensors="numpy"))
        found[name] = time.perf_counter() - began
    return found


def run(options):
    write_index(path := options.folder / "offsets")

    def child(*arguments):
        command = [sys.executable, "-m", "benchmarks.thousand_ranks", path, *arguments]
        with tempfile.TemporaryDirectory(dir=options.folder) as cache:
            environment = os.environ | {"PACKHORSE_CACHE": cache}
            done = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment)
        return json.loads(done.stdout)

    for where in ("disk", "URL"):
        start = child(where, "")
        late = child(where, "late")
        print(f"\nOne of {RANKS:,} ranks, {DOCUMENTS:,} documents, 8 × 2,048 packs: {where}")
        print(f"  first batch {start['first']:.2f} s, {start['index'] / 1e6:,.0f} MB of the index")
        print(f"  after a resume at 90%: {late['first']:.2f} s, {late['index'] / 1e6:,.0f} MB")
        print(f"  each step {start['step'] * 1e3:.1f} ms, padding {start['padding']:.2%}")
        print(f"  private memory {start['memory'] / 1e6:,.0f} MB, state {len(late['state'])} B")
        length = child(where, "len")
        print(f"  len, {length['steps']:,} steps: {length['counted']:.0f} s", end="")
        print(f" on this rank alone, {length['cached']:.1f} s from the cache")
        print(f"  {STEPS:,} steps use {start['used'] / 1e6:,.0f} MB of tokens", end="")
        print(f" in blocks of {start['fetched'] / 1e6:,.0f} MB" if where == "URL" else "")
    path.unlink()


if __name__ == "__main__":
    path, far, what = sys.argv[1], sys.argv[2] == "URL", sys.argv[3]
    print(json.dumps(measure_length(path, far) if what == "len" else measure(path, far, what)))
