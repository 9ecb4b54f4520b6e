"""Map coordinates and dense maps from a canonicalized image back to the input's frame."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fmc_utils.canonicalization.families.base import Family
from fmc_utils.images.inverse_rotation import Size


@dataclass(frozen=True)
class AppliedTransform:
    """The correction that one family applied to one image.

    Attributes:
        family: The family.
        params: The selected parameters.
        input_size: The height and width of the image before the correction.
    """

    family: Family
    params: Tensor
    input_size: Size


@dataclass(frozen=True)
class TransformChain:
    """All corrections of one image.

    Attributes:
        steps: The corrections, in the order in which they were applied.
    """

    steps: Sequence[AppliedTransform]

    @property
    def input_size(self) -> Size:
        """The height and width of the image before any correction."""
        return self.steps[0].input_size

    @property
    def is_identity(self) -> bool:
        """Whether the image was left unchanged."""
        return all(step.family.is_identity(step.params[None]) for step in self.steps)

    @property
    def moves_pixels(self) -> bool:
        """Whether any of the families can change a point's position."""
        return any(step.family.moves_pixels for step in self.steps)

    def transform_mask(self, mask: Tensor) -> Tensor:
        """Apply the geometric corrections to a float [H, W] mask in [0, 1]."""
        for step in self.steps:
            if step.family.moves_pixels:
                mask = step.family(mask.expand(3, -1, -1), step.params)[0]
        return mask

    def invert_points(self, points: Tensor) -> Tensor:
        """Map float [..., 2] points, as (x, y) in pixels, to the input's frame."""
        for step in reversed(self.steps):
            points = step.family.invert_points(points, step.params, step.input_size)
        return points

    def invert_masks(self, masks: Tensor) -> Tensor:
        """Map dense [..., h, w] maps to the input's frame."""
        for step in reversed(self.steps):
            masks = step.family.invert_masks(masks, step.params, step.input_size)
        return masks
