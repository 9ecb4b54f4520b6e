"""Convert files, PIL images and arrays to validated float RGB tensors in [0, 1]."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import cast

import numpy as np
import torch
from PIL import Image, ImageCms
from torch import Tensor

from fmc_utils.images.color import to_uint8
from fmc_utils.images.color_spaces import ColorSpace, convert_to_srgb, get_color_space
from fmc_utils.images.files import ImageSource, open_image, repair_jpeg
from fmc_utils.images.orientation import apply_orientation, get_orientation
from fmc_utils.utils.batching import ImageBatch, split_batch
from fmc_utils.utils.files import PathLike

type ImageLike = Tensor | np.ndarray | Image.Image | PathLike
type Images = ImageLike | Sequence[ImageLike]

TOLERANCE = 1e-3  # how far outside [0, 1] rounding errors may put a pixel


def load_image(path: ImageSource) -> Tensor:
    """Read an image as a viewer shows it: oriented, in sRGB, and composited on white.

    Args:
        path: A path, a file's content, or a binary stream.

    Returns:
        The first frame, as float32 [3, H, W] in [0, 1].

    Raises:
        FileNotFoundError: If the path doesn't exist.
        ValueError: If the image can't be decoded, or has more than 250 megapixels.

    Example:
        >>> import fmc_utils as fmc
        >>> image = fmc.load_image(fmc.demo_photos()["cat"].path)
        >>> image.shape, image.dtype
        (torch.Size([3, 300, 451]), torch.float32)
    """
    with open_image(path) as pil_image:
        return _from_pil(pil_image)


def load_image_with_alpha(path: ImageSource) -> Tensor:
    """Read an image as `load_image` does, along with its alpha channel.

    Args:
        path: A path, a file's content, or a binary stream.

    Returns:
        Float32 [4, H, W] in [0, 1]: RGB composited on white, then alpha.
    """
    with open_image(path) as pil_image:
        color_space = get_color_space(pil_image)
        oriented = apply_orientation(pil_image, get_orientation(pil_image))
        alpha = as_image(np.asarray(oriented.convert("RGBA").getchannel("A")))
        return torch.cat([_to_srgb_tensor(oriented, color_space), alpha[:1]])


def load_preview(path: ImageSource, side: int = 256) -> Tensor:
    """Read an image as `load_image` does, downscaled. A JPEG is decoded at a reduced scale.

    Args:
        path: A path, a file's content, or a binary stream.
        side: The maximum length of the shorter side, in pixels.

    Returns:
        Float32 [3, H, W] in [0, 1].
    """
    with open_image(path) as pil_image:
        if min(pil_image.size) <= side:
            return _from_pil(pil_image)
        longer_side = round(max(pil_image.size) * side / min(pil_image.size))
        color_space = get_color_space(pil_image)
        pil_image.draft(None, (side, side))
        orientation = get_orientation(pil_image)
        preview: Image.Image = pil_image
        if preview.mode in ("1", "P"):  # which Pillow would downscale without antialiasing
            preview = preview.convert("L" if preview.mode == "1" else "RGBA")
        preview.thumbnail((longer_side, longer_side), reducing_gap=None)
        return _to_srgb_tensor(apply_orientation(preview, orientation), color_space)


def _from_pil(pil_image: Image.Image) -> Tensor:
    color_space = get_color_space(pil_image)
    oriented = apply_orientation(pil_image, get_orientation(pil_image))
    return _to_srgb_tensor(oriented, color_space)


def _to_srgb_tensor(pil_image: Image.Image, color_space: ColorSpace | None) -> Tensor:
    if pil_image.mode.startswith("I"):  # 16-bit gray, which convert() would clip to white
        gray = np.asarray(pil_image, dtype=np.float32) / 65535
        return as_image(
            convert_to_srgb(np.dstack([gray] * 3), color_space) if color_space else gray
        )
    if pil_image.mode == "F":
        return as_image(np.asarray(pil_image))
    rgb = _to_srgb(pil_image, color_space)
    if pil_image.has_transparency_data:
        alpha = pil_image.convert("RGBA").getchannel("A")
        rgb = Image.composite(rgb, Image.new("RGB", rgb.size, "white"), alpha)
    return as_image(np.asarray(rgb))


def _to_srgb(pil_image: Image.Image, color_space: ColorSpace | None) -> Image.Image:
    icc_profile = pil_image.info.get("icc_profile")
    if pil_image.mode not in ("L", "RGB", "CMYK"):
        pil_image = pil_image.convert("RGBA").convert("RGB")
    if color_space:
        return Image.fromarray(convert_to_srgb(np.asarray(pil_image.convert("RGB")), color_space))
    if icc_profile and isinstance(icc_profile, bytes):
        with suppress(ImageCms.PyCMSError):  # viewers ignore an invalid or mismatched profile
            source = io.BytesIO(icc_profile)
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(pil_image, source, srgb, outputMode="RGB") or pil_image
    return pil_image if pil_image.mode == "RGB" else pil_image.convert("RGB")


def to_pil(image: ImageLike) -> Image.Image:
    """Convert an image to PIL, to save it or to display it in a notebook.

    Args:
        image: One image, as a tensor [3, H, W] in [0, 1], an array, a PIL image or a path.

    Returns:
        An 8-bit RGB image.
    """
    pixels = to_uint8(as_image(image).detach())
    return Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())


def as_image(image: ImageLike) -> Tensor:
    """Convert and validate one image.

    Args:
        image: A tensor [3, H, W], an array [H, W] or [H, W, 1, 3 or 4], a PIL image or a path.
            Tensors and arrays are uint8, or float in [0, 1].

    Returns:
        Float32 [3, H, W] in [0, 1], with transparency composited on white.

    Raises:
        TypeError: If the type or the dtype is unsupported.
        ValueError: If the shape or the range is invalid.
    """
    if isinstance(image, str | os.PathLike):
        return load_image(image)
    if isinstance(image, Image.Image):
        return _from_pil(repair_jpeg(image))
    if isinstance(image, np.ndarray):
        return _from_array(image)
    if not isinstance(image, Tensor):
        kind = type(image).__name__
        raise TypeError(f"An image must be a tensor, an array, a PIL image or a path, got {kind}")
    _validate_shape(image.shape)
    return _to_unit_range(image)


def as_image_batches(images: Tensor | Sequence[ImageLike]) -> Iterator[ImageBatch]:
    """Convert images lazily, in batches of bounded size, and validate each batch at once.

    Args:
        images: The sequence that `as_batch` returns.

    Yields:
        Float32 [B, 3, H, W] in [0, 1], or a list of images if their shapes or devices differ.

    Raises:
        TypeError: If a type or a dtype is unsupported.
        ValueError: If a shape or a range is invalid.
    """
    if isinstance(images, Tensor):
        _validate_shape(images.shape[1:])
        batches = split_batch(images)
    else:
        batches = split_batch(map(_as_tensor, images))
    for batch in batches:
        yield _to_unit_range(batch) if isinstance(batch, Tensor) else list(map(as_image, batch))


def _as_tensor(image: ImageLike) -> Tensor:
    """Convert one image to [3, H, W], without validating the values of a tensor."""
    if not isinstance(image, Tensor):
        return as_image(image)
    _validate_shape(image.shape)
    return image


def _validate_shape(shape: torch.Size) -> None:
    if len(shape) != 3 or shape[0] != 3 or shape.numel() == 0:
        raise ValueError(
            f"An image tensor must have shape [3, H, W] with H, W > 0, got {list(shape)}"
        )


def _from_array(array: np.ndarray) -> Tensor:
    channel_count = array.shape[2] if array.ndim == 3 else 1
    if array.ndim not in (2, 3) or channel_count not in (1, 3, 4) or array.size == 0:
        raise ValueError(
            f"An image array must have shape [H, W] or [H, W, 3 or 4], got {list(array.shape)}"
        )
    if array.dtype != np.uint8 and array.dtype.kind != "f":
        raise TypeError(f"An image's dtype must be float or uint8, got {array.dtype}")
    channels_first = np.atleast_3d(array).transpose(2, 0, 1).copy()
    image = _to_unit_range(torch.from_numpy(channels_first))
    if channel_count == 4:
        alpha = image[3]
        return image[:3] * alpha + (1 - alpha)
    return image.expand(3, -1, -1).contiguous()


def _to_unit_range(image: Tensor) -> Tensor:
    if image.dtype == torch.uint8:
        return image.float().div_(255)
    if not image.is_floating_point():
        raise TypeError(f"An image's dtype must be float or uint8, got {image.dtype}")
    minimum, maximum = torch.stack(torch.aminmax(image.detach())).tolist()
    if not np.isfinite([minimum, maximum]).all():
        raise ValueError("An image must be finite, got NaN or infinite values")
    if minimum < -TOLERANCE or maximum > 1 + TOLERANCE:
        raise ValueError(
            "A float image must be in the range [0, 1], neither normalized nor 0 to 255, "
            f"got [{minimum:.4g}, {maximum:.4g}]"
        )
    if minimum < 0 or maximum > 1:
        return image.float().clamp(0, 1)
    return image.float()


def as_batch(images: Images) -> tuple[Sequence[ImageLike], bool]:
    """Normalize one image or several to a sequence, without converting them.

    Args:
        images: One image, a 4-dimensional tensor or array, or a sequence of images.

    Returns:
        The sequence, and whether `images` was a single image.

    Raises:
        ValueError: If the batch is empty.
    """
    if isinstance(images, Tensor | np.ndarray):
        is_single = images.ndim != 4
    else:
        is_single = isinstance(images, str) or not isinstance(images, Sequence)
    batch = cast("Sequence[ImageLike]", [images] if is_single else images)
    if len(batch) == 0:
        raise ValueError("images must hold at least one image, got an empty batch")
    return batch, is_single
