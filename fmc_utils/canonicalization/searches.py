"""Searches, which choose the parameters to score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fmc_utils.canonicalization.energies.base import Energy
from fmc_utils.canonicalization.families.base import Family
from fmc_utils.canonicalization.families.novel_views import NovelViews
from fmc_utils.canonicalization.families.photometric import PhotometricFamily
from fmc_utils.canonicalization.families.rotation import Rotation
from fmc_utils.canonicalization.probes.photometric import PhotometricProbe
from fmc_utils.canonicalization.probes.upright import (
    UprightProbe,
    get_view_angles,
    get_view_schedule,
)
from fmc_utils.canonicalization.probes.view_features import extract_view_features
from fmc_utils.images.geometry import compute_angular_distance
from fmc_utils.utils.validation import validate_integer

MIN_COARSE_STEP = 2  # degrees
MAX_COARSE_STEP = 90  # degrees
ORBIT_REFINEMENT_BATCH_SIZE = 3  # views that `Orbit` scores before it updates the best one


class Trace(NamedTuple):
    """The candidates that a search scored for one image.

    Attributes:
        tried: The scored parameters, [N] or [N, D]. They must include the family's identity.
        energies: Their energies, [N], on the CPU.
        evaluations: The number of images that were passed through a model.
    """

    tried: Tensor
    energies: Tensor
    evaluations: int


type Search = Callable[[Sequence[Tensor], Family, Energy], list[Trace]]


class Exhaustive:
    """A search that scores the family's whole grid."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def __call__(self, images: Sequence[Tensor], family: Family, energy: Energy) -> list[Trace]:
        """Score every candidate of every image.

        Args:
            images: B images, each [3, H, W] in [0, 1].
            family: The family to search.
            energy: The energy to minimize.

        Returns:
            One trace per image, in the order of the grid.
        """
        cost = energy.cost(family, len(family.grid))
        batch_energies = energy.score(images, family, family.grid)
        return [Trace(family.grid, energies, cost) for energies in batch_energies]


