"""Independent RBF Gaussian processes, one per image, as batched float64 linear algebra.

NumPy factorizes and multiplies a stack one matrix at a time, so no result depends on the batch.
"""

import numpy as np
from scipy.special import ndtr

NOISE_VARIANCE = 1e-6  # of the normalized targets, as in bayes_opt
LENGTH_SCALE_BOUNDS = (1e-5, 1e5)  # as in scikit-learn
MIN_KERNEL_EXPONENT = -50  # avoids subnormal numbers, whose arithmetic is slow
MIN_VARIANCE = 1e-18

# Each round multiplies the length scale by the most likely of its factors. They are sorted by
# their distance from 1, so a tie selects the smallest change.
LENGTH_SCALE_FACTORS = [
    2.0 ** np.array(sorted(exponents, key=abs))
    for exponents in (
        [-16, -12, -9, *range(-7, 8), 9, 12, 16],
        np.linspace(-3 / 4, 3 / 4, 7),
        np.linspace(-1 / 8, 1 / 8, 5),
    )
]

RANDOM_CANDIDATE_COUNT = 1024
REFINEMENT_START_COUNT = 4
REFINEMENT_CANDIDATE_COUNT = 16  # per start and round
REFINEMENT_ROUND_COUNT = 6
REFINEMENT_RADIUS_DECAY = 0.5
MAX_CHUNK_POINT_COUNT = 256  # observations in one chunk of the batch, which bounds the memory


