"""Edit BMP files, keeping their header, palette, bit masks and color profile."""

import struct

import numpy as np

from fmc_utils.images.files import open_image
from fmc_utils.tools.fix.edit import EncodedFile, PixelEdit, UnsupportedEditError

FILE_HEADER = struct.Struct("<2sI4sI")  # signature, file size, reserved, raster offset
# Header size, width, height, planes, bit depth, compression, raster size and two resolutions.
INFO_HEADER = struct.Struct("<I2i2H2I2i")
MIN_HEADER_SIZE = 40
VERSION_5_HEADER_SIZE = 124
PROFILE_OFFSET_FIELD = FILE_HEADER.size + 112
UNCOMPRESSED = 0
RUN_LENGTH_COMPRESSIONS = (1, 2)


def edit_pixels(content: bytes, edit: PixelEdit) -> EncodedFile:
    """Replace the raster. An inexact edit converts indexed and 16-bit pixels to 24 bits."""
    signature, _, reserved, raster_start = FILE_HEADER.unpack_from(content)
    fields = INFO_HEADER.unpack_from(content, FILE_HEADER.size)
    header_size, width, height, _, bit_depth, compression, raster_size, *resolution = fields
    if header_size < MIN_HEADER_SIZE:
        raise UnsupportedEditError("It has an OS/2 bitmap header.")
    row_step = 1 if height < 0 else -1  # a positive height means that the bottom row is first
    is_run_length = compression in RUN_LENGTH_COMPRESSIONS
    if is_run_length:
        compression = UNCOMPRESSED
        raster_size = raster_size or len(content) - raster_start
    else:
        raster_size = _get_row_size(width, bit_depth) * abs(height)

    dropped = []
    if not edit.is_exact and bit_depth < 24:
        with open_image(content) as image:
            pixels = edit.apply(np.asarray(image.convert("RGB")))[..., ::-1]
        dropped.append("palette" if bit_depth <= 8 else "16-bit pixel format")
        bit_depth = 24
        compression = UNCOMPRESSED
    elif is_run_length:
        pixels = edit.apply(_decode_indices(content, bit_depth))
    else:
        raster = np.frombuffer(content, np.uint8, raster_size, raster_start)
        pixels = _unpack_rows(raster.reshape(abs(height), -1)[::row_step], width, bit_depth)
        if bit_depth >= 24:
            channel_order = [2, 1, 0, 3][: bit_depth // 8]  # between BGR and RGB
            pixels = edit.apply(pixels[..., channel_order])[..., channel_order]
        else:
            pixels = edit.apply(pixels)
    new_raster = _pack_rows(pixels[::row_step], bit_depth)

    output = bytearray(content)
    output[raster_start : raster_start + raster_size] = new_raster
    FILE_HEADER.pack_into(output, 0, signature, len(output), reserved, raster_start)
    width, height = edit.transform.output_size
    if edit.transform.swaps_axes:
        resolution.reverse()
    layout = (header_size, width, -row_step * height, 1, bit_depth, compression, len(new_raster))
    INFO_HEADER.pack_into(output, FILE_HEADER.size, *layout, *resolution)
    if header_size >= VERSION_5_HEADER_SIZE:
        (profile_offset,) = struct.unpack_from("<I", content, PROFILE_OFFSET_FIELD)
        if FILE_HEADER.size + profile_offset > raster_start:
            profile_offset += len(new_raster) - raster_size
            struct.pack_into("<I", output, PROFILE_OFFSET_FIELD, profile_offset)
    return EncodedFile(bytes(output), dropped)


def _get_row_size(width: int, bit_depth: int) -> int:
    return (width * bit_depth + 31) // 32 * 4


def _decode_indices(content: bytes, bit_depth: int) -> np.ndarray:
    """Decode run-length data into the layout of `_unpack_rows`."""
    with open_image(content) as image:
        indices = np.asarray(image).astype(np.uint8)[..., None]
    return indices if bit_depth == 8 else np.unpackbits(indices, axis=2)[..., -bit_depth:]


def _unpack_rows(rows: np.ndarray, width: int, bit_depth: int) -> np.ndarray:
    """Return [H, W, N] with each pixel's N bytes, or below 8 bits its N bits."""
    if bit_depth < 8:
        return np.unpackbits(rows, axis=1, count=width * bit_depth).reshape(-1, width, bit_depth)
    return rows[:, : width * bit_depth // 8].reshape(len(rows), width, -1)


def _pack_rows(pixels: np.ndarray, bit_depth: int) -> bytes:
    rows = pixels.reshape(len(pixels), -1)
    if bit_depth < 8:
        rows = np.packbits(rows, axis=1)
    padding = _get_row_size(pixels.shape[1], bit_depth) - rows.shape[1]
    return np.pad(rows, ((0, 0), (0, padding))).tobytes()
