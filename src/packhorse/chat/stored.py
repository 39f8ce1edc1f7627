"""Encoding the chats of a source into a store, which later runs find again."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.chat.encode import ChatEncoder
from packhorse.chat.fields import check_named
from packhorse.errors import DataError, warn
from packhorse.media.decoder import key_of_files
from packhorse.messages import count
from packhorse.sources.arrow_rows import part_of, table_of
from packhorse.sources.base import Source
from packhorse.sources.columns import Columns
from packhorse.sources.provenance import Provenance
from packhorse.sources.schema import IMAGES, Field
from packhorse.sources.selected import Selected, SelectedProvenance
from packhorse.sources.sequences import all_lengths
from packhorse.sources.steps import Derived, Step, StepRows
from packhorse.sources.stored import open_made_store
from packhorse.sources.trials import run_trial
from packhorse.sources.visit import Visit
from packhorse.store.build import Build
from packhorse.store.cache import cached
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.parts import Part, Position
from packhorse.util.arrays import Ints
from packhorse.util.collector import no_collections
from packhorse.util.hashing import digest

RowRuns = Callable[[int], Iterable[tuple[Ints, Columns]]]
"""Runs of a source's rows with their columns, from a row on."""

_IMAGES = pa.large_list(pa.struct({"bytes": pa.large_binary(), "path": pa.large_string()}))
_NOTES = {
    "nothing_to_learn": "left out, with no answer to learn or a weight of 0",
    "skipped_rows": "left out, for a fault",
    "special_token_text": (
        "with a special token spelled in a text, which is tokenized as ordinary text unless you pass "
        "special_tokens=True"
    ),
}


class _Learnable(Selected):
    """The chats that have tokens. The store has the others too, so that rows keep their numbers."""

    @property
    def skips_rows(self) -> bool:
        return True

    @cached_property
    def provenance(self) -> Provenance:
        inner = self.inner.provenance
        return SelectedProvenance(inner, self._index, inner.counts)


def chat_warnings(counts: Counter[str]) -> list[str]:
    """Return a sentence for each count that is worth a warning."""
    return [
        f"{count(counts[name], 'chat')} {note}." for name, note in _NOTES.items() if counts[name]
    ]


def store_chats(source: Source, runs: RowRuns, encoder: ChatEncoder) -> Source:
    """Return the encoded chats of a source from the cache, where they are built if need be."""
    if not len(source):
        raise DataError(f"{source.info.label} has no rows to make chats of.")
    if not source.info.user_code:  # The user's code may give each row other columns.
        check_named(encoder.reader.fields, source.schema.names)
    recipe, input_key = None, source.cache_key
    about = encoder.about(source.info.about)
    if input_key is not None:
        recipe = {"input": input_key, **encoder.recipe}
        if encoder.takes_images:
            recipe["images"] = _images_key(source, runs, encoder, recipe)
    build = Build(
        "Tokenizing",
        recipe,
        partial(chat_parts, source, runs, encoder),
        about,
        source.provenance.file_names,
        trial=partial(run_trial, source),
    )
    made: Source = open_made_store(source, cached(build), about.vocabulary)
    counts = made.provenance.counts
    if counts["nothing_to_learn"] + counts["skipped_rows"]:
        kept = [start + np.flatnonzero(lengths) for start, lengths in all_lengths(made)]
        made = _Learnable(made, np.concatenate(kept))
    if not len(made):
        advice = '. Check that they have answers, or pass learn="all".'
        if encoder.reader.generation:
            advice = ". Check their weights."
        if failed := counts["skipped_rows"]:
            advice = f", and {failed:,} have faults. Leave out on_error= to see the first."
        total = count(len(source), "chat")
        raise DataError(f"{source.info.label}: none of its {total} has anything to learn{advice}")
    for note in chat_warnings(counts):
        warn(f"{source.info.label}: {note}")
    if encoder.takes_images:
        return Derived(made, ResolveImagePaths(encoder.root_of(source)))
    return made


def resolve_image_paths(column: Any, root: str) -> list[Any]:
    """Turn lists of images as a store has them into lists of full paths and of files' bytes."""
    return [
        [each["bytes"] or os.path.normpath(os.path.join(root, each["path"])) for each in row]
        for row in column
    ]


@dataclass(frozen=True)
class ResolveImagePaths(Step):
    """The step that makes full paths of a store's images.

    The store has relative paths, so that data which is moved stays the same data.
    """

    root: str
    inputs = (IMAGES,)

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        return {IMAGES: resolve_image_paths(columns[IMAGES], self.root)}

    def output(self, given: Field) -> Field:
        return Field(IMAGES, ndim=1)

    def key(self, source: Source) -> object:
        return "Rooted", repr({"root": self.root})

    def describe(self) -> str:
        return ""

    def paths(self, source: Source, rows: Ints) -> list[object]:
        def images(some: Ints) -> list[object]:
            column = source.read(some, [IMAGES], Visit(0, 0, some))[IMAGES]
            return [each for row in resolve_image_paths(column, self.root) for each in row]

        has_bytes = any(isinstance(each, bytes) for each in images(rows[:16]))
        return [] if has_bytes else images(rows)  # Bytes are not worth reading.


def chat_parts(
    source: Source, runs: RowRuns, encoder: ChatEncoder, position: Position
) -> Iterator[Part]:
    """Yield the parts of a store of chats, from a position on."""
    for rows, columns in runs(position[0] if position else 0):
        with no_collections():
            encoded = encoder(columns, source, rows)
        images: Any = encoded.columns.pop(IMAGES) if encoder.takes_images else None
        table = table_of(encoded.columns, source.provenance.origins(rows))
        if images is not None:
            table = table.add_column(
                2 - encoder.reader.generation, IMAGES, pa.array(images, _IMAGES)
            )
        part = part_of(table, rows, len(source))
        notes = tuple(f"Skipped: {cause}" for cause in encoded.skipped[:3])
        yield Part(part.table, part.next, part.share, encoded.counts + encoded.revisions, notes)


def _images_key(source: Source, runs: RowRuns, encoder: ChatEncoder, recipe: dict[str, str]) -> str:
    """Return a cache key for the files of the images. Their paths are listed once, and kept."""

    def parts(position: Position) -> Iterator[Part]:
        for rows, columns in runs(position[0] if position else 0):
            paths = list(map(os.fsencode, encoder.paths(columns, source, rows)))
            table = pa.table({"path": pa.array([b"", *paths], pa.large_binary())})
            yield part_of(table, rows, len(source))

    key = {"input": recipe["input"], "listing": digest(recipe["options"], encoder.root_of(source))}
    build = Build(
        "Listing the images of",
        key,
        parts,
        DatasetMetadata(source.info.label),
        (),
        trial=partial(run_trial, source),
    )
    paths = cached(build).column("path")
    states = []
    for start in range(0, len(paths), 4096):
        some = paths[start : start + 4096].to_pylist()
        states.append(
            key_of_files(list(map(os.fsdecode, filter(None, some))), len(some) / len(paths))
        )
    return digest(key, states)
