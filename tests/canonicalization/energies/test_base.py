import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fmc_utils as fmc

CLASS_NAMES = ["cat", "coffee", "tripod", "uniform", "palace", "rocket"]


@fmc.Energy
def mean_red(images):
    return images[:, 0].mean((1, 2))


def max_blue(images):
    return images[:, 2].amax((1, 2))


@given(st.floats(-9, 9), st.floats(-9, 9))
def test_energy_arithmetic_matches_tensor_arithmetic(make_random_tensor, a, b):
    images = make_random_tensor(4, 3, 5, 5)
    torch.testing.assert_close(
        (a * mean_red + fmc.Energy(max_blue) * b)(images),
        a * mean_red(images) + b * max_blue(images),
    )
    torch.testing.assert_close(
        (max_blue + mean_red / 2 - mean_red)(images), max_blue(images) - mean_red(images) / 2
    )
    torch.testing.assert_close((max_blue - mean_red)(images), max_blue(images) - mean_red(images))
    torch.testing.assert_close(sum([mean_red, mean_red])(images), 2 * mean_red(images))


def test_weighted_sum_combines_the_scores_and_costs_of_its_terms(clip, demo_images):
    class_energy = fmc.ClassEnergy(clip, CLASS_NAMES)
    probe = fmc.load_probe()
    class_result, probe_result, sum_result = (
        fmc.canonicalize(demo_images[0], fmc.Rotation(4), energy, gate=False)
        for energy in (class_energy, probe, 250 * class_energy + probe)
    )
    expected = 250 * class_result.energies + probe_result.energies
    torch.testing.assert_close(sum_result.energies, expected)
    assert class_result.evaluations == 4
    assert probe_result.evaluations == 8
    assert sum_result.evaluations == 12


@pytest.mark.parametrize(
    ("energy", "message"),
    [
        (
            lambda images: images.mean(),
            r"one number per image, shape \[4\], but returned shape \[\]",
        ),
        (lambda images: images.mean((2, 3)), r"returned shape \[4, 3\]"),
        (lambda images: images.mean((1, 2, 3)) * torch.nan, "energy returned NaN"),
        (lambda images: None, "returned NoneType"),
        ("clip", "must be callable"),
    ],
)
def test_invalid_energy_is_rejected_alone_and_in_a_sum(make_random_tensor, energy, message):
    for build_energy in (lambda: energy), (lambda: mean_red + energy):
        with pytest.raises((ValueError, TypeError), match=message):
            fmc.canonicalize(make_random_tensor(3, 4, 4), fmc.Rotation(4), build_energy())


@pytest.mark.parametrize(
    ("energy", "expected"),
    [
        (mean_red, "Energy(mean_red)"),
        (fmc.Energy(max_blue, 64, 0.5), "Energy(max_blue, size=64, temperature=0.5)"),
        (mean_red / 2 + max_blue, "0.5 * Energy(mean_red) + Energy(max_blue)"),
        (3 * (mean_red + max_blue), "3 * (Energy(mean_red) + Energy(max_blue))"),
        (fmc.SamEnergy(None, points=2), "SamEnergy(points=2)"),
    ],
)
def test_energy_repr_shows_its_function_and_weights(energy, expected):
    assert repr(energy) == expected
