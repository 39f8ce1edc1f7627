import collections
import inspect
import json
import os
import random
import time
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import ROOT, numbers, workers_of
from torch.utils import data as theirs

import packhorse as ph
from packhorse.integrations import torch_state

Pair = collections.namedtuple("Pair", "a b")


class Rows(theirs.Dataset):
    scale = 1

    def __len__(self):
        return 11

    def __getitem__(self, index):
        parts = {"t": torch.full((2,), index * self.scale), "n": np.float64(index), "s": str(index)}
        return parts, Pair(index, 0.5), [index, True]


class Noisy(theirs.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(1)])


class Sharded(theirs.IterableDataset):
    def __iter__(self):
        info = theirs.get_worker_info()
        return iter(
            range(13) if info is None else range(info.id, 13 - 6 * info.id, info.num_workers)
        )


class Plain(theirs.IterableDataset):
    start, step = 0, 1

    def __iter__(self):
        return iter(range(self.start, 13, self.step))


def shard(worker):
    info = theirs.get_worker_info()
    info.dataset.start, info.dataset.step = worker, info.num_workers


class Drawn(theirs.IterableDataset):
    """Shards by draws that all workers must make alike."""

    def __iter__(self):
        info = theirs.get_worker_info()
        random.seed(0)
        order = np.random.default_rng(torch.initial_seed() - info.id).permutation(20)
        return (row for row in order if random.randrange(info.num_workers) == info.id)


def shard_by_argument(worker):
    Plain.start, Plain.step = worker, 2


def epochs(kind, dataset, options, **more):
    torch.manual_seed(0)
    source = kind(dataset, **options(), **more)
    return repr([list(source), list(source), torch.rand(1)])


OPTIONS = {
    "defaults": dict,
    "shuffle": lambda: {"batch_size": 4, "shuffle": True},
    "drop_last": lambda: {"batch_size": 4, "drop_last": True},
    "generator": lambda: {
        "batch_size": 3,
        "shuffle": True,
        "generator": torch.Generator().manual_seed(5),
    },
    "weighted": lambda: {"batch_size": 3, "sampler": theirs.WeightedRandomSampler(range(11), 7)},
    "distributed": lambda: {"batch_size": 2, "sampler": theirs.DistributedSampler(Rows(), 2, 1)},
    "batch_sampler": lambda: {"batch_sampler": [[3, 1], [10]]},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "collate_fn": lambda: {"batch_size": 5, "collate_fn": lambda rows: [row[1] for row in rows]},
}


def test_the_arguments_are_torchs():
    ours, torchs = (
        inspect.signature(kind).parameters.values() for kind in (ph.DataLoader, theirs.DataLoader)
    )
    assert [(p.name, p.default, p.kind) for p in ours] == [
        (p.name, p.default, p.kind) for p in torchs
    ]


@pytest.mark.parametrize("name", OPTIONS)
def test_one_seed_gives_torchs_batches_with_their_structure_and_types(name, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")  # Only a sampler shards.
    assert epochs(ph.DataLoader, Rows(), OPTIONS[name]) == epochs(
        theirs.DataLoader, Rows(), OPTIONS[name]
    )
    assert len(ph.DataLoader(Rows(), **OPTIONS[name]())) == len(
        theirs.DataLoader(Rows(), **OPTIONS[name]())
    )


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Rows(), OPTIONS["shuffle"]),
        (Sharded(), lambda: {"batch_size": 2, "drop_last": True}),
        (Plain(), lambda: {"batch_size": None, "worker_init_fn": shard}),
        (Plain(), lambda: {"batch_size": 2, "worker_init_fn": shard_by_argument}),
        (Drawn(), lambda: {"batch_size": 2}),
    ],
    ids=["indexed", "sharded", "sharded by init", "sharded by its argument", "sharded by draws"],
)
def test_workers_give_what_torchs_workers_give(dataset, options):
    assert epochs(ph.DataLoader, dataset, options, num_workers=2) == epochs(
        theirs.DataLoader, dataset, options, num_workers=2
    )


