import io
import re
import struct
from functools import cache

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import pyvips
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

import fmc_utils as fmc
from fmc_utils.images.geometry import rotate
from fmc_utils.images.io import load_preview
from fmc_utils.tools.fix.edit import UnsupportedEditError
from fmc_utils.tools.fix.formats.boxes import find_box, make_box
from fmc_utils.tools.fix.formats.heif_container import Association, HeifContainer
from fmc_utils.tools.fix.rewrite import rewrite_image, update_companion

IMAGE = fmc.to_pil(fmc.demo_photos()["coffee"].load()).resize((96, 64))
SAMPLES_16_BIT = np.random.default_rng(0).integers(0, 2**16, (6, 9, 3), dtype=np.uint16)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
NO_CAST = (0, 0)
CAST = (0.4, -0.2)
MAKER_VALUE = b"lens serial 0042"
IPTC = b"\x1c\x02\x78\x00\x09a caption"
VIDEO = make_box(b"ftyp", b"mp42\0\0\0\0") + make_box(b"mdat", bytes(range(256)))
NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "stArea": "http://ns.adobe.com/xmp/sType/Area#",
    "stDim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
    "MPReg": "http://ns.microsoft.com/photo/1.2/t/Region#",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "Item": "http://ns.google.com/photos/1.0/container/item/",
    "hdrgm": "http://ns.adobe.com/hdr-gain-map/1.0/",
    "GDepth": "http://ns.google.com/photos/1.0/depthmap/",
}
FACE = '<mwg-rs:Area stArea:x="0.25" stArea:y="0.125" stArea:w="0.2" stArea:h="0.1"/>'
ANGLES = st.sampled_from([90, 180, 270])


def encode(image, file_format, **options):
    stream = io.BytesIO()
    image.save(stream, file_format, **options)
    return stream.getvalue()


def decode(content):
    return Image.open(io.BytesIO(content))


def rotate_file(content, angle=90):
    result = rewrite_image(content, angle, NO_CAST, bake=False)
    assert result.message == ""
    return result.content


def assert_rotated(output, source, angle=90):
    expected = fmc.load_image(source).rot90(angle // 90, (1, 2))
    assert torch.equal(fmc.load_image(output), expected)


def make_xmp(body="", attributes=""):
    declarations = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in NAMESPACES.items())
    description = f"<rdf:Description {attributes}>{body}</rdf:Description>"
    return f"<rdf:RDF {declarations}>{description}</rdf:RDF>".encode()


def read_xmp_numbers(content, *names):
    return [float(re.search(rf'{name}(?:="|>)([-\d.]+)'.encode(), content)[1]) for name in names]


def make_exif(orientation=None, byte_order=">"):
    tags = Image.Exif()
    tags.endian = byte_order
    tags.update({0x013B: "Artist", 0x011A: 300, 0x011B: 150})
    if orientation:
        tags[0x0112] = orientation
    tags.get_ifd(0x8769).update({0x9003: "2020:01:02 03:04:05", 0x927C: MAKER_VALUE})
    tags.get_ifd(0x8825)[1] = "N"
    return tags.tobytes()


def read_tags(image):
    exif = image.getexif()
    tags = dict(exif) | exif.get_ifd(0x8769) | {"gps": exif.get_ifd(0x8825)}
    return {tag: value for tag, value in tags.items() if tag not in (0x0112, 0x8769, 0x8825)}


def assert_tags_kept(image):
    tags = read_tags(image)
    assert tags[0x013B] == "Artist"
    assert tags["gps"] == {1: "N"}
    assert tags[0x9003] == "2020:01:02 03:04:05"
    assert tags[0x927C] == MAKER_VALUE


