"""Finding the files that paths, patterns and URLs name, in a fixed order, and their one format."""

import glob
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from packhorse.errors import DataError, warn
from packhorse.formats import splits
from packhorse.formats.dicom import is_part_of_scan, may_name_patient
from packhorse.formats.registry import FORMATS, MEDIA
from packhorse.io.file import (
    COMPRESSIONS,
    File,
    exists,
    find,
    members_of,
    open_raw,
    reading,
    unreadable,
)
from packhorse.io.remote.client import is_url, public_name
from packhorse.messages import count, file_listing, has_dicom, listing, printable, show
from packhorse.store.manifest import NAME as MANIFEST
from packhorse.store.manifest import is_store
from packhorse.util.background import side_by_side

UNREADABLE = "other"
"""What ``format_of`` says of a file that is not text, even where it would decode as text."""
_BINARY = """.mds .zip .7z .pdf .doc .docx .odt .epub .heic .m4a .mp4 .nii .nrrd .mha .mhd .pt .pkl
    .h5 .safetensors .pyc .so .sqlite .db"""
_FORMAT_OF = dict.fromkeys(_BINARY.split(), UNREADABLE) | {
    ending: spec.name for spec in FORMATS.values() for ending in spec.endings.split()
}
_SYSTEM = re.compile(
    r"\..*|~\$.*|.*~|thumbs\.db|desktop\.ini|icon\r|__macosx|__pycache__|\$recycle\.bin"
    r"|_success|_temporary|_(common_)?metadata|_(started|committed)_\d+",
    re.IGNORECASE | re.DOTALL,
)
_MDS = re.compile(r"\.mds(\.(zstd|gz|bz2|br|snappy))?\Z")
SCAN = re.compile(r"\.(nii(\.gz)?|nrrd|nhdr|mh[ad]|dcm|dicom)\Z", re.IGNORECASE)
_NOTE = re.compile(r"(readme|licen[cs]e|notice|copying|citation)(\.\w+)?", re.IGNORECASE)
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def path_list(paths: Any) -> list[str]:
    """Return one path or several as a list of strings."""
    several = [paths] if isinstance(paths, str | os.PathLike) else paths
    if isinstance(paths, Mapping):  # Its keys would be taken for the paths.
        raise DataError(
            f"Expected paths, found the dict {show(paths)}. Read each split by itself; for data in "
            "memory, use ph.from_dict(). A dict pairs two or more folders, such as images and masks."
        )
    try:
        ordered = sorted(several) if isinstance(several, set | frozenset) else several
        return [os.path.expanduser(os.fsdecode(path)) for path in ordered]
    except TypeError:
        raise DataError(
            f"Expected a file, a folder, a pattern or a list of them, found {show(paths)}. "
            "For data in memory, use ph.from_dict()."
        ) from None


def format_of(name: str) -> str:
    """Return the format that a file's name suggests. Whatever is not known to be otherwise is text."""
    if known := _FORMAT_OF.get(name[name.rfind(".") :].lower()):  # It is asked for every file.
        return known
    stem, ending = os.path.splitext(name.lower())
    return _FORMAT_OF.get(os.path.splitext(stem)[1] if ending in COMPRESSIONS else ending, "text")


