from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fmc_utils as fmc

SPHERE = fmc.Ranges(tilt=(0, 0), distance=(4, 4), x=(0, 0), y=(0, 0))  # azimuth and polar angle


def is_in_test_region(views):
    return (views[:, 1] > 45) & (views[:, 2] > 0)


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([SPHERE, replace(SPHERE, azimuth=(0, 90))]))
def test_mixture_density_entropy_and_samples_match_quadrature(make_random_mixture, seed, ranges):
    mixture = make_random_mixture(ranges, seed)
    low, high = ranges.bounds
    widths = (high - low)[1:3]
    grid_size = 400
    midpoints = (torch.arange(grid_size).double() + 0.5) / grid_size
    views = low.repeat(grid_size**2, 1)
    views[:, 1:3] += torch.cartesian_prod(midpoints, midpoints) * widths
    masses = mixture.density(views) * widths.prod() / grid_size**2
    assert masses.sum() == pytest.approx(1, abs=2e-3)
    assert mixture.entropy == pytest.approx(float(-masses @ mixture.log_density(views)), abs=0.02)
    expected_fraction = float(masses[is_in_test_region(views)].sum())
    actual_fraction = is_in_test_region(mixture.sample(20000, seed)).double().mean()
    assert actual_fraction == pytest.approx(expected_fraction, abs=0.015)


def test_mixture_density_integrates_to_one_in_six_dimensions(make_random_mixture):
    ranges = fmc.Ranges()
    mixture = make_random_mixture(ranges, 0, component_count=15)
    log_stds = torch.full((15, 6), -0.4).double()
    wide_mixture = replace(mixture, means=mixture.means / 3, log_stds=log_stds)
    integral = wide_mixture.density(ranges.sample(50000)).mean() * np.exp(ranges.entropy)
    assert integral == pytest.approx(1, abs=0.03)


def test_mixture_entropy_is_invariant_to_duplicate_components(make_random_mixture):
    mixture = make_random_mixture(fmc.Ranges(), 0, component_count=1)
    duplicated = fmc.Mixture(
        mixture.ranges,
        logits=torch.zeros(5).double(),
        means=mixture.means.repeat(5, 1),
        log_stds=mixture.log_stds.repeat(5, 1),
    )
    assert duplicated.entropy == pytest.approx(mixture.entropy)


def test_mixture_density_is_periodic_in_azimuth_and_zero_outside_ranges(make_random_mixture):
    mixture = make_random_mixture(SPHERE, 0)
    views = [[0, 170, 5, 4, 0, 0], [0, -190, 5, 4, 0, 0], [0, 0, 80, 4, 0, 0], [1, 0, 5, 4, 0, 0]]
    density, wrapped_density, *outside_densities = mixture.density(views).tolist()
    assert density == pytest.approx(wrapped_density)
    assert density > 0
    assert outside_densities == [0, 0]
