"""Keep a companion consistent with its images' new orientation, without loading a whole video."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from fmc_utils.tools.fix.edit import UnsupportedEditError
from fmc_utils.tools.fix.grouping import LIVE_VIDEO_SUFFIXES
from fmc_utils.tools.fix.rewrite import Reorientation, update_companion

CHUNK_BYTES = 2**20
MAX_METADATA_BYTES = 2**25  # for an XMP sidecar, or a video's `moov` box


@dataclass(frozen=True, slots=True)
class Patch:
    """A replacement of `length` bytes of a file, starting at `offset`, by `content`."""

    offset: int = 0
    length: int = 0
    content: bytes = b""


def create_patch(path: Path, reorientations: Sequence[Reorientation | None]) -> Patch:
    """Return the edit that makes the companion at `path` consistent with its images.

    Args:
        path: A sidecar or a video.
        reorientations: The change to each image that it describes, or None for an exact copy.

    Raises:
        UnsupportedEditError: The file can't be edited, or its images require different edits.
    """
    suffix = path.suffix.lower()
    if suffix == ".aae" or all(reorientation is None for reorientation in reorientations):
        return Patch()
    is_video = suffix in LIVE_VIDEO_SUFFIXES
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        offset, length = _find_movie_box(file, size) if is_video else (0, size)
        if length > MAX_METADATA_BYTES:
            raise UnsupportedEditError(f"Its metadata exceeds {MAX_METADATA_BYTES} bytes.")
        file.seek(offset)
        original = file.read(length)
    contents = {
        original if reorientation is None else update_companion(original, suffix, reorientation)
        for reorientation in reorientations
    }
    if len(contents) > 1:
        raise UnsupportedEditError("The images that share it have different new orientations.")
    content = contents.pop()
    if is_video and len(content) != length:
        raise UnsupportedEditError("The edit would move its media data.")
    return Patch(offset, length, content)


def read_patched_chunks(path: Path, patch: Patch, expected_sha256: str) -> Iterator[bytes]:
    """Yield the content of `path` with `patch` applied.

    Raises:
        OSError: The unpatched content doesn't have the digest `expected_sha256`.
    """
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(min(CHUNK_BYTES, patch.offset - file.tell())):
            digest.update(chunk)
            yield chunk
        digest.update(file.read(patch.length))
        yield patch.content
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
            yield chunk
    if digest.hexdigest() != expected_sha256:
        raise OSError(f"{path} changed while it was being copied.")


def _find_movie_box(file: BinaryIO, file_size: int) -> tuple[int, int]:
    """Return the offset and the length of the top-level `moov` box, which has the orientation."""
    offset = 0
    while offset + 8 <= file_size:
        file.seek(offset)
        header = file.read(16)
        length = int.from_bytes(header[:4])
        if length == 0:  # the box extends to the end of the file
            length = file_size - offset
        elif length == 1:  # a 64-bit length follows the type
            length = int.from_bytes(header[8:])
        if not 8 <= length <= file_size - offset:
            break
        if header[4:8] == b"moov":
            return offset, length
        offset += length
    raise UnsupportedEditError("It has no complete `moov` box.")
