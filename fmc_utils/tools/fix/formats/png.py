"""Edit PNG and APNG files: only the image data is encoded again, and other chunks are kept."""

import io
import struct
import zlib
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from fmc_utils.images.plugins import read_png_chunks
from fmc_utils.tools.fix.edit import EncodedFile, PixelEdit
from fmc_utils.tools.fix.formats import exif, xmp

SIGNATURE = b"\x89PNG\r\n\x1a\n"
HEADER = struct.Struct(">IIBB2xB")  # width, height, bit depth, color type, interlacing
FRAME_CONTROL = struct.Struct(">4I")  # width, height, left and top, after the sequence number
GRAY = 0
PALETTE = 3
DATA_CHUNKS = (b"IDAT", b"fdAT")
NUMBERED_CHUNKS = (b"fcTL", b"fdAT")  # which start with a sequence number
ANIMATION_CHUNKS = (b"acTL", b"fcTL", b"fdAT")
# Chunks that refer to the color type or to palette indices.
COLOR_TYPE_CHUNKS = {
    b"PLTE": "palette",
    b"tRNS": "",  # becomes an alpha channel, so nothing is lost
    b"hIST": "palette histogram",
    b"bKGD": "background color",
    b"sBIT": "significant bit counts",
}
TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
XMP_KEYWORD = b"XML:com.adobe.xmp"
# ImageMagick stores metadata as hexadecimal text under these keywords.
RAW_EXIF_KEYWORDS = (b"Raw profile type exif", b"Raw profile type APP1")
RAW_XMP_KEYWORD = b"Raw profile type xmp"


@dataclass(frozen=True)
class _Chunk:
    kind: bytes
    payload: bytes

    def to_bytes(self) -> bytes:
        body = self.kind + self.payload
        return len(self.payload).to_bytes(4) + body + zlib.crc32(body).to_bytes(4)


def edit_pixels(content: bytes, edit: PixelEdit) -> EncodedFile:
    """Encode the edited pixels without loss, at the same bit depth."""
    chunks, trailer = _parse(content)
    dropped: list[str] = []
    if edit.is_exact:
        chunks = _permute_frames(chunks, edit)
    else:
        chunks, dropped = _resample_frames(chunks, content, edit)
    output = []
    for chunk in chunks:
        if chunk.kind == b"iDOT":  # offsets into the old image data
            dropped.append("iDOT decoding hint")
            continue
        payload = _edit_metadata(chunk, edit)
        output.append(_Chunk(chunk.kind, payload.content))
        dropped += payload.dropped
    return EncodedFile(_serialize(output) + trailer, dropped)


def _parse(content: bytes) -> tuple[list[_Chunk], bytes]:
    """Return the chunks with each frame's data joined, and the bytes after the end chunk."""
    chunks: list[_Chunk] = []
    stream = io.BytesIO(content)
    for kind, chunk in read_png_chunks(stream):
        payload_start = 12 if kind in NUMBERED_CHUNKS else 8
        chunks.append(_Chunk(kind, chunk[payload_start:-4]))
        if kind == b"IEND":
            break
    joined = []
    for kind, group in groupby(chunks, key=lambda chunk: chunk.kind):
        if kind in DATA_CHUNKS:
            joined.append(_Chunk(kind, b"".join(chunk.payload for chunk in group)))
        else:
            joined.extend(group)
    return joined, stream.read()


def _serialize(chunks: list[_Chunk]) -> bytes:
    parts = [SIGNATURE]
    sequence_number = 0
    for chunk in chunks:
        payload = chunk.payload
        if chunk.kind in NUMBERED_CHUNKS:
            payload = sequence_number.to_bytes(4) + payload
            sequence_number += 1
        parts.append(_Chunk(chunk.kind, payload).to_bytes())
    return b"".join(parts)


def _transcode(png: bytes, edit: PixelEdit, bit_depth: int, *, interlace: bool) -> list[_Chunk]:
    """Edit a still PNG through libvips, which unlike Pillow keeps every bit depth."""
    import pyvips

    source = pyvips.Source.new_from_memory(png)  # libvips would cache a load from a buffer
    image = pyvips.Image.pngload_source(
        source, access="sequential", fail_on="error", unlimited=True
    )
    pixels = edit.apply(np.atleast_3d(image.numpy()).reshape(image.height, image.width, -1))
    if image.bands > 1:
        bit_depth = max(bit_depth, 8)
    if bit_depth < 8:  # libvips scales the samples to 8 bits, and expects only those levels
        step = 255 // (2**bit_depth - 1)
        pixels = ((pixels / step).round() * step).astype(np.uint8)
    result = pyvips.Image.new_from_array(pixels, interpretation=image.interpretation)
    encoded = result.pngsave_buffer(
        bitdepth=bit_depth, interlace=interlace, filter="all", keep="none"
    )
    return [chunk for chunk in _parse(encoded)[0] if chunk.kind in (b"IHDR", b"IDAT")]


