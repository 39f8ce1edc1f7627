"""Windows of tokens over a stream's documents."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from packhorse.plan import windows as arithmetic
from packhorse.plan.plan import PackPlan
from packhorse.plan.rest import remaining_spans
from packhorse.sources.arrow_rows import ArrowRows
from packhorse.sources.base import Source, SourceInfo
from packhorse.sources.columns import Columns
from packhorse.sources.documents import check_parts
from packhorse.sources.loss_masks import MaskedDocuments
from packhorse.sources.operators import Operator, operators
from packhorse.sources.schema import Schema
from packhorse.sources.sequences import Sequences, contiguous_tokens, sequences_of
from packhorse.sources.visit import Visit
from packhorse.sources.windows import (
    DocumentSpans,
    Windows,
    WindowShape,
    cut_documents,
    places_in_packs,
)
from packhorse.store.manifest import Count
from packhorse.streams.appended import held, layers_of, pieces_from, remade
from packhorse.streams.base import (
    Flow,
    FlowContext,
    FlowOperator,
    FlowPosition,
    Piece,
    Pieces,
    StreamPlaceholder,
    parse_position,
    position_error,
)
from packhorse.streams.operators import merge_pieces
from packhorse.streams.rows import Chunk, StreamRows, count_by_source, join_rows
from packhorse.streams.used import NO_SPANS, UsedRows
from packhorse.util.arrays import TOKENS, Ints, Ragged, offsets_of, runs

_SPAN_LENGTHS = "span_lengths"
"""The column in which an isolated window's row has the length of each of its spans of documents."""


