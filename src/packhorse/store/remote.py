"""A store on another machine, of which only the bytes that are asked for are fetched."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import xxhash

from packhorse.store import layout, parts
from packhorse.store import manifest as mf
from packhorse.store.build import Build
from packhorse.store.cache import cached
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.parts import Part, Position, StartOver
from packhorse.store.read import Store, names_in, schema_in
from packhorse.util.arrays import Array, Ints

Fetch: TypeAlias = Callable[[str, int, int], bytes]
"""A function that gives the bytes of a named file of the store, from a start up to a stop."""


class RemoteStore:
    """A finished store at a URL, from which ranges of rows are fetched.

    ``sizes`` has the size of each file. Opening checks those, and fetches the manifest and the schema.
    """

    def __init__(self, url: str, sizes: dict[str, int], fetch: Fetch) -> None:
        self.url, self._fetch = url, fetch
        self._offsets: dict[str, tuple[Store, Ints]] = {}
        if not sizes.get(mf.NAME):
            raise mf.damaged(url, f"{mf.NAME} is missing, so it may still be being written")
        mf.check_length(url, sizes[mf.NAME])
        self.manifest = mf.parse_manifest(url, fetch(mf.NAME, 0, sizes[mf.NAME]))
        mf.check_sizes(url, self.manifest, sizes)
        self.schema, self.stems = schema_in(url, self.manifest, self._read_whole(mf.SCHEMA))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_offsets": {}}

    def _read_bytes(self, name: str, start: int, stop: int) -> Array | None:
        """Return a range of the bytes of a flat array, or None if there is no such array."""
        if (file := self.manifest.files.get(name)) is None:
            return None
        if not 0 <= start <= stop <= file.nbytes:
            raise mf.damaged(self.url, f"an offset lies outside {name}.npy")
        if name in self._offsets:
            return self._offsets[name][1].view(np.uint8)[start:stop]
        data = self._fetch(f"{name}.npy", mf.HEADER_BYTES + start, mf.HEADER_BYTES + stop)
        return np.frombuffer(data, np.uint8)

    def _chunks(self, name: str) -> Iterator[Any]:
        """Yield all of a flat array. The last chunk comes only if the whole matches its checksum."""
        file, step, total = self.manifest.files[name], parts.PART_BYTES // 8 * 8, xxhash.xxh3_128()
        for first in range(0, max(1, file.nbytes), step):
            chunk: Any = self._read_bytes(name, first, min(first + step, file.nbytes))
            total.update(chunk.data)
            if first + step >= file.nbytes and total.hexdigest() != file.checksum:
                raise mf.damaged(self.url, f"{name}.npy does not match its checksum")
            yield chunk

    def _read_whole(self, name: str) -> Array | None:
        return np.concatenate(list(self._chunks(name))) if name in self.manifest.files else None

    def verify(self) -> None:
        """Fetch every byte, and check it."""
        for name in self.manifest.files:
            for _ in self._chunks(name):
                pass

    @cached_property
    def file_names(self) -> list[str]:
        """The files that the rows came from."""
        return names_in(self._read_whole(mf.FILE_NAMES))

    def offsets(self, column: str) -> Ints | None:
        """Return all offsets of a column of lists. A machine fetches them once, into the cache."""
        name = self.stems[column] + layout.OFFSETS
        if name not in self._offsets and name in self.manifest.files:
            file = self.manifest.files[name]
            if (file.dtype, file.length) != ("<i8", self.manifest.rows + 1):
                raise mf.damaged(self.url, f"{name}.npy does not have an entry for each row")

            build = Build(
                "Fetching",
                {"offsets": file.checksum},
                partial(self._as_parts, name),
                DatasetMetadata(f"the index of {self.url}"),
                (),
            )
            store = cached(build)
            self._offsets[name] = store, store.column("at").to_numpy()
        return self._offsets[name][1] if name in self._offsets else None

    def _as_parts(self, name: str, position: Position) -> Iterator[Part]:
        """Yield a flat array of offsets as parts. It can't resume, as the checksum is of the whole."""
        if position:
            raise StartOver
        size, done = self.manifest.files[name].nbytes, 0
        for chunk in self._chunks(name):
            done += len(chunk)
            table = pa.table({"at": chunk.view(np.int64)})
            yield Part(table, (done,) if done < size else None, done / size)

    def rows(self, column: str, start: int, stop: int) -> pa.Array:
        """Fetch and check some consecutive rows of a column."""
        kind = self.schema.field(column).type
        try:
            array = layout.assemble(kind, start, stop, self._read_bytes, self.stems[column])
            array.validate(full=True)
        except (ValueError, TypeError, OverflowError, pa.ArrowException) as error:
            raise mf.damaged(self.url, error) from None
        return array
