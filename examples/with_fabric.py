"""Train a tiny Llama on packed text with Lightning Fabric.

    python examples/with_fabric.py FOLDER

Stop it and run it again, and it goes on from the checkpoint in FOLDER.
"""

import json
import sys
from pathlib import Path

import torch
from lightning import Fabric
from transformers import LlamaConfig, LlamaForCausalLM

import packhorse as ph
from packhorse.integrations.lightning import setup


def main(checkpoint):
    fabric = Fabric()
    fabric.launch()
    docs = ph.read(Path(json.__file__).parent / "tool.py", rows="line").tokenize("bytes")
    rounds = setup(fabric, docs.shuffle(seed=0).pack(128).batch(2))

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=docs.vocab_size, num_attention_heads=2, **sizes)
    )
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=2e-2))
    state = {"model": model, "optimizer": optimizer, "data": rounds, "losses": []}
    if checkpoint.exists():
        fabric.load(checkpoint, state)

    while rounds.round < 3:
        for batch in rounds:
            loss = model(**batch | {"num_items_in_batch": batch.step_targets}).loss
            fabric.backward(loss * rounds.world_size)  # The ranks' gradients are averaged.
            optimizer.step()
            optimizer.zero_grad()
            state["losses"].append(fabric.all_reduce(loss.detach(), reduce_op="sum").item())
        fabric.save(checkpoint, state)
    fabric.print(f"The loss went from {state['losses'][0]:.3f} to {state['losses'][-1]:.3f}.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__), "checkpoint.pt"))
