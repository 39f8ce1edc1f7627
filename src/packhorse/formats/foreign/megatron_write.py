"""Writing token ids as Megatron's ``PREFIX.bin`` and ``PREFIX.idx``, with one sequence a document."""

import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.errors import DataError, StoreError
from packhorse.messages import printable
from packhorse.sources.base import PASS_ROWS, Source
from packhorse.sources.column_data import ArrowColumn
from packhorse.sources.sequences import checked_lengths, contiguous_tokens, no_tokens
from packhorse.store.files import map_file, sync, writing
from packhorse.store.layout import single
from packhorse.store.lock import hidden_sibling, locked
from packhorse.store.types import common_schema, conform, is_list
from packhorse.util.arrays import TOKENS, Array, Ints, Ragged, offsets_of
from packhorse.util.progress import Progress

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")
"""The magic, the version, the code of the type, the sequences, and the documents plus one."""
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}

_LONGEST_SEQUENCE = 2**31 - 1
_MASK = "attention_mask"
_AT_ONCE = 1 << 22


def pair_paths(prefix: str | os.PathLike[str]) -> tuple[Path, Path]:
    """Return the ``.bin`` and the ``.idx`` that a prefix, or either of them, names."""
    name = os.fspath(prefix)
    name = name[:-4] if name.endswith((".bin", ".idx")) else name
    return Path(name + ".bin"), Path(name + ".idx")


def write_megatron(source: Source, prefix: Path, *, overwrite: bool) -> None:
    """Write the column ``input_ids``, as uint16 where it fits and else as int32 or int64.

    The index gets its name last, so a pair that can be opened is whole.
    """
    data, index = pair_paths(prefix)
    staging = hidden_sibling(index, "building")
    with locked(index):
        for path in (data, index):
            if path.is_dir() or (os.path.lexists(path) and not overwrite):
                raise StoreError(
                    f"{printable(path)} exists. Choose another prefix, or replace the files with "
                    "overwrite=True (--overwrite on the command line)."
                )
        try:
            with writing(data.parent):
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir()
            _stage(source, staging)
            with writing(data.parent):
                index.unlink(missing_ok=True)
                os.replace(staging / "bin", data)
                os.replace(staging / "idx", index)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _stage(source: Source, folder: Path) -> None:
    """Write both files in a temporary folder, widening the ids' type whenever one does not fit."""
    kind = _type_for((source.info.vocabulary.size or 1) - 1)
    with writing(folder.parent):
        (folder / "bin").touch()
        (folder / "lengths").touch()
    with Progress(f"Writing {source.info.label} for Megatron") as progress:
        for lengths, ids, share in _documents(source):
            with writing(folder.parent):
                _append(folder / "lengths", lengths.astype(np.int64))
                for piece in _pieces(ids):
                    if (needed := _type_for(int(piece.max()))).itemsize > kind.itemsize:
                        _widen(folder, kind, needed)
                        kind = needed
                    _append(folder / "bin", piece.astype(kind, copy=False))
            progress.update(share)
    with writing(folder.parent):
        lengths = map_file(folder / "lengths").view(np.int64)
        if not lengths.any():
            raise DataError(
                f"{source.info.label} has no tokens, and Megatron can't open an empty file."
            )
        with open(folder / "idx", "wb") as file:
            _write_index(file, lengths, kind)
        sync(folder / "bin")
        sync(folder / "idx")


def _documents(source: Source) -> Iterator[tuple[Ints, Array, float]]:
    """Yield some documents at a time: their lengths, their ids end to end, and the share done."""
    if (runs := contiguous_tokens(source)) is not None:
        _check_columns(source.schema.names)
        if _MASK not in source.schema:
            for start in range(0, len(runs), PASS_ROWS):
                rows = np.arange(start, min(start + PASS_ROWS, len(runs)))
                lengths = checked_lengths(runs, rows)
                ids = runs.values[runs.offsets[start] : runs.offsets[start + len(rows)]]
                _check_ids(source, start, lengths, ids)
                yield lengths, ids, (start + len(rows)) / len(runs)
            return
    start = 0
    for part in source.arrow.parts(()):
        if len(part.table):
            _check_columns(part.table.column_names)
            runs = _runs_in(source, part.table)
            ids = runs.values[runs.offsets[0] : runs.offsets[-1]]
            _check_ids(source, start, runs.lengths(), ids)
            yield runs.lengths(), ids, part.share
            start += len(runs)


