"""Rotate a QuickTime or MP4 video through its track matrix, without decoding it."""

import struct

from fmc_utils.tools.fix.edit import UnsupportedEditError
from fmc_utils.tools.fix.formats.boxes import find_box, iterate_boxes

# The end of a track header: a 3 × 3 matrix, then the width and height, all in fixed point.
GEOMETRY = struct.Struct(">9i2I")
FIXED_POINT_ONE = 2**16


def rotate_video(content: bytes, angle: float) -> bytes:
    """Rotate every visual track by `angle`, in degrees counter-clockwise.

    Returns:
        The edited file, which has the same length.

    Raises:
        UnsupportedEditError: If `angle` is not a multiple of 90, or the file has no track table.
    """
    if angle % 90:
        raise UnsupportedEditError(f"A video rotates only by multiples of 90°, got {angle:g}°.")
    output = bytearray(content)
    for track in iterate_boxes(content, find_box(content, b"moov")):
        if track.kind != b"trak":
            continue
        offset = find_box(content, b"tkhd", track).end - GEOMETRY.size
        a, b, u, c, d, v, _, _, w, width, height = GEOMETRY.unpack_from(content, offset)
        if not (width and height):  # audio or metadata
            continue
        for _ in range(round(angle / 90) % 4):
            a, b = b, -a
            c, d = d, -c
        # Translate the rotated frame back to the origin.
        x = -(min(0, a * width) + min(0, c * height)) // FIXED_POINT_ONE
        y = -(min(0, b * width) + min(0, d * height)) // FIXED_POINT_ONE
        GEOMETRY.pack_into(output, offset, a, b, u, c, d, v, x, y, w, width, height)
    return bytes(output)
