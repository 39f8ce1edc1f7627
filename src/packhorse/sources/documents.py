"""Whether a source's rows can be cut into windows or packed, checked before the first step."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.plan.buckets import Bucketer
from packhorse.plan.overflow import first_too_long
from packhorse.sources.base import Source, read_unplanned
from packhorse.sources.columns import Column, UntypedNumbers, rows_of, values_of
from packhorse.sources.loss_masks import check_unpadded, flags_in
from packhorse.sources.provenance import by_source
from packhorse.sources.schema import ATTENTION, MASKS, OF_THE_TEXT
from packhorse.sources.sequences import all_lengths, has_lengths, sequences_of
from packhorse.sources.visit import Visit
from packhorse.util.arrays import TOKENS, Array, Ints, Ragged, as_numpy, is_array, runs

_STRETCHES, _STRETCH, _STRETCH_BYTES = 64, 1024, 4 << 20
_FIRST_ROWS, _USERS_ROWS = 64, 16
_PACKED = ("seq_lengths", "seq_start_id")
"""The columns in which TRL and Megatron list the documents of a row that they have packed."""


def check_documents(
    source: Source, limit: int | None = None, labelled: bool = False, whole: bool = True
) -> None:
    """Refuse rows that have no token ids, that say more than their ids, or that exceed ``limit``.

    The rows are not ``whole`` if they are one window of a longer stream.
    """
    _check_ids(source)
    _check_ids_are_all(source, labelled)
    kept = ("labels", ATTENTION, *MASKS, "images", "image_spans")
    check_none_dropped(source, kept, whole)
    if limit is not None and (found := first_too_long(all_lengths(source), limit)):
        row, length = found
        raise DataError(
            f"{source.provenance.place(row)}: a document may have at most {limit:,} tokens, found "
            f'{length:,}. Use longer packs, or pass overflow="split", "truncate" or "drop".'
        )


def check_parts(rows: Source, whole: bool, labelled: bool = False) -> None:
    """The same for each source of a stream's window, as a mixture shows only the columns of all."""
    for part, _, _ in by_source(rows, np.arange(len(rows))):
        check_documents(part, labelled=labelled, whole=whole)


def check_fit(source: Source, lengths: Ints, bucketer: Bucketer, first: int = 0) -> None:
    """Refuse a row that is over a bucket's budget by itself. ``lengths`` begin at row ``first``."""
    if bucketer.max_tokens is None:
        return
    over = (bucketer.widths(lengths) > bucketer.max_tokens) & (lengths <= (bucketer.limit or 2**62))
    if over.any():
        row = int(over.argmax())
        raise DataError(
            f"{source.provenance.place(first + row)}: its length is {lengths[row]:,}, which once "
            f"padded does not fit max_tokens={bucketer.max_tokens}. Raise that, or pass a max_length= "
            "that fits."
        )


