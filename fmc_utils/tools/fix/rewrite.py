"""Correct one image file with the least change that its format allows, and its companion files."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

from PIL import ExifTags, TiffImagePlugin

from fmc_utils.images.files import open_image
from fmc_utils.images.orientation import get_orientation
from fmc_utils.tools.fix.edit import EncodedFile, PixelEdit, UnsupportedEditError
from fmc_utils.tools.fix.formats import (
    bmp,
    gif,
    heif,
    jpeg,
    jpeg2000,
    netpbm,
    png,
    tga,
    tiff,
    webp,
    xmp,
)
from fmc_utils.tools.fix.formats.heif_container import HeifContainer
from fmc_utils.tools.fix.formats.video import rotate_video
from fmc_utils.tools.fix.orientation import PixelTransform, rotate_orientation

# By Pillow's name for the format.
PIXEL_EDITORS: dict[str, Callable[[bytes, PixelEdit], EncodedFile]] = {
    "AVIF": heif.edit_pixels,
    "BMP": bmp.edit_pixels,
    "GIF": gif.edit_pixels,
    "HEIF": heif.edit_pixels,
    "JPEG": jpeg.edit_pixels,
    "JPEG2000": jpeg2000.edit_pixels,
    "MPO": jpeg.edit_pixels,
    "PNG": png.edit_pixels,
    "PPM": netpbm.edit_pixels,
    "TGA": tga.edit_pixels,
    "TIFF": tiff.edit_pixels,
    "WEBP": webp.edit_pixels,
}
# Each takes the file and its new EXIF orientation, and leaves the pixels alone.
ORIENTATION_EDITORS: dict[str, Callable[[bytes, int], bytes]] = {
    "AVIF": heif.set_orientation,
    "HEIF": heif.set_orientation,
    "JPEG": jpeg.set_orientation,
    "MPO": jpeg.set_orientation,
    "TIFF": tiff.set_orientation,
}
VIDEO_SUFFIXES = (".mov", ".mp4")


@dataclass(frozen=True)
class Reorientation:
    """How an image's geometry changed.

    Attributes:
        transform: The rotation, with the size and orientation of the source.
        moved_pixels: Whether the stored pixels were transformed, or only the orientation tag set.
    """

    transform: PixelTransform
    moved_pixels: bool


@dataclass(frozen=True)
class RewrittenImage:
    """A corrected file. `message` names whatever was dropped, and is otherwise empty."""

    content: bytes
    message: str
    reorientation: Reorientation


def rewrite_image(
    content: bytes, angle: float, cast: tuple[float, float], bake: bool
) -> RewrittenImage:
    """Correct an image file, in its own format.

    A multiple of 90° without `cast` or `bake` loses nothing: it sets the container's orientation,
    or permutes the pixels of a lossless format.

    Args:
        content: The file.
        angle: The rotation of the image as viewers display it, in degrees counter-clockwise.
        cast: The `ColorCast` parameters (u, v) to apply.
        bake: Whether to rotate the stored pixels even where the container has an orientation.

    Returns:
        The new file, a message that names what was dropped, and the change for `update_companion`.

    Raises:
        UnsupportedEditError: If the edit would lose data that the arguments don't allow it to.
        ValueError: If `content` is not an image.
    """
    allow_lossy = bake or any(cast) or angle % 90 != 0
    with open_image(content) as image:
        file_format = str(image.format)
    if file_format not in PIXEL_EDITORS:
        raise UnsupportedEditError(f"Its format, {file_format}, can't be edited.")
    moves_pixels = allow_lossy or file_format not in ORIENTATION_EDITORS
    try:
        size, orientation = _read_geometry(content)
        transform = PixelTransform(size, orientation, angle)
        if moves_pixels:
            result = PIXEL_EDITORS[file_format](content, PixelEdit(transform, cast, allow_lossy))
        else:
            new_orientation = rotate_orientation(orientation, angle)
            result = EncodedFile(ORIENTATION_EDITORS[file_format](content, new_orientation))
    except UnsupportedEditError:
        raise
    except Exception as error:  # each parser and codec has its own exception types
        raise UnsupportedEditError(
            f"Its {file_format} structure can't be edited: {error}"
        ) from error
    message = f"Dropped: {', '.join(dict.fromkeys(result.dropped))}." if result.dropped else ""
    return RewrittenImage(result.content, message, Reorientation(transform, moves_pixels))


def update_companion(content: bytes, suffix: str, reorientation: Reorientation) -> bytes:
    """Make an XMP sidecar or a Live Photo's video agree with its image's new orientation.

    Args:
        content: The companion file. Other kinds are returned unchanged.
        suffix: Its file name's extension, with the dot.
        reorientation: What `rewrite_image` did to the image.

    Returns:
        The edited file. A video keeps its length.

    Raises:
        UnsupportedEditError: If the companion is malformed, or a video can't take the angle.
    """
    transform = reorientation.transform
    if suffix.lower() == ".xmp":
        if reorientation.moved_pixels:
            return xmp.apply_transform(content, transform)
        orientation = rotate_orientation(transform.orientation, transform.angle)
        return xmp.set_orientation(content, orientation)
    if suffix.lower() in VIDEO_SUFFIXES and transform.angle:
        try:
            return rotate_video(content, transform.angle)
        except struct.error as error:
            raise UnsupportedEditError(f"Its track header is malformed: {error}") from error
    return content


def _read_geometry(content: bytes) -> tuple[tuple[int, int], int]:
    """Return the size of the stored pixels, and the EXIF orientation that viewers apply."""
    with open_image(content) as image:
        if image.format in ("HEIF", "AVIF"):
            container = HeifContainer(content)
            return heif.get_stored_size(container), heif.get_orientation(container)
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # whose `size` is as displayed
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            width = image.tag_v2[ExifTags.Base.ImageWidth]
            height = image.tag_v2[ExifTags.Base.ImageLength]
            return (width, height), orientation if orientation in range(1, 9) else 1
        size = image.size
        image.draft(None, (1, 1))  # `get_orientation` decodes the pixels
        return size, get_orientation(image)
