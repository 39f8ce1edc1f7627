"""Noticing that a shuffled epoch is being replayed, which trains on one order without a word."""

import weakref

from packhorse.errors import warn
from packhorse.messages import count
from packhorse.pipeline import Pipeline
from packhorse.sources.base import Source

_PEEKS = 2

_trained: weakref.WeakKeyDictionary[Source, dict[object, bool]] = weakref.WeakKeyDictionary()
"""The pipelines that a Loader has run from their beginning, and whether that was warned of."""


class ReplayWatch:
    """Warns once. ``placed`` says that the user chose the position, and so meant what follows."""

    def __init__(self, pipeline: Pipeline, placed: bool) -> None:
        self._pipeline = pipeline
        self._placed = placed
        self._peeks = 0
        self._quiet = not pipeline.order.shuffled

    def confirmed(self) -> None:
        """The user has chosen the position."""
        self._placed = True

    def moved(self) -> None:
        """The position that iterators begin at has changed."""
        self._peeks = 0

    def restarted(self, epoch: int, handed: int) -> None:
        """An iterator goes back over ``handed`` batches, which were no peek."""
        if handed:
            self._warn(
                f"Epoch {epoch} begins again after {count(handed, 'step')}, in the same order. To go "
                "on from where the last loop stopped, use loader.take(steps); for a new order, call "
                "loader.set_epoch(loader.epoch + 1); to look at a batch, use loader[loader.step]."
            )

    def peeked(self) -> None:
        """An iterator goes back over a peek."""
        self._peeks += 1
        if self._peeks >= _PEEKS:
            self._warn(
                "next(iter(loader)) is a peek, and gives the same batch every time. For one batch "
                "after another, use `for batch in loader` or loader.take(steps)."
            )

    def under_way(self, place: tuple[int, ...]) -> None:
        """This loader has gone beyond a peek, at the given rank and world size."""
        if self._placed or self._quiet:
            return
        self._placed = True
        pipeline = self._pipeline
        key = (pipeline.source.choice, pipeline.order, pipeline.batcher, pipeline.size, place)
        runs = _trained.setdefault(pipeline.source.root, {})
        if runs.get(key) is False:
            self._warn(
                "Another Loader has already given epoch 0 of this data, in the same order. Make one "
                "Loader and loop over it once for each epoch, or pass epoch=."
            )
        runs[key] = key in runs

    def _warn(self, message: str) -> None:
        if not self._quiet:
            self._quiet = True
            warn(message)
