"""WebDataset tars: consecutive members with one key are a row. Nothing is unpacked or unpickled."""

import codecs
import io
import json
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, repeat
from typing import IO, Any, Literal

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.formats.base import Block, Format, ParsedBlock, check_sparsity
from packhorse.formats.npy import HEADER_FAULTS
from packhorse.formats.tarfile_internals import ForwardStream, TarReader
from packhorse.io import decoding
from packhorse.io.file import File, open_stream, unreadable
from packhorse.messages import byte_size, described, listing, printable, show
from packhorse.store import revisions
from packhorse.store.values import to_arrow

KEY = "__key__"
_KINDS = {
    **dict.fromkeys(("txt", "text", "transcript"), "text"),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), "int"),
    **dict.fromkeys(("json", "jsn"), "json"),
    "npy": "array",
}


@dataclass(frozen=True)
class Tar(Format):
    """The reader of WebDataset tars.

    A member ``a/b.seg.png`` is the column ``seg.png`` of the row ``a/b``.
    """

    max_row_bytes: int

    holds_gil = True

    @property
    def key(self) -> str:
        return f"Tar(max_row_bytes={self.max_row_bytes!r})"

    @property
    def revision(self) -> object:
        return revisions.TAR

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        rows: list[dict[str, Any]] = []
        size = done = 0
        with open_stream(file) as (stream, tell):
            try:
                for row in rows_in(file, stream, "r|", self.max_row_bytes, _contents):
                    rows.append(row)
                    size += 512 + sum(map(len, row.values()))
                    if size >= decoding.BLOCK_BYTES:
                        yield _block(file, rows, done, size, tell(), columns)
                        rows, size, done = [], 0, done + len(rows)
            except tarfile.TarError as error:
                yield _block(file, rows, done, size, tell(), columns)
                raise unreadable(f"{file.name}, after row {done + len(rows):,},", error) from None
        yield _block(file, rows, done, size, file.size, columns)


def make_reader(text: decoding.Decoding) -> Tar:
    """Make the reader of tars, which takes only the limit on a row's size."""
    return Tar(text.max_row_bytes)


def rows_in(
    file: File,
    stream: IO[bytes],
    mode: Literal["r|", "r:"],
    limit: int,
    entry: Callable[[TarReader, tarfile.TarInfo, str], Any],
) -> Iterator[dict[str, Any]]:
    """Yield each row as a dict of its key, and of what ``entry`` makes of each of its members."""
    row: dict[str, Any] = {}
    size = 0
    earlier: dict[int, frozenset[str]] = {}
    forms: dict[tuple[str, ...], frozenset[str]] = {}

    def checked(row: dict[str, Any]) -> dict[str, Any]:
        """Refuse a row that is the rest of an earlier one. Another whole sample may reuse its key."""
        form = tuple(row)
        fields = forms.get(form) or forms.setdefault(form, frozenset(form[1:]))
        before = earlier.setdefault(hash(row[KEY]), fields)
        if before is not fields and before.isdisjoint(fields):
            raise DataError(
                f"{printable(file.name)}: the members of {show(row[KEY])} are not next to each other: "
                f"{listing(sorted(fields))} comes apart from {listing(sorted(before))}, so each would "
                "make half a row. Pack the files again in order, with tar --sort=name."
            )
        return row

    with TarReader(fileobj=ForwardStream(stream) if mode == "r|" else stream) as archive:
        for member in iter(archive.next, None):
            folder, slash, name = printable(member.name).removeprefix("./").rpartition("/")
            stem, _, field = name.partition(".")
            top = (folder or name).partition("/")[0]
            special = top == "__MACOSX" or (top.startswith("__") and top.endswith("__"))
            if not stem or not field or special:
                continue
            if member.type != tarfile.REGTYPE and not member.isreg():
                if not (member.islnk() or member.issym()):
                    continue
                raise DataError(
                    f"{printable(file.name)}, member {show(member.name)} is a link, and has no "
                    "contents. Pack the files again, with tar --dereference --hard-dereference."
                )
            key, field = folder + slash + stem, field.lower()
            if row.get(KEY) != key:
                if row:
                    yield checked(row)
                row, size = {KEY: key}, 0
            size += member.size
            if field in row or size > limit:
                rule = f"a row may have at most {byte_size(limit)} (max_row_bytes=)"
                raise DataError(
                    f"{printable(file.name)}, member {show(member.name)}: "
                    f"{'its row has that field already' if field in row else rule}."
                )
            row[field] = entry(archive, member, field)
        if archive.is_followed():
            raise DataError(
                f"{printable(file.name)}: another archive follows the end of its first, as when tars "
                "are joined with cat. Read the tars as they were, or join them with tar --concatenate."
            )
    if row:
        yield checked(row)


def _contents(archive: TarReader, member: tarfile.TarInfo, field: str) -> bytes:
    return archive.contents(member)


def _block(
    file: File, rows: list[Any], start: int, size: int, done: int, columns: tuple[str, ...] | None
) -> Block:
    def row_blocks() -> Iterator[Block]:
        return (_block(file, [row], start + i, 0, done, columns) for i, row in enumerate(rows))

    return Block(size, done, partial(_parse, file, rows, start, columns), row_blocks)


def _parse(file: File, rows: list[Any], start: int, columns: tuple[str, ...] | None) -> ParsedBlock:
    found = dict.fromkeys(name for row in rows for name in row)
    check_fields(file.name, rows, len(found if columns is None else columns))
    arrays = {}
    for name in found:
        if columns is None or name in columns:
            values = list(map(dict.get, rows, repeat(name)))
            if kind_of(name) != "bytes":
                values = list(map(value_of, repeat(file), count(start + 1), repeat(name), values))
            arrays[name] = to_arrow(name, values)
    lines = np.arange(start + 1, start + 1 + len(rows))
    return ParsedBlock(pa.table(arrays), lines, unread=tuple(found.keys() - arrays.keys()))


def check_fields(place: str, rows: list[dict[str, Any]], fields: int) -> None:
    """Refuse rows that have few fields in common, as when names differ only after their first dot."""
    members = sum(map(len, rows))
    check_sparsity(place, len(rows), fields, members, 16 * members)


def kind_of(name: str) -> str:
    """Return what a field is decoded as: "text", "int", "json" or "array"; or else "bytes"."""
    return _KINDS.get(name.rpartition(".")[2], "bytes")


def value_of(file: File, row: int, name: str, data: Any) -> Any:
    """Decode a member that is text, a number, JSON or an array. All else, media too, stays bytes."""
    kind = kind_of(name)
    try:
        if data is None:
            return data
        if kind == "text":
            return data.removeprefix(codecs.BOM_UTF8).decode()
        if kind == "int":
            return int(data)
        if kind == "array":
            return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        return json.loads(data) if kind == "json" else data
    except (ValueError, RecursionError, MemoryError, *HEADER_FAULTS) as error:
        raise DataError(
            f"{printable(file.name)}, row {row:,}, column {show(name)} can't be read: "
            f"{described(error)}. Mend the row, or leave the column out with columns=."
        ) from None
