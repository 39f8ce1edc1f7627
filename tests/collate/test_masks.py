"""Columns that say which tokens are learned."""

import numpy as np
import pytest
from helpers import loader, same_batches, write_jsonl

import packhorse as ph

ONE = {"input_ids": [[10, 11, 12, 13, 14]]}
RNG = np.random.default_rng(0)
LENGTHS = RNG.integers(2, 12, 40)
IDS = [ids.tolist() for ids in np.split(np.arange(LENGTHS.sum()), LENGTHS.cumsum()[:-1])]
MASKS = [[0, *RNG.integers(0, 2, n - 1).tolist()] for n in LENGTHS]
LEARNED = np.flatnonzero(np.concatenate(MASKS)).tolist()

SHAPES = {
    "packs": lambda rows: rows.pack(16).batch(2),
    "flat": lambda rows: rows.pack(16, layout="flat").batch(2),
    "padded": lambda rows: rows.batch(3, labels=True),
    "left": lambda rows: rows.batch(3, labels=True, side="left", pad_to=8),
    "buckets": lambda rows: rows.bucket(max_tokens=32, labels=True),
    "windows": lambda rows: rows.windows(6, tail="pad").batch(3),
    "labelled windows": lambda rows: rows.windows(6, stride=5, tail="pad", labels=True).batch(3),
}


def targets(batch):
    found = batch["targets"] if "targets" in batch else batch["labels"][:, 1:]
    return found[found != -100].tolist()


def learned(batches):
    return sorted(token for batch in loader(batches) for token in targets(batch))


def masked(name="completion_mask"):
    return ph.from_dict({"input_ids": IDS, name: MASKS})


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["table", "file", "stream", "generator", "own", "truths"])
def test_only_what_a_mask_allows_is_learned(tmp_path, kind, shape):
    rows = [{"input_ids": ids, "loss_mask": mask} for ids, mask in zip(IDS, MASKS, strict=True)]
    data = {
        "table": masked,
        "file": lambda: ph.read(write_jsonl(tmp_path / "a.jsonl", rows)).shuffle(1),
        "stream": lambda: ph.stream(write_jsonl(tmp_path / "a.jsonl", rows)),
        "generator": lambda: ph.from_generator(lambda: rows),
        "own": lambda: ph.from_dataset(rows),
        "truths": lambda: ph.from_dict(
            {"input_ids": IDS, "assistant_masks": [np.array(mask, bool) for mask in MASKS]}
        ),
    }[kind]()
    batches = list(loader(SHAPES[shape](data)))
    assert sorted(token for batch in batches for token in targets(batch)) == LEARNED
    assert {token for batch in batches for token in batch["input_ids"].ravel()} >= set(IDS[3])
    assert min(batch["input_ids"].min() for batch in batches) == 0
    for batch in batches:
        if kind == "own":
            with pytest.raises(ph.PipelineError, match="does not know how many labels"):
                _ = batch.step_targets
        else:
            assert batch.step_targets == len(targets(batch))


@pytest.mark.parametrize("shape", SHAPES)
def test_masks_hold_together_and_a_response_mask_covers_the_end(shape):
    both = {"completion_mask": [[0, 0, 1, 1, 1]], "assistant_masks": [[0, 1, 0, 1, 1]]}
    assert learned(SHAPES[shape](ph.from_dict(ONE | both))) == [13, 14]
    assert learned(SHAPES[shape](ph.from_dict(ONE | {"response_mask": [[1, 0, 1]]}))) == [12, 14]


@pytest.mark.parametrize("labelled", [False, True])
def test_a_mixture_keeps_the_mask_that_only_one_source_has(labelled):
    ids = [[1000, 1001, 1002]] * 400
    other = ph.from_dict({"input_ids": ids} | ({"labels": ids} if labelled else {}))
    mixture = ph.mix({"a": masked(), "b": other})
    shapes = [mixture.pack(16, labels=labelled).batch(2), mixture.pack(7, labels=labelled).batch(2)]
    for at, batches in enumerate(shapes if labelled else [*shapes, SHAPES["windows"](mixture)]):
        found = [token for token in learned(batches) if token < 1000]
        assert set(found) <= set(LEARNED) if at == 1 else found == LEARNED  # Packs of 7 split some.
        assert all(batch.step_targets == len(targets(batch)) for batch in loader(batches))