class BatchedProcess:
    """B Gaussian processes with normalized targets, each with its own fitted length scale.

    Args:
        points: The observed points, float64 [B, N, D].
        values: The observed values, float64 [B, N].
        length_scale: The initial value in the maximization of the marginal likelihood.

    Attributes:
        targets: The values, normalized to mean 0 and standard deviation 1, [B, N].
        length_scales: The fitted length scales, [B].
    """

    def __init__(self, points: np.ndarray, values: np.ndarray, length_scale: float) -> None:
        self.points = points
        std = values.std(1, keepdims=True)
        self.targets = (values - values.mean(1, keepdims=True)) / np.where(std > 0, std, 1)

        squared_distances = _compute_squared_distances(points, points)
        self.length_scales = _fit_length_scales(squared_distances, self.targets, length_scale)
        factor, self._whitened_targets = _factorize_covariance(
            squared_distances, self.targets, self.length_scales
        )
        self._inverse_factor = np.linalg.inv(factor)

    def predict_mean_and_std(self, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and std [B, M] of the target at `candidates` [B, M, D]."""
        squared_distances = _compute_squared_distances(self.points, candidates)
        whitened = self._inverse_factor @ _compute_kernel(squared_distances, self.length_scales)
        mean = (self._whitened_targets[:, None] @ whitened)[:, 0]
        variance = 1 - np.square(whitened).sum(1)
        return mean, np.sqrt(np.maximum(variance, MIN_VARIANCE))

    def compute_expected_improvement(self, candidates: np.ndarray) -> np.ndarray:
        """Return the expected decrease [B, M] of the lowest target at `candidates` [B, M, D]."""
        mean, std = self.predict_mean_and_std(candidates)
        z_score = (self.targets.min(1, keepdims=True) - mean) / std
        density = np.exp(-0.5 * z_score**2) / np.sqrt(2 * np.pi)
        return std * (z_score * ndtr(z_score) + density)

    def maximize_expected_improvement(
        self, low: np.ndarray, high: np.ndarray, seed: int
    ) -> np.ndarray:
        """Score random candidates, then refine the best by random search with a decaying radius.

        Args:
            low: The lower bounds, [D].
            high: The upper bounds, [D].
            seed: The random seed, which is the same for every process.

        Returns:
            The maximizer of each process, [B, D].
        """
        batch_size, _, dimension_count = self.points.shape
        rng = np.random.default_rng(seed)
        candidates = rng.uniform(low, high, (RANDOM_CANDIDATE_COUNT, dimension_count))
        improvements = self.compute_expected_improvement(candidates[None])
        start_indices = np.argsort(-improvements, stable=True)[:, :REFINEMENT_START_COUNT]
        # Late in a search, the peak beside the best observation is too narrow for random samples.
        best_points = _select_maximum(self.points, -self.targets)
        starts = np.concatenate([candidates[start_indices], best_points[:, None]], 1)

        radius = 2 * (high - low) / RANDOM_CANDIDATE_COUNT ** (1 / dimension_count)
        for _ in range(REFINEMENT_ROUND_COUNT):
            offsets = rng.uniform(-radius, radius, (REFINEMENT_CANDIDATE_COUNT, dimension_count))
            offsets[0] = 0  # keeps the start, so that a round never decreases its improvement
            neighbors = np.clip(starts[:, :, None] + offsets, low, high)
            candidates = neighbors.reshape(batch_size, -1, dimension_count)
            improvements = self.compute_expected_improvement(candidates)
            starts = _select_maximum(neighbors, improvements.reshape(neighbors.shape[:-1]))
            radius = radius * REFINEMENT_RADIUS_DECAY
        return _select_maximum(candidates, improvements)


def suggest_points(
    points: np.ndarray,
    values: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    *,
    length_scale: float,
    seed: int,
) -> np.ndarray:
    """Take one step of B independent Bayesian minimizations.

    Args:
        points: The observed points, float64 [B, N, D].
        values: The observed values, float64 [B, N].
        low: The lower bounds, [D].
        high: The upper bounds, [D].
        length_scale: The RBF kernel's length scale before fitting.
        seed: The random seed, which is the same for every minimization.

    Returns:
        The points with the largest expected improvement, [B, D].
    """
    chunk_size = max(1, MAX_CHUNK_POINT_COUNT // points.shape[1])
    suggestions = []
    for start in range(0, len(points), chunk_size):
        chunk = slice(start, start + chunk_size)
        process = BatchedProcess(points[chunk], values[chunk], length_scale)
        suggestions.append(process.maximize_expected_improvement(low, high, seed))
    return np.concatenate(suggestions)


def _fit_length_scales(
    squared_distances: np.ndarray, targets: np.ndarray, initial_length_scale: float
) -> np.ndarray:
    """Maximize the marginal likelihood of `targets` [B, N], coarse to fine, and return [B]."""
    length_scales = np.full((len(targets), 1), initial_length_scale)
    for factors in LENGTH_SCALE_FACTORS:
        candidates = np.clip(length_scales * factors, *LENGTH_SCALE_BOUNDS)
        factor, whitened = _factorize_covariance(
            squared_distances[:, None], targets[:, None], candidates
        )
        log_determinant = 2 * np.log(np.linalg.diagonal(factor)).sum(-1)
        log_likelihoods = -0.5 * (np.square(whitened).sum(-1) + log_determinant)
        length_scales = _select_maximum(candidates[..., None], log_likelihoods)
    return length_scales[:, 0]


def _factorize_covariance(
    squared_distances: np.ndarray, targets: np.ndarray, length_scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the covariance's Cholesky factor L [..., N, N], and L⁻¹ `targets` [..., N].

    NumPy has no batched triangular solver. If the covariance is bordered with the targets, the
    last row of its factor holds the solution.
    """
    count = targets.shape[-1]
    bordered = np.empty((*length_scales.shape, count + 1, count + 1))
    kernel = _compute_kernel(squared_distances, length_scales)
    bordered[..., :count, :count] = kernel + NOISE_VARIANCE * np.eye(count)
    bordered[..., count, :count] = targets
    bordered[..., :count, count] = targets
    bordered[..., count, count] = 2 * count / NOISE_VARIANCE  # exceeds |L⁻¹ targets|²
    factor = np.linalg.cholesky(bordered)
    return factor[..., :count, :count], factor[..., count, :count]


def _compute_kernel(squared_distances: np.ndarray, length_scales: np.ndarray) -> np.ndarray:
    """Map squared distances [..., N, M] and length scales [...] to RBF values [..., N, M]."""
    exponents = squared_distances * (-0.5 / length_scales[..., None, None] ** 2)
    return np.exp(np.maximum(exponents, MIN_KERNEL_EXPONENT))


def _compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Map points [B, N, D] and [B, M, D] to squared Euclidean distances [B, N, M]."""
    squared_distances = np.zeros((len(first), first.shape[1], second.shape[1]))
    for axis in range(first.shape[2]):
        squared_distances += np.square(first[:, :, None, axis] - second[:, None, :, axis])
    return squared_distances


def _select_maximum(points: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the first of `points` [..., M, D] with the largest of `scores` [..., M]."""
    indices = scores.argmax(-1)[..., None, None]
    return np.take_along_axis(points, indices, -2)[..., 0, :]
