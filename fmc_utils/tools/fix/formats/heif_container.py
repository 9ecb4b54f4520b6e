"""Read and edit the item tables of a HEIF container, which HEIC and AVIF files use."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from fmc_utils.tools.fix.edit import UnsupportedEditError
from fmc_utils.tools.fix.formats.boxes import Box, find_box, iterate_boxes, make_box

VERSION_AND_FLAGS_SIZE = 4
FILE_OFFSET = 0  # construction methods of the `iloc` box
IDAT_OFFSET = 1
# In a Samsung motion photo, this precedes the file offset of the video.
SAMSUNG_VIDEO_POINTER = b"MotionPhoto_Datampv2"


@dataclass
class Association:
    """An item's use of the property at `index`, counted from 1."""

    index: int
    is_essential: bool


@dataclass(frozen=True)
class _Extent:
    """A range of an item's data, at the sum of the integers in `base_field` and `offset_field`."""

    item_id: int
    construction_method: int
    base_field: slice
    offset_field: slice
    length: int


def shift_video_pointer(content: bytearray, moved_start: int, shift: int) -> None:
    """Add `shift` to a Samsung motion photo's video offset, if that is at least `moved_start`."""
    pointer_start = content.rfind(SAMSUNG_VIDEO_POINTER)
    if pointer_start < 0:
        return
    field_start = pointer_start + len(SAMSUNG_VIDEO_POINTER)
    (offset,) = struct.unpack_from(">I", content, field_start)
    if offset >= moved_start:
        struct.pack_into(">I", content, field_start, offset + shift)


