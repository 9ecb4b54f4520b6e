"""The family of an object's novel views, which a model such as Zero123 generates from an image."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fmc_utils.canonicalization.energies.base import Energy
from fmc_utils.canonicalization.families.base import Family
from fmc_utils.images.io import as_image

if TYPE_CHECKING:  # the searches import this module
    from fmc_utils.canonicalization.searches import Search

type OffsetRenderer = Callable[[Tensor], Tensor]  # from offsets [N, 2] to N views of one object
type Generator = Callable[[Tensor], OffsetRenderer]  # takes an image of that object


class _ViewCache(NamedTuple):
    image: Tensor
    render_offsets: OffsetRenderer
    views: dict[tuple[float, ...], Tensor]


class NovelViews(Family):
    """Views of the input's object from other viewpoints.

    The parameters are (azimuth, elevation) in degrees, relative to the input's viewpoint, so
    (0, 0) is the input itself. The default grid has the paper's 60 viewpoints.

    Args:
        generator: Takes an image [3, H, W], and returns a function from offsets [N, 2] to N images.
            Examples are `load_zero123()` and `OracleViews`.
        azimuths: The grid's azimuth offsets in degrees, including 0.
        elevations: The grid's elevation offsets in degrees, including 0.

    Raises:
        TypeError: If `generator` is not callable.
        ValueError: If the grid lacks (0, 0).
    """

    one_by_one = True
    target = "viewpoint"

    def __init__(
        self,
        generator: Generator,
        azimuths: Sequence[float] = range(-150, 181, 30),
        elevations: Sequence[float] = range(-60, 61, 30),
    ) -> None:
        if not callable(generator):
            raise TypeError(
                f"generator must be callable, like load_zero123(), got {type(generator).__name__}"
            )
        self.generator = generator
        grid = [
            (float(azimuth), float(elevation))
            for azimuth, elevation in product(azimuths, elevations)
        ]
        super().__init__(self._generate_view, grid, identity=(0.0, 0.0))
        self._cache: _ViewCache | None = None

    def __repr__(self) -> str:
        name = getattr(self.generator, "__name__", type(self.generator).__name__)
        return f"{type(self).__name__}({name}, <{len(self.grid)} viewpoints>)"

    def candidates(self, image: Tensor, params: Tensor) -> Iterator[Tensor]:
        """Generate views in one batch. The latest image's encoding and views are cached.

        Args:
            image: The input, [3, H, W] in [0, 1].
            params: (azimuth, elevation) offsets in degrees, [N, 2].

        Returns:
            An iterator over N views, each [3, H', W'] on the device of `image`.
        """
        cache = self._cache  # read once: another thread may replace it
        if cache is None or not torch.equal(cache.image, image.cpu()):
            cache = _ViewCache(image.cpu().clone(), self.generator(image), {})
            self._cache = cache
        offsets = [tuple(offset) for offset in params.tolist()]
        missing_offsets = [
            offset for offset in dict.fromkeys(offsets) if any(offset) and offset not in cache.views
        ]
        if missing_offsets:
            new_views = cache.render_offsets(torch.tensor(missing_offsets))
            cache.views.update(zip(missing_offsets, map(as_image, new_views), strict=True))
        return (
            cache.views[offset].to(image.device, copy=True) if any(offset) else image
            for offset in offsets
        )

    def rivals(self, tried: Tensor, params: Tensor) -> Tensor:
        """Find the input's viewpoint, the only rival, as many novel views can be equally good.

        Args:
            tried: The scored offsets, [N, 2].
            params: One row of `tried`.

        Returns:
            A Boolean mask, [N].
        """
        return self.is_identity(tried) & ~self.same_answer(tried, params)

    def get_default_search(self, energy: Energy, gate: bool) -> Search:
        """Return the search to use when the caller passes none.

        Args:
            energy: The energy that the search will minimize.
            gate: Whether the gate selects among the search's candidates.

        Returns:
            `Orbit()`.
        """
        from fmc_utils.canonicalization.searches import Orbit

        return Orbit()

    def _generate_view(self, image: Tensor, offset: Sequence[float]) -> Tensor:
        return next(self.candidates(image, torch.tensor([offset], dtype=torch.float64)))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_cache": None}
