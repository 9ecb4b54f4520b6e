"""Geometric operations on image tensors: cropping, resizing and rotation."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fmc_utils.images.io import ImageLike, as_image
from fmc_utils.utils.batching import ImageBatch, map_groups

DISC_RADIUS = 0.98  # as a fraction of half the side, so that padding and borders fall outside
OBJECT_SIZE = 200  # pixels along the longer side of the object, in `object_crop`
OBJECT_CANVAS_SIZE = 256
WHITE_THRESHOLD = 0.98


def crop_center_square(image: Tensor, size: int, crop_fraction: float = 1.0) -> Tensor:
    """Crop the central square of an image, and resize it.

    Args:
        image: Shape [..., 3, H, W], in [0, 1].
        size: The side of the output, in pixels.
        crop_fraction: The side of the crop, as a fraction of the shorter side.

    Returns:
        Shape [..., 3, size, size].
    """
    height, width = image.shape[-2:]
    side = max(1, round(min(height, width) * crop_fraction))
    # Equal margins may add one pixel to the crop, but make it commute with 90° rotations.
    top = (height - side) // 2
    left = (width - side) // 2
    return resize(image[..., top : height - top, left : width - left], size, size)


def resize(image: Tensor, height: int, width: int) -> Tensor:
    """Resize [..., 3, H, W] to [..., 3, height, width], with antialiased bicubic interpolation."""
    if image.shape[-2:] == (height, width):
        return image
    batch = image.reshape(-1, *image.shape[-3:])
    resized = F.interpolate(batch, (height, width), mode="bicubic", antialias=True)
    return resized.clamp(0, 1).reshape(*image.shape[:-2], height, width)


def object_crop(image: ImageLike, mask: Tensor | None = None) -> Tensor:
    """Center an object on a white square, as Zero123 expects its input.

    Args:
        image: One image, as a tensor [3, H, W] in [0, 1], an array, a PIL image or a path.
        mask: The object's opacity, [H, W] in [0, 1]. By default, all pixels that aren't white.

    Returns:
        Shape [3, 256, 256], in which the longer side of the object's bounding box is 200 pixels.

    Raises:
        ValueError: If `mask` has another size than `image`, or selects no pixel.
    """
    image = as_image(image)
    if mask is None:
        mask = (image.amin(0) < WHITE_THRESHOLD).float()
    elif mask.shape != image.shape[1:]:
        raise ValueError(
            f"mask must have the image's shape {list(image.shape[1:])}, got {list(mask.shape)}"
        )
    else:
        image = 1 + (image - 1) * mask.to(image)
    coordinates = (mask > 0.5).nonzero()
    if len(coordinates) == 0:
        raise ValueError("There is no object to crop: mask is empty, or image is all white.")

    top, left = coordinates.amin(0).tolist()
    bottom, right = (coordinates.amax(0) + 1).tolist()
    scale = OBJECT_SIZE / max(bottom - top, right - left)
    height = max(1, round((bottom - top) * scale))
    width = max(1, round((right - left) * scale))
    resized = resize(image[:, top:bottom, left:right], height, width)

    padding = []
    for extent in (width, height):
        margin = OBJECT_CANVAS_SIZE - extent
        padding += [margin // 2, margin - margin // 2]
    return F.pad(resized, padding, value=1.0)


def make_disc_mask(size: int) -> Tensor:
    """Return a Boolean [size, size] mask of the central disc."""
    coordinates = (torch.arange(size) + 0.5) * 2 / size - 1
    return coordinates[:, None] ** 2 + coordinates**2 < DISC_RADIUS**2


def compute_angular_distance[Angles: (float, np.ndarray, Tensor)](
    first: Angles, second: Angles | float
) -> Angles:
    """Return the elementwise distance between angles in degrees, from 0 to 180."""
    return abs((first - second + 180) % 360 - 180)


def rotate(images: Tensor, angle: float) -> Tensor:
    """Rotate images about their center.

    Multiples of 90° permute the pixels. Other angles are bicubic, and leave black corners.

    Args:
        images: Shape [..., H, W], in [0, 1].
        angle: Degrees, counter-clockwise.

    Returns:
        Shape [..., W, H] if `angle` is nearer to 90° or 270° than to 0° or 180°, else [..., H, W].

    Raises:
        ValueError: If `angle` is not finite.
    """
    rotation_count, residual_angle = _split_angle(angle)
    if residual_angle == 0:
        return images.rot90(rotation_count, (-2, -1))
    if rotation_count:
        images = images.rot90(rotation_count, (-2, -1))
    planes = images.reshape(1, -1, *images.shape[-2:])
    return _resample(planes, [residual_angle]).reshape(images.shape)


def rotate_batch(images: Tensor, angles: Sequence[float]) -> ImageBatch:
    """Rotate each image by its own angle, as `rotate` does.

    Args:
        images: Shape [B, C, H, W], in [0, 1].
        angles: B angles in degrees, counter-clockwise.

    Returns:
        The B rotated images: one tensor, or a list if only some swap their height and width.

    Raises:
        ValueError: If an angle is not finite.
    """
    if len(set(angles)) == 1:
        return rotate(images, angles[0])
    rotation_counts, residual_angles = zip(*map(_split_angle, angles), strict=True)
    permuted = map_groups(
        lambda group, counts: group.rot90(counts[0], (-2, -1)), images, rotation_counts, key=int
    )
    return map_groups(_resample, permuted, residual_angles, key=bool)


def _split_angle(angle: float) -> tuple[int, float]:
    """Split degrees into a count of 90° rotations from 0 to 3, and a residual in radians."""
    if not math.isfinite(angle):
        raise ValueError(f"angle must be a finite number of degrees, got {angle}")
    rotation_count = round(angle / 90)  # ties round to even, so diagonal angles keep the shape
    return rotation_count % 4, math.radians(angle - 90 * rotation_count)


def _resample(images: Tensor, angles: Sequence[float]) -> Tensor:
    """Rotate images [B, C, H, W] by B angles in radians, with bicubic interpolation."""
    if not any(angles):
        return images
    height, width = images.shape[-2:]
    matrices = [
        [[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]
        for cos, sin in zip(map(math.cos, angles), map(math.sin, angles), strict=True)
    ]
    grid_shape = [len(images), 1, height, width]
    grid = F.affine_grid(images.new_tensor(matrices), grid_shape, align_corners=False)
    return F.grid_sample(images, grid, mode="bicubic", align_corners=False).clamp_(0, 1)
