"""Streams and mixtures whose rows stay in their Datasets until they are read."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import loader, numbers, same_batches

import packhorse as ph

STREAMS = {
    "mix": lambda data: ph.mix({"a": data, "b": data.stream(2)}),
    "repeat": lambda data: data.repeat(2),
    "stream": lambda data: data.stream(3),
}
DOCUMENTS = [list(range(100 * n + 1, 100 * n + 2 + n % 11)) for n in range(90)]


@pytest.mark.parametrize("portable", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", STREAMS)
def test_they_are_filtered_on_worker_processes(monkeypatch, name, portable):
    if portable:
        monkeypatch.setenv("PACKHORSE_PORTABLE_WORKERS", "1")
    batches = STREAMS[name](numbers(300)).filter(lambda row: row["x"] % 2).batch(50)
    with loader(batches, workers=2, executor="processes") as theirs:
        given = list(theirs)
    assert {x for batch in given for x in batch["x"].tolist()} == set(range(1, 300, 2))
    assert same_batches(given, loader(batches, workers=0))


@pytest.mark.parametrize(
    "shape",
    [
        lambda rows: rows.pack(8).batch(4),
        lambda rows: rows.windows(8, tail="pad", labels=True).batch(4),
    ],
    ids=["packs", "windows"],
)
@pytest.mark.parametrize("name", ["by rows", "by tokens", "repeat", "stream"])
def test_token_ids_of_parquet_in_place_are_packed(tmp_path, name, shape):
    pq.write_table(pa.table({"input_ids": DOCUMENTS}), tmp_path / "a.parquet", row_group_size=20)
    data = ph.read(tmp_path / "a.parquet", cache=False)
    rows = STREAMS[name](data) if name in STREAMS else ph.mix({"a": data}, by=name[3:])
    tokens = np.concatenate([batch["input_ids"].ravel() for batch in loader(shape(rows))])
    wanted = np.concatenate(DOCUMENTS * (2 if name == "repeat" else 1))
    assert sorted(tokens[tokens > 0]) == sorted(wanted)
