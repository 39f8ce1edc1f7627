"""``ph.Intensity``, which brings the voxels of scans to a scale that a network can learn from."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, Literal, Self

import msgspec
import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.fitted.base import Fitted, rows_to_fit
from packhorse.loader.view import View
from packhorse.messages import printable, show
from packhorse.passes.scan_passes import measure_scans
from packhorse.scans.geometry import orientation_of
from packhorse.scans.intensity import (
    AIR,
    QUANTILES,
    ChannelScale,
    ScaleIntensity,
    survey_intensities,
)
from packhorse.scans.reader import ScanReader
from packhorse.sources.base import Source
from packhorse.sources.operators import operators
from packhorse.sources.steps import Derived
from packhorse.util import checks
from packhorse.util.arrays import Array

_MOSTLY_ZERO = 0.25
"""Scans with a larger share of zeros have had their background removed, as stripped brains have."""


class _SavedIntensity(msgspec.Struct):
    columns: dict[str, list[ChannelScale]]
    spacing: tuple[float, float, float] | None
    orientation: str | None = None


class Intensity(Fitted):
    """Scales the images of whole scans, each channel by itself.

    Make one with `fit`, `window` or `per_scan`, and pass it to `.apply()` before `slices` or
    `patches`. The results are rounded to 16 bits, so that `.cache()` holds them exactly in half the
    room.

    `save` keeps it with the `spacing` that it was fitted at. It refuses scans that have not been
    brought to that spacing, unless you gave them another in numbers.

    Example:
        >>> import numpy as np, packhorse as ph
        >>> scans = ph.volumes([np.array([[[-1000, 40, 900]]])], load=np.asarray)
        >>> scans.apply(Intensity.window(-160, 240))[0]["image"].tolist()
        [[[[0.0, 0.5, 1.0]]]]
    """

    format = "packhorse-intensity"
    saved = _SavedIntensity

    def __init__(
        self,
        columns: Mapping[str, Sequence[ChannelScale]],
        spacing: tuple[float, float, float] | None = None,
        orientation: str | None = None,
    ) -> None:
        known = isinstance(columns, Mapping) and columns and all(columns.values())
        if not known or not all(_is_sound(one) for each in columns.values() for one in each):
            raise PipelineError(
                "An Intensity needs finite numbers for each channel. Make one with "
                "Intensity.fit(scans), Intensity.window(low, high) or Intensity.per_scan()."
            )
        self._scales = {name: tuple(each) for name, each in columns.items()}
        self.spacing = spacing
        """The spacing of the scans that it was fitted on, if they were resampled to one."""
        self.orientation = orientation
        """Where their axes pointed, such as "RAS", if they were brought to one grid and all agreed."""

    @classmethod
    def fit(
        cls,
        data: View,
        columns: str | Iterable[str] | None = None,
        *,
        method: Literal["auto", "ct", "scan"] | Sequence[str] = "auto",
    ) -> Self:
        """Measure the training scans, to find a scale for each channel.

        Args:
            data: The training scans.
            columns: The columns of images. The default is all.
            method: `"ct"` clips to the 0.5th and 99.5th percentiles of the labelled voxels, and
                standardizes by their mean and deviation, as nnU-Net does. Each scan counts alike.
                Without masks, it goes by the voxels that are not air. `"scan"` is `per_scan`, with
                `nonzero` if most scans are over a quarter zeros. `"auto"` takes a channel for CT if
                every scan has values below -500 in it, and uses `"scan"` if none has. It refuses a
                channel on which the scans disagree. A list has a method for each channel.
        """
        reader = ScanReader(rows_to_fit(data, "Intensity.fit()"), "Intensity.fit()")
        names = reader.images if columns is None else checks.names("columns", columns)
        for name in names or ["image"]:
            checks.has_column(name, reader.images)
        methods = [method] if isinstance(method, str) else list(method)
        for each in methods:
            checks.one_of("method", each, ("auto", "ct", "scan"))
        survey = partial(survey_intensities, reader, names)
        found = measure_scans(reader.source, "Measuring the intensities of", survey, names)
        for row in np.flatnonzero([len(each) != len(found[0]) for each in found])[:1]:
            raise DataError(
                f"{reader.name(row)} has other channels than the first scan. Give every scan the "
                "same modalities."
            )
        channels = np.reshape(found, (len(found), -1, 6 + QUANTILES)).swapaxes(0, 1)
        if len(methods) not in (1, len(channels)):
            raise PipelineError(
                f"method must be one, or one for each of the {len(channels):,} channels; found "
                f"{show(method)}."
            )
        scales: dict[str, list[ChannelScale]] = {name: [] for name in names}
        for number, facts in enumerate(channels):
            scales[names[int(facts[0, 0])]].append(_scale(facts, methods[number % len(methods)]))
        scans, letters = reader.scans, set(_orientations(reader).values())
        agreed = len(letters) == 1 and (scans.spacing or scans.options.orientation is not None)
        return cls(scales, scans.spacing, letters.pop() if agreed else None)

    @classmethod
    def window(cls, low: float, high: float, columns: str | Iterable[str] = "image") -> Self:
        """Clip to a range of values, and scale that range from 0 to 1.

        Args:
            low: The value that becomes 0, in real units such as Hounsfield's.
            high: The value that becomes 1.
            columns: The columns of images.
        """
        if not (isinstance(low, Real) and isinstance(high, Real) and low < high):
            raise PipelineError(
                "A window is its lowest and its highest value, such as Intensity.window(-160, 240); "
                f"found {show(low)} and {show(high)}."
            )
        scale = ChannelScale("window", float(low), float(high), float(low), float(high - low))
        return cls(dict.fromkeys(checks.names("columns", columns), (scale,)))

    @classmethod
    def per_scan(cls, columns: str | Iterable[str] = "image", *, nonzero: bool = False) -> Self:
        """Standardize each scan by its own mean and deviation, as MRI needs.

        Args:
            columns: The columns of images.
            nonzero: Take zeros for background, so that they do not count and stay 0.
        """
        scale = ChannelScale("scan", nonzero=bool(nonzero))
        return cls(dict.fromkeys(checks.names("columns", columns), (scale,)))

    def __repr__(self) -> str:
        said = (f"{show(name)}: {', then '.join(map(str, s))}" for name, s in self._scales.items())
        return f"<Intensity of {printable('; '.join(said))}>"

    def _applied(self, source: Source) -> Source:
        reader = ScanReader(source, "An Intensity")
        for name in self._scales:
            checks.has_column(name, reader.images)
        scans = reader.scans
        remedy = (
            "Open them with ph.volumes(..., spacing=intensity.spacing, "
            "orientation=intensity.orientation)."
        )
        if self.spacing and scans.spacing != self.spacing and not scans.spacing_given:
            raise PipelineError(
                f"The Intensity was fitted on scans with a spacing of {self.spacing}, and these have "
                f"{scans.spacing or 'those of their files'}. {remedy}"
            )
        for row, letters in _orientations(reader).items() if self.orientation else ():
            if letters != self.orientation and scans.options.orientation is None:
                raise PipelineError(
                    f"{reader.name(row)}: its axes are {letters}, and the Intensity was fitted on "
                    f"scans whose axes are {self.orientation}. {remedy}"
                )
        raw = {name for name, each in self._scales.items() if any(s.method == "ct" for s in each)}
        for step in (getattr(each, "step", None) for each in operators(source)):
            if isinstance(step, ScaleIntensity) and not raw.isdisjoint(step.inputs):
                raise PipelineError(
                    "These scans have been scaled already, and this Intensity is for Hounsfield "
                    "units. Apply it once, before any .cache()."
                )
        return Derived(
            source, ScaleIntensity((*self._scales,), (*self._scales.values(),), scans.timed)
        )

    def _fields(self) -> dict[str, Any]:
        columns = msgspec.to_builtins(self._scales)
        return {"columns": columns, "spacing": self.spacing, "orientation": self.orientation}

    @classmethod
    def _from_fields(cls, fields: _SavedIntensity) -> Self:
        return cls(fields.columns, fields.spacing, fields.orientation)


def _orientations(reader: ScanReader) -> dict[int, str]:
    """Return where the axes point for each row whose scan says so."""
    scans, numbers = reader.scans, enumerate(reader.numbers.tolist())
    return {row: orientation_of(scans.affines[n]) for row, n in numbers if scans.is_oriented(n)}


def _is_sound(scale: object) -> bool:
    if not isinstance(scale, ChannelScale):
        return False
    total = scale.low + scale.high + scale.mean + scale.std
    return math.isfinite(total) and scale.low <= scale.high and scale.std > 0


def _scale(facts: Array, method: str) -> ChannelScale:
    """Decide a channel's scale from what ``survey_intensities`` has found in each scan."""
    with_air = int((facts[:, 1] < AIR).sum())
    if method == "auto" and 0 < with_air < len(facts):
        raise DataError(
            f"{with_air:,} of the {len(facts):,} scans have values below {AIR:g}, as CT has in air, "
            'and the others have none. Pass method="ct" if they are CT, or else method="scan".'
        )
    if method == "scan" or (method == "auto" and not with_air):
        return ChannelScale("scan", nonzero=bool(np.median(facts[:, 2]) > _MOSTLY_ZERO))
    if not len(facts := facts[facts[:, 3] > 0]):
        raise DataError(
            "No scan has a labelled voxel, so there is no foreground to measure. Check the masks, "
            "or use Intensity.window(low, high)."
        )
    low, high = np.percentile(facts[:, 6:], [0.5, 99.5]).tolist()
    if low == high:
        raise DataError(
            f"The labelled voxels all have the value {low:g}, so clipping to them would leave no "
            "image. Use Intensity.window(low, high)."
        )
    std = math.sqrt(facts[:, 5].mean() + facts[:, 4].var())
    return ChannelScale("ct", low, high, float(facts[:, 4].mean()), std)
