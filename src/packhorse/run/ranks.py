"""Which rank this process is. It is asked late, as launchers set it up after loaders are made."""

import os
import sys

from packhorse import checks
from packhorse.errors import PipelineError


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and world size: as given, else from the process group, else from the environment."""
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found_rank, found_size = _launched()
        if rank is None and (found_rank is None or world_size not in (None, found_size)):
            raise PipelineError(
                f"The world size is {world_size or found_size}, but this process's rank among them "
                "is not known. Pass rank= and world_size=, or start the process group first."
            )
        rank = found_rank if rank is None else rank
        world_size = world_size or found_size
    assert rank is not None
    if rank >= world_size:
        raise PipelineError(
            f"rank must be below the world size, {world_size}, found {rank}. "
            "Pass rank= and world_size= together."
        )
    return rank, world_size


def _launched() -> tuple[int | None, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    world_size = _variable("WORLD_SIZE", least=1) or 1
    return 0 if world_size == 1 else _variable("RANK", least=0), world_size


def _variable(name: str, least: int) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    return checks.whole(
        f"The environment variable {name}", int(text) if text.isdecimal() else text, least
    )
