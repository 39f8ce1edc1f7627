"""Rows as batches: each column stacked, and token ids padded to the longest."""

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from packhorse.collate.base import Collated, Collator
from packhorse.collate.fillers import emptied, emptied_row, of_collated, of_tokens, within
from packhorse.collate.images import stack_alike, stack_images
from packhorse.collate.padding import PaddingRule, pad_ragged, positions_of
from packhorse.collate.shapes import ShapeProbe, settle_masks, type_blank_columns
from packhorse.collate.stack import numbers_of, stack_rows
from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source, as_columns
from packhorse.sources.code_names import name_of
from packhorse.sources.columns import Columns, Fetched, rows_of
from packhorse.sources.copies import own_copy
from packhorse.sources.loss_masks import count_targets, learned, not_per_token
from packhorse.sources.provenance import by_source, places
from packhorse.sources.randomness import seeded
from packhorse.sources.sampling import ColumnShapes, has_sequences
from packhorse.sources.schema import (
    ATTENTION,
    DISPENSABLE_COLUMNS,
    LABELS,
    MASKS,
    MODEL_INPUTS,
    fill_of,
    masks_in,
)
from packhorse.sources.sequences import check_lengths, has_lengths, no_tokens, sequences_of
from packhorse.sources.steps import Place
from packhorse.sources.visit import Visit
from packhorse.util import checks
from packhorse.util.arrays import IGNORE, TOKENS, Ints, Ragged, as_ragged, is_array, offsets_of


