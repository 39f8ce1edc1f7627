"""Models that let packed documents see each other are found, by running them or by their configs."""

import random

import numpy as np
import pytest
import torch
from families import ISOLATING, LEAKING, tiny, tokenizer_of

import packhorse as ph

TEXTS = ph.from_dict({"text": ["a b c d e f g", "h g f e", "c c a b h"]})


def first_sees_nothing_of(model):
    """The reference: whether a document's logits have no gradient in its neighbour's embeddings."""
    batch, found = ph.Loader(ph.from_tokens([[5, 6, 7, 8], [9, 10, 11]]).pack(7).batch(1))[0], []
    hook = model.get_input_embeddings().register_forward_hook(lambda *call: found.append(call[2]))
    try:
        logits = model.eval()(**batch).logits
    except ValueError as error:  # Without their kernels, some layers refuse seq_idx.
        return "apart" not in str(error)
    finally:
        hook.remove()
    return not torch.autograd.grad(logits[0, 4:].square().sum(), found[0])[0][0, :4].any()


@pytest.mark.parametrize("family", LEAKING)
def test_a_family_that_leaks_is_found_in_any_precision_and_by_its_config(family, tmp_path):
    model = tiny(family, **LEAKING[family])
    assert not first_sees_nothing_of(model)
    for dtype in (torch.float32, torch.bfloat16):
        with pytest.raises(
            ph.ContractError, match="does not (keep|take).*Leave out .pack"
        ) as error:
            ph.testing.check_isolation(model.to(dtype))
        assert "dense_mask" not in str(error.value)

    docs = TEXTS.tokenize(tokenizer_of(model, tmp_path), eos=False)
    for data in (docs, docs.stream()):
        with pytest.raises(ph.PipelineError, match=f"{family}.*documents apart.*model=model"):
            data.pack(16).batch(1)
    with pytest.raises(ph.PipelineError, match="does not (keep|take)"):
        docs.pack(16).batch(1, model=model)
    assert len(docs.pack(16).batch(1, model=tiny("llama"))) == 1
    assert model(**ph.Loader(docs.bucket(max_tokens=32, labels=True))[0]).loss.isfinite()


@pytest.mark.parametrize("family", ISOLATING)
def test_a_family_that_keeps_documents_apart_passes(family, tmp_path):
    model = tiny(family, **ISOLATING[family])
    assert first_sees_nothing_of(model)
    assert len(TEXTS.tokenize(tokenizer_of(model, tmp_path), eos=False).pack(16).batch(1)) == 1
    for dtype, layout in [(torch.float32, "rows"), (torch.bfloat16, "flat")]:
        ph.testing.check_isolation(model.to(dtype), layout=layout)


class Own(torch.nn.Module):
    """Each token gets the sum of its document so far, and ``leak`` times the rest of the row."""

    def __init__(self, leak=0.0, restarts=True):
        super().__init__()
        self.tokens, self.places = torch.nn.Embedding(50, 8), torch.nn.Embedding(104, 8)
        self.norm, self.leak, self.restarts = torch.nn.BatchNorm1d(8), leak, restarts

    def forward(self, input_ids, position_ids, seq_idx, **_):
        random.random(), np.random.random(), torch.rand(1)
        places = position_ids if self.restarts else torch.arange(input_ids.shape[1])
        hidden = self.norm((self.tokens(input_ids) + self.places(places)).mT).mT
        same = seq_idx[:, :, None] == seq_idx[:, None]
        return torch.where(same, 1, self.leak).tril().to(hidden.dtype) @ hidden


def test_a_faint_leak_and_positions_that_do_not_restart_are_found():
    assert ph.testing.check_isolation(Own(), vocab_size=50) < 1e-6
    with pytest.raises(ph.ContractError, match="only its neighbour changes"):
        ph.testing.check_isolation(Own(leak=2e-3).bfloat16(), vocab_size=50)
    with pytest.raises(ph.ContractError, match="as it does one alone"):
        ph.testing.check_isolation(Own(restarts=False), vocab_size=50)
    with pytest.raises(ph.PipelineError, match="Pass vocab_size="):
        ph.testing.check_isolation(Own())


def test_the_check_leaves_the_model_and_the_generators_as_they_were():
    def state():
        tensors = [*model.state_dict().values(), model.tokens.weight.grad, torch.get_rng_state()]
        modes = [module.training for module in model.modules()]
        return (
            [t.tolist() for t in tensors],
            modes,
            random.getstate(),
            str(np.random.get_state()[1:]),
        )

    model = Own()
    model.places.eval()
    model.tokens.weight.grad = torch.ones(50, 8)
    before = state()
    ph.testing.check_isolation(model, vocab_size=50)
    assert state() == before
    assert model.places.weight.grad is None


def test_a_mask_does_not_erase_a_sliding_window(tmp_path):
    model = tiny("mistral", sliding_window=3, initializer_range=0.2).eval()
    docs = TEXTS.tokenize(tokenizer_of(model, tmp_path), eos=False)
    batch = ph.Loader(docs.pack(16, method="greedy").batch(1))[0]
    for mask in (batch.dense_mask, batch.flex_mask):
        with pytest.raises(ph.PipelineError, match="sliding window of 3 .* window=3"):
            mask()
    alone = torch.cat([model(torch.tensor([ids.tolist()])).logits for ids in docs["input_ids"]], 1)
    for mask in (None, batch.dense_mask(window=3)):
        torch.testing.assert_close(model(**batch, attention_mask=mask).logits, alone)
    assert batch.dense_mask(bool, window=None).sum() == 28 + 10 + 15

    index, near = torch.arange(16), batch.dense_mask(bool, window=3)[0, 0]
    assert batch.flex_mask(window=3).mask_mod(0, 0, index[:, None], index).equal(near)
    arrays = ph.Loader(docs.pack(16, method="greedy").batch(1), tensors="numpy")[0]
    assert arrays.dense_mask(bool, window=3)[0, 0].tolist() == near.tolist()
