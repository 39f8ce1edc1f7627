"""The report's sections on the lengths of the rows, and on the padding that those lengths cause.

A length is counted in tokens, else in bytes of text, else in seconds of sound.
"""

from dataclasses import dataclass, replace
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
from packhorse.plan.order import Shuffle
from packhorse.reporting.elements import note
from packhorse.reporting.padding import Padding, padding
from packhorse.reporting.parts import SplitPart
from packhorse.sources.sequences import all_lengths, has_lengths, sequences_of
from packhorse.util.arrays import TOKENS, Array, Ints, offsets_of

_BINS, _TICKS = 40, 4
_SKEWED = 12
"""The scale is logarithmic if the longest row is so many times the median."""


@dataclass(frozen=True, eq=False)
class Lengths:
    """The length of each row of one split, in a ``unit`` of "token", "byte" or "second".

    ``values`` are of the rows of ``data``, which has token ids unless they are of sound. Those of
    sound are in samples, of which a second has ``rate``.
    """

    part: SplitPart
    data: Dataset
    values: Ints
    unit: str
    column: str
    rate: int = 1


def lengths_of(part: SplitPart, summary: Summary, tokenizer: Any) -> Lengths | None:
    """Measure the rows of a split, or return None if they have nothing that has a length."""
    data, unit = part.rows, "token"
    column = "text" if "text" in summary.texts else next(iter(summary.texts), None)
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
    """Return rows of zeros as long as the texts. Tokenizing would leave a copy in the cache."""
    tables = Split("", data.select_columns([column]), len(data)).tables()
    sizes = [pc.binary_length(table[column].cast(pa.large_string())) for _, table in tables]
    offsets = offsets_of(np.concatenate([np.asarray(each.fill_null(0)) for each in sizes]))
    ids = pa.LargeListArray.from_arrays(offsets, np.zeros(offsets[-1], np.uint8))
    classes = {} if label is None else {label: np.zeros(len(data), np.int8)}
    return from_dict(pa.table({**classes, TOKENS: ids}))


def render_lengths(measured: list[Lengths], limit: int | None, texts: list[str]) -> str:
    """Render a histogram for each split, all with the same bins."""
    if not measured:
        return note("The rows have no tokens, text or sound, so they have no length to show.")
    first = measured[0]
    measured = [each for each in measured if each.unit == first.unit]
    edges, log = _bin_edges(np.concatenate([each.values for each in measured]))
    caption = f"{first.unit.capitalize()}s in each row of {show(first.column)}"
    caption += ", on a logarithmic scale." if log else "."
    if first.column != TOKENS and len(texts) > 1:
        caption += " To measure another column of text, pass column= or --column."
    if first.unit == "byte":
        caption += " No tokenizer was given, so these are bytes of UTF-8."
    limit = None if first.unit == "second" else limit
    figures = "".join(_histogram(each, edges, limit) for each in measured)
    return f'{note(caption)}<div class="panels">{figures}</div>'


def _bin_edges(values: Ints) -> tuple[Ints, bool]:
    """Return the edges of a histogram's bins, and whether their scale is logarithmic.

    They are whole numbers, so that no bin is spuriously empty. Each bin ends before the next edge.
    """
    least, most = int(values.min()), int(values.max()) + 1
    if most > _BINS and most > _SKEWED * max(1.0, float(np.median(values))):
        inner = np.rint(np.geomspace(max(1, least), most, _BINS + 1)[1:-1]).astype(np.int64)
        return np.unique([least, *inner, most]), True
    width = -(-(most - least) // _BINS)
    return np.arange(least, most + width, width), False


def _histogram(lengths: Lengths, edges: Ints, limit: int | None) -> str:
    values, part = lengths.values, lengths.part

    def spell(value: Any) -> str:
        return f"{value / lengths.rate:,.2f}" if lengths.unit == "second" else f"{int(value):,}"

    sizes: Array = np.bincount(
        np.searchsorted(edges, values, "right") - 1, minlength=len(edges) - 1
    )
    bars = "".join(
        f'<i class="{"over" if limit is not None and low > limit else ""}" '
        f'style="height:{max(100 * size / sizes.max(), 1.5 * (size > 0)):.1f}%" '
        f'title="{spell(low)} to {spell(high - 1)}: {count(size, "row")}"></i>'
        for low, high, size in zip(edges[:-1], edges[1:], sizes.tolist(), strict=True)
    )
    places = np.linspace(0, len(sizes), 1 + (_TICKS if len(sizes) >= _TICKS else 1))
    ticks = np.rint(np.interp(places, np.arange(len(edges)), edges))
    axis = "".join(f"<span>{spell(tick)}</span>" for tick in ticks)
    least, median, high, most = map(
        spell, np.percentile(values, [0, 50, 99, 100], method="inverted_cdf")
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


def render_padding(
    lengths: Lengths | None, label: str | None, limit: int | None, **options: Any
) -> tuple[Padding | None, str]:
    """Compare the ways to batch a split. Return the comparison and its HTML, or None and why not."""
    if lengths is None:
        return None, note("The rows have no tokens or text, so there is no padding to compare.")
    part, data = lengths.part, lengths.data
    if lengths.unit == "second":
        return None, note("Sound is padded to the longest in its batch. .bucket() wastes less.")
    if part.pipeline.windows is not None:
        return None, note("Windows have one length, so they need no padding.")
    notes, given = [f"This is of {show(part.name)}."], part.pipeline
    if lengths.column == TOKENS and not part.streamed and has_lengths(given.source):
        data = Dataset(given)  # Planning reads no rows, so it has time for more of them.
    else:
        notes += [f"Its steps and counts are of {part.sampled}."] * bool(part.sampled)
        order = Shuffle(given.order.seed) if given.order.shuffled else given.order
        data = Dataset(replace(given, source=data._pipeline.source, order=order))
    if lengths.unit == "byte":
        notes.append(
            "No tokenizer was given, so each byte counts as a token. For the lengths and the code that "
            "suit your model, pass tokenizer= or --tokenizer."
        )
    if lengths.column != TOKENS:
        notes.append(f"In the code, data is the split after .tokenize() of {show(lengths.column)}.")
    if options["labels"] is None and not given.packed and given.source.info.about.chat is None:
        options["labels"] = given.collator.labels or label
    try:
        comparison = padding(data, limit, **options)
    except DataError as error:
        return None, note(f"There is no picture. {error}")
    return comparison, note(" ".join(notes)) + comparison.html()
