"""Operators that add columns to rows, by a key or by position, and that sort rows."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.api.subsets import SubsetOperators
from packhorse.errors import DataError, PipelineError
from packhorse.loader.row_numbers import check_lined_up
from packhorse.messages import listing, show
from packhorse.passes.job import check_not_random
from packhorse.passes.key_columns import key_column
from packhorse.passes.times import as_times, looks_like_dates
from packhorse.sources.base import Source
from packhorse.sources.beside import Beside, WithGaps
from packhorse.sources.memory import from_columns
from packhorse.sources.pandas_index import is_series
from packhorse.sources.schema import Role
from packhorse.sources.selected import Projected, Selected
from packhorse.util import checks
from packhorse.util.arrays import TOKENS

if TYPE_CHECKING:
    from packhorse.passes.matching import Matcher

_TWO_NAMES = 'If the table has another name for the key, pass both, as in on={"image": "id"}.'


class JoinOperators(SubsetOperators):
    """The operators that pair a Dataset's rows with other values, or sort them. They copy no media."""

    def join(
        self,
        table: Any,
        on: str | Iterable[str] | Mapping[str, str],
        *,
        columns: str | Iterable[str] | Mapping[str, str] | None = None,
        match: Literal["exact", "path", "name", "stem"] = "exact",
        ignore_zeros: bool = False,
        missing: Literal["error", "drop", "keep"] = "error",
        repeated: Literal["error", "first", "last"] = "error",
    ) -> Self:
        """Give each row the columns of the row in a table that has the same key.

        The rows keep their order and their origins, and many may have one key. Only the keys are
        read, so no image is decoded. Loader states and caches know the joined values.

        Args:
            table: A Dataset, a path, a dict of columns, or a table of pandas, Polars or Arrow.
            on: The key column, a list of them, or a dict from this data's names to the table's.
            columns: The table's columns to add, or `{"old": "new"}` to rename them too. A name that
                the data has already is an error.
            match: How the first key column is compared. For files, `"path"` compares as many
                folders as both sides have, and `"name"` the file's name. `"stem"` compares the name
                without an ending such as `.jpg` or `.nii.gz`. Two files that would share a key are
                an error.
            ignore_zeros: Take `007` and `7` for one key.
            missing: What becomes of a row whose key is empty or is not in the table: `"error"`,
                `"drop"`, or `"keep"` to give it None.
            repeated: What becomes of a key that the table has twice: `"error"`, or the `"first"` or
                the `"last"` row counts.

        Example:
            >>> import packhorse as ph
            >>> files = ph.from_dict({"file": ["b.png", "a.png"]})
            >>> files.join({"id": ["a", "b"], "age": [30, 41]}, on={"file": "id"}, match="stem")[0]
            {'file': 'b.png', 'age': 41}
        """
        from packhorse.passes.matching import MATCHES, JoinSide, Matcher

        self._check_place("join(table, on)")
        checks.one_of("match", match, MATCHES)
        checks.one_of("missing", missing, ("error", "drop", "keep"))
        checks.one_of("repeated", repeated, ("error", "first", "last"))
        source, other, keys = self._pipeline.source, _table_source(table), _name_pairs("on", on)
        for side, names, whose in ((source, keys, "data"), (other, keys.values(), "table")):
            for name in names:
                remedy = f"Those are the {whose}'s. {_TWO_NAMES}"
                checks.has_column(name, side.schema.names, remedy)
        added = _added_columns(other, columns, keys)
        self._check_new(added, 'Choose or rename the table\'s, as in columns={"old": "new"}.')
        sides = JoinSide.of(source, list(keys)), JoinSide.of(other, list(keys.values()))
        matcher, more = Matcher(*sides, match, bool(ignore_zeros)), Projected(other, added)
        rows = matcher.rows(missing, repeated)
        if (found := rows >= 0).all() or missing == "drop":
            kept = self if found.all() else self._keep(np.flatnonzero(found))
            joined = kept._beside(Selected(more, rows[found]))
            return joined._with_whole_joined(matcher, more, missing, repeated)
        if needed := more.schema.having(Role.TOKENS, Role.IMAGE, Role.MASK, Role.BOXES, Role.SOUND):
            raise PipelineError(
                f'missing="keep" would leave rows without {listing(needed)}, of which no batch can '
                'be made. Pass missing="drop", or leave that out with columns=.'
            )
        return self._beside(WithGaps(more, rows))

    def add_column(self, name: str, values: Any) -> Self:
        """Add a column, with one value for each row in the order that the rows show.

        After a shuffle, that is the order of epoch 0. Each value stays with its row in later
        epochs.

        A pandas Series is refused if its index may stand for other rows, as after a shuffle or a
        sort. If its order is right, pass `series.to_numpy()`.

        Args:
            name: The new column's name.
            values: A list, an array, a tensor, or a column of pandas or Arrow, as long as the data.

        Example:
            >>> import packhorse as ph
            >>> ph.from_dict({"x": [1, 2]}).add_column("name", ["a", "b"])[1]
            {'x': 2, 'name': 'b'}
        """
        self._check_place("add_column(name, values)", after_sample=False)
        self._check_new(checks.names("name", [name]), "Leave it out first, with .remove_columns().")
        if isinstance(values, Mapping):
            raise PipelineError(
                "A dict has keys, so pair it with the rows by those: "
                f'.join({{"id": list(values), {show(name)}: list(values.values())}}, on="id").'
            )
        more = from_columns(
            values.to_frame(name).reset_index(drop=True) if is_series(values) else {name: values}
        )
        check_lined_up(f"Column {show(name)}", values, self._pipeline, len(self))
        if self._pipeline.order.shuffled:
            more = Selected(more, np.argsort(self._rows_at(np.arange(len(self)))))
        return self._beside(more)

    def sort(
        self,
        by: str | Iterable[str],
        *,
        descending: bool | Iterable[bool] = False,
        format: str | None = None,
    ) -> Self:
        """Put the rows in the order of one column or several. It can't follow `shuffle`.

        Numbers go by size, and text by code point. Text that spells dates goes by time. Equal rows
        keep their order, and missing values come last.

        Args:
            by: The column or columns.
            descending: One bool for all columns, or one for each.
            format: How dates are spelled, as for `split`.

        Example:
            >>> import packhorse as ph
            >>> ph.from_dict({"day": ["13/1/2021", "2/2/2020"]}).sort("day")["day"]
            ['2/2/2020', '13/1/2021']
        """
        self._check_place("sort(by)", after_sample=False)
        if self._pipeline.order.shuffled:
            raise PipelineError(
                "The data is shuffled, so each epoch would undo .sort(). Leave out .shuffle(), or "
                "put it after .sort()."
            )
        source, names = self._pipeline.source, checks.names("by", by)
        check_not_random(source, "sort")
        falls = list(descending) if isinstance(descending, Iterable) else [descending] * len(names)
        if len(falls) != len(names) or not all(isinstance(each, bool | np.bool_) for each in falls):
            raise PipelineError(
                f"descending must be True or False, or one such for each of {listing(names)}; found "
                f"{show(descending)}."
            )
        keys = [_sort_keys(source, name, format, len(names) == 1) for name in names]
        ways = [(str(at), "descending" if each else "ascending") for at, each in enumerate(falls)]
        order = pc.sort_indices(pa.table(keys, [name for name, _ in ways]), ways)
        return self._keep(order.to_numpy().astype(np.int64))

    def _with_whole_joined(
        self, matcher: "Matcher", more: Source, missing: str, repeated: str
    ) -> Self:
        """Join the data that was split too, so that its parts number the joined classes alike."""
        whole = self._pipeline.whole
        if whole is None or self._pipeline.split is None or whole.info.user_code:
            return self
        try:
            rows = replace(matcher, data=matcher.data.of(whole, matcher.data.names)).rows(
                missing, repeated
            )
        except DataError:  # The table is for this part alone.
            return self
        found = np.flatnonzero(rows >= 0)
        return self._with(whole=Beside(Selected(whole, found), Selected(more, rows[found])))

    def _check_new(self, names: Iterable[str], remedy: str) -> None:
        own = self.column_names
        if not own and len(self):
            raise PipelineError(
                "Columns are added to rows that are dicts. Name the parts of these first, as in "
                '.map(lambda row: {"x": row[0], "y": row[1]}).'
            )
        if clashes := [name for name in names if name in own]:
            raise PipelineError(f"The data has a column {listing(clashes)} already. {remedy}")

    def _beside(self, more: Source) -> Self:
        whole = self._pipeline.whole
        if whole is not None and any(name in whole.schema for name in more.schema.names):
            whole = None  # Its column of that name is another, and must not number these classes.
        return self._with(source=Beside(self._pipeline.source, more), whole=whole)


