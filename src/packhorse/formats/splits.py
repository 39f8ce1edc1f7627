"""Telling by their names which files make which split, with the rule of the ``datasets`` library."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from packhorse.errors import DataError, PipelineError
from packhorse.messages import listing, printable, show

ALL = "all"
Splits = dict[str, list[str]]
"""The names of each split's files."""

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF = {word: split for split, words in _WORDS.items() for word in words}
_WORD = re.compile(rf"(?<![^-._ 0-9/])({'|'.join(_SPLIT_OF)})(?=[-._ 0-9/])")
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-[0-9]{5}-of-[0-9]{5}[^/]*\.[^/]*\Z")
_FEW = 3


class SeveralSplits(DataError):
    """The error for data that holds several ``splits`` when none was chosen."""

    splits: Sequence[str] = ()


def splits_of(names: Sequence[str]) -> Splits:
    """Return the splits of a repository that has no card. If no name marks one, all is for training.

    >>> splits_of(["train/a.csv", "test/train_routes.csv"])
    {'train': ['train/a.csv'], 'test': ['test/train_routes.csv']}
    """
    for rule in _rules():
        if found := _group_by(names, rule):
            return found
    return {"train": list(names)}


def files_of(place: str, splits: Mapping[str, list[str]], split: str | None) -> list[str]:
    """Return the files of the chosen split, and refuse any that are in another split too."""
    if split == ALL and ALL not in splits:
        return list(dict.fromkeys(name for names in splits.values() for name in names))
    if split is None and len(splits) > 1:
        error = SeveralSplits(
            f"{printable(place)} needs split=. Its splits are: {listing(splits)}. If they only look "
            'like splits, or are to be read as one, pass split="all".'
        )
        error.splits = list(splits)
        raise error
    if (split := split or next(iter(splits))) not in splits:
        raise DataError(
            f"{printable(place)} has no split {show(split)}. Its splits are: {listing(splits)}."
        )
    chosen = set(splits[split])
    for other, names in splits.items():
        if other != split != ALL and other != ALL and (shared := chosen.intersection(names)):
            raise DataError(
                f"{printable(place)}: {listing(sorted(shared), 3)} would be in both {show(split)} and "
                f"{show(other)}. Leave out split=, and name the files that you mean in the path."
            )
    return splits[split]


def choose(place: str, paths: list[str], split: str | None, samples: bool = False) -> list[str]:
    """Return those of a folder's files that are to be read for a split, or when none is named.

    Only what follows the folder that all the files are in tells them apart. ``samples`` says that
    each file may be one row, so that a word such as "train" may be in a name by chance.
    """
    if split == ALL:
        return paths
    folder = _shared_folder(paths)
    if split is None and not _may_hold_several("\n".join(path[len(folder) :] for path in paths)):
        return paths
    folder_name = folder[:-1].rpartition("/")[2].lower()
    splits = _splits_in_folder(paths, len(folder), folder_name == "data", split)
    if split is None:
        return files_of(place, splits, None) if _are_splits(splits, len(paths), samples) else paths
    if (
        len(splits) < 2
        and _splits_named_in(f"{folder_name}/") == {split}
        and splits.keys() <= {split}
    ):
        return paths
    if not splits:
        raise PipelineError(f"{printable(place)} has no splits, so leave out split=.")
    return files_of(place, splits, split)


def folders_of(paths: list[str], split: str) -> list[str]:
    """Return a pattern for each folder of a split, if its files lie in folders named for it."""
    paths = [path.replace(os.sep, "/") for path in paths]
    top = _shared_folder(paths)
    folders = sorted({path[: path.find("/", len(top)) + 1] or top for path in paths})
    marks = [_splits_named_in(f"/{folder}".split("/")[-2].lower() + "/") for folder in folders]
    marked = all(split in words or (words and split == ALL) for words in marks)
    return [f"{folder}*" for folder in folders] if marked else []


def _shared_folder(paths: list[str]) -> str:
    """Return the folder that all the paths are in, with its final slash."""
    start = os.path.commonprefix(paths).replace(os.sep, "/")  # noqa: RUF071  They may be URLs.
    return start[: start.rfind("/") + 1]


def _may_hold_several(names: str) -> bool:
    """Test quickly whether names may mark several splits, which spares most folders the rules."""
    names = names.lower()
    marked = sum(any(word in names for word in words) for words in _WORDS.values())
    return marked > 1 or "-of-" in names


def _splits_in_folder(paths: list[str], start: int, in_data: bool, split: str | None) -> Splits:
    """Group paths into splits by what follows their first ``start`` characters.

    The rules are the Hub's, but ignore the case of letters, and a file that one rule leaves out goes
    by the next.
    """
    names = {
        path[start:].replace(os.sep, "/").lower().replace("split=", "") + ".": path
        for path in paths
    }
    if len(names) < len(paths):  # Some differ only in case.
        names = {path[start:].replace(os.sep, "/") + ".": path for path in paths}
    as_shard, by_folder, by_name = _rules()
    splits = _group_by(names, lambda name: as_shard("data/" * in_data + name))
    # Shards such as "books-00000-of-00002.parquet" are as often named for their source.
    if split not in splits and not any(_splits_named_in(f"{name}.") for name in splits):
        splits = {}
    # Below the folders of the splits, a class may be called "train".
    taken = set[str]().union(*splits.values())
    outer = _group_by(
        (name for name in names if name not in taken),
        lambda name: by_folder(name[: name.find("/") + 1]),
    )
    for rule in (by_folder, by_name):
        left = [name for name in names if name not in taken]
        found = outer if rule is by_folder and len(outer) > 1 else _group_by(left, rule)
        splits |= {key: some for key, some in found.items() if key not in splits}
        taken.update(*found.values())
    return {key: [names[name] for name in some] for key, some in splits.items()}


def _are_splits(splits: Splits, files: int, samples: bool) -> bool:
    """Return whether reading everything would mix splits. A few names may hold a word by chance."""
    if len(set(map(tuple, splits.values()))) < 2:
        return False
    inside = len({name for names in splits.values() for name in names})
    return files - inside <= max(_FEW, inside) or ("train" in splits and not samples)


def _rules() -> Iterator[Callable[[str], set[str]]]:
    """Yield the ways to tell a file's splits, the strongest first: as a shard, by folder, by name."""
    in_folder = functools.cache(_splits_named_in)
    yield lambda name: {match[1]} if (match := _SHARD.match(name)) else set()
    yield lambda name: in_folder(name[: name.rfind("/") + 1])
    yield lambda name: _splits_named_in(name[name.rfind("/") + 1 :])


def _splits_named_in(text: str) -> set[str]:
    return {_SPLIT_OF[word] for word in _WORD.findall(text)}


def _group_by(names: Iterable[str], rule: Callable[[str], set[str]]) -> Splits:
    found: Splits = {}
    for name in names:
        for split in rule(name):
            found.setdefault(split, []).append(name)
    return {split: found[split] for split in (*_WORDS, *sorted(found)) if split in found}