class HeifContainer:
    """A mutable HEIF file.

    Attributes:
        content: The file.
        primary_id: The item that viewers display.
        properties: Each property's whole box. Changes take effect in `write_properties`.
        associations: Each item's properties, in the order in which they apply.
    """

    def __init__(self, content: bytes) -> None:
        """Parse a copy of `content`."""
        self.content = bytearray(content)
        primary = self._read_payload(self._find_table(b"pitm"))
        self.primary_id = int.from_bytes(primary[VERSION_AND_FLAGS_SIZE:])
        table = self._find_table(b"iprp")
        boxes = iterate_boxes(content, find_box(content, b"ipco", table))
        self.properties = [content[box.start : box.end] for box in boxes]
        self.associations: dict[int, list[Association]] = {}
        for box in iterate_boxes(content, table):
            if box.kind == b"ipma":
                self._read_associations(box)

    def get_property(self, association: Association) -> tuple[bytes, bytes]:
        """Return a property's type and payload."""
        box = self.properties[association.index - 1] if association.index else b""
        return box[4:8], box[8:]

    def add_property(self, box: bytes) -> int:
        """Return the index of the property `box`, which is appended unless it is present."""
        if box not in self.properties:
            self.properties.append(box)
        return self.properties.index(box) + 1

    def read_item_types(self) -> dict[int, bytes]:
        """Return each item's type, followed by its MIME type if it has one."""
        table = self._find_table(b"iinf")
        count_size = 4 if self.content[table.payload_start] else 2
        types = {}
        for box in iterate_boxes(self.content, table, VERSION_AND_FLAGS_SIZE + count_size):
            stream = io.BytesIO(self._read_payload(box))
            version = stream.read(VERSION_AND_FLAGS_SIZE)[0]
            item_id = int.from_bytes(stream.read(4 if version > 2 else 2))
            stream.read(2)  # the protection index
            item_type = stream.read(4)
            if item_type == b"mime":
                item_type += stream.read().split(b"\0")[1]  # after the item's name
            types[item_id] = item_type
        return types

    def read_references(self) -> list[tuple[bytes, int, list[int]]]:
        """Return each reference's type, source item and target items."""
        references = []
        for table in self._find_tables(b"iref"):
            layout = ">IH" if self.content[table.payload_start] else ">HH"
            for box in iterate_boxes(self.content, table, VERSION_AND_FLAGS_SIZE):
                source_id, count = struct.unpack_from(layout, self.content, box.payload_start)
                offset = box.payload_start + struct.calcsize(layout)
                target_ids = struct.unpack_from(f">{count}{layout[1]}", self.content, offset)
                references.append((box.kind, source_id, list(target_ids)))
        return references

    def read_item(self, item_id: int) -> bytes:
        """Return an item's data."""
        return b"".join(self.content[location] for location in self._locate_item(item_id))

    def overwrite_item(self, item_id: int, data: bytes) -> None:
        """Replace an item's data with `data` of the same length."""
        stream = io.BytesIO(data)
        for location in self._locate_item(item_id):
            self.content[location] = stream.read(location.stop - location.start)

    def write_properties(self) -> None:
        """Store `properties` and `associations`."""
        table = self._find_table(b"iprp")
        header_start = find_box(self.content, b"ipma", table).payload_start
        version, flags = struct.unpack_from(">B2xB", self.content, header_start)
        if max(self.associations) > 0xFFFF:
            version = 1
        if len(self.properties) > 0x7F:
            flags = 1
        index_size = 2 if flags & 1 else 1
        payload = struct.pack(">B2xBI", version, flags, len(self.associations))
        for item_id, associations in sorted(self.associations.items()):
            payload += item_id.to_bytes(4 if version else 2) + len(associations).to_bytes(1)
            for association in associations:
                essential_bit = 1 << (8 * index_size - 1) if association.is_essential else 0
                payload += (essential_bit | association.index).to_bytes(index_size)
        properties = make_box(b"ipco", b"".join(self.properties))
        self._replace_table(b"iprp", properties + make_box(b"ipma", payload))

    def add_metadata_item(self, item_type: bytes, data: bytes) -> None:
        """Attach metadata to the primary item of a file that libavif wrote.

        Args:
            item_type: As `read_item_types` returns it.
            data: The item's data.
        """
        item_count = len(self.read_item_types())
        item_id = max(self.read_item_types()) + 1
        description = struct.pack(">B3xH2x4sx", 2, item_id, item_type[:4])
        if item_type.startswith(b"mime"):
            description += item_type[4:] + b"\0"
        entries = self._read_payload(self._find_table(b"iinf"))[6:] + make_box(b"infe", description)
        self._replace_table(b"iinf", struct.pack(">4xH", item_count + 1) + entries)

        tables = self._find_tables(b"iref")
        references = self._read_payload(tables[0]) if tables else bytes(VERSION_AND_FLAGS_SIZE)
        reference = make_box(b"cdsc", struct.pack(">3H", item_id, 1, self.primary_id))
        self._replace_table(b"iref", references + reference)

        locations = self._read_payload(self._find_table(b"iloc"))
        if locations[:6] != b"\0\0\0\0\x44\0":
            raise UnsupportedEditError("The AVIF encoder wrote an unexpected 'iloc' layout.")
        location = struct.pack(">3H2I", item_id, 0, 1, len(self.content) + 8, len(data))
        self.content += make_box(b"mdat", data)
        header = locations[:6] + (item_count + 1).to_bytes(2)
        self._replace_table(b"iloc", header + locations[8:] + location)

    def _find_tables(self, kind: bytes) -> list[Box]:
        meta = find_box(self.content, b"meta")
        boxes = iterate_boxes(self.content, meta, VERSION_AND_FLAGS_SIZE)
        return [box for box in boxes if box.kind == kind]

    def _find_table(self, kind: bytes) -> Box:
        meta = find_box(self.content, b"meta")
        return find_box(self.content, kind, meta, VERSION_AND_FLAGS_SIZE)

    def _read_payload(self, box: Box) -> bytes:
        return bytes(self.content[box.payload_start : box.end])

    def _read_associations(self, box: Box) -> None:
        stream = io.BytesIO(self._read_payload(box))
        version, flags, item_count = struct.unpack(">B2xBI", stream.read(8))
        index_size = 2 if flags & 1 else 1
        essential_bit = 1 << (8 * index_size - 1)
        for _ in range(item_count):
            item_id = int.from_bytes(stream.read(4 if version else 2))
            (count,) = struct.unpack("B", stream.read(1))
            values = [int.from_bytes(stream.read(index_size)) for _ in range(count)]
            self.associations.setdefault(item_id, []).extend(
                Association(value & ~essential_bit, value >= essential_bit) for value in values
            )

    def _iterate_extents(self) -> Iterator[_Extent]:
        table = self._find_table(b"iloc")
        version, first_sizes, second_sizes = struct.unpack_from(
            ">B3x2B", self.content, table.payload_start
        )
        offset_size, length_size = divmod(first_sizes, 16)
        base_size, index_size = divmod(second_sizes, 16)
        id_size = 4 if version == 2 else 2
        position = table.payload_start + 6

        def take_field(size: int) -> slice:
            nonlocal position
            position += size
            if position > table.end:
                raise UnsupportedEditError("Its 'iloc' box is truncated.")
            return slice(position - size, position)

        def read_integer(size: int) -> int:
            return int.from_bytes(self.content[take_field(size)])

        for _ in range(read_integer(id_size)):
            item_id = read_integer(id_size)
            construction_method = read_integer(2) % 16 if version else FILE_OFFSET
            take_field(2)  # the data reference index
            base_field = take_field(base_size)
            for _ in range(read_integer(2)):
                take_field(index_size if version else 0)
                offset_field = take_field(offset_size)
                length = read_integer(length_size)
                yield _Extent(item_id, construction_method, base_field, offset_field, length)

    def _locate_item(self, item_id: int) -> list[slice]:
        locations = []
        for extent in self._iterate_extents():
            if extent.item_id != item_id:
                continue
            start = int.from_bytes(self.content[extent.base_field])
            start += int.from_bytes(self.content[extent.offset_field])
            if extent.construction_method == IDAT_OFFSET:
                start += self._find_table(b"idat").payload_start
            locations.append(slice(start, min(start + extent.length, len(self.content))))
        return locations

    def _replace_table(self, kind: bytes, payload: bytes) -> None:
        """Replace or add a child of the `meta` box, and shift the offsets of all that follows."""
        meta = find_box(self.content, b"meta")
        tables = self._find_tables(kind)
        table = tables[0] if tables else Box(kind, meta.end, meta.end, meta.end)
        replacement = make_box(kind, payload)
        growth = len(replacement) - (table.end - table.start)
        self.content[table.start : table.end] = replacement
        has_large_size = meta.payload_start - meta.start > 8
        size_start = meta.start + 8 if has_large_size else meta.start
        size_field = slice(size_start, size_start + (8 if has_large_size else 4))
        self._write_integer(size_field, meta.end - meta.start + growth)

        fields = []
        for extent in self._iterate_extents():
            if extent.construction_method != FILE_OFFSET:
                continue
            base = int.from_bytes(self.content[extent.base_field])
            if base >= table.end:
                fields.append(extent.base_field)
            elif base + int.from_bytes(self.content[extent.offset_field]) >= table.end:
                fields.append(extent.offset_field)
        shift_video_pointer(self.content, table.end, growth)
        for field in set(fields):  # an item's extents share its base field
            self._write_integer(field, int.from_bytes(self.content[field]) + growth)

    def _write_integer(self, field: slice, value: int) -> None:
        self.content[field] = value.to_bytes(field.stop - field.start)
