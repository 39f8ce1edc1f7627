"""Where a loader stands, and where each kind of iterator begins."""

import weakref
from collections.abc import Iterator
from typing import Any

from packhorse.plan.deal import Cursor, Stretch
from packhorse.run.replay import ReplayWatch
from packhorse.run.schedule import Task


class Position:
    """The only cursor.

    ``start`` is where ``iter`` begins: the beginning of the epoch, or where the user placed it.
    ``now`` is just after the last batch that was handed over.
    """

    def __init__(self, epoch: int, watch: ReplayWatch) -> None:
        self.start = Cursor(epoch)
        self.moves = 0
        """How often the user has placed the cursor. An iterator from before that is void."""
        self.handed = 0
        """How many batches lie between ``start`` and ``now``."""
        self._watch = watch
        self._latest: tuple[Stretch, int] | None = None
        self._peeked: Cursor | None = None
        self._peeker: weakref.ref[Iterator[Any]] | None = None

    @property
    def now(self) -> Cursor:
        """The cursor that a state holds. It is worked out on demand, to keep each step cheap."""
        return self.start if self._latest is None else self._latest[0].cursor(self._latest[1])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_peeker": None}

    def place(self, cursor: Cursor) -> None:
        """Put the cursor where the user says."""
        self._go_to(cursor)
        self.moves += 1
        self._watch.moved()
        self._watch.confirmed()

    def confirm(self) -> None:
        """The user has named the current epoch, so a batch that ended the one before was no peek."""
        if self._peeked != self.start:
            self._peeked = None
        self._watch.confirmed()

    def finish(self, epoch: int) -> None:
        """Move on to the epoch after the given one."""
        self._go_to(Cursor(epoch + 1))
        self._watch.moved()

    def _go_to(self, cursor: Cursor) -> None:
        self.start, self._latest, self.handed, self._peeked = cursor, None, 0, None

    def advance(self, task: Task, handed: int) -> None:
        """A batch is handed over, the ``handed``-th since ``start``."""
        if task.last:
            self.finish(task.epoch)
        else:
            self._latest, self.handed, self._peeked = (task.stretch, task.dealt), handed, None

    def may_be_peek(self, start: Cursor) -> None:
        """The batch just handed over, from ``start``, is the only one that its iterator has given."""
        self._peeked = start

    @property
    def peeking(self) -> bool:
        """Whether the last batch handed over may have been a peek."""
        return self._peeked is not None

    def no_peek(self) -> None:
        """The caller has shown that it means to keep the batch."""
        self._peeked = None

    def opened(self, iterator: Iterator[Any] | None) -> None:
        """A new iterator is made. One that is still held has ended its epoch for good."""
        held = self._peeker is not None and self._peeker() is not None
        if held and self._peeked is not None and self._peeked != self.start:
            self._peeked = None
        self._peeker = None if iterator is None else weakref.ref(iterator)

    def begin(self, *, going_on: bool) -> Cursor:
        """The cursor for an iterator's first batch: after the last one handed over, or at ``start``."""
        if self._peeked is not None:
            self._go_to(self._peeked)
            if not going_on:
                self._watch.peeked()
        elif not going_on:
            self._watch.restarted(self.start.epoch, self.handed)
            self._go_to(self.start)
        return self.now
