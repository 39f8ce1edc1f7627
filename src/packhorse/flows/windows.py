"""Windows of tokens over a stream's documents."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packhorse.arrays import TOKENS, Ints, Ragged, offsets_of, runs
from packhorse.columns import Visit
from packhorse.flows.base import Context, Over, Piece, Pieces, Position, misplaced, unpack
from packhorse.flows.operators import merged
from packhorse.flows.rows import Chunk, Rows, joined
from packhorse.plan import windows as arithmetic
from packhorse.sources.base import Source
from packhorse.sources.documents import check_parts
from packhorse.sources.windows import Windows, WindowShape
from packhorse.store.manifest import Count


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
    check_parts(rows)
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
