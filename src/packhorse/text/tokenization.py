"""What one call of ``tokenize`` makes of some rows, be they a part of a store or of a stream."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from packhorse.errors import DataError, PipelineError, TokenizerError
from packhorse.messages import count, show
from packhorse.sources.schema import LABELS, LOSS_COLUMNS, MODEL_INPUTS, types_column
from packhorse.sources.steps import Place
from packhorse.store.layout import offsets_in
from packhorse.store.metadata import ORIGIN, DatasetMetadata, TokenColumn
from packhorse.store.types import canonical
from packhorse.store.values import to_python
from packhorse.text.encoder import Encoder, concatenate_ids, join_ids, texts_of
from packhorse.text.framing import Framing
from packhorse.text.tags import tag_ids, tags_in, with_spaces, words_in
from packhorse.text.templates import (
    FIRST,
    SECOND,
    TRUNCATIONS,
    Layout,
    Template,
    special_count,
    template_of,
    truncated_lengths,
)
from packhorse.util import checks
from packhorse.util.arrays import IGNORE, TOKENS, Ragged, offsets_of, runs
from packhorse.util.hashing import digest


@dataclass(frozen=True)
class TokenizeOptions:
    """The arguments of ``tokenize`` that say which columns are made of which."""

    columns: tuple[str, ...] = ("text",)
    into: str = TOKENS
    max_length: int | None = None
    truncation: str = "longest_first"
    target: str | None = None
    max_target_length: int | None = None
    word_labels: str | None = None
    classes: tuple[Any, ...] = ()

    @classmethod
    def of(cls, column: str | Sequence[str], **given: Any) -> "TokenizeOptions":
        """Check the user's arguments, and refuse those that can't go together."""
        columns = tuple(column) if isinstance(column, list | tuple) else (column,)
        if len(columns) not in (1, 2) or not all(isinstance(name, str) for name in columns):
            raise PipelineError(f"column must be a name or a pair of names, found {show(column)}.")
        for name in ("into", "target", "word_labels"):
            if not isinstance(given[name], str) and (given[name] is not None or name == "into"):
                raise PipelineError(f"{name} must be a column's name, found {show(given[name])}.")
        for name in ("max_length", "max_target_length"):
            if given[name] is not None:
                given[name] = checks.whole(name, given[name], most=2**31)
        checks.one_of("truncation", given["truncation"], TRUNCATIONS)
        options = cls(columns, **given)
        options._check_together()
        return options

    def _check_together(self) -> None:
        pair, words, target = len(self.columns) == 2, self.word_labels, self.target
        if self.truncation != "longest_first" and not (pair and self.max_length):
            raise PipelineError(
                "truncation= is for a pair of columns with max_length=. Leave it out."
            )
        if self.max_target_length is not None and target is None:
            raise PipelineError("max_target_length= needs target= too.")
        if self.classes and words is None:
            raise PipelineError("classes= names the tags of word_labels=. Leave it out.")
        if words is not None and (pair or target is not None):
            raise PipelineError(
                "word_labels= is for one column of words, and makes the labels itself. Leave out "
                "target= and the second column."
            )
        if self.into != TOKENS and (words is not None or target is not None):
            raise PipelineError(f'A model takes such labels beside "{TOKENS}", so leave out into=.')
        if self.into != TOKENS and self.into in (*LOSS_COLUMNS, *MODEL_INPUTS, *ORIGIN, ""):
            remedy = "Use target=." if self.into == LABELS else "Choose another name."
            raise PipelineError(f"into={show(self.into)} means something else to a model. {remedy}")

    @property
    def inputs(self) -> list[str]:
        """The columns that are read, and that the new ones replace."""
        names = (*self.columns, self.target, self.word_labels)
        return list(dict.fromkeys(name for name in names if name is not None))

    @property
    def is_documents(self) -> bool:
        """Whether each row is one text, with no labels."""
        return len(self.columns) == 1 and self.target is None and self.word_labels is None


class TokenizedRows(NamedTuple):
    """The new columns of some rows, and what was counted while they were made."""

    columns: dict[str, Ragged]
    counts: Counter[str]


class Tokenization:
    """An encoder with all options of ``tokenize``, which turns columns of text into columns of ids."""

    def __init__(
        self, encoder: Encoder, options: TokenizeOptions, eos: object, special_tokens: bool | None
    ) -> None:
        # Only documents get an end token that a tokenizer of Hugging Face's would not add itself.
        own_ends = eos is True and not options.is_documents and encoder.inputs is not None
        end = False if own_ends else eos
        self.options, self.framing = options, Framing(encoder, end, special_tokens)
        self._rules = self.framing.encoder.inputs
        self._cuts_left = self.framing.encoder.cuts_left
        self._template = self._input_template()
        several = len(options.columns) == 2
        self._has_types = not options.is_documents and (
            several if self._rules is None else self._rules.has_types
        )
        self._check_room("max_length", options.max_length, self._template, self.framing)
        self._targets: Framing | None = None
        self._target_limit = options.max_target_length or options.max_length
        if options.target is not None:
            self._targets = Framing(encoder.for_targets(), end, special_tokens)
            template = _single_template(self._targets)
            self._check_room("max_target_length", self._target_limit, template, self._targets)
            if eos is True and not (self._targets.suffix or self._targets.encoder.closing):
                raise PipelineError(
                    f"{show(encoder.name)} ends no target with an end token, so a model would not "
                    "learn to stop. Name one with eos=, or pass eos=False."
                )

    def _input_template(self) -> Template:
        encoder, rules, pair = self.framing.encoder, self._rules, len(self.options.columns) == 2
        if rules is not None and not self.options.is_documents:
            template = rules.pair if pair else rules.single
            added = self.framing.suffix[len(encoder.suffix) :]
            return (*template, *((id, template[-1][1]) for id in added))
        if (pair or self.options.word_labels is not None) and _inner_closing(self.framing):
            raise TokenizerError(
                f"{show(encoder.name)} adds special tokens in its own encode, so it can't be given "
                "the parts of a row one by one. Use a tokenizer that has a tokenizer.json, or call "
                "this one in a .map()."
            )
        if not pair:
            return _single_template(self.framing)
        if not (suffix := self.framing.suffix):
            raise TokenizerError(
                f"{show(encoder.name)} has no token to put after each text of a pair. Name one with "
                "eos=."
            )
        return template_of((*encoder.prefix, FIRST, *suffix), (SECOND, *suffix))

    def _check_room(
        self, name: str, limit: int | None, template: Template, framing: Framing
    ) -> None:
        added = special_count(template) + _inner_closing(framing)
        if limit is not None and limit <= added:
            raise PipelineError(
                f"{name}={limit} leaves no room for text beside {count(added, 'special token')}. Raise "
                "it."
            )

    @property
    def key(self) -> tuple[str, ...]:
        """What the options add to a cache key or to a state, which is nothing for the defaults."""
        options, targets = self.options, self._targets
        if options == TokenizeOptions(options.columns[:1]):
            return ()
        cut = options.max_length, options.truncation, self._target_limit, self._cuts_left
        names = options.columns, options.into, options.target, options.word_labels, options.classes
        ends = targets and (targets.cache_key, targets.encoder.prefix)
        return (digest(names, cut, self._template, self._has_types, ends)[:16],)

    @property
    def outputs(self) -> list[str]:
        """The names of the columns that are made."""
        options = self.options
        labelled = options.target is not None or options.word_labels is not None
        return [options.into, *[types_column(options.into)] * self._has_types, *[LABELS] * labelled]

    def about(self, about: DatasetMetadata) -> DatasetMetadata:
        """Return the metadata of the rows that it makes, given that of the rows that it gets."""
        options, vocabulary = self.options, self.framing.vocabulary
        made = {k: v for k, v in about.tokenized.items() if k not in self.outputs}
        if len(options.columns) == 2:
            made[options.into] = TokenColumn("pair", vocabulary, options.max_length)
        elif options.into != TOKENS:
            made[options.into] = TokenColumn("text", vocabulary, options.max_length)
        if options.target is not None:
            made[LABELS] = TokenColumn("target", vocabulary, self._target_limit)
        elif options.word_labels is not None:
            made[LABELS] = TokenColumn("tags", vocabulary, options.max_length, options.classes)
        own = vocabulary if options.into == TOKENS else about.vocabulary
        return about.changed(vocabulary=own, tokenized=made)

    def check_columns(self, names: Sequence[str]) -> None:
        """Refuse rows that lack a column to read, or that have one which would be overwritten."""
        options = self.options
        done = TOKENS in names and options.into == TOKENS
        remedy = "Name the one with the text, with column=."
        for name in options.columns:
            checks.has_column(name, names, "The data is tokenized already." if done else remedy)
        for name in options.inputs:
            checks.has_column(name, names)
        for name in self.outputs:
            if name in names and name not in options.inputs:
                rename = f".rename_columns({{{show(name)}: {show('old_' + name)}}})"
                keep = 'pass into="a_name"' if name == options.into else f"use {rename}"
                raise PipelineError(
                    f"There is a column {show(name)} already, which .tokenize() would overwrite. To "
                    f"keep both, {keep}. To replace it, use .remove_columns({show(name)}) first."
                )

    def __call__(
        self,
        read: Callable[[str], pa.Array | list[Any]],
        place: Place,
        inspect: Callable[[str, pa.Array], None],
    ) -> TokenizedRows:
        """Encode the rows whose columns ``read`` gives. ``inspect`` is shown each column of texts."""
        options, counts = self.options, Counter[str]()

        def texts(name: str) -> pa.Array:
            found = _texts_in(read(name), name, place)
            if found.null_count and not options.is_documents:
                raise DataError(
                    f"{place(found.is_null().index(True).as_py())}, column {show(name)}: expected "
                    "text, found a missing value. Leave such rows out with .drop_missing(), or "
                    "fill them in with .fill_missing()."
                )
            inspect(name, found)
            return found

        if options.is_documents:
            ids = self._documents(texts(options.columns[0]), counts)
            return TokenizedRows({options.into: ids}, counts)
        labels, tags = None, None
        if options.word_labels is not None:
            pieces, tags = self._words(read, place, inspect, counts)
            sides = [pieces]
        else:
            sides = [self.framing.encoder.encode(texts(name)) for name in options.columns]
        sides, layout = self._fit(
            sides, self._template, options.max_length, self.framing, place, counts
        )
        size = self.framing.vocabulary.size
        if tags is not None:
            labels = layout.aligned(tags, IGNORE)
            counts["truncated_tags"] = int((tags != IGNORE).sum() - (labels.values != IGNORE).sum())
        elif self._targets is not None and options.target is not None:
            targets, cut = self._targets, Counter[str]()
            bare = [targets.encoder.encode(texts(options.target))]
            bare, fitted = self._fit(
                bare, _single_template(targets), self._target_limit, targets, place, cut
            )
            labels = fitted.ids(bare, size)
            counts["truncated_targets"] = cut["truncated_rows"]
            counts["dropped_target_tokens"] = cut["dropped_tokens"]
        made = [layout.ids(sides, size), layout.types() if self._has_types else None, labels]
        columns = dict(zip(self.outputs, (each for each in made if each is not None), strict=True))
        return TokenizedRows(columns, counts)

    def _documents(self, texts: pa.Array, counts: Counter[str]) -> Ragged:
        """Encode single texts. One that is cut keeps the special tokens that the tokenizer adds."""
        counts["null_documents"] = texts.null_count
        texts = texts.fill_null("") if texts.null_count else texts
        empty = int(np.count_nonzero(np.diff(offsets_in(texts)) == 0))
        counts["empty_documents"] = empty - counts["null_documents"]
        ids, limit = self.framing.ids(texts), self.options.max_length
        if limit is None:
            return ids
        closing = len(self.framing.vocabulary.closing)
        head = len(self.framing.encoder.prefix) if self._cuts_left else limit - closing
        return _cut_middle(ids, head, limit, counts)

    def _words(
        self,
        read: Callable[[str], pa.Array | list[Any]],
        place: Place,
        inspect: Callable[[str, pa.Array], None],
        counts: Counter[str],
    ) -> tuple[Ragged, Any]:
        """Return the ids of each row's words, and for each id the tag of the word that it begins."""
        (column,), name = self.options.columns, self.options.word_labels or ""
        words = words_in(read(column), column, place)
        tags = tag_ids(tags_in(read(name), name, place), words, self.options.classes, name, place)
        coded, encoder = words.items.dictionary_encode(), self.framing.encoder
        inspect(column, coded.dictionary)
        distinct = with_spaces(coded.dictionary) if encoder.needs_spaces else coded.dictionary
        pieces = encoder.encode(distinct).take(coded.indices.to_numpy().astype(np.int64))
        labels, filled = np.full(len(pieces.values), IGNORE), pieces.lengths() > 0
        labels[pieces.offsets[:-1][filled]] = tags[filled]
        counts["words_without_tokens"] = len(filled) - int(filled.sum())
        return Ragged(pieces.values, pieces.offsets[words.offsets]), labels

    def _fit(
        self,
        sides: list[Ragged],
        template: Template,
        limit: int | None,
        framing: Framing,
        place: Place,
        counts: Counter[str],
    ) -> tuple[list[Ragged], Layout]:
        """Lay out texts in a template within a limit, and count what they lose."""
        room = 2**62 if limit is None else limit - special_count(template)
        if closing := _inner_closing(framing):
            sides = [_or_closing(sides[0], framing.encoder.closing)]
            sides = [_cut_middle(sides[0], 0 if self._cuts_left else room - closing, room, counts)]
        whole = [side.lengths() for side in sides]
        kept = truncated_lengths(whole, room, self.options.truncation)
        lost = np.sum(whole, 0) - np.sum(kept, 0)
        if len(sides) == 2 and self.options.truncation != "longest_first":
            other = int(self.options.truncation == "only_first")
            for row in np.flatnonzero((lost > 0) & (kept[1 - other] < 1))[:1].tolist():
                raise DataError(
                    f"{place(row)}, column {show(self.options.columns[other])}: it has "
                    f"{count(whole[other][row], 'token')} and may not be cut, which leaves the other "
                    f"text no room within max_length={limit}. Raise that, or leave out truncation=."
                )
        counts.update(truncated_rows=int(np.count_nonzero(lost)), dropped_tokens=int(lost.sum()))
        return sides, Layout.of(template, sides, kept, self._cuts_left)


