import gc
import os
import pickle
import random
import shutil
import sqlite3
import threading
import time
import tracemalloc
import weakref
from collections import Counter

import nibabel
import numpy as np
import pytest
from helpers import loader, rows_in, same_batches
from hypothesis import given, settings
from hypothesis import strategies as st
from scan_files import made, pairs, voxels

import packhorse as ph
from packhorse.scans.raw import RawVoxels
from packhorse.util import buffer_pool


def flat(batches):
    return [row for rows in rows_in(batches) for row in rows]


@settings(max_examples=120)
@given(
    st.lists(st.integers(1, 25), min_size=1, max_size=25),
    st.integers(1, 9),
    st.integers(1, 5),
    st.integers(1, 5),
)
def test_every_slice_once_and_every_scan_decoded_once_over_all_ranks(depths, size, width, world):
    scans, calls = made(depths)
    batches = scans.slices().shuffle(seed=size, open_blocks=width).batch(size)
    rows = []
    for rank in range(world):
        each = loader(batches, rank=rank, world_size=world, workers=0)
        rows += flat(each)
        assert each.stats().decodes_per_volume == 1
    assert sorted(rows) == list(range(sum(depths)))
    assert len(depths) <= len(calls) < len(depths) + world


def logged(tmp_path, scans=9, plane=(64, 64)):
    def load(number):
        with open(tmp_path / "log", "a") as file:
            print(number, file=file)
        return voxels(number, (*plane, 8), np.int32)

    return ph.volumes(range(scans), load=load, shapes=(*plane, 8))


def noise(row, rng):
    return {"image": row["image"] + rng.random() + random.random()}


def test_processes_decode_each_scan_once_and_give_the_same_batches(tmp_path, route):
    slices = logged(tmp_path).map(noise, random=True).slices().map(noise, random=True)
    batches = slices.shuffle(open_blocks=3).batch(5)
    wanted = list(loader(batches, workers=0).take(30))
    (tmp_path / "log").unlink()
    gc.collect()
    with loader(batches, workers=2) as workers:
        assert same_batches([*workers, *workers], wanted)
        stats = workers.stats()
    assert Counter((tmp_path / "log").read_text().split()) == dict.fromkeys("012345678", 2)
    assert (stats.executor, stats.decodes, stats.decodes_per_volume) == ("processes", 18, 1)
    assert stats.peak_bytes <= (3 + 2 + 1 + 1) * 64 * 64 * 8 * 4


@pytest.mark.parametrize("options", [{"workers": 0}, {}, {"workers": 3}, {"executor": "processes"}])
def test_the_guarantees_hold(tmp_path, options):
    scans, _ = pairs(tmp_path)
    if "executor" in options:
        batches = scans.slices(1, size=8).shuffle(open_blocks=2).batch(3)
        assert same_batches(loader(batches, workers=2, **options), loader(batches))
        return
    patches = scans.patches(2, count=3, foreground=0.5).shuffle(1, open_blocks=2)
    for batches in (
        scans.slices().shuffle(open_blocks=2).batch(3),
        scans.slices().batch(4),
        patches,
    ):
        ph.testing.check_pipeline(batches, world_sizes=[3], **options)


@pytest.mark.parametrize(("workers", "options"), [(0, {}), (2, {}), (4, {"open_bytes": 5000})])
def test_no_more_scans_are_in_memory_than_promised(tmp_path, monkeypatch, workers, options):
    decode, alive, most = RawVoxels.__call__, set(), [0]

    def watched(raw):
        array = np.array(decode(raw))
        alive.add(key := object())
        weakref.finalize(array, alive.discard, key)
        most[0] = max(most[0], len(alive))
        return array

    monkeypatch.setattr(RawVoxels, "__call__", watched)
    for n in range(30):
        np.save(tmp_path / f"{n}.npy", voxels(n, (20, 5, 5)))
    slices = ph.volumes(tmp_path).slices(0).shuffle(**options or {"open_blocks": 4})
    batches = loader(slices.batch(1), workers=workers)
    volumes = [batch["volume"].item() for batch in batches]
    promised = 5 if options else 4 + workers + (workers > 0)
    assert most[0] <= promised
    assert (batches.stats().peak_bytes, len(alive)) == (promised * 1000, 0)
    assert "30 (1.00 a volume)" in str(batches.stats())
    assert min(len(set(volumes[at : at + 20])) for at in range(0, 600, 20)) >= 2
    with pytest.raises(ph.PipelineError, match="the largest scan takes 1.0 kB"):
        ph.volumes(tmp_path).shuffle(open_bytes=999).slices()


