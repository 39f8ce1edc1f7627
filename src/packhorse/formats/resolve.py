"""From some paths and options to their files, their format and their source."""

import contextlib
import functools
import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.request import url2pathname

import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.formats import partitions, splits
from packhorse.formats.base import Format
from packhorse.formats.discover import FORMATS, MEDIA, discover, format_of, is_metadata, spelled
from packhorse.formats.files import Files
from packhorse.formats.folder_metadata import Metadata
from packhorse.formats.folders import Folders
from packhorse.formats.foreign import layouts
from packhorse.formats.foreign.base import can_map
from packhorse.formats.foreign.flat import Flat
from packhorse.formats.foreign.mds import Finder, open_mds
from packhorse.formats.foreign.megatron import Megatron
from packhorse.formats.foreign.saved import SPLITS, open_saved
from packhorse.formats.foreign.tars import Tars
from packhorse.formats.hub import HUB, Hub
from packhorse.formats.options import Asked
from packhorse.formats.parquet import Parquet
from packhorse.formats.parquet_in_place import InPlace
from packhorse.formats.readers import decoding_for, reader_for
from packhorse.formats.remote_store import FarStored, store_files
from packhorse.formats.stated import with_stated
from packhorse.io.braces import expanded
from packhorse.io.file import File
from packhorse.io.remote.client import Remote, is_url, public
from packhorse.io.remote.listing import list_url
from packhorse.messages import listing, printable, show
from packhorse.sources.base import Source
from packhorse.sources.selected import Projected
from packhorse.sources.stored import Stored, cache
from packhorse.store.manifest import is_store
from packhorse.store.read import Store
from packhorse.util import checks
from packhorse.util.background import side_by_side

_ALIASES = {"tsv": "csv", "json": "jsonl", "npz": "npy", "webdataset": "tar"}
_ALIASES |= {"nanogpt": "bin", "llm.c": "bin"}
_BARE = {"bin", "other"}
"""What the names of files may suggest, for dtype= alone to say that they hold token ids."""


@dataclass(frozen=True)
class Found:
    """Files, with the reader for them unless they are only read in place."""

    label: str
    paths: list[str]
    files: list[File]
    format: str
    reader: Format | None
    columns: tuple[str, ...] | None
    indexes: list[tuple[File, Finder]] | None = None
    """Of MDS: each folder's index, and the way to its shards."""
    split: str | None = None
    """The split to take from a DatasetDict."""
    classes: Any = None
    """The classes of folders, as they are given or as a card states them."""


