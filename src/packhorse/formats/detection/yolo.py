"""YOLO's folders: a text file for each image, with a class, a centre and a size on each line."""

import glob
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml  # type: ignore[import-untyped]

from packhorse.errors import DataError
from packhorse.formats import splits
from packhorse.formats.detection.rows import (
    AnnotatedImages,
    Objects,
    class_ids,
    only_path,
    text_of,
)
from packhorse.formats.discover import format_of, walk
from packhorse.formats.options import FoundData
from packhorse.io.file import reading
from packhorse.messages import count, listing, printable, show
from packhorse.store.metadata import DatasetMetadata
from packhorse.util import checks
from packhorse.util.arrays import Array, Ints, Ragged, offsets_of

_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_MOST_CLASSES = 1 << 20


def open_yolo(
    found: FoundData, root: str | None, classes: list[Any] | None, long_lines: str | None
) -> AnnotatedImages:
    """Read a ``data.yaml`` or a folder of images and label files as a row for each image."""
    checks.one_of("long_lines", long_lines, (None, "polygon", "pose"))
    path = os.path.normpath(only_path(found))
    if not os.path.exists(path):
        raise DataError(f"No file matches {show(path)}. Check the path.")
    home, settings = _settings(path, found)
    listed = home is not None and path in (home, os.path.dirname(home) or os.curdir)
    if home is not None and listed and settings.keys() & _SPLITS.keys():
        places = _places_of_split(home, settings, found.split, root)
        images = [name for place in places for name in _images_at(place, found)]
    else:
        places = [root or (path if os.path.isdir(path) else os.path.dirname(path) or os.curdir)]
        inner = os.path.join(places[0], "images")
        images = _images_at(inner if os.path.isdir(inner) else places[0], found)
        split = "validation" if _SPLITS.get(found.split or "") == "val" else found.split
        images = images and splits.choose(path, images, split, samples=True)
    if not images:
        raise DataError(f"{listing(places)}: there is no image. Name the folder that has images/.")
    files, notes = _label_files(images, all(map(os.path.isdir, places)))
    rows, lines, place = _lines(files)
    kind = long_lines or ("pose" if "kpt_shape" in settings else None)
    corners, ids = _corners(lines, kind, place), lines.values[lines.offsets[:-1]]

    stated = _names(home, settings, next(filter(None, files)), path, found) or classes
    most = len(stated) if stated else _MOST_CLASSES
    if (unknown := (ids % 1 != 0) | (ids < 0) | (ids >= most)).any():
        at = int(unknown.argmax())
        raise DataError(
            f"{place(at)}: expected a class from 0 to {most - 1:,}, found {ids[at]:g}. Mend the line, "
            "or add the class to the names."
        )
    stated = stated or list(range(int(ids.max(initial=0)) + 1))
    labels = class_ids(stated, ids.astype(np.int64), classes, place)
    images = (
        images if len(set(map(os.path.isabs, images))) == 1 else [*map(os.path.abspath, images)]
    )
    folder = os.path.commonpath(list(set(map(os.path.dirname, images))))
    start = len(os.path.join(folder, ""))
    return AnnotatedImages(
        found,
        folder or os.curdir,
        [name[start:].replace(os.sep, "/") for name in images],
        Objects(rows, corners, {"labels": labels}, place),
        np.ones((len(images), 2)),
        DatasetMetadata(found.label, classes={"labels": classes or stated}, notes=notes),
        Counter(missing_label_files=files.count(None)),
    )


def _upwards(folder: str) -> list[str]:
    """Return a folder, and those above it that a split's folder may lie in."""
    folders = [folder]
    while os.path.basename(os.path.abspath(folders[-1])).lower().rstrip("0123456789") in (
        *_SPLITS,
        "images",
        "labels",
    ):
        folders.append(os.path.normpath(os.path.join(folders[-1], os.pardir)))
    return folders


def _matches(folder: str, *patterns: str) -> list[str]:
    return [n for each in patterns for n in glob.glob(os.path.join(glob.escape(folder), each))]


