"""Load the clean images of VIAT in a given order, in worker processes if a GPU consumes them."""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fmc_utils.datasets.images import Photo
from fmc_utils.utils.device import runtime

PHOTO_SIZE = 224  # in pixels, as for renders; a `Photo` is loaded at this size
MAX_DEFAULT_WORKERS = 16
# Other start methods pickle the data set, and run the caller's script again in each worker.
START_METHOD = "fork" if sys.platform == "linux" else None

type Photos = Sequence[Photo | tuple[Tensor, int | None]]


@dataclass(frozen=True)
class CleanImages(Dataset[tuple[Tensor, int]]):
    """A data set of (image, class index) pairs.

    Attributes:
        photos: `Photo`s, or (image, class index) pairs.
        needs_labels: Whether a class index of None is an error. Otherwise it becomes 0.
    """

    photos: Photos
    needs_labels: bool

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        entry = self.photos[index]
        if isinstance(entry, Photo):
            image = entry.load(PHOTO_SIZE)
            label = entry.label
        else:
            image, label = entry
        if label is None and self.needs_labels:
            raise ValueError(f"photos[{index}] must have a label if recipe.distill is 0, got None")
        return image, int(label or 0)


def make_loader(
    dataset: CleanImages, index_batches: Iterable[Sequence[int]], workers: int | None, seed: int
) -> DataLoader[tuple[Tensor, int]]:
    """Make a loader of (images, class indices) batches, which are pinned if they go to CUDA.

    Args:
        dataset: The images.
        index_batches: The indices of each batch, in order. Workers consume them ahead of time.
        workers: The number of worker processes. By default one per core, up to 16, on Linux with
            CUDA, and otherwise none.
        seed: The seed of the workers' random number generators.

    Returns:
        A loader for one pass over `index_batches`.
    """
    is_copied_to_cuda = runtime().device.type == "cuda" and dataset[0][0].is_cpu
    if workers is None:
        core_count = os.process_cpu_count() or 1
        workers = min(core_count, MAX_DEFAULT_WORKERS) if is_copied_to_cuda and START_METHOD else 0
    return DataLoader(
        dataset,
        batch_sampler=map(list, index_batches),
        num_workers=workers,
        pin_memory=is_copied_to_cuda,
        multiprocessing_context=START_METHOD if workers else None,
        generator=torch.Generator().manual_seed(seed),  # leaves the global generator as it is
    )
