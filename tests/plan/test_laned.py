from collections import Counter

import numpy as np
import pytest

from packhorse.plan import laned
from packhorse.plan.batchers import Packer
from packhorse.plan.laned import BlockRuns, LanedEpoch

LENGTHS = np.arange(3000) ** 2 % 41


def epoch(lengths_of=LENGTHS.__getitem__, method="ffd"):
    order = BlockRuns(seed=1, bounds=np.arange(0, 3001, 50), open_blocks=4, lanes=3, size=2)
    return LanedEpoch(
        0, 3000, order, Packer(length=16, method=method, overflow="split"), lengths_of
    )


@pytest.mark.parametrize("method", ["ffd", "greedy"])
def test_the_plan_does_not_depend_on_how_much_is_worked_on_at_once(monkeypatch, method):
    def spans():
        plans = [plan for _, plan, _, _ in epoch(method=method).plans(0, 0)]
        return [np.concatenate([p.rows, p.draws, p.starts, p.lengths, p.bounds]) for p in plans]

    usual = spans()
    monkeypatch.setattr(laned, "_AT_ONCE", 1)
    assert all(np.array_equal(*both) for both in zip(usual, spans(), strict=True))


def test_the_first_window_is_not_packed_again_after_counting():
    asked = Counter()

    def lengths_of(rows):
        asked["rows"] += len(rows)
        return LENGTHS[rows]

    counted = epoch(lengths_of)
    units, before = counted.units, asked["rows"]
    plans = counted.plans(0, 0)
    first = next(plans)[1]
    assert asked["rows"] == before
    assert len(first) + sum(len(plan) for _, plan, _, _ in plans) == units
