"""Folders of media, such as images, as a table: each file's path, and the class of its folder."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError
from packhorse.formats.files import base_of
from packhorse.io.file import File
from packhorse.io.file_digests import digest_file_samples, spaced_files
from packhorse.messages import file_listing, has_dicom, listing, printable
from packhorse.sources.arrow_rows import ArrowRows
from packhorse.sources.base import Source
from packhorse.sources.column_data import ArrowColumn, ColumnData
from packhorse.sources.memory import MemorySource
from packhorse.sources.selected import Projected
from packhorse.store.metadata import ORIGIN, DatasetMetadata
from packhorse.util.arrays import Ints
from packhorse.util.hashing import digest, digest_bytes, stronger

LABEL, FILE_NAME = "label", "file"
_SPLITS = re.compile(
    r"(?i)(.*[^a-z])?(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval|pred)([^a-z].*)?"
)


class Folders(MemorySource):
    """The source with one row for each file of media, and a ``label`` if they lie in class folders.

    ``column`` has the paths from ``folder`` on, so the data is the same wherever it is moved.
    """

    folder: str

    def __init__(
        self, label: str, paths: list[str], files: list[File], format: str, column: str
    ) -> None:
        self.folder, self.remote = _class_root(paths, files), files[0].remote
        check_plain(label, files)
        names = names_below(self.folder, files)
        columns = {column: names}
        if (classes := _classes(self.folder, names, len(paths) > 1)) is not None:
            columns[LABEL] = classes
        self._hold(label, format, columns, files)

    def _hold(
        self, label: str, format: str, columns: dict[str, list[str]], files: list[File]
    ) -> None:
        """Keep the columns, and what tells the files' versions apart. The rows' origins come first."""
        self._format, origins = format, files[: len(next(iter(columns.values())))]
        try:
            arrays = {name: pa.array(values, pa.large_string()) for name, values in columns.items()}
            self._names = pa.array([file.name for file in origins], pa.large_string())
        except UnicodeEncodeError as error:
            raise DataError(
                f"{printable(error.object)}: the name is not valid Unicode. Rename the file."
            ) from None
        data: list[ColumnData] = [ArrowColumn(pa.field(k, v.type), v) for k, v in arrays.items()]
        private = has_dicom(file.name for file in files)
        super().__init__(data, DatasetMetadata(label, base=base_of(files), private_files=private))
        self._sizes_key = digest_bytes(np.array([file.size for file in files]))
        self._versions = digest([file.modified for file in files])
        self._few = spaced_files(files)

    @cached_property
    def fingerprint(self) -> str:
        return stronger(
            digest(super().fingerprint, self._sizes_key), digest_file_samples(self._few)
        )

    @property
    def file_names(self) -> Sequence[str]:
        return list(self._names.to_pylist())

    @property
    def cache_key(self) -> str:
        return digest(super().cache_key, self.folder, self._sizes_key, self._versions)

    def described(self) -> dict[str, Any]:
        return {"format": self._format, "files": len(self), "dialect": {}}

    def origin(self, row: int) -> str:
        return printable(self._names[row].as_py())

    def origins(self, rows: Ints) -> pa.Table:
        return pa.table([rows.astype(np.int32), np.ones(len(rows), np.int64)], ORIGIN)

    @property
    def arrow(self) -> ArrowRows:
        return ArrowRows.of(self, self._sizes)  # The default tables have the origins.


def with_file_column(source: Source, column: str, wanted: tuple[str, ...] | None) -> Source:
    """Copy a column of paths as ``file``, which is not decoded, if that is asked for and is new."""
    if FILE_NAME not in (wanted or ()) or FILE_NAME in source.schema:
        return source
    return Projected(source, {name: name for name in source.schema.names} | {FILE_NAME: column})


def names_below(folder: str, files: list[File]) -> list[str]:
    """Return the paths of some files from a folder on, with the same slashes on every system."""
    start = len(os.path.join(folder, ""))
    return [file.real[start:].replace(os.sep, "/") for file in files]


def common_folder(files: list[File]) -> str:
    """Return the deepest folder that holds all of some files."""
    if files[0].remote is None:
        return os.path.commonpath([os.path.dirname(file.real) for file in files])
    protocol = files[0].real.partition("://")[0]
    common = posixpath.commonpath([posixpath.dirname(f.real.partition("://")[2]) for f in files])
    return f"{protocol}://{common}"


def is_split(name: str) -> bool:
    """Return whether a name looks like that of a split, such as "train" or "seg_test"."""
    return _SPLITS.fullmatch(name) is not None


def check_plain(label: str, files: list[File]) -> None:
    """Refuse remote media that can't be fetched by their names."""
    if any(file.member or file.url not in ("", file.name) for file in files):
        raise DataError(
            f"{label}: remote media must be plain files in folders. Download them first, or pack "
            "them into WebDataset tars."
        )


def _class_root(paths: list[str], files: list[File]) -> str:
    """Return the folder whose subfolders are the classes."""
    common = common_folder(files)
    if files[0].remote is not None:
        return common
    named = [path if os.path.exists(path) else re.split(r"[*?[]", path)[0] + "x" for path in paths]
    whole = [os.path.isdir(path) or path.lower().endswith(".zip") for path in named]
    top = os.path.commonpath(
        [os.path.abspath(p if w else os.path.dirname(p)) for p, w in zip(named, whole, strict=True)]
    )
    # Archives tend to wrap everything in one more folder.
    flat = all(os.path.dirname(file.real) == common for file in files)
    return os.path.dirname(common) if flat and common != top else common


def _classes(folder: str, names: list[str], several: bool) -> list[str] | None:
    """Return each file's class: its first folder, or its second if ``several`` paths were named."""
    depth = int(several and all(name.count("/") > 1 for name in names))
    loose = [name for name in names if "/" not in name]
    if len(loose) == len(names):
        return None
    if loose:
        raise DataError(
            f"{printable(folder)}: {file_listing(loose, names)} must be in the folder of a class, "
            'as the other files are. Move them, or leave them out with a pattern such as "*/*".'
        )
    # macOS spells accents apart in names, and the classes must be the same on every system.
    classes = [unicodedata.normalize("NFC", name.split("/")[depth]) for name in names]
    found = sorted(set(classes))
    if len(found) > 1 and all(map(is_split, found)):
        raise DataError(
            f"{printable(folder)}: the folders {listing(found)} look like splits, not classes. "
            "Read each by itself."
        )
    return classes
