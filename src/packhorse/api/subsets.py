"""Operators that choose rows."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, Self

import numpy as np

from packhorse.api import leaks, splits
from packhorse.api.arguments import seed_of
from packhorse.api.chain import Chain
from packhorse.api.splits import Keys
from packhorse.errors import PipelineError
from packhorse.loader.view import View
from packhorse.passes import column_passes, row_passes
from packhorse.passes.job import check_not_random
from packhorse.plan.blocks import BlockShuffle
from packhorse.plan.order import Shuffle
from packhorse.plan.sample import Sample
from packhorse.sources.base import Call, Source
from packhorse.sources.selected import Selected
from packhorse.util import checks
from packhorse.util.arrays import Ints
from packhorse.workers.runner import Workers


class SubsetOperators(Chain, View):
    """The operators that choose some of a Dataset's rows. They choose at once, and keep an index."""

    def filter(
        self, function: Callable[[Any], Any], *, batched: bool = False, workers: Workers = "auto"
    ) -> Self:
        """The rows for which a function is true. It makes one pass now, and keeps an index.

        With ``batched``, it takes a dict of columns and returns one bool a row.

        >>> import packhorse as ph
        >>> len(ph.from_dict({"x": range(10)}).filter(lambda row: row["x"] % 2))
        5
        """
        self._check_place("filter(function)", after_windows=True)
        source, call = self._pipeline.source, Call(function, self._stage(function), bool(batched))
        return self._check_leaks(
            "filter()", self._keep(row_passes.filter_rows(source, call, workers))
        )

    def drop_missing(self, columns: str | Iterable[str] | None = None) -> Self:
        """The rows that have no missing value in the given columns, or in any.

        >>> import packhorse as ph
        >>> len(ph.from_dict({"x": [1.5, None, 2.5]}).drop_missing())
        2
        """
        self._check_place("drop_missing(columns)")
        source = self._pipeline.source
        check_not_random(source, "drop_missing")
        names = source.schema.names if columns is None else checks.names("columns", columns)
        return self._keep(column_passes.complete_rows(source, names))

    def _keep(self, rows: Ints) -> Self:
        """Keep the given rows, which are numbered as they lie beneath the order."""
        source, order = self._pipeline.source, self._pipeline.order
        if isinstance(order, Sample):
            order = splits.check_drawable(order.subset(rows))
        return self._with(source=Selected(source, rows), order=order)

    def select(self, indices: Iterable[int] | Iterable[bool]) -> Self:
        """The rows with the given numbers, in that order, or those for which a mask is true.

        A mask has one bool for each row. After a shuffle, both go by the order of epoch 0.

        >>> import packhorse as ph
        >>> data = ph.from_dict({"x": [5, 1, 7]})
        >>> data.select(data["x"] > 4)["x"].tolist()
        [5, 7]
        """
        self._check_place("select(indices)", after_windows=True, after_sample=False)
        if isinstance(indices, range):
            self._positions([*indices[:1], *indices[-1:]])
            if not indices or min(indices[0], indices[-1]) >= 0:
                skipped = indices.start if indices.step == 1 and len(indices) > 1 else 0
                return self._check_leaks("select()", self._subset(indices), skipped)
        return self._check_leaks("select()", self._subset(self._positions(indices)))

    def take(self, n: int) -> Self:
        """The first ``n`` rows, or all if there are fewer. After a shuffle, of epoch 0."""
        self._check_place("take(n)", after_windows=True, after_sample=False)
        rows = range(len(self))[: checks.whole("n", n, least=0)]
        return self._check_leaks("take()", self._subset(rows))

    def skip(self, n: int) -> Self:
        """All rows but the first ``n``: exactly those that ``take(n)`` leaves.

        It is refused where the two would share the tokens of windows, or the slices of a scan.
        """
        self._check_place("skip(n)", after_windows=True, after_sample=False)
        rows, n = range(len(self)), checks.whole("n", n, least=0)
        return self._check_leaks("skip()", self._subset(rows[n:]), n)

    def _check_leaks(self, call: str, subset: Self, skipped: int = 0) -> Self:
        """Return the subset, unless it is one side of a split that leaks."""
        rest = None
        if skipped and self._pipeline.order.shuffled and leaks.may_leak(self._pipeline.source):
            # Those rows are held out, though they may be taken in another program.
            rest = self._subset(range(len(self))[:skipped])._pipeline.source
        leaks.check_subset(call, self._pipeline.source, subset._pipeline.source, rest)
        return subset

    def split(
        self,
        shares: Mapping[str, float],
        *,
        seed: int = 0,
        stratify: Keys = None,
        group: Keys = None,
        stable: bool = False,
        order: Keys = None,
        format: str | None = None,
    ) -> dict[str, Self]:
        """Disjoint parts that together hold every row, each in the order that the rows had.

        ``stratify`` shares out each class alike, and ``group`` keeps rows with one key together. Each
        is a column, or one value a row. With ``stable``, a row's part depends only on its group, or
        else on its own values, so adding data moves no row. Slices and patches are grouped by scan,
        unless ``group`` is given.

        With ``order``, a column of times or numbers, the first part has the earliest rows and the last
        the latest. Equal times stay in one part. Text is read as dates, by a ``format`` such as
        "%d/%m/%Y" if the rows don't show which is the day.

        >>> import packhorse as ph
        >>> parts = ph.from_dict({"x": range(200)}).split({"train": 0.7, "val": 0.15, "test": 0.15})
        >>> {name: len(part) for name, part in parts.items()}
        {'train': 140, 'val': 30, 'test': 30}
        """
        self._check_place("split(shares)", after_windows=True, after_sample=False)
        wanted = splits.fractions_of(shares, len(self))
        if order is None and format is not None:
            raise PipelineError(
                "format= says how times are written. Name their column with order=."
            )
        if order is None:
            parts = self._parts(wanted, seed, stratify, group, stable)
        elif stratify is not None or stable or self._pipeline.windows is not None:
            raise PipelineError(
                "With order=, time alone decides a row's part. Leave out stratify= and stable=, and "
                "split before any .windows()."
            )
        else:
            groups = self._groups(group, False)
            parts = splits.split_by_time(self._as_shown(), wanted, order, format, groups)
        return {name: self._part(parts == number, name) for number, name in enumerate(wanted)}

    def folds(
        self,
        k: int,
        *,
        seed: int = 0,
        stratify: Keys = None,
        group: Keys = None,
        stable: bool = False,
    ) -> list[dict[str, Self]]:
        """``k`` splits into "train" and "val", with every row in one "val". See ``split``.

        >>> import packhorse as ph
        >>> [len(fold["val"]) for fold in ph.from_dict({"x": range(10)}).folds(3)]
        [4, 3, 3]
        """
        self._check_place("folds(k)", after_windows=True, after_sample=False)
        k = checks.whole("k", k, least=2, most=max(2, len(self)))
        wanted = {f"fold {number}": Fraction(1, k) for number in range(k)}
        parts = self._parts(wanted, seed, stratify, group, stable)
        return [
            {
                "train": self._part((parts != number) & (parts >= 0), "train"),
                "val": self._part(parts == number, "val"),
            }
            for number in range(k)
        ]

    def _parts(
        self, shares: dict[str, Fraction], seed: int, stratify: Keys, group: Keys, stable: bool
    ) -> Ints:
        """Return the part of each row, in the order in which the rows are shown."""
        pipeline = self._pipeline
        seed, group = seed_of(seed), self._groups(group, stable)
        if pipeline.windows is None:
            return splits.split_rows(self._as_shown(), shares, seed, stratify, group, stable)
        given = stratify is not None or group is not None or stable
        parts = splits.split_windows(pipeline.source, pipeline.windows, shares, given)
        return parts[self._rows_at(np.arange(len(parts)))]

    def _groups(self, given: Keys, stable: bool) -> Keys:
        """Return the keys of the rows that a split keeps together: those given, or the data's own."""
        source = self._pipeline.source
        if given is None and (groups := source.provenance.root.groups(stable)) is not None:
            return groups(self._as_shown().provenance.numbers(np.arange(len(self))))
        return source.info.about.group if given is None else given

    def _part(self, chosen: Any, name: str) -> Self:
        return self._subset(np.flatnonzero(chosen))._with(split=name)

    def _subset(self, index: range | Ints) -> Self:
        """Keep the rows at the given positions of epoch 0."""
        order, source = self._pipeline.order, self._as_shown()
        if isinstance(self._pipeline.ordering, BlockShuffle):  # The rows stay in their blocks.
            source = self._pipeline.source
            index = np.sort(self._rows_at(np.asarray(index, np.int64)))
        elif isinstance(order, Shuffle):
            order = replace(order, prearranged=True)
        whole = self._pipeline.source if self._pipeline.whole is None else self._pipeline.whole
        return self._with(source=Selected(source, index), order=order, whole=whole)

    def _as_shown(self) -> Source:
        """Return the source with its rows in the order of epoch 0."""
        source, order = self._pipeline.source, self._pipeline.order
        if isinstance(self._pipeline.ordering, Sample | BlockShuffle):
            return Selected(source, self._rows_at(np.arange(len(self))))
        if isinstance(order, Shuffle) and not order.prearranged:
            return Selected(source, order.permutation(len(source), 0))
        return source
