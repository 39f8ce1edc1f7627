"""Flows on top of others: gathering and shuffling, subsets, repeats, and windows of tokens."""

import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packhorse.arrays import TOKENS, Ints, Ragged, offsets_of, runs
from packhorse.columns import Visit
from packhorse.errors import DataError
from packhorse.flows.base import Context, Flow, Over, Piece, Pieces, Position, misplaced, unpack
from packhorse.flows.rows import Chunk, Rows, joined
from packhorse.hashing import digest
from packhorse.plan import windows as arithmetic
from packhorse.plan.keys import derive
from packhorse.plan.order import Shuffle
from packhorse.plan.permutation import Permutation
from packhorse.sources.base import Source
from packhorse.sources.documents import check_documents
from packhorse.sources.windows import Windows, WindowShape
from packhorse.store.manifest import Count

BULK = 64 << 20
"""A window of the default size also ends at so many characters, bytes or numbers."""
EMPTY_PASSES = 3
"""After so many passes in a row without a row, repeating is given up."""


def merged(pieces: list[Piece], rows: Rows | None = None) -> Piece:
    """Consecutive pieces as one."""
    return replace(
        pieces[-1],
        rows=joined([piece.rows for piece in pieces]) if rows is None else rows,
        check=digest([piece.check for piece in pieces])[:8],
        left_out=sum((piece.left_out for piece in pieces), Counter[str]()),
        skipped=tuple(cause for piece in pieces for cause in piece.skipped),
    )


@dataclass(frozen=True, eq=False)
class Gathered(Over):
    """Pieces of at least ``size`` rows, or of ``bulk``. With a ``shuffle``, each is permuted."""

    size: int
    bulk: int | None = None
    shuffle: Shuffle | None = None

    def describe(self) -> dict[str, Any]:
        if self.shuffle is None:
            return self._with_step(f"gather({self.size})")
        return self._with_step("shuffle") | {"seed": self.shuffle.seed, "buffer": self.size}

    def pieces(self, context: Context, position: Position) -> Pieces:
        number, position = unpack(position, tuple[Count, Any], (0, None))
        shuffle, held, size, bulk = self.shuffle, [], 0, 0
        if shuffle is not None and shuffle.prearranged and context.epoch == 0:
            shuffle = None
        with closing(self.inner.pieces(context, position)) as pieces:
            for piece in pieces:
                held.append(piece)
                size, bulk = size + len(piece.rows), bulk + (piece.rows.bulk if self.bulk else 0)
                if size < self.size and bulk < (self.bulk or 1) and not piece.last:
                    continue
                piece, held, number = merged(held), [], number + 1
                if shuffle is not None:
                    key = derive(shuffle.seed, "buffer", context.epoch, context.lane, number)
                    rows = piece.rows.narrowed(Permutation(size, key)(np.arange(size)))
                    piece = replace(piece, rows=rows)
                size = bulk = 0
                yield replace(piece, after=[number, piece.after])


@dataclass(frozen=True, eq=False)
class Cut(Over):
    """The rows from ``start`` up to ``stop`` of epoch 0, on one lane. Each lane has its share."""

    start: int
    stop: int | None

    def _facts(self) -> dict[str, Any]:
        if self.stop is None:
            return {"shards": 1}
        indexed = self.inner.sized or (bool(self.inner.known) and self.inner.endless)
        return {"shards": 1, "endless": False, "sized": indexed and not self.inner.user_code}

    def describe(self) -> dict[str, Any]:
        return self._with_step(f"rows({self.start}:{'' if self.stop is None else self.stop})")

    def permuted(self, shuffle: Shuffle) -> Flow:
        return self

    @property
    def needs_buffer(self) -> bool:
        return True

    def pieces(self, context: Context, position: Position) -> Pieces:
        seen, position = unpack(position, tuple[Count, Any], (0, None))
        stop = 2**62 if self.stop is None else self.stop
        first = replace(context, epoch=0, lane=0, lanes=1, piece=Context.piece)
        with closing(self.inner.pieces(first, position)) as pieces:
            for piece in pieces:
                at = np.arange(seen, seen + len(piece.rows))
                mine = (self.start <= at) & (at < stop) & (at % context.lanes == context.lane)
                rows = piece.rows if mine.all() else piece.rows.narrowed(np.flatnonzero(mine))
                seen += len(at)
                last = piece.last or seen >= stop
                yield replace(piece, rows=rows, after=[seen, piece.after], last=last)
                if last:
                    return


