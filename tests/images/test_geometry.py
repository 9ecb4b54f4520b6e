import torch
from hypothesis import given
from hypothesis import strategies as st

import fmc_utils as fmc
from fmc_utils.images.geometry import crop_center_square


@given(st.integers(1, 90), st.integers(1, 90), st.integers(0, 10))
def test_object_crop_centers_at_200_px_and_is_idempotent(height, width, margin):
    image = torch.ones(3, 100, 100)
    image[:, margin : margin + height, 10 : 10 + width] = 0.2
    crop = fmc.object_crop(image)
    coordinates = (crop[0] < 0.5).nonzero()
    start = coordinates.amin(0)
    stop = coordinates.amax(0) + 1
    assert crop.shape == (3, 256, 256)
    assert (stop - start).max() == 200
    assert (start + stop - 256).abs().max() <= 1
    torch.testing.assert_close(fmc.object_crop(crop), crop)


@given(st.integers(1, 40), st.integers(1, 40), st.floats(0.5, 1))
def test_crop_center_square_commutes_with_rot90(make_random_tensor, height, width, crop_fraction):
    image = make_random_tensor(3, height, width)
    rotated_first = crop_center_square(image.rot90(1, (1, 2)), 16, crop_fraction)
    torch.testing.assert_close(
        rotated_first, crop_center_square(image, 16, crop_fraction).rot90(1, (1, 2))
    )
