"""Shuffled slices of made-up CT scans of 512 x 512 x 300."""

import numpy as np

from benchmarks.scan_loaders import PEERS, Work
from benchmarks.scan_races import copies, made_up, peaks, slices_race, workers_race


def run(options):
    scan = made_up(options.folder / "ct.nii.gz", (512, 512, 300), np.int16, 20)
    paths = copies(scan, options.folder / "cts", 8)
    work = Work(paths, 2, 8, 4)
    settings = slices_race(
        work,
        options.rounds,
        dict.fromkeys(PEERS, (2,)) | {"Read once, by hand": (0, 2), "TorchIO's Queue": (0, 2)},
    )
    for axis, batch in [(1, 8), (0, 8), (2, 1)]:
        slices_race(Work(paths, axis, batch, 4), options.rounds, settings)
    workers_race(work, options.rounds)
    peaks(work, settings)
