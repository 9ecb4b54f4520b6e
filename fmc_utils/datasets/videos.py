"""Frame sequences of one object, in the CO3D v2 layout or in plain directories."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fmc_utils.datasets.images import has_image_extension, require_directory, walk_directory
from fmc_utils.images.geometry import crop_center_square, object_crop
from fmc_utils.images.io import load_image_with_alpha
from fmc_utils.utils.files import PathLike
from fmc_utils.utils.validation import validate_integer

MAX_BLANK_RANGE = 2 / 255  # a frame is blank if no channel varies by more than this
MASK_THRESHOLD = 0.5  # a mask is empty if no value exceeds it
MAX_ASPECT_RATIO_ERROR = 0.02  # relative, between a frame and its mask
FRAME_SIZE = 256  # pixels, as from `object_crop`

type SkipReason = Literal["blank", "empty mask", "unreadable"]


@dataclass(frozen=True)
class Frames:
    """The loaded frames of a `Video`.

    Attributes:
        images: The usable frames, each float RGB [3, 256, 256] in [0, 1].
        names: The filename of each of `images`.
        skipped: The reason why each other frame was skipped, by filename.
        unmasked: The number of frames that kept their background, because they have no mask.
    """

    images: list[Tensor] = field(repr=False)
    names: list[str] = field(repr=False)
    skipped: dict[str, SkipReason]
    unmasked: int


@dataclass(frozen=True)
class Video:
    """A reference to a sequence of frames, as `find_videos` returns it.

    Attributes:
        name: The sequence's POSIX path relative to the searched directory, or the name of that
            directory if it is the sequence itself.
        category: The name of the sequence's parent directory, with `_` as a space.
        files: The paths of each frame and of its mask, if it has one, in order.
    """

    name: str
    category: str
    files: tuple[tuple[Path, Path | None], ...] = field(repr=False)

    def load(self, n: int | None = None) -> Frames:
        """Load frames, masked onto white and cropped as for Zero123 (see `object_crop`).

        A frame with neither a mask nor transparency is cropped to its central square.

        Args:
            n: The maximum number of frames to read, evenly spaced. By default, all.

        Returns:
            The usable frames, and the reasons for skipping the others.

        Raises:
            ValueError: If `n` is not a positive integer, or a mask's aspect ratio differs from
                its frame's.
        """
        frame_count = len(self.files)
        if n is not None:
            validate_integer("n", n)
            frame_count = min(n, frame_count)
        images = []
        names = []
        skipped: dict[str, SkipReason] = {}
        unmasked_count = 0
        for index in np.linspace(0, len(self.files) - 1, frame_count).round().astype(int):
            path, mask_path = self.files[index]
            try:
                image, mask = _load_frame(path, mask_path)
            except ValueError:
                skipped[path.name] = "unreadable"
                continue
            channel_ranges = image.amax((1, 2)) - image.amin((1, 2))
            if channel_ranges.max() <= MAX_BLANK_RANGE:
                skipped[path.name] = "blank"
                continue
            if mask.max() <= MASK_THRESHOLD:
                skipped[path.name] = "empty mask"
                continue
            names.append(path.name)
            if mask_path is None and mask.min() == 1:
                unmasked_count += 1
                images.append(crop_center_square(image, FRAME_SIZE))
            else:
                images.append(object_crop(image, _resize_mask(mask, image, path)))
        return Frames(images, names, skipped, unmasked_count)


def _load_frame(path: Path, mask_path: Path | None) -> tuple[Tensor, Tensor]:
    """Load an image [3, H, W] and its mask [1, h, w], which by default is its alpha channel."""
    image, mask = load_image_with_alpha(path).split(3)
    if mask_path:  # white on black, or opaque on transparent
        rgb, alpha = load_image_with_alpha(mask_path).split(3)
        mask = alpha if alpha.min() < 1 else rgb.amax(0, keepdim=True)
    return image, mask


def _resize_mask(mask: Tensor, image: Tensor, path: Path) -> Tensor:
    """Resize a mask [1, h, w] to the [H, W] of `image`, which was loaded from `path`."""
    mask_height, mask_width = mask.shape[1:]
    height, width = image.shape[1:]
    if abs(mask_height / mask_width * width / height - 1) > MAX_ASPECT_RATIO_ERROR:
        raise ValueError(
            f"{path} is {[height, width]} px, but its mask is {[mask_height, mask_width]}."
        )
    return F.interpolate(mask[None], (height, width), mode="nearest-exact")[0, 0]


def find_videos(folder: PathLike) -> list[Video]:
    """Find the frame sequences in a directory tree.

    A sequence is a directory of images, or a directory with an `images/` subdirectory, as in
    CO3D v2. A frame's mask is the file with the same stem in the sequence's `masks/`.

    Args:
        folder: The top directory, which may itself be a sequence.

    Returns:
        The sequences, in sorted top-down order.

    Raises:
        FileNotFoundError: If `folder` doesn't exist or contains no frames.
    """
    root = require_directory(folder)
    videos = []
    for directory, subdirectories, _ in walk_directory(root):
        co3d_frames = _list_images(directory / "images") if "images" in subdirectories else []
        frames = co3d_frames or _list_images(directory)
        mask_paths = _list_images(directory / "masks") if "masks" in subdirectories else []
        masks_by_stem = {path.stem: path for path in mask_paths}
        if co3d_frames:
            subdirectories.clear()  # the others hold masks and depth maps
        elif "masks" in subdirectories:
            subdirectories.remove("masks")
        if not frames:
            continue
        name = root.resolve().name if directory == root else directory.relative_to(root).as_posix()
        category = directory.absolute().parent.name.replace("_", " ")
        files = tuple((path, masks_by_stem.get(path.stem)) for path in frames)
        videos.append(Video(name, category, files))
    if not videos:
        raise FileNotFoundError(f"The directory {root} contains no frames.")
    return videos


def _list_images(directory: Path) -> list[Path]:
    """List images in natural order, so that frame2 precedes frame10."""

    def pad_numbers(path: Path) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), path.name)

    paths = [path for path in directory.glob("[!.]*") if has_image_extension(path)]
    return sorted(paths, key=pad_numbers)
