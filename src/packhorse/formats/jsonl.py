"""JSON: one object a line, or one array of objects. Each value is kept as it is written."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, pairwise, repeat
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json

from packhorse import limits
from packhorse.errors import DataError
from packhorse.formats.base import JSON_NAME, Block, Format, ParsedBlock, check_sparsity
from packhorse.formats.json_array import items_of
from packhorse.io.decoding import (
    Decoding,
    Records,
    chunks_of,
    decode_record,
    encoding_of,
    read_records,
)
from packhorse.io.file import File, head_of
from packhorse.messages import printable, show
from packhorse.store.values import parsed_as_json, to_simple_array
from packhorse.util.arrays import Ints

SHARD_BYTES = 16 << 20
_MANY, _LONG_BYTES = 256, 256 << 10
"""Arrow is worth its start for so many lines, or for a few that are so long together."""
_PLAIN = {str: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_ARRAY = re.compile(rb"\s*\[")
_SECOND_ROW = re.compile(rb"\}[ \t\r]*\n\s*\{")
_COCO_TABLES = {
    re.compile(rb'"images"\s*:\s*\[\s*\{'): (b'"file_name"', b'"coco_url"'),
    re.compile(rb'"annotations"\s*:\s*\[\s*\{'): (b'"image_id"',),
    re.compile(rb'"categories"\s*:\s*\[\s*\{'): (b'"supercategory"', b'"synset"'),
}
"""How each of COCO's tables begins, and keys of its records. A large file's head has only the first."""
_COCO_HEAD = 1 << 20

_decode = msgspec.json.Decoder(dict).decode


@dataclass(frozen=True)
class JsonLines(Format):
    """The reader of JSON objects. Blank lines are skipped, and a key that a row lacks is null."""

    decoding: Decoding

    parallel = True

    @property
    def key(self) -> str:
        return f"JsonLines(decoding={self.decoding.key})"

    @property
    def unit(self) -> Literal["line"]:
        return "line"

    def blocks(self, file: File, columns: tuple[str, ...] | None) -> Iterator[Block]:
        if file.span is not None and not self._has_plain_lines(file):
            if file.span[0]:  # Its first shard has it all.
                return
            file = replace(file, span=None)
        chunks, limit = chunks_of(file, self.decoding), self.decoding.max_row_bytes
        first = next(chunks, (b"", file.size))
        _check_not_coco(file.name, first[0])
        array = bool(_ARRAY.match(first[0])) and file.span is None
        chunks, file = chain(iter([first]), chunks), replace(file, name=self.shard_name(file))
        del first  # Or each open shard of a stream would hold it to the end.
        if array:
            for items, lines, done in items_of(file, chunks, limit):
                yield _block_of(file, items, lines, done, columns)
            return
        for block in read_records(file, chunks, limit, partial(_cut, limit)):
            parse = partial(_parse_lines, file, block, columns)
            yield Block(block.size, block.done, parse, partial(_row_blocks, file, block, columns))

    def shards_of(self, files: Sequence[File]) -> list[tuple[File, int]]:
        """Cut large files into ranges of bytes. Each shard has the lines that begin in its range."""
        shards = []
        for file in files:
            whole = file.compression or file.member or file.name.lower().endswith(".json")
            if whole or (count := -(-file.size // SHARD_BYTES)) < 2:
                shards.append((file, file.size))
                continue
            cuts = [file.size * number // count for number in range(count + 1)]
            shards += [(replace(file, span=span), span[1] - span[0]) for span in pairwise(cuts)]
        return shards

    def is_divisible(self, file: File) -> bool:
        return len(self.shards_of([file])) > 1

    def share_of(self, file: File, share: int, shares: int) -> list[File]:
        start, stop = (file.size * number // shares for number in (share, share + 1))
        return [replace(file, span=(start, stop))]

    def shard_name(self, shard: File) -> str:
        start = shard.span[0] if shard.span else 0
        return f"{shard.name} from byte {start:,}" if start else shard.name

    def _has_plain_lines(self, file: File) -> bool:
        """Return whether a file is lines of UTF-8, so that it can be cut at any newline byte."""
        head = head_of(replace(file, span=None))
        marked = head.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in head
        array = _ARRAY.match(head.removeprefix(codecs.BOM_UTF8))
        return not marked and not array and self.decoding.encoding in (None, "utf-8")

    def dialect(self, file: File) -> dict[str, Any]:
        array = _ARRAY.match(next(chunks_of(file, self.decoding), [b""])[0])
        return {
            "encoding": encoding_of(file, self.decoding),
            "layout": "array" if array else "lines",
        }


def _check_not_coco(name: str, head: bytes) -> None:
    """Refuse a ``.json`` file of COCO's annotations, which would be read as a single row."""
    if not JSON_NAME.search(name):
        return
    head = head[:_COCO_HEAD].lstrip()
    if not head.startswith(b"{") or _SECOND_ROW.search(head):
        return
    if any(
        key in head and table.search(head) for table, keys in _COCO_TABLES.items() for key in keys
    ):
        raise DataError(
            f"{printable(name)} is a COCO annotation file: one object with tables of images, "
            "annotations and categories, which can't be read as rows. For a row for each image, with "
            'its boxes, pass format="coco". For captions, save a record for each as a .jsonl file.'
        )