@dataclass(frozen=True, kw_only=True)
class RowCollator(Collator):
    """``labels`` is True to learn the tokens themselves, or the column that holds the labels.

    With ``images``, Pillow images become arrays. With ``planned``, the batch was planned by its
    documents' lengths, and they are held to them.
    """

    labels: bool | str = False
    padding: PaddingRule = PaddingRule()  # noqa: RUF009
    images: bool = False
    planned: bool = False
    pad_id: int | None = None
    probe: ShapeProbe = field(default_factory=ShapeProbe)
    lenient: bool = False
    """Whether any row may be cut, as only the form of its batch is wanted."""

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        if isinstance(self.labels, str) and not source.info.user_code:
            fetched: Fetched = source.read(plan.rows, self.wanted(source.schema.names), visit)
        else:
            fetched = source.fetch(plan.rows, visit)
        if self._bare and type(fetched) is dict and TOKENS not in fetched:
            for column in fetched.values():
                if type(column) is not np.ndarray:
                    break
            else:
                if not (self.probe.needed and has_sequences(fetched)):
                    return Collated(fetched)
        place = places(source, plan.rows)
        form = partial(self.probe.shapes, source, visit.trace)
        if isinstance(fetched, list) and not isinstance(fetched[0], Mapping) and not self.labels:
            parts = stack_rows(fetched, place)
            if has_sequences(parts):
                settle_masks(form(), parts, place)
            return Collated(stack_images(parts, place) if self.images else parts)
        columns = dict(as_columns(source, fetched, plan.rows))
        if isinstance(self.labels, str):
            checks.has_column(self.labels, columns)
            columns = {name: columns[name] for name in self.wanted(list(columns))}
        images = None
        if TOKENS in columns and _has_lists_of_images(columns):
            images = [image for row in columns.pop("images") for image in row]  # type: ignore[union-attr]
        values = {name: numbers_of(name, column, place) for name, column in columns.items()}
        steady = self._is_unsure(columns, values)
        if self.images:
            values = stack_images(values, place)
        if isinstance(self.labels, str):
            values["labels"] = values.pop(self.labels)
        if steady:
            type_blank_columns(form(), values)
        if isinstance(self.labels, str) and isinstance(values["labels"], list):
            raise DataError(
                f"{place(0)}, column {show(self.labels)}: labels must be numbers or the names of "
                f"classes, found {show(values['labels'][0])}. Give each row one class."
            )
        tokens = TOKENS in values and getattr(values[TOKENS], "ndim", 2) == 2
        if self.labels is not True and not tokens:
            return self._padded(values, place, form, steady)
        batch = self._with_tokens(source, plan, values, form, steady)
        if images is not None:  # They lie end to end, as their placeholders do.
            if batch.cut and images and not self.lenient:
                raise DataError(
                    f"{place(0)}: a sample in its batch can't be truncated, as it is not known where "
                    'its images are. Pass overflow="drop".'
                )
            batch.values["images"] = stack_alike(images)
        return batch

    def _is_unsure(self, columns: Columns, values: dict[str, Any]) -> bool:
        """Whether any column may be ragged in other batches, whatever it is in this one."""
        for name, column in columns.items():
            unsure = self.probe.needed or isinstance(column, list)
            if unsure and name != TOKENS and name not in MODEL_INPUTS:
                value = values[name]
                if value.ndim > 1 if type(value) is np.ndarray else has_sequences({name: value}):
                    return True
        return False

    @cached_property
    def _bare(self) -> bool:
        """Whether columns that are arrays already make the batch as they are."""
        return self.labels is False and self.padding.column is None

    def wanted(self, names: list[str]) -> list[str]:
        """The columns that a classifier takes, and the masks of its labels."""
        inputs = [TOKENS, *MODEL_INPUTS, *MASKS, self.labels]
        return [name for name in names if name in inputs or TOKENS not in names]

    def _padded(
        self, values: dict[str, Any], place: Place, form: Callable[[], ColumnShapes], steady: bool
    ) -> Collated:
        """The batch of columns that are not token ids. Its lengths are of the one that is limited."""
        padding = self.padding
        name = "labels" if padding.column == self.labels else padding.column
        runs = None if name is None or name == TOKENS else _as_ragged(values.get(name))
        limited: tuple[str, ...] = ()
        if name is None or runs is None:
            batch = Collated(pad_ragged(values, padding))
        else:
            others = padding.multiple > 1 or padding.limit is not None
            others &= sum(_as_ragged(column) is not None for column in values.values()) > 1
            varies = others and (name,) in form().ragged
            beside = _beside(
                values, form().aligned_with(name) if varies else [], runs.lengths(), place
            )
            for each, column in (beside | {name: runs}).items():
                values[each], cut = padding.limited(each, column, place)
            limited, lengths = (name, *beside), values[name].lengths()
            out = pad_ragged(values, padding, limited)
            batch = Collated(out, lengths, int(lengths.sum()), out[f"{name}_mask"].size, cut)
        if steady:
            settle_masks(form(), batch.values, place, limited)
        return batch

    def _with_tokens(
        self,
        source: Source,
        plan: Plan,
        values: dict[str, Any],
        form: Callable[[], ColumnShapes],
        steady: bool,
    ) -> Collated:
        runs, place = _as_runs(values.pop(TOKENS, None)), places(source, plan.rows)
        if runs is None:
            raise no_tokens(source)
        whole = runs.lengths()
        if self.planned:
            check_lengths(source, plan.rows, whole)
        padding = self.padding if self.padding.column in (None, TOKENS) else self.padding.plain
        columns, masks = {TOKENS: runs}, {}
        if values:
            columns |= self._per_token(values, whole, place, form)
            masks = {name: values[name] for name in masks_in(values)}
            values = {name: column for name, column in values.items() if name not in columns}
        if self.labels is True and masks:
            ids = runs.values[runs.offsets[0] : runs.offsets[-1]]
            labels = np.where(learned(masks, whole, place), ids, IGNORE)
            columns["labels"] = Ragged(labels, offsets_of(whole))
        closing, longest = None, int(whole.max(initial=1))
        if padding.limit is not None and longest > padding.limit:
            closing = _closing(runs, self._closings(source, columns, form), padding.limit)
        out: dict[str, Any] = {}
        width = padding.width(longest)
        for name, column in columns.items():
            if name != TOKENS and width != longest and form().is_doubtful(name):
                raise DataError(
                    f"Column {show(name)} is as long as the token ids, whose length never varies. If "
                    f"it is a vector of its own, pass ragged={show(name)} to keep it whole. If it has "
                    f"a value for each token, rename it to {show('token_' + name)}, and it is cut and "
                    "padded with them."
                )
            kept, cut = padding.limited(name, column, place, closing)
            fill = self._pad_id(source) if name == TOKENS else fill_of(name, kept)
            out[name], real = padding.padded(kept, fill, width)
            if name == TOKENS:
                out[ATTENTION] = real.astype(np.int64)
        if (own := _as_runs(values.get("labels"))) is not None:
            # Such as a translation, which has lengths of its own.
            out["labels"] = PaddingRule().padded(own, IGNORE)[0]
            del values["labels"]
        ids, seen = out[TOKENS], out[ATTENTION] > 0
        if self.labels is True:
            # Nothing comes before a document's first token to predict it from.
            given, out["labels"] = out.get("labels", ids), np.full(ids.shape, IGNORE, np.int64)
            np.copyto(out["labels"][:, 1:], given[:, 1:], where=seen[:, 1:] & seen[:, :-1])
        elif (
            "labels" in columns and out["labels"].ndim == 2 and fill_of("labels", columns["labels"])
        ):
            for name in masks_in(columns):
                out["labels"][out[name] == 0] = IGNORE
        # Without labels the batch is for generating, and an encoder numbers its tokens its own way.
        if (
            padding.left
            and (self.labels or "labels" in columns)
            and not source.info.vocabulary.closing
        ):
            out.setdefault("position_ids", positions_of(seen))
        others = self._padded(values, place, form, steady)
        out |= others.values
        # There may be no labels, and a mean of none is NaN.
        if self.labels is True and (
            out["labels"].max() == IGNORE if len(columns) > 1 else min(longest, width) <= 1
        ):
            out["num_items_in_batch"] = 1
        lengths = np.count_nonzero(seen, axis=1)
        return Collated(out, lengths, int(lengths.sum()), ids.size, cut or others.cut)

    def _per_token(
        self, values: dict[str, Any], whole: Ints, place: Place, form: Callable[[], ColumnShapes]
    ) -> dict[str, Ragged]:
        """The columns that have a value for each token."""
        found = {name: _as_runs(values.get(name)) for name in (*MODEL_INPUTS, LABELS)}
        known = {name: column for name, column in found.items() if column is not None}
        others = [n for n in values if n not in known and _as_ragged(values[n]) is not None]
        if "labels" in known:
            fits = np.array_equal(known["labels"].lengths(), whole)
            matters = (fits and masks_in(values)) or self.padding != PaddingRule()
            sure = matters and ("labels",) in form().lengths
            if form().has_own_lengths("labels") if sure else not fits:
                del known["labels"]
        names = [name for name in form().aligned_with(TOKENS) if name in others] if others else []
        for name in names if self.labels is True else ():
            if name.endswith(("mask", "masks")) and name not in (*MASKS, *DISPENSABLE_COLUMNS):
                raise DataError(
                    f"labels=True would learn every token, whatever the column {show(name)} says. If "
                    f"it has 1 on the tokens to learn, use .rename_columns({{{show(name)}: "
                    '"completion_mask"}). Else give it a name without "mask", or use '
                    ".remove_columns()."
                )
        return _beside(values | known, [*known, *names], whole, place)

    def _closings(
        self, source: Source, columns: dict[str, Ragged], form: Callable[[], ColumnShapes]
    ) -> list[tuple[int, ...]]:
        """The ways in which the tokenizer may have closed a row, the longest last."""
        vocabulary = source.info.vocabulary
        if own := vocabulary.closing:
            return (
                [own]
                if vocabulary.eos_id in (None, own[-1])
                else [own, (*own, vocabulary.eos_id or 0)]
            )
        if vocabulary.splitting is not None or self.labels is True or "labels" in columns:
            return []
        # An encoder's tokenizer that the user has called shows itself by its columns, and by the
        # same two ids around every row. A store of the first release shows only the latter.
        stored = vocabulary.sample is not None
        ends = form().ends if stored or columns.keys() & {ATTENTION, "token_type_ids"} else []
        return [ends[0][1:]] if len(ends) > 1 and len(set(ends)) == 1 else []

    def _pad_id(self, source: Source) -> int:
        return source.info.vocabulary.pad_id if self.pad_id is None else self.pad_id

    def filler(self, source: Source, visit: Visit) -> Collated:
        # The row that it is made like may be one that the plan drops for its length.
        lenient = replace(self, padding=replace(self.padding, truncate=True), lenient=True)
        real = lenient(source, Plan(visit.draws, visit.draws), visit)
        values = real.values
        if real.lengths is None or TOKENS not in values:
            return Collated(emptied(values))
        images = {"images": values.pop("images")[:0]} if _lie_end_to_end(values) else {}
        if not of_tokens(values, self._pad_id(source)):
            return Collated(emptied(values) | images)
        return Collated(values | images, np.zeros(1, np.int64))

    def tokens(self, source: Source, plan: Plan) -> Ints | None:
        known = has_lengths(source) and ATTENTION not in source.schema.names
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


