"""The guarantees that can be checked on any pipeline, knowing nothing of its data."""

import warnings
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from packhorse.dataset import Dataset
from packhorse.errors import PackhorseWarning
from packhorse.run.loader import Loader
from packhorse.streaming import Stream
from packhorse.testing.values import expect, summary

_MOST_RESUMES = 12


def check_pipeline(
    batches: Dataset | Stream,
    *,
    world_sizes: Iterable[int] = (2, 3),
    accumulate: int = 1,
    **options: Any,
) -> None:
    """Check that a pipeline repeats, is level on any ranks, knows its length, and resumes.

    It runs many epochs and keeps them in memory, so give it a small part of the data. ``options``
    go to the loaders that are compared with the reference, a plain one on a single rank.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PackhorseWarning)  # Epochs are replayed on purpose.
        reference = ranks(batches, 1)
        epochs = [run(reference), run(reference)]
        with ranks(batches, 1, **options)[0] as again:
            for epoch in epochs:
                expect(_same(run([again]), epoch), "Same batches: two runs gave different batches.")
            expect(again.epoch == 2, f"Epochs: after two loops, the epoch is {again.epoch}.")
        for world_size in (1, *world_sizes):
            lanes = ranks(batches, world_size)[0]._schedule.lanes
            if isinstance(batches, Dataset) and lanes == reference[0]._schedule.lanes:
                _check_world(batches, epochs[0], world_size, accumulate, options)
            else:
                _check_lanes(batches, epochs[0], world_size, accumulate, options)


def ranks(
    batches: Dataset | Stream, world_size: int, state: Any = None, **options: Any
) -> list[Loader]:
    """One loader for each rank."""
    options = {"tensors": "numpy", "epoch": 0, "workers": 0, **options}
    loaders = [Loader(batches, rank=r, world_size=world_size, **options) for r in range(world_size)]
    for loader in loaders if state is not None else ():
        loader.load_state_dict(state)
    return loaders


def run(loaders: Sequence[Loader]) -> list[Any]:
    """The rest of an epoch on all ranks, in the order in which it was dealt."""
    given = [list(loader) for loader in loaders]
    counts = list(map(len, given))
    expect(len(set(counts)) == 1, f"Any world size: the ranks took {counts} steps.")
    return list(chain.from_iterable(zip(*given, strict=True)))


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(summary, first)) == list(map(summary, second))


def _rows(batches: Iterable[Any]) -> list[int]:
    return [row for batch in batches for row in batch.rows.tolist()]


def _check_world(
    batches: Dataset, alone: list[Any], world_size: int, accumulate: int, options: dict[str, Any]
) -> None:
    where = f"on {world_size} ranks with accumulate={accumulate}"
    loaders = ranks(batches, world_size, accumulate=accumulate)
    length, states = len(loaders[0]), [loaders[0].state_dict()]
    dealt: list[Any] = []
    for step, given in enumerate(zip(*loaders, strict=True)):
        dealt += given
        now = [loader.state_dict() for loader in loaders]
        expect(now.count(now[0]) == world_size, f"Exact resume: the states differ {where}.")
        expect(
            all(batch.step == step for batch in given), f"Step {step} has another number {where}."
        )
        states.append(now[0])
    steps = len(states) - 1
    expect(length == steps, f"Exact length: len is {length}, but there were {steps} steps {where}.")
    expect(steps % accumulate == 0, f"Any world size: the last optimiser step is short {where}.")
    _check_dealing(batches, alone, dealt, world_size * accumulate, where)

    # The end of the epoch is where levelling makes a resume hard, so none of it is passed over.
    early = range(0, steps, max(1, steps // _MOST_RESUMES))
    following = run(loaders)
    for step in sorted({*early, *range(max(0, steps - 2 * accumulate - 1), steps)}):
        rest, at = dealt[step * world_size :], f"at step {step} {where}"
        resumed = ranks(batches, world_size, states[step], accumulate=accumulate)
        expect(len(resumed[0]) == steps, f"Exact length: len changes with a resume {at}.")
        expect(
            _same([each[step] for each in resumed], rest[:world_size]),
            f"loader[step] differs {at}.",
        )
        expect(_same(run(resumed), rest), f"Exact resume: the batches differ after a resume {at}.")
        for loader in resumed:
            loader.set_epoch(0)
            loader.seek(step)
        expect(resumed[0].state_dict() == states[step], f"seek() and iterating disagree {at}.")
        if not batches._pipeline.drop_last:
            moved = run(ranks(batches, world_size % 3 + 1, states[step]))
            expect(_rows(moved) == _rows(rest), f"Exact resume: rows differ on other ranks {at}.")
    if steps and following:
        middle = steps // 2
        expected = (dealt[middle * world_size :] + following)[world_size - 1 :: world_size]
        with ranks(batches, world_size, states[middle], accumulate=accumulate, **options)[
            -1
        ] as last:
            expect(_same(list(last.take(len(expected))), expected), f"take() goes astray {where}.")


def _check_lanes(
    batches: Dataset | Stream,
    alone: list[Any],
    world_size: int,
    accumulate: int,
    options: dict[str, Any],
) -> None:
    """The same for a stream, or where the world size decides the lanes. Ranks' states may differ."""
    where = f"on {world_size} ranks with accumulate={accumulate}"
    loaders = ranks(batches, world_size, accumulate=accumulate)
    states = [loaders[0].state_dict()]
    dealt: list[Any] = []
    for step, given in enumerate(zip(*loaders, strict=True)):
        dealt += given
        states.append(loaders[step % world_size].state_dict())
        expect(
            all(batch.step == step for batch in given), f"Step {step} has another number {where}."
        )
    steps, pipeline = len(states) - 1, batches._pipeline
    expect(steps % accumulate == 0, f"Any world size: the last optimiser step is short {where}.")
    expect(all(each.epoch == 1 for each in loaders), f"Epochs: a rank has not moved on {where}.")
    one_lane = loaders[0]._schedule.lanes == 1
    # Each lane has windows of its own, and a mixture's lanes end by themselves.
    comparable = one_lane or (
        pipeline.windows is None and getattr(alone[0], "sources", None) is None
    )
    if comparable and not pipeline.drop_last:
        order: Any = list if one_lane else sorted
        expect(
            order(_rows(dealt)) == order(_rows(alone)), f"Exactly once: the rows differ {where}."
        )
    early = range(0, steps, max(1, steps // _MOST_RESUMES))
    for step in sorted({*early, *range(max(0, steps - 2 * accumulate - 1), steps)}):
        rest, at = dealt[step * world_size :], f"at step {step} {where}"
        resumed = ranks(batches, world_size, states[step], accumulate=accumulate)
        expect(_same(run(resumed), rest), f"Exact resume: the batches differ after a resume {at}.")
        if not pipeline.drop_last:
            moved = run(ranks(batches, world_size % 3 + 1, states[step]))
            expect(_rows(moved) == _rows(rest), f"Exact resume: rows differ on other ranks {at}.")
    expected = (dealt + run(loaders))[world_size - 1 :: world_size]
    with ranks(batches, world_size, accumulate=accumulate, **options)[-1] as last:
        expect(_same(list(last.take(len(expected))), expected), f"take() goes astray {where}.")


def _check_dealing(
    batches: Dataset, alone: list[Any], dealt: list[Any], group: int, where: str
) -> None:
    if batches._pipeline.drop_last:
        kept = alone[: len(alone) - len(alone) % group]
        expect(_same(dealt, kept), f"drop_last must drop just the incomplete group {where}.")
        return
    expect(_rows(dealt) == _rows(alone), f"Exactly once: the rows or their order differ {where}.")
    expect(len(dealt) == -(-len(alone) // group) * group, f"Too many batches {where}.")
    untouched = max(0, len(alone) // group - 1) * group
    expect(_same(dealt[:untouched], alone[:untouched]), f"Any world size: batches differ {where}.")
    expect(_ends(alone) <= _ends(dealt), f"Any world size: batches were merged {where}.")
    expect(all(b.filler == (len(b.rows) == 0) for b in dealt), f"A filler is not flagged {where}.")
    if any(batch.filler for batch in dealt):
        size = batches._pipeline.size or 1
        units = batches._pipeline.first_epoch.units
        expect(
            units < len(dealt),
            f"A filler was given {where}, with {units} units in batches of {size}.",
        )


def _ends(batches: list[Any]) -> set[int]:
    ends, total = set(), 0
    for batch in batches:
        total += len(batch.rows)
        ends.add(total)
    return ends
