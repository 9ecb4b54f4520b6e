"""Read a user's labelled data set: class directories, `Photo`s, or (image, label) pairs."""

import operator
import os
import reprlib
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from torch import Tensor

from fmc_utils.datasets.images import Photo, class_photos, require_directory
from fmc_utils.datasets.sampling import sample
from fmc_utils.images.geometry import crop_center_square
from fmc_utils.images.io import ImageLike, as_image
from fmc_utils.models.adapter import Normalization
from fmc_utils.models.labels import ClassNames, find_label, get_imagenet_classes, list_class_names
from fmc_utils.utils.files import PathLike
from fmc_utils.utils.validation import validate_integer

MAX_IMAGE_SIZE = 4096  # pixels
RANGE_CHECK_COUNT = 32  # the number of images that tell whether a data set is normalized
RANGE_TOLERANCE = 0.01


class IndexedDataset(Protocol):
    """A list or a map-style torch data set, which also has a length."""

    def __getitem__(self, index: int, /) -> Any:
        """Return an (image, label) pair, a mapping with those keys, or a `Photo`."""


def list_class_photos(
    directory: PathLike, class_names: ClassNames | None = None
) -> tuple[list[Photo], list[str]]:
    """List the images in class directories, labelled with a model's class indices.

    Args:
        directory: Has one subdirectory per class, named by the class's name, wnid or index. It
            need not have every class.
        class_names: The model's classes. By default, ImageNet's if every subdirectory is named by
            a wnid, and otherwise the subdirectories' names.

    Returns:
        The labelled images, and the class names that the labels index.

    Raises:
        FileNotFoundError: If `directory` is missing or has no images.
        ValueError: If an image is outside the class directories, or one of those matches no class
            or several.
    """
    from timm.data import ImageNetInfo

    root = require_directory(directory)
    try:
        photos, directory_names = class_photos(".", root)
    except ValueError as error:
        raise ValueError(f"dataset must be labelled by class directories: {error}") from None
    subdirectories = sorted({photo.name.partition("/")[0] for photo in photos})
    wnid_labels = {wnid: label for label, wnid in enumerate(ImageNetInfo().label_names())}
    has_wnids = wnid_labels.keys() >= set(subdirectories)
    if class_names is None and not has_wnids:
        return photos, directory_names
    names = get_imagenet_classes() if class_names is None else list_class_names(class_names)
    if has_wnids and len(names) == len(wnid_labels) and names[0].startswith("tench"):
        labels = wnid_labels
    else:
        labels = {name: _match_class(name, names) for name in subdirectories}
    return [replace(photo, label=labels[photo.name.partition("/")[0]]) for photo in photos], names


def _match_class(directory_name: str, class_names: list[str]) -> int:
    if class_names.count(directory_name) == 1:  # a numeric name takes precedence over an index
        return class_names.index(directory_name)
    try:
        return find_label(directory_name, class_names)
    except ValueError as error:
        raise ValueError(
            f"The class directory {directory_name!r} must match one of the model's classes, "
            f"{reprlib.repr(class_names)}, by name, wnid or index: {error}"
        ) from None


@dataclass(frozen=True)
class Sample:
    """A reference to one labelled image.

    Attributes:
        name: The name of a `Photo`, and otherwise the index in the data set.
        entry: The element of a list, or None if it must be read from the data set.
    """

    name: str
    entry: object = None


@dataclass(frozen=True)
class SampleReader:
    """Loads the images and labels of `Sample`s.

    Attributes:
        dataset: The data set, unless the samples hold their entries.
        size: If given, each image's central square is resized to this side, in pixels.
        normalization: The normalization that the data set has applied to its tensors, if any.
    """

    dataset: IndexedDataset | None
    size: int | None
    normalization: Normalization | None = None

    def read(self, sample: Sample) -> tuple[ImageLike, int]:
        """Return a sample's unconverted image and its label. Raise `ValueError` if it has none."""
        entry = sample.entry if self.dataset is None else self.dataset[int(sample.name)]
        match entry:
            case Photo():
                image, label = entry.path, entry.label
            case {"image": image, "label": label} | (image, label):
                pass
            case _:
                raise ValueError(
                    "dataset must be labelled, with (image, label) pairs or Photos, got "
                    f"{type(entry).__name__} for item {sample.name}"
                )
        try:
            return image, operator.index(label)  # type: ignore[arg-type]
        except TypeError:
            raise ValueError(
                "dataset must be labelled with integer class indices, got the label "
                f"{reprlib.repr(label)} for item {sample.name}"
            ) from None

    def load(self, sample: Sample) -> tuple[Tensor, int]:
        """Return a sample's RGB image, [3, H, W] in [0, 1], and its label."""
        source, label = self.read(sample)
        if isinstance(source, Tensor) and source.ndim == 3:
            source = source.detach()
            if self.normalization:
                source = self.normalization.invert(source.float())
            if len(source) == 1:
                source = source.expand(3, -1, -1)
        try:
            image = as_image(source)
        except ValueError as error:
            raise ValueError(f"Item {sample.name} of dataset is invalid: {error}") from None
        return (crop_center_square(image, self.size) if self.size else image), label

    def detect_normalization(
        self, samples: Sequence[Sample], normalization: Normalization | None
    ) -> Self:
        """Return a reader that inverts `normalization` if the first tensors exceed [0, 1]."""
        if normalization is None:
            return self
        for image, _ in map(self.read, samples[:RANGE_CHECK_COUNT]):
            if not isinstance(image, Tensor) or not image.is_floating_point():
                continue
            if abs(image - 0.5).max() > 0.5 + RANGE_TOLERANCE:
                return replace(self, normalization=normalization)
        return self


def select_samples(
    dataset: IndexedDataset, image_count: int | None, size: int | None, seed: int
) -> tuple[list[Sample], SampleReader]:
    """Select a random subset of a data set, without loading it.

    Args:
        dataset: A list or a map-style torch data set.
        image_count: The number of samples, or None for all.
        size: The side to crop and resize images to, or None to keep them as they are.
        seed: The seed of the subset.

    Returns:
        The samples, in the data set's order, and their reader.

    Raises:
        TypeError: If `dataset` has no length or can't be indexed.
        ValueError: If `dataset` is empty, or `image_count` or `size` is out of bounds.
    """
    is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    if not is_indexed or isinstance(dataset, Mapping | str | os.PathLike):
        raise TypeError(
            "dataset must be a directory, a list or a torch Dataset with a length, "
            f"got {type(dataset).__name__}"
        )
    dataset_size = len(dataset)  # type: ignore[arg-type]
    if dataset_size == 0:
        raise ValueError("dataset must have at least one image, got none")
    if image_count is not None:
        validate_integer("image_count", image_count, maximum=dataset_size)
    if size is not None:
        validate_integer("size", size, maximum=MAX_IMAGE_SIZE)
    samples = [Sample(str(index)) for index in range(dataset_size)]
    samples = sample(samples, image_count, seed)
    if not isinstance(dataset, list | tuple):
        return samples, SampleReader(dataset, size)
    entries = [dataset[int(item.name)] for item in samples]
    samples = [
        Sample(entry.name if isinstance(entry, Photo) else item.name, entry)
        for item, entry in zip(samples, entries, strict=True)
    ]
    return samples, SampleReader(None, size)
