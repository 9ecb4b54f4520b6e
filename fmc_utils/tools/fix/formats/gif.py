"""Edit GIF files: frames are encoded again, and extension blocks are kept."""

import io
import struct

import numpy as np
from PIL import Image

from fmc_utils.images.files import open_image
from fmc_utils.tools.fix.edit import EncodedFile, PixelEdit
from fmc_utils.tools.fix.formats import xmp

SCREEN = struct.Struct("<6s2H3B")  # signature, width, height, flags, background, aspect ratio
DESCRIPTOR = struct.Struct("<c4HB")  # separator, left, top, width, height, flags
IMAGE = b","
EXTENSION = b"!"
TRAILER = b";"
GRAPHIC_CONTROL = b"!\xf9"
XMP_EXTENSION = b"!\xff\x0bXMP DataXMP"
XMP_TRAILER_SIZE = 258
HAS_PALETTE = 0x80
INTERLACED = 0x40
GRAY_PALETTE = np.arange(256, dtype=np.uint8).repeat(3).tobytes()


def edit_pixels(content: bytes, edit: PixelEdit) -> EncodedFile:
    """Move each frame's palette indices, or for an inexact edit quantize the new colors."""
    header, blocks, trailer = _parse(content)
    blocks = [_edit_xmp(block, edit) for block in blocks]
    signature, _, _, flags, background, aspect_ratio = SCREEN.unpack_from(header)
    dropped = []
    if edit.is_exact:
        blocks = [_permute_frame(b, edit) if b.startswith(IMAGE) else b for b in blocks]
    else:
        frames, durations = edit.apply_to_frames(content)
        stream = io.BytesIO()
        disposal = 2 if frames[0].has_transparency_data else 0  # clear each frame before the next
        frames[0].save(
            stream,
            "GIF",
            append_images=frames[1:],
            duration=durations if len(frames) > 1 else durations[0],
            disposal=disposal,
        )
        header, frame_blocks, _ = _parse(stream.getvalue())
        _, _, _, flags, background, _ = SCREEN.unpack_from(header)
        signature = b"GIF89a"
        blocks = [b for b in blocks if not b.startswith((IMAGE, GRAPHIC_CONTROL))] + frame_blocks
        dropped.append("original palette")
    if aspect_ratio and edit.transform.swaps_axes:  # stored as 64 × ratio − 15
        aspect_ratio = min(255, max(1, round(64**2 / (aspect_ratio + 15)) - 15))
    screen = SCREEN.pack(signature, *edit.transform.output_size, flags, background, aspect_ratio)
    return EncodedFile(screen + header[SCREEN.size :] + b"".join(blocks) + trailer, dropped)


def _get_palette_size(flags: int) -> int:
    return 3 * 2 ** (flags % 8 + 1) if flags & HAS_PALETTE else 0


def _parse(content: bytes) -> tuple[bytes, list[bytes], bytes]:
    """Return the header with its palette, the image and extension blocks, and the rest."""
    header_size = SCREEN.size + _get_palette_size(SCREEN.unpack_from(content)[3])
    position = header_size
    blocks = []
    while position < len(content) and not content.startswith(TRAILER, position):
        start = position
        if content.startswith(IMAGE, start):
            flags = DESCRIPTOR.unpack_from(content, start)[-1]
            position += DESCRIPTOR.size + _get_palette_size(flags) + 1
        elif content.startswith(EXTENSION, start):
            position += 2
        else:  # decoders skip stray bytes
            position += 1
            continue
        while position < len(content) and content[position]:
            position += 1 + content[position]
        position += 1
        blocks.append(content[start:position])
    return content[:header_size], blocks, content[position:] or TRAILER


def _permute_frame(block: bytes, edit: PixelEdit) -> bytes:
    _, left, top, width, height, flags = DESCRIPTOR.unpack_from(block)
    data_start = DESCRIPTOR.size + _get_palette_size(flags)
    # Under a gray palette, a frame decodes to its indices.
    screen = SCREEN.pack(b"GIF89a", width, height, HAS_PALETTE | 7, 0, 0) + GRAY_PALETTE
    descriptor = DESCRIPTOR.pack(IMAGE, 0, 0, width, height, flags & INTERLACED)
    with open_image(screen + descriptor + block[data_start:] + TRAILER) as image:
        indices = edit.apply(np.asarray(image))
    stream = io.BytesIO()
    Image.fromarray(indices).save(stream, "GIF", optimize=False, interlace=False)
    data = _parse(stream.getvalue())[1][-1][DESCRIPTOR.size :]
    rectangle = edit.transform.map_rectangle(left, top, width, height)
    palette = block[DESCRIPTOR.size : data_start]
    return DESCRIPTOR.pack(IMAGE, *rectangle, flags & ~INTERLACED) + palette + data


def _edit_xmp(block: bytes, edit: PixelEdit) -> bytes:
    if not block.startswith(XMP_EXTENSION):
        return block
    packet = xmp.apply_transform(block[len(XMP_EXTENSION) : -XMP_TRAILER_SIZE], edit.transform)
    return XMP_EXTENSION + packet + block[-XMP_TRAILER_SIZE:]
