"""Packed batches in real models, with tiny random weights."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn.attention.flex_attention import flex_attention

import packhorse as ph

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"bos_token_id": 0, "eos_token_id": 0}
DOCUMENTS = [np.random.default_rng(n).integers(0, 50, n) for n in (9, 3, 14, 1, 7, 12)]


def make(family, attention="eager"):
    torch.manual_seed(0)
    extra = {"intermediate_size": 32} if family == "llama" else {}
    config = transformers.AutoConfig.for_model(
        family, initializer_range=0.2, **SIZES, **TOKENS, **extra
    )
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


def gradient(model, loss):
    return torch.cat([part.ravel() for part in torch.autograd.grad(loss, model.parameters())])


def loss_alone(model, documents=DOCUMENTS):
    learned = [torch.tensor(ids)[None] for ids in documents if len(ids) > 1]
    total = sum(model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in learned)
    return total / sum(ids.numel() - 1 for ids in learned)


@pytest.mark.parametrize("layout", ["rows", "flat"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_packed_batch_has_the_loss_and_gradients_of_its_documents(family, attention, layout):
    model = make(family, attention)
    (batch,) = ph.Loader(ph.from_tokens(DOCUMENTS).shuffle().pack(20, layout=layout).batch(3))
    packed, alone = model(**batch).loss, loss_alone(model)
    torch.testing.assert_close(packed, alone)
    torch.testing.assert_close(
        gradient(model, packed), gradient(model, alone), atol=1e-5, rtol=1e-4
    )
    torch.testing.assert_close(model(**batch, attention_mask=batch.dense_mask()).loss, alone)
    assert ph.testing.check_isolation(model, layout=layout) < 1e-5

    leaking = model(**batch, attention_mask=torch.ones_like(batch["input_ids"])).loss
    assert abs(leaking - alone) > 1e-3


@pytest.mark.parametrize("layout", ["rows", "flat"])
def test_isolated_windows_have_the_loss_of_their_pieces_and_are_checked_as_packs(layout):
    model, joined = make("llama", "sdpa"), np.concatenate(DOCUMENTS)
    windows = ph.from_tokens(DOCUMENTS).windows(16, isolate=True, tail="pad", layout=layout)
    (batch,) = ph.Loader(windows.batch(3, model=model))
    pieces = np.split(joined, [9, 12, 16, 26, 27, 32, 34])
    torch.testing.assert_close(model(**batch).loss, loss_alone(model, pieces))
    with pytest.raises(ph.PipelineError, match=r"Bloom.* Write .windows\(length, labels=True\)"):
        windows.batch(3, model=make("bloom"))


@pytest.mark.parametrize("layout", ["rows", "flat"])
def test_aligned_packs_and_the_sum_of_their_shards_have_the_loss_of_the_documents(layout):
    model = make("llama", "sdpa")
    packs = ph.from_tokens(DOCUMENTS).pack(24, align=6, layout=layout)
    (batch,) = ph.Loader(packs.batch(4, model=model))
    whole, total = model(**batch), 0
    for rank in range(3):
        shard = batch.shard(rank, 3).to("cpu")
        logits = whole.logits.take_along_dim(shard.indices[..., None], 1)
        total += model.loss_function(logits, vocab_size=50, **shard)
    torch.testing.assert_close(whole.loss, loss_alone(model))
    torch.testing.assert_close(total, whole.loss)


@pytest.mark.parametrize(("world_size", "accumulate"), [(1, 2), (2, 1), (4, 2)])
@pytest.mark.parametrize("shape", ["packed", "padded"])
def test_step_targets_gives_one_gradient_on_any_ranks_with_fillers_too(
    world_size, accumulate, shape
):
    model, docs = make("llama", "sdpa"), ph.from_tokens(DOCUMENTS)
    batches = docs.pack(20).batch(2) if shape == "packed" else docs.batch(3, labels=True)
    total = 0
    for rank in range(world_size):
        for batch in ph.Loader(batches, rank=rank, world_size=world_size, accumulate=accumulate):
            if batch.filler:
                loss = model(**batch).loss
                assert (loss, gradient(model, loss).abs().max()) == (0, 0)
            total += model(**batch | {"num_items_in_batch": batch.step_targets}).loss
    expected = gradient(model, loss_alone(model))
    torch.testing.assert_close(gradient(model, total), expected, atol=1e-5, rtol=1e-4)


def test_a_batch_with_nothing_to_learn_has_no_nan():
    assert make("llama")(**ph.Loader(ph.from_tokens([[1], [2]]).pack(4).batch(1))[0]).loss == 0


def test_a_family_that_leaks_is_found_and_left_as_it_was():
    model = make("bloom").train()
    with pytest.raises(ph.ContractError, match="BloomForCausalLM does not"):
        ph.testing.check_isolation(model)
    assert all(module.training for module in model.modules())


def test_half_precision_is_not_taken_for_a_leak():
    assert ph.testing.check_isolation(make("llama", "sdpa").bfloat16()) < 0.04


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_equals_attention_under_the_dense_mask():
    batch = ph.Loader(ph.from_tokens(DOCUMENTS).pack(20).batch(3))[0]
    query, key, value = torch.randn(3, 3, 2, 20, 16)
    dense = torch.nn.functional.scaled_dot_product_attention(query, key, value, batch.dense_mask())
    torch.testing.assert_close(
        flex_attention(query, key, value, block_mask=batch.flex_mask()), dense
    )
