"""Turning rows of chat records into rows of ``input_ids`` and ``labels``, with their images."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

import numpy as np

from packhorse.chat.contents import (
    UnlearnableFault,
    check_table_cells,
    converted,
    with_short_digits,
)
from packhorse.chat.fields import PROMPT, FieldColumns, consumed_columns, overrules
from packhorse.chat.frames import Frames
from packhorse.chat.images import image_expander_for
from packhorse.chat.records import Conversation, RecordReader
from packhorse.chat.spans import Span, SpanFinder
from packhorse.chat.template import ChatTemplate
from packhorse.chat.tokens import BREAK, chat_tokenizer_for
from packhorse.collate.vision import FAMILIES, OWN
from packhorse.errors import DataError, Fault, PipelineError
from packhorse.formats.discover import format_of
from packhorse.formats.registry import FORMATS
from packhorse.media.decoder import folders_of, path_in
from packhorse.messages import count, listing
from packhorse.sources.base import Source
from packhorse.sources.columns import Columns, NonNumericValues, UntypedNumbers, rows_of
from packhorse.sources.schema import CHOSEN, IMAGES, LABELS, SPANS, WEIGHTS
from packhorse.store import revisions
from packhorse.store.metadata import Chat, DatasetMetadata, Vocabulary
from packhorse.text.resolve import model_of
from packhorse.util.arrays import IGNORE, TOKENS, Ints, Ragged, id_type, offsets_of, runs
from packhorse.util.hashing import digest, stronger

_AT_ONCE = 128
"""How many records are held as messages. Many more would set off collections of the whole heap."""

_ROW = attrgetter("row")
_SPANS = attrgetter("learned", "flagged", "image_spans")
_JSON = re.compile(r"\.(nd)?jsonl?\b", re.IGNORECASE)
_TABLES = [spec.name for spec in FORMATS.values() if spec.untyped]
_TEXTS = ("prompt", "input", "completion", "chosen", "rejected", "system")
_SKIP = ' To leave such rows out, pass on_error="skip" to .chat().'


@dataclass(frozen=True)
class ChatOptions:
    """The arguments of ``chat`` beside those of its RecordReader."""

    everything: bool
    template: str | None
    template_options: Mapping[str, Any]
    special_tokens: bool
    image_tokens: int | None
    image_token: str | None
    image_size: tuple[int, int]
    root: str | None
    skip: bool

    @property
    def key(self) -> dict[str, Any]:
        """The options under the names that cache keys and loader states store."""
        return {
            "everything": self.everything,
            "template": self.template,
            "template_options": self.template_options,
            "special_tokens": self.special_tokens,
            "image_tokens": self.image_tokens,
            "image_token": self.image_token,
            "image_size": self.image_size,
            "root": None,  # A state must still fit when the images have been moved.
            "skip": self.skip,
        }


@dataclass(slots=True)
class _RenderedChat:
    """One conversation of a row, as the text that is to be tokenized.

    The spans ``learned`` are learned, but for the ``image_spans`` in them. The ``flagged`` spans have
    ``weights`` of their own, which may be 0, and ``weight`` is that of the whole.
    """

    row: int
    text: str
    learned: tuple[Span, ...]
    flagged: tuple[Span, ...] = ()
    image_spans: tuple[Span, ...] = ()
    images: tuple[dict[str, Any], ...] = ()
    weights: tuple[float, ...] = ()
    weight: float = 1.0


@dataclass
class EncodedChats:
    """The columns that some records have become, and what was counted on the way.

    A row that is not ``kept`` has no tokens. ``skipped`` says why, for each that has failed.
    ``revisions`` says whether the first version of the rules made other rows of these records, or
    only other labels, and whether an earlier one skipped some that are now read. A state that such a
    version saved depends on that.
    """

    columns: Columns
    kept: Ints
    counts: Counter[str]
    skipped: list[str]
    revisions: Counter[str]


class ChatEncoder:
    """Turns chat records into token ids and labels, for one model and one set of arguments.

    ``recipe`` has its part of the key of a store.
    """

    def __init__(self, model: Any, reader: RecordReader, options: ChatOptions) -> None:
        self.reader = replace(reader, everything=options.everything)
        self._options, self._model = options, model
        tokenizer = getattr(model, "tokenizer", model)
        self.expander = expander = image_expander_for(
            model, options.image_tokens, options.image_token, options.image_size
        )
        if options.image_tokens is None and options.image_size != (224, 224):
            raise PipelineError(
                "image_size= is for a model of your own, so pass image_tokens= with it. To change a "
                "processor's size, load the processor with that, and pass it in place of its name."
            )
        self._tokens = chat_tokenizer_for(tokenizer, () if expander is None else (expander.token,))
        inline = expander.token if expander is not None and expander.vision.family == OWN else None
        self._template = template = ChatTemplate(
            model, options.template, options.template_options, self._tokens.specials, inline
        )
        self._finder = SpanFinder(template, options.everything, reader.generation)
        self._frames: dict[str, Frames] = {}
        # A processor adds what its tokenizer would, unless the template has begun with that.
        bare, framed = (tokenizer("a", add_special_tokens=add)[TOKENS] for add in (False, True))
        added = model is not tokenizer and framed[:1] != bare[:1]
        self._begin = (
            tokenizer.convert_ids_to_tokens(framed[0]) if added and not template.plain else ""
        )
        # Spelled in the text, these would change how some tokenizers begin its first word.
        self._prefix = framed[: framed.index(bare[0])] if template.plain and bare else []
        eos, pad = tokenizer.eos_token_id, tokenizer.pad_token_id
        pad = next(each for each in (pad, eos, 0) if each is not None)
        self._vocabulary = Vocabulary(
            self._tokens.size,
            eos,
            pad,
            template.name,
            self._tokens.sample,
            self._tokens.splitting(tokenizer.backend_tokenizer),
            model=model_of(tokenizer),
        )
        vision = None if expander is None else expander.vision.key
        given = reader.key, options.key, tokenizer.special_tokens_map
        arguments = {
            "tokenizer": digest(self._tokens.cache_key, self._begin, eos, pad, vision),
            "template": digest(template.source, *self._prefix),
            "options": digest(1, json.dumps(given, sort_keys=True, default=repr)),
        }
        self.name = f"chat({digest(arguments)[:12]})"
        """What a stream's state knows it by. It outlasts changes of the rules, as most rows do."""
        self.recipe = arguments | {"options": digest(revisions.CHATS, arguments["options"])}
        if options.skip:  # Rows that were once left out are now read.
            self.recipe["options"] = stronger(self.recipe["options"], revisions.RECORDS_RECOVERED)

    @property
    def takes_images(self) -> bool:
        """Whether the model takes images, so that the rows get a column of them."""
        return self.expander is not None

    def root_of(self, source: Source) -> str:
        """Return the folder that stored paths begin at: ``root=``, or else that of the first file."""
        first = os.path.dirname(next(iter(source.provenance.file_names), ""))
        return self._options.root or os.path.abspath(os.path.join(source.info.about.base, first))

    def about(self, about: DatasetMetadata) -> DatasetMetadata:
        """Return the metadata that rows have once they are encoded."""
        vision = None if self.expander is None else self.expander.vision
        chat = Chat(vision, self.reader.generation, self.reader.weights)
        return about.changed(vocabulary=self._vocabulary, chat=chat, images=False)

    def _folders(self, source: Source, rows: Ints) -> list[str]:
        root = self._options.root
        if root or self.expander is None:
            return [root or ""] * len(rows)
        return folders_of(source, rows)

    def paths(self, columns: Columns, source: Source, rows: Ints) -> list[str]:
        """Return the files of the images that some records name."""
        fields, found, read = self.reader.columns(list(columns)), [], self.reader.read
        for record, folder in zip(rows_of(columns), self._folders(source, rows), strict=True):
            try:
                images = [image for chat in read(record, fields, True) for image in chat.images]
            except Fault:
                continue
            found += [path_in(folder, each) for each in images if isinstance(each, str)]
        return list(map(os.path.abspath, found))

    def __call__(self, columns: Columns, source: Source, rows: Ints) -> EncodedChats:
        """Encode some rows of a source, given their columns."""
        if TOKENS in columns and source.info.about.chat is not None:
            raise DataError("The chats are tokenized already. Keep one .chat(model).")
        fields, counts = self.reader.columns(list(columns)), Counter[str]()
        generation = self.reader.generation
        consumed = consumed_columns(fields, generation)
        for name in consumed:
            source.info.about.check_as_written(name)
        read = {
            name: with_short_digits(columns[name]) for names in fields.values() for name in names
        }
        converted.set(False)
        failed: dict[int, str] = {}
        revised = overrules(self.reader.fields, list(columns))

        def fail(row: int, fault: Exception) -> None:
            nonlocal revised
            revised |= isinstance(fault, UnlearnableFault)
            cause = f"{source.provenance.place(int(rows[row]))}: {fault}"
            if not self._options.skip:
                raise DataError(cause + _SKIP) from None
            failed.setdefault(row, cause)

        folders, root = self._folders(source, rows), self.root_of(source)
        # JSON keeps an absent key apart from a null one, and a table does not.
        first_file = next(iter(source.provenance.file_names), "")
        as_written = bool(_JSON.search(os.path.basename(first_file)))
        cells = self._text_cells(fields, consumed, first_file)
        prompts: list[Any] = [None] * len(rows)
        rendered: list[_RenderedChat] = []
        records, frames, relabelled = rows_of(read), self._frames_for(fields), set()
        for first in range(0, len(records), _AT_ONCE):
            some, rest, made = records[first : first + _AT_ONCE], {}, []
            for row, renderings in enumerate(frames.render(some), first):
                if renderings is None:
                    rest[row] = records[row]
                else:
                    rendered += [_RenderedChat(row, *each) for each in renderings]
            for row, chat, text in self._conversations(
                rest, fields, as_written, cells, counts, fail
            ):
                try:
                    if chat.messages:
                        made.append(self._render_chat(row, chat, text, folders[row], root))
                    prompts[row] = chat.given
                    revised |= chat.revised
                    relabelled |= {row} if chat.relabelled else set()
                except Fault as fault:
                    fail(row, fault)
            # With an opener, the text of a chat may be more than its rendering.
            if not (generation or self.expander or self._template.opener):
                for row, sides in groupby(made, _ROW):
                    if row not in failed:
                        frames.learn(records[row], [(each.text, each.learned) for each in sides])
            rendered += made
        rendered.sort(key=_ROW)
        empty = {each.row for each in rendered if not (each.learned or generation)}
        rendered = [each for each in rendered if each.row not in failed and each.row not in empty]
        counts["skipped_rows"] = len(failed)
        kept = np.unique(np.array([each.row for each in rendered], np.int64))
        counts["nothing_to_learn"] = len(rows) - len(failed) - len(kept)
        pairs = "chosen" in fields and "rejected" in fields and not generation
        encoded = self._tokenize(rendered, len(rows), pairs)
        if generation:
            del encoded[LABELS]
            encoded[PROMPT] = NonNumericValues(prompts)
        gone = consumed | encoded.keys()
        others = {name: column for name, column in columns.items() if name not in gone}
        changes = Counter(
            {
                revisions.ROWS_CHANGED: int(revised or bool(relabelled & empty)),
                revisions.VALUES_CHANGED: len(relabelled),
                revisions.RECORDS_RECOVERED: int(converted.get() and self._options.skip),
            }
        )
        return EncodedChats(encoded | others, kept, +counts, list(failed.values()), +changes)

    def _frames_for(self, fields: FieldColumns) -> Frames:
        if (key := repr(fields)) not in self._frames:
            read = partial(self._read_ordinary, fields)
            self._frames[key] = Frames(self._template, fields, self._options.everything, read)
        return self._frames[key]

    def _read_ordinary(self, fields: FieldColumns, record: dict[str, Any]) -> list[Conversation]:
        """Return the conversations of a record, or none if anything about them has to be counted."""
        counts = Counter[str]()
        chats = [self._fit_to_template(c, counts) for c in self.reader.read(record, fields, True)]
        return [] if counts or any(c.revised or c.relabelled for c in chats) else chats

    def _text_cells(self, fields: FieldColumns, consumed: set[str], file: str) -> list[str]:
        """Return the columns that must be text, if the file is a table whose types are guessed."""
        if "." not in file or format_of(file) not in _TABLES:
            return []
        cells = [name for kind in _TEXTS for name in fields.get(kind, ())]
        if self.reader.generation or (
            "messages" in fields and not self.reader.fields.get("completion")
        ):
            return [name for name in cells if name in consumed]
        return cells

    def _fit_to_template(self, chat: Conversation, counts: Counter[str]) -> Conversation:
        """Bring a chat to the form that the template takes, and escape special tokens in its texts."""
        tokens, template = self._tokens, self._template
        if template.plain and chat.messages:
            template.fit_plain(chat.messages)
        if self.reader.generation and chat.messages:
            messages = chat.messages
            chat.given = messages[0]["content"] if template.plain else list(map(dict, messages))
        if chat.variables:
            chat.variables = template.used_variables(chat.variables, bool(chat.images))
            chat.revised |= bool(chat.variables)
        for message in chat.messages:
            if calls := message.get("tool_calls"):
                message["tool_calls"] = list(map(template.fit_call, calls))
                chat.revised |= message["tool_calls"] != calls
        values = [chat.tools, chat.variables, *chain.from_iterable(map(dict.values, chat.messages))]
        spelled = any(map(tokens.specials.search, map(str, filter(None, values))))
        if spelled and not self._options.special_tokens:
            counts["special_token_text"] += 1
            chat.messages, chat.tools, chat.variables, chat.excluded = tokens.escape(
                [chat.messages, chat.tools, chat.variables, chat.excluded]
            )
        return chat

    def _conversations(
        self,
        records: dict[int, Any],
        fields: FieldColumns,
        as_written: bool,
        cells: list[str],
        counts: Counter[str],
        fail: Callable[[int, Fault], None],
    ) -> Iterator[tuple[int, Conversation, str | None]]:
        """Yield each conversation with its row, and its text if that could be rendered with others."""
        found = []
        for row, record in records.items():
            try:
                chats = self.reader.read(record, fields, as_written)
                check_table_cells(record, cells)
                if not all(chat.messages for chat in chats):  # A pair needs both sides.
                    chats = [replace(chats[0], messages=[])]
                found += [(row, self._fit_to_template(chat, counts)) for chat in chats]
            except Fault as fault:
                fail(row, fault)
        simple = [chat.messages for _, chat in found if _is_simple(chat)]
        try:
            texts = iter(
                self._template.render_many(simple, None, self.reader.generation) if simple else ()
            )
        except Fault:  # It is raised again when that conversation is rendered alone.
            texts = iter(())
        for row, chat in found:
            yield row, chat, next(texts, None) if _is_simple(chat) else None

    def _render_chat(
        self, row: int, chat: Conversation, text: str | None, folder: str, root: str
    ) -> _RenderedChat:
        """Render a chat unless ``text`` is given, find what is learned in it, and expand its images."""
        expander = self.expander
        if chat.images and expander is None:
            raise Fault(
                f"it has an image, and {type(self._model).__name__} is not a processor that Packhorse "
                f"can batch images for ({listing(FAMILIES)}). For a model of your own, pass "
                "image_tokens=."
            )
        if text is None:
            text = self._template.render(
                chat.messages, chat.tools, self.reader.generation, **chat.variables
            )
        if closing := self._finder.closing(chat, text):
            text, chat.revised = text + closing, True
        learned, weighted = self._finder.spans(chat, text)
        flagged, weights = zip(*weighted, strict=True) if weighted else ((), ())
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError:
                raise Fault(
                    "it has half of a surrogate pair, which is not valid text. Mend it."
                ) from None
            if BREAK in text:
                self._tokens.check_escaped(text)
        self._check_arguments(chat, text)
        if expander is None and not self._begin:
            return _RenderedChat(row, text, tuple(learned), flagged, (), (), weights, chat.weight)
        pieces = [text] if expander is None else text.split(expander.token)
        if len(pieces) != len(chat.images) + 1:
            raise Fault(
                f"its rendering has {count(len(pieces) - 1, 'placeholder')} for "
                f"{count(len(chat.images), 'image')}. The template may show only a user's images."
            )
        text = pieces[0] if pieces[0].startswith(self._begin) else self._begin + pieces[0]
        shifts, at = [(-1, len(text) - len(pieces[0]))], len(pieces[0])
        images, places = [], []
        for image, after in zip(chat.images, pieces[1:], strict=True):
            assert expander is not None
            stored, expanded = expander.expand(image, folder, root)
            images.append(stored)
            places.append((len(text), len(text) + len(expanded)))
            shifts.append((at, len(expanded) - len(expander.token)))
            text, at = text + expanded + after, at + len(expander.token) + len(after)
        if len(shifts) > 1 or shifts[0][1]:
            learned, flagged = _shift_spans(learned, shifts), tuple(_shift_spans(flagged, shifts))
        return _RenderedChat(
            row, text, tuple(learned), flagged, tuple(places), tuple(images), weights, chat.weight
        )

    def _check_arguments(self, chat: Conversation, text: str) -> None:
        """Refuse arguments that are quoted twice, by a template that showed nothing when probed."""
        for message in chat.messages:
            for call in message.get("tool_calls", ()):
                given = call.get("function", call).get("arguments")
                unknown = isinstance(given, str) and given and not self._template.argument_types
                if unknown and json.dumps(given, ensure_ascii=False) in text:
                    raise UnlearnableFault(
                        "the arguments of a tool call are JSON text, which the template quotes once "
                        "more. Pass parse_arguments=True."
                    )

    def _tokenize(self, rendered: list[_RenderedChat], size: int, pairs: bool) -> Columns:
        """Make the columns of ``size`` rows. The two sides of a pair lie end to end in their row."""
        texts = [each.text for each in rendered]
        by_kind = list(map(_SPANS, rendered))
        spans = [learned + flagged + images for learned, flagged, images in by_kind]
        ids, places = self._tokens.encode(texts, spans)
        if self._prefix:
            ids, places = _with_prefix(ids, places, self._prefix)
        owners = np.array([each.row for each in rendered], np.int64)
        lengths, firsts = ids.lengths(), ids.offsets[:-1]
        offsets = offsets_of(np.bincount(owners, lengths, size).astype(np.int64))
        sizes = np.fromiter(map(len, chain.from_iterable(by_kind)), np.int64, 3 * len(rendered))
        kinds = np.tile(np.arange(3), len(rendered)).repeat(sizes)
        is_image = kinds == 2
        edges = places.values + np.repeat(firsts, places.lengths())[:, None]
        weights = np.where(is_image, 0.0, 1.0)
        weights[kinds == 1] = [weight for each in rendered for weight in each.weights]
        learned, hidden = _tokens_in(edges[kinds == 0]), _tokens_in(edges[weights == 0])
        labels = np.full(len(ids.values), IGNORE, np.int32)
        labels[learned] = ids.values[learned]
        labels[hidden] = labels[firsts] = IGNORE
        values = ids.values.astype(id_type(self._tokens.size - 1))
        encoded: Columns = {
            TOKENS: UntypedNumbers(Ragged(values, offsets)),
            LABELS: UntypedNumbers(Ragged(labels, offsets)),
        }
        if self.reader.weights:
            each_token = np.ones(len(labels))
            for (start, stop), weight in zip(edges[kinds == 1], weights[kinds == 1], strict=True):
                each_token[start:stop] = weight
            each_token *= np.repeat([each.weight for each in rendered], lengths) * (
                labels != IGNORE
            )
            encoded[WEIGHTS] = Ragged(each_token.astype(np.float32), offsets)
        if pairs:
            chosen = np.zeros(size, np.int64)
            chosen[owners[::2]] = lengths[::2]
            encoded[CHOSEN] = UntypedNumbers(chosen)
        if self.expander is not None:
            images: list[list[Any]] = [[] for _ in range(size)]
            for each in rendered:
                images[each.row] += each.images
            counts = np.fromiter(map(len, images), np.int64, size)
            within = edges[is_image] - np.repeat(offsets[:-1], counts)[:, None]
            encoded[IMAGES] = images
            encoded[SPANS] = UntypedNumbers(Ragged(within.reshape(-1), 2 * offsets_of(counts)))
        return encoded


