"""What the adapters for training and evaluation share: a Loader that is set up for a trainer."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

from packhorse.collate.batch import BatchFacts, as_batch
from packhorse.loader.loader import Controls, Loader
from packhorse.loader.view import Loadable
from packhorse.pipeline import Pipeline


class LoaderAdapter:
    """The base of Rounds and Evaluation, which holds a Loader with a trainer's rank and device.

    A Loader that the user made keeps whatever the user has set in it.
    """

    def __init__(
        self,
        data: Any,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        accumulate: int | None = None,
        device: Any = None,
    ) -> None:
        loader = data.loader if isinstance(data, LoaderAdapter) else data
        self.loader: Loader = loader if isinstance(loader, Loader) else Loader(loader, epoch=0)
        """The Loader beneath, for its ``epoch``, its ``stats()`` and looking at a batch."""
        self._controls = Controls(self.loader)
        self._controls.set_defaults(rank, world_size, accumulate, device)

    @property
    def rank(self) -> int:
        """This process's rank among those that get different batches."""
        return self._controls.ranks.resolve()[0]

    @property
    def world_size(self) -> int:
        """The number of ranks that get different batches."""
        return self._controls.ranks.resolve()[1]

    @property
    def accumulate(self) -> int:
        """The number of batches to an optimiser step."""
        return self._controls.ranks.accumulate

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """End the workers. They start again if there is another loop."""
        self.loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def is_ours(data: Any) -> bool:
    """Return whether a trainer's data is a pipeline or a Loader."""
    return isinstance(data, Loadable | Loader | LoaderAdapter)


def pipeline_of(data: Loadable | Loader | LoaderAdapter) -> Pipeline:
    """Return the pipeline in anything that a trainer may be given."""
    data = data.loader if isinstance(data, LoaderAdapter) else data
    return Controls(data).pipeline if isinstance(data, Loader) else data._pipeline


def is_filler(batch: Any) -> bool:
    """Return whether a batch, which may be of a class of the user's, only keeps the ranks in step."""
    return bool(getattr(batch, "filler", False))


def with_facts(rebuilt: Any, batch: Any) -> Any:
    """Give a batch that a trainer has taken apart and rebuilt its class and attributes again."""
    if rebuilt is batch or not isinstance(batch, BatchFacts):
        return rebuilt
    if type(rebuilt) is dict and isinstance(batch, dict):
        rebuilt = type(batch)(rebuilt)
    rebuilt = as_batch(rebuilt)
    if isinstance(rebuilt, BatchFacts):
        rebuilt.__dict__ = vars(batch) | vars(rebuilt)
    return rebuilt


@contextlib.contextmanager
def swap_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of one object for the length of a ``with`` block."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
