"""Checks, made before the first step, that rows can be packed, cut into windows or bucketed."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.plan.buckets import Bucketer
from packhorse.plan.overflow import first_too_long
from packhorse.sources.base import Source
from packhorse.sources.columns import Column, UntypedNumbers, take_rows, values_of
from packhorse.sources.loss_masks import check_unpadded, flags_in
from packhorse.sources.provenance import by_source, places
from packhorse.sources.sampling import (
    FEW_ROWS,
    SAMPLE_ROWS,
    first_rows,
    list_length,
    per_token_columns,
    read_stretches,
)
from packhorse.sources.schema import (
    ATTENTION,
    DISPENSABLE_COLUMNS,
    DOCUMENT_COLUMNS,
    LABELS,
    MODEL_INPUTS,
    SAMPLE_COLUMNS,
    WEIGHTS,
)
from packhorse.sources.sequences import all_lengths, has_lengths, sequences_of
from packhorse.sources.visit import Visit
from packhorse.util.arrays import TOKENS, Array, Ints, Ragged, as_numpy, runs

_PACKED = ("seq_lengths", "seq_start_id")
"""The columns in which TRL and Megatron list the documents of a row that they have packed."""


def check_documents(
    source: Source,
    limit: int | None = None,
    columns: tuple[str, ...] = DOCUMENT_COLUMNS,
    whole: bool = True,
) -> None:
    """Refuse rows that have no token ids, that say more than is used, or that exceed ``limit``.

    ``columns`` are those that the batches are made from. The rows are not ``whole`` if they are one
    window of a longer stream.
    """
    _check_ids(source)
    _check_ids_are_all(source, labelled=LABELS in columns)
    check_none_dropped(source, (*columns, *SAMPLE_COLUMNS), whole)
    if limit is not None and (found := first_too_long(all_lengths(source), limit)):
        row, length = found
        raise DataError(
            f"{source.provenance.place(row)}: a document may have at most {limit:,} tokens, found "
            f'{length:,}. Use longer packs, or pass overflow="split", "truncate" or "drop".'
        )


def check_parts(rows: Source, whole: bool, columns: tuple[str, ...] = DOCUMENT_COLUMNS) -> None:
    """Check the documents of each source of a stream's window, as a mixture hides some columns."""
    for part, _, _ in by_source(rows, np.arange(len(rows))):
        check_documents(part, columns=columns, whole=whole)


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


def _is_whole(item: object) -> bool:
    """Return whether a value is a whole number, as Python, NumPy or torch gives one."""
    return isinstance(item.tolist() if hasattr(item, "tolist") else item, int)


def _first_below(name: str, column: Column, least: int) -> int | None:
    """Return the first row whose list has anything but whole numbers from ``least`` on."""
    numbers = column.numbers if isinstance(column, UntypedNumbers) else column
    values = numbers.values if isinstance(numbers, Ragged) else numbers
    if isinstance(values, np.ndarray) and values.dtype.kind in "biu" and (values >= least).all():
        return None
    for row, value in enumerate(values_of(name, column)):
        items = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(items, list | tuple | None):
            return row
        if not all(
            (type(item) is int or _is_whole(item)) and item >= least for item in items or ()
        ):
            return row
    return None


def _check_ids(source: Source) -> None:
    """Refuse token ids that are missing, or that are not lists of whole numbers from 0 on."""
    stored = not source.info.user_code and TOKENS in source.schema
    # Ids that are held as unsigned numbers need no look.
    if stored and not (has_lengths(source) and _is_unsigned(source)):
        for rows, column in read_stretches(source, TOKENS):
            if (bad := _first_below(TOKENS, column, 0)) is not None:
                raise DataError(
                    f'{source.provenance.place(int(rows[bad]))}, column "{TOKENS}": expected a list of '
                    f"whole numbers, none negative, found {show(values_of(TOKENS, column)[bad])}."
                )
    sequences_of(source).lengths(np.empty(0, np.int64))


