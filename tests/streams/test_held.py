"""Short texts stay in Arrow until they are read, and nothing about the rows may show it."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import loader, write_jsonl

import packhorse as ph
from packhorse.streams import build, held
from packhorse.streams.rows import Chunk, RowOrigins

SHORT = [{"n": n, "text": None if n % 11 == 3 else "é語x"[n % 3] * (n % 40)} for n in range(900)]
LONG = [{"n": n, "text": f"{n} " * 600} for n in range(900, 930)]

PIPELINES = {
    "in order": lambda rows: rows.batch(7),
    "shuffled": lambda rows: rows.shuffle(seed=1, buffer=100).batch(7),
    "windows by their bulk": lambda rows: rows.shuffle(seed=1).batch(7),
    "filtered": lambda rows: rows.filter(lambda row: row["n"] >= 0).shuffle(seed=1).batch(7),
}


@pytest.mark.parametrize("make", PIPELINES.values(), ids=PIPELINES)
def test_held_texts_give_the_batches_and_states_of_lists(tmp_path, monkeypatch, make):
    paths = [tmp_path / f"{name}.jsonl" for name in "abc"]
    for path, rows in zip(paths, (SHORT[:600], LONG, SHORT[600:]), strict=True):
        write_jsonl(path, rows)
    monkeypatch.setattr(build, "BULK", 9000)

    def run():
        source = loader(make(ph.stream(paths)))
        return [(batch["n"].tolist(), batch["text"], source.state_dict()) for batch in source]

    found = run()
    pairs = [pair for ns, texts, _ in found for pair in zip(ns, texts, strict=True)]
    assert sorted(pairs) == [(row["n"], row["text"]) for row in SHORT + LONG]
    monkeypatch.setattr(held, "_SHORT_BYTES", -1)
    assert run() == found


def test_bulk_counts_characters_and_not_bytes():
    assert held.bulk_held(pa.array(["é語x", None, ""], pa.large_string())) == 3


def test_a_few_rows_are_sent_without_those_that_they_were_cut_from(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", SHORT)
    about, every = ph.stream(tmp_path / "a.jsonl")._pipeline.source.info.about, np.arange(10_000)
    texts = pa.array([f"{n:0100}" for n in every], pa.large_string())
    few = Chunk({"text": texts}, RowOrigins.of(every, every, "a"), about).subset(every[:3])
    assert len(sent := pickle.dumps(few)) < 10_000
    assert pickle.loads(sent).data == {"text": [f"{n:0100}" for n in range(3)]}


def test_text_that_is_not_utf8_is_refused(tmp_path):
    texts = pa.array([b"fine", b"\xff\xfe"]).view(pa.string())
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    with pytest.raises(ph.DataError, match="expected UTF-8 text"):
        list(ph.stream(tmp_path / "a.parquet"))
