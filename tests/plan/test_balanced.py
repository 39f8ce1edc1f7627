import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packhorse as ph


def sums(values, packs):
    return np.array([values[pack].sum() for pack in packs])


@given(st.data(), st.integers(1, 70), st.integers(0, 6), st.sampled_from(["balanced", "greedy"]))
def test_every_item_is_in_one_pack_within_both_budgets(data, capacity, most, method):
    items = data.draw(
        st.lists(st.tuples(st.integers(0, capacity), st.integers(0, most)), max_size=60)
    )
    lengths, images = np.array(items, np.int64).reshape(-1, 2).T
    packs = ph.pack_lengths(lengths, capacity, method=method, images=images, max_images=most)
    assert sorted(item for pack in packs for item in pack) == list(range(len(items)))
    assert all(len(p) and lengths[p].sum() <= capacity and images[p].sum() <= most for p in packs)


@pytest.mark.parametrize(("most", "slack"), [(18, 1.01), (8, 1.02), (5, 1.01)])
def test_packs_are_nearly_as_few_as_can_be_and_ranks_are_even(most, slack):
    rng = np.random.default_rng(most)
    images = rng.choice(5, 16384, p=[0.25, 0.5, 0.15, 0.06, 0.04])
    lengths = np.minimum(rng.lognormal(5, 0.8, 16384).astype(int) + 64 * images, 2048)
    packs = ph.pack_lengths(lengths, 2048, images=images, max_images=most)
    assert len(packs) <= slack * max(lengths.sum() / 2048, images.sum() / most)
    loads = sums(images, packs)[: len(packs) // 32 * 32].reshape(-1, 8, 4).sum(2)
    assert (loads.max(1) / loads.mean(1)).mean() < 1.06


def test_without_images_the_cost_of_attention_is_evened_out():
    lengths = np.minimum(np.random.default_rng(0).lognormal(5.6, 0.9, 20000).astype(int), 2048)

    def busiest(packs):
        loads = sums(lengths**2, packs)[: len(packs) // 32 * 32].reshape(-1, 8, 4).sum(2)
        return (loads.max(1) / loads.mean(1)).mean()

    even, greedy = (ph.pack_lengths(lengths, 2048, method=each) for each in ("balanced", "greedy"))
    assert busiest(even) - 1 < 0.7 * (busiest(greedy) - 1)
    assert len(even) <= 1.01 * lengths.sum() / 2048


def test_what_does_not_fit_is_refused():
    with pytest.raises(ph.DataError, match="Item 1: its images must be from 0 to max_images, 2"):
        ph.pack_lengths([1, 1], 9, images=[0, 3], max_images=2)
    with pytest.raises(ph.PipelineError, match="knows only one budget"):
        ph.pack_lengths([1], 9, images=[0], max_images=2, method="ffd")
