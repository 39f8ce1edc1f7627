"""The weights of records, messages and parts, as a column with a value for each token."""

from itertools import groupby

import chats
import numpy as np
import pytest
from chats import records, turns

import packhorse as ph

END = "<|im_end|>"


@pytest.fixture(scope="module")
def model():
    return chats.tokenizer()


def weighted(row, model):
    """The text of each run of tokens with one weight above 0, which must be just the learned ones."""
    weights = np.asarray(row["weights"])
    assert weights.dtype == np.float32
    np.testing.assert_array_equal(weights > 0, row["labels"] != -100)
    runs = groupby(zip(row["input_ids"].tolist(), weights.tolist(), strict=True), lambda e: e[1])
    return [(model.decode([id for id, _ in run]), weight) for weight, run in runs if weight]


def chat(*answers, **record):
    messages = [
        turn for keys in answers for turn in (*turns("Sum?"), {"role": "assistant", **keys})
    ]
    return {"messages": messages, **record}


def parts(**weights):
    return [{"type": "text", "text": f" {text}", "weight": w} for text, w in weights.items()]


CASES = [
    (chat({"content": "a"}), [("a" + END, 1)]),
    (
        chat(
            {"content": "a", "weight": 0.25},
            {"content": "b", "weight": 0},
            {"content": "c"},
            weight=2,
        ),
        [("a" + END, 0.5), ("c" + END, 2)],
    ),
    (chat({"content": "a", "train": True, "loss_scale": 3}), [("a" + END, 3)]),
    (
        chat({"content": parts(The=None, sum=0.5, two=0, four=4), "weight": 0.5}),
        [(" The", 0.5), (" sum", 0.25), (" four", 2), (END, 0.5)],
    ),
]


@pytest.mark.parametrize("streamed", [False, True])
def test_the_weights_of_a_record_a_message_and_a_part_are_multiplied(streamed, model):
    data = records(*(record for record, _ in CASES), chat({"content": "a"}, weight=0))
    with pytest.warns(match="1 chat left out"):
        rows = list((data.stream() if streamed else data).chat(model, weights=True))
    assert [weighted(row, model) for row in rows] == [expected for _, expected in CASES]


def test_weights_hold_under_each_rule_of_what_is_learned(model):
    record = chat({"content": "a", "weight": 2}, {"content": "b", "weight": 3})
    record["messages"][0]["weight"] = 0.5
    (last,) = records(record).chat(model, weights=True, learn="last")
    assert weighted(last, model) == [("b" + END, 3)]
    (whole,) = records(record).chat(model, weights=True, learn="all")
    found = [run for run in weighted(whole, model) if run[1] != 1]
    assert found == [("Sum?" + END, 0.5), ("a" + END, 2), ("b" + END, 3)]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_batch_cuts_and_pads_the_weights_with_the_tokens(side, streamed, model):
    data = records(
        chat({"content": "a", "weight": 2}), chat({"content": " four" * 50, "weight": 3})
    )
    data = (data.stream() if streamed else data).chat(model, weights=True)
    batches = data.batch(2, max_length=32, overflow="truncate", side=side)
    batch, filler = (
        next(iter(ph.Loader(each, tensors="numpy", rank=rank, world_size=rank + 1)))
        for rank, each in enumerate((batches, data.take(1).batch(1)))
    )
    assert (batch["weights"].dtype, batch["weights"].shape) == (np.float32, (2, 32))
    assert "weights_mask" not in batch
    np.testing.assert_array_equal(batch["weights"], (batch["labels"] != -100) * [[2], [3]])
    np.testing.assert_array_equal(filler["weights"], np.zeros_like(filler["labels"]))


@pytest.mark.slow
def test_packs_keep_the_weights(model):
    data = records(chat({"content": "a", "weight": 2}), chat({"content": "b c", "weight": 2}))
    packs = data.chat(model, weights=True).pack(64, keep=["weights"])
    batch = ph.Loader(packs.batch(1), tensors="numpy")[0]
    np.testing.assert_array_equal(batch["weights"], (batch["labels"] != -100) * 2)


