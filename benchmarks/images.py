"""Decoding and resizing photos, with the same Pillow code for every contender."""

import subprocess
import sys
import time
import warnings
from functools import partial

import numpy as np
import psutil
import torch
from PIL import Image

import packhorse as ph
from benchmarks.harness import Contender, bar, count_rows, race
from benchmarks.samples import Photos
from benchmarks.torch_samples import torch_loader

SIZE, EPOCHS = 32, 20


def with_packhorse(photos, _, epochs=EPOCHS):
    return count_rows(ph.Loader(ph.from_dataset(photos).shuffle().batch(SIZE)), epochs)


def with_torch(photos, workers, epochs=EPOCHS):
    return count_rows(torch_loader(photos, SIZE, workers), epochs)


def with_spdl(photos, threads):
    from spdl.pipeline import PipelineBuilder

    order = np.concatenate([np.random.permutation(len(photos)) for _ in range(EPOCHS)])
    steps = (
        PipelineBuilder().add_source(order.tolist()).pipe(photos.__getitem__, concurrency=threads)
    )
    pipeline = (
        steps.aggregate(SIZE)
        .pipe(torch.utils.data.default_collate)
        .add_sink(4)
        .build(num_threads=threads + 1)
    )
    with pipeline.auto_stop():
        return count_rows(pipeline, 1)


def with_grain(photos, threads):
    import grain

    rows = grain.MapDataset.source(photos).shuffle(seed=0).repeat(EPOCHS).batch(SIZE)
    return count_rows(rows.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=8)), 1)


CONTENDERS = {
    "Packhorse": (with_packhorse, "", [0]),
    "torch": (with_torch, "num_workers={}", [2, 3, 4]),
    "SPDL": (with_spdl, "{} threads", [2, 4]),
    "Grain": (with_grain, "{} threads", [2, 4]),
}


def made_up(folder):
    generator = np.random.default_rng(0)
    for number in range(225):
        coarse = Image.fromarray(generator.integers(0, 256, (50, 40, 3), np.uint8))
        coarse.resize((400, 533)).save(folder / f"{number}.jpg")
    return folder


def peak_memory(name, setting, paths):
    """The peak, over a run in a new process, of all its processes' proportional set sizes."""
    trainer, peak = psutil.Popen([sys.executable, "-m", __name__, name, str(setting), *paths]), 0
    while trainer.poll() is None:
        try:
            tree = [trainer, *trainer.children(recursive=True)]
            peak = max(peak, sum(process.memory_full_info().pss for process in tree))
        except psutil.Error:  # One has just ended.
            pass
        time.sleep(0.1)
    if trainer.returncode:
        raise subprocess.CalledProcessError(trainer.returncode, name)
    return peak


def run(options):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    paths = sorted(map(str, (options.images or made_up(options.folder)).rglob("*.jpg")))
    contenders = {
        (name, setting): Contender(
            name, partial(function, Photos(paths), setting), label.format(setting)
        )
        for name, (function, label, settings) in CONTENDERS.items()
        for setting in settings
    }
    title = f"{len(paths)} photos to 224 × 224, batches of {SIZE}, {EPOCHS} epochs"
    rates = race(title, "images", list(contenders.values()), options.rounds)
    for name in ("torch", "SPDL", "Grain"):
        bar(
            f"against {name}",
            rates["Packhorse"] / rates[name],
            least=1 if name == "torch" else None,
        )
    memory = {
        name: peak_memory(name, setting, paths)
        for (name, setting), each in contenders.items()
        if each.chosen
    }
    for name, peak in memory.items():
        bar(f"memory over all processes: {name}", peak / 1e6, form="{:.0f} MB")
    bar("memory against torch", memory["Packhorse"] / memory["torch"], most=1)

    longer = [
        Contender(name, partial(function, Photos(paths * 10), setting, 2), label.format(setting))
        for name, (function, label, settings) in CONTENDERS.items()
        for setting in settings
        if name in ("Packhorse", "torch")
    ]
    rates = race("The same in two epochs of ten times the length", "images", longer, options.rounds)
    bar("against torch", rates["Packhorse"] / rates["torch"], least=1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    CONTENDERS[sys.argv[1]][0](Photos(sys.argv[3:]), int(sys.argv[2]))