def make_segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def make_ultra_hdr(exif):
    """Return a motion photo with a gain map, and that gain map."""
    gain_map = encode(IMAGE.convert("L").resize((48, 32)), "JPEG")
    items = f'<rdf:li Item:Length="{len(gain_map)}"/><rdf:li Item:Length="{len(VIDEO)}"/>'
    index = b"MPF\0" + struct.pack(">4sIH", b"MM\0*", 8, 2)
    index += struct.pack(">HHII", 0xB001, 4, 1, 2) + struct.pack(">HHII4x", 0xB002, 7, 32, 38)
    extra = make_segment(0xED, b"Photoshop 3.0\0" + IPTC) + make_segment(0xE2, index + bytes(32))
    primary = encode(IMAGE, "JPEG", exif=exif, xmp=make_xmp(items), extra=extra)
    gain_map_offset = len(primary) - primary.index(b"MPF\0") - 4
    entries = struct.pack(">8I", 0x030000, len(primary), 0, 0, 0, len(gain_map), gain_map_offset, 0)
    return primary.replace(index + bytes(32), index + entries) + gain_map + VIDEO, gain_map


def make_tiff(exif, compression):
    """Return a TIFF with EXIF and GPS directories, which Pillow writes only uncompressed."""
    tags = Image.Exif()
    tags.load(exif)
    if compression == "raw":
        return encode(IMAGE, "TIFF", exif=tags, icc_profile=PROFILE)
    flat_tags = {0x013B: "Artist", 0x0132: "2020:01:02 03:04:05", 33723: IPTC}
    flat_tags |= {0x0112: tags[0x0112]} if 0x0112 in tags else {}
    return encode(IMAGE, "TIFF", tiffinfo=flat_tags, compression=compression)


@cache
def make_heic_with_gain_map():
    translucent = IMAGE.copy()
    translucent.putalpha(IMAGE.convert("L"))
    xmp = make_xmp(attributes='hdrgm:Version="1.0"')
    container = HeifContainer(encode(translucent, "HEIF", xmp=xmp, thumbnails=[64]))
    gain_map_type = make_box(b"auxC", b"\0\0\0\0urn:com:apple:photo:2020:aux:hdrgainmap\0")
    container.properties = [gain_map_type if b"auxC" in p else p for p in container.properties]
    container.write_properties()
    pointer = b"MotionPhoto_Datampv2" + struct.pack(">2I", len(container.content) + 8, len(VIDEO))
    return bytes(container.content) + make_box(b"mpvd", VIDEO) + make_box(b"sefd", pointer)


def read_samsung_video(content):
    offset, size = struct.unpack(">2I", content[-8:])
    return content[offset : offset + size]


@cache
def make_tagged_file(kind, orientation, byte_order):
    exif = make_exif(orientation, byte_order)
    file_format, _, variant = kind.partition(" ")
    if file_format == "TIFF":
        return make_tiff(exif, variant)
    if variant == "Ultra HDR":
        return make_ultra_hdr(exif)[0]
    options = {"exif": exif, "icc_profile": PROFILE, "xmp": make_xmp(FACE)}
    if file_format == "PNG":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_itxt("XML:com.adobe.xmp", make_xmp(FACE).decode())
    return encode(IMAGE, file_format, lossless=True, quality=95, **options)


@pytest.mark.parametrize(
    "kind",
    ["JPEG", "JPEG Ultra HDR", "HEIF", "AVIF", "TIFF raw", "TIFF jpeg", "TIFF tiff_lzw"],
)
@settings(max_examples=12)
@given(st.sampled_from([None, *range(1, 9)]), st.sampled_from("<>"), ANGLES)
def test_container_rotation_changes_only_the_orientation(kind, orientation, byte_order, angle):
    source = make_tagged_file(kind, orientation, byte_order)
    output = rotate_file(source, angle)
    assert_rotated(output, source, angle)
    assert read_tags(decode(output)) == read_tags(decode(source))
    for key in ("icc_profile", "xmp", "dpi", "nclx_profile"):
        assert decode(output).info.get(key) == decode(source).info.get(key)
    # Once the file has an orientation field, further rotations change no more than its copies.
    rotated_again = rotate_file(output, 90)
    changed_byte_count = sum(a != b for a, b in zip(output, rotated_again, strict=True))
    assert 1 <= changed_byte_count <= 2
    assert len(output) - len(source) < 250
    middle = len(source) * 3 // 4
    assert source[middle : middle + 100] in output


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
@settings(max_examples=12)
@given(st.sampled_from([None, *range(1, 9)]), st.sampled_from("<>"), ANGLES)
def test_pixel_rotation_keeps_metadata_aligned(kind, orientation, byte_order, angle):
    source = make_tagged_file(kind, orientation, byte_order)
    output = rotate_file(source, angle)
    assert_rotated(output, source, angle)
    before = np.asarray(decode(source))
    image = decode(output)
    assert_tags_kept(image)
    assert image.info["icc_profile"] == PROFILE
    is_transposed = image.size != IMAGE.size
    tags = read_tags(image)
    assert (tags[0x011A], tags[0x011B]) == ((150, 300) if is_transposed else (300, 150))
    x, y, width = read_xmp_numbers(output, "stArea:x", "stArea:y", "stArea:w")
    assert width == (0.1 if is_transposed else 0.2)
    column = round(x * image.width)
    row = round(y * image.height)
    region = np.asarray(image)[row - 4 : row + 4, column - 4 : column + 4]
    assert sorted(region.ravel()) == sorted(before[4:12, 20:28].ravel())


