"""Tokenizing a source into a store, which later runs find again."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError, StoreError, warn
from packhorse.messages import count, printable, show
from packhorse.sources.base import Source
from packhorse.sources.stored import StoreSource, open_made_store, update_tokenizer_facts
from packhorse.sources.trials import run_trial
from packhorse.store.build import Build, build_at
from packhorse.store.cache import cached
from packhorse.store.layout import offsets_in, single
from packhorse.store.manifest import Manifest, is_store, read_manifest
from packhorse.store.metadata import FILE, ORIGIN
from packhorse.store.parts import Part, Position
from packhorse.store.read import Store
from packhorse.store.types import canonical
from packhorse.store.values import from_numpy, to_python
from packhorse.text.encoder import Encoder, texts_of
from packhorse.text.framing import Framing, describe_spellings, refuse_many
from packhorse.util import checks
from packhorse.util.arrays import TOKENS
from packhorse.util.hashing import digest, same_keys, stronger

_ROWS_OF_A_FILE = 10
"""Fewer may be only the end of a file, the rest of which was in another part."""


def tokenize(
    source: Source,
    encoder: Encoder,
    column: str,
    eos: object,
    out: Path | None,
    overwrite: bool,
    special_tokens: bool | None = None,
) -> StoreSource:
    """Return the source with ``column`` replaced by token ids, stored in ``out`` or in the cache."""
    framing = Framing(encoder, eos, special_tokens)
    build = token_build(source, framing, column)
    encoder = framing.encoder
    store = cached(build) if out is None else build_in_folder(out, build, encoder, overwrite)
    result = open_made_store(source, store, framing.vocabulary)
    report_counts(store.manifest, framing)
    return result


def build_in_folder(folder: Path, build: Build, encoder: Encoder, overwrite: bool) -> Store:
    """Return the store of token ids in a folder of the user's, built unless it is there already."""
    if encoder.plain_file and build.recipe and not overwrite and is_store(folder):
        there = read_manifest(folder).recipe or {}
        ours = {name: there.get(name, "") for name in ("tokenizer", "options")}
        if same_keys(there, build.recipe | ours) and not same_keys(there, build.recipe):
            raise StoreError(
                f"{printable(folder)} holds this text with other ids than Transformers gives "
                f"{show(encoder.name)}, or with other options. To go on with the ids of its "
                f"tokenizer.json, pass the path of that file: {printable(encoder.plain_file)}. To "
                "replace them, pass overwrite=True (--overwrite on the command line)."
            )
    store = build_at(folder, build, overwrite=overwrite)
    update_tokenizer_facts(store, build.about.vocabulary)
    return store


def token_build(source: Source, framing: Framing, column: str) -> Build:
    """Describe the build that stores a source's rows with ``column`` replaced by its token ids."""
    encoder, vocabulary = framing.encoder, framing.vocabulary
    recipe, input_key = None, source.cache_key
    if input_key is not None and encoder.cache_key is not None:
        # The padding changes no id, but it is part of the recipes that folders have been saved with.
        padding = (vocabulary.eos_id or 0) if encoder.pad_id is None else encoder.pad_id
        options = digest(encoder.rules, column, framing.suffix, padding)
        tokenizer = stronger(encoder.cache_key, encoder.settings)
        recipe = {"input": input_key, "tokenizer": tokenizer, "options": options}
    about = source.info.about.changed(vocabulary=vocabulary)
    return Build(
        "Tokenizing",
        recipe,
        partial(_token_parts, source, framing, column),
        about,
        source.provenance.file_names,
        trial=partial(run_trial, source),
    )


def check_text_column(column: str, names: list[str]) -> None:
    """Refuse data whose first rows lack the column that is to be tokenized."""
    remedy, done = "Name the one with the text, with column=.", "The data is tokenized already."
    checks.has_column(column, names, done if TOKENS in names else remedy)


def _token_parts(
    source: Source, framing: Framing, column: str, position: Position
) -> Iterator[Part]:
    """Yield the parts of a store of token ids, from a position on."""
    for part in source.arrow.parts(position):
        names = [name for name in part.table.column_names if name not in ORIGIN]
        if not position:
            check_text_column(column, names)
        place = partial(_place, source, part.table, sum(position))
        texts = _texts_in(part.table, column, place)
        counts = Counter(null_documents=texts.null_count)
        if texts.null_count:
            _check_files(part.table, texts, column, place)
            texts = texts.fill_null("")
        filled = np.diff(offsets_in(texts)) > 0
        counts["empty_documents"] = int(len(texts) - filled.sum()) - counts["null_documents"]
        counts.update(framing.spellings(texts))

        ids = from_numpy(framing.ids(texts))
        others = part.table.drop_columns([n for n in {column, TOKENS} if n in names])
        schema = others.schema.insert(0, pa.field(TOKENS, ids.type))
        table = pa.Table.from_arrays([ids, *others.columns], schema=schema)
        yield replace(part, table=table, counts=part.counts + counts)
        position = part.next or ()


def _place(source: Source, table: pa.Table, first: int, row: int) -> str:
    """Name a row of a table that begins at row ``first`` of the source, for an error message."""
    return source.provenance.origin_in(table, row) or source.provenance.place(first + row)


def _texts_in(table: pa.Table, column: str, place: Callable[[int], str]) -> pa.Array:
    """Return a column of a table as text, or as nulls if the table lacks it."""
    if column not in table.column_names:
        return pa.nulls(len(table), pa.large_string())
    array = single(table[column])
    if canonical(array.type) in (pa.large_string(), pa.null()):
        return array.cast(pa.large_string())
    return texts_of(to_python(array), column, place)


def _check_files(
    table: pa.Table, texts: pa.Array, column: str, place: Callable[[int], str]
) -> None:
    """Refuse a file whose rows all lack the text. It most likely has it under another name."""
    if FILE not in table.column_names:
        return
    files, null = table[FILE].fill_null(0).to_numpy(), texts.is_null().to_numpy(False)
    rows, nulls = np.bincount(files), np.bincount(files, null)
    for file in np.flatnonzero((rows == nulls) & (rows >= _ROWS_OF_A_FILE))[:1]:
        row = int(np.argmax(files == file))
        raise DataError(
            f"{place(row)}: column {show(column)} is missing or null in all {rows[file]:,} rows of "
            "this file from here, which would get no tokens. Leave the file out, or give its rows "
            "that column with .map()."
        )


def report_counts(manifest: Manifest, framing: Framing) -> None:
    """Refuse or warn of what was counted while a store's rows were tokenized."""
    counts, label = Counter(manifest.counts), manifest.about.source
    if counts["special_token_text"] and framing.special_tokens is None:
        refuse_many(label, manifest.rows, counts, framing.end_token)
        found, advice = describe_spellings(counts, framing.end_token)
        warn(f"{label}: {found}, and is tokenized as ordinary text.{advice}")
    if counts["empty_documents"] or counts["null_documents"]:
        warn(
            f"{label}: of {count(manifest.rows, 'document')}, {counts['empty_documents']:,} empty and "
            f"{counts['null_documents']:,} null. They keep their rows, and have no tokens."
        )
