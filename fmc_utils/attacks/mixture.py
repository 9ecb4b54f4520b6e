"""A distribution over viewpoints: a Gaussian mixture over latents, mapped into the ranges."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from fmc_utils.rendering.camera import COORDINATES, MAX_VIEW_COUNT, Ranges, as_viewpoints
from fmc_utils.utils.validation import validate_integer

AZIMUTH_INDEX = COORDINATES.index("azimuth")
PERIOD_OFFSETS = torch.arange(-6, 7, 2)  # enough periods for a wrapped Gaussian with σ ≤ 1
ENTROPY_SAMPLE_COUNT = 2048  # quasi-random samples per component
FIXED_COORDINATE_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class Mixture:
    """A distribution over viewpoints, with K diagonal Gaussians over a latent u.

    A viewpoint is v = a·tanh(u) + b, where a is the half-width of each range and b its center. An
    azimuth that spans 360° is periodic, so it is v = a·u + b, wrapped. The latent has one dimension
    for each of the D coordinates that `ranges` does not fix. Tensors are float64, on the CPU.

    Attributes:
        ranges: The bounds of the viewpoints.
        logits: The components' logits, [K]. Their softmax gives the mixture weights.
        means: The components' means in latent space, [K, D].
        log_stds: The logarithms of their standard deviations, [K, D].
    """

    ranges: Ranges
    logits: Tensor = field(repr=False)
    means: Tensor = field(repr=False)
    log_stds: Tensor = field(repr=False)

    def sample(self, n: int, seed: int = 0) -> Tensor:
        """Sample viewpoints.

        Args:
            n: The number of viewpoints, at most 1,000,000.
            seed: The random seed. Its stream is separate from that of `gmvfool`, so no seed repeats
                the viewpoints that an attack has rendered.

        Returns:
            Viewpoints [n, 6] on the CPU: tilt, azimuth and polar angle in degrees, distance, x, y.

        Raises:
            ValueError: If `n` is out of range.
        """
        validate_integer("n", n, minimum=0, maximum=MAX_VIEW_COUNT)
        latents, _, _ = self.sample_latents(n, np.random.default_rng([seed, 1]))
        return latents_to_viewpoints(self.ranges, latents)

    def sample_latents(
        self, n: int, rng: np.random.Generator, antithetic: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Sample latents u = μ + σ·r, where r is standard normal noise.

        Args:
            n: The number of latents.
            rng: The random number generator.
            antithetic: Whether to pair each r with −r, in the same component.

        Returns:
            The latents [n, D], the index of each one's component [n], and the noise r [n, D].
        """
        draw_count = math.ceil(n / 2) if antithetic else n
        weights = self.logits.detach().softmax(0).numpy()
        component_indices = torch.from_numpy(rng.choice(len(weights), draw_count, p=weights))
        noise = torch.from_numpy(rng.standard_normal((draw_count, self.means.shape[1])))
        if antithetic:
            component_indices = component_indices.repeat(2)[:n]
            noise = torch.cat([noise, -noise])[:n]
        latents = self.means[component_indices] + self.log_stds[component_indices].exp() * noise
        return latents, component_indices, noise

    def log_density(self, views: ArrayLike) -> Tensor:
        """Compute the log-density over the free coordinates.

        Args:
            views: Viewpoints [N, 6] or [6], with angles in degrees.

        Returns:
            The log-densities in nats, [N] or a scalar, on the CPU. −inf outside `ranges`.

        Raises:
            ValueError: If `views` has another shape, or is not finite.
        """
        viewpoints, is_single = as_viewpoints(views)
        latents = viewpoints_to_latents(self.ranges, viewpoints.cpu())
        is_in_range = latents.isfinite().all(1)
        log_densities = self.compute_latent_log_density(latents).where(is_in_range, -math.inf)
        return log_densities[0] if is_single else log_densities

    def density(self, views: ArrayLike) -> Tensor:
        """Compute the probability density over the free coordinates.

        Args:
            views: Viewpoints [N, 6] or [6], with angles in degrees.

        Returns:
            The densities, [N] or a scalar, on the CPU. 0 outside `ranges`.

        Raises:
            ValueError: If `views` has another shape, or is not finite.
        """
        return self.log_density(views).exp()

    def compute_latent_log_density(self, latents: Tensor) -> Tensor:
        """Compute the log-density of the viewpoints that latents map to.

        Args:
            latents: Latents [N, D].

        Returns:
            The log-densities [N] in viewpoint space, so including the Jacobian of the mapping.
        """
        _, half_widths, is_periodic = get_coordinate_layout(self.ranges)
        offsets = latents[:, None] - self.means
        stds = self.log_stds.exp()
        bounded_exponents = -0.5 * (offsets / stds)[..., ~is_periodic].square().sum(2)
        periodic_offsets = _wrap_latents(offsets[..., is_periodic])[..., None] + PERIOD_OFFSETS
        periodic_exponents = -0.5 * (periodic_offsets / stds[:, is_periodic, None]).square()
        log_normalizers = (self.log_stds + 0.5 * math.log(2 * math.pi)).sum(1)
        log_joint = (
            self.logits.log_softmax(0)
            + bounded_exponents
            + periodic_exponents.logsumexp(3).sum(2)
            - log_normalizers
        )
        bounded_latents = latents[:, ~is_periodic]
        # A numerically stable form of log(1 − tanh²).
        log_jacobians = 2 * (math.log(2) - bounded_latents - F.softplus(-2 * bounded_latents))
        return log_joint.logsumexp(1) - log_jacobians.sum(1) - half_widths.log().sum()

    @cached_property
    def entropy(self) -> float:
        """The viewpoints' entropy in nats, with angles in degrees. Accurate to about 0.01."""
        sobol = torch.quasirandom.SobolEngine(self.means.shape[1], scramble=True, seed=0)
        quantiles = sobol.draw(ENTROPY_SAMPLE_COUNT, dtype=torch.float64)
        noise = torch.special.ndtri(quantiles.clamp(1e-9, 1 - 1e-9))
        mean_log_densities = [
            self.compute_latent_log_density(mean + std * noise).mean()
            for mean, std in zip(self.means, self.log_stds.exp(), strict=True)
        ]
        estimate = float(-self.logits.softmax(0) @ torch.stack(mean_log_densities))
        return min(estimate, self.ranges.entropy)


