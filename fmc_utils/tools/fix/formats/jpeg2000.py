"""Edit JPEG 2000 files: only the codestream is encoded again, and other boxes are kept."""

import struct
from uuid import UUID

from fmc_utils.tools.fix.edit import EncodedFile, PixelEdit, UnsupportedEditError
from fmc_utils.tools.fix.formats import exif, xmp
from fmc_utils.tools.fix.formats.boxes import Box, iterate_boxes, make_box

CODESTREAM_SIGNATURE = b"\xff\x4f\xff\x51"
SIZE_SEGMENT = 0xFF51
CODING_STYLE_SEGMENT = 0xFF52
COMMENT_SEGMENT = 0xFF64
START_OF_TILE = 0xFF90
REVERSIBLE_WAVELET = 1
# A reversible codestream can still be cut to a target rate. It then grows by more than this
# factor, and these bytes, when its pixels are encoded without loss.
MAX_LOSSLESS_GROWTH = 1.25
HEADER_ALLOWANCE = 256
EXIF_UUIDS = (b"JpgTiffExif->JP2", UUID("0537cdab-9d0c-4431-a72a-fa561f2a113e").bytes)
XMP_UUID = UUID("be7acfcb-97a9-42e8-9c71-999491e3afac").bytes
GEOTIFF_UUID = UUID("b14bf8bd-083d-4b43-a5ae-8cd7d5a6ce03").bytes
LOSSY_MESSAGE = "Rotating a lossy JPEG 2000 file compresses it again: use --bake for that."


def edit_pixels(content: bytes, edit: PixelEdit) -> EncodedFile:
    """Encode the edited pixels without loss, at the same bit depth.

    Returns:
        The edited file, and the parts that were dropped.

    Raises:
        UnsupportedEditError: If the file is lossy, and `edit.allow_lossy` is false.
    """
    if content.startswith(CODESTREAM_SIGNATURE):
        return EncodedFile(_edit_codestream(content, edit))
    boxes = list(iterate_boxes(content))
    if sum(box.kind == b"jp2c" for box in boxes) != 1:
        raise UnsupportedEditError("It doesn't have exactly one codestream.")
    output = []
    dropped = []
    for box in boxes:
        payload = content[box.payload_start : box.end]
        if box.kind == b"jp2c":
            payload = _edit_codestream(payload, edit)
        elif box.kind == b"jp2h":
            payload = _edit_header(content, box, edit)
        elif box.kind == b"uuid" and payload.startswith(EXIF_UUIDS):
            block = exif.apply_edit(payload[16:], edit)
            payload = payload[:16] + block.content
            dropped += block.dropped
        elif box.kind == b"uuid" and payload.startswith(XMP_UUID):
            payload = XMP_UUID + xmp.apply_transform(payload[16:], edit.transform)
        elif box.kind == b"uuid" and payload.startswith(GEOTIFF_UUID):
            raise UnsupportedEditError("Its pixels are georeferenced.")
        output.append(make_box(box.kind, payload))
    return EncodedFile(b"".join(output) + content[boxes[-1].end :], dropped)


def _edit_header(content: bytes, header: Box, edit: PixelEdit) -> bytes:
    output = []
    for box in iterate_boxes(content, header):
        payload = content[box.payload_start : box.end]
        is_rgb_or_gray = not (
            box.kind == b"pclr" or (box.kind == b"colr" and payload[3:] == (18).to_bytes(4))
        )
        if not (is_rgb_or_gray or edit.is_exact):
            raise UnsupportedEditError("Its samples are palette indices or YCbCr.")
        if box.kind == b"ihdr":
            width, height = edit.transform.output_size
            payload = struct.pack(">2I", height, width) + payload[8:]
        elif box.kind == b"res ":
            payload = _edit_header(content, box, edit)
        elif box.kind in (b"resc", b"resd") and edit.transform.swaps_axes:
            # A vertical and a horizontal fraction, then the exponent of each.
            payload = payload[4:8] + payload[:4] + payload[9:10] + payload[8:9]
        output.append(make_box(box.kind, payload))
    return b"".join(output)


def _read_main_header(codestream: bytes) -> list[tuple[int, bytes]]:
    """Return the marker and the whole content of each segment before the first tile."""
    segments: list[tuple[int, bytes]] = []
    position = 2
    while True:
        marker, size = struct.unpack_from(">2H", codestream, position)
        if marker == START_OF_TILE:
            return segments
        segments.append((marker, codestream[position : position + 2 + size]))
        position += 2 + size


def _edit_codestream(codestream: bytes, edit: PixelEdit) -> bytes:
    import imagecodecs

    segments = _read_main_header(codestream)
    coding_style = dict(segments)[CODING_STYLE_SEGMENT]
    if coding_style[13] != REVERSIBLE_WAVELET and not edit.allow_lossy:
        raise UnsupportedEditError(LOSSY_MESSAGE)
    # Each component's bit depth less one, and its horizontal and vertical subsampling.
    components = set(struct.iter_unpack("3B", dict(segments)[SIZE_SEGMENT][40:]))
    depth_field, *subsampling = components.pop()
    if components or subsampling != [1, 1]:
        raise UnsupportedEditError("Its components differ in bit depth or resolution.")
    bit_depth = depth_field % 128 + 1
    pixels = edit.apply(imagecodecs.jpeg2k_decode(codestream), 2**bit_depth - 1)
    encoded = bytes(
        imagecodecs.jpeg2k_encode(
            pixels,
            codecformat="j2k",
            bitspersample=bit_depth,
            planar=False,
            mct=coding_style[8] > 0,
        )
    )
    max_size = MAX_LOSSLESS_GROWTH * len(codestream) + HEADER_ALLOWANCE
    if len(encoded) > max_size and not edit.allow_lossy:
        raise UnsupportedEditError(LOSSY_MESSAGE)
    encoded_segments = _read_main_header(encoded)
    tiles = encoded[2 + sum(len(segment) for _, segment in encoded_segments) :]
    header = [segment for marker, segment in encoded_segments if marker != COMMENT_SEGMENT]
    comments = [segment for marker, segment in segments if marker == COMMENT_SEGMENT]
    return encoded[:2] + b"".join(header + comments) + tiles
