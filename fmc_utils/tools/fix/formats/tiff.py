"""Edit TIFF files in place, so that every tag keeps its value and its offset."""

import io
from operator import attrgetter

import numpy as np
from PIL.ExifTags import Base

from fmc_utils.tools.fix.edit import EncodedFile, PixelEdit, UnsupportedEditError
from fmc_utils.tools.fix.formats import exif, xmp
from fmc_utils.tools.fix.formats.ifd import LONG, LONG8, SHORT, Directory, TiffStructure

REDUCED_IMAGE_OR_MASK = 0b101  # flags of NewSubfileType
PHOTOSHOP_LAYERS_TAG = 37724
DATA_TAGS = ((Base.StripOffsets, Base.StripByteCounts), (Base.TileOffsets, Base.TileByteCounts))
# The tags that say how pixels are encoded, which the encoder sets anew.
LAYOUT_TAGS = {256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 292, 293, 317, 320}
LAYOUT_TAGS |= {322, 323, 324, 325, 338, 339, 347, *range(512, 522), 529, 530, 531, 532}
# None, LZW, Deflate, PackBits and Zstandard. Others become Deflate.
LOSSLESS_COMPRESSIONS = {1, 5, 8, 32773, 32946, 50000}
DEFLATE = 8
STRIP_SIZE = 2**16  # bytes before compression


def set_orientation(content: bytes, orientation: int) -> bytes:
    """Set the orientation tag of the image and its previews. The pixels are not touched."""
    structure = TiffStructure(content)
    directory: Directory | None = structure.read_first_directory()
    for _ in _read_directories(structure):
        assert directory is not None
        structure.set_integers(directory, Base.Orientation, SHORT, [orientation])
        entry = directory.entries.get(Base.XMLPacket)
        if entry:
            packet = xmp.set_orientation(structure.read_bytes(entry), orientation)
            structure.set_bytes(directory, Base.XMLPacket, entry.field_type, packet)
        structure.write_directory(directory)
        directory = structure.read_next_directory(directory)  # its pointer may have moved
    return bytes(structure.content)


def edit_pixels(content: bytes, edit: PixelEdit) -> EncodedFile:
    """Replace the pixel data, with lossless compression and at the same bit depth."""
    structure = TiffStructure(content)
    main, *previews = _read_directories(structure)
    encoded = TiffStructure(_encode_pixels(content, edit))
    dropped = []
    if main.entries.pop(Base.SubIFDs, None) or previews:
        main.next_offset = 0
        dropped.append("reduced-resolution images and masks")
    if main.entries.pop(PHOTOSHOP_LAYERS_TAG, None):
        dropped.append("Photoshop layers")
    had_palette = Base.ColorMap in main.entries
    _replace_pixel_data(structure, main, encoded)
    if had_palette and Base.ColorMap not in main.entries:
        dropped.append("palette")
    if Base.Orientation in main.entries:
        structure.set_integers(main, Base.Orientation, SHORT, [1])
    entry = main.entries.get(Base.XMLPacket)
    if entry:
        packet = xmp.apply_transform(structure.read_bytes(entry), edit.transform)
        structure.set_bytes(main, Base.XMLPacket, entry.field_type, packet)
    structure.write_directory(main)
    exif.transform_fields(structure, main, edit.transform)
    return EncodedFile(bytes(structure.content), dropped)


def _read_directories(structure: TiffStructure) -> list[Directory]:
    """Return the directories of the only page and of its previews."""
    directories = [structure.read_first_directory()]
    offsets = {directories[0].offset}
    while True:
        directory = structure.read_next_directory(directories[-1])
        if directory is None or directory.offset in offsets:
            return directories
        flags = sum(structure.read_integers(directory, Base.NewSubfileType))
        if not flags & REDUCED_IMAGE_OR_MASK:
            raise UnsupportedEditError("It has several pages, which may need different angles.")
        directories.append(directory)
        offsets.add(directory.offset)


