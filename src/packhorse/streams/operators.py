"""Flows on top of others: gathering and shuffling, subsets and repeats."""

import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packhorse.errors import DataError
from packhorse.plan.keys import derive
from packhorse.plan.order import Shuffle
from packhorse.plan.permutation import Permutation
from packhorse.sources.prefix import Outline
from packhorse.store.manifest import Count
from packhorse.streams.base import (
    Flow,
    FlowContext,
    FlowOperator,
    FlowPosition,
    Piece,
    Pieces,
    parse_position,
    position_error,
)
from packhorse.streams.rows import StreamRows, join_rows
from packhorse.streams.used import UsedRows
from packhorse.util.hashing import digest

BULK = 64 << 20
"""A window of the default size also ends at so many characters, bytes or numbers."""
EMPTY_PASSES = 3
"""After so many passes in a row without a row, repeating is given up."""


def merge_pieces(pieces: list[Piece], rows: StreamRows | None = None) -> Piece:
    """Join consecutive pieces into one, with other ``rows`` if those are given."""
    return replace(
        pieces[-1],
        rows=join_rows([piece.rows for piece in pieces]) if rows is None else rows,
        check=digest([piece.check for piece in pieces])[:8],
        left_out=sum((piece.left_out for piece in pieces), Counter[str]()),
        skipped=tuple(cause for piece in pieces for cause in piece.skipped),
        partial_spans=np.concatenate([piece.partial_spans for piece in pieces]),
    )


@dataclass(frozen=True, eq=False)
class GatherFlow(FlowOperator):
    """A flow of pieces of at least ``size`` rows, or of ``bulk``, each permuted by any ``shuffle``.

    No row is moved across a change of a mixture's weights.
    """

    size: int
    bulk: int | None = None
    shuffle: Shuffle | None = None

    def describe(self) -> dict[str, Any]:
        if self.shuffle is None:
            return self._with_step(f"gather({self.size})")
        return self._with_step("shuffle") | {"seed": self.shuffle.seed, "buffer": self.size}

    def pieces(self, context: FlowContext, position: FlowPosition) -> Pieces:
        number, position = parse_position(position, tuple[Count, Any], (0, None))
        shuffle, pending, size, bulk = self.shuffle, [], 0, 0
        if shuffle is not None and shuffle.prearranged and context.epoch == 0:
            shuffle = None
        with closing(self.inner.pieces(context, position)) as pieces:
            for piece in pieces:
                pending.append(piece)
                size, bulk = size + len(piece.rows), bulk + (piece.rows.bulk if self.bulk else 0)
                if size < self.size and bulk < (self.bulk or 1) and not piece.last:
                    continue
                piece, pending, number = merge_pieces(pending), [], number + 1
                if shuffle is not None:
                    key = derive(shuffle.seed, "buffer", context.epoch, context.lane, number)
                    order = Permutation(size, key)(np.arange(size))
                    phased = self.scheduled and piece.serial > context.loose_until
                    if phased and (phases := piece.rows.row_origins.phases) is not None:
                        order = order[
                            np.argsort(np.maximum.accumulate(phases)[order], kind="stable")
                        ]
                    piece = replace(piece, rows=piece.rows.subset(order))
                size = bulk = 0
                yield replace(piece, after=[number, piece.after])


