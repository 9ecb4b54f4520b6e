"""Convert to sRGB from the color spaces of ITU-T H.273: `nclx` in HEIF and AVIF, `cICP` in PNG."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pillow_heif
from PIL import Image, ImageFile

from fmc_utils.images.plugins import read_png_chunks

type Chromaticity = tuple[float, float]

D65 = (0.3127, 0.3290)
ILLUMINANT_C = (0.310, 0.316)
# CIE xy of red, green, blue and white, by code. Other codes, such as BT.709's, mean sRGB.
PRIMARIES: dict[int, tuple[Chromaticity, ...]] = {
    4: ((0.67, 0.33), (0.21, 0.71), (0.14, 0.08), ILLUMINANT_C),  # BT.470 M
    5: ((0.64, 0.33), (0.29, 0.60), (0.15, 0.06), D65),  # BT.601, 625 lines
    6: ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070), D65),  # BT.601, 525 lines
    7: ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070), D65),  # SMPTE 240
    8: ((0.681, 0.319), (0.243, 0.692), (0.145, 0.049), ILLUMINANT_C),  # generic film
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046), D65),  # BT.2020
    10: ((1, 0), (0, 1), (0, 0), (1 / 3, 1 / 3)),  # CIE XYZ
    11: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060), (0.314, 0.351)),  # DCI-P3
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060), D65),  # Display P3
    22: ((0.630, 0.340), (0.295, 0.605), (0.155, 0.077), D65),  # EBU 3213
}
SRGB_PRIMARIES = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06), D65)
BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
BT2020_LUMINANCE_WEIGHTS = np.array([0.2627, 0.6780, 0.0593], np.float32)

PQ = 16
HLG = 18
REFERENCE_WHITE_NITS = 203  # BT.2408
HLG_PEAK_NITS = 1000
HLG_SYSTEM_GAMMA = 1.2
TONE_MAP_KNEE = 0.5  # relative to reference white; darker HDR colors keep their luminance
PIXELS_PER_BLOCK = 1 << 18  # bounds the memory of intermediate arrays
INFO_KEY = "cicp"


class ColorSpace(NamedTuple):
    """H.273 codes, and whether the decoded RGB samples span their full range."""

    primaries: int
    transfer: int
    full_range: bool = True


def get_color_space(image: Image.Image) -> ColorSpace | None:
    """Return the H.273 color space that applies to an image's samples.

    Pillow doesn't report it for PNG and AVIF, so it is read from the image's file, and cached in
    `image.info`, where it outlives the file and passes to copies.

    Args:
        image: Any PIL image. If it was opened from a stream, it must not be loaded yet.

    Returns:
        The color space, or None if none is declared or an ICC profile takes precedence.
    """
    if INFO_KEY in image.info:
        return image.info[INFO_KEY]
    color_space = _parse_heif_info(image.info)
    if isinstance(image, ImageFile.ImageFile) and image.format in HEADER_READERS:
        read_header = HEADER_READERS[image.format]
        with suppress(OSError, ValueError, SyntaxError, RuntimeError, EOFError):
            if image.fp is not None and not image.fp.closed:
                offset = image.fp.tell()
                try:
                    color_space = read_header(image.fp)
                finally:
                    image.fp.seek(offset)
            elif isinstance(image.filename, str) and image.filename:
                with Path(image.filename).open("rb") as stream:
                    color_space = read_header(stream)
        if color_space:
            image.info[INFO_KEY] = color_space
    return color_space


def convert_to_srgb(pixels: np.ndarray, color_space: ColorSpace) -> np.ndarray:
    """Convert pixels to sRGB. Colors outside its gamut are clipped, and HDR is tone-mapped.

    Args:
        pixels: [H, W, 3], uint8, or float in [0, 1].
        color_space: The color space of `pixels`.

    Returns:
        An array of the same shape and dtype: `pixels` itself if it is sRGB already.
    """
    primaries, transfer, full_range = color_space
    if full_range and primaries not in PRIMARIES and transfer not in TRANSFER_DECODERS:
        return pixels
    decode = TRANSFER_DECODERS.get(transfer, _decode_srgb)
    source_to_xyz = _compute_xyz_matrix(PRIMARIES.get(primaries, SRGB_PRIMARIES))
    matrix = np.linalg.solve(_compute_xyz_matrix(SRGB_PRIMARIES), source_to_xyz).astype(np.float32)
    max_value = 255 if pixels.dtype == np.uint8 else 1
    samples = pixels.reshape(-1, 3)
    result = np.empty_like(samples)
    for start in range(0, len(samples), PIXELS_PER_BLOCK):
        block = slice(start, start + PIXELS_PER_BLOCK)
        signal = samples[block].astype(np.float32) / max_value
        if not full_range:
            signal = ((signal * 255 - 16) / 219).clip(0, 1)
        linear = decode(signal) @ matrix.T
        if transfer in (PQ, HLG):
            linear = _compress_highlights(linear)
        encoded = _encode_srgb(linear.clip(0, 1)) * max_value
        result[block] = encoded.round() if pixels.dtype == np.uint8 else encoded
    return result.reshape(pixels.shape)


def _parse_heif_info(info: dict) -> ColorSpace | None:
    """Ignore the profile's range flag, which the decoder has applied along with the YUV matrix."""
    profile = info.get("nclx_profile")
    if not profile or info.get("icc_profile"):
        return None
    return ColorSpace(profile["color_primaries"], profile["transfer_characteristics"])


