"""Digests for cache keys, checksums and fingerprints. They detect accidents, not forgery.

A key that has come to cover more than it once did is written ``new~old``. A digest of such keys has
the same two parts, so what an earlier release stored under the old part is still recognised.
Its states load, and a folder that it built is taken. A build in one process also makes that folder's
first rows again, once, and compares them.
"""

import json
import re
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import xxhash

from packhorse.util.arrays import Array

WHOLE_BYTES = 64 << 20
"""The size up to which data is hashed whole. Larger data is sampled."""

ALL_BYTES = 1 << 30
"""The size up to which data is hashed whole for a key, which is made only once in a run."""

_SAMPLES = 64
_SAMPLE_BYTES = 4096
_NEW_PART = re.compile(r"[0-9a-f]{16,32}~(?=[0-9a-f]{16})")


def digest(*values: object) -> str:
    """Digest values that JSON can hold."""
    text = json.dumps(values, sort_keys=True)
    whole = xxhash.xxh3_128_hexdigest(text.encode())
    if "~" not in text or (old := _NEW_PART.sub("", text)) == text:
        return whole
    return f"{whole}~{xxhash.xxh3_128_hexdigest(old.encode())}"


def stronger(key: str, more: object) -> str:
    """Extend a key so that it also covers ``more``, unless that is None.

    >>> old = digest("rows")
    >>> same_keys({"data": digest(old, 1)}, {"data": digest(stronger(old, "a"), 1)})
    True
    >>> same_keys({"data": stronger(old, "a")}, {"data": stronger(old, "b")})
    False
    """
    return key if more is None else f"{digest(key, more)[:32]}~{key[-32:]}"


def shortened(key: str) -> str:
    """Cut each part of a key to 16 digits."""
    return "~".join(part[:16] for part in key.split("~"))


def as_stored(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys ``now``, each cut to its old part if the stored keys ``then`` have that."""
    return {
        name: then[name]
        if isinstance(value, str) and _NEW_PART.sub("", value) == then.get(name)
        else value
        for name, value in now.items()
    }


def same_keys(then: Mapping[str, Any] | None, now: Mapping[str, Any] | None) -> bool:
    """Return whether stored keys, perhaps of an earlier release, match these. None matches nothing."""
    return then is not None and now is not None and then == as_stored(then, now)


def digest_bytes(data: bytes | Array) -> str:
    """Digest every byte of some bytes or of an array."""
    return xxhash.xxh3_128_hexdigest(data if isinstance(data, bytes) else bytes_of(data).data)


def digest_sample(array: Array) -> str:
    """Digest 64 evenly spaced stretches of about 4 kB, the first and the last among them."""
    width = max(1, _SAMPLE_BYTES // max(1, array[:1].nbytes))
    last = max(0, len(array) - width)
    starts = sorted({last * sample // (_SAMPLES - 1) for sample in range(_SAMPLES)})
    return digest_bytes(np.concatenate([array[start : start + width] for start in starts]))


def digest_array(array: Array) -> str:
    """Digest every byte of an array, or above 1 GB samples of it."""
    if array.nbytes > ALL_BYTES:
        return digest_sample(array)
    total, rows = xxhash.xxh3_128(), max(1, WHOLE_BYTES // max(1, array[:1].nbytes))
    for start in range(0, len(array), rows):  # In pieces, as one that has gaps is copied.
        total.update(bytes_of(array[start : start + rows]).data)
    return total.hexdigest()


def bytes_of(array: Array) -> Array:
    """Return an array's bytes in C order, without a copy where they lie that way."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest_stream(stream: IO[bytes]) -> str:
    """Digest the rest of an open file."""
    total = xxhash.xxh3_128()
    while chunk := stream.read(1 << 18):
        total.update(chunk)
    return total.hexdigest()
