"""Finding the names of the tags of words, whose ids must agree between the splits of some data."""

from typing import Any

from packhorse.fitted.numbering import Numbering, ids_unchecked, unfitted
from packhorse.passes.column_passes import read_columns
from packhorse.sources.base import Source
from packhorse.sources.columns import plain_values
from packhorse.sources.provenance import places

_REMEDY = "Pass the same classes= to .tokenize() for each split, such as train.classes."


def tags_of(source: Source, column: str) -> list[Any]:
    """Return the distinct names in a column of lists, sorted. There are none if it holds ids."""
    from packhorse.text.tags import tags_in

    names: set[Any] = set()
    for rows, found in read_columns(source, [column], "Counting"):
        tags = tags_in(plain_values(found[column]), column, places(source, rows))
        names.update(tags.items.unique().to_pylist())
    return sorted(name for name in names if isinstance(name, str))


def unfitted_tags(source: Source, whole: Source | None, column: str, split: bool) -> list[Any]:
    """Return the tags of the data that a source is a part of, unless related data has other ids."""
    names = tags_of(source, column)
    if names and whole is not None and column in whole.schema:
        every = tags_of(whole, column)
        # A later map may have changed them.
        names = every if set(names) <= set(every) else names
    if names and not ids_unchecked.get():
        unfitted.admit(Numbering.of(source, column, names, split), source, _REMEDY)
    return names
