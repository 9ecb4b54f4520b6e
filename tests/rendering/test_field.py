import json
import shutil

import pytest
import torch
import trimesh
from PIL import Image

import fmc_utils as fmc
from fmc_utils.rendering.field import Field
from fmc_utils.utils.device import fork_seeded_rng

STATE_DICT_SHAPES = {
    "table": (6, 131072, 4),
    "clearance": (128, 128, 128),
    "from_file": (4, 4),
    "from_object": (4, 4),
    "color.0.weight": (64, 32),
    "color.0.bias": (64,),
    "color.2.weight": (32, 64),
    "color.2.bias": (32,),
    "color.4.weight": (3, 32),
    "color.4.bias": (3,),
}
EXPECTED_CENTER_ROW = [
    0.898,
    0.901,
    0.882,
    0.723,
    0.799,
    0.783,
    0.468,
    0.59,
    0.606,
    0.733,
    0.794,
    0.845,
]


@pytest.fixture(scope="module")
def mesh():
    """Two colored boxes, with no symmetry that could hide a mirrored or rotated frame."""
    red = trimesh.creation.box((1.2, 0.4, 0.6))
    blue = trimesh.creation.box((0.4, 0.7, 0.3))
    red.visual.face_colors = (220, 40, 40, 255)
    blue.visual.face_colors = (40, 60, 220, 255)
    return fmc.load_object(red + blue.apply_translation((0.4, 0.5, 0.15)))


@pytest.fixture(scope="module")
def posed_directory(mesh, tmp_path_factory):
    directory = tmp_path_factory.mktemp("boxes")
    fmc.write_posed(mesh, directory, train=30, test=3, size=64)
    return directory


@pytest.fixture(scope="module")
def field(posed_directory):
    return fmc.fit_field(posed_directory, steps=120)


@pytest.fixture
def copy_posed_images(posed_directory, tmp_path):
    """A function that copies the posed images, and applies `modify` to the pose file's JSON."""

    def copy_and_modify(modify=lambda content: None):
        directory = shutil.copytree(posed_directory, tmp_path / "copy")
        content = json.loads((directory / "transforms_train.json").read_text())
        modify(content)
        (directory / "transforms_train.json").write_text(json.dumps(content))
        return directory

    return copy_and_modify


def test_write_posed_covers_upper_hemisphere_with_z_up(posed_directory):
    posed_images = fmc.load_posed(posed_directory)
    positions = posed_images.cameras[:, :3, 3]
    assert posed_images.pixels.shape == (
        30,
        4,
        64,
        64,
    ) and posed_images.field_of_view == pytest.approx(39.6)
    assert (positions[:, 2] >= 0).all() and (positions[:, :2].amin(0) < -1).all()
    torch.testing.assert_close(
        posed_images.cameras[:, :3, 2], positions / 3.2
    )  # they look at the origin


def test_fit_field_matches_mesh_renders(mesh, field, posed_directory):
    views = fmc.Ranges().sample(6)
    actual = field.render(views, 64, mask=True)
    expected = mesh.render(views, 64, mask=True)
    actual_mask = actual[:, 3] > 0.5
    expected_mask = expected[:, 3] > 0.5
    assert (actual_mask & expected_mask).sum() / (actual_mask | expected_mask).sum() > 0.8
    assert (actual - expected)[:, :3].abs().mean() < 0.03
    assert field.psnr(fmc.load_posed(posed_directory, "test")).mean() > 24
    assert field.render(views[0], 32).shape == (3, 32, 32)


@pytest.mark.parametrize("distance", [0.01, 1e3, 1e9])
def test_field_render_handles_extreme_distances(field, distance):
    image = field.render([[0, 0, 0, distance, 0, 0], [0, 0, 0, distance, 50, 0]], 3)
    assert image.isfinite().all() and (image[:, :, 0, 0] == 1).all() == (distance > 1)


def test_encode_points_gradient_matches_lookup():
    with fork_seeded_rng(0):
        field = fmc.Field("random")
        points = torch.rand(500, 3).to(field.table.device)
        weights = torch.randn(500, 6, 4).to(field.table.device)
    table = field.table.clone()
    value = (field.encode_points(points) * weights).sum()
    value.backward()
    # The lookup is linear in the table, so the gradient's product with the table is the value.
    torch.testing.assert_close((field.table.grad * table).sum(), value, rtol=1e-3, atol=1e-6)
    field.table.data.fill_(1)
    torch.testing.assert_close(field.encode_points(points), torch.ones_like(weights))


def test_field_save_round_trips_through_load_object(field, tmp_path):
    field.save(tmp_path / "boxes.safetensors")
    loaded = fmc.load_object(tmp_path / "boxes.safetensors")
    views = fmc.Ranges().sample(2)
    assert loaded.name == "boxes" and torch.equal(loaded.render(views, 48), field.render(views, 48))
    attack = fmc.gmvfool(loaded, lambda images: images.mean((2, 3)), 0, budget=3)
    assert attack.render_count == 3
    with pytest.raises(ValueError, match=r"\.safetensors"):
        field.save(tmp_path / "boxes.pt")
    attack.save(tmp_path / "attack.safetensors")
    with pytest.raises(ValueError, match="isn't a radiance field"):
        fmc.load_object(tmp_path / "attack.safetensors")


