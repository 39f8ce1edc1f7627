"""What training and evaluation share: a Loader that is set up as a trainer needs it."""

from typing import Any, Self

from packhorse import checks
from packhorse.collate.batch import Facts, carrier
from packhorse.errors import PipelineError
from packhorse.run.deliver import Delivery
from packhorse.run.loader import Loader


class Served:
    """Holds a Loader. One that the user made keeps whatever the user has set in it."""

    def __init__(
        self,
        data: Any,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        accumulate: int | None = None,
        device: Any = None,
    ) -> None:
        loader = data.loader if isinstance(data, Served) else data
        self.loader: Loader = loader if isinstance(loader, Loader) else Loader(loader, epoch=0)
        """The Loader beneath, for its ``epoch``, its ``stats()`` and looking at a batch."""
        _complete(self.loader, rank, world_size, accumulate, device)

    @property
    def rank(self) -> int:
        """This process's rank among those that get different batches."""
        return self.loader._schedule.rank

    @property
    def world_size(self) -> int:
        """The number of ranks that get different batches."""
        return self.loader._schedule.world_size

    @property
    def accumulate(self) -> int:
        """The number of batches to an optimiser step."""
        return self.loader._accumulate

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """End the workers. They start again if there is another loop."""
        self.loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _complete(
    loader: Loader, rank: int | None, world_size: int | None, accumulate: int | None, device: Any
) -> None:
    """Give a Loader the settings that it lacks."""
    before = loader._rank, loader._world_size, loader._accumulate
    if accumulate is not None:
        if loader._accumulate not in (1, accumulate):
            raise PipelineError(
                f"The Loader has accumulate={loader._accumulate:,}, but the trainer takes "
                f"{accumulate:,} to an optimiser step. Leave it out of the Loader."
            )
        loader._accumulate = checks.whole("accumulate", accumulate, most=2**20)
    if before[:2] == (None, None):
        loader._rank = None if rank is None else checks.whole("rank", rank, least=0)
        if world_size is not None:
            loader._world_size = checks.whole("world_size", world_size, most=2**20)
    if before != (loader._rank, loader._world_size, loader._accumulate):
        loader._known_schedule = None
    pipeline, tensors, own = loader._feed.delivery._arguments
    if device is not None and own is None:
        loader.close()
        loader._feed.delivery = Delivery(pipeline, tensors, device)


def with_facts(rebuilt: Any, batch: Any) -> Any:
    """A batch that a trainer has taken apart and rebuilt, with its class and attributes again."""
    if rebuilt is batch or not isinstance(batch, Facts):
        return rebuilt
    if type(rebuilt) is dict and isinstance(batch, dict):
        rebuilt = type(batch)(rebuilt)
    rebuilt = carrier(rebuilt)
    if isinstance(rebuilt, Facts):
        rebuilt.__dict__ = vars(batch) | vars(rebuilt)
    return rebuilt
