"""Whether workers give the same rows, or draw the same random numbers."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby

import numpy as np

from packhorse.auditing.findings import EXAMPLES, Example, Finding, Severity
from packhorse.auditing.loader_generators import GLOBALS, any_overlap
from packhorse.auditing.loader_rows import REAL, WHOLE
from packhorse.auditing.loader_runs import Epoch, Run
from packhorse.auditing.loader_series import FEWEST, alike, distinct, names_rows, telling
from packhorse.messages import count, listing, show

Alone = Callable[[], Run] | None
"""The same loader without several workers, where that can be had."""

_COMPARED = 4
"""Each worker's draws are compared with those of so many others."""
_SHARD = (
    "Each worker runs all of an IterableDataset's __iter__. Give each its own share by "
    "torch.utils.data.get_worker_info(), or read the data with ph.stream()."
)
_OWN = (
    "Each worker has a copy of the generator in the same state. Draw from the global generators, "
    "which are seeded for each worker, or make yours in the worker from get_worker_info().seed. With "
    "a ph.Loader, use .map(function, random=True)."
)
_SEEDED = (
    "The generator is given one seed in all workers. Leave out the call that seeds it in "
    "worker_init_fn or in the dataset, or seed it with torch.initial_seed() % 2**32."
)
_UNSURE = (
    " If the data itself repeats in this pattern, nothing is wrong: to tell, let make_loader take the "
    "number of workers."
)


def across_workers(run: Run, alone: Alone) -> Iterator[Finding]:
    """The findings of the first epoch."""
    epoch = run.epochs[0]
    workers = epoch.workers if run.watched else in_step(epoch)
    shared = [name for name, each in epoch.drawn.items() if any_overlap(each[:_COMPARED])]
    same = [
        name
        for name, values in (workers[0].fields.items() if len(workers) > 1 else ())
        if all(name in each.fields and alike(values, each.fields[name]) for each in workers[1:])
    ]
    several = len(workers) > 1 or (not run.watched and alone is not None)
    doubled = None
    if several and epoch.indices is None:
        if alone is None:
            doubled = _doubled_by_look(epoch, workers, same)
        else:
            doubled = _doubled(epoch, workers, same, alone().epochs[0])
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
            _SEEDED if name in GLOBALS else _OWN,
        )
    if same and doubled is None and not shared:
        yield from _same_values(epoch, workers, same, alone)


def in_step(epoch: Epoch) -> list[Epoch]:
    """Workers as far as they show in the batches alone: in turn, they give equal values."""
    for name in epoch.fields:
        series = [batch.fields[name].tobytes() for batch in epoch.batches if batch.size]
        repeats = Counter(len(list(equal)) for _, equal in groupby(series))
        turn = repeats.most_common(1)[0][0]
        workers = [Epoch(epoch.batches[at::turn], epoch.whole) for at in range(turn)]
        if turn > 1 and all(
            name in each.fields and alike(workers[0].fields[name], each.fields[name])
            for each in workers
        ):
            return workers
    return [epoch]


def _doubled(epoch: Epoch, workers: list[Epoch], same: list[str], alone: Epoch) -> Finding | None:
    """Rows that come more often with workers than without. Those that the data repeats do not."""
    shared = [name for name in epoch.fields if name in alone.fields]
    if alone.whole and epoch.rows > alone.rows:
        # A field that names the rows, with the values that it has alone, lets them be counted.
        extra = {
            name: _repeats(epoch, name) - _repeats(alone, name)
            for name in shared
            if names_rows(alone.fields[name])
            and np.isin(alone.fields[name], epoch.fields[name]).mean() > 0.9
        }
        again = [name for name, number in extra.items() if number > 0]
        if epoch.steady and extra and not again:
            return None  # The further rows are new ones.
        if epoch.rows >= 1.5 * alone.rows or (epoch.whole and again):
            rows = f"{'at least ' * (not epoch.whole)}{epoch.rows:,} rows"
            said = f"An epoch has {rows} with workers, and {alone.rows:,} without."
            return _duplicates("serious", epoch.rows - alone.rows, said, epoch, same or again)
    if alone.whole and epoch.whole:  # Some rows may still have been swapped for copies of others.
        return _by_overlap(epoch, alone, shared)
    begun = [name for name in shared if alike(workers[0].fields[name], alone.fields[name])]
    copies = [name for name in same if name in begun]
    # Without randomness, a field that differs between workers shows that their rows do.
    if copies and not (epoch.steady and copies != begun):
        said = f"Each of {len(workers)} workers gives the rows that one gives alone."
        return _duplicates("serious", epoch.rows - workers[0].rows, said, epoch, copies)
    return _by_overlap(epoch, alone, [name for name in shared if name not in same])


