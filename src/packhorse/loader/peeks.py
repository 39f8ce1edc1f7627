"""Tell a peek from the beginning of a loop.

Both ask an iterator for its first batch, and they must have different effects. Only the caller's
own line tells them apart in time, so that is read.
"""

import dis
import functools
from dataclasses import dataclass
from itertools import islice
from types import CodeType

from packhorse.errors import callers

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
    peeks = bool(frames) and _is_peek(frames[0].f_code, frames[0].f_lasti)
    return CallSite(tuple((frame.f_code, frame.f_lineno) for frame in frames), peeks)


@functools.lru_cache(maxsize=256)
def _is_peek(code: CodeType, offset: int) -> bool:
    """Whether an instruction calls ``iter``, on a line that has named ``next`` before it."""
    steps = [step for step in dis.get_instructions(code) if step.offset <= offset]
    if steps[-1].opname == "PRECALL":  # Python 3.11 may make the call from there.
        depth = -1
    elif steps[-1].opname == "CALL":
        depth = 0
    else:
        return False
    # A whole call leaves one value on the stack, which shows where this one begins.
    for first in reversed(range(len(steps))):
        depth += dis.stack_effect(steps[first].opcode, steps[first].arg)
        if depth > 0:
            break
    callee = next((step for step in steps[first:] if isinstance(step.argval, str)), None)
    if callee is None or callee.argval != "iter" or callee.positions is None:
        return False
    line = callee.positions.lineno or 0
    named = [step.positions for step in steps[:first] if step.argval == "next"]
    return any(place is not None and place.lineno == line for place in named)
