"""Two 64-bit hashes of each value of an Arrow array: as it is, and with its texts normalized.

Normalizing is NFKD, with invisible marks dropped, runs of white space made one space, and the ends
stripped. It is done by table as the text is hashed, so no normalized text is ever made. A value that
is missing or blank hashes to 0.
"""

import functools
import unicodedata
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from packhorse.plan.keys import Words, words, words_at
from packhorse.store import layout
from packhorse.store.types import canonical, is_list
from packhorse.util.arrays import Array, Ints, read_only
from packhorse.util.background import on_cores
from packhorse.util.jit import kernel
from packhorse.util.numba_internals import prefetch

_FACTOR = 0x9E3779B97F4A7C15
CHANGING = (range(0x20000), range(0x2F800, 0x2FA20))
"""No other code point has a decomposition, a case, or a combining class."""
_INVISIBLE = [0xAD, 0x200B, 0x200E, 0x200F, *range(0x202A, 0x202F), 0x2060, *range(0x2066, 0x206A)]
_BLOCK_FACTOR = _FACTOR**8 % 2**64
_AHEAD = 32
_CODE_POINTS = 1 << 21
"""Any four bytes decode to less, so a damaged text can't lead a kernel out of its tables."""


@functools.cache
def _tables() -> tuple[Words, Words, Words]:
    """Build the tables of factors and terms by which a text is normalized as it is hashed.

    Each code point takes a hash ``h`` to ``h * factor + term``, and a factor of 0 is white space.
    The third table has what an ASCII character adds from each place in a block of eight.
    """
    factors = np.full(_CODE_POINTS, _FACTOR, np.uint64)
    terms = np.resize(words(1, 1 << 18), _CODE_POINTS)
    terms[1 << 18 :] += np.arange(1 << 18, _CODE_POINTS, dtype=np.uint64)
    characters = list(map(chr, chain(*CHANGING)))
    # Marks only add, so their order does not count.
    factors[list(map(ord, filter(unicodedata.combining, characters)))] = 1
    for character in filter(unicodedata.decomposition, characters):
        factors[ord(character)], terms[ord(character)] = _decomposed(character, factors, terms)
    first, count = 0xAC00, 11172  # Hangul's syllables decompose by arithmetic.
    lead, rest = np.divmod(np.arange(count), 588)
    vowel, tail = np.divmod(rest, 28)
    step = np.uint64(_FACTOR)
    two = terms[0x1100 + lead] * step + terms[0x1161 + vowel]
    terms[first : first + count] = np.where(tail, two * step + terms[0x11A7 + tail], two)
    powers = np.array([_FACTOR**2 % 2**64, _FACTOR**3 % 2**64], np.uint64)
    factors[first : first + count] = powers[np.minimum(tail, 1)]
    factors[list(map(ord, filter(str.isspace, characters)))] = 0
    factors[[*_INVISIBLE, 0xFEFF]], terms[[*_INVISIBLE, 0xFEFF]] = 1, 0
    single = np.where(factors[:128] == 0, terms[32], terms[:128])
    places = np.array([_FACTOR**power % 2**64 for power in range(7, -1, -1)], np.uint64)
    return factors, terms, np.outer(places, single).ravel()


def _decomposed(character: str, factors: Words, terms: Words) -> tuple[int, int]:
    """Return the factor and term of a character that does what its decomposed parts would do."""
    factor, term = 1, 0
    for part in map(ord, unicodedata.normalize("NFKD", character)):
        part_factor = int(factors[part])
        factor, term = factor * part_factor % 2**64, (term * part_factor + int(terms[part])) % 2**64
    return factor, term


