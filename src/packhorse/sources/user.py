"""Sources that run the user's code, and the plainest of them: a dataset of the user's own."""

import os
import sys
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import listing, show
from packhorse.plan.keys import derive
from packhorse.sources.base import Source, SourceInfo, as_columns, from_first_row
from packhorse.sources.code_digest import digest_settings
from packhorse.sources.columns import Columns, Fetched, count_of
from packhorse.sources.randomness import seeded
from packhorse.sources.root import Root
from packhorse.sources.schema import Schema, inferred
from packhorse.sources.visit import Trace, Visit
from packhorse.util import checks
from packhorse.util.arrays import Ints
from packhorse.util.hashing import digest, digest_bytes, stronger


class UserCode(Source):
    """The base class of sources whose rows the user's code makes. Only dicts have columns."""

    stage: str
    """The name under which the code's time and errors are reported."""

    @abstractmethod
    def fetch(self, rows: Ints, visit: Visit) -> Fetched: ...

    @cached_property
    def schema(self) -> Schema:
        return self._inferred(None)

    def _inferred(self, before: Schema | None) -> Schema:
        """Infer the schema from the first row, which has to be made for that."""

        def made(row: Ints) -> Fetched:
            return seeded(0, lambda: self.fetch(row, Visit(0, 0, row, resizable=True)))

        first = from_first_row(self, made)
        if isinstance(first, list):
            row = first[0] if first and isinstance(first[0], Mapping) else {}
            first = {name: [value] for name, value in row.items()}
        return inferred(first if count_of(first) else {}, self.info.about, before)

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        found = as_columns(self, self.fetch(rows, visit), rows)
        if columns is None or not count_of(found):
            return found if columns is None else {name: [] for name in columns}
        for name in columns:
            checks.has_column(name, found)
        return {name: found[name] for name in columns}

    def _each(
        self, function: Callable[[Any], Any], arguments: Iterable[Any], rows: Ints, visit: Visit
    ) -> list[Any]:
        """Call a function for each row, and leave word of which row it is at."""
        trace, began = visit.trace or Trace(), time.perf_counter()
        mark, draws, queued = trace.mark, visit.draws.tolist(), trace.queued
        function = trace.guarded(function)
        if trace.seeds_each_row and trace.owns_generators:
            key = partial(derive, visit.seed, "row's globals", len(self.info.calls), visit.epoch)
            function = partial(_seeded_by_draw, function, key, mark)
        calls = zip(draws, arguments, strict=True)
        try:
            results = [function(argument) for mark[0], argument in calls]
        except Exception as error:
            row = rows[len(draws) - 1 - sum(1 for _ in calls)]
            error.add_note(f"{self.provenance.place(int(row))}: raised in {self.stage}.")
            raise
        trace.leave(self.stage, time.perf_counter() - began - (trace.queued - queued))
        return results

    def _once(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], rows: Ints, visit: Visit
    ) -> Any:
        """Call a function for all the rows together."""
        trace, began = visit.trace or Trace(), time.perf_counter()
        queued = trace.queued
        try:
            result = trace.guarded(function)(*arguments)
        except Exception as error:
            error.add_note(
                f"Rows {listing(self.provenance.numbers(rows).tolist())}: raised in {self.stage}."
            )
            raise
        trace.leave(self.stage, time.perf_counter() - began - (trace.queued - queued))
        return result


def _seeded_by_draw(
    function: Callable[[Any], Any], key: Callable[[int], int], mark: Any, argument: Any
) -> Any:
    return seeded(key(int(mark[0])), partial(function, argument), again=False)


def _chosen(dataset: Any) -> object:
    """Digest which rows a dataset has, as far as that shows without running code of the user's."""
    if type(dataset) in (list, tuple):
        from packhorse.io.file_digests import digest_values  # Workers do without its PyArrow.

        return digest_values(dataset)
    if (data := sys.modules.get("torch.utils.data")) is not None:
        if isinstance(dataset, data.Subset):
            indices = np.asarray(dataset.indices)
            own = digest_bytes(indices.astype(np.int64)) if indices.dtype.kind in "iu" else None
            return own, _chosen(dataset.dataset)
        if isinstance(dataset, data.ConcatDataset):
            return [(len(each), _chosen(each)) for each in dataset.datasets]
    return None


class UserRows(UserCode, Root):
    """The rows of any object with ``__len__`` and ``__getitem__``. Its length is asked once."""

    def __init__(self, dataset: Any, fingerprint: str | None) -> None:
        kind = type(dataset)
        if not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")):
            raise DataError(
                f"from_dataset takes an object with __len__ and __getitem__, found {show(dataset)}."
            )
        if isinstance(dataset, dict | str | bytes) or hasattr(kind, "iterrows"):
            raise DataError(
                f"from_dataset takes an object that is indexed by row, found {show(dataset)}. "
                "Use ph.from_dict() for columns, and ph.read() for a path."
            )
        self._dataset = dataset
        self._rows = len(dataset)
        self._fingerprint = fingerprint
        self.stage = kind.__name__

    def __len__(self) -> int:
        return self._rows

    @cached_property
    def info(self) -> SourceInfo:
        return SourceInfo(self.stage, user_code=True)

    @property
    def fingerprint(self) -> str:
        return stronger(digest("opaque", self._rows, self._fingerprint), _chosen(self._dataset))

    @property
    def cache_key(self) -> str | None:
        if self._fingerprint is None:
            return None
        # Such as split="train", which one version of the data has in common with its other splits.
        attributes = getattr(self._dataset, "__dict__", {}).items()
        named = {name: str(v) for name, v in attributes if isinstance(v, str | bool | os.PathLike)}
        return stronger(digest(self.stage, self.fingerprint, named), digest_settings(self._dataset))

    def fetch(self, rows: Ints, visit: Visit) -> Fetched:
        many = getattr(self._dataset, "__getitems__", None)
        if many is None or not len(rows):
            return self._each(self._dataset.__getitem__, rows.tolist(), rows, visit)
        found = self._once(many, (rows.tolist(),), rows, visit)
        if not isinstance(found, list) or len(found) != len(rows):
            raise DataError(
                f"{self.stage}.__getitems__ must return a list of one row for each of the "
                f"{len(rows):,} indices, found {show(found)}."
            )
        return found
