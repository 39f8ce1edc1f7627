import itertools
import os
import random
import threading

import datasets
import numpy as np
import pytest
import torch
from helpers import documents, eventually, loader, numbers, same_batches, write_jsonl

import packhorse as ph

LENGTHS = [n * n % 23 for n in range(150)]


def counting(shard):
    return ({"x": 100 * shard + n} for n in range(100))


def xs(rows):
    return [int(row["x"]) for row in rows]


def epochs(stream, count=2):
    source = loader(stream.batch(10**6))
    return [next(iter(source.take(1)))["x"].tolist() for _ in range(count)]


@pytest.mark.parametrize(
    "end",
    [
        lambda data: data.batch(7, labels=True, side="left"),
        lambda data: data.batch(7, max_length=9, overflow="drop"),
        lambda data: data.bucket(max_tokens=60),
        lambda data: data.pack(16, overflow="truncate").batch(3),
        lambda data: data.pack(16, method="greedy", layout="flat").batch(3),
    ],
)
def test_the_batches_are_those_of_a_dataset(end):
    docs = documents(LENGTHS)
    made = ph.from_generator(lambda: iter(docs))
    for stream in (docs.stream(shards=4), made):
        assert same_batches(loader(end(stream)), loader(end(docs)))


@pytest.mark.parametrize("stride", [3, 8, 200])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tail": "pad"},
        {"tail": "pad", "labels": True},
        {"within_documents": True, "tail": "pad"},
    ],
    ids=str,
)
def test_the_windows_are_those_of_a_dataset(stride, options):
    docs = documents(LENGTHS)
    loaders = [
        loader(data.windows(8, stride=stride, **options).batch(5))
        for data in (ph.from_generator(lambda: iter(docs)), docs)
    ]
    for ours, theirs in zip(*loaders, strict=True):
        assert ph.testing.same_batch(dict(ours), dict(theirs))
        assert ours.step_targets == theirs.step_targets


def test_operators_are_lazy_even_on_a_stream_with_no_end():
    def endless():
        return ({"text": str(n)} for n in itertools.count())

    stream = (
        ph.from_generator(endless).filter(lambda row: int(row["text"]) % 2).skip(2).take(10**12)
    )
    batch = next(iter(loader(stream.tokenize("bytes").map(lambda row: {"y": 1}).batch(2))))
    assert (batch["input_ids"].tolist(), batch["y"].tolist()) == ([[53, 256], [55, 256]], [1, 1])


def test_a_batched_map_may_change_the_number_of_rows():
    twice = ph.from_generator(counting, 2).map(
        lambda rows: {"x": np.repeat(rows["x"], 2)}, batched=True
    )
    assert xs(twice) == np.repeat(np.arange(200), 2).tolist()


def test_each_epoch_and_each_pass_has_every_row_in_a_new_order():
    stream = ph.from_generator(counting, 5).shuffle(seed=1, buffer=60, open_blocks=3)
    first, second = epochs(stream)
    assert first != second
    assert first == xs(stream) != xs(ph.from_generator(counting, 5).shuffle(2, buffer=60))
    assert len({x // 100 for x in first[:60]}) == 3
    passes = np.reshape(xs(stream.repeat(3)), (3, 500))
    assert (np.sort([first, second, *passes]) == np.arange(500)).all()
    assert len({tuple(each) for each in passes}) == 3
    assert xs(numbers(3).repeat().take(7)) == [0, 1, 2, 0, 1, 2, 0]


def test_a_subset_after_a_shuffle_keeps_its_rows():
    stream = ph.from_generator(counting, 5).shuffle(buffer=50)
    (held, again), (rest, _) = epochs(stream.take(70)), epochs(stream.skip(70))
    assert held + rest == xs(stream)
    assert held != again
    assert sorted(held) == sorted(again)


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        buffer = torch.zeros(2)
        for n in range(150):
            yield buffer.fill_(n), n


def test_iterables_of_torch_and_of_datasets():
    x, y = next(iter(ph.Loader(ph.stream(Rows()).batch(150))))
    assert x[:, 0].tolist() == y.tolist() == list(range(150))
    theirs = datasets.Dataset.from_dict({"x": range(40)}).to_iterable_dataset(num_shards=4)
    assert (ph.stream(theirs).num_shards, xs(ph.stream(theirs))) == (4, list(range(40)))


def test_an_iterator_is_read_once_and_has_no_state():
    stream = ph.stream({"x": n, "y": 0} for n in range(17_000))
    source = loader(stream.select_columns("x").batch(1000))
    with pytest.raises(ph.StateError, match=r"only once.*from_generator"):
        source.state_dict()
    assert np.concatenate([batch["x"] for batch in source]).tolist() == list(range(17_000))
    with pytest.raises(ph.PipelineError, match="can't begin again"):
        list(source)


def test_the_way_back_to_a_dataset(tmp_path):
    stream = ph.from_generator(lambda: ({"text": str(n)} for n in range(200))).tokenize("bytes")
    for data in (stream.cache(), stream.save(tmp_path / "s"), ph.read(tmp_path / "s")):
        assert (len(data), data.eos_id, data[42]["input_ids"].tolist()) == (200, 256, [52, 50, 256])
    with pytest.raises(ph.PipelineError, match="no end"):
        stream.repeat().cache()


@pytest.mark.parametrize("executor", ["threads", "processes"])
@pytest.mark.slow
def test_one_file_keeps_every_worker_busy_and_they_change_nothing(tmp_path, executor):
    def worker(row):
        return {"by": os.getpid() * 1000 + threading.get_ident() % 997}

    def noisy(row, rng):
        return {"r": rng.random()}

    write_jsonl(tmp_path / "a.jsonl", [{"x": n, "text": "a" * (n % 9)} for n in range(1500)])
    stream = ph.stream(tmp_path).shuffle(buffer=300).map(noisy, random=True)
    stream = stream.filter(lambda row: row["r"] < 0.7).tokenize("bytes").map(noisy, random=True)
    mixed = ph.mix({"a": stream.select_columns("x"), "b": numbers(300).map(lambda row: row)})
    for batches in (stream.batch(16), mixed.batch(16)):
        with loader(batches, workers=2, executor=executor) as workers:
            assert same_batches(workers.take(30), loader(batches, workers=0).take(30))
    if executor == "processes":
        early = ph.stream(tmp_path).map(worker).filter(lambda row: True).select_columns("by")
        with loader(early.batch(1500), workers=2, executor=executor) as workers:
            assert os.getpid() not in next(iter(workers))["by"] // 1000


def test_no_thread_outlives_its_loader(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"x": n} for n in range(9000)])
    with loader(ph.stream(tmp_path).shuffle(buffer=100).batch(4)) as source:
        list(source.take(3))
    eventually(lambda: not [t for t in threading.enumerate() if t.name == "packhorse-ahead"])


