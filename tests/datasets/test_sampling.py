from hypothesis import given
from hypothesis import strategies as st

import fmc_utils as fmc


@given(st.permutations(list(fmc.demo_photos().values())), st.integers(1, 6), st.integers(0, 99))
def test_sample_is_order_independent_and_nested(images, n, seed):
    selected = set(fmc.sample(images, n, seed))
    assert len(selected) == n
    assert selected == set(fmc.sample(images[::-1], n, seed))
    assert selected < set(fmc.sample(images, n + 1, seed))


def test_item_rng_depends_on_name_and_seed():
    draws = [fmc.item_rng(name, seed).random() for name, seed in (("a", 0), ("b", 0), ("a", 1))]
    assert len(set(draws)) == 3
    assert fmc.item_rng("a", 0).random() == draws[0]