def discover(
    paths: list[str],
    wanted: str | None,
    list_remote: Callable[[str], tuple[list[File], str | None]],
    split: str | None,
) -> tuple[list[File], str]:
    """Return the files of a split that the paths name, and their one format.

    ``wanted`` is the format if the user has named one, and ``list_remote`` lists a URL.
    """
    if (urls := sum(map(is_url, paths))) and urls < len(paths):
        raise DataError("The paths must be all local or all URLs. Read them apart, and mix them.")
    if urls:
        listed = zip(paths, side_by_side(list_remote, paths), strict=True)
        groups = [_remote_data(url, *found, wanted) for url, found in listed]
    else:
        groups = [list(map(find, _expand(path, wanted))) for path in paths]
    files = _files_of_split(paths, groups, split)
    names = [file.name for file in files]
    if not names:
        raise DataError("No file was given: the list of paths is empty.")
    for real, times in Counter(file.real for file in files).items():
        if times > 1:
            which = "A DICOM file" if may_name_patient(real) else printable(real)
            raise DataError(
                f"{which} is named {times} times, which would repeat its rows. Name each file once."
            )
    if wanted is not None:
        return files, wanted
    examples = {_format_of_file(file): file.name for file in reversed(files)}
    if len(examples) > 1 and any(format in examples for format in MEDIA):
        examples = {format_of(name): name for name in reversed(names) if not is_metadata(name)}
    if shard := next((name for name in names if _MDS.search(name)), None):
        raise DataError(
            f"{printable(shard)} is a shard of MDS, which is read through its index.json. Name the "
            'folder that has that file, or several such, as in "data/*".'
        )
    scans = [name for name in names if SCAN.search(name)]
    if (slices := [name for name in scans if format_of(name) in MEDIA]) and is_part_of_scan(
        slices[0]
    ):
        raise DataError(
            "The DICOM files are parts of scans. Open scans with ph.volumes(ph.dicom_series(folder)), "
            'or pass format="images" to take each file for an image of its own.'
        )
    if scan := next((name for name in scans if format_of(name) not in MEDIA), None):
        raise DataError(f"{printable(scan)} is a scan. Open scans with ph.volumes(paths).")
    if UNREADABLE in examples:
        raise DataError(
            f"{printable(examples[UNREADABLE])}: the formats that can be read are {listing(FORMATS)}. "
            'If this is one of them, name it, as in format="text".'
        )
    if len(examples) > 1:
        found = listing(examples if has_dicom(names) else examples.values())
        raise DataError(
            f"The files must have one format, found {found}. Choose with a "
            'pattern such as "*.jsonl", or with format=.'
        )
    return files, examples.popitem()[0]


def _format_of_file(file: File) -> str:
    """Return the format by a file's name, or where that says nothing, by what its server says."""
    format, stated = format_of(file.name), file.stated.get("names")
    if not stated:
        return format
    if format == "text" and not file.name.lower().endswith((".txt", ".md")):
        return next((each for each in map(format_of, stated) if each != "text"), format)
    if file.stated.get("page"):
        raise DataError(
            f"{printable(file.name)}: the server sends a web page, perhaps one for signing in. Use "
            "the address of the raw file. If this is the data, name its format=."
        )
    return format


