"""The source behind ``ph.concat``: the rows of several sources, end to end."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.sources.arrow_rows import ArrowRows
from packhorse.sources.base import Source, SourceInfo
from packhorse.sources.blocks import Blocks, by_block
from packhorse.sources.columns import Columns, Fetched, join_columns, rows_of, take_rows
from packhorse.sources.common_form import CommonForm
from packhorse.sources.root import Root
from packhorse.sources.schema import Schema
from packhorse.sources.selected import Selected
from packhorse.sources.sequences import Sequences
from packhorse.sources.visit import Visit
from packhorse.sources.watch import Watch
from packhorse.store.metadata import FILE, LINE, ORIGIN, DatasetMetadata
from packhorse.util.arrays import TOKENS, Ints, Ragged, offsets_of, read_only
from packhorse.util.hashing import digest


def part_name(at: int) -> str:
    """Name one of the datasets that are concatenated, for a message."""
    return f"dataset {at + 1:,}"


def as_one_selection(sources: Sequence[Source]) -> Source | None:
    """Return selections of one source, such as the parts of a split, as a single selection of it."""
    beneath, indexes = [], []
    for source in sources:
        steps = []
        while isinstance(source, Selected):
            steps.append(source)
            source = source.inner
        beneath.append(source)
        indexes.append(steps)
    if any(each is not beneath[0] for each in beneath):
        return None
    pieces = []
    for source, steps in zip(sources, indexes, strict=True):
        rows = np.arange(len(source))
        for step in steps:
            rows = step.inner_rows(rows)
        pieces.append(rows)
    return Selected(beneath[0], np.concatenate(pieces))


class Concatenated(Root):
    """The rows of some named sources with the same columns, of which ``about`` holds for all."""

    _rebuilt = (*Root._rebuilt, "_files")

    def __init__(self, parts: Mapping[str, Source], about: DatasetMetadata) -> None:
        self._names, self._parts, self._about = list(parts), list(parts.values()), about
        self._bounds = offsets_of(np.array(list(map(len, self._parts))))
        self._forms = {name: CommonForm.of(parts, name) for name in self._parts[0].schema.names}
        self._roots = [part.provenance.root for part in self._parts]
        self.remote = next((root.remote for root in self._roots if root.remote), None)
        self.fetches_file_names = any(root.fetches_file_names for root in self._roots)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    @cached_property
    def info(self) -> SourceInfo:
        infos = [part.info for part in self._parts]
        return SourceInfo(
            self._about.source,
            self._about,
            steps=tuple(step for info in infos for step in info.steps),
            user_code=any(info.user_code for info in infos),
            max_read_rows=min(info.max_read_rows for info in infos),
        )

    @cached_property
    def schema(self) -> Schema:
        return Schema(form.field for form in self._forms.values())

    def _each(self, rows: Ints, work: Callable[[int, Ints, Ints], Any]) -> tuple[list[Any], Ints]:
        """Call ``work`` with each part's number, its own rows, and their positions among ``rows``.

        Return the results, and the index that restores the order of ``rows`` once they are joined.
        """
        groups, back = by_block(self._bounds, rows)
        positions = np.split(np.argsort(back), np.cumsum([len(own) for _, own in groups])[:-1])
        pairs = zip(groups or [(0, rows)], positions, strict=True)
        return [work(number, own, at) for (number, own), at in pairs], back

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        def read_part(number: int, own: Ints, at: Ints) -> Columns:
            return self._parts[number].read(own, columns, _visit_of(visit, at))

        pieces, back = self._each(rows, read_part)
        found = {}
        for name in (self._forms or pieces[0]) if columns is None else columns:
            form = self._forms.get(name)
            some = [form.convert(each[name]) if form else each[name] for each in pieces]
            found[name] = take_rows(join_columns(name, some), back)
        return found

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        if self._forms:
            return self.read(rows, None, visit)
        pieces, back = self._each(
            rows, lambda number, own, at: self._parts[number].fetch(own, _visit_of(visit, at))
        )
        return take_rows([row for piece in pieces for row in rows_of(piece)], back)  # type: ignore[return-value]

    @cached_property
    def fingerprint(self) -> str:
        return digest("concat", [part.fingerprint for part in self._parts])

    @property
    def cache_key(self) -> str | None:
        keys = [part.cache_key for part in self._parts]
        return None if None in keys else digest("concat", keys)

    def sequences(self, column: str) -> Sequences | None:
        found = [each for part in self._parts if (each := part.sequences(column)) is not None]
        if len(found) < len(self._parts):
            return None

        def locate(rows: Ints, visit: Visit) -> tuple[Ragged, Ints]:
            pieces, back = self._each(
                rows, lambda number, own, at: found[number].locate(own, _visit_of(visit, at))
            )
            whole = join_columns(TOKENS, [runs.take(index) for runs, index in pieces])
            assert isinstance(whole, Ragged)
            return Ragged(read_only(whole.values), read_only(whole.offsets)), back

        lengths = partial(self._numbers, [each.lengths for each in found])
        return Sequences(lengths, locate, all(each.known for each in found))

    def _numbers(self, functions: list[Callable[[Ints], Ints]], rows: Ints) -> Ints:
        """Return a number for each of some rows, from the function of its part."""
        pieces, back = self._each(rows, lambda number, own, _: functions[number](own))
        return np.concatenate(pieces, dtype=np.int64, casting="unsafe")[back]

    @cached_property
    def blocks(self) -> Blocks:
        """The parts' blocks, if any has some. The other parts are cut into blocks of a like size."""
        each = [part.blocks for part in self._parts]
        caches = tuple(cache for blocks in each for cache in blocks.caches)
        sizes = [np.diff(blocks.bounds) for blocks in each if blocks.bounds is not None]
        if not sizes or not len(self):
            return Blocks(None, caches)
        usual = max(1, int(np.median(np.concatenate(sizes))))
        starts = [
            start + (np.arange(0, len(part), usual) if blocks.bounds is None else blocks.bounds)
            for start, part, blocks in zip(self._bounds, self._parts, each, strict=False)
        ]
        return Blocks(np.unique(np.concatenate([*starts, self._bounds])), caches)

    @property
    def arrow(self) -> ArrowRows:
        return ArrowRows.of(self, partial(self._numbers, [p.arrow.sizes for p in self._parts]))

    @cached_property
    def _files(self) -> tuple[list[str], Ints]:
        """The names of all parts' files, and where each part's begin among them."""
        each = []
        for part in self._parts:
            base = "" if part.info.about.base == self._about.base else part.info.about.base
            names = part.provenance.file_names
            each.append([name if "://" in name else os.path.join(base, name) for name in names])
        return [name for names in each for name in names], offsets_of(
            np.array(list(map(len, each)))
        )

    @property
    def file_names(self) -> Sequence[str]:
        return self._files[0]

    def origins(self, rows: Ints) -> pa.Table | None:
        if not self.file_names:
            return None

        def origins_of(number: int, own: Ints, _: Ints) -> pa.Table:
            found = self._parts[number].provenance.origins(own) if len(own) else None
            files, lines = [pa.nulls(len(own))] * 2 if found is None else (found[FILE], found[LINE])
            files = pc.add(files.cast(pa.int64()), int(self._files[1][number]))
            return pa.table([files.cast(pa.int32()), lines.cast(pa.int64())], ORIGIN)

        pieces, back = self._each(rows, origins_of)
        return pa.concat_tables(pieces).take(back)

    def name_of(self, number: int) -> str:
        (((part, own),), _) = by_block(self._bounds, np.array([number]))
        return f"{self._parts[part].provenance.place(int(own[0]))} of {self._names[part]}"

    @property
    def counts(self) -> Counter[str]:
        return sum((part.provenance.counts for part in self._parts), Counter[str]())

    @property
    def is_remote(self) -> bool:
        return any(root.is_remote for root in self._roots)

    @property
    def values_changed(self) -> bool:
        return any(root.values_changed for root in self._roots)

    def local_paths(self) -> list[str]:
        return [path for root in self._roots for path in root.local_paths()]

    def add_files(self, watch: Watch) -> None:
        for part in self._parts:
            watch.add_source(part)


def _visit_of(visit: Visit, at: Ints) -> Visit:
    """Return the visit of some of the rows, whose number no map may change."""
    return replace(visit, draws=visit.draws[at], resizable=False)
