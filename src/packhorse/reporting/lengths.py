"""How long the rows are: in tokens, else in bytes of text, else in seconds of sound."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.api.dataset import Dataset
from packhorse.api.inputs import from_dict
from packhorse.auditing.findings import Summary
from packhorse.auditing.splits import Split
from packhorse.display.markup import escape, isolate
from packhorse.errors import DataError
from packhorse.messages import count, show
from packhorse.passes import row_passes
from packhorse.reporting.parts import SplitPart
from packhorse.reporting.wording import note
from packhorse.sources.sequences import all_lengths, sequences_of
from packhorse.util.arrays import TOKENS, Array, Ints, offsets_of

_BINS, _TICKS = 40, 4
_SKEWED = 12
"""The scale is logarithmic if the longest row is so many times the median."""


@dataclass(frozen=True, eq=False)
class Lengths:
    """``values`` are of the rows of ``data``, which has token ids unless they are of sound."""

    part: SplitPart
    data: Dataset
    values: Ints
    unit: str
    column: str
    rate: int = 1


def text_column(summary: Summary) -> str | None:
    """The column that is measured, and that a tokenizer gets."""
    return "text" if "text" in summary.texts else next(iter(summary.texts), None)


def lengths_of(part: SplitPart, summary: Summary, tokenizer: Any) -> Lengths | None:
    """None if the rows have nothing that has a length."""
    data, unit, column = part.rows, "token", text_column(summary)
    source = part.split.source
    if not len(source):
        return None
    if TOKENS in summary.columns and summary.tokens is not None:
        column = TOKENS
    elif source.info.about.rates and tokenizer is None:
        column, rate = next(iter(source.info.about.rates.items()))
        try:
            values = sequences_of(source, column).lengths(np.arange(len(source)))
        except DataError:  # A map has made it, so no header knows.
            values = np.array([len(row[column]) for row in data])
        return Lengths(part, data, values, "second", column, rate)
    elif column is None:
        return None
    elif tokenizer is None:
        data, unit = _as_bytes(data, column, summary.label), "byte"
    else:
        kept = [column, *{summary.label or column} - {column}]
        data = data.select_columns(kept).tokenize(tokenizer, column=column, special_tokens=False)
    source = row_passes.with_lengths(data._pipeline.source, None)
    values = np.concatenate([each for _, each in all_lengths(source)])
    return Lengths(part, data._with(source=source), values, unit, column)


def _as_bytes(data: Dataset, column: str, label: str | None) -> Dataset:
    """Rows of zeros that are as long as the texts. Tokenizing would leave a copy in the cache."""
    tables = Split("", data.select_columns([column]), len(data)).tables()
    sizes = [pc.binary_length(table[column].cast(pa.large_string())) for _, table in tables]
    offsets = offsets_of(np.concatenate([np.asarray(each.fill_null(0)) for each in sizes]))
    ids = pa.LargeListArray.from_arrays(offsets, np.zeros(offsets[-1], np.uint8))
    classes = {} if label is None else {label: np.zeros(len(data), np.int8)}
    return from_dict(pa.table({**classes, TOKENS: ids}))


def html(measured: list[Lengths], limit: int | None, texts: list[str]) -> str:
    """A histogram for each split, all with the same bins."""
    if not measured:
        return note("The rows have no tokens, text or sound, so they have no length to show.")
    first = measured[0]
    measured = [each for each in measured if each.unit == first.unit]
    edges, log = _edges(np.concatenate([each.values for each in measured]))
    said = f"{first.unit.capitalize()}s in each row of {show(first.column)}"
    said += ", on a logarithmic scale." if log else "."
    if first.column != TOKENS and len(texts) > 1:
        said += " To measure another column of text, pass column= or --column."
    if first.unit == "byte":
        said += " No tokenizer was given, so these are bytes of UTF-8."
    limit = None if first.unit == "second" else limit
    figures = "".join(_figure(each, edges, limit) for each in measured)
    return f'{note(said)}<div class="panels">{figures}</div>'


def _edges(values: Ints) -> tuple[Ints, bool]:
    """Whole numbers, so that no bin is spuriously empty. Each bin ends before the next edge."""
    least, most = int(values.min()), int(values.max()) + 1
    if most > _BINS and most > _SKEWED * max(1.0, float(np.median(values))):
        inner = np.rint(np.geomspace(max(1, least), most, _BINS + 1)[1:-1]).astype(np.int64)
        return np.unique([least, *inner, most]), True
    width = -(-(most - least) // _BINS)
    return np.arange(least, most + width, width), False


def _figure(lengths: Lengths, edges: Ints, limit: int | None) -> str:
    values, part = lengths.values, lengths.part

    def said(value: Any) -> str:
        return f"{value / lengths.rate:,.2f}" if lengths.unit == "second" else f"{int(value):,}"

    sizes: Array = np.bincount(
        np.searchsorted(edges, values, "right") - 1, minlength=len(edges) - 1
    )
    bars = "".join(
        f'<i class="{"over" if limit is not None and low > limit else ""}" '
        f'style="height:{max(100 * size / sizes.max(), 1.5 * (size > 0)):.1f}%" '
        f'title="{said(low)} to {said(high - 1)}: {count(size, "row")}"></i>'
        for low, high, size in zip(edges[:-1], edges[1:], sizes.tolist(), strict=True)
    )
    places = np.linspace(0, len(sizes), 1 + (_TICKS if len(sizes) >= _TICKS else 1))
    ticks = np.rint(np.interp(places, np.arange(len(edges)), edges))
    axis = "".join(f"<span>{said(tick)}</span>" for tick in ticks)
    least, median, high, most = map(
        said, np.percentile(values, [0, 50, 99, 100], method="inverted_cdf")
    )
    facts = f"From {least} to {most}; the median is {median}, and 99% have up to {high}."
    if limit is not None:
        over = int((values > limit).sum())
        facts += f" Over {limit:,}: {count(over, 'row')} ({over / len(values):.1%})."
        if edges[0] <= limit + 1 < edges[-1]:
            at = np.interp(limit + 1, edges, np.arange(len(edges))) / len(sizes)
            bars += f'<b style="left:{100 * at:.1f}%" title="{limit:,}"></b>'
    facts += f" These are {part.sampled}." if part.sampled else ""
    return (
        f'<figure><h3>{isolate(part.name)}</h3><span class="name">The highest bar is '
        f'{count(int(sizes.max()), "row")}</span><div class="histogram" role="img" '
        f'aria-label="{escape(facts)}">{bars}</div><div class="axis ticks">{axis}</div>'
        f"<figcaption>{escape(facts)}</figcaption></figure>"
    )
