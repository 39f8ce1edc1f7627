"""These need a CUDA device."""

import chats
import numpy as np
import pytest
import torch
import transformers
from helpers import documents, same_batches

import packhorse as ph

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("options", [{}, {"workers": 2, "executor": "processes"}])
def test_cuda_batches_equal_those_on_the_cpu(options):
    batches = documents(range(100)).shuffle().pack(64).batch(4)
    with ph.Loader(batches, device="cuda", epoch=0, **options) as on_cuda:
        on_cpu = ph.Loader(batches, epoch=0)
        assert same_batches(on_cuda.take(50), on_cpu.take(50))
        assert on_cuda.state_dict() == on_cpu.state_dict()


def test_a_batch_is_not_overwritten_while_the_device_is_behind():
    scans = ph.volumes(range(12), load=lambda n: np.full((256, 256, 8), n), shapes=(256, 256, 8))
    loader, sums = ph.Loader(scans.slices().shuffle().batch(4), device="cuda"), []
    for batch in loader:
        torch.cuda._sleep(10**7)
        sums.append(batch["image"].mean((1, 2, 3)) - batch["volume"])
    assert torch.cat(sums).tolist() == [0] * 96
    assert loader.stats().decodes == 12


def flash(module, query, key, value, mask, *, cu_seq_lens_q, max_length_q, **others):
    """PyTorch's FlashAttention kernel for sequences of several lengths, told only of the bounds."""
    flat = [each.transpose(1, 2).flatten(0, 1) for each in (query, key, value)]
    bounds = cu_seq_lens_q, others["cu_seq_lens_k"], max_length_q, others["max_length_k"]
    out = torch.ops.aten._flash_attention_forward(*flat, *bounds, 0.0, True, False)[0]
    return out.unflatten(0, (len(query), -1)), None


@pytest.mark.parametrize("layout", ["rows", "flat"])
@pytest.mark.parametrize("kind", ["documents", "chats"])
@torch.no_grad()
def test_flash_attention_keeps_packed_rows_apart(layout, kind):
    torch.manual_seed(0)
    transformers.AttentionInterface.register("by_bounds", flash)
    config = transformers.LlamaConfig(**chats._TEXT)
    model = transformers.LlamaForCausalLM(config).to("cuda", torch.float16)
    rows = ({"question": "x" * n, "answer": "y" * (9 - n)} for n in range(1, 9))
    data = (
        chats.records(*rows).chat(chats.tokenizer()) if kind == "chats" else documents(range(1, 20))
    )
    (batch,) = ph.Loader(data.pack(50, layout=layout).batch(9), device="cuda")
    alone = [
        model(torch.tensor(data[row]["input_ids"])[None].cuda()).logits[0] for row in batch.rows
    ]
    model.config._attn_implementation = "by_bounds"
    real = batch.segment_ids() > 0
    assert (model(**batch).logits[real] - torch.cat(alone)).abs().max() < 0.05
    whole = torch.arange(len(real) + 1, dtype=torch.int32, device="cuda") * real.shape[1]
    batch |= {f"cu_seq_lens_{side}": whole for side in "qk"}
    batch |= {f"max_length_{side}": real.shape[1] for side in "qk"}
    assert (model(**batch).logits[real] - torch.cat(alone)).abs().max() > 0.5
