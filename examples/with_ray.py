"""Train a model of the next byte on two workers with Ray Train, on a cluster of this machine.

    python examples/with_ray.py FOLDER

Stop it and run it again, and it goes on from the last checkpoint in FOLDER.
"""

import json
import sys
import tempfile
from pathlib import Path

import ray
import torch
from ray.train import Checkpoint, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device, prepare_model

import packhorse as ph


def train():
    docs = ph.read(Path(json.__file__).parent / "tool.py", rows="line").tokenize("bytes")
    loader = ph.Loader(docs.shuffle(seed=0).pack(128).batch(2), device=get_device())
    model = prepare_model(torch.nn.Embedding(docs.vocab_size, docs.vocab_size))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            for name, state in torch.load(Path(folder, "state.pt")).items():
                parts[name].load_state_dict(state)

    context = ray.train.get_context()
    while loader.epoch < 3:
        for batch in loader:
            logits, labels = model(batch["input_ids"][:, :-1]), batch["labels"][:, 1:]
            total = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="sum")
            loss = total / batch.step_targets * context.get_world_size()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with tempfile.TemporaryDirectory() as folder:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save(states, Path(folder, "state.pt"))
            # The states are the same on all ranks, so one of them is kept.
            saved = Checkpoint.from_directory(folder) if context.get_world_rank() == 0 else None
            ray.train.report({"loss": loss.item()}, checkpoint=saved)


def main(folder):
    ray.init("local", num_cpus=2, include_dashboard=False)
    where = RunConfig(name="bytes", storage_path=str(folder.resolve()))
    result = TorchTrainer(
        train, scaling_config=ScalingConfig(num_workers=2), run_config=where
    ).fit()
    losses = [metrics["loss"] for _, metrics in result.best_checkpoints]
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)))