@pytest.mark.parametrize("options", [{}, {"xmp": b'<x tiff:Orientation="6"/>'}])
def test_jpeg_without_exif_gets_an_orientation_that_xmp_agrees_with(options):
    source = encode(IMAGE, "JPEG", **options)
    output = rotate_file(source, 180)
    assert_rotated(output, source, 180)
    assert decode(output).applist[0][0] == "APP0"
    assert b'="6"' not in output


@pytest.mark.parametrize("bake", [False, True])
def test_jpeg_without_end_marker_is_rotated(bake):
    source = encode(IMAGE, "JPEG")[:-2]
    assert fmc.load_image(rewrite_image(source, 90, NO_CAST, bake).content).shape == (3, 96, 64)


def test_jpeg_with_full_exif_segment_is_refused():
    exif = make_exif().ljust(2**16 - 3, b"\0")
    with pytest.raises(UnsupportedEditError, match="size of a JPEG segment"):
        rotate_file(encode(IMAGE, "JPEG", exif=exif))


@pytest.mark.parametrize("bake", [False, True])
def test_jpeg_keeps_gain_map_video_and_iptc(bake):
    source, gain_map = make_ultra_hdr(make_exif())
    result = rewrite_image(source, 90, NO_CAST, bake)
    output = result.content
    assert result.message == ""
    assert output.endswith(VIDEO)
    assert IPTC in output
    image = decode(output)
    primary_size, gain_map_size = (entry["Size"] for entry in image.mpinfo[0xB002])
    assert primary_size + gain_map_size + len(VIDEO) == len(output)
    assert read_xmp_numbers(output, "Item:Length") == [gain_map_size]
    image.seek(1)
    expected = np.rot90(decode(gain_map)) if bake else np.asarray(decode(gain_map))
    assert np.abs(np.asarray(image, dtype=int) - expected).mean() < (6 if bake else 1e-9)


def test_baking_drops_an_xmp_depth_map_with_its_pointer():
    extension = make_segment(0xE1, b'http://ns.adobe.com/xmp/extension/\0 GDepth:Data="AAAA"')
    source = encode(IMAGE, "JPEG", xmp=make_xmp(attributes='GDepth:Near="1"'), extra=extension)
    result = rewrite_image(source, 90, NO_CAST, bake=True)
    assert "depth map" in result.message
    assert b"GDepth" not in result.content


def test_baking_rotates_the_exif_thumbnail():
    thumbnail = encode(IMAGE.resize((48, 32)), "JPEG", quality=95)
    exif = struct.pack(">6s4sIHHHIH2xI", b"Exif\0\0", b"MM\0*", 8, 1, 0x0112, 3, 1, 1, 26)
    exif += struct.pack(">HHHIIHHII4x", 2, 513, 4, 1, 56, 514, 4, 1, len(thumbnail)) + thumbnail
    result = rewrite_image(encode(IMAGE, "JPEG", exif=exif), 90, NO_CAST, bake=True)
    rotated = fmc.load_image(decode(result.content).info["exif"][6 + 56 :])
    assert (rotated - fmc.load_image(thumbnail).rot90(1, (1, 2))).abs().mean() < 0.03


