"""A loader's position in the data, and the rules for where each loop over it begins.

A peek and a loop both ask an iterator for its first batch, and they must have different effects.
Only the caller's own line tells them apart in time, so that is read.
"""

from dataclasses import dataclass
from itertools import islice
from types import CodeType

from packhorse.errors import callers, warn
from packhorse.loader.tasks import Task
from packhorse.plan.deal import Cursor, Stretch
from packhorse.sources.bytecode_internals import is_next_of_iter
from packhorse.util.hashing import digest

_Progress = tuple[Cursor, tuple[Stretch, int] | None]
"""Where an epoch was entered, and how far its batches have been dealt."""
_first_epochs: dict[str, bool] = {}
"""The pipelines that a Loader has run from epoch 0, and whether one has been warned of."""
_FRAMES = 3


@dataclass(frozen=True)
class CallSite:
    """The calls that asked for an iterator, and whether the last reads ``next(iter(...))``."""

    calls: tuple[tuple[CodeType, int], ...]
    """Each call's code and line."""
    peeks: bool


def call_site() -> CallSite:
    """Describe the code outside Packhorse that is asking for an iterator now."""
    frames = [frame for _, frame in islice(callers(), _FRAMES)]
    peeks = bool(frames) and is_next_of_iter(frames[0].f_code, frames[0].f_lasti)
    return CallSite(tuple((frame.f_code, frame.f_lineno) for frame in frames), peeks)


@dataclass(eq=False)
class Loop:
    """One iterator over a loader.

    That of ``take`` has no ``site``, and goes on from the last batch handed over.
    """

    site: CallSite | None = None
    quiet: bool = False
    """Whether the loop's batch leaves the position alone, as it does until a second is asked for."""
    skips_ahead: bool = False
    """Whether it has begun a new epoch because the loop before it was left early."""


class LoaderPosition:
    """A loader's one cursor, and the loops that move it.

    The only cursor. ``start`` is where the epoch was entered, and ``now`` is what a state holds.

    A loop that is left early has used up its epoch if the data ``varies`` from epoch to epoch. A loop
    that is left after one batch was a look at the data, so the next loop begins where that one did.
    """

    def __init__(self, epoch: int, varies: bool) -> None:
        self.start = Cursor(epoch)
        self.moves = 0
        """How often the user has placed the cursor. An iterator from before that is void."""
        self.left_early = 0
        """How many epochs have been given up since the user last named one."""
        self._varies = varies
        self._latest: tuple[Stretch, int] | None = None
        self._running: set[Loop] = set()
        self._last: Loop | None = None
        self._named = False
        """Whether the user has named the current epoch, so that the next loop must give it."""
        self._before_first_batch: _Progress | None = None
        """The position to go back to if the latest loop turns out to be only a look."""
        self._after_peek: Cursor | None = None
        """Where the next peek begins, so that peeks in a row see different batches."""

    @property
    def now(self) -> Cursor:
        """The cursor after the last batch handed over. It is worked out on demand, as steps are hot."""
        return _cursor((self.start, self._latest))

    @property
    def progress(self) -> tuple[Stretch, int] | Cursor:
        """The latest stretch and how many of its batches are gone, or else the cursor."""
        return self._latest or self.start

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_running": set(), "_last": None}

    def move_to(self, cursor: Cursor) -> None:
        """Put the cursor where the user says, which voids any loop that is under way."""
        self.start, self._latest = cursor, None
        self.moves, self.left_early = self.moves + 1, 0
        self._running.clear()
        self._before_first_batch = self._after_peek = None

    def confirm(self) -> None:
        """Note that the user has named the current epoch, so that the next loop gives that one."""
        if self._before_first_batch is not None:
            same = self._before_first_batch[0].epoch == self.start.epoch
            self.start, self._latest = self._before_first_batch if same else (self.start, None)
        self._named, self.left_early = True, 0
        self._before_first_batch = self._after_peek = None

    @property
    def next_loop(self) -> Cursor | None:
        """Where the next ``for`` begins, if the last one was left early and that moves it."""
        last, progress = self._last, self._before_first_batch or (self.start, self._latest)
        left = last is not None and last.site is not None and not self._running
        return self._restart(progress) if left and progress[1] is not None else None

    def _restart(self, progress: _Progress) -> Cursor:
        """Return where a new loop begins, which is the next epoch if this one is used up."""
        start, latest = progress
        if latest is None or self._named:
            return start
        return Cursor(start.epoch + self._varies)

    def begin(self, loop: Loop) -> Cursor:
        """Register a new iterator, and return the cursor of its first batch."""
        here = self.start, self._latest
        last, site, busy = self._last, loop.site, bool(self._running)
        # An iterator that is still held has ended its epoch for good.
        progress = here if busy and here[1] is None else self._before_first_batch or here
        if site is not None and site.peeks:
            loop.quiet = True
            ahead = busy or last is None or last.site is None
            return self._after_peek or (_cursor(progress) if ahead else self._restart(progress))
        self._running.add(loop)
        if site is None:
            self.start, self._latest = progress = here if busy else progress
            self._last, self._before_first_batch, self._after_peek = loop, None, None
            return _cursor(progress)
        if self._before_first_batch and not busy and last is not None and last.site == site:
            progress = here  # The same line takes one batch again, so it wants another.
        cursor = self._restart(progress)
        loop.quiet, loop.skips_ahead = busy, cursor.epoch != progress[0].epoch
        if not busy:
            self._before_first_batch = self._before_first_batch or (
                progress if not self._named else (cursor, None)
            )
            self.start, self._latest, self._last, self._named = cursor, None, loop, False
        return cursor

    def advance(self, loop: Loop, task: Task) -> None:
        """Move past a batch that is handed over or skipped, unless its loop is only a peek."""
        if loop.quiet:
            if loop not in self._running:
                self._after_peek = task.cursor_after
            return
        self._after_peek, self._named = None, False
        if task.last:
            self.finish(task.epoch)
        else:
            if task.epoch != self.start.epoch:
                self.start = Cursor(task.epoch)
            self._latest = task.stretch, task.dealt

    def finish(self, epoch: int) -> None:
        """Move on to the epoch after the given one."""
        self.start, self._latest = Cursor(epoch + 1), None

    def keep(self, loop: Loop, task: Task) -> None:
        """Count a loop's first batch, ``task``, which has turned out to be more than a peek."""
        if loop.quiet:
            loop.quiet = False
            self.advance(loop, task)
        self._running.add(loop)
        self._last, self._before_first_batch = loop, None
        self.left_early, loop.skips_ahead = self.left_early + loop.skips_ahead, False

    def end(self, loop: Loop) -> None:
        """Note that a loop has been left, or has given its last batch."""
        self._running.discard(loop)


def _cursor(progress: _Progress) -> Cursor:
    start, latest = progress
    return start if latest is None else latest[0].cursor(latest[1])


def warn_if_replayed(facts: object) -> None:
    """Warn, once, if a Loader with the same facts has begun at epoch 0 before.

    A Loader that is made anew for each epoch replays the same shuffle. It is no refusal, because a
    second run of an experiment is promised the same batches.
    """
    key = digest(facts)
    if _first_epochs.get(key) is False:
        warn(
            "Another Loader has already given epoch 0 of this data, in the same order. Make one "
            "Loader and loop over it once for each epoch, or pass epoch=."
        )
    _first_epochs[key] = key in _first_epochs
