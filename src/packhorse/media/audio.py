"""Decoding sound to float32 at one rate, with lengths that are known from the files' headers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from packhorse import limits
from packhorse.errors import DataError, require
from packhorse.media.decoder import Decoder, MediaItem
from packhorse.media.recording import Recording, open_recording
from packhorse.media.segments import SegmentColumns
from packhorse.sources.base import Source
from packhorse.sources.columns import Column, RaggedValues
from packhorse.sources.schema import Field, Role
from packhorse.sources.steps import Derived
from packhorse.sources.visit import Visit
from packhorse.util.arrays import Array, Ints
from packhorse.util.background import thread_map
from packhorse.util.progress import Progress

if TYPE_CHECKING:
    from packhorse.store.metadata import DatasetMetadata

_CHECKED_ROWS = 1000
_FILTER_REACH = 512
"""How far soxr's filter reaches, with room to spare, in samples of the lower of its two rates."""

WINDOW = "packhorse.window"
"""The key under which a row may ask for only a stretch of its samples, as they are once resampled."""


@dataclass(frozen=True)
class AudioDecoder(Decoder):
    """The step that decodes a column of sound files, or segments of them, to samples at ``rate``.

    Without ``resample``, a file at another rate is an error.
    """

    rate: int
    resample: bool
    mono: bool
    segments: SegmentColumns | None = field(default=None, kw_only=True)

    noun = "sound"

    @property
    def consulted(self) -> tuple[str, ...]:
        return () if self.segments is None else self.segments.columns

    def output(self, given: Field) -> Field:
        return Field(given.name, Role.SOUND, np.dtype(np.float32), 1 if self.mono else 2)

    def options(self) -> dict[str, Any]:
        cut = {"segments": self.segments} if self.segments and self.segments.cuts else {}
        return {"rate": self.rate, "resample": self.resample, "mono": self.mono, **cut}

    def describe(self) -> str:
        return "decoded as sound"

    def measurer(self, source: Source) -> Callable[[Ints], Ints]:
        return partial(self._lengths, source)

    def span(self, sound: Recording, row: Mapping[str, Any]) -> tuple[int, int]:
        """Return where a row's samples begin and end in its file."""
        if self.segments is None:
            return 0, sound.frames
        return self.segments.span(row, sound.frames, sound.file.samplerate)

    def decode(self, stream: IO[bytes], row: Mapping[str, Any]) -> Array:
        with open_recording(stream) as sound:
            self._check_rate(rate := sound.file.samplerate)
            start, stop = self.span(sound, row)
            first, last = row.get(WINDOW, (0, self._length(stop - start, rate)))
            length = last - first
            if WINDOW in row:
                start, stop, first = self._around(first, last, start, stop, rate)
            frames, limit = stop - start, limits.AUDIO_SAMPLES
            if max(frames, self._length(frames, rate)) * sound.file.channels > limit.value:
                raise ValueError(
                    f"a row may have at most {limit} samples, so cut it up or set {limit.variable}"
                )
            samples = sound.read(start, stop)
        if self.mono:
            samples = samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1)
        if rate != self.rate:
            samples = require("soxr", "Resampling").resample(samples, rate, self.rate)
        samples = samples[first:]
        if len(samples) < length:
            return np.pad(samples, [(0, length - len(samples)), (0, 0)][: samples.ndim])
        return samples[:length]

    def _around(self, first: int, last: int, start: int, stop: int, rate: int) -> tuple[int, ...]:
        """Return the frames to decode for a window, and where it begins in what is made of them.

        They reach beyond it, and begin where the two rates have a sample at the same time. So the
        window is resampled as it would be within the whole.
        """
        if last > self._length(stop - start, rate):
            raise ValueError("it is shorter than when its windows were planned")
        common = math.gcd(rate, self.rate)
        theirs, ours = rate // common, self.rate // common
        reach = 0 if rate == self.rate else _FILTER_REACH * -(-self.rate // rate)
        before, after = max(0, first - reach) // ours, -(-(last + reach) // ours)
        return start + before * theirs, min(stop, start + after * theirs), first - before * ours

    def _length(self, frames: Any, rate: Any) -> Any:
        """Return the number of samples after resampling, rounded to the nearest."""
        return (2 * frames * self.rate + rate) // (2 * rate)

    def _check_rate(self, rate: int) -> None:
        if rate != self.rate and not self.resample:
            raise DataError(
                f"its rate is {rate:,} Hz, and that of the first file is {self.rate:,}. Pass "
                f"rate={self.rate} to resample them all."
            )

    def to_column(self, values: list[Any]) -> Column:
        return RaggedValues(values)

    def about(self, about: "DatasetMetadata") -> "DatasetMetadata":
        return about.changed(rates=about.rates | {self.inputs[0]: self.rate})

    def size(self) -> int:
        return 1 << 20

    def headers(self, source: Source, rows: Ints) -> Ints:
        """Read the frames and the rate of each row. A file that can't be read has 0 of both."""
        require("soundfile", "Audio")
        found: list[tuple[int, int]] = []
        with Progress(f"Reading the headers of {source.info.label}") as progress:
            for items in self.items(source, rows):
                found += thread_map(self._header, items, len(items))
                progress.update(len(found) / len(rows))
        return np.array(found, np.int64).reshape(-1, 2)

    def _header(self, item: MediaItem) -> tuple[int, int]:
        try:
            with self.open_item(item[0]) as stream, open_recording(stream) as sound:
                start, stop = self.span(sound, item[1])
                return stop - start, sound.file.samplerate
        except (OSError, TypeError, ValueError, RuntimeError, DataError):
            return 0, 0

    def _lengths(self, source: Source, rows: Ints) -> Ints:
        return self.whole_lengths(source, rows, limits.AUDIO_SAMPLES.value)

    def whole_lengths(self, source: Source, rows: Ints, most: int = 2**38) -> Ints:
        """Return each row's samples by its header, which may claim at ``most`` so many frames."""
        frames, rates = self.headers(source, rows).T
        self._check_rates(source, rows, rates)
        frames = np.minimum(frames, most)
        return np.asarray(self._length(frames, np.maximum(rates, 1)))

    def _check_rates(self, source: Source, rows: Ints, rates: Ints) -> None:
        for row in np.flatnonzero((rates != self.rate) & (rates > 0))[:1].tolist():
            try:
                self._check_rate(int(rates[row]))
            except DataError as error:
                raise DataError(f"{source.provenance.place(int(rows[row]))}: {error}") from None


def audio_step(source: Source, probe: AudioDecoder, rate: int | None) -> AudioDecoder:
    """Return ``probe`` set to a rate, or to the files' own, which is checked now on a sample."""
    if rate is not None:
        return replace(probe, rate=rate)
    rows = np.arange(0, len(source), max(1, len(source) // _CHECKED_ROWS))
    rates = probe.headers(source, rows)[:, 1]
    if len(rows) and not rates.any():  # Decoding says what is wrong.
        Derived(source, probe).read(rows[:1], probe.inputs, Visit(0, 0, rows[:1]))
    step = replace(probe, rate=int(next(iter(rates[rates > 0]), 1)), resample=False)
    step._check_rates(source, rows, rates)
    return step
