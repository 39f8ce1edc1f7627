"""The length of a large epoch, which is counted without its plans, among ranks, and once."""

import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import documents, loader, same_batches
from hypothesis import given, settings
from hypothesis import strategies as st

import packhorse as ph
from packhorse.loader import unit_counts
from packhorse.loader.streams import budget_length
from packhorse.plan.batchers import Packer
from packhorse.plan.epoch import Epoch
from packhorse.plan.laned import BlockRuns, LanedEpoch
from packhorse.plan.pack_counts import count_packs
from packhorse.sources import memory
from packhorse.testing import reference
from packhorse.util import progress

LENGTHS = np.arange(600) ** 2 % 23
PACKS = documents(LENGTHS).shuffle().pack(16, window=50).batch(2)


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 9) | st.integers(0, 90), max_size=60),
    st.sampled_from([4, 12, 40, 4000]),
    st.sampled_from([1, 4]),
    st.sampled_from(["split", "truncate", "drop"]),
)
def test_the_count_is_that_of_first_fit_decreasing(lengths, capacity, align, rule):
    pieces = (piece for n in lengths for piece in reference.pieces([0] * n, capacity, rule))
    rooms = []
    for size in sorted((len(piece) + -len(piece) % align for piece in pieces), reverse=True):
        at = next((at for at, room in enumerate(rooms) if room >= size), len(rooms))
        rooms[at : at + 1] = [[*rooms, capacity][at] - size]
    packer = Packer(length=capacity, method="ffd", overflow=rule, align=align)
    twice, bounds = np.array(lengths * 2, np.int64), np.arange(3) * len(lengths)
    assert count_packs(packer, twice, bounds) == 2 * len(rooms)


@pytest.mark.parametrize("method", ["ffd", "greedy"])
def test_a_window_of_lanes_has_the_count_of_its_plan(method):
    order = BlockRuns(seed=1, bounds=np.arange(0, 601, 20), open_blocks=4, lanes=3, size=2)
    packer = Packer(length=8, method=method, overflow="split")
    epoch = LanedEpoch(0, 600, order, packer, LENGTHS.__getitem__)
    planned = [len(plan) for _, plan, _, _ in epoch.plans(0, 0)]
    assert list(map(epoch.count_window, range(epoch.windows))) == planned != planned[:1]


