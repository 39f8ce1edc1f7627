"""A new process with a warm cache, to its first packed batch, beside the released version."""

import compileall
import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from statistics import median

import packhorse as ph
from benchmarks.harness import bar
from benchmarks.raw_text import MODEL, write_corpus

RELEASED = "04c97c6"
SCRIPT = """
import sys, time, torch
began = time.perf_counter()
import packhorse as ph
docs = ph.read(sys.argv[1]).tokenize(sys.argv[2])
next(iter(ph.Loader(docs.shuffle(seed=0).pack(2048).batch(8))))
print(time.perf_counter() - began)
"""


def released(folder):
    archive = subprocess.run(["git", "archive", RELEASED, "src"], check=True, capture_output=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    compileall.compile_dir(folder, quiet=1)
    return folder / "src"


def run(options):
    corpus = write_corpus(options.folder / "warm", options.texts)
    sources = {
        "Packhorse": Path(ph.__file__).parents[1],
        RELEASED: released(options.folder / "old"),
    }

    def seconds(name):
        variables = {"PYTHONPATH": sources[name], "PACKHORSE_CACHE": options.folder / name}
        command = [sys.executable, "-c", SCRIPT, corpus, MODEL]
        done = subprocess.run(command, check=True, capture_output=True, env=os.environ | variables)
        return float(done.stdout)

    print("\nA new process with a warm cache, from after importing torch to the first packed batch")
    _, *rounds = [list(map(seconds, sources)) for _ in range(1 + 2 * options.rounds)]
    ours, theirs = map(median, zip(*rounds, strict=True))
    bar("Packhorse", ours, form="{:.2f} s")
    bar(RELEASED, theirs, form="{:.2f} s")
    bar(f"time against {RELEASED}", ours / theirs, most=0.5)