def hashes(array: pa.Array) -> tuple[Words, Words]:
    """Return the exact and the normalized hash of each value. A number's type makes no difference."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    kind = canonical(array.type)
    array = array.cast(kind)
    if types.is_null(kind):
        return np.zeros(len(array), np.uint64), np.zeros(len(array), np.uint64)
    if types.is_large_string(kind):
        (data, bounds), tables = text_bytes(array), _tables()
        parts = on_cores(lambda a, b: _hash_texts(data, bounds[a : b + 1], *tables), len(array))
        exact, normalized = np.concatenate(parts, axis=1)
    elif types.is_large_binary(kind):
        exact = normalized = _hash_runs(*text_bytes(array))
    elif layout.is_number(kind):
        exact = normalized = words_at(2, _as_integers(array).astype(np.int64))
    elif types.is_struct(kind) and kind.num_fields:
        exact, normalized = map(combine_hashes, zip(*map(hashes, array.flatten()), strict=True))
    elif is_list(kind):
        items, bounds = layout.items_in(array), bounds_of(array)
        if layout.is_number(items.type):
            exact = normalized = _hash_runs(_as_integers(items), bounds)
        else:
            exact, normalized = (_hash_runs(each.view(np.int64), bounds) for each in hashes(items))
    else:
        return hashes(
            pa.array([None if v is None else str(v) for v in array.to_pylist()], pa.large_string())
        )
    if array.null_count:
        valid = array.is_valid().to_numpy(zero_copy_only=False)
        return exact * valid, normalized * valid
    return exact, normalized


def combine_hashes(columns: "tuple[Words, ...] | list[Words]") -> Words:
    """Return one hash for each row of some columns of hashes. It is 0 only if they all are."""
    if len(columns) == 1:
        return columns[0]
    rows = np.stack(columns, axis=1)
    bounds = np.arange(len(rows) + 1) * len(columns)
    return np.asarray(_hash_runs(rows.view(np.int64).reshape(-1), bounds) * rows.any(axis=1))


def first_equals(keys: Words) -> Ints:
    """Return for each key the position of the first that equals it. A key of 0 equals no other.

    It takes linear time, and 6 bytes a key beside its result; twice that from 2**32 keys on.

    >>> first_equals(np.array([7, 0, 9, 7, 0], np.uint64)).tolist()
    [0, 1, 2, 0, 4]
    """
    table = np.zeros(len(keys) * 3 // 2 + 1, np.uint32 if len(keys) < 2**32 else np.uint64)
    return _first_equals(read_only(keys), table)


def text_bytes(array: pa.Array) -> tuple[Array, Ints]:
    """Return the bytes of some texts, and the bounds of each text among them."""
    return layout.bytes_in(array), bounds_of(array)


def bounds_of(array: pa.Array) -> Ints:
    """Return where each text or list begins, counted from 0, and where the last ends."""
    if types.is_fixed_size_list(array.type):
        return np.arange(len(array) + 1) * int(array.type.list_size)
    offsets = layout.offsets_in(array)
    return np.asarray(offsets - offsets[0])


def _as_integers(array: pa.Array) -> Array:
    """Return numbers as integers: themselves if they are whole, and else their bits."""
    if array.null_count and types.is_floating(array.type):
        array = array.cast(pa.float64()).fill_null(np.nan)
    elif array.null_count:
        array = array.cast(pa.int64(), safe=False).fill_null(-(2**63))
    values: Array = array.to_numpy(zero_copy_only=False)
    if values.dtype.kind != "f":
        return values.view(np.uint8) if values.dtype.kind == "b" else values
    values = values.astype(np.float64)
    whole = (np.abs(values) < 2**62) & (values == np.floor(values))
    return np.where(whole, np.where(whole, values, 0).astype(np.int64), values.view(np.int64))


@kernel
def _first_equals(keys: Words, table: Array) -> Ints:
    """Find the first of equal keys by a hash table that holds positions, counted from 1."""
    firsts, scale = np.empty(len(keys), np.int64), (len(table) - 1) / 2**53
    for at in range(len(keys)):
        firsts[at] = np.int64(np.int64(keys[at] * np.uint64(_FACTOR) >> np.uint64(11)) * scale)
    for at in range(len(keys)):
        if at + _AHEAD < len(keys):
            prefetch(table, firsts[at + _AHEAD], firsts[at + _AHEAD] + 1)
            earlier: Any = np.int64(table[firsts[at + _AHEAD // 2]])
            prefetch(keys, earlier - 1, earlier)
        slot, firsts[at] = firsts[at], at
        if keys[at]:
            while table[slot] and keys[np.int64(table[slot]) - 1] != keys[at]:
                slot = slot + 1 if slot + 1 < len(table) else 0
            if not table[slot]:
                table[slot] = at + 1
            firsts[at] = np.int64(table[slot]) - 1
    return firsts


@kernel
def _hash_runs(values: Array, bounds: Ints) -> Words:
    """Hash each run of whole numbers between two bounds."""
    found = np.zeros(len(bounds) - 1, np.uint64)
    for row in range(len(found)):
        total = np.uint64(0)
        for value in values[bounds[row] : bounds[row + 1]]:
            total = (total + np.uint64(value) + np.uint64(0x2545F4914F6CDD1D)) * np.uint64(_FACTOR)
            total ^= total >> np.uint64(29)
        found[row] = total
    return found


@kernel
def _hash_texts(
    data: Array, bounds: Ints, factors: Words, terms: Words, blocks: Words
) -> tuple[Words, Words]:
    """Hash each UTF-8 text between two bounds, both as it is and as if it were normalized."""
    exact, normalized = np.zeros(len(bounds) - 1, np.uint64), np.zeros(len(bounds) - 1, np.uint64)
    zero, one, eight = np.uint64(0), np.uint64(1), np.uint64(8)
    step, space, high = np.uint64(_FACTOR), terms[32], np.uint64(0x8080808080808080)
    for row in range(len(exact)):
        at, end = np.uint64(bounds[row]), np.uint64(bounds[row + 1])
        plain = total = zero
        spaced = True
        while at < end:
            if at + eight <= end:
                word = zero
                for place in range(8):
                    word |= np.uint64(data[at + np.uint64(place)]) << np.uint64(8 * place)
                # The high bit of each byte that may be white space.
                low = ~(word + np.uint64(0x5F5F5F5F5F5F5F5F)) & high
                if not (word & high) | low & (low << eight | np.uint64(128 * spaced)):
                    # Eight of ASCII with no run of spaces are added at once, to the same sum.
                    total *= np.uint64(_BLOCK_FACTOR)
                    for place in range(8):
                        total += blocks[np.uint64(128 * place) + data[at + np.uint64(place)]]
                    plain = (plain + word + one) * step
                    plain ^= plain >> np.uint64(29)
                    at, spaced = at + eight, factors[word >> np.uint64(56)] == zero
                    continue
            # Text in another script seldom has such a block, so it is left alone for longer.
            stop = min(end, at + (eight if data[at] < 0x80 else np.uint64(512)))
            while at < stop:
                code = np.uint64(data[at])
                at += one
                if code >= 0xC0:
                    more = 1 if code < 0xE0 else 2 if code < 0xF0 else 3
                    code &= np.uint64(0x3F >> more)
                    for _ in range(more):
                        if at < end:
                            code = code << np.uint64(6) | np.uint64(data[at] & 0x3F)
                            at += one
                plain = (plain + code + one) * step
                factor, term = factors[code], terms[code]
                # Without a branch, since where the spaces fall can't be foreseen.
                blank = factor == zero
                factor = (one if spaced else step) if blank else factor
                total = total * factor + ((zero if spaced else space) if blank else term)
                spaced = blank or (spaced and term == zero)
        # Each text ends in one space, which is as good as stripping it.
        exact[row], normalized[row] = plain, total if spaced else total * step + space
    return exact, normalized
