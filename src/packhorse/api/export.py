"""The operators that hand rows to other programs, and the saving of a Dataset or a Stream as a file."""

import os
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from packhorse.api.subsets import SubsetOperators
from packhorse.errors import PipelineError
from packhorse.loader.rank_sync import call_site_key, group_store, wait_for_ranks
from packhorse.messages import show
from packhorse.passes import row_passes
from packhorse.sources.base import Source
from packhorse.sources.schema import CHOSEN, IMAGES, WEIGHTS
from packhorse.store.metadata import DatasetMetadata
from packhorse.streams.base import Flow
from packhorse.util import checks
from packhorse.util.arrays import TOKENS
from packhorse.util.hashing import digest

if TYPE_CHECKING:
    import pyarrow as pa

    from packhorse.formats.export.files import RowsToSave

FILE_FORMATS = ("parquet", "jsonl", "csv", "tsv")


class ExportOperators(SubsetOperators):
    """The operators that give a Dataset's rows, as iterating gives them, to another library.

    Rows that lie side by side in a store or in memory are not copied.
    """

    def to_arrow(self) -> "pa.Table":
        """Return the rows, as iterating gives them, in a table of Arrow.

        Token ids and their `labels` keep the stored type, such as uint16. Class ids have their
        names in the schema's metadata. Objects and lists from JSON become structs and lists if all
        rows have one form, and else Arrow's JSON type. A decoded image is a struct of its mode,
        size and pixels.

        Example:
            >>> import packhorse as ph
            >>> ph.from_dict({"x": [1, 2, 3]}).skip(1).to_arrow().to_pydict()
            {'x': [2, 3]}
        """
        from packhorse.formats.export.libraries import arrow_table

        return arrow_table(self._tables("to_arrow"), self._pipeline.source.info.about)

    def to_pandas(self) -> Any:
        """Return the rows, as iterating gives them, in a DataFrame. It needs pandas.

        It may share memory with the data, so call its `.copy()` before you change values in place.
        Token ids and their `labels` are copied as int64. Classes stay ids, JSON values are Python
        objects, and images are Pillow's.
        """
        from packhorse.formats.export.libraries import data_frame

        return data_frame(self._tables("to_pandas"))

    def to_datasets(self) -> Any:
        """Return the rows, as iterating gives them, in a `datasets.Dataset`. It needs `datasets`.

        Token ids and their `labels` are int32, unless they are or need int64. Widening them makes a
        copy. Class ids become a `ClassLabel`, and decoded images an `Image`. Objects and lists from
        JSON become structs and lists if all rows have one form, and else `Json`.
        """
        from packhorse.formats.export.libraries import hub_dataset

        pipeline = self._pipeline
        return hub_dataset(self._tables("to_datasets"), pipeline.source.info.about, pipeline.split)

    def _tables(self, verb: str) -> "Iterator[pa.Table]":
        from packhorse.formats.export.tables import tables_of
        from packhorse.sources.arrow_rows import table_of

        if self._pipeline.size is not None:
            raise PipelineError(f".{verb}() gives rows, and not batches. Leave out .batch(size).")
        if self._pipeline.packed:
            yield table_of(self._as_columns(np.arange(len(self)), self.column_names), None)
        else:
            source = row_passes.evaluate_on_workers(self._as_shown(), verb, "auto")
            yield from tables_of(source, bounded=False)


def format_to_save(path: Any, format: str | None, *others: str) -> str:
    """Return the format that is given, or else that of the path's ending, or else "store"."""
    from packhorse.formats.export.files import format_by_ending

    checks.one_of("format", format, (None, "store", *others, *FILE_FORMATS))
    return format or format_by_ending(path) or "store"


def save_source(source: Source, path: Any, format: str, overwrite: bool) -> Source:
    """Write the rows of a Dataset as a file, and open that."""
    from packhorse.formats.export.files import RowsToSave
    from packhorse.formats.export.tables import tables_of

    _check_needs_no_store(source.info.about, source.schema.names)
    info, inputs = source.info, source.provenance.root.local_paths()
    identity = digest(source.fingerprint, [call.stage for call in info.calls])
    known = {} if info.user_code else {"place": source.provenance.place}
    rows = RowsToSave(
        partial(tables_of, source), info.user_code, info.about, inputs, identity, **known
    )
    return _save_once(rows, path, format, overwrite)


def save_flow(flow: Flow, path: Any, format: str, overwrite: bool) -> Source:
    """Write the rows of a stream as a file, and open that."""
    from packhorse.formats.export.files import RowsToSave
    from packhorse.loader.streams.storing import stream_parts

    def tables() -> "Iterator[pa.Table]":
        for part in stream_parts(flow, "auto"):
            _check_needs_no_store(flow.about, part.table.column_names)
            yield part.table

    rows = RowsToSave(tables, True, flow.about, list(_inputs_of(flow)), digest(flow.describe()))
    return _save_once(rows, path, format, overwrite)


def _check_needs_no_store(about: DatasetMetadata, names: Collection[str]) -> None:
    """Refuse a file for rows that would be batched wrongly without what a store says of them."""
    kinds = {"pair": "pairs of texts", "target": "targets"}
    held = {name: kinds[each.kind] for name, each in about.tokenized.items() if each.kind in kinds}
    if (chat := about.chat) is not None:
        if chat.generation:
            held[TOKENS] = "prompts"
        elif CHOSEN in names:
            held[TOKENS] = "preference pairs"
        elif chat.weights and WEIGHTS in names:
            held[TOKENS] = "chats with weights"
        elif chat.vision is not None and IMAGES in names:
            held[TOKENS] = "chats with images"
    for name, what in held.items():
        if name in names:
            raise PipelineError(
                f"Column {show(name)} holds {what}, and a file can't say how those are padded and "
                'cut. Save a store, as in .save("prepared"), or remove that column first. For other '
                "tools, use a Dataset's .to_arrow()."
            )


def _inputs_of(flow: Flow) -> Iterator[str]:
    """Yield the local files that a stream reads."""
    for source in flow.datasets:
        yield from source.provenance.root.local_paths()
    for mixed in flow.bottom.mixed_sources.values():
        yield from _inputs_of(mixed)
    if (shards := flow.bottom.shards) is not None:
        yield from (file.real for file in shards.files if file.remote is None)


def _save_once(rows: "RowsToSave", path: Any, format: str, overwrite: bool) -> Source:
    """Have the first rank that comes write the file, and tell the others which file that is.

    No rank is singled out, so it also works if only one calls it, or if they share no disk.
    """
    from packhorse.formats.export.files import check_target, open_file, write_file
    from packhorse.store.lock import locked

    if "://" in str(path):
        raise PipelineError("A file is saved on a disk, found a URL. Save it, and then upload it.")
    target = checks.folder("path", path)
    check_target(target, format, rows.inputs)
    store, real = group_store(), Path(os.path.realpath(target))
    call = "" if store is None else call_site_key()

    def key() -> str:
        found = real.stat()
        version = str(real), found.st_ino, found.st_size, found.st_mtime_ns
        return f"{call}/saved/{digest(rows.identity, format, version)}"

    def saved_by_ranks(more: int) -> bool:
        try:
            return store is not None and real.exists() and bool(store.add(key(), more))
        except RuntimeError:  # The rank that served the store has gone.
            return False

    with wait_for_ranks():
        with locked(real):
            if not saved_by_ranks(0):
                write_file(rows, target, format, overwrite)
                saved_by_ranks(1)
        return open_file(target, format)
