"""Planted faults in real DataLoaders with real workers, and correct loaders that look like them."""

import itertools
import multiprocessing
import random
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch
from helpers import documents, numbers, workers_of
from torch.utils import data as td

import packhorse as ph
from packhorse.auditing.loader_audit import audit_loader

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(fork|worker processes in total)"),
    pytest.mark.skipif(
        "fork" not in multiprocessing.get_all_start_methods(), reason="the datasets are closures"
    ),
]
slow = pytest.mark.slow

DOUBLED, SHUFFLE = "worker-duplicates", "repeated-shuffle"
WORKERS, EPOCHS = "random-across-workers", "random-across-epochs"
N = 96
PIXELS = np.random.default_rng(0).random((2000, 4, 4), np.float32)
LABELS = np.random.default_rng(1).integers(0, 3, 2000)
MODULE_RNG = np.random.default_rng(0)


def alarms(make, **options):
    found = audit_loader(make, **options)
    assert multiprocessing.active_children() == []
    return {each.check for each in found if each.severity != "note"}


def torchs(dataset, workers=2, size=8, **options):
    context = "fork" if workers else None
    options.setdefault("batch_size", size)
    return td.DataLoader(dataset, num_workers=workers, multiprocessing_context=context, **options)


class Hidden:
    """A loader of which there are only the batches."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


def plain(self, n):
    return {"id": n, "x": PIXELS[n], "y": LABELS[n], "mask": np.ones(4), "weight": 1.0}


def noisy(self, n):
    return PIXELS[n] + np.random.normal(size=(4, 4)), LABELS[n]


class Rows(td.Dataset):
    def __init__(self, row=plain, rng=None, size=N):
        self.row, self.rng, self.size = row, rng, size

    def __len__(self):
        return self.size

    def __getitem__(self, n):
        return self.row(self, n)


class Flow(td.IterableDataset):
    def __init__(self, row=plain, share=None, ids=range(N), rng=None):
        self.row, self.share, self.ids, self.rng = row, share, list(ids), rng

    def __iter__(self):
        info = td.get_worker_info() if self.share else None
        ids = self.ids if info is None else self.share(self.ids, info.id, info.num_workers)
        return (self.row(self, n) for n in ids)


def in_turn(ids, worker, workers):
    return ids[worker::workers]


def in_runs(ids, worker, workers):
    return np.array_split(ids, workers)[worker].tolist()


Pair = namedtuple("Pair", "x y")
FORMS = {
    "dict": plain,
    "tuple": lambda self, n: (PIXELS[n], LABELS[n]),
    "named": lambda self, n: Pair(torch.from_numpy(PIXELS[n]).bfloat16(), {"text": f"row {n}"}),
    "tensor": lambda self, n: torch.from_numpy(PIXELS[n]),
    "string": lambda self, n: f"row {n}",
}


def test_workers_that_do_not_shard_are_found_and_counted():
    found = audit_loader(lambda: torchs(Flow(), 3))
    (finding,) = found[DOUBLED]
    assert (finding.severity, finding.count, finding.sampled) == ("serious", 2 * N, None)
    assert (finding.examples[0].place, finding.examples[0].text[:5]) == ("batch 1", "id: 0")
    assert not found.ok
    assert "get_worker_info" in str(found)


@slow
@pytest.mark.parametrize("wrap", [lambda loader: loader, Hidden], ids=["watched", "hidden"])
@pytest.mark.parametrize("form", FORMS)
def test_duplicates_in_batches_of_any_form(form, wrap):
    assert alarms(lambda: wrap(torchs(Flow(FORMS[form])))) == {DOUBLED}
    assert alarms(lambda: wrap(torchs(Flow(FORMS[form], in_turn)))) == set()


def shuffled(ids, worker, workers):
    return np.random.permutation(ids).tolist()


def overlapping(ids, worker, workers):
    size = len(ids) // workers
    return ids[worker * size : (worker + 1) * size + 3]


@slow
@pytest.mark.parametrize(
    ("dataset", "most"),
    [
        (Flow(noisy), 200),
        (Flow(lambda self, n: noisy(self, n)[0]), 200),
        (Flow(noisy, ids=range(2000)), 20),
        (Flow(ids=range(2000)), 20),
        (Flow(), 14),
        (Flow(share=shuffled), 200),
        (Flow(share=shuffled, ids=range(600)), 40),
        (Flow(share=overlapping), 200),
        (Flow(share=lambda ids, worker, workers: ids[::workers]), 200),
        (Flow(ids=[n // 2 for n in range(N)]), 200),
    ],
)
def test_duplicates_that_are_harder_to_see(dataset, most):
    assert alarms(lambda: torchs(dataset), max_batches=most) == {DOUBLED}


@slow
def test_duplicates_with_augmentation_in_a_hidden_loader():
    with_id = Flow(lambda self, n: (n, noisy(self, n)[0]))
    assert alarms(lambda: Hidden(torchs(with_id))) == {DOUBLED}
    all_noise = Flow(lambda self, n: noisy(self, n)[0])
    assert alarms(lambda workers: Hidden(torchs(all_noise, workers))) == {DOUBLED}


@slow
@pytest.mark.parametrize("most", [200, 6])
@pytest.mark.parametrize("share", [in_turn, in_runs])
@pytest.mark.parametrize("row", [plain, noisy])
def test_duplicates_that_are_in_the_data_are_not_the_workers(row, share, most):
    twice = Flow(row, share, [n // 2 for n in range(2 * N)])
    assert alarms(lambda: torchs(twice), max_batches=most) == set()
    assert alarms(lambda workers: Hidden(torchs(twice, workers)), max_batches=most) == set()


@slow
def test_data_that_only_looks_doubled():
    assert alarms(lambda: torchs(Flow(plain, in_runs, [*range(N)] * 2))) == set()
    # Translations: each worker has one language, with the same labels in the same order.
    parallel = Flow(lambda self, n: (f"text {n}", LABELS[n % 1000]), in_runs, range(2000))
    assert alarms(lambda: torchs(parallel), max_batches=20) == set()
    own_file = Flow(share=lambda ids, worker, _: ids[worker * 48 : worker * 48 + 48])
    assert alarms(lambda: torchs(own_file)) == set()
    answers = Flow(lambda self, n: (PIXELS[n // 2], f"answer {n}"), in_turn)
    assert alarms(lambda: torchs(answers)) == set()


def distributed(**options):
    dataset = Rows(noisy)
    return torchs(dataset, 0, sampler=td.DistributedSampler(dataset, 2, 0, **options))


@pytest.mark.parametrize("most", [200, 3])
def test_a_distributed_sampler_without_set_epoch(most):
    found = audit_loader(distributed, max_batches=most)
    assert [(each.check, each.severity) for each in found] == [(SHUFFLE, "serious")]
    remedy = found[SHUFFLE][0].remedy.partition("set_epoch=")[2].rstrip(".")
    assert not audit_loader(distributed, max_batches=most, set_epoch=eval(remedy))


def test_a_dataloader_with_a_loop_of_its_own_gets_its_batches():
    class Own(td.DataLoader):
        def __iter__(self):
            return (batch["x"] * 2 for batch in super().__iter__())

    sampler = td.DistributedSampler(Rows(), 2, 0)
    assert alarms(lambda: Own(Rows(), 8, sampler=sampler)) == {SHUFFLE}


@pytest.mark.parametrize("most", [200, 5])
def test_ids_that_are_out_of_order_in_their_file_are_no_shuffle(most):
    ids = np.random.default_rng(0).permutation(2000)[:N].tolist()
    assert alarms(lambda: torchs(Flow(ids=ids), 0), max_batches=most) == set()


def test_an_order_that_was_never_shuffled_is_only_a_note():
    for make in (partial(distributed, shuffle=False), lambda: torchs(Flow(), 0)):
        assert [(each.check, each.severity) for each in audit_loader(make)] == [
            ("same-order", "note")
        ]


def test_a_generator_that_is_seeded_for_each_epoch():
    def make():
        return torchs(Rows(), 0, shuffle=True, generator=torch.Generator().manual_seed(0))

    assert alarms(make) == set()
    assert alarms(make, set_epoch=lambda loader, _: loader.generator.manual_seed(0)) == {SHUFFLE}
    assert alarms(lambda: iter(make())) == {SHUFFLE}


def test_a_sampler_that_moves_on_at_its_end_is_not_blamed_for_being_left_early():
    class Sampler:
        seed = 0

        def __iter__(self):
            yield from np.random.default_rng(self.seed).permutation(N).tolist()
            self.seed += 1

    assert alarms(lambda: torchs(Rows(), 0, sampler=Sampler()), max_batches=4) == set()


@slow
def test_an_iterable_that_shuffles_alike_in_each_epoch():
    class Shuffling(Flow):
        def __iter__(self):
            self.rng.shuffle(self.ids)  # The same in all workers, as it must be.
            return super().__iter__()

    def make(**options):
        return torchs(Shuffling(FORMS["string"], in_turn, rng=random.Random(0)), **options)

    assert alarms(make) == {SHUFFLE}
    assert alarms(partial(make, persistent_workers=True)) == set()
    local = Flow(share=lambda ids, w, n: random.Random(0).sample(ids, len(ids))[w::n])
    assert alarms(lambda: torchs(local)) == {SHUFFLE}


def flipped(self, n):
    return PIXELS[n][:: 1 if self.rng.random() < 0.5 else -1].copy()


def uneven(self, n):
    return PIXELS[n] + self.rng.random(1 + n * 7 % 50).sum()


HELD = {
    "flip": lambda: Rows(flipped, np.random.default_rng(0)),
    "uneven": lambda: Rows(uneven, np.random.RandomState(0)),
    "python": lambda: Rows(flipped, random.Random(0)),
    "torch": lambda: Rows(lambda s, n: n + torch.rand(1, generator=s.rng), torch.Generator()),
    "global": lambda: Rows(lambda self, n: PIXELS[n] * MODULE_RNG.random()),
    "nested": lambda: td.Subset(td.ConcatDataset([Rows(flipped, random.Random(0))]), range(N)),
}


@slow
@pytest.mark.parametrize("kind", HELD)
def test_a_generator_that_the_dataset_holds(kind):
    def make(workers, **options):
        return lambda: torchs(HELD[kind](), workers, shuffle=True, **options)

    assert alarms(make(2)) == {WORKERS, EPOCHS}
    assert alarms(make(2, persistent_workers=True)) == {WORKERS}
    assert alarms(make(1)) == {EPOCHS}
    assert alarms(make(0)) == set()


@slow
def test_a_worker_that_lags_on_a_shared_sequence_does_not_repeat_an_epoch():
    def lagging(self, n):
        return PIXELS[n] + self.rng.random(1 + td.get_worker_info().id).sum()

    def make():
        return torchs(Rows(lagging, np.random.default_rng(0)), persistent_workers=True)

    assert alarms(make) == {WORKERS}


@slow
def test_the_generator_is_named():
    found = audit_loader(lambda: torchs(HELD["flip"]()))
    assert found[WORKERS][0].message == "Workers draw the same random numbers from dataset.rng."


@slow
@pytest.mark.parametrize(
    ("seed", "fresh", "persistent"),
    [
        (lambda worker: 0, {WORKERS, EPOCHS}, {WORKERS}),
        (lambda worker: worker, {EPOCHS}, set()),
        (lambda worker: torch.initial_seed() % 2**32, set(), set()),
    ],
)
def test_seeding_numpy_in_worker_init_fn(seed, fresh, persistent):
    def make(row=noisy, **options):
        init = lambda worker: np.random.seed(seed(worker))  # noqa: E731
        return lambda: torchs(Rows(row), shuffle=True, worker_init_fn=init, **options)

    assert alarms(make()) == fresh
    assert alarms(make(persistent_workers=True)) == persistent
    assert alarms(make(persistent_workers=True), max_batches=6) == persistent
    assert alarms(make(plain)) == set()


@slow
def test_the_remedy_for_a_held_generator_works():
    def init(worker):
        info = td.get_worker_info()
        info.dataset.rng = np.random.default_rng(info.seed)

    assert alarms(lambda: torchs(HELD["flip"](), shuffle=True, worker_init_fn=init)) == set()


def test_seeding_by_the_row_repeats_in_each_epoch():
    def row(self, n):
        random.seed(n)
        return n + random.random()

    assert alarms(lambda: torchs(Rows(row), 0)) == {EPOCHS}


@pytest.mark.parametrize("seed", [random.seed, np.random.seed, torch.manual_seed])
def test_one_seed_for_every_row(seed):
    def row(self, n):
        seed(0)
        return n + random.random() + np.random.rand() + torch.rand(())

    assert alarms(lambda: torchs(Rows(row), 0, shuffle=True)) == {EPOCHS}


@slow
def test_hugging_faces_datasets():
    import datasets

    table = datasets.Dataset.from_dict({"text": [f"row {n}" for n in range(N)], "y": LABELS[:N]})
    flow = table.to_iterable_dataset(4).shuffle(seed=0, buffer_size=20)
    assert alarms(lambda: torchs(table, shuffle=True)) == set()
    assert alarms(lambda: torchs(flow), set_epoch=lambda loader, n: flow.set_epoch(n)) == set()
    assert alarms(lambda: torchs(flow)) == {SHUFFLE}


@slow
def test_a_generator_in_collate_fn():
    rng = np.random.default_rng(0)
    make = partial(torchs, Rows(), collate_fn=lambda rows: rng.permutation(rows), shuffle=True)
    assert alarms(lambda: make()) == {WORKERS, EPOCHS}


@slow
def test_random_numbers_that_are_seen_only_in_the_batches():
    def make(workers=2, **options):
        dataset = Rows(lambda self, n: (n, self.rng.random(3)), np.random.default_rng(0))
        return Hidden(torchs(dataset, workers, **options))

    assert alarms(lambda: make(shuffle=True)) == {WORKERS, EPOCHS}
    assert alarms(lambda: make(shuffle=True, persistent_workers=True)) == {WORKERS}
    assert alarms(make) == {WORKERS, EPOCHS}
    assert alarms(lambda: make(0, shuffle=True)) == set()

    class Local(td.IterableDataset):
        def __iter__(self):
            rng, info = np.random.default_rng(0), td.get_worker_info()
            return ((n, rng.random()) for n in range(info.id, N, info.num_workers))

    assert WORKERS in alarms(lambda: torchs(Local()))


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "mask": (ids > 0).float(), "positions": ids.cumsum(1) * 0, "n": 8}


CORRECT = {
    "plain": (plain, None),
    "noise": (noisy, None),
    "flips": (lambda self, n: (PIXELS[n][:: random.choice([1, -1])].copy(), n % 2), None),
    "coins": (lambda self, n: (n, int(torch.randint(2, ())), np.random.randint(4)), None),
    "labels": (lambda self, n: (n % 4, n // 32, 0.5), None),
    "padding": (lambda self, n: torch.full([n % 5 + 1], n + 1), padded),
}


@slow
@pytest.mark.parametrize("kind", CORRECT)
def test_correct_loaders_raise_no_alarm(kind):
    row, collate = CORRECT[kind]
    unused = np.random.default_rng(0)
    for shuffle, persistent in itertools.product([False, True], repeat=2):
        options = {"shuffle": shuffle, "persistent_workers": persistent, "collate_fn": collate}
        make = partial(torchs, Rows(row, unused), **options)
        assert alarms(lambda: make()) == set()  # noqa: B023
        assert alarms(lambda: Hidden(make()), max_batches=10) == set()  # noqa: B023
    assert alarms(lambda: torchs(Flow(row, in_runs), collate_fn=collate)) == set()
    assert alarms(lambda w: Hidden(torchs(Flow(row, in_turn), w, collate_fn=collate))) == set()


@slow
def test_draws_with_replacement_and_unbatched_rows_raise_no_alarm():
    sampler = td.WeightedRandomSampler([1.0] * 12, N)
    assert not audit_loader(lambda: torchs(Rows(), 0, sampler=sampler))
    assert not audit_loader(lambda: torchs(Rows(), 0, None, shuffle=True))
    assert alarms(lambda: torchs(Flow(), 2, None)) == {DOUBLED}


@slow
def test_packhorses_dataloader():
    make = partial(ph.DataLoader, batch_size=8, num_workers=2)
    assert alarms(lambda: make(Rows(noisy), shuffle=True)) == set()
    assert alarms(lambda: make(Flow(noisy))) == set()  # It lets one worker go on alone.
    assert alarms(lambda: make(Flow(), worker_init_fn=abs)) == set()
    assert alarms(lambda: make(Flow(noisy, in_turn))) == set()
    assert alarms(lambda: make(HELD["flip"](), shuffle=True, worker_init_fn=abs)) == set()
    assert workers_of() == []


@pytest.mark.parametrize("most", [pytest.param(200, marks=slow), 3])
def test_packhorses_loader_raises_no_alarm_and_no_warning(most):
    docs = documents(np.arange(N) % 13 + 1)
    jittered = numbers(N).map(lambda row, rng: {"r": rng.random()}, random=True)
    for batches in (
        docs.shuffle(seed=0).pack(16).batch(2),
        docs.shuffle(seed=0).bucket(8),
        docs.stream(2).shuffle(seed=0).batch(8),
        jittered.shuffle(seed=0).batch(8),
    ):
        assert not audit_loader(partial(ph.Loader, batches), max_batches=most)
        list(ph.Loader(batches))  # It would warn if the audit had counted as training.
    for batches in (docs.bucket(8), jittered.batch(8)):
        assert alarms(partial(ph.Loader, batches), max_batches=most) == set()


def test_packhorses_loader_that_is_put_back_to_one_epoch():
    make = partial(ph.Loader, numbers(N).shuffle(seed=0).batch(8))
    assert alarms(make, set_epoch=lambda loader, _: loader.set_epoch(0)) == {SHUFFLE}


@slow
def test_packhorses_loader_with_a_generator_of_the_users():
    def make(dataset):
        batches = ph.from_dataset(dataset).shuffle(seed=0).batch(8)
        return lambda: ph.Loader(batches, workers=2, executor="processes")

    assert alarms(make(HELD["flip"]())) == set()
    assert alarms(make(Rows(noisy, np.random.default_rng(0)))) == set()
    assert workers_of() == []


def test_an_endless_loader_is_left_and_that_is_said():
    closed = []

    def make():
        try:
            yield from ([n, n + 1] for n in itertools.count(0, 2))
        finally:
            closed.append(True)

    found = audit_loader(make, max_batches=30)
    assert "the first 30 batches of each of 2 epochs" in found.limits[0]
    assert found.findings[0].sampled
    assert (found.splits["epoch 1"].rows, closed) == (60, [True, True])
    assert "early" not in str(audit_loader(lambda: range(30), max_batches=30))


def test_the_global_generators_and_the_loader_are_left_as_they_were():
    def draws():
        return random.random(), np.random.normal(), torch.rand(1).item()

    def seed(number):
        random.seed(number), np.random.seed(number), torch.manual_seed(number)
        draws()

    loader = torchs(Rows(noisy), 0, shuffle=True)
    seed(1)
    expected = draws()
    seed(1)
    audit_loader(lambda: seed(2) or loader)
    assert draws() == expected
    assert next(iter(loader))[0].shape == (8, 4, 4)


@slow
def test_an_error_in_the_loader_is_passed_on_and_its_workers_end():
    with pytest.raises(ZeroDivisionError):
        audit_loader(lambda: torchs(Rows(lambda self, n: 1 / (n - 40)), persistent_workers=True))
    assert multiprocessing.active_children() == []


@slow
def test_workers_that_are_spawned():
    dataset = td.TensorDataset(torch.arange(N))
    sampler = td.DistributedSampler(dataset, 1, 0)
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    assert alarms(lambda: td.DataLoader(dataset, 8, sampler=sampler, **options)) == {SHUFFLE}


def test_what_could_not_be_seen_is_said():
    assert "0 workers" in str(audit_loader(lambda: torchs(Rows(), 0)))
    assert "only 4 rows" in str(audit_loader(lambda: [[1, 2], [3, 4]]))
    assert "used up" in str(audit_loader(lambda: Hidden(iter(range(99)))))


@pytest.mark.parametrize(
    ("make", "options", "said"),
    [
        (td.DataLoader([1]), {}, "function that makes"),
        (lambda: None, {}, "must return a loader"),
        (list, {}, "no rows"),
        (lambda a, b: [], {}, "nothing else"),
        (list, {"max_batches": 0}, "max_batches"),
        (list, {"set_epoch": True}, "set_epoch"),
    ],
)
def test_refusals(make, options, said):
    with pytest.raises(ph.PackhorseError, match=said):
        audit_loader(make, **options)


def test_the_examples_of_a_repeated_shuffle_are_of_the_epochs_that_repeat():
    seeds = iter([0, 1, 1])
    found = audit_loader(lambda: iter(random.Random(next(seeds)).sample(range(N), N)), epochs=3)
    first, second = found[SHUFFLE][0].examples
    assert (first.place, second.place) == ("epoch 1, batch 0", "epoch 2, batch 0")
    assert first.text == second.text
