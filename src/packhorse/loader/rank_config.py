"""A loader's place among the ranks, as far as it has been told."""

from dataclasses import dataclass

from packhorse.errors import PipelineError
from packhorse.loader.ranks import find_rank
from packhorse.util import checks

_MOST = 2**20


@dataclass(frozen=True)
class Seat:
    """A rank or a world size of None is found when it is needed."""

    rank: int | None
    world_size: int | None
    accumulate: int

    @classmethod
    def of(cls, rank: object, world_size: object, accumulate: object) -> "Seat":
        """From a caller's arguments."""
        seat = cls(
            None if rank is None else checks.whole("rank", rank, least=0),
            None if world_size is None else checks.whole("world_size", world_size, most=_MOST),
            checks.whole("accumulate", accumulate, most=_MOST),
        )
        if rank is not None and world_size is not None:
            seat.found()
        return seat

    def found(self) -> tuple[int, int]:
        """The rank and the world size."""
        return find_rank(self.rank, self.world_size)

    def completed(self, rank: int | None, world_size: int | None, accumulate: int | None) -> "Seat":
        """With a trainer's settings where the user has given none."""
        if accumulate is None:
            accumulate = self.accumulate
        elif self.accumulate not in (1, accumulate):
            raise PipelineError(
                f"The Loader has accumulate={self.accumulate:,}, but the trainer takes "
                f"{accumulate:,} to an optimiser step. Leave it out of the Loader."
            )
        if self.rank is not None or self.world_size is not None:
            rank, world_size = self.rank, self.world_size
        return Seat.of(rank, world_size, accumulate)