@pytest.mark.parametrize("shape", [lambda rows: rows.pack(8).batch(1), lambda rows: rows.batch(1)])
def test_a_mask_applies_to_labels_of_the_rows_own(shape):
    rows = ONE | {"labels": [[-100, 11, 12, -100, 14]], "loss_mask": [[0, 0, 1, 1, 1]]}
    assert learned(shape(ph.from_dict(rows))) == [12, 14]
    assert loader(ph.from_dict(rows).pack(8).batch(1))[0].step_targets == 2


def test_padded_rows_of_verl_are_learned_by_both_their_masks():
    rows = {"input_ids": [[0, 5, 6, 7, 0]], "attention_mask": [[0, 1, 1, 1, 0]]}
    batch = loader(ph.from_dict(rows | {"loss_mask": [[1, 1, 0, 1, 1]]}).batch(1, labels=True))[0]
    assert (targets(batch), batch.step_targets) == ([7], 1)

    def unpadded(row):
        return {name: np.compress(row["attention_mask"], column) for name, column in row.items()}

    padded = ph.from_dict(rows | {"loss_mask": [[0, 0, 0, 1, 0]]})
    with pytest.raises(ph.DataError, match=r"where it is 1 in a \.map"):
        padded.pack(8)
    assert learned(padded.map(unpadded).cache().pack(8).batch(1)) == [7]


def test_split_and_truncated_rows_count_the_labels_that_they_keep():
    for batches in (masked().pack(4).batch(3), masked().batch(3, labels=True, max_length=4)):
        assert all(batch.step_targets == len(targets(batch)) for batch in loader(batches))
        assert set() < set(learned(batches)) < set(LEARNED)


@pytest.mark.parametrize("shape", ["packs", "padded", "labelled windows"])
def test_a_batch_whose_masks_allow_nothing_has_a_loss_of_zero(shape):
    batch = loader(SHAPES[shape](ph.from_dict(ONE | {"loss_mask": [[0] * 5]})))[0]
    assert (targets(batch), batch["num_items_in_batch"]) == ([], 1)


@pytest.mark.parametrize("shape", ["packs", "padded", "windows"])
def test_a_mask_that_is_not_one_is_refused(shape):
    with pytest.raises(ph.DataError, match='Row 0, column "loss_mask": .* 5 tokens, found 4'):
        learned(SHAPES[shape](ph.from_dict(ONE | {"loss_mask": [[0, 0, 1, 1]]})))
    weighted = ph.from_dict(ONE | {"loss_mask": [[0.0, 0.0, 0.25, 1.0, 1.0]]})
    with pytest.raises(ph.DataError, match="expected 0 or 1, found 0.25"):
        learned(SHAPES[shape](weighted))
    batch = loader(weighted.rename_columns({"loss_mask": "weights"}).batch(1, labels=True))[0]
    assert batch["weights"].tolist() == [[0, 0, 0.25, 1, 1]]


@pytest.mark.parametrize("shape", ["packs", "padded", "windows"])
def test_a_loss_mask_that_is_moved_by_one_is_refused_and_the_advice_works(shape):
    rows = ph.from_dict(ONE | {"loss_mask": [[0, 0, 1, 1, 0]], "position_ids": [list(range(5))]})
    with pytest.raises(ph.DataError, match="seems to be moved by one"):
        SHAPES[shape](rows)
    moved = rows.map(
        lambda row: {"completion_mask": [0, *row["loss_mask"][:-1]]}, remove_columns="loss_mask"
    )
    assert learned(SHAPES[shape](moved)) == [13, 14]
    assert learned(SHAPES[shape](rows.rename_columns({"loss_mask": "completion_mask"}))) == [12, 13]


