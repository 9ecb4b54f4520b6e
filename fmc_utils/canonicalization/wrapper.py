"""`Canonicalized` puts `canonicalize` in front of any vision model."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fmc_utils.canonicalization.containers import join_outputs, map_rows
from fmc_utils.canonicalization.core import canonicalize
from fmc_utils.canonicalization.frames import TransformChain
from fmc_utils.canonicalization.model_inputs import ExtraArguments, InputFormat
from fmc_utils.canonicalization.model_outputs import OutputFrame, invert_output
from fmc_utils.canonicalization.stages import Energies, Families, Searches, resolve_stages
from fmc_utils.images.geometry import resize
from fmc_utils.images.inverse_rotation import Size
from fmc_utils.images.io import ImageLike, Images, as_batch
from fmc_utils.models.adapter import ChannelValues, Model, Normalization
from fmc_utils.utils.batching import ImageBatch, batch_by_pixel_count, split_batch

SIZE_ERRORS = (AssertionError, RuntimeError, ValueError)  # how models reject an input's size


class Canonicalized(nn.Module):
    """A model that canonicalizes its input first, and answers in the input's frame.

    It takes what the model takes, and returns what the model returns: a tensor, a transformers
    `ModelOutput`, a dict, a tuple or a list. Boxes, masks, keypoints and dense maps in the layouts
    of torchvision and transformers are mapped back to the input's frame. If a rotation swaps width
    and height, and the model rejects that size, the image is resized to the input's size.

    Gradients reach the model and the input, but not the choice of parameters. The wrapper starts in
    the model's training mode. `to` and `half` convert the energies too, but `state_dict` holds only
    the model's weights.

    Args:
        model: A module or function that takes images [B, C, H, W], in any float dtype.
        family: A family, or a list of families to undo in order, as in `canonicalize`.
        energy: The energy, or a list with one per family. None selects the family's default.
        search: The search, or a list with one per family. None selects the family's default.
        gate: Keep an image unchanged unless another candidate is clearly best. If False, the
            lowest energy always wins.
        mean: The per-channel mean that the model's inputs are normalized with. Float tensors are
            then expected normalized, and other inputs are normalized for the model. By default,
            the model takes images in [0, 1].
        std: The corresponding standard deviation.

    Raises:
        TypeError: If `family` or `energy` has an unsupported type.
        ValueError: If a list has the wrong length, `energy` doesn't suit `family`, or `mean` or
            `std` is invalid.

    Example:
        >>> import fmc_utils as fmc
        >>> import torch
        >>> model = torch.nn.Flatten()  # any classifier
        >>> robust = fmc.Canonicalized(model, fmc.Rotation(4))
        >>> images = fmc.demo_photos()["palace"].load(224)[None]
        >>> robust(images.rot90(1, (2, 3))).equal(model(images))
        True
    """

    converts_inputs = True

    def __init__(
        self,
        model: Model,
        family: Families,
        energy: Energies = None,
        search: Searches = None,
        gate: bool = True,
        *,
        mean: ChannelValues | None = None,
        std: ChannelValues | None = None,
    ) -> None:
        super().__init__()
        stages = resolve_stages(family, energy, search, gate)
        self.model = model
        self.normalization = Normalization.from_arguments(mean, std)
        self.families = [stage.family for stage in stages]
        self.energies = nn.ModuleList(stage.energy.copy_if_shared() for stage in stages)
        self.searches = [stage.search for stage in stages]
        self.gate = gate
        self.training = getattr(model, "training", False)
        self.register_state_dict_post_hook(_remove_energy_keys)
        self.register_load_state_dict_pre_hook(_migrate_nested_keys)
        self.register_load_state_dict_pre_hook(_restore_energy_keys)

    def extra_repr(self) -> str:
        """Return the settings that `print` shows."""
        return f"families={self.families}, searches={self.searches}, gate={self.gate}"

    def forward(self, images: Images | None = None, *args: object, **kwargs: Any) -> Any:
        """Canonicalize `images`, and pass them through the model.

        Args:
            images: One image or several, in any form that `canonicalize` accepts, or as tensors
                with one channel. They may be passed as `pixel_values` instead.
            *args: Passed on to the model.
            **kwargs: Passed on to the model. A `pixel_mask` is transformed with its image.

        Returns:
            The model's output, in the input's frame. For one image it has no batch dimension.

        Raises:
            TypeError: If an image, or a part of the output, has an unsupported type.
            ValueError: If an image is invalid, an argument holds spatial targets, or the output
                can't be mapped back.
        """
        keyword = None
        if images is None:
            keyword = "pixel_values"
            if keyword not in kwargs:
                raise TypeError("forward needs images, as its first argument or as pixel_values")
            images = kwargs.pop(keyword)
        batch, is_single = as_batch(images)
        input_format = InputFormat.detect(batch[0], self.model, self.normalization)
        arguments = ExtraArguments(args, kwargs, len(batch), keyword)

        energies = list(self.energies)
        outputs = []
        index_groups = []
        first_index = 0
        for rgb_images in self._split_batch(batch, input_format, arguments):
            result = canonicalize(rgb_images, self.families, energies, self.searches, self.gate)
            for offsets in _group_by_size(result.image):
                indices = [first_index + offset for offset in offsets]
                transforms = [TransformChain(result.transforms[offset]) for offset in offsets]
                corrected = result.image
                if not isinstance(corrected, Tensor):
                    corrected = torch.stack([corrected[offset] for offset in offsets])
                sources = [batch[index] for index in indices]
                group_arguments = arguments.select_rows(indices)
                outputs.append(
                    self._call_model(corrected, sources, transforms, input_format, group_arguments)
                )
                index_groups.append(indices)
            first_index += len(rgb_images)
        output = join_outputs(outputs, index_groups)
        return map_rows(output, 1, lambda rows: rows[0]) if is_single else output

    def _split_batch(
        self, batch: Sequence[ImageLike], input_format: InputFormat, arguments: ExtraArguments
    ) -> Iterable[ImageBatch]:
        """Return RGB images in [0, 1], in groups that bound the memory where that is possible."""
        # Batch norm in training mode needs the caller's whole batch, and so may other arguments.
        keep_whole = self.training or arguments.has_tensors
        if isinstance(batch, Tensor):
            return map(input_format.to_rgb, [batch] if keep_whole else split_batch(batch))
        stream = map(input_format.to_rgb, batch)
        return [list(stream)] if keep_whole else batch_by_pixel_count(stream)

    def _call_model(
        self,
        corrected: Tensor,
        sources: Sequence[ImageLike],
        transforms: Sequence[TransformChain],
        input_format: InputFormat,
        arguments: ExtraArguments,
    ) -> object:
        """Run the model on corrected images of one size, and map its output back."""
        corrected_size: Size = (corrected.shape[2], corrected.shape[3])
        model_size = corrected_size
        inputs = input_format.to_model_input(corrected, sources, transforms)
        try:
            output = arguments.call(self.model, inputs, transforms)
        except SIZE_ERRORS as error:
            model_size = transforms[0].input_size
            if model_size == corrected_size or isinstance(error, torch.OutOfMemoryError):
                raise
            inputs = input_format.to_model_input(
                resize(corrected, *model_size), sources, transforms
            )
            output = arguments.call(self.model, inputs, transforms)
        # A model that returns its input itself, like nn.Identity, predicts nothing to map back.
        if output is inputs or not transforms[0].moves_pixels:
            return output
        frames = [OutputFrame(transform, corrected_size, model_size) for transform in transforms]
        return invert_output(output, frames)


def _remove_energy_keys(
    wrapper: Canonicalized, state_dict: dict[str, Tensor], prefix: str, _: object
) -> None:
    """Leave the frozen energies out of a state dict."""
    for name in [name for name in state_dict if name.startswith(f"{prefix}energies.")]:
        del state_dict[name]


def _restore_energy_keys(
    wrapper: Canonicalized, state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Add the energies' current weights, which a strict load would report as missing."""
    if "energies" in dict(wrapper.named_children()):  # `viat` detaches them from its copy
        state_dict.update(wrapper.energies.state_dict(prefix=f"{prefix}energies."))


def _migrate_nested_keys(
    wrapper: Canonicalized, state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Accept a state dict that has one `model.` level per family, as version 0.1.0 saved it."""
    if not isinstance(wrapper.model, nn.Module):
        return
    names = wrapper.model.state_dict()
    nested_prefix = prefix + "model." * len(wrapper.families)
    if all(nested_prefix + name in state_dict for name in names):
        values = {name: state_dict.pop(nested_prefix + name) for name in names}
        state_dict.update({f"{prefix}model.{name}": value for name, value in values.items()})


def _group_by_size(images: ImageBatch) -> list[list[int]]:
    indices_by_size: dict[torch.Size, list[int]] = {}
    for index, image in enumerate(images):
        indices_by_size.setdefault(image.shape, []).append(index)
    return list(indices_by_size.values())
