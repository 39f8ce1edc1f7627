"""Mixtures in which no token occurs twice, so that batches show what was lost or repeated."""

import numpy as np
from helpers import loader

import packhorse as ph

STRIDE = 1_000_000
SHAPES = {
    "packs": lambda rows: rows.pack(16, window=200).batch(2),
    "greedy packs": lambda rows: rows.pack(40, method="greedy", window=200).batch(2),
    "buckets": lambda rows: rows.bucket(max_tokens=120, window=200),
    "rows": lambda rows: rows.batch(3),
    "windows": lambda rows: rows.windows(16, tail="pad", labels=True).batch(2),
}


def lengths_of(name, size):
    """Later documents are longer, so lanes of a stream do not move at one pace."""
    return 2 + (np.arange(size) * (7 + ord(name)) % 11) + np.arange(size) * 24 // size


def tokens_of(name, size):
    return np.arange(1, lengths_of(name, size).sum() + 1) + "abc".index(name) * STRIDE


def source(name, size, streamed):
    data = ph.from_tokens(tokens_of(name, size), np.cumsum([0, *lengths_of(name, size)]))
    return data.stream(4).shuffle(seed=1, buffer=50) if streamed else data


def mixture(weights, size=700, streamed=False, **options):
    return ph.mix({name: source(name, size, streamed) for name in weights}, weights, **options)


def ranks(batches, world_size, state=None, remix=False, **options):
    loaders = [
        loader(batches, rank=rank, world_size=world_size, workers=0, **options)
        for rank in range(world_size)
    ]
    for each in loaders if state is not None else ():
        each.load_state_dict(state, allow=["weights"] * remix)
    return loaders


def steps(loaders, count=None):
    """The batches of each step: so many, or to the end of the epoch."""
    return list(
        zip(*(each if count is None else each.take(count) for each in loaders), strict=True)
    )


def tokens_in(given):
    real = [batch["input_ids"].ravel() for step in given for batch in step if not batch.filler]
    tokens = np.concatenate([np.empty(0, np.int64), *real])
    return tokens[tokens != 0]


def tokens_from(name, given):
    tokens = tokens_in(given)
    return np.sort(tokens[tokens // STRIDE == "abc".index(name)])
