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
from packhorse.store.layout import single
from packhorse.store.manifest import Manifest, is_store, read_manifest
from packhorse.store.metadata import FILE, ORIGIN
from packhorse.store.parts import Part, Position
from packhorse.store.read import Store
from packhorse.store.values import from_numpy
from packhorse.text.encoder import Encoder
from packhorse.text.framing import Framing, describe_spellings, refuse_many
from packhorse.text.tokenization import Tokenization
from packhorse.util.hashing import digest, same_keys, stronger

_ROWS_OF_A_FILE = 10
"""Fewer may be only the end of a file, the rest of which was in another part."""


def tokenize(source: Source, work: Tokenization, out: Path | None, overwrite: bool) -> StoreSource:
    """Return the source with its text replaced by token ids, stored in ``out`` or in the cache."""
    if (
        source.info.vocabulary.name is not None
    ):  # The cache may have a store that has overwritten ids.
        work.check_columns(source.schema.names)
    build, framing = token_build(source, work), work.framing
    store = (
        cached(build) if out is None else build_in_folder(out, build, framing.encoder, overwrite)
    )
    result = open_made_store(source, store, build.about.vocabulary)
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


def token_build(source: Source, work: Tokenization) -> Build:
    """Describe the build that stores a source's rows with their text replaced by token ids."""
    framing, column = work.framing, work.options.columns[0]
    encoder, vocabulary = framing.encoder, framing.vocabulary
    recipe, input_key = None, source.cache_key
    if input_key is not None and encoder.cache_key is not None:
        # The padding changes no id, but it is part of the recipes that folders have been saved with.
        padding = (vocabulary.eos_id or 0) if encoder.pad_id is None else encoder.pad_id
        options = digest(encoder.rules, column, framing.suffix, padding, *work.key)
        options = stronger(options, framing.turn_ends or None)
        tokenizer = stronger(encoder.cache_key, encoder.settings)
        recipe = {"input": input_key, "tokenizer": tokenizer, "options": options}
    about = work.about(source.info.about)
    return Build(
        "Tokenizing",
        recipe,
        partial(_token_parts, source, work),
        about,
        source.provenance.file_names,
        trial=partial(run_trial, source),
    )


def _token_parts(source: Source, work: Tokenization, position: Position) -> Iterator[Part]:
    """Yield the parts of a store of token ids, from a position on."""
    for part in source.arrow.parts(position):
        if not position:
            work.check_columns([name for name in part.table.column_names if name not in ORIGIN])
        yield _tokenized_part(part, work, partial(_place, source, part.table, sum(position)))
        position = part.next or ()


def _tokenized_part(part: Part, work: Tokenization, place: Callable[[int], str]) -> Part:
    table, names, spellings = part.table, part.table.column_names, Counter[str]()

    def read(name: str) -> pa.Array:
        return single(table[name]) if name in names else pa.nulls(len(table))

    def inspect(name: str, texts: pa.Array) -> None:
        if texts.null_count:
            _check_files(table, texts, name, place)
        spellings.update(work.framing.spellings(texts.drop_null()))

    columns, counts = work(read, place, inspect)
    others = table.drop_columns([n for n in {*work.options.inputs, *columns} if n in names])
    for at, (name, ids) in enumerate(columns.items()):
        others = others.add_column(at, name, from_numpy(ids))
    return replace(part, table=others, counts=part.counts + counts + spellings)


def _place(source: Source, table: pa.Table, first: int, row: int) -> str:
    """Name a row of a table that begins at row ``first`` of the source, for an error message."""
    return source.provenance.origin_in(table, row) or source.provenance.place(first + row)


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
    if counts["words_without_tokens"]:
        words = count(counts["words_without_tokens"], "word")
        warn(f"{label}: the tokenizer gives no token for {words}, whose tags are not learned.")
