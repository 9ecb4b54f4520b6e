"""The inputs of the color and contrast probes.

These are classical estimates of an image's illuminant or gamma, and features that indicate which
estimate is reliable. None depends on the image's size, or on the position of its content.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fmc_utils.images.color import rgb_to_log_chroma

TARGET_SAMPLE_COUNT = 96 * 96  # the approximate number of pixels sampled from an image
QUANTIZATION_STEP = 1 / 255
CLIPPING_THRESHOLD = 1 - 2 * QUANTIZATION_STEP
QUANTILE_LEVELS = np.array([0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99, 0.997, 1])
TOP_PIXEL_FRACTIONS = (0.01, 0.1)
TIE_TOLERANCE = 1e-4
MEAN_SHIFT_BANDWIDTHS = (0.4, 0.2, 0.1, 0.1, 0.05)  # in log-chroma, one for each iteration
TONE_BIN_EDGES = (-4, -3, -2, -1.25, -0.5, 0, 0.5, 1, 1.5)  # of log(−log x)

# These floors and offsets keep sums of weights positive, and ratios and logarithms finite.
MASK_WEIGHT_FLOOR = np.float32(1e-4)
WEIGHT_EPSILON = 1e-9
FRACTION_OFFSET = 1e-3
DISPERSION_OFFSET = 0.01
GRADIENT_STD_OFFSET = 0.02

MAX_GRAPHIC_COLOR_COUNT = 24  # so few colors indicate a graphic, which has no illuminant
MIN_RELATIVE_STD = 0.02  # less variation indicates a flat color with noise
COLOR_CODE_BITS = 12  # per channel, when counting distinct colors


class PhotometricFeatures(NamedTuple):
    """The inputs of `EstimateFusionNetwork` for one image.

    Attributes:
        estimates: K estimates of the shift in the family's parameters, of shape [K, D].
        features: Auxiliary statistics, of shape [C].
        is_valid: False if a shift can't be detected in this image.
    """

    estimates: np.ndarray
    features: np.ndarray
    is_valid: bool


def extract_color_features(image: Tensor) -> PhotometricFeatures:
    """Estimate the illuminant by gray-world, white-patch, gray-edge and related methods.

    Args:
        image: RGB in [0, 1], of shape [3, H, W].

    Returns:
        Log-chroma estimates, with and without clipped pixels, and their features. They are invalid
        for a graphic, a flat or grayscale image, and an image with an empty channel.
    """
    pixels, right, below = _sample_pixels(image)
    channel_max = image.amax((1, 2)).cpu().numpy()
    edges = np.abs(right - pixels) + np.abs(below - pixels)
    is_clipped = pixels > CLIPPING_THRESHOLD
    unclipped_weights = _mask_to_weights(~is_clipped.any(0))
    log_pixels = np.log(pixels + QUANTIZATION_STEP)
    brightness = log_pixels.sum(0)
    chroma = log_pixels[1] - log_pixels[::2]
    relative_intensity = pixels.min(0) / (pixels.mean() + QUANTIZATION_STEP)
    exposure_weights = np.minimum(relative_intensity, 1) * unclipped_weights

    # On a gray surface, shading changes all three channels by the same factor.
    log_neighbors = np.log(right + QUANTIZATION_STEP) + np.log(below + QUANTIZATION_STEP)
    log_gradients = log_neighbors - 2 * log_pixels
    gradient_std = log_gradients.std(0) + GRADIENT_STD_OFFSET
    grayness = exposure_weights * np.abs(log_gradients.mean(0)) / gradient_std

    illuminants = [
        pixels.mean(1),  # gray-world
        channel_max,  # white-patch
        *_compute_quantiles(pixels),
        np.exp(log_pixels.mean(1)),  # geometric mean
        _compute_power_mean(pixels, 4),  # shades of gray
        _compute_power_mean(edges, 1),  # gray-edge
        _compute_power_mean(edges, 2),
        pixels @ unclipped_weights / unclipped_weights.sum(),
        edges @ unclipped_weights / unclipped_weights.sum(),
    ]
    for scores in brightness, brightness + np.log(unclipped_weights), grayness:
        illuminants += _average_top_pixels(pixels, scores)
    estimates = list(rgb_to_log_chroma(np.array(illuminants) + QUANTIZATION_STEP / 8))

    mode_supports = []
    highlight_weights = unclipped_weights * np.exp(brightness - brightness.max())
    for weights in exposure_weights, exposure_weights * grayness, highlight_weights:
        mode, support = _find_chroma_mode(chroma, weights + WEIGHT_EPSILON)
        estimates.append(mode)
        mode_supports.append(support)

    # Many pixels lie at a channel's maximum if the image was clipped before the cast.
    is_at_max = pixels >= channel_max[:, None] * CLIPPING_THRESHOLD
    is_black = pixels < QUANTIZATION_STEP
    masks = [
        *is_clipped,
        is_clipped.any(0),
        is_clipped.all(0),
        *is_at_max,
        is_at_max.all(0),
        *is_black,
    ]
    features = [
        *mode_supports,
        *np.log(np.mean(masks, 1) + FRACTION_OFFSET),
        *np.log(chroma.std(1) + DISPERSION_OFFSET),
        *channel_max,
        *np.log(np.mean(illuminants, 1) + QUANTIZATION_STEP),
        np.log((chroma[0] - chroma[1]).std() + DISPERSION_OFFSET),
    ]

    is_grayscale = np.ptp(pixels, axis=0).max() < QUANTIZATION_STEP / 2
    has_all_channels = channel_max.min() > QUANTIZATION_STEP
    is_valid = _is_photographic(pixels) and not is_grayscale and has_all_channels
    return PhotometricFeatures(np.array(estimates), np.array(features), is_valid)


def extract_contrast_features(image: Tensor) -> PhotometricFeatures:
    """Estimate log γ by quantiles and means of log(−log x), which a gamma curve translates.

    Args:
        image: RGB in [0, 1], of shape [3, H, W].

    Returns:
        The estimates and their features. They are invalid for a graphic or a flat image.
    """
    pixels, right, below = _sample_pixels(image, keep_black=True)
    tones = _to_log_log(pixels)
    edges = np.abs(_to_log_log(right) - tones) + np.abs(_to_log_log(below) - tones)
    is_unclipped = (pixels > QUANTIZATION_STEP / 2) & (pixels < 1 - QUANTIZATION_STEP / 2)
    unclipped_weights = _mask_to_weights(is_unclipped)
    min_tones = tones.min(0)
    mean_tones = tones.mean(0)
    max_tones = tones.max(0)
    estimates = [
        *_compute_quantiles(np.stack([min_tones, mean_tones, max_tones])).ravel(),
        np.average(tones, weights=unclipped_weights),
        np.average(tones, weights=unclipped_weights * edges + WEIGHT_EPSILON),
    ]

    # The tone histogram, then the mean texture and saturation in each of its bins.
    bin_indices = np.digitize(mean_tones, TONE_BIN_EDGES)
    bin_count = len(TONE_BIN_EDGES) + 1
    histogram = np.bincount(bin_indices, minlength=bin_count)
    features = [np.log(histogram / len(bin_indices) + FRACTION_OFFSET)]
    texture = edges.mean(0)
    saturation = max_tones - min_tones
    for values in texture, saturation:
        bin_sums = np.bincount(bin_indices, values, minlength=bin_count)
        features.append(np.log(bin_sums / (histogram + 1) + DISPERSION_OFFSET))
    return PhotometricFeatures(
        np.array(estimates)[:, None], np.concatenate(features), _is_photographic(pixels)
    )


def _sample_pixels(image: Tensor, keep_black: bool = False) -> np.ndarray:
    """Return [3, 3, N]: RGB samples on a regular grid, their right and their lower neighbors."""
    stride = max(1, round(math.sqrt(image[0].numel() / TARGET_SAMPLE_COUNT)))
    grid = image.detach()[:, ::stride, ::stride].cpu().numpy()
    padded = np.pad(grid, ((0, 0), (0, 1), (0, 1)), mode="edge")
    samples = np.stack([grid, padded[:, :-1, 1:], padded[:, 1:, :-1]]).reshape(3, 3, -1)
    is_content = samples.any(1).all(0)  # excludes black padding from a rotation or a letterbox
    if keep_black or not is_content.any():
        return samples
    return samples.compress(is_content, 2)


def _mask_to_weights(mask: np.ndarray) -> np.ndarray:
    return mask.astype(np.float32) + MASK_WEIGHT_FLOOR


def _to_log_log(pixels: np.ndarray) -> np.ndarray:
    margin = QUANTIZATION_STEP / 4
    return np.log(-np.log(pixels.clip(margin, 1 - margin)))


def _compute_power_mean(rows: np.ndarray, exponent: int) -> np.ndarray:
    return np.mean(rows**exponent, 1) ** (1 / exponent)


def _compute_quantiles(rows: np.ndarray) -> np.ndarray:
    """Return the nearest-rank `QUANTILE_LEVELS` of each row, of shape [levels, rows]."""
    ranks = (QUANTILE_LEVELS * (rows.shape[1] - 1)).round().astype(int)
    return np.sort(rows)[:, ranks].T


def _average_top_pixels(pixels: np.ndarray, scores: np.ndarray) -> list[np.ndarray]:
    """Return the mean RGB of the highest-scoring pixels, for each of `TOP_PIXEL_FRACTIONS`."""
    sorted_scores = np.sort(scores)
    means = []
    for fraction in TOP_PIXEL_FRACTIONS:
        top_count = math.ceil(len(sorted_scores) * fraction)
        # Include all ties, so that rounding errors don't select among them.
        is_top = scores >= sorted_scores[-top_count] - TIE_TOLERANCE
        means.append(pixels.compress(is_top, 1).mean(1))
    return means


def _find_chroma_mode(chroma: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the mode of `chroma` [2, N] by mean shift, and the fraction of weight near it."""
    mode = chroma @ weights / weights.sum()
    for bandwidth in MEAN_SHIFT_BANDWIDTHS:
        squared_distances = np.square(chroma - mode[:, None]).sum(0)
        kernel_weights = weights / (1 + squared_distances / bandwidth**2) ** 2
        mode = chroma @ kernel_weights / kernel_weights.sum()
    return mode, float(kernel_weights.sum() / weights.sum())


def _is_photographic(pixels: np.ndarray) -> bool:
    """Return False for a graphic, and for a flat color with noise."""
    level_count = 1 << COLOR_CODE_BITS
    levels = (pixels * (level_count - 1)).astype(int)
    color_codes = np.array([level_count**2, level_count, 1]) @ levels
    color_count = np.count_nonzero(np.diff(np.sort(color_codes))) + 1
    has_variation = (pixels.std(1) > MIN_RELATIVE_STD * pixels.mean()).any()
    return bool(has_variation and color_count > MAX_GRAPHIC_COLOR_COUNT)
