import math
import pickle

import pytest
import torch
import trimesh

import fmc_utils as fmc

VIEWS = fmc.Ranges().sample(5)


@pytest.fixture(scope="module")
def sphere():
    return fmc.load_object(trimesh.creation.icosphere(2))


def test_render_is_independent_of_batching_and_pickling(sphere):
    images = sphere.render(VIEWS)
    assert images.shape == (5, 3, 224, 224) and 0 <= images.min() < images.max() == 1
    assert torch.equal(images, torch.stack([sphere.render(view.tolist()) for view in VIEWS]))
    assert torch.equal(images, pickle.loads(pickle.dumps(sphere)).render(VIEWS))
    assert sphere.render(VIEWS[:0]).shape == (0, 3, 224, 224)


def test_render_mask_has_silhouette_area_and_antialiased_edges():
    mask = fmc.load_object(trimesh.creation.icosphere(4)).render([0, 0, 0, 4, 0, 0], mask=True)[3]
    radius = 112 / 15**0.5 / math.tan(math.radians(39.6 / 2))
    assert mask.sum() == pytest.approx(torch.pi * radius**2, rel=0.005)
    assert ((mask > 0) & (mask < 1)).sum() > torch.pi * radius


def test_load_object_smooths_normals_except_at_creases(sphere):
    assert (sphere.normals * sphere.corners).sum(2).min() > 0.995
    cube = fmc.load_object(trimesh.creation.box())
    assert abs(cube.normals).max(2).min() == pytest.approx(1)


def test_render_composites_translucent_surfaces():
    glass = trimesh.creation.box()
    inner_sphere = trimesh.creation.icosphere(1, 0.3)
    glass.visual.face_colors = (255, 255, 255, 60)
    inner_sphere.visual.face_colors = (255, 0, 0, 255)
    image = fmc.load_object(glass + inner_sphere).render([0, 0, 90, 4, 0, 0], 64, mask=True)
    assert image[0, 32, 32] > 2 * image[1, 32, 32] and image[3, 32, 32] == 1
    assert image[3, 32, 20] == pytest.approx(1 - (1 - 60 / 255) ** 2, abs=0.01)


@pytest.mark.parametrize(
    ("views", "message"),
    [([0, 0, 0], r"\[N, 6\]"), ([0] * 6, "distance"), ([float("nan")] * 6, "NaN")],
)
def test_render_rejects_invalid_viewpoints(sphere, views, message):
    with pytest.raises(ValueError, match=message):
        sphere.render(views)


@pytest.mark.parametrize("asset", fmc.demo_objects().values(), ids=lambda asset: asset.name)
def test_demo_objects_are_classified_correctly(asset):
    logits = fmc.view_logits(asset.load(), fmc.load_classifier(), fmc.NATURAL.sample(12))
    assert (logits.argmax(1) == asset.label).sum() >= 4  # a mug without its handle in view is a cup
    assert (logits.topk(2).indices == asset.label).sum() >= 10


def test_render_rejects_excessive_pixel_count(sphere):
    with pytest.raises(ValueError, match="at most 64 rows at size 4096, got 65"):
        sphere.render(fmc.Ranges().sample(65), 4096)


def test_one_launch_for_all_views_matches_one_launch_per_view(sphere, monkeypatch):
    expected = sphere.render(VIEWS, 32, mask=True)
    monkeypatch.setattr("fmc_utils.rendering.mesh.get_views_per_launch", lambda count, _: count)
    assert sphere.render(VIEWS, 32, mask=True).equal(expected)
