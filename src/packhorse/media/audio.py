"""Sound: float32 at one rate, with lengths that are known from the headers."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from packhorse import limits
from packhorse.arrays import Array, Ints
from packhorse.columns import Column, Uneven, Visit
from packhorse.errors import DataError, require
from packhorse.media.decoder import Decoder
from packhorse.messages import count
from packhorse.progress import Progress
from packhorse.sources.base import Source
from packhorse.sources.derived import Derived

if TYPE_CHECKING:
    from packhorse.store.manifest import About

_CHECKED_ROWS = 1000
_THREADS = 8


@dataclass(frozen=True)
class Audio(Decoder):
    """Without ``resample``, a file at another rate is an error."""

    rate: int
    resample: bool
    mono: bool

    noun = "sound"

    def decode(self, stream: IO[bytes]) -> Array:
        with require("soundfile", "Audio").SoundFile(stream) as file:
            rate, frames = file.samplerate, file.frames
            self._check_rate(rate)
            limit = limits.AUDIO_SAMPLES
            if max(frames, self._length(frames, rate)) * file.channels > limit.value:
                raise ValueError(
                    f"a row may have at most {limit} samples, so cut it up or set {limit.variable}"
                )
            _check_whole(file)
            samples: Array = file.read(dtype="float32", always_2d=True)
        if len(samples) < frames - rate // 4:  # An MP3's header is right only to a frame or so.
            raise ValueError(f"it ends after {len(samples):,} of {count(frames, 'sample')}")
        if self.mono:
            samples = samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1)
        if rate != self.rate:
            samples = require("soxr", "Resampling").resample(samples, rate, self.rate)
        length = self._length(frames, rate)
        if len(samples) < length:
            return np.pad(samples, [(0, length - len(samples)), (0, 0)][: samples.ndim])
        return samples[:length]

    def _length(self, frames: Any, rate: Any) -> Any:
        return (2 * frames * self.rate + rate) // (2 * rate)

    def _check_rate(self, rate: int) -> None:
        if rate != self.rate and not self.resample:
            raise DataError(
                f"its rate is {rate:,} Hz, and that of the first file is {self.rate:,}. Pass "
                f"rate={self.rate} to resample them all."
            )

    def gathered(self, values: list[Any]) -> Column:
        return Uneven(values)

    def about(self, about: "About") -> "About":
        return about.changed(rates=about.rates | {self.inputs[0]: self.rate})

    def size(self) -> int:
        return 1 << 20

    def headers(self, source: Source, rows: Ints) -> Ints:
        """The frames and the rate of each row. A file that can't be read has 0 of both."""
        require("soundfile", "Audio")
        found: list[tuple[int, int]] = []
        with (
            Progress(f"Reading the headers of {source.label}") as progress,
            ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool,
        ):
            for items in self.items(source, rows):
                found += pool.map(partial(_header, self), items)
                progress.update(len(found) / len(rows))
        return np.array(found, np.int64).reshape(-1, 2)

    def lengths(self, source: Source, rows: Ints) -> Ints:
        frames, rates = self.headers(source, rows).T
        self._check_rates(source, rows, rates)
        frames = np.minimum(frames, limits.AUDIO_SAMPLES.value)
        return np.asarray(self._length(frames, np.maximum(rates, 1)))

    def _check_rates(self, source: Source, rows: Ints, rates: Ints) -> None:
        for row in np.flatnonzero((rates != self.rate) & (rates > 0))[:1].tolist():
            try:
                self._check_rate(int(rates[row]))
            except DataError as error:
                raise DataError(f"{source.place(int(rows[row]))}: {error}") from None


def audio_step(source: Source, probe: Audio, rate: int | None) -> Audio:
    """The step for a rate, or for the files' own. That is checked now on a sample of them."""
    if rate is not None:
        return replace(probe, rate=rate)
    rows = np.arange(0, len(source), max(1, len(source) // _CHECKED_ROWS))
    rates = probe.headers(source, rows)[:, 1]
    if len(rows) and not rates.any():  # Decoding says what is wrong.
        Derived(source, probe).read(rows[:1], probe.inputs, Visit(0, 0, rows[:1]))
    step = replace(probe, rate=int(next(iter(rates[rates > 0]), 1)), resample=False)
    step._check_rates(source, rows, rates)
    return step


def _header(step: Audio, item: Any) -> tuple[int, int]:
    import soundfile

    try:
        with step.opened(item) as stream, soundfile.SoundFile(stream) as file:
            return file.frames, file.samplerate
    except (OSError, TypeError, ValueError, RuntimeError):
        return 0, 0


def _check_whole(file: Any) -> None:
    """libsndfile reads what there is of a WAV that was cut short, and only notes it in its log."""
    for line in file.extra_info.splitlines():
        if line.startswith("data :") and "should be" in line:
            claimed = int(line.split()[2])
            if 0 < claimed < 0x7FFF0000:  # Recorders that can't seek write 0, or the largest size.
                raise ValueError("it is shorter than its header says")
