"""Edit JPEG and MPO files, keeping their segments, embedded images and trailing data."""

import io
import re
import struct
from dataclasses import dataclass, replace

from PIL import JpegImagePlugin

from fmc_utils.images.files import open_image
from fmc_utils.tools.fix.edit import NO_CAST, EncodedFile, PixelEdit, UnsupportedEditError
from fmc_utils.tools.fix.formats import exif, xmp
from fmc_utils.tools.fix.formats.ifd import TiffStructure

START_OF_IMAGE = b"\xff\xd8"
END_OF_IMAGE = 0xD9
START_OF_SCAN = 0xDA
APP0 = 0xE0
APP1 = 0xE1
APP2 = 0xE2
APP14 = 0xEE  # Adobe's color transform, which describes the compressed data
COMMENT = 0xFE
METADATA_MARKERS = {*range(APP0, APP0 + 16), COMMENT} - {APP14}
SUBSAMPLING_444 = 0  # as Pillow numbers them
SUBSAMPLING_422 = 1
MAX_PAYLOAD_SIZE = 2**16 - 3
# Skips stuffed zeros, restart markers and fill bytes.
MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")

JFIF_PREFIX = b"JFIF\0"
XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
EXTENDED_XMP_PREFIX = b"http://ns.adobe.com/xmp/extension/\0"
MPF_PREFIX = b"MPF\0"
MPF_ENTRIES_TAG = 0xB002
MPF_PHOTO_CLASSES = (1, 2)  # previews, and the frames of a stereo pair or panorama
# Properties of the depth map and the unblurred original that extended XMP may hold.
DEPTH_NAMESPACES = (
    "http://ns.google.com/photos/1.0/depthmap/",
    "http://ns.google.com/photos/1.0/image/",
    "http://ns.adobe.com/xmp/note/",
)


@dataclass
class _Segment:
    marker: int
    payload: bytes
    padding: bytes = b""  # stray bytes before the marker

    def matches(self, marker: int, prefix: bytes) -> bool:
        return self.marker == marker and self.payload.startswith(prefix)

    def to_bytes(self) -> bytes:
        if len(self.payload) > MAX_PAYLOAD_SIZE:
            raise UnsupportedEditError("Its metadata would exceed the size of a JPEG segment.")
        header = struct.pack(">BBH", 0xFF, self.marker, len(self.payload) + 2)
        return self.padding + header + self.payload


@dataclass
class _Stream:
    """One image of the file: its header segments, its scans, and the data that follows it."""

    segments: list[_Segment]
    scans: bytes
    source_range: range
    trailer: bytes = b""
    is_photo: bool = True  # as opposed to a gain map or a depth map

    def find(self, marker: int, prefix: bytes) -> list[_Segment]:
        return [segment for segment in self.segments if segment.matches(marker, prefix)]

    def to_bytes(self) -> bytes:
        return START_OF_IMAGE + b"".join(map(_Segment.to_bytes, self.segments)) + self.scans


def set_orientation(content: bytes, orientation: int) -> bytes:
    """Set the EXIF and XMP orientation. The compressed pixels are not touched."""
    streams = _parse_file(content)
    primary = streams[0]
    if not primary.find(APP1, exif.PREFIX):
        index = 1 if primary.segments[0].marker == APP0 else 0  # JFIF must stay first
        primary.segments.insert(index, _Segment(APP1, exif.PREFIX + exif.EMPTY_BLOCK))
    for stream in streams:
        for segment in stream.find(APP1, exif.PREFIX)[:1]:  # any others are continuations
            block = segment.payload.removeprefix(exif.PREFIX)
            block = exif.set_orientation(block, orientation, add_missing=stream is primary)
            segment.payload = exif.PREFIX + block
        for segment in stream.find(APP1, XMP_PREFIX):
            segment.payload = xmp.set_orientation(segment.payload, orientation)
    return _join_streams(streams, content)


def edit_pixels(content: bytes, edit: PixelEdit) -> EncodedFile:
    """Compress each image of the file again, with its own quantization tables."""
    streams = _parse_file(content)
    primary = streams[0]
    dropped = _drop_depth_map(primary)
    for stream in streams:
        dropped += _edit_stream(stream, edit if stream.is_photo else replace(edit, cast=NO_CAST))
    lengths = [(len(stream.source_range), len(stream.to_bytes())) for stream in streams[1:]]
    for segment in primary.find(APP1, XMP_PREFIX):
        packet = segment.payload.removeprefix(XMP_PREFIX)
        segment.payload = XMP_PREFIX + xmp.update_item_lengths(packet, lengths)
    return EncodedFile(_join_streams(streams, content), dropped)


def _parse_stream(content: bytes, start: int) -> _Stream:
    segments = []
    position = start + len(START_OF_IMAGE)
    scans_start = None
    end = len(content)  # for a file without its end marker
    while match := MARKER.search(content, position):
        marker = match[1][0]
        if marker == END_OF_IMAGE:
            end = match.end()
            break
        segment_end = match.end() + int.from_bytes(content[match.end() : match.end() + 2])
        if scans_start is None and marker == START_OF_SCAN:
            scans_start = position
        if scans_start is None:
            payload = content[match.end() + 2 : segment_end]
            segments.append(_Segment(marker, payload, content[position : match.start()]))
        position = segment_end
    if scans_start is None:
        raise UnsupportedEditError(f"The JPEG image at byte {start} is truncated.")
    return _Stream(segments, content[scans_start:end], range(start, end))