@dataclass(frozen=True, eq=False)
class WindowFlow(FlowOperator):
    """A flow with one row for each window of tokens, which holds the tokens that the window spans.

    A position is that of the piece in which the next window begins, and how far into it that is.
    """

    shape: WindowShape

    def _facts(self) -> dict[str, Any]:
        return {"sized": False}

    def describe(self) -> dict[str, Any]:
        return self._with_step("windows") | self.shape.describe()

    @property
    def needs_buffer(self) -> bool:
        return True

    def pieces(self, context: FlowContext, position: FlowPosition) -> Pieces:
        begin, position, already_used = parse_position(
            position, tuple[Count, Any, Count], (0, None, 0)
        )
        # Each with the position before it, and its size.
        pending: list[tuple[FlowPosition, Piece, int]] = []
        fresh: list[Piece] = []
        given = 0
        with closing(pieces_from(self.inner, context, position)) as pieces:
            for piece in pieces:
                documents = _documents(piece)[0]
                size = int(sequences_of(documents).lengths(np.arange(len(documents))).sum())
                pending.append((position, replace(piece, rows=documents), size))
                position = piece.after
                if begin > pending[0][2] + self.shape.stride:
                    raise position_error(f"no window begins {begin:,} tokens on")
                if len(pending) <= already_used:  # It was used before the state was saved.
                    if sum(each[2] for each in pending) - begin > self.shape.length + 1:
                        raise position_error("it holds back the tokens of a whole window")
                    continue
                fresh.append(piece)
                begun = np.concatenate([each[1].partial_spans for each in pending])
                rows, begin, dropped = self._window_rows(
                    join_rows([each[1].rows for each in pending]), begin, piece.last, given, begun
                )
                result, given = (
                    replace(merge_pieces(fresh, rows), partial_spans=NO_SPANS),
                    given + len(rows),
                )
                while pending and begin >= pending[0][2]:
                    begin -= pending.pop(0)[2]
                fresh, already_used = [], 0
                after = [begin, pending[0][0] if pending else position, len(pending)]
                yield replace(
                    result, after=after, left_out=result.left_out + Counter(dropped_tokens=dropped)
                )

    def position_without(
        self, context: FlowContext, position: FlowPosition, used: UsedRows
    ) -> FlowPosition:
        """Count the documents before the next window as gone, and the one that it is in as begun."""
        begin, position, _ = parse_position(position, tuple[Count, Any, Count], (0, None, 0))
        count = int(used.tickets[used.gone].max(initial=-1)) + 1
        if not used.is_gone(np.arange(count)).all():
            return None
        pending: list[tuple[Chunk, Ints]] = []
        with closing(self.inner.pieces(context, position)) as pieces:
            for piece in pieces:
                pending.append(_documents(piece))
                if piece.serial >= used.serial or piece.last:
                    documents = join_rows([each for each, _ in pending])
                    tokens = contiguous_tokens(documents)
                    assert tokens is not None
                    starts, _, following, _ = self._layout(tokens, begin, piece.last)
                    at = int(starts[count]) if count < len(starts) else following
                    if at <= len(tokens.values):
                        break
        assert tokens is not None
        tickets, offsets = documents.row_origins.tickets, tokens.offsets
        if tickets is None or (tickets < 0).any():
            return None
        cut = np.flatnonzero((offsets[:-1] < at) & (at < offsets[1:]))
        shift = np.concatenate([each for _, each in pending])[cut] - offsets[cut]
        partial_spans = np.stack([tickets[cut], at + shift, offsets[cut + 1] + shift], axis=1)
        order = np.argsort(tickets)
        used = UsedRows(tickets[order], (offsets[1:] <= at)[order], partial_spans, piece.serial)
        position = self.inner.position_without(context, position, used)
        return position and [0, position, 0]

    def carried(self, position: FlowPosition, grown: bool) -> FlowPosition:
        if position is None:
            return None
        begin, inner, pending = position
        return [begin, held(self.inner, inner, pending) if grown else inner, 0]

    def recut(self, windows: StreamRows, length: int) -> tuple[StreamRows, int]:
        """Join some windows of another ``length``, and cut them as this flow does, padding the last.

        A token that did not follow the one before it is not learned. The second result is how many
        tokens are in no window.
        """
        every, visit = np.arange(len(windows)), Visit(0, 0, np.arange(len(windows)))
        found, index = sequences_of(windows).locate(every, visit)
        spans = found.take(index)
        starts, whole = spans.offsets[:-1], spans.lengths()
        sizes = np.minimum(whole, length)
        values, offsets = spans.values[runs(starts, sizes)].astype(np.int64), offsets_of(sizes)
        targets = spans.values[(starts + whole - 1)[:-1]]
        seams = offsets[1:-1][(whole[:-1] <= length) | (targets != values[offsets[1:-1]])]
        values[seams] = np.minimum(values[seams], ~values[seams])
        origins = windows.row_origins
        if self.shape.isolate:
            found, index = sequences_of(windows, _SPAN_LENGTHS).locate(every, visit)
            spans = found.take(index)
            offsets, origins = offsets_of(spans.values), origins.take(every.repeat(spans.lengths()))
        documents = Chunk({TOKENS: Ragged(values, offsets)}, origins, self.about)
        padded = replace(self, shape=replace(self.shape, pad=True))
        rows, _, dropped = padded._window_rows(documents, 0, True, 0, NO_SPANS)
        return rows, dropped

    def _layout(self, tokens: Ragged, begin: int, last: bool) -> tuple[Ints, Ints, int, int]:
        """Return the starts and lengths of the windows from ``begin`` on, and the start of the next.

        Last comes how many tokens are in none.
        """
        shape = self.shape
        span, total = shape.length + (not shape.labels), len(tokens.values)
        firsts, sizes = np.array([begin]), np.array([max(0, total - begin)])
        if shape.within_documents:
            firsts, sizes = tokens.offsets[:-1], tokens.lengths()
        ends = last or shape.within_documents
        counts = arithmetic.counts(
            sizes, shape.length, shape.stride, span if shape.pad and ends else None
        )
        starts = np.repeat(firsts, counts) + runs(0, counts) * shape.stride
        lengths = np.minimum(np.repeat(firsts + sizes, counts) - starts, shape.length + 1)
        dropped = int(counts.sum()) * max(0, shape.stride - span)
        if ends:
            dropped = int((sizes - arithmetic.covered(sizes, counts, span, shape.stride)).sum())
        return starts, lengths, total if ends else begin + len(starts) * shape.stride, dropped

    def _window_rows(
        self, documents: StreamRows, begin: int, last: bool, given: int, begun: Ints
    ) -> tuple[Chunk, int, int]:
        """Return the windows from ``begin`` on as rows, with the last two results of ``_layout``.

        In a mixture, their tickets count on from the ``given`` before.
        """
        tokens = contiguous_tokens(documents)
        assert tokens is not None
        starts, lengths, following, dropped = self._layout(tokens, begin, last)
        spans = Ragged(tokens.values[runs(starts, lengths)], offsets_of(lengths))
        origins = documents.row_origins.take(
            np.searchsorted(tokens.offsets, starts, side="right") - 1
        )
        if (phases := documents.row_origins.phases) is not None:
            lasts = np.searchsorted(tokens.offsets, starts + lengths) - 1
            stops = starts + np.minimum(lengths, min(self.shape.length, self.shape.stride))
            counts = self._source_counts(documents, starts, stops, begun)
            tickets = given + np.arange(len(starts))
            origins = replace(origins, tickets=tickets, phases=phases[lasts], window_counts=counts)
        columns: Columns = {TOKENS: spans}
        if self.shape.isolate:
            plan = cut_documents(tokens.offsets, starts, starts + lengths, self.shape.length)
            columns[_SPAN_LENGTHS] = Ragged(plan.lengths, plan.bounds)
        return Chunk(columns, origins, self.about), following, dropped

    def counts_up_to(self, piece: Piece, stop: int) -> Ints:
        """Return the rows and the tokens of each source in the first tokens of a mixture's piece."""
        documents, starts, stops = _documents(piece)[0], np.array([0]), np.array([stop])
        found: Ints = self._source_counts(documents, starts, stops, piece.partial_spans)[0]
        return found

    def _source_counts(self, documents: StreamRows, starts: Ints, stops: Ints, begun: Ints) -> Ints:
        """Count each source's rows and tokens in some runs of the joined documents.

        A row counts where it begins, unless it was ``begun`` before a remix.
        """
        tokens, origins, size = contiguous_tokens(documents), documents.row_origins, len(starts)
        assert tokens is not None
        stops = np.minimum(stops, len(tokens.values))
        spans = cut_documents(tokens.offsets, starts, stops, int((stops - starts).max(initial=0)))
        begins, names = spans.starts == 0, list(self.mixed_sources)
        if len(begun) and origins.tickets is not None:
            begins &= ~np.isin(origins.tickets[spans.rows], begun[begun[:, 1] > 0, 0])
        cells = spans.draws * len(names) + origins.source_numbers(names)[spans.rows]
        found = count_by_source(cells, begins, spans.lengths, size * len(names))
        return found.reshape(2, size, len(names)).transpose(1, 0, 2)


