"""Pretrain a tiny Llama on the CPU, interrupt it half way, resume, and compare the losses.

    python examples/pretrain.py [PATH] [--tokenizer NAME]

With no PATH it trains on some of Python's own modules.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import packhorse as ph

LENGTH = 128


def train(docs, steps, checkpoint, interrupt_at=None):
    """Train up to step ``steps``, from the checkpoint if there is one, and yield each loss."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=docs.vocab_size, num_attention_heads=4, **sizes)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = ph.Loader(docs.shuffle(seed=0).pack(LENGTH).batch(4), epoch=0)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        done = saved["done"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for step, batch in enumerate(loader.take(steps - done), done + 1):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()
        if step == interrupt_at:
            torch.save(
                {name: part.state_dict() for name, part in parts.items()} | {"done": step},
                checkpoint,
            )
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?")
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()

    data = (
        ph.read(options.path)
        if options.path
        else ph.read(Path(json.__file__).parent, rows="paragraph")
    )
    docs = data.tokenize(options.tokenizer)
    print(f"{len(docs):,} documents, {docs.num_tokens:,} tokens")

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder) / "checkpoint.pt"
        straight = list(train(docs, options.steps, checkpoint))
        first = list(train(docs, options.steps, checkpoint, interrupt_at=options.steps // 2))
        second = list(train(docs, options.steps, checkpoint))

    print(f"The loss went from {straight[0]:.3f} to {straight[-1]:.3f} in {len(straight)} steps.")
    if first + second != straight:
        raise SystemExit("The resumed run has other losses.")
    print(f"Interrupted after step {len(first)} and resumed, the run has the same losses.")


if __name__ == "__main__":
    main()
