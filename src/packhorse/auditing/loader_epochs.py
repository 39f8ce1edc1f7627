"""Whether an epoch repeats the order of the one before, or its random numbers."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from packhorse.auditing.findings import Example, Finding, Severity
from packhorse.auditing.loader_generators import GLOBALS, Drawn, any_overlap
from packhorse.auditing.loader_rows import REAL, WHOLE
from packhorse.auditing.loader_runs import Epoch, Run
from packhorse.auditing.loader_series import FEWEST, alike, distinct, moved, names_rows, scrambled
from packhorse.auditing.loader_workers import Alone, in_step
from packhorse.messages import listing

_COMPARED = 2
"""The workers of each epoch whose draws are compared."""
_RESHUFFLE = (
    "Call set_epoch(epoch) of the sampler, or of an iterable dataset, before each epoch. Seed a "
    "generator once, not for each epoch. If your loop does so already, tell the audit: "
    "set_epoch=lambda loader, epoch: loader.sampler.set_epoch(epoch)."
)
_OWN = (
    "The generator is back in the same state when an epoch begins, as workers begin with a fresh copy. "
    "Draw from the global generators, or make yours in the worker from get_worker_info().seed. For "
    "validation, this may be what you want."
)
_SEEDED = (
    "It is given the same seed in each epoch. Leave out the call that seeds it in worker_init_fn, in "
    "the dataset or in your loop, or seed it with torch.initial_seed() % 2**32. For validation, this "
    "may be what you want."
)


def across_epochs(run: Run, alone: Alone) -> Iterator[Finding]:
    """What any epoch has in common with the next."""
    found: dict[tuple[str, str], Finding] = {}
    for number in range(len(run.epochs) - 1):
        for each in _between(run, number, alone):
            found.setdefault((each.check, each.message), each)
    yield from found.values()


def _between(run: Run, number: int, alone: Alone) -> Iterator[Finding]:
    first, second = run.epochs[number : number + 2]
    shared = [name for name in first.fields if name in second.fields]
    # What workers repeat among themselves would look like a pattern, so one of them is taken.
    one, *others = in_step(first)
    later = Epoch(second.batches[:: len(others) + 1], second.whole)
    same = [name for name in shared if alike(one.fields[name], later.fields[name])]
    kept = _keeps_order(first, second, shared, same)
    if kept:
        yield _order(run, number, same)
    severity: Severity = "serious" if first.ended else "warning"
    repeated = [
        name for name, each in first.drawn.items() if _drawn_again(each, second.drawn.get(name, []))
    ]
    for name in repeated:
        said = f"Each epoch draws the same random numbers from {name}."
        remedy = _SEEDED if name in GLOBALS else _OWN
        yield Finding("random-across-epochs", severity, first.rows, said, remedy)
    if repeated:
        return
    drawn = [
        name
        for name in same
        if names_rows(values := one.fields[name])
        and (first.kind(name) == REAL or (first.kind(name) == WHOLE and scrambled(values)))
    ]
    if drawn and kept is not False:
        # They may be data. They are not if they change when there are no workers.
        epochs = [] if alone is None or run.watched else alone().epochs
        drawn = [
            name
            for name in drawn
            if len(epochs) > 1
            and all(name in each.fields for each in epochs)
            and not np.isin(epochs[1].fields[name], epochs[0].fields[name]).mean() > 0.5
            and any(alike(epochs[0].fields[n], epochs[1].fields[n]) for n in epochs[0].fields)
        ]
    if drawn:
        said = f"Each epoch gives the same series of random values in {listing(drawn)}."
        examples = _beginnings(run, number)
        yield Finding(
            "random-across-epochs", severity, first.rows, said, _OWN, None, drawn[0], examples
        )


def _drawn_again(first: list[Drawn], second: list[Drawn]) -> bool:
    """Whether workers draw numbers that were drawn in the epoch before."""
    first, second = first[:_COMPARED], second[:_COMPARED]
    # On one sequence, a worker that lags goes over the other's numbers. That has its own finding.
    pairs = zip(first, second, strict=False) if any_overlap(first) else product(first, second)
    return any(a.overlaps(b) for a, b in pairs)


def _keeps_order(first: Epoch, second: Epoch, shared: list[str], same: list[str]) -> bool | None:
    """None if that can't be told."""
    if first.indices is not None and second.indices is not None:
        size = min(len(first.indices), len(second.indices))
        if distinct(first.indices[:size]) < FEWEST:
            return None
        return np.array_equal(first.indices[:size], second.indices[:size])
    others = [name for name in shared if name not in same and names_rows(first.fields[name])]
    if any(moved(first.fields[name], second.fields[name]) for name in others):
        return False
    if not same:
        return None
    # Where only a part was read, another order brings new ids. Augmentation brings new floats.
    ids = any(first.kind(name) == WHOLE for name in others)
    return first.whole or not ids or any(first.kind(name) != REAL for name in same)


def _order(run: Run, number: int, same: list[str]) -> Finding:
    epoch = run.epochs[number]
    if epoch.indices is not None:
        shuffled = scrambled(epoch.indices) if run.shuffles is None else run.shuffles
    else:
        shuffled = _seeded_anew(run, epoch) or any(_is_permuted(epoch, name) for name in same)
        shuffled = shuffled or (bool(run.shuffles) and (epoch.steady or not run.watched))
    if not shuffled:
        return Finding(
            "same-order",
            "note",
            epoch.rows,
            "Each epoch has its rows in the same order.",
            "That is right for evaluation. For training, shuffle them; if you do, the seed never "
            "changes.",
        )
    # A sampler that doesn't say that it is random may have sorted the rows, as by length.
    sure = epoch.ended and (_seeded_anew(run, epoch) if epoch.indices is None else run.shuffles)
    return Finding(
        "repeated-shuffle",
        "serious" if sure else "warning",
        epoch.rows,
        "The rows are shuffled, but each epoch has the same order, and so the same batches.",
        _RESHUFFLE,
        examples=_beginnings(run, number),
    )


def _seeded_anew(run: Run, epoch: Epoch) -> bool:
    """Whether a generator of the dataset's is used before the first batch, alike in two epochs."""
    later = run.epochs[-1].drawn
    return any(
        each[0].first.mark == later[name][0].first.mark
        and not each[0].reached
        and (name in run.before and run.before[name].mark != each[0].first.mark)
        for name, each in epoch.drawn.items()
        if name in later
    )


def _is_permuted(epoch: Epoch, name: str) -> bool:
    """Whether a field numbers the rows, and is out of order."""
    values = epoch.fields[name]
    once = values[np.sort(np.unique(values, return_index=True)[1])]
    dense = np.ptp(once) < 1.2 * len(once)  # Other ids may be out of order in their file.
    return epoch.kind(name) == WHOLE and names_rows(values) and bool(dense) and scrambled(once)


def _beginnings(run: Run, first: int) -> tuple[Example, ...]:
    """The first rows of an epoch and of the next."""
    return tuple(
        Example(None, 0, f"epoch {number}, batch 0", run.epochs[number].batches[0].first)
        for number in (first, first + 1)
    )