@pytest.mark.parametrize(("angle", "cast"), [(90, NO_CAST), (0, CAST), (45, NO_CAST), (270, CAST)])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF raw", "WEBP", "AVIF", "HEIF"])
def test_baking_keeps_format_profile_and_tags(kind, angle, cast):
    source = make_tagged_file(kind, 6, "<")
    output = rewrite_image(source, angle, cast, bake=True).content
    image = decode(output)
    assert image.format == kind.split()[0]
    assert image.info["icc_profile"] == PROFILE
    assert image.getexif().get(0x0112, 1) == 1
    assert_tags_kept(image)
    expected = rotate(fmc.ColorCast().correct(fmc.load_image(source), cast), angle)
    tolerance = 0.02 if kind in ("JPEG", "AVIF", "HEIF") else 0.002
    assert (fmc.load_image(output) - expected).abs().mean() < tolerance


@pytest.mark.parametrize("kind", ["JPEG", "HEIF"])
def test_baking_keeps_the_maker_note_at_its_offset(kind):
    def find_maker_note(content):
        return content.index(MAKER_VALUE) - content.index(b"MM\0*")

    source = make_tagged_file(kind, 6, ">")
    output = rewrite_image(source, 90, NO_CAST, bake=True).content
    assert find_maker_note(output) == find_maker_note(source)


def test_heic_rotation_includes_gain_map_and_keeps_video():
    source = make_heic_with_gain_map()
    output = rotate_file(source)
    assert_rotated(output, source)

    def read_gain_map(content):
        file = pillow_heif.open_heif(io.BytesIO(content))
        (item_ids,) = file.info["aux"].values()
        return np.asarray(file.get_aux_image(item_ids[0]))

    assert np.array_equal(read_gain_map(output), np.rot90(read_gain_map(source)))
    assert read_samsung_video(output) == VIDEO


def test_baking_heic_names_the_dropped_gain_map_and_keeps_video():
    result = rewrite_image(make_heic_with_gain_map(), 90, NO_CAST, bake=True)
    assert "HDR gain map" in result.message
    assert "thumbnail" in result.message
    assert b"hdrgm" not in result.content
    assert read_samsung_video(result.content) == VIDEO


def test_heic_rotation_splits_a_property_shared_with_another_item():
    container = HeifContainer(encode(IMAGE, "HEIF", exif=make_exif()))
    shared = Association(container.add_property(make_box(b"irot", b"\0")), is_essential=True)
    container.associations[container.primary_id].append(shared)
    container.associations[2] = [shared]
    container.write_properties()
    output = HeifContainer(rotate_file(bytes(container.content)))
    assert output.get_property(output.associations[2][0]) == (b"irot", b"\0")
    assert output.get_property(output.associations[1][-1]) == (b"irot", b"\1")


@pytest.mark.parametrize("bit_depth", [10, 12])
def test_baking_heic_keeps_bit_depth(bit_depth):
    pixels = np.array(IMAGE).astype(np.uint16) * 257
    stream = io.BytesIO()
    pillow_heif.from_bytes("RGB;16", IMAGE.size, pixels.tobytes()).save(stream, bit_depth=bit_depth)
    output = rewrite_image(stream.getvalue(), 90, NO_CAST, bake=True).content
    assert decode(output).info["bit_depth"] == bit_depth
    assert (fmc.load_image(output) - fmc.load_image(stream).rot90(1, (1, 2))).abs().mean() < 0.04


@pytest.mark.parametrize("bake", [False, True])
@pytest.mark.parametrize("bit_depth", [8, 10])
def test_avif_keeps_bit_depth_and_color_space(bit_depth, bake):
    pixels = np.asarray(IMAGE) if bit_depth == 8 else np.asarray(IMAGE).astype(np.uint16) * 4
    source = imagecodecs.avif_encode(pixels, 80, bitspersample=bit_depth, primaries=12, transfer=1)
    description = imagecodecs.avif_info(rewrite_image(bytes(source), 90, NO_CAST, bake).content)
    assert description["bitspersample"] == bit_depth
    assert (description["primaries"], description["transfer"]) == (12, 1)


