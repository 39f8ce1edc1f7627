"""How near a stream comes to a full shuffle, on 100 files of 2,000 rows that each hold one class."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import packhorse as ph

FILES, ROWS, SIZE = 100, 2000, 256


def run(options):
    (folder := options.folder / "sorted").mkdir()
    for label in range(FILES):
        pq.write_table(pa.table({"label": [label] * ROWS}), folder / f"{label:03}.parquet")
    ways = {"a full shuffle": ph.read(folder).shuffle()}
    for blocks in (10, 30, 100):
        ways[f"stream, open_blocks={blocks}"] = ph.stream(folder).shuffle(open_blocks=blocks)
        ways[f"in place, open_blocks={blocks}"] = ph.read(folder, cache=False).shuffle(
            open_blocks=blocks
        )
    ways["stream, buffer=100000"] = ph.stream(folder).shuffle(buffer=100_000)
    print(f"\nClasses in a batch of {SIZE}, in the first, middle and last tenth of an epoch")
    for name, data in ways.items():
        loader = ph.Loader(data.batch(SIZE, drop_last=True), epoch=0, tensors="numpy")
        tenths = np.array_split([len(set(batch["label"])) for batch in loader], 10)
        print(f"  {name:30}", *(f"{tenths[n].mean():6.1f}" for n in (0, 5, 9)))
