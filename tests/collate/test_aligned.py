"""Packs that pad each document, and the shards of context-parallel ranks."""

from itertools import pairwise

import numpy as np
import pytest
from helpers import documents, loader, same_batches

import packhorse as ph
from packhorse.testing import reference

LENGTHS = [5, 0, 1, 19, 3, 8, 2, 9, 4, 1, 7, 16, 6]
IDS = [row["input_ids"].tolist() for row in documents(LENGTHS)]
COLUMNS = {
    "input_ids": IDS,
    "weight": [[token / 2 for token in ids] for ids in IDS],
    "number": list(range(1, len(IDS) + 1)),
}
KINDS = {
    "documents": {},
    "masks": {"loss_mask": [[int(token % 3 > 0) for token in ids] for ids in IDS]},
    "labels": {"labels": [[token if token % 3 else -100 for token in ids] for ids in IDS]},
}


def stretches(batch, name):
    values = batch[name].ravel().tolist()
    return [values[start:stop] for start, stop in pairwise(batch["cu_seqlens_padded"])]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("layout", "method"), [("rows", "ffd"), ("flat", "balanced")])
@pytest.mark.parametrize("kind", KINDS)
def test_each_document_is_padded_and_every_key_follows(kind, layout, method, streamed):
    data, options = ph.from_dict(COLUMNS | KINDS[kind]), {"keep": ["weight", "number"]}
    if streamed:
        data, options = data.stream(), options | {"labels": kind == "labels"}
    rule = "drop" if kind == "labels" else "split"
    packs = data.pack(16, align=4, layout=layout, method=method, overflow=rule, **options)
    batches, found, cells = loader(packs.batch(2)), [], 0
    for batch in batches:
        sizes, rows = np.diff(batch["cu_seqlens"]).tolist(), iter(batch.rows.tolist())
        assert batch["cu_seqlens"].dtype == batch["cu_seqlens_padded"].dtype == np.int32
        assert batch["cu_seq_lens_q"].tolist() == batch["cu_seqlens_padded"].tolist()
        assert batch["max_length_q"] == max(map(len, stretches(batch, "input_ids")))
        for at, (size, ids) in enumerate(zip(sizes, stretches(batch, "input_ids"), strict=True)):
            padding = len(ids) - size
            assert len(ids) % 4 == 0
            assert padding < 4 or (size == 0 and layout == "rows")
            assert all(ids[:size])
            assert ids[size:] == [0] * padding
            learned = [t if t and (t % 3 or kind == "documents") else -100 for t in ids[1:]]
            assert stretches(batch, "labels")[at] == [-100, *learned]
            assert stretches(batch, "position_ids")[at] == list(range(len(ids)))
            assert stretches(batch, "seq_idx")[at] == [at] * len(ids)
            assert stretches(batch, "weight")[at] == [token / 2 for token in ids]
            assert batch["number"][at] == (next(rows) + 1 if size else 0)
            found += [ids[:size]] * bool(size)
        real = batch["input_ids"] > 0
        assert batch.lengths.tolist() == real.sum(1).tolist()
        assert ((batch.segment_ids() > 0) == real).all()
        assert batch.step_targets == reference.count_targets(batch)
        assert "padding" in batch._repr_html_()
        cells += real.size
    assert sorted(found) == sorted(p for ids in IDS for p in reference.pieces(ids, 16, rule))
    tokens = sum(map(len, found))
    assert (batches.stats().tokens, batches.stats().padding) == (tokens, 1 - tokens / cells)


def test_packs_are_planned_by_the_padded_lengths():
    docs = documents([5, 5, 5, 1])
    assert (len(docs.pack(16)), len(docs.pack(16, align=4)), len(docs.pack(16, align=16))) == (
        1,
        2,
        4,
    )
    assert list(docs.pack(16, align=4)[0]) == docs.pack(16, align=4).column_names
    with pytest.raises(ph.PipelineError, match=r"Use .pack\(16, align=8\)"):
        docs.pack(20, align=8)


