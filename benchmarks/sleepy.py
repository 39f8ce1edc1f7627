"""Samples that sleep, as on slow storage. The data grows with the workers, to keep runs alike."""

import time
from functools import partial

import packhorse as ph
from benchmarks.harness import Contender, bar, race
from benchmarks.samples import Samples

ROWS_A_WORKER, SIZE, EPOCHS, SLEEP = 200, 8, 4, 0.005
WORKERS = (1, 2, 4, 8)


def run(options):
    firsts = {}

    def ours(workers, scale, epochs=EPOCHS):
        data = ph.from_dataset(Samples(ROWS_A_WORKER * scale, sleep=SLEEP))
        firsts[workers] = []
        with ph.Loader(data.shuffle().batch(SIZE), workers=workers) as loader:
            for _ in range(epochs):
                began = time.perf_counter()
                for batch in loader:
                    if batch.step == 0:
                        firsts[workers].append(time.perf_counter() - began)
        return len(data) * epochs

    rates = race(
        f"Samples that sleep {SLEEP * 1000:.0f} ms, batches of {SIZE}, {EPOCHS} epochs",
        "rows",
        [
            Contender("inline", partial(ours, 0, 1, 1)),
            *(Contender(f"{n} workers", partial(ours, n, n)) for n in WORKERS),
            Contender("auto", partial(ours, "auto", 8)),
        ],
        max(1, options.rounds // 2),
    )
    for n in WORKERS:
        bar(
            f"{n} workers, as a share of linear",
            rates[f"{n} workers"] / (n * rates["inline"]),
            least=0.9,
        )
    bar("auto against inline", rates["auto"] / rates["inline"])
    for workers, times in firsts.items():
        listed = ", ".join(f"{1000 * seconds:.0f}" for seconds in times)
        print(f"  > each epoch's first batch, workers={workers}: {listed} ms")
