"""How long each row's sound is, from a manifest's durations where they can be trusted.

The decoder refuses a file that is longer than rounding explains, and ``AsPlanned`` one that is
shorter. So a plan that is made from the durations holds, though few of the files are opened for it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np

from packhorse.errors import DataError, warn
from packhorse.media.audio import AudioDecoder
from packhorse.media.segments import ROUNDING
from packhorse.messages import show
from packhorse.sources.base import PASS_ROWS, Source
from packhorse.sources.columns import Column, Columns, UntypedNumbers, values_of
from packhorse.sources.schema import Field
from packhorse.sources.steps import Step, StepRows
from packhorse.sources.visit import Visit
from packhorse.util.arrays import Array, Ints

_CHECKED_ROWS = 32


def planned_lengths(
    decoder: AudioDecoder, source: Source, rows: Ints, matters: Callable[[Ints, Ints], Array]
) -> Ints:
    """Return the samples in some rows of the source beneath a decoder, with room for rounding.

    ``matters`` is given the least and the most that each row may have, and says which to measure.
    A file that is measured and can't be read has 0.
    """
    measure, rate = decoder.measurer(source), decoder.rate
    seconds, cut = _stated(decoder, source, rows)
    known = (seconds > 0) & (seconds < 1e9)
    seconds = np.where(known, seconds, 0)

    def is_wrong(some: Ints, samples: Ints) -> bool:
        """Return whether a row that was measured belies its duration, and warn of the first."""
        stated, real = seconds[some], samples / rate
        slack = np.where(stated == np.round(stated), 1, ROUNDING)
        wrong = np.flatnonzero((stated > 0) & (real > 0) & (np.abs(real - stated) > slack))
        for at in wrong[:1].tolist():
            warn(
                f"{source.provenance.place(int(rows[some[at]]))}: the table gives it {stated[at]:.6g} "
                f"seconds, and {show(decoder.inputs[0])} lasts {real[at]:.6g}. The files' headers "
                "are used instead. Mend the durations, or pass duration=None to .audio()."
            )
        return len(wrong) > 0

    spread = np.flatnonzero(known)[:: -(-int(known.sum()) // _CHECKED_ROWS) or 1]
    if len(spread) and is_wrong(spread, measure(rows[spread])):
        return measure(rows)
    if not cut:  # The decoder lets a whole number be off by a second.
        known &= seconds != np.round(seconds)
    spare = 0 if cut else _last_digit(seconds)
    lengths = np.round((seconds + spare) * rate).astype(np.int64)
    slack = round(2 * ROUNDING * rate)
    doubtful = np.flatnonzero(~known | matters(lengths - slack, lengths + slack))
    if len(doubtful):
        lengths[doubtful] = measure(rows[doubtful])
        is_wrong(doubtful, lengths[doubtful])
    return lengths


@dataclass(frozen=True, eq=False)
class AsPlanned(Step):
    """Refuses sound that is shorter than was ``planned``, by more than rounding explains.

    Its file may have been cut short, or be another row's, so that its transcript is not what is said.
    """

    inputs: tuple[str]
    planned: Ints
    rate: int

    decodes = True

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        planned = self.planned[rows.numbers] / self.rate
        real = np.fromiter(map(len, values_of("", columns[self.inputs[0]])), float) / self.rate
        slack = np.where(planned == np.round(planned), 1, 2 * ROUNDING)
        for at in np.flatnonzero(planned - real > slack)[:1].tolist():
            raise DataError(
                f"{rows.place(at)}: the table gives it about {planned[at]:.1f} seconds, and its sound "
                f"lasts {real[at]:.6g}. Mend the row, or pass duration=None to .audio() to go by the "
                "files' headers."
            )
        return columns

    def output(self, given: Field) -> Field:
        return given

    def key(self, source: Source) -> object:
        return "as planned"

    def describe(self) -> str:
        return ""


def _stated(decoder: AudioDecoder, source: Source, rows: Ints) -> tuple[Array, bool]:
    """Return the seconds that the table gives each row, or NaN, and whether rows are cut to them."""
    names = decoder.segments
    if names is None or (names.duration is None and names.end is None):
        return np.full(len(rows), np.nan), False
    pieces = [np.empty(0)]
    for start in range(0, len(rows), PASS_ROWS):
        some = rows[start : start + PASS_ROWS]
        found = source.read(some, names.columns, Visit(0, 0, some))
        seconds = _floats(found[names.duration or names.end or ""])
        if names.end is not None and names.offset is not None:
            seconds = seconds - np.nan_to_num(_floats(found[names.offset]))
        pieces.append(seconds)
    return np.concatenate(pieces), names.offset is not None or names.end is not None


def _floats(column: Column) -> Array:
    numbers = column.numbers if isinstance(column, UntypedNumbers) else column
    if isinstance(numbers, np.ndarray) and numbers.ndim == 1 and numbers.dtype.kind in "iuf":
        return numbers.astype(np.float64)
    return np.array([v if isinstance(v, Real) else np.nan for v in values_of("", column)], float)


def _last_digit(seconds: Array) -> float:
    """Return the unit that some times were rounded to, or 0 if they have many digits."""
    units = (0.1, 0.01, 0.001)
    return next((u for u in units if np.allclose(np.round(seconds / u) * u, seconds, 0, 1e-5)), 0)
