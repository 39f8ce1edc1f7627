import os
import pickle
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from helpers import documents, eventually, loader, numbers, output_of, python, rows_in, same_batches

import packhorse as ph
from packhorse.workers import serialization

pytestmark = pytest.mark.processes


def with_pid(row):
    return {"pid": os.getpid()}


def logging_to(path, size=1):
    def log(row):
        with open(path, "a") as file:
            print(row["x"], file=file)
        return {"load": bytes(size)}

    return log


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_order_is_kept_when_early_batches_are_slow(route, executor):
    batches = numbers(40).map(lambda row: time.sleep(0.02 * (row["x"] < 4)) or row).batch(2)
    with loader(batches, workers=3, executor=executor) as source:
        assert same_batches(source, loader(batches, workers=0))
    assert (source.stats().executor, source.stats().workers) == (executor, 3)


def test_the_librarys_own_work_goes_to_threads_and_the_users_to_processes(route):
    packs = documents(range(50)).shuffle().pack(32).batch(2)
    with loader(packs, workers=2) as source, loader(packs, executor="processes") as other:
        assert same_batches(source, other)
    with loader(numbers(4).map(with_pid).batch(2), workers=2) as mapped:
        assert os.getpid() not in next(iter(mapped))["pid"]
    assert [each.stats().executor for each in (source, other, mapped)] == [
        "threads",
        "processes",
        "processes",
    ]


def test_forks_are_made_for_each_loop_and_new_interpreters_last(route):
    with loader(numbers(8).map(with_pid).batch(1), workers=2) as source:
        batches = [*source, *source, *source.take(3), *source.take(5)]
    assert len({int(batch["pid"][0]) for batch in batches}) == (8 if route == "native" else 2)


def test_a_dataset_that_is_changed_between_epochs_is_seen_as_it_is_inline(route):
    class Staged(list):
        def __getitem__(self, index):
            return {"stage": self.stage}

    dataset, seen = Staged(range(6)), []
    with loader(ph.from_dataset(dataset).batch(2), workers=2) as source:
        for dataset.stage in (0, 0, 5):
            seen.append({int(stage) for batch in source for stage in batch["stage"]})
    assert seen == [{0}, {0}, {5}]


def test_the_users_code_is_not_run_beyond_an_epoch_and_prefetch_is_no_part_of_the_state(tmp_path):
    batches = numbers(6).map(logging_to(tmp_path / "log")).shuffle().batch(2)
    with loader(batches, workers=1) as source:
        list(source)
        time.sleep(0.1)
        assert len((tmp_path / "log").read_text().split()) == 6
        inline = loader(batches, workers=0)
        list(inline)
        assert source.state_dict() == inline.state_dict()
        source.set_epoch(5)
        assert rows_in(source) == rows_in(loader(batches, epoch=5))


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_prefetch_is_bounded_in_bytes(tmp_path, executor):
    batches = numbers(50).map(logging_to(tmp_path / "log", size=10**6)).batch(1)
    with loader(batches, workers=4, executor=executor, prefetch=2_500_000) as source:
        list(source.take(10))
        eventually(lambda: len((tmp_path / "log").read_text().split()) >= 12)
        time.sleep(0.2)
    assert len((tmp_path / "log").read_text().split()) == 12


@pytest.mark.slow
def test_a_script_with_no_main_guard_runs_once_and_new_interpreters_import_no_torch(
    route, tmp_path
):
    (tmp_path / "helper.py").write_text("def triple(x): return 3 * x")
    (tmp_path / "train.py").write_text(
        """
import sys, torch, helper, packhorse as ph
print("started")
offset = 100
class Own:
    def __len__(self): return 4
    def __getitem__(self, i): return {"x": helper.triple(i) + offset}
heavy = {"torch", "pyarrow", "numba"}
data = ph.from_dataset(Own()).map(lambda row: {"heavy": bool(heavy & set(sys.modules))})
for batch in ph.Loader(data.batch(4), workers=2):
    print(batch["x"].tolist(), batch["heavy"].sum().item())
"""
    )
    expected = f"started\n[100, 103, 106, 109] {4 * (route == 'native')}\n"
    assert output_of([sys.executable, tmp_path / "train.py"]) == expected


def test_large_batches_cross_without_dev_shm_and_belong_to_the_caller(route):
    data = numbers(3).map(lambda row: {"load": np.full(40_000_000, row["x"], np.uint8)})
    with loader(data.batch(1), workers=2) as source:
        kept = list(source)
        mappings = psutil.Process().memory_maps()
        assert sum(m.size for m in mappings if m.path.startswith("/dev/shm")) < 10**6
    kept[0]["load"][:] = 9
    assert [int(batch["load"][0, -1]) for batch in kept] == [9, 1, 2]


