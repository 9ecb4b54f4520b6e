"""Open an image from a path, bytes or a stream, without changing Pillow's global settings."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from PIL import Image, ImageFile, JpegImagePlugin

from fmc_utils.images.jpeg_end_marker import restore_end_marker
from fmc_utils.images.plugins import MAX_PIXELS, identify_image

type ImageSource = str | os.PathLike[str] | bytes | IO[bytes]

DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError)


@contextmanager
def open_image(source: ImageSource) -> Iterator[ImageFile.ImageFile]:
    """Open an image lazily: its pixels are decoded on first use, inside the `with` block.

    Args:
        source: A path, a file's content, or a binary stream, which is read from offset 0 and is
            left open.

    Yields:
        The image as Pillow decodes it. `get_orientation` gives the orientation still to apply.

    Raises:
        FileNotFoundError: If the path doesn't exist.
        ValueError: If the image has more than 250 megapixels, or can't be decoded, whether on
            opening or inside the block.
    """
    filename = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    name = filename or getattr(source, "name", "the input")
    try:
        with ExitStack() as stack:
            if isinstance(source, str | os.PathLike):
                stream: IO[bytes] = stack.enter_context(Path(source).open("rb"))
            elif isinstance(source, bytes | bytearray | memoryview):
                stream = io.BytesIO(source)
            else:
                stream = source if source.seekable() else io.BytesIO(source.read())
            image = stack.enter_context(identify_image(stream, filename))
            yield repair_jpeg(image)
    except Image.DecompressionBombError:
        raise ValueError(f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels.") from None
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no image at {name}.") from None
    except DECODING_ERRORS as error:
        raise ValueError(f"Can't read {name} as an image: {error}") from error


def repair_jpeg[T: Image.Image](image: T) -> T | ImageFile.ImageFile:
    """Make a JPEG that lacks only its end marker loadable.

    Args:
        image: Any PIL image.

    Returns:
        A repaired copy if `image` is such a JPEG and is not yet loaded, otherwise `image`.
    """
    if not isinstance(image, JpegImagePlugin.JpegImageFile) or image.fp is None or image.tell():
        return image
    content = restore_end_marker(image.fp) if image.tile else None
    if content is None:
        return image
    repaired = identify_image(io.BytesIO(content))
    if (repaired.mode, repaired.size) != (image.mode, image.size):
        repaired.draft(image.mode, image.size)
    return repaired
