"""The columns that say which of a row's tokens are learned, as TRL, verl and Megatron name them.

A mask has 1 on each token that is predicted, and a row with several learns what they all allow.
Windows copy token ids alone, so they get each id that is not learned as ``~id``, which is
negative, and ``unmark`` then puts both the ids and the labels right.
"""

from dataclasses import replace

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.sources.base import Source, read_unplanned
from packhorse.sources.columns import Column, Columns, UntypedNumbers, join_columns, values_of
from packhorse.sources.operators import Operator
from packhorse.sources.provenance import by_source, places
from packhorse.sources.schema import ATTENTION, DOCUMENT_COLUMNS, LABELS, LOSS_COLUMNS, masks_in
from packhorse.sources.sequences import (
    Sequences,
    check_lengths,
    integer_runs,
    sequences_of,
    token_runs,
)
from packhorse.sources.steps import Place
from packhorse.sources.visit import Visit
from packhorse.util.arrays import (
    IGNORE,
    TOKENS,
    Array,
    Ints,
    Ragged,
    as_numpy,
    as_ragged,
    offsets_of,
    read_only,
    runs,
)

_TOKENS_AT_ONCE = 1 << 22


def has_masks(source: Source) -> bool:
    """Return whether rows have a column that may mark tokens as not learned, or as padding."""
    return any(name != TOKENS and name in DOCUMENT_COLUMNS for name in source.schema.names)


def flags_in(name: str, column: Column, place: Place) -> Ragged:
    """Return a column of lists of numbers or truths as runs that lie end to end from 0."""
    numbers = column.numbers if isinstance(column, UntypedNumbers) else column
    if isinstance(numbers, np.ndarray) and numbers.ndim == 2:
        numbers = as_ragged(numbers)
    if isinstance(numbers, Ragged) and numbers.values.ndim == 1:
        offsets = numbers.offsets
        return Ragged(numbers.values[offsets[0] : offsets[-1]], offsets - offsets[0])
    values = values_of(name, column)
    rows = list(map(as_numpy, values))
    for at, row in enumerate(rows):
        if row.ndim != 1 or row.dtype.kind not in "biuf":
            raise DataError(
                f"{place(at)}, column {show(name)}: expected a list with 0 or 1 for each token, "
                f"found {show(values[at])}. Leave the column out with .remove_columns()."
            )
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return Ragged(np.concatenate([np.empty(0, bool), *rows]), offsets_of(lengths))


def not_per_token(place: str, name: str, tokens: int, found: int) -> DataError:
    """Return the error for a column that should be as long as the token ids."""
    return DataError(
        f"{place}, column {show(name)}: expected one value for each of the {tokens:,} tokens, "
        f"found {found:,}. If a .map() adds or removes tokens, change this column alike in it. "
        "Otherwise leave the column out with .remove_columns()."
    )


def _allowed(name: str, column: Column, whole: Ints, place: Place) -> Array:
    """Return which tokens one mask allows, end to end, in rows of the lengths ``whole``."""
    mask = flags_in(name, column, place)
    lengths, allowed = mask.lengths(), mask.values != 0
    # verl's mask of a response leaves out the prompt before it.
    if (odd := lengths > whole if name == "response_mask" else lengths != whole).any():
        at = int(odd.argmax())
        raise not_per_token(place(at), name, int(whole[at]), int(lengths[at]))
    if (weighted := allowed != mask.values).any():
        at = int(weighted.argmax())
        raise DataError(
            f"{place(int(mask.offsets.searchsorted(at, 'right')) - 1)}, column {show(name)}: a "
            f"token is learned or not, so expected 0 or 1, found {show(mask.values.item(at))}. "
            f'To get such weights in a .batch(), use .rename_columns({{"{name}": "weights"}}).'
        )
    if len(allowed) == whole.sum():
        return np.asarray(allowed)
    spread = np.zeros(whole.sum(), bool)
    spread[runs(whole.cumsum() - lengths, lengths)] = allowed
    return spread


def learned_tokens(columns: Columns, whole: Ints, place: Place) -> Array:
    """Return which tokens all the masks allow, end to end, in rows of the lengths ``whole``."""
    allowed = np.ones(whole.sum(), bool)
    for name in masks_in(columns):
        allowed &= _allowed(name, columns[name], whole, place)
    return allowed


def check_unpadded(column: Column, place: Place) -> None:
    """Refuse rows that are to be joined to others, if their ``attention_mask`` shows padding."""
    mask = flags_in(ATTENTION, column, place)
    if not mask.values.all():
        at = int(mask.offsets.searchsorted(np.argmax(mask.values == 0), "right")) - 1
        raise DataError(
            f'{place(at)}: its "{ATTENTION}" is not all ones, so the token ids are padded, and the '
            "padding would be learned. Tokenize without padding; or keep the entries where it is 1 "
            "in a .map(), and put .cache() after that."
        )