@pytest.mark.parametrize(
    ("file_format", "options", "cause"),
    [
        ("WEBP", {}, "lossy WebP"),
        ("WEBP", {"append_images": [IMAGE.rotate(180)], "xmp": b"VP8L"}, "lossy WebP"),
        ("JPEG2000", {"irreversible": True}, "lossy JPEG 2000"),
        ("JPEG2000", {"quality_layers": [20]}, "lossy JPEG 2000"),
        ("TIFF", {"append_images": [IMAGE]}, "several pages"),
        ("HEIF", {"append_images": [IMAGE], "save_all": True}, "several images"),
        ("AVIF", {"append_images": [IMAGE], "save_all": True}, "sequence"),
    ],
)
def test_rotation_that_would_lose_data_is_refused(file_format, options, cause):
    with pytest.raises(UnsupportedEditError, match=cause):
        rotate_file(encode(IMAGE, file_format, **options))


@pytest.mark.parametrize(
    ("file_format", "mode", "options"),
    [
        *(("PNG", mode, {}) for mode in ("1", "L", "LA", "RGBA")),
        ("PNG", "P", {"transparency": 0}),
        ("PNG", "RGB", {"transparency": IMAGE.getpixel((0, 0))}),
        ("GIF", "P", {"transparency": 0, "interlace": True}),
        *(("BMP", mode, {}) for mode in ("1", "P", "RGB", "RGBA")),
        *(("TIFF", mode, {}) for mode in ("1", "P", "CMYK", "RGBA")),
        ("TIFF", "1", {"compression": "group4"}),
        *(("PPM", mode, {}) for mode in ("1", "L", "RGB")),
        *(("TGA", mode, {"rle": True}) for mode in ("P", "RGBA")),
        *(("JPEG2000", mode, {}) for mode in ("L", "RGB", "RGBA")),
        ("JPEG2000", "RGB", {"no_jp2": True}),
        ("WEBP", "RGBA", {"lossless": True}),
    ],
)
def test_lossless_formats_rotate_exactly(file_format, mode, options):
    image = IMAGE.crop((0, 0, 93, 61)).convert(mode)
    if "A" in mode:
        image.putalpha(image.convert("L"))
    source = encode(image, file_format, **options)
    for bake in (False, True):
        output = rewrite_image(source, 90, NO_CAST, bake).content
        assert decode(output).mode == decode(source).mode
        assert_rotated(output, source)
    cast = CAST if mode in ("RGB", "P", "CMYK") else NO_CAST
    resampled = fmc.load_image(rewrite_image(source, 30, cast, bake=False).content)
    expected = rotate(fmc.ColorCast().correct(fmc.load_image(source), cast), 30)
    center = (slice(None), slice(20, 40), slice(30, 60))
    error = (resampled - expected)[center]
    assert error.mean().abs() < 0.06
    assert mode == "1" or error.abs().mean() < 0.06


def encode_with_vips(samples, suffix):
    return pyvips.Image.new_from_array(samples, interpretation="rgb16").write_to_buffer(suffix)


def encode_tiff(samples, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, samples, photometric="rgb", **options)
    return stream.getvalue()


def decode_ppm(content):
    magic, comment, size, max_value, raster = content.split(b"\n", 4)
    assert (comment, max_value) == (b"# a comment", b"65535")
    samples = np.frombuffer(raster, ">u2") if magic == b"P6" else np.array(raster.split(), int)
    width, height = map(int, size.split())
    return samples.reshape(height, width, 3)


PPM_HEADER = b"\n# a comment\n9 6\n65535\n"