def test_a_generator_that_fails_is_named_or_skipped():
    def failing(shard):
        yield from itertools.islice(counting(shard), 70 if shard == 1 else 100)
        if shard == 1:
            raise OSError("gone")

    batches = ph.from_generator(failing, 3).batch(9)
    with pytest.raises(OSError, match="gone") as caught:
        list(loader(batches))
    assert caught.value.__notes__ == ["failing, shard 1, row 71: raised in its generator."]
    source = loader(batches, on_error="skip")
    assert sum(len(batch.rows) for batch in source) == 270
    assert source.stats().skipped_shards == 1


def test_a_row_that_fails_a_filter_is_skipped_alone():
    source = loader(
        ph.from_generator(counting, 1).filter(lambda row: 1 / (row["x"] - 5)).batch(200),
        on_error="skip",
    )
    assert [len(batch.rows) for batch in source] == [99]
    assert source.stats().skipped_rows == 1


def test_the_global_generators_are_seeded_for_a_generator():
    stream = ph.from_generator(lambda: ({"x": random.randrange(10**9)} for _ in range(99)))
    first, second = epochs(stream)
    assert first == xs(stream) != second


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda stream: len(loader(stream)), "has no length"),
        (lambda stream: loader(stream)[0], "has no length"),
        (lambda stream: stream.split({"a": 1}), "can't be split"),
        (lambda stream: stream.batch(2).shuffle(), r"Write data\.shuffle"),
        (lambda stream: stream.map(lambda row: {"y": "a"}).batch(2, labels="y"), r"ph\.Classes"),
        (lambda stream: ph.from_generator(iter(stream)), "without calling it"),
        (lambda stream: list(loader(stream.pack(4).batch(1))), "token ids"),
    ],
)
def test_what_a_stream_can_not_do_is_refused(use, message):
    with pytest.raises(ph.PackhorseError, match=message):
        use(ph.from_generator(counting, 1))


def test_a_datasets_iterable_is_cut_into_shards_only_where_that_keeps_its_rows():
    plain = datasets.Dataset.from_dict({"x": range(100)}).to_iterable_dataset(num_shards=4)
    numbered = plain.map(lambda row, index: {"x": -index}, with_indices=True)
    for theirs in (
        plain.take(10),
        plain.skip(10),
        numbered,
        plain.filter(lambda row: row["x"] % 2),
    ):
        assert xs(ph.stream(theirs)) == xs(theirs)
    assert ph.stream(theirs).num_shards == 4


def test_a_shuffle_that_cannot_permute_the_shards_warns():
    with pytest.warns(ph.PackhorseWarning, match="only the buffer is shuffled"):
        ph.from_generator(counting, 2).skip(5).shuffle()


@pytest.mark.parametrize(
    "noisy",
    [
        lambda rows: rows.map(lambda row, rng: {"noise": rng.random()}, random=True),
        lambda rows: rows.map(lambda row: {"noise": np.random.random()}),
    ],
    ids=["rng", "global"],
)
def test_a_subset_does_not_repeat_the_draws_of_a_map_before_it(noisy):
    def two_epochs(rows):
        batches = loader(rows.batch(5), workers=0)
        return [batch["noise"].tolist() for _ in range(2) for batch in batches]

    stream = ph.from_generator(counting, 2)
    with pytest.raises(ph.PipelineError, match=r"Put the map after them; .* put \.cache\(\) after"):
        two_epochs(noisy(stream).filter(bool).take(5))
    first, second = two_epochs(noisy(stream.filter(bool).take(5)))
    assert first != second
    first, second = two_epochs(noisy(stream).filter(bool).take(5).cache())
    assert first == second
