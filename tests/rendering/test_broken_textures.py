"""Textures that trimesh would omit are reported without its logger."""

import logging

import pytest
import trimesh
from PIL import Image

import fmc_utils as fmc


@pytest.fixture
def mesh():
    visual = trimesh.visual.TextureVisuals([(0, 0), (1, 0), (0, 1)], image=Image.new("RGB", (2, 2)))
    return trimesh.Trimesh([(0, 0, 0), (1, 0, 0), (0, 1, 0)], [(0, 1, 2)], visual=visual)


def test_load_object_reports_broken_glb_texture_with_logging_disabled(mesh, tmp_path):
    (tmp_path / "mesh.glb").write_bytes(mesh.export(file_type="glb").replace(b"\x89PNG", b"junk"))
    logging.disable()
    try:
        with pytest.raises(ValueError, match="embedded texture that is broken"):
            fmc.load_object(tmp_path / "mesh.glb")
    finally:
        logging.disable(logging.NOTSET)


def test_load_object_reports_broken_texture_in_gltf_buffer(mesh, tmp_path):
    mesh.export(tmp_path / "mesh.gltf")
    fmc.load_object(tmp_path / "mesh.gltf")
    for path in tmp_path.glob("*.bin"):
        path.write_bytes(path.read_bytes().replace(b"\x89PNG", b"junk"))
    with pytest.raises(ValueError, match="embedded texture that is broken"):
        fmc.load_object(tmp_path / "mesh.gltf")


def test_load_object_reports_missing_ply_texture_without_logging(mesh, tmp_path, caplog):
    content = mesh.export(file_type="ply", encoding="ascii")
    comment = b"comment TextureFile skin.png\nelement vertex"
    (tmp_path / "mesh.ply").write_bytes(content.replace(b"element vertex", comment))
    with pytest.raises(FileNotFoundError, match=r"skin\.png"):
        fmc.load_object(tmp_path / "mesh.ply")
    assert caplog.messages == []


@pytest.mark.parametrize("suffix", ["glb", "gltf", "obj"])
def test_load_object_reports_texture_over_pixel_limit(mesh, tmp_path, monkeypatch, suffix):
    path = tmp_path / f"mesh.{suffix}"
    mesh.export(path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1)
    with pytest.raises(ValueError, match="texture over Pillow's pixel limit"):
        fmc.load_object(path)