@pytest.mark.parametrize(
    ("source", "decode_samples"),
    [
        (encode_with_vips(SAMPLES_16_BIT, ".png"), imagecodecs.png_decode),
        (encode_with_vips(SAMPLES_16_BIT, ".png[interlace]"), imagecodecs.png_decode),
        (encode_tiff(SAMPLES_16_BIT, byteorder=">", compression="lzw"), imagecodecs.tiff_decode),
        (encode_tiff(SAMPLES_16_BIT, bigtiff=True, tile=(16, 16)), imagecodecs.tiff_decode),
        (bytes(imagecodecs.jpeg2k_encode(SAMPLES_16_BIT)), imagecodecs.jpeg2k_decode),
        (b"P6" + PPM_HEADER + SAMPLES_16_BIT.astype(">u2").tobytes(), decode_ppm),
        (b"P3" + PPM_HEADER + " ".join(map(str, SAMPLES_16_BIT.ravel())).encode(), decode_ppm),
    ],
    ids=["PNG", "interlaced PNG", "TIFF", "BigTIFF", "JPEG 2000", "PPM", "plain PPM"],
)
def test_all_16_bits_are_kept(source, decode_samples):
    baked = rewrite_image(source, 90, NO_CAST, bake=True).content
    assert np.array_equal(decode_samples(baked), np.rot90(SAMPLES_16_BIT))
    recolored = decode_samples(rewrite_image(source, 0, CAST, bake=False).content)
    image = torch.from_numpy(SAMPLES_16_BIT / 65535).permute(2, 0, 1)
    expected = fmc.ColorCast().correct(image, CAST).permute(1, 2, 0).numpy()
    assert np.abs(recolored / 65535 - expected).max() < 1e-4


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "jpeg"])
def test_baking_tiff_is_exact_and_reuses_the_space_of_the_old_pixels(compression):
    source = make_tiff(make_exif(), compression)
    output = rewrite_image(source, 90, NO_CAST, bake=True).content
    assert_rotated(output, source)
    assert read_tags(decode(output))[0x013B] == "Artist"
    assert compression == "jpeg" or len(output) < 1.2 * len(source)


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP", "MPO"])
@pytest.mark.parametrize("cast", [NO_CAST, (0.01, 0)])
def test_every_frame_is_rotated(file_format, cast):
    second_frame = IMAGE.copy()
    second_frame.paste("blue", (11, 5, 40, 22))  # stored as a partial frame
    options = {"append_images": [second_frame], "duration": [40, 120], "loop": 3, "lossless": True}
    source = encode(IMAGE, file_format, save_all=True, **options)
    original = decode(source)
    image = decode(rewrite_image(source, 90, cast, bake=True).content)
    assert image.n_frames == 2
    original.seek(1)
    image.seek(1)
    error = np.asarray(image.convert("RGB"), dtype=int) - np.rot90(original.convert("RGB"))
    is_exact = file_format != "MPO" and cast == NO_CAST
    assert np.abs(error).mean() <= (0 if is_exact else 7)
    assert file_format == "MPO" or (image.info["duration"], image.info["loop"]) == (120, 3)


def test_png_keeps_other_chunks_and_swaps_resolution():
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Title", "Café ☕")
    chunks.add(b"gAMA", (50_000).to_bytes(4))
    chunks.add(b"prVt", b"private", after_idat=True)
    exif = make_exif(6)
    chunks.add_text("Raw profile type exif", f"\nexif\n{len(exif):8}\n{exif.hex()}\n", zip=True)
    source = encode(IMAGE, "PNG", pnginfo=chunks, dpi=(300, 100)) + b"trailer"
    output = rotate_file(source, 180)
    assert_rotated(output, source, 180)
    image = decode(output)
    assert image.text["Title"] == "Café ☕"
    assert image.info["gamma"] == 0.5
    assert image.info["dpi"] == pytest.approx((100, 300), abs=0.1)
    assert image.private_chunks == [(b"prVt", b"private", True)]
    assert output.endswith(b"trailer")
    assert_tags_kept(image)


def test_jpeg2000_keeps_exif_and_comment():
    exif_box = make_box(b"uuid", b"JpgTiffExif->JP2" + make_exif()[6:])
    output = rotate_file(encode(IMAGE, "JPEG2000", comment="a comment") + exif_box)
    tags = Image.Exif()
    tags.load(output[find_box(output, b"uuid").payload_start + 16 :])
    assert (tags[0x013B], tags[0x011A]) == ("Artist", 150)
    assert decode(output).info["comment"] == b"a comment"


def test_gif_bmp_and_tga_keep_their_metadata():
    assert decode(rotate_file(encode(IMAGE, "GIF", comment=b"text"))).info["comment"] == b"text"
    bitmap = decode(rotate_file(encode(IMAGE, "BMP", dpi=(300, 100))))
    assert bitmap.info["dpi"] == pytest.approx((100, 300), abs=0.1)
    targa = encode(IMAGE, "TGA", id_section=b"name")
    extension = (495).to_bytes(2, "little") + b"Author".ljust(493, b"\0")
    targa = targa[:-26] + extension + struct.pack("<2I", len(targa) - 26, 0) + targa[-18:]
    output = rotate_file(targa)
    assert decode(output).info["id_section"] == b"name"
    assert output[int.from_bytes(output[-26:-22], "little") :].startswith(extension)


