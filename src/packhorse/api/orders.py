"""Operators that say in which order the rows come."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

import numpy as np

from packhorse.api.arguments import in_place_error, seed_of, shuffle_of
from packhorse.api.chain import Chain
from packhorse.api.splits import Keys, check_drawable
from packhorse.errors import PipelineError, warn
from packhorse.loader.view import View
from packhorse.messages import listing, show
from packhorse.passes import column_passes
from packhorse.plan.per_class import PerClass
from packhorse.plan.sample import Sample
from packhorse.sources.base import Source
from packhorse.sources.block_source import in_blocks, redrawn_at_each_visit
from packhorse.sources.schema import Role
from packhorse.util import checks
from packhorse.util.arrays import Array
from packhorse.util.hashing import digest_bytes

_ONE_ORDER = (
    "A pipeline has one order, and .sample() draws in a random one already. Leave out .shuffle(), "
    "and pass its seed to .sample()."
)


class OrderOperators(Chain, View):
    """The operators that shuffle or sample a Dataset. A pipeline has at most one of them."""

    def shuffle(
        self,
        seed: int = 0,
        *,
        open_blocks: int | None = None,
        lanes: int | None = None,
        open_bytes: int | None = None,
    ) -> Self:
        """Give every row once an epoch, in an order that depends only on the seed and the epoch.

        It is a full permutation, and needs no table of the rows. Only data in blocks is shuffled a
        few blocks at a time: pieces of scans that are not cached, and data that is read in place.
        Other data ignores the last three arguments.

        Args:
            seed: Which order it is.
            open_blocks: How many blocks the rows are drawn from at a time, by default 10.
            lanes: The number of runs of blocks that ranks read apart, by default one for each rank.
            open_bytes: For scans, the most memory that the open and coming blocks may take.

        Example:
            >>> import packhorse as ph
            >>> rows = ph.from_dict({"x": [0, 1, 2, 3]}).shuffle(seed=0)
            >>> sorted(row["x"] for row in rows)
            [0, 1, 2, 3]
        """
        self._check_place("shuffle(seed)", after_windows=True)
        if isinstance(self._pipeline.order, Sample):
            raise PipelineError(_ONE_ORDER)
        self._check_unshuffled()
        shuffle, source = shuffle_of(seed, None, open_blocks, lanes), self._pipeline.source
        if open_bytes is not None:
            if source.blocks.bounds is not None and source.blocks.opener is None:
                raise PipelineError("open_bytes= is for scans. For row groups, pass open_blocks=.")
            shuffle = dataclasses.replace(
                shuffle, open_bytes=checks.whole("open_bytes", open_bytes)
            )
        source.blocks.keep_open(source.blocks.width(shuffle) + 2)
        source = in_blocks(source) if source.blocks.prefetched else source
        return self._with(source=source, order=shuffle)

    def sample(
        self,
        *,
        balance: Keys = None,
        weights: str | Iterable[float] | None = None,
        per_class: tuple[int, int] | None = None,
        size: int | None = None,
        replace: bool = True,
        seed: int = 0,
    ) -> Self:
        """Draw the rows of each epoch at random, by weight or by class. It replaces `shuffle`.

        The draws are the same on any number of ranks and workers, and resume exactly. They are
        exact for any number of rows, and take 16 bytes a row. A later `map` or `filter` applies to
        the rows that are drawn from. `split`, `take` and `windows` must come before.

        Args:
            balance: A column of classes, or one class for each row. Each row gets the weight 1 /
                the size of its class. For classes of 177 and 23 rows, a row's chance is 0.00282 or
                0.02174, and 200 draws hold 99 distinct rows on average.
            weights: A column, or one number for each row, in any scale. A row of weight 0 is never
                drawn.
            per_class: `(P, K)` gives every batch P distinct classes with K rows each. Follow it
                with `.batch(P * K)`. By default, `balance` is then the column of class ids, or else
                "label". Within an epoch, every class comes once before any comes again, and so does
                every row of a class. Each epoch begins that afresh. So does a longer one, after a
                million draws or as many as there are rows.
            size: The number of draws in an epoch. The default is the number of rows, which
                `per_class` rounds up to whole batches.
            replace: With False, no row comes twice in an epoch. With `weights`, heavy rows then
                tend to come first, and the default size is all that can be drawn. With `balance`,
                the classes are as even as their sizes allow, and the default is the smallest
                class's size from each.
            seed: Chooses the draws, together with the epoch.

        Example:
            >>> import packhorse as ph
            >>> ph.from_dict({"y": ["a", "a", "b"]}).sample(balance="y").probabilities.tolist()
            [0.25, 0.25, 0.5]
        """
        self._check_place("sample(...)", after_windows=True)
        pipeline = self._pipeline
        source, order = pipeline.source, pipeline.order
        if isinstance(order, Sample):
            raise PipelineError("The data is sampled already. Keep one .sample().")
        if order.shuffled:
            raise PipelineError(_ONE_ORDER)
        if source.blocks.prefetched:
            raise PipelineError(
                ".sample() jumps between rows, so it would decode a scan for each. Put .cache() "
                "just before the cut, as in scans.cache().patches(size).sample(...)."
            )
        if source.blocks.bounds is not None:
            raise in_place_error("sample")
        if per_class is not None:
            if weights is not None or not replace:
                raise PipelineError(
                    "per_class= takes the classes in turn, and a small one's rows come again. Leave "
                    "out weights= and replace=."
                )
            balance = _class_column(source) if balance is None else balance
        if (balance is None) == (weights is None):
            raise PipelineError(
                'Pass one of balance= and weights=, as in .sample(balance="label").'
            )
        seed = seed_of(seed)
        size = None if size is None else checks.whole("size", size)
        if balance is None:
            values = column_passes.weights_of(source, weights)
        else:
            values = column_passes.classes_of(source, "balance", balance)[0]
        sample = _kind_of_sample(per_class, size)(
            seed=seed,
            values=values,
            balanced=balance is not None,
            size=size,
            with_replacement=bool(replace),
            name=digest_bytes(values)[:16],
        )
        check_drawable(sample)
        if pipeline.held_out:
            warn(
                f"The split {show(pipeline.split)} is sampled, so a metric on it no longer describes "
                "the real data. Sample only the training split."
            )
        return self._with(source=redrawn_at_each_visit(pipeline.source), order=sample)

    @property
    def probabilities(self) -> Array:
        """For each row beneath ``sample``, the chance that a draw with replacement gives it."""
        order = self._pipeline.order
        if not isinstance(order, Sample):
            raise PipelineError("Rows have probabilities only after .sample().")
        weights = order.weights / order.weights.max()
        return np.asarray(weights / weights.sum())


def _class_column(source: Source) -> str:
    """Return the column whose classes ``per_class`` draws, if only one can be meant."""
    schema = source.schema
    names = schema.having(Role.CLASS) or ["label"] * ("label" in schema)
    if len(names) != 1:
        raise PipelineError(
            f"per_class= needs to know which of {listing(names or schema.names)} has the classes. "
            "Name it with balance=."
        )
    return names[0]


def _kind_of_sample(per_class: Any, size: int | None) -> Callable[..., Sample]:
    """Check ``per_class``, and return what makes the order."""
    if per_class is None:
        return Sample
    if not isinstance(per_class, tuple | list) or len(per_class) != 2:
        raise PipelineError(
            "per_class must be a number of classes and of rows for each, such as (16, 4), found "
            f"{show(per_class)}."
        )
    classes, each = (checks.whole("Each of per_class", n, most=2**15) for n in per_class)
    if size is not None and (extra := -size % (classes * each)):
        raise PipelineError(
            f"size must be whole batches of {classes * each:,} rows, such as {size + extra:,}, found "
            f"{size:,}."
        )
    return partial(PerClass, classes=classes, each=each)
