"""The flows that others are built on: shards that are read in turn, and a Dataset in its order."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packhorse.errors import DataError, PipelineError, StateError, is_rows_fault
from packhorse.messages import described
from packhorse.pipeline import Pipeline
from packhorse.plan.blocks import OPEN_BLOCKS, WHOLE, BlockShuffle, in_share, lane_shares
from packhorse.plan.keys import derive
from packhorse.plan.order import Shuffle
from packhorse.plan.permutation import Permutation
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

    A position is how many shards have been opened, and the rows and digest of each that is open.
    """

    shards: Shards

    def __init__(self, shards: Shards, shuffle: Shuffle | None = None) -> None:
        self.shards, self._shuffle = shards, shuffle
        self.about, self.shard_count, self.datasets = (
            shards.about,
            len(shards.weights),
            shards.datasets,
        )
        self.user_code, self.replayable = shards.user_code, shards.replayable
        self.has_user_shards = shards.user_code and self.shard_count > 1

    def with_shuffle(self, shuffle: Shuffle) -> Flow:
        return ShardFlow(self.shards, shuffle)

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
        facts = {"data": self.shards.fingerprint, "shards": self.shard_count}
        if self._shuffle is None:
            return facts
        return facts | {"seed": self._shuffle.seed, "open_blocks": self._width}

    @property
    def _width(self) -> int:
        return 1 if self._shuffle is None else self._shuffle.open_blocks or OPEN_BLOCKS

    def pieces(self, context: FlowContext, position: FlowPosition) -> Pieces:
        shards, shuffle, order = self.shards, self._shuffle, np.arange(self.shard_count)
        size = min(context.piece_rows, shards.piece_rows)
        if shuffle is not None:
            order = Permutation(self.shard_count, derive(shuffle.seed, "shards", context.epoch))(
                order
            )
            size = min(size, -(-(shuffle.buffer or BUFFER) // self._width))
        shares = lane_shares(shards.weights[order], context.lane, context.lanes)

        def opened(at: int, done: int = 0, check: str = "") -> _OpenShard:
            shard, low, high = shares[at]
            return _OpenShard(
                shards, context, int(order[shard]), (low, high), size, [at, done, check]
            )

        opened_count, places = parse_position(
            position, tuple[Count, list[tuple[Count, Count, str]]], (0, [])
        )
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
                yield replace(
                    piece, after=[opened_count, [each.place for each in active]], last=last
                )
                if last:
                    return
        finally:
            for each in (*active, *early):
                each.close()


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

    A position is a number of draws.
    """

    pipeline: Pipeline

    def __post_init__(self) -> None:
        source = self.pipeline.source
        vars(self).update(
            about=source.info.about, datasets=(source,), sized=True, dataset_pipeline=self.pipeline
        )

    def with_shuffle(self, shuffle: Shuffle) -> Flow:
        return DatasetFlow(replace(self.pipeline, order=shuffle))

    @property
    def needs_buffer(self) -> bool:
        return False

    def describe(self) -> dict[str, Any]:
        return dict(self.pipeline.description)

    def pieces(self, context: FlowContext, position: FlowPosition) -> Pieces:
        source, start = self.pipeline.source, parse_position(position, Count, 0)
        draws = range(context.lane, self.pipeline.order.length(len(source)), context.lanes)
        rows_at = self.pipeline.epoch(context.epoch).rows_at
        if isinstance(order := self.pipeline.ordering, BlockShuffle):
            source.blocks.keep_open(2 * order.most_open)  # Planning runs ahead of the batches.
        size = _DRAWN_ROWS if context.piece_rows >= FlowContext.piece_rows else context.piece_rows
        while True:
            some = draws[start : start + size]
            rows, start = rows_at(np.arange(some.start, some.stop, some.step)), start + len(some)
            yield Piece(DatasetRows(source, rows, self.about), start, start >= len(draws))
            if start >= len(draws):
                return