def test_each_side_of_a_pair_has_its_own_weights(model):
    sides = {"chosen": [{"role": "assistant", "content": "four", "weight": 2}], "rejected": "a b c"}
    data = records({"prompt": "Sum?", "weight": 0.5, **sides}).chat(model, weights=True)
    batch = ph.Loader(data.batch(1), tensors="numpy")[0]
    np.testing.assert_array_equal(batch["weights"], (batch["labels"] != -100) * [[1], [0.5]])


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (CASES[1][0], {"weights": False}, "weights=True.* drop_weights=True"),
        (chat({"content": "a", "weight": -1}), {}, "must be a number from 0"),
        (chat({"content": "a"}, weight=float("inf")), {}, "must be a number from 0"),
        (chat({"content": "a"}, weights=2), {}, '"sample_weight": "weights"'),
        (CASES[0][0], {"drop_weights": True}, "Pass one"),
        (CASES[0][0], {"generation": True}, "Leave out weights="),
    ],
)
def test_weights_that_cannot_be_applied_are_refused(record, options, message, model):
    with pytest.raises((ph.DataError, ph.PipelineError), match=message):
        records(record).chat(model, **{"weights": True} | options)


def test_a_column_called_weights_may_be_the_records(model):
    data = records(chat({"content": "a"}, weights=2))
    (row,) = data.chat(model, weights=True, fields={"sample_weight": "weights"})
    assert weighted(row, model) == [("a" + END, 2)]


@pytest.mark.parametrize("ending", ["batch", "bucket"])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_map_that_adds_tokens_must_add_weights(ending, streamed, model):
    def batches(**fills):
        def prefixed(row):
            return {name: np.r_[fill, fill, row[name]] for name, fill in fills.items()}

        data = records(*(chat({"content": " four" * n, "weight": 2}) for n in (1, 50)))
        data = (data.stream() if streamed else data).chat(model, weights=True)
        data = getattr(data.map(prefixed, adds=2), ending)(2, max_length=32, overflow="truncate")
        return list(ph.Loader(data, tensors="numpy"))

    with pytest.raises(ph.DataError, match=r'Row \d.*"weights": expected one.*column alike'):
        batches(input_ids=1, labels=-100)
    (batch,) = batches(input_ids=1, labels=-100, weights=0)
    np.testing.assert_array_equal(batch["weights"], (batch["labels"] != -100) * 2)


def test_a_column_of_pairs_is_held_to_the_length_of_a_row_that_no_sample_has_seen(model):
    def scores(row):
        return {"scores": np.ones(len(row["input_ids"]) - (row["id"] == 39))}

    pairs = ({"prompt": "Sum?", "chosen": "a", "rejected": "b c", "id": n} for n in range(40))
    batches = ph.Loader(records(*pairs).chat(model).map(scores).batch(4), tensors="numpy")
    np.testing.assert_array_equal(batches[0]["scores"], batches[0]["attention_mask"])
    with pytest.raises(ph.DataError, match=r'Row 39.*"scores": expected one value'):
        batches[9]


def test_weighted_chats_mix_with_documents_that_are_given_weights(model):
    talk = records(chat({"content": "a", "weight": 0.5})).chat(model, weights=True)
    text = ph.from_dict({"text": ["b c"]}).tokenize(model)
    with pytest.raises(ph.PackhorseError, match=r"Add it to each source.*\[1.0\] \* len"):
        ph.mix({"talk": talk, "text": text}).pack(64, keep=["weights"])
    text = text.map(lambda row: {"weights": [1.0] * len(row["input_ids"])})
    mixed = ph.mix({"talk": talk, "text": text}).pack(64, keep=["weights"]).batch(1)
    (batch,) = ph.Loader(mixed, tensors="numpy")
    for source, weight in enumerate([0.5, 1]):
        learned = (batch.source_ids == source) & (batch["labels"] != -100)
        assert set(batch["weights"][learned]) == {weight}
