"""A later shard may differ from the first rows in any column that is not handed over."""

import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import loader, same_batches, write_jsonl

import packhorse as ph


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".jsonl":
        write_jsonl(path, rows)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)


def shards(folder, late, ending="jsonl"):
    rows = [{"text": f"row {n}", "score": n} for n in range(10)]
    write(folder / f"a.{ending}", rows[:5])
    write(folder / f"b.{ending}", [row | late for row in rows[5:]])
    return ph.stream(folder)


@pytest.mark.parametrize(
    ("ending", "late"),
    [
        *((e, late) for e in ("jsonl", "parquet", "csv") for late in ({"new": 7}, {"score": 0.5})),
        ("jsonl", {"score": {"by": "someone"}}),
        ("parquet", {"score": "high"}),
    ],
)
def test_a_column_that_nothing_uses_may_hold_anything(tmp_path, ending, late):
    odd, clean = shards(tmp_path / "odd", late, ending), shards(tmp_path / "clean", {}, ending)
    for batches in (
        lambda rows: rows.filter(lambda row: row["text"]).tokenize("bytes").pack(16).batch(2),
        lambda rows: rows.remove_columns("score").shuffle(seed=0).batch(3),
        lambda rows: rows.tokenize("bytes").windows(8).batch(2),
        lambda rows: ph.mix(
            {"a": rows.select_columns("text"), "b": rows.remove_columns("score")}
        ).batch(3),
    ):
        assert same_batches(list(loader(batches(odd))), list(loader(batches(clean))))


def test_a_new_key_reaches_your_code_and_changes_no_batchs_keys(tmp_path):
    rows = shards(tmp_path, {"new": 7})
    expected = [0] * 5 + [7] * 5
    assert [row.get("new", 0) for row in rows] == expected
    assert rows.cache()["new"] == [None] * 5 + [7] * 5
    assert {tuple(batch) for batch in loader(rows.batch(3))} == {("text", "score")}
    filled = rows.remove_columns("score").map(lambda row: {"new": row.get("new") or 0})
    for stream in (filled, filled.filter(lambda row: True)):
        batches = loader(stream.batch(3))
        assert np.concatenate([batch["new"] for batch in batches]).tolist() == expected


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
def test_a_fraction_is_never_rounded_and_changes_no_batchs_type(tmp_path, ending):
    rows = shards(tmp_path, {"score": 0.5}, ending)
    halves = rows.filter(lambda row: row["score"] == 0.5).select_columns("text")
    assert len(list(halves)) == 5
    own = rows.batch(10, collate=lambda rows: sum(row["score"] for row in rows))
    assert list(loader(own)) == [12.5]
    with pytest.raises(ph.DataError, match=r'b\..*"score": expected a whole.*0\.5.*remove_columns'):
        list(loader(rows.batch(3)))


def test_a_column_that_says_what_is_learned_is_not_left_out(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2]}])
    write_jsonl(tmp_path / "b.jsonl", [{"input_ids": [1, 2], "labels": [-100, 2]}])
    with pytest.raises(ph.DataError, match=r'b\.jsonl, line 1: the column "labels".*columns='):
        list(loader(ph.stream(tmp_path).pack(4).batch(1)))
    assert len(list(loader(ph.stream(tmp_path, columns="input_ids").pack(4).batch(1)))) == 1


def test_text_under_another_name_is_not_taken_for_empty(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "one"}])
    write_jsonl(tmp_path / "b.jsonl", [{"content": "two"}])
    with pytest.raises(ph.DataError, match=r'b\.jsonl, line 1, column "text": expected text'):
        list(ph.stream(tmp_path).tokenize("bytes"))


def test_a_state_resumes_among_later_rows(tmp_path):
    batches = shards(tmp_path, {"new": 7, "score": "high"}).select_columns("text").batch(2)
    first, second = loader(batches), loader(batches)
    list(first.take(3))
    second.load_state_dict(first.state_dict())
    assert [batch["text"] for batch in second] == [["row 6", "row 7"], ["row 8", "row 9"]]


def with_late(tmp_path, late):
    first = [{"n": n, "x": None if n else 1, "gone": 0, "input_ids": [1, 2]} for n in range(4)]
    write(tmp_path / "a.jsonl", first)
    write(tmp_path / "b.jsonl", [row | late for row in first])
    return ph.stream(tmp_path)


@pytest.mark.parametrize(
    ("before", "total"),
    [
        (lambda rows: rows, 28),
        (lambda rows: rows.map(lambda row: row), 28),
        (lambda rows: rows.fill_missing({"x": 0}), 28),
        (lambda rows: rows.map(lambda row: (row.pop("late", None), row)[1]), 0),
        (lambda rows: rows.select_columns(["n", "gone"]), 0),
    ],
)
def test_a_map_sees_a_late_column_whatever_stands_before_remove_columns(tmp_path, before, total):
    rows = before(with_late(tmp_path, {"late": 7})).remove_columns("gone")
    assert sum(row["w"] for row in rows.map(lambda row: {"w": row.get("late") or 0})) == total


def test_late_labels_are_refused_beneath_a_map_too(tmp_path):
    rows = with_late(tmp_path, {"labels": [-100, 2]}).remove_columns("x").map(lambda row: row)
    with pytest.raises(ph.DataError, match='"labels" is not among those of the first rows'):
        list(loader(rows.batch(2)))
