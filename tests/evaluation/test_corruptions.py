import numpy as np
import pytest
import torch

import fmc_utils as fmc

LOG_2 = np.log(2)


@pytest.mark.parametrize("method", fmc.ROTATION_METHODS)
def test_turn_accepts_every_image_type(tmp_path, make_random_tensor, method):
    pixels = (255 * make_random_tensor(3, 12, 16)).byte()
    pil_image = fmc.to_pil(pixels)
    path = tmp_path / "image.png"
    pil_image.save(path)
    expected = fmc.turn(pixels / 255, 30, method)
    for image in pixels, pil_image, np.asarray(pil_image), path, str(path):
        torch.testing.assert_close(fmc.turn(image, 30, method), expected)
    torch.testing.assert_close(fmc.turn(pixels[None], 30, method), expected[None])


# The gains are 0.5 : 1 : 2, divided by their maximum 2, or by their mean 7/6.
@pytest.mark.parametrize(("clip", "expected"), [(False, [51, 102, 204]), (True, [87, 175, 255])])
def test_tint_normalizes_gains_by_maximum_or_mean(clip, expected):
    gray_image = torch.full((3, 1, 1), 0.8)
    actual = 255 * fmc.tint(gray_image, (LOG_2, -LOG_2), clip)
    assert actual.flatten().tolist() == pytest.approx(expected)