def _repeats(epoch: Epoch, name: str, size: int | None = None) -> int:
    values = epoch.fields[name][:size]
    return len(values) - distinct(values)


def _by_overlap(epoch: Epoch, alone: Epoch, names: list[str]) -> Finding | None:
    """Workers that each shuffle all rows meet by chance, in fields that never repeat without them."""
    size = min(epoch.rows, alone.rows)
    unique = [name for name in names if not _repeats(alone, name)]
    if not epoch.steady:
        unique = [name for name in unique if epoch.kind(name) != REAL] or unique
    number = min((_repeats(epoch, name, size) for name in unique), default=0)
    if number < FEWEST:
        return None
    said = f"{number:,} of {count(size, 'row')} have come before with workers, and none without."
    if alone.whole:
        return _duplicates("serious", number, said, epoch, unique)
    said += " Distant parts of the data may also hold the same rows: a whole epoch would tell."
    return _duplicates("warning", number, said, epoch, unique)


def _doubled_by_look(epoch: Epoch, workers: list[Epoch], same: list[str]) -> Finding | None:
    """With nothing to compare with: batches that are equal in turn, but for floats that were drawn."""
    others = [n for n, values in workers[0].fields.items() if n not in same and telling(values)]
    reals = {name for name in epoch.fields if epoch.kind(name) == REAL}
    if not same or (others and (set(others) - reals or not set(same) - reals)):
        return None
    said = (
        f"Each batch comes {len(workers)} times in a row, as it does from workers that don't shard."
    )
    # Data may hold each row twice, but hardly each batch.
    sure = not others and epoch.batches[0].size > 1
    number = epoch.rows - workers[0].rows
    return _duplicates("serious" if sure else "warning", number, said + _UNSURE, epoch, same)


def _duplicates(
    severity: Severity, number: int, said: str, epoch: Epoch, names: list[str]
) -> Finding:
    return Finding(
        "worker-duplicates", severity, number, said, _SHARD, examples=_again(epoch, names)
    )


def _same_values(
    epoch: Epoch, workers: list[Epoch], same: list[str], alone: Alone
) -> Iterator[Finding]:
    """Numbers that are equal from worker to worker in rows that are not, from a generator unseen."""
    drawn = [n for n in same if epoch.kind(n) in (REAL, WHOLE) and names_rows(workers[0].fields[n])]
    if drawn and alone is not None:
        single = alone().epochs[0]
        size = min(epoch.rows, single.rows)
        drawn = [
            name
            for name in drawn
            if name in single.fields
            and distinct(epoch.fields[name][:size]) < 0.75 * distinct(single.fields[name][:size])
        ]
    if drawn:
        yield Finding(
            "random-across-workers",
            "warning" if alone is None else "serious",
            len(workers),
            f"{len(workers)} workers give the same values of {listing(drawn)}, in rows that differ."
            + _UNSURE * (alone is None),
            _OWN,
            column=drawn[0],
            examples=_again(epoch, drawn),
        )


def _again(epoch: Epoch, names: list[str]) -> tuple[Example, ...]:
    """Batches whose first row has been seen before, going by the field with the most values."""
    if not names:
        return ()
    name = max(names, key=lambda name: distinct(epoch.fields[name]))
    if not names_rows(in_step(epoch)[0].fields[name][: epoch.rows // len(epoch.workers)]):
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
