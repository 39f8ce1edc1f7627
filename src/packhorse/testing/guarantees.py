"""The guarantees that can be checked on any pipeline, knowing nothing of its data."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from packhorse.api.dataset import Dataset, Stream
from packhorse.errors import PackhorseWarning
from packhorse.loader.loader import Loader
from packhorse.testing.values import comparable, expect

_MOST_RESUMES = 12


def check_pipeline(
    batches: Dataset | Stream,
    *,
    world_sizes: Iterable[int] = (2, 3),
    accumulate: int = 1,
    **options: Any,
) -> None:
    """Check that a pipeline repeats, gives all ranks as many steps, knows its length, and resumes.

    `len`, `seek` and `loader[step]` must agree with looping. It runs many epochs and keeps them in
    memory, so give it a small part of the data.

    Args:
        batches: The pipeline.
        world_sizes: The numbers of ranks to try, beside 1.
        accumulate: The number of batches to an optimiser step.
        **options: A Loader's options, such as `workers=2`. Loaders that have them are compared with
            a plain, inline one.

    Raises:
        ContractError: If a guarantee does not hold.

    Example:
        >>> import packhorse as ph
        >>> check_pipeline(ph.from_dict({"x": range(6)}).shuffle(seed=0).batch(2))
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PackhorseWarning)  # Epochs are replayed on purpose.
        reference = make_loaders(batches, 1)
        epochs = [run_epoch(reference), run_epoch(reference)]
        with make_loaders(batches, 1, **options)[0] as again:
            for epoch in epochs:
                expect(
                    same_batches(run_epoch([again]), epoch),
                    "Same batches: two runs gave different batches.",
                )
            expect(again.epoch == 2, f"Epochs: after two loops, the epoch is {again.epoch}.")
        for world_size in (1, *world_sizes):
            ranks = _Ranks(batches, world_size, accumulate, options)
            lanes = ranks.loaders()[0]._schedule.lanes
            level = isinstance(batches, Dataset) and lanes == reference[0]._schedule.lanes
            (_check_level if level else _check_lanes)(ranks, epochs[0])


def make_loaders(
    batches: Dataset | Stream, world_size: int, state: Any = None, **options: Any
) -> list[Loader]:
    """Make one loader for each rank, and load a state into them if one is given."""
    options = {"tensors": "numpy", "epoch": 0, "workers": 0, **options}
    loaders = [Loader(batches, rank=r, world_size=world_size, **options) for r in range(world_size)]
    for loader in loaders if state is not None else ():
        loader.load_state_dict(state)
    return loaders


def run_epoch(loaders: Sequence[Loader]) -> list[Any]:
    """Return the rest of an epoch's batches on all ranks, in the order in which they were dealt."""
    given = [list(loader) for loader in loaders]
    counts = list(map(len, given))
    expect(len(set(counts)) == 1, f"Any world size: the ranks took {counts} steps.")
    return list(chain.from_iterable(zip(*given, strict=True)))


