"""Backbone features of rotated copies (views) of an image, for the rotation probes."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from fmc_utils.images.geometry import make_disc_mask, rotate
from fmc_utils.models.base import ImageModel
from fmc_utils.utils.batching import map_batches, map_shapes, move_batch, split_batch
from fmc_utils.utils.device import runtime

CPU_BATCH_SIZE = 4  # larger batches need newly allocated memory for each layer, which is slow
SYMMETRY_RELATIVE_TOLERANCE = 0.05  # the RMS difference, as a fraction of the pixels' std
SYMMETRY_ABSOLUTE_TOLERANCE = 1e-8  # of the mean squared difference, for constant images


def is_point_symmetric(crops: Tensor) -> Tensor:
    """Test whether each central disc is invariant to a 180° rotation, as a blank one is.

    Args:
        crops: Square images of shape [B, 3, S, S].

    Returns:
        Booleans of shape [B], true where the image therefore has no upright orientation.
    """
    disc_mask = make_disc_mask(crops.shape[-1])
    pixels = crops.flatten(2)[..., disc_mask.flatten()]
    rotated_pixels = pixels.flip(-1)  # reversing row-major order is a 180° rotation
    squared_difference = (pixels - rotated_pixels).square().mean((1, 2))
    variance = pixels.var(-1).mean(1)
    tolerance = SYMMETRY_RELATIVE_TOLERANCE**2 * variance + SYMMETRY_ABSOLUTE_TOLERANCE
    return squared_difference <= tolerance


def extract_view_features(backbone: ImageModel, crops: Tensor, angles: Sequence[float]) -> Tensor:
    """Run the backbone on each crop under each rotation.

    Args:
        backbone: The feature extractor.
        crops: Square images in [0, 1] of shape [B, 3, S, S], at the backbone's input size.
        angles: V rotations, in degrees counter-clockwise.

    Returns:
        Features of shape [B, V, D], on the CPU.
    """
    crops = crops.to(backbone.mean.device)
    batch_size = CPU_BATCH_SIZE if crops.is_cpu else runtime().batch_size
    groups = crops.split(math.ceil(batch_size / len(angles)))
    rotated_images = (stack_rotations(group, angles) for group in groups)
    features = map_batches(backbone.forward_crops, rotated_images, batch_size)
    return features.cpu().view(len(crops), len(angles), -1)


def resize_images(
    backbone: ImageModel, images: Sequence[Tensor], resize: Callable[[Tensor], Tensor]
) -> Tensor:
    """Resize images to one size, in batches on the backbone's device.

    Args:
        backbone: The feature extractor.
        images: B images in [0, 1], each of shape [3, H, W].
        resize: Maps [n, 3, H, W] to [n, 3, S, S].

    Returns:
        Float32 images of shape [B, 3, S, S].
    """
    batches = (move_batch(batch, backbone.mean.device) for batch in split_batch(images))
    return torch.cat([cast(Tensor, map_shapes(resize, batch)) for batch in batches]).float()


def stack_rotations(crops: Tensor, angles: Sequence[float]) -> Tensor:
    """Rotate crops [B, 3, S, S] by V angles, giving [B * V, 3, S, S]."""
    # Resample once for each angle modulo 90°. The remaining rotation is lossless.
    remainders = {angle % 90 for angle in angles}
    resampled = {remainder: rotate(crops, remainder) for remainder in remainders}
    rotated = [rotate(resampled[angle % 90], angle - angle % 90) for angle in angles]
    return torch.stack(rotated, 1).flatten(0, 1)
