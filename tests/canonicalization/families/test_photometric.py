import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fmc_utils as fmc

COLOR = fmc.ColorCast()
CONTRAST = fmc.Contrast()
LOG_SHIFTS = st.floats(-1, 1)
COLOR_CASTS = st.tuples(LOG_SHIFTS, LOG_SHIFTS)


@given(COLOR_CASTS, COLOR_CASTS)
def test_color_cast_parameters_add_and_preserve_the_maximum(make_random_tensor, a, b):
    image = 0.8 * make_random_tensor(3, 5, 7)
    composed = COLOR(COLOR(image, a), b)
    torch.testing.assert_close(composed, COLOR(image, np.add(a, b)), atol=1e-5, rtol=0)
    assert composed.max() == pytest.approx(image.max())


@given(LOG_SHIFTS, LOG_SHIFTS)
def test_contrast_parameters_add(make_random_tensor, a, b):
    image = make_random_tensor(3, 5, 7)
    torch.testing.assert_close(CONTRAST(CONTRAST(image, a), b), CONTRAST(image, a + b))
    torch.testing.assert_close(CONTRAST(image, np.log(2)), image**2)


def test_photometric_families_preserve_the_identity_and_black_images_exactly(make_random_tensor):
    image = make_random_tensor(3, 5, 7)
    black = torch.zeros(3, 2, 2, requires_grad=True)
    assert torch.equal(COLOR(image, (0, 0)), image)
    assert torch.equal(CONTRAST(image, 0), image)
    for output in COLOR(black, (1, -1)), CONTRAST(black, -2):
        assert not output.any()
        assert torch.autograd.grad(output.sum(), black)[0].isfinite().all()


def test_photometric_limit_sets_the_grid_range():
    assert [family.grid.max() for family in (COLOR, CONTRAST, fmc.ColorCast(0.5))] == [1, 2, 0.5]
    for limit in 0, -1, float("nan"), "1", 9:
        with pytest.raises(ValueError, match="limit must be"):
            fmc.Contrast(limit)


@pytest.mark.parametrize(
    ("family", "params"), [(COLOR, 0.5), (COLOR, (1, np.nan)), (CONTRAST, (1, 1)), (CONTRAST, 1e9)]
)
def test_photometric_families_reject_invalid_parameters(make_random_tensor, family, params):
    with pytest.raises(ValueError, match=r"must be (a pair|one number)"):
        family(make_random_tensor(3, 2, 2), params)
