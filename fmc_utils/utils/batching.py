"""Group images into batches, and map a function over them."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from fmc_utils.utils.device import runtime

type ImageBatch = Tensor | Sequence[Tensor]  # [B, C, H, W], or B images that may differ in shape

MODEL_PIXELS = 224 * 224  # the image size that `Runtime.batch_size` refers to


def get_batch_size(size: int) -> int:
    """Return the batch size for `size` × `size` inputs to a memory-bound network like a UNet."""
    return max(1, int(runtime().batch_size * min(1, MODEL_PIXELS / size**2)))


def batch_by_pixel_count(images: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Yield batches of similar pixel counts, so that a large image forms its own batch."""
    limit = runtime().batch_size * MODEL_PIXELS
    batch = []
    pixel_count = 0
    for image in images:
        batch.append(image)
        pixel_count += _count_pixels(image)
        if pixel_count >= limit:
            yield batch
            batch = []
            pixel_count = 0
    if batch:
        yield batch


def split_batch(images: Iterable[Tensor]) -> Iterator[ImageBatch]:
    """Yield the batches of `batch_by_pixel_count`, each as one tensor if it is uniform."""
    if not isinstance(images, Tensor):
        return map(stack_if_uniform, batch_by_pixel_count(images))
    limit = runtime().batch_size * MODEL_PIXELS
    return iter(images.split(math.ceil(limit / _count_pixels(images))))


def stack_if_uniform(tensors: Sequence[Tensor]) -> Tensor | list[Tensor]:
    """Stack tensors of one shape, dtype and device, or else list them. One tensor isn't copied."""
    if len(set(map(_get_layout, tensors))) > 1:
        return list(tensors)
    return _stack(tensors)


def map_groups[T](
    function: Callable[[Tensor, Sequence[T]], ImageBatch],
    images: ImageBatch,
    values: Sequence[T],
    key: Callable[[T], Hashable] = lambda value: None,
) -> ImageBatch:
    """Call a function once for each group of images that have the same shape and key.

    Args:
        function: Maps a group [n, C, H, W] and its n values to n images.
        images: B images.
        values: One argument of `function` per image.
        key: Maps a value to its group. By default, only the shape matters.

    Returns:
        The B outputs in the order of `images`, as one tensor if their shapes match.
    """
    keys = list(map(key, values))
    if isinstance(images, Tensor) and len(set(keys)) == 1:
        return function(images, values)
    rows = list(images)
    for indices in _group_indices(zip(keys, map(_get_layout, rows), strict=True)):
        group = _stack([rows[index] for index in indices])
        outputs = function(group, [values[index] for index in indices])
        for index, output in zip(indices, outputs, strict=True):
            rows[index] = output
    return stack_if_uniform(rows)


def move_batch(images: ImageBatch, device: torch.device | None) -> ImageBatch:
    """Return `images` on `device`, or unchanged if that is None."""
    if device is None:
        return images
    if isinstance(images, Tensor):
        return images.to(device)
    return [image.to(device) for image in images]


def map_shapes(function: Callable[[Tensor], Tensor], images: ImageBatch) -> ImageBatch:
    """Call a function of [n, C, H, W] once per shape, and stack its outputs if they are uniform."""
    if isinstance(images, Tensor):
        return function(images)
    return map_groups(lambda group, _: function(group), images, range(len(images)))


def map_batches(
    function: Callable[[Tensor], Tensor],
    images: Iterable[ImageBatch],
    batch_size: int | None = None,
) -> Tensor:
    """Apply a batched function to a stream of images that may differ in shape.

    Args:
        function: Maps [B, C, H, W] to [B, ...]. It receives a copy of the images.
        images: Single images [C, H, W] or batches, which are consumed lazily and regrouped.
        batch_size: The number of 224 × 224 images per call. The default is that of `runtime`.

    Returns:
        The outputs [N, ...], in the order of `images`.
    """
    limit = (batch_size or runtime().batch_size) * MODEL_PIXELS
    return torch.cat([_map_by_shape(function, parts) for parts in _regroup(images, limit)])


def _count_pixels(images: Tensor) -> int:
    """Return the pixel count of one image, which a model may upscale to `MODEL_PIXELS`."""
    return max(images.shape[-2:].numel(), MODEL_PIXELS)


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


def _get_layout(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.device


def _group_indices(keys: Iterable[Hashable]) -> Iterable[list[int]]:
    indices_by_key: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        indices_by_key.setdefault(key, []).append(index)
    return indices_by_key.values()


def _regroup(images: Iterable[ImageBatch], limit: int) -> Iterator[list[Tensor]]:
    """Yield lists of batches [n, C, H, W]. Each list ends with the image that reaches `limit`."""
    tensors = chain.from_iterable([item] if isinstance(item, Tensor) else item for item in images)
    parts = []
    pixel_count = 0
    for tensor in tensors:
        remainder: Tensor | None = tensor[None] if tensor.ndim == 3 else tensor
        while remainder is not None:
            capacity = math.ceil((limit - pixel_count) / _count_pixels(remainder))
            part = remainder
            remainder = None
            if len(part) > capacity:
                part, remainder = part.split([capacity, len(part) - capacity])
            parts.append(part)
            pixel_count += len(part) * _count_pixels(part)
            if pixel_count >= limit:
                yield parts
                parts = []
                pixel_count = 0
    if parts:
        yield parts


def _map_by_shape(function: Callable[[Tensor], Tensor], parts: list[Tensor]) -> Tensor:
    groups = list(_group_indices((part.shape[1:], part.device) for part in parts))
    outputs = [function(torch.cat([parts[index] for index in indices])) for indices in groups]
    if len(outputs) == 1:
        return outputs[0]
    outputs_by_index: dict[int, Tensor] = {}
    for indices, output in zip(groups, outputs, strict=True):
        lengths = [len(parts[index]) for index in indices]
        outputs_by_index.update(zip(indices, output.split(lengths), strict=True))
    return torch.cat([outputs_by_index[index] for index in range(len(parts))])
