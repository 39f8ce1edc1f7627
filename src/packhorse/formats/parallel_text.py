"""A guard for texts whose lines go together by number, as the two sides of a translation do.

Each side is read by itself, perhaps in another process, so the other is looked for beside it.
"""

import contextlib
import functools
import re
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from packhorse.errors import DataError
from packhorse.io.decoding import Decoding, chunks_of, read_records
from packhorse.io.file import File, find
from packhorse.messages import printable
from packhorse.util.arrays import Array

_FEW, _SIZE_RATIO = 8, 5
_WORDS = re.compile(r"([._-])")
_FIRST_OF_SPLIT = ("aa", "xaa")
_SIDE = re.compile(r"[a-z]{2,3}([-_][A-Za-z]{2,4})?|source|target")
_SHARD_OR_SPLIT = re.compile(r".*\d.*|train|dev|val|valid|validation|test")


@functools.lru_cache(256)
def check_aligned(file: File, decoding: Decoding) -> None:
    """Refuse to drop the blank lines of a file whose other side has them at other places."""
    file = replace(file, span=None)
    for path in _other_sides(Path(file.real)):
        with contextlib.suppress(DataError, OSError):  # It need not be text at all.
            other = find(str(path))
            alike = other.size / _SIZE_RATIO <= file.size <= other.size * _SIZE_RATIO
            if alike and (lines := _count_lines(file, decoding)) == _count_lines(other, decoding):
                ours, theirs = _blank_lines(file, decoding), _blank_lines(other, decoding)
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


@dataclass(frozen=True)
class _FolderNames:
    """The names in a folder that have one number of words, as arrays of names by words."""

    paths: list[Path]
    words: Array
    """A number for each distinct word."""
    parts: Array
    """Whether the word numbers a shard or names a split."""
    lettered: Array
    """Whether it is the first of the names that the command ``split`` gives."""
    numbers: dict[str, int]


@functools.lru_cache(8)
def _list_folder(folder: Path, modified: int, size: int) -> _FolderNames:
    """List a folder's names of ``size`` words, once for all of its files that may ask.

    ``modified`` only tells the cache when the folder has changed.
    """
    split = {path: _WORDS.split(path.name) for path in sorted(folder.iterdir())}
    split = {path: words for path, words in split.items() if len(words) == size}
    numbers = {word: n for n, word in enumerate(dict.fromkeys(chain(*split.values())))}
    words = np.array([[numbers[word] for word in each] for each in split.values()], np.int64)
    words = words.reshape(len(split), size)
    parts = np.array([_SHARD_OR_SPLIT.fullmatch(word) is not None for word in numbers], bool)
    lettered = np.array([word in _FIRST_OF_SPLIT for word in numbers], bool)
    return _FolderNames(list(split), words, parts[words], lettered[words], numbers)


def _other_sides(path: Path) -> list[Path]:
    """Return the files whose name, or whose folder's name, differs in one word, such as a language."""
    name_words, folder, beside = _WORDS.split(path.name), path.parent, []
    try:
        names = _list_folder(folder, folder.stat().st_mtime_ns, len(name_words))
    except OSError:
        return []
    if _SIDE.fullmatch(folder.name):
        with contextlib.suppress(OSError):
            others = sorted(folder.parent.iterdir())
            beside = [each for each in others if each != folder and _SIDE.fullmatch(each.name)]
    differs = names.words != [names.numbers.get(word, -1) for word in name_words]
    near = np.flatnonzero(np.isin(differs.sum(1), (1, 2)))
    differs = differs[near]
    folders = {each.name for each in [folder, *beside]} if beside else set()
    lettered = names.lettered[near] | [word in _FIRST_OF_SPLIT for word in name_words]
    if (differs & lettered).any() or not folders.isdisjoint(_FIRST_OF_SPLIT):
        return []
    parts = names.parts[near] | [_SHARD_OR_SPLIT.fullmatch(word) is not None for word in name_words]
    kept = ~(differs & parts).any(1)
    if len(near) + len(beside) > _FEW:
        kept &= np.array([_SIDE.fullmatch(word) is not None for word in name_words])[
            differs.argmax(1)
        ]
    sides = [names.paths[at] for at in near[kept][: 4 * _FEW]]
    if not _SHARD_OR_SPLIT.fullmatch(folder.name):
        sides += [each / path.name for each in beside if not _SHARD_OR_SPLIT.fullmatch(each.name)]
    return sides[: 4 * _FEW]


@functools.lru_cache(256)
def _count_lines(file: File, decoding: Decoding) -> int:
    ends, last = 0, b""
    for chunk, _ in chunks_of(file, decoding):
        ends, last = ends + chunk.count(b"\n"), chunk[-1:] or last
    return ends + (last != b"\n")


def _blank_lines(file: File, decoding: Decoding) -> set[int]:
    """Return the numbers of a file's blank lines."""
    found: set[int] = set()
    split = functools.partial(bytes.split, sep=b"\n")
    for block in read_records(file, chunks_of(file, decoding), decoding.max_row_bytes, split):
        filled = np.fromiter(map(len, map(bytes.strip, block.records)), bool)
        found.update((block.line + np.flatnonzero(~filled)).tolist())
    return found - {_count_lines(file, decoding) + 1}
