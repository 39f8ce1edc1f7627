"""Whether a source's rows can be cut into windows or packed, checked before the first step."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from packhorse.arrays import TOKENS, Ints, Ragged
from packhorse.columns import Column, Loose, Visit, values_of
from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.plan.buckets import Bucketer
from packhorse.sources.base import Source

_STRETCHES, _STRETCH, _STRETCH_BYTES = 64, 1024, 4 << 20


def check_documents(source: Source, limit: int | None = None, labelled: bool = False) -> None:
    """Refuse rows that have no token ids, that say more than their ids, or that exceed ``limit``."""
    _check_ids(source)
    _check_ids_are_all(source, labelled)
    if limit is None:
        return
    for start, lengths in source.scan_lengths():
        if (long := np.flatnonzero(lengths > limit)).size:
            raise DataError(
                f"{source.place(start + int(long[0]))}: a document may have at most {limit:,} "
                f"tokens, found {lengths[long[0]]:,}. Use longer packs, or pass "
                'overflow="split", "truncate" or "drop".'
            )


def check_parts(rows: Source, labelled: bool = False) -> None:
    """The same for each source of a stream's window, as a mixture shows only the columns of all."""
    for part, _, _ in rows.apart(np.arange(len(rows))):
        check_documents(part, labelled=labelled)


def check_fit(source: Source, lengths: Ints, bucketer: Bucketer, first: int = 0) -> None:
    """Refuse a row that is over a bucket's budget by itself. ``lengths`` begin at row ``first``."""
    if bucketer.max_tokens is None:
        return
    over = (bucketer.widths(lengths) > bucketer.max_tokens) & (lengths <= (bucketer.limit or 2**62))
    if over.any():
        row = int(over.argmax())
        raise DataError(
            f"{source.place(first + row)}: its length is {lengths[row]:,}, which once padded does "
            f"not fit max_tokens={bucketer.max_tokens}. Raise that, or pass a max_length= that fits."
        )


def _looked_at(source: Source, name: str) -> Iterator[tuple[Ints, Column]]:
    """A column of all rows, or of evenly spaced stretches if they are many or costly."""
    size, number = (1, 4) if source.user_code else (_STRETCH, _STRETCHES)
    for start in range(0, len(source), max(size, -(-len(source) // number))):
        rows = np.arange(start, min(start + size, len(source)))
        rows = rows[np.cumsum(source.sizes(rows)) <= _STRETCH_BYTES]
        try:
            found = source.look(rows, [name])[name]
        except Exception:
            if not source.user_code:
                raise
            continue  # Its batch will raise that, or skip the row.
        yield rows, found


def _first_below(name: str, column: Column, least: int) -> int | None:
    """The first row whose list has anything but whole numbers from ``least`` on."""
    numbers = column.numbers if isinstance(column, Loose) else column
    values = numbers.values if isinstance(numbers, Ragged) else numbers
    if isinstance(values, np.ndarray) and values.dtype.kind in "biu" and (values >= least).all():
        return None
    for row, value in enumerate(values_of(name, column)):
        items = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(items, list | tuple | None):
            return row
        if not all(isinstance(item, int) and item >= least for item in items or ()):
            return row
    return None


def _check_ids(source: Source) -> None:
    stored = not source.user_code and TOKENS in source.column_names
    # Ids that are held as unsigned numbers need no look.
    if stored and not (source.has_lengths and _is_unsigned(source)):
        for rows, column in _looked_at(source, TOKENS):
            if (bad := _first_below(TOKENS, column, 0)) is not None:
                raise DataError(
                    f'{source.place(int(rows[bad]))}, column "{TOKENS}": expected a list of whole '
                    f"numbers, none negative, found {show(values_of(TOKENS, column)[bad])}."
                )
    source.lengths(np.empty(0, np.int64))


def _is_unsigned(source: Source) -> bool:
    none = np.empty(0, np.int64)
    return source.locate(none, Visit(0, 0, none))[0].values.dtype.kind == "u"


def _check_ids_are_all(source: Source, labelled: bool) -> None:
    """Only the ids are used, so padding among them, or labels beside them, would be lost."""
    names = source.column_names
    for rows, column in islice(_looked_at(source, "labels"), "labels" in names):
        values = values_of("labels", column)[:_STRETCHES]
        if not any(np.ndim(value) for value in values):
            continue
        if not labelled:
            raise DataError(
                'This would learn every token, and ignore the column "labels". Keep it with .batch(), '
                'or with .pack(), on a stream with labels=True; or use .remove_columns("labels").'
            )
        if list(map(np.size, values)) != source.lengths(rows[:_STRETCHES]).tolist():
            raise DataError(
                'Packs need one of "labels" for each token. Use .batch() to keep the column as it '
                'is, or .remove_columns("labels") to do without.'
            )
    for rows, column in _looked_at(source, "attention_mask") if "attention_mask" in names else ():
        if (bad := _first_below("attention_mask", column, 1)) is not None:
            raise DataError(
                f'{source.place(int(rows[bad]))}: its "attention_mask" is not all ones, so the token '
                "ids are padded, and the padding would be learned. Tokenize without padding."
            )
