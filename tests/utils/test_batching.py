import torch
from hypothesis import given
from hypothesis import strategies as st

from fmc_utils.utils.batching import batch_by_pixel_count, map_batches


@given(st.lists(st.sampled_from([(2, 3), (3, 2), (900, 900)]), min_size=1, max_size=20))
def test_map_batches_keeps_order_for_mixed_shapes(shapes):
    images = (torch.full((1, *shape), float(i)) for i, shape in enumerate(shapes))
    assert map_batches(lambda x: x[:, 0, 0, 0], images).tolist() == list(range(len(shapes)))


def test_batch_by_pixel_count_isolates_large_images(monkeypatch):
    monkeypatch.setenv("FMC_BATCH_SIZE", "4")
    small = torch.empty(3, 32, 32)
    large = torch.empty(3, 500, 500)
    assert [len(batch) for batch in batch_by_pixel_count([small] * 9)] == [4, 4, 1]
    assert [len(batch) for batch in batch_by_pixel_count([large] * 3)] == [1, 1, 1]
