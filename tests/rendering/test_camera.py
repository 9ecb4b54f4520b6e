import math

import pytest
import torch
import trimesh
from hypothesis import given
from hypothesis import strategies as st

import fmc_utils as fmc
from fmc_utils.rendering.camera import compute_camera_poses, compute_focal_length

FRONT = torch.tensor([0.0, 0, 90, 4, 0, 0])


@pytest.fixture(scope="module")
def axes():
    """Spheres on the axes: red at +X, green at +Y, blue at +Z, and black opposite each."""
    spheres = []
    for center in torch.cat([torch.eye(3), -torch.eye(3)]):
        sphere = trimesh.creation.icosphere(2, 0.15).apply_translation(center.numpy())
        sphere.visual.vertex_colors = (255 * center.clamp(min=0)).byte().numpy()
        spheres.append(sphere)
    return fmc.load_object(trimesh.util.concatenate(spheres))


def locate_sphere(mesh, channel, **offsets):
    """Return a sphere's (right, up) offset from the image center, in half-widths."""
    viewpoint = FRONT + torch.tensor([offsets.get(name, 0) for name in fmc.COORDINATES])
    image = mesh.render(viewpoint, 128)
    pixels = (2 * image[channel] - image.sum(0) > 0.2).nonzero()
    row, column = (pixels.float().mean(0) + 0.5).tolist()
    return pytest.approx((column / 64 - 1, 1 - row / 64), abs=0.02)


SPHERE_DISTANCE = 1 / 1.15  # of each sphere from the origin, after normalization
FOCAL_LENGTH = 1 / math.tan(math.radians(39.6 / 2))
OFFSET = FOCAL_LENGTH * SPHERE_DISTANCE / 4


def test_render_responds_to_each_coordinate_as_documented(axes):
    red, green, blue = range(3)
    assert [locate_sphere(axes, channel) for channel in (red, green, blue)] == [
        (OFFSET, 0),
        (0, OFFSET),
        (0, 0),
    ]
    assert locate_sphere(axes, red, tilt=30) == (
        OFFSET * math.cos(math.pi / 6),
        -OFFSET / 2,
    )  # clockwise
    assert locate_sphere(axes, red, azimuth=90) == (0, 0)
    assert locate_sphere(axes, blue, azimuth=90) == (-OFFSET, 0)
    assert locate_sphere(axes, green, polar=-90) == (0, 0)
    assert locate_sphere(axes, blue, polar=-90) == (0, -OFFSET)
    assert locate_sphere(axes, green, polar=-180) == (0, -OFFSET)  # upside down, from behind
    assert locate_sphere(axes, red, distance=1) == (OFFSET * 4 / 5, 0)
    assert locate_sphere(axes, green, x=0.4) == (-FOCAL_LENGTH / 10, OFFSET)
    assert locate_sphere(axes, red, y=0.4) == (OFFSET, -FOCAL_LENGTH / 10)


@given(st.integers(0, 1000))
def test_compute_camera_poses_is_rigid_and_preserves_offsets(seed):
    viewpoint = fmc.Ranges(polar=(-180, 180)).sample(1, seed)[0]
    rotation, position = compute_camera_poses(viewpoint)[0, :3].split(3, 1)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(3).double())
    torch.testing.assert_close((rotation.T @ position)[:, 0], viewpoint[[4, 5, 3]])


def test_ranges_entropy_is_that_of_uniform_distribution():
    assert fmc.Ranges().entropy == pytest.approx(15.62, abs=0.005)
    assert fmc.NATURAL.entropy == pytest.approx(math.log(360 * 30 * 0.8))


@pytest.mark.parametrize("bounds", [{"tilt": (1, 0)}, {"x": 1}, {"distance": (0, 1)}])
def test_ranges_rejects_invalid_bounds(bounds):
    with pytest.raises(ValueError, match="must be"):
        fmc.Ranges(**bounds)


def test_compute_focal_length_is_half_the_width_at_90_degrees():
    assert compute_focal_length(90, 200) == pytest.approx(100)