def _parse_file(content: bytes) -> list[_Stream]:
    """Return the primary image, then those that its MPF index or container directory lists."""
    primary = _parse_stream(content, 0)
    image_classes = {}
    index = _MultiPictureIndex.read(primary)
    if index:
        image_classes = {start: attributes >> 16 & 0xFF for attributes, start in index.images}
    has_directory = any(xmp.CONTAINER_ITEM.encode() in s.payload for s in primary.segments)
    streams = [primary]
    while True:
        end = streams[-1].source_range.stop
        starts = [start for start in image_classes if start >= end]
        if has_directory:
            starts.append(end)
        # An editor may have dropped the images, and left the index.
        starts = [start for start in starts if content.startswith(START_OF_IMAGE, start)]
        next_start = min(starts, default=len(content))
        streams[-1].trailer = content[end:next_start]
        if not starts:
            return streams
        streams.append(_parse_stream(content, next_start))
        streams[-1].is_photo = image_classes.get(next_start) in MPF_PHOTO_CLASSES


@dataclass
class _MultiPictureIndex:
    """The MPF segment's table of 16-byte entries: attributes, size, offset and dependencies."""

    segment: _Segment
    structure: TiffStructure
    entry_offsets: range
    origin: int  # the file offset that the entries' offsets are relative to

    @classmethod
    def read(cls, primary: _Stream) -> _MultiPictureIndex | None:
        position = len(START_OF_IMAGE)
        for segment in primary.segments:
            position += len(segment.to_bytes())
            if segment.matches(APP2, MPF_PREFIX):
                structure = TiffStructure(segment.payload.removeprefix(MPF_PREFIX))
                entry = structure.read_first_directory().entries.get(MPF_ENTRIES_TAG)
                table = structure.locate_value(entry) if entry else None
                if table:
                    origin = position - len(structure.content)
                    return cls(segment, structure, range(table.start, table.stop, 16), origin)
        return None

    @property
    def images(self) -> list[tuple[int, int]]:
        """The attributes and file offset of each image."""
        layout = self.structure.byte_order + "I4xI"
        rows = [struct.unpack_from(layout, self.structure.content, o) for o in self.entry_offsets]
        return [(attributes, self.origin + offset if offset else 0) for attributes, offset in rows]

    def relocate(self, entry_index: int, size_change: int, start: int) -> None:
        layout = self.structure.byte_order + "II"
        field_offset = self.entry_offsets[entry_index] + 4
        size, _ = struct.unpack_from(layout, self.structure.content, field_offset)
        size = max(0, size + size_change)
        offset = start - self.origin if start else 0
        self.structure.overwrite(field_offset, struct.pack(layout, size, offset))
        self.segment.payload = MPF_PREFIX + self.structure.content


def _join_streams(streams: list[_Stream], source: bytes) -> bytes:
    """Serialize the images, and point the MPF index of `source` at their new locations."""
    index = _MultiPictureIndex.read(streams[0])
    source_index = _MultiPictureIndex.read(_parse_stream(source, 0)) if index else None
    if index and source_index:
        source_starts = [start for _, start in source_index.images]
        position = 0
        for stream in streams:
            size = len(stream.to_bytes())
            if stream.source_range.start in source_starts:
                entry_index = source_starts.index(stream.source_range.start)
                index.relocate(entry_index, size - len(stream.source_range), position)
            position += size + len(stream.trailer)
    return b"".join(stream.to_bytes() + stream.trailer for stream in streams)


def _drop_depth_map(stream: _Stream) -> list[str]:
    """Remove a depth map that is stored as text in extended XMP, and return its name."""
    extension = stream.find(APP1, EXTENDED_XMP_PREFIX)
    if not any(b"GDepth:" in segment.payload for segment in extension):
        return []
    stream.segments = [segment for segment in stream.segments if segment not in extension]
    for segment in stream.find(APP1, XMP_PREFIX):
        packet = segment.payload.removeprefix(XMP_PREFIX)
        segment.payload = XMP_PREFIX + xmp.remove_namespaces(packet, DEPTH_NAMESPACES)
    return ["extended XMP with the depth map"]


def _edit_stream(stream: _Stream, edit: PixelEdit) -> list[str]:
    """Replace the compressed pixels, update the metadata, and return what was dropped."""
    metadata = [segment for segment in stream.segments if segment.marker in METADATA_MARKERS]
    # Without its MPF index, each image decodes as a plain JPEG.
    plain_segments = [s for s in stream.segments if not s.matches(APP2, MPF_PREFIX)]
    output = io.BytesIO()
    with open_image(replace(stream, segments=plain_segments).to_bytes()) as image:
        assert isinstance(image, JpegImagePlugin.JpegImageFile)
        subsampling = JpegImagePlugin.get_sampling(image)
        if subsampling == SUBSAMPLING_422 and edit.transform.swaps_axes:
            subsampling = SUBSAMPLING_444  # or the other axis would lose half its chroma too
        edit.apply_to_image(image).save(
            output,
            "JPEG",
            qtables=image.quantization,
            subsampling=subsampling,
            progressive="progressive" in image.info,
        )
    encoded = _parse_stream(output.getvalue(), 0)
    stream.segments = metadata + [s for s in encoded.segments if s.marker not in METADATA_MARKERS]
    stream.scans = encoded.scans

    dropped = []
    for segment in stream.find(APP1, exif.PREFIX)[:1]:
        block = exif.apply_edit(segment.payload, edit)
        segment.payload = block.content
        dropped += block.dropped
    for segment in stream.find(APP1, XMP_PREFIX):
        packet = segment.payload.removeprefix(XMP_PREFIX)
        segment.payload = XMP_PREFIX + xmp.apply_transform(packet, edit.transform)
    if edit.transform.swaps_axes:
        for segment in stream.find(APP0, JFIF_PREFIX):
            payload = segment.payload  # bytes 8 to 11 are the horizontal and vertical density
            segment.payload = payload[:8] + payload[10:12] + payload[8:10] + payload[12:]
    return dropped