def same_batches(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Return whether two runs of batches are equal, one by one."""
    return list(map(comparable, first)) == list(map(comparable, second))


def rows_in(batches: Iterable[Any]) -> list[int]:
    """Return the numbers of the rows in some batches, in their order."""
    return [row for batch in batches for row in batch.rows.tolist()]


@dataclass(frozen=True)
class _Ranks:
    """A pipeline on some ranks. ``options`` are those of the loaders under test."""

    batches: Any
    size: int
    accumulate: int
    options: dict[str, Any]

    def __str__(self) -> str:
        return f"on {self.size} ranks with accumulate={self.accumulate}"

    def loaders(self, state: Any = None, **options: Any) -> list[Loader]:
        return make_loaders(self.batches, self.size, state, accumulate=self.accumulate, **options)

    def epoch(self, loaders: list[Loader]) -> tuple[list[Any], list[list[Any]]]:
        """Run an epoch. Return its batches, and all ranks' states before each step and at the end."""
        dealt: list[Any] = []
        states = [[loader.state_dict() for loader in loaders]]
        for step, given in enumerate(zip_longest(*loaders)):
            ended = any(batch is None for batch in given)
            expect(not ended, f"Any world size: only some ranks took step {step} {self}.")
            numbered = all(batch.step == step for batch in given)
            expect(numbered, f"Step {step} has another number {self}.")
            dealt += given
            states.append([loader.state_dict() for loader in loaders])
        short = (len(states) - 1) % self.accumulate
        expect(not short, f"Any world size: the last optimiser step is short {self}.")
        expect(all(each.epoch == 1 for each in loaders), f"Epochs: a rank has not moved on {self}.")
        return dealt, states

    def stops(self, steps: int) -> list[int]:
        """Choose the steps to resume at. Levelling makes the last ones hard, so all those are in."""
        early = range(0, steps, max(1, steps // _MOST_RESUMES))
        return sorted({*early, *range(max(0, steps - 2 * self.accumulate - 1), steps)})

    def check_rest(self, resumed: list[Loader], state: Any, rest: list[Any], at: str) -> None:
        """Check that resumed loaders give the rest, and that other ranks with their state do too."""
        expect(
            same_batches(run_epoch(resumed), rest),
            f"Exact resume: the batches differ after a resume {at}.",
        )
        if not self.batches._pipeline.drop_last:
            moved = run_epoch(make_loaders(self.batches, self.size % 3 + 1, state))
            expect(
                rows_in(moved) == rows_in(rest), f"Exact resume: rows differ on other ranks {at}."
            )

    def check_take(self, state: Any, dealt: list[Any]) -> None:
        """Check that the last rank goes on from a state into the next epoch."""
        expected = dealt[self.size - 1 :: self.size]
        with self.loaders(state, **self.options)[-1] as last:
            expect(
                same_batches(list(last.take(len(expected))), expected),
                f"take() goes astray {self}.",
            )


def _check_level(ranks: _Ranks, alone: list[Any]) -> None:
    """Check a Dataset that has the lanes, and so the order, that it has on a single rank."""
    loaders = ranks.loaders()
    length = len(loaders[0])
    dealt, states = ranks.epoch(loaders)
    equal = all(each.count(each[0]) == ranks.size for each in states)
    expect(equal, f"Exact resume: the states differ {ranks}.")
    steps = len(states) - 1
    expect(length == steps, f"Exact length: len is {length}, but there were {steps} steps {ranks}.")
    _check_dealing(ranks.batches, alone, dealt, ranks.size * ranks.accumulate, str(ranks))

    following = run_epoch(loaders)
    for step in ranks.stops(steps):
        state, rest, at = states[step][0], dealt[step * ranks.size :], f"at step {step} {ranks}"
        resumed = ranks.loaders(state)
        expect(len(resumed[0]) == steps, f"Exact length: len changes with a resume {at}.")
        indexed = [each[step] for each in resumed]
        expect(same_batches(indexed, rest[: ranks.size]), f"loader[step] differs {at}.")
        ranks.check_rest(resumed, state, rest, at)
        for loader in resumed:
            loader.set_epoch(0)
            loader.seek(step)
        expect(resumed[0].state_dict() == state, f"seek() and iterating disagree {at}.")
    if steps and following:
        ranks.check_take(states[steps // 2][0], dealt[steps // 2 * ranks.size :] + following)


def _check_lanes(ranks: _Ranks, alone: list[Any]) -> None:
    """Check a stream, or a Dataset whose lanes the world size decides. Ranks' states may differ."""
    loaders, pipeline = ranks.loaders(), ranks.batches._pipeline
    dealt, states = ranks.epoch(loaders)
    one_lane = loaders[0]._schedule.lanes == 1
    # Each lane has windows of its own, and a mixture's lanes end by themselves.
    mixed = any(getattr(batch, "sources", None) is not None for batch in alone[:1])
    if (one_lane or (pipeline.windows is None and not mixed)) and not pipeline.drop_last:
        order: Any = list if one_lane else sorted
        same = order(rows_in(dealt)) == order(rows_in(alone))
        expect(same, f"Exactly once: the rows differ {ranks}.")
    for step in ranks.stops(len(states) - 1):
        state, rest = states[step][(step - 1) % ranks.size], dealt[step * ranks.size :]
        ranks.check_rest(ranks.loaders(state), state, rest, f"at step {step} {ranks}")
    ranks.check_take(None, dealt + run_epoch(loaders))


def _check_dealing(
    batches: Dataset, alone: list[Any], dealt: list[Any], group: int, where: str
) -> None:
    """Check that the ranks together got the batches that one rank gets, levelled at the end."""
    if batches._pipeline.drop_last:
        kept = alone[: len(alone) - len(alone) % group]
        expect(same_batches(dealt, kept), f"drop_last must drop just the incomplete group {where}.")
        return
    expect(
        rows_in(dealt) == rows_in(alone), f"Exactly once: the rows or their order differ {where}."
    )
    expect(len(dealt) == -(-len(alone) // group) * group, f"Too many batches {where}.")
    untouched = max(0, len(alone) // group - 1) * group
    expect(
        same_batches(dealt[:untouched], alone[:untouched]),
        f"Any world size: batches differ {where}.",
    )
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
    return set(np.cumsum([len(batch.rows) for batch in batches]).tolist())
