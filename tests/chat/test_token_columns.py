"""Columns with a value for each token of a chat."""

import pytest
from chats import records, tokenizer, turns
from helpers import loader

import packhorse as ph


def weighed(row):
    return {"weights": [token / 2 for token in row["input_ids"]]}


def talks():
    rows = ({"messages": turns("a" * n, "b" * n)} for n in (1, 9))
    return records(*rows).chat(tokenizer())


@pytest.mark.parametrize(
    "options", [{"pad_to": 64}, {"side": "left"}, {"max_length": 38, "overflow": "truncate"}]
)
def test_they_are_cut_and_padded_with_the_tokens(options):
    batch = loader(talks().map(weighed).batch(2, **options))[0]
    assert (batch["weights"] == batch["input_ids"] * batch["attention_mask"] / 2).all()
    assert (len(batch.rows), "weights_mask" in batch) == (2, False)


def test_each_side_of_a_pair_has_its_own_part():
    pair = records({"prompt": "a", "chosen": "bbb", "rejected": "c"}).chat(tokenizer())
    batch = loader(pair.map(weighed).batch(1))[0]
    assert (batch["weights"] == batch["input_ids"] * batch["attention_mask"] / 2).all()


def test_one_that_only_some_sources_of_a_mixture_have_is_not_dropped_unasked():
    with pytest.raises(ph.DataError, match='"weights" has a value for each token'):
        ph.mix({"a": talks().map(weighed), "b": talks()}).batch(2)


def test_chats_that_are_padded_in_front_have_the_positions_of_their_tokens():
    batch = loader(talks().batch(2, side="left", pad_id=7))[0]
    short = batch.lengths[0]
    assert batch["position_ids"][0, -short:].tolist() == list(range(short))
    assert set(batch["input_ids"][0, :-short]) == {7}
