"""Operators that drop copies of rows, and rows that hold test items."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

from packhorse.api.subsets import SubsetOperators
from packhorse.errors import PipelineError
from packhorse.loader.rank_sync import wait_for_ranks
from packhorse.loader.view import Loadable, View
from packhorse.messages import show
from packhorse.passes.job import check_not_random
from packhorse.sources.base import Source
from packhorse.util import checks
from packhorse.util.progress import notify

if TYPE_CHECKING:
    import pyarrow as pa

    from packhorse.cleaning.dropped import DroppedRows
    from packhorse.workers.cluster import RayCluster

_FILE_NAME = re.compile(r"\w+://\S+|\S+\.(jsonl?|parquet|arrow|[ct]sv|txt)(\.\w+)?")


class CleaningOperators(SubsetOperators):
    """The operators that clean a corpus. They choose rows at once, and keep the choice in the cache."""

    def drop_duplicates(
        self,
        column: str | Iterable[str] = "text",
        near: float | None = None,
        *,
        ray: str | bool | None = None,
    ) -> Self:
        """Keep the first of the rows that agree in a column. `dropped` lists the others.

        "First" is before any `shuffle`. Texts agree whatever their Unicode form and their white
        space. Rows whose value is missing or blank all stay. The work is done now, and the choice
        is cached.

        Args:
            column: The column to compare, or several.
            near: A Jaccard similarity from 0.5 to 1. A text is also dropped if its runs of five
                characters are at least so similar to those of an earlier text.
            ray: The address of a Ray cluster to spread the work over, or True for the one at hand.

        Example:
            >>> import packhorse as ph
            >>> data = ph.from_dict({"text": ["a b", "c", "a  b"]}).drop_duplicates("text")
            >>> data["text"], data.dropped["matched_row"].to_pylist()
            (['a b', 'c'], [0])
        """
        from packhorse.cleaning.duplicates import find_duplicates

        source, columns = self._to_clean("drop_duplicates(column)", column)
        near = checked_similarity(near)
        return self._without(lambda cluster: find_duplicates(source, columns, near, cluster), ray)

    def decontaminate(
        self,
        against: Any,
        column: str | Iterable[str] = "text",
        ngram: int = 13,
        *,
        ray: str | bool | None = None,
    ) -> Self:
        """Drop each row that shares a run of words with a test item. `dropped` lists them.

        Case, accents, punctuation and spacing don't count. The work is done now, and the choice is
        cached.

        Args:
            against: The test items. Of a Dataset or a path, they are the values in `column` if it
                has that, and else in each of its columns of text. Each turn of a chat is an item,
                but for the system's. Of one file of plain text, they are each line and the whole. A
                list or a dict of Datasets or `Path` objects gives the items of each. In a list of
                strings, the strings themselves are the items.
            column: The column to search, or several. It may hold text, lists of words, or chats.
            ngram: How many words in a row make a match. A shorter item is looked for whole, and one
                of under five words matches only a row that has nothing else.
            ray: As for `drop_duplicates`.

        Example:
            >>> import packhorse as ph
            >>> data = ph.from_dict({"text": ["Quiz: how many legs has a CRAB? Ten.", "Crabs walk."]})
            >>> data.decontaminate(["How many legs has a crab?"])["text"]
            ['Crabs walk.']
        """
        from packhorse.cleaning.contamination import Contaminants, find_contaminated

        source, columns = self._to_clean("decontaminate(against)", column)
        sets = sets_in(against)
        sought = Contaminants(sets, columns, checked_ngram(ngram))
        return self._without(
            lambda cluster: find_contaminated(source, sets, sought, cluster), ray, f", {sought}"
        )

    @property
    def dropped(self) -> "pa.Table":
        """A table of the rows that `drop_duplicates` and `decontaminate` have left out, and why.

        It has the rows of each operator in turn. It stays through other operators, but is empty in
        a saved or pickled Dataset; `pyarrow.parquet.write_table` keeps it. Its columns are:

        - `row`, `origin`: the row's number in the data as it was opened, and its file and line if
          it has any.
        - `reason`: `exact`, `normalized`, `near` or `contaminated`.
        - `matched_row`, `matched_origin`: the same of the earlier row, or of the first test row
          that shares a run. Of several test sets, one from no file is called `against[0]` and so
          on.
        - `similarity`: as measured for a near copy, 1 for other copies, and null for a test item.
        """
        import pyarrow as pa

        from packhorse.cleaning.dropped import SCHEMA

        return pa.concat_tables(
            [SCHEMA.empty_table(), *(each() for each in self._pipeline.dropped)]
        )

    def _to_clean(self, call: str, column: str | Iterable[str]) -> tuple[Source, list[str]]:
        """Check that the data can be cleaned by some columns, and return its source and their names."""
        self._check_place(call)
        source, columns = self._pipeline.source, checks.names("column", column)
        check_not_random(source, call.partition("(")[0])
        for name in columns if len(source) else ():
            checks.has_column(name, source.schema.names, "Name the one to compare with column=.")
        return source, columns

    def _without(
        self, find: "Callable[[RayCluster | None], DroppedRows]", ray: Any, remark: str = ""
    ) -> Self:
        """Leave out the rows that a function finds, and say so."""
        from packhorse.workers.cluster import cluster_at

        cluster = cluster_at(ray)
        if not len(self._pipeline.source):
            return self
        with wait_for_ranks(), cluster or contextlib.nullcontext():
            found = find(cluster)
        notify(found.summary() + remark)
        return self._keep(found.kept())._with(dropped=(*self._pipeline.dropped, found.table))


def checked_similarity(near: Any) -> float | None:
    """Return ``near=`` as a float or None, if it is a similarity from which copies can be found."""
    if near is None:
        return None
    if isinstance(near, bool) or not isinstance(near, Real) or not 0.5 <= float(near) <= 1:
        raise PipelineError(f"near must be from 0.5 to 1, or None, found {show(near)}.")
    return float(near)


def checked_ngram(ngram: Any) -> int:
    """Return ``ngram=`` as a number of words."""
    return checks.whole("ngram", ngram, most=2**31)


def sets_in(against: Any) -> list[Source]:
    """Return the test sets that ``against=`` gives. Those that are texts in a list make one, last."""
    from packhorse.sources.memory import from_columns

    if isinstance(against, str | os.PathLike):
        return _read_sets(against)
    if isinstance(against, Mapping):
        against = list(against.values())
    alone = isinstance(against, Loadable | bytes) or not isinstance(against, Iterable)
    if not isinstance(against, Loadable) and hasattr(against, "columns"):  # It iterates over names.
        alone = True
    given = [against] if alone else list(against)
    texts = [str(each) for each in given if isinstance(each, str)]
    if texts and all(_FILE_NAME.fullmatch(text) or os.path.exists(text) for text in texts):
        raise PipelineError(
            f"Strings in a list are the test items themselves, and these look like paths: {show(texts)}"
            ". Pass [ph.read(path) for path in paths]."
        )
    sets = []
    for each in given:
        if isinstance(each, os.PathLike):
            sets += _read_sets(each)
        elif isinstance(each, View):
            sets.append(each._pipeline.source)
            check_not_random(sets[-1], "decontaminate")
        elif isinstance(each, Loadable):
            raise PipelineError("against= can't be a stream. Pass stream.cache(), which reads it.")
        elif not isinstance(each, str):
            raise PipelineError(
                "against must be a Dataset, a path, a list of either, or a list of texts, found "
                f"{show(each)}. For a table of another library, pass ph.from_dict(table)."
            )
    if not given:
        raise PipelineError(
            "against= is empty, so there is nothing to look for. Pass the test sets."
        )
    return [*sets, from_columns({"text": texts})] if texts else sets


def _read_sets(path: Any) -> list[Source]:
    """Open a test set. In one file of plain text, each line is an item, and so is the whole."""
    from packhorse.formats.options import ReadOptions
    from packhorse.formats.resolve import find_paths, source_of

    whole = source_of(find_paths(path, ReadOptions.of({})))
    if len(whole) > 1 or whole.provenance.root.described()["format"] != "text":
        return [whole]
    return [source_of(find_paths(path, ReadOptions.of({"rows": "line"}))), whole]
