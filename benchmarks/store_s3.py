"""What one of several ranks fetches of a store in S3, with 50 ms added to each request."""

import shutil
import time

import numpy as np

import packhorse as ph
from benchmarks.harness import bar
from benchmarks.stream_s3 import slow_s3
from packhorse.io.remote.client import Remote

DOCUMENTS, RANKS = 300_000, 4


def run(options):
    generator = np.random.default_rng(0)
    offsets = np.cumsum([0, *generator.lognormal(6.3, 1.1, DOCUMENTS).astype(np.int64) + 1])
    ids = generator.integers(0, 50_000, offsets[-1], dtype=np.uint16)
    ph.from_tokens(ids, offsets).save(options.folder / "store")
    # Importing torch and loading the kernels would take longer than the epoch.
    next(iter(ph.Loader(ph.read(f"local://{options.folder}/store").shuffle().pack(2048).batch(8))))
    shutil.rmtree(options.folder / "cache")
    fetched, real = [], Remote._range

    def counted(self, url, size, version, start, stop):
        fetched.append(stop - start)
        return real(self, url, size, version, start, stop)

    print(f"\nOne of {RANKS} ranks reads an epoch of a store of {ids.nbytes / 1e6:,.0f} MB from S3")
    with slow_s3(options.folder / "store-s3") as (settings, system):
        system.put(f"{options.folder}/store/", "data/store/", recursive=True)
        docs = ph.read("s3://data/store", storage_options=settings)
        Remote._range = counted
        try:
            began = time.perf_counter()
            batches = docs.shuffle().pack(2048).batch(8)
            with ph.Loader(batches, rank=1, world_size=RANKS, workers=0) as loader:
                steps = sum(1 for _ in loader)
        finally:
            Remote._range = real
    stats = loader.stats()
    print(f"  {steps:,} steps, {stats.tokens / (time.perf_counter() - began):,.0f} tokens/s")
    bar("Padding", stats.padding, form="{:.2%}")
    bar("Fetched, with the index, against its share", sum(fetched) * RANKS / ids.nbytes, most=1.3)
