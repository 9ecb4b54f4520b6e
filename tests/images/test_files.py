"""Decoding of unusual files, the pixel limit, and the absence of process-wide side effects."""

import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin

from fmc_utils.images.files import open_image
from fmc_utils.images.io import as_image, load_image, load_image_with_alpha, load_preview

FORMATS = ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TGA", "PPM", "JPEG2000"]
COARSE_PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3, 3), dtype=np.uint8)
IMAGE = Image.fromarray(COARSE_PIXELS).resize((96, 64), Image.Resampling.BILINEAR)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 48, 3), dtype=np.uint8))
ORIENTATION = 0x0112
ORIENT = {  # written from the EXIF specification, for [C, H, W]
    1: lambda image: image,
    2: lambda image: image.flip(2),
    3: lambda image: image.flip(1, 2),
    4: lambda image: image.flip(1),
    5: lambda image: image.mT,
    6: lambda image: image.mT.flip(2),
    7: lambda image: image.mT.flip(1, 2),
    8: lambda image: image.mT.flip(1),
}
ROTATED_ENTRY = (ORIENTATION, 3, 1, b"\0\6\0\0")

pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")


def encode_image(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def make_exif(*entries):
    """Big-endian EXIF of (tag, type, count, value) entries. Two entries are followed by 6/1."""
    table = b"".join(struct.pack(">HHI4s", *entry) for entry in entries)
    header = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, len(entries))
    return header + table + bytes(4) + struct.pack(">4I", 6, 1, 72, 1)


def encode_with_raw_exif(image_format, exif):
    """Bypass the encoders' EXIF parsing. AVIF and HEIF also get the `irot` of orientation 6."""
    if image_format not in ("AVIF", "HEIF"):
        return encode_image(IMAGE, image_format, exif=exif)
    placeholder = Image.Exif()
    placeholder[ORIENTATION] = 6
    placeholder[0x010E] = "x" * 100
    content = encode_image(IMAGE, image_format, exif=placeholder.tobytes())
    offset = content.rindex(b"MM\0*")
    tiff = exif.removeprefix(b"Exif\0\0").ljust(100, b"\0")
    return content[:offset] + tiff + content[offset + len(tiff) :]


def assert_loaders_return(content, expected, tolerance=0.03):
    for actual in load_image(content), load_image_with_alpha(content)[:3], load_preview(content):
        assert actual.shape == expected.shape
        assert (actual - expected).abs().mean() <= tolerance
    preview = load_preview(content, 32)
    downscaled = torch.nn.functional.avg_pool2d(expected, 2)
    assert preview.shape == downscaled.shape
    assert (preview - downscaled).abs().mean() < 0.03


@pytest.mark.parametrize("image_format", FORMATS)
def test_opened_accepts_path_bytes_and_stream(tmp_path, image_format):
    content = encode_image(IMAGE, image_format)
    path = tmp_path / "image"
    path.write_bytes(content)
    stream = io.BytesIO(content)
    for source in path, str(path), content, stream:
        with open_image(source) as image:
            assert image.format == image_format
            assert image.tobytes() == Image.open(path).tobytes()
    assert not stream.closed


@pytest.mark.parametrize("content", [b"", b"\xff\xd8\xff", b"text", b"\0\0\0\x18ftypheic"])
def test_opened_rejects_other_content(content):
    with pytest.raises(ValueError, match="Can't read the input as an image"):
        load_image(content)


