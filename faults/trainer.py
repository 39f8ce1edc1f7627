"""The run that the soak disturbs. It builds its data, loads from its checkpoint on, and tells all."""

import json
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np

import packhorse as ph
from packhorse.formats import files
from packhorse.io import decoding
from packhorse.store import parts
from packhorse.util.hashing import digest, digest_bytes

STEPS, _SAVE_EVERY = 400, 7


def tell(*words):
    os.write(1, json.dumps(words).encode() + b"\n")


def checksum(batch):
    arrays = {name: np.asarray(value) for name, value in batch.items()} | {"rows": batch.rows}
    return digest({k: (v.dtype.str, v.shape, digest_bytes(v)) for k, v in arrays.items()})


def shouted(row):
    time.sleep(0.0005)
    return {"text": row["text"].upper()}


def jittered(row, generator):
    time.sleep(0.002)
    return {"input_ids": row["input_ids"] ^ int(generator.integers(2))}


def stored(corpus, workers, most_bytes):
    # A small corpus is built in many parts, as a large one is.
    decoding.BLOCK_BYTES, parts.PART_BYTES, files._SMALL_BYTES = 4096, 8192, 0
    tell("building")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes or usual[0], usual[1]))
    texts = ph.read(corpus).cache()
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)  # It would also bound workers' shared memory.
    texts = texts.map(shouted, version=1).cache(workers=workers)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes or usual[0], usual[1]))
    documents = texts.tokenize("bytes")
    len(documents)
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    return documents.map(jittered, random=True).shuffle(seed=0).pack(512, window=256).batch(4)


def streamed(corpus, workers, most_bytes):
    documents = ph.stream(corpus).map(shouted).tokenize("bytes").map(jittered, random=True)
    return documents.shuffle(seed=0, buffer=128, open_blocks=2).pack(512).batch(4)


def train(pipeline, corpus, checkpoint, workers, most_bytes):
    batches = {"stored": stored, "streamed": streamed}[pipeline](corpus, workers, most_bytes)
    options = {"workers": workers, "executor": "processes"} if workers else {"workers": 0}
    with ph.Loader(batches, tensors="numpy", epoch=0, **options) as loader:
        done = 0
        if checkpoint.exists():
            done, state = json.loads(checkpoint.read_text())
            loader.load_state_dict(state)
        tell("loading")
        for step, batch in enumerate(loader.take(STEPS - done), done):
            tell("batch", step, checksum(batch))
            if (step + 1) % _SAVE_EVERY == 0:
                unfinished = checkpoint.with_suffix(".unfinished")
                unfinished.write_text(json.dumps([step + 1, loader.state_dict()]))
                unfinished.replace(checkpoint)


if __name__ == "__main__":
    try:
        train(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), *map(int, sys.argv[4:]))
    except ph.PackhorseError as error:
        tell("refused", type(error).__name__, str(error))
    else:
        tell("finished")
