"""Which blocks a rank must hold for each of its batches, when it can hold only so many."""

from collections.abc import Iterable, MutableSequence
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, eq=False)
class BlockLease:
    """One decode of a block. ``uses`` counts the batches that are known to need it yet.

    Once it is ``closed``, no further batch will be given it.
    """

    block: int
    uses: int = 0
    closed: bool = False
    state: Any = None


class BlockLeases:
    """Gives the batches their holds, in order. ``width`` is how many blocks the order has open.

    Between two uses of a block in a rolling set, fewer than twice ``width`` others are used. So
    remembering that many gives each such block a single hold, and bounds the memory of any order.

    >>> holds = BlockLeases(1)
    >>> a, b, c = (holds.take(blocks, []) for blocks in ([7, 7], [7, 8], [7]))
    >>> a[7] is b[7], a[7] is c[7]
    (True, False)
    """

    def __init__(self, width: int) -> None:
        self._room = 2 * width - 1
        self._recent: dict[int, BlockLease] = {}

    def take(
        self, blocks: Iterable[int], new: MutableSequence[BlockLease]
    ) -> dict[int, BlockLease]:
        """The holds of the next batch. Those that begin with it are added to ``new``."""
        recent = self._recent
        taken: dict[int, Any] = dict.fromkeys(blocks)
        for block in taken:
            hold = recent.pop(block, None)
            if hold is None or hold.closed:
                new.append(hold := BlockLease(block))
                if len(recent) >= self._room:
                    recent.pop(next(iter(recent))).closed = True
            recent[block] = taken[block] = hold
            hold.uses += 1
        return taken
