"""How far a mixture is through each source, by which it keeps ``max_epochs`` for streams."""

from collections.abc import Mapping

from packhorse.errors import DataError
from packhorse.messages import show

PassCounts = dict[str, tuple[int, int]]
"""For each source, what has been drawn in its current pass, and in the latest whole one.

Either is -1 where it is not known.
"""
UNKNOWN = -1


class PassCounter:
    """The rows or tokens that one lane has drawn in each source's pass, and the limits on those."""

    def __init__(
        self, counts: PassCounts, max_epochs: Mapping[str, float], unit: str, lanes: int
    ) -> None:
        self.counts = counts
        self._max_epochs, self._unit, self._lanes = max_epochs, unit, lanes

    @property
    def sizes(self) -> dict[str, int]:
        """The lane's part of each source that it has been through."""
        return {name: size for name, (_, size) in self.counts.items() if size > 0}

    def add(self, name: str, number: int, cost: int, drawn: int) -> None:
        """Count draws from a source's pass ``number``, before which the lane had ``drawn`` in all."""
        part, size = self.counts[name]
        if part != UNKNOWN:
            self.counts[name] = part, _ = part + cost, size
        most = self._max_epochs.get(name)
        if most is None or not cost:
            return
        if number >= most or (part != UNKNOWN and size > 0 and part > (most - number) * size):
            about = "" if self._lanes == 1 else "a little under "
            raise DataError(
                f"The source {show(name)} is about to go beyond max_epochs={most:g}, after "
                f"{drawn * self._lanes:,} {self._unit} of the mixture. Pass a stop= of {about}"
                f"{drawn * self._lanes:,}, lower the source's weight, or raise max_epochs."
            )

    def skip(self, name: str, cost: int, passes: int) -> None:
        """Count what was handed over before a remix, in the course of which so many passes ended."""
        part, size = self.counts[name]
        known = part != UNKNOWN and (size > 0 or not passes)
        self.counts[name] = max(0, part + cost - passes * size) if known else UNKNOWN, size

    def end_pass(self, name: str) -> None:
        """Note that a source has run out, and begins again."""
        part, size = self.counts[name]
        self.counts[name] = 0, size if part == UNKNOWN else part
