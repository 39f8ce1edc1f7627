"""Working out each scan's paths, id and other values from the arguments of ``ph.volumes``."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packhorse.errors import DataError, PipelineError, warn
from packhorse.formats.dicom import is_dicom
from packhorse.formats.discover import format_of
from packhorse.formats.pairing import find_ids, match_names
from packhorse.io.remote.client import is_url
from packhorse.messages import count, listing, printable, show
from packhorse.scans.dicom_tree import Survey, find_series, is_reference
from packhorse.sources.base import Source
from packhorse.sources.columns import has_missing, plain_values
from packhorse.sources.memory import from_columns
from packhorse.sources.pandas_index import is_series
from packhorse.sources.selected import Projected, Selected
from packhorse.sources.visit import Visit
from packhorse.util import checks

IMAGE = "image"
ENDING = re.compile(r"\.(nii|hdr|npy|nrrd|nhdr|mha|mhd)(\.gz|\.bz2)?$", re.IGNORECASE)
_BY_ID = (
    "Give ids= that the names of the scans' files or folders hold; or list the paths, in the order "
    "of the values."
)


@dataclass(frozen=True)
class ScanListing:
    """The paths, ids and other columns of some scans, before any of them is opened.

    For each column of voxels, ``paths`` has a tuple for each scan, with one path for each channel.
    """

    paths: dict[str, list[tuple[Any, ...]]]
    ids: list[Any] | None
    tables: tuple[Source, ...]
    """The tables that hold the columns which are not voxels."""
    given: "ScanListing | None" = None
    """The ids and the tables in the order in which they came, if they were then paired by id."""
    classes: dict[str, list[Any]] = field(default_factory=dict)
    """The names of the classes, for each column of labels whose list has them."""

    def __len__(self) -> int:
        return len(next(iter(self.paths.values())))

    def name(self, number: int) -> str:
        """Name a scan, for an error message."""
        return f"Scan {number:,}" if self.ids is None else f"Scan {show(self.ids[number])}"

    def table_with(self, name: str) -> Source:
        """Return the table that has one of the other columns."""
        return next(table for table in self.tables if name in table.schema)

    def column(self, name: str) -> list[Any]:
        """Read one of the other columns, as plain values."""
        checks.has_column(name, [each for table in self.tables for each in table.schema.names])
        return values_in(self.table_with(name), name)


def values_in(source: Source, name: str, rows: Iterable[int] | None = None) -> list[Any]:
    """Read a column, or some of its rows, as plain values."""
    wanted = np.arange(len(source)) if rows is None else np.fromiter(rows, np.int64)
    return plain_values(source.read(wanted, [name], Visit(0, 0, wanted, undecoded=True))[name])


def list_scans(
    paths: Any,
    named: list[str],
    channels: list[str],
    columns: Any,
    ids: Any,
    root: Any,
    keys: bool,
    align: bool,
    survey: Survey,
) -> ScanListing:
    """List the scans that the arguments of ``ph.volumes`` stand for, and pair up their columns.

    ``named`` are known to be columns of voxels. With ``keys``, paths go to ``load`` as they are.
    ``survey`` reads the headers by which the series of ``ph.dicom_series`` are found.
    """
    moved = root
    table: Source | None = None
    if isinstance(paths, Mapping):
        _check_indexes(paths=paths)
        given = {
            name: each if _is_path(each) else _as_list(name, each) for name, each in paths.items()
        }
        others = [n for n, v in given.items() if n not in named and not keys and not are_paths(v)]
        table = from_columns({name: paths[name] for name in others}) if others else None
        given = {name: each for name, each in given.items() if name not in others}
    elif isinstance(paths, Source) or (
        hasattr(paths, "__arrow_c_stream__") and _has_columns(paths)
    ):
        whole = paths if isinstance(paths, Source) else from_columns(paths)
        names = [n for n in whole.schema.names if n in named or _are_scans(values_in(whole, n))]
        given = {name: values_in(whole, name) for name in names}
        if any(is_reference(first_value(each)) for each in given.values()):
            names += ["shape", "spacing"]  # The scans have these columns of their own.
        rest = {name: name for name in whole.schema.names if name not in names}
        table, root = Projected(whole, rest) if rest else None, root or _table_folder(whole, given)
    else:
        given = {IMAGE: paths if _is_path(paths) else _as_list(IMAGE, paths)}
    given = {name: [each] if is_reference(each) else each for name, each in given.items()}
    if not given:
        raise DataError("No column holds paths of scans. Name those that do with images=.")
    found = {
        name: [(path,) for path in _expand(resolve_path(each, root))]
        if _is_path(each)
        else [_channel_paths(name, number, item, root, keys) for number, item in enumerate(each)]
        for name, each in given.items()
    }
    references = [p for each in found.values() for scan in each for p in scan if is_reference(p)]
    if series := find_series(references, moved, survey):
        found = {
            name: [tuple(series[p] if is_reference(p) else p for p in scan) for scan in each]
            for name, each in found.items()
        }
    expanded = [name for name, each in given.items() if _is_path(each)]
    _pair_columns(found, expanded, align)
    if channels:
        for name in channels:
            checks.has_column(name, found)
        if IMAGE in found and IMAGE not in channels:
            raise PipelineError(
                f'channels= makes the column "{IMAGE}". List that too, or rename it.'
            )
        stacked = [sum(each, ()) for each in zip(*map(found.pop, channels), strict=True)]
        found = {IMAGE: stacked, **found}
    more = columns if columns is None or isinstance(columns, Source) else from_columns(columns)
    scans = ScanListing(found, None, tuple(each for each in (table, more) if each is not None))
    values = None
    if ids is not None:
        for each in scans.tables if isinstance(ids, str) else ():
            each.info.about.check_as_written(ids)
        values = _check_ids(
            scans.column(ids) if isinstance(ids, str) else plain_values(_as_list("ids", ids))
        )
    scans, column = ScanListing(found, values, scans.tables), ids if isinstance(ids, str) else None
    _check_indexes(columns=columns, ids=ids)
    discovered = len(expanded) == len(given)
    apart = scans.tables if discovered else () if more is None else (more,)
    listed, scans = scans, _pair_by_id(scans, apart, column, discovered)
    for each in scans.tables:
        if len(each) != len(scans):
            raise DataError(
                f"Column {show(each.schema.names[0])} has {count(len(each), 'value')}, for "
                f"{count(len(scans), 'scan')}. Give it one for each."
            )
    if scans.ids is not None and len(scans.ids) != len(scans):
        raise PipelineError(
            f"ids has {count(len(scans.ids), 'name')}, for {count(len(scans), 'scan')}. Give "
            "one for each scan, or leave out ids= to have them numbered."
        )
    if scans is listed:  # No id has put the values into another order.
        _check_indexes(paths=paths, columns=columns, ids=ids)
    return scans


def _check_indexes(**arguments: Any) -> None:
    """Refuse Series and frames of pandas that are paired by position, if their indexes disagree."""
    indexed: dict[str, Any] = {}
    for argument, given in arguments.items():
        is_table = isinstance(given, Mapping) or (hasattr(given, "iloc") and not is_series(given))
        columns = given.items() if is_table else [(argument, given)]
        indexed |= {str(name): each for name, each in columns if is_series(each)}
    if len(set(map(len, indexed.values()))) == 1:  # Other lengths have errors of their own.
        # This makes the refusal. Only the indexes matter, so the values need not be converted.
        from_columns({name: each.isna() for name, each in indexed.items()})


def _pair_by_id(
    scans: ScanListing, apart: tuple[Source, ...], column: str | None, found: bool
) -> ScanListing:
    """Put the ids, and the tables that were given ``apart`` from the paths, in the scans' order.

    ``column`` has the ids, unless they were a list. With ``found``, the scans' order is not the
    user's, but that of a folder or a pattern.
    """
    firsts = [[scan[0] for scan in each] for each in scans.paths.values()]
    paths = [list(map(os.fspath, each)) for each in firsts if all(map(_is_path, each))]
    if not paths or (column and not any(column in table.schema for table in apart)):
        return scans
    names = [[ENDING.sub("", path) for path in each] for each in paths]
    if scans.ids is None:
        _check_order(names[0], apart)
    elif (order := _order_of(scans, names, column, found)) is not None:
        if order == list(range(len(scans.ids))):
            return scans
        rows, size = np.array(order), len(scans.ids)
        tables = [Selected(t, rows) if t in apart and len(t) == size else t for t in scans.tables]
        return ScanListing(scans.paths, [scans.ids[row] for row in order], tuple(tables), scans)
    if (
        found
        and (apart or scans.ids)
        and paths[0] != sorted(paths[0])
        and not _named_in_order(names[0], apart)
    ):
        raise DataError(
            "Nothing says which of the scans each value is for, and their names can be sorted in "
            f"two ways: with 2 before 10, or after it. {_BY_ID}"
        )
    return scans


def _order_of(
    scans: ScanListing, names: list[list[str]], column: str | None, found: bool
) -> list[int] | None:
    """Return the place of each scan's id, or None if the ids go by position. Errors show no path."""
    ids = list(map(str, scans.ids or ()))
    places = max((find_ids(each, ids) for each in names), key=lambda each: len({*each} - {None}))
    order = [place for place in places if place is not None]
    whole = len(set(order)) == len(places)
    if not found:  # Bare numbers may just count the user's own list.
        if whole and column and order != sorted(order) and all(map(str.isdecimal, ids)):
            raise DataError(
                f"Column {show(column)} has the numbers in the scans' names, in another order. Put "
                "the paths in the same table, so that each row says what belongs together."
            )
        return order if whole and not all(map(str.isdecimal, ids)) else None
    if whole or (len(ids) == len(places) and (order := match_names(names[0], ids) or [])):
        return order
    if column or any(place not in (None, at) for at, place in enumerate(places)):
        lost = next(at for at, place in enumerate(places) if place is None or place in places[:at])
        unused = [id for place, id in enumerate(scans.ids or ()) if place not in places]
        raise DataError(
            f"Scan {lost:,}: none of the ids is in its name alone, and the ids without a scan are "
            f"{listing(unused, 5)}. {_BY_ID}"
        )
    return None


