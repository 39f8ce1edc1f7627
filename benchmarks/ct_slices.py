"""Shuffled slices of made-up CT scans of 512 x 512 x 300."""

import numpy as np

from benchmarks.scan_loaders import PEERS, Work
from benchmarks.scan_races import FASTEST, copies, made_up, peaks, slices_race, workers_race


def run(options):
    scan = made_up(options.folder / "ct.nii.gz", (512, 512, 300), np.int16, 20)
    paths = copies(scan, options.folder / "cts", 8)
    work = Work(paths, 2, 8, 4)
    settings = slices_race(work, options.rounds, dict.fromkeys(PEERS, (2,)) | FASTEST)
    for axis, batch in [(1, 8), (0, 8)]:
        by_hand = {name: settings[name] for name in FASTEST}
        slices_race(Work(paths, axis, batch, 4), options.rounds, by_hand)
    workers_race(work, options.rounds)
    peaks(work, settings)
