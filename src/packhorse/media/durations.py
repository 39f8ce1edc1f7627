"""How long each row's sound is, from a manifest's durations where they can be trusted.

The decoder cuts a row to its duration, or refuses a file that is longer than rounding explains. So a
plan that is made from the durations holds, though few of the files are opened for it.
"""

from collections.abc import Callable
from numbers import Real

import numpy as np

from packhorse.errors import warn
from packhorse.media.audio import AudioDecoder
from packhorse.media.segments import ROUNDING
from packhorse.messages import show
from packhorse.sources.base import PASS_ROWS, Source
from packhorse.sources.columns import Column, UntypedNumbers, values_of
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
    if not cut:  # The decoder lets a whole number be off by a second.
        known &= seconds != np.round(seconds)
    if not _agree(decoder, source, rows[known], seconds[known]):
        return measure(rows)
    seconds = np.where(known, seconds, 0)
    spare = 0 if cut else _last_digit(seconds)
    lengths = np.round((seconds + spare) * rate).astype(np.int64)
    slack = round(2 * ROUNDING * rate)
    doubtful = ~known | matters(lengths - slack, lengths + slack)
    if doubtful.any():
        lengths[doubtful] = measure(rows[doubtful])
    return lengths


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


def _agree(decoder: AudioDecoder, source: Source, rows: Ints, seconds: Array) -> bool:
    """Return whether a few files from all over last as long as the table says, and warn if not."""
    if not len(rows):
        return True
    some = np.unique(np.linspace(0, len(rows) - 1, _CHECKED_ROWS).astype(np.int64))
    frames, rates = decoder.headers(source, rows[some]).T
    real = frames / np.maximum(rates, 1)
    # The decoder ends a segment with its file, if rounding to whole seconds explains that.
    slack = np.where(seconds[some] == np.round(seconds[some]), 1, ROUNDING)
    for at in np.flatnonzero((rates > 0) & (np.abs(real - seconds[some]) > slack))[:1].tolist():
        warn(
            f"{source.provenance.place(int(rows[some[at]]))}: the table gives it "
            f"{seconds[some[at]]:.6g} seconds, and {show(decoder.inputs[0])} lasts {real[at]:.6g}. So "
            "the header of every file is read instead. Mend the durations to save that time."
        )
        return False
    return True
