"""Finding a loader's rank and world size, from its arguments or else from the launcher.

The launcher is asked late, as it may set the ranks up after loaders are made.
"""

import os
import re
import sys
from dataclasses import dataclass
from typing import Any

from packhorse.errors import PipelineError
from packhorse.messages import listing, show
from packhorse.util import checks

_DATA_AXIS = re.compile(r"(dp|ddp|[fh]sdp|data|batch)(_\w+)?|replicate|shard", re.IGNORECASE)
_MODEL_AXIS = re.compile(
    r"[tcps]p|(tensor|context|pipeline|pipe|sequence|model)(_parallel)?", re.IGNORECASE
)
_MOST = 2**20


def rank_in_group(group: Any) -> tuple[int, int, list[int]]:
    """Return the data-parallel rank, world size and members of a DeviceMesh or a process group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and isinstance(group, distributed.ProcessGroup):
        members = distributed.get_process_group_ranks(group)
        return distributed.get_rank(group), len(members), members
    if not hasattr(group, "get_coordinate") or (place := group.get_coordinate()) is None:
        raise PipelineError(
            f"group must be a DeviceMesh or a process group that this rank is in, found {show(group)}."
        )
    names = group.mesh_dim_names or [""] * group.ndim
    data = [bool(_DATA_AXIS.fullmatch(name)) for name in names]
    known = all(_DATA_AXIS.fullmatch(name) or _MODEL_AXIS.fullmatch(name) for name in names)
    if not known and group.ndim > 1:
        raise PipelineError(
            f"The mesh's axes are {listing(names)}, and it is not known which of them have data of "
            'their own. Pass just that one, as in group=mesh["dp"].'
        )
    rank, size = 0, 1
    for axis, at in enumerate(place):
        if data[axis] or not known:
            rank, size = rank * group.size(axis) + at, size * group.size(axis)
    return rank, size, sorted(group.mesh.flatten().tolist())


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and world size: as given, else from the process group or the environment."""
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        launched_rank, launched_size = _launcher_rank()
        if rank is None and (launched_rank is None or world_size not in (None, launched_size)):
            raise PipelineError(
                f"The world size is {world_size or launched_size}, but this process's rank among them "
                "is not known. Pass rank= and world_size=, or start the process group first."
            )
        rank = launched_rank if rank is None else rank
        world_size = world_size or launched_size
    assert rank is not None
    if rank >= world_size:
        raise PipelineError(
            f"rank must be below the world size, {world_size}, found {rank}. "
            "Pass rank= and world_size= together."
        )
    return rank, world_size


def process_group() -> Any:
    """Return ``torch.distributed`` if its process group has been started, and else None."""
    distributed = sys.modules.get("torch.distributed")
    started = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if started else None


def _launcher_rank() -> tuple[int | None, int]:
    """Return the rank, if it is known, and the world size that the launcher has set."""
    if (distributed := process_group()) is not None:
        return distributed.get_rank(), distributed.get_world_size()
    world_size = _environment_number("WORLD_SIZE", least=1) or 1
    return 0 if world_size == 1 else _environment_number("RANK", least=0), world_size


def _environment_number(name: str, least: int) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    return checks.whole(
        f"The environment variable {name}", int(text) if text.isdecimal() else text, least
    )


@dataclass(frozen=True)
class RankConfig:
    """A loader's rank, world size and accumulation, as they were given.

    A rank or a world size of None is found from the launcher when it is needed.
    """

    rank: int | None
    world_size: int | None
    accumulate: int

    @classmethod
    def of(cls, rank: object, world_size: object, accumulate: object) -> "RankConfig":
        """Check a caller's arguments, and return them as a config."""
        config = cls(
            None if rank is None else checks.whole("rank", rank, least=0),
            None if world_size is None else checks.whole("world_size", world_size, most=_MOST),
            checks.whole("accumulate", accumulate, most=_MOST),
        )
        if rank is not None and world_size is not None:
            config.resolve()
        return config

    def resolve(self) -> tuple[int, int]:
        """Return the rank and the world size, asking the launcher for any that was not given."""
        return find_rank(self.rank, self.world_size)

    def with_defaults(
        self, rank: int | None, world_size: int | None, accumulate: int | None
    ) -> "RankConfig":
        """Return the config with a trainer's settings wherever the user has given none."""
        if accumulate is None:
            accumulate = self.accumulate
        elif self.accumulate not in (1, accumulate):
            raise PipelineError(
                f"The Loader has accumulate={self.accumulate:,}, but the trainer takes "
                f"{accumulate:,} to an optimiser step. Leave it out of the Loader."
            )
        if self.rank is not None or self.world_size is not None:
            rank, world_size = self.rank, self.world_size
        return RankConfig.of(rank, world_size, accumulate)