def _documents(piece: Piece) -> tuple[Chunk, Ints]:
    """Return a piece's token ids that are not used yet, and where in each document they begin."""
    rows, every = piece.rows, np.arange(len(piece.rows))
    if not len(rows):
        return Chunk.empty(rows.info.about), every
    check_parts(rows, whole=piece.last and not piece.serial)
    # The ids that a mask leaves out stay marked until their windows are read.
    tokens, index = sequences_of(MaskedDocuments(rows)).locate(every, Visit(0, 0, every))
    tokens = tokens.take(index)
    _, starts, lengths = remaining_spans(
        rows.row_origins.tickets, tokens.lengths(), piece.partial_spans
    )
    if starts.any():
        left = tokens.values[runs(tokens.offsets[:-1] + starts, lengths)]
        tokens = Ragged(left.astype(np.result_type(left, np.int8)), offsets_of(lengths))
        # The rest of a begun document does not follow the tokens before it.
        seams = tokens.offsets[:-1][(starts > 0) & (lengths > 0)]
        tokens.values[seams] = np.minimum(tokens.values[seams], ~tokens.values[seams])
    return Chunk({TOKENS: tokens}, rows.row_origins, rows.info.about), starts


class _MarkedWindows(Windows):
    """Windows over ids that were marked already, where a mask has left them out."""

    def _is_masked(self) -> bool:
        return self._values is not None and bool(self._values.min(initial=0) < 0)

    def document_spans(self, rows: Ints) -> DocumentSpans:
        """Give spans of the windows' own rows, as their documents are gone."""
        found, index = sequences_of(self._documents, _SPAN_LENGTHS).locate(rows, Visit(0, 0, rows))
        spans = found.take(index)
        windows = np.arange(len(rows)).repeat(spans.lengths())
        plan = PackPlan(rows[windows], windows, windows, spans.values, spans.offsets)
        plan.starts = places_in_packs(plan)
        return DocumentSpans(self._documents, plan, self.masked)


class StreamWindows(Operator):
    """The operator that turns each row of a ``WindowFlow`` into its window's inputs and targets."""

    _rebuilt = (*Operator._rebuilt, "_windows")

    def __init__(self, spans: Source, shape: WindowShape) -> None:
        super().__init__(spans)
        self._shape, self._step_info = shape, shape.step_info

    @cached_property
    def _windows(self) -> Windows:
        spans = self.inner.rows if isinstance(self.inner, StreamPlaceholder) else self.inner
        return _MarkedWindows(
            spans, replace(self._shape, stride=2**48, pad=True, within_documents=True)
        )

    @cached_property
    def info(self) -> SourceInfo:
        return self.inner.info.after(self._step_info)

    @cached_property
    def schema(self) -> Schema:
        return self._shape.schema

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        return self._windows.read(rows, columns, visit)

    def fetch(self, rows: Ints, visit: Visit) -> Columns:
        return self._windows.read(rows, None, visit)

    def document_spans(self, rows: Ints) -> DocumentSpans:
        """Return the spans of documents that make each of some isolated windows."""
        return self._windows.document_spans(rows)

    def sequences(self, column: str) -> Sequences:
        return Sequences.deferred(lambda: sequences_of(self._windows, column))._replace(known=True)

    @property
    def arrow(self) -> ArrowRows:
        return ArrowRows.of(self)


def window_flow_in(flow: Flow) -> WindowFlow | None:
    """Return the flow of windows that a flow's operators lie on, if there is one."""
    return next((each for each in layers_of(flow) if isinstance(each, WindowFlow)), None)


def with_stream_shape(template: Source, shape: WindowShape) -> Source | None:
    """Return a stream's template with windows of another shape, or None if a stage has had them."""
    above, root = list(operators(template)), template.provenance.root
    if not (
        above and isinstance(above.pop(), StreamWindows) and isinstance(root, StreamPlaceholder)
    ):
        return None
    if any(each.is_subset for each in takewhile(_is_above_windows, layers_of(root.flow))):
        return None
    flow = remade(root.flow, lambda f: f if _is_above_windows(f) else replace(f, shape=shape))  # type: ignore[type-var]
    source: Source = StreamWindows(StreamPlaceholder(flow), shape)
    for each in reversed(above):
        source = each.over(source)
    return source


def _is_above_windows(flow: Flow) -> bool:
    return not isinstance(flow, WindowFlow)
