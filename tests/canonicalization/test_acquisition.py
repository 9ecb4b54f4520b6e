import numpy as np
import pytest
import torch

import fmc_utils as fmc
from fmc_utils.canonicalization.acquisition import resolve_counts, run_bayesian_search

DEFAULTS = {"grid_size": 3, "random_count": None, "step_count": None, "length_scale": 0.3}
IMAGES = list(0.2 + 0.6 * torch.rand(3, 3, 1, 1, generator=torch.Generator().manual_seed(0)))


def compute_distance_to_gray(images):
    return (images - 0.5).square().mean((1, 2, 3))


def run_search(images, family, function=compute_distance_to_gray, **options):
    return run_bayesian_search(images, family, fmc.Energy(function), seed=0, **DEFAULTS | options)


@pytest.mark.parametrize(
    ("family", "shape"), [(fmc.ColorCast(), (3, 35, 2)), (fmc.Contrast(), (3, 12))]
)
def test_run_bayesian_search_returns_an_independent_trace_per_image(family, shape):
    tried, energies = run_search(IMAGES, family)
    assert tried.shape == shape
    for image, params, actual in zip(IMAGES, tried, energies, strict=True):
        candidates = torch.stack([family(image, row) for row in params])
        torch.testing.assert_close(actual, compute_distance_to_gray(candidates))
        assert family.is_identity(params).any()
        assert torch.equal(params, run_search([image], family)[0][0])


def test_run_bayesian_search_starts_with_a_grid_and_random_points():
    tried, _ = run_search(IMAGES[:1], fmc.Contrast(), step_count=0)
    assert tried[0].tolist() == [-2, 0, 2, *np.random.default_rng(0).uniform(-2, 2, 4)]


def test_run_bayesian_search_starts_with_the_identity_if_there_are_no_initial_points():
    tried, _ = run_search(IMAGES, fmc.ColorCast(), grid_size=0, random_count=0, step_count=2)
    assert tried.shape == (3, 3, 2)
    assert not tried[:, 0].any()


def test_run_bayesian_search_calls_the_energy_once_per_step():
    batch_sizes = []

    def record_batch_size(images):
        batch_sizes.append(len(images))
        return compute_distance_to_gray(images)

    run_search(IMAGES, fmc.Contrast(), record_batch_size, grid_size=0, random_count=0)
    assert batch_sizes == [3] * 6


@pytest.mark.parametrize(
    "options",
    [
        {"step_count": 10**9},
        {"random_count": 10**9},
        {"grid_size": 22},
        {"grid_size": np.int64(2**32)},
    ],
)
def test_run_bayesian_search_rejects_too_many_points_before_scoring(options):
    with pytest.raises(ValueError, match="at most 500 points"):
        run_search(IMAGES, fmc.ColorCast(), pytest.fail, **options)


def test_resolve_counts_accepts_the_limit():
    assert resolve_counts(3, None, 485, dimension_count=2) == (6, 485)