@dataclass(frozen=True, eq=False)
class Repeated(Over):
    """So many passes over a flow in each epoch, or no end of them. Each has an order of its own."""

    times: int | None

    def _facts(self) -> dict[str, Any]:
        return {} if self.times is not None else {"endless": True, "sized": False}

    def describe(self) -> dict[str, Any]:
        return self._with_step(f"repeat({self.times or ''})")

    def wrapped(self, wrap: Callable[[Flow], Flow]) -> Flow:
        return replace(self, inner=self.inner.wrapped(wrap))

    def pieces(self, context: Context, position: Position) -> Pieces:
        first, position = unpack(position, tuple[Count, Any], (0, None))
        if self.times is not None and first >= self.times:
            raise misplaced(f"there is no pass {first + 1:,}")
        empty = 0
        for number in itertools.count(first):
            epoch = context.epoch * (self.times or 1 << 32) + number
            empty += position is None
            with closing(self.inner.pieces(replace(context, epoch=epoch), position)) as pieces:
                for piece in pieces:
                    empty = 0 if len(piece.rows) else empty
                    after = [number + 1, None] if piece.last else [number, piece.after]
                    yield replace(piece, after=after, last=piece.last and number + 1 == self.times)
            if number + 1 == self.times:
                return
            if self.times is None and empty > EMPTY_PASSES:
                raise no_rows(self.about.source, context)
            position = None


def no_rows(name: str, context: Context) -> DataError:
    """The error for data that is to be repeated, and has nothing to repeat."""
    if context.lanes == 1:
        return DataError(f"{name} has no rows, so nothing can be drawn from it.")
    return DataError(f"{name} has too few rows for {context.lanes:,} lanes. Pass lanes=1.")


@dataclass(frozen=True, eq=False)
class Spanned(Over):
    """One row for each window of tokens, which holds the tokens that the window spans.

    A position is that of the piece in which the next window begins, and how far into it that is.
    """

    shape: WindowShape

    def _facts(self) -> dict[str, Any]:
        return {"sized": False}

    def describe(self) -> dict[str, Any]:
        return self._with_step("windows") | {f"window {k}": v for k, v in vars(self.shape).items()}

    @property
    def needs_buffer(self) -> bool:
        return True

    def pieces(self, context: Context, position: Position) -> Pieces:
        begin, position, known = unpack(position, tuple[Count, Any, Count], (0, None, 0))
        # Each with the position before it, and its size.
        held: list[tuple[Position, Piece, int]] = []
        fresh: list[Piece] = []
        with closing(self.inner.pieces(context, position)) as pieces:
            for piece in pieces:
                documents = _documents(piece.rows)
                size = int(documents.lengths(np.arange(len(documents))).sum())
                held.append((position, replace(piece, rows=documents), size))
                position = piece.after
                if begin > held[0][2] + self.shape.stride:
                    raise misplaced(f"no window begins {begin:,} tokens on")
                if len(held) <= known:  # It was used before the state was saved.
                    if sum(each[2] for each in held) - begin > self.shape.length + 1:
                        raise misplaced("it holds back the tokens of a whole window")
                    continue
                fresh.append(piece)
                rows, begin, lost = self._spans(
                    joined([each[1].rows for each in held]), begin, piece.last
                )
                result = merged(fresh, rows)
                while held and begin >= held[0][2]:
                    begin -= held.pop(0)[2]
                fresh, known = [], 0
                after = [begin, held[0][0] if held else position, len(held)]
                yield replace(
                    result, after=after, left_out=result.left_out + Counter(dropped_tokens=lost)
                )

    def _spans(self, documents: Rows, begin: int, last: bool) -> tuple[Chunk, int, int]:
        """The windows from ``begin`` on, where the next begins, and how many tokens are in none."""
        shape, tokens = self.shape, documents.runs()
        assert tokens is not None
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
        spans = Ragged(tokens.values[runs(starts, lengths)], offsets_of(lengths))
        trail = documents.trail.take(np.searchsorted(tokens.offsets, starts, side="right") - 1)
        lost = int(counts.sum()) * max(0, shape.stride - span)
        if ends:
            lost = int((sizes - arithmetic.covered(sizes, counts, span, shape.stride)).sum())
        following = total if ends else begin + len(starts) * shape.stride
        return Chunk({TOKENS: spans}, trail, self.about), following, lost


def _documents(rows: Rows) -> Chunk:
    """Only the token ids, end to end."""
    every = np.arange(len(rows))
    if not len(rows):
        return Chunk.empty(rows.about)
    check_documents(rows)
    tokens, index = rows.locate(every, Visit(0, 0, every))
    return Chunk({TOKENS: tokens.take(index)}, rows.trail, rows.about)


class Spans(Windows):
    """The windows that the rows of ``Spanned`` stand for, one for each."""

    def __init__(self, spans: Source, shape: WindowShape) -> None:
        self._documents, self._given = spans, shape
        self.shape = replace(shape, stride=2**48, pad=True, within_documents=True)

    def rebased(self, root: Source) -> Source:
        spans = Spans(root, self._given)
        if isinstance(root, Chunk) and len(root):
            Windows.__init__(spans, root, spans.shape)
        return spans

    def __len__(self) -> int:
        return len(self._documents)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_documents", "_given", "shape")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def read(self, rows: Ints, columns: Any, visit: Visit) -> Any:
        if "_before" not in vars(self):  # It is over a preview.
            return self.rebased(self._documents.rows).read(rows, columns, visit)  # type: ignore[attr-defined]
        return super().read(rows, columns, visit)

    @property
    def left_out(self) -> Counter[str]:
        return Counter()

    def origin(self, row: int) -> str | None:
        return self._documents.origin(row)

    def numbers(self, rows: Ints) -> Ints:
        return self._documents.numbers(rows)