def _naming_columns(
    names: list[str], tables: tuple[Source, ...]
) -> Iterator[tuple[str, list[Any]]]:
    """Yield each column whose values are in the scans' names, with the row for each scan."""
    for table in tables:
        if not len(table) >= len(names) > 1 or table.info.user_code:
            continue
        for name in table.schema.names:
            values = values_in(table, name)
            kinds = set(map(type, values))
            # A few numbers, such as classes, may well be those in the names by chance.
            if kinds == {str} or (kinds == {int} and len(names) > 3):
                places = find_ids(names, list(map(str, values)))
                if len({*places} - {None}) == len(names):
                    yield name, places


def _named_in_order(names: list[str], tables: tuple[Source, ...]) -> bool:
    """Return whether some column names the scans in the order that they have."""
    return any(places == list(range(len(names))) for _, places in _naming_columns(names, tables))


def _check_order(names: list[str], tables: tuple[Source, ...]) -> None:
    """Refuse tables that name the scans only in another order than they have."""
    if not _named_in_order(names, tables):
        for name, _ in _naming_columns(names, tables):
            raise DataError(
                f"Column {show(name)} names the scans, in another order than they have. Pass "
                f"ids={show(name)} to pair them by it, or put the paths in the same table."
            )


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _has_columns(table: Any) -> bool:
    return hasattr(table, "columns") or hasattr(table, "column_names")


