import struct
import tracemalloc

import pytest

import fmc_utils as fmc
from fmc_utils.tools.fix.prediction import Prediction, Predictor
from fmc_utils.tools.fix.rewrite import rewrite_image, update_companion

pytestmark = pytest.mark.usefixtures("predicted_paths")
XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    b'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description xmlns:tiff="http://ns.adobe.com/tiff/1.0/" tiff:Orientation="1"/>'
    b"</rdf:RDF></x:xmpmeta>"
)
ROTATED = b'tiff:Orientation="8"'


def create_box(box_type, payload):
    return struct.pack(">I4s", 8 + len(payload), box_type) + payload


def create_video(media_bytes=64):
    matrix = struct.pack(">9i", 1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)
    track_header = create_box(b"tkhd", bytes(40) + matrix + struct.pack(">II", 32 << 16, 24 << 16))
    media = create_box(b"mdia", create_box(b"hdlr", bytes(8) + b"vide" + bytes(13)))
    return (
        create_box(b"ftyp", b"qt  " + bytes(4))
        + create_box(b"mdat", bytes(media_bytes))
        + create_box(b"moov", create_box(b"trak", track_header + media))
        + create_box(b"free", b"end")
    )


@pytest.mark.parametrize("input_name", ["", "IMG_0001.JPG"], ids=["directory", "file"])
def test_companions_follow_their_image(
    source, output_directory, write_image, read_tree, input_name
):
    content = write_image(source / "IMG_0001.JPG").read_bytes()
    reorientation = rewrite_image(content, 90.0, (0.0, 0.0), False).reorientation
    companions = {
        "IMG_0001.XMP": XMP,
        "img_0001.jpg.xmp": XMP,
        "IMG_0001.aae": b"adjustments",
        "IMG_O0001.AAE": b"original adjustments",
        "IMG_0001.MOV": create_video(),
        "img_0001.mp4": create_video(),
    }
    for name, companion in companions.items():
        (source / name).write_bytes(companion)
    report = fmc.fix(source / input_name, output_directory)
    assert report[["file", "message"]].values.tolist() == [["IMG_0001.JPG", ""]]
    outputs = read_tree(output_directory)
    for name, companion in companions.items():
        assert outputs[name] == update_companion(companion, name[-4:], reorientation)
    assert ROTATED in outputs["IMG_0001.XMP"]
    assert outputs["IMG_0001.MOV"] != companions["IMG_0001.MOV"]

    fmc.fix(source / input_name, output_directory, bake=True)
    assert read_tree(output_directory).keys() == outputs.keys()
    assert read_tree(output_directory)["IMG_0001.MOV"] == outputs["IMG_0001.MOV"]


def test_sidecar_added_later_is_updated_without_a_new_prediction(
    source, output_directory, write_image, predicted_paths
):
    write_image(source / "a.jpg")
    fmc.fix(source, output_directory)
    (source / "a.xmp").write_bytes(XMP)
    fmc.fix(source, output_directory)
    assert ROTATED in (output_directory / "a.xmp").read_bytes()
    assert len(predicted_paths) == 1


def test_uneditable_companion_is_copied_and_named(source, output_directory, write_image):
    write_image(source / "a.jpg")
    (source / "a.mov").write_bytes(b"not a video")
    for _ in range(2):
        assert fmc.fix(source, output_directory).message[0].count("a.mov was copied unchanged") == 1
    assert (output_directory / "a.mov").read_bytes() == b"not a video"


@pytest.mark.parametrize("heic_angle", [90.0, 180.0, 0.0])
def test_shared_sidecar_is_updated_only_if_its_images_agree(
    source, output_directory, write_image, monkeypatch, heic_angle
):
    angles = {".jpg": 90.0, ".heic": heic_angle}
    monkeypatch.setattr(
        Predictor, "predict_correction", lambda self, path: Prediction(angles[path.suffix])
    )
    for suffix in angles:
        write_image(source / f"a{suffix}")
    (source / "a.xmp").write_bytes(XMP)
    (source / "a.jpg.xmp").write_bytes(XMP)
    report = fmc.fix(source, output_directory)
    assert ROTATED in (output_directory / "a.jpg.xmp").read_bytes()
    if heic_angle == 90:
        assert ROTATED in (output_directory / "a.xmp").read_bytes()
    else:
        assert (output_directory / "a.xmp").read_bytes() == XMP
        assert report.message.str.contains("a.xmp was copied unchanged").all()


def test_sidecar_of_a_raw_file_follows_only_a_metadata_edit(source, output_directory, write_image):
    write_image(source / "a.jpg")
    (source / "a.NEF").write_bytes(b"raw")
    (source / "a.xmp").write_bytes(XMP)
    fmc.fix(source, output_directory)
    assert ROTATED in (output_directory / "a.xmp").read_bytes()
    assert "RAW" in fmc.fix(source, output_directory, bake=True).message[0]
    assert (output_directory / "a.xmp").read_bytes() == XMP


def test_large_video_is_rotated_without_loading_it(source, output_directory, write_image):
    write_image(source / "a.jpg")
    fmc.fix(source, output_directory)  # imports are not part of the measurement
    video = create_video(media_bytes=2**26)
    (source / "a.mp4").write_bytes(video)
    tracemalloc.start()
    try:
        fmc.fix(source, output_directory)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**23
    copy = (output_directory / "a.mp4").read_bytes()
    assert len(copy) == len(video)
    assert copy[-200:] != video[-200:]
