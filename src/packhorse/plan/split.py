"""Splits: the part that each row belongs to, from shares, classes, groups or keys."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

from packhorse.plan.keys import Words, derive, words, words_at
from packhorse.plan.permutation import Permutation
from packhorse.util.arrays import Array, Ints, offsets_of, runs
from packhorse.util.jit import kernel

_TRIES, _TRIED_GROUPS = 8, 1 << 16
_AT_ONCE = 1 << 16


def apportion(total: int, shares: Sequence[Fraction]) -> list[int]:
    """Return whole sizes that add up to ``total``. The largest remainders round up, the earlier first.

    >>> apportion(200, [Fraction(70, 100), Fraction(15, 100), Fraction(15, 100)])
    [140, 30, 30]
    """
    sizes = [int(total * share) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda part: sizes[part] - total * shares[part])
    for part in by_remainder[: total - sum(sizes)]:
        sizes[part] += 1
    return sizes


def _shuffled(size: int, key: int) -> Ints:
    return Permutation(size, key)(np.arange(size))


def at_random(rows: int, shares: Sequence[Fraction], seed: int) -> Ints:
    """Return each row's part, at random, with the sizes of ``apportion``."""
    ends = np.cumsum(apportion(rows, shares))
    places, parts = Permutation(rows, derive(seed, "split", rows)), np.empty(rows, np.int64)
    for start in range(0, rows, _AT_ONCE):
        some = places(np.arange(start, min(start + _AT_ONCE, rows)))
        parts[start : start + _AT_ONCE] = np.searchsorted(ends, some, side="right")
    return parts


def in_order(ranks: Ints, shares: Sequence[Fraction]) -> Ints:
    """Return each row's part, given the rank of its time among the distinct times.

    Each cut falls between two times, as near its due as leaves a time for every part.

    >>> in_order(np.array([2, 0, 1, 1, 1, 0]), [Fraction(1, 2), Fraction(1, 2)]).tolist()
    [1, 0, 1, 1, 1, 0]
    """
    before, cuts = offsets_of(np.bincount(ranks)), [0]
    for number, due in enumerate(accumulate(apportion(len(ranks), shares)[:-1])):
        latest = len(before) - len(shares) + number
        cuts.append(max(cuts[-1] + 1, min(int(np.abs(before - due).argmin()), latest)))
    return np.searchsorted(cuts[1:], ranks, side="right")


def stratified(classes: Ints, shares: Sequence[Fraction], seed: int) -> Ints:
    """Return each row's part, at random, with each class shared out within one row of its due."""
    key = derive(seed, "split", len(classes))
    order = _shuffled(len(classes), key)
    order = order[np.argsort(classes[order], kind="stable")]
    quotas = _quotas(np.bincount(classes), shares, key)
    parts = np.empty(len(classes), np.int64)
    parts[order] = np.repeat(np.tile(np.arange(len(shares)), len(quotas)), quotas.ravel())
    return parts


def _quotas(sizes: Ints, shares: Sequence[Fraction], key: int) -> Ints:
    """Return how many rows each class gives to each part. The largest part gets every class."""
    due = sizes[:, None] * np.array([float(share) for share in shares])
    quotas: Ints = (due + 1e-9).astype(np.int64)
    order, main = _shuffled(len(sizes), derive(key, "classes")), shares.index(max(shares))
    quotas[(quotas[:, main] == 0) & (sizes > 0), main] = 1
    floors, rest = quotas.copy(), np.maximum(due - quotas, 0)
    lacking = np.array(apportion(int(sizes.sum()), shares)) - quotas.sum(axis=0)
    spare, owed = sizes - quotas.sum(axis=1), np.zeros(len(shares))
    for number in order[spare[order] > 0].tolist():
        owed += rest[number]
        takers = np.lexsort((-owed, rest[number] < 1e-9))[: spare[number]]
        quotas[number, takers] += 1
        owed[takers] -= 1
        lacking[takers] -= 1
    # Rounding class by class may miss the parts' own sizes by a few rows.
    while lacking.any():
        over, under = int(lacking.argmin()), int(lacking.argmax())
        movable = order[((quotas > floors)[:, over] & (quotas == floors)[:, under])[order]]
        if not len(movable):
            break
        number = movable[np.argmax(rest[movable, under] - rest[movable, over])]
        quotas[number, [over, under]] += (-1, 1)
        lacking[[over, under]] += (1, -1)
    return quotas


def grouped(groups: Ints, classes: Ints | None, shares: Sequence[Fraction], seed: int) -> Ints:
    """Return each row's part, with every group whole, and the parts as near their shares as can be.

    Groups are taken in random order, except that one too large for the smallest part goes first.
    Where groups are few, the best of some such orders is kept.
    """
    classes = np.zeros(len(groups), np.int64) if classes is None else classes
    sizes, kinds = np.bincount(groups), int(classes.max()) + 1
    pairs, counts = np.unique(groups * kinds + classes, return_counts=True)
    widths = np.bincount(pairs // kinds)
    due = np.array([float(share) for share in shares])[:, None] * np.bincount(classes)
    oversized = np.where(sizes > len(groups) * float(min(shares)), sizes, 0)
    best: tuple[int, Ints] | None = None
    for attempt in range(_TRIES if len(sizes) <= _TRIED_GROUPS else 1):
        order = _shuffled(len(sizes), derive(seed, "split", len(sizes), attempt))
        order = order[np.argsort(-oversized[order], kind="stable")]
        entries = runs(offsets_of(widths)[order], widths[order])
        placed, parts = np.zeros(due.shape), np.empty(len(sizes), np.int64)
        bounds = offsets_of(widths[order])
        parts[order] = _place(bounds, pairs[entries] % kinds, counts[entries], due, placed)
        off = int((np.abs(placed - due) * 64).astype(np.int64).sum())
        if best is None or off < best[0]:
            best = off, parts
    assert best is not None
    return best[1][groups]


@kernel
def _place(bounds: Ints, classes: Ints, counts: Ints, due: Array, placed: Array) -> Ints:
    """Give each group in turn to the part that is furthest from its due of that group's classes."""
    parts, used = np.empty(len(bounds) - 1, np.int64), np.zeros(len(due), np.bool_)
    empty = len(due)
    for group in range(len(parts)):
        chosen, least = 0, np.inf
        for part in range(len(due)):
            if used[part] and len(parts) - group <= empty:
                continue
            cost = 0.0
            for i in range(bounds[group], bounds[group + 1]):
                cost += (
                    counts[i] * (placed[part, classes[i]] + counts[i] / 2) / due[part, classes[i]]
                )
            if cost < least:
                chosen, least = part, cost
        for i in range(bounds[group], bounds[group + 1]):
            placed[chosen, classes[i]] += counts[i]
        empty -= not used[chosen]
        parts[group], used[chosen] = chosen, True
    return parts


def by_key(keys: Words, shares: Sequence[Fraction], seed: int) -> Ints:
    """Return each key's part, which depends on nothing but that key, the shares and the seed."""
    ends = np.array([int(share * 2**64) for share in accumulate(shares[:-1])], np.uint64)
    points = words_at(int(words(derive(seed, "stable split"), 1)[0]), keys.view(np.int64))
    return np.searchsorted(ends, points, side="right")
