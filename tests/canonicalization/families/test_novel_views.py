import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import fmc_utils as fmc
from fmc_utils.images.geometry import compute_angular_distance

GRAY = torch.full((3, 4, 4), 0.9)


class DistanceGenerator:
    """A generator whose views have a brightness proportional to their distance from one offset."""

    def __init__(self, best_offset):
        self.best_offset = best_offset
        self.encode_count = 0
        self.batch_sizes = []

    def __call__(self, image):
        self.encode_count += 1
        return self.render_offsets

    def render_offsets(self, offsets):
        self.batch_sizes.append(len(offsets))
        azimuth, elevation = self.best_offset
        azimuth_distances = compute_angular_distance(offsets[:, 0], azimuth)
        distances = azimuth_distances.hypot(offsets[:, 1] - elevation)
        return (distances / 300).view(-1, 1, 1, 1).expand(-1, 3, 4, 4)


def compute_brightness(images):
    return images.mean((1, 2, 3))


def test_novel_views_encodes_each_image_once_and_generates_one_batch():
    generator = DistanceGenerator((120, -30))
    summed_energy = fmc.Energy(compute_brightness) + compute_brightness
    result = fmc.canonicalize(
        [GRAY, 0.99 * GRAY], fmc.NovelViews(generator), summed_energy, fmc.Exhaustive()
    )
    assert result.params.tolist() == [[120, -30]] * 2
    assert result.tried.shape == (2, 60, 2)
    assert (generator.encode_count, generator.batch_sizes) == (2, [59, 59])
    assert result.image.max() == 0


@given(st.sampled_from(range(-150, 181, 30)), st.sampled_from(range(-60, 61, 30)))
def test_orbit_reaches_a_neighbor_of_the_best_view_in_15_evaluations(azimuth, elevation):
    assume(azimuth or elevation)  # (0, 0) is the input, which is not generated
    generator = DistanceGenerator((azimuth, elevation))
    result = fmc.canonicalize(GRAY, fmc.NovelViews(generator), compute_brightness, gate=False)
    assert (
        result.evaluations
        == 15
        == len(result.tried.unique(dim=0))
        == sum(generator.batch_sizes) + 1
    )
    assert generator.encode_count == 1
    assert result.image.max() <= 0.1001


def test_novel_views_gate_keeps_a_good_input_and_ignores_ties_between_better_views():
    def make_constant_renderer(image):
        return lambda offsets: torch.full((len(offsets), 3, 4, 4), 0.5)

    assert fmc.canonicalize(
        GRAY, fmc.NovelViews(make_constant_renderer), compute_brightness
    ).params != (0, 0)
    unchanged = fmc.canonicalize(
        0.1 * GRAY, fmc.NovelViews(make_constant_renderer), compute_brightness
    )
    assert unchanged.params == (0, 0)
    assert torch.equal(unchanged.image, 0.1 * GRAY)


def test_oracle_views_renders_the_offset_viewpoint_and_rejects_unknown_images():
    mug = fmc.demo_objects()["mug"].load()
    oracle = fmc.OracleViews(mug)
    family = fmc.NovelViews(oracle)
    image = oracle.render([0, 10, 80, 4.5, 0.3, 0])
    assert torch.equal(family(image, (60, 30)), mug.render([0, 70, 50, 3.5, 0, 0]))
    with pytest.raises(ValueError, match="own render"):
        family(image.flip(1), (60, 30))
