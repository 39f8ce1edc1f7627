"""Rows as batches: each column stacked, and token ids padded to the longest."""

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from packhorse.collate.base import Collated, Collator
from packhorse.collate.fillers import (
    empty_batch,
    empty_row,
    filler_from_collated,
    truncate_row,
    turn_into_padding,
)
from packhorse.collate.images import stack_alike, stack_image_columns, stack_images
from packhorse.collate.padding import PaddingRule, pad_ragged, positions_of
from packhorse.collate.parts import pad_parts
from packhorse.collate.shapes import ShapeProbe, settle_masks, turn_time_first, type_blank_columns
from packhorse.collate.stack import numbers_of, stack_rows
from packhorse.collate.token_columns import finish_token_columns
from packhorse.errors import DataError, PipelineError
from packhorse.messages import show
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source, as_columns
from packhorse.sources.code_names import name_of
from packhorse.sources.columns import Columns, Fetched, NonNumericValues, UntypedNumbers, rows_of
from packhorse.sources.copies import own_copy
from packhorse.sources.loss_masks import count_targets, learned_tokens, not_per_token
from packhorse.sources.provenance import by_source, places
from packhorse.sources.randomness import seeded
from packhorse.sources.sampling import ColumnShapes, has_sequences
from packhorse.sources.schema import (
    ATTENTION,
    CHOSEN,
    DISPENSABLE_COLUMNS,
    IMAGES,
    LABELS,
    MASKS,
    MODEL_INPUTS,
    fill_of,
    masks_in,
    types_column,
)
from packhorse.sources.sequences import check_lengths, has_lengths, no_tokens, sequences_of
from packhorse.sources.steps import Place
from packhorse.sources.visit import Visit
from packhorse.store.metadata import TokenColumn
from packhorse.util import checks
from packhorse.util.arrays import IGNORE, TOKENS, Ints, Ragged, as_ragged, is_array, offsets_of

_OF_ONE_KIND = (np.ndarray, UntypedNumbers, NonNumericValues)
"""Columns whose type in a batch does not depend on which rows it has."""