def _as_list(name: Any, values: Any) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, set | frozenset | Mapping | bytes):
        raise PipelineError(
            f"Column {show(name)} must be a list with a path for each scan, a folder or a pattern, "
            f"found {type(values).__name__}."
        )
    return list(values.to_pylist() if hasattr(values, "to_pylist") else values)


def first_value(values: list[Any]) -> Any:
    """Return the first value that is not missing, from within any nested lists."""
    first = next(
        (v for v in values if (v != "" if isinstance(v, str) else not has_missing(v))), None
    )
    return first_value(list(first)) if isinstance(first, list | tuple | np.ndarray) else first


def _are_scans(values: list[Any]) -> bool:
    """Return whether a table's column holds paths of scans, judged by its first value."""
    first = first_value(values)
    if not isinstance(first, str):
        return isinstance(first, os.PathLike)
    folder = "/" in first.replace("\\", "/").strip("/") and os.path.isdir(first)
    return folder or is_reference(first) or ENDING.search(first.strip()) is not None


def are_paths(values: Any) -> bool:
    """Return whether a dict's entry holds paths of scans, which may also be single DICOM files."""
    if _is_path(values) or not values or _are_scans(values):
        return True
    first = first_value(values)
    return isinstance(first, str) and os.path.isfile(first) and first.lower().endswith(".dcm")


def _table_folder(table: Source, given: dict[str, list[Any]]) -> str | None:
    """Return the folder of a table's file, if its relative paths begin there."""
    files = table.provenance.file_names
    if not files or not given or not isinstance(first := first_value([*given.values()]), str):
        return None
    folder = os.path.dirname(os.path.join(table.info.about.base, files[0]))
    return folder if os.path.exists(resolve_path(first, folder)) else None


def resolve_path(given: Any, root: Any) -> str:
    """Join a path to ``root``, and mend stray spaces and backslashes unless it exists as it is."""
    if is_reference(path := os.fsdecode(given)):
        return path
    if is_url(path):
        raise DataError(
            "Scans are read from this machine's files, found a URL. Copy them here, or fetch each "
            "in a function of your own, as load=."
        )
    exact = os.path.join(root or "", os.path.expanduser(path))
    tidied = os.path.join(root or "", os.path.expanduser(path.strip().replace("\\", "/")))
    return tidied if tidied != exact and not os.path.exists(exact) else exact