def test_the_moved_labels_of_megatron_are_not_packed():
    rows = ph.from_dict(ONE | {"loss_mask": [[0, 0, 1, 1, 0]], "labels": [[11, 12, 13, 14, 0]]})
    with pytest.raises(ph.DataError, match=r'remove_columns=\["loss_mask", "labels"\]'):
        rows.pack(8)
    assert loader(rows.batch(1))[0]["labels"].tolist() == [[-100, -100, 13, 14, -100]]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "shape", [SHAPES["packs"], SHAPES["windows"], lambda rows: rows.batch(2, labels="topic")]
)
@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("weights", [[0.5] * n for n in LENGTHS]),
        ("log_probs", [[-1.0] * (n - 1) for n in LENGTHS]),
        ("position_ids", [[0] * n for n in LENGTHS]),
    ],
    ids=["weights", "log_probs", "position_ids"],
)
def test_no_other_column_of_the_tokens_is_dropped_unasked(name, column, shape, streamed):
    rows = ph.from_dict({"input_ids": IDS, name: column, "topic": [0] * 40})
    rows = rows.stream() if streamed else rows
    if name == "position_ids" and shape not in SHAPES.values():
        assert name in next(iter(loader(shape(rows))))
        return
    with pytest.raises(ph.DataError, match=f'"{name}" has a value for each token'):
        list(loader(shape(rows)))
    assert list(loader(shape(rows.remove_columns(name))))


def test_columns_that_say_nothing_of_the_tokens_are_left_out_of_packs():
    rows = {
        "attention_mask": [[1] * n for n in LENGTHS],
        "token_type_ids": [[0] * n for n in LENGTHS],
        "position_ids": [list(range(n)) for n in LENGTHS],
        "special_tokens_mask": MASKS,
        "vector": [[1.0] * LENGTHS[0]] * 40,
    }
    for shape in (SHAPES["packs"], SHAPES["windows"]):
        full, bare = ph.from_dict({"input_ids": IDS} | rows), ph.from_tokens(IDS)
        assert same_batches(loader(shape(full)), loader(shape(bare)))


def test_a_mask_of_an_unknown_name_or_a_row_that_is_a_pack_is_refused():
    with pytest.raises(ph.DataError, match='whatever the column "action_mask" says'):
        learned(masked("action_mask").batch(2, labels=True))
    renamed = masked("action_mask").rename_columns({"action_mask": "completion_mask"})
    assert learned(renamed.batch(2, labels=True)) == LEARNED
    with pytest.raises(ph.DataError, match="a pack already"):
        ph.from_dict(ONE | {"seq_lengths": [[2, 3]]}).pack(8)


@pytest.mark.parametrize("labels", [{}, {"labels": [1, 2]}])
def test_padding_that_no_sample_showed_is_refused_in_its_batch(labels):
    rows = [{"input_ids": [1, 2], "attention_mask": [1, int(n != 7)]} | labels for n in range(40)]
    with pytest.raises(ph.DataError, match="Row 7: .*the padding would be learned"):
        list(loader(ph.from_dataset(rows).pack(4).batch(1)))


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("shape", ["packs", "padded", "windows"])
def test_worker_processes_honour_the_masks(shape, streamed):
    batches = SHAPES[shape](masked().stream() if streamed else masked())
    with loader(batches, workers=1, executor="processes") as apart:
        assert same_batches(apart, loader(batches, workers=0))


def test_a_vector_that_one_row_of_a_window_happens_to_match_is_no_column_of_the_tokens():
    rows = ph.from_dict({"input_ids": IDS, "vector": [[1.0] * LENGTHS[-1]] * 40}).stream()
    assert sum(b.lengths.sum() for b in loader(rows.pack(16, window=13).batch(2))) == LENGTHS.sum()
