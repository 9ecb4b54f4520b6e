"""Read and apply an image's orientation, whatever the state of its other metadata."""

import re
import struct
from contextlib import suppress

from PIL import ExifTags, Image

TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
ORIENTED_BY_DECODER = {"HEIF", "TIFF"}
BYTE_ORDERS = {b"II": "<", b"MM": ">"}
# The `struct` format of each numeric TIFF type. Two fields are a numerator and a denominator.
TYPE_FORMATS = {1: "B", 3: "H", 4: "I", 5: "II", 6: "b", 8: "h", 9: "i", 10: "ii", 11: "f", 12: "d"}
ENTRY_LENGTH = 12
XMP_ORIENTATION = re.compile(r"""tiff:Orientation(?:=["']|>)(\d)""")


def get_orientation(image: Image.Image) -> int:
    """Load an image's pixels, and return the orientation that remains to be applied to them.

    Args:
        image: Any PIL image.

    Returns:
        An EXIF orientation from 1 to 8. It is 1 if the metadata is absent or invalid, and for TIFF
        and HEIF, whose decoders apply the orientation.
    """
    image.load()  # a PNG's EXIF may follow its pixels
    if image.format in ORIENTED_BY_DECODER:
        return 1
    orientation = _read_exif_orientation(image)
    if orientation is None and image.format != "AVIF":  # whose `irot` Pillow reports as EXIF
        orientation = _read_xmp_orientation(image)
    return next((value for value in TRANSPOSITIONS if value == orientation), 1)


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Transpose an image's pixels, and leave its metadata as it is.

    Args:
        image: Any PIL image.
        orientation: An EXIF orientation from 1 to 8.

    Returns:
        A transposed copy, or `image` itself if `orientation` is 1.
    """
    return image if orientation == 1 else image.transpose(TRANSPOSITIONS[orientation])


def _read_exif_orientation(image: Image.Image) -> float | None:
    with suppress(KeyError, ValueError, TypeError, ZeroDivisionError, struct.error, Warning):
        if image._exif:  # already parsed by `getexif`, and possibly edited by the caller
            value = image._exif.get(ExifTags.Base.Orientation, 1)
            return value[0] if isinstance(value, bytes) else value
        if "exif" in image.info:
            return _parse_orientation(image.info["exif"])
        hexadecimal_lines = image.info["Raw profile type exif"].split("\n")[3:]
        return _parse_orientation(bytes.fromhex("".join(hexadecimal_lines)))
    return None


def _parse_orientation(exif: bytes) -> float | None:
    """Parse only the Orientation entry. Pillow discards a whole directory if it is truncated."""
    tiff = re.sub(rb"^(Exif\x00\x00)+", b"", exif)
    byte_order = BYTE_ORDERS[tiff[:2]]
    (directory_offset,) = struct.unpack_from(f"{byte_order}I", tiff, 4)
    (entry_count,) = struct.unpack_from(f"{byte_order}H", tiff, directory_offset)
    for index in range(entry_count):
        entry_offset = directory_offset + 2 + index * ENTRY_LENGTH
        tag, tag_type, count, pointer = struct.unpack_from(f"{byte_order}HHII", tiff, entry_offset)
        if tag == ExifTags.Base.Orientation:
            value_format = byte_order + TYPE_FORMATS[tag_type]
            is_inline = count * struct.calcsize(value_format) <= 4
            value_offset = entry_offset + 8 if is_inline else pointer
            fields = struct.unpack_from(value_format, tiff, value_offset)
            return fields[0] / fields[1] if len(fields) == 2 else fields[0]
    return None


def _read_xmp_orientation(image: Image.Image) -> int | None:
    xmp = image.info.get("XML:com.adobe.xmp") or image.info.get("xmp", "")
    match = XMP_ORIENTATION.search(xmp.decode("latin-1") if isinstance(xmp, bytes) else str(xmp))
    return int(match[1]) if match else None
