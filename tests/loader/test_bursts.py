"""Bursts give what the ordinary way gives, which worker threads always take."""

import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import documents, write_jsonl

import packhorse as ph
from packhorse.loader import bursts

RNG = np.random.default_rng(0)
TABLE = {"x": RNG.random((900, 3), np.float32), "y": RNG.integers(0, 5, 900)}
LENGTHS = RNG.integers(2, 40, 700).tolist()
ROWS = [{"n": n, "text": f"row {n}" if n % 9 else None} for n in range(1, 2500)]
PIPELINES = {
    "arrays": lambda: ph.from_dict(TABLE).shuffle(1).batch(7),
    "a subset with labels": lambda: ph.from_dict(TABLE).skip(11).shuffle(1).batch(7, labels="y"),
    "plain numbers": lambda: ph.from_dict({"n": range(900)}).shuffle(4).batch(5),
    "wide rows": lambda: ph.from_dict({"x": RNG.random((150, 9000))}).batch(2, drop_last=True),
    "texts": lambda: ph.from_dict(pa.Table.from_pylist(ROWS[:900])).shuffle(1).batch(6),
    "a stream": lambda: ph.stream(write_jsonl(Path("a.jsonl"), ROWS)).shuffle(buffer=300).batch(5),
    "a streamed dataset": lambda: ph.from_dict(TABLE).shuffle(1).repeat(2).batch(9),
    "streamed text in packs": lambda: (
        ph.stream(write_jsonl(Path("a.jsonl"), ROWS))
        .drop_missing()
        .tokenize("bytes")
        .pack(48)
        .batch(2)
    ),
    "streamed text": lambda: (
        ph.stream(write_jsonl(Path("a.jsonl"), ROWS[:8] * 200)).tokenize("bytes").pack(48).batch(2)
    ),
    "streamed packs": lambda: documents(LENGTHS).stream().pack(48).batch(2),
    "packs": lambda: documents(LENGTHS).shuffle(2).pack(48, window=300).batch(2),
    "packs of a split": lambda: (
        documents(LENGTHS).split({"a": 0.9, "b": 0.1})["a"].pack(48).batch(2)
    ),
    "flat packs": lambda: documents(LENGTHS).shuffle(2).pack(48, layout="flat").batch(2),
    "windows": lambda: documents(LENGTHS).windows(16).shuffle(3).batch(4),
    "long windows": lambda: documents(LENGTHS).windows(2048, stride=90).shuffle(3).batch(2),
    "windows with labels": lambda: documents(LENGTHS).windows(16, labels=True).batch(4),
}


@pytest.fixture(autouse=True)
def burst_steps(monkeypatch, tmp_path):
    """The steps that came in bursts. Every batch counts as light, however busy the machine is."""
    steps, after = [], bursts.Bursts.after

    def noted(*arguments):
        for batch in after(*arguments):
            steps.append(batch.step)
            yield batch

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bursts, "LIGHT_SECONDS", 1e9)
    monkeypatch.setattr(bursts.Bursts, "after", noted)
    return steps


def both(batches, **options):
    options = {"tensors": "numpy", "epoch": 0, **options}
    return ph.Loader(batches, workers=0, **options), ph.Loader(batches, workers=1, **options)


def seen(batch):
    values = [(name, str(np.asarray(v).dtype), np.asarray(v).tolist()) for name, v in batch.items()]
    lengths = None if batch.lengths is None else batch.lengths.tolist()
    positions = batch._positions and batch.positions.tolist()
    facts = batch.rows.tolist(), positions, batch.epoch, batch.step, batch.filler
    return type(batch), list(map(type, batch.values())), values, lengths, facts, batch._step_targets


def counts(loader):
    stats = loader.stats()
    return stats.batches, stats.rows, stats.tokens, stats.padding, stats.fillers


