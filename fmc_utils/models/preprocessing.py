"""Each library's preprocessing config as differentiable operations on images in [0, 1]."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from transformers import BaseImageProcessor

type ResizeMode = Literal["crop", "squash", "pad"]

INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic")  # indexed by Pillow's filter number
TIMM_MODES: dict[str, ResizeMode] = {"squash": "squash", "border": "pad"}
OPEN_CLIP_MODES: dict[str, ResizeMode] = {"shortest": "crop", "squash": "squash", "longest": "pad"}
CONVNEXT_SQUASH_SIZE = 384  # from this size on, ConvNeXt's processor doesn't crop
FLOOR_TOLERANCE = 1e-9  # keeps a rounding error from lowering an integer quotient


@dataclass(frozen=True)
class Resize:
    """The geometric step: from [..., 3, H, W] to [..., 3, height, width].

    Attributes:
        height: Of the output, in pixels.
        width: Of the output, in pixels.
        mode: "crop" keeps the aspect ratio and fills the output. "squash" scales each axis
            separately. "pad" keeps the aspect ratio and fits the image inside the output.
        crop_fraction: The central fraction of each side that is kept after that.
        interpolation: One of `INTERPOLATIONS`.
        fill: The RGB color of the padding.
    """

    height: int
    width: int
    mode: ResizeMode = "crop"
    crop_fraction: float = 1.0
    interpolation: str = "bicubic"
    fill: Sequence[float] = (0.0, 0.0, 0.0)

    def __post_init__(self) -> None:
        if self.interpolation not in INTERPOLATIONS:
            raise ValueError(
                f"interpolation must be one of {INTERPOLATIONS}, got {self.interpolation!r}"
            )

    @property
    def square_size(self) -> int | None:
        """The output's side if it shows only the input's central square, and otherwise None."""
        if self.mode == "crop" and self.height == self.width:
            return self.height
        return None

    def __call__(self, images: Tensor) -> Tensor:
        """Resize `images` in [0, 1], from [..., 3, H, W] to [..., 3, height, width]."""
        if self.mode == "crop" and self.crop_fraction <= 1:
            return interpolate(self._crop(images), self.height, self.width, self.interpolation)
        height = math.floor(self.height / self.crop_fraction + FLOOR_TOLERANCE)
        width = math.floor(self.width / self.crop_fraction + FLOOR_TOLERANCE)
        if self.mode != "squash":
            ratios = images.shape[-2] / height, images.shape[-1] / width
            ratio = max(ratios) if self.mode == "pad" else min(ratios)
            height, width = (max(1, round(side / ratio)) for side in images.shape[-2:])
        return self._crop_or_pad(interpolate(images, height, width, self.interpolation))

    def _crop(self, images: Tensor) -> Tensor:
        """Opposite margins are equal, so that cropping commutes with 90° rotations."""
        height, width = images.shape[-2:]
        crop_height = min(height, width * self.height / self.width) * self.crop_fraction
        crop_width = min(width, height * self.width / self.height) * self.crop_fraction
        top = (height - max(1, round(crop_height))) // 2
        left = (width - max(1, round(crop_width))) // 2
        return images[..., top : height - top, left : width - left]

    def _crop_or_pad(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        if (height, width) == (self.height, self.width):
            return images
        padding = (*_split_padding(self.width - width), *_split_padding(self.height - height))
        fill = images.new_tensor(self.fill).view(3, 1, 1)
        is_inside = F.pad(images.new_ones(height, width), padding).bool()
        return F.pad(images, padding).where(is_inside, fill)


@dataclass(frozen=True)
class Preprocessing:
    """`resize`, then `(pixels - mean) / std`.

    Attributes:
        resize: The geometric step.
        mean: Per channel, for pixels in [0, 1].
        std: Per channel, for pixels in [0, 1].
    """

    resize: Resize
    mean: Sequence[float]
    std: Sequence[float]


def interpolate(images: Tensor, height: int, width: int, interpolation: str) -> Tensor:
    """Resize [..., 3, H, W] as Pillow's filter `interpolation` does, without rounding to 8 bits."""
    if images.shape[-2:] == (height, width):
        return images
    size = (height, width)
    batch = images.reshape(-1, *images.shape[-3:])
    if interpolation == "nearest":
        resized = F.interpolate(batch, size, mode="nearest-exact")
    elif interpolation == "bilinear":
        resized = F.interpolate(batch, size, mode="bilinear", antialias=True)
    else:
        if interpolation == "lanczos":  # torch implements it only on the CPU
            batch = batch.cpu()
        resized = F.interpolate(batch, size, mode=interpolation, antialias=True).clamp(0, 1)
    return resized.to(images.device).reshape(*images.shape[:-2], height, width)


