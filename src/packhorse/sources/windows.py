"""Token windows as the rows of a source.

Over documents that lie end to end, a window is found by arithmetic. Over any others it is gathered
by a table with an entry a document: the source's own if it has one, and else 8 bytes a document of
memory. Windows within documents take 8 more. Nothing grows as the stride shrinks.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import count
from packhorse.plan import windows as arithmetic
from packhorse.plan.plan import PackPlan
from packhorse.sources.base import Source, SourceInfo, StepInfo, read_unplanned
from packhorse.sources.blocks import Blocks
from packhorse.sources.columns import Columns
from packhorse.sources.loss_masks import MaskedDocuments, has_masks, unmark
from packhorse.sources.operators import before_operators, operators, rebased
from packhorse.sources.provenance import Provenance
from packhorse.sources.root import Root
from packhorse.sources.schema import Field, Role, Schema, masks_in
from packhorse.sources.selected import Selected
from packhorse.sources.sequences import Sequences, all_lengths, misplaced_tokens, sequences_of
from packhorse.sources.visit import Visit
from packhorse.store import paging
from packhorse.util.arrays import IGNORE, TOKENS, Array, Ints, offsets_of, read_only, runs
from packhorse.util.hashing import digest
from packhorse.util.jit import kernel
from packhorse.util.numba_internals import prefetch

if TYPE_CHECKING:
    import pyarrow as pa

    from packhorse.sources.arrow_rows import ArrowRows

_CELLS = 1 << 20
"""How many targets are counted at once."""


@dataclass(frozen=True)
class WindowShape:
    """The length and the layout of windows, as ``Dataset.windows`` was given them."""

    length: int
    stride: int
    pad: bool
    labels: bool
    within_documents: bool
    isolate: bool = False
    """Whether a window has the keys of a pack, in which its documents can't see each other."""
    flat: bool = False
    """Whether all isolated windows of a batch lie in a single row."""

    @property
    def second(self) -> str:
        """The name of the column beside ``input_ids``."""
        return "labels" if self.labels else "targets"

    @property
    def key(self) -> dict[str, int | bool]:
        """The arguments under the names that fingerprints and loader states store."""
        return {
            "length": self.length,
            "stride": self.stride,
            "pad": self.pad,
            "labels": self.labels,
            "within_documents": self.within_documents,
            **({"isolate": True} if self.isolate else {}),
        }

    def describe(self) -> dict[str, int | bool]:
        """Return what a loader state must agree with."""
        return {f"window {name}": value for name, value in self.key.items()}

    @property
    def schema(self) -> Schema:
        """The columns of a window."""
        roles = {TOKENS: Role.TOKENS, self.second: Role.LABELS if self.labels else Role.TARGETS}
        fields = [Field(name, role, np.dtype(np.int64), 1) for name, role in roles.items()]
        if self.isolate:
            fields.append(Field("position_ids", Role.PLAIN, np.dtype(np.int64), 1))
            fields.append(Field("seq_idx", Role.PLAIN, np.dtype(np.int32), 1))
        return Schema(fields)

    @property
    def step_info(self) -> StepInfo:
        """What a report says of the windows."""
        kind = "isolated windows" if self.isolate else "windows"
        return StepInfo(f"cut into {kind} of {self.length:,} tokens, {self.stride:,} apart")


class DocumentSpans(NamedTuple):
    """Some windows as packs: the spans of ``documents`` that make each one."""

    documents: Source
    plan: PackPlan
    """A pack for each window. No span is empty, and its draw is the number of its pack."""
    marked: bool
    """Whether the documents' ids are located with ``~id`` for each that is not learned."""


