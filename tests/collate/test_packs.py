import numpy as np
import pytest
import torch
from helpers import documents, ids_in, loader

import packhorse as ph


def plain(batch):
    return {name: np.asarray(value).tolist() for name, value in batch.items()}


def test_a_packed_batch_has_exactly_these_keys():
    docs = ph.from_tokens([[1, 2, 9], [3, 9], [4, 5, 6, 9]], pad_id=9)
    batch = ph.Loader(docs.pack(6, method="greedy").batch(2))[0]
    assert plain(batch) == {
        "input_ids": [[1, 2, 9, 3, 9, 9], [4, 5, 6, 9, 9, 9]],
        "labels": [[-100, 2, 9, -100, 9, -100], [-100, 5, 6, 9, -100, -100]],
        "position_ids": [[0, 1, 2, 0, 1, 0], [0, 1, 2, 3, 0, 1]],
        "seq_idx": [[0, 0, 0, 1, 1, 2], [3, 3, 3, 3, 4, 4]],
        "cu_seq_lens_q": [0, 3, 5, 6, 10, 12],
        "cu_seq_lens_k": [0, 3, 5, 6, 10, 12],
        "max_length_q": 4,
        "max_length_k": 4,
        "use_cache": False,
    }
    assert (batch["labels"].dtype, batch["cu_seq_lens_q"].dtype) == (torch.int64, torch.int32)
    assert type(batch["max_length_q"]) is int
    assert (batch.rows.tolist(), batch.lengths.tolist(), batch.step_targets) == (
        [0, 1, 2],
        [5, 4],
        6,
    )
    assert batch.segment_ids().tolist() == [[1, 1, 1, 2, 2, 0], [1, 1, 1, 1, 0, 0]]


def test_the_flat_layout_is_one_row_without_padding():
    batch = loader(documents([3, 2, 4]).pack(6, method="greedy", layout="flat").batch(2))[0]
    assert batch["input_ids"].tolist() == [list(range(1, 10))]
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 5, 9]


@pytest.mark.parametrize("labelled", [False, True])
def test_seq_idx_is_that_of_transformers_in_batches_rows_and_fillers(labelled):
    pytest.importorskip("torch")
    from transformers import DataCollatorWithFlattening

    rows = [{"input_ids": ids} for ids in ([1, 2, 3], [4, 5], [6, 7, 8, 9])]
    expected = DataCollatorWithFlattening(return_seq_idx=True)(rows)["seq_idx"]
    ids = [row["input_ids"] for row in rows]
    data = ph.from_dict({"input_ids": ids} | ({"labels": ids} if labelled else {}))
    batches = data.pack(6, method="greedy", layout="flat").batch(2)
    torch.testing.assert_close(ph.Loader(batches)[0]["seq_idx"], expected)
    assert data.pack(6, method="greedy")[0]["seq_idx"].tolist() == [0, 0, 0, 1, 1, 2]
    (filler,) = ph.Loader(data.pack(9).batch(1), rank=1, world_size=2)
    torch.testing.assert_close(filler["seq_idx"], torch.zeros(1, 9, dtype=torch.int32))


@pytest.mark.parametrize(
    ("overflow", "packs", "counts"),
    [
        ("split", [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]], (0, 0, 0)),
        ("truncate", [[1, 2, 3, 4], [11, 12, 0, 0]], (0, 1, 6)),
        ("drop", [[11, 12, 0, 0]], (1, 0, 10)),
    ],
)
def test_tokens_in_are_tokens_out_plus_counted_drops(overflow, packs, counts):
    batches = loader(documents([10, 0, 2]).pack(4, overflow=overflow).batch(9))
    assert [batch["input_ids"].tolist() for batch in batches] == [packs]
    stats = batches.stats()
    assert (stats.dropped_rows, stats.truncated_rows, stats.dropped_tokens) == counts
    assert (stats.tokens + stats.dropped_tokens, stats.empty_rows) == (12, 1)


def test_an_overflow_error_comes_before_training():
    with pytest.raises(ph.DataError, match="Row 1: a document may have at most 4 tokens, found 10"):
        documents([2, 10]).pack(4, overflow="error")


def test_packs_are_redrawn_and_shuffled_each_epoch():
    lengths = np.random.default_rng(0).integers(1, 100, 2000)
    batches = loader(documents(lengths).shuffle(seed=0).pack(128).batch(1))
    first, second = ([tuple(batch.rows) for batch in batches] for _ in range(2))
    assert len(set(first) & set(second)) < 0.2 * len(first)
    longest = [lengths[pack[0]] for pack in first]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.15


def test_many_documents_are_packed_with_next_to_no_padding():
    lengths = np.random.default_rng(0).lognormal(5.6, 0.9, 200_000).astype(int) + 1
    offsets = np.cumsum([0, *lengths])
    docs = ph.from_tokens(np.zeros(offsets[-1], np.uint8), offsets)
    assert 1 - offsets[-1] / (2048 * len(docs.shuffle(seed=0).pack(2048))) < 0.0005


def test_labels_or_padding_that_packing_would_lose_are_refused():
    ids = np.ones((2, 3), int)
    labelled = ph.from_dict({"input_ids": ids, "labels": ids[:, :2]})
    for shape in (labelled.pack, labelled.windows):
        with pytest.raises(ph.DataError, match=r'remove_columns\("labels"\)'):
            shape(6)
    assert ids_in(labelled.remove_columns("labels").pack(6)) == [[1] * 6]
    masks = [[1, 1], [1, 0]] + [[1, 1]] * 2000
    with pytest.raises(ph.DataError, match="Row 1: .*the padding would be learned"):
        ph.from_dict({"input_ids": [[1, 2]] * 2002, "attention_mask": masks}).windows(2)


def test_the_masks_agree_with_each_other():
    packs = documents([3, 2, 4]).pack(6, method="greedy").batch(2)
    batch = ph.Loader(packs)[0]
    blocks = [
        torch.block_diag(*(torch.ones(n, n).tril() for n in row)) for row in ([3, 2, 1], [4, 2])
    ]
    allowed = torch.stack(blocks)[:, None].bool()
    assert torch.equal(batch.dense_mask(bool), allowed)
    assert torch.equal(batch.dense_mask(torch.bfloat16) == 0, allowed)
    assert np.array_equal(loader(packs)[0].dense_mask(), batch.dense_mask())
    assert loader(packs)[0].dense_mask().dtype == np.float32
    row, query, key = torch.meshgrid(*map(torch.arange, (2, 6, 6)), indexing="ij")
    assert torch.equal(batch.flex_mask().mask_mod(row, 0, query, key)[:, None], allowed)
