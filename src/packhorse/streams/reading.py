"""The flows that others are built on: shards that are read in turn, and a Dataset in its order."""

import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.errors import DataError, PipelineError, StateError, is_rows_fault
from packhorse.messages import described
from packhorse.pipeline import Pipeline
from packhorse.plan.blocks import OPEN_BLOCKS, WHOLE, BlockShuffle, in_share, lane_shares
from packhorse.plan.keys import derive
from packhorse.plan.order import Shuffle
from packhorse.plan.permutation import Permutation
from packhorse.plan.rest import RowsAt, added_before, with_added
from packhorse.sources.base import Source
from packhorse.sources.prefix import Outline, as_outlined
from packhorse.sources.selected import Selected
from packhorse.store.manifest import Count
from packhorse.streams.base import (
    Flow,
    FlowContext,
    FlowPosition,
    Piece,
    Pieces,
    parse_position,
    position_error,
)
from packhorse.streams.drift import drop_late_columns
from packhorse.streams.rows import Chunk, DatasetRows, StreamRows, join_rows
from packhorse.streams.shards import Shards, SkippedRow, digest_rows
from packhorse.util.background import Ahead
from packhorse.util.hashing import digest

BUFFER = 10_000
_OPENED_EARLY, _BLOCKS_AHEAD = 4, 4
_DRAWN_ROWS = 4096


