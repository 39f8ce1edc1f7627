"""The way from the arguments of ``ph.read`` to a source: ``find_paths``, and then ``source_of``."""

import contextlib
import functools
import os
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import url2pathname

from packhorse.errors import DataError, PipelineError
from packhorse.formats import partitions, splits
from packhorse.formats.discover import discover, format_of, is_metadata, path_list
from packhorse.formats.files import Files
from packhorse.formats.folder_metadata import MetadataFolder
from packhorse.formats.folders import Folders, with_file_column
from packhorse.formats.foreign import layouts
from packhorse.formats.hub import HUB, Hub
from packhorse.formats.options import FoundData, ReadOptions
from packhorse.formats.registry import ALIASES, FORMATS, STORE, FormatSpec, Media
from packhorse.formats.remote_store import RemoteStoreSource, store_files
from packhorse.io.braces import expand_braces
from packhorse.io.file import File
from packhorse.io.remote.client import Remote, is_url, public_name
from packhorse.io.remote.listing import list_url
from packhorse.messages import listing, printable, show
from packhorse.sources.base import Source
from packhorse.sources.selected import Projected
from packhorse.sources.stored import StoreSource, cache
from packhorse.store.manifest import is_store
from packhorse.store.read import Store
from packhorse.util import checks
from packhorse.util.background import side_by_side


def find_paths(paths: Any, options: ReadOptions) -> FoundData:
    """Find the data that the arguments of ``ph.read`` or ``ph.stream`` name, and its format."""
    checks.one_of("format", options.format, (None, *FORMATS, *ALIASES))
    options.decoding()  # Its options are checked before any file is looked for.
    wanted = options.wanted_columns()

    names = [name for path in path_list(paths) for name in expand_braces(_as_path(path))]
    given = ALIASES.get(options.format or "", options.format)
    urls = bool(names) and all(map(is_url, names))
    folders, split = None, options.split
    annotated = given is not None and FORMATS[given].boxes is not None
    (replace(options, drawn_on=None) if annotated else options).check_not_paired()
    if names and not urls and not annotated:
        folders, split = layouts.folders_of_split(names, given, split)
    choice = options.split, options.config, options.revision
    if any(choice[1:]) and not all(map(HUB.fullmatch, names)):
        raise PipelineError("config= and revision= are for hf://datasets/owner/name.")
    more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
    label = printable(public_name("".join(names[:1])) + more)

    def without_splits(spec: FormatSpec) -> FoundData:
        options.check_for(spec)
        if split is not None:
            raise PipelineError(f"{label} has no splits, so leave out split=.")
        return FoundData(label, names, spec, options, wanted)

    if stores := [name for name in names if os.path.isdir(name) and is_store(Path(name))]:
        if len(names) > 1:
            raise PipelineError(
                f"A store is read by itself, found {listing(stores)} among other paths."
            )
        found = without_splits(STORE)
        if options.format is not None:
            raise PipelineError("format= does not apply to a store. Leave it out.")
        return found
    if annotated:
        options.check_for(spec := FORMATS[given or ""])
        classes = options.given.get("classes")
        return FoundData(label, names, spec, options, wanted, split=split, classes=classes)
    if folders is not None:
        spec, named = FORMATS[folders[0]], folders[1]
        if spec.name == "mds":
            found = without_splits(spec)
            return replace(found, paths=named, indexes=list(map(layouts.local_mds, named)))
        options.check_for(spec)
        return FoundData(label, named, spec, options, wanted, split=split)

    partitions.check_no_log(names)
    remote = _remote_client(options)
    hub = Hub(remote, choice)

    @functools.cache
    def list_remote(url: str) -> tuple[list[File], str | None]:
        if HUB.fullmatch(url):
            return hub.files(url), "hf://datasets"
        return list_url(url, remote)

    one_url = len(names) == 1 and is_url(names[0]) and not HUB.fullmatch(names[0])
    if one_url and given is None and (in_store := store_files(names[0], remote, list_remote)):
        return replace(without_splits(STORE), files=in_store)
    if urls and given is not None and FORMATS[given].needs_disk:
        raise layouts.not_on_disk(names[0], given)
    may_be_mds = urls and given in (None, "mds")
    if may_be_mds and (
        indexes := layouts.remote_mds(names, side_by_side(list_remote, names), given)
    ):
        return replace(without_splits(FORMATS["mds"]), indexes=indexes)

    if all((match := HUB.fullmatch(name)) and not match[3] for name in names):
        split = splits.ALL  # It has been chosen by the repository's card.
    tokens = given == "megatron" or (given is None and "dtype" in options.given)
    named = layouts.with_prefixes(names, given)
    files, format = discover(named, "bin" if tokens else given, list_remote, split)
    if format == "bin":
        format, files = layouts.token_files(files, given, options)
    return _found_files(label, names, files, FORMATS[format], options)


