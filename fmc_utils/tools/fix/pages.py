"""Orient pages, receipts, screenshots and charts by their text."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from fmc_utils.images.io import load_preview
from fmc_utils.models.text_orientation import TextOrientationNetwork, load_text_orientation

HISTOGRAM_BIN_COUNT = 32
BACKGROUND_BIN_COUNT = 6  # the width of the band of gray levels that counts as one background
MIN_BACKGROUND_FRACTION = 0.5
PAGE_SIDE = 1280  # pixels along the shorter side of the image that is read
MIN_TEXT_TILE_COUNT = 16  # of up to 72
EVIDENCE_SCALE = 2.5  # below the calibrated 3.5, which rotated an upright tuning image


def estimate_page_probabilities(path: Path, preview: Tensor) -> list[float] | None:
    """Estimate the rotation that makes an image's text upright, if the image is mostly text.

    Args:
        path: The image file, which is decoded again at a higher resolution if it may be a page.
        preview: The image at a low resolution, [3, H, W] in [0, 1].

    Returns:
        The probabilities of counter-clockwise rotations by 0°, 90°, 180° and 270°, or None if the
        image has no uniform background or too little text.
    """
    if compute_background_fraction(preview) < MIN_BACKGROUND_FRACTION:
        return None
    votes = _get_network().count_votes(load_preview(path, PAGE_SIDE).mean(0))
    if votes.sum() < MIN_TEXT_TILE_COUNT:
        return None
    # Tiles of one page are not independent, so the evidence grows as the root of their number.
    return (EVIDENCE_SCALE * votes / votes.sum().sqrt()).softmax(0).tolist()


def compute_background_fraction(image: Tensor) -> float:
    """Return the fraction of an RGB image's pixels in its most common band of gray levels."""
    gray = image.mean(0)
    histogram = torch.histc(gray, HISTOGRAM_BIN_COUNT, 0, 1) / gray.numel()
    return float(histogram.unfold(0, BACKGROUND_BIN_COUNT, 1).sum(1).max())


@cache
def _get_network() -> TextOrientationNetwork:
    with torch.inference_mode(False):
        return load_text_orientation()
