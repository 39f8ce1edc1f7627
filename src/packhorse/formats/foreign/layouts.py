"""Recognising other tools' data by how it lies: a folder with an index, or files in pairs."""

import contextlib
import glob
import os
from functools import partial

from packhorse.errors import DataError
from packhorse.formats import splits
from packhorse.formats.discover import UNREADABLE, format_of, is_data
from packhorse.formats.foreign.file_access import can_map
from packhorse.formats.foreign.mds import INDEX
from packhorse.formats.foreign.saved import INFO, SPLITS, STATE
from packhorse.formats.options import Finder, ReadOptions
from packhorse.formats.registry import FORMATS
from packhorse.io.file import File, find
from packhorse.io.remote.client import public_name
from packhorse.messages import listing, printable, show

_FOLDERS = ("mds", "datasets")
Listing = tuple[list[File], str | None]
"""The objects that a URL names, and their folder."""


def folders_of_split(
    names: list[str], given: str | None, split: str | None
) -> tuple[tuple[str, list[str]] | None, str | None]:
    """Find the folders of MDS or of ``save_to_disk`` that some paths name for a split.

    Return their format with their names, or None; and the split, if it is still to be chosen.
    """
    found = None
    if split is not None and all(map(os.path.isdir, names)) and not _folders_in(names, None):
        with contextlib.suppress(DataError):  # Then it is a folder of files.
            found = _folders_in([os.path.join(glob.escape(n), "*") for n in names], given)
    if (found := found or _folders_in(names, given)) is None:
        return None, split
    dicts = any(os.path.isfile(os.path.join(folder, SPLITS)) for folder in found[1])
    if dicts or found[1] == names or (split is None and len(found[1]) == len(names)):
        return found, split
    marked = splits.choose(names[0], [os.path.join(folder, "") for folder in found[1]], split)
    return (found[0], list(map(os.path.dirname, marked))), None


def _folders_in(paths: list[str], wanted: str | None) -> tuple[str, list[str]] | None:
    """Return the format and the folders, if the paths name those of MDS or of ``save_to_disk``."""
    if wanted not in (None, *_FOLDERS):
        return None
    named = [match for path in paths for match in _matches(path)]
    folders = [_folder_of(path) for path in named]
    formats = [_format_of(folder, wanted) for folder in folders]
    format = wanted or next(filter(None, formats), None)
    if format is None:
        return None
    if others := [
        path for path, its_format in zip(named, formats, strict=True) if its_format != format
    ]:
        needs = INDEX if format == "mds" else f"{STATE} and {INFO}"
        raise DataError(
            f"Expected folders of the format {show(format)}, each with its {needs}, found "
            f"{listing(map(public_name, others), 3)}. Name only such folders."
        )
    if len(set(map(os.path.realpath, folders))) < len(folders):
        raise DataError(f"{listing(named, 3)} name a folder twice. Name each once.")
    patterns = [path for path in paths if wanted is None and not os.path.exists(path)]
    loose = [name for path in patterns for name in glob.glob(path) if os.path.isfile(name)]
    if loose := [
        n for n in loose if is_data(os.path.basename(n)) and not n.endswith((INDEX, SPLITS))
    ]:
        raise DataError(
            f"{listing(patterns, 3)} names folders of the format {show(format)}, and also "
            f"{listing(sorted(loose), 3)}. One read takes one format. To read just the folders, "
            f"pass format={show(format)}."
        )
    return format, folders


def _matches(path: str) -> list[str]:
    """Return the folders or indexes that a pattern matches, or else the path as it is."""
    # A pattern for files of a known format is not worth a second search.
    if os.path.exists(path) or not (format_of(path) == "text" or path.endswith(INDEX)):
        return [path]
    found = glob.glob(path if path.endswith(INDEX) else os.path.join(path, ""))
    return sorted(map(os.path.normpath, found), key=lambda name: name.split(os.sep)) or [path]


def _folder_of(path: str) -> str:
    folder, name = os.path.split(path)
    return folder or "." if name == INDEX and os.path.isfile(path) else path


