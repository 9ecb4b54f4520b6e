"""Tune an energy's weights as the FMC paper does: by Bayesian optimization, on recorded terms."""

from collections.abc import Callable, Mapping

import numpy as np

from fmc_utils.utils.validation import validate_integer

RANDOM_STEP_COUNT = 10  # random points that are scored before the Gaussian process is fitted
ACQUISITION_SAMPLE_COUNT = 1000  # random points at which each step evaluates the acquisition
KERNEL_LENGTH_SCALE = 0.2  # in the unit cube
NOISE_VARIANCE = 0.01  # of the standardized scores


def tune(
    score: Callable[..., float],
    bounds: Mapping[str, tuple[float, float]],
    steps: int = 300,
    seed: int = 0,
    start: Mapping[str, float] | None = None,
) -> dict[str, float]:
    """Find the weights that maximize a score, by Bayesian optimization.

    A score such as accuracy is constant over whole regions. Of the points that tie for the best
    score, the one nearest to their centroid is returned, which avoids the region's boundary.

    Args:
        score: The function to maximize. It receives the weights as keyword arguments.
        bounds: The finite range (low, high) of each weight, by name.
        steps: The number of calls of `score`.
        seed: The random seed.
        start: Weights to evaluate first, so that the result scores no lower than they do. They may
            lie outside `bounds`.

    Returns:
        The best evaluated weights, by name.

    Raises:
        ValueError: If `bounds` is empty or has an invalid range, `steps` is not a positive integer,
            `start` has other keys than `bounds`, or `score` returns NaN or infinity.
    """
    from sklearn.gaussian_process.kernels import Matern

    from fmc_utils.canonicalization.acquisition import SearchSpace, UpperConfidenceBound
    from fmc_utils.utils.gaussian_process import GaussianProcess

    if not bounds or not all(-np.inf < low < high < np.inf for low, high in bounds.values()):
        raise ValueError(
            f"bounds must give each weight a finite (low, high) with low < high, got {bounds!r}"
        )
    validate_integer("steps", steps)
    if start is not None and set(start) != set(bounds):
        raise ValueError(f"start must have the keys of bounds, {list(bounds)}, got {list(start)}")
    low, high = np.array(list(bounds.values()), dtype=float).T

    def to_weights(point: np.ndarray) -> dict[str, float]:
        values = low + point * (high - low)
        return dict(zip(bounds, values.tolist(), strict=True))

    # The search runs in the unit cube, so that one kernel fits weights of any scale.
    space = SearchSpace(np.zeros(len(low)), np.ones(len(low)))
    kernel = Matern(KERNEL_LENGTH_SCALE, "fixed", nu=2.5)
    process = GaussianProcess(kernel, alpha=NOISE_VARIANCE, normalize_y=True)
    acquisition = UpperConfidenceBound()
    rng = np.random.default_rng(seed)
    initial_points: list[np.ndarray] = list(rng.random((RANDOM_STEP_COUNT, len(low))))
    if start is not None:
        start_values = np.array([start[name] for name in bounds])
        initial_points.insert(0, (start_values - low) / (high - low))

    points: list[np.ndarray] = []
    for step in range(steps):
        if step < len(initial_points):
            point = initial_points[step]
        else:
            process.fit(np.array(points), space.target)
            point = acquisition.suggest(
                process,
                space,
                n_random=ACQUISITION_SAMPLE_COUNT,
                n_smart=0,
                fit_gp=False,
                random_state=seed * steps + step,
            )
        value = float(score(**to_weights(point)))
        if not np.isfinite(value):
            raise ValueError(f"score must be finite, but is {value} for {to_weights(point)}")
        points.append(point)
        space.register(point.clip(0, 1), value)  # `start` may lie outside the bounds

    best_points = np.array(points)[space.target == space.target.max()]
    distances_to_centroid = np.linalg.norm(best_points - best_points.mean(0), axis=1)
    return to_weights(best_points[distances_to_centroid.argmin()])