def _table_source(table: Any) -> Source:
    """Open the table of a join, whose rows must be cheap to read in any order."""
    from packhorse.formats.options import ReadOptions
    from packhorse.formats.resolve import find_paths, source_of

    if isinstance(table, str | os.PathLike):
        return source_of(find_paths(table, ReadOptions()))
    if not isinstance(table, SubsetOperators):
        if not isinstance(table, Mapping) and not hasattr(table, "shape"):
            raise PipelineError(
                "join takes a Dataset, a path, a dict of columns, or a table such as a DataFrame; "
                f"found {show(table)}."
            )
        return from_columns(table)
    table._check_place("join(table, on)", after_sample=False)
    source = table._as_shown()
    if source.schema.having(Role.VOLUME):
        raise PipelineError("The table is joined to the scans. Write scans.join(table, on=).")
    beneath = table._pipeline.source
    if source.info.user_code or source.info.random or beneath.blocks.bounds is not None:
        raise PipelineError(
            "The table's rows are read in any order, so they can't be mapped, random, or read in "
            "place. Write data.join(table.cache(), on=), and put random steps after the join."
        )
    return source


def _name_pairs(argument: str, given: Any) -> dict[str, str]:
    """Return names, or a dict of them, as a dict."""
    names = checks.names(argument, given)
    others = checks.names(argument, given.values()) if isinstance(given, Mapping) else names
    if len(others) < len(names):
        raise PipelineError(f"The names in {argument} must differ, found {show(given)}.")
    return dict(zip(names, others, strict=True))


def _added_columns(table: Source, columns: Any, keys: dict[str, str]) -> dict[str, str]:
    """Return the new name of each column that a join adds, with the table's name for it."""
    if columns is None:
        media = set(
            table.schema.having(Role.IMAGE, Role.MASK, Role.SOUND)
        )  # More than their paths.
        columns = [name for name in table.schema.names if name not in set(keys.values()) - media]
        if not columns:
            raise PipelineError(
                "The table has only its keys, so there is nothing to add. To keep the rows that it "
                "lists, write data.select(np.isin(data[key], keys))."
            )
    chosen = _name_pairs("columns", columns)
    for name in chosen:
        checks.has_column(name, table.schema.names)
    return {new: old for old, new in chosen.items()}


def _sort_keys(source: Source, name: str, format: str | None, alone: bool) -> pa.Array:
    if name == TOKENS:
        raise PipelineError("Token ids have no order. For batches of like lengths, use .bucket().")
    keys = key_column(source, name)
    if not looks_like_dates(keys) and not (alone and format is not None):
        return keys
    return as_times(
        keys, format, lambda row: f"{source.provenance.place(row)}, column {show(name)}"
    )
