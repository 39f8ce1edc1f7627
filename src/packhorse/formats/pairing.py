"""Pairing the files of one column with those of another, or with ids, by their names."""

import os
import re
from itertools import product
from typing import TypeVar

_WORD = re.compile(r"\d+|[^\W\d_]+")

_NameWords = tuple[str, ...]
K = TypeVar("K")


def closest_keys(ours: list[list[K]], theirs: list[list[K]]) -> tuple[list[K], list[K]]:
    """Of several ways to name the files of two columns, return the first two that share most names.

    >>> closest_keys([["a", "b"]], [["a_mask", "c_mask"], ["a", "c"]])
    (['a', 'b'], ['a', 'c'])
    """
    pairs = product(ours, theirs)
    return max(pairs, key=lambda pair: len(set(pair[0]).intersection(pair[1])), default=([], []))


def _words(name: str) -> _NameWords:
    return tuple(word.lstrip("0") for word in _WORD.findall(name.lower()))


def _distinguishing_words(names: list[str]) -> list[_NameWords]:
    """Return the words and numbers of each name, but for those that all begin or end with."""
    words = list(map(_words, names))
    for _ in range(2):
        shared = next(
            (at for at, each in enumerate(zip(*words, strict=False)) if len(set(each)) > 1), None
        )
        shared = min(map(len, words)) if shared is None else shared
        words = [each[shared:][::-1] for each in words]
    return words


def _candidate_keys(paths: list[str]) -> list[list[_NameWords]]:
    """Return the keys that tell the scans apart: by the whole path, by the file, or by the folder."""
    folders, files = zip(*(os.path.split(os.path.normpath(path)) for path in paths), strict=True)
    found = [_distinguishing_words(list(names)) for names in (paths, files, folders)]
    return [keys for keys in found if len(set(keys)) == len(paths)]


def match_names(ours: list[str], theirs: list[str]) -> list[int] | None:
    """Return the place in ``theirs`` of each scan of ``ours``, or None if the names don't say.

    >>> match_names(["ct/P1.nii", "ct/P1_2.nii"], ["P01_2_seg.nii", "P01_seg.nii"])
    [1, 0]
    """
    keys, others = closest_keys(_candidate_keys(ours), _candidate_keys(theirs))
    places = {key: place for place, key in enumerate(others)}
    return [places[key] for key in keys] if keys and places.keys() == set(keys) else None


def find_ids(paths: list[str], ids: list[str]) -> list[int | None]:
    """Return for each path the place of the id that it spells: the longest, if only one is.

    >>> find_ids(["a/case_10_t1", "a/case_2_t1", "a/case_2_b_t1", "a/x"], ["Case-2", "case_10"])
    [1, 0, 0, None]
    """
    exact = {id: place for place, id in enumerate(ids)}
    places: dict[_NameWords, int | None] = {}
    for place, words in enumerate(map(_words, ids)):
        places[words] = None if words in places else place
    paths = list(map(os.path.normpath, paths))
    start = len(os.path.dirname(os.path.commonprefix(paths)))  # noqa: RUF071
    names = [path[start:] for path in paths]
    # A bare number may also be part of what all names have, as 1 is of "t1".
    bare = len(paths) > 1 and all(map(str.isdecimal, ids))
    lengths, found = sorted({len(words) for words in places if words}, reverse=True), []
    words_of_names = _distinguishing_words(names) if bare else map(_words, names)
    for name, words in zip(names, words_of_names, strict=True):
        spelled: set[int | None] = {exact[part] for part in name.split(os.sep) if part in exact}
        for length in lengths:
            runs = (words[at : at + length] for at in range(len(words) - length + 1))
            spelled = spelled or {places[run] for run in runs if run in places}
        found.append(spelled.pop() if len(spelled) == 1 else None)
    return found
