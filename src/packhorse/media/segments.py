"""Finding the part of a recording that a row of a manifest stands for."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.formats.files import as_files
from packhorse.messages import show
from packhorse.sources.base import Source
from packhorse.sources.columns import has_missing, values_of
from packhorse.sources.visit import Visit
from packhorse.util import checks

_WHOLE = "To read whole files, pass offset=None."
_STARTS = ("start", "begin", "onset")
_ENDS = ("end", "stop", "offset")
_ROWS = 4096
ROUNDING = 0.1
"""How many seconds rounding may have moved a time that is no whole number."""


@dataclass(frozen=True)
class SegmentColumns:
    """The names of the columns that give a row's segment in seconds, of which any may be None.

    Unless ``duration_cuts``, a duration may be just a note of the file's length.
    """

    offset: str | None
    duration: str | None
    end: str | None
    duration_cuts: bool

    def __repr__(self) -> str:
        """Write out the options. This text is part of stored cache keys, so it must not change."""
        times = f"offset={self.offset!r}, duration={self.duration!r}, end={self.end!r}"
        return f"Segments({times}, sure={self.duration_cuts!r})"

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for name in (self.offset, self.duration, self.end) if name is not None)

    @property
    def cuts(self) -> bool:
        """Whether a row may get less than its whole file."""
        return self.duration_cuts or self.offset is not None or self.end is not None

    def span(self, row: Mapping[str, Any], frames: int, rate: int) -> tuple[int, int]:
        """Return the first sample of a row's segment, and the one after its last.

        >>> SegmentColumns("at", "for", None, True).span({"at": 0.5, "for": 1}, frames=900, rate=100)
        (50, 150)
        """
        whole = frames / rate
        if self.offset is None and self.end is None:
            # A duration that is rounded, or in a smaller unit, leaves the file whole.
            stated = row[self.duration or ""]
            if not isinstance(stated, Real) or not 0 < float(stated) <= whole - _slack(stated):
                return 0, frames
            if not self.duration_cuts:
                raise DataError(
                    f"its {show(self.duration)} is {stated}, and its file lasts {whole:.6g} seconds. "
                    f"To read just so many seconds, pass duration={show(self.duration)}. {_WHOLE}"
                )
        offset, duration, end = (_seconds(row, n) for n in (self.offset, self.duration, self.end))
        start = round((offset or 0) * rate)
        stop = frames if end is None else round(end * rate)
        stop = start + round(duration * rate) if duration else stop
        if not start < min(stop, frames) or stop >= frames + _slack(duration or end or 0) * rate:
            raise DataError(
                f"its segment is from {start / rate:.6g} to {stop / rate:.6g} seconds, and its file "
                f"lasts {whole:.6g}. If the times are in another unit, make seconds of them in a "
                f".map(). {_WHOLE}"
            )
        return start, min(stop, frames)


def _slack(seconds: Any) -> float:
    """Return how far rounding may have moved a time."""
    return 1.0 if float(seconds).is_integer() else ROUNDING


def _seconds(row: Mapping[str, Any], name: str | None) -> float | None:
    if name is None or has_missing(value := row[name]):
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1e9:
        raise DataError(f"its {show(name)} must be some seconds, found {show(value)}. {_WHOLE}")
    return float(value)


def find_segment_columns(
    source: Source, column: str, offset: str | None, duration: str | None, end: str | None
) -> SegmentColumns | None:
    """Check the arguments of ``.audio()`` that name times, and settle "auto" by the columns' names."""
    names, duration_cuts = source.schema.names, duration != "auto"
    by_lowercase = {name.lower(): name for name in sorted(names)}
    if duration == "auto":
        duration = by_lowercase.get("duration") if offset and end is None else None
    if offset == "auto":
        # Beside an onset, an offset is where the sound ends.
        offset = None if "onset" in by_lowercase else by_lowercase.get("offset")
        if offset is None and "onset" not in by_lowercase:
            _check_times_kept(source)
        if offset is None or (duration is None and end is None):
            _check_other_times(source, column, offset)
    if duration is not None and end is not None:
        raise PipelineError("duration= and end= both say where a segment ends. Pass one of them.")
    found = SegmentColumns(offset, duration, end, duration_cuts)
    for name in found.columns:
        checks.has_column(name, names)
    return found if found.columns else None


def _check_times_kept(source: Source) -> None:
    """Refuse a manifest whose times have been left out, as each row would get its whole recording."""
    if (root := as_files(source.provenance.root)) is not None:
        names = root.format.column_names(root.files[0]) if root.columns else root.schema.names
        if {"offset", "duration"} <= set(map(str.lower, names)):
            raise PipelineError(
                f'{root.info.label} gives each row an "offset" and a "duration", and they have been '
                f"left out. Keep them until after .audio(), or name them there. {_WHOLE}"
            )


def _check_other_times(source: Source, column: str, offset: str | None) -> None:
    """Refuse times under other names, if rows share a file and so are likely to be parts of it.

    Clips that were cut already often keep the times that they had in their recording.
    """

    def named(words: tuple[str, ...], but: str | None) -> str | None:
        others = (name for name in source.schema.names if name != but)
        return next((n for n in others if _words(n).intersection(words)), None)

    start = offset or named(_STARTS, None) or named(("offset",), None)
    end = named(_ENDS, start)
    if start is None or (offset is not None and end is None):
        return
    starts: dict[str, float] = {}
    for at in range(0, min(len(source), _ROWS) if source.info.user_code else len(source), _ROWS):
        rows = np.arange(at, min(at + _ROWS, len(source)))
        found = source.read(rows, [column, start], Visit(0, 0, rows))
        paths, times = (values_of(name, found[name]) for name in (column, start))
        if not any(isinstance(path, str) for path in paths):  # Bytes are each row's own.
            return
        for row, path, time in zip(rows.tolist(), paths, times, strict=False):
            timed = isinstance(path, str) and isinstance(time, Real) and not has_missing(time)
            if timed and starts.setdefault(path, time) != time:
                ending = "" if end is None else f", end={show(end)}"
                raise DataError(
                    f"{source.provenance.place(row)}: an earlier row has the same file and another "
                    f"{show(start)}, so the rows may be segments. If the times are seconds, pass "
                    f"offset={show(start)}{ending}. {_WHOLE}"
                )


def _words(name: str) -> set[str]:
    return set(name.lower().replace("time", " ").replace("_", " ").replace("-", " ").split())
