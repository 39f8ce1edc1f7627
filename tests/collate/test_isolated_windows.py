"""Windows with the keys of a pack, against windows that are cut in plain Python."""

from itertools import groupby

import numpy as np
import pytest
from helpers import documents, loader, same_batches
from hypothesis import given, settings
from hypothesis import strategies as st

import packhorse as ph
from packhorse.testing import reference

LENGTHS = [5, 0, 1, 14, 3, 0, 0, 8, 2, 9, 1, 1, 7]


def pieces_of(window, owners):
    """The runs of a window's tokens that come from one document each."""
    return [list(run) for _, run in groupby(filter(None, window), owners.__getitem__)]


def owners_of(lengths):
    return [None, *np.repeat(np.arange(len(lengths)), lengths)]


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 12), max_size=8).map(lambda some: [*some, 9]),
    st.fixed_dictionaries(
        {
            "length": st.integers(1, 8),
            "stride": st.none() | st.integers(1, 10),
            "tail": st.sampled_from(["drop", "pad"]),
            "within_documents": st.booleans(),
        }
    ),
    st.sampled_from(["rows", "flat"]),
    st.booleans(),
)
def test_they_are_the_plain_windows_cut_at_each_document(lengths, options, layout, streamed):
    docs, owners = documents(lengths), owners_of(lengths)
    docs = docs.stream() if streamed else docs
    plain = loader(docs.windows(**options, labels=True).batch(3))
    windows = docs.windows(**options, isolate=True, layout=layout)
    batches, rows = loader(windows.batch(3)), iter(windows)
    for batch, whole in zip(batches, plain, strict=True):
        each = [pieces_of(window, owners) for window in whole["input_ids"].tolist()]
        pieces = [piece for window in each for piece in window]
        assert reference.unpack(batch) == pieces
        assert batch.step_targets == sum(len(piece) - 1 for piece in pieces)
        assert ("num_items_in_batch" in batch) == (batch.step_targets == 0)
        assert batch.rows.tolist() == whole.rows.tolist()
        flat = (1, np.count_nonzero(whole["input_ids"]))
        assert batch["input_ids"].shape == (flat if layout == "flat" else whole["input_ids"].shape)
        for window, row in zip(each, rows, strict=False):
            padding = [0] * (options["length"] - sum(map(len, window)))
            stretches = [*window, padding]
            assert {name: values.tolist() for name, values in row.items()} == {
                "input_ids": [token for piece in stretches for token in piece],
                "labels": [t for piece in window for t in (-100, *piece[1:])]
                + [-100] * len(padding),
                "position_ids": [at for piece in stretches for at in range(len(piece))],
                "seq_idx": [number for number, piece in enumerate(stretches) for _ in piece],
            }
    assert batches.stats().dropped_tokens == plain.stats().dropped_tokens
    assert batches.stats().tokens == plain.stats().tokens


CHAINS = {
    "gathered": lambda docs, cut: cut(docs.select([12, 3, 1, 9, 0, 7])),
    "mapped": lambda docs, cut: cut(docs.map(lambda row: row)),
    "subset": lambda docs, cut: (
        cut(docs).shuffle(1).skip(2).filter(lambda row: row["labels"][1] % 3)
    ),
    "repeated": lambda docs, cut: cut(docs).skip(1).shuffle(2).repeat(2).take(15),
    "streamed": lambda docs, cut: cut(docs.stream(3)).shuffle(3, buffer=4).skip(1).repeat(2),
    "mixed": lambda docs, cut: cut(ph.mix({"a": docs.take(6), "b": docs.skip(6)})),
}


@pytest.mark.parametrize("name", CHAINS)
def test_masks_and_other_operators_apply(name):
    ids = [row["input_ids"].tolist() for row in documents(LENGTHS)]
    masks = [[int(token % 4 > 0) for token in each] for each in ids]
    docs, chain = ph.from_dict({"input_ids": ids, "loss_mask": masks}), CHAINS[name]
    windows = chain(docs, lambda data: data.windows(4, isolate=True))
    found = []
    for batch in loader(windows.batch(2)):
        windows_there = batch["input_ids"].tolist()
        pieces = [piece for each in windows_there for piece in pieces_of(each, owners_of(LENGTHS))]
        labels = [[token if token % 4 else -100 for token in piece[1:]] for piece in pieces]
        assert reference.unpack(batch, True) == [a + b for a, b in zip(pieces, labels, strict=True)]
        if name != "mapped":
            assert batch.step_targets == reference.count_targets(batch)
        found += windows_there
    assert found == [row["input_ids"].tolist() for row in windows] != []


def test_a_batch_that_is_all_masked_and_a_filler_have_a_loss_of_zero():
    docs = ph.from_dict({"input_ids": [[1, 2, 3, 4, 5]], "loss_mask": [[0] * 5]})
    for data in (docs, docs.stream()):
        batches = data.windows(4, isolate=True).batch(1)
        real, filler = (next(iter(loader(batches, rank=rank, world_size=2))) for rank in (0, 1))
        assert filler.filler
        assert real.keys() == filler.keys()
        assert real["input_ids"].tolist() == [[1, 2, 3, 4]]
        assert real["num_items_in_batch"] == filler["num_items_in_batch"] == 1


@pytest.mark.parametrize("streamed", [False, True])
def test_they_resume_and_refuse_the_state_of_plain_windows(streamed):
    docs = documents(LENGTHS).stream(2) if streamed else documents(LENGTHS)
    batches = docs.windows(4, isolate=True).shuffle().batch(2)
    first, second = loader(batches), loader(batches)
    list(first.take(1))
    second.load_state_dict(first.state_dict())
    assert same_batches(second, list(loader(batches))[1:])
    with pytest.raises(ph.StateError, match="isolate"):
        loader(docs.windows(4, labels=True).shuffle().batch(2)).load_state_dict(first.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["subset", "repeated", "streamed", "mixed"])
def test_worker_processes_make_the_same_batches(name):
    batches = CHAINS[name](documents(LENGTHS), lambda data: data.windows(4, isolate=True)).batch(2)
    assert same_batches(
        loader(batches, workers=1, executor="processes"), loader(batches, workers=0)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["subset", "repeated", "streamed", "mixed"])
def test_the_guarantees_hold(name):
    windows = CHAINS[name](documents(LENGTHS), lambda data: data.windows(4, isolate=True))
    ph.testing.check_pipeline(windows.batch(2), world_sizes=[3])


def test_what_would_undo_the_isolation_is_refused():
    docs = documents(LENGTHS)
    windows, streamed = docs.windows(4, isolate=True), docs.stream().windows(4, isolate=True)
    for message, refused in (
        ("no targets", lambda: docs.windows(4, isolate=True, labels=False)),
        ("Pass isolate=True", lambda: docs.windows(4, layout="flat")),
        (r"data.map\(function\).windows", lambda: windows.map(dict)),
        (r"data.map\(function\).windows", lambda: windows.repeat().map(dict)),
        (r"data.filter\(function\).windows", lambda: streamed.filter(bool)),
        ("masked language model", lambda: windows.mask_tokens("bytes")),
        ("leave out collate=", lambda: windows.batch(2, collate=list)),
        ("Mix the documents", lambda: ph.mix({"a": windows, "b": windows})),
        ("Mix the documents", lambda: ph.mix({"a": streamed, "b": streamed})),
    ):
        with pytest.raises(ph.PipelineError, match=message):
            refused()
