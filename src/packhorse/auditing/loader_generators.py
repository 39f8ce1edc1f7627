"""Finding the random generators that a dataset can reach, and whether two runs drew the same numbers.

A generator's state tells that even where the batches can't: the same flip of two images, or the same
noise on them, leaves nothing equal.
"""

import contextlib
import copy
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, islice
from typing import Any

import numpy as np

from packhorse.sources.random_internals import bit_generator_of, global_random_state
from packhorse.util.arrays import Array

_DRAWS: dict[str, Callable[[], object]] = {
    "random": random.random,
    "np.random": np.random.random,
    "torch": lambda: sys.modules["torch"].rand(1),
}
GLOBALS = tuple(_DRAWS)
_MOST_OBJECTS, _MOST_ITEMS, _DEEPEST = 5000, 32, 8
_AHEAD = 1 << 18
"""How many draws apart two runs may be, and still be seen to be on one sequence."""
_MARK = 4
_LIBRARIES = frozenset(
    {"numpy", "torch", "packhorse", "pandas", "pyarrow", *sys.stdlib_module_names}
)
_PLAIN = (str, bytes, int, float, np.ndarray, np.generic, type, type(None))


class GeneratorState:
    """A copy of a generator at one moment. Its ``mark``, the next few numbers, stands for its place."""

    reset = False
    """Whether the generator was moved on, and has been put back here by seeding."""

    def __init__(self, generator: Any) -> None:
        if isinstance(generator, random.Random):
            *words, position = generator.getstate()[1]
            self._saved: Any = np.random.MT19937(0)
            self._saved.state = {
                "bit_generator": "MT19937",
                "state": {"key": words, "pos": position},
            }
        elif hasattr(generator, "manual_seed"):
            self._saved = generator.get_state().numpy()
        else:
            self._saved = copy.deepcopy(bit_generator_of(generator))
        self.mark = self.next(_MARK).tobytes()

    def next(self, size: int) -> Array:
        """Return the next ``size`` numbers that the generator would give, without moving it on."""
        if not isinstance(self._saved, np.ndarray):
            return np.asarray(copy.deepcopy(self._saved).random_raw(size))
        torch = sys.modules["torch"]
        generator = torch.Generator().set_state(torch.from_numpy(self._saved.copy()))
        numbers = torch.empty(size, dtype=torch.int32).random_(generator=generator)
        return np.asarray(numbers).astype(np.uint64)


class GeneratorDraws:
    """What one process drew from one generator in one epoch, known by its state after each batch."""

    def __init__(self, states: Sequence[GeneratorState]) -> None:
        self.first, self.last = states[0], states[-1]
        self.reached = {state.mark for state in states} - {self.first.mark}
        self.reached |= {state.mark for state in states if state.reset}
        """The marks that the generator came to. It is empty unless the generator is in use."""

    def overlaps(self, other: "GeneratorDraws") -> bool:
        """Return whether both drew some of the same numbers."""
        if not self.reached or not other.reached:
            return False
        # Rows may take different numbers of draws, so that two runs on one sequence never meet.
        return bool(self.reached & other.reached) or self._passed(other) or other._passed(self)

    def _passed(self, other: "GeneratorDraws") -> bool:
        """Return whether the other began at a place that this went on from."""
        ahead = self.first.next(_AHEAD).tobytes()
        begins, ends = ahead.find(other.first.mark), ahead.find(self.last.mark)
        return begins >= 0 and (ends < 0 or begins < ends)


def any_overlap(drawn: Sequence[GeneratorDraws]) -> bool:
    """Return whether any two drew some of the same numbers."""
    return any(a.overlaps(b) for a, b in combinations(drawn, 2))