def _cut(limit: int, text: bytes) -> list[bytes]:
    """Cut text into all its whole lines, as one record, and the rest.

    Lines are cut from each other only if one of them may be too long.
    """
    if len(text) > limit:
        return text.split(b"\n")
    end = text.rfind(b"\n")
    return [text] if end < 0 else [text[:end], text[end + 1 :]]


def _split_lines(file: File, block: Records, columns: tuple[str, ...] | None) -> Block:
    """Return a block with one record for each line that is not blank."""
    records = b"\n".join(block.records).split(b"\n")
    filled = list(map(bool, map(bytes.strip, records)))
    lines = block.line + np.flatnonzero(filled)
    return _block_of(file, list(compress(records, filled)), lines, block.done, columns)


def _row_blocks(file: File, block: Records, columns: tuple[str, ...] | None) -> Iterator[Block]:
    row_blocks = _split_lines(file, block, columns).row_blocks
    assert row_blocks is not None
    return row_blocks()


def _parse_lines(file: File, block: Records, columns: tuple[str, ...] | None) -> ParsedBlock:
    """Parse a block of lines with Arrow if that is safe, and otherwise one line at a time."""
    records = block.records if block.records[-1] else block.records[:-1]
    if (table := _parse_with_arrow(b"\n".join(records))) is None:
        return _split_lines(file, block, columns).parse()
    unread = [name for name in table.column_names if columns and name not in columns]
    lines = np.arange(block.line, block.line + len(table))
    return ParsedBlock(table.drop_columns(unread), lines, unread=tuple(unread))


def _block_of(
    file: File, records: list[bytes], lines: Ints, done: int, columns: tuple[str, ...] | None
) -> Block:
    def row_blocks() -> Iterator[Block]:
        return (
            _block_of(file, [each], lines[[i]], done, columns) for i, each in enumerate(records)
        )

    return Block(
        sum(map(len, records)), done, partial(_parse, file, records, lines, columns), row_blocks
    )


def _parse(
    file: File, records: list[bytes], lines: Ints, columns: tuple[str, ...] | None
) -> ParsedBlock:
    """Parse records of one object each into a table with a column for each key."""
    try:
        rows = list(map(_decode, records))
    except (ValueError, RecursionError):
        rows = list(map(partial(_decode_leniently, file), records, lines.tolist()))

    found = dict.fromkeys(chain.from_iterable(rows))
    names = [name for name in found if columns is None or name in columns]
    if len(names) > (limit := limits.JSON_KEYS).value:
        raise DataError(
            f"{printable(file.name)}, from line {lines[0]:,}: found {len(names):,} different "
            f"keys, and at most {limit} become columns. Choose some with columns=. {limit.remedy}"
        )
    if len(rows) * len(names) > limits.EMPTY_CELLS.value:
        filled = sum(map(set(names).__contains__, chain.from_iterable(rows)))
        place = f"{file.name}, from line {lines[0]:,}"
        check_sparsity(place, len(rows), len(names), filled, sum(map(len, records)))
    arrays = {}
    for name in names:
        values = list(map(dict.get, rows, repeat(name)))
        array = to_simple_array(values)
        arrays[name] = parsed_as_json(values) if array is None else array
    return ParsedBlock(
        pa.table(arrays), lines, unread=tuple(name for name in found if name not in arrays)
    )


def _parse_with_arrow(text: bytes) -> pa.Table | None:
    """Parse lines with Arrow, which is faster, if each is an object with the first's plain types."""
    data = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(data[:-1] == 10)
    if len(ends) < (_MANY if len(text) < _LONG_BYTES else 4):
        return None
    if (data[ends - 1] != ord("}")).any() or (data[ends + 1] != ord("{")).any():
        return None
    try:
        if len(first := _decode(text[: ends[0]])) > limits.JSON_KEYS.value:
            return None
        schema = pa.schema([(name, _PLAIN[type(value)]) for name, value in first.items()])
        table = arrow_json.read_json(
            pa.py_buffer(text),
            arrow_json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except (KeyError, ValueError, RecursionError, OverflowError, pa.ArrowException):
        return None
    # A whole number among floats must come back as it was written, and Arrow reads `null` as a row.
    floats = [column for column in table.columns if column.type == pa.float64()]
    if len(table) != len(ends) + 1 or not len(schema) or table.column(0).null_count:
        return None
    return None if any(pc.any(pc.equal(pc.floor(c), c)).as_py() for c in floats) else table


def _decode_leniently(file: File, record: bytes, line: int) -> dict[str, Any]:
    """Take what Python's own ``json`` writes, such as NaN, and explain anything else."""
    text = decode_record(file, record, line).lstrip("\ufeff")  # Joined files have marks inside.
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
            f"Mend or remove the line. {limits.DEEPER} For more digits, set PYTHONINTMAXSTRDIGITS."
        ) from None
    if not isinstance(row, dict):
        raise DataError(
            f"{place}: expected one JSON object on each line, found {show(row)}. "
            'Save each row on a line of its own, as in {"text": "..."}.'
        )
    return row
