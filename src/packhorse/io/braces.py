"""Lists of paths that are written with braces, as in ``shard-{000..009}.tar``."""

import glob
import itertools
import math
import re
from collections.abc import Iterable

from packhorse import limits
from packhorse.errors import DataError
from packhorse.io.file import exists
from packhorse.io.remote.client import is_url, public_name
from packhorse.messages import printable

_BRACES = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{}\[\],]*(?:,[^{}\[\],]*)+)\}")
_URL = re.compile(r"(.*?://[^/]*)(.*?)((?:\?[\w.-]+=.*)?)", re.DOTALL)


def expand_braces(path: str) -> list[str]:
    """Return the paths that one with braces stands for. Braces in a local file's own name stay.

    >>> expand_braces("s3://bucket/{a,b}-{09..10}.tar")[:3]
    ['s3://bucket/a-09.tar', 's3://bucket/a-10.tar', 's3://bucket/b-09.tar']
    """
    url = _URL.fullmatch(path) if is_url(path) else None
    before, middle, after = url.groups() if url else ("", path, "")
    parts = _BRACES.split(middle)
    if len(parts) == 1 or (not url and (exists(path) or any(glob.iglob(path, recursive=True)))):
        return [path]
    sizes, choices = zip(*map(_choices, parts[1::2]), strict=True)
    if math.prod(sizes) > (limit := limits.BRACE_PATHS).value:
        raise DataError(
            f"{printable(public_name(path))}: braces may stand for at most {limit} paths. "
            f"{limit.remedy}"
        )
    return [
        before + parts[0] + "".join(map(str.__add__, values, parts[2::2])) + after
        for values in itertools.product(*choices)
    ]


def _choices(text: str) -> tuple[int, Iterable[str]]:
    """Return how many texts the inside of one pair of braces stands for, and those texts."""
    if "," in text:
        return text.count(",") + 1, text.split(",")
    ends = text.split("..")
    width = max(map(len, ends)) if any(end != str(int(end)) for end in ends) else 0
    first, last = map(int, ends)
    numbers = range(first, last + 1) if first <= last else range(first, last - 1, -1)
    return len(numbers), (str(number).zfill(width) for number in numbers)