class ReseedDetector:
    """A test that tells a global generator that is never used from one that is seeded for every row.

    Both stand still from batch to batch. So it is moved on once, to see whether it comes back.
    """

    def __init__(self) -> None:
        self._latest: dict[str, bytes] = {}
        self._moved: dict[str, tuple[GeneratorState, bytes]] = {}

    def state(self, name: str) -> GeneratorState:
        """Return a global generator's state after a batch, as it would be had it not been moved."""
        state = GeneratorState(generator := global_generators()[name])
        if name in self._moved:
            before, after = self._moved[name]
            state.reset = state.mark == before.mark
            return before if state.mark == after else state
        if self._latest.get(name) == state.mark:
            _DRAWS[name]()
            self._moved[name] = state, GeneratorState(generator).mark
        self._latest[name] = state.mark
        return state


def global_generators() -> dict[str, Any]:
    """Return the global generators of ``random``, NumPy and torch, by their names."""
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    legacy: Any = np.random
    found = zip(GLOBALS, (random.random.__self__, legacy.get_bit_generator(), torch), strict=True)  # type: ignore[attr-defined]
    return {name: generator for name, generator in found if generator is not None}


def find_generators(roots: Mapping[str, Any]) -> dict[str, Any]:
    """Find the generators in attributes, closures and named globals, each by the way to it."""
    known = {id(each) for each in (*global_generators().values(), global_random_state())}
    # Data comes before code, since the methods of one large class would use up the search.
    data, code = deque((name, each, 0) for name, each in roots.items()), deque[Any]()
    found = {}
    while (data or code) and len(known) < _MOST_OBJECTS:
        name, thing, depth = (data or code).popleft()
        if isinstance(thing, _PLAIN) or id(thing) in known:
            continue
        known.add(id(thing))
        if _is_generator(thing):
            found[name] = thing
        elif depth < _DEEPEST:
            for place, item in list(_inside(name, thing)):
                late = isinstance(item, types.FunctionType) and item.__qualname__.count(".") == 1
                late = late and item.__name__ not in ("__getitem__", "__iter__", "__call__")
                (code if late else data).append((place, item, depth + 1))
    return found


def _is_generator(thing: Any) -> bool:
    kinds = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
    if type(thing) is getattr(sys.modules.get("torch"), "Generator", None):
        return bool(thing.device.type == "cpu")
    return isinstance(thing, kinds) and not isinstance(thing, random.SystemRandom)


def _is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES


def _inside(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    """Yield what an object refers to, each with the way to it. No property of the object is run."""
    if isinstance(thing, dict):
        yield from (
            (f"{name}[{key!r}]", item) for key, item in islice(dict.items(thing), _MOST_ITEMS)
        )
    elif type(thing) in (list, tuple):
        yield from ((f"{name}[{at}]", item) for at, item in enumerate(thing[:_MOST_ITEMS]))
    elif isinstance(thing, functools.partial):
        yield from ((name, part) for part in (thing.func, *thing.args, *thing.keywords.values()))
    elif isinstance(thing, types.MethodType | types.BuiltinMethodType):
        yield name, thing.__self__
    elif isinstance(thing, types.FunctionType):
        yield from _named_by(thing) if _is_users(thing.__module__) else ()
    elif not isinstance(thing, types.ModuleType):
        classes = [kind for kind in type(thing).__mro__ if _is_users(kind.__module__)]
        members = [vars(thing)] if type(thing).__dictoffset__ else []
        for key, item in (
            pair for each in (*members, *map(vars, classes)) for pair in each.items()
        ):
            if isinstance(item, types.MemberDescriptorType):  # A slot.
                item = getattr(thing, key, None)
            yield f"{name}.{key}", item.__func__ if isinstance(item, staticmethod) else item


def _named_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the globals, closure cells and defaults that a function can reach."""
    codes, scope = [function.__code__], function.__globals__
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        for name in (name for name in code.co_names if name in scope):
            yield f"the global {name}", scope[name]
            if isinstance(module := scope[name], types.ModuleType) and _is_users(module.__name__):
                inside = vars(module)
                yield from ((f"{name}.{n}", inside[n]) for n in code.co_names if n in inside)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is empty.
            yield f"{name} in {function.__name__}", cell.cell_contents
    for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        yield f"a default of {function.__name__}", value
