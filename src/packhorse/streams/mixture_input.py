"""Reading one source of a mixture, pass after pass, and putting its rows back after a change."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from packhorse.messages import show
from packhorse.plan.rest import spans_of
from packhorse.sources.sequences import sequences_of
from packhorse.store.manifest import Count
from packhorse.streams.appended import held, pieces_from
from packhorse.streams.base import Flow, FlowContext, Piece, Pieces, position_error
from packhorse.streams.operators import EMPTY_PASSES, no_rows_error
from packhorse.streams.rows import Chunk, StreamRows, join_rows
from packhorse.streams.used import NO_SPANS, decode_spans, encode_spans
from packhorse.util.arrays import Ints

Growth: TypeAlias = tuple[Count, list[tuple[Count, str]]]
"""The pass in which files were last added to a source, and what each later pass has used already."""
_NUMBER_BITS = 62


class _Read(NamedTuple):
    """Each of some rows' cost, number, pass and piece. Pieces count from 1, up to ``last_piece``."""

    costs: Ints
    numbers: Ints
    passes: Ints
    pieces: Ints
    last_piece: int


class MixtureInput:
    """One source of a mixture, as it is being read.

    After a remix, some of the rows ahead of it are used. Each such row has the spans that are left of
    it, or one that is empty. It is drawn at the cost of those. Such rows are known by their turns. But
    added files change the order of later passes, so there they are known by their numbers.
    """

    def __init__(
        self,
        name: str,
        flow: Flow,
        context: FlowContext,
        by_tokens: bool,
        place: Sequence[Any] | None,
        used: tuple[str, int] | None,
        growth: Growth | None,
    ) -> None:
        self.name, self._flow, self._context, self._by_tokens = name, flow, context, by_tokens
        self._pass, self._before, self.offset = (place or [0, None, 0])[:3]
        self.costs = np.empty(0, np.int64)
        self._pieces: Pieces | None = None
        self._piece: Piece | None = None
        self._taken: list[StreamRows] = []
        self._started: list[Piece] = []
        self._empty = self._refills = 0
        self._founder = (
            context.founder if context.founder and context.founder.name == name else None
        )
        self.turn = 0
        """How many rows have been taken since it was opened."""
        self._used, self._spans = used, NO_SPANS
        self._growth, later = growth, [] if growth is None else growth[1]
        try:
            self._numbered = {number: decode_spans(text, _NUMBER_BITS) for number, text in later}
            """For some passes, the spans that are left of used rows, by the rows' numbers."""
            if used is not None:
                self._spans = decode_spans(used[0]) - np.array([used[1], 0, 0])
        except ValueError as error:
            raise position_error(error) from None

    @property
    def growth(self) -> Growth | None:
        """What a position must hold of the latest files that were added, if any were."""
        if self._growth is None:
            return None
        return self._growth[0], [each for each in self._growth[1] if each[0] >= self._pass]

    @property
    def used(self) -> list[Any] | None:
        """What a position must hold of the used rows ahead, or None if there are none."""
        if self._used is None or not len(self.spans_of(self.turn, 2**62)):
            return None
        return [self._used[0], self._used[1] + self.turn]

    def spans_of(self, start: int, stop: int) -> Ints:
        """Return the spans that are left of the used rows among some turns."""
        if not len(self._spans):
            return NO_SPANS
        first, last = np.searchsorted(self._spans[:, 0], [start, stop])
        return self._spans[first:last]

    def position_without(
        self, gone: Ints, begun: Ints
    ) -> tuple[list[Any], Ints, int, Growth | None]:
        """Return its place once more rows are used, the spans ahead, the use's cost, and its growth."""
        turns, earlier = np.union1d(gone, begun[:, 0]), self.spans_of(0, 2**62)
        spans = np.concatenate(
            [earlier[~np.isin(earlier[:, 0], turns)], begun, np.outer(gone, [1, 0, 0])]
        )
        spans = spans[np.lexsort((spans[:, 1], spans[:, 0]))]
        leading = (spans[:, 0] == np.arange(len(spans))) & (spans[:, 1] == spans[:, 2])
        passed = int(np.append(leading, False).argmin())
        behind, place, growth = self._read(passed), self.place, self.growth
        ahead = self._read(int(spans[:, 0].max(initial=-1)) + 1 - passed)
        costs = np.append(behind.costs, ahead.costs)
        spent = int(costs[gone].sum())
        if self._by_tokens:
            whole = costs[np.unique(begun[:, 0])].sum()
            spent += max(0, int(whole - (begun[:, 2] - begun[:, 1]).sum()))
        spans = spans[passed:] - np.array([passed, 0, 0])
        if self.name not in self._context.grown:
            return place, spans, spent, growth
        # The used rows of this pass must still come as they would have. The added ones follow them.
        now = ahead.passes == place[0]
        pieces = int(ahead.pieces[now].max(initial=behind.last_piece)) - behind.last_piece
        place[1] = held(self._flow, place[1], max(pieces + (behind.last_piece > 0), place[2] > 0))
        later = {number: each for number, each in self._numbered.items() if number >= place[0]}
        for number in np.unique(ahead.passes[~now]).tolist():
            new = spans[ahead.passes[spans[:, 0]] == number]
            new[:, 0], old = ahead.numbers[new[:, 0]], later.get(number, NO_SPANS)
            both = np.concatenate([new, old[~np.isin(old[:, 0], new[:, 0])]])
            later[number] = both[np.argsort(both[:, 0], kind="stable")]
        texts = [(number, encode_spans(each)) for number, each in sorted(later.items())]
        return place, spans[now[spans[:, 0]]], spent, (place[0], texts)

    def _read(self, count: int) -> "_Read":
        """Take so many rows, and return what is known of each."""
        found = [np.empty((4, 0), np.int64)]
        while count > 0:
            if self.offset >= len(self.costs):
                self.refill()
            assert self._piece is not None
            some = slice(self.offset, self.offset + count)
            costs, numbers = self.costs[some], self._piece.rows.row_origins.numbers[some]
            found.append(np.stack(np.broadcast_arrays(costs, numbers, self._pass, self._refills)))
            self.take(len(costs))
            count -= len(costs)
        costs, numbers, passes, pieces = np.concatenate(found, axis=1)
        return _Read(costs, numbers, passes, pieces, self._refills)

    @property
    def place(self) -> list[Any]:
        """The number of its pass, the position before its piece, and the rows taken of that."""
        return [self._pass, self._before, self.offset]

    @property
    def check(self) -> str:
        return "" if self._piece is None else self._piece.check

    @property
    def exhausted(self) -> bool:
        """Whether all rows of its pass have been taken."""
        return self._piece is not None and self._piece.last and self.offset >= len(self.costs)

    @property
    def has_run_out(self) -> bool:
        """Whether all its rows have been taken at least once."""
        first = 0 if self._growth is None else self._growth[0]
        if self._piece is None and self._pass <= first:
            self.refill()
        return self._pass > first or self.exhausted

    def check_had_rows(self) -> None:
        """Refuse a source that would end the mixture before it has begun."""
        if not (self._pass or self._before or len(self.costs)):
            raise no_rows_error(f"The source {show(self.name)}", self._context)

    def refill(self) -> None:
        """Go on to the next piece, or at first to the one that the place is in."""
        piece, context = self._piece, self._context
        if piece is not None:
            self._before, self.offset = None if piece.last else piece.after, 0
            if piece.last:
                self.close()
                self._pass, self._empty = self._pass + 1, self._empty + 1
                if self._empty > EMPTY_PASSES:
                    raise no_rows_error(f"The source {show(self.name)}", context)
        if self._pieces is None:
            epoch = (context.epoch << 32) + self._pass
            inner = replace(
                context, epoch=epoch, kept_tokens=None, piece_rows=FlowContext.piece_rows
            )
            # A place counts rows into a source's piece, so that has the order of every version.
            known = {"": context.earlier_sizes.get(self.name, ())}
            inner = replace(inner, eras=(), loose_until=2**62, founder=None, earlier_sizes=known)
            if self._founder is not None and not self._pass:
                inner = replace(inner, epoch=context.epoch, rest=self._founder.rest)
            self._pieces = pieces_from(self._flow, inner, self._before)
        self._piece = piece = next(self._pieces)
        self._refills += 1
        if self.offset > len(piece.rows):
            raise position_error(f"{show(self.name)} has no row {self.offset:,} there")
        self._started += [piece] * (not self.offset)
        every = np.arange(len(piece.rows))
        self.costs = np.ones(len(every), np.int64)
        if self._by_tokens and len(every):
            self.costs = sequences_of(piece.rows).lengths(every)
            self.costs = (
                self.costs
                if context.kept_tokens is None
                else context.kept_tokens(self.name, self.costs)
            )
        self._empty = 0 if self.costs.any() else self._empty
        first = self.turn - self.offset
        if len(numbered := self._used_by_number()):
            self._note(numbered, piece.rows, first)
        if len(spans := self.spans_of(self.turn, first + len(every))):
            rows, sizes = spans[:, 0] - first, spans[:, 2] - spans[:, 1]
            left = np.zeros(len(every), np.int64)
            np.add.at(left, rows, sizes)
            self.costs = np.where(np.isin(every, rows), np.minimum(self.costs, left), self.costs)

    def _used_by_number(self) -> Ints:
        """Return the spans that are left of the used rows of this pass which are known by number."""
        rest = self._founder.rest() if self._founder is not None and not self._pass else None
        if rest is None:
            return self._numbered.get(self._pass, NO_SPANS)
        begun = rest.begun[:, :3].copy()
        begun[:, 0] = self._flow.datasets[0].provenance.numbers(begun[:, 0])
        return begun[np.argsort(begun[:, 0], kind="stable")]

    def _note(self, numbered: Ints, rows: StreamRows, first: int) -> None:
        """Give the used rows of a piece their turns, which begin at ``first``, unless they have one."""
        spans, at = spans_of(numbered, rows.row_origins.numbers)
        spans[:, 0] = first + at
        spans = np.concatenate([self._spans, spans[~np.isin(spans[:, 0], self._spans[:, 0])]])
        self._spans = spans[np.argsort(spans[:, 0], kind="stable")]

    def take(self, count: int) -> None:
        """Set the next rows of the current piece aside for ``drain``."""
        if count and self._piece is not None:
            self._taken.append(self._piece.rows.subset(np.arange(self.offset, self.offset + count)))
            self.offset, self.turn = self.offset + count, self.turn + count

    def drain(self) -> tuple[StreamRows, list[Piece]]:
        """Return the rows taken and the pieces started since the last call."""
        taken, started, self._taken, self._started = self._taken, self._started, [], []
        return join_rows(taken or [Chunk.empty(self._flow.about)]), started

    def close(self) -> None:
        pieces, self._pieces = self._pieces, None
        if pieces is not None:
            pieces.close()
