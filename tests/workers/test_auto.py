import os
import threading
import time

import pytest
from helpers import loader, numbers, rows_in, workers_of

from packhorse.util import machine
from packhorse.workers.tuner import Tuner


def run_until(source, settled):
    given = []
    for batch in source.take(20_000):
        given.append(batch)
        if settled(source.stats()):
            return given
    raise AssertionError(source.stats())


def test_slow_code_starts_inline_and_moves_to_processes_with_no_batch_lost(route):
    batches = numbers(50).map(lambda row: time.sleep(0.005) or row).shuffle().batch(2)
    source = loader(batches)
    next(source.take(1))
    assert (source.stats().executor, workers_of()) == ("inline", [])
    given = run_until(source, lambda stats: stats.executor == "processes") + list(source.take(30))
    source.close()
    reference = loader(numbers(50).shuffle().batch(2))
    assert rows_in(given) == rows_in(reference.take(len(given) + 1))[1:]


def test_code_that_can_not_be_sent_stays_and_stats_say_why(monkeypatch):
    monkeypatch.setenv("PACKHORSE_PORTABLE_WORKERS", "1")
    lock = threading.Lock()
    source = loader(numbers(50).map(lambda row: time.sleep(0.01) or {"y": lock.locked()}).batch(1))
    run_until(source, lambda stats: "can't be sent" in stats.reason)
    assert "cannot pickle" in str(source.stats())


def test_code_that_would_differ_in_a_process_is_not_moved(route):
    counts = iter(range(10**6))
    source = loader(numbers(50).map(lambda row: time.sleep(0.01) or {"y": next(counts)}).batch(1))
    given = run_until(source, lambda stats: "a state of its own" in stats.reason)
    assert [batch["y"][0] for batch in given] == list(range(len(given)))
    assert workers_of() == []


def test_loops_of_one_batch_start_no_process():
    source = loader(numbers(50).map(lambda row: time.sleep(0.01) or row).batch(1))
    for _ in range(20):
        list(source.take(1))
    assert (source.stats().executor, workers_of()) == ("inline", [])


@pytest.mark.parametrize(
    ("cost", "busy", "step", "size", "cores", "workers"),
    [
        (0.0005, 0.0005, 0, 100, 8, 0),  # light
        (0.02, 0.02, 0, 10**8, 8, 0),  # too large to hand over
        (0.002, 0.002, 1, 100, 8, 0),  # a slow model
        (0.02, 0.02, 0, 100, 1, 0),  # one core
        (0.02, 0.02, 0, 100, 8, 8),  # computing
        (0.02, 0.02, 0.011, 100, 8, 3),  # no more than keep up
        (0.02, 0.0001, 0, 100, 1, 4),  # sleeping
    ],
)
def test_workers_are_started_only_where_they_would_win(cost, busy, step, size, cores, workers):
    tuner = Tuner()
    assert not tuner.due(30, 30, 0)  # One slow first batch is no evidence.
    assert all([tuner.due(cost, busy, step) for _ in range(3)])  # noqa: C419
    assert tuner.choose(size, cores) == workers


@pytest.mark.parametrize(("wait", "lost"), [(0.01, 0), (0.03, 1)])
def test_workers_that_turn_out_slower_are_given_up(wait, lost):
    tuner = Tuner()
    for _ in range(3):
        tuner.due(0.02, 0.02, 0)
    tuner.choose(100, 2)
    assert sum(tuner.lost(wait, 0, 2) for _ in range(1000)) == lost


@pytest.mark.parametrize(
    ("allowed", "files", "variables", "cores"),
    [
        (64, {"cpu.max": "max 100000"}, {}, 64),
        (6, {}, {}, 6),
        (64, {"cpu.max": "400000 100000"}, {}, 4),
        (64, {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, {}, 3),
        (64, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, {}, 64),
        (64, {}, {"LOCAL_WORLD_SIZE": "8"}, 8),
        (64, {"cpu.max": "400000 100000"}, {"LOCAL_WORLD_SIZE": "8"}, 1),
        (64, {}, {"LOCAL_RANK": "1", "WORLD_SIZE": "4"}, 16),
        (8, {}, {"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, 8),
    ],
)
def test_a_rank_takes_only_its_share_of_the_cores(
    tmp_path, monkeypatch, allowed, files, variables, cores
):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert machine.cores() == cores