@pytest.mark.parametrize("kind", KINDS)
def test_a_filler_has_the_same_keys_and_shards(kind):
    batches = ph.from_dict(COLUMNS | KINDS[kind]).take(1).pack(8, align=4, keep="weight").batch(1)
    real, filler = (loader(batches, rank=rank, world_size=2)[0] for rank in (0, 1))
    assert real.keys() - filler.keys() == set()
    assert (filler["cu_seqlens"].tolist(), filler["cu_seqlens_padded"].tolist()) == ([0, 0], [0, 8])
    shard = filler.shard(1, 2, shift=["labels", "weight"])
    assert (shard.filler, shard["num_items_in_batch"], shard.lengths.tolist()) == (True, 1, [0])


def test_a_state_is_for_one_alignment():
    batches = documents(LENGTHS).shuffle().pack(16, align=4).batch(1)
    first, second = loader(batches), loader(batches)
    list(first.take(2))
    second.load_state_dict(first.state_dict())
    assert same_batches(second, list(loader(batches))[2:])
    with pytest.raises(ph.StateError, match="align"):
        loader(documents(LENGTHS).shuffle().pack(16).batch(1)).load_state_dict(first.state_dict())


def mixture():
    sources = {"a": documents(LENGTHS).take(6), "b": documents(LENGTHS).skip(6)}
    return ph.mix(sources).pack(16, align=4).batch(2)


def test_source_ids_pass_over_the_padding():
    for batch in loader(mixture()):
        for each in (batch, batch.shard(0, 2), batch.shard(1, 2)):
            ids = each["input_ids"]
            assert (each.source_ids == np.where(ids > 0, ids > sum(LENGTHS[:6]), -1)).all()


@pytest.mark.slow
def test_a_worker_process_hands_the_alignment_over():
    with loader(mixture(), workers=1, executor="processes") as batches:
        for made, inline in zip(batches, loader(mixture(), workers=0), strict=True):
            assert ph.testing.same_batch(made.shard(1, 2), inline.shard(1, 2))
            assert (made.source_ids == inline.source_ids).all()


def by_chunks(values, edges, rank, size):
    """Megatron's rule: of each stretch's 2 * size chunks, numbers rank and 2 * size - rank - 1."""
    parts = (np.split(values.ravel()[start:stop], 2 * size) for start, stop in pairwise(edges))
    return np.concatenate(
        [part[at] for part in parts for at in (rank, 2 * size - rank - 1)]
    ).tolist()


