import numpy as np

from packhorse.sources import random_internals


def test_the_generators_lie_in_memory_as_expected():
    assert random_internals._python_memory() is not None
    assert random_internals._numpy_memory(np.random.MT19937(0)) is not None


def test_numpys_global_generator_and_the_bits_of_any_are_found():
    assert random_internals.global_random_state() is np.random.random.__self__
    bits = np.random.PCG64(0)
    for generator in (bits, np.random.RandomState(bits), np.random.Generator(bits)):
        assert random_internals.bit_generator_of(generator) is bits
