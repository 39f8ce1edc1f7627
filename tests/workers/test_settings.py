"""Workers give what an inline run gives, whatever the program has set or goes on to change."""

import argparse
import array
import importlib
import io
import itertools
import os
import random
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import threadpoolctl
import torch
from helpers import loader, numbers, output_of, python
from PIL import Image, ImageFile

import packhorse as ph

pytestmark = pytest.mark.processes


@pytest.fixture
def config(tmp_path, monkeypatch):
    (tmp_path / "config_of_a_user.py").write_text(
        "import time\nSIZE = 32\n"
        "def size(row):\n    return {'y': SIZE}\n"
        "def rare(row):\n    time.sleep(0.004)\n    return {'y': SIZE if row['x'] % 50 == 49 else 0}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("config_of_a_user")
    del sys.modules["config_of_a_user"]


def values(batches, name="y"):
    return [value for batch in batches for value in batch[name].tolist()]


class Labelled:
    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"y": self.labels[index]}


def both(dataset, **options):
    yield loader(ph.from_dataset(dataset).batch(2), workers=2)
    yield ph.DataLoader(dataset, 2, num_workers=2, **options)


@pytest.mark.filterwarnings("ignore:.*SIZE is 224 in this process and 32 in a new one")
def test_a_setting_in_a_module_holds_in_every_loop(route, config):
    data, config.SIZE = numbers(4).map(config.size), 224
    with loader(data.batch(2), workers=2) as source:
        assert values(source) == [224] * 4
        assert source.stats().executor == ("processes" if route == "native" else "inline")
        assert values(source.take(1)) == [224] * 2
        config.SIZE = 96
        assert values(source.take(3)) == [96] * 6


def test_a_setting_that_few_rows_use_holds_under_auto(route, config):
    config.SIZE, found = 224, []
    with loader(numbers(100).map(config.rare).batch(2)) as source:
        while source.stats().executor == "inline" and "SIZE" not in source.stats().reason:
            found += values(source)
        found += values(source)
    assert set(found) == {0, 224}


@pytest.mark.slow
def test_new_interpreters_serve_while_the_settings_agree(config, monkeypatch):
    monkeypatch.setenv("PACKHORSE_PORTABLE_WORKERS", "1")
    source = ph.DataLoader(numbers(4).map(config.size), 2, num_workers=1)
    assert (values(source), source.stats().executor) == ([32] * 4, "processes")
    config.SIZE = 64
    with pytest.warns(ph.PackhorseWarning, match="config_of_a_user.SIZE is 64"):
        assert values(source) == [64] * 4


@pytest.mark.parametrize("persistent", [False, True])
def test_a_librarys_setting_holds(monkeypatch, persistent):
    Image.effect_noise((64, 64), 50).save(file := io.BytesIO(), "JPEG")

    def opens(row):
        try:
            return {"y": bool(Image.open(io.BytesIO(file.getvalue()[:900])).load())}
        except OSError:
            return {"y": False}

    source = ph.DataLoader(numbers(2).map(opens), num_workers=1, persistent_workers=persistent)
    assert values(source) == [False] * 2
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert (values(source), source.stats().executor) == ([True] * 2, "processes")
    source.close()


def test_labels_that_are_updated_in_place_between_epochs_are_seen(route):
    dataset = Labelled(np.zeros(10**6, np.int64))
    for source in both(dataset, persistent_workers=True):
        for epoch in range(3 if route == "native" else 2):
            dataset.labels[:] = epoch
            assert values(source) == [epoch] * 12
        assert source.stats().executor == "processes"
        source.close()


@pytest.mark.parametrize("kind", ["global", "argument", "array", "list"])
def test_a_change_in_mid_loop_is_followed_from_the_next_batch(config, kind):
    args, array, items = argparse.Namespace(size=32, step=0), np.full(5000, 32), [32] * 999
    function, change = {
        "global": (config.size, lambda: setattr(config, "SIZE", 64)),
        "argument": (lambda row: {"y": args.size}, lambda: setattr(args, "size", 64)),
        "array": (lambda row: {"y": array[row["x"]]}, lambda: array.fill(64)),
        "list": (lambda row: {"y": items[-1]}, lambda: items.__setitem__(-1, 64)),
    }[kind]
    source, found = loader(numbers(20).map(function).batch(1), workers=2), []
    for batch in source:
        found += batch["y"].tolist()
        args.step += 1  # The code does not read it.
        if batch.step == 6:
            change()
    assert (found, source.stats().executor) == ([32] * 7 + [64] * 13, "processes")


class Held:
    def __init__(self, kind):
        self.kind = kind
        self.data = {
            "frame": pd.DataFrame({"y": [0], "name": ["a"]}),
            "series": pd.Series([0]),
            "array": array.array("i", [0]),
            "image": Image.new("L", (1, 1)),
            "environment": None,
        }[kind]

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if self.kind == "environment":
            return {"y": int(os.environ["LABEL"])}
        return {"y": int(np.asarray(self.data).flat[0])}

    def put(self, value, monkeypatch):
        if self.kind == "environment":
            monkeypatch.setenv("LABEL", str(value))
        elif self.kind == "image":
            self.data.putpixel((0, 0), value)
        elif self.kind == "frame":
            self.data.loc[0, "y"] = value
        else:
            self.data[0] = value


