"""Baseline corrections of color and contrast: gray-world, white-patch and mid-gray."""

import numpy as np

from fmc_utils.images.color import rgb_to_log_chroma
from fmc_utils.images.io import ImageLike, as_image

HALF_QUANTIZATION_STEP = 1 / 510  # of an 8-bit image in [0, 1]


def gray_world(image: ImageLike) -> tuple[float, ...]:
    """Estimate a color correction by assuming that the scene's mean color is gray.

    Args:
        image: One RGB image: a tensor [3, H, W], an array [H, W, 3], a PIL image or a path.

    Returns:
        The `ColorCast` parameters (u, v), in log-chroma, that equalize the channel means.
        They are (0, 0) if a channel's mean is zero.

    Raises:
        ValueError: If `image` is invalid.
    """
    return _compute_neutralizing_chroma(_flatten_pixels(image).mean(1))


def white_patch(image: ImageLike, percentile: float = 100) -> tuple[float, ...]:
    """Estimate a color correction by assuming that the scene's brightest color is white.

    Args:
        image: One RGB image: a tensor [3, H, W], an array [H, W, 3], a PIL image or a path.
        percentile: The percentile of each channel to equalize, from 0 to 100 (the maximum).

    Returns:
        The `ColorCast` parameters (u, v), in log-chroma, that equalize the channels at
        `percentile`. They are (0, 0) if a channel is zero there.

    Raises:
        ValueError: If `image` is invalid, or `percentile` is outside [0, 100].
    """
    illuminant = np.percentile(_flatten_pixels(image), percentile, axis=1)
    return _compute_neutralizing_chroma(illuminant)


def mid_gray(image: ImageLike) -> float:
    """Estimate a gamma correction by assuming that the scene's median value is 0.5.

    Args:
        image: One RGB image: a tensor [3, H, W], an array [H, W, 3], a PIL image or a path.

    Returns:
        The `Contrast` parameter, log γ, that maps the median over all channels to 0.5. It is
        finite even if the median is 0 or 1.

    Raises:
        ValueError: If `image` is invalid.
    """
    median = np.median(_flatten_pixels(image))
    median = np.clip(median, HALF_QUANTIZATION_STEP, 1 - HALF_QUANTIZATION_STEP)
    return float(np.log(np.log(0.5) / np.log(median)))


def _flatten_pixels(image: ImageLike) -> np.ndarray:
    """Return the pixels as a float array [3, H * W] in [0, 1]."""
    return as_image(image).detach().flatten(1).cpu().numpy()


def _compute_neutralizing_chroma(color: np.ndarray) -> tuple[float, ...]:
    """Return the log-chroma shift (u, v) that makes the RGB vector `color` achromatic."""
    if not color.all():
        return (0.0, 0.0)
    return tuple((-rgb_to_log_chroma(color)).tolist())
