import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fmc_utils as fmc


@given(st.tuples(st.floats(-1, 1), st.floats(-1, 1)))
def test_gray_world_and_white_patch_invert_a_cast_on_a_gray_image(make_random_tensor, cast):
    tinted_image = fmc.tint(make_random_tensor(1, 20, 20).expand(3, -1, -1), cast)
    for estimate_correction in fmc.gray_world, fmc.white_patch:
        assert fmc.cast_scores(cast, estimate_correction(tinted_image))["chroma_error"] < 0.03
        assert estimate_correction(torch.zeros(3, 2, 2)) == (0, 0)


def test_mid_gray_inverts_gamma_on_a_linear_ramp():
    ramp = torch.linspace(0, 1, 101).expand(3, 1, -1)
    assert fmc.mid_gray(fmc.gamma(ramp, 0.7)) == pytest.approx(-0.7, abs=0.01)