@dataclass(frozen=True, kw_only=True)
class RowCollator(Collator):
    """Makes a batch of rows: each column is stacked, or padded where its rows differ in length."""

    labels: bool | str = False
    padding: PaddingRule = PaddingRule()  # noqa: RUF009
    images: bool = False
    """Whether Pillow images become arrays."""
    dtype: str = "float32"
    typed: tuple[str, ...] = ()
    """The columns that get ``dtype`` even if a map has made arrays of their images."""
    planned: bool = False
    """Whether the batch was planned by its documents' lengths, so that they are held to them."""
    pad_id: int | None = None
    probe: ShapeProbe = field(default_factory=ShapeProbe)
    cuts_any: bool = False
    """Whether any row may be cut, as only the form of its batch is wanted."""
    tokenized: Mapping[str, TokenColumn] = field(default_factory=dict, hash=False)
    """The columns that ``tokenize`` has made, other than single texts in ``input_ids``."""

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        if self.images:
            visit = replace(visit, deferred=True)
        if isinstance(self.labels, str) and not source.info.user_code:
            names = self.classifier_columns(source.schema.names)
            fetched: Fetched = source.read(plan.rows, names, visit)
        else:
            fetched = source.fetch(plan.rows, visit)
        if self._takes_arrays_as_they_are and type(fetched) is dict and TOKENS not in fetched:
            for column in fetched.values():
                if type(column) is not np.ndarray:
                    break
            else:
                if not (self.probe.needed and has_sequences(fetched)):
                    return Collated(fetched, is_plain=True)
        if isinstance(fetched, list) and not isinstance(fetched[0], Mapping) and not self.labels:
            place = places(source, plan.rows)
            shapes = partial(self.probe.shapes, source, visit.trace)
            parts = stack_rows(fetched, place, ragged=True)
            batch = pad_parts(parts, self.probe, shapes, self.padding, self._pad_id(source), place)
            if has_sequences(batch.values):
                settle_masks(shapes(), batch.values, place)
            if self.images:
                batch.values = stack_images(batch.values, place, visit)
            return batch
        return self._of_columns(source, plan, visit, dict(as_columns(source, fetched, plan.rows)))

    def _of_columns(self, source: Source, plan: Plan, visit: Visit, columns: Columns) -> Collated:
        place, shapes = places(source, plan.rows), partial(self.probe.shapes, source, visit.trace)
        if isinstance(self.labels, str):
            checks.has_column(self.labels, columns)
            columns = {name: columns[name] for name in self.classifier_columns(list(columns))}
        turned = turn_time_first(columns, self.probe, shapes, place)
        batch = self._stack_and_pad(source, plan, visit, columns)
        for name in turned:
            key = LABELS if name == self.labels else name
            batch.values[key] = np.ascontiguousarray(np.moveaxis(batch.values[key], 1, -1))
        return batch

    def _stack_and_pad(
        self, source: Source, plan: Plan, visit: Visit, columns: Columns
    ) -> Collated:
        place, shapes = places(source, plan.rows), partial(self.probe.shapes, source, visit.trace)
        images = None
        if TOKENS in columns and _has_lists_of_images(columns):
            images = [image for row in columns.pop(IMAGES) for image in row]  # type: ignore[union-attr]
        values = {name: numbers_of(name, column, place) for name, column in columns.items()}
        may_vary = self._may_vary(columns, values)
        if isinstance(self.labels, str):
            values[LABELS] = values.pop(self.labels)
        unfinished = None
        if self.images:
            unfinished = stack_image_columns(values, place, visit, self.dtype, self.typed)
        if may_vary:
            type_blank_columns(shapes(), values)
        if isinstance(self.labels, str) and isinstance(values[LABELS], list):
            raise DataError(
                f"{place(0)}, column {show(self.labels)}: labels must be numbers or the names of "
                f"classes, found {show(values['labels'][0])}. Give each row one class."
            )
        tokens = TOKENS in values and getattr(values[TOKENS], "ndim", 2) == 2
        if self.labels is not True and not tokens:
            batch = self._pad_columns(values, place, shapes, may_vary)
            batch.unfinished = unfinished
            batch.is_plain = (
                not (may_vary or self.images or self.tokenized or self.padding.column)
                and all(isinstance(each, _OF_ONE_KIND) for each in columns.values())
                and all(type(each) in (np.ndarray, list) for each in values.values())
            )
            return batch
        batch = self._pad_tokens(source, plan, values, shapes, may_vary)
        batch.unfinished = unfinished
        if images is not None:  # They lie end to end, as their placeholders do.
            if batch.cut and images and not self.cuts_any:
                raise DataError(
                    f"{place(0)}: a sample in its batch can't be truncated, as it is not known where "
                    'its images are. Pass overflow="drop".'
                )
            batch.values[IMAGES] = stack_alike(images)
        return batch

    def _may_vary(self, columns: Columns, values: dict[str, Any]) -> bool:
        """Return whether any column may be ragged in other batches, whatever it is in this one."""
        for name, column in columns.items():
            unknown = self.probe.needed or isinstance(column, list)
            if unknown and name != TOKENS and name not in MODEL_INPUTS:
                value = values[name]
                if value.ndim > 1 if type(value) is np.ndarray else has_sequences({name: value}):
                    return True
        return False

    @cached_property
    def _takes_arrays_as_they_are(self) -> bool:
        """Whether columns that are arrays already make the batch as they are."""
        return self.labels is False and self.padding.column is None and not self.typed

    def classifier_columns(self, names: list[str]) -> list[str]:
        """Return the columns that a classifier takes, and the masks of its labels."""
        inputs = [
            TOKENS,
            *MODEL_INPUTS,
            *MASKS,
            self.labels,
            *self.tokenized,
            *map(types_column, self.tokenized),
        ]
        return [name for name in names if name in inputs or TOKENS not in names]

    def _pad_columns(
        self,
        values: dict[str, Any],
        place: Place,
        shapes: Callable[[], ColumnShapes],
        may_vary: bool,
    ) -> Collated:
        """Pad the columns that are not token ids. The batch's lengths are those of the limited one."""
        padding = self.padding
        name = LABELS if padding.column == self.labels else padding.column
        runs = None if name is None or name == TOKENS else _as_ragged(values.get(name))
        limited: tuple[str, ...] = ()
        if name is None or runs is None:
            batch = Collated(pad_ragged(values, padding))
        else:
            others = padding.multiple > 1 or padding.limit is not None
            others &= sum(_as_ragged(column) is not None for column in values.values()) > 1
            varies = others and (name,) in shapes().ragged
            aligned = _aligned_runs(
                values, shapes().aligned_with(name) if varies else [], runs.lengths(), place
            )
            for each, column in (aligned | {name: runs}).items():
                values[each], cut = padding.cut(each, column, place)
            limited, lengths = (name, *aligned), values[name].lengths()
            out = pad_ragged(values, padding, limited)
            batch = Collated(out, lengths, int(lengths.sum()), out[f"{name}_mask"].size, cut)
        if may_vary:
            settle_masks(shapes(), batch.values, place, limited)
        if self.tokenized:
            finish_token_columns(batch.values, self.tokenized, padding, self.pad_id)
        return batch

    def _pad_tokens(
        self,
        source: Source,
        plan: Plan,
        values: dict[str, Any],
        shapes: Callable[[], ColumnShapes],
        may_vary: bool,
    ) -> Collated:
        """Cut and pad the token ids with the columns that go with them, and add any labels."""
        runs, place = _as_runs(values.pop(TOKENS, None)), places(source, plan.rows)
        if runs is None:
            raise no_tokens(source)
        if CHOSEN in values and LABELS in values and source.info.about.chat is None:
            raise PipelineError(
                f"Column {show(CHOSEN)} shows that each row holds both sides of a preference pair, "
                "but the rows are not known as chats, so the sides would be joined. Batch what "
                '.chat() returns, or a store that it was saved to with .save("prepared").'
            )
        whole = runs.lengths()
        if self.planned:
            check_lengths(source, plan.rows, whole)
        padding = self.padding if self.padding.column in (None, TOKENS) else self.padding.plain
        columns, masks = {TOKENS: runs}, {}
        if values:
            columns |= self._per_token_columns(values, whole, place, shapes)
            masks = {name: values[name] for name in masks_in(values)}
            values = {name: column for name, column in values.items() if name not in columns}
        if self.labels is True and masks:
            ids = runs.values[runs.offsets[0] : runs.offsets[-1]]
            labels = np.where(learned_tokens(masks, whole, place), ids, IGNORE)
            columns[LABELS] = Ragged(labels, offsets_of(whole))
        closing, longest = None, int(whole.max(initial=1))
        if padding.limit is not None and longest > padding.limit:
            closing = _closing_lengths(runs, self._closings(source, columns, shapes), padding.limit)
        out: dict[str, Any] = {}
        width = padding.width(longest)
        for name, column in columns.items():
            if name != TOKENS and width != longest and shapes().is_doubtful(name):
                raise DataError(
                    f"Column {show(name)} is as long as the token ids, whose length never varies. If "
                    f"it is a vector of its own, pass ragged={show(name)} to keep it whole. If it has "
                    f"a value for each token, rename it to {show('token_' + name)}, and it is cut and "
                    "padded with them."
                )
            kept, cut = padding.cut(name, column, place, closing)
            fill = self._pad_id(source) if name == TOKENS else fill_of(name, kept)
            out[name], real = padding.pad(kept, fill, width)
            if name == TOKENS:
                out[ATTENTION] = real.astype(np.int64)
        if (separate := _as_runs(values.get(LABELS))) is not None:
            # Such as a translation, which has lengths of its own.
            multiple = self.padding.multiple if LABELS in self.tokenized else 1
            out[LABELS] = PaddingRule(multiple=multiple).pad(separate, IGNORE)[0]
            del values[LABELS]
        ids, seen = out[TOKENS], out[ATTENTION] > 0
        if self.labels is True:
            # Nothing comes before a document's first token to predict it from.
            given, out[LABELS] = out.get(LABELS, ids), np.full(ids.shape, IGNORE, np.int64)
            np.copyto(out[LABELS][:, 1:], given[:, 1:], where=seen[:, 1:] & seen[:, :-1])
        elif LABELS in columns and out[LABELS].ndim == 2 and fill_of(LABELS, columns[LABELS]):
            for name in masks_in(columns):
                out[LABELS][out[name] == 0] = IGNORE
            if (special := source.info.about.never_masked) and out[LABELS].max() == IGNORE:
                _label_one_token(out, special)
        # Without labels the batch is for generating, and an encoder numbers its tokens its own way.
        if (
            padding.left
            and (self.labels or LABELS in columns)
            and not source.info.vocabulary.closing
        ):
            out.setdefault("position_ids", positions_of(seen))
        others = self._pad_columns(values, place, shapes, may_vary)
        out |= others.values
        # There may be no labels, and a mean of none is NaN.
        if self.labels is True and (
            out[LABELS].max() == IGNORE if len(columns) > 1 else min(longest, width) <= 1
        ):
            out["num_items_in_batch"] = 1
        lengths = np.count_nonzero(seen, axis=1)
        return Collated(out, lengths, int(lengths.sum()), ids.size, cut or others.cut)

    def _per_token_columns(
        self, values: dict[str, Any], whole: Ints, place: Place, shapes: Callable[[], ColumnShapes]
    ) -> dict[str, Ragged]:
        """Return the columns that have a value for each token."""
        found = {name: _as_runs(values.get(name)) for name in (*MODEL_INPUTS, LABELS)}
        known = {name: column for name, column in found.items() if column is not None}
        others = [n for n in values if n not in known and _as_ragged(values[n]) is not None]
        if LABELS in self.probe.declared:
            known.pop(LABELS, None)
        if LABELS in known:
            fits = np.array_equal(known[LABELS].lengths(), whole)
            matters = (fits and masks_in(values)) or self.padding != PaddingRule()
            sampled = matters and (LABELS,) in shapes().lengths
            if shapes().has_own_lengths(LABELS) if sampled else not fits:
                del known[LABELS]
        names = [name for name in shapes().aligned_with(TOKENS) if name in others] if others else []
        for name in names if self.labels is True else ():
            if name.endswith(("mask", "masks")) and name not in (*MASKS, *DISPENSABLE_COLUMNS):
                raise DataError(
                    f"labels=True would learn every token, whatever the column {show(name)} says. If "
                    f"it has 1 on the tokens to learn, use .rename_columns({{{show(name)}: "
                    '"completion_mask"}). Else give it a name without "mask", or use '
                    ".remove_columns()."
                )
        return _aligned_runs(values | known, [*known, *names], whole, place)

    def _closings(
        self, source: Source, columns: dict[str, Ragged], shapes: Callable[[], ColumnShapes]
    ) -> list[tuple[int, ...]]:
        """Return the ways in which the tokenizer may have closed a row, the longest last."""
        vocabulary = source.info.vocabulary
        if closing := vocabulary.closing:
            eos_id = vocabulary.eos_id
            return (
                [closing] if eos_id in (None, closing[-1]) else [closing, (*closing, eos_id or 0)]
            )
        if vocabulary.splitting is not None or self.labels is True or LABELS in columns:
            return []
        # An encoder's tokenizer that the user has called shows itself by its columns, and by the
        # same two ids around every row. A store of the first release shows only the latter.
        stored = vocabulary.sample is not None
        ends = shapes().ends if stored or columns.keys() & {ATTENTION, "token_type_ids"} else []
        return [ends[0][1:]] if len(ends) > 1 and len(set(ends)) == 1 else []

    def _pad_id(self, source: Source) -> int:
        return source.info.vocabulary.pad_id if self.pad_id is None else self.pad_id

    def filler(self, source: Source, visit: Visit) -> Collated:
        # The row that it is made like may be one that the plan drops for its length.
        cutting = replace(self, padding=replace(self.padding, truncate=True), cuts_any=True)
        real = cutting(source, Plan(visit.draws, visit.draws), visit)
        values = real.values
        if real.lengths is None or TOKENS not in values:
            return Collated(empty_batch(values), unfinished=real.unfinished)
        images = {IMAGES: values.pop(IMAGES)[:0]} if _lie_end_to_end(values) else {}
        if not turn_into_padding(values, self._pad_id(source)):
            return Collated(empty_batch(values) | images, unfinished=real.unfinished)
        return Collated(values | images, np.zeros(1, np.int64), unfinished=real.unfinished)

    def tokens(self, source: Source, plan: Plan) -> Ints | None:
        known = has_lengths(source) and ATTENTION not in source.schema
        return sequences_of(source).lengths(plan.rows) if known else None

    def targets(self, source: Source, plan: Plan) -> Ints | None:
        if self.labels is not True or not has_lengths(source):
            return None
        masked = any(masks_in(part.schema.names) for part, _, _ in by_source(source, plan.rows))
        whole = sequences_of(source).lengths(plan.rows) if masked else self.tokens(source, plan)
        if whole is None:
            return None
        limit = self.padding.limit if self.padding.column == TOKENS else None
        kept = np.clip(whole, 1, limit)
        if masked and source.info.vocabulary.closing and (kept < whole).any():
            return None  # Which labels a row keeps then depends on how it ends.
        return count_targets(source, plan.rows, np.zeros_like(kept), kept) if masked else kept - 1


