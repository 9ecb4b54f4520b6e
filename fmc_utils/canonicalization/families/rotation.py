"""The family of in-plane rotations."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fmc_utils.canonicalization.families.base import PARAMS_TOLERANCE, Family
from fmc_utils.canonicalization.families.neighbors import (
    MAX_COARSE_COUNT,
    NeighborGraph,
    build_angle_graph,
)
from fmc_utils.images.geometry import (
    compute_angular_distance,
    crop_center_square,
    rotate,
    rotate_batch,
)
from fmc_utils.images.inverse_rotation import Size, unrotate_maps, unrotate_points
from fmc_utils.utils.validation import validate_integer

if TYPE_CHECKING:
    from fmc_utils.canonicalization.energies.base import Energy
    from fmc_utils.canonicalization.searches import Search

MAX_EQUIVALENT_ANGLE = (
    15.0  # degrees; on a fine grid, confidence is the probability of being this close
)
RIGHT_ANGLE_LOG_PRIOR = 1.5  # nats; multiples of 90° are lossless, so they win near-ties
MAX_ANGLE_COUNT = 3600


class Rotation(Family):
    """Counter-clockwise rotations about the image's center. The parameter is the angle in degrees.

    Multiples of 90° are lossless; other angles resample the image and leave black corners.

    Args:
        n: The number of equally spaced angles, from 1 to 3600. None means any whole degree.

    Raises:
        ValueError: If `n` is not an integer in that range.
    """

    pure = True
    target: str = "rotation"

    def __init__(self, n: int | None = None) -> None:
        if n is not None:
            validate_integer("n", n, maximum=MAX_ANGLE_COUNT)
        self.n = n
        self._batch_transform = rotate_batch
        angle_count = n or 360
        super().__init__(rotate, np.arange(angle_count) * 360 / angle_count)

    def __repr__(self) -> str:
        return f"Rotation({self.n or ''})"

    def preview(self, image: Tensor, size: int | None) -> Tensor:
        """Crop and resize an image before it is rotated for scoring.

        Args:
            image: The input, [3, H, W] in [0, 1].
            size: The side in pixels of the central square that the energy reads, or None.

        Returns:
            The central square, [3, size, size], or `image` if `size` is None.
        """
        return crop_center_square(image, size) if size else image

    def invert_points(self, points: Tensor, params: Tensor, size: Size) -> Tensor:
        """Map points from a rotated image back to its input.

        Args:
            points: Float [..., 2], as (x, y) in pixels.
            params: The angle that was applied.
            size: The input's height and width.

        Returns:
            The points in the input's frame.
        """
        return unrotate_points(points, float(params), size)

    def invert_masks(self, masks: Tensor, params: Tensor, size: Size) -> Tensor:
        """Map dense maps from a rotated image back to its input.

        Args:
            masks: Shape [..., h, w], covering the rotated image at any resolution.
            params: The angle that was applied.
            size: The input's height and width.

        Returns:
            The maps in the input's frame, with zeros in the corners that were cut off.
        """
        return unrotate_maps(masks, float(params), size)

    def same_answer(self, tried: Tensor, params: Tensor) -> Tensor:
        """Find the angles within 15° of `params`, or equal to it if `n` is at most 8.

        Args:
            tried: The scored angles in degrees, [N].
            params: One angle in degrees.

        Returns:
            A Boolean mask, [N].
        """
        is_coarse = self.n is not None and self.n <= MAX_COARSE_COUNT
        max_distance = PARAMS_TOLERANCE if is_coarse else MAX_EQUIVALENT_ANGLE + 1e-9
        return compute_angular_distance(tried, params) <= max_distance

    def preference(self, tried: Tensor) -> Tensor:
        """Compute the gate's log-prior, which favors multiples of 90° if `n` is None.

        Args:
            tried: The scored angles in degrees, [N].

        Returns:
            The log-priors in nats, [N].
        """
        log_prior = 0.0 if self.n else RIGHT_ANGLE_LOG_PRIOR
        return torch.where(tried % 90 == 0, log_prior, 0.0)

    def is_lossless(self, tried: Tensor) -> Tensor:
        """Find the multiples of 90°.

        Args:
            tried: The scored angles in degrees, [N].

        Returns:
            A Boolean mask, [N].
        """
        return tried % 90 == 0

    def get_default_energy(self) -> Energy:
        """Return the bundled upright probe."""
        from fmc_utils.canonicalization.probes.loading import get_default_probe

        return get_default_probe("upright")

    def get_default_search(self, energy: Energy, gate: bool) -> Search:
        """Return the search to use when the caller passes none.

        Args:
            energy: The energy that the search will minimize.
            gate: Whether the gate selects among the search's candidates.

        Returns:
            For the upright probe, `EarlyStop()` with the gate and `Exhaustive()` without it. For
            other energies, `CoarseToFine()` if `n` is None, and otherwise `Exhaustive()`.
        """
        from fmc_utils.canonicalization.searches import CoarseToFine, EarlyStop, Exhaustive

        if EarlyStop().supports(self, energy):  # the probe scores every angle at once
            return EarlyStop() if gate else Exhaustive()
        return Exhaustive() if self.n else CoarseToFine()

    def build_neighbor_graph(self, image: Tensor, tried: Tensor) -> NeighborGraph | None:
        """Connect the angles that are at most 15° or one grid step apart.

        Args:
            image: The input, which is unused.
            tried: The scored angles in degrees, [N].

        Returns:
            The graph, or None if `n` is None or at most 8, or a subclass defines `rivals`.
        """
        if self.n is None or self.n <= MAX_COARSE_COUNT or self.defines("rivals"):
            return None
        return build_angle_graph(tried, max(MAX_EQUIVALENT_ANGLE, 360 / self.n))
