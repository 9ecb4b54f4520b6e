"""Edit TGA files, keeping their identification field and extension area."""

import io
import struct

from fmc_utils.images.files import open_image
from fmc_utils.tools.fix.edit import EncodedFile, PixelEdit, UnsupportedEditError

FOOTER = struct.Struct("<2I18s")  # extension area offset, developer area offset, signature
SIGNATURE = b"TRUEVISION-XFILE.\0"
EXTENSION_SIZE = 495
# In the extension area: the pixel aspect ratio, and the offsets of three optional tables.
ASPECT_RATIO = slice(474, 478)
TABLE_OFFSETS = slice(482, 494)
BIT_DEPTH_OFFSET = 16


def edit_pixels(content: bytes, edit: PixelEdit) -> EncodedFile:
    """Encode the edited pixels without loss.

    Returns:
        The edited file, and the parts that were dropped.

    Raises:
        UnsupportedEditError: If part of the file would be dropped, and `edit.allow_lossy` is false.
    """
    stream = io.BytesIO()
    with open_image(content) as image:
        options = {
            key: image.info[key] for key in ("id_section", "orientation") if key in image.info
        }
        edited = edit.apply_to_image(image)
        edited.save(stream, "TGA", rle=image.info.get("compression") == "tga_rle", **options)
    encoded = stream.getvalue()
    dropped = []
    if encoded[BIT_DEPTH_OFFSET] != content[BIT_DEPTH_OFFSET]:
        dropped.append("palette" if image.mode == "P" else "16-bit pixel format")

    if content.endswith(SIGNATURE):
        extension_offset, developer_offset, _ = FOOTER.unpack(content[-FOOTER.size :])
        if developer_offset:
            dropped.append("developer area")
        if extension_offset:
            extension = bytearray(content[extension_offset : extension_offset + EXTENSION_SIZE])
            if any(extension[TABLE_OFFSETS]):
                extension[TABLE_OFFSETS] = bytes(len(extension[TABLE_OFFSETS]))
                dropped.append("thumbnail and lookup tables")
            if edit.transform.swaps_axes:
                ratio = extension[ASPECT_RATIO]
                extension[ASPECT_RATIO] = ratio[2:] + ratio[:2]
            body = encoded[: -FOOTER.size]
            encoded = body + extension + FOOTER.pack(len(body), 0, SIGNATURE)
    if dropped and not edit.allow_lossy:
        raise UnsupportedEditError(f"Rotating it drops its {dropped[0]}: use --bake for that.")
    return EncodedFile(encoded, dropped)
