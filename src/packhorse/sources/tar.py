"""WebDataset tars: consecutive members with one key are a row. Nothing is unpacked or unpickled."""

import io
import json
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, Literal

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.messages import byte_size, described, printable, show
from packhorse.sources import decode
from packhorse.sources.formats import Block, Format, Parsed
from packhorse.sources.opening import File, streamed, unreadable
from packhorse.store.values import to_arrow

KEY = "__key__"
_LONGEST_HEADER = 1 << 20


class _Member(tarfile.TarInfo):
    """``tarfile`` takes a header that is cut short or damaged for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"it is cut short or damaged ({error})") from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.type in b"xXgLK" and self.size > _LONGEST_HEADER:
            raise tarfile.ReadError("a member's header is too long")
        return super()._proc_member(archive)  # type: ignore[misc]


@dataclass(frozen=True)
class Tar(Format):
    """A member ``a/b.seg.png`` is the column ``seg.png`` of the row ``a/b``."""

    max_row_bytes: int

    @property
    def unit(self) -> Literal["row"]:
        return "row"

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        rows: list[dict[str, Any]] = []
        size = done = 0
        with streamed(file) as (stream, tell):
            try:
                for row in self._rows(file, stream):
                    rows.append(row)
                    size += 512 + sum(map(len, row.values()))
                    if size >= decode.BLOCK_BYTES:
                        yield _block(file, rows, done, size, tell(), columns)
                        rows, size, done = [], 0, done + len(rows)
            except tarfile.TarError as error:
                yield _block(file, rows, done, size, tell(), columns)
                raise unreadable(f"{file.name}, after row {done + len(rows):,},", error) from None
        yield _block(file, rows, done, size, file.size, columns)

    def _rows(self, file: File, stream: IO[bytes]) -> Iterator[dict[str, Any]]:
        row: dict[str, Any] = {}
        size = 0
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=_Member, bufsize=1 << 16) as archive:
            while (member := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]
                folder, slash, name = member.name.removeprefix("./").rpartition("/")
                stem, _, field = name.partition(".")
                top = (folder or name).partition("/")[0]
                special = top == "__MACOSX" or (top.startswith("__") and top.endswith("__"))
                if not member.isreg() or not stem or not field or special:
                    continue
                if row.get(KEY) != folder + slash + stem:
                    if row:
                        yield row
                    row, size = {KEY: printable(folder + slash + stem)}, 0
                size += member.size
                if field.lower() in row or size > self.max_row_bytes:
                    rule = (
                        f"a row may have at most {byte_size(self.max_row_bytes)} (max_row_bytes=)"
                    )
                    raise DataError(
                        f"{printable(file.name)}, member {show(member.name)}: "
                        f"{'its row has that field already' if field.lower() in row else rule}."
                    )
                row[printable(field.lower())] = archive.extractfile(member).read()  # type: ignore[union-attr]
        if row:
            yield row


def _block(
    file: File, rows: list[Any], start: int, size: int, done: int, columns: tuple[str, ...] | None
) -> Block:
    def apart() -> Iterator[Block]:
        return (_block(file, [row], start + i, 0, done, columns) for i, row in enumerate(rows))

    return Block(size, done, partial(_parse, file, rows, start, columns), apart)


def _parse(file: File, rows: list[Any], start: int, columns: tuple[str, ...] | None) -> Parsed:
    found = dict.fromkeys(name for row in rows for name in row)
    arrays = {}
    for name in found:
        if columns is None or name in columns:
            values = [
                _value(file, start + i + 1, name, row.get(name)) for i, row in enumerate(rows)
            ]
            arrays[name] = to_arrow(name, values)
    lines = np.arange(start + 1, start + 1 + len(rows))
    return Parsed(pa.table(arrays), lines, unread=tuple(found.keys() - arrays.keys()))


def _value(file: File, row: int, name: str, data: Any) -> Any:
    """Text, numbers, JSON and arrays are decoded. All else, media too, stays bytes."""
    ending = name.rpartition(".")[2]
    try:
        if data is None or name == KEY:
            return data
        if ending in ("txt", "text", "transcript"):
            return data.decode("utf-8-sig")
        if ending in ("cls", "cls2", "index", "inx", "id"):
            return int(data)
        if ending == "npy":
            return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        return json.loads(data) if ending in ("json", "jsn") else data
    except (ValueError, RecursionError, MemoryError) as error:
        raise DataError(
            f"{printable(file.name)}, row {row:,}, column {show(name)} can't be read: "
            f"{described(error)}. Mend the row, or leave the column out with columns=."
        ) from None
