"""Refusing subsets that divide data as a split would, but leave tokens or scans on both sides.

One subset alone leaks nothing. So the latest few of each cut are remembered, and are looked at only
when they are as many rows as the data that they were taken from.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import combinations

import numpy as np

from packhorse.errors import PipelineError
from packhorse.passes import column_passes
from packhorse.pipeline import Pipeline
from packhorse.sources.base import PASS_ROWS, Source
from packhorse.sources.operators import before_operators
from packhorse.sources.provenance import Index, pick
from packhorse.sources.windows import WindowShape, windows_under
from packhorse.util.arrays import Ints

_MOST_PARTS = 3


@dataclass(frozen=True)
class _Subset:
    """A subset that was taken: by which call, its size, and the indexes that lead to its rows."""

    call: str
    size: int
    numbering: tuple[Index, ...]

    def numbers(self, start: int, stop: int) -> Ints:
        rows = np.arange(start, min(stop, self.size))
        return reduce(lambda rows, index: pick(index, rows), self.numbering, rows)


_latest: "weakref.WeakKeyDictionary[Source, list[_Subset]]" = weakref.WeakKeyDictionary()
_stream_cuts: "weakref.WeakKeyDictionary[Source, set[tuple[str, int]]]" = (
    weakref.WeakKeyDictionary()
)


def may_leak(source: Source) -> bool:
    """Return whether two rows of a source may share tokens or a scan."""
    return _reach(before_operators(source)) is not None


def check_subset(call: str, whole: Source, subset: Source, rest: Source | None = None) -> None:
    """Refuse a subset that leaks into the ``rest``, or into earlier ones that it completes."""
    cut = before_operators(whole)
    if not 0 < len(subset) < len(whole) or (reach := _reach(cut)) is None:
        return
    latest, earlier = _Subset(call, len(subset), subset.provenance.numbering), _latest.get(cut, [])
    others = [earlier[-number:] for number in range(1, len(earlier) + 1)]
    if rest is not None:
        others = [[_Subset("take()", len(rest), rest.provenance.numbering)]]
    for some in others:
        parts = sorted([*some, latest], key=lambda part: part.size)
        divided = rest is not None or sum(part.size for part in parts) == len(whole)
        if divided and _has_leak(parts, _places(cut), reach):
            if (cut.info.about.rates or cut.info.about.speech) and cut.blocks.opener is None:
                raise PipelineError(
                    f"The rows of this .{call} share recordings with those of a .{some[0].call} of "
                    "the other rows. A model would be tested on what it has learned. Use .split(), "
                    "which keeps them apart, or choose the recordings before .audio_windows()."
                )
            raise _leak_error(call, some[0].call, windows_under(cut) is not None)
    _latest[cut] = [*earlier, latest][1 - _MOST_PARTS :]


def check_stream_cut(pipeline: Pipeline, name: str, n: int) -> None:
    """Refuse a stream's ``take`` or ``skip`` that may leak into the other, without reading rows."""
    shape, shuffled = pipeline.windows, pipeline.order.shuffled
    if shape is None:
        leaks = shuffled and pipeline.source.info.about.group is not None
    else:
        leaks = _overlap(shape) is not None
    if not leaks or not n:
        return
    other = "take" if name == "skip" else "skip"
    made = _stream_cuts.setdefault(before_operators(pipeline.source), set())
    if (other, n) in made or (name == "skip" and shuffled):
        raise _leak_error(f"{name}()", f"{other}()", shape is not None, streamed=True)
    made.add((name, n))


def _overlap(shape: WindowShape) -> int | None:
    """Return how many targets a window has, if the next one has some of them."""
    targets = shape.length - shape.labels
    return targets if shape.stride < targets else None


def _reach(cut: Source) -> int | None:
    """Return how far apart two rows' places must be for them to share nothing, or None if all are."""
    if (windows := windows_under(cut)) is not None:
        return _overlap(windows.shape)
    return 1 if cut.blocks.opener is not None or cut.info.about.group is not None else None


def _places(cut: Source) -> Callable[[Ints], Ints]:
    """Return a function for each row's place: its scan, or its first token (documents have gaps)."""
    if (windows := windows_under(cut)) is not None:
        return windows.first_tokens
    if (opener := cut.blocks.opener) is not None:
        return opener.blocks_of
    return column_passes.classes_of(cut, "group", cut.info.about.group)[0].__getitem__


def _has_leak(parts: list[_Subset], places: Callable[[Ints], Ints], reach: int) -> bool:
    """Return whether disjoint parts have rows within reach. The largest is never held whole."""
    for small, large in combinations(parts, 2):
        ours = np.sort(small.numbers(0, small.size))
        spots = np.sort(places(ours))
        for start in range(0, large.size, PASS_ROWS):
            theirs = large.numbers(start, start + PASS_ROWS)
            if _any_near(ours, theirs, 1):
                return False
            if _any_near(spots, places(theirs), reach):
                return True
    return False


def _any_near(ascending: Ints, others: Ints, reach: int) -> bool:
    first = ascending.searchsorted(others - reach, "right")
    return bool((first < ascending.searchsorted(others + reach)).any())


def _leak_error(call: str, other: str, windows: bool, streamed: bool = False) -> PipelineError:
    what, cut = ("tokens", "windows") if windows else ("scans", "slices() or .patches")
    why = "the windows overlap" if windows else "a scan has many rows"
    first = f"the {'documents' if windows else 'scans'} before .{cut}()"
    remedy = (
        f"Choose {first}."
        if streamed
        else f"Use .split(), which keeps them apart, or choose {first}. If both parts are for "
        f"training, call .{cut}() once for each, and .select() or .filter() that."
    )
    return PipelineError(
        f"The rows of this .{call} share {what} with those of a .{other} of the other rows, since "
        f"{why}. A model would be tested on what it has learned. {remedy}"
    )
