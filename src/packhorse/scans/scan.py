"""One scan: the files of its columns, held to one grid."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from packhorse.errors import DataError, Fault
from packhorse.messages import printable, show
from packhorse.scans import formats
from packhorse.scans.geometry import TOLERANCE, Turn, drift, turn_to
from packhorse.scans.header import Header, Stamp
from packhorse.scans.volume import Layer, Volume
from packhorse.util.arrays import Array


@dataclass(frozen=True)
class Rules:
    """The arguments of ``ph.volumes`` that hold for every scan. ``frame`` is its orientation."""

    labels: tuple[str, ...]
    fourth: str | None
    frame: Array | None
    align: bool
    limit: int


@dataclass(frozen=True, slots=True)
class ScanPart:
    """One file of a scan. ``turn`` brings it to the scan's grid."""

    column: str
    where: str
    header: Header
    turn: Turn


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Turn a fault into an error that names the scan, and carries no other path with it."""
    try:
        yield
    except Fault as fault:
        raise DataError(f"{where}: {printable(fault)}") from None
    except OSError as error:
        cause = error.strerror or "the system refused"
        raise DataError(f"{where} can't be read: {printable(cause)}.") from None


def five_axes(voxels: Array, timed: bool) -> Array:
    """From space and a fourth axis to time, channels and space."""
    first = np.moveaxis(voxels, 3, 0)
    return first[:, None] if timed else first[None]


def check_fourth(length: int, rules: Rules) -> None:
    """Refuse a fourth axis of which it is not known what it is."""
    if length > 1 and rules.fourth is None:
        raise Fault(
            f'it has a fourth axis, of length {length:,}. Say what it is, with fourth="channels" or '
            'fourth="time".'
        )


class Scan:
    """The grid is that of the first image, turned to the orientation that is asked for."""

    __slots__ = ("affine", "first", "parts", "shape", "times")

    def __init__(
        self, name: str, paths: Mapping[str, Sequence[str]], rules: Rules, plain: bool
    ) -> None:
        """With ``plain``, errors show the paths."""
        found = []
        for column in sorted(paths, key=lambda column: column in rules.labels):
            for number, path in enumerate(paths[column]):
                which = f", channel {number}" * (len(paths[column]) > 1)
                where = f"{name}, column {show(column)}{which}" + f" ({printable(path)})" * plain
                with blaming(where):
                    header = formats.header_of(path, rules.limit, column in rules.labels)
                    check_fourth(1 if header.channels else header.shape[3], rules)
                found.append((column, where, header))
        _, where, header = found[0]
        with blaming(where):
            if rules.frame is not None and not header.placed:
                raise Fault("it does not say how it lies in the patient. Leave out orientation=.")
        turn = Turn() if rules.frame is None else turn_to(header.affine, rules.frame)
        self.shape, self.affine = turn.shape(header.shape), turn.affine(header.affine, header.shape)
        self.first = ScanPart(*found[0], turn)
        self.parts = (self.first, *(self._aligned(*each, rules) for each in found[1:]))
        self.times = max(_times(part.header, rules) for part in self.parts)
        for part in self.parts:
            with blaming(part.where):
                if (times := _times(part.header, rules)) not in (1, self.times):
                    raise Fault(
                        f"it has {times:,} points in time, and another of the scan's files has "
                        f"{self.times:,}. Check that they belong together."
                    )

    def _aligned(self, column: str, where: str, header: Header, rules: Rules) -> ScanPart:
        first = self.first
        compared = rules.align and header.placed and first.header.placed
        turn = turn_to(header.affine, self.affine) if compared else first.turn
        other, remedy = f"column {show(first.column)}", "Check that they belong together"
        with blaming(where):
            if turn.shape(header.shape) != self.shape:
                shape = first.turn.back.shape(turn.shape(header.shape))
                raise Fault(
                    f"its shape is {shape}, and that of {other} is {first.header.shape[:3]}. "
                    f"{remedy}, or resample one to the other's grid."
                )
            apart = drift(self.affine, turn.affine(header.affine, header.shape), self.shape)
            if compared and not apart <= TOLERANCE:
                raise Fault(
                    f"its position differs from that of {other}, by up to {apart:,.2f} voxels. "
                    f"{remedy}. If only a header is wrong, and the arrays match, pass align=False."
                )
        return ScanPart(column, where, header, turn)

    def channels(self, column: str, rules: Rules) -> int:
        """How many channels a column has."""
        headers = [part.header for part in self.parts if part.column == column]
        return sum(header.shape[3] // _times(header, rules) for header in headers)

    def volume(self, column: str, rules: Rules) -> Volume:
        """Decode a column."""
        layers: list[Layer] = []
        labels = column in rules.labels
        for part in (part for part in self.parts if part.column == column):
            header = part.header
            with blaming(part.where):
                if any(Stamp.of(file.path) != file for file in header.files):
                    raise Fault("it has changed since ph.volumes() found it. Open the scans again.")
                voxels = five_axes(part.turn.array(header.voxels()), _times(header, rules) > 1)
                layers += Volume.of([(voxels, header.slope, header.intercept)], labels).layers
        return Volume(tuple(layers), labels)


def _times(header: Header, rules: Rules) -> int:
    return header.shape[3] if rules.fourth == "time" and not header.channels else 1
