"""The work of `raw_text` in a new process each time, imports and all."""

import os
import shutil
import subprocess
import sys
from functools import partial

from benchmarks.harness import Contender, bar, race
from benchmarks.raw_text import MODEL, write_corpus

OURS = """
import sys, packhorse as ph
docs = ph.read(sys.argv[1]).tokenize(sys.argv[2])
for batch in ph.Loader(docs.shuffle(seed=0).pack(2048).batch(8)): pass
"""
THEIRS = """
import sys, transformers
from benchmarks.raw_text import with_trl
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
with_trl(sys.argv[1], tokenizer, sys.argv[3], int(sys.argv[4]) or None)
"""


def run(options):
    corpus = write_corpus(options.folder / "cold", options.texts)
    theirs, kernels = options.folder / "their-cache", options.folder / "kernels"

    def clear():
        for cache in (theirs, kernels, os.environ["PACKHORSE_CACHE"]):
            shutil.rmtree(cache, ignore_errors=True)

    def python(*arguments, **variables):
        command = [sys.executable, *map(str, arguments)]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | variables)
        return corpus.stat().st_size

    script = partial(python, "-c", OURS, corpus, MODEL)
    ours = {
        "packhorse load, without torch": partial(
            python, "-m", "packhorse", "load", corpus, "--tokenizer", MODEL
        ),
        "A script": script,
        "The same, compiling its kernels": partial(script, NUMBA_CACHE_DIR=str(kernels)),
    }
    peer = partial(python, "-c", THEIRS, corpus, MODEL, theirs)
    rates = race(
        "Raw text to the end of a packed epoch, in a new process",
        "bytes",
        [
            *(Contender(name, work, "", clear) for name, work in ours.items()),
            *(
                Contender("datasets + TRL", partial(peer, n), f"num_proc={n}", clear)
                for n in (0, 2)
            ),
        ],
        options.rounds,
    )
    for name in ours:
        bar(name, rates[name] / rates["datasets + TRL"])