def _settings(path: str, found: FoundData) -> tuple[str | None, dict[str, Any]]:
    """Return the YAML file that a path names or that describes its folder, with what it says."""
    named = not os.path.isdir(path)
    groups = [[path]] if named else [_matches(f, "*.yaml", "*.yml") for f in _upwards(path)]
    for files in groups:
        parsed = {}
        for file in sorted(files):
            try:
                settings = yaml.load(text_of(file, found).decode(), yaml.BaseLoader)
            except (yaml.YAMLError, UnicodeError, RecursionError) as error:
                raise DataError(f"{printable(file)} is not YAML: {printable(error)}") from None
            if isinstance(settings, dict) and settings.keys() & {"names", "nc", *_SPLITS}:
                parsed[os.path.normpath(file)] = settings
        if len(parsed) > 1:
            raise DataError(f"Each of {listing(parsed)} describes a dataset. Read one of them.")
        if parsed:
            return parsed.popitem()
    if named:
        raise DataError(
            f"{printable(path)} has neither names nor splits. Name a data.yaml, or the folder that "
            "has images/ and labels/."
        )
    return None, {}


def _places_of_split(
    home: str, settings: dict[str, Any], split: str | None, root: str | None
) -> list[str]:
    """Return the folders, or the lists of files, that a YAML file gives for a split."""
    entries = {
        _SPLITS[key]: list(map(str, value if isinstance(value, list) else [value]))
        for key, value in settings.items()
        if key in _SPLITS and value not in ("", "null", "~", [])
    }
    if not entries:
        raise DataError(f"{printable(home)} gives no folder for any split. Add one, as train:.")
    chosen = _SPLITS.get(split or "", split)
    # Many small datasets validate on their training images, which the audit is there to find.
    wanted = entries.get(chosen or "") or splits.files_of(home, entries, chosen)
    beside = os.path.dirname(home)
    bases = [root] if root else [os.path.join(beside, str(settings.get("path", ""))), beside]
    places = []
    for entry in (each.replace("\\", "/") for each in wanted):
        # Roboflow writes "../train/images" for a folder that lies beside the file.
        tried = [
            os.path.join(b, each) for b in bases for each in (entry.removeprefix("../"), entry)
        ]
        if (place := next(filter(os.path.exists, tried), None)) is None:
            raise DataError(
                f"{printable(home)}: {show(entry)} is not in {listing(dict.fromkeys(bases))}. Name "
                "the folder that it begins at with root=."
            )
        places.append(os.path.normpath(place))
    return places


def _images_at(place: str, found: FoundData) -> list[str]:
    """List the images below a folder, or those that a text file lists."""
    if os.path.isdir(place):
        names = (os.path.normpath(n) for n in walk(place, set()) if format_of(n) == "images")
        return sorted(names, key=lambda name: name.split(os.sep))
    folder = os.path.dirname(place)
    lines = (line.replace("\\", "/") for line in _nonblank_lines(place, found))
    return [os.path.normpath(os.path.join(folder, line)) for line in lines]


def _nonblank_lines(path: str, found: FoundData) -> list[str]:
    text = text_of(path, found).decode(errors="replace")
    return list(filter(None, map(str.strip, text.splitlines())))


def _label_files(images: list[str], whole: bool) -> tuple[list[str | None], tuple[str, ...]]:
    """Find each image's label file, in ``labels/`` or beside it, and warn of those that have none.

    If the images are those of ``whole`` folders, a label file that is left over may be misnamed.
    """
    texts: dict[str, dict[str, str]] = {}
    for folder in set(map(os.path.dirname, images)):
        before, middle, after = f"{os.path.abspath(folder)}/".replace(os.sep, "/").rpartition(
            "/images/"
        )
        apart = _matches(f"{before}/labels/{after}", "*.[tT][xX][tT]") if middle else []
        names = apart or _matches(folder, "*.[tT][xX][tT]")
        texts[folder] = {os.path.basename(name)[:-4]: name for name in names}
    keys = [(f, os.path.splitext(name)[0]) for f, name in map(os.path.split, images)]
    if len(set(keys)) < len(keys):
        twice = Counter(keys).most_common(1)[0][0]
        same = [image for image, key in zip(images, keys, strict=True) if key == twice]
        raise DataError(f"{listing(same)} would have the same label file. Keep or list just one.")
    files = [texts[folder].pop(stem, None) for folder, stem in keys]
    bare = [image for image, file in zip(images, files, strict=True) if file is None]
    over = sorted(
        name
        for some in (texts.values() if whole else ())
        for stem, name in some.items()
        if not stem.lower().lstrip("_").startswith(("classes", "readme", "licen", *_SPLITS))
    )
    missing = f"There is no label file for {count(len(bare), 'image')}: {listing(bare, 3)}."
    spare = f"There is no image for {count(len(over), 'label file')}: {listing(over, 3)}."
    if bare and (over or len(bare) == len(images)):
        raise DataError(
            f"{missing}{f' {spare}' * bool(over)} The labels of images/a.jpg go in labels/a.txt or in "
            "images/a.txt, which is empty if it shows no object. Read unlabelled images as "
            'format="images".'
        )
    notes = [f"{missing} Such an image is learned as showing no object."] * bool(bare)
    return files, (*notes, *[spare] * bool(over))


