"""Windows over the tokens that an epoch has left, once its windows have changed their length."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from packhorse.errors import StateError
from packhorse.plan.plan import PackPlan
from packhorse.plan.rest import Rest
from packhorse.plan.row_set import RowSet
from packhorse.sources.base import Source
from packhorse.sources.columns import Columns
from packhorse.sources.loss_masks import unmark
from packhorse.sources.operators import rebased
from packhorse.sources.sequences import misplaced_tokens
from packhorse.sources.visit import Visit
from packhorse.sources.windows import (
    DocumentSpans,
    Windows,
    cut_documents,
    isolate_rows,
    windows_under,
)
from packhorse.util.arrays import IGNORE, TOKENS, Ints, offsets_of, runs


class JoinedWindows(Windows):
    """Windows like ``plain``, over the windows ``left`` of ``earlier`` and the tokens after those.

    The windows that are left are laid end to end in the data's order, and cut anew. Each input keeps
    its own target, and no label is learned across a *seam*, where tokens meet that were apart.
    """

    def __init__(self, plain: Windows, earlier: Windows, left: RowSet) -> None:
        vars(self).update(plain.__getstate__())
        vars(self).pop("_bounds", None)
        self._lay_out(plain._counted)
        self._earlier, self._left = earlier, left
        length, total = earlier.shape.length, int(self._end[0]) - self._first
        last_is_left = len(left) and left(np.array([len(left) - 1]))[0] == len(earlier) - 1
        padding = max(0, len(earlier) * length - _inputs_of(earlier))
        self._from_earlier = len(left) * length - padding * bool(last_is_left)
        """How many inputs come from the earlier windows. The tokens after all of them follow."""
        self._tail = _unused_of(earlier) + total - (int(earlier._end[0]) - earlier._first)
        self._size = self._from_earlier + self._tail
        whole, part = divmod(self._size, self.shape.length)
        # The data's last token has no target, so only a padded window may end with it.
        whole -= whole and self._tail and not (part or self.shape.labels or self.shape.pad)
        self._before = np.array([0, whole + (self.shape.pad and part > 0)])
        self._uncovered = max(0, self._size - len(self) * self.shape.length)

    def _pieces(self, firsts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints]:
        """Find some stretches of the inputs among the documents' tokens.

        Returns where each piece begins, its length, and the stretch that it is of, in their order.
        """
        length, edge = self._earlier.shape.length, self._from_earlier
        low, high = np.minimum(firsts, edge), np.minimum(stops, edge)
        counts = np.where(high > low, (high - 1) // length - low // length + 1, 0)
        owners, members = np.arange(len(firsts)).repeat(counts), runs(low // length, counts)
        shift = (self._left(members) - members) * length
        begins = np.maximum(low[owners], members * length) + shift
        ends = np.minimum(high[owners], (members + 1) * length) + shift
        begins, lengths, inner = _pieces_of(self._earlier, begins, ends)
        late = np.flatnonzero(stops > np.maximum(firsts, edge))
        starts = np.maximum(firsts[late], edge)
        owners = np.append(owners[inner], late)
        order = np.argsort(owners, kind="stable")
        begins = np.append(begins, starts + self._end[0] - self._size)
        return begins[order], np.append(lengths, stops[late] - starts)[order], owners[order]

    def _runs(self, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the runs of tokens between the seams of some windows, as ``_pieces`` does."""
        firsts = rows * self.shape.length
        stops = np.minimum(firsts + self.shape.length, self._size)
        begins, lengths, owners = self._pieces(firsts, stops)
        apart = np.ones(len(begins), bool)
        apart[1:] = (np.diff(owners) > 0) | (np.diff(begins) != lengths[:-1])
        bounds = offsets_of(lengths)[np.append(apart, True)]
        return begins[apart], np.diff(bounds), owners[apart]

    def _spans(self, rows: Ints) -> tuple[Ints, Ints]:
        firsts = rows * self.shape.length
        begins = self._pieces(firsts, firsts + 1)[0]
        return begins, begins + self._size - firsts

    def _lengths(self, column: str, rows: Ints) -> Ints:
        if column != self.shape.second or self.masked or self.shape.isolate:
            return super()._lengths(column, rows)
        begins, lengths, owners = self._runs(rows)
        lacking = 1 if self.shape.labels else begins + lengths == self._end[0]
        return np.bincount(owners, lengths - lacking, len(rows)).astype(np.int64)

    @cached_property
    def _bounds(self) -> Ints | None:
        if (bounds := self._earlier.blocks.bounds) is None:
            return None
        inputs = self._left.count_below(bounds) * self._earlier.shape.length
        later = self._ends[self._documents.blocks.bounds] - self._end[0] + self._size
        inputs = np.append(inputs, later[later >= self._from_earlier])
        return np.unique(np.minimum(-(-inputs // self.shape.length), len(self)))

    def document_spans(self, rows: Ints) -> DocumentSpans:
        begins, lengths, owners = self._runs(rows)
        cut = cut_documents(self._ends, begins, begins + lengths, self.shape.length)
        bounds = cut.bounds[owners.searchsorted(np.arange(len(rows) + 1))]
        plan = PackPlan(cut.rows, owners[cut.draws], cut.starts, cut.lengths, bounds)
        return DocumentSpans(self._documents, plan, self.masked)

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        shape, values = self.shape, self._values
        begins, lengths, owners = self._runs(rows)
        ends = np.minimum(begins + lengths + 1, self._end)
        if values is None:
            visit = replace(visit, draws=visit.draws[owners])
            values, begins, ends = self._gather(begins, ends, visit)
        if ends.max(initial=0) > len(values):
            raise misplaced_tokens()
        sizes = np.bincount(owners, lengths, len(rows))
        real, at = np.arange(shape.length) < sizes[:, None], runs(begins, lengths)
        inputs, second = np.full(real.shape, self._pad_id), np.full(real.shape, IGNORE)
        inputs[real] = found = values[at].astype(np.int64)
        seams = offsets_of(lengths)
        if shape.labels:
            found[seams[1:-1][np.diff(owners) == 0]] = IGNORE
        else:
            found = values.take(at + 1, mode="clip").astype(np.int64)
            found[seams[1:][begins + lengths == ends] - 1] = IGNORE
        second[real] = found
        if self.masked:
            unmark(inputs, second)
        made: Columns = {TOKENS: inputs, shape.second: second}
        if shape.isolate:
            made |= isolate_rows(self.document_spans(rows).plan, second)
        return made if columns is None else {name: made[name] for name in columns}


def windows_after(source: Source, earlier: Source, rest: Rest) -> Source | None:
    """Return the windows that go on from an ``earlier`` source's, of which a rest is left.

    The result is None if that rest is of rows of ``source`` itself, as it is unless windows have
    changed their length in this epoch, or tokens have been added after a padded one.
    """
    plain, before = windows_under(source), windows_under(earlier)
    if plain is None or before is None:
        return None
    filled = plain.shape.pad and not plain.shape.within_documents and plain._end > before._end
    if plain.shape == before.shape and not (filled or isinstance(before, JoinedWindows)):
        return None
    if plain.shape.stride != plain.shape.length:
        raise StateError(
            "Tokens can't be added in an epoch whose last window is padded, if windows have a "
            "stride=. Add them between two epochs, by a new Loader with epoch=."
        )
    return rebased(source, JoinedWindows(plain, before, rest.as_set(len(before))))


def _size_of(windows: Windows) -> int:
    """Return how many tokens some windows, which do not overlap, are cut from."""
    if isinstance(windows, JoinedWindows):
        return windows._size
    return int(windows._end[0]) - windows._first


def _inputs_of(windows: Windows) -> int:
    return min(_size_of(windows), len(windows) * windows.shape.length)


def _unused_of(windows: Windows) -> int:
    return _size_of(windows) - _inputs_of(windows)


def _pieces_of(windows: Windows, firsts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints]:
    if isinstance(windows, JoinedWindows):
        return windows._pieces(firsts, stops)
    return firsts + windows._first, stops - firsts, np.arange(len(firsts))
