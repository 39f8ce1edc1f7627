"""The rows of a window of a mixture, which stay with their sources until they are read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from packhorse.messages import printable
from packhorse.sources.base import Source, as_columns
from packhorse.sources.columns import Columns, Fetched, join_columns, rows_of, take_rows
from packhorse.sources.provenance import SourceRows, by_source
from packhorse.sources.schema import Field, Schema
from packhorse.sources.sequences import Sequences, has_lengths, sequences_of
from packhorse.sources.visit import Visit
from packhorse.store.metadata import DatasetMetadata
from packhorse.streams.rows import SAME_COLUMNS, RowOrigins, StreamRows, join_fetched, join_rows
from packhorse.streams.used import TURN_BITS
from packhorse.util.arrays import TOKENS, Ints, Ragged, offsets_of, read_only

_FOR_CHATS = (
    "Chats need their labels, so map, filter or cache each source before ph.mix(), and follow that "
    "with .pack(), .batch() or .bucket()."
)


class MixtureRows(StreamRows):
    """The rows of several sources: row ``i`` is row ``index[i]`` of the part that its ticket names."""

    is_mixture = True

    def __init__(
        self,
        parts: Mapping[str, StreamRows],
        tickets: Ints,
        phases: Ints,
        index: Ints,
        about: DatasetMetadata,
    ) -> None:
        self._parts, self._index, self._about = dict(parts), index, about
        self._tickets, self._phases = tickets, phases

    @cached_property
    def _part_numbers(self) -> Ints:
        return self._tickets >> TURN_BITS

    def __len__(self) -> int:
        return len(self._index)

    def _split(self, rows: Ints) -> tuple[list[tuple[StreamRows, Ints, Ints]], Ints]:
        """Divide some rows among the parts.

        Returns each part that has any, with their places in ``rows`` and their numbers in the part;
        and the order that puts them back.
        """
        which, index = self._part_numbers[rows], self._index[rows]
        found = [(part, np.flatnonzero(which == n)) for n, part in enumerate(self._parts.values())]
        order = np.concatenate([at for _, at in found])
        return [(part, at, index[at]) for part, at in found if len(at)], np.argsort(order)

    def divide(self, rows: Ints) -> list[SourceRows]:
        return [
            (source, at[some], theirs)
            for part, at, inner in self._split(rows)[0]
            for source, some, theirs in by_source(part, inner)
        ]

    @cached_property
    def row_origins(self) -> RowOrigins:
        parts = list(self._parts.values())
        starts = offsets_of(np.array(list(map(len, parts))))
        inner = [
            replace(part.row_origins, sources=None, tickets=None, phases=None, window_counts=None)
            for part in parts
        ]
        origins = RowOrigins.join(inner).take(starts[self._part_numbers] + self._index)
        sources = np.array(list(self._parts), object)[self._part_numbers]
        return replace(origins, sources=sources, tickets=self._tickets, phases=self._phases)

    def subset(self, rows: Ints) -> "MixtureRows":
        which, index, parts = self._part_numbers[rows], self._index[rows], {}
        for number, (name, part) in enumerate(self._parts.items()):
            at = np.flatnonzero(which == number)
            parts[name], index[at] = part.subset(index[at]), np.arange(len(at))
        return MixtureRows(parts, self._tickets[rows], self._phases[rows], index, self._about)

    @classmethod
    def join(cls, parts: Sequence["MixtureRows"]) -> "MixtureRows":
        sizes = np.array([list(map(len, each._parts.values())) for each in parts])
        starts = np.cumsum(sizes, axis=0) - sizes
        index = [
            each._index + start[each._part_numbers]
            for each, start in zip(parts, starts, strict=True)
        ]
        sources = {
            name: join_rows([each._parts[name] for each in parts]) for name in parts[0]._parts
        }
        tickets = np.concatenate([each._tickets for each in parts])
        phases = np.concatenate([each._phases for each in parts])
        return MixtureRows(sources, tickets, phases, np.concatenate(index), parts[0].info.about)

    def bind(self, datasets: Mapping[int, Source]) -> None:
        for part in self._parts.values():
            part.bind(datasets)

    @property
    def bulk(self) -> int:
        return sum(part.bulk for part in self._parts.values())

    @property
    def lazy(self) -> bool:
        return any(part.lazy for part in self._parts.values())

    @cached_property
    def schema(self) -> Schema:
        """The columns that all sources have."""
        first, *others = [part.schema for part in self._parts.values() if len(part)] or [Schema([])]
        shared = (each for each in first if all(each.name in other for other in others))
        # A column has no one type if the sources give it several.
        return Schema(
            each
            if all(other[each.name] == each for other in others)
            else Field(each.name, each.role)
            for each in shared
        )

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        return self._gather(rows, None, visit)

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        return as_columns(self, self._gather(rows, columns, visit), rows)

    def _gather(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Fetched:
        found, back = self._split(rows)
        if not found:
            return {name: [] for name in columns or ()}
        pieces = []
        for part, at, inner in found:
            some = replace(visit, draws=visit.draws[at])
            got = part.fetch(inner, some) if columns is None else part.read(inner, columns, some)
            dicts = isinstance(got, list) and isinstance(got[0], Mapping)
            pieces.append(as_columns(part, got, inner) if dicts else got)
        remedy = _FOR_CHATS if self._about.chat is not None else SAME_COLUMNS
        data = join_fetched([part for part, _, _ in found], pieces, remedy)
        if isinstance(data, dict):
            return {name: take_rows(column, back) for name, column in data.items()}
        return list(map(rows_of(data).__getitem__, back.tolist()))

    def sequences(self, column: str) -> Sequences:
        return Sequences(partial(self._lengths, column), partial(self._locate, column), self._known)

    @cached_property
    def _known(self) -> bool:
        return all(has_lengths(part) for part in self._parts.values() if len(part))

    def _lengths(self, column: str, rows: Ints) -> Ints:
        lengths = np.empty(len(rows), np.int64)
        for part, at, inner in self._split(rows)[0]:
            lengths[at] = sequences_of(part, column).lengths(inner)
        return lengths

    def _locate(self, column: str, rows: Ints, visit: Visit) -> tuple[Ragged, Ints]:
        found, back = self._split(rows)
        pieces: list[Any] = [Ragged(np.empty(0, np.uint8), np.zeros(1, np.int64))]
        for part, at, inner in found:
            runs, index = sequences_of(part, column).locate(
                inner, replace(visit, draws=visit.draws[at])
            )
            pieces.append(runs.take(index))
        whole = join_columns(TOKENS, pieces[1:] or pieces)
        assert isinstance(whole, Ragged)
        return Ragged(read_only(whole.values), read_only(whole.offsets)), back

    def origin(self, row: int) -> str:
        name, part = list(self._parts.items())[self._part_numbers[row]]
        return f"{printable(name)}: {part.place(int(self._index[row]))}"