def _label_one_token(batch: dict[str, Any], special_ids: tuple[int, ...]) -> None:
    """Give a masked batch whose labels were all cut off one, on a token that stays as it is.

    BERT's loss is a mean over the labels whatever ``num_items_in_batch`` says, and so would be NaN.
    """
    allowed = np.isin(batch[TOKENS], special_ids, invert=True)
    for name in (ATTENTION, *masks_in(batch)):
        allowed &= batch[name] != 0
    if allowed.any():
        batch[LABELS].flat[allowed.argmax()] = batch[TOKENS].flat[allowed.argmax()]
    else:
        batch["num_items_in_batch"] = 1


def _lie_end_to_end(values: dict[str, Any]) -> bool:
    return IMAGES in values and "images_mask" not in values


def _aligned_runs(
    values: dict[str, Any], names: list[str], whole: Ints, place: Place
) -> dict[str, Ragged]:
    """Return some columns as runs, and refuse any whose rows are not of the lengths ``whole``."""
    found = {name: runs for name in names if (runs := _as_ragged(values.get(name))) is not None}
    for name, runs in found.items():
        if (odd := runs.lengths() != whole).any():
            row = int(odd.argmax())
            error = not_per_token(place(row), name, int(whole[row]), int(runs.lengths()[row]))
            remedy = f" If it has lengths of its own, pass ragged={show(name)}."
            raise error if name in MODEL_INPUTS else DataError(f"{error}{remedy}")
    return found


