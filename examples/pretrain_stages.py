"""A whole pretraining run: clean, mix in two stages, be killed, and resume at a longer length.

    python examples/pretrain_stages.py [PROSE]

PROSE is a file or a folder of text, by default Python's own help pages. It is mixed with some of
Python's modules. The script starts two ranks with torchrun, kills them after a checkpoint, and has one
rank finish the budget with packs four times as long.
"""

import argparse
import email
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import packhorse as ph

BUDGET, KILLED_AFTER = 60_000, 20


def mixture(prose):
    """The cleaned sources. Code has a tenth of the first 40,000 tokens, and half of the rest."""
    pages = {"text": [part for page in topics.values() for part in page.split("\n\n")]}
    text = ph.read(prose, rows="paragraph") if prose else ph.from_dict(pages)
    code = ph.read(Path(email.__file__).parent / "*.py", rows="paragraph")
    quiz = [each for each in text[:400]["text"] if len(each.split()) > 20][:10]
    sources = {
        name: data.drop_duplicates("text", near=0.8).decontaminate(quiz).tokenize("bytes")
        for name, data in {"text": text, "code": code}.items()
    }
    stages = {40_000: {"text": 1, "code": 1}}
    weights = {"text": 9, "code": 1}
    return ph.mix(sources, weights, by="tokens", schedule=stages, stop=BUDGET, max_epochs=1)


def train(options):
    """Train this rank to the end of the budget, from the checkpoint if there is one."""
    dist.init_process_group("gloo")
    batches = mixture(options.prose).pack(options.length).batch(512 // options.length)
    loader = ph.Loader(batches)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=257, num_attention_heads=2, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    say = print if dist.get_rank() == 0 else lambda *_, **__: None

    if resumed := options.checkpoint.exists():
        saved = torch.load(options.checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"], allow=["length"])
    else:
        say(batches.plan(quiet=True))

    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for done, batch in enumerate(loader, 1):
        loss = parallel(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if done % 10 == 1:
            shape = " x ".join(map(str, [dist.get_world_size(), *batch["input_ids"].shape]))
            say(f"step {batch.step}: {shape} tokens, loss {loss.item():.2f}", flush=True)
        if done == KILLED_AFTER and not resumed:
            parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            parts["loader"] = loader.state_dict(gather=True)
            if dist.get_rank() == 0:
                torch.save(parts, options.checkpoint)
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
    for name, total in loader.stats().sources.items():
        say(f"{name}: {total.tokens:,} tokens in all, {total.epochs:.2f} epochs")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prose", nargs="?")
    parser.add_argument("--length", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--checkpoint", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.checkpoint:
        return train(options)

    mixture(options.prose)  # The ranks then find the cleaned tokens in the cache.
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "checkpoint.pt")

        def launch(ranks, length):
            run = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
            script = [__file__, *sys.argv[1:], f"--length={length}", f"--checkpoint={checkpoint}"]
            command = [*run, f"--nproc-per-node={ranks}", *script]
            return subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)

        killed = launch(ranks=2, length=64)
        if not checkpoint.exists():
            sys.exit(killed.stderr)
        print(f"Killed after {KILLED_AFTER} steps.", flush=True)
        if (finished := launch(ranks=1, length=256)).returncode:
            sys.exit(finished.stderr)
    return None


if __name__ == "__main__":
    main()
