import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

import fmc_utils as fmc
from fmc_utils.images.io import as_image

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
EXPECTED = torch.from_numpy(PIXELS).permute(2, 0, 1) / 255


def test_as_image_gives_the_same_tensor_for_every_input_type(tmp_path):
    path = tmp_path / "fotó.PNG"
    Image.fromarray(PIXELS).save(path)
    channels_first = torch.from_numpy(PIXELS).permute(2, 0, 1)
    for image in PIXELS, PIXELS / 255, Image.fromarray(PIXELS), channels_first, path, str(path):
        torch.testing.assert_close(as_image(image), EXPECTED)
    assert np.array_equal(fmc.to_pil(EXPECTED), PIXELS)
    torch.testing.assert_close(as_image(PIXELS[::-1]), EXPECTED.flip(1))


@pytest.mark.parametrize(("orientation", "rotation_count"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_load_image_applies_exif_orientation(tmp_path, orientation, rotation_count):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / "a.png"
    Image.fromarray(PIXELS).save(path, exif=exif)
    assert torch.equal(fmc.load_image(path), EXPECTED.rot90(rotation_count, (1, 2)))


@pytest.mark.parametrize(
    ("name", "pil_image", "color"),
    [
        ("gray16.png", Image.fromarray(np.full((8, 8), 13107, np.uint16)), (0.2, 0.2, 0.2)),
        ("clear.png", Image.new("RGBA", (8, 8), (255, 0, 0, 51)), (1, 0.8, 0.8)),
        ("clear_gray.png", Image.new("LA", (8, 8), (0, 0)), (1, 1, 1)),
        ("palette.gif", Image.new("RGB", (8, 8), "blue"), (0, 0, 1)),
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), (0, 1, 1)),
        ("phone.heic", Image.new("RGB", (64, 64), (51, 102, 204)), (0.2, 0.4, 0.8)),
    ],
)
def test_load_image_converts_every_mode_to_rgb(tmp_path, name, pil_image, color):
    pil_image.save(tmp_path / name)
    assert fmc.load_image(tmp_path / name)[:, 4, 4].tolist() == pytest.approx(color, abs=0.02)


def test_load_image_applies_icc_profile(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    Image.new("RGB", (4, 4), "red").save(tmp_path / "a.png", icc_profile=swapped)
    assert fmc.load_image(tmp_path / "a.png")[:, 0, 0].tolist() == pytest.approx(
        [0, 0, 1], abs=0.02
    )


def test_load_image_names_an_unreadable_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        fmc.load_image(tmp_path / "absent.jpg")
    (tmp_path / "partial.jpg").write_bytes(fmc.demo_photos()["rocket"].path.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"partial\.jpg.*truncated"):
        fmc.load_image(tmp_path / "partial.jpg")