def _lie_end_to_end(values: dict[str, Any]) -> bool:
    return "images" in values and "images_mask" not in values


def _beside(
    values: dict[str, Any], names: list[str], whole: Ints, place: Place
) -> dict[str, Ragged]:
    """Some columns as runs, which must be as long as those of the column that they go with."""
    found = {name: runs for name in names if (runs := _as_ragged(values.get(name))) is not None}
    for name, runs in found.items():
        if (odd := runs.lengths() != whole).any():
            row = int(odd.argmax())
            error = not_per_token(place(row), name, int(whole[row]), int(runs.lengths()[row]))
            own = f" If it has lengths of its own, pass ragged={show(name)}."
            raise error if name in MODEL_INPUTS else DataError(f"{error}{own}")
    return found


def _closing(ids: Ragged, closings: list[tuple[int, ...]], limit: int) -> Ints:
    """How many closing tokens each row that is over a limit has."""
    counts, long = np.zeros(len(ids), np.int64), np.flatnonzero(ids.lengths() > limit)
    for closing in closings:
        if len(closing) < limit:
            ends = ids.values[ids.offsets[long + 1, None] + np.arange(-len(closing), 0)]
            counts[long[(ends == closing).all(1)]] = len(closing)
    return counts


def _has_lists_of_images(columns: dict[str, Any]) -> bool:
    rows = columns.get("images")
    if not isinstance(rows, list) or not all(isinstance(row, list | tuple) for row in rows):
        return False
    return all(is_array(image) or hasattr(image, "getbands") for row in rows for image in row)


