"""Turning the arguments of ``split`` and ``folds`` into the part that each row belongs to."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pyarrow.compute as pc

from packhorse.errors import DataError, PipelineError
from packhorse.loader.row_numbers import check_lined_up
from packhorse.messages import count, show
from packhorse.passes import column_passes
from packhorse.passes.key_columns import as_keys, first_true, key_column
from packhorse.passes.times import as_times
from packhorse.pipeline import Pipeline
from packhorse.plan import split
from packhorse.plan.per_class import PerClass
from packhorse.plan.sample import Sample
from packhorse.sources.base import Source
from packhorse.sources.windows import WindowShape
from packhorse.util.arrays import Ints

Keys: TypeAlias = str | Iterable[Any] | None
"""A column's name, or one value a row."""


def fractions_of(shares: Mapping[str, float], rows: int) -> dict[str, Fraction]:
    """Turn shares that add up to 1, or numbers of rows that add up to all, into exact fractions."""
    named = isinstance(shares, Mapping) and shares and all(isinstance(key, str) for key in shares)
    if not named or not all(map(_is_share, shares.values())):
        raise PipelineError(
            'A split takes names with shares above 0, as in {"train": 0.8, "val": 0.2}; found '
            f"{show(shares)}."
        )
    exact = {name: Fraction(float(v)).limit_denominator(10**6) for name, v in shares.items()}
    total = sum(exact.values(), Fraction())
    counted = total == rows and all(share.denominator == 1 for share in exact.values())
    if (abs(float(total) - 1) > 1e-5 and not counted) or not all(exact.values()):
        raise PipelineError(
            f"The shares must add up to 1, or be numbers of rows that add up to {rows:,}; found "
            f"{float(total):g} in {show(shares)}."
        )
    return {name: share / total for name, share in exact.items()}


def _is_share(value: Any) -> bool:
    return 0 < (float(value) if isinstance(value, Real) else 0.0) < math.inf


def split_rows(
    source: Source,
    shares: dict[str, Fraction],
    seed: int,
    stratify: Keys,
    group: Keys,
    stable: bool,
) -> Ints:
    """Return the number of each row's part."""
    if stable and stratify is not None:
        raise PipelineError(
            "A stable split can't be stratified: to keep the classes' shares exact, rows would have "
            "to move as data is added. Leave out one; a stable split has the shares on average."
        )
    wanted, units = list(shares.values()), count(len(source), "row")
    classes = (
        None if stratify is None else column_passes.classes_of(source, "stratify", stratify)[0]
    )
    if classes is not None and len(classes) > 20 and classes.max() > 0.75 * len(classes):
        raise DataError(
            f"stratify needs classes, and found {classes.max() + 1:,} different values in {units}. "
            "Put the values into bins first."
        )
    if group is not None:
        groups, names = column_passes.classes_of(source, "group", group)
        units = count(len(names), "group")
    if not len(source):
        parts = np.empty(0, np.int64)
    elif stable:
        keys = (
            column_passes.row_keys(source)
            if group is None
            else column_passes.keys_of(names)[groups]
        )
        parts = split.by_key(keys, wanted, seed)
    elif group is not None:
        parts = split.grouped(groups, classes, wanted, seed)
    elif classes is not None:
        parts = split.stratified(classes, wanted, seed)
    else:
        parts = split.at_random(len(source), wanted, seed)
    return _check_none_empty(parts, shares, units)


def split_by_time(
    source: Source, shares: dict[str, Fraction], order: Any, format: str | None, group: Keys
) -> Ints:
    """Return the number of each row's part, such that every time in a part is before the next's."""
    where = f"column {show(order)}" if isinstance(order, str) else "order="
    if isinstance(order, str):
        values = key_column(source, order)
    else:
        check_lined_up("order=", order, Pipeline(source), len(source))
        values = as_keys(np.asarray(order), where, source.provenance.place)

    def place(row: int) -> str:
        return f"{source.provenance.place(row)}, {where}"

    if (row := first_true(values.is_null())) is not None:
        raise DataError(
            f"{place(row)}: expected a time, found a missing value. Leave such rows out with "
            ".drop_missing(), or fill it in with .fill_missing()."
        )
    if not len(source):
        return _check_none_empty(np.empty(0, np.int64), shares, "0 rows")
    ranks = pc.rank(as_times(values, format, place), tiebreaker="dense").to_numpy().astype(int) - 1
    parts = split.in_order(ranks, list(shares.values()))
    if group is not None:
        groups, names = column_passes.classes_of(source, "group", group)
        first = np.unique(groups, return_index=True)[1][groups]
        if (apart := np.flatnonzero(parts != parts[first])).size:
            raise DataError(
                f"{place(int(apart[0]))}: its group {show(names[groups[apart[0]]])} also has "
                f"{source.provenance.place(int(first[apart[0]]))}, whose time is in another part. "
                "Give order= one time for all rows of a group, such as its first. If you "
                "gave group=, you can also leave it out."
            )
    return _check_none_empty(parts, shares, count(int(ranks.max()) + 1, "distinct time"))


def split_windows(
    source: Source, shape: WindowShape, shares: dict[str, Fraction], keyed: bool
) -> Ints:
    """Return each window's part, in contiguous ranges. One that overlaps the range before gets -1."""
    if keyed:
        raise PipelineError(
            "Windows are split into contiguous ranges, so stratify=, group= and stable= do not "
            "apply. Split the documents, before .windows()."
        )
    numbers = source.provenance.numbers(np.arange(len(source)))
    order = np.argsort(numbers, kind="stable")
    sizes = split.apportion(len(source), list(shares.values()))
    ranges, numbers = np.repeat(np.arange(len(sizes)), sizes), numbers[order]
    reach = -(-(shape.length + (not shape.labels)) // shape.stride)
    for end in np.cumsum(sizes)[:-1].tolist():
        if end:
            ranges[end : np.searchsorted(numbers, numbers[end - 1] + reach)] = -1
    parts = np.empty(len(source), np.int64)
    parts[order] = ranges
    return _check_none_empty(parts, shares, count(len(source), "window"))


def _check_none_empty(parts: Ints, shares: dict[str, Fraction], units: str) -> Ints:
    sizes = np.bincount(parts + 1, minlength=len(shares) + 1)[1:]
    if not sizes.all():
        raise DataError(
            f"The part {show(list(shares)[sizes.argmin()])} would be empty, as the data has only "
            f"{units}. Give it a larger share, or make fewer parts."
            + " To split one long text, cut it first, with .windows()."
            * (units == "1 row")
        )
    return parts


def check_drawable(order: Sample) -> Sample:
    """Refuse a sample that the rows can't give, or else return it."""
    if isinstance(order, PerClass) and (present := len(order.present)) < order.classes:
        raise PipelineError(
            f"per_class= asks for {order.classes:,} distinct classes in a batch, and the rows have "
            f"{present:,}. Lower its first number."
        )
    if not order.available:
        raise DataError("There is nothing to draw: no row has a weight above 0.")
    if not order.with_replacement and (order.size or 0) > order.available:
        raise PipelineError(
            f"Without replacement, size must be at most the {count(order.available, 'row')} that can "
            f"be drawn, found {order.size:,}. Lower it, or pass replace=True."
        )
    return order
