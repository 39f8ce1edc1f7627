"""What stands for a scan when a table is joined to it: its file's path, or its id."""

import os

import numpy as np

from packhorse.errors import PipelineError
from packhorse.messages import show
from packhorse.scans.base import ID, ScanSource
from packhorse.scans.pieces import ScanPieces
from packhorse.sources.base import Source
from packhorse.sources.beside import home_of
from packhorse.sources.block_source import blocks_under
from packhorse.sources.operators import original_name
from packhorse.util.arrays import Ints


def _scans_and_name(source: Source, column: str) -> tuple[ScanSource, str] | None:
    """Return the scans that some rows are or were cut from, and what they call a column."""
    if home_of(source, np.arange(0), column)[0] is not source:
        return None
    root, column = source.provenance.root, original_name(source, column)
    if isinstance(root, ScanPieces):
        return root.reader.scans, original_name(root.reader.source, column)
    return (root, column) if isinstance(root, ScanSource) else None


def _scan_numbers(source: Source) -> Ints:
    if isinstance(root := source.provenance.root, ScanPieces):
        return root.scan_numbers[blocks_under(source, root)]
    return source.provenance.numbers(np.arange(len(source)))


def scan_paths(source: Source, column: str) -> list[str] | None:
    """Return the file that each row's voxels come from, or None if a column is not such."""
    found = _scans_and_name(source, column) if column in source.schema else None
    entries = None if found is None else found[0].listing.paths.get(found[1])
    if entries is None or not all(isinstance(each[0], str | os.PathLike) for each in entries):
        return None
    paths = np.array([os.fspath(each[0]) for each in entries], object)
    return list(paths[_scan_numbers(source)])


def check_is_id(source: Source, column: str) -> None:
    """Refuse as a key the numbers that scans get when they have no ids."""
    found = _scans_and_name(source, column)
    if found is not None and found[1] == ID and found[0].listing.ids is None:
        raise PipelineError(
            f"Column {show(column)} only counts the scans from 0, as they have no ids. Give them "
            'ids with ph.volumes(ids=), or join by their files: on={"image": "file"}, match="stem".'
        )
