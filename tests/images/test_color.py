import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fmc_utils.images.color import (
    log_chroma_to_illuminant,
    quantize_image,
    rgb_to_log_chroma,
    to_uint8,
)

CASTS = st.tuples(st.floats(-1, 1), st.floats(-1, 1))


def test_log_chroma_to_illuminant_matches_a_known_value():
    norm = np.sqrt(0.5**2 + 1 + 2**2)
    assert log_chroma_to_illuminant((np.log(2), -np.log(2))).tolist() == pytest.approx(
        [0.5 / norm, 1 / norm, 2 / norm]
    )


@given(CASTS)
def test_rgb_to_log_chroma_inverts_log_chroma_to_illuminant(cast):
    assert rgb_to_log_chroma(log_chroma_to_illuminant(cast)) == pytest.approx(cast, abs=1e-6)


def test_to_uint8_rounds_to_nearest_and_clips():
    actual = to_uint8(torch.tensor([-0.5, 0.4 / 255, 0.6 / 255, 1.0, 1.5]))
    assert actual.dtype == torch.uint8
    assert actual.tolist() == [0, 0, 1, 255, 255]


@pytest.mark.parametrize("max_value", [255, 65535])
def test_quantize_image_rounds_to_levels_without_changing_input(max_value):
    image = torch.tensor([0.4, 0.6, 100.2]) / max_value
    original = image.clone()
    assert torch.equal(quantize_image(image, max_value), torch.tensor([0, 1, 100]) / max_value)
    assert torch.equal(image, original)