def _encode_pixels(content: bytes, edit: PixelEdit) -> bytes:
    """Return a TIFF file that holds only the edited pixels, in the source's byte order."""
    import tifffile

    kinds = tifffile.PHOTOMETRIC
    with tifffile.TiffFile(io.BytesIO(content)) as source:
        page = source.pages.first
        pixels = page.asarray()
        colormap = page.colormap
    if page.axes.startswith("S"):
        pixels = np.moveaxis(pixels, 0, -1)
    photometric = page.photometric
    bit_depth = page.bitspersample
    if photometric == kinds.YCBCR and page.compression in (6, 7):  # JPEG decodes to RGB
        photometric = kinds.RGB
    if photometric == kinds.PALETTE and colormap is not None and not edit.is_exact:
        pixels = (colormap.T[pixels] >> 8).astype(np.uint8)
        photometric = kinds.RGB
        bit_depth = 8
    max_value = 2**bit_depth - 1 if pixels.dtype.kind == "u" else None
    if photometric in (kinds.MINISBLACK, kinds.RGB) or (
        edit.is_exact and photometric != kinds.YCBCR
    ):
        pixels = edit.apply(pixels, max_value)
    elif photometric in (kinds.MINISWHITE, kinds.SEPARATED) and pixels.dtype.kind in "bu":
        white = np.array(2**bit_depth - 1).astype(pixels.dtype)
        pixels = white ^ edit.apply(white ^ pixels, max_value)
    else:
        raise UnsupportedEditError(f"Its photometric interpretation {photometric} is unsupported.")

    compression = page.compression if page.compression in LOSSLESS_COMPRESSIONS else DEFLATE
    is_packed = bit_depth not in (1, 8 * pixels.itemsize)
    output = io.BytesIO()
    tifffile.imwrite(
        output,
        pixels,
        byteorder=source.byteorder,
        bigtiff=source.is_bigtiff,
        photometric=photometric,
        planarconfig="contig" if pixels.ndim == 3 else None,
        extrasamples=page.extrasamples or None,
        colormap=colormap if photometric == kinds.PALETTE else None,
        bitspersample=bit_depth if is_packed else None,
        compression=None if is_packed else compression,
        predictor=page.predictor > 1 and compression != 1 and not is_packed,
        rowsperstrip=max(1, STRIP_SIZE // pixels[0].nbytes),
    )
    return output.getvalue()


def _locate_pixel_data(structure: TiffStructure, directory: Directory) -> list[slice]:
    locations = []
    for offsets_tag, sizes_tag in DATA_TAGS:
        offsets = structure.read_integers(directory, offsets_tag)
        sizes = structure.read_integers(directory, sizes_tag)
        locations += [slice(o, o + size) for o, size in zip(offsets, sizes, strict=False)]
    return locations


def _replace_pixel_data(structure: TiffStructure, main: Directory, encoded: TiffStructure) -> None:
    """Move the strips and layout tags of `encoded` into the space of the old pixel data."""
    free_ranges: list[range] = []
    for location in sorted(_locate_pixel_data(structure, main), key=attrgetter("start")):
        structure.erase(location)
        stop = min(location.stop, len(structure.content))
        if free_ranges and location.start <= free_ranges[-1].stop:
            free_ranges[-1] = range(free_ranges[-1].start, max(stop, free_ranges[-1].stop))
        else:
            free_ranges.append(range(location.start, stop))
    if free_ranges and free_ranges[-1].stop == len(structure.content):
        del structure.content[free_ranges.pop().start :]

    layout = encoded.read_first_directory()
    offsets = []
    for location in _locate_pixel_data(encoded, layout):
        strip = bytes(encoded.content[location])
        while free_ranges and len(free_ranges[-1]) < len(strip):
            free_ranges.pop()
        if free_ranges:
            offsets.append(free_ranges[-1].start)
            structure.overwrite(offsets[-1], strip)
            free_ranges[-1] = free_ranges[-1][len(strip) :]
        else:
            offsets.append(structure.append(strip))
    for tag in LAYOUT_TAGS:
        main.entries.pop(tag, None)
        entry = layout.entries.get(tag)
        if entry and tag != Base.StripOffsets:
            structure.set_bytes(main, tag, entry.field_type, encoded.read_bytes(entry))
    structure.set_integers(main, Base.StripOffsets, LONG8 if structure.is_big else LONG, offsets)