class ShardFlow(Flow):
    """The flow that reads a lane's shards. When shuffled, several are open and yield pieces in turn.

    A position is how many shards have been opened, and the rows and digest of each that is open. If
    shards were added in this pass, it also has the number that there were, and that were opened, each
    time. With ``was``, the flow is the prefix that had that outline.
    """

    shards: Shards

    def __init__(
        self, shards: Shards, shuffle: Shuffle | None = None, was: Outline | None = None
    ) -> None:
        self.shards, self._shuffle, self._was = shards, shuffle, was
        self.about, self.datasets = shards.about, shards.datasets
        self.size = self.shard_count = len(shards.weights) if was is None else was.size
        self.user_code, self.replayable = shards.user_code, shards.replayable
        self.has_user_shards = shards.user_code and self.shard_count > 1

    def with_shuffle(self, shuffle: Shuffle) -> Flow:
        return ShardFlow(self.shards, shuffle, self._was)

    @cached_property
    def outlines(self) -> dict[str, Outline]:
        if not self.shards.files:
            return {}
        size = self.shard_count
        return {"": self._was or Outline(size, self._sample(size), self.shards.fingerprint)}

    def _sample(self, size: int) -> str:
        names = [os.path.basename(self.shards.name(shard)) for shard in range(size)]
        return digest(names, self.shards.weights[:size].tolist())[:16]

    def as_outlined(self, outline: Outline) -> Flow | None:
        grown = 0 < outline.size < self.shard_count and self._sample(outline.size) == outline.sample
        return ShardFlow(self.shards, self._shuffle, outline) if grown else None

    def prefix(self, size: int) -> Flow:
        _check_sizes([size, len(self.shards.weights)])
        return ShardFlow(self.shards, self._shuffle, Outline(size, "", ""))

    def carried(self, position: FlowPosition, grown: bool) -> FlowPosition:
        if position is None or not grown:
            return position
        opened, places, *growth = position
        return [opened, places, *growth, [self.shard_count, opened]]

    @property
    def code_outlines(self) -> list[str]:
        return list(self.shards.code_outlines)

    def digest_first_rows(self) -> list[str]:
        if not self.user_code:
            return []
        with closing(self.shards.read(0, 0, False)) as runs:
            rows = next(runs)
        assert not isinstance(rows, SkippedRow)
        return [digest_rows(rows, np.arange(min(1, len(rows))))[:8]]

    def describe(self) -> dict[str, Any]:
        facts = {"data": (self._was or self.shards).fingerprint, "shards": self.shard_count}
        if self._shuffle is None:
            return facts
        return facts | {"seed": self._shuffle.seed, "open_blocks": self._width}

    @property
    def _width(self) -> int:
        return 1 if self._shuffle is None else self._shuffle.open_blocks or OPEN_BLOCKS

    def _shares(self, context: FlowContext, first: int, stop: int) -> list[tuple[int, int, int]]:
        """Return a lane's part of a run of shards in its order, as ``lane_shares`` does."""
        order = np.arange(stop - first)
        if self._shuffle is not None and len(order):
            order = Permutation(len(order), derive(self._shuffle.seed, "shards", context.epoch))(
                order
            )
        weights = self.shards.weights[first + order]
        shares = lane_shares(weights, context.lane, context.lanes) if len(order) else []
        return [(first + int(order[at]), low, high) for at, low, high in shares]

    def pieces(self, context: FlowContext, position: FlowPosition) -> Pieces:
        shards, shuffle = self.shards, self._shuffle
        size = min(context.piece_rows, shards.piece_rows)
        if shuffle is not None:
            size = min(size, -(-(shuffle.buffer or BUFFER) // self._width))
        position = parse_position(position, list, [0, [], *_first_growth(context, self.size)])
        opened_count, places = parse_position(
            position[:2], tuple[Count, list[tuple[Count, Count, str]]], None
        )
        growth, sizes = _parse_growth(position[2:], self.shard_count)
        shares = self._shares(context, 0, sizes[0])
        for (known, done), stop in zip(growth, sizes[1:], strict=True):
            left, added = shares[done:], self._shares(context, known, stop)
            at = np.arange(len(left) + len(added))
            before, new = added_before(at, len(left), len(added), shuffle is not None)
            order = np.where(new, len(left) + before, at - before)
            shares[done:] = map((left + added).__getitem__, order.tolist())

        def opened(at: int, done: int = 0, check: str = "") -> _OpenShard:
            shard, low, high = shares[at]
            return _OpenShard(shards, context, shard, (low, high), size, [at, done, check])

        if opened_count > len(shares) or any(at >= opened_count for at, _, _ in places):
            raise position_error(f"the lane has {len(shares):,} of the shards")
        active, early = deque(opened(*place) for place in places), deque[_OpenShard]()
        most_open = self._width + max(self._width, _OPENED_EARLY) * shards.is_remote
        try:
            while True:
                ahead = most_open - len(active) - len(early)
                early.extend(
                    map(opened, range(opened_count + len(early), len(shares))[: max(0, ahead)])
                )
                while early and len(active) < self._width:
                    active.append(early.popleft())
                    opened_count += 1
                piece = active[0].next() if active else Piece(Chunk.empty(self.about), None, True)
                if active and piece.last:
                    active.popleft().close()
                else:
                    active.rotate(-1)
                last = not active and opened_count == len(shares)
                after = [opened_count, [each.place for each in active], *position[2:]]
                yield replace(piece, after=after, last=last)
                if last:
                    return
        finally:
            for each in (*active, *early):
                each.close()


def _first_growth(context: FlowContext, size: int) -> list[list[int]]:
    """Return how a pass begins in data that has grown in this epoch.

    The lanes divide the earlier rows as they did, since another lane may be further on in this pass.
    """
    return [[known, 0] for known in context.earlier_sizes.get("", ()) if known < size]


def _parse_growth(growth: FlowPosition, size: int) -> tuple[list[tuple[int, int]], list[int]]:
    """Return how a position says that its data has grown, and each size up to the present one."""
    steps = parse_position(growth, list[tuple[Count, Count]], None)
    sizes = [*(known for known, _ in steps), size]
    _check_sizes(sizes)
    return steps, sizes


def _check_sizes(sizes: list[int]) -> None:
    if len(sizes) > 1 and (not sizes[0] or sizes != sorted(sizes)):
        raise position_error("the data has been larger")


class _OpenShard:
    """A shard that is being read, in pieces of ``size`` rows whatever its own runs are."""

    def __init__(
        self,
        shards: Shards,
        context: FlowContext,
        shard: int,
        share: tuple[int, int],
        size: int,
        place: list[Any],
    ) -> None:
        self.place = place
        self._shards, self._shard, self._share, self._size = shards, shard, share, size
        self._skip, self._preview = context.skip, context.preview
        reading = shards.read(shard, context.epoch, context.skip)
        in_thread = shards.is_remote or (shards.threaded and context.threads)
        self._runs: Any = (
            Ahead(reading, _BLOCKS_AHEAD if shards.is_remote else 1) if in_thread else reading
        )
        self._pieces = self._cut_pieces()
        self._done, self._check = 0, ""

    def close(self) -> None:
        self._runs.close()

    def next(self) -> Piece:
        """Return the next piece, once those before the place have been read again and recognised."""
        at, done, check = self.place
        while self._done < done:
            if self._advance().last:
                break
        if (self._done, self._check) != (done, check) or self._pieces is None:
            raise StateError(
                f"{self._shards.name(self._shard)}: its first {done:,} rows are not those that the "
                "state was saved after. A stream must give the same rows each time that it is read; "
                "seed what is random in it, or restore the data."
            )
        piece = self._advance()
        self.place = [at, self._done, self._check]
        if self._share == (0, WHOLE):
            return piece
        mine = in_share(np.arange(done, self._done), *self._share)
        faults = {} if self._share[0] == 0 else {"left_out": Counter[str](), "skipped": ()}
        return replace(piece, rows=piece.rows.subset(mine), **faults)  # type: ignore[arg-type]

    def _advance(self) -> Piece:
        """Read one piece, and add it to the count and the digest of the shard's rows so far."""
        piece = next(self._pieces)
        self._done += len(piece.rows)
        if len(piece.rows):
            self._check = digest(self._check, self._shards.check(piece.rows))[:8]
        if piece.last:
            self._pieces = None  # type: ignore[assignment]
        return replace(piece, check=self._check)

    def _cut_pieces(self) -> Iterator[Piece]:
        """Yield the pieces. Each waits until a row follows it, so that the last can be flagged."""
        pending: list[StreamRows] = [Chunk.empty(self._shards.about)]
        skipped: list[str] = []
        left_out = Counter[str]()
        try:
            for run in self._runs:
                if isinstance(run, SkippedRow):
                    skipped.append(run.cause)
                    left_out["skipped_rows"] += 1
                    continue
                pending.append(drop_late_columns(run) if self._preview else run)
                if sum(map(len, pending)) > self._size:
                    rows = join_rows(pending)
                    *starts, rest = range(0, len(rows), self._size)
                    pending = [rows.subset(np.arange(rest, len(rows)))]
                    for start in starts:
                        some = rows.subset(np.arange(start, start + self._size))
                        yield Piece(some, None, False, left_out=left_out, skipped=tuple(skipped))
                        skipped, left_out = [], Counter()
        except Exception as error:
            # Any other fault would not leave out the same rows every time.
            if not self._skip or isinstance(error, PipelineError) or not is_rows_fault(error):
                raise
            cause = str(error) if isinstance(error, DataError) else described(error)
            skipped.append(f"the rest of {self._shards.name(self._shard)}: {cause}")
            left_out["skipped_shards"] += 1
        yield Piece(join_rows(pending), None, True, left_out=left_out, skipped=tuple(skipped))


@dataclass(frozen=True, eq=False)
class DatasetFlow(Flow):
    """The flow of a Dataset's rows in its order, of which each lane gets every n-th.

    A position is a number of draws. If rows were added in this pass, it is a list that also has the
    number that there were, and of the draws, each time. With ``was``, the flow is that prefix.
    """

    pipeline: Pipeline
    was: Source | None = None

    def __post_init__(self) -> None:
        source = self.pipeline.source
        vars(self).update(
            about=source.info.about,
            datasets=(source,),
            sized=True,
            dataset_pipeline=self._planned,
        )

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(self._planned.source)

    @cached_property
    def _planned(self) -> Pipeline:
        return self.pipeline if self.was is None else replace(self.pipeline, source=self.was)

    @property
    def outlines(self) -> dict[str, Outline]:
        shape = self.pipeline.windows  # Added tokens would fill up a padded window that is gone.
        return {} if shape and shape.pad and not shape.within_documents else self._planned.outlines

    def as_outlined(self, outline: Outline) -> Flow | None:
        was = as_outlined(self.pipeline.source, outline)
        return None if was is None else replace(self, was=was)

    def prefix(self, size: int) -> Flow:
        _check_sizes([size, len(self.pipeline.source)])
        return replace(self, was=Selected(self.pipeline.source, range(size)))

    def carried(self, position: FlowPosition, grown: bool) -> FlowPosition:
        if position is None or not grown:
            return position
        start, *growth = position if isinstance(position, list) else [position]
        return [start, *growth, [self.size, start]]

    def with_shuffle(self, shuffle: Shuffle) -> Flow:
        return replace(self, pipeline=replace(self.pipeline, order=shuffle))

    @property
    def needs_buffer(self) -> bool:
        return False

    def describe(self) -> dict[str, Any]:
        return dict(self._planned.description)

    def _lane_order(self, context: FlowContext, growth: FlowPosition) -> tuple[int, RowsAt]:
        """Return how many draws a lane has, and the function from their numbers to rows."""

        def share(draws: int, rows_at: RowsAt) -> tuple[int, RowsAt]:
            mine = range(context.lane, draws, context.lanes)
            return len(mine), lambda at: rows_at(at * context.lanes + context.lane)

        steps, sizes = _parse_growth(growth, self.size)
        first = self.prefix(sizes[0]).dataset_pipeline if steps else self._planned
        assert first is not None
        if (rest := context.rest and context.rest()) is not None:
            first = replace(first, rest=replace(rest, epoch=context.epoch))
        epoch = first.epoch(context.epoch)
        draws, rows_at = share(epoch.draws, epoch.real_rows_at)
        for (known, done), stop in zip(steps, sizes[1:], strict=True):
            count, added = share(
                stop - known, self.pipeline.order_of(range(known, stop), context.epoch)
            )
            left = max(0, draws - done)
            later = with_added(left, _from(rows_at, done), count, added, first.order.shuffled)
            draws, rows_at = (
                done + left + count,
                with_added(done, rows_at, left + count, later, False),
            )
        return draws, rows_at

    def pieces(self, context: FlowContext, position: FlowPosition) -> Pieces:
        position = [0, *_first_growth(context, self.size)] if position is None else position
        start, *growth = position if isinstance(position, list) and position else [position]
        source, start = self.pipeline.source, parse_position(start, Count, 0)
        draws, rows_at = self._lane_order(context, growth)
        if isinstance(order := self.pipeline.ordering, BlockShuffle):
            # Planning runs ahead of the batches.
            source.blocks.keep_open(2 * order.most_open * (1 + len(growth)))
        size = _DRAWN_ROWS if context.piece_rows >= FlowContext.piece_rows else context.piece_rows
        while True:
            rows = rows_at(np.arange(start, min(start + size, draws)))
            start += len(rows)
            after = [start, *growth] if growth else start
            yield Piece(DatasetRows(source, rows, self.about), after, start >= draws)
            if start >= draws:
                return


def _from(rows_at: RowsAt, first: int) -> RowsAt:
    return lambda positions: rows_at(positions + first)
