"""The box structure that HEIC, AVIF, JPEG 2000 and video files share."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from fmc_utils.tools.fix.edit import UnsupportedEditError

type Buffer = bytes | bytearray


@dataclass(frozen=True)
class Box:
    """A box's four-character type, and its byte offsets in the file."""

    kind: bytes
    start: int
    payload_start: int
    end: int


def iterate_boxes(content: Buffer, parent: Box | None = None, skip: int = 0) -> Iterator[Box]:
    """Yield the boxes of a file or of `parent`, up to the first bytes that are not a box.

    Args:
        content: The whole file.
        parent: The enclosing box, or None for the top level.
        skip: The number of payload bytes before the first child.
    """
    position = parent.payload_start + skip if parent else 0
    end = parent.end if parent else len(content)
    while position + 8 <= end:
        size, kind = struct.unpack_from(">I4s", content, position)
        payload_start = position + 8
        if size == 1:  # a 64-bit size follows
            size = int.from_bytes(content[payload_start : payload_start + 8])
            payload_start += 8
        elif size == 0:  # the box extends to the end
            size = end - position
        if not payload_start <= position + size <= end:
            return
        yield Box(kind, position, payload_start, position + size)
        position += size


def find_box(content: Buffer, kind: bytes, parent: Box | None = None, skip: int = 0) -> Box:
    """Return the first box of type `kind` that `iterate_boxes` yields.

    Raises:
        UnsupportedEditError: If there is none.
    """
    for box in iterate_boxes(content, parent, skip):
        if box.kind == kind:
            return box
    raise UnsupportedEditError(f"It has no {kind.decode()!r} box.")


def make_box(kind: bytes, payload: Buffer) -> bytes:
    """Serialize a box."""
    return struct.pack(">I4s", len(payload) + 8, kind) + payload
