"""``batch.positions``, and results that are put beside their rows."""

import pickle
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_jsonl

import packhorse as ph

slow = pytest.mark.slow
ROWS = [{"id": n, "text": "x" * (n * 7 % 11 + 1)} for n in range(23)]


@pytest.fixture
def data(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ROWS)
    return ph.read(tmp_path / "a.jsonl")


def batches_of(batches, **options):
    return ph.Loader(batches, tensors="numpy", workers=0, **options)


def check_positions(data, epochs=2):
    for epoch in range(epochs):
        found = []
        for rank in range(2):
            for batch in batches_of(data.batch(4), rank=rank, world_size=2, epoch=epoch):
                found += (positions := pickle.loads(pickle.dumps(batch)).positions).tolist()
                assert batch.filler or data["id"][positions].tolist() == batch["id"].tolist()
        assert sorted(found) == list(range(len(data)))


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.take(1),
        lambda data: data.shuffle(1),
        lambda data: data.shuffle(1).skip(5),
        lambda data: data.shuffle(1).filter(lambda row: row["id"] % 3),
        lambda data: data.split({"a": 0.5, "b": 0.5})["b"].shuffle(2),
        lambda data: data.select([3, 3, 1]),
    ],
)
def test_positions_index_the_data_that_was_batched(data, change):
    check_positions(change(data))


@slow
def test_positions_in_blocks_samples_packs_and_streams(data, tmp_path):
    pq.write_table(pa.table({"id": range(90)}), tmp_path / "a.parquet", row_group_size=7)
    check_positions(ph.read(tmp_path / "a.parquet", cache=False).shuffle(open_blocks=2))
    check_positions(sampled := data.sample(weights="id", size=40), epochs=1)
    with pytest.raises(ph.PipelineError, match="set_epoch"):
        batches_of(sampled.batch(4), epoch=1)[0].positions  # noqa: B018
    docs = ph.from_tokens([[n] * (n % 4 + 1) for n in range(1, 20)]).shuffle(1)
    for batch in batches_of(docs.pack(8).batch(1), epoch=1):
        ids = np.concatenate([docs[i]["input_ids"] for i in batch.positions])
        assert batch["input_ids"][0, : len(ids)].tolist() == ids.tolist()
    for batch in batches_of((mixed := data.shuffle(1)).repeat_each(2).batch(4)):
        assert mixed["id"][batch.positions].tolist() == batch["id"].tolist()
    with pytest.raises(ph.PipelineError, match=r"stream\.cache"):
        next(iter(batches_of(data.stream().batch(2)))).positions  # noqa: B018


def test_results_of_any_kind_stand_beside_their_rows(data, tmp_path):
    part = data.split({"a": 0.5, "b": 0.5})["b"]
    results, reused = ph.Predictions(part), np.zeros(4)
    for batch in batches_of(part.bucket(4, lengths=[-n % 5 for n in range(len(part))])):
        ids = batch["id"].tolist()
        reused[: len(ids)] = ids
        words, runs = [f"={n}" for n in ids], [np.arange(n) for n in ids]
        results.add(
            batch, x=reused[: len(ids)], word=words, run=runs, tags=[["a"] * n for n in ids]
        )
    expected = [
        row | {"x": n, "word": f"={n}", "run": list(range(n)), "tags": ["a"] * n}
        for row in part
        for n in [row["id"]]
    ]
    whole = results.gather()
    assert list(whole) == list(whole.save(tmp_path / "b.jsonl")) == expected
    with pytest.raises(ph.StoreError, match="came from"):
        whole.save(tmp_path / "a.jsonl", overwrite=True)


def test_missing_rows_are_refused_kept_or_dropped(data):
    results = ph.Predictions(data)
    for batch in batches_of(data.batch(5, drop_last=True)):
        results.add(batch, y=batch["id"])
    with pytest.raises(ph.DataError, match=r"a.jsonl, line 21 has no result \(in all, 3 of 23"):
        results.gather()
    assert results.gather(missing="keep")["y"] == [*range(20), None, None, None]
    assert list(results.gather(missing="drop")) == [row | {"y": row["id"]} for row in ROWS[:20]]


def test_a_skipped_row_moves_no_other(data, tmp_path):
    results = ph.Predictions(data)
    failing = data.map(lambda row: {"z": 1 / (row["id"] - 2)})
    for batch in batches_of(failing.batch(5), on_error="skip"):
        results.add(batch, y=batch["id"])
    saved = results.gather(missing="keep").save(tmp_path / "b.csv")
    assert saved["y"] == [0, 1, None, *range(3, 23)]


def test_a_batch_of_your_own_class_is_taken(data):
    results = ph.Predictions(data)
    for batch in batches_of(data.batch(5, collate=lambda rows: types.SimpleNamespace(all=rows))):
        results.add(batch, y=[row["id"] for row in batch.all])
    assert results.gather()["y"].tolist() == list(range(23))


def test_what_would_misalign_results_is_refused(data):
    results, batch = ph.Predictions(data), batches_of(data.batch(2))[0]
    for other in (data.shuffle(), data.take(9), data.select(range(22, -1, -1))):
        with pytest.raises(ph.PipelineError, match="after the last filter"):
            results.add(batches_of(other.batch(2))[0], y=[1, 2])
    for values in ([1], "ab", np.float32(1)):
        with pytest.raises(ph.PipelineError, match="one value for each"):
            results.add(batch, y=values)
    with pytest.raises(ph.PipelineError, match="another name"):
        results.add(batch, id=[1, 2])
    with pytest.raises(ph.PipelineError, match="as the Loader gave it"):
        results.add(dict(batch), y=[1, 2])
    results.add(batch, y=[1, 2])
    with pytest.raises(ph.DataError, match="line 1 has been given two"):
        results.add(batch, y=[1, 2])
    with pytest.raises(ph.PipelineError, match="same columns"):
        results.add(batches_of(data.batch(2))[1], z=[1, 2])


@slow
def test_batches_of_other_files_are_refused(data, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "b.jsonl", ROWS[::-1])
    monkeypatch.chdir(tmp_path)
    for change in (lambda d: d, lambda d: d.tokenize("bytes"), lambda d: d.map(dict).cache()):
        ours, other = (batches_of(change(ph.read(f"{n}.jsonl")).batch(2))[0] for n in "ab")
        results = ph.Predictions(data)
        with pytest.raises(ph.PipelineError, match="other files"):
            results.add(pickle.loads(pickle.dumps(other)), y=[1, 2])
        results.add(ours, y=[1, 2])


def test_copies_are_named_as_a_cause_of_two_results(data):
    with pytest.raises(ph.DataError, match="repeat_each"):
        ph.Predictions(data).add(batches_of(data.repeat_each(2).batch(2))[0], y=[1, 2])
