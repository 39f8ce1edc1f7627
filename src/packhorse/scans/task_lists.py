"""Lists of scans as other tools keep them: the dicts of MONAI, and the dataset.json of Decathlon."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from packhorse.errors import DataError, Fault, PipelineError
from packhorse.messages import count, listing, printable, show
from packhorse.scans import formats
from packhorse.scans.listing import (
    ENDING,
    IMAGE,
    are_paths,
    first_value,
    natural_sort,
    resolve_path,
)

LABEL = "label"
_NAME = "dataset.json"
_LISTS = {
    "train": ("training", "train"),
    "val": ("validation", "val"),
    "test": ("test", "testing"),
}
_MOST_CLASSES = 255
"""A file with more values than this may well be an image, though they are whole numbers."""


@dataclass(frozen=True)
class TaskList:
    """The arguments of ``ph.volumes`` that a list implies, and the names of its classes by column."""

    paths: Any
    root: str | None
    masks: list[str] = field(default_factory=list)
    fourth: Literal["channels"] | None = None
    names: list[str] | None = None
    """The name of each scan, if its file's name tells it from the others."""
    classes: dict[str, list[Any]] = field(default_factory=dict)
    ignored: dict[str, int] = field(default_factory=dict)


def read_task(
    paths: Any, split: str | None, root: str | None, declared: list[str], max_bytes: int
) -> TaskList:
    """Turn a dataset.json or a list of dicts into columns, and leave any other ``paths`` as they are.

    ``declared`` are the columns of which the user has said what they are.
    """
    file = _json_file(paths, root)
    task = {} if file is None else _read_json(file)
    if file is not None and (_splits_in(task) or not os.path.isdir(resolve_path(paths, root))):
        # Paths begin beside the file, unless it was found without the help of root=.
        given = root if root and os.path.exists(os.path.expanduser(paths)) else None
        return _from_json(file, task, split, given or os.path.dirname(file), declared, max_bytes)
    if split is not None:
        raise PipelineError(
            "split= chooses a list of a dataset.json, and is not for other paths or for load=. To "
            "divide scans, use .split()."
        )
    if not isinstance(paths, list | tuple) or not paths or not isinstance(paths[0], Mapping):
        return TaskList(paths, root)
    columns = _columns(paths, "The list")
    return TaskList(columns, root, _masks(columns, root, declared, max_bytes, stated=False))


def _json_file(paths: Any, root: str | None) -> str | None:
    """Return the JSON file that a path names, or that its folder has in place of scans."""
    if not isinstance(paths, str | os.PathLike):
        return None
    for path in (resolve_path(paths, root), resolve_path(paths, None)):
        if os.path.isfile(path) and path.lower().endswith(".json"):
            return path
    path = resolve_path(paths, root)
    if os.path.isfile(inside := os.path.join(path, _NAME)):
        return None if any(map(ENDING.search, _visible(path))) else inside
    return None


