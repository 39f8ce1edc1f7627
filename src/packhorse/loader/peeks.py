"""Tell a peek from the beginning of a loop.

Both ask an iterator for its first batch, and they must have different effects. Only the caller's
own line tells them apart in time, so that is read.
"""

from dataclasses import dataclass
from itertools import islice
from types import CodeType

from packhorse.errors import callers
from packhorse.sources.bytecode_internals import is_next_of_iter

_FRAMES = 3


@dataclass(frozen=True)
class CallSite:
    """The calls that asked for an iterator, and whether the last reads ``next(iter(...))``."""

    calls: tuple[tuple[CodeType, int], ...]
    """Each call's code and line."""
    peeks: bool


def call_site() -> CallSite:
    """Describe the code outside Packhorse that is asking for an iterator now."""
    frames = [frame for _, frame in islice(callers(), _FRAMES)]
    peeks = bool(frames) and is_next_of_iter(frames[0].f_code, frames[0].f_lasti)
    return CallSite(tuple((frame.f_code, frame.f_lineno) for frame in frames), peeks)
