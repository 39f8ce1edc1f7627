"""Shuffled slices of 48 copies of a brain scan."""

from benchmarks.scan_loaders import PEERS, Work
from benchmarks.scan_races import FASTEST, WORKERS, brain, copies, peaks, slices_race, workers_race


def run(options):
    paths = copies(brain(options), options.folder / "brains", 48)
    work, bars = Work(paths, 2, 8, 8), (4, 0.8)
    settings = slices_race(work, options.rounds, dict.fromkeys(PEERS, WORKERS), bars)
    for axis, batch in [(1, 8), (0, 8), (2, 4), (2, 2), (2, 1)]:
        peers = (settings if batch == 8 else {}) | FASTEST
        slices_race(Work(paths, axis, batch, 8), options.rounds, peers, bars)
    workers_race(work, options.rounds)
    peaks(work, settings)
