"""Which file of one column goes with which of another, by their names."""

import os
import re
from typing import Any

_WORD = re.compile(r"\d+|[^\W\d_]+")

Key = tuple[str, ...]


def _telling(names: list[str]) -> list[Key]:
    """The words and numbers of each name, but for those that all begin or end with."""
    words = [[w.lstrip("0") for w in _WORD.findall(name.lower())] for name in names]
    for _ in range(2):
        shared = next(
            (at for at, each in enumerate(zip(*words, strict=False)) if len(set(each)) > 1), None
        )
        shared = min(map(len, words)) if shared is None else shared
        words = [each[shared:][::-1] for each in words]
    return list(map(tuple, words))


def _keys(paths: list[str]) -> list[list[Key]]:
    """The ways in which the paths tell their scans apart: by all of them, the file, or the folder."""
    folders, files = zip(*(os.path.split(os.path.normpath(path)) for path in paths), strict=True)
    found = [_telling(list(names)) for names in (paths, files, folders)]
    return [keys for keys in found if len(set(keys)) == len(paths)]


def matching(ours: list[str], theirs: list[str]) -> list[int] | None:
    """For each of ``ours``, the place of the same scan in ``theirs``. None if the names don't say.

    >>> matching(["ct/P1.nii", "ct/P1_2.nii"], ["P01_2_seg.nii", "P01_seg.nii"])
    [1, 0]
    """
    candidates = _keys(theirs)
    for keys in _keys(ours):
        for others in candidates:
            places: dict[Any, int] = {key: place for place, key in enumerate(others)}
            if places.keys() == set(keys):
                return [places[key] for key in keys]
    return None