def masked_labels(labels: Ragged, columns: Columns, place: Place) -> Ragged:
    """Return the labels of rows that have no padding, with -100 wherever a mask has 0."""
    if ATTENTION in columns:
        check_unpadded(columns[ATTENTION], place)
    if not masks_in(columns):
        return labels
    offsets = labels.offsets
    values = labels.values[offsets[0] : offsets[-1]].astype(np.int64, copy=False)
    allowed = learned_tokens(columns, labels.lengths(), place)
    return Ragged(np.where(allowed, values, IGNORE), offsets - offsets[0])


def locate_marked(source: Source, rows: Ints, visit: Visit) -> tuple[Ragged, Ints] | None:
    """Locate some rows' token ids, with ``~id`` for each that is not learned. None without masks."""
    parts = by_source(source, rows)
    if not any(has_masks(part) for part, _, _ in parts):
        return None
    pieces = [
        _marked_ids(part, part_rows, replace(visit, draws=visit.draws[at]))
        for part, at, part_rows in parts
    ]
    whole = join_columns(TOKENS, pieces)
    assert isinstance(whole, Ragged)
    back = np.argsort(np.concatenate([at for _, at, _ in parts]))
    return Ragged(read_only(whole.values), read_only(whole.offsets)), back


def _marked_ids(source: Source, rows: Ints, visit: Visit) -> Ragged:
    # One read, as a random map would give the ids and their masks other draws in two.
    columns = source.read(rows, [n for n in source.schema.names if n in DOCUMENT_COLUMNS], visit)
    ids = token_runs(source, columns.pop(TOKENS), rows)
    if source.info.user_code:
        check_lengths(source, rows, ids.lengths())
    place = places(source, rows)
    if ATTENTION in columns:
        check_unpadded(columns[ATTENTION], place)
    if not masks_in(columns):
        return ids
    allowed = learned_tokens(columns, ids.lengths(), place)
    return Ragged(np.where(allowed, ids.values, ~ids.values), ids.offsets)


def unmark(ids: Array, labels: Array) -> None:
    """Restore the ids that were copied from ``locate_marked``, and take their labels away."""
    np.invert(ids, out=ids, where=ids < 0)
    labels[labels < 0] = IGNORE


class MaskedDocuments(Operator):
    """Documents whose token ids are located with ``~id`` for each that is not learned."""

    def sequences(self, column: str) -> Sequences | None:
        inner, plain = self.inner, self.inner.sequences(column)
        if plain is None or column != TOKENS:
            return plain
        return Sequences(
            plain.lengths,
            lambda rows, visit: locate_marked(inner, rows, visit) or plain.locate(rows, visit),
        )


def count_learned(source: Source, rows: Ints, starts: Ints, stops: Ints) -> Ints:
    """Count the labels in some spans of rows, by their masks and any labels of their own."""
    names = [name for name in source.schema.names if name != TOKENS and name in LOSS_COLUMNS]
    lengths, counts = sequences_of(source).lengths(rows), np.empty(len(rows), np.int64)
    cuts = np.flatnonzero(np.diff(lengths.cumsum() // _TOKENS_AT_ONCE)) + 1
    for some in np.split(np.arange(len(rows)), cuts):
        place = places(source, rows[some])
        columns, whole = read_unplanned(source, rows[some], names), lengths[some]
        allowed = learned_tokens(columns, whole, place)
        if LABELS in columns:
            labels = integer_runs(LABELS, columns[LABELS], place)
            allowed &= _allowed(
                LABELS, replace(labels, values=labels.values != IGNORE), whole, place
            )
        if ATTENTION in columns:  # Nothing predicts the first token after padding.
            seen = _allowed(ATTENTION, columns[ATTENTION], whole, place)
            allowed &= seen & np.roll(seen, 1)
        before, begins = offsets_of(allowed), offsets_of(whole)[:-1]
        last = np.minimum(stops[some], whole)
        counts[some] = before[begins + last] - before[begins + np.minimum(starts[some], last)]
    return counts


def count_targets(source: Source, rows: Ints, starts: Ints, lengths: Ints) -> Ints | None:
    """Count the labels in pieces of documents, unless the user's code decides that.

    The first token of a piece has none.
    """
    targets = np.maximum(0, lengths - 1)
    for part, at, part_rows in by_source(source, rows):
        if masks_in(part.schema.names):
            if part.info.user_code:
                return None
            targets[at] = count_learned(part, part_rows, starts[at] + 1, starts[at] + lengths[at])
    return targets