@pytest.mark.parametrize(
    "rows",
    [
        [(np.ones(2, np.int8), "a", (1, 2.5)), (np.ones(2, np.int8), "b", (2, 0.5))],
        [np.ones(2, np.int64), np.ones(2, np.float32)],
        [{"n": 1, "empty": ()}, {"n": 0.5, "empty": ()}],
        [np.array(1), np.array(2)],
        [np.ones(2), np.ones(3)],
        [np.array(["a"]), np.array(["b"])],
        [(1, 2), (1,)],
        [1, 2**70],
    ],
)
def test_awkward_rows_collate_or_fail_as_in_torch(rows):
    def outcome(kind):
        try:
            return repr(list(kind(rows, batch_size=2)))
        except Exception as error:
            return type(error)

    assert outcome(ph.DataLoader) == outcome(theirs.DataLoader)


@pytest.mark.slow
def test_an_iterable_that_never_asks_for_its_worker_is_not_duplicated():
    class Late(theirs.IterableDataset):
        def __iter__(self):
            yield from range(4)
            info = theirs.get_worker_info()
            yield from range(4 + info.id, 13, info.num_workers)

    for dataset, init in ((Plain(), None), (Late(), None), (Plain(), random.seed)):
        source = ph.DataLoader(
            dataset, 4, num_workers=2, persistent_workers=True, worker_init_fn=init
        )
        assert torch.cat([*source, *source]).tolist() == list(range(13)) * 2


def test_random_transforms_differ_by_epoch_and_not_by_worker_count(route):
    found = {
        epochs(ph.DataLoader, Noisy(), OPTIONS["shuffle"], num_workers=n) for n in (0, 2, "auto")
    }
    assert len(found) == 1
    source = ph.DataLoader(Noisy(), batch_size=4)
    assert len(torch.cat([*source, *source])[:, 1:].unique()) == 72


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_see_a_changed_dataset_and_read_no_epoch_ahead(tmp_path, persistent):
    class Logged(Rows):
        def __getitem__(self, index):
            with open(tmp_path / "log", "a") as log:
                print(index, file=log)
            return index * self.scale, os.getpid(), theirs.get_worker_info().num_workers

    before = set(workers_of())
    source = ph.DataLoader(Logged(), batch_size=11, num_workers=1, persistent_workers=persistent)
    (first,) = source
    time.sleep(0.1)
    assert len((tmp_path / "log").read_text().split()) == 11
    source.dataset.scale = 2
    (second,) = source
    assert second[0][1] == 2
    assert (os.getpid() in (first[1][0], second[1][0]), first[2][0]) == (False, 1)
    assert not first[0].is_shared()
    assert (source.stats().batches, source.stats().executor) == (2, "processes")
    source.close()
    assert set(workers_of()) <= before


@pytest.mark.parametrize("name", ["shuffle", "generator", "weighted", "unbatched"])
def test_a_state_resumes_at_every_step_in_another_run(name):
    torch.manual_seed(0)
    source = ph.DataLoader(Noisy(), **OPTIONS[name]())
    list(source)
    iterator = iter(source)
    given, states = [], [source.state_dict()]
    for batch in iterator:
        given.append(batch)
        states.append(json.loads(json.dumps(source.state_dict())))
    following = list(source)
    for step, state in enumerate(states):
        torch.manual_seed(step + 1)
        before = torch.get_rng_state()
        resumed = ph.DataLoader(Noisy(), **OPTIONS[name]())
        resumed.load_state_dict(state)
        if step < len(given):
            assert repr(list(resumed)) == repr(given[step:])
            assert torch.equal(torch.get_rng_state(), before)
        assert (
            repr(list(resumed)) == repr(following)
            if name == "generator"
            else len(list(resumed)) == len(given)
        )


