"""Distinguish a JPEG that lacks only its end marker (EOI) from one that is truncated."""

import io
import re
from typing import IO

from fmc_utils.images.plugins import identify_image

END_MARKER = b"\xff\xd9"
START_OF_SCAN = 0xDA
START_OF_FRAME = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
PROGRESSIVE_FRAMES = {0xC2, 0xCA}
RESTART_MARKERS = [bytes([0xFF, code]) for code in range(0xD0, 0xD8)]
FILL_BYTES = [b"\x55", b"\xaa"]  # complementary, and neither starts a marker
COEFFICIENT_COUNT = 64
# Excludes stuffed bytes, fill bytes, and the markers that have no segment, such as restart markers.
MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")


def restore_end_marker(stream: IO[bytes]) -> bytes | None:
    """Append the end marker to a JPEG that has all of its image data but no such marker.

    Args:
        stream: A seekable stream that holds a JPEG. Its position changes.

    Returns:
        The repaired file, or None if the file has the marker or is truncated.
    """
    stream.seek(-len(END_MARKER), io.SEEK_END)
    if stream.read() == END_MARKER:
        return None
    stream.seek(0)
    content = stream.read()
    segments = _split_segments(content)
    if END_MARKER in segments:
        return None
    if _has_all_scans(segments) and _has_all_blocks(content):
        return content + END_MARKER
    return None


def _split_segments(content: bytes) -> list[bytes]:
    """Split a JPEG up to its end marker. A scan's segment includes its entropy-coded data."""
    segments: list[bytes] = []
    match = MARKER.search(content)
    while match:
        if match[0] == END_MARKER:
            return [*segments, END_MARKER]
        start = match.start()
        end = match.end() + int.from_bytes(content[start + 2 : start + 4])
        match = MARKER.search(content, end)
        if content[start + 1] == START_OF_SCAN:
            end = match.start() if match else len(content)
        segments.append(content[start:end])
    return segments


def _has_all_scans(segments: list[bytes]) -> bool:
    """Return whether the scan headers cover every coefficient of every component, to bit 0."""
    frame = next((segment for segment in segments if segment[1] in START_OF_FRAME), b"")
    missing = {component: set(range(COEFFICIENT_COUNT)) for component in frame[10::3]}
    for scan in (segment for segment in segments if segment[1] == START_OF_SCAN):
        header = scan[4 : 2 + int.from_bytes(scan[2:4])]
        if not missing or len(header) < 6:
            return False
        first_index, last_index, bit_positions = header[-3:]
        for component in missing.keys() & set(header[1:-3:2]):
            if frame[1] not in PROGRESSIVE_FRAMES:
                missing[component].clear()
            elif bit_positions & 0x0F == 0:
                missing[component] -= set(range(first_index, last_index + 1))
    return not any(missing.values())


def _has_all_blocks(content: bytes) -> bool:
    """Return whether the pixels are independent of any bytes appended to the last scan.

    libjpeg accepts a scan that ends early, with a warning that Pillow doesn't report. Such a scan
    consumes the appended bytes. They include restart markers, in case it ends just before one.
    """
    scan_data = content.removesuffix(b"\xff")
    try:
        expected = _decode_pixels(content + END_MARKER)
        for fill_byte in FILL_BYTES:
            padding = b"".join(fill_byte * 64 + marker for marker in RESTART_MARKERS)
            if _decode_pixels(scan_data + padding + END_MARKER) != expected:
                return False
    except OSError:
        return False
    return True


def _decode_pixels(content: bytes) -> bytes:
    return identify_image(io.BytesIO(content)).tobytes()
