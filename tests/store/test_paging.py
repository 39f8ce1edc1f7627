"""Stores that the page cache can't hold."""

import mmap
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import loader

import packhorse as ph
from packhorse.store import paging
from packhorse.util import libc_internals, machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux is told of pages")


@pytest.fixture
def asked(monkeypatch):
    """The memory that the kernel is asked for, on a machine with none to spare."""
    found, real = [], libc_internals._libc()

    def madvise(address, size, advice):
        found.append((address, size, real.madvise(address, size, advice)))

    monkeypatch.setattr(machine, "free_memory", lambda: 0)
    monkeypatch.setattr(libc_internals, "_libc", lambda: SimpleNamespace(madvise=madvise))
    monkeypatch.setattr(paging, "_NEAR_BYTES", 20_000)
    yield found
    paging.needs_prefetch.cache_clear()


@pytest.fixture
def docs(tmp_path):
    """Every id is its place in the store."""
    return ph.from_tokens(np.arange(500_000), np.arange(0, 500_001, 100)).save(tmp_path / "store")


@pytest.mark.parametrize(
    "shape",
    [
        lambda docs: docs.pack(200),
        lambda docs: docs.windows(300),
        lambda docs: docs.select(range(0, 5000, 2)).windows(300),
        lambda docs: docs,
    ],
    ids=["packs", "windows", "windows of a subset", "rows"],
)
def test_just_the_pages_of_a_batch_are_asked_for(docs, asked, shape):
    batches = loader(shape(docs.shuffle(seed=0)).batch(8))
    asked.clear()
    ids, values = (
        batches[0]["input_ids"],
        docs._pipeline.source.sequences("input_ids").contiguous.values,
    )
    needed = set(((values.ctypes.data + ids.ravel() * values.itemsize) // mmap.PAGESIZE).tolist())
    pages = {
        at // mmap.PAGESIZE for a, size, _ in asked for at in range(a, a + size, mmap.PAGESIZE)
    }
    assert needed <= pages
    assert len(pages) <= len(needed) + 8  # A window has one more token, for its targets.
    assert {status for *_, status in asked} == {0}


def test_texts_vectors_and_nested_columns_are_asked_for_too(tmp_path, asked):
    rows = range(5000)
    columns = {
        "text": [f"{n:040}" for n in rows],
        "vector": np.arange(80_000.0).reshape(-1, 16),
        "words": [[f"{n:030}", "b"] for n in rows],
    }
    data = ph.from_dict(columns).save(tmp_path / "store")
    for name, values in columns.items():
        asked.clear()
        found = data.select_columns(name)[[4000, 7]][name]
        assert np.array_equal(found, [values[4000], values[7]])
        assert [0 < size < 2 * mmap.PAGESIZE for _, size, _ in asked] == [True, True]


def test_reads_in_order_and_small_stores_are_left_to_the_kernel(docs, asked, monkeypatch):
    assert len(loader(docs.batch(8))[3].rows) == 8
    monkeypatch.setattr(machine, "free_memory", lambda: 2**50)
    paging.needs_prefetch.cache_clear()
    assert len(loader(docs.shuffle(seed=0).batch(8))[3].rows) == 8
    assert asked == []
