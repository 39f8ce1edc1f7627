"""Five chosen slices of each scan, from a function that sleeps for 0.2 s."""

import time

import numpy as np

import packhorse as ph
from benchmarks.harness import Contender, bar, race

SCANS, SHAPE = 32, (128, 128, 64)


def load(number):
    time.sleep(0.2)
    return np.full(SHAPE, number, np.int16)


def contender(workers, executor):
    """The second epoch is timed, as the first also starts the workers."""
    scans = ph.volumes(range(SCANS), load=load, shapes=SHAPE)
    slices = scans.slices(indices=[[45, 62, 32, 7, 20]] * SCANS).shuffle(open_blocks=8)
    loader = ph.Loader(slices.batch(8), workers=workers, executor=executor, epoch=0)

    def epoch():
        return sum(len(batch.rows) for batch in loader)

    return Contender(f"{executor}: {workers}", epoch, prepare=lambda: loader.epoch or epoch())


def run(options):
    runs = [*(contender(n, "processes") for n in (1, 2, 4, 8)), contender(8, "threads")]
    rates = race("Five slices a scan, from a slow load", "slices", runs, options.rounds)
    for name in list(rates)[1:]:
        bar(f"{name} against one", rates[name] / rates["processes: 1"])
