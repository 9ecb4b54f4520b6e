"""Photometric families, which change pixel values but not positions: color and contrast."""

from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from fmc_utils.canonicalization.families.base import Family, ParamsLike, Transform
from fmc_utils.images.color import (
    MAX_LOG_SHIFT,
    apply_color_cast,
    apply_color_cast_batch,
    apply_gamma,
    apply_gamma_batch,
    restore_clipped_highlights,
)
from fmc_utils.images.io import ImageLike, as_image
from fmc_utils.utils.batching import ImageBatch, map_groups

if TYPE_CHECKING:
    from fmc_utils.canonicalization.energies.base import Energy
    from fmc_utils.canonicalization.searches import Search

MAX_EQUIVALENT_DISTANCE = 0.1  # in log-chroma or log γ; parameters this close are equivalent
STRIP_PIXEL_COUNT = 2**17  # highlights are restored in strips that fit in the CPU cache


class PhotometricFamily(Family):
    """A continuous family whose parameters add: applying p and then q equals applying p + q.

    Args:
        transform: Maps an image and parameters to a new image.
        grid: The default grid, [N] or [N, D].
        limit: If given, the grid is scaled so that this is its largest value.

    Raises:
        ValueError: If `limit` is not a number above 0 and at most 5.
    """

    target: str  # also the name of the family's probe
    pure = True
    moves_pixels = False

    def __init__(self, transform: Transform, grid: np.ndarray, limit: float | None) -> None:
        if limit is not None and not (isinstance(limit, Real) and 0 < limit <= MAX_LOG_SHIFT):
            raise ValueError(
                f"limit must be a number above 0 and at most {MAX_LOG_SHIFT}, got {limit!r}"
            )
        self.limit = limit
        scale = limit / grid.max() if limit else 1
        super().__init__(transform, grid * scale)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.limit or ''})"

    def same_answer(self, tried: Tensor, params: Tensor) -> Tensor:
        """Find the parameters within a Euclidean distance of 0.1 from `params`.

        Args:
            tried: The scored parameters, [N] or [N, D].
            params: One row of `tried`.

        Returns:
            A Boolean mask, [N].
        """
        distances = (tried - params).reshape(len(tried), -1).norm(dim=1)
        return distances <= MAX_EQUIVALENT_DISTANCE

    def rivals(self, tried: Tensor, params: Tensor) -> Tensor:
        """Find the identity, the only rival: a tie between two corrections shouldn't block both.

        Args:
            tried: The scored parameters, [N] or [N, D].
            params: One row of `tried`.

        Returns:
            A Boolean mask, [N].
        """
        return self.is_identity(tried)

    def get_default_energy(self) -> Energy:
        """Return the bundled probe for `target`."""
        from fmc_utils.canonicalization.probes.loading import get_default_probe

        return get_default_probe(self.target)

    def get_default_search(self, energy: Energy, gate: bool) -> Search:
        """Return the search to use when the caller passes none.

        Args:
            energy: The energy that the search will minimize.
            gate: Whether the gate selects among the search's candidates.

        Returns:
            `Propose()` for this family's probe, and `Bayesian()` for other energies.
        """
        from fmc_utils.canonicalization.searches import Bayesian, Propose

        return Propose() if Propose().supports(self, energy) else Bayesian()


class ColorCast(PhotometricFamily):
    """Von Kries scaling by the illuminant [e^−u, 1, e^−v]. The parameters are (u, v).

    The result is rescaled to keep the input's brightest value.

    Args:
        limit: The bound on |u| and |v|. If None, searches cover the paper's ±1, and the default
            probe may predict up to ±2.
        highlights: Whether `correct` also restores the highlights that the cast had clipped.

    Raises:
        ValueError: If `limit` is not a number above 0 and at most 5.
    """

    target = "color"

    def __init__(self, limit: float | None = None, highlights: bool = True) -> None:
        self.highlights = highlights
        self._batch_transform = apply_color_cast_batch
        axis = np.linspace(-1, 1, 5)
        grid = np.array([(u, v) for u in axis for v in axis])
        super().__init__(apply_color_cast, grid, limit)

    def __repr__(self) -> str:
        arguments = [str(self.limit)] if self.limit else []
        if not self.highlights:
            arguments.append("highlights=False")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def correct(self, image: ImageLike, params: ParamsLike) -> Tensor:
        """Scale the channels, and restore clipped highlights if `highlights` is set.

        Args:
            image: One image, in any form that `canonicalize` accepts.
            params: The log-chroma (u, v).

        Returns:
            The corrected image, [3, H, W] in [0, 1].
        """
        image = as_image(image)
        scaled = self(image, params)
        values = params.tolist() if isinstance(params, Tensor) else params
        if not self.highlights or not np.any(values):
            return scaled
        return _restore_highlights(image, scaled)

    def correct_batch(self, images: Tensor, params: Sequence[Sequence[float]]) -> ImageBatch:
        """Compute what `correct` returns for each image.

        Args:
            images: Validated images, [B, 3, H, W] in [0, 1].
            params: The log-chroma (u, v) of each image.

        Returns:
            The corrected images, [B, 3, H, W].
        """

        def correct_group(group: Tensor, chromas: Sequence[Sequence[float]]) -> Tensor:
            scaled = cast(Tensor, self.transform_batch(group, chromas))
            if not self.highlights or not any(chromas[0]):
                return scaled
            return _restore_highlights(group, scaled)

        return map_groups(correct_group, images, params, key=any)


def _restore_highlights(images: Tensor, scaled: Tensor) -> Tensor:
    """Apply `restore_clipped_highlights` to [..., 3, H, W], in strips on the CPU."""
    height, width = images.shape[-2:]
    strip_height = 1 + STRIP_PIXEL_COUNT // width
    if not images.is_cpu or strip_height >= height:
        return restore_clipped_highlights(images, scaled)
    input_strips = images.split(strip_height, -2)
    scaled_strips = scaled.split(strip_height, -2)
    restored_strips = map(restore_clipped_highlights, input_strips, scaled_strips, strict=True)
    return torch.cat(list(restored_strips), -2)


class Contrast(PhotometricFamily):
    """Gamma curves, which map a pixel value x to x^γ. The parameter is log γ.

    Args:
        limit: The bound on |log γ|. If None, searches cover the paper's ±2, and the default probe
            may predict beyond that.

    Raises:
        ValueError: If `limit` is not a number above 0 and at most 5.
    """

    target = "contrast"

    def __init__(self, limit: float | None = None) -> None:
        self._batch_transform = apply_gamma_batch
        super().__init__(apply_gamma, np.linspace(-2, 2, 17), limit)