def _looked_at(source: Source, name: str) -> Iterator[tuple[Ints, Column]]:
    """A column of all rows, or of evenly spaced stretches if they are many or costly."""
    size, number = (1, 4) if source.info.user_code else (_STRETCH, _STRETCHES)
    for start in range(0, len(source), max(size, -(-len(source) // number))):
        rows = np.arange(start, min(start + size, len(source)))
        rows = rows[np.cumsum(source.arrow.sizes(rows)) <= _STRETCH_BYTES]
        try:
            found = read_unplanned(source, rows, [name])[name]
        except Exception:
            if not source.info.user_code:
                raise
            continue  # Its batch will raise that, or skip the row.
        yield rows, found


def _first_below(name: str, column: Column, least: int) -> int | None:
    """The first row whose list has anything but whole numbers from ``least`` on."""
    numbers = column.numbers if isinstance(column, UntypedNumbers) else column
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
    stored = not source.info.user_code and TOKENS in source.schema.names
    # Ids that are held as unsigned numbers need no look.
    if stored and not (has_lengths(source) and _is_unsigned(source)):
        for rows, column in _looked_at(source, TOKENS):
            if (bad := _first_below(TOKENS, column, 0)) is not None:
                raise DataError(
                    f'{source.provenance.place(int(rows[bad]))}, column "{TOKENS}": expected a list of '
                    "whole "
                    f"numbers, none negative, found {show(values_of(TOKENS, column)[bad])}."
                )
    sequences_of(source).lengths(np.empty(0, np.int64))


def _is_unsigned(source: Source) -> bool:
    none = np.empty(0, np.int64)
    return sequences_of(source).locate(none, Visit(0, 0, none))[0].values.dtype.kind == "u"


def _check_ids_are_all(source: Source, labelled: bool) -> None:
    """Only the ids and their masks are used, so whatever else a row says of them would be lost."""
    names = source.schema.names
    for rows, column in islice(_looked_at(source, "labels"), "labels" in names):
        values = values_of("labels", column)[:_STRETCHES]
        if not any(np.ndim(value) for value in values):
            continue
        if not labelled:
            raise DataError(
                'This would learn every token, and ignore the column "labels". Keep it with .batch(), '
                'or with .pack(), on a stream with labels=True; or use .remove_columns("labels").'
            )
        if list(map(np.size, values)) != sequences_of(source).lengths(rows[:_STRETCHES]).tolist():
            raise DataError(
                'Packs need one of "labels" for each token. Use .batch() to keep the column as it '
                'is, or .remove_columns("labels") to do without.'
            )
    for rows, column in _looked_at(source, ATTENTION) if ATTENTION in names else ():
        check_unpadded(column, partial(_place, source, rows))
    for name in set(_PACKED) & set(names):
        for rows, column in _looked_at(source, name):
            if (
                several := flags_in(name, column, partial(_place, source, rows)).lengths() > 1
            ).any():
                raise DataError(
                    f"{_place(source, rows, int(several.argmax()))}, column {show(name)}: the row is "
                    "a pack already, and its documents would see each other. Give each document a "
                    f"row, or use .remove_columns({show(name)})."
                )
    check_loss_mask(source, packed=labelled)


def _place(source: Source, rows: Ints, at: int) -> str:
    return source.provenance.place(int(rows[at]))


def _first_rows(source: Source, names: list[str], most: int) -> list[dict[str, Any]]:
    """Some columns of the first rows, without any that the user's code fails on."""
    rows = np.arange(min(len(source), most, _USERS_ROWS if source.info.user_code else most))
    if not source.info.user_code:
        return rows_of(source.read(rows, names, Visit(0, 0, rows, raw=True))) if len(rows) else []
    found = []
    for row in rows:
        with contextlib.suppress(Exception):  # Its batch will raise that, or skip the row.
            found += rows_of(read_unplanned(source, np.array([row]), names))
    return found


def _length(value: Any) -> int | None:
    """The length of a list of numbers, or of a list of such lists."""
    if is_array(value):
        return len(value) if value.ndim and getattr(value.dtype, "kind", "f") in "biuf" else None
    if not isinstance(value, list | tuple):
        return None
    first = next((item for item in value if item is not None), 0)
    return len(value) if isinstance(first, Real | np.bool_) or _length(first) else None


def check_none_dropped(source: Source, kept: Iterable[str], whole: bool = True) -> None:
    """Refuse to leave out a column that has a value for each token, unless it says nothing."""
    known = {TOKENS, *kept, *OF_THE_TEXT}
    names = [name for name in source.schema.names if name not in known]
    if names and (first := _first_rows(source, names, 1)):
        names = [n for n in names if first[0][n] is None or _length(first[0][n]) is not None]
    rows = _first_rows(source, [TOKENS, *names], _FIRST_ROWS) if names else []
    for name in names:
        sizes = {
            (_length(row[name]), _length(row[TOKENS])) for row in rows if row[name] is not None
        }
        lacks = {None if own is None else tokens - own for own, tokens in sizes if tokens}
        # Where lengths don't vary, a few rows may agree by chance. A column that has a value for
        # each target is one short.
        varied = len(sizes) > 1
        sure = varied or whole or len(rows) >= _USERS_ROWS
        if ((lacks == {0} and sure) or (lacks == {1} and varied)) and not _is_default(source, name):
            raise dropped(name)


def dropped(name: str) -> DataError:
    """The error for a column with a value for each token that no batch would have."""
    return DataError(
        f"Column {show(name)} has a value for each token, and the batches would not have it. Use "
        f".remove_columns({show(name)}) to do without; a plain .batch(size) keeps a column that all "
        f"rows have. If it has 1 on the tokens to learn, use .rename_columns({{{show(name)}: "
        '"completion_mask"}).'
    )


def _is_default(source: Source, name: str) -> bool:
    """Whether a column holds just what a model assumes without it."""
    if name not in ("token_type_ids", "position_ids"):
        return False
    for rows, column in _looked_at(source, name):
        found = flags_in(name, column, partial(_place, source, rows))
        if (found.values != (runs(0, found.lengths()) if name == "position_ids" else 0)).any():
            return False
    return True


def check_loss_mask(source: Source, packed: bool = False) -> None:
    """Refuse a ``loss_mask`` that seems to lie on the token before each one that is learned.

    Megatron's does, beside labels that are moved on by one, and so does that of verl's single turns.
    """
    names = source.schema.names
    if "loss_mask" not in names or ("labels" in names and not packed):
        return
    wanted = [name for name in names if name in (TOKENS, ATTENTION, "labels", "loss_mask")]
    rows = [row for row in _first_rows(source, wanted, _FIRST_ROWS) if _length(row["loss_mask"])]
    signs = [_seems_shifted({n: as_numpy(value) for n, value in row.items()}) for row in rows]
    sure = "labels" in names or "position_ids" in names or len(rows) >= _USERS_ROWS
    if rows and sure and all(signs):
        gone = '["loss_mask", "labels"]' if "labels" in names else '"loss_mask"'
        raise DataError(
            f'{source.provenance.place(0)}, column "loss_mask": in this row and the next, it seems to '
            "be moved "
            "by one, with 1 on the token before each that is learned. If so, use .map(lambda row: "
            f'{{"completion_mask": [0, *row["loss_mask"][:-1]]}}, remove_columns={gone}). If not, '
            'use .rename_columns({"loss_mask": "completion_mask"}).'
        )


def _seems_shifted(row: dict[str, Array]) -> bool:
    ids, mask = row[TOKENS], row["loss_mask"]
    if any(column.shape != ids.shape for column in row.values()):
        return False
    if "labels" in row:
        on = np.flatnonzero(mask[:-1])
        labels = row["labels"][on]
        return bool((labels == ids[on + 1]).all() and (labels != ids[on]).any())
    # The last token has none after it, so such a mask ends just before the row does.
    real = mask[row[ATTENTION] != 0] if ATTENTION in row else mask
    return bool(len(real) > 1 and real[-2] and not real[-1])
