"""Several folders of media as one table, such as images and their masks, paired by their names."""

import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import permutations
from typing import Any

from packhorse.errors import DataError, PipelineError
from packhorse.formats.discover import is_metadata, path_list
from packhorse.formats.folders import Folders, check_plain, common_folder, is_split, names_below
from packhorse.formats.options import FoundData, ReadOptions
from packhorse.formats.pairing import closest_keys
from packhorse.formats.resolve import find_paths
from packhorse.io.file import File
from packhorse.io.remote.client import is_url, public_name
from packhorse.messages import count, file_listing, has_dicom, listing, show
from packhorse.util import checks

_WILDCARD = re.compile(r"(\*\*/|\*+|\?|\[[^]/]+\])")
_SUFFIX = re.compile(r"[-_. ][^\W\d][^/]*\Z")
_JPEG = (".jpg", ".jpeg", ".jfif")
NO_IDS = (
    'Read the masks as images, under a name such as "target" that is not in labels=, and make class '
    "ids of them in a .map(), before any crop or resize."
)


class PairedFolders(Folders):
    """The source with one row for each name that all of several folders have.

    Each column has the paths from its entry in ``roots`` on. A row's origin is its first file.
    """

    def __init__(self, found: dict[str, FoundData], drop: bool) -> None:
        files = _own_files(found)
        paired = _pair(found, files, drop)
        self._unpaired = sum(map(len, files.values())) - sum(map(len, paired.values()))
        self.roots = {name: common_folder(some) for name, some in files.items()}
        first, every = next(iter(found)), [file for some in paired.values() for file in some]
        self.folder = self.roots[first]
        self.remote = next((file.remote for file in every if file.remote is not None), None)
        columns = {name: names_below(self.roots[name], some) for name, some in paired.items()}
        self._hold(found[first].label, found[first].format.name, columns, every)

    @property
    def counts(self) -> Counter[str]:
        return +Counter(unpaired_files=self._unpaired)


def find_columns(paths: Mapping[Any, Any], options: ReadOptions) -> dict[str, FoundData]:
    """Find the media of each column of a dict, and refuse a dict that stands for anything else."""
    if len(paths) < 2 or set(map(type, paths)) != {str} or all(map(is_split, paths)):
        path_list(paths)  # It refuses every dict.
    checks.one_of("unpaired", options.unpaired, ("error", "drop"))
    checks.one_of("drawn_on", options.drawn_on, (None, "upright", "stored"))
    if "classes" in options.given:
        raise PipelineError("Paired folders give no label from their names. Leave out classes=.")
    found = {name: find_paths(each, options.for_one_column()) for name, each in paths.items()}
    formats = [each.format for each in found.values()]
    if formats[0].media is None or formats.count(formats[0]) < len(formats):
        kinds = ", ".join(f"{each.format.title} in {show(name)}" for name, each in found.items())
        raise DataError(
            f"A dict pairs folders that all hold images, or all sound; found {kinds}. Read each by "
            "itself, or list the files in a table."
        )
    return {
        name: replace(each, files=[file for file in each.files if not is_metadata(file.name)])
        for name, each in found.items()
    }


def mask_columns(found: dict[str, FoundData], labels: Any) -> list[str]:
    """Return the columns of class ids, and refuse one that looks like such and is not declared."""
    masks = checks.names("labels", labels) if labels else []
    spec = next(iter(found.values())).format
    like_masks = spec.media and spec.media.stay_paths
    if masks and not like_masks:
        raise PipelineError(f"labels= does not apply to {spec.title}. Leave it out.")
    for name in masks:
        checks.has_column(name, found)
        if jpegs := [each.name for each in found[name].files if each.name.lower().endswith(_JPEG)]:
            where = f"Column {show(name)}" if _is_private(found) else show(jpegs[0])
            raise DataError(
                f"{where}: JPEG changes values along edges, so it can't hold class ids. {NO_IDS}"
            )
    if others := [n for n in found if n not in masks and like_masks and re.search(like_masks, n)]:
        raise PipelineError(
            f"Column {show(others[0])} looks like masks, whose class ids would be blended as colours. "
            f'Pass labels=[{listing([*masks, *others])}]. For pictures, use a name like "target".'
        )
    return masks


def _is_private(found: dict[str, FoundData]) -> bool:
    """Return whether any column has DICOM files, whose partners may bear patients' names too."""
    return has_dicom(file.name for each in found.values() for file in each.files)


def _own_files(found: dict[str, FoundData]) -> dict[str, list[File]]:
    """Return each column's files. Where "*.png" takes in another's "*_mask.png", it leaves those."""
    files = {name: {file.real: file for file in each.files} for name, each in found.items()}
    for wide, narrow in permutations(files, 2):
        if files[narrow].keys() < files[wide].keys():
            files[wide] = {k: file for k, file in files[wide].items() if k not in files[narrow]}
    for one, other in permutations(files, 2):
        if shared := sorted(files[one].keys() & files[other].keys()):
            which = "one file" if _is_private(found) else show(files[one][shared[0]].name)
            raise DataError(
                f"The columns {listing([one, other])} both have {which}. "
                'Tell them apart with patterns, such as "*.jpg" and "*_mask.png".'
            )
    for name, each in found.items():
        check_plain(each.label, list(files[name].values()))
    return {name: list(some.values()) for name, some in files.items()}


