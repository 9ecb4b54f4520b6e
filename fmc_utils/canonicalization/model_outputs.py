"""Recognize the boxes, keypoints and dense maps in a model's output, and map them back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fmc_utils.canonicalization.containers import (
    CONSTANT_TYPES,
    get_children,
    is_batched,
    is_per_image_list,
    rebuild_container,
)
from fmc_utils.canonicalization.frames import TransformChain
from fmc_utils.images.inverse_rotation import Size, enclose_points, get_box_corners

# Keys whose last two dimensions cover the image, at whatever resolution.
DENSE_KEYS = {"masks", "pred_masks", "masks_queries_logits", "predicted_depth", "heatmaps"}
# Parts of keys whose tensors are indexed by token or by query, whatever their shape.
NON_SPATIAL_KEY_PARTS = ("attention", "intermediate", "reference_points")

type _Inverter = Callable[[Tensor, OutputFrame], Tensor]


@dataclass(frozen=True)
class OutputFrame:
    """The relation between one input image and the image that the model received.

    Attributes:
        transform: The correction of the image.
        corrected_size: The height and width after the correction.
        model_size: The height and width that the model received. It differs from `corrected_size`
            if the model takes only the input's size.
    """

    transform: TransformChain
    corrected_size: Size
    model_size: Size

    def invert_relative_points(self, points: Tensor) -> Tensor:
        """Map [..., 2] points, as fractions of the width and height, to the input's frame."""
        pixel_points = points * _get_extent(self.corrected_size, points)
        return self.transform.invert_points(pixel_points) / _get_extent(
            self.transform.input_size, points
        )

    def invert_pixel_points(self, points: Tensor) -> Tensor:
        """Map [..., 2] points, in the pixels that the model received, to the input's frame."""
        scale = _get_extent(self.corrected_size, points) / _get_extent(self.model_size, points)
        return self.transform.invert_points(points * scale)

    def invert_maps(self, maps: Tensor) -> Tensor:
        """Map dense [..., h, w] maps to the input's frame."""
        inverted = self.transform.invert_masks(maps)
        if self.model_size == self.corrected_size:
            return inverted
        return _resize_nearest(inverted, maps.shape[-2], maps.shape[-1])


def invert_output(output: object, frames: Sequence[OutputFrame], key: str = "") -> object:
    """Map all spatial parts of a batch's output to the inputs' frames.

    Args:
        output: The model's output, or a part of it.
        frames: One for each image of the batch. All have the same `model_size`.
        key: The name of `output` within the nearest mapping or dataclass, if any.

    Returns:
        The same structure. Class scores, embeddings and token sequences are unchanged.

    Raises:
        TypeError: If the output holds an object of an unknown type.
        ValueError: If a tensor's layout is ambiguous, or a family has no inverse.
    """
    if is_per_image_list(output, len(frames)):
        assert isinstance(output, list)
        pairs = zip(output, frames, strict=True)
        return [_invert_image_output(entry, frame, key) for entry, frame in pairs]
    if not is_batched(output, len(frames)):
        return _map_children(output, key, lambda child, name: invert_output(child, frames, name))
    assert isinstance(output, Tensor)
    invert = _select_inverter(output.shape[1:], key, frames[0].model_size)
    if invert is None:
        return output
    rows = [invert(row, frame) for row, frame in zip(output, frames, strict=True)]
    return torch.stack(rows) if all(row.shape == rows[0].shape for row in rows) else rows


def _invert_image_output(output: object, frame: OutputFrame, key: str) -> object:
    if isinstance(output, Tensor):
        invert = _select_inverter(output.shape, key, frame.model_size)
        return invert(output, frame) if invert else output
    return _map_children(output, key, lambda child, name: _invert_image_output(child, frame, name))


def _map_children(node: object, key: str, function: Callable[[object, str], object]) -> object:
    children = get_children(node)
    if children is not None:
        mapped = {
            name: function(child, name if isinstance(name, str) else key)
            for name, child in children.items()
        }
        return rebuild_container(node, mapped)
    if not isinstance(node, (Tensor, *CONSTANT_TYPES)):
        raise TypeError(_describe_failure(key, f"its type {type(node).__name__} is unknown"))
    return node


