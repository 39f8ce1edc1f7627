"""Checks of a loader's run: do workers or epochs repeat each other's rows, order or random numbers?

Each field of the batches is a series of numbers. Two series count as equal only where chance can't
explain it, which the functions at the end of this file decide.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby, product

import numpy as np

from packhorse.auditing.findings import EXAMPLES, Example, Finding, Severity
from packhorse.auditing.loader_generators import GLOBALS, GeneratorDraws, any_overlap
from packhorse.auditing.loader_runs import REAL, WHOLE, LoaderRun, ObservedEpoch
from packhorse.messages import count, listing, show
from packhorse.util.arrays import Ints

Baseline = Callable[[], LoaderRun] | None
"""A function that runs the loader without several workers, where that is possible."""

_COMPARED_WORKERS = 4
"""Each worker's draws are compared with those of so many others."""
_SHARD = (
    "Each worker runs all of an IterableDataset's __iter__. Give each its own share by "
    "torch.utils.data.get_worker_info(), or read the data with ph.stream()."
)
_COPIED_TO_WORKERS = (
    "Each worker has a copy of the generator in the same state. Draw from the global generators, "
    "which are seeded for each worker, or make yours in the worker from get_worker_info().seed. With "
    "a ph.Loader, use .map(function, random=True)."
)
_SEEDED_IN_WORKERS = (
    "The generator is given one seed in all workers. Leave out the call that seeds it in "
    "worker_init_fn or in the dataset, or seed it with torch.initial_seed() % 2**32."
)
_UNSURE = (
    " If the data itself repeats in this pattern, nothing is wrong: to tell, let make_loader take the "
    "number of workers."
)

_COMPARED_OF_EPOCH = 2
"""The workers of each epoch whose draws are compared."""
_RESHUFFLE = (
    "Call set_epoch(epoch) of the sampler, or of an iterable dataset, before each epoch. Seed a "
    "generator once, not for each epoch. If your loop does so already, tell the audit: "
    "set_epoch=lambda loader, epoch: loader.sampler.set_epoch(epoch)."
)
_COPIED_TO_EPOCHS = (
    "The generator is back in the same state when an epoch begins, as workers begin with a fresh copy. "
    "Draw from the global generators, or make yours in the worker from get_worker_info().seed. For "
    "validation, this may be what you want."
)
_SEEDED_IN_EPOCHS = (
    "It is given the same seed in each epoch. Leave out the call that seeds it in worker_init_fn, in "
    "the dataset or in your loop, or seed it with torch.initial_seed() % 2**32. For validation, this "
    "may be what you want."
)

FEWEST = 8
"""Fewer rows than this are no evidence of anything."""
_RUN = 16


def check_workers(run: LoaderRun, baseline: Baseline) -> Iterator[Finding]:
    """Yield findings of workers that give the same rows or draw the same numbers in the first epoch."""
    epoch = run.epochs[0]
    workers = epoch.workers if run.watched else _inferred_workers(epoch)
    shared = [name for name, each in epoch.drawn.items() if any_overlap(each[:_COMPARED_WORKERS])]
    same = [name for name in workers[0].fields if _alike_in_all(workers, name)]
    several = len(workers) > 1 or (not run.watched and baseline is not None)
    doubled = None
    if several and epoch.indices is None:
        if baseline is None:
            doubled = _duplicates_by_pattern(epoch, workers, same)
        else:
            doubled = _duplicates_by_baseline(epoch, workers, same, baseline().epochs[0])
    if doubled is not None:
        yield doubled
    for name in shared:
        # Workers that shuffle alike and then take every n-th row must draw the same numbers.
        ordering = run.watched and epoch.indices is None and doubled is None
        harmless = " That is harmless if they only decide an order that the workers then share out."
        yield Finding(
            "random-across-workers",
            "warning" if ordering and name not in GLOBALS else "serious",
            run.workers or len(workers),
            f"Workers draw the same random numbers from {name}." + harmless * ordering,
            _SEEDED_IN_WORKERS if name in GLOBALS else _COPIED_TO_WORKERS,
        )
    if same and doubled is None and not shared:
        yield from _same_values(epoch, workers, same, baseline)


def _alike_in_all(workers: list[ObservedEpoch], name: str) -> bool:
    """Return whether there are several workers, and all give one series of values in a field."""
    first, *others = (each.fields.get(name) for each in workers)
    if first is None or not others:
        return False
    return all(other is not None and _are_alike(first, other) for other in others)


