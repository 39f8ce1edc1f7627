"""Which decoded blocks a rank must keep for each of its batches, when it can keep only so many."""

from collections.abc import Iterable, MutableSequence
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, eq=False)
class BlockLease:
    """One decode of a block, which batches share. ``uses`` counts those known to need it yet.

    Once it is ``closed``, no further batch will be given it.
    """

    block: int
    uses: int = 0
    closed: bool = False
    state: Any = None


class BlockLeases:
    """A table that gives batches their leases, in order, for an order with ``width`` open blocks.

    Between two uses of a block in a rolling set, fewer than twice ``width`` others are used. So
    remembering that many gives each such block a single lease, and bounds the memory of any order.

    >>> leases = BlockLeases(1)
    >>> a, b, c = (leases.take(blocks, []) for blocks in ([7, 7], [7, 8], [7]))
    >>> a[7] is b[7], a[7] is c[7]
    (True, False)
    """

    def __init__(self, width: int) -> None:
        self._room = 2 * width - 1
        self._recent: dict[int, BlockLease] = {}

    def take(
        self, blocks: Iterable[int], new: MutableSequence[BlockLease]
    ) -> dict[int, BlockLease]:
        """Return the leases of the next batch, and add those that begin with it to ``new``."""
        recent = self._recent
        taken: dict[int, Any] = dict.fromkeys(blocks)
        for block in taken:
            lease = recent.pop(block, None)
            if lease is None or lease.closed:
                new.append(lease := BlockLease(block))
                if len(recent) >= self._room:
                    recent.pop(next(iter(recent))).closed = True
            recent[block] = taken[block] = lease
            lease.uses += 1
        return taken