@pytest.mark.parametrize("orientation", ORIENT)
@pytest.mark.parametrize(
    ("image_format", "mode", "compression"),
    [
        *((name, "RGB", None) for name in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF")),
        *(("TIFF", "RGB", name) for name in ("raw", "tiff_lzw", "packbits", "jpeg")),
        *(("TIFF", mode, "raw") for mode in ("L", "P", "RGBA")),
        ("PNG", "P", None),
    ],
)
def test_orientation_is_applied_once(tmp_path, image_format, mode, compression, orientation):
    image = IMAGE.convert(mode, dither=Image.Dither.NONE)
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    path = tmp_path / "image"
    image.save(path, image_format, exif=exif.tobytes(), compression=compression)
    expected = ORIENT[orientation](as_image(image))
    assert_loaders_return(path, expected)
    with Image.open(path) as pil_image:
        for source in pil_image, pil_image, pil_image.copy(), ImageOps.exif_transpose(pil_image):
            assert torch.equal(as_image(source), load_image(path))


def test_xmp_orientation_applies_only_without_exif_orientation():
    xmp = b'<rdf:Description tiff:Orientation="8"/>'
    assert_loaders_return(encode_image(IMAGE, "JPEG", xmp=xmp), ORIENT[8](as_image(IMAGE)))
    content = encode_image(IMAGE, "JPEG", xmp=xmp, exif=make_exif(ROTATED_ENTRY))
    assert_loaders_return(content, ORIENT[6](as_image(IMAGE)))


def test_as_image_uses_edited_orientation():
    image = Image.open(io.BytesIO(encode_image(IMAGE, "PNG", exif=make_exif(ROTATED_ENTRY))))
    image.getexif()[ORIENTATION] = 3
    assert torch.equal(as_image(image), ORIENT[3](as_image(IMAGE)))


@pytest.mark.filterwarnings("ignore:.*(EXIF|Metadata|Truncated)")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize(
    "exif",
    [
        make_exif(ROTATED_ENTRY, (0x011A, 2, 3, b"72\0\0")),
        make_exif(ROTATED_ENTRY, (0x011A, 5, 2, (38).to_bytes(4))),
        make_exif(ROTATED_ENTRY, (0x0131, 11, 1, struct.pack(">f", 1.5))),
        make_exif(ROTATED_ENTRY, (0x0131, 99, 1, bytes(4))),
        make_exif(ROTATED_ENTRY, (0x8769, 4, 1, b"\x7f\0\0\0")),
        make_exif((0x010F, 2, 5000, b"\0\1\0\0"), ROTATED_ENTRY),
        make_exif((ORIENTATION, 4, 1, b"\0\0\0\6"), (0x011A, 2, 3, b"72\0\0")),
        make_exif((ORIENTATION, 1, 1, b"\6\0\0\0")),
        make_exif((ORIENTATION, 5, 1, (38).to_bytes(4)), (0x0128, 2, 2, b"2\0\0\0")),
        make_exif(ROTATED_ENTRY, (0x0131, 2, 2, b"x\0\0\0"))[:30],
    ],
    ids=[
        "text resolution",
        "two resolutions",
        "numeric software",
        "unknown type",
        "dangling directory",
        "dangling value",
        "long orientation",
        "byte orientation",
        "rational orientation",
        "truncated directory",
    ],
)
def test_orientation_survives_malformed_exif(image_format, exif):
    content = encode_with_raw_exif(image_format, exif)
    assert_loaders_return(content, ORIENT[6](as_image(IMAGE)))
    if image_format != "AVIF":  # `Image.open` itself rejects some
        assert torch.equal(as_image(Image.open(io.BytesIO(content))), load_image(content))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("tiff", [b"garbage!" * 4, b"MM", b"II*\0\xff\xff\xff\x7f"])
def test_unparsable_exif_is_ignored(image_format, tiff):
    content = encode_with_raw_exif(image_format, b"Exif\0\0" + tiff)
    orientation = 6 if image_format in ("AVIF", "HEIF") else 1
    assert_loaders_return(content, ORIENT[orientation](as_image(IMAGE)))


@pytest.mark.filterwarnings("ignore:.*(EXIF|Metadata|Truncated|Skipping tag)")
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("tag", [0x011A, 0x0131, 0x02BC, 0x8769, 0x8773, 0x8825])
def test_tiff_metadata_of_any_type_is_tolerated(compression, tag):
    tags = {ORIENTATION: 6, 0x011A: 72, 0x011B: 72, 0x0128: 3, 0x0131: "ab"}
    content = encode_image(IMAGE, "TIFF", tiffinfo=tags, compression=compression)
    replaced_entry = struct.pack("<HHI", *((tag, 5, 1) if tag == 0x011A else (0x0131, 2, 3)))
    offset = content.rindex(replaced_entry)
    for tag_type in range(1, 13):
        for count in 1, 2:
            entry = struct.pack("<HHI", tag, tag_type, count)
            modified = content[:offset] + entry + content[offset + len(entry) :]
            assert torch.equal(load_image(modified), ORIENT[6](as_image(IMAGE)))


@pytest.mark.parametrize("tag_type", [1, 4, 8])
def test_tiff_orientation_of_any_integer_type_is_applied(tag_type):
    content = encode_image(IMAGE, "TIFF", tiffinfo={ORIENTATION: 6})
    entry = struct.pack("<HH", ORIENTATION, tag_type)
    modified = content.replace(struct.pack("<HH", ORIENTATION, 3), entry, 1)
    assert_loaders_return(modified, ORIENT[6](as_image(IMAGE)), tolerance=0)


def test_png_with_invalid_ancillary_chunks_loads():
    content = encode_image(IMAGE, "PNG", exif=make_exif(ROTATED_ENTRY))
    assert torch.equal(load_image(content.replace(b"MM\0*", b"XX\0*")), as_image(IMAGE))
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Comment", "x" * 2 * PngImagePlugin.MAX_TEXT_CHUNK, zip=True)
    assert torch.equal(load_image(encode_image(IMAGE, "PNG", pnginfo=chunks)), as_image(IMAGE))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("segment", [b"\xff\xe0\0\6JFIF", b"\xff\xe2\0\x0aMPF\0junk"])
def test_jpeg_with_malformed_segment_loads(segment):
    content = encode_image(IMAGE, "JPEG")
    assert torch.equal(load_image(content[:20] + segment + content[20:]), load_image(content))


JPEG_OPTIONS = [
    {},
    {"progressive": True},
    {"restart_marker_blocks": 1},
    {"progressive": True, "restart_marker_rows": 1},
]


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_jpeg_without_end_marker_loads(mode, options):
    thumbnail = b"\xff\xd8\xff\xd9"  # its end marker is not the file's
    exif = make_exif(ROTATED_ENTRY) + thumbnail
    content = encode_image(IMAGE.convert(mode), "JPEG", exif=exif, **options)
    for unterminated in content[:-1], content[:-2]:
        assert_loaders_return(unterminated, load_image(content), tolerance=0)
        assert torch.equal(as_image(Image.open(io.BytesIO(unterminated))), load_image(content))


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_truncated_jpeg_is_an_error(options):
    content = encode_image(NOISE, "JPEG", **options)
    marker_offsets = [index for index, byte in enumerate(content[:-2]) if byte == 0xFF]
    for length in {
        *marker_offsets,
        *range(1, len(content) - 2, 37),
        *range(len(content) - 20, len(content) - 3),
    }:
        with pytest.raises(ValueError, match="Can't read"):
            load_image(content[:length])


@pytest.mark.parametrize("image_format", FORMATS)
def test_pillows_limit_does_not_apply(monkeypatch, image_format):
    content = encode_image(IMAGE, image_format)
    expected = load_image(content)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert_loaders_return(content, expected, tolerance=0)


def make_header(image_format, width, height):
    """A tiny file whose header declares the given size."""
    content = bytearray(encode_image(IMAGE, image_format))
    if image_format == "JPEG":
        struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, height, width)
    elif image_format == "PNG":
        struct.pack_into(">II", content, 16, width, height)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    else:
        struct.pack_into("<I", content, 18, width)
        struct.pack_into("<I", content, 30, height)
    return bytes(content)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_limit_is_250_megapixels(image_format):
    with open_image(make_header(image_format, 20_000, 12_500)) as image:
        assert image.size == (20_000, 12_500)
    with pytest.raises(ValueError, match="over the limit of 250 megapixels"):
        load_image(make_header(image_format, 20_000, 12_501))


def test_loading_in_threads_is_consistent():
    content = encode_image(IMAGE, "JPEG", progressive=True)
    with ThreadPoolExecutor(4) as executor:
        images = list(executor.map(load_image, [content[:-2]] * 16))
    assert all(torch.equal(image, load_image(content)) for image in images)


def test_import_and_loading_leave_global_state_unchanged(tmp_path):
    IMAGE.save(tmp_path / "a.heic")
    (tmp_path / "b.jpg").write_bytes(encode_image(IMAGE, "JPEG")[:-2])
    script = """
import sys, warnings
import numpy, torch
from PIL import Image, ImageFile

def get_state():
    registries = [dict(Image.OPEN), dict(Image.SAVE), dict(Image.EXTENSION), list(Image.ID)]
    settings = [Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, list(warnings.filters)]
    return registries, settings

Image.init()
expected = get_state()
import fmc_utils as fmc
assert [image.load().shape for image in fmc.folder_photos(sys.argv[1])] == [(3, 64, 96)] * 2
assert get_state() == expected
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
