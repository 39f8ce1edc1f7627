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
        """Keep the rows for which a function is true.

        It makes one pass now, with progress, and keeps an index of the rows. It is refused after
        random code, since it would fix one draw for every epoch.

        Args:
            function: Takes a row, and returns whether to keep it.
            batched: The function takes a dict of columns instead, and returns one bool for each
                row.
            workers: How many workers run it. `"auto"` starts them where they are faster.

        Example:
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
        """Leave out the rows that have a missing value. Empty text counts as missing.

        Args:
            columns: The columns to look at. The default is all.

        Example:
            >>> import packhorse as ph
            >>> len(ph.from_dict({"x": [1.5, None, 2.5]}).drop_missing())
            2
        """
        self._check_place("drop_missing(columns)")
        source = self._pipeline.source
        check_not_random(source, "drop_missing")
        names = source.schema.names if columns is None else checks.names("columns", columns)
        return self._keep(column_passes.complete_rows(source, names))

    def select(self, indices: Iterable[int] | Iterable[bool]) -> Self:
        """Keep some rows, by their numbers or by a mask. After a shuffle, both go by epoch 0.

        Args:
            indices: The numbers of the rows, in the order that they will have; or one bool for each
                row.

        Example:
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
        """Keep the first rows. After a shuffle, they are the first of epoch 0.

        Args:
            n: How many. If there are fewer, all are kept.
        """
        self._check_place("take(n)", after_windows=True, after_sample=False)
        rows = range(len(self))[: checks.whole("n", n, least=0)]
        return self._check_leaks("take()", self._subset(rows))

    def skip(self, n: int) -> Self:
        """Leave out the first rows, and keep exactly those that `take(n)` leaves.

        It is refused where the two parts would share the tokens of windows, or the slices of a
        scan.

        Args:
            n: How many to leave out.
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
        """Divide the rows into a dict of disjoint parts that together hold every row.

        The result depends only on the data and the seed. Rows keep their order within a part. A
        split takes 8 bytes a row.

        Args:
            shares: By each part's name, fractions that add up to 1, or numbers of rows that add up
                to all. A part that would be empty is an error.
            seed: Chooses the split.
            stratify: A column of classes, or one class for each row. Each class is shared out
                within one row of its due, and the largest part gets every class.
            group: A column of keys, or one key for each row. Rows with one key, such as a patient,
                stay together. The shares are still of rows, and are met as closely as the groups
                allow; with `stratify`, so are those of each class. By default, slices and patches
                are grouped by their scan.
            stable: Make a row's part depend only on its group, so that adding data moves no old
                row. Without `group` it depends on the row's values, or on a media file's path, and
                equal rows stay together. The shares hold only on average, so it can't be
                stratified.
            order: A column of times or numbers, or one for each row. The first part gets the
                earliest rows, and the last part the latest. Equal times stay in one part.
                `stratify` and `stable` are then refused, `seed` has no effect, and a `group` that
                would lie in two parts is an error.
            format: How the times of `order` are spelled, in the codes of `strptime`, such as
                `"%d/%m/%Y"`.

        Example:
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
        """Make splits for cross-validation, as a list of dicts with `"train"` and `"val"`.

        Every row is in exactly one `"val"`.

        Args:
            k: The number of folds.
            seed: Chooses the folds.
            stratify: The classes to share out evenly, as for `split`.
            group: The keys of rows that must stay together, as for `split`.
            stable: Keep old rows in their folds when data is added, as for `split`.

        Example:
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
        if group is None and (
            pipeline.source.info.about.rates or pipeline.source.info.about.speech
        ):
            from packhorse.passes.overlaps import overlapping_segments

            group = overlapping_segments(self._as_shown())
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
