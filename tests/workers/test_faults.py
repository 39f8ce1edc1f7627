import errno
import faulthandler
import gc
import os
import random
import re
import signal
import subprocess
import threading
import time
import traceback
import types

import numpy as np
import psutil
import pytest
from helpers import (
    documents,
    eventually,
    is_gone,
    loader,
    numbers,
    output_of,
    python,
    rows_in,
    same_batches,
    workers_of,
)

import packhorse as ph

pytestmark = pytest.mark.processes


class BadRowError(Exception):
    def __init__(self, row, why):
        super().__init__(f"{row} is {why}")
        self.lock = threading.Lock() if why == "locked" else None


def failing_at(rows, why="bad"):
    def check(row):
        if row["x"] in rows:
            raise BadRowError(row["x"], why)
        return row

    return check


@pytest.mark.parametrize("why", ["bad", "locked"])
@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_an_exception_keeps_its_type_and_traceback_and_comes_at_its_turn(route, executor, why):
    source = loader(numbers(20).map(failing_at({7}, why)).batch(2), workers=2, executor=executor)
    given = []
    with pytest.raises(BadRowError, match=f"7 is {why}") as error:
        given.extend(source)
    assert (len(given), source.step) == (3, 3)
    assert error.value.__notes__ == ["Row 7: raised in check.", "While making step 3 of epoch 0."]
    frame = traceback.extract_tb(error.value.__traceback__)[-1]
    assert (frame.name, frame.filename) == ("check", __file__)
    assert frame.line.startswith("raise BadRowError")


def test_a_worker_that_is_killed_is_replaced_and_no_batch_changes(route):
    batches = (
        numbers(60)
        .map(lambda row, rng: {"r": rng.random(), "pid": os.getpid()}, random=True)
        .batch(2)
    )
    given = []
    with loader(batches, workers=2) as source:
        for batch in source:
            pid = int(batch.pop("pid")[0])
            if batch.step in (3, 18) and psutil.pid_exists(pid):
                os.kill(pid, signal.SIGKILL)
            given.append(batch)
    assert same_batches(
        given, [batch.pop("pid") is None or batch for batch in loader(batches, workers=0)]
    )
    assert source.stats().replaced_workers >= 1


@pytest.mark.parametrize(
    ("crash", "how"), [(lambda: os._exit(3), "exit status 3"), (os.abort, "killed by SIGABRT")]
)
def test_a_row_that_keeps_killing_workers_is_named(route, crash, how):
    def crashing(row):
        faulthandler.disable()  # A fork would print pytest's report of the crash.
        return crash() if row["x"] == 13 else row

    source = loader(numbers(20).map(crashing).batch(4), workers=2)
    with pytest.raises(
        ph.WorkerError, match=rf"Row 13, in step 3 of epoch 0: .* 3 times \({how}\)"
    ):
        list(source)
    assert source.step == 3


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"executor": "threads"}])
def test_a_timeout_names_the_row_that_is_stuck(route, options):
    stuck = numbers(20).map(lambda row: time.sleep(4 * (row["x"] == 9)) or row)
    with pytest.raises(ph.WorkerError, match=r"Row 9, in step 2 of epoch 0: no result after 1 s"):
        list(loader(stuck.batch(4), timeout=1, **options))


def test_a_timeout_needs_a_worker():
    with pytest.raises(ph.PipelineError, match="Pass workers=1"):
        loader(numbers(2), timeout=1, workers=0)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_skipped_row_is_a_logged_hole_that_shifts_nothing(caplog, workers):
    data = numbers(12).map(failing_at({0, 1, 2, 7}))
    with loader(data.batch(3), on_error="skip", workers=workers) as source:
        batches = list(source)
    assert (
        rows_in(batches)
        == [batch["x"].tolist() for batch in batches]
        == [[], [3, 4, 5], [6, 8], [9, 10, 11]]
    )
    assert batches[0].filler
    assert (source.stats().skipped_rows, source.stats().rows) == (4, 8)
    assert caplog.messages[-1] == "Skipped in step 2 of epoch 0: Row 7: BadRowError: 7 is bad"


class Unanswered(Exception):
    def __init__(self, status):
        self.response = types.SimpleNamespace(status_code=status)


def wrapped():
    try:
        raise ConnectionResetError
    except OSError as error:
        raise RuntimeError("The client gave up.") from error


@pytest.mark.parametrize(
    "fault", [ConnectionError(), TimeoutError(), OSError(errno.EIO, ""), Unanswered(503), None]
)
def test_a_fault_of_the_network_or_the_machine_is_never_skipped(fault):
    def fetch(row, fault=fault):
        if row["x"] == 1:
            raise fault or wrapped()
        return row

    for data in (numbers(3).map(fetch), numbers(3).stream().filter(fetch)):
        with pytest.raises(type(fault) if fault else RuntimeError):
            list(loader(data.batch(3), on_error="skip"))
    absent = numbers(3).map(lambda row: fetch(row, Unanswered(404)))
    assert rows_in(loader(absent.batch(3), on_error="skip")) == [[0, 2]]


def test_step_targets_leaves_out_skipped_rows_or_is_refused():
    def picky(row):
        return row if len(row["input_ids"]) != 4 else 1 / 0

    data = documents([3, 4, 5, 2])
    packs = data.map(picky).pack(7, method="greedy").batch(1)
    source = loader(packs, on_error="skip")
    assert [batch.step_targets for batch in (source[0], *source)] == [2, 2, 5]
    with pytest.raises(ph.PipelineError, match=r"leave the bad rows out with .filter\(\)"):
        _ = loader(packs, on_error="skip", accumulate=2)[1].step_targets
    sound = data.filter(lambda row: len(row["input_ids"]) != 4).map(picky).pack(7).batch(1)
    assert loader(sound, accumulate=2)[0].step_targets == 7