def test_an_iterable_resumes_by_replaying_and_notices_other_rows():
    class Shuffled(theirs.IterableDataset):
        def __iter__(self):
            rows = list(range(13))
            return (rows.pop(random.randrange(len(rows))) for _ in range(13))

    source, resumed, other = (ph.DataLoader(kind(), 5) for kind in (Shuffled, Shuffled, Plain))
    iterator = iter(source)
    next(iterator)
    for each in (resumed, other):
        each.load_state_dict(source.state_dict())
    assert repr(list(resumed)) == repr(list(iterator))
    with pytest.raises(ph.StateError, match="does not give the batches"):
        list(other)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_a_loop_that_catches_an_error_goes_on(workers):
    iterator = iter(
        ph.DataLoader(range(5), collate_fn=lambda rows: 1 / (rows[0] - 1), num_workers=workers)
    )
    assert next(iterator) == -1
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert list(iterator) == [1, 1 / 2, 1 / 3]


def test_a_state_of_version_1_resumes_to_the_same_batches():
    golden = json.loads((ROOT / "tests/golden/dataloader-v1.json").read_text())
    source = ph.DataLoader(range(10), batch_size=3, shuffle=True)
    source.load_state_dict(golden["state"])
    assert [batch.tolist() for batch in source] == golden["batches"]


def numpy_at(position):
    words = {"key": [1] * 624, "pos": position}
    state = {"bit_generator": "MT19937", "state": words, "has_gauss": 0, "gauss": 0.0}
    return torch_state.encode(json.dumps(state).encode())


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda _: {"steps": -1}, "steps must be from 0"),
        (lambda _: {"seed": 2**64}, "seed must be from 0"),
        (lambda _: {"shared": []}, "can't be restored"),
        (lambda _: {"generators": []}, "can't be restored"),
        (lambda _: {"generators": [torch_state.encode(b"short")]}, "can't be restored"),
        (lambda shared: {"shared": [shared[0], numpy_at(10**9), shared[2]]}, "from 0 to 624"),
    ],
)
def test_a_damaged_state_is_refused_as_it_is_loaded_and_moves_no_generator(changed, message):
    source = ph.DataLoader(range(20), 3, shuffle=True, generator=torch.Generator())
    list(islice(source, 2))
    ((key, text),) = source.state_dict().items()
    fields, before = json.loads(text), source.generator.get_state()
    with pytest.raises(ph.StateError, match=message):
        source.load_state_dict({key: json.dumps(fields | changed(fields["shared"]))})
    assert torch.equal(source.generator.get_state(), before)


def test_a_state_that_does_not_fit_is_refused():
    sampler = theirs.DistributedSampler(range(20), 2, 0)
    source = ph.DataLoader(range(20), batch_size=3, sampler=sampler)
    list(islice(source, 2))
    state = source.state_dict()
    for other, message in (
        (ph.DataLoader(range(20), 4), "batch_size was 3 and is now 4"),
        (ph.Loader(numbers(2)), "a ph.DataLoader's"),
    ):
        with pytest.raises(ph.StateError, match=message):
            other.load_state_dict(state)
    sampler.set_epoch(1)
    source.load_state_dict(state)
    with pytest.raises(ph.StateError, match="set_epoch"):
        iter(source)


def test_faults_name_the_row():
    class Faulty(list):
        def __getitem__(self, index):
            return time.sleep(30) if index == 7 else 1 / index

    before = set(workers_of())
    with pytest.raises(ZeroDivisionError, match="Row 0, in step 0"):
        list(ph.DataLoader(Faulty(range(9)), batch_size=2))
    with pytest.raises(ph.WorkerError, match="Row 7, in step 1: no result after 1 s"):
        list(ph.DataLoader(Faulty(range(9)), batch_sampler=[[1], [6, 7]], num_workers=1, timeout=1))
    assert set(workers_of()) <= before


def test_what_can_not_be_honoured_is_said():
    with pytest.raises(ValueError, match="mutually exclusive"):
        ph.DataLoader(Rows(), shuffle=True, sampler=[0])
    if not torch.accelerator.is_available():
        with pytest.warns(ph.PackhorseWarning, match="pin_memory=True has no effect"):
            list(ph.DataLoader(Rows(), pin_memory=True))