def _permute_frames(chunks: list[_Chunk], edit: PixelEdit) -> list[_Chunk]:
    """Move each frame's stored samples, without interpreting them as colors."""
    width, height, bit_depth, color_type, interlacing = HEADER.unpack(chunks[0].payload)
    header = HEADER.pack(*edit.transform.output_size, bit_depth, color_type, interlacing)
    sample_type = GRAY if color_type == PALETTE else color_type
    output = [_Chunk(b"IHDR", header)]
    for chunk in chunks[1:]:
        payload = chunk.payload
        if chunk.kind == b"fcTL":
            width, height, left, top = FRAME_CONTROL.unpack_from(payload)
            rectangle = edit.transform.map_rectangle(left, top, width, height)
            geometry = FRAME_CONTROL.pack(*rectangle[2:], *rectangle[:2])
            payload = geometry + payload[FRAME_CONTROL.size :]
        elif chunk.kind in DATA_CHUNKS:
            frame_header = HEADER.pack(width, height, bit_depth, sample_type, interlacing)
            frame = [_Chunk(b"IHDR", frame_header), _Chunk(b"IDAT", payload), _Chunk(b"IEND", b"")]
            _, data = _transcode(_serialize(frame), edit, bit_depth, interlace=bool(interlacing))
            payload = data.payload
        output.append(_Chunk(chunk.kind, payload))
    return output


def _resample_frames(
    chunks: list[_Chunk], content: bytes, edit: PixelEdit
) -> tuple[list[_Chunk], list[str]]:
    """Edit the displayed colors. Return the new chunks, and the names of those dropped."""
    _, _, bit_depth, color_type, interlacing = HEADER.unpack(chunks[0].payload)
    animation = [chunk for chunk in chunks if chunk.kind == b"acTL"]
    if animation:
        frames, durations = edit.apply_to_frames(content)
        stream = io.BytesIO()
        loop_count = int.from_bytes(animation[0].payload[4:])
        frames[0].save(stream, "PNG", append_images=frames[1:], duration=durations, loop=loop_count)
        header, *image_chunks, _ = _parse(stream.getvalue())[0]
    else:
        header, *image_chunks = _transcode(content, edit, bit_depth, interlace=bool(interlacing))
    is_converted = HEADER.unpack(header.payload)[2:4] != (bit_depth, color_type)
    output = [header]
    dropped = []
    if HEADER.unpack(header.payload)[2] < bit_depth:
        dropped.append("the low 8 bits of each sample")
    for chunk in chunks[1:]:
        if chunk.kind == b"IDAT":
            output += image_chunks
        elif is_converted and chunk.kind in COLOR_TYPE_CHUNKS:
            dropped.append(COLOR_TYPE_CHUNKS[chunk.kind])
        elif chunk.kind not in ANIMATION_CHUNKS:
            output.append(chunk)
    return output, [name for name in dropped if name]


def _edit_metadata(chunk: _Chunk, edit: PixelEdit) -> EncodedFile:
    """Return the chunk's payload, consistent with the edited pixels."""
    payload = chunk.payload
    if chunk.kind == b"eXIf":
        return exif.apply_edit(payload, edit)
    if chunk.kind in TEXT_CHUNKS:
        return _edit_text(chunk, edit)
    if chunk.kind == b"pHYs" and edit.transform.swaps_axes:
        return EncodedFile(payload[4:8] + payload[:4] + payload[8:])
    if chunk.kind == b"sCAL" and edit.transform.swaps_axes:
        pixel_width, _, pixel_height = payload[1:].partition(b"\0")
        return EncodedFile(payload[:1] + pixel_height + b"\0" + pixel_width)
    return EncodedFile(payload)


def _edit_text(chunk: _Chunk, edit: PixelEdit) -> EncodedFile:
    keyword, _, source_text = chunk.payload.partition(b"\0")
    if keyword not in (XMP_KEYWORD, RAW_XMP_KEYWORD, *RAW_EXIF_KEYWORDS):
        return EncodedFile(chunk.payload)
    is_compressed = chunk.kind == b"zTXt" or (chunk.kind == b"iTXt" and source_text[0] == 1)
    if chunk.kind == b"zTXt":
        source_text = source_text[1:]
    elif chunk.kind == b"iTXt":  # after two flags, the language and the translated keyword
        source_text = source_text[2:].split(b"\0", 2)[2]
    header = chunk.payload[: len(chunk.payload) - len(source_text)]
    text = zlib.decompress(source_text) if is_compressed else source_text
    if keyword == XMP_KEYWORD:
        edited = EncodedFile(xmp.apply_transform(text, edit.transform))
    else:
        edited = _edit_raw_profile(keyword, text, edit)
    if edited.content == text:
        return EncodedFile(chunk.payload)
    body = zlib.compress(edited.content) if is_compressed else edited.content
    return EncodedFile(header + body, edited.dropped)


def _edit_raw_profile(keyword: bytes, text: bytes, edit: PixelEdit) -> EncodedFile:
    _, name, _, digits = text.split(b"\n", 3)
    source = bytes.fromhex(digits.replace(b"\n", b"").decode())
    if keyword == RAW_XMP_KEYWORD:
        edited = EncodedFile(xmp.apply_transform(source, edit.transform))
    else:
        edited = exif.apply_edit(source, edit)
    if edited.content == source:
        return EncodedFile(text)
    digits = edited.content.hex("\n", -36).encode()
    return EncodedFile(b"\n%s\n%8d\n%s\n" % (name, len(edited.content), digits), edited.dropped)
