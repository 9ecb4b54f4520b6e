"""The base class of families, which map an image and parameters to candidates."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from fmc_utils.canonicalization.families.neighbors import (
    MAX_COARSE_COUNT,
    NeighborGraph,
    build_grid_graph,
)
from fmc_utils.images.inverse_rotation import Size
from fmc_utils.images.io import ImageLike, as_image
from fmc_utils.utils.batching import ImageBatch

if TYPE_CHECKING:
    from fmc_utils.canonicalization.energies.base import Energy, EnergyFunction
    from fmc_utils.canonicalization.searches import Search

type Params = float | tuple[float, ...]
type ParamsLike = float | Sequence[float] | np.ndarray | Tensor
# The second argument is an int, a float or a list of those, depending on the grid.
type Transform = Callable[[Tensor, Any], Tensor]
# Maps images [B, 3, H, W] and B parameters to B candidates, without modifying the images.
type BatchTransform = Callable[[Tensor, Sequence[Any]], ImageBatch]

PARAMS_TOLERANCE = 1e-6  # parameters that differ by at most this are equal
THUMBNAIL_SIZE = 16  # pixels
PER_IMAGE_METHODS = ("transform", "__call__", "candidates", "preview", "correct")


class Family:
    """A transformation, with the grid of parameters to search.

    Args:
        transform: Maps an image [3, H, W] in [0, 1] and parameters (a number, or a list of D
            numbers) to a candidate [3, H', W'] in [0, 1].
        grid: The parameters to search: N numbers, or N tuples of D numbers.
        identity: The parameters that change nothing. One number applies to all D of them.

    Attributes:
        grid: The parameters as a tensor, [N] or [N, D].
        one_by_one: Whether to finish each image before the next, for expensive candidates.
        pure: Whether `transform` neither modifies nor returns its input, so that it needs no copy.
        moves_pixels: Whether a point may change its position, so that boxes and masks need
            `invert_points` and `invert_masks`.
        target: What the family changes, as in `Energy.targets`. None accepts any probe.

    Raises:
        ValueError: If `grid` is not numeric, has the wrong shape, or lacks `identity`.

    Example:
        >>> import fmc_utils as fmc
        >>> import torch
        >>> def flip_vertically(image, flip):
        ...     return image.flip(-2) if flip else image
        >>> flips = fmc.Family(flip_vertically, grid=[0, 1])
        >>> flips
        Family(flip_vertically, grid=[0, 1], identity=0)
        >>> bright_below = torch.linspace(0, 1, 8)[:, None].expand(3, 8, 8)
        >>> fmc.canonicalize(bright_below, flips, lambda images: images[:, 0, -1, 0]).params
        1
    """

    one_by_one = False
    pure = False
    moves_pixels = True
    target: str | None = None
    _batch_transform: BatchTransform | None = None

    def __init__(self, transform: Transform, grid: ArrayLike, identity: ArrayLike = 0) -> None:
        grid_array = np.array(grid)
        if grid_array.dtype.kind not in "biuf" or grid_array.ndim not in (1, 2):
            raise ValueError(
                "grid must be a list of numbers or of tuples of numbers, "
                f"got dtype {grid_array.dtype} and shape {list(grid_array.shape)}"
            )
        self.transform = transform
        self.grid = torch.from_numpy(grid_array)
        self.identity = torch.from_numpy(np.array(identity))
        shapes_match = len(self.grid) > 0 and self.identity.shape in ((), self.grid.shape[1:])
        if not shapes_match or not self.is_identity(self.grid).any():
            raise ValueError(
                "grid must contain identity, the parameters that change nothing, "
                f"got identity={identity!r}"
            )

    def __repr__(self) -> str:
        name = getattr(self.transform, "__name__", type(self.transform).__name__)
        is_short = len(self.grid) <= MAX_COARSE_COUNT
        grid = self.grid.tolist() if is_short else f"<{len(self.grid)} candidates>"
        return f"{type(self).__name__}({name}, grid={grid}, identity={self.identity.tolist()})"

    def __call__(self, image: ImageLike, params: ParamsLike) -> Tensor:
        """Transform an image, without modifying it.

        Args:
            image: One image, in any form that `canonicalize` accepts.
            params: A number, or D numbers.

        Returns:
            The candidate, float32 [3, H', W'] in [0, 1].

        Raises:
            ValueError: If `image` or the transform's output is not a valid image.
        """
        python_params = params.tolist() if isinstance(params, Tensor | np.ndarray) else params
        image = as_image(image)
        candidate = self.transform(image if self.pure else image.clone(), python_params)
        try:
            return as_image(candidate)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The family's output for {python_params} is not a valid image: {error}"
            ) from None

    def candidates(self, image: Tensor, params: Tensor) -> Iterator[Tensor]:
        """Generate the candidates to score. Override this to compute several in one batch.

        Args:
            image: The input, [3, H, W] in [0, 1].
            params: The parameters, [N] or [N, D].

        Returns:
            An iterator over N candidates, each [3, H', W'].
        """
        return (self(image, row) for row in params)

    def correct(self, image: ImageLike, params: ParamsLike) -> Tensor:
        """Compute the image that `canonicalize` returns for the selected parameters.

        Args:
            image: One image, in any form that `canonicalize` accepts.
            params: A number, or D numbers.

        Returns:
            The corrected image, [3, H', W']. By default, this is the candidate.
        """
        return self(image, params)

    def preview(self, image: Tensor, size: int | None) -> Tensor:
        """Reduce an image before it is transformed for scoring.

        Args:
            image: The input, [3, H, W] in [0, 1].
            size: The side in pixels of the central square that the energy reads, or None.

        Returns:
            The image to transform. By default, this is `image` itself.
        """
        return image

    @property
    def is_batched(self) -> bool:
        """Whether `transform_batch` and `correct_batch` can replace the per-image methods."""
        has_batch_transform = self._batch_transform is not None and not self.one_by_one
        return has_batch_transform and self.is_builtin(*PER_IMAGE_METHODS)

    def transform_batch(self, images: Tensor, params: Sequence[Any]) -> ImageBatch:
        """Compute one candidate per image.

        Args:
            images: Validated images, [B, 3, H, W] in [0, 1].
            params: For each image, a number or a list of D numbers.

        Returns:
            The B candidates.
        """
        if self._batch_transform is None:
            return list(map(self, images, params, strict=True))
        return self._batch_transform(images, params)

    def correct_batch(self, images: Tensor, params: Sequence[Any]) -> ImageBatch:
        """Compute what `correct` returns for each image, if `is_batched`.

        Args:
            images: Validated images, [B, 3, H, W] in [0, 1].
            params: For each image, a number or a list of D numbers.

        Returns:
            The B corrected images.
        """
        return self.transform_batch(images, params)

    def invert_points(self, points: Tensor, params: Tensor, size: Size) -> Tensor:
        """Map points from a corrected image back to its input.

        Args:
            points: Float [..., 2], as (x, y) in pixels.
            params: The parameters that were applied.
            size: The input's height and width.

        Returns:
            The points in the input's frame.

        Raises:
            ValueError: If the family moves pixels, and doesn't override this method.
        """
        self._require_fixed_pixels("invert_points")
        return points

    def invert_masks(self, masks: Tensor, params: Tensor, size: Size) -> Tensor:
        """Map dense maps from a corrected image back to its input.

        Args:
            masks: Shape [..., h, w], covering the corrected image at any resolution.
            params: The parameters that were applied.
            size: The input's height and width.

        Returns:
            The maps in the input's frame, at the same resolution.

        Raises:
            ValueError: If the family moves pixels, and doesn't override this method.
        """
        self._require_fixed_pixels("invert_masks")
        return masks

    def _require_fixed_pixels(self, method_name: str) -> None:
        if self.moves_pixels:
            raise ValueError(
                f"Boxes, points and masks can't be mapped back through {self!r}, which has no "
                f"inverse: override {method_name}, or set moves_pixels = False if it moves none."
            )

    def is_identity(self, tried: Tensor) -> Tensor:
        """Find the parameters that change nothing.

        Args:
            tried: The scored parameters, [N] or [N, D].

        Returns:
            A Boolean mask, [N].
        """
        return _match_rows(tried, self.identity)

    def same_answer(self, tried: Tensor, params: Tensor) -> Tensor:
        """Find the parameters that are equivalent to `params`, and add to its confidence.

        Args:
            tried: The scored parameters, [N] or [N, D].
            params: One row of `tried`.

        Returns:
            A Boolean mask, [N].
        """
        return _match_rows(tried, params)

    def rivals(self, tried: Tensor, params: Tensor) -> Tensor:
        """Find the parameters that `params` must beat by a margin to pass the gate.

        Args:
            tried: The scored parameters, [N] or [N, D].
            params: One row of `tried`.

        Returns:
            A Boolean mask, [N].
        """
        return ~self.same_answer(tried, params)

    def preference(self, tried: Tensor) -> Tensor:
        """Compute the log-prior that the gate adds to each candidate's log-probability.

        Args:
            tried: The scored parameters, [N] or [N, D].

        Returns:
            The log-priors in nats, [N]. By default, zeros.
        """
        return torch.zeros(len(tried))

    def is_lossless(self, tried: Tensor) -> Tensor:
        """Find the parameters that keep every pixel. On a fine grid, these win near-ties.

        Args:
            tried: The scored parameters, [N] or [N, D].

        Returns:
            A Boolean mask, [N].
        """
        return self.is_identity(tried)

    def get_default_energy(self) -> EnergyFunction:
        """Return the energy to use when the caller passes none.

        Raises:
            ValueError: If the family has no default energy.
        """
        raise ValueError(f"energy must be given, as {type(self).__name__} has no default energy")

    def get_default_search(self, energy: Energy, gate: bool) -> Search:
        """Return the search to use when the caller passes none.

        Args:
            energy: The energy that the search will minimize.
            gate: Whether the gate selects among the search's candidates.

        Returns:
            The search. By default, `Exhaustive()`.
        """
        from fmc_utils.canonicalization.searches import Exhaustive

        return Exhaustive()

    def build_neighbor_graph(self, image: Tensor, tried: Tensor) -> NeighborGraph | None:
        """Tell the gate which of `tried` are adjacent, and so may share one energy basin.

        Args:
            image: The input, [3, H, W].
            tried: The scored parameters, [N] or [N, D].

        Returns:
            None for a coarse grid, and if a subclass defines `same_answer` or `rivals` itself.
        """
        if self.defines("same_answer") or self.defines("rivals"):
            return None

        def render_thumbnail(params: Tensor) -> Tensor:
            try:
                candidate = self(_make_test_pattern(image), params)
            except ValueError:  # the transform is valid for the input only: assume no period
                return torch.tensor(math.nan)
            return F.adaptive_avg_pool2d(candidate.detach().cpu(), THUMBNAIL_SIZE)

        return build_grid_graph(tried, render_thumbnail)

    def defines(self, method_name: str) -> bool:
        """Check whether this family overrides a method of `Family`.

        Args:
            method_name: The method's name.

        Returns:
            True if a subclass or the instance overrides it.
        """
        inherited = getattr(type(self), method_name) is getattr(Family, method_name)
        return not inherited or method_name in vars(self)

    def is_builtin(self, *method_names: str) -> bool:
        """Check that methods are this package's, which accept batches, and not a user's overrides.

        Args:
            *method_names: The methods' names.

        Returns:
            True if the package defines all of them.
        """
        modules = (getattr(getattr(self, name), "__module__", None) for name in method_names)
        return all(str(module).startswith("fmc_utils.") for module in modules)


def _make_test_pattern(image: Tensor) -> Tensor:
    """Return smooth ramps without any symmetry, with the shape and the value range of `image`."""
    height, width = image.shape[1:]
    y, x = torch.meshgrid(torch.linspace(0, 1, height), torch.linspace(0, 1, width), indexing="ij")
    low, high = image.detach().aminmax()
    return low + (high - low) * torch.stack([x, y**2, x * y]).to(image)


def _match_rows(tried: Tensor, params: Tensor) -> Tensor:
    """Return a mask [N] of the rows of `tried` that equal `params`."""
    is_close = torch.isclose(tried.double(), params.double(), rtol=0, atol=PARAMS_TOLERANCE)
    return is_close.reshape(len(tried), -1).all(1)