def _runs_in(source: Source, table: pa.Table) -> Ragged:
    """Return a table's token ids, and refuse them if its attention mask shows padding."""
    used = table.select([name for name in (TOKENS, _MASK) if name in table.column_names])
    used = conform(used, common_schema([used.schema]))
    has_ids = TOKENS in used.column_names
    if not has_ids or (found := ArrowColumn(used.field(0), single(used[0])).runs) is None:
        raise no_tokens(source)
    masked = _MASK in used.column_names and is_list(used[_MASK].type)
    if masked and not pc.list_flatten(used[_MASK]).to_numpy().all():
        raise DataError(
            f'{source.info.label}: its "attention_mask" is not all ones, so the token ids are padded, '
            "and Megatron would learn the padding. Tokenize without padding."
        )
    return found


def _check_columns(names: list[str]) -> None:
    if "labels" in names:
        raise DataError(
            'Megatron\'s files hold token ids alone, so the column "labels" would be lost. Save a '
            'store instead, or use .remove_columns("labels").'
        )


def _check_ids(source: Source, start: int, lengths: Ints, ids: Array) -> None:
    if ids.size and ids.dtype != np.uint16 and not 0 <= ids.min() <= ids.max() < 2**63:
        at = int(ids.argmin() if ids.min() < 0 else ids.argmax())
        row = start + int(np.searchsorted(offsets_of(lengths), at, "right")) - 1
        place = f"Row {row:,}" if source.info.user_code else source.provenance.place(row)
        raise DataError(
            f'{place}, column "{TOKENS}": expected token ids from 0 to 2**63 - 1, found {ids[at]}.'
        )


def _type_for(largest: int) -> np.dtype[Any]:
    return np.dtype("<u2" if largest < 2**16 else "<i4" if largest < 2**31 else "<i8")


def _pieces(array: Array) -> Iterator[Array]:
    return (array[start : start + _AT_ONCE] for start in range(0, len(array), _AT_ONCE))


def _append(path: Path, array: Array) -> None:
    with open(path, "ab") as file:
        file.write(np.ascontiguousarray(array).data)


def _widen(folder: Path, old: np.dtype[Any], new: np.dtype[Any]) -> None:
    """Write the ids so far again in a wider type."""
    with open(folder / "bin", "rb") as narrow, open(folder / "wide", "wb") as wide:
        while data := narrow.read(_AT_ONCE * old.itemsize):
            wide.write(np.frombuffer(data, old).astype(new).data)
    os.replace(folder / "wide", folder / "bin")


def _write_index(file: IO[bytes], documents: Ints, kind: np.dtype[Any]) -> None:
    """Write the index for documents of some lengths: sequences' lengths, their bytes, documents."""
    total = sum(int(_sequence_counts(some).sum()) for some in _pieces(documents))
    code = next(code for code, name in TYPES.items() if kind == name)
    file.write(HEADER.pack(MAGIC, 1, code, total, len(documents) + 1))
    for some in _pieces(documents):
        file.write(_sequence_lengths(some).astype("<i4").data)
    done = 0
    for some in _pieces(documents):
        starts = done + offsets_of(_sequence_lengths(some))
        file.write((starts[:-1] * kind.itemsize).astype("<i8").data)
        done = int(starts[-1])
    file.write(bytes(8))
    done = 0
    for some in _pieces(documents):
        ends = done + np.cumsum(_sequence_counts(some))
        file.write(ends.astype("<i8").data)
        done = int(ends[-1])


def _sequence_counts(documents: Ints) -> Ints:
    """Count each document's sequences. Their lengths are int32, so a longer document takes several."""
    return np.maximum(1, -(-documents // _LONGEST_SEQUENCE))


def _sequence_lengths(documents: Ints) -> Ints:
    counts = _sequence_counts(documents)
    lengths = np.full(counts.sum(), _LONGEST_SEQUENCE)
    lengths[np.cumsum(counts) - 1] = documents - (counts - 1) * _LONGEST_SEQUENCE
    return lengths
