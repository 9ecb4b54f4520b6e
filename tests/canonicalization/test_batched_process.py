import numpy as np
import pytest
from scipy.stats import norm
from sklearn.gaussian_process.kernels import RBF

from fmc_utils.canonicalization.batched_process import BatchedProcess, suggest_points
from fmc_utils.utils.gaussian_process import GaussianProcess

LOW = np.array([-1.0, -1.0])
HIGH = np.array([1.0, 1.0])


def make_observations(batch_size):
    rng = np.random.default_rng(0)
    points = rng.uniform(LOW, HIGH, (batch_size, 20, 2))
    frequencies = rng.uniform(1, 4, (batch_size, 1, 2))
    return points, np.sin(points * frequencies).sum(2)


def test_posterior_and_expected_improvement_match_scikit_learn():
    points, values = make_observations(3)
    candidates = np.random.default_rng(1).uniform(LOW, HIGH, (50, 2))
    process = BatchedProcess(points, values, 0.3)
    means, stds = process.predict_mean_and_std(candidates[None])
    improvements = process.compute_expected_improvement(candidates[None])
    for index, targets in enumerate(process.targets):
        reference = GaussianProcess(RBF(process.length_scales[index]), alpha=1e-6, optimizer=None)
        mean, std = reference.fit(points[index], targets).predict_mean_and_std(candidates)
        gap = targets.min() - mean
        expected = gap * norm.cdf(gap / std) + std * norm.pdf(gap / std)
        assert means[index] == pytest.approx(mean, abs=1e-6)
        assert stds[index] == pytest.approx(std, abs=1e-6)
        assert improvements[index] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("initial_length_scale", [0.01, 0.3, 10])
def test_length_scales_match_scikit_learn(initial_length_scale):
    points, values = make_observations(3)
    process = BatchedProcess(points, values, initial_length_scale)
    reference = GaussianProcess(
        RBF(0.3), alpha=1e-6, normalize_y=True, n_restarts_optimizer=20, random_state=0
    )
    for index, actual in enumerate(process.length_scales):
        expected = reference.fit(points[index], values[index]).kernel_.length_scale
        assert actual == pytest.approx(expected, rel=0.05)


def test_maximize_expected_improvement_matches_a_dense_grid():
    process = BatchedProcess(*make_observations(6), 0.3)
    axis = np.linspace(-1, 1, 101)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(1, -1, 2)
    maximizers = process.maximize_expected_improvement(LOW, HIGH, seed=0)
    actual = process.compute_expected_improvement(maximizers[:, None])[:, 0]
    assert (np.abs(maximizers) <= 1).all()
    assert (actual >= 0.95 * process.compute_expected_improvement(grid).max(1)).all()


def test_suggest_points_is_independent_of_the_batch():
    points, values = make_observations(15)  # more than one chunk
    batch = suggest_points(points, values, LOW, HIGH, length_scale=0.3, seed=0)
    for index, expected in enumerate(batch):
        actual = suggest_points(
            points[[index]], values[[index]], LOW, HIGH, length_scale=0.3, seed=0
        )
        assert np.array_equal(actual[0], expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[1.0], [2.0, 2.0, 2.0], [0.0, 1e30, -1e30]])
def test_suggest_points_accepts_duplicate_points_and_constant_values(values):
    points = np.zeros((1, len(values), 2))
    suggestion = suggest_points(points, np.array([values]), LOW, HIGH, length_scale=0.3, seed=0)
    assert (np.abs(suggestion) <= 1).all()