def test_baking_jpeg_keeps_comment_tables_and_resolution():
    source = encode(IMAGE, "JPEG", comment=b"hello", quality=60, dpi=(300, 100))
    image = decode(rewrite_image(source, 90, NO_CAST, bake=True).content)
    assert image.info["comment"] == b"hello"
    assert image.info["dpi"] == (100, 300)
    assert image.quantization == decode(source).quantization


def test_strips_are_recolored_as_one_image(monkeypatch):
    source = encode(IMAGE.point(lambda value: value * 0.8), "PNG")
    expected = rewrite_image(source, 0, CAST, bake=False)
    monkeypatch.setattr("fmc_utils.tools.fix.edit.STRIP_PIXEL_COUNT", 100)
    assert rewrite_image(source, 0, CAST, bake=False) == expected


def test_sidecar_follows_an_orientation_tag_without_moving_regions():
    sidecar = make_xmp(FACE, 'tiff:Orientation="6"')
    result = rewrite_image(make_tagged_file("JPEG", 6, ">"), 270, NO_CAST, bake=False)
    expected = make_xmp(FACE, 'tiff:Orientation="3"')
    assert update_companion(sidecar, ".XMP", result.reorientation) == expected
    assert update_companion(b"<plist/>", ".aae", result.reorientation) == b"<plist/>"


def test_sidecar_regions_follow_rotated_pixels():
    sidecar = make_xmp(
        '<mwg-rs:AppliedToDimensions stDim:w="96" stDim:h="64"/>'
        "<mwg-rs:Area><stArea:x>0.25</stArea:x><stArea:y>0.125</stArea:y></mwg-rs:Area>"
        '<rdf:li MPReg:Rectangle="0.1, 0.2, 0.3, 0.4"/>'
        '<Iptc4xmpExt:RegionBoundary Iptc4xmpExt:rbUnit="pixel" Iptc4xmpExt:rbX="10"'
        ' Iptc4xmpExt:rbY="20" Iptc4xmpExt:rbW="30" Iptc4xmpExt:rbH="40"/>'
    )
    reorientation = rewrite_image(encode(IMAGE, "PNG"), 90, NO_CAST, bake=False).reorientation
    output = update_companion(sidecar, ".xmp", reorientation)
    assert read_xmp_numbers(output, "stDim:w", "stDim:h") == [64, 96]
    assert read_xmp_numbers(output, "stArea:x", "stArea:y") == [0.125, 0.75]
    assert b'Rectangle="0.2, 0.6, 0.4, 0.3"' in output
    assert read_xmp_numbers(output, "rbX", "rbY", "rbW", "rbH") == [20, 56, 40, 30]
    with pytest.raises(UnsupportedEditError, match="not valid XML"):
        update_companion(sidecar[:-5], ".xmp", reorientation)


def test_live_photo_video_gets_the_same_rotation():
    def make_video(*matrix):
        a, b, c, d, x, y = (value * 2**16 for value in matrix)
        geometry = struct.pack(">9i2I", a, b, 0, c, d, 0, x, y, 2**30, 1920 << 16, 1080 << 16)
        return VIDEO + make_box(b"moov", make_box(b"trak", make_box(b"tkhd", bytes(40) + geometry)))

    def update(video, angle):
        result = rewrite_image(encode(IMAGE, "JPEG"), angle, NO_CAST, bake=False)
        return update_companion(video, ".MOV", result.reorientation)

    landscape = make_video(1, 0, 0, 1, 0, 0)
    portrait = make_video(0, 1, -1, 0, 1080, 0)  # as phones write a clockwise 90° rotation
    assert update(landscape, 270) == portrait
    assert update(portrait, 90) == landscape
    with pytest.raises(UnsupportedEditError, match="multiples of 90"):
        update(landscape, 45)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_load_preview_equals_the_downscaled_image(file_format):
    content = encode(IMAGE.resize((384, 256)), file_format, exif=make_exif(6))
    expected = torch.nn.functional.avg_pool2d(fmc.load_image(content), 4)
    assert (load_preview(content, 64) - expected).abs().mean() < 0.02
