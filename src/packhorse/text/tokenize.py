"""Tokenizing a source into a store, once."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError, StoreError, TokenizerError, warn
from packhorse.messages import count, printable, show
from packhorse.sources.base import Source
from packhorse.sources.stored import StoreSource, made_from, restate
from packhorse.sources.trials import trial
from packhorse.store.build import Build, build_at
from packhorse.store.cache import cached
from packhorse.store.layout import offsets_in, single
from packhorse.store.manifest import Manifest, is_store, read_manifest
from packhorse.store.metadata import FILE, ORIGIN, Vocabulary
from packhorse.store.parts import Part, Position
from packhorse.store.read import Store
from packhorse.store.types import canonical
from packhorse.store.values import from_numpy, to_python
from packhorse.text import spelled
from packhorse.text.encoder import Encoder, texts_of
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Array, Ints, Ragged, id_type, offsets_of, read_only
from packhorse.util.hashing import digest, same_keys, stronger
from packhorse.util.jit import kernel

_ROWS_CHECKED = 128
"""How many rows of each piece of a stream are searched for special tokens."""
_ROWS_OF_A_FILE = 10
"""Fewer may be only the end of a file, the rest of which was in another part."""


class Framing:
    """An encoder, with the ids that go around each document.

    ``special_tokens`` says whether a text may spell those, or is None if the user has not said.
    """

    def __init__(self, encoder: Encoder, eos: object, special_tokens: bool | None = None) -> None:
        checks.one_of("special_tokens", special_tokens, (None, False, True))
        self.encoder = encoder = encoder.spelling() if special_tokens else encoder
        self.special_tokens = special_tokens
        self.suffix, end_id = _ending(encoder, eos)
        self.vocabulary = Vocabulary(
            size=None if encoder.size is None else max(encoder.size, 1 + (end_id or 0)),
            eos_id=end_id,
            pad_id=_padding(encoder, end_id),
            name=encoder.name,
            sample=encoder.sample,
            splitting=encoder.splitting,
            closing=encoder.closing and encoder.closing + self.suffix[len(encoder.suffix) :],
            model=dict(encoder.model),
        )
        self.identity = digest(encoder.identity, self.suffix)[:12]
        self.end_token = encoder.specials.get(-1 if end_id is None else end_id)

    def spellings(self, texts: pa.Array) -> Counter[str]:
        """The counts of special tokens that the texts spell, and that become ordinary text."""
        specials = {} if self.special_tokens else self.encoder.specials
        return spelled.counts_of(texts, specials, self.vocabulary.eos_id)

    def check(self, texts: pa.Array, label: str) -> None:
        """Refuse some rows of a stream whose text seems to mean the special tokens that it spells."""
        if self.special_tokens is None:
            some = texts[:_ROWS_CHECKED]
            spelled.refuse_common(label, len(some), self.spellings(some), self.end_token)

    def ids(self, texts: pa.Array) -> Ragged:
        """Each document between the ids that go around it. An empty one has no ids at all."""
        ids, filled = self.encoder.encode(texts), np.diff(offsets_in(texts)) > 0
        prefix, suffix = np.array(self.encoder.prefix, np.int64), np.array(self.suffix, np.int64)
        largest = max(int(ids.values.max(initial=0)), *prefix.tolist(), *suffix.tolist(), 0)
        starts, stops = ids.offsets[:-1], ids.offsets[1:]
        if self.special_tokens and self.encoder.specials:
            starts, stops = _bodies(ids, prefix, suffix)
        offsets = offsets_of((stops - starts + len(prefix) + len(suffix)) * filled)
        values = np.empty(offsets[-1], id_type(max(largest, (self.vocabulary.size or 1) - 1)))
        _frame(read_only(ids.values), read_only(starts), prefix, suffix, offsets, values)
        return Ragged(values, offsets)


def tokenize(
    source: Source,
    encoder: Encoder,
    column: str,
    eos: object,
    out: Path | None,
    overwrite: bool,
    special_tokens: bool | None = None,
) -> StoreSource:
    """The source with ``column`` replaced by its token ids, in ``out`` or else in the cache."""
    framing = Framing(encoder, eos, special_tokens)
    build = tokenizing(source, framing, column)
    store = cached(build) if out is None else in_folder(out, build, framing.encoder, overwrite)
    result = made_from(source, store, framing.vocabulary)
    report(store.manifest, framing)
    return result


def in_folder(folder: Path, build: Build, encoder: Encoder, overwrite: bool) -> Store:
    """The store of token ids in a folder of the user's, built unless it is there already."""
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
    restate(store, build.about.vocabulary)
    return store


