"""What windows, packs and batches must hold, in plain Python that shares nothing with the planner."""

import dataclasses
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from packhorse.testing.values import expect
from packhorse.util.arrays import IGNORE, TOKENS


def windows(
    runs: list[list[int]], length: int, stride: int, pad: int | None, labels: bool
) -> list[Any]:
    """Return the windows of each run of tokens. ``pad`` is the padding id, or None to drop the tail."""
    found = []
    for tokens in runs:
        start, reached = 0, 0
        while start + 1 < len(tokens):
            complete = start + length < len(tokens)
            if not complete and (pad is None or reached >= len(tokens)):
                break
            inputs = tokens[start : start + length]
            second = inputs if labels else tokens[start + 1 : start + length + 1]
            found.append(
                {
                    TOKENS: inputs + [pad or 0] * (length - len(inputs)),
                    "labels" if labels else "targets": second + [IGNORE] * (length - len(second)),
                }
            )
            reached, start = start + length + (not labels), start + stride
    return found


def pieces(document: list[int], length: int, overflow: str) -> list[list[int]]:
    """Return the pieces of one document that are packed, under a rule for overflow."""
    cut = [document[start : start + length] for start in range(0, len(document), length)]
    return cut if overflow == "split" or len(cut) < 2 else cut[:1] if overflow == "truncate" else []


def unpack(batch: Any, labelled: bool = False) -> list[list[int]]:
    """Return the documents of a packed batch, after checking that all its keys agree.

    If they are ``labelled``, each is followed by its labels.
    """
    ids, labels, positions = (
        batch[key].ravel().tolist() for key in (TOKENS, "labels", "position_ids")
    )
    edges, width = batch["cu_seq_lens_q"].tolist(), batch[TOKENS].shape[1]
    expect(edges == batch["cu_seq_lens_k"].tolist(), "The two cu_seq_lens differ.")
    expect((edges[0], edges[-1]) == (0, len(ids)), "cu_seq_lens does not span the batch.")
    longest = max(stop - start for start, stop in pairwise(edges))
    expect(batch["max_length_q"] == batch["max_length_k"] == longest, "max_length is wrong.")
    expect("attention_mask" not in batch and batch["use_cache"] is False, "Documents can leak.")
    documents = []
    for start, stop in pairwise(edges):
        expect(start // width == (stop - 1) // width, "A document runs over the end of its row.")
        expect(positions[start:stop] == list(range(stop - start)), "Positions do not restart.")
        if start % width < batch.lengths[start // width]:
            documents.append(ids[start:stop] + labels[start + 1 : stop] * labelled)
            rest = labels[start + 1 : stop] if labelled else ids[start + 1 : stop]
            expect(labels[start:stop] == [IGNORE, *rest], "Labels are wrong.")
        else:
            expect(set(labels[start:stop]) == {IGNORE}, "Padding has labels.")
    return documents


def unstack(batch: Any, index: int, like: Any) -> Any:
    """Return one row of a batch, without its padding, in the form of the row ``like``."""
    if isinstance(like, Mapping) and isinstance(batch, Mapping):
        row = {name: unstack(batch[name], index, value) for name, value in like.items()}
        for name in like:
            per_token = name in (TOKENS, "attention_mask", "token_type_ids", "position_ids")
            per_token |= (
                name == "labels" and np.shape(like[name]) == np.shape(like.get(TOKENS, 0)) != ()
            )
            mask = (
                "attention_mask" if per_token and "attention_mask" not in like else f"{name}_mask"
            )
            if mask in batch and mask not in like:
                row[name] = row[name][batch[mask][index].astype(bool)]
        return row
    if dataclasses.is_dataclass(like):
        names = [field.name for field in dataclasses.fields(like)]
        return {name: unstack(getattr(batch, name), index, getattr(like, name)) for name in names}
    if isinstance(batch, tuple):
        return [unstack(part, index, value) for part, value in zip(batch, like, strict=True)]
    return batch[index]


def count_targets(batch: Any) -> int:
    """Count the labels that a language model's loss takes from a batch."""
    learned = batch["targets"] if "targets" in batch else batch["labels"][:, 1:]
    return int((learned != IGNORE).sum())
