import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import fmc_utils as fmc

VIEWS = fmc.Ranges().sample(3)
FRONT = [0, 0, 90, 3, 0, 0]
QUAD = "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\n"


def make_cone(colored=True):
    mesh = trimesh.creation.cone(0.4, 1, sections=24)
    if colored:
        mesh.visual.vertex_colors = np.where(mesh.vertices[:, :1] > 0, (200, 40, 40), (40, 40, 200))
    return mesh


def have_equal_renders(first, second):
    return (first.render(VIEWS, 64) - second.render(VIEWS, 64)).abs().mean() < 1e-3


def write_textured_quad(directory, texture_reference="skin.png", newline="\n", encoding="utf-8"):
    """A square as an OBJ file: red and green above, blue and yellow below."""
    pixels = np.uint8([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 0]]])
    Image.fromarray(pixels.repeat(8, 0).repeat(8, 1)).save(directory / "skin.png")
    files = {
        "quad.mtl": f"newmtl skin\nKd 1 1 1\nmap_Kd {texture_reference}\n",
        "quad.obj": f"mtllib quad.mtl\n{QUAD}usemtl skin\nf 1/1 2/2 3/3 4/4\n",
    }
    for name, text in files.items():
        (directory / name).write_text(text, encoding, newline=newline)
    return directory / "quad.obj"


@pytest.mark.parametrize("suffix", ["glb", "gltf", "obj", "ply", "stl", "GLB"])
def test_load_object_renders_every_format_identically(tmp_path, suffix):
    mesh = make_cone(colored=suffix != "stl")
    path = tmp_path / f"kegel ü.{suffix}"
    mesh.export(path, suffix.lower())
    assert have_equal_renders(fmc.load_object(path), fmc.load_object(mesh))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"newline": "\r\n", "encoding": "utf-8-sig"},
        {"texture_reference": r"C:\Users\artist\skin.png"},
        {"texture_reference": "-s 1 1 1 -bm 0.5 skin.png"},
    ],
)
def test_load_object_orients_texture_correctly(tmp_path, options):
    path = write_textured_quad(tmp_path, **options)
    image = fmc.load_object(path).render(FRONT, 64)
    corners = image[:, [24, 24, 40, 40], [24, 40, 24, 40]].T > 0.5
    assert corners.int().tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]]


def test_load_object_preserves_glb_texture(tmp_path):
    path = write_textured_quad(tmp_path)
    trimesh.load(path).export(tmp_path / "quad.glb")
    assert have_equal_renders(fmc.load_object(tmp_path / "quad.glb"), fmc.load_object(path))


@settings(max_examples=8)
@given(st.floats(-6, 6), st.floats(-1e3, 1e3))
def test_load_object_is_invariant_to_scale_and_origin(log_scale, shift):
    transformed = make_cone().apply_translation([shift, -shift, 1]).apply_scale(10**log_scale)
    assert have_equal_renders(fmc.load_object(transformed), fmc.load_object(make_cone()))


@pytest.mark.parametrize("up", ["x", "y", "z", "-x", "-y", "-Z"])
def test_load_object_rotates_up_axis_to_y(up):
    axis = np.eye(3)["xyz".index(up[-1].lower())] * (-1 if "-" in up else 1)
    mesh = make_cone().apply_transform(trimesh.geometry.align_vectors([0, 0, 1], axis))
    corners = fmc.load_object(mesh, up).corners.reshape(-1, 3)
    assert corners[corners[:, 1].argmax(), [0, 2]] == pytest.approx([0, 0], abs=1e-6)


def test_load_object_transforms_each_instance_in_scene(tmp_path):
    scene = trimesh.Scene()
    translation = trimesh.transformations.translation_matrix([1, 0, 0])
    scene.add_geometry(make_cone(), geom_name="cone")
    scene.graph.update("twin", matrix=translation, geometry="cone")
    scene.export(tmp_path / "two.glb")
    merged = make_cone() + make_cone().apply_transform(translation)
    assert have_equal_renders(fmc.load_object(tmp_path / "two.glb"), fmc.load_object(merged))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.obj", b"", "empty"),
        ("junk.glb", b"not a mesh at all, but some text", "Can't read"),
        ("cut.glb", make_cone().export(file_type="glb")[:-200], "Can't read"),
        ("cut.stl", make_cone().export(file_type="stl")[:-20], "empty"),
        ("cloud.ply", trimesh.PointCloud(np.eye(3)).export(file_type="ply"), "point cloud"),
        ("flat.obj", b"v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3\n", "no face with any area"),
        ("nan.obj", b"v 0 0 nan\nv 1 0 0\nv 0 1 0\nf 1 2 3\n", "NaN"),
        ("chair.fbx", b"", "must end in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_object_reports_invalid_file_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message) as error_info:
        fmc.load_object(tmp_path / name)
    assert name in str(error_info.value)


@pytest.mark.parametrize("name", ["skin.png", "quad.mtl", "quad.obj"])
def test_load_object_reports_missing_file(tmp_path, name):
    path = write_textured_quad(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        fmc.load_object(path)


def test_load_object_reports_broken_external_texture(tmp_path):
    path = write_textured_quad(tmp_path)
    (tmp_path / "skin.png").write_bytes(b"junk")
    with pytest.raises(FileNotFoundError, match=r"skin\.png"):
        fmc.load_object(path)


def test_load_object_reports_broken_embedded_texture(tmp_path):
    content = trimesh.load(write_textured_quad(tmp_path)).export(file_type="glb")
    (tmp_path / "quad.glb").write_bytes(content.replace(b"\x89PNG", b"junk"))
    with pytest.raises(ValueError, match=r"quad\.glb has an embedded texture that is broken"):
        fmc.load_object(tmp_path / "quad.glb")