def _as_ragged(column: object) -> Ragged | None:
    """A column of lists or arrays as runs, even if they are all of one length."""
    rows = isinstance(column, Ragged) or (isinstance(column, np.ndarray) and column.ndim > 1)
    return as_ragged(column) if rows else None  # type: ignore[arg-type]


def _as_runs(values: object) -> Ragged | None:
    """A column of lists of whole numbers as int64 runs, or None for any other column."""
    column = _as_ragged(values)
    if column is None or column.values.ndim != 1:
        return None
    if column.values.size and column.values.dtype.kind not in "biu":
        return None
    return Ragged(column.values.astype(np.int64, copy=False), column.offsets)


@dataclass(frozen=True, kw_only=True)
class CustomCollator(Collator):
    """The user's function, given a list of rows."""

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
        row = row if self.limit is None else within(row, self.column, self.limit)
        # Both calls draw the same random numbers, so that only the number of rows differs.
        calls = (partial(self.function, list(map(own_copy, [row] * count))) for count in (1, 2))
        alone = visit.trace is None or visit.trace.alone
        one, two = (seeded(0, call) if alone else call() for call in calls)
        return Collated(of_collated(one, two, source.info.vocabulary.pad_id))


@dataclass(frozen=True, kw_only=True)
class SingleRowCollator(Collator):
    """One row as it is, for a pipeline that has no ``.batch()``."""

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        (row,) = rows_of(source.fetch(plan.rows, visit))
        # The user's code may give the very objects that it holds.
        return Collated(copy.deepcopy(row) if source.info.user_code else row)

    def filler(self, source: Source, visit: Visit) -> Collated:
        return Collated(emptied_row(self(source, Plan(visit.draws, visit.draws), visit).values))
