"""FMC's segmentation energy, computed from the IoUs that SAM predicts."""

import torch
from torch import Tensor

from fmc_utils.canonicalization.energies.base import Energy
from fmc_utils.models.sam import Sam
from fmc_utils.utils.validation import validate_integer


class SamEnergy(Energy):
    """Minus SAM's mean predicted IoU over a grid of point prompts.

    The paper doesn't publish its formula: this is our reconstruction.

    Args:
        sam: The model, from `load_sam`.
        points: The number of point prompts along each side of the grid.

    Raises:
        ValueError: If `points` is not a positive integer.
    """

    def __init__(self, sam: Sam, points: int = 4) -> None:
        validate_integer("points", points)
        self.sam = sam
        self.points = points
        super().__init__(self._compute_energies)

    def _format_arguments(self) -> list[str]:
        return [f"points={self.points}"]

    def _compute_energies(self, images: Tensor) -> Tensor:
        ious = [self.sam.predict_mean_iou(self.sam.embed(image), self.points) for image in images]
        return -torch.stack(ious).to(images.device)
