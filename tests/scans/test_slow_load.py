"""A slow ``load`` overlaps under the defaults, and gives what it gives inline."""

import os
import time

import numpy as np
import pytest
from scan_files import made, voxels

import packhorse as ph

pytestmark = pytest.mark.processes
SHAPE = (3, 2, 2)


def meeting(folder):
    """A function whose calls for scans 6 and 7 each wait for the other to begin, and note if it did."""
    trainer = os.getpid()

    def load(number):
        time.sleep(0.1)
        if number < 6 or os.getpid() == trainer:
            return voxels(number, SHAPE)
        (folder / f"began {number}").touch()
        for _ in range(500):
            if (folder / f"began {13 - number}").exists():
                (folder / f"met {number}").touch()
                break
            time.sleep(0.01)
        return voxels(number, SHAPE)

    return load


def images(batches, **options):
    return np.concatenate([np.asarray(batch["image"]) for batch in ph.Loader(batches, **options)])


@pytest.mark.parametrize("job", ["slices", "patches", "whole", "measure"])
def test_slow_loads_overlap(tmp_path, job):
    scans = ph.volumes(range(8), load=meeting(tmp_path), shapes=None if job == "measure" else SHAPE)
    if job != "measure":
        rows = {"slices": scans.slices(), "patches": scans.patches(SHAPE), "whole": scans}[job]
        wanted = np.stack([voxels(n, SHAPE) for n in range(8)])
        wanted = np.moveaxis(wanted, 3, 1) if job == "slices" else wanted
        assert np.array_equal(images(rows.batch(1)).ravel(), wanted.ravel())
    assert sorted(file.name for file in tmp_path.glob("met *")) == ["met 6", "met 7"]


def test_a_slow_load_that_draws_gives_what_it_gives_inline():
    def load(number):
        time.sleep(0.06)
        return np.random.normal(size=SHAPE)

    batches = ph.volumes(range(6), load=load, shapes=SHAPE).slices().shuffle(seed=0).batch(2)
    assert np.array_equal(images(batches), images(batches, workers=0, epoch=0))


@pytest.mark.parametrize("needs", ["a state", "this process"])
def test_a_slow_load_that_can_not_move_to_a_process_stays(needs):
    calls, pid = [], os.getpid()

    def load(number):
        time.sleep(0.06)
        calls.append(number)
        if needs == "this process" and os.getpid() != pid:
            raise RuntimeError("The connection belongs to another process.")
        return np.full(SHAPE, len(calls) if needs == "a state" else number + 1)

    found = images(ph.volumes(range(6), load=load, shapes=SHAPE).slices().batch(2))
    assert np.unique(found).tolist() == [1, 2, 3, 4, 5, 6]
    assert sorted(calls) == list(range(6))


def test_the_first_batch_of_whole_scans_loads_no_others():
    scans, calls = made([2] * 8, columns={"visits": [[1]] * 7 + [[1, 2]]})
    batches = scans.apply(ph.Intensity.per_scan()).batch(2)
    calls.clear()
    batch = next(iter(ph.Loader(batches, workers=0)))
    assert set(calls) == {0, 1}
    assert set(batch) == {"image", "volume", "shape", "visits", "visits_mask"}