@dataclass(frozen=True)
class CoarseToFine:
    """A search for `Rotation()` that scores a coarse grid, then every degree around its best angle.

    Attributes:
        step: The spacing of the coarse grid in degrees, from 2 to 90.
    """

    step: int = 15

    def supports(self, family: Family, energy: Energy) -> bool:
        """Return whether this search applies to a family and an energy.

        Args:
            family: The family to search.
            energy: The energy to minimize.

        Returns:
            True for `Rotation()` with any energy.
        """
        return isinstance(family, Rotation) and not family.n

    def __call__(self, images: Sequence[Tensor], family: Family, energy: Energy) -> list[Trace]:
        """Score the coarse angles, then those within `step // 2` degrees of the best.

        Args:
            images: B images, each [3, H, W] in [0, 1].
            family: The family to search.
            energy: The energy to minimize.

        Returns:
            One trace per image, sorted by angle.

        Raises:
            ValueError: If `family` is not `Rotation()`, or `step` is out of range.
        """
        if not self.supports(family, energy):
            raise ValueError(f"CoarseToFine needs Rotation() as its family, got {family!r}")
        if not MIN_COARSE_STEP <= self.step <= MAX_COARSE_STEP:
            raise ValueError(
                f"step must be from {MIN_COARSE_STEP} to {MAX_COARSE_STEP} degrees, "
                f"got {self.step!r}"
            )
        coarse_angles = family.grid[:: self.step]
        distances = torch.arange(1, self.step // 2 + 1)
        offsets = torch.cat([-distances, distances])
        cost = energy.cost(family, len(coarse_angles)) + energy.cost(family, len(offsets))
        coarse_energies = energy.score(images, family, coarse_angles)
        fine_angles = (coarse_angles[coarse_energies.argmin(1), None] + offsets) % 360
        fine_energies = energy.score_per_image(images, family, fine_angles)
        tried, order = torch.cat([coarse_angles.expand(len(images), -1), fine_angles], 1).sort(1)
        energies = torch.cat([coarse_energies, fine_energies], 1).gather(1, order)
        return [Trace(angles, row, cost) for angles, row in zip(tried, energies, strict=True)]


@dataclass(frozen=True)
class Bayesian:
    """The paper's search: Bayesian optimization within the bounds of a family's grid.

    It scores a regular grid and random points, then maximizes the expected improvement under a
    Gaussian process. By default that takes 9 + 6 + 20 = 35 evaluations for two parameters, and
    3 + 4 + 5 = 12 for one. The identity is added if the initial points lack it.

    Attributes:
        grid: The number of initial points along each axis.
        random: The number of random initial points. None means 4 for one parameter, otherwise 6.
        steps: The number of optimization steps. None means 5 for one parameter, otherwise 20.
        length: The RBF kernel's length scale before fitting, in the parameters' units.
        seed: The random seed, which is the same for every image.

    Raises:
        ValueError: If a count is not a non-negative integer, or `length` is not positive.
    """

    grid: int = 3
    random: int | None = None
    steps: int | None = None
    length: float = 0.3
    seed: int = 0

    def __post_init__(self) -> None:
        validate_integer("grid", self.grid, minimum=0)
        if self.random is not None:
            validate_integer("random", self.random, minimum=0)
        if self.steps is not None:
            validate_integer("steps", self.steps, minimum=0)
        if not self.length > 0:
            raise ValueError(f"length must be positive, got {self.length!r}")

    def supports(self, family: Family, energy: Energy) -> bool:
        """Return whether this search applies to a family and an energy.

        Args:
            family: The family to search.
            energy: The energy to minimize.

        Returns:
            True for a family with a floating-point grid, except `Rotation(n)`.
        """
        is_discrete_rotation = isinstance(family, Rotation) and family.n is not None
        return family.grid.is_floating_point() and not is_discrete_rotation

    def __call__(self, images: Sequence[Tensor], family: Family, energy: Energy) -> list[Trace]:
        """Optimize the parameters of each image independently.

        Args:
            images: B images, each [3, H, W] in [0, 1].
            family: The family to search.
            energy: The energy to minimize.

        Returns:
            One trace per image, in the order of evaluation.

        Raises:
            ValueError: If `family` is not continuous.
        """
        if not self.supports(family, energy):
            raise ValueError(
                f"Bayesian needs a continuous family, with floats in its grid, got {family!r}"
            )
        # Imported here, because it loads scikit-learn and SciPy.
        from fmc_utils.canonicalization.acquisition import run_bayesian_search

        tried, energies = run_bayesian_search(
            images,
            family,
            energy,
            grid_size=self.grid,
            random_count=self.random,
            step_count=self.steps,
            length_scale=self.length,
            seed=self.seed,
        )
        cost = energy.cost(family, tried.shape[1])
        return [Trace(points, row, cost) for points, row in zip(tried, energies, strict=True)]


@dataclass(frozen=True)
class Orbit:
    """A coarse-to-fine search for `NovelViews`.

    It scores viewpoints chosen by farthest-point sampling, then those nearest to the best so far.

    Attributes:
        budget: The total number of candidates to score, including the input.
        coarse: The number chosen by farthest-point sampling, from 1 to `budget`.
    """

    budget: int = 15
    coarse: int = 12

    def supports(self, family: Family, energy: Energy) -> bool:
        """Return whether this search applies to a family and an energy.

        Args:
            family: The family to search.
            energy: The energy to minimize.

        Returns:
            True for `NovelViews` with any energy.
        """
        return isinstance(family, NovelViews)

    def __call__(self, images: Sequence[Tensor], family: Family, energy: Energy) -> list[Trace]:
        """Score up to `budget` viewpoints of each image.

        Args:
            images: B images, each [3, H, W] in [0, 1].
            family: The family to search.
            energy: The energy to minimize.

        Returns:
            One trace per image, in the order of evaluation.

        Raises:
            ValueError: If `family` is not `NovelViews`, or `coarse` is out of range.
        """
        if not self.supports(family, energy):
            raise ValueError(f"Orbit needs NovelViews as its family, got {family!r}")
        if not 1 <= self.coarse <= self.budget:
            raise ValueError(
                f"coarse must be from 1 to budget ({self.budget}), got {self.coarse!r}"
            )
        return [self._search_image(image, family, energy) for image in images]

    def _search_image(self, image: Tensor, family: Family, energy: Energy) -> Trace:
        grid = family.grid
        azimuths, elevations = grid.T
        azimuth_distances = compute_angular_distance(azimuths[:, None], azimuths)
        distances = torch.hypot(azimuth_distances, elevations[:, None] - elevations)

        indices = [int(family.is_identity(grid).nonzero()[0])]
        while len(indices) < min(self.coarse, len(grid)):
            farthest_index = int(distances[indices].amin(0).argmax())
            indices.append(farthest_index)
        energies = energy.score([image], family, grid[indices])[0]

        budget = min(self.budget, len(grid))
        while len(indices) < budget:
            best_index = indices[int(energies.argmin())]
            distances_to_best = distances[best_index].index_fill(
                0, torch.tensor(indices), torch.inf
            )
            count = min(budget - len(indices), ORBIT_REFINEMENT_BATCH_SIZE)
            new_indices = distances_to_best.argsort(stable=True)[:count].tolist()
            new_energies = energy.score([image], family, grid[new_indices])[0]
            energies = torch.cat([energies, new_energies])
            indices += new_indices
        return Trace(grid[indices], energies, energy.cost(family, len(indices)))


@dataclass(frozen=True)
class EarlyStop:
    """A search for the upright probe that encodes 1, 4, then 8 views, until it is confident.

    A grid with angles that aren't multiples of 45° always takes 16 views.

    Attributes:
        min_upright_probability: Stop if the input is upright with at least this probability.
        min_rotation_probability: Also stop if an angle has at least this probability, and
            `max_upright_probability` holds.
        max_upright_probability: The largest probability of being upright that allows stopping at
            another angle.
    """

    min_upright_probability: float = 0.9
    min_rotation_probability: float = 0.97
    max_upright_probability: float = 0.01

    def supports(self, family: Family, energy: Energy) -> bool:
        """Return whether this search applies to a family and an energy.

        Args:
            family: The family to search.
            energy: The energy to minimize.

        Returns:
            True for a `Rotation` with the upright probe.
        """
        return isinstance(family, Rotation) and isinstance(energy, UprightProbe)

    def __call__(self, images: Sequence[Tensor], family: Family, energy: Energy) -> list[Trace]:
        """Score the whole grid from as few views of each image as possible.

        Args:
            images: B images, each [3, H, W] in [0, 1].
            family: The family to search.
            energy: The energy to minimize.

        Returns:
            One trace per image, whose `evaluations` is the number of encoded views.

        Raises:
            ValueError: If `family` is not a `Rotation`, or `energy` is not the upright probe.
        """
        if not (isinstance(family, Rotation) and isinstance(energy, UprightProbe)):
            raise ValueError(
                "EarlyStop needs a Rotation, and the upright probe as its energy, "
                f"got {family!r} and {energy!r}"
            )
        # These three hold only the images whose search hasn't stopped.
        crops = energy.preprocess_images(images)
        pending_indices = torch.arange(len(images))
        features_by_angle: dict[float, Tensor] = {}

        traces: dict[int, Trace] = {}
        for view_count in get_view_schedule(family):
            angles = get_view_angles(view_count)
            new_angles = [angle for angle in angles if angle not in features_by_angle]
            new_features = extract_view_features(energy.backbone, crops, new_angles)
            features_by_angle.update(zip(new_angles, new_features.unbind(1), strict=True))
            features = torch.stack([features_by_angle[angle] for angle in angles], 1)
            batch_energies = energy.compute_energies(crops, features, family.grid)
            for index, energies in zip(pending_indices.tolist(), batch_energies, strict=True):
                traces[index] = Trace(family.grid, energies, view_count)

            is_pending = self._is_uncertain(batch_energies)
            if not is_pending.any():
                break
            crops = crops[is_pending]
            pending_indices = pending_indices[is_pending]
            features_by_angle = {
                angle: view_features[is_pending]
                for angle, view_features in features_by_angle.items()
            }
        return list(traces.values())

    def _is_uncertain(self, energies: Tensor) -> Tensor:
        """Map energies [B, N] to a mask [B] of the images that need more views."""
        probabilities = (-energies).softmax(1)
        upright_probability = probabilities[:, 0]
        is_upright_uncertain = upright_probability < self.min_upright_probability
        is_angle_uncertain = probabilities.amax(1) < self.min_rotation_probability
        may_be_upright = upright_probability > self.max_upright_probability
        return is_upright_uncertain & (is_angle_uncertain | may_be_upright)


class Propose:
    """A search with two candidates: the input, and a color or contrast probe's correction."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def supports(self, family: Family, energy: Energy) -> bool:
        """Return whether this search applies to a family and an energy.

        Args:
            family: The family to search.
            energy: The energy to minimize.

        Returns:
            True for `ColorCast` with the color probe, and `Contrast` with the contrast probe.
        """
        return isinstance(energy, PhotometricProbe) and family.target == energy.kind

    def __call__(self, images: Sequence[Tensor], family: Family, energy: Energy) -> list[Trace]:
        """Predict each image's correction in one evaluation of the probe.

        Args:
            images: B images, each [3, H, W] in [0, 1].
            family: The family to search.
            energy: The energy to minimize.

        Returns:
            One trace per image, with the identity, then the correction clamped to `family.limit`.

        Raises:
            ValueError: If `energy` is not the probe of `family`.
        """
        if not (
            isinstance(family, PhotometricFamily)
            and isinstance(energy, PhotometricProbe)
            and self.supports(family, energy)
        ):
            raise ValueError(
                "Propose needs ColorCast with the color probe, or Contrast with the contrast "
                f"probe, got {family!r} and {energy!r}"
            )
        corrections, logits = energy.predict_correction(images)
        if family.limit:
            corrections = corrections.clamp(-family.limit, family.limit)
        batch_tried = torch.stack([torch.zeros_like(corrections), corrections], 1).squeeze(-1)
        batch_energies = F.softplus(torch.stack([logits, -logits], 1))  # negative log-probabilities
        return [
            Trace(tried, energies, evaluations=1)
            for tried, energies in zip(batch_tried, batch_energies, strict=True)
        ]