def find_paths(paths: Any, asked: Asked) -> Found:
    """What the arguments of ``ph.read`` or ``ph.stream`` name."""
    checks.one_of("format", asked.format, (None, *FORMATS, *_ALIASES))
    decoding_for(asked)  # Its options are checked before any file is looked for.
    wanted = _columns(asked)

    names = [name for path in spelled(paths) for name in expanded(_local(path))]
    given = _ALIASES.get(asked.format or "", asked.format)
    urls = bool(names) and all(map(is_url, names))
    folders, split = None, asked.split
    if names and not urls:
        folders, split = _folders(names, given, split)
    choice = asked.split, asked.config, asked.revision
    saved = folders is not None and folders[0] == "datasets"
    if any(choice[1:]) and not all(map(HUB.fullmatch, names)):
        raise PipelineError("config= and revision= are for hf://datasets/owner/name.")
    more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
    label = printable(public("".join(names[:1])) + more)
    if stores := [name for name in names if os.path.isdir(name) and is_store(Path(name))]:
        if len(names) > 1:
            raise PipelineError(
                f"A store is read by itself, found {listing(stores)} among other paths."
            )
        asked.check_for("store")
        _no_split(label, split)
        if asked.format is not None:
            raise PipelineError("format= does not apply to a store. Leave it out.")
        return Found(label, names, [], "store", None, wanted)
    if folders is not None:
        asked.check_for(folders[0])
        indexes = None if saved else list(map(layouts.local_mds, folders[1]))
        _no_split(label, None if saved else split)
        return Found(label, folders[1], [], folders[0], None, wanted, indexes, split)

    partitions.check_no_log(names)
    remote = _remote(asked)
    hub = Hub(remote, choice)

    @functools.cache
    def afar(url: str) -> tuple[list[File], str | None]:
        if HUB.fullmatch(url):
            return hub.files(url), "hf://datasets"
        return list_url(url, remote)

    far = len(names) == 1 and is_url(names[0]) and not HUB.fullmatch(names[0])
    if far and asked.format is None and (own := store_files(names[0], remote, afar)):
        asked.check_for("store")
        _no_split(label, split)
        return Found(label, names, own, "store", None, wanted)

    if urls and given in ("bin", "megatron", "datasets"):
        raise layouts.on_a_disk(names[0], given)
    looked = urls and given in (None, "mds")
    if looked and (indexes := layouts.remote_mds(names, list(side_by_side(afar, names)), given)):
        asked.check_for("mds")
        _no_split(label, split)
        return Found(label, names, [], "mds", None, wanted, indexes)

    tokens = given == "megatron" or (given is None and asked.dtype is not None)
    if all((match := HUB.fullmatch(name)) and not match[3] for name in names):
        split = splits.ALL  # It has been chosen by the repository's card.
    named = layouts.with_prefixes(names, given)
    files, format = discover(named, "bin" if tokens else given, afar, split)
    if format in MEDIA and asked.split is not None:  # Classes are the folders below the split's.
        names = splits.folders_of([file.name for file in files], asked.split) or names
    if format == "bin":
        if given is None and (other := {format_of(file.name) for file in files} - _BARE):
            asked.check_for(min(other))
        format, files = layouts.token_files(files, given)
    tables = [file.name for file in files if format in MEDIA and is_metadata(file.name)]
    if len(kinds := set(map(format_of, tables))) > 1:
        raise DataError(
            f"The metadata must have one format, found {listing(tables)}. Keep one kind."
        )
    asked.check_for(format, *kinds)
    asked, parsed = with_stated(asked, files, format), format not in (*MEDIA, "bin", "megatron")
    reader = reader_for(format, decoding_for(asked), asked) if parsed else None
    if reader is not None and format in partitions.FORMATS:
        files = partitions.partitioned(names, files, reader)
        with contextlib.suppress(DataError):  # A damaged file is reported when it is read.
            reader = reader.described_by(files[0], _columns(asked))
    return Found(label, names, files, format, reader, _columns(asked), classes=asked.classes)


def _columns(asked: Asked) -> tuple[str, ...] | None:
    return None if asked.columns is None else tuple(checks.names("columns", asked.columns))


def _folders(
    names: list[str], given: str | None, split: str | None
) -> tuple[tuple[str, list[str]] | None, str | None]:
    """The folders of MDS or of ``save_to_disk`` that are named, and the split still to choose."""
    found = None
    if split is not None and all(map(os.path.isdir, names)) and not layouts.folders_in(names, None):
        with contextlib.suppress(DataError):  # Then it is a folder of files.
            found = layouts.folders_in([os.path.join(glob.escape(n), "*") for n in names], given)
    if (found := found or layouts.folders_in(names, given)) is None:
        return None, split
    dicts = any(os.path.isfile(os.path.join(folder, SPLITS)) for folder in found[1])
    if dicts or found[1] == names or (split is None and len(found[1]) == len(names)):
        return found, split
    marked = splits.chosen(names[0], [os.path.join(folder, "") for folder in found[1]], split)
    return (found[0], list(map(os.path.dirname, marked))), None


def _no_split(label: str, split: str | None) -> None:
    if split is not None:
        raise PipelineError(f"{label} has no splits, so leave out split=.")


