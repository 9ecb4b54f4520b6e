"""The output of `canonicalize`, which maps boxes, points and masks back to the input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmc_utils.canonicalization.families.base import Params
from fmc_utils.canonicalization.frames import AppliedTransform, TransformChain
from fmc_utils.images.inverse_rotation import enclose_points, get_box_corners

type Tensors = Tensor | list[Tensor]  # one entry per image; a list if their shapes differ
type PerImageValues = Tensor | np.ndarray | Sequence[Any]
type _Inverter = Callable[[Tensor, TransformChain], Tensor]


@dataclass(frozen=True)
class Result[
    ImageT = Tensors,
    ParamsT = Params | Tensor | tuple[Params | Tensor, ...],
    ConfidenceT = float | Tensor,
    TraceT = Tensors | tuple[Tensors, ...],
    CountT = int | Tensor,
]:
    """The output of `canonicalize`.

    The attributes are described for one image and one family. For several images, each has one
    entry per image: a tensor with a leading batch dimension, or a list if the shapes differ. For a
    list of families, `params`, `energies` and `tried` are tuples with one entry per family,
    confidences multiply, and evaluations add.

    Attributes:
        image: The selected candidate at full size, float32 [3, H', W'] in [0, 1].
        params: The parameters that map the input to `image`: a number or a tuple of numbers.
        confidence: The probability that `params` is correct, under a uniform prior.
        energies: The energy of each of `tried`, [N].
        tried: The scored parameters, [N] or [N, D].
        evaluations: The number of images that were passed through a model.
        transforms: For each image, the corrections in order. The `invert_` methods undo them.
        is_batch: Whether the attributes have one entry per image.
    """

    image: ImageT = field(repr=False)
    params: ParamsT
    confidence: ConfidenceT
    energies: TraceT = field(repr=False)
    tried: TraceT = field(repr=False)
    evaluations: CountT
    transforms: Sequence[tuple[AppliedTransform, ...]] = field(default=(), repr=False)
    is_batch: bool = field(default=False, repr=False)

    def invert_points(self, points: PerImageValues) -> Tensors:
        """Map points from `image` back to the input.

        Args:
            points: Shape [..., 2], as (x, y) in pixels from the top left corner, so that the first
                pixel's center is (0.5, 0.5). For a batch, a list or a tensor with one such entry
                per image.

        Returns:
            Float points in the input's frame, in the same layout.

        Raises:
            ValueError: If a shape is invalid, or a family has no inverse.
        """
        return self._map_images(points, _invert_points)

    def invert_boxes(self, boxes: PerImageValues) -> Tensors:
        """Map boxes from `image` back to the input.

        At angles other than multiples of 90°, a box becomes a rotated rectangle, and the result is
        the smallest box around that. It may extend beyond the image. For the rectangle itself, pass
        its corners to `invert_points`.

        Args:
            boxes: Shape [..., 4], as (left, top, right, bottom) in pixels. For a batch, a list or a
                tensor with one such entry per image.

        Returns:
            Float boxes in the input's frame, in the same layout.

        Raises:
            ValueError: If a shape is invalid, or a family has no inverse.
        """
        return self._map_images(boxes, _invert_boxes)

    def invert_masks(self, masks: PerImageValues) -> Tensors:
        """Map masks, or any dense maps, from `image` back to the input.

        Multiples of 90° permute the values. At other angles float maps are interpolated, others
        take the nearest value, and the corners that the correction cut off are zero.

        Args:
            masks: Shape [..., h, w], covering the whole of `image` at any resolution. For a batch,
                a list or a tensor with one such entry per image.

        Returns:
            Maps of the same dtype and resolution that cover the input, in the same layout. A batch
            becomes a list if its shapes then differ.

        Raises:
            ValueError: If a shape is invalid, or a family has no inverse.
        """
        return self._map_images(masks, _invert_masks)

    def _map_images(self, values: PerImageValues, invert: _Inverter) -> Tensors:
        if not self.is_batch:
            return invert(_as_tensor(values), TransformChain(self.transforms[0]))
        if len(values) != len(self.transforms):
            raise ValueError(
                f"A batch's result needs one entry per image, {len(self.transforms)}, "
                f"got {len(values)}"
            )
        pairs = zip(values, self.transforms, strict=True)
        rows = [invert(_as_tensor(row), TransformChain(steps)) for row, steps in pairs]
        if isinstance(values, list | tuple) or any(row.shape != rows[0].shape for row in rows):
            return rows
        return torch.stack(rows)


type ImageResult = Result[Tensor, Params, float, Tensor, int]
type BatchResult = Result[Tensors, Tensor, Tensor, Tensors, Tensor]
type StagedImageResult = Result[Tensor, tuple[Params, ...], float, tuple[Tensor, ...], int]
type StagedBatchResult = Result[Tensors, tuple[Tensor, ...], Tensor, tuple[Tensors, ...], Tensor]
# A type checker can't tell whether a tensor or an array is one image or a batch. `T | Any` checks
# callers against T without making them narrow a union.
type ArrayResult = Result[Tensor | Any, Any, float | Any, Tensor | Any, int | Any]
type StagedArrayResult = Result[
    Tensor | Any, tuple[Any, ...], float | Any, tuple[Tensor | Any, ...], int | Any
]


def _as_tensor(values: object) -> Tensor:
    return torch.as_tensor(values.copy() if isinstance(values, np.ndarray) else values)


def _as_coordinates(name: str, values: Tensor, length: int) -> Tensor:
    if values.shape == (0,):
        values = values.reshape(0, length)
    if values.shape[-1:] != (length,):
        raise ValueError(f"{name} must have shape [..., {length}], got {list(values.shape)}")
    return values if values.is_floating_point() else values.float()


def _invert_points(points: Tensor, chain: TransformChain) -> Tensor:
    return chain.invert_points(_as_coordinates("points", points, 2))


def _invert_boxes(boxes: Tensor, chain: TransformChain) -> Tensor:
    corners = get_box_corners(_as_coordinates("boxes", boxes, 4))
    return enclose_points(chain.invert_points(corners))


def _invert_masks(masks: Tensor, chain: TransformChain) -> Tensor:
    if masks.ndim < 2:
        raise ValueError(f"masks must have shape [..., h, w], got {list(masks.shape)}")
    return chain.invert_masks(masks)
