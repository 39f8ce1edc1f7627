"""Whether a source's rows can be cut into windows or packed, checked before the first step."""

import numpy as np

from packhorse.columns import Visit, values_of
from packhorse.errors import DataError
from packhorse.sources.base import Source

_LOOKED_AT = 64


def check_documents(source: Source, limit: int | None = None) -> None:
    """Refuse rows that have no token ids, that say more than their ids, or that exceed ``limit``."""
    source.lengths(np.empty(0, np.int64))
    _check_ids_are_all(source)
    if limit is None:
        return
    for start, lengths in source.scan_lengths():
        if (long := np.flatnonzero(lengths > limit)).size:
            raise DataError(
                f"{source.place(start + int(long[0]))}: a document may have at most {limit:,} "
                f"tokens, found {lengths[long[0]]:,}. Use longer packs, or pass "
                'overflow="split", "truncate" or "drop".'
            )


def _check_ids_are_all(source: Source) -> None:
    """Only the ids are used, so padding among them, or labels beside them, would be lost."""
    names = [name for name in ("attention_mask", "labels") if name in source.column_names]
    if not names:
        return
    rows = np.unique(
        np.linspace(0, len(source), min(len(source), _LOOKED_AT), False, dtype=np.int64)
    )
    for name, column in source.read(rows, names, Visit(0, 0, rows)).items():
        for row, value in zip(rows.tolist(), values_of(name, column), strict=True):
            if not isinstance(value, list | np.ndarray):
                continue
            if name == "labels":
                raise DataError(
                    'Windows and packs learn every token, and would ignore the column "labels". Use '
                    '.batch() to keep it, or .remove_columns("labels") to do without.'
                )
            if not np.all(value):
                raise DataError(
                    f'{source.place(row)}: its "attention_mask" has zeros, so the token ids are '
                    "padded, and the padding would be learned. Tokenize without padding."
                )