def parse_timm_config(config: Mapping[str, Any]) -> Preprocessing:
    """Convert the result of `timm.data.resolve_data_config`."""
    _, height, width = config["input_size"]
    mean = _expand_to_rgb(config["mean"])
    mode = TIMM_MODES.get(config["crop_mode"], "crop")
    fill = tuple(round(255 * value) / 255 if mode == "pad" else 0.0 for value in mean)
    resize = Resize(height, width, mode, config["crop_pct"], config["interpolation"], fill)
    return Preprocessing(resize, mean, _expand_to_rgb(config["std"]))


def parse_open_clip_config(config: Mapping[str, Any]) -> Preprocessing:
    """Convert an open_clip model's `preprocess_cfg`. Missing keys take open_clip's defaults."""
    from open_clip.transform import PreprocessCfg

    settings = PreprocessCfg(**config)
    _, height, width = settings.input_size
    resize = Resize(
        height,
        width,
        OPEN_CLIP_MODES[settings.resize_mode],
        interpolation="bicubic" if settings.interpolation == "random" else settings.interpolation,
        fill=tuple(value / 255 for value in _expand_to_rgb(settings.fill_color)),
    )
    return Preprocessing(resize, _expand_to_rgb(settings.mean), _expand_to_rgb(settings.std))


def parse_image_processor(processor: BaseImageProcessor) -> Preprocessing | None:
    """Convert a transformers image processor.

    Args:
        processor: The processor, with its config loaded.

    Returns:
        The equivalent steps, or None if `Preprocessing` can't express them.
    """
    if hasattr(processor, "data_config"):  # a timm model in transformers' wrapper
        return parse_timm_config(processor.data_config)
    resize = _parse_resize(processor)
    if resize is None:
        return None
    return Preprocessing(resize, *parse_normalization(processor))


def parse_normalization(processor: BaseImageProcessor) -> tuple[Sequence[float], Sequence[float]]:
    """Return the mean and std, for pixels in [0, 1], that rescale and normalize as `processor`."""
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    mean = _expand_to_rgb(processor.image_mean if processor.do_normalize else 0)
    std = _expand_to_rgb(processor.image_std if processor.do_normalize else 1)
    return tuple(value / scale for value in mean), tuple(value / scale for value in std)


def parse_interpolation(processor: BaseImageProcessor) -> str:
    """Return the name of `processor`'s resampling filter.

    Args:
        processor: A transformers image processor.

    Returns:
        One of `INTERPOLATIONS`.

    Raises:
        ValueError: If torch has no such filter.
    """
    if processor.resample is None:
        return "bilinear"
    if processor.resample not in range(len(INTERPOLATIONS)):
        raise ValueError(f"resample must be one of {INTERPOLATIONS}, got {processor.resample!r}")
    return INTERPOLATIONS[processor.resample]


def _parse_resize(processor: BaseImageProcessor) -> Resize | None:
    from transformers import ConvNextImageProcessor
    from transformers.image_processing_backends import TorchvisionBackend

    is_convnext = type(processor) is ConvNextImageProcessor
    steps = ("_preprocess", "resize", "center_crop", "rescale_and_normalize")
    is_standard = all(
        getattr(type(processor), step, None) is getattr(TorchvisionBackend, step) for step in steps
    )
    if not (is_standard or is_convnext) or not processor.do_resize or processor.do_pad:
        return None
    size = processor.size
    crop = processor.crop_size if processor.do_center_crop else None
    interpolation = parse_interpolation(processor)
    if is_convnext:
        side = size.shortest_edge
        if crop is not None:
            return None
        if side >= CONVNEXT_SQUASH_SIZE:
            return Resize(side, side, "squash", 1.0, interpolation)
        return Resize(side, side, "crop", processor.crop_pct, interpolation)
    if crop is None:
        if not size.height:
            return None
        return Resize(size.height, size.width, "squash", 1.0, interpolation)
    if crop.height != crop.width or size.longest_edge or not size.shortest_edge:
        return None
    return Resize(crop.height, crop.width, "crop", crop.height / size.shortest_edge, interpolation)


def _expand_to_rgb(values: float | Sequence[float]) -> tuple[float, ...]:
    if not isinstance(values, Sequence):
        values = [values]
    return tuple(values) * 3 if len(values) == 1 else tuple(values)


def _split_padding(total: int) -> tuple[int, int]:
    """Round as torchvision's center crop does. A negative `total` crops."""
    before = total // 2 if total > 0 else round(total / 2)
    return before, total - before
