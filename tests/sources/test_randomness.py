import random

import numpy as np
import pytest
import torch
from helpers import loader, numbers, output_of, python, same_batches
from scipy import stats

from packhorse.sources import random_internals


def own(row, rng):
    return {"r": rng.random(dtype=np.float32) * np.ones(1)}


def shared(row):
    return {"r": np.array([random.gauss(0, 1), np.random.standard_normal(), torch.randn(1).item()])}


def drawn(batches):
    return np.concatenate([batch["r"] for batch in batches])


def test_each_visit_draws_afresh_whatever_the_batch_size():
    data = numbers(1).select([0] * 500).map(own, random=True)
    source = loader(data.shuffle(seed=0).batch(7))
    first, second = drawn(source), drawn(source)
    other_seed = drawn(loader(data.shuffle(seed=1).batch(7)))
    every = np.concatenate([first, second, other_seed]).ravel()
    assert len(set(every)) == 1500
    assert stats.kstest(every, "uniform").pvalue > 1e-3
    assert np.array_equal(drawn(loader(data.shuffle(seed=0).batch(64))), first)


def test_two_random_maps_are_independent_and_a_generator_can_spawn():
    data = numbers(3).map(own, random=True).rename_columns({"r": "first"}).map(own, random=True)
    assert all(row["r"] != row["first"] for row in data)
    spawning = numbers(2).map(lambda row, rng: own(row, rng.spawn(1)[0]), random=True)
    first, again = (loader(spawning.batch(2))[0]["r"].ravel().tolist() for _ in range(2))
    assert (first, first[0] != first[1]) == (again, True)


def test_a_batched_random_map_differs_from_batch_to_batch():
    noisy = numbers(8).map(lambda c, rng: {"r": rng.random(len(c["x"]))}, batched=True, random=True)
    assert len(set(drawn(loader(noisy.batch(2))))) == 8


def test_global_generators_repeat_inline_in_processes_and_over_a_resume(route):
    batches = (
        numbers(12)
        .map(shared)
        .map(lambda row, rng: {"s": rng.random()}, random=True)
        .shuffle()
        .batch(3)
    )
    inline = list(loader(batches, workers=0).take(8))
    assert len(set(drawn(inline).ravel())) == 72
    with loader(batches, workers=2) as source:
        assert same_batches(source.take(5), inline[:5])
        resumed = loader(batches, workers=0)
        resumed.load_state_dict(source.state_dict())
    assert same_batches(resumed.take(3), inline[5:])


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("normals", [1, 2])
@pytest.mark.parametrize("known_layout", [True, False])
def test_the_trainers_generators_are_left_as_they_were(monkeypatch, bits, normals, known_layout):
    if not known_layout:
        monkeypatch.setattr(random_internals, "_python_memory", lambda: None)
        monkeypatch.setattr(random_internals, "_numpy_memory", lambda bits: None)

    def train(batches):
        random.seed(1)
        torch.manual_seed(1)
        np.random.set_bit_generator(bits(1))
        return [[shared(None)["r"].tolist() for _ in range(normals)] for _ in batches]

    original = np.random.get_bit_generator()
    try:
        assert train(loader(numbers(5).map(shared).batch(1), workers=0)) == train(range(5))
    finally:
        np.random.set_bit_generator(original)


@pytest.mark.slow
def test_code_that_imports_torch_by_itself_is_repeatable_from_its_first_batch():
    code = """
        import packhorse as ph
        def draw(row):
            import torch
            return {"r": torch.rand(1).item()}
        loader = ph.Loader(ph.from_dict({"x": [0]}).map(draw).batch(1), tensors="numpy")
        print(loader[0]["r"] == loader[0]["r"])
    """
    assert output_of(python(code)).strip() == "[ True]"
