import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, PngImagePlugin

from fmc_utils.images.color_spaces import HLG, PQ, PRIMARIES, ColorSpace, convert_to_srgb
from fmc_utils.images.io import as_image, load_image, load_image_with_alpha, load_preview


def encode_image(image_format, color, primaries, transfer, full_range=1, **options):
    image = Image.new("RGB", (64, 64), color)
    stream = io.BytesIO()
    if image_format == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([primaries, transfer, 0, full_range]))
        image.save(stream, "PNG", pnginfo=chunks, **options)
        return stream.getvalue()
    image.save(stream, image_format, quality=100)
    codes = primaries.to_bytes(2) + transfer.to_bytes(2)
    content = stream.getvalue()
    offset = content.index(b"colrnclx") + 8
    return content[:offset] + codes + content[offset + len(codes) :]


def get_color(image):
    return (image[:3, 8, 8] * 255).tolist()


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF", "PNG"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "color", "expected"),
    [
        (1, 13, (200, 100, 50), (200, 100, 50)),
        (2, 2, (200, 100, 50), (200, 100, 50)),
        (12, 13, (187, 105, 62), (200, 100, 50)),
        (9, 13, (170, 111, 65), (200, 100, 50)),
        (1, 8, (55, 55, 55), (128, 128, 128)),
        (9, PQ, (97, 97, 97), (100, 100, 100)),  # 26 cd/m², BT.2408's 18% gray card
        (9, HLG, (97, 97, 97), (100, 100, 100)),
        (9, PQ, (148, 148, 148), (225, 225, 225)),  # reference white
        (9, HLG, (191, 191, 191), (225, 225, 225)),
    ],
)
def test_color_space_is_converted(tmp_path, image_format, primaries, transfer, color, expected):
    content = encode_image(image_format, color, primaries, transfer)
    path = tmp_path / "image"
    path.write_bytes(content)
    from_stream = Image.open(io.BytesIO(content))
    with Image.open(path) as preloaded:
        preloaded.load()
    images = [load_image(path), load_image_with_alpha(path), load_preview(path, 16)]
    images += [as_image(from_stream), as_image(from_stream), as_image(preloaded)]
    for image in images:
        assert get_color(image) == pytest.approx(expected, abs=4)  # YUV rounding


def test_png_cicp_overrides_icc_profile():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    content = encode_image("PNG", (55, 55, 55), 1, 8, icc_profile=srgb)
    assert get_color(load_image(content)) == pytest.approx([128] * 3)


def test_png_narrow_range_is_expanded():
    content = encode_image("PNG", (235, 16, 16), 1, 13, full_range=0)
    assert torch.equal(load_image(content)[:, 0, 0], torch.tensor([1.0, 0.0, 0.0]))


@pytest.mark.parametrize("primaries", PRIMARIES)
def test_gray_is_independent_of_primaries(primaries):
    ramp = np.dstack([np.arange(256, dtype=np.uint8)] * 3)
    assert np.array_equal(convert_to_srgb(ramp, ColorSpace(primaries, 13)), ramp)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_tone_mapping_is_strictly_increasing(transfer):
    ramp = np.dstack([np.linspace(0, 1, 64, dtype=np.float32)] * 3)
    actual = convert_to_srgb(ramp, ColorSpace(9, transfer))[0, :, 0]
    assert actual[0] == 0
    assert 0.95 < actual[-1] <= 1
    assert (np.diff(actual) > 0).all()
