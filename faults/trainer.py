"""The run that the soak disturbs. It builds its data, loads from its checkpoint on, and tells all."""

import contextlib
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
    arrays = {"rows": batch.rows}
    for name, value in batch.items():
        listed = enumerate(value) if isinstance(value, list) else [("", value)]
        arrays |= {f"{name}{number}": np.asarray(each) for number, each in listed}
    return digest({k: (v.dtype.str, v.shape, digest_bytes(v)) for k, v in arrays.items()})


def shouted(row):
    time.sleep(0.0005)
    return {"text": row["text"].upper()}


def jittered(row, generator):
    time.sleep(0.002)
    return {"input_ids": row["input_ids"] ^ int(generator.integers(2))}


@contextlib.contextmanager
def disk_of(most_bytes):
    """Limit the size of files. Workers can't run meanwhile, as it would bound their shared memory."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes or usual[0], usual[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def stored(corpus, workers, most_bytes):
    # A small corpus is built in many parts, as a large one is.
    decoding.BLOCK_BYTES, parts.PART_BYTES, files._SMALL_BYTES = 4096, 8192, 0
    tell("building")
    with disk_of(most_bytes):
        texts = ph.read(corpus).cache()
    texts = texts.map(shouted, version=1).cache(workers=workers)
    with disk_of(most_bytes):
        documents = texts.tokenize("bytes")
        len(documents)
    return documents.map(jittered, random=True).shuffle(seed=0).pack(512, window=256).batch(4)


def streamed(corpus, workers, most_bytes):
    documents = ph.stream(corpus).map(shouted).tokenize("bytes").map(jittered, random=True)
    return documents.shuffle(seed=0, buffer=128, open_blocks=2).pack(512).batch(4)


def scans(corpus, workers, most_bytes):
    tell("building")
    export = ph.dicom_series(corpus / "export", drop="localizers")
    fitted = ph.Intensity.fit(ph.volumes(export.select_columns(["image", "series"]), ids="series"))
    task = ph.volumes(corpus / "dataset.json").apply(fitted)
    with disk_of(most_bytes):
        cached = task.cache(workers=0)
    return cached.patches(4, count=8, foreground=0.5).shuffle(seed=0).batch(2)


def boxes(corpus, workers, most_bytes):
    tell("building")
    with disk_of(most_bytes):
        coco = ph.read(corpus / "annotations/instances_train2017.json", format="coco")
        yolo = ph.read(corpus / "yolo", format="yolo", classes=coco.classes)
    both = ph.concat([each.select_columns(["image", "boxes", "labels"]) for each in (coco, yolo)])
    return both.random_crop(24, flip=True).shuffle(seed=0).batch(2)


def speech(corpus, workers, most_bytes):
    tell("building")
    with disk_of(most_bytes):
        clips = ph.read(corpus / "manifest.jsonl").cache().audio("audio", rate=16_000, root=corpus)
    return clips.audio_windows(0.1, overlap=0.02).shuffle(seed=0).bucket(max_seconds=0.4)


def cleaned(corpus, workers, most_bytes):
    tell("building")
    with disk_of(most_bytes):
        texts = ph.read(corpus / "*.jsonl").drop_duplicates("text", near=0.8)
        documents = texts.decontaminate(corpus / "0.jsonl").tokenize("bytes")
        len(documents)
    return documents.map(jittered, random=True).shuffle(seed=0).pack(512).batch(4)


def tables(corpus, workers, most_bytes):
    """Light batches, which a Loader without workers makes several at a time."""
    tell("building")
    with disk_of(most_bytes):
        rows = ph.concat([ph.read(corpus / f"{name}.csv") for name in "ab"])
        rows = rows.join(corpus / "labels.csv", on="id").sort("x").cache(workers=0)
    return rows.shuffle(seed=0).batch(8)


PIPELINES = {
    each.__name__: each for each in (stored, streamed, cleaned, tables, scans, boxes, speech)
}


def train(pipeline, corpus, checkpoint, workers, most_bytes):
    batches = PIPELINES[pipeline](corpus, workers, most_bytes)
    options = {"workers": workers, "executor": "processes"} if workers else {"workers": 0}
    if pipeline == "tables":  # The undisturbed run has a thread, which makes each batch alone.
        options = {"workers": 0} if workers else {"workers": 1, "executor": "threads"}
    with ph.Loader(batches, tensors="numpy", epoch=0, **options) as loader:
        done = 0
        if checkpoint.exists():
            done, state = json.loads(checkpoint.read_text())
            loader.load_state_dict(state)
        tell("loading")
        for step, batch in enumerate(loader.take(STEPS - done), done):
            tell("batch", step, checksum(batch))
            time.sleep(0.002)  # So that even the lightest run lasts long enough to be disturbed.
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
