"""What a read is told beside its rows: which visit of them it is, and which worker makes it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from packhorse.util.arrays import Ints
from packhorse.util.buffer_pool import BufferPool


@dataclass(slots=True)
class Trace:
    """What a worker tells the sources while it makes one batch, and the timings that they tell it.

    ``mark[0]`` is the draw that the user's code is at, or -1. In a worker process it is shared
    memory, and so can be read when the worker has died. ``owns_generators`` is False on a worker
    thread, which must leave the global generators be.
    """

    mark: Any = field(default_factory=lambda: [-1])
    owns_generators: bool = True
    times: dict[str, float] = field(default_factory=dict)
    opened_blocks: dict[int, Any] | None = None
    """The blocks that the Loader has opened for this batch."""
    needs_image: bool = True
    """False if it is known that no rank has an image in this step."""
    seeds_each_row: bool = False
    """Whether the global generators are seeded for each row, and not once for the batch."""
    own_generators: Any = None
    """The ``OwnGenerators`` of the user's code, if it has any."""
    guard: Any = None
    """A lock to hold in the user's code, and the seconds spent waiting for it."""
    queued: float = 0.0
    share: Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]] | None = None
    """On a worker thread, the function behind ``spread``."""
    buffers: BufferPool | None = None
    """The memory that earlier batches of images have left."""
    for_device: bool = False
    """Whether the batch goes to an accelerator, which converts its pixels itself."""

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function of the user's in the lock that this thread must hold to call it, if any."""
        return function if self.guard is None else partial(self._in_turn, function)

    def _in_turn(self, function: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        with self.guard:
            self.queued += time.perf_counter() - began
            return function(*arguments)

    def leave(self, stage: str, seconds: float) -> None:
        """Note that a stage of the user's code has finished, and how long it took."""
        self.mark[0] = -1
        self.times[stage] = self.times.get(stage, 0.0) + seconds


@dataclass(slots=True)
class Visit:
    """One visit of some rows, from which their random numbers come, and what the reader wants.

    ``draws`` has each row's position in the order of the ``epoch``.
    """

    seed: int
    epoch: int
    draws: Ints
    trace: Trace | None = None
    resizable: bool = False
    """Whether the reader can take another number of rows than it asked for."""
    undecoded: bool = False
    """Whether the reader wants paths and class names, and not what is made of them."""
    stored_voxels: bool = False
    """Whether the reader wants a scan's voxels in their stored type."""
    for_map: bool = False
    """Whether the reader is a map, and so may see the source's ``map_only_column``."""
    deferred: bool = False
    """Whether the reader also takes images that are yet to be made: a ``Picture`` or a ``RawImage``."""
    shapes_only: bool = False
    """Whether the reader looks only at shapes, so that zeros may stand for a scan's voxels."""


def spread(visit: Visit, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Return a function's result for each item, with the help of any worker threads that are idle.

    It is for the library's own slow work outside the GIL, such as decoding. So a few large batches
    under way keep all cores busy.
    """
    share = None if visit.trace is None else visit.trace.share
    return list(map(function, items)) if share is None else share(function, items)