def tokenizing(source: Source, framing: Framing, column: str) -> Build:
    """The build that stores a source's rows with ``column`` replaced by its token ids."""
    encoder, vocabulary, job = framing.encoder, framing.vocabulary, _Job(source, framing, column)
    recipe, identity = None, source.cache_key
    if identity is not None and encoder.identity is not None:
        # The padding changes no id, but it is part of the recipes that folders have been saved with.
        padding = (vocabulary.eos_id or 0) if encoder.pad_id is None else encoder.pad_id
        options = digest(encoder.rules, column, framing.suffix, padding)
        tokenizer = stronger(encoder.identity, encoder.settings)
        recipe = {"input": identity, "tokenizer": tokenizer, "options": options}
    about = source.info.about.changed(vocabulary=vocabulary)
    return Build(
        "Tokenizing",
        recipe,
        job.parts,
        about,
        source.provenance.file_names,
        trial=partial(trial, source),
    )


def check_text_column(column: str, names: list[str]) -> None:
    """Refuse data whose first rows lack the column that is to be tokenized."""
    remedy, done = "Name the one with the text, with column=.", "The data is tokenized already."
    checks.has_column(column, names, done if TOKENS in names else remedy)


def _ending(encoder: Encoder, eos: object) -> tuple[tuple[int, ...], int | None]:
    """The ids that go after each document, and which token is the end token."""
    own = encoder.suffix[-1] if encoder.suffix else None
    if encoder.ends_itself:
        own = encoder.end_id()
    if eos is None or eos is False or (eos is True and own is not None):
        return encoder.suffix, own
    if eos is True:
        end_id = encoder.end_id()
    elif isinstance(eos, str):
        end_id = encoder.token_id(eos)
        if end_id is None:
            ids = encoder.encode(pa.array([eos], pa.large_string())).values
            end_id = int(ids[0]) if len(ids) == 1 else None
        if end_id is None:
            raise TokenizerError(
                f"eos must be one token of {show(encoder.name)}, found {show(eos)}. "
                "Pass the token's id instead."
            )
    else:
        end_id = checks.whole("eos", eos, least=0, most=2**32 - 1)
    return encoder.suffix + (() if end_id in (None, own) else (end_id or 0,)), end_id


def _padding(encoder: Encoder, end_id: int | None) -> int:
    """The padding token, else the end token. A classification head finds a row's end by it."""
    if encoder.pad_id is not None:
        return encoder.pad_id
    return (encoder.likely_end_id() or 0) if end_id is None else end_id


