"""What each rank does under torchrun: `torchrun_job.py FOLDER PART...`. It writes what it saw."""

import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import cross_entropy

import packhorse as ph

LENGTHS = np.random.default_rng(1).integers(2, 40, 150)
TOKENS = int(LENGTHS.sum())
CLASSES = 50


def documents():
    """No token occurs twice, and none is 0."""
    return ph.from_tokens(np.arange(1, TOKENS + 1), np.cumsum([0, *LENGTHS]))


def packed(seed=0):
    return documents().shuffle(seed).pack(48, method="greedy").batch(2)


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(CLASSES, 8), torch.nn.Linear(8, CLASSES))


def summed_loss(model, batch):
    labels = batch["labels"][:, 1:]
    logits = model(batch["input_ids"] % CLASSES)[:, :-1].flatten(0, 1)
    return cross_entropy(
        logits, labels.where(labels < 0, labels % CLASSES).flatten(), reduction="sum"
    )


def train(accumulate=1, load=None, after_step=lambda batch, parts: None):
    """Two epochs. Gives each batch's epoch, tokens and loss, and the final weights."""
    model = new_model()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    loader = ph.Loader(packed(), accumulate=accumulate, epoch=0)
    parts, seen = {"model": model, "loader": loader}, []
    if load is not None:
        load(parts)
    while loader.epoch < 2:
        for batch in loader:
            loss = summed_loss(parallel, batch) / batch.step_targets
            (loss * dist.get_world_size()).backward()
            ids = batch["input_ids"]
            seen.append([batch.epoch, ids[ids > 0].tolist(), loss.item()])
            if (batch.step + 1) % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
                after_step(batch, parts)
    return {"seen": seen, "weights": model[1].weight.flatten().tolist()}


def straight(folder):
    def save(batch, parts):
        if (batch.epoch, batch.step) == (0, 6):
            dcp.save(parts, checkpoint_id=folder / "dcp")
            if dist.get_rank() == 0:
                torch.save({k: part.state_dict() for k, part in parts.items()}, folder / "one.pt")

    return train(after_step=save)


def from_dcp(folder):
    return train(load=lambda parts: dcp.load(parts, checkpoint_id=folder / "dcp"))


def from_one_file(folder):
    def load(parts):
        for name, state in torch.load(folder / "one.pt", weights_only=True).items():
            parts[name].load_state_dict(state)

    return train(load=load)


def unkilled(folder):
    return train()


def killed(folder):
    def save_and_die(batch, parts):
        if batch.step == 2:
            dcp.save(parts, checkpoint_id=folder / "killed")
        if batch.step == 4 and dist.get_rank() == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    return train(after_step=save_and_die)


def halved(folder):
    return train(2, load=lambda parts: dcp.load(parts, checkpoint_id=folder / "killed"))


def evaluated(folder=None):
    """The loss over all documents, and over so few that some ranks get fillers."""
    model, totals = new_model(), torch.zeros(2, 2, dtype=torch.float64)
    with torch.no_grad():
        for total, data in zip(totals, (documents(), documents().take(2)), strict=True):
            for batch in ph.Loader(data.pack(48).batch(3)):
                total += torch.stack([summed_loss(model, batch), (batch["labels"] >= 0).sum()])
    if dist.is_initialized():
        dist.all_reduce(totals)
    return totals.tolist()


def meshed(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    hybrid = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("dp_replicate", "cp", "dp_shard"))
    groups = {"mesh": mesh, "axis": mesh["dp"], "group": mesh.get_group("dp"), "hybrid": hybrid}
    groups["peers"] = mesh["tp"]
    found = {
        name: [batch.rows.tolist() for batch in ph.Loader(packed(), group=group)]
        for name, group in groups.items()
    }
    stream = documents().stream(6).shuffle(0).pack(48).batch(2)
    loader = ph.Loader(stream, group=mesh)
    found["stream"] = [batch.rows.tolist() for batch in loader.take(3)]
    found["state"] = loader.state_dict(gather=True)
    unnamed = init_device_mesh("cpu", (2, 2))
    return found | {"unnamed": refusal(lambda: ph.Loader(packed(), group=unnamed))}


def refusal(work):
    try:
        work()
    except ph.PipelineError as error:
        return str(error)
    return None


def disagreeing(folder):
    rank = dist.get_rank()
    resumed = ph.Loader(packed())
    next(iter(resumed))
    resumed.seek(3 * rank)
    previewed = ph.Loader(packed())
    if rank == 0:  # One rank's look at other data is no disagreement.
        next(iter(ph.Loader(packed(7))))
        list(previewed.take(3))
    previewed.seek(5)
    loaders = {
        "same": ph.Loader(packed()),
        "previewed": previewed,
        "seed": ph.Loader(packed(rank)),
        "data": ph.Loader(ph.from_dict({"x": [rank] * 8}).batch(2)),
        "stream": ph.Loader(documents().stream(2).shuffle(rank).batch(2)),
        "step": resumed,
        "own": ph.Loader(packed(rank), world_size=1),
        "unchecked": ph.Loader(packed(rank), check_ranks=False),
    }
    found = {}
    for name, loader in loaders.items():
        dist.barrier()
        found[name] = refusal(lambda loader=loader: list(loader.take(2)))
    return found


class SlowTokenizer:
    def __init__(self, log):
        self.log = log

    def encode(self, text):
        if text == "slow":
            with open(self.log, "a") as file:
                file.write("x")
            time.sleep(7)
        return list(text.encode())


def tokenized(folder):
    """Building takes longer than a collective may wait: on one disk, and on one of two."""
    impatient, found = dist.new_group(timeout=timedelta(seconds=4)), {}
    texts = ph.from_dict({"text": ["a", "slow", "b"]})
    for disk in ("shared", "shared" if dist.get_rank() == 0 else "own"):
        os.environ["PACKHORSE_CACHE"] = str(folder / disk)
        docs = texts.tokenize(SlowTokenizer(folder / "builds"), version=1, eos=False)
        dist.all_reduce(total := torch.tensor(docs.num_tokens), group=impatient)
        found[len(found)] = [int(total), len((folder / "builds").read_text())]
        dist.barrier()
    return list(found.values())


def early(folder):
    return [batch.rows.tolist() for batch in BEFORE_THE_GROUP]


if __name__ == "__main__":
    BEFORE_THE_GROUP = ph.Loader(packed())
    for name in ("RANK", "WORLD_SIZE"):  # So that only the group can say.
        os.environ[f"_{name}"] = os.environ.pop(name)
    place = {"rank": int(os.environ["_RANK"]), "world_size": int(os.environ["_WORLD_SIZE"])}
    dist.init_process_group("gloo", **place)
    out = Path(sys.argv[1])
    for part in sys.argv[2:]:
        result = globals()[part](out)
        (out / f"{part}-{place['rank']}-of-{place['world_size']}.json").write_text(
            json.dumps(result)
        )
        dist.barrier()
    dist.destroy_process_group()
