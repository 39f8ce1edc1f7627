"""Dividing a stream among the workers of a DataLoader, and choosing the epoch that they read."""

import itertools
import os
import sys
from collections import defaultdict
from dataclasses import dataclass
from types import FrameType

from packhorse.errors import PipelineError
from packhorse.loader.ranks import find_rank
from packhorse.plan.keys import derive
from packhorse.sources.randomness import fresh_epoch

_FETCHERS = ("torch.utils.data.", "packhorse.integrations.torch_jobs")
_loops: defaultdict[tuple[int, int], "itertools.count[int]"] = defaultdict(itertools.count)
"""Counts a worker's loops under one seed, since torch does not seed a persistent worker again."""


@dataclass(frozen=True)
class WorkerShare:
    """One worker's part of an epoch. Each worker reads all rows, and keeps every ``workers``-th."""

    epoch: int
    worker: int = 0
    workers: int = 1


def share_for(caller: FrameType) -> WorkerShare | None:
    """Return the share for code that begins to iterate a stream, or None if it is no DataLoader.

    A dataset of the user's that wraps a stream gets all of it, as it may shard the rows itself.
    """
    if not str(caller.f_globals.get("__name__")).startswith(_FETCHERS):
        return None
    if (ranks := find_rank(None, None)[1]) > 1:
        raise PipelineError(
            f"A DataLoader would give all of a stream to each of the {ranks:,} ranks. Use "
            "ph.Loader(stream.batch(size)), which deals it to them; with world_size=1, it does not."
        )
    if (info := sys.modules["torch.utils.data"].get_worker_info()) is None:
        return WorkerShare(fresh_epoch())
    seed = info.seed - info.id
    epoch = derive(seed, "loop", next(_loops[os.getpid(), seed])) >> 2
    return WorkerShare(epoch, info.id, info.num_workers)
