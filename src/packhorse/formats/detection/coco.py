"""COCO's annotation file: one JSON object with tables of images, annotations and categories."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from packhorse.errors import DataError, PipelineError
from packhorse.formats import splits
from packhorse.formats.detection.rows import (
    AnnotatedImages,
    Objects,
    class_ids,
    only_path,
    text_of,
)
from packhorse.formats.options import FoundData
from packhorse.io.file import exists
from packhorse.messages import listing, printable, show
from packhorse.sources.boxes import ORIGINAL_SIZE
from packhorse.sources.column_data import ArrayColumn, ArrowColumn
from packhorse.store.metadata import DatasetMetadata
from packhorse.util import checks
from packhorse.util.arrays import Ints

_TRIED = 16
"""How many images are looked for in each folder that may hold them."""


class _CocoImage(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    coco_url: str | None = None
    width: int | None = None
    height: int | None = None


class _CocoAttributes(msgspec.Struct, gc=False):
    rotation: float = 0


class _CocoObject(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    iscrowd: bool | float | None = False
    ignore: bool | float | None = False
    attributes: _CocoAttributes | list[Any] | None = None


class _CocoCategory(msgspec.Struct):
    id: int | str
    name: str | int
    supercategory: Any = None


class _CocoFile(msgspec.Struct):
    images: list[_CocoImage]
    categories: list[_CocoCategory]
    annotations: list[_CocoObject] = []


def open_coco(
    found: FoundData, root: str | None, classes: list[Any] | None, crowds: str
) -> AnnotatedImages:
    """Read an annotation file, or the one of a folder's split, as a row for each image."""
    checks.one_of("crowds", crowds, ("drop", "keep"))
    path = _annotation_file(only_path(found), found.split)
    label = printable(path)
    try:
        tables = msgspec.json.decode(text_of(path, found), type=_CocoFile, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DataError(
            f"{label} can't be read as COCO's boxes: {printable(error)}. It needs images, categories, "
            "and annotations that each have an image_id, a category_id and a bbox of x, y, width and "
            "height."
        ) from None
    images, objects, categories = tables.images, tables.annotations, _categories(tables.categories)
    if not images or not categories:
        raise DataError(f"{label} lists no {'categories' if images else 'images'}. Add them.")
    crowded = np.zeros(len(objects), bool)
    for flag in ("iscrowd", "ignore"):
        crowded |= np.fromiter(map(attrgetter(flag), objects), bool, len(objects))
    numbers = np.arange(len(objects)) if crowds == "keep" else np.flatnonzero(~crowded)
    objects = list(map(objects.__getitem__, numbers.tolist()))

    def place(at: int) -> str:
        return f"{label}, annotations[{numbers[at]}]"

    turns = list(
        map(getattr, map(attrgetter("attributes"), objects), repeat("rotation"), repeat(0))
    )
    if (turned := np.array(turns) % 180 != 0).any():
        raise DataError(
            f"{place(int(turned.argmax()))}: the box has a rotation, and only upright boxes are read. "
            "Export the boxes that enclose the rotated ones."
        )
    rows = _positions(objects, "image_id", images, "images", label, place)
    stated = [each.name for each in categories]
    ids = _positions(objects, "category_id", categories, "categories", label, place)
    values = {"labels": class_ids(stated, ids, classes, place)}
    values |= {"iscrowd": crowded.astype(np.int64)} if crowds == "keep" else {}
    corners = np.fromiter(chain.from_iterable(map(attrgetter("bbox"), objects)), np.float64)
    corners = corners.reshape(-1, 4)
    corners[:, 2:] += corners[:, :2]

    names = list(map(_file_name, images))
    sizes = np.array([(each.height or 0, each.width or 0) for each in images]).clip(0, 2**31)
    sizes = (sizes * sizes.all(axis=1, keepdims=True)).astype(np.int64)
    category_ids = {each.name: each.id for each in categories}
    about = DatasetMetadata(
        label,
        classes={"labels": list(classes or stated)},
        category_ids=tuple(map(category_ids.get, classes or stated)),
    )
    source = AnnotatedImages(
        found,
        _image_folder(path, names, root),
        names,
        Objects(rows, corners, values, place),
        np.where(sizes > 0, sizes, np.inf)[:, ::-1],
        about,
        Counter(dropped_crowd_boxes=len(crowded) - len(objects)),
    )
    image_ids = [each.id for each in images]
    if all(type(id) is int and abs(id) < 2**63 for id in image_ids):
        array = pa.array(image_ids, pa.int64())
    else:
        array = pa.array(list(map(str, image_ids)), pa.large_string())
    source.add_column(ArrowColumn(pa.field("image_id", array.type), array))
    source.add_column(ArrayColumn(ORIGINAL_SIZE, sizes))
    return source


def _annotation_file(path: str, split: str | None) -> str:
    """Return a file as it is, or a folder's only annotation file for a split."""
    if not os.path.isdir(path):
        if split is not None:
            raise PipelineError(f"{printable(path)} has no splits, so leave out split=.")
        return path
    patterns = (os.path.join(glob.escape(path), each) for each in ("*.json", "*/*.json"))
    files = sorted(chain.from_iterable(map(glob.glob, patterns)))
    files = files and splits.choose(
        path, files, "validation" if split in ("val", "valid") else split
    )
    if len(files) != 1:
        raise DataError(
            f"{printable(path)} must hold one annotation file, found {listing(files, 5) or 'none'}. "
            "Name the file itself."
        )
    return files[0]


def _categories(listed: list[_CocoCategory]) -> list[_CocoCategory]:
    """Sort the categories by id. Roboflow's heading is left out where a class has its name."""
    below = {each.name for each in listed if each.supercategory == each.name}
    kept = [each for each in listed if each.supercategory != "none" or each.name not in below]
    return sorted(kept, key=lambda each: (type(each.id) is str, each.id))


def _positions(
    objects: list[_CocoObject],
    key: str,
    table: Sequence[_CocoImage | _CocoCategory],
    title: str,
    label: str,
    place: Callable[[int], str],
) -> Ints:
    """Return where in a table the entry is that each annotation refers to."""
    known = {each.id: at for at, each in enumerate(table)}
    if len(known) < len(table):
        twice = next(each.id for at, each in enumerate(table) if known[each.id] != at)
        raise DataError(f"{label}: several {title} have the id {show(twice)}. Give each its own.")
    ids = map(attrgetter(key), objects)
    found = np.fromiter(map(known.get, ids, repeat(-1)), np.int64, len(objects))
    if found.min(initial=0) < 0:
        at = int(found.argmin())
        raise DataError(
            f"{place(at)}: the {key} {show(getattr(objects[at], key))} is not among the file's "
            f"{title}. Add it there, or remove the annotation."
        )
    return found


def _file_name(image: _CocoImage) -> str:
    """Return an image's path. LVIS gives only a URL, which ends with the folder and the name."""
    return image.file_name.replace("\\", "/") or "/".join((image.coco_url or "").split("/")[-2:])


def _image_folder(path: str, names: list[str], root: str | None) -> str:
    """Find the folder that the images' names begin at, among the usual ones beside a file."""
    if "" in names:
        raise DataError(
            f"{printable(path)}, images[{names.index('')}]: it has no file_name. Add it."
        )
    beside, words = os.path.dirname(path), os.path.basename(path).partition(".")[0].split("_")
    ends = ["_".join(words[at:]) for at in range(len(words))]
    own = [f"{a}{end}{b}" for end in ends for a, b in (("", ""), ("images/", ""), ("", "/images"))]
    tops = beside, os.path.join(beside, os.pardir)
    tiers = [[os.path.join(top, each) for top in tops for each in own]]
    tiers += [[os.path.join(top, each) for each in ("", "images", "data")] for top in tops]
    some = names[:: -(-len(names) // _TRIED)]
    if root is None and all(map(os.path.isabs, some)) and any(map(exists, some)):
        return beside or os.curdir
    for tier in tiers if root is None else [[root]]:
        holding = {
            os.path.realpath(folder): os.path.normpath(folder)
            for folder in tier
            if any(exists(os.path.normpath(os.path.join(folder, name))) for name in some)
        }
        if len(holding) > 1:
            raise DataError(
                f"{printable(path)}: files of its images' names are in each of "
                f"{listing(holding.values())}. Choose the folder with root=."
            )
        if holding:
            return holding.popitem()[1]
    where = "in any of the usual folders beside it" if root is None else f"in {printable(root)}"
    raise DataError(
        f"{printable(path)}: its images, such as {show(names[0])}, are not {where}. Name the folder "
        "that those names begin at with root=."
    )