class Windows(Source):
    """A source with one row for each window of tokens over some documents."""

    _rebuilt = (*Source._rebuilt, "_tokens", "_values", "_ends")

    def __init__(self, documents: Source, shape: WindowShape) -> None:
        self._documents = MaskedDocuments(documents) if has_masks(documents) else documents
        self.documents, self.shape = documents, shape
        self._pad_id = documents.info.vocabulary.pad_id
        self._lay_out(None)
        self.masked = self._is_masked()
        self._first, self._end = int(self._ends[0]), self._ends[-1:].copy()

        tokens = np.diff(self._ends if shape.within_documents else self._ends[[0, -1]])
        span = shape.length + (not shape.labels)
        counts = arithmetic.counts(tokens, shape.length, shape.stride, span if shape.pad else None)
        self._before = offsets_of(counts)
        covered = arithmetic.covered(tokens, counts, span, shape.stride)
        self._uncovered = int(tokens.sum() - covered.sum())
        if not len(self):
            longest = count(int(tokens.max(initial=0)), "token")
            whose = "The longest document" if shape.within_documents else "The data"
            needed = 2 if shape.pad else shape.length + 1
            raise DataError(
                f"{whose} has {longest}, and a window of {shape.length:,} needs {needed:,}. "
                + ("Add data." if shape.pad else 'Use a shorter window, or pass tail="pad".')
            )

    def _is_masked(self) -> bool:
        return bool(masks_in(self._documents.schema.names))

    def _lay_out(self, counted: Ints | None) -> None:
        """Find the tokens and the documents' ends. Those are counted if the source has no table."""
        self._tokens = tokens = sequences_of(self._documents)
        self._values = None if tokens.contiguous is None else tokens.contiguous.values
        self._counted = None
        if tokens.contiguous is not None:
            self._ends = tokens.contiguous.offsets
        elif tokens.offsets is not None:
            self._ends = tokens.offsets()
        else:
            self._ends = self._counted = read_only(
                _ends_of(self._documents) if counted is None else counted
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lay_out(self._counted)

    def __len__(self) -> int:
        return int(self._before[-1])

    @cached_property
    def info(self) -> SourceInfo:
        left_out = Counter(dropped_tokens=self._uncovered)
        return self._documents.info.after(self.shape.step_info, left_out=left_out, promised=())

    @cached_property
    def schema(self) -> Schema:
        return self.shape.schema

    @property
    def fingerprint(self) -> str:
        return digest(self._documents.fingerprint, self.shape.key)

    @property
    def provenance(self) -> Provenance:
        return _WindowProvenance(self._documents.provenance, self._beginnings)

    def _beginnings(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the document in which each window begins, and how many tokens into it."""
        begins, _ = self._spans(rows)
        documents = np.searchsorted(self._ends, begins, "right") - 1
        return documents, begins - self._ends[documents]

    def sequences(self, column: str) -> Sequences | None:
        """Give as lengths the number of a window's real inputs, or of its learned targets."""
        if column != TOKENS and self.masked and self.info.user_code:
            return None
        return Sequences.by_reading(self, column, partial(self._lengths, column))

    def _lengths(self, column: str, rows: Ints) -> Ints:
        shape = self.shape
        if (self.masked or shape.isolate) and column == shape.second and len(rows):
            at_once = max(1, (_CELLS if self.masked else 8 * _CELLS) // shape.length)
            pieces = np.array_split(rows, -(-len(rows) // at_once))
            return np.concatenate([self._count_targets(some) for some in pieces])
        begins, ends = self._spans(rows)
        tokens: Ints = ends - begins
        if column != shape.second:
            return np.minimum(tokens, shape.length)
        return np.minimum(tokens - 1, shape.length - shape.labels)

    def _count_targets(self, rows: Ints) -> Ints:
        if not self.masked:
            plan = self.document_spans(rows).plan
            return np.add.reduceat(plan.lengths - 1, plan.bounds[:-1])
        learned = np.asarray(read_unplanned(self, rows)[self.shape.second]) != IGNORE
        return np.asarray(learned[:, int(self.shape.labels) :].sum(1))

    def document_spans(self, rows: Ints) -> DocumentSpans:
        """Return the spans of documents that make the inputs of each of some windows."""
        plan = cut_documents(self._ends, *self._spans(rows), self.shape.length)
        return DocumentSpans(self._documents, plan, self.masked)

    @property
    def blocks(self) -> Blocks:
        return self._documents.blocks._replace(bounds=self._bounds)

    @cached_property
    def _bounds(self) -> Ints | None:
        """The blocks among the windows. A window is in the block in which it begins."""
        if (bounds := self._documents.blocks.bounds) is None:
            return None
        if self.shape.within_documents:
            return np.unique(self._before[bounds])
        before = -(-(self._ends[bounds] - self._first) // self.shape.stride)
        return np.unique(np.minimum(before, len(self)))

    @property
    def arrow(self) -> "ArrowRows":
        from packhorse.sources.arrow_rows import ArrowRows

        return ArrowRows.of(self)

    def first_tokens(self, rows: Ints) -> Ints:
        """Return where each window begins, with a gap wherever no window can run on."""
        begins, ends = self._spans(rows)
        return np.asarray(begins + ends * self.shape.length)

    def _spans(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return where each window begins among the joined documents, and where its tokens run out.

        If they run out at the same place for all, there is one number.
        """
        if not self.shape.within_documents:
            return self._first + rows * self.shape.stride, self._end
        document = np.searchsorted(self._before, rows, "right") - 1
        begins = self._ends[document] + (rows - self._before[document]) * self.shape.stride
        return begins, self._ends[document + 1]

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        shape, values = self.shape, self._values
        if values is None:
            values, begins, ends = self._gather(*self._spans(rows), visit)
            where = (0, begins, 1, ends)
        elif shape.within_documents:
            begins, ends = self._spans(rows)
            where = (0, begins, 1, ends)
        else:
            where = (self._first, rows, shape.stride, self._end)
        if paging.needs_prefetch():
            paging.prefetch(values, where[0] + where[1] * where[2], shape.length + 1)
        inputs, second, fits = _fill(values, *where, shape.length, self._shift, self._pad_id)
        if not fits:
            raise misplaced_tokens()
        if self.masked:
            unmark(inputs, second)
        made: Columns = {TOKENS: inputs, shape.second: second}
        if shape.isolate:
            made |= isolate_rows(self.document_spans(rows).plan, second)
        return made if columns is None else {name: made[name] for name in columns}

    @property
    def _shift(self) -> int:
        return 0 if self.shape.labels else 1

    def direct_reader(self) -> Callable[[Ints], tuple[Array, Array, bool]] | None:
        """Return the kernel behind ``read`` as a function of the rows, if it is all that is needed.

        It gives the two columns, and whether the windows lay within the tokens.
        """
        shape, values = self.shape, self._values
        if values is None or shape.within_documents or self.masked or paging.needs_prefetch():
            return None
        first, rest = (
            self._first,
            (shape.stride, self._end, shape.length, self._shift, self._pad_id),
        )
        return lambda rows: _fill(values, first, rows, *rest)

    def _gather(self, begins: Ints, ends: Ints, visit: Visit) -> tuple[Array, Ints, Ints]:
        """Return tokens, and where each window begins and ends in them. They are copied if need be."""
        span = self.shape.length + 1
        if self._tokens.spans is not None and (spans := self._tokens.spans(begins, ends, span)):
            return spans
        cuts, bounds = _cut(self._ends, begins, ends, span)
        found, index = self._tokens.locate(cuts[0], replace(visit, draws=visit.draws[cuts[3]]))
        if paging.needs_prefetch():
            paging.prefetch(found.values, found.offsets[index] + cuts[1], cuts[2])
        tokens = np.empty(bounds[-1], found.values.dtype)
        if not _copy(found.values, found.offsets, index, cuts, tokens):
            raise misplaced_tokens()
        tokens.flags.writeable = False  # Like a store's, or the kernel would be compiled again.
        return tokens, bounds[:-1], bounds[1:]


class _WindowProvenance(Provenance):
    """The provenance of windows, each of which comes from the document in which it begins."""

    def __init__(
        self, documents: Provenance, beginnings: Callable[[Ints], tuple[Ints, Ints]]
    ) -> None:
        self._documents, self._beginnings = documents, beginnings

    @property
    def root(self) -> Root:
        return self._documents.root

    def origins(self, rows: Ints) -> "pa.Table | None":
        return self._documents.origins(self._beginnings(rows)[0])

    def place_each(self, rows: Ints) -> list[str]:
        documents, within = self._beginnings(rows)
        places = self._documents.place_each(documents)
        return [f"{place}, from token {at:,}" for place, at in zip(places, within, strict=True)]


def windows_under(source: Source) -> Windows | None:
    """Return the windows that a source's operators lie on, if its rows are windows."""
    return found if isinstance(found := before_operators(source), Windows) else None


def with_shape(source: Source, shape: WindowShape) -> Source | None:
    """Return a source over windows of another shape, or None if it chooses among its windows."""
    windows = windows_under(source)
    if windows is None or any(isinstance(each, Selected) for each in operators(source)):
        return None
    return rebased(source, Windows(windows.documents, shape))


def cut_documents(table: Ints, begins: Ints, ends: Ints, length: int) -> PackPlan:
    """Express windows of up to ``length`` tokens as packs of the documents that ``table`` bounds."""
    cuts, _ = _cut(table, begins, ends, length)
    documents, starts, lengths, windows = cuts if cuts[2].all() else cuts.compress(cuts[2] > 0, 1)
    bounds = windows.searchsorted(np.arange(len(begins) + 1))
    return PackPlan(documents, windows, starts, lengths, bounds)


def isolate_rows(plan: PackPlan, labels: Array) -> Columns:
    """Take each span's first label away, and return the other columns that a pack has as a row."""
    begins = plan.draws * labels.shape[1] + places_in_packs(plan)
    first = np.zeros(labels.size + 1, bool)
    first[0] = first[begins] = first[begins + plan.lengths] = True  # Padding is a stretch too.
    labels.put(begins, IGNORE)
    positions = runs(0, np.diff(np.flatnonzero(first[:-1]), append=labels.size))
    numbers = first[:-1].reshape(labels.shape).cumsum(1, np.int32) - 1
    return {"position_ids": positions.reshape(labels.shape), "seq_idx": numbers}


def places_in_packs(plan: PackPlan) -> Ints:
    """Return how many tokens of its pack come before each span of a plan of ``DocumentSpans``."""
    before = offsets_of(plan.lengths)
    places: Ints = before[:-1] - before[plan.bounds[plan.draws]]
    return places


def _ends_of(documents: Source) -> Ints:
    ends = np.zeros(len(documents) + 1, np.int64)
    for start, lengths in all_lengths(documents):
        ends[start + 1 : start + 1 + len(lengths)] = ends[start] + np.cumsum(lengths)
    return ends


@kernel
def _cut(table: Ints, begins: Ints, ends: Ints, span: int) -> tuple[Ints, Ints]:
    """Express windows of up to ``span`` tokens as cuts of documents, with their bounds once joined.

    The four rows of the cuts hold the document, the start in it, the length and the window.
    """
    firsts, width = np.zeros(len(begins), np.int64), len(table) - 1
    while (
        width > 1
    ):  # All searches take each step together, so that their waits for memory overlap.
        half = width >> 1
        for row in range(len(begins)):
            firsts[row] += half * (table[firsts[row] + half] <= begins[row])
        width -= half
    lasts, bounds = firsts.copy(), np.zeros(len(begins) + 1, np.int64)
    for row in range(len(begins)):
        size = max(0, min(span, ends[min(row, len(ends) - 1)] - begins[row]))
        bounds[row + 1] = bounds[row] + size
        while lasts[row] < len(table) - 1 and table[lasts[row]] < begins[row] + size:
            lasts[row] += 1
    cuts, at = np.empty((4, (lasts - firsts).sum()), np.int64), 0
    for row in range(len(begins)):
        end = begins[row] + bounds[row + 1] - bounds[row]
        for document in range(firsts[row], lasts[row]):
            start = max(begins[row], table[document])
            cuts[0, at], cuts[1, at] = document, start - table[document]
            cuts[2, at], cuts[3, at] = min(end, table[document + 1]) - start, row
            at += 1
    return cuts, bounds


@kernel
def _copy(values: Array, offsets: Ints, index: Ints, cuts: Ints, out: Array) -> bool:
    """Copy cuts end to end. Return False if one is not within its run, or they don't fill ``out``."""
    starts = np.empty(len(index), np.int64)
    for i in range(len(index)):
        first, last = offsets[index[i]], min(offsets[index[i] + 1], len(values))
        starts[i] = first + cuts[1, i]
        if not (0 <= first <= starts[i] <= last and 0 <= cuts[2, i] <= last - starts[i]):
            return False
        prefetch(values, starts[i], starts[i] + 1)
    at = 0
    for i in range(len(index)):
        if i + 1 < len(index):
            prefetch(values, starts[i + 1], starts[i + 1] + min(cuts[2, i + 1], 2048))
        into, tokens = out[at : at + cuts[2, i]], values[starts[i] :]
        for j in range(len(into)):
            into[j] = tokens[j]
        at += cuts[2, i]
    return at == len(out)


@kernel
def _fill(
    values: Array,
    first: int,
    steps: Ints,
    stride: int,
    ends: Ints,
    length: int,
    shift: int,
    pad_id: int,
) -> tuple[Array, Array, bool]:
    """Copy window ``r`` from ``first + steps[r] * stride`` on, and say whether all were in bounds."""
    # Numba aligns its arrays for vector stores, which NumPy does not.
    inputs = np.empty((len(steps), length), np.int64)
    second = np.empty((len(steps), length), np.int64)
    for step in steps:
        prefetch(values, first + step * stride, first + step * stride + 1)
    for row in range(len(steps)):
        begin, end = first + steps[row] * stride, ends[min(row, len(ends) - 1)]
        if not 0 <= begin < end <= len(values):
            return inputs, second, False
        following = first + steps[min(row + 1, len(steps) - 1)] * stride
        whole = min(length, end - begin - shift)
        # The next window is fetched bit by bit, since asking for it all at once stalls the copy.
        for start in range(0, whole, 256):
            stop = min(start + 256, whole)
            prefetch(values, following + start, following + stop)
            into, beside = inputs[row, start:stop], second[row, start:stop]
            tokens, moved = values[begin + start :], values[begin + start + shift :]
            for i in range(len(into)):
                into[i] = tokens[i]
            for i in range(len(into)):
                beside[i] = moved[i]
        for i in range(whole, length):
            inputs[row, i] = values[begin + i] if begin + i < end else pad_id
            second[row, i] = IGNORE
    return inputs, second, True