def _single_template(framing: Framing) -> Template:
    return template_of((*framing.encoder.prefix, FIRST, *framing.suffix))


def _inner_closing(framing: Framing) -> int:
    """Count the special tokens with which an encoder's own ``encode`` ends each text."""
    return len(framing.encoder.closing) - len(framing.encoder.suffix)


def _or_closing(ids: Ragged, closing: tuple[int, ...]) -> Ragged:
    """Give the closing tokens to the empty texts, which such an encoder is not asked to encode."""
    rows = np.where(ids.lengths() > 0, np.arange(len(ids)), len(ids))
    return concatenate_ids([ids, join_ids([closing])]).take(rows)


def _cut_middle(ids: Ragged, head: int, limit: int, counts: Counter[str]) -> Ragged:
    """Cut each row that is over a limit to its first ``head`` ids, and fill it up with its last."""
    whole = ids.lengths()
    kept = np.minimum(whole, limit)
    counts.update(
        truncated_rows=int((kept < whole).sum()), dropped_tokens=int((whole - kept).sum())
    )
    front = np.minimum(kept, head)
    starts = np.stack([ids.offsets[:-1], ids.offsets[1:] - (kept - front)], 1).ravel()
    return Ragged(
        ids.values[runs(starts, np.stack([front, kept - front], 1).ravel())], offsets_of(kept)
    )


def _texts_in(values: pa.Array | list[Any], column: str, place: Place) -> pa.Array:
    """Return a column as text, some of which may be null."""
    if isinstance(values, list):
        return texts_of(values, column, place)
    if canonical(values.type) in (pa.large_string(), pa.null()):
        return values.cast(pa.large_string())
    return texts_of(to_python(values), column, place)
