"""Pillow's format plugins, with this package's pixel limit and tolerance of malformed metadata.

Pillow's limit is the global `Image.MAX_IMAGE_PIXELS`, which several plugins read while they parse
a header. The subclasses here run the same methods against a private view of `PIL.Image`, so that
other threads never see a changed limit. None of them is registered with Pillow.
"""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from numbers import Real
from types import FunctionType
from typing import IO, cast

import pillow_heif
from PIL import (
    AvifImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    MpoImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

MAX_PIXELS = 250_000_000  # phone cameras produce up to 200 million
PNG_SIGNATURE_LENGTH = 8
PNG_TEXT_CHUNKS = {b"tEXt", b"zTXt", b"iTXt"}
AVIF_EXIF_ITEM = re.compile(rb"(infe(?:\x02.{7}|\x03.{9}))Exif", re.DOTALL)
OPTIONAL_TIFF_TAGS = {
    TiffImagePlugin.X_RESOLUTION: Real,
    TiffImagePlugin.Y_RESOLUTION: Real,
    TiffImagePlugin.RESOLUTION_UNIT: Real,
    TiffImagePlugin.ICCPROFILE: bytes,
}
WRONG_FORMAT_ERRORS = (SyntaxError, IndexError, TypeError, struct.error)  # as in `Image.open`

type Factory = Callable[[IO[bytes], str], ImageFile.ImageFile]


def identify_image(stream: IO[bytes], filename: str = "") -> ImageFile.ImageFile:
    """Parse an image's header, as `Image.open` does.

    Args:
        stream: A seekable binary stream, which must stay open until the pixels are loaded.
        filename: The stream's path, if it has one.

    Returns:
        The image, with its pixels not yet decoded.

    Raises:
        PIL.Image.DecompressionBombError: If the image has more than `MAX_PIXELS` pixels.
        PIL.UnidentifiedImageError: If no plugin can parse the header.
    """
    stream.seek(0)
    prefix = stream.read(16)
    for factory in _find_factories(prefix):
        stream.seek(0)
        try:
            image = factory(stream, filename)
        except WRONG_FORMAT_ERRORS:
            continue
        _check_pixel_count(image.size)
        return image
    raise Image.UnidentifiedImageError("cannot identify image file")


def read_png_chunks(stream: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Read a PNG's chunks in file order.

    Args:
        stream: A seekable stream that holds a PNG.

    Yields:
        Each chunk's type, and the whole chunk: length, type, data and CRC.
    """
    stream.seek(PNG_SIGNATURE_LENGTH)
    while len(header := stream.read(8)) == 8:
        data_length = int.from_bytes(header[:4])
        yield header[4:], header + stream.read(data_length + 4)


def _find_factories(prefix: bytes) -> Iterator[Factory]:
    Image.init()
    plugins = dict(Image.OPEN)
    for name, (factory, accept) in plugins.items():
        if name != "HEIF" and accept and _is_accepted(accept, prefix):
            yield FACTORIES.get(name, factory)
    if prefix[4:8] == b"ftyp":
        yield pillow_heif.HeifImageFile
    for factory, accept in plugins.values():
        if accept is None:  # formats without a signature, such as TGA
            yield factory


def _is_accepted(accept: Callable[[bytes], bool | str], prefix: bytes) -> bool:
    try:
        result = accept(prefix)
    except WRONG_FORMAT_ERRORS:
        return False
    return bool(result) and not isinstance(result, str)  # a string names a missing codec


def _check_pixel_count(size: tuple[int, int], *, error_only: bool = False) -> None:
    width, height = size
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


class _ImageModuleView:
    """`PIL.Image`, except for its pixel limit."""

    MAX_IMAGE_PIXELS = 2 * MAX_PIXELS  # the AVIF plugin halves it
    _decompression_bomb_check = staticmethod(_check_pixel_count)

    def __getattr__(self, name: str) -> object:
        return getattr(Image, name)


def _rebind_globals[R](function: Callable[..., R], **overrides: object) -> Callable[..., R]:
    """Copy a Pillow function, with `Image` and the globals in `overrides` replaced."""
    original = cast(FunctionType, function)
    return FunctionType(
        original.__code__,
        original.__globals__ | {"Image": _ImageModuleView()} | overrides,
        argdefs=original.__defaults__,
        closure=original.__closure__,
        kwdefaults=original.__kwdefaults__,
    )


def _parse_app_segment(image: JpegImagePlugin.JpegImageFile, name: str, marker: int) -> None:
    with suppress(IndexError, struct.error):  # raised only after the whole segment was consumed
        JpegImagePlugin.APP(image, name, marker)


JPEG_HANDLERS: dict[object, object] = {
    JpegImagePlugin.SOF: _rebind_globals(JpegImagePlugin.SOF),
    JpegImagePlugin.APP: _parse_app_segment,
}
JPEG_MARKERS = {
    marker: (name, description, JPEG_HANDLERS.get(handler, handler))
    for marker, (name, description, handler) in JpegImagePlugin.MARKER.items()
}


class _JpegFile(JpegImagePlugin.JpegImageFile):
    _open = _rebind_globals(JpegImagePlugin.JpegImageFile._open, MARKER=JPEG_MARKERS)

    def _read_dpi_from_exif(self) -> None:
        """Leave EXIF unparsed, because Pillow warns or raises if it is malformed."""


class _TiffFile(TiffImagePlugin.TiffImageFile):
    _setup_frame = _rebind_globals(TiffImagePlugin.TiffImageFile._setup)

    def _setup(self) -> None:
        """Discard optional tags whose values Pillow would fail on, then set up the frame."""
        for tag, expected_type in OPTIONAL_TIFF_TAGS.items():
            if tag in self.tag_v2 and not isinstance(self._read_tag(tag), expected_type):
                del self.tag_v2[tag]
        if not isinstance(self.info.get("xmp", b""), bytes):
            del self.info["xmp"]
            del self.tag_v2[TiffImagePlugin.XMP]
        orientation = self._read_tag(ExifTags.Base.Orientation)
        if orientation and isinstance(orientation, bytes):
            self.getexif()[ExifTags.Base.Orientation] = orientation[0]
        self._setup_frame()

    def _read_tag(self, tag: int) -> object:
        try:
            return self.tag_v2.get(tag)
        except IndexError:  # its offset is invalid
            return None


class _WebPFile(WebPImagePlugin.WebPImageFile):
    _open = _rebind_globals(WebPImagePlugin.WebPImageFile._open)


class _GifFile(GifImagePlugin.GifImageFile):
    _seek = _rebind_globals(GifImagePlugin.GifImageFile._seek)


class _AvifFile(AvifImagePlugin.AvifImageFile):
    load = _rebind_globals(AvifImagePlugin.AvifImageFile.load)


def _open_jpeg(stream: IO[bytes], filename: str) -> ImageFile.ImageFile:
    """Open a JPEG, as an MPO if it has a valid index of several images that aren't gain maps."""
    image = _JpegFile(stream, filename)
    if any(b' hdrgm:Version="' in segment for _, segment in image.applist):
        return image
    with suppress(*WRONG_FORMAT_ERRORS, Warning):
        index = image._getmp()
        if index and len(index[0xB002]) > 1:  # MPEntry
            return MpoImagePlugin.MpoImageFile.adopt(image, index)
    return image


def _open_avif(stream: IO[bytes], filename: str) -> ImageFile.ImageFile:
    """Open an AVIF, without its EXIF item if that is malformed. `irot` and `imir` still apply."""
    try:
        return _AvifFile(stream, filename)
    except Exception:  # Pillow re-serializes EXIF, which raises many types of error
        stream.seek(0)
        content, item_count = AVIF_EXIF_ITEM.subn(rb"\1skip", stream.read(), count=1)
        if not item_count:
            raise
    return _AvifFile(io.BytesIO(content), filename)


def _open_png(stream: IO[bytes], filename: str) -> ImageFile.ImageFile:
    """Open a PNG. If Pillow rejects it, omit text, and ancillary chunks that have a wrong CRC."""
    with suppress(SyntaxError, ValueError):
        return PngImagePlugin.PngImageFile(stream, filename)
    stream.seek(0)
    parts = [stream.read(PNG_SIGNATURE_LENGTH)]
    for chunk_type, chunk in read_png_chunks(stream):
        is_critical = chunk_type[:1].isupper()
        is_intact = zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]
        if is_critical or (is_intact and chunk_type not in PNG_TEXT_CHUNKS):
            parts.append(chunk)
    return PngImagePlugin.PngImageFile(io.BytesIO(b"".join(parts)), filename)


FACTORIES: dict[str, Factory] = {
    "AVIF": _open_avif,
    "GIF": _GifFile,
    "JPEG": _open_jpeg,
    "PNG": _open_png,
    "TIFF": _TiffFile,
    "WEBP": _WebPFile,
}
