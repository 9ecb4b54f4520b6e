"""Traverse the nested containers that models return, and join those of several batches."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

CONSTANT_TYPES = (str, bytes, Number, type(None))


def get_children(node: Any) -> dict[Any, object] | None:
    """Return the entries of a mapping, dataclass, tuple or list by key, or None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if isinstance(node, tuple | list):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    return None


def rebuild_container(template: Any, children: dict[Any, object]) -> object:
    """Return a container of the same type as `template`, with other entries."""
    if dataclasses.is_dataclass(template) or hasattr(template, "_fields"):
        return type(template)(**children)  # includes transformers' ModelOutput
    if isinstance(template, Mapping):
        return type(template)(children)  # type: ignore[call-arg]
    return type(template)(children.values())


def is_batched(node: object, batch_size: int) -> bool:
    """Return whether `node` is a tensor with one row per image."""
    return isinstance(node, Tensor) and node.ndim > 0 and len(node) == batch_size


def is_per_image_list(node: object, batch_size: int) -> bool:
    """Return whether `node` has one entry per image, as opposed to several batched outputs."""
    if not isinstance(node, list) or len(node) != batch_size:
        return False
    if all(isinstance(entry, Mapping) and "boxes" in entry for entry in node):
        return all(entry["boxes"].ndim == 2 for entry in node)  # torchvision's detectors
    return not all(_has_batched_tensor(entry, batch_size) for entry in node)


def map_rows(
    node: object, batch_size: int, function: Callable[[Tensor | list[object]], object]
) -> object:
    """Apply `function` to each batched tensor and per-image list inside `node`."""
    if is_batched(node, batch_size) or is_per_image_list(node, batch_size):
        return function(node)  # type: ignore[arg-type]
    children = get_children(node)
    if children is None:
        return node
    mapped = {key: map_rows(child, batch_size, function) for key, child in children.items()}
    return rebuild_container(node, mapped)


def join_outputs(outputs: Sequence[Any], index_groups: Sequence[Sequence[int]]) -> object:
    """Join a model's outputs for several groups of images, as if from one call.

    Args:
        outputs: One output per group, all with the same structure.
        index_groups: The indices of each group's images in the whole batch.

    Returns:
        The same structure. Rows are concatenated in the batch's order, or listed if their shapes
        differ. Scalars, such as a loss, are averaged over the images.

    Raises:
        ValueError: If a value has no row per image, and differs between groups.
    """
    first = outputs[0]
    if len(outputs) == 1:
        return first
    sizes = [len(indices) for indices in index_groups]
    order = torch.tensor([index for indices in index_groups for index in indices]).argsort()
    is_tensor = all(map(is_batched, outputs, sizes, strict=True))
    if is_tensor and all(output.shape[1:] == first.shape[1:] for output in outputs):
        return torch.cat(list(outputs))[order]
    if is_tensor or all(map(is_per_image_list, outputs, sizes, strict=True)):
        rows = [row for output in outputs for row in output]
        return [rows[index] for index in order.tolist()]
    children = [get_children(output) for output in outputs]
    if children[0] is not None:
        joined = {
            key: join_outputs([group[key] for group in children if group], index_groups)
            for key in children[0]
        }
        return rebuild_container(first, joined)
    if isinstance(first, Tensor) and first.ndim == 0:
        return sum(output * size for output, size in zip(outputs, sizes, strict=True)) / sum(sizes)
    if isinstance(first, Tensor) and all(torch.equal(output, first) for output in outputs):
        return first
    if isinstance(first, CONSTANT_TYPES) and all(output == first for output in outputs):
        return first
    description = list(first.shape) if isinstance(first, Tensor) else type(first).__name__
    raise ValueError(
        f"The images needed {len(outputs)} calls of the model, whose outputs can't be joined: "
        f"one of them ({description}) has no row per image. Pass the images one at a time."
    )


def _has_batched_tensor(node: object, batch_size: int) -> bool:
    children = get_children(node)
    if children is None:
        return is_batched(node, batch_size)
    return any(_has_batched_tensor(child, batch_size) for child in children.values())