@pytest.mark.parametrize("kind", ["frame", "series", "array", "image", "environment"])
def test_other_libraries_data_is_followed_between_loops_and_within_one(kind, monkeypatch):
    dataset = Held(kind)
    source = ph.DataLoader(dataset, 2, num_workers=1, persistent_workers=True)
    for epoch in range(2):
        dataset.put(epoch, monkeypatch)
        assert values(source) == [epoch] * 12
    found = []
    for batch in source:
        found += batch["y"].tolist()
        if len(found) == 4:
            dataset.put(7, monkeypatch)
    source.close()
    assert found == [1] * 4 + [7] * 8


def test_a_setting_that_changes_at_every_step_moves_loading_inline():
    args = argparse.Namespace(step=0)
    source = loader(numbers(20).map(lambda row: {"y": args.step}).batch(1), workers=2)
    with pytest.warns(ph.PackhorseWarning, match="step keeps changing"):
        found = [batch["y"].item() for args.step, batch in enumerate(source, 1)]
    assert found == list(range(20))


def test_a_large_array_that_is_changed_in_mid_loop_raises_before_the_loop_ends():
    dataset = Labelled(np.zeros(10**6, np.int64))

    def train(source):
        dataset.labels[:] = 0
        for step, batch in enumerate(source):
            dataset.labels[:] = step + 1
            yield int(batch["y"][0])

    for source in both(dataset):
        with pytest.raises(ph.WorkerError, match=r'"Labelled.labels" were changed.*workers=0'):
            list(train(source))
    assert list(train(ph.DataLoader(dataset, 2, num_workers=0))) == list(range(6))


def test_an_iterable_that_is_changed_in_mid_loop_raises():
    class Scaled(torch.utils.data.IterableDataset):
        scale = 1

        def __iter__(self):
            return (n * self.scale for n in range(9))

    source = ph.DataLoader(dataset := Scaled(), num_workers=1)
    next(batches := iter(source))
    dataset.scale = 2
    with pytest.raises(ph.WorkerError, match="changed in the middle of a loop"):
        next(batches)


class Noisy:
    def __init__(self, kind, seed=0):
        self.rng = {
            "numpy": np.random.default_rng,
            "legacy": np.random.RandomState,
            "python": random.Random,
            "torch": lambda seed: torch.Generator().manual_seed(seed),
        }[kind](seed)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if hasattr(self.rng, "random"):
            return {"y": np.float64(self.rng.random())}
        return {"y": torch.rand((), generator=self.rng, dtype=torch.float64)}


@pytest.mark.parametrize("kind", ["numpy", "legacy", "python", "torch"])
def test_a_generator_of_the_datasets_own_never_repeats_and_is_the_same_on_any_workers(kind):
    def drawn(workers, seed=0):
        torch.manual_seed(0)
        ours = loader(ph.from_dataset(Noisy(kind, seed)).batch(8), workers=workers)
        drop_in = ph.DataLoader(Noisy(kind, seed), 8, num_workers=workers)
        found = [values([*source, *source]) for source in (ours, drop_in)]
        assert {each.stats().workers for each in (ours, drop_in)} == {workers}
        return found

    found = drawn(2)
    assert [len(set(each)) for each in found] == [128, 128]
    assert found == drawn(0)
    assert not {*itertools.chain(*found)} & {*itertools.chain(*drawn(0, seed=1))}


class Counting:
    def __init__(self, kind):
        self.kind, self.count, self.numbers, self.rng = kind, 0, None, None
        if kind == "iterator":
            self.numbers = itertools.count()

    def __call__(self, row):
        if self.kind == "late generator":
            self.rng = self.rng or random.Random(0)
            return {"y": self.rng.getrandbits(40)}
        if self.kind == "counter":
            self.count += 1
        return {"y": next(self.numbers) if self.numbers else self.count}


@pytest.mark.parametrize("kind", ["counter", "iterator", "late generator"])
def test_code_with_a_state_of_its_own_stays_inline(kind):
    expected = [row["y"] for row in map(Counting(kind), range(16))]
    with pytest.warns(ph.PackhorseWarning, match="a state of its own"):
        assert values(loader(numbers(16).map(Counting(kind)).batch(2), workers=2)) == expected


def test_code_that_fills_a_cache_runs_in_workers():
    cache = {}
    source = loader(numbers(8).map(lambda row: cache.setdefault(row["x"], row)).batch(2), workers=2)
    assert (values(source, "x"), source.stats().executor) == (list(range(8)), "processes")


