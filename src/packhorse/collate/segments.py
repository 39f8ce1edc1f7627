"""Segments: the samples of one batch, read, checked and cut as planned."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packhorse.collate.base import Collator
from packhorse.collate.limits import SampleLimits, image_counts
from packhorse.collate.vision import OWN, QWEN, Pixels, dummy_pixels, lay_out_images, pixels_of
from packhorse.errors import DataError
from packhorse.messages import count
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source
from packhorse.sources.columns import Columns, join_columns, take_rows, values_of
from packhorse.sources.loss_masks import masked_labels
from packhorse.sources.provenance import by_source, places
from packhorse.sources.schema import CHOSEN, IMAGES, LABELS, SAMPLE_COLUMNS, SPANS
from packhorse.sources.sequences import (
    check_lengths,
    integer_runs,
    token_runs,
)
from packhorse.sources.visit import Visit
from packhorse.store.metadata import Chat, Vision
from packhorse.util.arrays import IGNORE, TOKENS, Array, Ints, Ragged, offsets_of


@dataclass
class Segments:
    """The sequences of one batch, none of which may see another. A pair makes two."""

    per_token: dict[str, Ragged]
    """The columns that have a value for each token, which are the token ids and the labels."""
    entries: Ints
    """The position of each segment's row among the plan's rows."""
    whole: Ints
    """The number of tokens in each segment's row, before any cut and with both sides of a pair."""
    rejected: Array
    """Which segments are the second side of a pair."""
    images: list[list[Pixels]]
    others: Columns
    """The remaining columns, with a value for each of the plan's rows."""

    @classmethod
    def unlearned(cls, token: int, length: int, images: list[Pixels]) -> "Segments":
        """Make one segment that repeats a token and has no labels, or none if ``length`` is 0."""
        offsets = np.array([0, length] if length else [0])
        ids, labels = (Ragged(np.full(length, each), offsets) for each in (token, IGNORE))
        entries = np.full(len(ids), -1)
        per_token = {TOKENS: ids, LABELS: labels}
        return cls(per_token, entries, ids.lengths(), entries > 0, [images] * len(ids), {})

    def take(self, order: Ints) -> "Segments":
        """Return the segments in another order."""
        per_token = {name: column.take(order) for name, column in self.per_token.items()}
        images = [self.images[at] for at in order.tolist()]
        entries, whole, rejected = self.entries[order], self.whole[order], self.rejected[order]
        return Segments(per_token, entries, whole, rejected, images, self.others)

    @classmethod
    def join(cls, parts: list["Segments"]) -> "Segments":
        """Put several end to end. The other columns are those of the first."""
        offsets = offsets_of(np.concatenate([part.per_token[TOKENS].lengths() for part in parts]))
        per_token = {}
        for name in parts[0].per_token:
            values = [part.per_token[name].values for part in parts]
            per_token[name] = Ragged(
                np.concatenate(values, dtype=np.int64, casting="unsafe"), offsets
            )
        entries = np.concatenate([part.entries for part in parts])
        whole = np.concatenate([part.whole for part in parts])
        rejected = np.concatenate([part.rejected for part in parts])
        images = [each for part in parts for each in part.images]
        return cls(per_token, entries, whole, rejected, images, parts[0].others)


@dataclass(frozen=True, kw_only=True)
class SegmentCollator(Collator):
    """The base of the collators that lay out segments, and give their images to the model."""

    pad_id: int
    limits: SampleLimits | None = None
    """The budgets of samples, or None if the rows are documents."""
    vision: Vision | None = None
    dummy_image: bool = False
    own_model: bool = False
    """Whether the model is the user's own, and takes ``images``."""

    @property
    def causal(self) -> bool:
        return True

    def image_counts(self, source: Source, plan: Plan) -> Ints | None:
        if self.limits is None or not self.dummy_image:
            return None
        return self.limits.fit(source, plan.rows).images

    def _add_dummy(self, segments: Segments, visit: Visit) -> tuple[Segments, bool]:
        """Return the segments with a blank image if the step needs one, and whether it did."""
        wanted = self.dummy_image and (visit.trace is None or visit.trace.needs_image)
        if not wanted or self.vision is None or any(segments.images):
            return segments, False
        pixels = dummy_pixels(self.vision)
        blank = Segments.unlearned(self.vision.token, pixels.tokens, [pixels])
        return Segments.join([segments, blank]), True

    def _finish(self, values: dict[str, Any], images: list[list[Pixels]]) -> None:
        """Add the keys that follow from the labels, and from the images of each row of the batch."""
        vision = self.vision
        if images:
            values |= lay_out_images(OWN if vision is None else vision.family, images)
        if self.own_model and IMAGES not in values:
            values[IMAGES] = np.empty((0, 3, *(vision.size or ())) if vision else 0, np.float32)
        if vision is not None and vision.family == QWEN:
            values["mm_token_type_ids"] = (values[TOKENS] == vision.token).astype(np.int64)
        if values[LABELS].max() == IGNORE:  # A mean over no labels would be NaN.
            values["num_items_in_batch"] = 1


def gather(
    source: Source,
    rows: Ints,
    starts: Ints,
    lengths: Ints,
    visit: Visit,
    others: bool,
) -> Segments:
    """Read a span of each of some rows, in their order. A pair is always whole.

    With ``others``, the columns that the segments are not made from are kept too.
    """
    found, positions = [], []
    for part, at, part_rows in by_source(source, rows):
        positions.append(at)
        part_visit = visit if len(at) == len(rows) else replace(visit, draws=visit.draws[at])
        found.append(_gather_part(part, at, part_rows, starts[at], lengths[at], part_visit, others))
    if others and source.provenance.source_names(rows[:1]) is not None:
        for each in found:  # A mixture has only the columns that all its sources have.
            each.others = {n: each.others[n] for n in source.schema.names if n in each.others}
    if len(found) == 1:
        return found[0]
    whole, back = Segments.join(found), np.argsort(np.concatenate(positions))
    whole.others = {
        name: take_rows(join_columns(name, [each.others[name] for each in found]), back)
        for name in whole.others
        if all(name in each.others for each in found)
    }
    return whole.take(np.argsort(whole.entries, kind="stable"))


