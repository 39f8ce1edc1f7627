"""Ray Train needs no adapter: it sets up the process group, and a checkpoint is any folder."""

import sys
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import ROOT
from integrations import stacks
from servers import quiet_ray

import packhorse as ph

pytestmark = pytest.mark.slow
DONE = 16


def train(config):
    import ray.train.torch

    def run(checkpoint, interrupt=False):
        model = ray.train.torch.prepare_model(stacks.Bigram())
        optimizer = torch.optim.SGD(model.parameters(), lr=stacks.RATE)
        loader = ph.Loader(config["batches"], accumulate=stacks.ACCUMULATE, epoch=0)
        parts, notes = {"model": model, "loader": loader}, []
        if checkpoint:
            with checkpoint.as_directory() as folder:
                for name, state in torch.load(Path(folder, "state.pt")).items():
                    parts[name].load_state_dict(state)
        for batch in loader.take(stacks.ROUNDS * stacks.STEPS - DONE * bool(checkpoint)):
            loss = stacks.weighted_loss(model, batch, 2)
            loss.backward()
            notes.append(stacks.note(batch, loss))
            if (batch.step + 1) % stacks.ACCUMULATE == 0:
                optimizer.step()
                optimizer.zero_grad()
            if interrupt and len(notes) == DONE:
                with tempfile.TemporaryDirectory() as folder:
                    states = {name: part.state_dict() for name, part in parts.items()}
                    torch.save(states, Path(folder, "state.pt"))
                    saved = ray.train.Checkpoint.from_directory(folder) if rank == 0 else None
                    ray.train.report({}, checkpoint=saved)
                ray.train.get_all_reported_checkpoints()  # It waits until this one is known.
                raise RuntimeError("The run is interrupted here, and Ray starts it again.")
        return {"notes": notes, "weights": stacks.weights(model)}

    rank = ray.train.get_context().get_world_rank()
    if (checkpoint := ray.train.get_checkpoint()) is None:
        run(None, interrupt=True)
    stacks.save(config["folder"], rank, {"resumed": run(checkpoint), "straight": run(None)})


def test_ray_train_restarts_from_its_checkpoint(tmp_path):
    quiet = quiet_ray(tmp_path) | {"RAY_ADDRESS": "local"}
    ranks = stacks.run_ranks(__file__, tmp_path, launch=False, environment=quiet)
    stacks.check_stack(ranks, stacks.Bigram(), {"resumed": DONE})


def test_the_example(tmp_path):
    quiet = quiet_ray(tmp_path) | {"RAY_ADDRESS": "local"}
    stacks.run_ranks(ROOT / "examples/with_ray.py", tmp_path, launch=False, environment=quiet)
    stacks.check_loss_falls((tmp_path / "log").read_text())


if __name__ == "__main__":
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
    TorchTrainer(
        train,
        train_loop_config={"folder": sys.argv[1], "batches": stacks.training()},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(
            storage_path=sys.argv[1], failure_config=FailureConfig(max_failures=1)
        ),
    ).fit()