def _files_of_split(paths: list[str], groups: list[list[File]], split: str | None) -> list[File]:
    """Pick a split from the files that each path has given. Single files are judged together."""
    if split == splits.ALL:
        return [file for files in groups for file in files]
    sets = [
        (public_name(path), some) for path, some in zip(paths, groups, strict=True) if len(some) > 1
    ]
    if split is not None and (single := [files[0] for files in groups if len(files) == 1]):
        sets.append((single[0].name + " and the others" * (len(single) > 1), single))
    left_out: set[str] = set()
    for place, files in sets:
        names = [file.name for file in files]
        samples = format_of(names[len(names) // 2]) in ("text", *MEDIA)
        kept = splits.choose(place, names, split, samples)
        if len(kept) < len(names):
            left_out |= set(names).difference(kept, metadata_above(names, kept))
    return [file for files in groups for file in files if file.name not in left_out]


def _remote_data(url: str, files: list[File], folder: str | None, wanted: str | None) -> list[File]:
    """Pick the files of data from the objects that a URL has given, looking inside zip files."""
    if folder is None and not files[0].name.lower().endswith(".zip"):
        return files
    start = len(folder or files[0].name)
    found = {each.name: each for file in files for each in _remote_members(file)}
    names = [name for name in found if not any(map(_SYSTEM.fullmatch, name[start:].split("/")))]
    if not names:
        raise DataError(f"No file matches {show(public_name(url))}. Check the URL or the pattern.")
    names = _without_strays(public_name(url), names, wanted)
    return [found[name] for name in names]


def _remote_members(file: File) -> list[File]:
    if not file.name.lower().endswith(".zip"):
        return [file]
    with reading(file.name), zipfile.ZipFile(open_raw(file, None)) as archive:
        return [
            replace(
                file,
                name=f"{file.name}/{each.filename}",
                real=f"{file.real}/{each.filename}",
                size=each.file_size,
                member=(each.filename, file.size),
            )
            for each in sorted(archive.infolist(), key=lambda each: each.filename.split("/"))
            if not each.is_dir()
        ]


def is_data(name: str) -> bool:
    """Return whether a file's name may be that of data, and not of a hidden file, note or script."""
    hidden = any(map(_SYSTEM.fullmatch, name.split("/")))
    return not hidden and not _is_note(name) and not name.endswith((".md", ".py", "_infos.json"))


def _expand(path: str, wanted: str | None) -> list[str]:
    """List the files of data that a local file, zip file, folder or pattern stands for."""
    if os.path.isdir(path):
        found = walk(path, set())
    elif exists(path):
        if not _is_archive(path):
            return [path]
        found = [path]
    else:
        found = []
        for match in glob.glob(path, recursive=True):
            added = PurePath(match).parts[len(PurePath(re.split(r"[*?[]", path)[0]).parts) :]
            if not any(map(_SYSTEM.fullmatch, (*added, os.path.basename(match)))):
                found += walk(match, set()) if os.path.isdir(match) else [match]
    found = [member for name in found for member in _zip_members(name)]
    if not found:
        where = "" if os.path.isabs(path) else f" in {printable(os.getcwd())}"
        raise DataError(f"No file matches {show(path)}{where}. Check the path or the pattern.")
    # By code point, folder by folder, so that the order is the same on every system.
    found = sorted({os.path.normpath(name) for name in found}, key=lambda name: name.split(os.sep))
    return _without_strays(path, found, wanted)


def _is_archive(name: str) -> bool:
    return name.lower().endswith(".zip") and os.path.isfile(name)


def _zip_members(name: str) -> list[str]:
    if not _is_archive(name):
        return [name]
    members = members_of(name)
    return [
        os.path.join(name, member)
        for member in members
        if not any(map(_SYSTEM.fullmatch, member.split(os.sep)))
    ]


def walk(folder: str, above: set[str]) -> list[str]:
    """List the files below a folder. ``above`` has the real paths of the folders that lead to it."""
    real = os.path.realpath(folder)
    if real in above:  # A link back up the tree.
        return []
    try:
        with os.scandir(folder) as found:
            entries = [entry for entry in found if not _SYSTEM.fullmatch(entry.name)]
    except OSError as error:
        raise unreadable(folder, error) from None
    if above and any(entry.name == MANIFEST for entry in entries) and is_store(Path(folder)):
        return []  # Made from this data, most likely, and no part of it.
    return [
        name
        for entry in entries
        for name in (walk(entry.path, above | {real}) if entry.is_dir() else [entry.path])
    ]


def _without_strays(path: str, names: list[str], wanted: str | None) -> list[str]:
    """Leave out what lies beside a folder's data and is not data, saying so unless it is a note."""
    if wanted is None:
        wanted = _usual_format([name for name in names if not _is_note(name)])
    kept = [name for name in names if format_of(name) == wanted] or names
    if wanted in MEDIA and len(kept) < len(names):
        kept = [name for name in names if is_metadata(name) or format_of(name) == wanted]
    strays = [name for name in set(names).difference(kept) if not _is_note(name)]
    if strays:
        private = any(map(may_name_patient, sorted(strays)[:3]))
        warn(
            f"{printable(path)}: left out {count(len(strays), 'file')} in another format than "
            f"{wanted}: {file_listing(sorted(strays), names, private)}."
        )
    return kept


def _usual_format(names: list[str]) -> str | None:
    """Return the format of all the files; or that of a folder's media, if the rest are strays."""
    each = list(map(format_of, names))
    formats = Counter(each)
    if len(formats) == 1:
        return each[0]
    if not formats[usual := max(MEDIA, key=formats.__getitem__)]:
        return None
    others = [
        n for n, kind in zip(names, each, strict=True) if kind != usual and not is_metadata(n)
    ]
    if 9 * len(others) <= formats[usual]:
        return usual
    # A text with the name of an image is its caption or its labels, and no stray.
    stems = Counter(os.path.splitext(name)[0] for name in names)
    loose = all(format_of(n) == "text" and stems[os.path.splitext(n)[0]] == 1 for n in others)
    return usual if loose and len(others) <= formats[usual] else None


def metadata_above(names: list[str], split: list[str]) -> list[str]:
    """Return the metadata files that lie above the folders of a split of media, and so cover it."""
    inside = next((name for name in split if not is_metadata(name)), "")
    tables = filter(is_metadata, names if format_of(inside) in MEDIA else ())
    return [n for n in tables if inside.startswith(n[: n.rfind("metadata.")]) and n not in split]


def is_metadata(name: str) -> bool:
    """Return whether a file has the name of the table that describes the media beside it."""
    return name.endswith(_METADATA) and os.path.basename(name) in _METADATA


def _is_note(name: str) -> bool:
    return _NOTE.fullmatch(os.path.basename(name)) is not None