def _select_inverter(shape: torch.Size, key: str, model_size: Size) -> _Inverter | None:
    """Return the function that maps back one image's tensor, or None if that is not spatial."""
    if key in ("boxes", "pred_boxes") and shape[-1:] == (4,):
        return _invert_pixel_boxes if key == "boxes" else _invert_relative_boxes
    if key == "keypoints" and shape[-1:] == (3,):
        return _invert_pixel_keypoints
    if key == "keypoints" and shape[-1:] == (2,) and len(shape) == 2:
        return _invert_relative_points
    if len(shape) < 2 or any(part in key for part in NON_SPATIAL_KEY_PARTS):
        return None
    if key in DENSE_KEYS or shape[-2:] == model_size:
        return _invert_maps
    if len(shape) >= 3 and _has_aspect_ratio(shape[-2:], model_size):
        return _invert_maps
    if len(shape) == 3 and _has_aspect_ratio(shape[:2], model_size):
        return _invert_channels_last_maps
    if len(shape) >= 3 and shape[-2] == shape[-1]:  # from a model that resizes to a square
        return _invert_maps
    is_ambiguous = len(shape) >= 3 or shape[-1] == 4
    if is_ambiguous and (not key or key in ("out", "output", "bbox", "bboxes", "box")):
        raise ValueError(_describe_failure(key, f"the layout of shape {list(shape)} is unknown"))
    return None


def _has_aspect_ratio(shape: Sequence[int], size: Size) -> bool:
    """Whether `shape` is `size` divided by a stride, with each side rounded either way."""
    height, width = shape
    aspect_ratio = size[1] / size[0]
    return abs(width - height * aspect_ratio) < 1 + aspect_ratio


def _describe_failure(key: str, cause: str) -> str:
    name = f"output {key!r}" if key else "output"
    return (
        f"The model's {name} can't be mapped back to the input's frame, because {cause}. "
        "Call canonicalize, then the result's invert_boxes, invert_points or invert_masks."
    )


def _invert_pixel_boxes(boxes: Tensor, frame: OutputFrame) -> Tensor:
    """As in torchvision: (left, top, right, bottom) in pixels."""
    return enclose_points(frame.invert_pixel_points(get_box_corners(boxes)))


def _invert_relative_boxes(boxes: Tensor, frame: OutputFrame) -> Tensor:
    """As in transformers: the center and the size, as fractions of the width and height."""
    centers, sizes = boxes.chunk(2, -1)
    corners = get_box_corners(torch.cat([centers - sizes / 2, centers + sizes / 2], -1))
    top_left, bottom_right = enclose_points(frame.invert_relative_points(corners)).chunk(2, -1)
    return torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], -1)


def _invert_pixel_keypoints(keypoints: Tensor, frame: OutputFrame) -> Tensor:
    """As in torchvision: (x, y, visibility), in pixels."""
    return torch.cat([frame.invert_pixel_points(keypoints[..., :2]), keypoints[..., 2:]], -1)


def _invert_relative_points(points: Tensor, frame: OutputFrame) -> Tensor:
    return frame.invert_relative_points(points)


def _invert_maps(maps: Tensor, frame: OutputFrame) -> Tensor:
    return frame.invert_maps(maps)


def _invert_channels_last_maps(maps: Tensor, frame: OutputFrame) -> Tensor:
    return frame.invert_maps(maps.movedim(-1, 0)).movedim(0, -1)


def _get_extent(size: Size, like: Tensor) -> Tensor:
    return like.new_tensor([size[1], size[0]])


def _resize_nearest(maps: Tensor, height: int, width: int) -> Tensor:
    """Resize [..., h, w] maps of any dtype."""
    for dimension, length in ((-2, height), (-1, width)):
        centers = (torch.arange(length, device=maps.device) + 0.5) / length
        maps = maps.index_select(dimension, (centers * maps.shape[dimension]).long())
    return maps
