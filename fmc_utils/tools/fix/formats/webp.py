"""Edit WebP files: only the image data is encoded again, and other chunks are kept."""

import io
import struct
from collections.abc import Iterator

from fmc_utils.tools.fix.edit import LOSSY_QUALITY, EncodedFile, PixelEdit, UnsupportedEditError
from fmc_utils.tools.fix.formats import exif, xmp

HEADER_SIZE = 12
FRAME_HEADER_SIZE = 16
LOSSY_CHUNK = b"VP8 "
IMAGE_CHUNKS = (LOSSY_CHUNK, b"VP8L", b"ALPH", b"ANMF")
ALPHA_FLAG = 0x10
ANIMATION_FLAG = 0x02


def edit_pixels(content: bytes, edit: PixelEdit) -> EncodedFile:
    """Encode the edited frames, without loss unless the source is lossy.

    Returns:
        The edited file, and the parts that were dropped.

    Raises:
        UnsupportedEditError: If the file is lossy, and `edit.allow_lossy` is false.
    """
    end = 8 + int.from_bytes(content[4:8], "little")
    chunks = list(_iterate_chunks(content[HEADER_SIZE:end]))
    is_lossy = _has_lossy_data(chunks)
    if is_lossy and not edit.allow_lossy:
        raise UnsupportedEditError(
            "Rotating a lossy WebP compresses it again: use --bake for that."
        )
    frames, durations = edit.apply_to_frames(content)
    stream = io.BytesIO()
    frames[0].save(
        stream,
        "WEBP",
        append_images=frames[1:],
        duration=durations,
        lossless=not is_lossy,
        quality=LOSSY_QUALITY,
        exact=True,
    )
    encoded = list(_iterate_chunks(stream.getvalue()[HEADER_SIZE:]))
    if chunks[0][0] != b"VP8X" and len(chunks) == 1:
        return EncodedFile(stream.getvalue() + content[end:])

    encoded_flags = dict(encoded).get(b"VP8X", b"\0")[0]
    image_chunks = [chunk for chunk in encoded if chunk[0] in IMAGE_CHUNKS]
    output = []
    dropped = []
    for kind, payload in chunks:
        if kind in IMAGE_CHUNKS:
            output += image_chunks
            image_chunks = []
            continue
        if kind == b"VP8X":
            flags = payload[0] & ~ANIMATION_FLAG | encoded_flags & (ANIMATION_FLAG | ALPHA_FLAG)
            size = b"".join((side - 1).to_bytes(3, "little") for side in frames[0].size)
            payload = bytes([flags]) + payload[1:4] + size
        elif kind == b"ANIM" and not encoded_flags & ANIMATION_FLAG:  # all frames were equal
            continue
        elif kind == b"EXIF":
            block = exif.apply_edit(payload, edit)
            payload = block.content
            dropped += block.dropped
        elif kind == b"XMP ":
            payload = xmp.apply_transform(payload, edit.transform)
        output.append((kind, payload))
    body = b"WEBP" + b"".join(_make_chunk(kind, payload) for kind, payload in output)
    return EncodedFile(_make_chunk(b"RIFF", body) + content[end:], dropped)


def _iterate_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    position = 0
    while position + 8 <= len(data):
        kind, size = struct.unpack_from("<4sI", data, position)
        yield kind, data[position + 8 : position + 8 + size]
        position += 8 + size + size % 2


def _make_chunk(kind: bytes, payload: bytes) -> bytes:
    return struct.pack("<4sI", kind, len(payload)) + payload + bytes(len(payload) % 2)


def _has_lossy_data(chunks: list[tuple[bytes, bytes]]) -> bool:
    kinds = {kind for kind, _ in chunks}
    for kind, payload in chunks:
        if kind == b"ANMF":
            kinds.update(dict(_iterate_chunks(payload[FRAME_HEADER_SIZE:])))
    return LOSSY_CHUNK in kinds
