"""Map points, boxes and dense maps from a rotated image back to the image before `rotate`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

type Size = tuple[int, int]  # height, width

# The indices of a box's four corners within (left, top, right, bottom).
CORNER_INDICES = ((0, 1), (2, 1), (2, 3), (0, 3))


def get_rotated_size(size: Size, angle: float) -> Size:
    """Return the size of what `rotate` makes of an image of `size`."""
    height, width = size
    return (width, height) if round(angle / 90) % 2 else (height, width)


def unrotate_points(points: Tensor, angle: float, size: Size) -> Tensor:
    """Map points in a rotated image to the original.

    Args:
        points: Float [..., 2], as (x, y) in pixels from the image's top left corner.
        angle: The rotation that was applied, in degrees counter-clockwise.
        size: The height and width of the original image.

    Returns:
        The points in the original image, with the same shape.
    """
    height, width = get_rotated_size(size, angle)
    x, y = points.unbind(-1)
    rotation_count = round(angle / 90)
    residual_angle = math.radians(angle - 90 * rotation_count)
    if residual_angle:
        cos = math.cos(residual_angle)
        sin = math.sin(residual_angle)
        x_offset = x - width / 2
        y_offset = y - height / 2
        x = width / 2 + cos * x_offset - sin * y_offset
        y = height / 2 + sin * x_offset + cos * y_offset
    for _ in range(rotation_count % 4):
        x, y = height - y, x
        height, width = width, height
    return torch.stack([x, y], -1)


def unrotate_maps(maps: Tensor, angle: float, size: Size) -> Tensor:
    """Map dense maps that cover a rotated image to the original.

    Multiples of 90° permute the values. At other angles, float maps are interpolated bilinearly and
    others take the nearest value, and the corners that the rotation cut off are zero.

    Args:
        maps: Shape [..., h, w], of any dtype and at any resolution.
        angle: The rotation that was applied, in degrees counter-clockwise.
        size: The height and width of the original image.

    Returns:
        The maps at the same resolution, with h and w swapped if the rotation swapped them.
    """
    rotation_count = round(angle / 90)
    residual_angle = math.radians(angle - 90 * rotation_count)
    if residual_angle and maps.numel():
        height, width = get_rotated_size(size, angle)
        cos = math.cos(residual_angle)
        sin = math.sin(residual_angle)
        dtype = torch.promote_types(maps.dtype, torch.float32)
        planes = maps.reshape(1, -1, *maps.shape[-2:]).to(dtype)
        matrix = planes.new_tensor(
            [[[cos, sin * height / width, 0], [-sin * width / height, cos, 0]]]
        )
        grid = F.affine_grid(matrix, [1, 1, *maps.shape[-2:]], align_corners=False)
        mode = "bilinear" if maps.is_floating_point() else "nearest"
        sampled = F.grid_sample(planes, grid, mode, align_corners=False)
        maps = sampled.reshape(maps.shape).to(maps.dtype)
    return maps.rot90(-rotation_count, (-2, -1))


def get_box_corners(boxes: Tensor) -> Tensor:
    """Return the corners [..., 4, 2] of boxes [..., 4], given as (left, top, right, bottom)."""
    return boxes[..., torch.tensor(CORNER_INDICES, device=boxes.device)]


def enclose_points(points: Tensor) -> Tensor:
    """Return the smallest boxes [..., 4] that contain the points [..., N, 2]."""
    return torch.cat([points.amin(-2), points.amax(-2)], -1)
