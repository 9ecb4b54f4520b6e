import torch
from hypothesis import given
from hypothesis import strategies as st

import fmc_utils as fmc


@given(st.integers(0, 1000), st.integers(1, 40))
def test_pool_returns_nearest_view_with_periodic_azimuth(seed, view_count):
    views = fmc.Ranges().sample(view_count, seed)
    perturbed_views = views + torch.tensor([0.01, 360, 0.01, 0, 0, 0])
    assert fmc.Pool(views, torch.arange(view_count)).render(perturbed_views).tolist() == list(
        range(view_count)
    )
