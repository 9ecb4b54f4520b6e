import numpy as np
import pytest
import torch

import fmc_utils as fmc
from fmc_utils.canonicalization.gate import select_candidates
from fmc_utils.images.geometry import compute_angular_distance, rotate

SIZE = 32
GRADIENT = torch.linspace(1, 0, SIZE)[:, None].expand(3, SIZE, SIZE)
ANGLES = np.arange(0.0, 360, 3)
ROTATION_FAMILIES = {
    "Rotation(72)": fmc.Rotation(72),
    "Rotation(360)": fmc.Rotation(360),
    "sorted": fmc.Family(rotate, ANGLES),
    "shuffled": fmc.Family(rotate, np.random.default_rng(0).permutation(ANGLES)),
    "centered": fmc.Family(rotate, ANGLES - 180),
    "both ends": fmc.Family(rotate, np.arange(-180.0, 181, 3)),
    "radians": fmc.Family(
        lambda image, angle: rotate(image, np.degrees(angle)), np.radians(ANGLES)
    ),
}


def score_center_gradient(images):
    center = images[..., 8:-8, 8:-8]
    return (center.mean((1, 3)) * torch.linspace(-1, 1, 16)).mean(1)


def select_params(family, energies, temperature=None):
    params, confidences = select_candidates(
        [GRADIENT], family, family.grid[None], energies[None], temperature, True
    )
    return params[0], confidences.item()


@pytest.fixture(scope="module")
def probe_features(demo_images):
    """The upright probe, and its features of an image rotated by 0°, 90° and 130°."""
    probe = fmc.load_probe()
    return probe, probe.extract_features(
        [fmc.turn(demo_images[4], angle) for angle in (0, 90, 130)], fmc.Rotation()
    )


@pytest.mark.parametrize("count", [72, 120, 360, 3600])
def test_fine_rotation_corrects_with_the_upright_probe(probe_features, count):
    probe, features = probe_features
    family = fmc.Rotation(count)
    selections = [
        select_params(family, row, 1.0) for row in probe.compute_energies(*features, family.grid)
    ]
    angles, confidences = zip(*selections, strict=True)
    assert angles[:2] == (0, 270)
    assert compute_angular_distance(angles[2], 230) <= 8
    assert min(confidences) > 0.8


def test_early_stop_corrects_on_a_fine_grid(demo_images):
    result = fmc.canonicalize(demo_images[4].rot90(1, (1, 2)), fmc.Rotation(120))
    assert torch.equal(result.image, demo_images[4])
    assert result.confidence > 0.8


@pytest.mark.parametrize("angle", [60, 100, 181.5])
@pytest.mark.parametrize("family", ROTATION_FAMILIES.values(), ids=ROTATION_FAMILIES)
def test_fine_grid_corrects_with_a_smooth_energy(family, angle):
    image = rotate(GRADIENT, angle)
    result = fmc.canonicalize(image, family, score_center_gradient)
    ungated = fmc.canonicalize(image, family, score_center_gradient, gate=False)
    assert result.params == ungated.params != 0
    assert result.confidence > 0.55


@pytest.mark.parametrize("family", ROTATION_FAMILIES.values(), ids=ROTATION_FAMILIES)
def test_fine_grid_keeps_blank_and_symmetric_images(family):
    stripe = 1 - (2 * GRADIENT - 1).abs()

    def compare_to_stripe(images):
        return (images - stripe)[..., 8:-8, 8:-8].square().mean((1, 2, 3))

    images = torch.stack([0 * stripe, 0 * stripe + 0.6, rotate(stripe, 60), rotate(stripe, 90)])
    result = fmc.canonicalize(images, family, compare_to_stripe)
    assert torch.equal(result.image, images)
    assert result.confidence.max() < 0.5


def test_fine_grid_keeps_an_upright_image_with_high_confidence():
    result = fmc.canonicalize(GRADIENT, ROTATION_FAMILIES["shuffled"], score_center_gradient)
    assert result.params == 0
    assert result.confidence > 0.9


def test_minima_at_both_ends_of_a_non_periodic_grid_compete():
    family = fmc.Family(rotate, np.arange(-90.0, 91))
    assert select_params(family, -family.grid.abs())[0] == 0


@pytest.mark.parametrize("count", [9, 12, 16, 24])
def test_rotation_resolves_a_tie_between_adjacent_angles(count):
    family = fmc.Rotation(count)
    expected = 2.5 * 360 / count
    angle, _ = select_params(family, compute_angular_distance(family.grid, expected))
    assert compute_angular_distance(angle, expected) == 180 / count


def test_fine_grid_tolerates_a_noisy_energy():
    family = fmc.Family(rotate, np.arange(360.0))
    generator = torch.Generator().manual_seed(0)
    smooth = -10 * (family.grid - 140).deg2rad().cos()
    for noise in torch.randn(20, 360, generator=generator):
        assert compute_angular_distance(select_params(family, smooth + noise, 1.0)[0], 140) < 40


@pytest.mark.parametrize(
    "grid",
    [
        np.stack(np.meshgrid(np.arange(-20, 21), np.arange(-20, 21)), -1).reshape(-1, 2) / 20,
        np.stack(np.meshgrid(*[np.linspace(-1, 1, 11)] * 3), -1).reshape(-1, 3),
        np.vstack([[0, 0], np.random.default_rng(0).uniform(-1, 1, (900, 2))]),
        np.append(0, np.geomspace(1e-3, 1, 300))[:, None],
    ],
    ids=["2-D", "3-D", "scattered", "geometric"],
)
def test_multidimensional_and_irregular_grids_correct(grid):
    family = fmc.Family(lambda image, params: image, grid)
    params, confidence = select_params(family, (family.grid - 0.7).square().sum(1))
    assert (params - 0.7).abs().max() < 0.11
    assert confidence > 0.8


def test_categorical_axis_of_a_fine_grid_still_competes():
    grid = [(flip, shift) for flip in (0, 1) for shift in range(-10, 11)]
    family = fmc.Family(lambda image, params: image, grid)
    energies = (family.grid[:, 1] - 7.0).square()
    assert select_params(family, energies)[0].tolist() == [0, 0]
    assert select_params(family, energies - 50 * family.grid[:, 0])[0].tolist() == [1, 7]


def test_subclass_rivals_take_precedence_over_basins():
    class StrictFamily(fmc.Family):
        def rivals(self, tried, params):
            return tried != params

    family = StrictFamily(rotate, ANGLES)
    assert select_params(family, -(family.grid - 90).deg2rad().cos())[0] == 0