def _closing_lengths(ids: Ragged, closings: list[tuple[int, ...]], limit: int) -> Ints:
    """Count the closing tokens of each row that is over a limit."""
    counts, long = np.zeros(len(ids), np.int64), np.flatnonzero(ids.lengths() > limit)
    for closing in closings:
        if len(closing) < limit:
            ends = ids.values[ids.offsets[long + 1, None] + np.arange(-len(closing), 0)]
            counts[long[(ends == closing).all(1)]] = len(closing)
    return counts


def _has_lists_of_images(columns: dict[str, Any]) -> bool:
    rows = columns.get(IMAGES)
    if not isinstance(rows, list) or not all(isinstance(row, list | tuple) for row in rows):
        return False
    return all(is_array(image) or hasattr(image, "getbands") for row in rows for image in row)


def _as_ragged(column: object) -> Ragged | None:
    """Return a column of lists or arrays as runs, even if they are all of one length."""
    rows = isinstance(column, Ragged) or (isinstance(column, np.ndarray) and column.ndim > 1)
    return as_ragged(column) if rows else None  # type: ignore[arg-type]


def _as_runs(values: object) -> Ragged | None:
    """Return a column of lists of whole numbers as int64 runs, and None for any other column."""
    column = _as_ragged(values)
    if column is None or column.values.ndim != 1:
        return None
    if column.values.size and column.values.dtype.kind not in "biu":
        return None
    return Ragged(column.values.astype(np.int64, copy=False), column.offsets)


