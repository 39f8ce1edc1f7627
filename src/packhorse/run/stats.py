"""What a loader has handed over, and what it has left out."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from packhorse.collate.base import Collated
from packhorse.plan.batchers import LeftOut


@dataclass(frozen=True)
class Stats:
    """Totals since the loader was made.

    What was handed over is counted for this rank. What was left out belongs to no rank, so it is
    counted for all ranks together, as each window is reached.
    """

    batches: int = 0
    fillers: int = 0
    rows: int = 0
    tokens: int = 0
    padding: float = 0.0
    """The share of the room for tokens that is padding."""
    dropped_rows: int = 0
    truncated_rows: int = 0
    empty_rows: int = 0
    dropped_tokens: int = 0

    def to_dict(self) -> dict[str, Any]:
        """The same as plain values."""
        return asdict(self)

    def __str__(self) -> str:
        return "\n".join(
            f"{name.replace('_', ' '):16}{value:{'.3%' if name == 'padding' else ','}}"
            for name, value in self.to_dict().items()
        )


class Tally:
    """The running counts behind ``Stats``."""

    def __init__(self) -> None:
        self.batches = self.fillers = self.rows = self.tokens = self.cells = 0
        self._left_out: LeftOut = Counter()
        self._epoch = -1
        self._counted: set[object] = set()

    def count(self, rows: int, collated: Collated) -> None:
        """Count a batch that is handed over."""
        self.batches += 1
        self.fillers += not rows
        self.rows += rows
        self.tokens += collated.tokens
        self.cells += collated.cells

    def leave_out(self, epoch: int, found: Mapping[object, LeftOut]) -> None:
        """Count what is left out, but not again if an epoch is begun again."""
        if epoch != self._epoch:
            self._epoch, self._counted = epoch, set()
        for key in found.keys() - self._counted:
            self._left_out.update(found[key])
            self._counted.add(key)

    def stats(self) -> Stats:
        """The counts as they are now."""
        padding = 1 - self.tokens / self.cells if self.cells else 0.0
        return Stats(self.batches, self.fillers, self.rows, self.tokens, padding, **self._left_out)
