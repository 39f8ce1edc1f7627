"""Which tokens of a batch a context-parallel rank gets, and which keys move with the labels.

A stretch of tokens is cut into two chunks for each rank, and rank ``r`` gets the ``r``-th from its
head and the ``r``-th from its tail, so that causal attention costs all ranks the same. The stretches
are the documents, as in TransformerEngine's THD format, or else the rows.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.errors import PipelineError, require
from packhorse.messages import listing, show
from packhorse.sources.schema import ATTENTION, IMAGES, LABELS, WEIGHTS, masks_in
from packhorse.util import checks
from packhorse.util.arrays import IGNORE, TOKENS, Array, Ints, runs

POSITIONS = "position_ids"
_INPUTS = (
    *(TOKENS, POSITIONS, ATTENTION),
    *("seq_idx", "segment_ids", "token_type_ids", "mm_token_type_ids"),
)


@dataclass(frozen=True)
class Alignment:
    """Where the documents lie in packs that pad each of them to a ``multiple``."""

    multiple: int
    edges: Array
    """The bounds of the padded documents, and of each row's padding, in the flattened batch."""
    real: Array
    """B x L: which tokens are not padding."""


def token_shape(batch: Mapping[str, Any]) -> tuple[int, int]:
    """Return the rows and the width of a batch, or refuse one that can't be cut into shards."""
    if getattr(batch.get(TOKENS), "ndim", 0) != 2:
        raise PipelineError(
            f'shard() cuts a batch of "{TOKENS}", B x L. Tokenize the rows, and end with .batch(size).'
        )
    if images := [name for name in ("pixel_values", IMAGES) if len(batch.get(name, ()))]:
        raise PipelineError(
            f"A shard has only some of an image's tokens, so a model can't place {show(images[0])} "
            "in it. Take that out of the batch, embed the whole rows, and cut the embeddings by "
            "shard.indices."
        )
    rows, width = batch[TOKENS].shape
    return rows, width


def stretch_edges(
    shape: tuple[int, int], size: int, by: str | None, packed: bool, alignment: Alignment | None
) -> Ints:
    """Return the bounds of the stretches that are each cut among ``size`` ranks."""
    checks.one_of("by", by, (None, "document", "row"))
    (rows, width), chunks = shape, 2 * size
    if packed and by != "row" and size > 1:
        if alignment is None or alignment.multiple % chunks:
            raise PipelineError(
                f"Each document is cut into {chunks:,} chunks for {size:,} ranks, so it must be "
                f"padded to a multiple of that. Write .pack(length, align={chunks}). If your "
                'attention takes documents that lie anywhere in a row, pass by="row" to cut the rows.'
            )
        return alignment.edges.astype(np.int64)
    if by == "document" and not packed:
        raise PipelineError(
            'by="document" is for packs, and this batch has no bounds of documents. Leave out by=, '
            f"or write .pack(length, align={chunks})."
        )
    if width % chunks and size > 1:
        raise PipelineError(
            f"Each row is cut into {chunks:,} chunks for {size:,} ranks, and has {width:,} tokens. "
            f"Give packs and windows a length that is a multiple of {chunks:,}, flat packs "
            f"align={chunks}, and padded batches pad_to={chunks}."
        )
    return np.arange(rows + 1) * width


def head_and_tail(edges: Ints, rank: int, size: int) -> Ints:
    """Return the places of one rank's tokens, stretch after stretch.

    >>> head_and_tail(np.array([0, 8, 12]), 0, 2).tolist()
    [0, 1, 6, 7, 8, 11]
    """
    if size == 1:
        return np.arange(edges[-1])
    chunk = np.diff(edges) // (2 * size)
    starts = np.stack([edges[:-1] + rank * chunk, edges[1:] - (rank + 1) * chunk], axis=1)
    return runs(starts.reshape(-1), chunk.repeat(2))


def per_token_keys(batch: Mapping[str, Any], shape: tuple[int, int]) -> list[str]:
    """Return the keys that have a value for each token."""
    return [
        name
        for name, value in batch.items()
        if name == POSITIONS or tuple(getattr(value, "shape", ()))[:2] == shape
    ]


def shifted_keys(
    batch: Mapping[str, Any], per_token: list[str], shift: str | Iterable[str] | None, causal: bool
) -> Collection[str]:
    """Return the keys that are moved on by one before the cut. Refuse to guess at any."""
    if shift is not None:
        names = [shift] if isinstance(shift, str) else list(shift)
        for name in names:
            if name not in per_token or name == POSITIONS:
                raise PipelineError(
                    f"shift= names {show(name)}, and the keys that it can move are: "
                    f"{listing(each for each in per_token if each != POSITIONS)}."
                )
        if causal and LABELS in per_token and LABELS not in names:
            raise PipelineError(
                f"A shard's labels can't be shifted after the cut. Add \"{LABELS}\" to shift=."
            )
        return names
    if LABELS not in batch:
        return ()
    if LABELS not in per_token or not causal:
        raise PipelineError(
            'It is not known whether the "labels" of this batch are the next tokens of a causal '
            'model. Pass shift=["labels"] if they are, and else shift=[].'
        )
    known = [LABELS, *masks_in(per_token), *[WEIGHTS] * (WEIGHTS in per_token)]
    if others := [name for name in per_token if name not in (*known, *_INPUTS, "shift_labels")]:
        raise PipelineError(
            f"The labels are moved on by one before the cut, and it is not known whether "
            f"{show(others[0])} goes with them. Pass shift={[*known, *others]} if it does, as a "
            f"weight would, and shift={known} if it goes with the inputs."
        )
    return known


def cut_values(
    batch: Mapping[str, Any], places: Ints, per_token: list[str], shifted: Collection[str]
) -> dict[str, Any]:
    """Return the values of a shard. ``places`` has each of its tokens' in the flattened batch."""
    values, ids = dict(batch), batch[TOKENS]
    width = ids.shape[1]
    # A row's last token has no next one, and is the last of the shard that gets it.
    ends = places.item(-1) % width == width - 1
    following = places + 1
    following[:, -1] -= ends
    here, there = like(places, ids), like(following, ids)
    for name in per_token:
        value = batch[name]
        if name == POSITIONS and value.ndim == 3:  # Qwen2-VL has four planes.
            values[name] = value.reshape(len(value), -1)[:, here]
        else:
            values[name] = value.reshape(-1, *value.shape[2:])[there if name in shifted else here]
        if ends and name in shifted:
            values[name][:, -1] = IGNORE if name == LABELS else 0
    if POSITIONS not in values:
        values[POSITIONS] = here % width
    if LABELS in shifted:
        # Transformers then does not shift again. It makes a loss only if there are labels too.
        values["shift_labels"] = values[LABELS]
        count = (batch[LABELS][:, 1:] != IGNORE).sum().clip(min=1)
        values.setdefault("num_items_in_batch", count)
    return values


def like(array: Array, model: Any) -> Any:
    """Return an array as it is, or as a tensor on the device of ``model`` if that is one."""
    if isinstance(model, np.ndarray):
        return array
    return require("torch", "A tensor").from_numpy(array).to(model.device)