def source_of(found: Found, asked: Asked) -> Source:
    """The source for ``ph.read``. Media are not yet decoded."""
    label, files, wanted = found.label, found.files, found.columns
    if found.format == "store" and files:
        limit = checks.whole("max_block_bytes", asked.max_block_bytes)
        return _chosen(FarStored(files, limit, bool(asked.verify)), wanted)
    if found.format == "store":
        return _chosen(Stored(Store(Path(found.paths[0]), verify=asked.verify or None)), wanted)
    if (foreign := _foreign(found, asked)) is not None:
        return cache(foreign) if asked.cache else foreign
    if found.reader is None:
        noun, media = found.format.removesuffix("s"), [f for f in files if not is_metadata(f.name)]
        if 0 < len(media) < len(files):
            # Its columns are chosen after decoding, which may need them.
            tables = [file for file in files if is_metadata(file.name)]
            reader = reader_for(kind := format_of(tables[0].name), decoding_for(asked), asked)
            return Metadata(label, tables, kind, reader, media, noun).as_rows(
                asked.split is not None
            )
        return _chosen(Folders(label, found.paths, files, noun), wanted)
    if isinstance(found.reader, Parquet) and asked.cache is not None and not asked.cache:
        limit = checks.whole("max_block_bytes", asked.max_block_bytes)
        return InPlace(label, files, found.reader, wanted, limit)
    return Files(label, files, found.format, found.reader, wanted)


def _foreign(found: Found, asked: Asked) -> Source | None:
    """The source that reads another tool's files in place, if they are such."""
    label, files, wanted = found.label, found.files, found.columns
    if found.indexes is not None:
        limit = checks.whole("max_block_bytes", asked.max_block_bytes)
        return open_mds(label, found.indexes, wanted, limit)
    if found.format == "datasets":
        return open_saved(label, found.paths, wanted, found.split)
    if found.format == "megatron":
        checks.one_of("rows", asked.rows, (None, "document", "sequence"))
        pairs = list(zip(files[::2], files[1::2], strict=True))
        return Megatron(label, pairs, wanted, asked.rows == "sequence")
    if found.format == "bin":
        checks.one_of("eos_at", asked.eos_at, (None, "start", "end"))
        if asked.eos is None and asked.eos_at is not None:
            raise PipelineError("eos_at= says where the token eos= stands, so pass that too.")
        eos = None if asked.eos is None else checks.whole("eos", asked.eos, least=0)
        return Flat(label, files, wanted, _id_type(asked.dtype), eos, asked.eos_at)
    if found.format != "tar" or asked.cache:
        return None
    if (other := next((file for file in files if not can_map(file)), None)) is None:
        return Tars(label, files, wanted, asked.max_row_bytes)
    if asked.cache is not None:
        raise PipelineError(
            f"{printable(other.name)} is compressed or not on a disk, so it can't be read in place. "
            "Leave out cache=False, or use ph.stream()."
        )
    return None


def _id_type(dtype: Any) -> str | None:
    if dtype is None:
        return None
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or found.kind not in "iu" or found.byteorder == ">":
        raise PipelineError(
            'dtype must be a little-endian type of whole numbers, such as "uint16", found '
            f"{show(dtype)}."
        )
    return str(found.str)


def _local(path: str) -> str:
    return url2pathname(path[7:]) if path.lower().startswith("file://") else path


def _remote(asked: Asked) -> Remote:
    options, timeout = asked.storage_options, asked.timeout
    if not (options is None or isinstance(options, Mapping) or callable(options)):
        raise PipelineError("storage_options must be a dict, or a function that gives one.")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise PipelineError(f"timeout must be some seconds, found {show(timeout)}.")
    retries = checks.whole("retries", asked.retries, least=0)
    return Remote(options, retries, timeout, checks.whole("disk_cache", asked.disk_cache, least=0))


def _chosen(source: Source, wanted: tuple[str, ...] | None) -> Source:
    for name in wanted or ():
        checks.has_column(name, source.column_names)
    return source if wanted is None else Projected(source, {name: name for name in wanted})
