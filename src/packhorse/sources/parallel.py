"""Texts whose lines go together by their numbers, as the two sides of a translation do.

Each side is read by itself, perhaps in another process, so the other is looked for beside it.
"""

import contextlib
import functools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from packhorse.errors import DataError
from packhorse.messages import printable
from packhorse.sources.decode import Decoding, chunks_of, read_records
from packhorse.sources.opening import File, find

_FEW, _SIZE_RATIO = 8, 5
_SIDE = re.compile(r"[a-z]{2,3}([-_][A-Za-z]{2,4})?|source|target")
_SHARD_OR_SPLIT = re.compile(r".*\d.*|train|dev|val|valid|validation|test")


@functools.lru_cache(256)
def check_aligned(file: File, decoding: Decoding) -> None:
    """Refuse to drop the blank lines of a file whose other side has them at other places."""
    file = replace(file, span=None)
    for path in _sides(Path(file.real)):
        with contextlib.suppress(DataError, OSError):  # It need not be text at all.
            other = find(str(path))
            alike = other.size / _SIZE_RATIO <= file.size <= other.size * _SIZE_RATIO
            if alike and (lines := _lines(file, decoding)) == _lines(other, decoding):
                ours, theirs = _blanks(file, decoding), _blanks(other, decoding)
                # With more, they part paragraphs, and the two are of one length by chance.
                if ours != theirs and max(len(ours), len(theirs)) <= max(3, lines // 10):
                    break
    else:
        return
    raise DataError(
        f"{printable(file.name)} and {printable(path.name)} have {lines:,} lines each, and line "
        f"{min(ours ^ theirs):,} is blank in only one. Without their blank lines they would be "
        'shifted against each other. Pass blank_lines="keep" if their lines go together, or '
        'blank_lines="drop" if not.'
    )


def _sides(path: Path) -> list[Path]:
    """The files whose name, or whose folder's name, differs in one word, such as a language."""
    words, found = re.split(r"([._-])", path.name), {}
    with contextlib.suppress(OSError):
        for other in sorted(path.parent.iterdir()):
            theirs = re.split(r"([._-])", other.name)
            pairs = [(a, b) for a, b in zip(words, theirs, strict=False) if a != b]
            if len(theirs) == len(words) and 0 < len(pairs) <= 2:
                found[other] = [word for pair in pairs for word in pair]
        if _SIDE.fullmatch(name := path.parent.name):
            for folder in sorted(path.parent.parent.iterdir()):
                if folder.name != name and _SIDE.fullmatch(folder.name):
                    found[folder / path.name] = [name, folder.name]
    if any(
        {"aa", "xaa"} & set(differing) for differing in found.values()
    ):  # As `split` names them.
        return []
    return [
        other
        for other, differing in found.items()
        if not any(map(_SHARD_OR_SPLIT.fullmatch, differing))
        and (len(found) <= _FEW or _SIDE.fullmatch(differing[0]))
    ][: 4 * _FEW]


@functools.lru_cache(256)
def _lines(file: File, decoding: Decoding) -> int:
    ends, last = 0, b""
    for chunk, _ in chunks_of(file, decoding):
        ends, last = ends + chunk.count(b"\n"), chunk[-1:] or last
    return ends + (last != b"\n")


def _blanks(file: File, decoding: Decoding) -> set[int]:
    found: set[int] = set()
    split = functools.partial(bytes.split, sep=b"\n")
    for block in read_records(file, chunks_of(file, decoding), decoding.max_row_bytes, split):
        filled = np.fromiter(map(len, map(bytes.strip, block.records)), bool)
        found.update((block.line + np.flatnonzero(~filled)).tolist())
    return found - {_lines(file, decoding) + 1}
