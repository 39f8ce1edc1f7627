"""Bringing the intensities of scans to one scale, and measuring what that scale should be."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec
import numpy as np

from packhorse.errors import DataError
from packhorse.messages import count, show
from packhorse.scans.reader import ScanReader
from packhorse.scans.volume import Volume, VolumeChannel, round_to_16_bits
from packhorse.sources.base import Source
from packhorse.sources.columns import Columns
from packhorse.sources.schema import Field
from packhorse.sources.steps import Step, StepRows
from packhorse.sources.visit import Visit
from packhorse.util.arrays import Array, read_only

AIR = -500.0
"""In Hounsfield units, only air and lung lie below this."""
QUANTILES = 2000
"""How many evenly spaced quantiles stand for the foreground of one scan."""
_COARSEST_STEP = 2**-9
"""Values are rounded to 16 bits unless an outlier would make the steps coarser than this."""


class ChannelScale(msgspec.Struct, frozen=True):
    """What is done to one channel. Its fields are stored format.

    It is clipped from ``low`` to ``high``, and becomes ``(value - mean) / std``. With the method
    "scan" those two are each scan's own. With ``nonzero``, zeros are then background: they do not
    count, and stay 0.
    """

    method: Literal["ct", "window", "scan"]
    low: float = 0.0
    high: float = 0.0
    mean: float = 0.0
    std: float = 1.0
    nonzero: bool = False

    def apply(self, values: Array) -> None:
        """Scale the float32 values of one scan in place."""
        mean, std = self.mean, self.std
        counted = values != 0 if self.nonzero else None
        if self.method == "scan":
            own = values if counted is None else values[counted]
            mean = float(own.mean(dtype=np.float64)) if own.size else 0.0
            std = float(own.std(dtype=np.float64)) if own.size else 0.0
        else:
            values.clip(self.low, self.high, out=values)
        values -= mean
        values /= std or 1.0
        if counted is not None:
            values *= counted
        round_to_16_bits(values, _COARSEST_STEP)

    def __str__(self) -> str:
        if self.method == "scan":
            return "each scan standardized" + " where it is not 0" * self.nonzero
        clipped = f"clipped from {self.low:g} to {self.high:g}"
        if self.method == "window":
            return f"{clipped} and scaled from 0 to 1"
        return f"CT {clipped} and standardized by {self.mean:g} and {self.std:g}"


@dataclass(frozen=True)
class ScaleIntensity(Step):
    """Scale the channels of whole scans. A column with one scale has it for all its channels."""

    inputs: tuple[str, ...]
    scales: tuple[tuple[ChannelScale, ...], ...]
    timed: bool

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        found: Columns = {}
        for name, scales in zip(self.inputs, self.scales, strict=True):
            found[name] = [
                self._scaled(value, scales, f"{rows.place(at)}, column {show(name)}")
                for at, value in enumerate(columns[name])  # type: ignore[arg-type]
            ]
        return found

    def _scaled(self, value: Any, scales: tuple[ChannelScale, ...], where: str) -> Any:
        if type(value) is Volume:
            channels = [each.real() for each in value.channels]
        else:
            value = np.array(np.asarray(value), np.float32)
            axis = 1 if self.timed else 0
            channels = list(np.moveaxis(value, axis, 0)) if value.ndim == 4 + axis else [value]
        if len(scales) not in (1, len(channels)):
            raise DataError(
                f"{where}: it has {count(len(channels), 'channel')}, and the Intensity was made for "
                f"{len(scales):,}. Give the scans the modalities that it was fitted on."
            )
        for number, channel in enumerate(channels):
            check_finite(channel, where)
            scales[number % len(scales)].apply(channel)
        if type(value) is not Volume:
            return value
        return Volume(tuple(VolumeChannel(read_only(each)) for each in channels), False)

    def output(self, given: Field) -> Field:
        return given if given.dtype is None else replace(given, dtype=np.dtype(np.float32))

    def key(self, source: Source) -> object:
        return "intensity", self.inputs, msgspec.to_builtins(self.scales)

    def describe(self) -> str:
        return "brought to one scale of intensity"


def check_finite(values: Array, where: str) -> None:
    """Refuse voxels that are NaN or infinite, of which one would spoil a whole scan."""
    if not np.isfinite([values.min(), values.max()]).all():
        raise DataError(
            f"{where}: some voxels are NaN or infinite. Replace them first, as in "
            '.map(np.nan_to_num, column="image").'
        )


def survey_intensities(reader: ScanReader, names: list[str], row: int, visit: Visit) -> Array:
    """Describe each channel of some columns of a scan, end to end, by ``6 + QUANTILES`` numbers.

    They are the column's place in ``names``; the channel's lowest value; its share of zeros; and the
    size, mean, variance and quantiles of its foreground. That is what has a label above 0, or without
    masks what is not air.
    """
    volumes = reader.open(row, visit)[0]
    masks = [name for name, volume in volumes.items() if volume.is_mask]
    marked = reader.foreground(row, volumes, masks) if masks else None
    found = []
    for number, name in enumerate(names):
        for channel in volumes[name].channels:
            check_finite(values := channel.real(), f"{reader.name(row)}, column {show(name)}")
            inside = values[values > AIR] if marked is None else values.T[marked.T].ravel()
            facts = np.zeros(6 + QUANTILES)
            facts[:4] = number, values.min(), np.mean(values == 0), inside.size
            if inside.size:
                inside.sort()
                facts[4:6] = inside.mean(dtype=np.float64), inside.var(dtype=np.float64)
                facts[6:] = inside[(2 * np.arange(QUANTILES) + 1) * inside.size // (2 * QUANTILES)]
            found.append(facts)
    return np.concatenate(found)
