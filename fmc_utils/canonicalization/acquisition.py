"""The paper's Bayesian search, and the parts of bayes_opt for `tune`, without side effects."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch
from bayes_opt import TargetSpace, acquisition
from torch import Tensor

from fmc_utils.canonicalization.batched_process import suggest_points
from fmc_utils.canonicalization.energies.base import Energy
from fmc_utils.canonicalization.families.base import Family
from fmc_utils.utils.gaussian_process import GaussianProcess

MAX_POINT_COUNT = 500  # per image; the cost of a step is cubic in the number of points


def run_bayesian_search(
    images: Sequence[Tensor],
    family: Family,
    energy: Energy,
    *,
    grid_size: int,
    random_count: int | None,
    step_count: int | None,
    length_scale: float,
    seed: int,
) -> tuple[Tensor, Tensor]:
    """Minimize each image's energy within the bounds of a family's grid, by expected improvement.

    All images advance together, with one call of the energy per step. Each has its own Gaussian
    process, so its points depend only on its own energies.

    Args:
        images: B images, each [3, H, W] in [0, 1].
        family: A continuous family.
        energy: The energy to minimize.
        grid_size: The number of initial points along each axis.
        random_count: The number of random initial points. None means 4 for one parameter,
            otherwise 6.
        step_count: The number of optimization steps. None means 5 for one parameter, otherwise 20.
        length_scale: The RBF kernel's length scale before fitting, in the parameters' units.
        seed: The random seed, which is the same for every image.

    Returns:
        The scored parameters, float64 [B, N] or [B, N, D], and their energies, float32 [B, N].
        Both are on the CPU, in the order of evaluation, and include the identity.

    Raises:
        ValueError: If the counts add up to more than `MAX_POINT_COUNT`.
    """
    grid_points = family.grid.reshape(len(family.grid), -1).double().numpy()
    low = grid_points.min(0)
    high = grid_points.max(0)
    random_count, step_count = resolve_counts(grid_size, random_count, step_count, len(low))

    rng = np.random.default_rng(seed)
    initial_points = _make_initial_points(family, low, high, grid_size, random_count, rng)
    initial_energies = energy.score(images, family, _as_params(initial_points, family))
    points = np.tile(initial_points, (len(images), 1, 1))
    values = _read_values(initial_energies)
    for step_seed in rng.integers(2**63, size=step_count).tolist():
        new_points = suggest_points(
            points, values, low, high, length_scale=length_scale, seed=step_seed
        )
        new_energies = energy.score_paired(images, family, _as_params(new_points, family))
        points = np.concatenate([points, new_points[:, None]], 1)
        values = np.column_stack([values, _read_values(new_energies)])
    return _as_params(points, family), torch.from_numpy(values).float()


def resolve_counts(
    grid_size: int, random_count: int | None, step_count: int | None, dimension_count: int = 1
) -> tuple[int, int]:
    """Replace None with the paper's counts, and check the total number of points.

    Args:
        grid_size: The number of initial points along each axis.
        random_count: The number of random initial points, or None.
        step_count: The number of optimization steps, or None.
        dimension_count: The number of parameters. The default gives the smallest total, for a
            check before the family is known.

    Returns:
        The number of random initial points, and the number of steps.

    Raises:
        ValueError: If the total exceeds `MAX_POINT_COUNT`.
    """
    if random_count is None:
        random_count = 4 if dimension_count == 1 else 6
    if step_count is None:
        step_count = 5 if dimension_count == 1 else 20
    # Python integers don't overflow, unlike NumPy's.
    point_count = int(grid_size) ** dimension_count + int(random_count) + int(step_count)
    if point_count > MAX_POINT_COUNT:
        raise ValueError(
            f"grid ** dimensions + random + steps must be at most {MAX_POINT_COUNT} points, "
            f"got {grid_size} ** {dimension_count} + {random_count} + {step_count}"
        )
    return random_count, step_count


def _make_initial_points(
    family: Family,
    low: np.ndarray,
    high: np.ndarray,
    grid_size: int,
    random_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return a regular grid, random points, and the identity if those lack it, as [N, D]."""
    axes = np.linspace(low, high, grid_size).T
    grid_points = np.reshape(list(product(*axes)), (-1, len(low)))
    points = np.vstack([grid_points, rng.uniform(low, high, (random_count, len(low)))])
    if len(points) and family.is_identity(_as_params(points, family)).any():
        return points
    return np.vstack([points, np.broadcast_to(family.identity.double().numpy(), low.shape)])


def _as_params(points: np.ndarray, family: Family) -> Tensor:
    """Convert points [..., D] to parameters, without the last axis if the family's are scalars."""
    return torch.tensor(points).reshape(*points.shape[:-1], *family.grid.shape[1:])


def _read_values(energies: Tensor) -> np.ndarray:
    """Copy energies to the host, as float64."""
    return energies.numpy(force=True).astype(np.float64)


class SearchSpace(TargetSpace):
    """A box of continuous parameters that accepts duplicate points without printing them."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        bounds = {str(axis): pair for axis, pair in enumerate(zip(low, high, strict=True))}
        super().__init__(None, bounds)

    def __contains__(self, point: np.ndarray) -> bool:
        return False  # `register` tests membership to detect duplicates


class UpperConfidenceBound(acquisition.UpperConfidenceBound):
    """Call `suggest` with a fitted `GaussianProcess` and `fit_gp=False`."""

    def _get_acq(  # type: ignore[override]
        self, gp: GaussianProcess, constraint: None = None
    ) -> Callable[[np.ndarray], np.ndarray]:
        def compute_loss(points: np.ndarray) -> np.ndarray:
            mean, std = gp.predict_mean_and_std(points.reshape(-1, gp.X_train_.shape[1]))
            return -self.base_acq(mean, std)

        return compute_loss