def _found_files(
    label: str, paths: list[str], files: list[File], spec: FormatSpec, options: ReadOptions
) -> FoundData:
    """Check the options against the files' format, and add what is stated or declared of the files."""
    if spec.media and options.split is not None:  # Classes are the folders below the split's.
        paths = splits.folders_of([file.name for file in files], options.split) or paths
    tables = [file.name for file in files if spec.media and is_metadata(file.name)]
    if len(kinds := set(map(format_of, tables))) > 1:
        raise DataError(
            f"The metadata must have one format, found {listing(tables)}. Keep one kind."
        )
    options.check_for(spec, *(FORMATS[kind] for kind in kinds))
    stated = options.with_stated(files, spec)
    reader, wanted = stated.reader(spec) if spec.reader else None, stated.wanted_columns()
    if reader is not None and spec.partitioned:
        files = partitions.add_partitions(paths, files, reader)
    if reader is not None:
        with contextlib.suppress(DataError):  # A damaged file is reported when it is read.
            reader = reader.with_classes(files[0], wanted)
    classes = stated.given.get("classes")
    return FoundData(label, paths, spec, options, wanted, files, reader, classes=classes)


def source_of(found: FoundData) -> Source:
    """Open the data that was found, for ``ph.read``. Media are not yet decoded."""
    spec, options = found.format, found.options
    if spec is STORE:
        return _select(_open_store(found), found.columns)
    if spec.media is not None:
        return open_media(found, spec.media).rows
    if spec.in_place is not None and not (options.cache and found.reader):
        open_in_place = pkgutil.resolve_name(spec.in_place)
        source: Source | None = open_in_place(found, **options.for_format(spec))
        if source is not None:
            return cache(source) if options.cache else source
    assert found.reader is not None
    return Files(found.label, found.files, spec.name, found.reader, found.columns)


def _open_store(found: FoundData) -> Source:
    options = found.options
    if found.files:
        return RemoteStoreSource(found.files, options.block_limit(), bool(options.verify))
    return StoreSource(Store(Path(found.paths[0]), verify=options.verify or None))


class MediaRows(NamedTuple):
    """The rows of a folder of media, before its files are decoded."""

    rows: Source
    encoded: list[str]
    """The columns that name one file in each row, and are to be decoded."""
    folder: str | None
    """The folder that those names start from, or None if the rows are those of metadata files."""


def open_media(found: FoundData, media: Media) -> MediaRows:
    """Open a folder of media as the rows of its metadata, or else with one row for each file."""
    tables = [file for file in found.files if is_metadata(file.name)]
    files = [file for file in found.files if not is_metadata(file.name)]
    if not (tables and files):
        folders = Folders(found.label, found.paths, found.files, found.format.name, media.column)
        rows = with_file_column(folders, media.column, found.columns)
        return MediaRows(_select(rows, found.columns), [media.column], folders.folder)
    # Its columns are chosen after decoding, which may need them.
    spec = FORMATS[format_of(tables[0].name)]
    table = MetadataFolder(found.label, tables, spec.name, found.options.reader(spec), files, media)
    rows = table.checked_rows(found.options.split is not None)
    for name in table.encoded[:1]:
        rows = with_file_column(rows, name, found.columns)
    return MediaRows(rows, table.encoded, None)


def _as_path(path: str) -> str:
    return url2pathname(path[7:]) if path.lower().startswith("file://") else path


def _remote_client(options: ReadOptions) -> Remote:
    storage, timeout = options.storage_options, options.timeout
    if not (storage is None or isinstance(storage, Mapping) or callable(storage)):
        raise PipelineError("storage_options must be a dict, or a function that gives one.")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise PipelineError(f"timeout must be some seconds, found {show(timeout)}.")
    retries = checks.whole("retries", options.retries, least=0)
    disk_cache = checks.whole("disk_cache", options.disk_cache, least=0)
    return Remote(storage, retries, timeout, disk_cache)


def _select(source: Source, wanted: tuple[str, ...] | None) -> Source:
    """Keep the wanted columns of a source, or all if that is None."""
    for name in wanted or ():
        checks.has_column(name, source.schema.names)
    return source if wanted is None else Projected(source, {name: name for name in wanted})
