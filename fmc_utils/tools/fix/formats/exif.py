"""Keep an EXIF block consistent with a new orientation, or with edited pixels."""

import io
import struct

from PIL.ExifTags import IFD, Base

from fmc_utils.images.files import open_image
from fmc_utils.tools.fix.edit import EncodedFile, PixelEdit
from fmc_utils.tools.fix.formats.ifd import LONG, SHORT, Directory, TiffStructure
from fmc_utils.tools.fix.orientation import PixelTransform

PREFIX = b"Exif\0\0"
EMPTY_BLOCK = b"MM\0*" + struct.pack(">IHI", 8, 0, 0)  # a header, and a directory without entries
THUMBNAIL_QUALITIES = (90, 75, 50, 25)
SIZE_TAGS = ((Base.ImageWidth, Base.ImageLength), (Base.ExifImageWidth, Base.ExifImageHeight))
RESOLUTION_TAGS = (
    (Base.XResolution, Base.YResolution),
    (Base.FocalPlaneXResolution, Base.FocalPlaneYResolution),
)
SUBJECT_TAGS = (0x9214, 0xA214)  # SubjectArea and SubjectLocation


def set_orientation(block: bytes, orientation: int, *, add_missing: bool = False) -> bytes:
    """Set the orientation of the main image, and of the thumbnail if it has its own.

    Args:
        block: EXIF data, starting with the TIFF header.
        orientation: The new value, from 1 to 8.
        add_missing: Whether to add the tag where it is absent. Only that changes the length.

    Returns:
        The edited block.
    """
    structure = TiffStructure(block)
    main = structure.read_first_directory()
    _store_orientation(structure, main, orientation, add_missing=add_missing)
    thumbnail = structure.read_next_directory(main)
    if thumbnail:
        _store_orientation(structure, thumbnail, orientation, add_missing=False)
    return bytes(structure.content)


def apply_edit(block: bytes, edit: PixelEdit) -> EncodedFile:
    """Update an EXIF block, with or without `PREFIX`, for edited pixels. Its length is kept."""
    prefix = PREFIX if block.startswith(PREFIX) else b""
    try:
        structure = TiffStructure(set_orientation(block.removeprefix(prefix), 1))
    except struct.error:  # no reader finds an orientation in it either
        return EncodedFile(block)
    main = structure.read_first_directory()
    transform_fields(structure, main, edit.transform)
    dropped = _edit_thumbnail(structure, main, edit)
    return EncodedFile(prefix + structure.content, dropped)


def transform_fields(structure: TiffStructure, main: Directory, transform: PixelTransform) -> None:
    """Update the sizes, resolutions and subject positions in `main` and its EXIF directory."""
    details = structure.read_child_directory(main, IFD.Exif)
    for directory in filter(None, (main, details)):
        entries = directory.entries
        for tags in SIZE_TAGS:
            for tag, size in zip(tags, transform.output_size, strict=True):
                if tag in entries:
                    structure.set_integers(directory, tag, LONG, [size])
        for x_tag, y_tag in RESOLUTION_TAGS:
            if transform.swaps_axes and x_tag in entries and y_tag in entries:
                entries[x_tag], entries[y_tag] = entries[y_tag], entries[x_tag]
        for subject_tag in SUBJECT_TAGS:
            area = structure.read_integers(directory, subject_tag)
            if len(area) >= 2:
                center = [max(0, round(value)) for value in transform.map_pixel_point(*area[:2])]
                extent = area[:1:-1] if transform.swaps_axes else area[2:]
                structure.set_integers(directory, subject_tag, SHORT, center + extent)
        structure.write_directory(directory)


def _store_orientation(
    structure: TiffStructure, directory: Directory, orientation: int, *, add_missing: bool
) -> None:
    if add_missing or Base.Orientation in directory.entries:
        structure.set_integers(directory, Base.Orientation, SHORT, [orientation])
        structure.write_directory(directory)


def _edit_thumbnail(structure: TiffStructure, main: Directory, edit: PixelEdit) -> list[str]:
    """Edit the thumbnail in its own space, or else unlink it and return its name."""
    directory = structure.read_next_directory(main)
    if directory is None:
        return []
    offsets = structure.read_integers(directory, Base.JpegIFOffset)
    sizes = structure.read_integers(directory, Base.JpegIFByteCount)
    if not (offsets or Base.StripOffsets in directory.entries):
        return []
    if offsets and sizes:
        location = slice(offsets[0], offsets[0] + sizes[0])
        thumbnail = _encode_thumbnail(bytes(structure.content[location]), edit)
        if thumbnail:
            structure.erase(location)
            structure.overwrite(location.start, thumbnail)
            structure.set_integers(directory, Base.JpegIFByteCount, LONG, [len(thumbnail)])
            structure.write_directory(directory)
            return []
    main.next_offset = 0
    structure.write_directory(main)
    return ["EXIF thumbnail"]


def _encode_thumbnail(source: bytes, edit: PixelEdit) -> bytes | None:
    """Return the edited JPEG, or None if `source` is invalid or no quality fits in its length."""
    try:
        with open_image(source) as image:
            edited = edit.apply_to_image(image)
    except ValueError:
        return None
    for quality in THUMBNAIL_QUALITIES:
        stream = io.BytesIO()
        edited.save(stream, "JPEG", quality=quality, optimize=True)
        if stream.tell() <= len(source):
            return stream.getvalue()
    return None
