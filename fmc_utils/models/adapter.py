"""Adapt RGB images in [0, 1] to what a user's model takes, and its output to class scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

type Model = Callable[..., object]
type ChannelValues = float | Sequence[float] | Tensor

LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow and torchvision
SCORE_KEYS = ("logits", "logits_per_image")


@dataclass(frozen=True)
class Normalization:
    """The per-channel `(image - mean) / std` that a model's inputs have undergone.

    Attributes:
        mean: One value for all channels, or three.
        std: As many positive values.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_arguments(cls, mean: ChannelValues | None, std: ChannelValues | None) -> Self | None:
        """Validate a user's `mean` and `std`.

        Args:
            mean: A number, or one number per channel.
            std: The same.

        Returns:
            The normalization, or None if both are None.

        Raises:
            ValueError: If only one is given, or a value or a length is invalid.
        """
        if mean is None and std is None:
            return None
        if mean is None or std is None:
            raise ValueError(f"mean and std must be given together, got {mean=} and {std=}")
        means = torch.as_tensor(mean, dtype=torch.float64, device="cpu").flatten()
        stds = torch.as_tensor(std, dtype=torch.float64, device="cpu").flatten()
        if len(means) not in (1, 3) or not means.isfinite().all():
            raise ValueError(f"mean must be 1 or 3 finite numbers, got {means.tolist()}")
        if len(stds) not in (1, 3) or not (stds.isfinite() & (stds > 0)).all():
            raise ValueError(f"std must be 1 or 3 positive numbers, got {stds.tolist()}")
        return cls(tuple(means.tolist()), tuple(stds.tolist()))

    def apply(self, images: Tensor) -> Tensor:
        """Normalize [..., C, H, W]."""
        mean, std = self._get_tensors(images)
        return (images - mean) / std

    def invert(self, images: Tensor) -> Tensor:
        """Undo the normalization of [..., C, H, W]."""
        mean, std = self._get_tensors(images)
        return images * std + mean

    def _get_tensors(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if max(len(self.mean), len(self.std)) > images.shape[-3]:
            raise ValueError(f"mean and std must have 1 value for grayscale images, got {self}")
        mean = images.new_tensor(self.mean)
        std = images.new_tensor(self.std)
        return mean[:, None, None], std[:, None, None]


def to_model_input(
    images: Tensor,
    model: Model,
    normalization: Normalization | None,
    channel_count: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Convert images to a model's channels, normalization, device and dtype.

    Args:
        images: RGB [B, 3, H, W] in [0, 1].
        model: A module or a function.
        normalization: The normalization that the model expects, if any.
        channel_count: 1 or 3. By default, 1 if the model starts with a one-channel convolution.
        dtype: The dtype for a model that has no weights to tell it by.

    Returns:
        Shape [B, C, H, W], differentiable in `images`.
    """
    is_rgb = images.ndim > 2 and images.shape[-3] == 3
    if is_rgb and (channel_count or _get_channel_count(model)) == 1:
        images = (images * images.new_tensor(LUMA_WEIGHTS)[:, None, None]).sum(-3, keepdim=True)
    if normalization:
        images = normalization.apply(images)
    weight = None
    if isinstance(model, nn.Module) and not _converts_inputs(model):
        weight = next((p for p in model.parameters() if p.is_floating_point()), None)
    return images.to(dtype) if weight is None else images.to(weight.device, weight.dtype)


def extract_class_scores(output: object) -> Tensor:
    """Find the class scores in a classifier's output.

    Args:
        output: A tensor or an array; a mapping or an object with `logits`; a mapping with one
            tensor of shape [B, classes]; or a tuple or list that starts with the scores.

    Returns:
        The scores as the model returned them, without a check of their shape.

    Raises:
        TypeError: If the scores can't be identified.
    """
    for key in SCORE_KEYS:
        scores = output.get(key) if isinstance(output, Mapping) else getattr(output, key, None)
        if isinstance(scores, Tensor):
            return scores
    if isinstance(output, Mapping):
        matrices = [v for v in output.values() if isinstance(v, Tensor) and v.ndim == 2]
        if len(matrices) != 1:
            raise TypeError(
                "The model's output must have the key 'logits', or exactly one tensor of shape "
                f"[B, classes], got the keys {list(output)}"
            )
        return matrices[0]
    if isinstance(output, tuple | list) and output and isinstance(output[0], Tensor):
        return output[0] if output[0].ndim > 1 else torch.stack(list(output))
    try:
        return torch.as_tensor(output)
    except TypeError, ValueError, RuntimeError:
        raise TypeError(
            f"The model must return class scores, got {type(output).__name__}"
        ) from None


class ClassifierAdapter(nn.Module):
    """Any classifier, as a module from RGB images [B, 3, H, W] in [0, 1] to scores [B, classes].

    Args:
        model: A module or a function, in any float dtype, whose output `extract_class_scores`
            accepts.
        mean: The mean that the model's inputs are normalized with, if they are. For a
            `Canonicalized` model, the default is its own.
        std: The corresponding standard deviation.
    """

    converts_inputs = True

    def __init__(
        self, model: Model, mean: ChannelValues | None = None, std: ChannelValues | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.normalization = Normalization.from_arguments(mean, std)
        own_normalization = getattr(model, "normalization", None)
        if isinstance(own_normalization, Normalization) and not isinstance(model, type(self)):
            self.normalization = self.normalization or own_normalization
        self.training = getattr(model, "training", False)

    def forward(self, images: Tensor) -> Tensor:
        """Return the float32 scores of `images`, on the device that the model returns them on."""
        if images.dtype == torch.uint8:
            images = images / 255
        inputs = to_model_input(images, self.model, self.normalization, dtype=images.dtype)
        return extract_class_scores(self.model(inputs)).float()


def _converts_inputs(model: nn.Module) -> bool:
    """Whether the model is, or contains, one of this package's, which take any float dtype."""
    return any(getattr(module, "converts_inputs", False) for module in model.modules())


def _get_channel_count(model: Model) -> int:
    while getattr(model, "converts_inputs", False) and hasattr(model, "model"):
        model = model.model  # a wrapper passes on the channels that it gets
    if not isinstance(model, nn.Module) or _converts_inputs(model):
        return 3
    first_layer = next((m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)), None)
    return 1 if isinstance(first_layer, nn.Conv2d) and first_layer.in_channels == 1 else 3
