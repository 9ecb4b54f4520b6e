"""A cache of an object's renders, which approximates any viewpoint by its nearest neighbor."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fmc_utils.attacks.mixture import embed_viewpoints
from fmc_utils.rendering.camera import Ranges, as_viewpoints, get_views_device
from fmc_utils.utils.device import move_to_device, runtime


@dataclass(frozen=True, eq=False)
class Pool:
    """A substitute for an object, whose `render` returns the value cached at the nearest viewpoint.

    Attributes:
        views: The cached viewpoints, [N, 6], with angles in degrees.
        values: The value at each viewpoint, [N, ...]: its render, or that render's `Tail.features`.
        view_embeddings: The viewpoints in the space where distances are measured, [N, 7]. The
            bounds of `Ranges()` map to ±1, and the azimuth to the unit circle.

    Raises:
        ValueError: If `views` is empty or invalid, or differs from `values` in length.
    """

    views: Tensor = field(repr=False)
    values: Tensor = field(repr=False)
    view_embeddings: Tensor = field(init=False, repr=False)

    def __post_init__(self) -> None:
        viewpoints, _ = as_viewpoints(self.views)
        if len(viewpoints) == 0 or len(viewpoints) != len(self.values):
            raise ValueError(
                "views and values must have the same nonzero length, "
                f"got {len(viewpoints)} and {len(self.values)}"
            )
        object.__setattr__(self, "view_embeddings", _compute_embeddings(viewpoints))

    def render(self, views: ArrayLike) -> Tensor:
        """Look up the value at the nearest cached viewpoint.

        Args:
            views: Viewpoints [M, 6] or [6], with angles in degrees.

        Returns:
            Rows of `values`, [M, ...], or one row for one viewpoint. They are on the device of
            `views` if it is a tensor, and otherwise on the CPU.

        Raises:
            ValueError: If `views` has another shape, or is not finite.
        """
        viewpoints, is_single = as_viewpoints(views)
        indices = torch.cdist(_compute_embeddings(viewpoints), self.view_embeddings).argmin(1)
        values = self.values[indices[0] if is_single else indices]
        return move_to_device(values, get_views_device(views))

    def map(self, function: Callable[[Tensor], Tensor]) -> Pool:
        """Transform the values, in batches of `runtime().batch_size`.

        Args:
            function: Maps a batch of values [B, ...] to new values [B, ...].

        Returns:
            A new pool with the same viewpoints and the transformed values.
        """
        batches = self.values.split(runtime().batch_size)
        return replace(self, values=torch.cat([function(batch) for batch in batches]))


def _compute_embeddings(viewpoints: Tensor) -> Tensor:
    return torch.from_numpy(embed_viewpoints(Ranges(), viewpoints.cpu()))