def _tokens_in(edges: Ints) -> Ints:
    """Return the place of every token in some spans, which are given as n x 2."""
    return runs(edges[:, 0], edges[:, 1] - edges[:, 0])


def _with_prefix(ids: Ragged, places: Ragged, prefix: list[int]) -> tuple[Ragged, Ragged]:
    """Put some ids before each text that does not begin with them, and move its places on."""
    firsts, added = ids.offsets[:-1], np.zeros(len(ids), np.int64)
    added[ids.values.take(firsts, mode="clip") != prefix[0]] = len(prefix)
    values = np.insert(ids.values, firsts.repeat(added), np.resize(prefix, added.sum()))
    moved = places.values + added.repeat(places.lengths())[:, None]
    return Ragged(values, ids.offsets + offsets_of(added)), Ragged(moved, places.offsets)


def _is_simple(chat: Conversation) -> bool:
    """Return whether a chat can be rendered in one call with others."""
    return chat.tools is None and not chat.variables and bool(chat.messages)


def _shift_spans(spans: Iterable[Span], shifts: list[tuple[int, int]]) -> list[Span]:
    """Return the spans after each place in ``shifts`` has grown by so many characters."""
    moved = [[n + sum(by for at, by in shifts if at < n) for n in span] for span in spans]
    return [(start, stop) for start, stop in moved]
