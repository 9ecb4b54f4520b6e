"""Test corruptions: rotations, color casts and gamma changes.

They share no code with the families that undo them, so a family's artifacts cannot bias an
evaluation.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
import torchvision.transforms.v2.functional as TF
from PIL import Image
from scipy import ndimage
from torch import Tensor

from fmc_utils.images.color import MAX_PARAMETER, quantize_image
from fmc_utils.images.geometry import crop_center_square
from fmc_utils.images.io import ImageLike, as_image, to_pil

type RotationMethod = Literal[
    "black corners", "mirrored corners", "white canvas", "cropped, even blur"
]

SECOND_ROTATION_ANGLE = 22.5  # degrees
CROP_SIZE = 224  # pixels
CROP_FRACTION = 0.7  # below 1 / √2, so the crop excludes the corners at any angle


def _rotate_with_black_corners(image: Tensor, angle: float) -> Tensor:
    return TF.rotate(image, angle, TF.InterpolationMode.BILINEAR).clamp(0, 1)


def _rotate_with_mirrored_corners(image: Tensor, angle: float) -> Tensor:
    pixels = image.detach().cpu().numpy()
    rotated = ndimage.rotate(pixels, angle, axes=(1, 2), reshape=False, order=3, mode="mirror")
    return as_image(np.moveaxis(rotated, 0, 2).clip(0, 1))


def _rotate_on_white_canvas(image: Tensor, angle: float) -> Tensor:
    rotated = to_pil(image).rotate(angle, Image.Resampling.NEAREST, expand=True, fillcolor="white")
    return as_image(rotated)


def _rotate_and_crop(image: Tensor, angle: float) -> Tensor:
    # Two interpolations blur every angle equally. The crop removes the other cues to the angle:
    # the corners, the edges and the aspect ratio.
    rotated = _rotate_with_black_corners(image, angle - SECOND_ROTATION_ANGLE)
    rotated = _rotate_with_black_corners(rotated, SECOND_ROTATION_ANGLE)
    return crop_center_square(rotated, CROP_SIZE, crop_fraction=CROP_FRACTION)


ROTATION_METHODS: dict[RotationMethod, Callable[[Tensor, float], Tensor]] = {
    "black corners": _rotate_with_black_corners,
    "mirrored corners": _rotate_with_mirrored_corners,
    "white canvas": _rotate_on_white_canvas,
    "cropped, even blur": _rotate_and_crop,
}


def turn(image: ImageLike, angle: float, method: RotationMethod = "black corners") -> Tensor:
    """Rotate an image with torchvision, SciPy or Pillow.

    Args:
        image: A tensor, an array, a PIL image or a path; or a batch [B, 3, H, W].
        angle: Degrees, counter-clockwise.
        method: The rotation method, a key of `ROTATION_METHODS`. "black corners" (bilinear) and
            "mirrored corners" (cubic spline) keep the image's size. "white canvas" (nearest
            neighbor, 8 bits) expands it to fit. "cropped, even blur" interpolates twice, and
            returns a central crop of 224 × 224 pixels.

    Returns:
        A float tensor [3, H', W'] or [B, 3, H', W'] in [0, 1], on the device of `image`.

    Raises:
        ValueError: If `method` is unknown, or `image` is invalid.
    """
    if method not in ROTATION_METHODS:
        raise ValueError(f"method must be one of {list(ROTATION_METHODS)}, got {method!r}.")
    if isinstance(image, Tensor) and image.ndim == 4:
        return torch.stack([turn(item, angle, method) for item in image])
    image = as_image(image)
    return ROTATION_METHODS[method](image, float(angle)).to(image.device)


def tint(
    image: ImageLike, chroma: Sequence[float], clip: bool = False, exposure: float = 1
) -> Tensor:
    """Apply a color cast to an image, and quantize the result to 8 bits.

    Args:
        image: One RGB image: a tensor [3, H, W], an array [H, W, 3], a PIL image or a path.
        chroma: The illuminant's log-chroma (u, v) = (log G/R, log G/B). The channel gains are
            proportional to (exp(−u), 1, exp(−v)).
        clip: If False, the largest gain is 1. If True, the mean gain is 1, so that highlights
            clip as they do in a camera.
        exposure: A factor on all three gains.

    Returns:
        A float tensor [3, H, W] with multiples of 1/255 in [0, 1], on the device of `image`.

    Raises:
        ValueError: If `image` is invalid, or `chroma` is not a pair.
    """
    image = as_image(image)
    u, v = chroma
    gains = torch.tensor([-u, 0, -v], dtype=torch.float32).exp()
    gains = (gains / gains.norm()).to(image)[:, None, None]
    reference_gain = gains.mean() if clip else gains.max()
    return quantize_image(image * exposure * gains / reference_gain)


def gamma(image: ImageLike, log_gamma: float) -> Tensor:
    """Raise an image to the power γ, and quantize the result to 8 bits.

    Args:
        image: One RGB image: a tensor [3, H, W], an array [H, W, 3], a PIL image or a path.
        log_gamma: The natural logarithm of γ. A positive value darkens the image.

    Returns:
        A float tensor [3, H, W] with multiples of 1/255 in [0, 1], on the device of `image`.

    Raises:
        ValueError: If `image` is invalid, or `log_gamma` is not one number within ±20.
    """
    if np.shape(log_gamma) or not abs(log_gamma) <= MAX_PARAMETER:
        raise ValueError(f"log_gamma must be one number within ±20, got {log_gamma!r}")
    return quantize_image(as_image(image) ** float(np.exp(log_gamma)))
