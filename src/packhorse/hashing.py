"""Digests for cache keys, checksums and fingerprints. They detect accidents, not forgery."""

import json
from typing import IO

import numpy as np
import xxhash

from packhorse.arrays import Array

WHOLE_BYTES = 64 << 20
"""Data up to this size is hashed whole where larger data is sampled."""

_SAMPLES = 64
_SAMPLE_BYTES = 4096


def digest(*values: object) -> str:
    """A digest of values that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def digest_bytes(data: bytes | Array) -> str:
    """A digest of every byte."""
    return xxhash.xxh3_128_hexdigest(data if isinstance(data, bytes) else bytes_of(data).data)


def digest_sample(array: Array) -> str:
    """A digest of 64 evenly spaced stretches of about 4 kB, the first and the last among them."""
    width = max(1, _SAMPLE_BYTES // max(1, array[:1].nbytes))
    last = max(0, len(array) - width)
    starts = sorted({last * sample // (_SAMPLES - 1) for sample in range(_SAMPLES)})
    return digest_bytes(np.concatenate([array[start : start + width] for start in starts]))


def bytes_of(array: Array) -> Array:
    """An array's bytes in C order, without a copy where they lie that way."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest_stream(stream: IO[bytes]) -> str:
    """A digest of the rest of an open file."""
    total = xxhash.xxh3_128()
    while chunk := stream.read(1 << 18):
        total.update(chunk)
    return total.hexdigest()
