import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fmc_utils as fmc
from fmc_utils.images.geometry import make_disc_mask

ROTATION = fmc.Rotation()
ANGLES = st.floats(-720, 720)
RIGHT_ANGLES = st.integers(-8, 8).map(lambda k: 90 * k)


@pytest.fixture(scope="module")
def smooth_image(make_random_tensor):
    return F.interpolate(make_random_tensor(1, 3, 5, 5), 64, mode="bicubic").clamp(0, 1)[0]


@given(RIGHT_ANGLES, RIGHT_ANGLES)
def test_rotation_by_right_angles_is_an_exact_group_action(make_random_tensor, a, b):
    image = make_random_tensor(3, 5, 8)
    assert torch.equal(ROTATION(ROTATION(image, a), b), ROTATION(image, a + b))
    assert torch.equal(ROTATION(ROTATION(image, a), -a), image)


@given(ANGLES, ANGLES)
def test_rotation_composes_and_inverts_on_the_central_disc(smooth_image, a, b):
    disc_mask = F.pad(make_disc_mask(56), (4, 4, 4, 4))
    assert (ROTATION(ROTATION(smooth_image, a), b) - ROTATION(smooth_image, a + b))[
        :, disc_mask
    ].abs().mean() < 0.004
    assert (ROTATION(ROTATION(smooth_image, a), -a) - smooth_image)[
        :, disc_mask
    ].abs().mean() < 0.004


def test_rotation_by_a_positive_angle_is_counter_clockwise():
    right_edge_impulse = torch.zeros(3, 9, 9)
    right_edge_impulse[:, 4, 8] = 1
    assert ROTATION(right_edge_impulse, 90)[0, 0, 4] == 1
    assert divmod(int(ROTATION(right_edge_impulse, 45)[0].argmax()), 9) == (1, 7)


@pytest.mark.parametrize("angle", [10, 45, 135, 200, 315])
def test_rotation_of_a_non_square_image_matches_torchvision(smooth_image, angle):
    wide_image = smooth_image[:, :40]
    difference = ROTATION(wide_image, angle) - fmc.turn(wide_image, angle)
    assert difference[:, 8:-8, 20:-20].abs().mean() < 0.003


def test_rotation_near_90_degrees_swaps_height_and_width(make_random_tensor):
    assert ROTATION(make_random_tensor(3, 4, 6), 80).shape == (3, 6, 4)


def test_rotation_grid_has_equally_spaced_angles():
    assert fmc.Rotation(4).grid.tolist() == [0, 90, 180, 270]
    assert fmc.Rotation(8).grid.tolist() == list(range(0, 360, 45))
    assert ROTATION.grid.tolist() == list(range(360))


@pytest.mark.parametrize("n", [0, -4, 2.5, "8"])
def test_rotation_rejects_an_invalid_angle_count(n):
    with pytest.raises(ValueError, match="n must be an integer from 1 to 3600"):
        fmc.Rotation(n)