def test_rows_are_skipped_from_batched_maps_bad_values_and_packs():
    def batched(columns):
        return {"y": [1 / int(x) for x in columns["x"]]}

    def picky(row):
        return row if len(row["input_ids"]) != 2 else 1 / 0

    for batches in (numbers(3).map(batched, batched=True), ph.from_dict({"x": [None, 1, 2]})):
        assert rows_in(loader(batches.batch(3), on_error="skip")) == [[1, 2]]
    packs = documents([3, 2, 1, 2]).map(picky).pack(3, method="greedy").batch(3)
    assert loader(packs, on_error="skip")[0]["input_ids"].tolist() == [[1, 2, 3], [6, 0, 0]]


def unlucky(row):
    if (drawn := random.random()) < 0.05:
        raise ValueError("The crop is outside the image.")
    return {"drawn": drawn}


def test_a_bad_draw_from_a_global_generator_is_not_passed_on_to_the_next_row():
    batches = numbers(1280).map(unlucky).map(unlucky).shuffle(seed=1).batch(64)
    options = {"on_error": "skip", "max_skipped": 1280}
    found = list(loader(batches, workers=0, **options))
    drawn = np.concatenate([batch["drawn"] for batch in found])
    # 0.95 twice is 0.90, and the row that failed before the batch was made again stays out too.
    assert 0.85 < len(set(drawn.tolist())) / 1280 == len(drawn) / 1280 < 0.92
    with loader(batches, workers=2, executor="processes", **options) as source:
        assert same_batches(found, list(source))


def test_rows_that_always_fail_leave_the_others_global_draws_to_the_batchs_seed():
    def noisy(row):
        return {"drawn": random.random()}

    whole = loader(numbers(6).map(noisy).batch(6))[0]
    holed = loader(numbers(6).map(failing_at({1, 2, 4})).map(noisy).batch(6), on_error="skip")[0]
    assert holed["drawn"].tolist() == whole["drawn"][:3].tolist()


def test_a_batched_map_that_fails_on_no_one_row_says_why_nothing_is_skipped():
    def crowded(columns):
        return {"y": columns["x"] * (1 / (len(columns["x"]) - 3))}

    with pytest.raises(ZeroDivisionError, match="No row fails by itself"):
        loader(numbers(3).map(crowded, batched=True).batch(3), on_error="skip")[0]


def test_skipping_has_a_budget_for_each_epoch_and_hides_no_fault_of_the_whole_batch():
    batches = numbers(10).map(failing_at({1, 5, 9})).batch(2)
    assert len(list(loader(batches, on_error="skip", max_skipped=3).take(15))) == 15
    with pytest.raises(
        ph.DataError, match="More than 2 rows failed in epoch 0.*Row 9.*max_skipped="
    ):
        list(loader(batches, on_error="skip", max_skipped=2))
    with pytest.raises(ph.DataError, match="its shape is"):
        loader(ph.from_dataset([np.ones((1, 1)), np.ones((1, 2))]).batch(2), on_error="skip")[0]


@pytest.mark.parametrize("ending", ["break", "error", "close", "garbage"])
def test_nothing_outlives_the_loop_or_the_loader(route, ending):
    source = loader(numbers(20).map(dict).batch(2), workers=2)
    if ending in ("break", "error"):
        iterator = iter(source)
        next(iterator)
        assert workers_of()
        if ending == "error":
            with pytest.raises(KeyboardInterrupt):
                iterator.throw(KeyboardInterrupt)
        del iterator
    else:
        list(source.take(3))
        assert workers_of()
        if ending == "close":
            source.close()
        else:
            del source
            gc.collect()
    assert workers_of() == []


def test_a_fork_of_the_trainer_has_workers_of_its_own_and_leaves_the_others_be():
    code = """
        import os, packhorse as ph
        batches = ph.from_dataset(range(40)).batch(1)
        loader = ph.Loader(batches, workers=1, tensors="numpy")
        list(loader.take(1))
        if os.fork() == 0:
            print(sum(batch.item() for batch in loader.take(9)), flush=True)
            os._exit(0)
        os.wait()
        print(len(list(loader.take(30))), loader.stats().replaced_workers)
    """
    assert output_of(python(code)).splitlines() == ["45", "30 0"]


def test_no_thread_outlives_the_loader():
    before = set(threading.enumerate())
    with loader(numbers(20).batch(2), workers=3) as source:
        list(source)
        assert len(set(threading.enumerate()) - before) == 3
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_workers_that_are_stuck_end_with_their_trainer(route, sent):
    code = """
        import re, sys, time, packhorse as ph
        def stuck(row):
            if row["x"] and sys.argv[1] == "native":
                re.match("(a*)*b", "a" * 100)  # It never lets another thread run.
            time.sleep(1000 * row["x"])
            return row
        batches = ph.from_dict({"x": range(9)}).map(stuck).batch(1)
        for batch in ph.Loader(batches, workers=2, tensors="numpy"):
            print("running", flush=True)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(python(code, route), start_new_session=True, **pipes) as trainer:
        assert trainer.stdout.readline() == "running\n"
        workers = workers_of(trainer)
        os.killpg(trainer.pid, sent)
        errors = trainer.communicate(timeout=60)[1]
    assert len(workers) >= 2
    eventually(lambda: all(map(is_gone, workers)))
    assert len(re.findall("KeyboardInterrupt", errors)) == (sent == signal.SIGINT)
