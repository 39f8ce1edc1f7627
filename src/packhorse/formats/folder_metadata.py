"""Folders of media whose rows are in a metadata file, as Hugging Face lays them out."""

import os
import re

import numpy as np

from packhorse.errors import DataError
from packhorse.formats.base import Format
from packhorse.formats.files import Files
from packhorse.formats.folders import check_plain
from packhorse.formats.registry import Media
from packhorse.io.file import File
from packhorse.messages import count, file_listing, has_dicom, listing, printable, show
from packhorse.sources.base import Source, read_unplanned
from packhorse.sources.columns import plain_values
from packhorse.sources.selected import Projected, Selected

_FILE_NAME = re.compile(r"(?:(.+)_)?file_name(s?)")


class MetadataFolder(Files):
    """The rows of the metadata files in a folder of media.

    ``media`` are the files beside them, and each of those must be named by a row.
    """

    def __init__(
        self,
        label: str,
        tables: list[File],
        name: str,
        format: Format,
        media: list[File],
        kind: Media,
    ) -> None:
        check_plain(label, media)
        super().__init__(label, tables, name, format, None)
        self.remote, self._media, self._kind = tables[0].remote, media, kind
        self._matches = list(filter(None, map(_FILE_NAME.fullmatch, self.schema.names)))

    @property
    def encoded(self) -> list[str]:
        """The new names of the columns that have one file a row, and are to be decoded."""
        names = (match[1] or self._kind.column for match in self._matches if not match[2])
        kept = self._kind.stay_paths
        return [name for name in names if kept is None or not re.search(kept, name)]

    def checked_rows(self, one_split: bool) -> Source:
        """Check the rows against the files, and return them with ``file_name`` renamed for its media.

        With ``one_split``, the media are those of a split, and rows for other folders are left out.
        """
        if not self._matches:
            raise self._refusal('has no column "file_name" to say which file each row is for')
        new = {match[0]: match[1] or self._kind.column + match[2] for match in self._matches}
        names = {new.get(name, name): name for name in self.schema.names}
        if len(names) < len(self.schema.names):
            raise self._refusal(
                f"would have two columns of one name, among {listing(new.values())}"
            )
        rows = np.arange(len(self))
        columns = read_unplanned(self, rows, list(new))
        folders = [os.path.dirname(file.name) for file in self.files]
        tables = self.origins(rows).column(0).to_pylist()  # type: ignore[union-attr]
        unnamed = {_normalized(file.name) for file in self._media}
        present, kept = frozenset(unnamed), np.ones(len(rows), bool)
        media_folders = set(map(os.path.dirname, present))
        for column in columns.values():
            for row, (table, value) in enumerate(zip(tables, plain_values(column), strict=True)):
                for name in value if isinstance(value, list) else [value]:
                    path = _normalized(os.path.join(folders[table], str(name).strip()))
                    unnamed.discard(path)
                    if path in present or name is None:
                        continue
                    if not one_split or os.path.dirname(path) in media_folders:
                        which = "a DICOM file" if has_dicom([path]) else show(name)
                        raise self._refusal(
                            f"names {which}, which is not among the folder's files",
                            self.place(row),
                        )
                    kept[row] = False
        if unnamed:
            some = file_listing(sorted(unnamed), present)
            raise self._refusal(f"has no row for {count(len(unnamed), 'file')}: {some}")
        return Projected(self if kept.all() else Selected(self, np.flatnonzero(kept)), names)

    def _refusal(self, problem: str, place: str | None = None) -> DataError:
        """Return the error for metadata that does not fit its folder, with the two ways out."""
        table, method = self.files[0].name, self._kind.operator
        column = self._matches[0][0] if self._matches else "its column of paths"
        ending = os.path.splitext(self._media[0].name)[1]
        return DataError(
            f"{place or printable(table)}: the metadata {problem}. To go by the table alone, read "
            f"that file and call .{method}({show(column)}). To go by the files alone, read a pattern "
            f'such as "**/*{ending}".'
        )


def _normalized(path: str) -> str:
    return os.path.normpath(path.replace("\\", "/"))
