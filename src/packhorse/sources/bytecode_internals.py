"""What CPython's bytecode says about a user's code: the names that it reads and writes, and its calls.

Source text is missing for code from a prompt or from ``exec``, so the instructions are read. Their
names belong to one version of CPython, and any release may add or merge some.

An instruction that is not known here is silently passed over. A cache key may then miss a setting
that a function reads, workers may miss a change to one, and a peek may count as a loop.
"""

import dis
import functools
from collections.abc import Iterator
from types import CodeType

_CHANGING = {"add", "append", "extend", "insert", "pop", "setdefault", "update"}
"""Methods that change the container that they are called on."""
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")


def _nested(code: CodeType) -> Iterator[CodeType]:
    """Yield some code, and the code of every function that is defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for each in _nested(code) for step in dis.get_instructions(each)]


@functools.lru_cache(maxsize=1024)
def globals_in(code: CodeType) -> set[str]:
    """Return the names of the globals that some code reads."""
    return {step.argval for step in _steps(code) if step.opname == "LOAD_GLOBAL"}


@functools.lru_cache(maxsize=1024)
def read_and_written(code: CodeType) -> tuple[set[str], set[str]]:
    """Return the names that some code mentions, in strings too, and those that it assigns or fills."""
    read = {
        name
        for each in _nested(code)
        for name in (*each.co_names, *each.co_consts)
        if isinstance(name, str) and name.isidentifier()
    }
    written: set[str] = set()
    # By where an expression begins: the last name in it so far, such as b in ``a.b[key] = value``.
    latest: dict[object, str] = {}
    own = {name for each in _nested(code) for name in each.co_cellvars}
    for step in _steps(code):
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        if step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            written |= {step.argval} - (own if step.opname == "STORE_DEREF" else set())
        elif step.opname == "STORE_SUBSCR" or (step.opname in _LOADS and step.argval in _CHANGING):
            written.add(latest.get(start, ""))
        elif step.opname in _LOADS:
            latest[start] = step.argval
    return read, written


def outer_names(code: CodeType) -> tuple[list[str], set[str]]:
    """Return the globals that some code reads, once for each read, and the outer names that it changes.

    Stored keys depend on this, so it must go on missing what ``read_and_written`` finds.
    """
    steps = _steps(code)
    written = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for step, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        stored = third.opname in ("STORE_SUBSCR", "COPY") and second.opname.startswith("LOAD")
        called = second.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.argval in _CHANGING
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and (stored or called):
            written.add(step.argval)
    return [step.argval for step in steps if step.opname == "LOAD_GLOBAL"], written


@functools.lru_cache(maxsize=4096)
def names_by_kind(code: CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """Return the attributes, the globals and the modules that a function's code names."""
    attributes, globals_, imported = set[str](), set[str](), set[str]()
    for step in _steps(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            globals_.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            imported.add(step.argval)
        elif step.opcode in dis.hasname or step.opname == "LOAD_CONST":  # It may go to getattr().
            attributes.update([step.argval] if isinstance(step.argval, str) else [])
    return frozenset(attributes), frozenset(globals_), frozenset(imported)


@functools.lru_cache(maxsize=256)
def is_next_of_iter(code: CodeType, offset: int) -> bool:
    """Return whether an instruction calls ``iter``, on a line that has named ``next`` before it."""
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