SHAPES = {
    "aligned": (lambda docs: docs.pack(24, align=12).batch(2), None),
    "flat": (lambda docs: docs.pack(24, align=12, layout="flat").batch(2), None),
    "aligned rows": (lambda docs: docs.pack(24, align=2).batch(2), "row"),
    "packs": (lambda docs: docs.pack(24).batch(2), "row"),
    "isolated": (lambda docs: docs.windows(12, isolate=True, tail="pad").batch(2), "row"),
    "labels": (lambda docs: docs.windows(12, labels=True, tail="pad").batch(2), None),
    "targets": (lambda docs: docs.windows(12, tail="pad").batch(2), None),
    "padded": (lambda docs: docs.batch(3, labels=True, pad_to=12), None),
    "left": (lambda docs: docs.batch(3, labels=True, pad_to=12, side="left"), None),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_shard_has_its_head_and_tail_with_the_labels_of_the_next_tokens(name):
    make, by = SHAPES[name]
    for batch in loader(make(documents(LENGTHS))):
        ids, second = batch["input_ids"], "targets" if name == "targets" else "labels"
        rows, width = ids.shape
        edges = range(0, ids.size + 1, width)
        edges = batch["cu_seqlens_padded"] if name in ("aligned", "flat") else edges
        following = np.array([[*row[1:], -100] for row in batch[second].tolist()])
        wanted = {
            "input_ids": ids,
            second: batch["targets"] if name == "targets" else following,
            "position_ids": batch.get("position_ids", np.tile(np.arange(width), rows)),
        }
        wanted |= {key: batch[key] for key in ("seq_idx", "attention_mask") if key in batch}
        for rank, size in ((0, 1), (0, 2), (1, 2), (0, 3), (1, 3), (2, 3)):
            shard = batch.shard(rank, size, by=by)
            for key, whole in wanted.items():
                assert shard[key].shape == (rows, width // size)
                assert shard[key].ravel().tolist() == by_chunks(whole, edges, rank, size)
            assert (np.take_along_axis(ids, shard.indices, 1) == shard["input_ids"]).all()
            assert shard.lengths.tolist() == (shard["input_ids"] > 0).sum(1).tolist()
            assert (shard.step, shard.step_targets) == (batch.step, batch.step_targets)
            if second == "labels":
                assert shard["shift_labels"] is shard["labels"]
                assert shard["num_items_in_batch"] == max(1, reference.count_targets(batch))
            assert all(shard[key] is batch[key] for key in batch if key.startswith("cu_"))


def test_a_kept_column_is_shifted_with_the_labels_only_if_that_is_said():
    batch = loader(ph.from_dict(COLUMNS).pack(16, align=4, keep=["weight", "number"]).batch(2))[0]
    with pytest.raises(ph.PipelineError, match=r"Pass shift=\['labels', 'weight'\] if it does"):
        batch.shard(0, 2)
    for rank in (0, 1):
        moved, kept = (batch.shard(rank, 2, shift=s) for s in (["labels", "weight"], "labels"))
        learned = moved["labels"] != -100
        assert (2 * moved["weight"] == moved["labels"])[learned].all()
        assert (2 * kept["weight"] == kept["input_ids"]).all()
        assert kept["number"] is batch["number"]
    batch["weights"] = batch.pop("weight")  # That name means the weights of labels.
    assert (batch.shard(1, 2)["weights"] == moved["weight"]).all()


def test_labels_that_may_not_be_causal_are_not_guessed_at():
    rows = ph.from_dict({"input_ids": [[1, 2, 3, 4]], "labels": [[5, 6, 7, 8]]})
    batch = loader(rows.batch(1))[0]
    with pytest.raises(ph.PipelineError, match=r"else shift=\[\]"):
        batch.shard(0, 2)
    assert batch.shard(0, 2, shift=[])["labels"].tolist() == [[5, 8]]
    assert batch.shard(0, 2, shift=["labels"])["labels"].tolist() == [[6, -100]]


def test_what_cannot_be_cut_is_refused():
    docs = documents([8, 8])  # They happen to be aligned, which other documents would not be.
    aligned = loader(docs.pack(16, align=4).batch(1))[0]
    for message, batch, arguments in (
        (r"pack\(length, align=4\)", loader(docs.pack(16).batch(1))[0], {}),
        (r"pack\(length, align=4\)", loader(docs.pack(16, align=2).batch(1))[0], {}),
        ('by="row"', loader(docs.windows(8, isolate=True).batch(1))[0], {}),
        ("multiple of 4", loader(docs.windows(6).batch(1))[0], {}),
        ("Leave out by=", loader(docs.windows(8).batch(1))[0], {"by": "document"}),
        (r"end with .batch", loader(docs.pack(16, align=4))[0], {}),
        ("shard already", aligned.shard(0, 1), {}),
        ('Add "labels"', aligned, {"shift": []}),
        ('names "other"', aligned, {"shift": ["labels", "other"]}),
        ("rank must", aligned, {"rank": 2}),
        ("another shape", aligned | {"input_ids": aligned["input_ids"][:, :8]}, {}),
        ("image's tokens", aligned | {"pixel_values": np.zeros((1, 3, 2, 2))}, {}),
    ):
        with pytest.raises(ph.PipelineError, match=message):
            batch.shard(**{"rank": 0, "size": 2} | arguments)