def _gather_part(
    source: Source,
    entries: Ints,
    rows: Ints,
    starts: Ints,
    lengths: Ints,
    visit: Visit,
    others: bool,
) -> Segments:
    """Gather the spans that come from one source of a mixture."""
    ids, columns = _read_samples(source, rows, others, visit)
    whole, place = ids.lengths(), places(source, rows)
    labels = integer_runs(LABELS, columns.pop(LABELS)) if LABELS in columns else ids
    if labels is not ids and (odd := np.flatnonzero(labels.lengths() != whole)).size:
        raise DataError(
            f'{place(odd[0])}, column "{LABELS}": expected one for each of the {whole[odd[0]]:,} '
            f"tokens, found {labels.lengths()[odd[0]]:,}. Use -100 for no label."
        )
    per_token = {TOKENS: ids, LABELS: masked_labels(labels, columns, place)}
    lengths, owners = np.minimum(lengths, whole - starts), np.arange(len(rows))
    rejected = np.zeros(len(rows), bool)
    if CHOSEN in columns:
        first, owners = np.array(values_of(CHOSEN, columns.pop(CHOSEN))), owners.repeat(2)
        starts = np.array([starts, first]).T.reshape(-1)
        lengths = np.array([first, whole - first]).T.reshape(-1)
        rejected = np.array([False, True] * len(rows), bool)
    images: list[list[Pixels]] = [[]] * len(owners)
    if IMAGES in columns:
        images = _pixels_by_segment(source, rows, columns, ids, owners, starts, lengths)
    columns.pop(SPANS, None)
    if lengths.sum() != len(ids.values):
        for name, column in per_token.items():
            per_token[name] = column.spans(column.offsets[owners] + starts, lengths)
    elif len(owners) != len(rows):  # Nothing is cut, but each pair is two segments.
        offsets = offsets_of(lengths)
        per_token = {name: Ragged(column.values, offsets) for name, column in per_token.items()}
    kept = columns if others else {}
    return Segments(per_token, entries[owners], whole[owners], rejected, images, kept)


def _read_samples(source: Source, rows: Ints, others: bool, visit: Visit) -> tuple[Ragged, Columns]:
    """Read the token ids of some samples, held to any lengths that were planned, and other columns."""
    user_code, wanted = source.info.user_code, None
    if not others and not user_code:
        wanted = [name for name in source.schema.names if name in SAMPLE_COLUMNS or name == CHOSEN]
    columns = source.read(rows, wanted, visit)
    column = columns.pop(TOKENS)
    ids = token_runs(source, column, rows) if user_code else integer_runs(TOKENS, column)
    if TOKENS in source.info.promised:
        check_lengths(source, rows, ids.lengths())
    return ids, columns


def _pixels_by_segment(
    source: Source,
    rows: Ints,
    columns: Columns,
    ids: Ragged,
    owners: Ints,
    starts: Ints,
    lengths: Ints,
) -> list[list[Pixels]]:
    """Take the images out of the columns, and return those that begin within each segment."""
    given = [() if each is None else each for each in values_of(IMAGES, columns.pop(IMAGES))]
    if TOKENS in source.info.promised:
        for row, planned, images in zip(rows, image_counts(source, rows), given, strict=True):
            if planned != len(images):
                raise DataError(
                    f"{source.provenance.place(int(row))}: it was planned with "
                    f"{count(planned, 'image')}, and has {len(images):,}. A lazy map must keep their "
                    "number. Put .cache() after it, or pass the right images=."
                )
    chat = source.info.about.chat
    if SPANS not in columns or chat is None or chat.vision is None:
        return [[Pixels(image) for image in given[owner]] for owner in owners.tolist()]
    spans, tokens, found = integer_runs(SPANS, columns[SPANS]).split(), ids.split(), []
    for owner, start, length in zip(
        owners.tolist(), starts.tolist(), lengths.tolist(), strict=True
    ):
        place = source.provenance.place(int(rows[owner])) if len(given[owner]) else ""
        edges = spans[owner].reshape(-1, 2).tolist()
        if len(edges) != len(given[owner]):
            raise DataError(
                f'{source.provenance.place(int(rows[owner]))}: its "{IMAGES}" and "{SPANS}" do not '
                "match."
            )
        found.append(
            [
                _decode_pixels(chat, image, tokens[owner][first : min(stop, start + length)], place)
                for image, (first, stop) in zip(given[owner], edges, strict=True)
                if start <= first < start + length
            ]
        )
    return found


def _decode_pixels(chat: Chat, image: Any, tokens: Ints, place: str) -> Pixels:
    """Decode one image for the model, and refuse it if it does not fill the tokens planned for it."""
    from packhorse.media.images import ImageDecoder

    vision = chat.vision
    assert vision is not None
    decoder = ImageDecoder((IMAGES,), None, "RGB", vision.size, "stretch")
    pixels = pixels_of(vision, decoder.decode_item(image, lambda: place))
    if pixels.tokens != (planned := np.count_nonzero(tokens == vision.token)):
        raise DataError(
            f"{place}: an image was planned with {count(int(planned), 'token')}, and takes "
            f"{pixels.tokens:,}. Its file or a map has changed its size. Run .chat() again."
        )
    return pixels