def test_field_format_1_keeps_its_tensors_and_render():
    """A stored field is 14 MB, so the render of a synthetic one pins the format."""
    field = fmc.Field("pinned")
    shapes = {name: tuple(tensor.shape) for name, tensor in field.state_dict().items()}
    assert shapes == STATE_DICT_SHAPES
    for weight in field.parameters():
        weight.data.copy_((0.37 * torch.arange(weight.numel()).double()).sin().view_as(weight) / 2)
    field.from_object[:3] = torch.cat([torch.eye(3) / 2, torch.full((3, 1), 0.5)], 1)
    image = field.render([5, 30, 60, 4, 0.1, 0], 3, mask=True)
    assert image[:, 1].flatten().tolist() == pytest.approx(EXPECTED_CENTER_ROW, abs=5e-3)


def test_fit_field_accepts_white_backgrounds_without_masks(copy_posed_images, mesh):
    directory = copy_posed_images()
    for file in (directory / "train").glob("*.png"):
        fmc.to_pil(file).save(file)
    assert fmc.fit_field(directory, steps=120).psnr(fmc.load_posed(directory, "test")).mean() > 22
    Image.effect_noise((64, 64), 30).save(directory / "train/r_3.png")
    with pytest.raises(ValueError, match="r_3 has a background"):
        fmc.fit_field(directory)


def scale_pose(content):
    content["frames"][4]["transform_matrix"][0][0] += 3


def reverse_camera(content):
    matrix = torch.tensor(content["frames"][4]["transform_matrix"])
    content["frames"][4]["transform_matrix"] = (matrix * torch.tensor([1, -1, -1, 1])).tolist()


def translate_camera(content):
    matrix = torch.tensor(content["frames"][4]["transform_matrix"])
    matrix[:3, 3] += 0.8 * matrix[:3, 0]
    content["frames"][4]["transform_matrix"] = matrix.tolist()


@pytest.mark.parametrize(
    "modify, message",
    [
        (lambda content: content["frames"][4].update(file_path="./train/r_4x"), "r_4x .*no image"),
        (lambda content: content["frames"][4].pop("transform_matrix"), "r_4 .*no 4 × 4"),
        (scale_pose, "r_4 .*isn't a rigid transform"),
        (reverse_camera, "r_4 faces away"),
        (translate_camera, "r_4 .*is inconsistent"),
        (lambda content: content.update(w=800, h=800), r"r_0 .*should be \[800, 800\]"),
        (lambda content: content.pop("camera_angle_x"), "camera_angle_x"),
        (lambda content: content.update(camera_angle_x=40), "radians"),
        (lambda content: content.update(frames=content["frames"][:2]), "four or more"),
    ],
)
def test_fit_field_reports_invalid_pose_file(copy_posed_images, modify, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        fmc.fit_field(copy_posed_images(modify), steps=1)


def test_load_posed_reports_frame_of_another_size(copy_posed_images):
    directory = copy_posed_images()
    Image.new("RGBA", (32, 64), "red").save(directory / "train/r_7.png")
    with pytest.raises(ValueError, match=r"r_7 .*should be \[64, 64\]"):
        fmc.load_posed(directory)


def test_load_posed_skips_blank_frame_with_warning(copy_posed_images):
    directory = copy_posed_images()
    Image.new("RGBA", (64, 64)).save(directory / "train/r_7.png")
    with pytest.warns(UserWarning, match="1 of 30 frames.*r_7"):
        assert len(fmc.load_posed(directory).names) == 29


def test_load_posed_reads_windows_paths_and_utf16(copy_posed_images, posed_directory):
    def use_windows_paths(content):
        for frame in content["frames"]:
            frame["file_path"] = frame["file_path"].replace("/", "\\") + ".png"

    file = copy_posed_images(use_windows_paths) / "transforms_train.json"
    file.write_text(file.read_text(), encoding="utf-16")
    assert torch.equal(fmc.load_posed(file.parent).pixels, fmc.load_posed(posed_directory).pixels)


def test_write_posed_refuses_to_overwrite_foreign_data(mesh, copy_posed_images):
    directory = copy_posed_images(lambda content: content.pop("made_by"))
    with pytest.raises(FileExistsError):
        fmc.write_posed(mesh, directory, 2, 1, 8)
    assert len(fmc.load_posed(directory).names) == 30


def test_one_launch_for_all_views_matches_one_launch_per_view(monkeypatch):
    field = Field("noise").requires_grad_(False)
    field.table.mul_(800)
    field.from_object[:3, 3] = 0.5
    views = fmc.Ranges().sample(3)
    expected = field.render(views, 12, mask=True)
    assert expected[:, 3].amax((1, 2)).min() > 0.5
    monkeypatch.setattr("fmc_utils.rendering.field.get_views_per_launch", lambda count, _: count)
    torch.testing.assert_close(field.render(views, 12, mask=True), expected)