@pytest.mark.parametrize("ranks", [{}, {"rank": 1, "world_size": 3, "accumulate": 2}])
@pytest.mark.parametrize("name", PIPELINES)
def test_batches_states_and_counts_are_those_of_the_ordinary_way(name, ranks, burst_steps):
    ours, reference = both(batches := PIPELINES[name](), **ranks)
    steps = sum(1 for _ in both(batches, **ranks)[0]) + 9
    burst_steps.clear()
    for batch, wanted in zip(ours.take(steps), reference.take(steps), strict=True):
        assert seen(batch) == seen(wanted)
        assert ours.state_dict() == reference.state_dict()
        assert (counts(ours), ours.origins()) == (counts(reference), reference.origins())
    # Lanes have no bursts, and nor have rows that a stream reads from a Dataset.
    if "streamed" not in name and not (ranks and name == "a stream"):
        assert len(burst_steps) > steps / 2


@pytest.mark.parametrize("name", ["arrays", "packs", "windows"])
def test_tensors_are_those_of_the_ordinary_way(name, burst_steps):
    pytest.importorskip("torch")
    ours, reference = both(PIPELINES[name](), tensors="torch")
    assert list(map(seen, ours)) == list(map(seen, reference))
    assert burst_steps


def test_a_batch_belongs_to_its_caller(burst_steps):
    ours, reference = both(PIPELINES["arrays"]())
    for batch, wanted in zip(ours, reference, strict=True):
        assert seen(batch) == seen(wanted)
        assert len(pickle.dumps(batch["x"])) < 400
        batch["x"][:], batch.rows[:], batch.step, batch.filler = 0, 0, -1, True
        batch.clear()
    assert burst_steps


@pytest.mark.parametrize(
    "meddle",
    [
        lambda loader: loader.skip(12, 15),
        lambda loader: next(iter(loader)),
        lambda loader: list(loader.take(3)),
        lambda loader: loader.close(),
        lambda loader: loader[40],
    ],
)
def test_the_loader_can_be_used_in_the_middle_of_a_burst(meddle, burst_steps):
    def run(loader):
        for batch in loader.take(60):
            yield seen(batch)
            if batch.step == 10:
                meddle(loader)

    ours, reference = both(PIPELINES["arrays"]())
    assert list(run(ours)) == list(run(reference))
    assert (ours.state_dict(), counts(ours)) == (reference.state_dict(), counts(reference))
    assert 10 in burst_steps


def test_a_bad_row_is_met_in_its_turn(burst_steps):
    values = [float(n) for n in range(200)]
    values[101] = float("nan")
    batches, found = ph.from_dict({"x": values}).batch(2), []
    with pytest.raises(ph.DataError, match="101"):
        found.extend(batch.step for batch in both(batches)[0])
    assert found == list(range(50))
    ours, reference = both(batches, on_error="skip")
    assert [batch["x"].tolist() for batch in ours] == [batch["x"].tolist() for batch in reference]


@pytest.mark.parametrize(
    "batches",
    [
        ph.from_dict({"x": [[1] * (1 + n // 40) for n in range(200)]}).batch(2),
        ph.from_dict({"x": [1] * 99 + [1.5], "t": np.array(["a"] * 100)}).batch(2),
        documents([5] * 60 + [1] * 60).pack(5, method="greedy").batch(1),
    ],
)
def test_batches_whose_form_changes_keep_their_own(batches):
    ours, reference = both(batches)
    assert list(map(seen, ours)) == list(map(seen, reference))


@pytest.mark.slow
def test_a_stream_whose_rows_change_is_refused_in_its_turn(burst_steps):
    rows = [{"n": n if n != 150_000 else "many", "pad": "x" * 9} for n in range(160_000)]
    batches, found = ph.stream(write_jsonl(Path("a.jsonl"), rows)).batch(100), []
    with pytest.raises(ph.DataError, match="line 150,001"):
        found.extend(batch.step for batch in both(batches)[0])
    assert found == list(range(1500))
    assert len(burst_steps) > 1000
