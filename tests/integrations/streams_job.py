"""One rank of a process group that reads streams, and writes down what it saw."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import packhorse as ph

sys.path.append(str(Path(__file__).parents[1]))
from streams.mixtures import mixture


def batches(weights, **options):
    return mixture(weights, 600, True, stop="never", **options).bucket(max_tokens=120, window=200)


def sources(loader, steps):
    seen = []
    for batch in loader.take(steps):
        # A rank that waited for another's prefetch would hang here.
        dist.all_reduce(torch.zeros(1))
        seen.append(batch.sources or [])
    return seen


def by_rank():
    return ({"x": x} for x in range(dist.get_rank(), 20, dist.get_world_size()))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    saw = {}
    loader = ph.Loader(batches({"a": 1, "b": 0}, schedule={400: {"a": 0, "b": 1}}))
    saw["scheduled"] = sources(loader, 60)
    state, loader = loader.state_dict(gather=True), ph.Loader(batches({"a": 1, "b": 0}))
    loader.load_state_dict(state, remix=True)
    saw["remixed"] = sources(loader, 5)
    try:
        list(ph.Loader(ph.from_generator(by_rank).batch(2)))
    except ph.PipelineError as error:
        saw["refusal"] = str(error)
    own = ph.Loader(ph.from_generator(by_rank).batch(2), rank=0, world_size=1)
    saw["own"] = [x for batch in own for x in batch["x"].tolist()]
    dist.barrier()
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(saw))
    dist.destroy_process_group()
