"""Samples that cost next to nothing, where any worker is a loss."""

import packhorse as ph
from benchmarks.harness import Contender, bar, count_rows, race
from benchmarks.samples import Samples
from benchmarks.torch_samples import TorchSamples, torch_loader

ROWS, SIZE, EPOCHS = 6400, 64, 10


def compare(dataset, rounds):
    def ours():
        return count_rows(ph.Loader(ph.from_dataset(dataset).shuffle().batch(SIZE)), EPOCHS)

    rates = race(
        f"{ROWS:,} light {type(dataset.features).__name__}s, batches of {SIZE}, {EPOCHS} epochs",
        "rows",
        [
            Contender("ph.Loader", ours),
            Contender(
                "ph.DataLoader", lambda: count_rows(ph.DataLoader(dataset, SIZE, True), EPOCHS)
            ),
            *(
                Contender(
                    "torch",
                    lambda n=n: count_rows(torch_loader(dataset, SIZE, n), EPOCHS),
                    f"num_workers={n}",
                )
                for n in (0, 1, 2)
            ),
        ],
        3 * rounds,
    )
    for name in ("ph.Loader", "ph.DataLoader"):
        bar(f"{name} against torch", rates[name] / rates["torch"], least=1)


def run(options):
    for kind in (Samples, TorchSamples):
        compare(kind(ROWS), options.rounds)