class CoordinateLayout(NamedTuple):
    """How the six coordinates of a viewpoint map to the D dimensions of a latent.

    Attributes:
        is_free: Whether each coordinate's range has a positive width, [6].
        half_widths: Half the width of each free coordinate's range, [D].
        is_periodic: Whether each free coordinate is an azimuth that spans 360°, [D].
    """

    is_free: Tensor
    half_widths: Tensor
    is_periodic: Tensor


def get_coordinate_layout(ranges: Ranges) -> CoordinateLayout:
    """Return the layout of the latent space for `ranges`."""
    half_widths = ranges.bounds.diff(dim=0)[0] / 2
    is_free = half_widths > 0
    is_periodic = (torch.arange(len(COORDINATES)) == AZIMUTH_INDEX) & (half_widths == 180)
    return CoordinateLayout(is_free, half_widths[is_free], is_periodic[is_free])


def latents_to_viewpoints(ranges: Ranges, latents: Tensor) -> Tensor:
    """Map latents [N, D] to viewpoints [N, 6] within `ranges`."""
    is_free, half_widths, is_periodic = get_coordinate_layout(ranges)
    normalized = torch.where(is_periodic, _wrap_latents(latents), latents.tanh())
    viewpoints = ranges.bounds.mean(0).repeat(len(latents), 1)
    viewpoints[:, is_free] += half_widths * normalized
    return viewpoints


def viewpoints_to_latents(ranges: Ranges, viewpoints: Tensor) -> Tensor:
    """Map viewpoints [N, 6] to latents [N, D], which are not finite outside `ranges`."""
    is_free, half_widths, is_periodic = get_coordinate_layout(ranges)
    offsets = viewpoints - ranges.bounds.mean(0)
    normalized = offsets[:, is_free] / half_widths
    latents = torch.where(is_periodic, normalized, normalized.atanh())
    matches_fixed_value = offsets[:, ~is_free].abs() < FIXED_COORDINATE_TOLERANCE
    return latents.where(matches_fixed_value.all(1, keepdim=True), math.nan)


def embed_viewpoints(ranges: Ranges, viewpoints: Tensor) -> np.ndarray:
    """Scale the free coordinates to [−1, 1], and map a periodic azimuth to the unit circle."""
    is_free, half_widths, is_periodic = get_coordinate_layout(ranges)
    normalized = (viewpoints - ranges.bounds.mean(0))[:, is_free] / half_widths
    angles = math.pi * normalized[:, is_periodic]
    return torch.cat([normalized[:, ~is_periodic], angles.cos(), angles.sin()], 1).numpy()


def sample_uniform_viewpoints(ranges: Ranges, count: int, rng: np.random.Generator) -> Tensor:
    """Sample viewpoints [count, 6] uniformly from `ranges`, with a seed drawn from `rng`."""
    return ranges.sample(count, int(rng.integers(2**63)))


def _wrap_latents(latents: Tensor) -> Tensor:
    """Wrap periodic latents into [−1, 1)."""
    return (latents + 1) % 2 - 1
