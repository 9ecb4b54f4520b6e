"""An oracle that replaces Zero123 by rendering novel views of the true object."""

import hashlib
from collections.abc import Callable
from typing import Protocol

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fmc_utils.rendering.camera import as_viewpoints, get_views_device

NOVEL_VIEW_DISTANCE = 3.5  # novel views are centered and at a fixed scale, like Zero123's


class _Renderable(Protocol):
    def render(self, views: Tensor, /) -> Tensor: ...


class OracleViews:
    """A generator for `NovelViews` that renders the true object: an upper bound on real ones.

    It recognizes only the images that its own `render` returned, so call that method and not the
    object's.

    Args:
        object: A mesh, a field, or anything else with `render(views)`.
    """

    def __init__(self, object: _Renderable) -> None:
        self.renderable = object
        self._viewpoints_by_digest: dict[bytes, Tensor] = {}

    def render(self, views: Tensor | ArrayLike) -> Tensor:
        """Render the object, and record the viewpoint of each image.

        Args:
            views: Viewpoints [N, 6], or one viewpoint [6]; see `Ranges`.

        Returns:
            Images [N, 3, H, W] in [0, 1], or [3, H, W] for one viewpoint, on the device of `views`.

        Raises:
            ValueError: If `views` is malformed or not finite.
        """
        device = get_views_device(views)
        viewpoints, is_single = as_viewpoints(views)
        images = self.renderable.render(viewpoints)
        self._viewpoints_by_digest.update(
            zip(map(_hash_image, images), viewpoints.cpu(), strict=True)
        )
        return (images[0] if is_single else images).to(device)

    def __call__(self, image: Tensor) -> Callable[[Tensor], Tensor]:
        """Condition the generator on an image.

        Args:
            image: An image [3, H, W] that `render` returned.

        Returns:
            A function from (azimuth, elevation) offsets [N, 2] in degrees to images [N, 3, H, W].

        Raises:
            ValueError: If `image` didn't come from `render`, or was modified.
        """
        view = self._viewpoints_by_digest.get(_hash_image(image))
        if view is None:
            raise ValueError("image must be an unchanged output of the oracle's own render()")
        return lambda offsets: self.renderable.render(self.offset_viewpoint(view, offsets))

    @staticmethod
    def offset_viewpoint(view: Tensor, offsets: Tensor) -> Tensor:
        """Compute the viewpoints of novel views.

        Args:
            view: The source viewpoint [6].
            offsets: (azimuth, elevation) offsets [N, 2], in degrees.

        Returns:
            Viewpoints as float64 [N, 6] on the CPU, with the same tilt, distance 3.5 and x = y = 0.
        """
        views = view.cpu().double().repeat(len(offsets), 1)
        offsets = offsets.cpu()
        views[:, 1] += offsets[:, 0]
        views[:, 2] -= offsets[:, 1]
        views[:, 3:] = torch.tensor([NOVEL_VIEW_DISTANCE, 0, 0])
        return views


def _hash_image(image: Tensor) -> bytes:
    return hashlib.sha256(image.detach().cpu().numpy().tobytes()).digest()