@dataclass(frozen=True)
class _Job:
    source: Source
    framing: Framing
    column: str

    def parts(self, position: Position) -> Iterator[Part]:
        for part in self.source.arrow.parts(position):
            names = [name for name in part.table.column_names if name not in ORIGIN]
            if not position:
                check_text_column(self.column, names)
            texts = self._texts(part.table, position)
            counts = Counter(null_documents=texts.null_count)
            if texts.null_count:
                _check_files(self.source, part.table, texts, self.column, sum(position))
                texts = texts.fill_null("")
            filled = np.diff(offsets_in(texts)) > 0
            counts["empty_documents"] = int(len(texts) - filled.sum()) - counts["null_documents"]
            counts.update(self.framing.spellings(texts))

            ids = self.framing.ids(texts)
            others = part.table.drop_columns([n for n in {self.column, TOKENS} if n in names])
            table = pa.Table.from_arrays(
                [from_numpy(ids), *others.columns],
                schema=others.schema.insert(0, pa.field(TOKENS, from_numpy(ids).type)),
            )
            yield replace(part, table=table, counts=part.counts + counts)
            position = part.next or ()

    def _texts(self, table: pa.Table, position: Position) -> pa.Array:
        if self.column not in table.column_names:
            return pa.nulls(len(table), pa.large_string())
        array = single(table[self.column])
        if canonical(array.type) in (pa.large_string(), pa.null()):
            return array.cast(pa.large_string())
        source, first = self.source, sum(position)
        return texts_of(
            to_python(array),
            self.column,
            lambda row: (
                source.provenance.origin_in(table, row) or source.provenance.place(first + row)
            ),
        )


def _check_files(source: Source, table: pa.Table, texts: pa.Array, column: str, first: int) -> None:
    """Refuse a file whose rows all lack the text. It most likely has it under another name."""
    if FILE not in table.column_names:
        return
    files, null = table[FILE].fill_null(0).to_numpy(), texts.is_null().to_numpy(False)
    rows, nulls = np.bincount(files), np.bincount(files, null)
    for file in np.flatnonzero((rows == nulls) & (rows >= _ROWS_OF_A_FILE))[:1]:
        row = int(np.argmax(files == file))
        raise DataError(
            f"{source.provenance.origin_in(table, row) or source.provenance.place(first + row)}: "
            f"column {show(column)} is missing or null in all {rows[file]:,} rows of this file from "
            "here, which would get no tokens. Leave the file out, or give its rows that column with "
            ".map()."
        )


def _bodies(ids: Ragged, prefix: Ints, suffix: Ints) -> tuple[Ints, Ints]:
    """Where each document begins and ends, without the ids around it that its text has spelled."""
    starts, stops = ids.offsets[:-1].copy(), ids.offsets[1:].copy()
    for run, edges, sign in ((prefix, starts, 1), (suffix, stops, -1)):
        rows = np.flatnonzero(stops - starts >= len(run))
        at = edges[rows, None] + np.arange(len(run)) - (len(run) if sign < 0 else 0)
        edges[rows[(ids.values[at] == run).all(axis=1)]] += sign * len(run)
    return starts, stops


@kernel
def _frame(ids: Array, starts: Ints, prefix: Ints, suffix: Ints, offsets: Ints, out: Array) -> None:
    for row in range(len(offsets) - 1):
        document = out[offsets[row] : offsets[row + 1]]
        if len(document):
            for i in range(len(prefix)):
                document[i] = prefix[i]
            body = document[len(prefix) :]
            tokens = ids[starts[row] : starts[row] + len(body) - len(suffix)]
            for i in range(len(tokens)):
                body[i] = tokens[i]
            for i in range(len(suffix)):
                body[len(tokens) + i] = suffix[i]


def report(manifest: Manifest, framing: Framing) -> None:
    """Refuse or warn of what was counted while a store's rows were tokenized."""
    counts, label = Counter(manifest.counts), manifest.about.source
    if counts["special_token_text"] and framing.special_tokens is None:
        spelled.refuse_many(label, manifest.rows, counts, framing.end_token)
        found, advice = spelled.described(counts, framing.end_token)
        warn(f"{label}: {found}, and is tokenized as ordinary text.{advice}")
    if counts["empty_documents"] or counts["null_documents"]:
        warn(
            f"{label}: of {count(manifest.rows, 'document')}, {counts['empty_documents']:,} empty and "
            f"{counts['null_documents']:,} null. They keep their rows, and have no tokens."
        )
