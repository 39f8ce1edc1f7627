"""Train with DDP, and go on from the last checkpoint on any number of ranks.

torchrun --nproc-per-node 4 examples/torchrun.py checkpoints --steps 20
torchrun --nproc-per-node 2 examples/torchrun.py checkpoints --steps 40 --accumulate 2
"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.functional import cross_entropy

import packhorse as ph

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("checkpoints", type=Path)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--accumulate", type=int, default=1)
options = parser.parse_args()

dist.init_process_group("gloo")
docs = ph.read(Path(json.__file__).parent, rows="paragraph").tokenize("bytes")
loader = ph.Loader(docs.shuffle(seed=0).pack(128).batch(4), accumulate=options.accumulate)

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(257, 32), torch.nn.Linear(32, 257))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
state = {"model": model, "loader": loader, "done": 0}
if (options.checkpoints / ".metadata").exists():
    dcp.load(state, checkpoint_id=options.checkpoints)
parallel = torch.nn.parallel.DistributedDataParallel(model)

while state["done"] < options.steps:
    total = torch.zeros(())
    for batch in loader.take(options.accumulate):
        logits, labels = parallel(batch["input_ids"])[:, :-1], batch["labels"][:, 1:]
        loss = cross_entropy(logits.transpose(1, 2), labels, reduction="sum") / batch.step_targets
        (loss * dist.get_world_size()).backward()  # DDP takes the mean over the ranks.
        total += loss.detach()
    optimizer.step()
    optimizer.zero_grad()
    state["done"] += 1
    if state["done"] % 10 == 0:
        dcp.save(state, checkpoint_id=options.checkpoints)
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {state['done']}: loss {total:.3f}")
dist.destroy_process_group()
