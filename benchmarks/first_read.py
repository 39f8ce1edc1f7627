"""The first read of a 1 GB CSV, each time in a new process with an empty cache."""

import shutil
import sys
from functools import partial

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.harness import Contender, bar, race, watched

BYTES, ROWS = 1_000_000_000, 100_000
OURS = "import sys, packhorse as ph; len(ph.read(sys.argv[1]))"
THEIRS = """import sys, datasets
_, path, cache, rows = sys.argv
datasets.load_dataset("csv", data_files=path, cache_dir=cache, chunksize=int(rows))"""


def numbers(generator):
    return {f"x{n}": generator.standard_normal(ROWS).round(6) for n in range(16)}


def orders(generator):
    words = np.array(["late", "boxed", "fragile, glass", 'a 5" nail', "gift", "two\nlines"])
    price = (generator.random(ROWS) * 500).round(2)
    return {
        "order": generator.integers(10**8, size=ROWS),
        "postcode": np.char.zfill(generator.integers(10**5, size=ROWS).astype(str), 5),
        "day": (np.datetime64("2020-01-01") + generator.integers(1500, size=ROWS)).astype(str),
        "price": pa.array(price, mask=generator.random(ROWS) < 0.02),
        "count": generator.integers(20, size=ROWS),
        "note": np.char.add(generator.choice(words, ROWS), " on arrival, please ring the bell"),
    }


def run(options):
    path, cache = options.folder / "table.csv", options.folder / "cache"
    for title, columns in (
        ("16 columns of numbers", numbers),
        ("orders, with quoted text", orders),
    ):
        generator = np.random.default_rng(0)
        with open(path, "wb") as file:
            while file.tell() < BYTES:
                settings = csv.WriteOptions(include_header=not file.tell())
                csv.write_csv(pa.table(columns(generator)), file, settings)
        peaks = {OURS: [], THEIRS: []}

        def read(code, *arguments, peaks=peaks):
            peaks[code].append(watched([sys.executable, "-c", code, path, cache, *arguments]))
            return path.stat().st_size / 1e6

        empty = partial(shutil.rmtree, cache, ignore_errors=True)
        contenders = [
            Contender("Packhorse", partial(read, OURS), prepare=empty),
            *(
                Contender("datasets", partial(read, THEIRS, str(n)), f"chunksize={n}", empty)
                for n in (10_000, 200_000)
            ),
        ]
        rates = race(f"A CSV of 1 GB: {title}", "MB", contenders, options.rounds)
        bar("against datasets.load_dataset", rates["Packhorse"] / rates["datasets"], least=1)
        bar("peak private memory", max(peaks[OURS]) / 1e6, most=1000, form="{:,.0f} MB")
    path.unlink()
