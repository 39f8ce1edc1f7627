"""What the benchmarks of scans share: made-up files, the race, and memory."""

import contextlib
import gzip
import os
import pickle
import shutil
import subprocess
import sys
import time
from functools import partial

import nibabel
import numpy as np
import psutil

from benchmarks import scan_loaders
from benchmarks.harness import Contender, bar, race

WORKERS = (0, 1, 2, 4, 8)
FASTEST = {"Read once, by hand": (0, 2)}
OURS, INFLATING = "Packhorse", "Only inflating, on all cores"


def made_up(path, shape, dtype, noise):
    """A ball of smooth tissue with noise, in empty air."""
    rng, voxels = np.random.default_rng(0), np.zeros(shape, dtype, order="F")
    x, y = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape[:2]), indexing="ij")
    for number, z in enumerate(np.linspace(-0.6, 0.6, shape[2])):
        tissue = 120 + 60 * np.sin(9 * x) * np.cos(7 * y + 5 * z) + rng.normal(0, noise, x.shape)
        voxels[:, :, number] = np.where(x * x + y * y + z * z < 0.7, tissue, 0)
    path.write_bytes(gzip.compress(nibabel.Nifti1Image(voxels, np.eye(4)).to_bytes(), 4))
    return path


def brain(options):
    return options.scan or made_up(options.folder / "brain.nii.gz", (165, 198, 168), np.uint8, 3)


def copies(scan, folder, count):
    folder.mkdir()
    return tuple(shutil.copyfile(scan, f"{folder}/{number}.nii.gz") for number in range(count))


def slices_race(work, rounds, settings, least=None):
    """``settings`` are the workers to try for each peer. Returns the best for each."""
    contenders = [
        Contender(OURS, partial(scan_loaders.packhorse, work, "auto"), "workers=auto"),
        Contender(INFLATING, partial(scan_loaders.inflating, work, os.cpu_count())),
    ]
    for name in settings:
        run = scan_loaders.PEERS[name]
        contenders += [
            Contender(name, partial(run, work, n), f"workers={n}") for n in settings[name]
        ]
    title = f"{len(work.paths)} scans of {work.shape}, axis {work.axis}, batches of {work.batch}"
    rates = race(title, "slices", contenders, rounds)
    chosen = {each.name: each for each in contenders if each.chosen}
    print(
        "  CPU µs a slice:", ", ".join(f"{n} {each.cpu * 1e6:,.0f}" for n, each in chosen.items())
    )
    fastest = max(rates[name] for name in settings)
    bar("against the fastest peer", rates[OURS] / fastest, least=least and least[0])
    bar("against only inflating", rates[OURS] / rates[INFLATING], least=least and least[1])
    return {name: [chosen[name].run.args[1]] for name in settings}


def workers_race(work, rounds):
    runs = [Contender(f"workers={n}", partial(scan_loaders.packhorse, work, n)) for n in WORKERS]
    race(f"Packhorse by workers, axis {work.axis}, batches of {work.batch}", "slices", runs, rounds)
    print("  CPU µs a slice:", ", ".join(f"{each.cpu * 1e6:,.0f}" for each in runs))


def peak(run, work, workers):
    """The most memory that an epoch adds to a new process and its workers, shared pages once."""
    code = (
        "import pickle, sys; run, work, workers = pickle.load(sys.stdin.buffer); "
        "import monai, torchio, numba; print(flush=True); sys.stdin.read(); run(work, workers)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", code], **pipes) as process:
        pickle.dump((run, work, workers), process.stdin)
        process.stdin.flush()
        process.stdout.readline()
        most = before = process.memory_full_info().pss
        process.stdin.close()
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                most = max(most, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.01)
    assert process.returncode == 0
    return most - before


def peaks(work, settings):
    print("\nThe most memory that an epoch adds")
    runs = {OURS: (scan_loaders.packhorse, "auto")}
    runs |= {
        name: (run, *settings[name]) for name, run in scan_loaders.PEERS.items() if name in settings
    }
    for name, (run, workers) in runs.items():
        bar(name, peak(run, work, workers) / 1e6, form="{:,.0f} MB")
