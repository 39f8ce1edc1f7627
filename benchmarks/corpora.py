"""Files for the benchmarks of streams, made from the paragraphs of the given texts."""

import gzip
import json
from itertools import cycle, islice

import pyarrow as pa
import pyarrow.parquet as pq


def paragraphs(options, count):
    found = [
        each for path in options.texts for each in path.read_text().split("\n\n") if each.strip()
    ]
    return [
        {"id": n, "text": text, "label": n % 10}
        for n, text in enumerate(islice(cycle(found), count))
    ]


def write_shards(folder, rows, ending, files):
    """The rows in so many files. Returns their paths."""
    folder.mkdir()
    paths, size = [folder / f"{n:04}.{ending}" for n in range(files)], -(-len(rows) // files)
    for number, path in enumerate(paths):
        some = rows[number * size :][:size]
        if ending == "parquet":
            pq.write_table(pa.Table.from_pylist(some), path, row_group_size=10_000)
        else:
            lines = "".join(json.dumps(row) + "\n" for row in some).encode()
            path.write_bytes(gzip.compress(lines, 6) if ending.endswith("gz") else lines)
    return list(map(str, paths))