def test_an_iterable_with_a_generator_of_its_own_never_repeats():
    class Draws(torch.utils.data.IterableDataset):
        rng = np.random.default_rng(0)

        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            rows = range(8) if info is None else range(info.id, 8, info.num_workers)
            return ({"y": self.rng.random()} for _ in rows)

    source = ph.DataLoader(Draws(), 2, num_workers=2)
    with pytest.warns(ph.PackhorseWarning, match="make it in __iter__"):
        assert values([*source, *source]) == np.random.default_rng(0).random(16).tolist()


@pytest.mark.slow
def test_an_iterable_that_shards_by_rank_does_so_in_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    code = """
        import sys, torch, torch.distributed as dist, packhorse as ph
        class Sharded(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(dist.get_rank(), 8, 2) if dist.is_initialized() else range(8))
        dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
        for spawn in (None, "spawn"):
            source = ph.DataLoader(Sharded(), 4, num_workers=1, multiprocessing_context=spawn)
            print([batch.tolist() for batch in source], source.stats().executor)
        dist.barrier()
        dist.destroy_process_group()
    """
    torch.distributed.is_available()
    with ThreadPoolExecutor() as pool:
        found = pool.map(lambda rank: output_of(python(code, tmp_path / "group", rank)), (0, 1))
    assert [text.splitlines()[-2:] for text in found] == [
        [f"[{rows}] processes", f"[{rows}] inline"] for rows in ([0, 2, 4, 6], [1, 3, 5, 7])
    ]


def test_workers_do_not_share_the_position_of_an_open_file(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(40)))

    def read(row):
        file.seek(row["x"])
        time.sleep(0.002)
        return {"y": file.read(1)[0]}

    with open(tmp_path / "rows", "rb", 0) as file:
        source = loader(numbers(40).map(read).batch(2), workers=3)
        assert (values(source), source.stats().executor) == (list(range(40)), "processes")


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_workers_do_not_share_a_connection(on_error):
    near, far = socket.socketpair()

    def echo():
        while question := far.recv(1):
            far.send(question)

    def ask(row):
        near.send(bytes([row["x"]]))
        return {"y": near.recv(1)[0]}

    threading.Thread(target=echo, daemon=True).start()
    with near, pytest.warns(ph.PackhorseWarning, match="it fails in a process"):
        assert values(loader(numbers(9).map(ask).batch(2), workers=2, on_error=on_error)) == [
            *range(9)
        ]


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/syscall"), reason="it needs Linux's /proc")
def test_code_that_waits_for_threads_of_the_trainer_goes_inline_and_does_not_hang():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        source = loader(numbers(4).map(lambda row: pool.submit(dict, row).result()), workers=1)
        with pytest.warns(ph.PackhorseWarning, match="waits for threads of this process"):
            assert [row["x"] for row in source] == [0, 1, 2, 3]


def test_workers_compute_on_one_thread_and_leave_the_trainer_its_own():
    def threads(row=None):
        np.ones((99, 99)) @ np.ones((99, 99))
        pools = threadpoolctl.threadpool_info()
        return {"y": max(pool["num_threads"] for pool in pools if pool["user_api"] == "blas")}

    with threadpoolctl.threadpool_limits(2, "blas"):
        assert values(loader(numbers(1).map(threads).batch(1), workers=1)) == [1]
        assert threads() == {"y": 2}


def test_persistent_workers_outlast_a_break():
    dataset, found = numbers(40).map(lambda row: {"y": os.getpid()}), set()
    source = ph.DataLoader(dataset, 2, num_workers=1, persistent_workers=True)
    for _ in range(3):
        found.update(values(itertools.islice(source, 3)))
    source.close()
    assert len(found - {os.getpid()}) == len(found) == 1


def test_two_loaders_on_two_threads_keep_their_draws():
    def noisy(row):
        time.sleep(0.001)
        return {"y": random.random() + np.random.rand()}

    def drawn(seed):
        return values(loader(numbers(40).map(noisy).shuffle(seed).batch(4), workers=0))

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(drawn, (0, 1)))
    assert together == [drawn(0), drawn(1)]


def test_a_stream_goes_on_in_a_forked_child(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"x": {n}}}\n' for n in range(60_000)))
    code = """
        import os, signal, sys, packhorse as ph
        rows = ph.stream(sys.argv[1]).shuffle(buffer=1000).batch(500)
        loader = ph.Loader(rows, tensors="numpy")
        before = list(loader.take(2))
        running = loader.take(200)
        before.append(next(running))
        if (child := os.fork()) == 0:
            signal.alarm(100)
            try:
                print(len(list(ph.Loader(rows, tensors="numpy", epoch=1))))
                before.extend(running)
            except ph.WorkerError as error:
                print(error)
            before += loader.take(120 - loader.step)
            print(len({x for batch in before for x in batch["x"].tolist()}), flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    lines = output_of(python(code, tmp_path / "rows.jsonl")).splitlines()
    assert (lines[0], "Begin a new loop" in lines[1], lines[2:]) == ("120", True, ["60000", "0"])
