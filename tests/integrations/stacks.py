"""What the tests of all training stacks share: the data, a model, two ranks, and the checks.

A test file is also the program of its ranks. They train for three rounds, which is over two epochs,
and then again, with all objects made anew, from checkpoints of the first run.
"""

import contextlib
import os
import re
import socket
import sys
import time

import numpy as np
import psutil
import torch
from helpers import ROOT, documents

LENGTHS = [2 + n * n % 13 for n in range(40)]
VOCABULARY = sum(LENGTHS) + 1
ACCUMULATE, RATE, ROUNDS = 2, 0.5, 3
STEPS = 12
"""Epoch 0's, on each of two ranks. Epoch 1 is longer, and ends in fillers."""


def training():
    return documents(LENGTHS).shuffle(seed=14).pack(16, method="greedy").batch(1)


def held_out():
    """On two ranks, the first ends in batches of different sizes and the second in a filler."""
    return {
        "uneven": documents(LENGTHS[:15]).pack(16).batch(2),
        "filler": documents(LENGTHS[:15]).pack(16).batch(1),
    }


class Bigram(torch.nn.Module):
    """It takes a batch as a Transformers model does, and is much quicker to import."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inner, self.outer = torch.nn.Embedding(VOCABULARY, 4), torch.nn.Linear(4, VOCABULARY)

    def forward(self, input_ids, labels, num_items_in_batch=None, **_):
        logits, wanted = self.outer(self.inner(input_ids[:, :-1])), labels[:, 1:]
        total = torch.nn.functional.cross_entropy(logits.mT, wanted, reduction="sum")
        return {"loss": total / (num_items_in_batch or (wanted != -100).sum())}


def weighted_loss(model, batch, batches_in_step):
    """For a stack that takes the mean over ranks and accumulated batches."""
    return model(**batch | {"num_items_in_batch": batch.step_targets})["loss"] * batches_in_step


def documents_in(batch):
    ids, segments = batch["input_ids"], batch.segment_ids()
    rows = zip(ids, segments, strict=True)
    return [row[of == n].tolist() for row, of in rows for n in range(1, int(of.max()) + 1)]


def note(batch, loss):
    return {"epoch": batch.epoch, "documents": documents_in(batch), "loss": loss.item()}


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def plain_loss(model, texts):
    """The mean over all labels, with each document run by itself."""
    tensors = [torch.tensor([text]) for text in texts]
    total = sum(model(input_ids=ids, labels=ids)["loss"] * (ids.shape[1] - 1) for ids in tensors)
    return total / sum(len(text) - 1 for text in texts)


def held_out_loss(model):
    return plain_loss(model, [row["input_ids"].tolist() for row in documents(LENGTHS[:15])]).item()


def plain_training(model, notes, accumulate=ACCUMULATE):
    """The model after the same optimiser steps, with no ranks, packs or accumulation."""
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for first in range(0, len(notes[0]), accumulate):
        step = [each for rank in notes for each in rank[first : first + accumulate]]
        plain_loss(model, [text for each in step for text in each["documents"]]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def check_every_token_once(notes):
    assert [len(rank) for rank in notes] == [ROUNDS * STEPS] * 2
    epochs = [[each for rank in notes for each in rank if each["epoch"] == n] for n in (0, 1)]
    assert [len(epoch) for epoch in epochs] == [2 * STEPS, 2 * (STEPS + ACCUMULATE)]
    assert any(not each["documents"] for each in epochs[1])
    tokens = [np.concatenate([text for each in e for text in each["documents"]]) for e in epochs]
    assert sorted(tokens[0]) == sorted(tokens[1]) == list(range(1, VOCABULARY))
    assert tokens[0].tolist() != tokens[1].tolist()


def check_stack(ranks, model, resumed_at):
    """The same for every stack. ``resumed_at`` has the batches that each checkpoint comes after."""
    notes = [rank["straight"]["notes"] for rank in ranks]
    check_every_token_once(notes)
    expected = weights(plain_training(model, notes))
    for rank in ranks:
        straight = rank["straight"]
        torch.testing.assert_close(straight["weights"], expected, atol=1e-4, rtol=1e-4)
        for name, done in resumed_at.items():
            assert rank[name]["notes"] == straight["notes"][done:], name
            assert torch.equal(rank[name]["weights"], straight["weights"]), name
    return model


def check_goes_on_alone(ranks, done, alone):
    """One rank with twice the accumulation goes on from a checkpoint of two."""
    pairs = zip(*(rank["straight"]["notes"][done:] for rank in ranks), strict=True)
    expected = [each["documents"] for pair in pairs for each in pair]
    assert [each["documents"] for each in alone["notes"]] == expected
    wanted = ranks[0]["straight"]["weights"]
    torch.testing.assert_close(alone["weights"], wanted, atol=1e-4, rtol=1e-4)


def run_ranks(program, folder, *, launch=True, environment=None):
    """What each of two ranks has saved. Without ``launch``, the program starts them itself."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]),
        "PACKHORSE_CACHE": str(folder / "cache"),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        **(environment or {}),
    }
    sizes = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    places = [sizes | {"RANK": n, "LOCAL_RANK": n} for n in "01"] if launch else [{}]
    with open(folder / "log", "w") as log:
        options = {"stdout": log, "stderr": log, "cwd": folder}
        command = [sys.executable, program, folder]
        started = [psutil.Popen(command, env=shared | place, **options) for place in places]
    deadline = time.monotonic() + 800
    try:
        while None in (codes := [each.poll() for each in started]) and not any(codes):
            assert time.monotonic() < deadline, (folder / "log").read_text()[-6000:]
            time.sleep(0.1)
    finally:
        for process in started:
            with contextlib.suppress(psutil.Error):
                for each in [*process.children(recursive=True), process]:
                    each.kill()
            process.wait()
    assert codes == [0] * len(started), (folder / "log").read_text()[-6000:]
    return [torch.load(path) for path in sorted(folder.glob("rank-*.pt"))]


def save(folder, rank, results):
    torch.save(results, f"{folder}/rank-{rank}.pt")


def check_loss_falls(output):
    first, last = map(float, re.search(r"from (\d\S+) to (\d+\.\d+)", output).groups())
    assert last < 0.8 * first
