"""Putting dates and times in order, also where a file has them as text. Nothing is guessed."""

import datetime

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.passes.key_columns import TEXT, first_true
from packhorse.sources.steps import Place

_CLOCK = (
    r"(?:[T ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d{1,6})\d*)?)?"
    r" ?(?P<zone>Z|UTC|[-+]\d\d(?::?\d\d)?)?)?$"
)
_YEAR_FIRST = rf"^(?P<year>\d{{4}})[-/.](?P<a>\d\d?)(?:[-/.](?P<b>\d\d?))?{_CLOCK}"
_YEAR_LAST = rf"^(?P<a>\d\d?)[-/.](?P<b>\d\d?)[-/.](?P<year>\d{{4}}){_CLOCK}"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_LIKE = (
    rf"(?i)^\s*(\d\d?[-/]\d\d?[-/]\d\d(\d\d)?|\d\d?\.\d\d?\.\d{{4}}|\d{{4}}[-/]\d\d?[-/]\d\d?|"
    rf"\d\d?[- ]{_MONTH}[- ,]+\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}})([T ,]+\d\d?:.*)?\s*$"
)
_DIGITS_YEAR_LAST = r"^[0-3]?\d[0-3]\d(19|20)\d\d$"


def looks_like_dates(values: pa.Array) -> bool:
    """Return whether most of a column is text that spells dates."""
    if values.type != TEXT:
        return False
    return bool((pc.mean(pc.match_substring_regex(values, _DATE_LIKE)).as_py() or 0) > 0.5)


def as_times(values: pa.Array, format: str | None, place: Place) -> pa.Array:
    """Return values that sort as the times do which they stand for. Nulls stay.

    Numbers and Arrow's times are left as they are. Text is read by ``format``, or else as numbers
    for the year, the month and the day. ``place`` names a row and its column for an error.
    """
    if types.is_integer(values.type):
        digits = pc.utf8_lpad(values.cast(TEXT), 8 if format in ("%d%m%Y", "%m%d%Y") else 0, "0")
        if format is not None:
            return _by_format(digits, format, place)
        if pc.all(pc.match_substring_regex(digits, _DIGITS_YEAR_LAST)).as_py():
            raise _needs_format(values, first_true(values.is_valid()) or 0, place, "%d%m%Y")
    if values.type != TEXT:
        return values
    text = pc.utf8_trim_whitespace(values)
    return _by_numbers(text, place) if format is None else _by_format(text, format, place)


def _needs_format(values: pa.Array, row: int, place: Place, example: str) -> DataError:
    return DataError(
        f"{place(row)}: can't tell which time {show(values[row].as_py())} is. Say how times are "
        f"written, with the codes of strptime, as in format={show(example)}; or mend the row."
    )


def _by_format(text: pa.Array, format: str, place: Place) -> pa.Array:
    """Parse each distinct text with Python, as Arrow takes 30 February for a day in March."""
    coded, times = text.dictionary_encode(), []
    for each in coded.dictionary.to_pylist():
        try:
            times.append(datetime.datetime.strptime(each, format))
        except ValueError:
            raise DataError(
                f"{place(pc.index(text, each).as_py())}: {show(each)} is no time of the format "
                f"{show(format)}. Mend the row or the format."
            ) from None
    return pa.array(times).take(coded.indices)


def _by_numbers(text: pa.Array, place: Place) -> pa.Array:
    first = first_true(text.is_valid()) or 0
    year_first = pc.match_substring_regex(text[first : first + 1], _YEAR_FIRST).true_count
    found = pc.extract_regex(text, _YEAR_FIRST if year_first else _YEAR_LAST)
    if (row := first_true(pc.and_(found.is_null(), text.is_valid()))) is not None:
        raise _needs_format(text, row, place, "%d %b %Y")
    parts = dict(zip(found.type.names, found.flatten(), strict=True))
    month, day = parts["a"], pc.replace_substring_regex(parts["b"], "^$", "1")
    if not year_first and _day_comes_first(text, month, day, place):
        month, day = day, month
    zoned = pc.not_equal(parts["zone"], "")
    if (row := first_true(pc.not_equal(zoned, zoned[first]))) is not None:
        raise DataError(
            f"{place(row)}: only one of {show(text[row].as_py())} and {show(text[first].as_py())} "
            "has a time zone, so they can't be put in order. Give all times one, or none."
        )
    two = [month, day, parts["hour"], parts["minute"], parts["second"]]
    month, day, hour, minute, second = (pc.utf8_lpad(each, 2, "0") for each in two)
    pieces = [parts["year"], "-", month, "-", day, "T", hour, ":", minute, ":", second, "."]
    pieces += [pc.utf8_rpad(parts["part"], 6, "0"), pc.replace_substring(parts["zone"], "UTC", "Z")]
    iso = pc.binary_join_element_wise(
        *(pa.scalar(each, TEXT) if isinstance(each, str) else each for each in [*pieces, ""])
    )
    kind = pa.timestamp("us", "UTC" if zoned[first].as_py() else None)
    try:
        return iso.cast(kind)
    except pa.ArrowInvalid:
        row = _first_invalid(iso, kind)
    raise DataError(
        f"{place(row)}: there is no such time as {show(text[row].as_py())}. Mend the row, or say "
        "how times are written with format=."
    )


def _day_comes_first(text: pa.Array, first: pa.Array, second: pa.Array, place: Place) -> bool:
    """Tell the day from the month by a number above 12."""
    early, late = (first_true(pc.greater(each.cast(pa.int8()), 12)) for each in (first, second))
    if early is not None and late is not None:
        raise DataError(
            f"{place(late)}: {show(text[late].as_py())} can't have the day first, and "
            f"{show(text[early].as_py())} can't have the month first. Write all dates in one way."
        )
    if early is None and late is None:
        row = first_true(pc.not_equal(first, second)) or first_true(text.is_valid()) or 0
        shown = text[row].as_py()
        mark = next(each for each in shown if not each.isdigit())
        clock = ("", " %H:%M", " %H:%M:%S")[min(2, shown.count(":"))]
        one, other = (show(mark.join([*two, "%Y"]) + clock) for two in (("%d", "%m"), ("%m", "%d")))
        raise DataError(
            f"{place(row)}: {show(shown)} may have the day or the month first, and no other row "
            f"shows which. Pass format={one} or format={other}."
        )
    return early is not None


def _first_invalid(iso: pa.Array, kind: pa.DataType) -> int:
    good, bad = 0, len(iso)  # The lengths of a beginning that converts, and of one that does not.
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            iso[good:middle].cast(kind)
            good = middle
        except pa.ArrowInvalid:
            bad = middle
    return good
