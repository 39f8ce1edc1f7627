"""The samples of one batch, read, cut as planned, and checked against the plan."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.collate.limits import image_counts
from packhorse.collate.vision import Pixels, pixels_of
from packhorse.errors import DataError
from packhorse.messages import count
from packhorse.sources.base import Source
from packhorse.sources.columns import Columns, join_columns, take_rows, values_of
from packhorse.sources.loss_masks import masked_labels
from packhorse.sources.provenance import by_source
from packhorse.sources.schema import ATTENTION, CHOSEN, IMAGES, LABELS, MASKS, SPANS
from packhorse.sources.sequences import check_lengths, is_promised, runs_in, runs_of
from packhorse.sources.visit import Visit
from packhorse.store.metadata import Chat
from packhorse.util.arrays import TOKENS, Ints, Ragged, offsets_of, runs

OWN_COLUMNS = (TOKENS, LABELS, IMAGES, SPANS, CHOSEN, ATTENTION, *MASKS)


@dataclass
class Segments:
    """Sequences that see nothing of each other. ``entries`` are their places in the plan's rows.

    A pair is two, of which the second is ``rejected``. ``others`` are the rows' remaining columns.
    """

    ids: Ragged
    labels: Ragged
    entries: Ints
    rejected: Any
    images: list[list[Pixels]]
    others: Columns

    def take(self, order: Ints) -> "Segments":
        """The same in another order."""
        images = [self.images[at] for at in order.tolist()]
        ids, labels = self.ids.take(order), self.labels.take(order)
        return Segments(ids, labels, self.entries[order], self.rejected[order], images, self.others)

    @classmethod
    def join(cls, parts: list["Segments"]) -> "Segments":
        """Several, end to end. The other columns are those of the first."""
        offsets = offsets_of(np.concatenate([part.ids.lengths() for part in parts]))
        ids, labels, entries, rejected = (
            np.concatenate(arrays, dtype=np.int64, casting="unsafe")
            for arrays in zip(
                *((p.ids.values, p.labels.values, p.entries, p.rejected) for p in parts),
                strict=True,
            )
        )
        images = [each for part in parts for each in part.images]
        return cls(
            Ragged(ids, offsets),
            Ragged(labels, offsets),
            entries,
            rejected > 0,
            images,
            parts[0].others,
        )


def gather(
    source: Source, rows: Ints, starts: Ints, lengths: Ints, visit: Visit, others: bool
) -> Segments:
    """So many tokens of some rows, in their order. A pair is always whole."""
    found, places = [], []
    for part, at, own in by_source(source, rows):
        places.append(at)
        some = (
            visit
            if len(at) == len(rows)
            else Visit(visit.seed, visit.epoch, visit.draws[at], visit.trace)
        )
        found.append(_part(part, at, own, starts[at], lengths[at], some, others))
    if (
        others and source.provenance.source_names(rows[:1]) is not None
    ):  # A mixture has the columns of all.
        for each in found:
            each.others = {n: each.others[n] for n in source.schema.names if n in each.others}
    if len(found) == 1:
        return found[0]
    whole, back = Segments.join(found), np.argsort(np.concatenate(places))
    whole.others = {
        name: take_rows(join_columns(name, [each.others[name] for each in found]), back)
        for name in whole.others
        if all(name in each.others for each in found)
    }
    return whole.take(np.argsort(whole.entries, kind="stable"))


def _part(
    source: Source,
    entries: Ints,
    rows: Ints,
    starts: Ints,
    lengths: Ints,
    visit: Visit,
    others: bool,
) -> Segments:
    wanted = (
        None
        if others or source.info.user_code
        else [n for n in source.schema.names if n in OWN_COLUMNS]
    )
    columns = source.read(rows, wanted, visit)
    column = columns.pop(TOKENS)
    ids = runs_of(source, column, rows) if source.info.user_code else runs_in(TOKENS, column)
    whole = ids.lengths()
    if is_promised(source):
        check_lengths(source, rows, whole)
    labels = runs_in(LABELS, columns.pop(LABELS)) if LABELS in columns else ids
    if (odd := np.flatnonzero(labels.lengths() != whole)).size:
        raise DataError(
            f'{source.provenance.place(int(rows[odd[0]]))}, column "{LABELS}": expected one for each '
            "of the "
            f"{whole[odd[0]]:,} tokens, found {labels.lengths()[odd[0]]:,}. Use -100 for no label."
        )
    labels = masked_labels(labels, columns, lambda at: source.provenance.place(int(rows[at])))
    lengths, owners = np.minimum(lengths, whole - starts), np.arange(len(rows))
    if CHOSEN in columns:
        first, owners = np.array(values_of(CHOSEN, columns.pop(CHOSEN))), owners.repeat(2)
        starts = np.stack([starts, first], 1).reshape(-1)
        lengths = np.stack([first, whole - first], 1).reshape(-1)
    images: list[list[Pixels]] = [[] for _ in owners]
    if IMAGES in columns:
        images = _images(source, rows, columns, ids, owners, starts, lengths)
    columns.pop(SPANS, None)
    offsets = offsets_of(lengths)
    if offsets[-1] == len(ids.values):
        ids, labels = Ragged(ids.values, offsets), Ragged(labels.values, offsets)
    else:
        ids, labels = (
            Ragged(each.values[runs(each.offsets[owners] + starts, lengths)], offsets)
            for each in (ids, labels)
        )
    rejected = np.diff(owners, prepend=-1) == 0
    return Segments(ids, labels, entries[owners], rejected, images, columns if others else {})


def _images(
    source: Source,
    rows: Ints,
    columns: Columns,
    ids: Ragged,
    owners: Ints,
    starts: Ints,
    lengths: Ints,
) -> list[list[Pixels]]:
    given = [() if each is None else each for each in values_of(IMAGES, columns.pop(IMAGES))]
    if is_promised(source):
        for row, planned, own in zip(rows, image_counts(source, rows), given, strict=True):
            if planned != len(own):
                raise DataError(
                    f"{source.provenance.place(int(row))}: it was planned with "
                    f"{count(planned, 'image')}, and has {len(own):,}. A lazy map must keep their "
                    "number. Put .cache() after it, or pass the right images=."
                )
    chat = source.info.about.chat
    if SPANS not in columns or chat is None or chat.vision is None:
        return [[Pixels(image) for image in given[owner]] for owner in owners.tolist()]
    spans, tokens, found = runs_in(SPANS, columns[SPANS]).split(), ids.split(), []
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
                _pixels(chat, image, tokens[owner][first : min(stop, start + length)], place)
                for image, (first, stop) in zip(given[owner], edges, strict=True)
                if start <= first < start + length
            ]
        )
    return found


def _pixels(chat: Chat, image: Any, tokens: Ints, place: str) -> Pixels:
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
