import numpy as np
import pytest
from helpers import documents, ids_in, loader, numbers, write_jsonl

import packhorse as ph


def test_a_map_is_lazy_and_its_dict_updates_the_row():
    seen = []
    data = ph.from_dict({"x": [1, 2], "name": ["a", "b"]})
    mapped = data.map(lambda row: seen.append(row["x"]) or {"x": row["x"] * 10, "y": 0.5})
    batches = loader(mapped.shuffle().batch(1))
    assert (len(batches), repr(mapped).count("lambda at test_mapped.py"), seen) == (2, 1, [])
    assert mapped[1] == {"x": 20, "name": "b", "y": 0.5}
    assert seen == [2]
    assert mapped.column_names == ["x", "name", "y"]


def test_columns_can_be_dropped_replaced_and_renamed():
    data = ph.from_dict({"x": [1], "name": ["a"]})
    assert data.map(lambda row: {"y": 2}, remove_columns="name")[0] == {"x": 1, "y": 2}
    assert data.map(lambda row: {"x": 2}, remove_columns=["x", "name"])[0] == {"x": 2}
    assert data.map(lambda row: row.pop("name") and row)[0] == {"x": 1}
    for batched in (False, True):
        assert data.map(lambda row: {"y": row.pop("x")}, batched=batched)[0] == {
            "name": "a",
            "y": 1,
        }
    assert data.map(lambda row: (row["x"], row["name"]))[0] == (1, "a")
    assert data.map(lambda row: {"y": 2}).rename_columns({"y": "z"}).remove_columns("x")[0] == {
        "name": "a",
        "z": 2,
    }


def test_a_batched_map_is_called_once_a_batch():
    def double(columns):
        return {"x": columns["x"] * 2, "size": [len(columns["x"])] * len(columns["x"])}

    batches = list(loader(numbers(5).map(double, batched=True).batch(3)))
    assert [(b["x"].tolist(), b["size"][0]) for b in batches] == [([0, 2, 4], 3), ([6, 8], 2)]


def test_a_ragged_column_that_passes_through_has_its_mask_in_every_batch():
    data = ph.from_dict({"tags": [[1], [2, 3], []], "score": [0.5, 1.5, 2.5]})
    for mapped in (data.map(lambda row: {"y": 1}), data.map(lambda columns: columns, batched=True)):
        for batch in loader(mapped.batch(1)):
            assert (batch["tags_mask"].shape, batch["score"].dtype) == (
                batch["tags"].shape,
                np.float32,
            )


@pytest.mark.parametrize("batched", [False, True])
def test_a_change_to_the_row_counts_though_only_other_columns_are_returned(batched):
    def change(row):
        row["x"] = row["x"] + 5
        return {"y": row["x"]}

    assert numbers(2).map(change, batched=batched)[1] == {"x": 6, "y": 6}


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda row: None, {}, r"Row 0: lambda at .* returned None"),
        (lambda row: {}, {"remove_columns": "y"}, 'no column "y"'),
        (lambda columns: [1], {"batched": True}, "must return a dict of columns"),
        (lambda columns: {"y": 1}, {"batched": True}, "one value a row"),
        (
            lambda columns: {"x": [1] * 9},
            {"batched": True},
            r"has 9 instead of 2.*needs \.cache\(\)",
        ),
    ],
)
def test_a_map_that_breaks_the_rules_is_refused(function, options, message):
    with pytest.raises(ph.DataError, match=message):
        loader(numbers(4).map(function, **options).batch(2))[0]


def test_a_map_before_packing_or_windows_must_keep_the_lengths():
    docs = documents([3, 2])
    shifted = docs.map(lambda row: {"input_ids": row["input_ids"] + 10})
    assert ids_in(shifted.pack(5)) == [[11, 12, 13, 14, 15]]
    assert ids_in(shifted.windows(4)) == [[11, 12, 13, 14]]
    cut = docs.map(lambda row: {"input_ids": row["input_ids"][:2]})
    for shaped in (cut.pack(5), cut.windows(2)):
        with pytest.raises(ph.DataError, match=r"Row 0: it was planned with 3 tokens.*\.cache\(\)"):
            shaped[0]
    assert ids_in(cut.cache().pack(4)) == [[1, 2, 4, 5]]
    assert loader(cut.batch(2))[0].lengths.tolist() == [2, 2]


def test_step_targets_is_not_guessed_for_rows_that_a_map_may_have_changed():
    windows = documents([9]).windows(4).map(lambda row: {"targets": np.full(4, -100)})
    batch = loader(windows.batch(2))[0]
    assert list(batch) == ["input_ids", "targets"]
    with pytest.raises(ph.PipelineError, match="does not know"):
        _ = batch.step_targets


def test_an_error_names_the_file_the_function_and_the_step(tmp_path):
    def invert(row):
        return {"y": 1 / row["x"]}

    data = ph.read(write_jsonl(tmp_path / "a.jsonl", [{"x": 2}, {"x": 1}, {"x": 0}]))
    with pytest.raises(ZeroDivisionError) as error:
        list(loader(data.map(invert).batch(2)))
    assert error.value.__notes__ == [
        f"{tmp_path / 'a.jsonl'}, line 3: raised in invert.",
        "While making step 1 of epoch 0.",
    ]


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_in_a_map_is_not_the_end_of_the_data(workers):
    data = numbers(4).map(lambda row: next(iter(())))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(loader(data.batch(2), workers=workers, executor="threads"))