def _inferred_workers(epoch: ObservedEpoch) -> list[ObservedEpoch]:
    """Divide an epoch among workers as far as its batches show them, by equal values in turn."""
    for name in epoch.fields:
        series = [batch.fields[name].tobytes() for batch in epoch.batches if batch.size]
        repeats = Counter(len(list(equal)) for _, equal in groupby(series))
        turn = repeats.most_common(1)[0][0]
        workers = [ObservedEpoch(epoch.batches[at::turn], epoch.whole) for at in range(turn)]
        if _alike_in_all(workers, name) and _is_distinctive(workers[0].fields[name]):
            return workers
    return [epoch]


def _duplicates_by_baseline(
    epoch: ObservedEpoch, workers: list[ObservedEpoch], same: list[str], baseline: ObservedEpoch
) -> Finding | None:
    """Find rows that come more often with workers than without, unlike the data's own repeats."""
    shared = [name for name in epoch.fields if name in baseline.fields]
    if baseline.whole and epoch.rows > baseline.rows:
        # A field that names the rows, with the values that it has alone, lets them be counted.
        extra = {
            name: _count_repeats(epoch, name) - _count_repeats(baseline, name)
            for name in shared
            if _identifies_rows(baseline.fields[name])
            and np.isin(baseline.fields[name], epoch.fields[name]).mean() > 0.9
        }
        again = [name for name, number in extra.items() if number > 0]
        if epoch.draws_nothing and extra and not again:
            return None  # The further rows are new ones.
        if epoch.rows >= 1.5 * baseline.rows or (epoch.whole and again):
            rows = f"{'at least ' * (not epoch.whole)}{epoch.rows:,} rows"
            message = f"An epoch has {rows} with workers, and {baseline.rows:,} without."
            return _duplicates("serious", epoch.rows - baseline.rows, message, epoch, same or again)
    if baseline.whole and epoch.whole:  # Some rows may still have been swapped for copies.
        return _duplicates_by_overlap(epoch, baseline, shared)
    as_baseline = [
        name for name in shared if _are_alike(workers[0].fields[name], baseline.fields[name])
    ]
    copies = [name for name in same if name in as_baseline]
    # Without randomness, a field that differs between workers shows that their rows do.
    if copies and not (epoch.draws_nothing and copies != as_baseline):
        message = f"Each of {len(workers)} workers gives the rows that one gives alone."
        return _duplicates("serious", epoch.rows - workers[0].rows, message, epoch, copies)
    return _duplicates_by_overlap(epoch, baseline, [name for name in shared if name not in same])


def _count_repeats(epoch: ObservedEpoch, name: str, size: int | None = None) -> int:
    values = epoch.fields[name][:size]
    return len(values) - _count_distinct(values)


def _duplicates_by_overlap(
    epoch: ObservedEpoch, baseline: ObservedEpoch, names: list[str]
) -> Finding | None:
    """Find workers that each shuffle all rows, by repeats in fields that have none without workers."""
    size = min(epoch.rows, baseline.rows)
    unique = [name for name in names if not _count_repeats(baseline, name)]
    if not epoch.draws_nothing:
        unique = [name for name in unique if epoch.kind(name) != REAL] or unique
    number = min((_count_repeats(epoch, name, size) for name in unique), default=0)
    if number < FEWEST:
        return None
    message = f"{number:,} of {count(size, 'row')} have come before with workers, and none without."
    if baseline.whole:
        return _duplicates("serious", number, message, epoch, unique)
    message += " Distant parts of the data may also hold the same rows: a whole epoch would tell."
    return _duplicates("warning", number, message, epoch, unique)


def _duplicates_by_pattern(
    epoch: ObservedEpoch, workers: list[ObservedEpoch], same: list[str]
) -> Finding | None:
    """Find batches that are equal in turn but for drawn floats, when there is no baseline."""
    others = [
        n for n, values in workers[0].fields.items() if n not in same and _is_distinctive(values)
    ]
    reals = {name for name in epoch.fields if epoch.kind(name) == REAL}
    if not same or (others and (set(others) - reals or not set(same) - reals)):
        return None
    message = (
        f"Each batch comes {len(workers)} times in a row, as it does from workers that don't shard."
    )
    # Data may hold each row twice, but hardly each batch.
    certain = not others and epoch.batches[0].size > 1
    number = epoch.rows - workers[0].rows
    return _duplicates("serious" if certain else "warning", number, message + _UNSURE, epoch, same)


def _duplicates(
    severity: Severity, number: int, message: str, epoch: ObservedEpoch, names: list[str]
) -> Finding:
    return Finding(
        "worker-duplicates",
        severity,
        number,
        message,
        _SHARD,
        examples=_repeated_batches(epoch, names),
    )