def _format_of(folder: str, wanted: str | None) -> str | None:
    def has(pattern: str) -> bool:
        return next(glob.iglob(pattern, root_dir=folder), None) is not None

    if not os.path.isdir(folder):
        return None
    if has(INDEX) and (wanted == "mds" or has("*.mds*") or has("*/*.mds*") or has("*/*/*.mds*")):
        return "mds"
    return "datasets" if has(SPLITS) or (has(STATE) and has(INFO)) else None


def local_mds(folder: str) -> tuple[File, Finder]:
    """Return the index of a folder of MDS, and a function that finds its other files."""

    def finder(name: str) -> File | None:
        path = os.path.join(folder, name)
        return find(path) if os.path.lexists(path) else None

    return find(os.path.join(folder, INDEX)), finder


def remote_mds(
    urls: list[str], listings: list[Listing], wanted: str | None
) -> list[tuple[File, Finder]] | None:
    """Return each URL's index and a function that finds its other files, if the URLs name MDS.

    A folder of ``save_to_disk`` is refused, as it must be on a disk to be read.
    """
    found = []
    for url, (files, folder) in zip(urls, listings, strict=True):
        by_name = {file.name: file for file in files}
        top = min(by_name, key=lambda name: name.count("/"), default="").rpartition("/")[0]
        if folder is not None and {f"{top}/{SPLITS}", f"{top}/{STATE}"} & by_name.keys():
            saved = any(name.endswith("/" + INFO) for name in by_name)
            if saved and wanted is None:
                raise not_on_disk(url, "datasets")
        shards = wanted == "mds" or any(".mds" in name.rpartition("/")[2] for name in by_name)
        if folder is not None and shards and f"{top}/{INDEX}" in by_name:
            found.append((by_name[f"{top}/{INDEX}"], partial(_find_listed, by_name, top)))
        elif found or wanted == "mds":
            raise DataError(
                f"{printable(public_name(url))} is no folder with an {INDEX} of MDS. Name such a "
                "folder on a server that lists its files, or download it first."
            )
    if 0 < len(found) < len(urls):
        raise DataError(
            f"Only some of {listing(map(public_name, urls), 3)} are MDS. Read them apart."
        )
    return list(found) or None


def _find_listed(files: dict[str, File], folder: str, name: str) -> File | None:
    return files.get(f"{folder}/{name}")


def not_on_disk(path: str, format: str) -> DataError:
    """Return the error for data that is only read from a disk, and is elsewhere."""
    other = ' Or read "data-*.arrow" in it into the cache.' * (format == "datasets")
    return DataError(
        f"{printable(public_name(path))}: the format {show(format)} is read in place, from plain files "
        f"on a disk. Download or unpack it first, or mount its bucket.{other}"
    )


def with_prefixes(paths: list[str], wanted: str | None) -> list[str]:
    """Replace each path that is the prefix of a pair of Megatron's by the path of its index."""

    def named(path: str) -> str:
        free = wanted == "megatron" or (wanted is None and not os.path.exists(path))
        return path + ".idx" if free and os.path.isfile(path + ".idx") else path

    return list(map(named, paths))


def token_files(
    files: list[File], wanted: str | None, options: ReadOptions
) -> tuple[str, list[File]]:
    """Tell bare ids from Megatron's pairs, and return the format and the files.

    Each of Megatron's ``.bin`` files is followed by its index.
    """
    # By itself, dtype= says that files hold token ids only if their names suggest nothing else.
    if wanted is None and (named := {format_of(file.name) for file in files} - {"bin", UNREADABLE}):
        options.check_for(FORMATS[min(named)])
    for file in files:
        if not can_map(file):
            raise not_on_disk(file.name, wanted or "bin")
    if wanted == "bin":
        return "bin", [file for file in files if not file.name.endswith(".idx")] or files
    prefixes = list(dict.fromkeys(os.path.splitext(file.name)[0] for file in files))
    if wanted is None and not any(os.path.lexists(prefix + ".idx") for prefix in prefixes):
        return "bin", files
    names = [prefix + ending for prefix in prefixes for ending in (".bin", ".idx")]
    if missing := [name for name in names if not os.path.lexists(name)]:
        raise DataError(
            f"Megatron's files come in pairs, and there is no {listing(missing, 3)}. Copy both "
            "files, or name only whole pairs."
        )
    return "megatron", list(map(find, names))
