"""Two real ranks run one model on their shards, and get the gradients of the documents alone.

They also count an epoch together, since starting ranks takes the longest.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn.functional import all_gather

import packhorse as ph

DOCUMENTS = [np.random.default_rng(n).integers(0, 50, n) for n in (9, 3, 14, 1, 7, 12, 5, 2)]


def attend_to_all_ranks(module, query, key, value, mask, *, position_ids, seq_idx, **_):
    def whole(tensor, axis):
        return torch.cat(all_gather(tensor.contiguous()), axis)

    allowed = seq_idx[:, :, None] == whole(seq_idx, 1)[:, None]
    allowed &= position_ids[:, :, None] >= whole(position_ids, 1)[:, None]
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, whole(key, 2), whole(value, 2), allowed[:, None]).transpose(1, 2), None


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([loss.detach()[None], *(each.grad.ravel() for each in model.parameters())])


def count_steps(folder):
    """Ask for the length of a large epoch on both ranks, and of another on one rank alone."""
    os.environ["PACKHORSE_CACHE"] = str(folder / f"cache-{dist.get_rank()}")
    offsets = np.arange(2**22 + 1) * 3
    docs = ph.from_tokens(np.zeros(offsets[-1], np.uint8), offsets).shuffle()
    assert len(ph.Loader(docs.pack(12).batch(1))) == 2**22 // 4 // 2
    if dist.get_rank():
        assert len(ph.Loader(docs.pack(24).batch(1))) == 2**22 // 8 // 2


def main(folder):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "cp"))
    transformers.AttentionInterface.register("all_ranks", attend_to_all_ranks)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **sizes
    )
    model, docs = transformers.LlamaForCausalLM(config), ph.from_tokens(DOCUMENTS).shuffle()
    rows, count = [torch.tensor(ids)[None] for ids in DOCUMENTS], sum(map(len, DOCUMENTS)) - 8
    losses = (model(input_ids=ids, labels=ids, num_items_in_batch=count).loss for ids in rows)
    alone, errors = gradient(model, sum(losses)), {}
    model.set_attn_implementation("all_ranks")
    for name, packs, by in (
        ("rows", docs.pack(24, align=4), None),
        ("flat", docs.pack(24, align=8, layout="flat"), None),
        ("unaligned", docs.pack(24), "row"),
    ):
        (batch,) = ph.Loader(packs.batch(9), group=mesh)
        shard = batch.shard(mesh["cp"].get_local_rank(), mesh["cp"].size(), by=by)
        dist.all_reduce(summed := gradient(model, model(**shard).loss))
        errors[name] = float((summed - alone).abs().max())
    count_steps(folder)
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(errors))
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.xdist_group("torchrun")
def test_the_shards_of_a_mesh_have_the_loss_and_gradients_of_the_documents(tmp_path):
    from integrations.test_torchrun import torchrun

    done = torchrun(2, __file__, tmp_path)
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        errors = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(errors) == 3
        assert max(errors.values()) < 1e-5


if __name__ == "__main__":
    main(Path(sys.argv[1]))