def _visible(folder: str) -> list[str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return natural_sort(name for name in names if not name.startswith("."))


def _read_json(file: str) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise ValueError(f"the key {show(max(keys, key=keys.count))} is there twice")
        return found

    try:
        with open(file, "rb") as stream:
            task = json.loads(stream.read(), object_pairs_hook=unique)
    except (ValueError, OSError, RecursionError) as error:
        raise DataError(
            f"{printable(file)} can't be read as JSON: {printable(error)}. Mend it, and save it as "
            "UTF-8."
        ) from None
    return task if isinstance(task, dict) else {"training": task}


def _splits_in(task: dict[str, Any]) -> dict[str, Any]:
    """Return the lists of a file by split. nnU-Net's second version has folders in their place."""
    found = {
        split: task[key]
        for split, keys in _LISTS.items()
        for key in keys
        if task.get(key) and isinstance(task[key], list)
    }
    return found or ({"train": "Tr", "test": "Ts"} if "file_ending" in task else {})


def _from_json(
    file: str, task: dict[str, Any], split: str | None, root: str, declared: list[str], limit: int
) -> TaskList:
    where, splits = printable(file), _splits_in(task)
    if not splits:
        raise DataError(
            f'{where}: expected a list of scans under "training" or "test", or nnU-Net\'s '
            f'"file_ending"; found the keys {listing(task, 8)}.'
        )
    wanted = next((name for name, keys in _LISTS.items() if split in keys), split or "train")
    if wanted not in splits:
        raise DataError(
            f"{where} has no list {show(wanted)}. Pass one of {listing(splits)} as split=."
        )
    modalities = task.get("channel_names") or task.get("modality") or None
    channels = len(modalities) if isinstance(modalities, dict | list) else 1
    if isinstance(entries := splits[wanted], str):
        entries = _cases(where, task, root, entries, channels)
    rows = [each if isinstance(each, Mapping) else {IMAGE: each} for each in entries]
    # A list that was made on macOS may name the files in which that keeps another's attributes.
    rows = [row for row in rows if not _name_of(row.get(IMAGE)).startswith("._")]
    columns = _columns(rows, where)
    if IMAGE in columns:
        columns[IMAGE] = [_channel_files(each, root, channels) for each in columns[IMAGE]]
    classes = _class_names(where, task.get("labels"))
    masks = _masks(columns, root, declared, limit, stated=bool(task.get("labels")))
    names = [ENDING.sub("", _name_of(row.get(IMAGE))) for row in rows]
    unique = len(set(names) - {""}) == len(rows)
    fourth: Literal["channels"] | None = "channels" if channels > 1 else None
    named = {LABEL: classes} if classes and LABEL in columns else {}
    ignored = {}
    if (
        named and classes[-1] == "ignore"
    ):  # nnU-Net has it last, for voxels that nobody has labelled.
        named, ignored = {LABEL: classes[:-1]}, {LABEL: len(classes) - 1}
    return TaskList(columns, root, masks, fourth, names if unique else None, named, ignored)


def _name_of(path: Any) -> str:
    """Return the name of a scan's file, or that of its first channel without nnU-Net's number."""
    if isinstance(path, list) and path:
        return re.sub(r"_0000(?=\.)", "", _name_of(path[0]))
    return re.split(r"[/\\]", path.strip())[-1] if isinstance(path, str) else ""


def _channel_files(path: Any, root: str, channels: int) -> Any:
    """Return the files that nnU-Net's first version has for a path that it lists, or else the path."""
    if not isinstance(path, str) or os.path.exists(resolve_path(path, root)):
        return path
    files = [ENDING.sub(rf"_{n:04}\g<0>", path) for n in range(channels)]
    return files if os.path.exists(resolve_path(files[0], root)) else path


def _cases(where: str, task: dict[str, Any], root: str, part: str, channels: int) -> list[Any]:
    """List the cases in the folders of nnU-Net's second version, whose names end in ``part``."""
    if part == "Tr" and isinstance(listed := task.get("dataset"), dict):
        cases = [each if isinstance(each, dict) else {} for each in listed.values()]
        return [{IMAGE: each.get("images"), LABEL: each.get(LABEL)} for each in cases]
    ending, images, labels = str(task["file_ending"]), f"images{part}", f"labels{part}"
    numbered = re.compile(rf"(.+)_(\d{{4}}){re.escape(ending)}")
    found = list(filter(None, map(numbered.fullmatch, _visible(os.path.join(root, images)))))
    names = list(dict.fromkeys(each[1] for each in found))
    if not names or (part == "Tr" and task.get("numTraining", len(names)) != len(names)):
        stated = f', and "numTraining" is {show(task.get("numTraining"))}' * bool(names)
        raise DataError(
            f"{where}: {images} has {count(len(names), 'case')} with names such as "
            f"{show('case_0000' + ending)}{stated}. Restore the missing files, or mend the JSON."
        )
    if (most := max(int(each[2]) for each in found) + 1) > channels:
        raise DataError(
            f'{where}: {images} has files for {most:,} channels, and "channel_names" has {channels:,}. '
            "Name them all."
        )
    labelled = part == "Tr" or bool(_visible(os.path.join(root, labels)))
    return [
        {IMAGE: [f"{images}/{name}_{n:04}{ending}" for n in range(channels)]}
        | ({LABEL: f"{labels}/{name}{ending}"} if labelled else {})
        for name in names
    ]


def _class_names(where: str, labels: Any) -> list[Any]:
    """Return the name of each class by its number. A number without a name stands for itself."""
    if not isinstance(labels, dict):
        return list(map(str, labels)) if isinstance(labels, list) else []
    names: dict[int, str] = {}
    for key, value in labels.items():
        if isinstance(value, list) and len(value) != 1:  # A region, which is a set of classes.
            names |= {n: str(n) for n in value if type(n) is int and 0 <= n < 1 << 16} | names
            continue
        value = value[0] if isinstance(value, list) else value
        number, name = (
            (key, value) if key.strip().isdecimal() and isinstance(value, str) else (value, key)
        )
        if not str(number).strip().isdecimal() or int(number) >= 1 << 16:
            raise DataError(
                f'{where}: "labels" must pair names with numbers from 0 to 65,535, found {show(key)} '
                f"with {show(value)}. Mend it."
            )
        names[int(number)] = name
    return [names.get(number, str(number)) for number in range(max(names, default=-1) + 1)]


def _columns(rows: Any, where: str) -> dict[str, list[Any]]:
    """Turn dicts into columns. A key that a dict lacks is missing there."""
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise DataError(
                f"{where}, scan {number:,}: expected a dict like the first, found {type(row).__name__}."
            )
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: [row.get(key) for row in rows] for key in keys}


def _masks(
    columns: dict[str, list[Any]], root: str | None, declared: list[str], limit: int, stated: bool
) -> list[str]:
    """Return ``label`` as a column of labels, if it has paths and the user has not said what it is.

    Unless its classes are ``stated``, its first file must look like a mask, since lists for
    translating one image into another use that key too.
    """
    first = first_value(columns.get(LABEL, []))
    if LABEL in declared or not isinstance(first, str | os.PathLike):
        return []
    if not are_paths([path := resolve_path(first, root)]):
        return []
    if not stated:
        try:
            header = formats.read_header(path, limit, True)
            values = np.unique(header.voxels()) * header.slope + header.intercept
        except (Fault, OSError):  # Opening it gives the error, with its place.
            return [LABEL]
        if len(values) > _MOST_CLASSES or not np.allclose(values, np.rint(values), 0, 0.01):
            raise DataError(
                f'Scan 0, column "label": it has {len(values):,} different values, from {values[0]:g} '
                f'to {values[-1]:g}, and so may be no mask. Pass labels="label" if it is one, or '
                'images="label" if it is an image.'
            )
    return [LABEL]
