"""Indexes that take a pass over some files to make, and so are kept as stores in the cache."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from packhorse.store import revisions
from packhorse.store.build import Build
from packhorse.store.cache import cached
from packhorse.store.manifest import damaged
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.parts import Part, Position
from packhorse.store.read import Store
from packhorse.util.arrays import Ints, read_only
from packhorse.util.hashing import digest

KEPT_FROM = 1 << 21
"""The number of offsets from which it pays to cache them even though a file lists them itself."""

Step = Callable[[int, int], Ints]
"""A function from a step's number and the last offset so far to where the next documents end."""


def index_of(
    label: str, key: object, parts: Callable[[Position], Iterator[Part]], via: str = ""
) -> Store:
    """Return an index, building it unless the cache has it. ``key`` is all that decides it."""
    recipe = {"files": digest(key), "index version": str(revisions.INDEXES)}
    return cached(
        Build("Making", recipe, parts, DatasetMetadata(f"the index of {label}"), (), via=via)
    )


def offsets_by(step: Step, steps: int, label: str, key: object | None) -> Ints:
    """Find where each document begins and the last ends, in steps. With a ``key``, they are cached."""

    def pieces(first: int, last: int) -> Iterator[tuple[int, Ints]]:
        for number in range(first, max(1, steps)):
            ends = step(number, last) if steps else np.empty(0, np.int64)
            last = int(ends[-1]) if len(ends) else last
            yield last, ends if number else np.concatenate([[0], ends])

    def parts(position: Position) -> Iterator[Part]:
        first, last = position or (0, 0)
        for done, (reached, ends) in enumerate(pieces(first, last), first + 1):
            following = (done, reached) if done < steps else None
            yield Part(pa.table({"offsets": ends}), following, done / max(1, steps))

    if key is None:
        return read_only(np.concatenate([ends for _, ends in pieces(0, 0)]))
    # A position counts steps, so a build that was cut into others must not be gone on with.
    index = index_of(label, key, parts, f"{steps} steps")
    if not index.schema.equals(pa.schema({"offsets": pa.int64()})):
        raise damaged(index.folder, "it has other columns than an index of offsets")
    return read_only(index.column("offsets").to_numpy())