def _lines(files: list[str | None]) -> tuple[Ints, Ragged, Callable[[int], str]]:
    """Parse all label files at once. Return each line's image, its numbers, and what names it."""
    texts = pa.array(map(_label_text, files), pa.large_string(), size=len(files))
    by_file = pc.split_pattern_regex(texts, r"\r\n|\r|\n")
    starts, lines = by_file.offsets.to_numpy(), pc.utf8_trim_whitespace(by_file.flatten())
    filled = np.flatnonzero(pc.binary_length(lines).to_numpy())
    rows = np.searchsorted(starts, filled, side="right") - 1

    def place(at: int) -> str:
        return f"{printable(files[rows[at]])}, line {filled[at] - starts[rows[at]] + 1:,}"

    by_line = pc.utf8_split_whitespace(lines.take(filled))
    words, offsets = by_line.flatten(), by_line.offsets.to_numpy().astype(np.int64)
    if (bad := pc.index(pc.match_substring_regex(words, _NUMBER), False).as_py()) >= 0:
        raise DataError(
            f"{place(int(np.searchsorted(offsets, bad, side='right')) - 1)}: expected numbers with "
            f"spaces between them, found {show(words[bad].as_py())}. Mend the line."
        )
    return rows, Ragged(words.cast(pa.float64()).to_numpy(), offsets), place


def _label_text(file: str | None) -> str:
    if file is None:
        return ""
    with reading(file):
        return Path(file).read_bytes().decode("utf-8-sig", "replace")


def _corners(lines: Ragged, long_lines: str | None, place: Callable[[int], str]) -> Array:
    """Return the corners of each line's box, as shares of its image's sides."""
    lengths, starts = lines.lengths(), lines.offsets[:-1]
    outlines = (lengths >= 7) & (lengths % 2 == 1) & (long_lines == "polygon")
    known = (lengths == 5) | outlines | ((lengths >= 7) & (long_lines == "pose"))
    if not known.all():
        at = int(known.argmin())
        remedy = (
            'For the boxes around polygons or oriented boxes, pass long_lines="polygon". For the '
            'boxes that precede keypoints, pass long_lines="pose".'
        )
        raise DataError(
            f"{place(at)}: expected a class, a centre and a size, found {count(lengths[at], 'number')}"
            f". {remedy if lengths[at] >= 7 else 'Mend the line, and remove any score or track id.'}"
        )
    centres, sizes = (lines.values[starts[:, None] + pair] for pair in ((1, 2), (3, 4)))
    corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
    if outlines.any():
        points = lines.spans(starts[outlines] + 1, lengths[outlines] - 1).values.reshape(-1, 2)
        firsts = offsets_of(lengths[outlines] // 2)[:-1]
        corners[outlines] = np.hstack(
            [f.reduceat(points, firsts) for f in (np.minimum, np.maximum)]
        )
    if (large := (np.abs(corners) > 2).any(axis=1)).any():
        raise DataError(
            f"{place(int(large.argmax()))}: the numbers must be shares of the image's sides, from 0 "
            "to 1. If they are pixels, divide them by its width and its height."
        )
    return corners


def _names(
    home: str | None, settings: dict[str, Any], label_file: str, path: str, found: FoundData
) -> list[Any] | None:
    """Return the names of the classes that the YAML file or a list beside the data states."""
    names, stated = settings.get("names"), settings.get("nc")
    if isinstance(names, dict) and names.keys() == set(map(str, range(len(names)))):
        names = [names[str(id)] for id in range(len(names))]
    if names is None:
        top = path if os.path.isdir(path) else os.path.dirname(path) or os.curdir
        folders = [*_upwards(os.path.dirname(label_file)), *_upwards(top)]
        lists = (file for each in folders for file in _matches(each, "classes.txt", "*.names"))
        if (file := next(lists, None)) is not None:
            return _nonblank_lines(file, found)
        counted = str(stated).isdecimal() and int(str(stated)) <= _MOST_CLASSES
        return list(range(int(str(stated)))) if counted and found.classes is None else None
    is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if not is_list or stated not in (None, str(len(names))):
        raise DataError(
            f"{printable(home)}: names must be a list, or be numbered from 0 without a gap, with as "
            f"many as any nc says; found {show(names)}. Mend it."
        )
    return list(names)
