"""JSON: one object a line, or one array of objects. Each value is kept as it is written."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, repeat
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa

from packhorse.arrays import Ints
from packhorse.errors import DataError
from packhorse.messages import printable, show
from packhorse.sources.decode import (
    Decoding,
    Records,
    chunks_of,
    decoded,
    encoding_of,
    read_records,
)
from packhorse.sources.formats import Block, Format, Parsed
from packhorse.sources.json_array import items_of
from packhorse.sources.opening import File
from packhorse.store.values import as_json, typed

MOST_COLUMNS = 10_000
_ARRAY = re.compile(rb"\s*\[")

_decode = msgspec.json.Decoder(dict).decode


@dataclass(frozen=True)
class JsonLines(Format):
    """Blank lines are skipped. A key that a line lacks is null in its row."""

    decoding: Decoding

    @property
    def unit(self) -> Literal["line"]:
        return "line"

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        chunks, limit = chunks_of(file, self.decoding), self.decoding.max_row_bytes
        first = next(chunks, (b"", file.size))
        chunks = chain([first], chunks)
        if _ARRAY.match(first[0]):
            for items, lines, done in items_of(file, chunks, limit):
                parse = partial(_parse, file, items, lines, columns)
                yield Block(sum(map(len, items)), done, parse)
            return
        for block in read_records(file, chunks, limit, partial(bytes.split, sep=b"\n")):
            yield Block(block.size, block.done, partial(_parse_lines, file, block, columns))

    def dialect(self, file: File) -> dict[str, Any]:
        array = _ARRAY.match(next(chunks_of(file, self.decoding), [b""])[0])
        return {
            "encoding": encoding_of(file, self.decoding),
            "layout": "array" if array else "lines",
        }


def _parse_lines(file: File, block: Records, columns: tuple[str, ...] | None) -> Parsed:
    filled = list(map(bool, map(bytes.strip, block.records)))
    records = list(compress(block.records, filled))
    return _parse(file, records, block.line + np.flatnonzero(filled), columns)


def _parse(
    file: File, records: list[bytes], lines: Ints, columns: tuple[str, ...] | None
) -> Parsed:
    try:
        rows = list(map(_decode, records))
    except (ValueError, RecursionError):
        rows = list(map(partial(_decode_leniently, file), records, lines.tolist()))

    found = dict.fromkeys(chain.from_iterable(rows))
    names = [name for name in found if columns is None or name in columns]
    if len(names) > MOST_COLUMNS:
        raise DataError(
            f"{printable(file.name)}, from line {lines[0]:,}: found {len(names):,} different "
            f"keys, and at most {MOST_COLUMNS:,} become columns. Choose some with columns=."
        )
    arrays = {}
    for name in names:
        values = list(map(dict.get, rows, repeat(name)))
        array = typed(values)
        arrays[name] = as_json(values) if array is None else array
    return Parsed(
        pa.table(arrays), lines, unread=tuple(name for name in found if name not in arrays)
    )


def _decode_leniently(file: File, record: bytes, line: int) -> dict[str, Any]:
    """Take what Python's own ``json`` writes, such as NaN, and explain anything else."""
    text = decoded(file, record, line).lstrip("\ufeff")  # Joined files have marks inside.
    place = f"{printable(file.name)}, line {line:,}"
    try:
        row = json.loads(text)
        json.dumps(row, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        remedy = "Mend or remove the line."
        wanted = "a JSON object" if "\n" in text else "one JSON object on each line"
        if text.strip() in ("{", "["):
            remedy = "Save the rows as one array of objects, or with one object on each line."
        place = f"{printable(file.name)}, line {line + error.lineno - 1:,}"
        raise DataError(
            f"{place}: expected {wanted}, found "
            f"{show(text[error.pos - error.colno + 1 :][:60].partition(chr(10))[0])} "
            f"({error.msg.removesuffix(' at')} at character {error.colno:,}). {remedy}"
        ) from None
    except UnicodeEncodeError as error:
        raise DataError(
            f"{place}: found {printable(error.object[error.start])}, half of a surrogate pair, "
            "which is not valid Unicode. Mend or remove the line."
        ) from None
    except (ValueError, RecursionError):
        raise DataError(
            f"{place}: a value is nested too deeply, or a number has too many digits. "
            "Mend or remove the line."
        ) from None
    if not isinstance(row, dict):
        raise DataError(
            f"{place}: expected one JSON object on each line, found {show(row)}. "
            'Save each row on a line of its own, as in {"text": "..."}.'
        )
    return row
