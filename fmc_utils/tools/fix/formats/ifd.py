"""Edit the image file directories (IFDs) of TIFF files and EXIF blocks.

No existing value ever moves. Maker notes hold absolute offsets, so they break in any library that
serializes the structure again.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

SHORT = 3
LONG = 4
LONG8 = 16
# The size in bytes of one value of each field type.
TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4}
TYPE_SIZES |= {16: 8, 17: 8, 18: 8}
INTEGER_CODES = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i", 13: "I", 16: "Q", 18: "Q"}


@dataclass(frozen=True)
class Entry:
    """One field of a directory. `value` holds the data if it fits, and else its offset."""

    field_type: int
    count: int
    value: bytes


@dataclass
class Directory:
    """An IFD. Changes to `entries` and `next_offset` take effect in `write_directory`.

    Attributes:
        pointer_offset: Where the structure stores `offset`.
        offset: Where the directory starts.
        capacity: How many entries fit at `offset`.
        entries: The fields, by tag.
        next_offset: Where the next directory of the chain starts, or 0.
    """

    pointer_offset: int
    offset: int
    capacity: int
    entries: dict[int, Entry]
    next_offset: int


class TiffStructure:
    """A mutable TIFF or BigTIFF structure. Methods raise `struct.error` where it is truncated."""

    def __init__(self, content: bytes) -> None:
        """Copy `content`, which starts with the byte order mark."""
        self.content = bytearray(content)
        self.byte_order = "<" if content.startswith(b"II") else ">"
        self.is_big = self._unpack("H", 2)[0] == 43
        self._offset_code = "Q" if self.is_big else "I"
        self._count_code = "Q" if self.is_big else "H"
        self._offset_size = 8 if self.is_big else 4
        self._count_size = 8 if self.is_big else 2
        self._entry_format = f"HH{self._offset_code}{self._offset_size}s"
        self._entry_size = 4 + 2 * self._offset_size

    def read_first_directory(self) -> Directory:
        """Return the directory of the main image."""
        return self._read_directory(pointer_offset=self._offset_size)

    def read_next_directory(self, directory: Directory) -> Directory | None:
        """Return the directory that follows `directory`, unless the link is null or invalid."""
        if not 0 < directory.next_offset < len(self.content):
            return None
        return self._read_optional(self._get_entry_offset(directory, directory.capacity))

    def read_child_directory(self, directory: Directory, tag: int) -> Directory | None:
        """Return the directory that `tag` points to, unless it is missing or invalid."""
        for index in range(directory.capacity):
            entry_offset = self._get_entry_offset(directory, index)
            if self._unpack("H", entry_offset)[0] == tag:
                return self._read_optional(entry_offset + 4 + self._offset_size)
        return None

    def write_directory(self, directory: Directory) -> None:
        """Store a directory: in place if it fits, and else at the end of the structure."""
        table = self._pack(self._count_code, len(directory.entries))
        for tag, entry in sorted(directory.entries.items()):
            table += self._pack(self._entry_format, tag, entry.field_type, entry.count, entry.value)
        table += self._pack(self._offset_code, directory.next_offset)
        if len(directory.entries) <= directory.capacity:
            self.overwrite(directory.offset, table)
        else:
            directory.offset = self.append(table)
            pointer = self._pack(self._offset_code, directory.offset)
            self.overwrite(directory.pointer_offset, pointer)
        directory.capacity = len(directory.entries)

    def locate_value(self, entry: Entry) -> slice | None:
        """Return the byte range of an entry's data, or None if the entry holds it inline."""
        size = entry.count * TYPE_SIZES.get(entry.field_type, 0)
        if size <= self._offset_size:
            return None
        (offset,) = struct.unpack(self.byte_order + self._offset_code, entry.value)
        return slice(offset, offset + size)

    def read_bytes(self, entry: Entry) -> bytes:
        """Return an entry's data."""
        location = self.locate_value(entry)
        if location is None:
            return entry.value[: entry.count * TYPE_SIZES.get(entry.field_type, 0)]
        return bytes(self.content[location])

    def read_integers(self, directory: Directory, tag: int) -> list[int]:
        """Return the values of an integer field, or none if it is missing or has another type."""
        entry = directory.entries.get(tag)
        if entry is None or entry.field_type not in INTEGER_CODES:
            return []
        layout = f"{self.byte_order}{entry.count}{INTEGER_CODES[entry.field_type]}"
        return list(struct.unpack(layout, self.read_bytes(entry)))

    def set_bytes(self, directory: Directory, tag: int, field_type: int, data: bytes) -> None:
        """Set a field, reusing the space of its previous data if the new data fits."""
        value = data
        if len(data) > self._offset_size:
            previous = directory.entries.get(tag)
            location = self.locate_value(previous) if previous else None
            if location and len(data) <= len(self.content[location]):
                offset = location.start
                self.erase(location)
                self.overwrite(offset, data)
            else:
                offset = self.append(data)
            value = self._pack(self._offset_code, offset)
        directory.entries[tag] = Entry(field_type, len(data) // TYPE_SIZES[field_type], value)

    def set_integers(
        self, directory: Directory, tag: int, field_type: int, values: Sequence[int]
    ) -> None:
        """Set an integer field."""
        data = self._pack(f"{len(values)}{INTEGER_CODES[field_type]}", *values)
        self.set_bytes(directory, tag, field_type, data)

    def append(self, data: bytes) -> int:
        """Add `data` at the end, on a word boundary, and return its offset."""
        self.content += bytes(len(self.content) % 2)
        offset = len(self.content)
        self.content += data
        return offset

    def overwrite(self, offset: int, data: bytes) -> None:
        """Replace the bytes that start at `offset`."""
        self.content[offset : offset + len(data)] = data

    def erase(self, location: slice) -> None:
        """Fill a byte range with zeros."""
        self.content[location] = bytes(len(self.content[location]))

    def _read_optional(self, pointer_offset: int) -> Directory | None:
        try:
            return self._read_directory(pointer_offset)
        except struct.error:
            return None

    def _read_directory(self, pointer_offset: int) -> Directory:
        (offset,) = self._unpack(self._offset_code, pointer_offset)
        if offset < 8:
            raise struct.error(f"a directory's offset must be at least 8, got {offset}")
        (entry_count,) = self._unpack(self._count_code, offset)
        directory = Directory(pointer_offset, offset, entry_count, {}, 0)
        for index in range(entry_count):
            layout = self.byte_order + self._entry_format
            entry_offset = self._get_entry_offset(directory, index)
            tag, *fields = struct.unpack_from(layout, self.content, entry_offset)
            directory.entries[tag] = Entry(*fields)
        link_offset = self._get_entry_offset(directory, entry_count)
        if link_offset + self._offset_size <= len(self.content):  # some writers omit the link
            (directory.next_offset,) = self._unpack(self._offset_code, link_offset)
        return directory

    def _get_entry_offset(self, directory: Directory, index: int) -> int:
        return directory.offset + self._count_size + index * self._entry_size

    def _pack(self, layout: str, *values: int | bytes) -> bytes:
        return struct.pack(self.byte_order + layout, *values)

    def _unpack(self, layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack_from(self.byte_order + layout, self.content, offset)