@pytest.fixture
def counted(monkeypatch, tmp_path):
    """Has small data count as large, and gives how often each window but the first is counted."""
    windows, count_window = Counter(), Epoch.count_window

    def noting(epoch, window):
        windows.update([window] * bool(window))
        return count_window(epoch, window)

    monkeypatch.setenv("PACKHORSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(unit_counts, "_MANY_ROWS", 100)
    monkeypatch.setattr(unit_counts, "_RUN_ROWS", 100)
    monkeypatch.setattr(Epoch, "count_window", noting)
    return windows


SHAPES = {
    "ffd": lambda docs: docs.shuffle().pack(16, window=50, align=2).batch(2),
    "balanced": lambda docs: docs.shuffle().pack(16, window=50, method="balanced").batch(2),
    "sampled": lambda docs: docs.sample(weights=LENGTHS + 1.0).pack(16, window=50).batch(2),
    "subset": lambda docs: docs.shuffle().skip(7).map(dict).pack(32, window=50).batch(2),
    "buckets": lambda docs: docs.shuffle().bucket(max_tokens=99, window=50),
    "labelled": lambda docs: (
        ph.from_dict({"input_ids": docs["input_ids"], "labels": docs["input_ids"]})
        .shuffle()
        .pack(16, window=50, overflow="truncate")
        .batch(2)
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_the_length_is_exact_and_is_counted_once(counted, name):
    for epoch in (0, 1):
        counted.clear()
        batches = SHAPES[name](documents(LENGTHS))
        made = list(loader(batches, epoch=epoch, workers=0))
        for again in (batches, SHAPES[name](documents(LENGTHS))):
            assert len(given := loader(again, epoch=epoch)) == len(made)
            assert same_batches([given[len(made) // 2]], [made[len(made) // 2]])
            assert epoch or len(again) == len(made)
            assert counted == Counter(range(1, 12))


def test_other_lengths_under_one_fingerprint_have_their_own_count(counted, monkeypatch):
    monkeypatch.setattr(memory, "WHOLE_BYTES", 0)
    monkeypatch.setattr(memory, "digest_sample", lambda array: "alike")
    both = [
        documents(each).pack(16, window=50).batch(1) for each in ([8] * 600, [7, 9, 9, 7] * 150)
    ]
    both.append(documents([6, 9, 9, 8] * 150).pack(16, window=50).batch(1))
    assert len({each._pipeline.source.fingerprint for each in both}) == 1
    assert [len(loader(each)) for each in both] == [sum(1 for _ in loader(each)) for each in both]
    assert len(set(map(len, both))) > 1


def test_a_damaged_count_is_made_again_and_small_data_leaves_no_file(counted, tmp_path):
    assert len(loader(documents(LENGTHS[:99]).pack(16, window=50).batch(2)))
    assert not (tmp_path / "cache").exists()
    steps = len(loader(PACKS))
    (file,) = (tmp_path / "cache").glob("*/*")
    file.write_text("1" + file.read_text())
    assert len(loader(PACKS)) == steps


def test_slow_counting_shows_its_progress(counted, monkeypatch, capsys):
    monkeypatch.setenv("PACKHORSE_PROGRESS", "1")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    len(loader(PACKS))
    assert "Counting the steps of data in memory: 17%" in capsys.readouterr().err


@pytest.fixture
def store(counted, monkeypatch):
    """The key-value store of ranks that each have a cache of their own, which stays empty."""
    shared = pytest.importorskip("torch.distributed").HashStore()
    monkeypatch.setattr(unit_counts, "group_store", lambda world_size: shared)
    monkeypatch.setattr(unit_counts, "cached_answer", lambda key, find: find())
    return shared


def length_on(rank):
    return len(loader(PACKS, rank=rank, world_size=3))


def steps_made():
    return sum(1 for _ in loader(PACKS, rank=0, world_size=3))


@pytest.mark.slow
def test_ranks_share_the_windows(store, counted, monkeypatch):
    together, claims = threading.Barrier(2, timeout=30), unit_counts._Ledger._claims

    def one_each_at_least(ledger):
        mine = claims(ledger)
        first = next(mine)
        together.wait()
        yield from (first, *mine)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(unit_counts._Ledger, "_claims", one_each_at_least)
        epochs = [loader(PACKS, rank=rank, world_size=3)._schedule._epoch(0) for rank in (0, 1)]
        first, second = pool.map(lambda epoch: epoch.counter(epoch).tolist(), epochs)
    assert first == second == [len(plan) for _, plan, _, _ in epochs[0].plans(0, 0)]
    assert length_on(2) == steps_made()  # It comes late, and finds all done.
    assert counted == Counter(range(1, 12))


@pytest.mark.slow
def test_a_rank_needs_no_other_and_no_store(store, monkeypatch):
    monkeypatch.setattr(unit_counts, "_PATIENCE_SECONDS", 0.01)
    with monkeypatch.context() as patch:  # A rank dies with windows that it has claimed.
        count = Epoch.count_window
        patch.setattr(Epoch, "count_window", lambda epoch, at: count(epoch, at) // (at < 4))
        with pytest.raises(ZeroDivisionError):
            length_on(0)
    key = f"packhorse/units/{unit_counts.key_of(PACKS._pipeline, 0)}"
    assert store.add(f"{key}/claimed", 0) > store.add(f"{key}/done", 0) > 0
    assert length_on(1) == steps_made()

    class Gone:
        def add(self, *_):
            raise RuntimeError("Connection reset")

    monkeypatch.setattr(unit_counts, "group_store", lambda world_size: Gone())
    assert length_on(2) == steps_made()


def budget(lengths=LENGTHS, weight=3, stop=40_000):
    sources = {"a": documents(lengths + 1).shuffle(), "b": documents(LENGTHS[:99] + 2)}
    return ph.mix(sources, {"a": weight, "b": 1}, by="tokens", stop=stop)


BUDGETS = {
    "packs": lambda mixture: mixture.pack(256, window=50).batch(7),
    "dropped": lambda mixture: mixture.pack(256, window=50).batch(7, drop_last=True),
    "buckets": lambda mixture: mixture.bucket(max_tokens=2000, window=50),
}


@pytest.fixture
def walks(counted, monkeypatch):
    """Has small budgets count as large, and gives the cursors from which they are planned."""
    origins, walk = [], budget_length._walk
    monkeypatch.setattr(budget_length, "_walk", lambda *a: origins.append(a[1]) or walk(*a))
    return origins


@pytest.mark.parametrize("name", BUDGETS)
def test_a_budget_is_counted_once_for_all_ranks_and_resumes(walks, name):
    first = loader(BUDGETS[name](budget()))
    assert len(first) == sum(1 for _ in loader(BUDGETS[name](budget())))
    list(first.take(len(first) - 7))
    for place in ({}, {"rank": 1, "world_size": 3}):
        fresh, later = (loader(BUDGETS[name](budget()), **place) for _ in range(2))
        assert len(fresh) == sum(1 for _ in fresh)
        later.load_state_dict(first.state_dict())
        assert len(later) - later.step == sum(1 for _ in later)
    assert len(walks) == 1


def test_a_budget_of_other_data_or_after_a_change_has_its_own_count(walks, monkeypatch):
    monkeypatch.setattr(memory, "WHOLE_BYTES", 0)
    monkeypatch.setattr(memory, "digest_sample", lambda array: "alike")
    mixtures = budget(), budget(LENGTHS[::-1]), budget(weight=1), budget(stop=30_000)
    for done, mixture in enumerate(mixtures, 1):
        given = loader(BUDGETS["packs"](mixture))
        assert (len(given), len(walks)) == (sum(1 for _ in given), done)
    first, changed = (loader(BUDGETS["packs"](budget(weight=weight))) for weight in (3, 1))
    list(first.take(9))
    changed.load_state_dict(first.state_dict(), allow=["weights"])
    assert len(changed) - changed.step == sum(1 for _ in changed)
    assert len(walks) > len(mixtures)


def test_counting_a_budget_shows_its_progress(walks, monkeypatch, capsys):
    monkeypatch.setenv("PACKHORSE_PROGRESS", "1")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    len(loader(BUDGETS["packs"](budget())))
    assert re.search(r"Counting the steps of .*: [23]\d%", capsys.readouterr().err)