def _pair(
    found: dict[str, FoundData], files: dict[str, list[File]], drop: bool
) -> dict[str, list[File]]:
    """Return the files of each column in the order of the first column's, with whole rows only."""
    (first, *others), private = files, _is_private(found)
    keys = {name: _keys(found[name].paths, some) for name, some in files.items()}
    partners = {first: dict(enumerate(files[first]))}
    for name in others:
        sides = [keys[first], keys[name]]
        flat = [not any("/" in key for key in side[0]) for side in sides]
        if flat[0] != flat[1]:  # Only one has subfolders, so they can't be part of the names.
            sides = [[*side, list(map(posixpath.basename, side[0]))] for side in sides]
        chosen = dict(zip((first, name), closest_keys(*sides), strict=True))
        for column, some in chosen.items():
            _check_once(column, some, files[column], private)
        ours, theirs = (dict(zip(some, files[n], strict=True)) for n, some in chosen.items())
        if ours.keys() != theirs.keys() and (not drop or ours.keys().isdisjoint(theirs)):
            raise _unpaired((first, name), ours, theirs, private)
        partners[name] = {row: theirs[key] for row, key in enumerate(ours) if key in theirs}
    if not (rows := sorted(set(partners[first]).intersection(*partners.values()))):
        raise DataError(f"No name is in all of the columns {listing(files)}. Check their paths.")
    return {name: [some[row] for row in rows] for name, some in partners.items()}


def _keys(paths: list[str], files: list[File]) -> list[list[str]]:
    """Return the ways to name some files, the strictest first.

    They are the path below the folder that was named, without its ending; what a pattern's wildcards
    stand for; and the path without a suffix that all have, such as "_mask".
    """
    named = [_spelled(public_name(p) if is_url(p) else os.path.abspath(p)) for p in paths]
    whole = [_spelled(file.name if file.remote else file.real) for file in files]
    literal = [not is_url(path) and os.path.exists(path) for path in paths]
    fixed = [p if known else _WILDCARD.split(p)[0] for p, known in zip(named, literal, strict=True)]
    start = os.path.commonprefix([*(f"{path.rstrip('/')}/" for path in fixed), *whole])  # noqa: RUF071
    # Archives tend to wrap everything in one more folder, and the Hub has its own names for files.
    if ".zip/" in whole[0].lower() or not whole[0].startswith(tuple(fixed)):
        start = os.path.commonprefix(whole)  # noqa: RUF071
    stems = [posixpath.splitext(name[start.rfind("/") + 1 :])[0] for name in whole]
    ways = [stems]
    if len(named) == 1 and fixed != named:
        matches = list(map(_expression(named[0]).fullmatch, whole))
        if all(matches):
            ways.append(["".join(match.groups()) for match in matches if match])
    # All of a single name is shared, so only a word for masks is taken for its suffix.
    shared = os.path.commonprefix([stem[::-1] for stem in stems])[::-1]  # noqa: RUF071
    if suffix := (_SUFFIX if len(stems) > 1 else re.compile(r"(?i)[-_. ]mask\Z")).search(shared):
        ways.append([stem.removesuffix(suffix[0]) for stem in stems])
    return ways


def _spelled(path: str) -> str:
    """Spell a path alike on every system. macOS writes accents apart from their letters."""
    return unicodedata.normalize("NFC", re.sub(r":/+", ":/", path.replace(os.sep, "/")))


def _expression(pattern: str) -> re.Pattern[str]:
    """Return an expression for a pattern's files, with a group for each wildcard but the ending's."""
    stem = re.sub(r"\.[^./]*\Z", "", pattern)
    parts = _WILDCARD.split(stem)
    wild = {"**/": "((?:.*/)?)", "*": "([^/]*)", "**": "(.*)"}
    found = [wild.get(part, "(.)") if at % 2 else re.escape(part) for at, part in enumerate(parts)]
    return re.compile("".join(found) + r"((?:/.*)?)\.[^./]*", re.DOTALL)


def _check_once(column: str, keys: list[str], files: list[File], private: bool) -> None:
    """Refuse two files of a column that have one name."""
    key, times = Counter(keys).most_common(1)[0]
    if times > 1:
        alike = [file.name for file, each in zip(files, keys, strict=True) if each == key]
        ending = os.path.splitext(alike[0])[1]
        some = file_listing(alike, [file.name for file in files], private)
        raise DataError(
            f"In column {show(column)}, {some} have the same name, and a row takes one "
            f'file. Remove the others, or choose with a pattern, such as "**/*{ending}".'
        )


def _unpaired(
    columns: tuple[str, str], ours: dict[str, File], theirs: dict[str, File], private: bool
) -> DataError:
    """Return the error that names the files of two columns which have no partner."""
    problems = [
        f"{show(column)} has {count(len(lone), 'file')} with no partner in {show(other)}: "
        f"{file_listing(lone, [file.name for file in own.values()], private)}."
        for column, other, own, rest in ((*columns, ours, theirs), (*columns[::-1], theirs, ours))
        if (lone := [file.name for key, file in own.items() if key not in rest])
    ]
    if ours.keys().isdisjoint(theirs):
        remedy = (
            "Give each column a pattern that has one file a row, and whose * is the part that the "
            'names share, such as "img_*.jpg" and "**/*_labelIds.png".'
        )
    else:
        remedy = 'Add what is missing, or pass unpaired="drop" to leave them out.'
    return DataError(f"Column {' Column '.join(problems)} {remedy}")
