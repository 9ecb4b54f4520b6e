"""Convert between a wrapped model's inputs and the RGB images that `canonicalize` takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fmc_utils.canonicalization.containers import get_children, is_batched
from fmc_utils.canonicalization.frames import TransformChain
from fmc_utils.images.io import TOLERANCE, ImageLike, as_image
from fmc_utils.models.adapter import Model, Normalization, to_model_input

SPATIAL_KEYWORDS = {"boxes", "masks", "keypoints", "mask_labels", "input_boxes", "input_points"}
TEXT_KEYWORDS = {"input_ids", "attention_mask"}


@dataclass(frozen=True)
class InputFormat:
    """The channels, dtype and normalization of a batch, which the model's input keeps.

    Attributes:
        model: The wrapped model.
        normalization: That of the model's input, if any.
        channel_count: 1 or 3 for a tensor. None for other inputs, where the model decides.
        dtype: That of a float tensor, and otherwise float32.
    """

    model: Model
    normalization: Normalization | None
    channel_count: int | None
    dtype: torch.dtype

    @classmethod
    def detect(cls, image: ImageLike, model: Model, normalization: Normalization | None) -> Self:
        """Return the format of the batch that starts with `image`."""
        if not isinstance(image, Tensor):
            return cls(model, normalization, None, torch.float32)
        channel_count = 1 if _is_grayscale(image) else 3
        dtype = image.dtype if image.is_floating_point() else torch.float32
        return cls(model, normalization, channel_count, dtype)

    def to_rgb(self, image: ImageLike) -> Tensor:
        """Return an image or a batch tensor as unnormalized RGB, for `canonicalize` to validate."""
        if not isinstance(image, Tensor):
            return as_image(image)
        if self.normalization and image.is_floating_point() and image.ndim >= 3:
            # Rounding in half precision can leave a value slightly outside the range.
            tolerance = max(TOLERANCE, 2 * torch.finfo(image.dtype).eps)
            image = self.normalization.invert(image.float())
            clamped = image.clamp(0, 1)
            if (image - clamped).abs().max() > tolerance:
                raise ValueError(
                    "images must be normalized with mean and std, but undoing that gives the range "
                    f"[{image.min():.4g}, {image.max():.4g}] instead of [0, 1]"
                )
            image = clamped
        return image.expand(*image.shape[:-3], 3, -1, -1) if _is_grayscale(image) else image

    def to_model_input(
        self,
        corrected: Tensor,
        sources: Sequence[ImageLike],
        transforms: Sequence[TransformChain],
    ) -> Tensor:
        """Convert corrected images [B, 3, H, W] to the format of their `sources`."""
        inputs = to_model_input(
            corrected, self.model, self.normalization, self.channel_count, self.dtype
        )
        if self.normalization is None and self.channel_count == 3 and self.dtype == torch.float32:
            return inputs
        # An unchanged image skips the round trip, so that the model's output is exactly its own.
        rows = list(inputs)
        for index, (source, transform) in enumerate(zip(sources, transforms, strict=True)):
            if not isinstance(source, Tensor) or not source.is_floating_point():
                continue
            if transform.is_identity and source.shape == rows[index].shape:
                rows[index] = source.to(inputs)
        return torch.stack(rows)


@dataclass(frozen=True)
class ExtraArguments:
    """The arguments of `forward` other than the images.

    Attributes:
        args: The positional ones.
        kwargs: The keyword ones.
        batch_size: The number of images that they refer to.
        image_keyword: The keyword that the images were passed by, if any.
    """

    args: tuple[object, ...]
    kwargs: Mapping[str, Any]
    batch_size: int
    image_keyword: str | None

    @property
    def has_tensors(self) -> bool:
        """Whether any argument is a tensor or a list, and so may have an entry per image."""
        return any(isinstance(v, Tensor | list) for v in (*self.args, *self.kwargs.values()))

    def select_rows(self, indices: list[int]) -> Self:
        """Return the arguments for some of the images."""
        if len(indices) == self.batch_size:
            return self

        def select(name: str, value: Any) -> object:
            if name in TEXT_KEYWORDS:  # the number of prompts may equal that of images
                return value
            if is_batched(value, self.batch_size):
                return value[indices]
            if isinstance(value, list) and len(value) == self.batch_size:
                return [value[index] for index in indices]
            return value

        args = tuple(select("", value) for value in self.args)
        kwargs = {name: select(name, value) for name, value in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs, batch_size=len(indices))

    def call(self, model: Model, inputs: Tensor, transforms: Sequence[TransformChain]) -> object:
        """Call `model` on `inputs`, the images after `transforms`, with these arguments."""
        kwargs = dict(self.kwargs)
        if transforms[0].moves_pixels:
            pixel_mask = kwargs.pop("pixel_mask", None)
            _reject_spatial_values("args", self.args, transforms[0])
            _reject_spatial_values("kwargs", kwargs, transforms[0])
            if pixel_mask is not None:
                kwargs["pixel_mask"] = _transform_pixel_masks(pixel_mask, transforms, inputs)
        if self.image_keyword:
            return model(*self.args, **{self.image_keyword: inputs}, **kwargs)
        return model(inputs, *self.args, **kwargs)


def _is_grayscale(image: Tensor) -> bool:
    return image.ndim >= 3 and image.shape[-3] == 1


def _reject_spatial_values(name: object, value: object, transform: TransformChain) -> None:
    is_dense = isinstance(value, Tensor) and value.shape[-2:] == transform.input_size
    if value is not None and (is_dense or name in SPATIAL_KEYWORDS):
        raise ValueError(
            f"The argument {name!r} is in the input's frame, and Canonicalized transforms only the "
            "images. Call the model itself with spatial targets or prompts."
        )
    for key, child in (get_children(value) or {}).items():
        _reject_spatial_values(key if isinstance(key, str) else name, child, transform)


def _transform_pixel_masks(
    masks: Tensor, transforms: Sequence[TransformChain], inputs: Tensor
) -> Tensor:
    """Transform transformers' [B, H, W] masks of the pixels that aren't padding."""
    rows = []
    for mask, transform in zip(masks, transforms, strict=True):
        # The padding is transformed, so that the corners that a rotation adds count as image.
        padding = transform.transform_mask((mask == 0).float())
        rows.append(F.interpolate(padding[None, None], inputs.shape[-2:])[0, 0] < 0.5)
    return torch.stack(rows).to(masks.dtype)