@dataclass(frozen=True, eq=False)
class TakeSkip(FlowOperator):
    """A flow of the rows from ``start`` up to ``stop``, as one lane would read them in epoch 0.

    Each lane gets its share of those.
    """

    start: int
    stop: int | None
    is_subset = True

    def _facts(self) -> dict[str, Any]:
        if self.stop is None:
            across = self.inner.skips_across_shards or self.inner.shard_count > 1
            return {"shard_count": 1, "skips_across_shards": across}
        indexed = self.inner.sized or (bool(self.inner.datasets) and self.inner.endless)
        return {"shard_count": 1, "endless": False, "sized": indexed and not self.inner.user_code}

    def describe(self) -> dict[str, Any]:
        return self._with_step(f"rows({self.start}:{'' if self.stop is None else self.stop})")

    @property
    def outlines(self) -> dict[str, Outline]:
        return {}  # With more files, it would choose other rows.

    def with_shuffle(self, shuffle: Shuffle) -> Flow:
        return self

    @property
    def needs_buffer(self) -> bool:
        return True

    def pieces(self, context: FlowContext, position: FlowPosition) -> Pieces:
        seen, position = parse_position(position, tuple[Count, Any], (0, None))
        stop = 2**62 if self.stop is None else self.stop
        first = replace(context, epoch=0, lane=0, lanes=1, piece_rows=FlowContext.piece_rows)
        first = replace(first, is_replay=context.is_replay or context.epoch > 0)
        with closing(self.inner.pieces(first, position)) as pieces:
            for piece in pieces:
                at = np.arange(seen, seen + len(piece.rows))
                mine = (self.start <= at) & (at < stop) & (at % context.lanes == context.lane)
                rows = piece.rows if mine.all() else piece.rows.subset(np.flatnonzero(mine))
                seen += len(at)
                last = piece.last or seen >= stop
                yield replace(piece, rows=rows, after=[seen, piece.after], last=last)
                if last:
                    return

    def position_without(
        self, context: FlowContext, position: FlowPosition, used: UsedRows
    ) -> FlowPosition:
        if self.start or context.lanes > 1:  # Other rows would be skipped, or be another lane's.
            return None
        seen, position = parse_position(position, tuple[Count, Any], (0, None))
        first = replace(context, epoch=0, piece_rows=FlowContext.piece_rows)
        with closing(self.inner.pieces(first, position)) as pieces:
            for piece in pieces:
                if (tickets := piece.rows.row_origins.tickets) is not None:
                    seen += int(used.is_gone(tickets).sum())
                if piece.serial >= used.serial:
                    break
        position = self.inner.position_without(first, position, used)
        return position and [seen, position]


@dataclass(frozen=True, eq=False)
class RepeatFlow(FlowOperator):
    """A flow of ``times`` passes over another in each epoch, or endless ones, each in a new order."""

    times: int | None

    def _facts(self) -> dict[str, Any]:
        return {} if self.times is not None else {"endless": True, "sized": False}

    def describe(self) -> dict[str, Any]:
        return self._with_step(f"repeat({self.times or ''})")

    def wrap_passes(self, wrap: Callable[[Flow], Flow]) -> Flow:
        return replace(self, inner=self.inner.wrap_passes(wrap))

    def position_without(
        self, context: FlowContext, position: FlowPosition, used: UsedRows
    ) -> FlowPosition:
        return None

    def pieces(self, context: FlowContext, position: FlowPosition) -> Pieces:
        first, position = parse_position(position, tuple[Count, Any], (0, None))
        if self.times is not None and first >= self.times:
            raise position_error(f"there is no pass {first + 1:,}")
        empty = 0
        for number in itertools.count(first):
            epoch = context.epoch * (self.times or 1 << 32) + number
            empty += position is None
            with closing(self.inner.pieces(replace(context, epoch=epoch), position)) as pieces:
                for piece in pieces:
                    empty = 0 if len(piece.rows) else empty
                    again = piece.last and number + 1 != self.times
                    after = [number + 1, None] if again else [number, piece.after]
                    yield replace(piece, after=after, last=piece.last and not again)
            if number + 1 == self.times:
                return
            if self.times is None and empty > EMPTY_PASSES:
                raise no_rows_error(self.about.source, context)
            position = None


def no_rows_error(name: str, context: FlowContext) -> DataError:
    """Return the error for data that is to be repeated, and has nothing to repeat."""
    if context.lanes == 1:
        return DataError(f"{name} has no rows, so nothing can be drawn from it.")
    return DataError(f"{name} has too few rows for {context.lanes:,} lanes. Pass lanes=1.")
