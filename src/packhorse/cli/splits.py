"""Reading the splits that a command's paths name, such as train=PATH test=PATH."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import packhorse as ph
from packhorse.cli.options import Read
from packhorse.errors import warn
from packhorse.fitted.numbering import unchecked_class_ids
from packhorse.formats.discover import SCAN, format_of, is_data
from packhorse.formats.splits import ALL, SeveralSplits
from packhorse.io.remote.client import is_url
from packhorse.messages import listing
from packhorse.store.manifest import is_store

_NAMED = re.compile(r"([\w-]+)=(.+)", re.DOTALL)
_SPLIT_NAMES = ("train", "training", "dev", "val", "valid", "validation", "eval", "test", "testing")


@unchecked_class_ids()
def read_splits(read: Read, chat: str | None = None, /, **options: Any) -> "dict[str, ph.Dataset]":
    """Read each split, as chats if a model is given.

    Splits are named by NAME=PATH; else by words such as train and test in the files' names; else
    there is the one split "data".
    """
    splits = {}
    given, split = read.keywords["paths"], read.keywords["split"]
    if (masks := read.keywords["masks"]) is not None:
        if not _are_images(given[0]):
            scans = {"image": given[0] if len(given) == 1 else given, "mask": masks}
            return {"data": ph.volumes(scans, labels=["mask"])}
        try:
            return {split or "data": read()}
        except SeveralSplits as error:
            return {each: read(split=each) for each in error.splits}
    one_split = split and not any(map(_NAMED.fullmatch, given))
    for name, paths in ({split: given} if one_split else _paths_by_split(given)).items():
        if read.keywords["format"] is None and not split and _are_scans(paths[0]):
            splits[name] = ph.volumes(paths[0] if len(paths) == 1 else paths)
            continue
        try:
            splits[name] = read(paths=paths)
        except SeveralSplits as error:
            inner = {each: each for each in error.splits} if paths == given else {name: ALL}
            splits |= {each: read(paths=paths, split=stored) for each, stored in inner.items()}
    return splits if chat is None else {k: v.chat(chat, **options) for k, v in splits.items()}


def _paths_by_split(paths: list[str]) -> dict[str, list[str]]:
    named = [None if os.path.exists(path) else _NAMED.fullmatch(path) for path in paths]
    groups = defaultdict(list)
    if any(named):
        for path, match in zip(paths, named, strict=True):
            if match is None:
                raise ph.PipelineError(
                    f"Name the split of {listing([path])} too, as in train=PATH test=PATH."
                )
            groups[match[1]].append(match[2])
        return groups
    entries = [
        found
        for path in paths
        for found in ([] if os.path.exists(path) else sorted(glob.glob(path))) or [path]
    ]
    inside = False
    if len(paths) == 1 and os.path.isdir(paths[0]) and not is_store(Path(paths[0])):
        inside = True
        entries = [os.path.join(paths[0], n) for n in sorted(os.listdir(paths[0])) if is_data(n)]
    for path in entries:
        words = re.findall("[a-z]+", os.path.basename(os.path.normpath(path)).lower())
        found = [word for word in words if word in _SPLIT_NAMES]
        groups[found[0] if len(found) == 1 else ""].append(path)
    others = groups.pop("", [])
    # A folder of texts may well have one called test.txt.
    if len(groups) < 2 or len(others) > (3 if inside else 0):
        if len(groups) > 1:
            raise ph.PipelineError(
                f"Some names are those of splits, and {listing(others, 3)} belong to none. Name the "
                "splits, as in train=PATH test=PATH, or pass data=PATH if all is one split."
            )
        return {"data": paths}
    if others := [path for path in others if not path.endswith("dataset_dict.json")]:
        warn(f"These are in no split, and are left out: {listing(others)}.")
    return {name: groups[name] for name in _SPLIT_NAMES if name in groups}


def _are_scans(path: str) -> bool:
    return any(map(SCAN.search, _first_files(path)))


def _are_images(path: str) -> bool:
    """Return whether a path that has masks is one of images, and not of scans."""
    elsewhere = is_url(path) or ".zip" in path.lower() or "{" in path
    return elsewhere or {*map(format_of, _first_files(path))} >= {"images"}


def _first_files(path: str) -> Iterator[str]:
    pattern = os.path.join(glob.escape(path), "**", "*.*") if os.path.isdir(path) else path
    names = (
        name for name in glob.iglob(pattern, recursive=True) if is_data(os.path.basename(name))
    )
    return islice(names, 20)
