"""Train a tiny Llama on packed text with Accelerate.

    python examples/with_accelerate.py FOLDER        # or: accelerate launch ...

Stop it and run it again, and it goes on from the checkpoint in FOLDER.
"""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM

import packhorse as ph
from packhorse.integrations.accelerate import prepare, prepare_evaluation

EPOCHS, ACCUMULATE = 5, 2


@torch.no_grad()
def evaluate(model, held_out):
    sums = []
    for batch in held_out:
        labels = (batch["labels"] != -100).sum()
        mine = torch.stack([model(**batch).loss * labels, labels])
        sums.append(held_out.gather(batch, mine[None]))
    total, labels = torch.cat(sums).sum(0)
    return total / labels


def main(checkpoint):
    accelerator = Accelerator(
        gradient_accumulation_steps=ACCUMULATE, cpu=not torch.cuda.is_available()
    )
    docs = ph.read(Path(json.__file__).parent / "tool.py", rows="line").tokenize("bytes")
    parts = docs.split({"train": 0.8, "val": 0.2})
    rounds = prepare(accelerator, parts["train"].shuffle(seed=0).pack(128).batch(2))
    held_out = prepare_evaluation(accelerator, parts["val"].pack(128).batch(2))

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=docs.vocab_size, num_attention_heads=2, **sizes)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
    steps = EPOCHS * len(rounds) // ACCUMULATE
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    before = evaluate(model, held_out)
    if checkpoint.exists():
        accelerator.load_state(checkpoint)

    while rounds.round < EPOCHS:
        for batch in rounds:
            with accelerator.accumulate(model):
                loss = model(**batch | {"num_items_in_batch": batch.step_targets}).loss
                # Accelerate takes the mean over ranks and batches, and the sum is wanted.
                accelerator.backward(loss * rounds.world_size * ACCUMULATE)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        accelerator.save_state(checkpoint)
    accelerator.print(
        f"The held-out loss went from {before:.3f} to {evaluate(model, held_out):.3f}."
    )


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__), "checkpoint"))