def test_scans_are_replaced_in_the_background():
    started = threading.Semaphore(0)

    def load(number):
        started.release()
        return voxels(number, (2, 2, 50))

    slices = ph.volumes(range(12), load=load, shapes=(2, 2, 50)).slices().shuffle(open_blocks=3)
    with loader(slices.batch(2), workers=2, executor="threads") as batches:
        going = iter(batches)
        next(going)
        assert all(started.acquire(timeout=30) for _ in range(3 + 3))


def test_a_resume_decodes_only_the_open_scans_and_those_to_come():
    scans, calls = made([10] * 20)
    batches = scans.slices().shuffle(open_blocks=3).batch(1)
    first = loader(batches, workers=0)
    list(first.take(120))
    resumed = loader(batches, workers=0)
    resumed.load_state_dict(first.state_dict())
    calls.clear()
    rest = list(resumed)
    assert sorted(calls) == sorted({batch["volume"].item() for batch in rest})
    assert len(calls) <= 8 + 3
    assert same_batches(rest, first.take(80))


def test_a_state_fits_moved_scans_and_no_others(tmp_path):
    (tmp_path / "a").mkdir()
    pairs(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")

    def batches(folder, **options):
        return loader(ph.volumes(f"{tmp_path}/{folder}/ct_*").slices(**options).shuffle().batch(2))

    state = batches("a").state_dict()
    batches("b").load_state_dict(state)
    with pytest.raises(ph.StateError, match="the data differs"):
        batches("b", context=1).load_state_dict(state)
    shutil.copy(tmp_path / "b/seg_0.nii", tmp_path / "b/ct_0.nii.gz")
    with pytest.raises(ph.StateError, match="the data differs"):
        batches("b").load_state_dict(state)


def test_a_state_knows_what_load_was_given():
    first, other = (loader(ph.volumes(keys, load=voxels).slices()) for keys in ([0, 1], [7, 5]))
    with pytest.raises(ph.StateError, match="the data differs"):
        other.load_state_dict(first.state_dict())


def test_rows_chosen_out_of_order_are_still_shuffled_by_scan():
    scans, calls = made([10] * 30)
    rows = np.random.default_rng(0).permutation(300)[:200]
    chosen = scans.slices().select(rows)
    assert sorted(flat(loader(chosen.shuffle(open_blocks=2).batch(4)))) == sorted(rows)
    assert sorted(calls) == list(range(30))
    jumping = loader(chosen.batch(4))
    assert flat(jumping) == rows.tolist()
    assert jumping.stats().decodes_per_volume > 1


@pytest.mark.parametrize("options", [{"workers": 0}, {}, {"workers": 2, "executor": "threads"}])
def test_a_scan_that_fails_does_so_at_its_step_or_is_skipped(options):
    def load(number):
        return voxels(number) if number != 2 else 1 / 0

    batches = ph.volumes(range(4), load=load, shapes=(6, 5, 4), ids=list("abcd")).slices()
    batches, seen = batches.map(dict).batch(3), []
    with pytest.raises(ZeroDivisionError) as error:
        seen.extend(loader(batches, **options))
    assert len(seen) == 2
    assert error.value.__notes__ == ['Scan "c": raised in load.', "While making step 2 of epoch 0."]
    skipping = loader(batches, on_error="skip", max_skipped=1, **options)
    assert flat(skipping) == [*range(8), *range(12, 16)]
    assert (skipping.stats().skipped_rows, skipping.stats().decodes) == (4, 4)


def test_a_decoder_that_dies_is_replaced_and_one_that_is_stuck_is_named(tmp_path):
    def load(number):
        if number == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        time.sleep(600 * (number == 3))
        return voxels(number)

    batches, seen = ph.volumes(range(4), load=load, shapes=(6, 5, 4)).slices().batch(4), []
    with pytest.raises(ph.WorkerError, match="Scan 3: no result after 1 s"):
        seen.extend(loader(batches, workers=1, timeout=1))
    assert flat(seen) == list(range(12))


def test_by_default_code_before_the_cut_runs_one_call_at_a_time_or_inline():
    lock, database = threading.Lock(), sqlite3.connect(":memory:")

    def alone(row):
        assert lock.acquire(blocking=False)
        time.sleep(0.002)
        lock.release()
        return row

    def drawing(row):
        return {"image": row["image"] + np.random.random()}

    def bound(row):
        return {"n": database.execute("select 1").fetchone()[0]}

    for function, executor in [(alone, "threads"), (drawing, "inline"), (bound, "inline")]:
        batches = made([3] * 9)[0].map(function).slices().shuffle().batch(2)
        auto = loader(batches)
        assert same_batches(auto, loader(batches, workers=0))
        assert auto.stats().executor == executor
    database.close()


def test_a_loader_of_slices_can_be_pickled_and_slices_can_be_repeated(tmp_path):
    slices = pairs(tmp_path)[0].slices().shuffle(open_blocks=2)
    first = loader(slices.batch(4))
    list(first.take(2))
    assert same_batches(pickle.loads(pickle.dumps(first)).take(9), first.take(9))
    assert Counter(flat(loader(slices.repeat(2).batch(4)))) == dict.fromkeys(range(25), 2)


def test_a_spare_buffer_is_given_out_again_only_when_its_last_view_has_gone():
    with buffer_pool.BufferPool().activate():
        first = buffer_pool.empty((600, 1000), np.int16)
        first[:] = 7
        view = np.ndarray((10,), np.int16, first, 64)[::-1]
        del first
        second = buffer_pool.empty((600, 1000), np.int16)
        second[:] = 8
        assert (view == 7).all()
        del view
        assert (buffer_pool.empty((550, 1000), np.int16) == 7).all()
        assert buffer_pool.empty((700, 1000), np.int16).shape == (700, 1000)


@pytest.mark.parametrize(("axis", "workers"), [(2, 0), (0, 2)])
def test_large_scans_share_buffers_within_an_epoch_and_leave_none(tmp_path, axis, workers):
    scans = [np.add.outer(np.arange(40 + n % 3), voxels(n, (128, 128))) for n in range(12)]
    scans = [np.moveaxis(scan.astype(np.int16), 0, axis) for scan in scans]
    for n, scan in enumerate(scans):
        nibabel.save(nibabel.Nifti1Image(scan, np.eye(4)), tmp_path / f"{n}.nii.gz")
    slices = ph.volumes(tmp_path).slices(axis).shuffle(open_blocks=2)
    batches = loader(slices.batch(8), workers=workers)
    batches[0]  # The kernels are loaded.
    tracemalloc.start()
    try:
        for batch in batches:
            for image, n, at in zip(batch["image"], batch["volume"], batch["slice"], strict=True):
                assert np.array_equal(image[0], np.moveaxis(scans[n], axis, 0)[at])
        left, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert left < scans[0].nbytes
    packed = max(path.stat().st_size for path in tmp_path.iterdir())  # It depends on the zlib.
    assert peak < (5 + 3 * workers) * scans[0].nbytes + packed