def _same_values(
    epoch: ObservedEpoch, workers: list[ObservedEpoch], same: list[str], baseline: Baseline
) -> Iterator[Finding]:
    """Yield a finding if workers give equal numbers in rows that differ, from a generator unseen."""
    drawn = [
        n for n in same if epoch.kind(n) in (REAL, WHOLE) and _identifies_rows(workers[0].fields[n])
    ]
    if drawn and baseline is not None:
        single = baseline().epochs[0]
        size = min(epoch.rows, single.rows)
        drawn = [
            name
            for name in drawn
            if name in single.fields
            and _count_distinct(epoch.fields[name][:size])
            < 0.75 * _count_distinct(single.fields[name][:size])
        ]
    if drawn:
        yield Finding(
            "random-across-workers",
            "warning" if baseline is None else "serious",
            len(workers),
            f"{len(workers)} workers give the same values of {listing(drawn)}, in rows that differ."
            + _UNSURE * (baseline is None),
            _COPIED_TO_WORKERS,
            column=drawn[0],
            examples=_repeated_batches(epoch, drawn),
        )


def _repeated_batches(epoch: ObservedEpoch, names: list[str]) -> tuple[Example, ...]:
    """Return examples of batches whose first row has come before, by the field with the most values."""
    if not names:
        return ()
    name = max(names, key=lambda name: _count_distinct(epoch.fields[name]))
    of_one_worker = _inferred_workers(epoch)[0].fields[name][: epoch.rows // len(epoch.workers)]
    if not _identifies_rows(of_one_worker):
        return ()  # Equal labels show nothing.
    found: list[Example] = []
    first: dict[int, int] = {}
    row = 0
    for number, batch in enumerate(epoch.batches):
        values = batch.fields[name].tolist() if batch.size else []
        if values and values[0] in first:
            remark = f"(as in batch {first[values[0]]:,}, by {show(name)})"
            found.append(Example(None, row, f"batch {number:,}", batch.first, remark))
            if len(found) == EXAMPLES:
                break
        for value in values:
            first.setdefault(value, number)
        row += batch.size
    return tuple(found)


def check_epochs(run: LoaderRun, baseline: Baseline) -> Iterator[Finding]:
    """Yield findings of an order or of random numbers that any epoch shares with the next."""
    found: dict[tuple[str, str], Finding] = {}
    for number in range(len(run.epochs) - 1):
        for each in _compare_epochs(run, number, baseline):
            found.setdefault((each.check, each.message), each)
    yield from found.values()


def _compare_epochs(run: LoaderRun, number: int, baseline: Baseline) -> Iterator[Finding]:
    """Yield what the epoch ``number`` has in common with the one after it."""
    first, second = run.epochs[number : number + 2]
    shared = [name for name in first.fields if name in second.fields]
    # What workers repeat among themselves would look like a pattern, so one of them is taken.
    one, *others = _inferred_workers(first)
    later = ObservedEpoch(second.batches[:: len(others) + 1], second.whole)
    same = [name for name in shared if _are_alike(one.fields[name], later.fields[name])]
    kept = _keeps_order(first, second, shared, same)
    if kept:
        yield _order_finding(run, number, same)
    severity: Severity = "serious" if first.ended else "warning"
    repeated = [
        name for name, each in first.drawn.items() if _drawn_again(each, second.drawn.get(name, []))
    ]
    for name in repeated:
        message = f"Each epoch draws the same random numbers from {name}."
        remedy = _SEEDED_IN_EPOCHS if name in GLOBALS else _COPIED_TO_EPOCHS
        yield Finding("random-across-epochs", severity, first.rows, message, remedy)
    if repeated:
        return
    drawn = [
        name
        for name in same
        if _identifies_rows(values := one.fields[name])
        and (first.kind(name) == REAL or (first.kind(name) == WHOLE and _is_scrambled(values)))
    ]
    if drawn and kept is not False:
        # They may be data. They are not if they change when there are no workers.
        epochs = [] if baseline is None or run.watched else baseline().epochs
        drawn = [
            name
            for name in drawn
            if len(epochs) > 1
            and all(name in each.fields for each in epochs)
            and not np.isin(epochs[1].fields[name], epochs[0].fields[name]).mean() > 0.5
            and any(_are_alike(epochs[0].fields[n], epochs[1].fields[n]) for n in epochs[0].fields)
        ]
    if drawn:
        message = f"Each epoch gives the same series of random values in {listing(drawn)}."
        examples = _beginnings(run, number)
        yield Finding(
            "random-across-epochs",
            severity,
            first.rows,
            message,
            _COPIED_TO_EPOCHS,
            None,
            drawn[0],
            examples,
        )


def _drawn_again(first: list[GeneratorDraws], second: list[GeneratorDraws]) -> bool:
    """Return whether workers draw numbers that were drawn in the epoch before."""
    first, second = first[:_COMPARED_OF_EPOCH], second[:_COMPARED_OF_EPOCH]
    # On one sequence, a worker that lags goes over the other's numbers. That has its own finding.
    pairs = zip(first, second, strict=False) if any_overlap(first) else product(first, second)
    return any(a.overlaps(b) for a, b in pairs)


def _keeps_order(
    first: ObservedEpoch, second: ObservedEpoch, shared: list[str], same: list[str]
) -> bool | None:
    """Return whether two epochs have their rows in one order, or None if that can't be told."""
    if first.indices is not None and second.indices is not None:
        size = min(len(first.indices), len(second.indices))
        if _count_distinct(first.indices[:size]) < FEWEST:
            return None
        return np.array_equal(first.indices[:size], second.indices[:size])
    others = [name for name in shared if name not in same and _identifies_rows(first.fields[name])]
    if any(_is_reordered(first.fields[name], second.fields[name]) for name in others):
        return False
    if not same:
        return None
    # Where only a part was read, another order brings new ids. Augmentation brings new floats.
    ids = any(first.kind(name) == WHOLE for name in others)
    return first.whole or not ids or any(first.kind(name) != REAL for name in same)


def _order_finding(run: LoaderRun, number: int, same: list[str]) -> Finding:
    """Make the finding for an order that is kept, which is worse if it was meant to be shuffled."""
    epoch = run.epochs[number]
    if epoch.indices is not None:
        shuffled = _is_scrambled(epoch.indices) if run.shuffles is None else run.shuffles
    else:
        shuffled = _seeded_anew(run, epoch) or any(_is_permuted(epoch, name) for name in same)
        shuffled = shuffled or (bool(run.shuffles) and (epoch.draws_nothing or not run.watched))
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
    certain = epoch.ended and (_seeded_anew(run, epoch) if epoch.indices is None else run.shuffles)
    return Finding(
        "repeated-shuffle",
        "serious" if certain else "warning",
        epoch.rows,
        "The rows are shuffled, but each epoch has the same order, and so the same batches.",
        _RESHUFFLE,
        examples=_beginnings(run, number),
    )


def _seeded_anew(run: LoaderRun, epoch: ObservedEpoch) -> bool:
    """Return whether the dataset uses a generator before the first batch, alike in two epochs."""
    later = run.epochs[-1].drawn
    return any(
        each[0].first.mark == later[name][0].first.mark
        and not each[0].reached
        and (name in run.before and run.before[name].mark != each[0].first.mark)
        for name, each in epoch.drawn.items()
        if name in later
    )


def _is_permuted(epoch: ObservedEpoch, name: str) -> bool:
    """Return whether a field numbers the rows, and is out of order."""
    values = epoch.fields[name]
    once = values[np.sort(np.unique(values, return_index=True)[1])]
    dense = np.ptp(once) < 1.2 * len(once)  # Other ids may be out of order in their file.
    return (
        epoch.kind(name) == WHOLE
        and _identifies_rows(values)
        and bool(dense)
        and _is_scrambled(once)
    )


def _beginnings(run: LoaderRun, first: int) -> tuple[Example, ...]:
    """Return the first rows of an epoch and of the next, as examples."""
    return tuple(
        Example(None, 0, f"epoch {number}, batch 0", run.epochs[number].batches[0].first)
        for number in (first, first + 1)
    )


def _count_distinct(values: Ints) -> int:
    """Count the different values in a series."""
    return len(np.unique(values))


def _identifies_rows(values: Ints) -> bool:
    """Return whether most values differ, as ids, texts and random floats do, and labels do not."""
    return _count_distinct(values) >= max(FEWEST, 0.6 * len(values))


def _is_distinctive(values: Ints) -> bool:
    """Return whether a series can't recur by chance: most values differ, or they have no pattern."""
    if _identifies_rows(values):
        return True
    if len(values) < 3 * _RUN:
        return False
    runs = np.lib.stride_tricks.sliding_window_view(values[:2000], _RUN)
    return len(np.unique(runs, axis=0)) >= 0.9 * len(runs)


def _are_alike(first: Ints, second: Ints) -> bool:
    """Return whether two series are the same as far as both go, and chance can't explain it."""
    size = min(len(first), len(second))
    return np.array_equal(first[:size], second[:size]) and _is_distinctive(first[:size])


def _is_scrambled(values: Ints) -> bool:
    """Return whether numbers come in no simple order, such as counting or turns among workers."""
    if len(values) < FEWEST:
        return False
    jumps = np.diff(np.argsort(values, kind="stable"))
    return _count_distinct(jumps) >= max(5, 0.3 * len(values))


def _is_reordered(first: Ints, second: Ints) -> bool:
    """Return whether the second series has the values of the first, in other places."""
    size = min(len(first), len(second))
    elsewhere = np.isin(second[:size], first) & (first[:size] != second[:size])
    return _identifies_rows(first) and bool(elsewhere.mean() > 0.5)