def test_batches_that_are_kept_hold_no_descriptors_and_are_freed_with_their_arrays(route):
    def mappings():
        paths = [mapping.path for mapping in psutil.Process().memory_maps(grouped=False)]
        return sum("memfd:packhorse" in path or "/packhorse-" in path for path in paths)

    descriptors, before = psutil.Process().num_fds(), mappings()
    with loader(
        numbers(200).map(lambda row: {"load": np.ones(5000)}).batch(1), workers=1
    ) as source:
        kept = list(source)
    assert psutil.Process().num_fds() <= descriptors
    assert mappings() >= before + 200
    del kept
    assert mappings() <= before + 1


def test_mapped_files_are_opened_again_and_not_sent(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(10**6))
    ids = np.load(tmp_path / "ids.npy", mmap_mode="r")
    stored = ph.from_tokens(ids).save(tmp_path / "s")
    for data in (ph.from_tokens(ids[5:]), ph.from_dataset(ids[::-2]), stored.windows(8), stored):
        expected = data[0]
        sent = serialization.serialize(data, None, reopen_files=True)
        assert (sent.block, len(sent.pickled) < 5000) == (None, True)
        assert ph.testing.same_batch(sent.open(last=True)[0], expected)


def test_a_mapped_file_that_has_been_replaced_is_sent_as_it_was(tmp_path):
    for name, value in (("old", 1), ("new", 2)):
        np.save(tmp_path / f"{name}.npy", np.full(9, value))
    mapped = np.load(tmp_path / "old.npy", mmap_mode="r")
    os.replace(tmp_path / "new.npy", tmp_path / "old.npy")
    assert serialization.serialize(mapped, None, reopen_files=True).open(last=True)[0] == 1


def test_code_that_can_not_be_sent_stays_inline_unless_processes_were_asked_for(monkeypatch):
    monkeypatch.setenv("PACKHORSE_PORTABLE_WORKERS", "1")
    lock = threading.Lock()
    batches = numbers(4).map(lambda row: {"y": lock.locked()}).batch(2)
    source = loader(batches, workers=2)
    with pytest.warns(ph.PackhorseWarning, match="can't be sent to a process"):
        assert len(list(source)) == 2
    assert "cannot pickle '_thread.lock'" in source.stats().reason
    with pytest.raises(ph.WorkerError, match='executor="threads"'):
        list(loader(batches, executor="processes"))
    assert len(list(loader(batches, executor="threads"))) == 2


def test_code_that_a_process_can_not_load_loses_no_batch(monkeypatch):
    monkeypatch.setenv("PACKHORSE_PORTABLE_WORKERS", "1")

    class Fussy:
        def __call__(self, row):
            return row

        def __reduce__(self):
            return int, ("not a number",)

    with pytest.warns(ph.PackhorseWarning, match="a process can't load it"):
        assert rows_in(loader(numbers(6).map(Fussy()).batch(2), workers=2)) == [
            [0, 1],
            [2, 3],
            [4, 5],
        ]


def test_a_tokenizer_that_has_run_in_the_trainer_works_in_workers():
    code = """
        import packhorse as ph, tokenizers
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 5}, unk_token="a"))
        tokenizer.encode_batch(["a"] * 1000)
        def encode(columns):
            return {"input_ids": [each.ids for each in tokenizer.encode_batch(columns["text"])]}
        data = ph.from_dict({"text": ["a"] * 64}).map(encode, batched=True)
        print(sum(b["input_ids"].sum() for b in ph.Loader(data.batch(8), workers=2, tensors="numpy")))
    """
    assert output_of(python(code), env=os.environ | {"TOKENIZERS_PARALLELISM": "true"}) == "320\n"


def test_a_loader_can_be_pickled_in_mid_epoch():
    with loader(numbers(9).shuffle().batch(2), workers=2) as source:
        list(source.take(2))
        assert same_batches(pickle.loads(pickle.dumps(source)).take(6), source.take(6))


def test_loops_that_overlap_each_get_their_own_batches():
    source = loader(numbers(12).batch(2), workers=2)
    assert [(a.step, b.step) for a, b in zip(source, source, strict=False)] == [
        (n, n) for n in range(6)
    ]
    source.set_epoch(9)
    outer = source.take(3)
    assert [batch.step for batch in (next(outer), *source.take(2), *outer)] == [0, 1, 2, 3, 4]


def test_processes_run_on_a_python_that_is_built_without_memfd(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    with loader(numbers(6).map(lambda row: row).batch(2), workers=1, executor="processes") as own:
        assert [batch["x"].tolist() for batch in own] == [[0, 1], [2, 3], [4, 5]]
