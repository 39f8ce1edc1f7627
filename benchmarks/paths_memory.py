"""The memory of all processes over an epoch of five million path strings. Needs Linux."""

import psutil

import packhorse as ph
from benchmarks.harness import bar

ROWS = 5_000_000


def run(options):
    print(
        f"\nProportional set size of all processes, over an epoch of {ROWS:,} paths with 4 workers"
    )
    paths = [f"/data/images/{row % 1000:03d}/{row:012d}.jpg" for row in range(ROWS)]
    for name, data in (
        ("from_dict", ph.from_dict({"path": paths}).map(lambda row: {"size": len(row["path"])})),
        ("from_dataset", ph.from_dataset(paths).map(len)),
    ):
        sizes = []
        with ph.Loader(data.shuffle().batch(1000), workers=4, tensors="numpy") as loader:
            for batch in loader:
                if batch.step % 500 == 250:
                    tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
                    sizes.append(sum(process.memory_full_info().pss for process in tree) / 1e6)
        bar(f"{name}: after a twentieth of the epoch", sizes[0], form="{:,.0f} MB")
        bar(f"{name}: at most", max(sizes), form="{:,.0f} MB")
