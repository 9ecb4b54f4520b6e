"""Photometric operations on image tensors: channel gains and gamma."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fmc_utils.utils.batching import ImageBatch, map_groups

CLIPPING_RAMP = (0.94, 0.98)  # not a step at 1, because JPEG compression blurs clipped regions
MAX_LOG_SHIFT = 5.0  # a larger shift leaves no information in an 8-bit channel
MAX_PARAMETER = 4 * MAX_LOG_SHIFT  # the largest absolute log-chroma or log γ that is accepted
MIN_GAMMA_BASE = 1e-30  # a power's derivative is infinite at 0, so black is excluded from it


def log_chroma_to_illuminant(chroma: Sequence[float]) -> Tensor:
    """Return the unit RGB vector [3] whose log-chroma is (u, v) = (log G/R, log G/B)."""
    return _compute_illuminants([chroma])[0]


def _compute_illuminants(chromas: Sequence[Sequence[float]]) -> Tensor:
    gains = torch.tensor([[-u, 0, -v] for u, v in chromas], dtype=torch.float32).exp()
    return gains / gains.norm(dim=1, keepdim=True)


def rgb_to_log_chroma(rgb: ArrayLike) -> np.ndarray:
    """Return the log-chroma [..., 2] of colors [..., 3]. Inverts `log_chroma_to_illuminant`."""
    log_rgb = np.log(np.maximum(np.asarray(rgb, dtype=float), 1e-6))
    return log_rgb[..., 1:2] - log_rgb[..., ::2]


def apply_color_cast(image: Tensor, chroma: Sequence[float]) -> Tensor:
    """Multiply the channels by an illuminant, scaled so that the maximum value is unchanged.

    Args:
        image: Shape [3, H, W], in [0, 1].
        chroma: The illuminant's log-chroma (u, v).

    Returns:
        A new tensor of the same shape.

    Raises:
        ValueError: If `chroma` is not a pair of numbers within ±20.
    """
    _validate_chroma(chroma)
    return _scale_channels(image[None], [chroma])[0] if any(chroma) else image.clone()


def apply_color_cast_batch(images: Tensor, chromas: Sequence[Sequence[float]]) -> ImageBatch:
    """Apply one color cast per image, as `apply_color_cast` does.

    Args:
        images: Shape [B, 3, H, W], in [0, 1].
        chromas: B pairs (u, v).

    Returns:
        A new tensor of the same shape, in [0, 1].

    Raises:
        ValueError: If one of `chromas` is not a pair of numbers within ±20.
    """

    def apply_to_group(group: Tensor, values: Sequence[Sequence[float]]) -> Tensor:
        return _scale_channels(group, values).clamp_(0, 1) if any(values[0]) else group.clone()

    for chroma in chromas:
        _validate_chroma(chroma)
    return map_groups(apply_to_group, images, chromas, key=any)


def _validate_chroma(chroma: Sequence[float]) -> None:
    if np.shape(chroma) != (2,) or not np.abs(chroma).max() <= MAX_PARAMETER:
        raise ValueError(f"A color cast must be a pair (u, v) within ±20, got {chroma!r}")


def _scale_channels(images: Tensor, chromas: Sequence[Sequence[float]]) -> Tensor:
    gains = _compute_illuminants(chromas).to(images)
    channel_maxima = images.detach().amax((2, 3))
    scaled_maxima = (gains * channel_maxima).amax(1, keepdim=True).clamp(min=1e-12)
    gains = gains * channel_maxima.amax(1, keepdim=True) / scaled_maxima
    return images * gains[:, :, None, None]


def restore_clipped_highlights(image: Tensor, scaled: Tensor) -> Tensor:
    """Raise each clipped channel to the mean of its pixel's unclipped channels.

    A clipped value is only a lower bound, so scaling it down would tint the highlight.

    Args:
        image: The input of `apply_color_cast`, [..., 3, H, W].
        scaled: Its output.

    Returns:
        `scaled`, with the values that were clipped in `image` raised.
    """
    ramp_start, ramp_end = CLIPPING_RAMP
    if image.is_cpu and image.max() <= ramp_start:  # on an accelerator, this would synchronize
        return scaled
    clipped = ((image.detach() - ramp_start) / (ramp_end - ramp_start)).clamp(0, 1)
    weights = 1 - clipped + 1e-6  # uniform where all three channels are clipped
    unclipped_mean = (scaled * weights).sum(-3, keepdim=True) / weights.sum(-3, keepdim=True)
    return scaled + clipped * (unclipped_mean - scaled).clamp(min=0)


def apply_gamma(image: Tensor, log_gamma: float) -> Tensor:
    """Raise an image to the power γ.

    Args:
        image: Any shape, in [0, 1].
        log_gamma: The natural logarithm of γ.

    Returns:
        A new tensor of the same shape.

    Raises:
        ValueError: If `log_gamma` is not one number within ±20.
    """
    _validate_log_gamma(log_gamma)
    if not log_gamma:
        return image.clone()
    powered = image.clamp(min=MIN_GAMMA_BASE) ** float(np.exp(log_gamma))
    return torch.where(image > 0, powered, 0)


def apply_gamma_batch(images: Tensor, log_gammas: Sequence[float]) -> ImageBatch:
    """Raise each image to its own power γ, as `apply_gamma` does.

    Args:
        images: Shape [B, 3, H, W], in [0, 1].
        log_gammas: B natural logarithms of γ.

    Returns:
        A new tensor of the same shape.

    Raises:
        ValueError: If one of `log_gammas` is not a number within ±20.
    """

    def apply_to_group(group: Tensor, values: Sequence[float]) -> Tensor:
        if len(set(values)) == 1:
            return apply_gamma(group, values[0])
        # A tensor of exponents would round differently from `apply_gamma`'s scalar.
        exponents = [float(np.exp(value)) for value in values]
        powered = torch._foreach_pow(group.clamp(min=MIN_GAMMA_BASE).unbind(), exponents)
        return torch.where(group > 0, torch.stack(powered), 0)

    for log_gamma in log_gammas:
        _validate_log_gamma(log_gamma)
    return map_groups(apply_to_group, images, log_gammas, key=bool)


def _validate_log_gamma(log_gamma: float) -> None:
    if np.shape(log_gamma) or not abs(log_gamma) <= MAX_PARAMETER:
        raise ValueError(f"log γ must be one number within ±20, got {log_gamma!r}")


def to_uint8(image: Tensor) -> Tensor:
    """Convert float values to the nearest 8-bit integers.

    Args:
        image: A float tensor of any shape. Values outside [0, 1] are clipped.

    Returns:
        A uint8 tensor of the same shape, with values from 0 to 255.
    """
    return _round_to_levels(image, 255).byte()


def quantize_image(image: Tensor, max_value: int = 255) -> Tensor:
    """Round float values as storing them in an integer image file would.

    Args:
        image: A float tensor of any shape. Values outside [0, 1] are clipped.
        max_value: The integer that represents 1: 255 for 8 bits, or 65535 for 16 bits.

    Returns:
        A float tensor of the same shape, with multiples of `1 / max_value` in [0, 1].
    """
    return _round_to_levels(image, max_value) / max_value


def _round_to_levels(image: Tensor, max_value: int) -> Tensor:
    return image.clamp(0, 1).mul_(max_value).round_()
