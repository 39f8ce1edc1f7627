"""Rows that hold a list of words and a tag for each, as arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.errors import DataError
from packhorse.messages import count, listing, show
from packhorse.sources.steps import Place
from packhorse.store.types import canonical, is_list
from packhorse.store.values import to_python
from packhorse.util.arrays import IGNORE, Ints, offsets_of


class FlatLists(NamedTuple):
    """A column of lists: all their items end to end, and where each row's begin."""

    items: pa.Array
    offsets: Ints

    def row_of(self, item: int) -> int:
        """Return the row that an item belongs to."""
        return int(self.offsets.searchsorted(item, "right")) - 1


def words_in(values: pa.Array | list[Any], column: str, place: Place) -> FlatLists:
    """Check that each row of a column is a list of texts, and return them."""
    rule = "a list of words", "Mend the row, or split its text into words in a .map()."
    words = _lists_in(values, column, place, rule, pa.types.is_large_string)
    return words._replace(items=words.items.cast(pa.large_string()))


def tags_in(values: pa.Array | list[Any], column: str, place: Place) -> FlatLists:
    """Check that each row of a column is a list of names or of whole numbers, and return them."""
    rule = "a list of names or of ids", "Mend the row, or leave it out with .filter()."
    return _lists_in(
        values, column, place, rule, lambda k: k == pa.large_string() or pa.types.is_integer(k)
    )


def _lists_in(
    values: pa.Array | list[Any],
    column: str,
    place: Place,
    rule: tuple[str, str],
    fits: Callable[[pa.DataType], bool],
) -> FlatLists:
    if not isinstance(values, list) and (found := _flattened(values, fits)) is not None:
        return found
    rows = values if isinstance(values, list) else to_python(values)
    if (found := _flattened(rows, fits)) is not None:
        return found
    good, bad = 0, len(rows)  # The lengths of a beginning that converts, and of one that does not.
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if _flattened(rows[:middle], fits) else (good, middle)
    raise DataError(
        f"{place(good)}, column {show(column)}: expected {rule[0]}, found {show(rows[good])}. {rule[1]}"
    )


def _flattened(rows: pa.Array | list[Any], fits: Callable[[pa.DataType], bool]) -> FlatLists | None:
    """Return rows as flat lists, or None if any is no list or has an item of another type."""
    if not len(rows):
        return FlatLists(pa.nulls(0), np.zeros(1, np.int64))
    # Among lists, Arrow would take a text for a list of letters.
    if isinstance(rows, list) and not set(map(type, rows)) <= {list, tuple, np.ndarray}:
        return None
    try:
        array = pa.array(rows) if isinstance(rows, list) else rows
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    if not is_list(kind := canonical(array.type)) or array.null_count:
        return None
    items = array.flatten()
    if not len(items):
        items = pa.nulls(0)
    elif items.null_count or not fits(kind.value_type):
        return None
    else:
        items = items.cast(kind.value_type)
    return FlatLists(items, offsets_of(pc.list_value_length(array).to_numpy()))


def tag_ids(
    tags: FlatLists, words: FlatLists, classes: Sequence[Any], column: str, place: Place
) -> Ints:
    """Return the id of each word's tag. Numbers are ids already, unless the classes are numbers."""
    have, need = np.diff(tags.offsets), np.diff(words.offsets)
    for row in np.flatnonzero(have != need)[:1].tolist():
        raise DataError(
            f"{place(row)}, column {show(column)}: expected one tag for each of "
            f"{count(need[row], 'word')}, found {have[row]:,}. Mend the row, or leave it out "
            "with .filter()."
        )
    coded = tags.items.dictionary_encode() if len(tags.items) else None
    if coded is None:
        return np.empty(0, np.int64)
    known = {name: id for id, name in enumerate(classes)} | {IGNORE: IGNORE}
    numbered = all(isinstance(name, str) for name in classes)
    codes, ids = coded.indices.to_numpy(), []
    for code, tag in enumerate(coded.dictionary.to_pylist()):
        is_id = numbered and isinstance(tag, int) and 0 <= tag < (len(classes) or 2**31)
        if not is_id and tag not in known:
            row = tags.row_of(int(np.argmax(codes == code)))
            wanted = f"one of {listing(classes)}" if classes else "an id from 0 on, or -100"
            raise DataError(
                f"{place(row)}, column {show(column)}: expected {wanted}, found the tag "
                f"{show(tag)}. Pass classes= with the names of all tags, in the order of their ids."
            )
        ids.append(tag if is_id else known[tag])
    return np.asarray(np.array(ids, np.int64)[codes])


def with_spaces(words: pa.Array) -> pa.Array:
    """Put a space before each word that has none, as ``add_prefix_space=True`` does."""
    return pc.replace_substring_regex(words, "^([^ ])", r" \1", max_replacements=1)