def _is_unsigned(source: Source) -> bool:
    none = np.empty(0, np.int64)
    return sequences_of(source).locate(none, Visit(0, 0, none))[0].values.dtype.kind == "u"


def _check_ids_are_all(source: Source, labelled: bool) -> None:
    """Refuse labels, padding or packing in the rows that joining their ids would lose."""
    names = source.schema.names
    if made := [n for n in source.info.about.tokenized if n == LABELS and n in names]:
        raise DataError(
            f"The {show(made[0])} are targets or the tags of words, and this would take them for the "
            'next tokens of a text. Use .batch() or .bucket(), or .remove_columns("labels").'
        )
    for rows, column in islice(read_stretches(source, "labels"), "labels" in names):
        values = values_of("labels", take_rows(column, np.arange(min(len(rows), SAMPLE_ROWS))))
        if not any(np.ndim(value) for value in values):
            continue
        if not labelled:
            raise DataError(
                'This would learn every token, and ignore the column "labels". Keep it with .batch(), '
                'or with .pack(), on a stream with labels=True; or use .remove_columns("labels").'
            )
        if list(map(np.size, values)) != sequences_of(source).lengths(rows[:SAMPLE_ROWS]).tolist():
            raise DataError(
                'Packs need one of "labels" for each token. Use .batch() to keep the column as it '
                'is, or .remove_columns("labels") to do without.'
            )
    for rows, column in read_stretches(source, ATTENTION) if ATTENTION in names else ():
        check_unpadded(column, places(source, rows))
    for name in set(_PACKED) & set(names):
        for rows, column in read_stretches(source, name):
            place = places(source, rows)
            if (several := flags_in(name, column, place).lengths() > 1).any():
                raise DataError(
                    f"{place(int(several.argmax()))}, column {show(name)}: the row is "
                    "a pack already, and its documents would see each other. Give each document a "
                    f"row, or use .remove_columns({show(name)})."
                )
    check_loss_mask(source, packed=labelled)


def check_none_dropped(source: Source, kept: Iterable[str], whole: bool = True) -> None:
    """Refuse to leave out a column that has a value for each token, unless it says nothing."""
    for name in per_token_columns(source, (*kept, *DISPENSABLE_COLUMNS), whole):
        if not _is_default(source, name):
            raise dropped_column(name)


def dropped_column(name: str) -> DataError:
    """Return the error for a column with a value for each token that no batch would have."""
    if name == WEIGHTS:
        return DataError(
            'Column "weights" has a value for each token, and the batches would not have it. Use '
            '.pack(length, keep=["weights"]), or .remove_columns("weights") to weigh all alike.'
        )
    return DataError(
        f"Column {show(name)} has a value for each token, and the batches would not have it. Use "
        f".remove_columns({show(name)}) to do without; .pack(length, keep=) and a plain .batch(size) "
        "keep a column that all rows have. If it has 1 on the tokens to learn, use "
        f".rename_columns({{{show(name)}: "
        '"completion_mask"}).'
    )


def _is_default(source: Source, name: str) -> bool:
    """Return whether a column holds just what a model assumes without it."""
    if name not in MODEL_INPUTS:
        return False
    for rows, column in read_stretches(source, name):
        found = flags_in(name, column, places(source, rows))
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
    rows = [row for row in first_rows(source, wanted) if list_length(row["loss_mask"])]
    signs = [_seems_shifted({n: as_numpy(value) for n, value in row.items()}) for row in rows]
    certain = "labels" in names or "position_ids" in names or len(rows) >= FEW_ROWS
    if rows and certain and all(signs):
        gone = '["loss_mask", "labels"]' if "labels" in names else '"loss_mask"'
        raise DataError(
            f'{source.provenance.place(0)}, column "loss_mask": in this row and the next, it seems to '
            "be moved by one, with 1 on the token before each that is learned. If so, use "
            '.map(lambda row: {"completion_mask": [0, *row["loss_mask"][:-1]]}, '
            f"remove_columns={gone}). If not, "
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