@dataclass(frozen=True, kw_only=True)
class CustomCollator(Collator):
    """Has the user's ``collate=`` function make the batch from a list of rows."""

    function: Callable[[list[Any]], Any]
    column: str | None = None
    limit: int | None = None
    """The function is never given a row whose ``column`` is longer."""

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        rows, began = rows_of(source.fetch(plan.rows, visit)), time.perf_counter()
        batch = self.function(rows)
        if visit.trace is not None:
            visit.trace.leave(name_of(self.function), time.perf_counter() - began)
        return Collated(batch)

    def filler(self, source: Source, visit: Visit) -> Collated:
        (row,) = rows_of(source.fetch(visit.draws, visit))
        row = row if self.limit is None else truncate_row(row, self.column, self.limit)
        # Both calls draw the same random numbers, so that only the number of rows differs.
        calls = (partial(self.function, list(map(own_copy, [row] * count))) for count in (1, 2))
        alone = visit.trace is None or visit.trace.owns_generators
        one, two = (seeded(0, call) if alone else call() for call in calls)
        return Collated(filler_from_collated(one, two, source.info.vocabulary.pad_id))


@dataclass(frozen=True, kw_only=True)
class SingleRowCollator(Collator):
    """Gives one row as it is, for a pipeline that has no ``.batch()``."""

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        (row,) = rows_of(source.fetch(plan.rows, visit))
        # The user's code may give the very objects that it holds.
        return Collated(copy.deepcopy(row) if source.info.user_code else row)

    def filler(self, source: Source, visit: Visit) -> Collated:
        return Collated(empty_row(self(source, Plan(visit.draws, visit.draws), visit).values))
