"""Errors for arguments that a function does not have, which say what to write instead.

Most such arguments are habits from torch's DataLoader and from ``datasets``.
"""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from packhorse.messages import printable

F = TypeVar("F", bound=Callable[..., Any])

_BATCHES = "The data says what the batches are, as in ph.Loader(data.shuffle(seed=0).batch(32))."
_ELSEWHERE = {
    "batch_size": _BATCHES,
    "shuffle": _BATCHES,
    "batch_sampler": "Use .batch(size), or .bucket() for batches of like lengths.",
    "collate_fn": "Pass collate= to .batch().",
    "drop_last": "Pass drop_last= to .batch().",
    "sampler": "Use .shuffle(), or .sample() for weights. The Loader deals to the ranks itself.",
    "generator": "Pass seed= to .shuffle().",
    "seed": "Pass seed= to .shuffle().",
    "num_workers": "Pass workers= to ph.Loader, or leave it out to have them chosen.",
    "pin_memory": "Pass device= to ph.Loader, which pins memory where that helps.",
    "prefetch_factor": "Pass prefetch= to ph.Loader, in bytes.",
    "persistent_workers": "The Loader starts and ends its workers itself. Leave it out.",
    "num_proc": "A map runs on the Loader's workers. To run it once, follow it with .cache().",
    "labels": "Packs always have labels. For other batches, pass labels= to .batch() or .bucket().",
}
_SPELLINGS = {
    "batch_size": "size",
    "buffer_size": "buffer",
    "collate_fn": "collate",
    "num_proc": "workers",
    "num_workers": "workers",
    "random_state": "seed",
}


def explains_arguments(function: F) -> F:
    """Wrap a public function so that a call that does not fit it says why, and what would."""
    owner, _, name = function.__qualname__.rpartition(".")
    shown = f"ph.{owner}" if name == "__init__" else f".{name}()"

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        try:
            return function(*args, **options)
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
                raise  # It comes from within the function.
            raise TypeError(_explained(shown, function, options, error)) from None

    return call  # type: ignore[return-value]


def _explained(shown: str, function: Any, options: dict[str, Any], error: TypeError) -> str:
    known = [each for each in inspect.signature(function).parameters if each != "self"]
    listed = f"Its arguments are: {', '.join(known) or 'none'}."
    for name in (name for name in options if name not in known):
        advice = _ELSEWHERE.get(name)
        if _SPELLINGS.get(name) in known:
            advice = f"Write {_SPELLINGS[name]}=."
        elif advice is None and (near := difflib.get_close_matches(name, known, 1, 0.8)):
            advice = f"Did you mean {near[0]}=?"
        return f"{shown} has no argument {printable(name)}=. {advice or listed}"
    if "batches" in known and "positional arguments but" in str(error):
        return f"{shown} takes the data, and all else by name. {_BATCHES}"
    return f"{shown} {str(error).partition('() ')[2]}. {listed}"