def _channel_paths(name: str, number: int, item: Any, root: Any, keys: bool) -> tuple[Any, ...]:
    """Return the paths of one scan's channels in one column, or its one key for ``load``."""
    if keys:
        return (resolve_path(item, root) if root and _is_path(item) else item,)
    several = tuple(item) if isinstance(item, list | tuple | np.ndarray) else (item,)
    if not several or not all(_is_path(each) and os.fspath(each).strip() for each in several):
        found = "nothing" if has_missing(item) or isinstance(item, str) else type(item).__name__
        raise DataError(
            f"Scan {number:,}, column {show(name)}: expected a path, found {found}. Leave the scan "
            "out; for arrays or other items, pass load=."
            + " For one class a scan, pass its column as labels= to .batch()."
            * isinstance(item, int)
        )
    return tuple(resolve_path(each, root) for each in several)


def natural_sort(paths: Iterable[str]) -> list[str]:
    """Sort paths with their numbers taken as numbers, so that 2 comes before 10."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda n: n[0].zfill(30), path), path))


def _expand(path: str) -> list[str]:
    """List the scans that a pattern, a file or a folder stands for."""
    if not os.path.exists(path):
        if found := glob.glob(path, recursive=True):
            return natural_sort(found)
        raise DataError(f"Found no scan at {printable(path)}. Check the path or the pattern.")
    if not os.path.isdir(path):
        if format_of(path) in ("csv", "xlsx", "parquet", "jsonl"):
            raise PipelineError("For a table of paths, write ph.volumes(ph.read(table)).")
        return [path]
    inside = [os.path.join(path, n) for n in os.listdir(path) if not n.startswith((".", "__"))]
    scans, folders = list(filter(ENDING.search, inside)), list(filter(os.path.isdir, inside))
    series = any(map(_is_slice, inside))
    if scans and (
        series or any(_is_slice(os.path.join(f, n)) for f in folders for n in os.listdir(f)[:8])
    ):
        raise DataError(
            "The folder holds both DICOM series and other scans. Pass a list of those that you mean, "
            "or a pattern."
        )
    return natural_sort(scans or folders) if (scans or folders) and not series else [path]


def _is_slice(path: str) -> bool:
    if not os.path.isfile(path) or os.path.basename(path).upper() == "DICOMDIR":
        return False
    with open(path, "rb") as file:
        return is_dicom(file.read(132))


def _pair_columns(
    found: dict[str, list[tuple[Any, ...]]], expanded: list[str], align: bool
) -> None:
    """Put the ``expanded`` columns in the order of the others, and refuse those that don't match."""
    first = next((name for name in found if name not in expanded), next(iter(found)))
    if not (paths := found[first]):
        raise DataError(f"Column {show(first)} has no paths. Check the pattern that listed them.")
    for name, each in found.items():
        if len(each) != len(paths):
            raise DataError(
                f"Column {show(name)} has {count(len(each), 'scan')}, and column {show(first)} has "
                f"{len(paths):,}. Give each one entry a scan; several modalities go in a tuple."
            )
        if name == first or not all(_is_path(scan[0]) for scan in (*paths, *each)):
            continue
        order = match_names(
            *([ENDING.sub("", str(scan[0])) for scan in some] for some in (paths, each))
        )
        where = f"In columns {listing([first, name])}"
        if name in expanded and order is None:
            raise DataError(
                f"{where}, the names don't pair up, so a file may be missing. Pass lists, to pair "
                "them yourself."
            )
        if name in expanded:
            found[name] = [each[place] for place in order or ()]
        elif order is not None and order != sorted(order) and set(paths) != set(each):
            problem = f"{where}, the same names are in another order."
            if align:
                raise DataError(
                    f"{problem} Sort the lists alike, or pass patterns. If the files are meant to be "
                    "paired as they are listed, pass align=False."
                )
            warn(f"{problem} As align=False, they are paired as they are listed.")


def _check_ids(values: list[Any]) -> list[Any]:
    """Return the ids, after refusing any that are missing, repeated or of mixed types."""
    if {type(value) for value in values} not in ({str}, {int}) or "" in values:
        raise DataError("ids must be all text or all whole numbers, with none missing.")
    if type(values[0]) is int and not -(2**63) <= min(values) <= max(values) < 2**63:
        raise DataError(
            f"ids that are numbers must fit int64, found {show(max(values, key=abs))}. Give them as "
            "text."
        )
    value, times = Counter(values).most_common(1)[0]
    if times > 1:
        raise DataError(
            f"ids must differ, and {show(value)} is there {times:,} times. A patient with several "
            "scans goes in columns=, and in .split(group=)."
        )
    return values
