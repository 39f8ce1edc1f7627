"""The dialect of a delimited file: the one under which its first rows have one width.

``csv.Sniffer`` goes by how often characters occur, so decimal commas, titles and prose mislead it.
Here the ``csv`` module reads the sample under each candidate.
"""

import contextlib
import csv
import io
import re
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from packhorse.errors import DataError
from packhorse.formats.tabular.header import Record, check_width, used_width
from packhorse.messages import printable, show

_DELIMITERS = "\t;|,"
_DECLARED = re.compile(r'"?sep=(.)"?[\t;,]*\r?\n', re.IGNORECASE)
_UNQUOTED = re.compile(rb"[^\"'\r\n]{0,%d}" % (16 << 20))
_ROWS = 1000
_limit_lock = threading.RLock()


@dataclass(frozen=True)
class Dialect:
    """The way that a delimited file separates and quotes its values.

    ``spaced`` says that a space follows each delimiter, and is no part of the value.
    """

    delimiter: str
    quote: str | None = '"'
    spaced: bool = False


class BadQuote(Exception):
    """The fault of the row that begins on ``line``: a quote is ``unclosed``, or has text after it."""

    def __init__(self, line: int, unclosed: bool) -> None:
        self.line = line
        self.unclosed = unclosed


@contextlib.contextmanager
def _any_size() -> Iterator[None]:
    """Lift the ``csv`` module's limit on a value, which is one for the whole process."""
    with _limit_lock:
        before = csv.field_size_limit(2**31 - 1)
        try:
            yield
        finally:
            csv.field_size_limit(before)


def records_of(
    text: str, dialect: Dialect, line: int = 1, most: int | None = None
) -> tuple[list[Record], BadQuote | None]:
    """Parse text that begins on ``line`` into rows, up to the first with a fault in its quotes."""
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=dialect.delimiter,
        quotechar=dialect.quote,
        quoting=csv.QUOTE_NONE if dialect.quote is None else csv.QUOTE_MINIMAL,
        skipinitialspace=dialect.spaced,
        strict=True,
    )
    records: list[Record] = []
    begins = line
    with _any_size():
        try:
            for cells in reader:
                records.append((begins, cells))
                begins = line + reader.line_num
                if len(records) == most:
                    break
        except csv.Error as error:
            return records, BadQuote(begins, "end of data" in str(error))
    return records, None


def check_first_line(name: str, text: bytes, delimiter: str | None) -> None:
    """Refuse a line that plainly has too many values, before each becomes an object."""
    plain = _UNQUOTED.match(text)[0]  # type: ignore[index]
    counts = [plain.count(each.encode()) for each in delimiter or _DELIMITERS]
    if sum(counts) == max(counts):  # With two candidates, one may be text.
        check_width(name, max(counts))


def sniff(
    name: str, text: str, whole: bool, delimiter: str | None, quote: str | None
) -> tuple[Dialect, list[Record]]:
    """Find the dialect and the first rows of a file that begins with ``text``, or if ``whole``, is it.

    ``delimiter`` is None and ``quote`` is "auto" where they are to be found.
    """
    if declared := _DECLARED.match(text):
        delimiter, text = delimiter or declared[1], text[declared.end() - 1 :]
    trials = [_try_delimiter(text, whole, each, quote) for each in delimiter or _DELIMITERS]
    best = max(trials, key=lambda trial: trial.score)
    named = "\t" if re.search(r"\.(tsv|tab)(\.\w+)?$", name, re.IGNORECASE) else ","
    rivals = [trial for trial in trials if trial.score == best.score]
    tabbed = next((trial for trial in trials if trial.dialect.delimiter == named == "\t"), None)
    if tabbed is not None and (tabbed.score or best.score < 1):
        best = tabbed
    elif not best.score:  # It has one column.
        best = next((trial for trial in trials if trial.dialect.delimiter == named), best)
    elif len(rivals) > 1 and best.dialect.delimiter != "\t":
        first, second = (trial.dialect.delimiter for trial in rivals[:2])
        raise DataError(
            f"{printable(name)}: its values may be separated by {show(first)} or by {show(second)}. "
            f"Say which, as in delimiter={show(first)}."
        )
    return best.dialect, best.records


@dataclass(frozen=True)
class _DialectTrial:
    """The outcome of reading a sample with one delimiter.

    ``score`` is the share of rows that have the usual width, or 0 if that is 1.
    """

    dialect: Dialect
    records: list[Record]
    score: float


def _try_delimiter(text: str, whole: bool, delimiter: str, quote: str | None) -> _DialectTrial:
    """Read a sample with one delimiter, and find the quoting and the spacing that go with it."""
    dialect = Dialect(delimiter, '"' if quote == "auto" else quote)
    records, _ = records_of(text, replace(dialect, quote=None), most=100)
    wide = [cells[1 : used_width(cells)] for _, cells in records if used_width(cells) > 1]
    # A quoted value may hold the delimiter too, so those rows say nothing.
    plain = [cells for cells in wide if '"' not in "".join(cells)] or wide[:1]
    if plain and all(cell[:1] in " " for cells in plain for cell in cells):
        dialect = replace(dialect, spaced=delimiter != " ")
    records, fault = records_of(text, dialect, most=_ROWS)
    broken = fault is not None and (whole or not fault.unclosed)
    if broken and quote == "auto" and delimiter == "\t":
        # Tab-separated text is often written with no quoting at all.
        dialect = replace(dialect, quote=None)
        (records, _), broken = records_of(text, dialect, most=_ROWS), False
    widths = Counter(len(cells) for _, cells in records if used_width(cells))
    usual = max(widths, key=lambda width: (widths[width], width), default=1)
    score = widths[usual] / (widths.total() + broken) if usual > 1 else 0.0
    return _DialectTrial(dialect, records, score)