def _read_avif_color_space(stream: IO[bytes]) -> ColorSpace | None:
    stream.seek(0)
    return _parse_heif_info(pillow_heif.open_heif(stream.read()).info)  # needs no AV1 decoder


def _read_png_color_space(stream: IO[bytes]) -> ColorSpace | None:
    for chunk_type, chunk in read_png_chunks(stream):
        if chunk_type == b"IDAT":
            break
        if chunk_type == b"cICP":
            primaries, transfer, _, full_range = chunk[8:-4]
            return ColorSpace(primaries, transfer, bool(full_range))
    return None


def _compute_xyz_matrix(chromaticities: tuple[Chromaticity, ...]) -> np.ndarray:
    """Compute the matrix from linear RGB to XYZ, with the white point adapted to D65."""
    xyz = np.array([(x, y, 1 - x - y) for x, y in (*chromaticities, D65)])
    primaries = xyz[:3].T
    white, d65 = xyz[3:] / xyz[3:, 1:2]
    cone_gains = (BRADFORD @ d65) / (BRADFORD @ white)
    adaptation = np.linalg.solve(BRADFORD, cone_gains[:, None] * BRADFORD)
    return adaptation @ (primaries * np.linalg.solve(primaries, white))


def _decode_srgb(signal: np.ndarray) -> np.ndarray:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _encode_srgb(linear: np.ndarray) -> np.ndarray:
    return np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    """Apply BT.2100's PQ EOTF. Reference white becomes 1."""
    power = signal ** (1 / 78.84375)
    ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
    return ratio ** (1 / 0.1593017578125) * (10_000 / REFERENCE_WHITE_NITS)


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    """Apply BT.2100's HLG EOTF. Reference white becomes 1."""
    upper_branch = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene_light = np.where(signal <= 0.5, signal**2 / 3, upper_branch)
    luminance = scene_light @ BT2020_LUMINANCE_WEIGHTS
    display_light = scene_light * luminance[:, None] ** (HLG_SYSTEM_GAMMA - 1)
    return display_light * (HLG_PEAK_NITS / REFERENCE_WHITE_NITS)


def _compress_highlights(linear: np.ndarray) -> np.ndarray:
    """Map [knee, infinity) to [knee, 1) by Reinhard's curve on the largest channel, keeping hue."""
    peak = linear.max(axis=1, keepdims=True).clip(TONE_MAP_KNEE)
    excess = peak - TONE_MAP_KNEE
    headroom = 1 - TONE_MAP_KNEE
    compressed = TONE_MAP_KNEE + headroom * excess / (headroom + excess)
    return linear * (compressed / peak)


HEADER_READERS = {"AVIF": _read_avif_color_space, "PNG": _read_png_color_space}
# From signal to linear light, by code. Other codes use sRGB's curve: these include the camera
# curves of BT.601, BT.709 and BT.2020, which don't define how to display the signal.
TRANSFER_DECODERS: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    4: lambda signal: signal**2.2,
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    9: lambda signal: np.where(signal > 0, 10 ** (2 * (signal - 1)), 0),
    10: lambda signal: np.where(signal > 0, 10 ** (2.5 * (signal - 1)), 0),
    PQ: _decode_pq,
    17: lambda signal: signal**2.6 * (52.37 / 48),  # SMPTE 428
    HLG: _decode_hlg,
}
