"""Labelled images: data sets in class directories, and linear camera images."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image
from torch import Tensor

from fmc_utils.images.geometry import crop_center_square
from fmc_utils.images.io import load_image
from fmc_utils.models.labels import get_imagenet_classes
from fmc_utils.utils.file_tables import POSITIVE_NUMBER, read_file_table
from fmc_utils.utils.files import PathLike

IMAGE_FORMATS = {"AVIF", "HEIF", "JPEG", "JPEG2000", "MPO", "WEBP"}
IMAGE_FORMATS |= {"BMP", "GIF", "PNG", "PPM", "TGA", "TIFF"}
HEIF_EXTENSIONS = {".heic", ".heics", ".heif", ".heifs", ".hif"}
SYSTEM_DIRECTORY_NAMES = {
    "__MACOSX",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
}


@dataclass(frozen=True)
class Photo:
    """A reference to an image file.

    Attributes:
        name: An identifier that is the same on every machine, such as a relative path.
        path: The file's path.
        label: The class index, or None if it is unknown.
    """

    name: str
    path: Path
    label: int | None = None

    def load(self, size: int | None = None) -> Tensor:
        """Load the image.

        Args:
            size: If given, the central square is cropped and resized to this side, in pixels.

        Returns:
            A float RGB image in [0, 1], as [3, H, W] or [3, size, size].

        Raises:
            FileNotFoundError: If the file doesn't exist.
            ValueError: If the file can't be decoded.
        """
        image = load_image(self.path)
        return crop_center_square(image, size) if size else image


def folder_photos(
    folder: PathLike,
    exclude_directory: PathLike | None = None,
    on_error: Callable[[OSError], None] | None = None,
) -> list[Photo]:
    """List the images in a directory tree, which is traversed as `walk_directory` does.

    Args:
        folder: The top directory.
        exclude_directory: A directory to omit.
        on_error: Called with the error of each subdirectory that can't be listed. By default the
            error is raised, except for a file system's `lost+found`.

    Returns:
        The images, sorted by their names, which are POSIX paths relative to `folder`.

    Raises:
        FileNotFoundError: If `folder` doesn't exist or contains no images.
    """
    root = require_directory(folder)
    paths = {
        path.relative_to(root).as_posix(): path
        for parent, _, files in walk_directory(root, exclude_directory, on_error)
        for path in (parent / file for file in files)
        if has_image_extension(path)
    }
    if not paths:
        raise FileNotFoundError(f"The directory {root} contains no images.")
    return [Photo(name, paths[name]) for name in sorted(paths)]


def walk_directory(
    root: Path,
    exclude_directory: PathLike | None = None,
    on_error: Callable[[OSError], None] | None = None,
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Traverse a tree top-down in sorted order, without hidden entries and system directories.

    A symbolic link is followed unless it points to a directory that contains the link or `root`.

    Args:
        root: The top directory.
        exclude_directory: A directory to omit, along with links into it.
        on_error: Called with the error of each subdirectory that can't be listed, which is then
            skipped. By default the error is raised, except for a file system's `lost+found`.

    Yields:
        A directory, its subdirectories' names, which the caller may prune, and its files' names.

    Raises:
        OSError: If `root` can't be listed, or a subdirectory can't and `on_error` is None.
    """

    def handle_error(error: OSError) -> None:
        directory = Path(error.filename)
        if on_error and directory != root:
            on_error(error)
        elif directory == root or directory.name != "lost+found":
            raise error

    excluded = Path(exclude_directory).resolve() if exclude_directory else None
    if excluded and root.resolve().is_relative_to(excluded):
        excluded = None
    # If `root` is reached through a link, its ancestors by name differ from its real ones.
    root_ancestors = Path(os.path.normpath(root.absolute())).parents
    for name, subdirectories, files in os.walk(root, onerror=handle_error, followlinks=True):
        directory = Path(name)
        traversed = directory.parents[: len(directory.parts) - len(root.parts)]
        enclosing = {path.resolve() for path in (directory, *traversed, *root_ancestors)}
        ancestors = enclosing.union(*(path.parents for path in enclosing))
        targets = {
            child: (directory / child).resolve()
            for child in sorted(subdirectories)
            if not child.startswith(".") and child not in SYSTEM_DIRECTORY_NAMES
        }
        subdirectories[:] = [
            child
            for child, target in targets.items()
            if target not in ancestors and not (excluded and target.is_relative_to(excluded))
        ]
        yield directory, subdirectories, sorted(file for file in files if not file.startswith("."))


def has_image_extension(path: Path) -> bool:
    """Return whether the extension of `path` is that of a supported image format."""
    extension = path.suffix.lower()
    return (
        extension in HEIF_EXTENSIONS
        or Image.registered_extensions().get(extension) in IMAGE_FORMATS
    )


def imagenet_photos(data: PathLike | None = None, train: bool = False) -> list[Photo]:
    """List ImageNet images, labelled by their wnid directories.

    If the split's directory has a `labels.csv`, its `file` column is the list of images.

    Args:
        data: The data directory. By default, the environment variable `FMC_DATA`.
        train: Whether to read the training split, from `imagenet/train` or else `imagenet_train`.
            The validation split is read from `imagenet/val` or else `imagenet`.

    Returns:
        The images, labelled with ImageNet-1k class indices.

    Raises:
        FileNotFoundError: If the directory is missing or empty, or a listed image is missing.
        ValueError: If `labels.csv` is malformed, or an image is not in a wnid directory.
    """
    from timm.data import ImageNetInfo

    data_directory = get_data_directory(data)
    root = data_directory / ("imagenet/train" if train else "imagenet/val")
    if not root.is_dir():
        root = require_directory(data_directory / ("imagenet_train" if train else "imagenet"))
    table_path = root / "labels.csv"
    if table_path.exists():
        names = list(read_file_table(table_path))
    else:
        names = [image.name for image in folder_photos(root)]
    labels_by_wnid = {wnid: label for label, wnid in enumerate(ImageNetInfo().label_names())}
    images = []
    for name in names:
        wnid = Path(name).parent.name
        if wnid not in labels_by_wnid:
            raise ValueError(f"{root / name} isn't in a directory named by a wnid, like n01440764.")
        images.append(Photo(name, root / name, labels_by_wnid[wnid]))
    return images


def class_photos(name: str, data: PathLike | None = None) -> tuple[list[Photo], list[str]]:
    """List the images of a data set that has one subdirectory per class.

    Args:
        name: The data set's directory in `data`. "imagenet" is read by `imagenet_photos`.
        data: The data directory. By default, the environment variable `FMC_DATA`.

    Returns:
        The labelled images, and the class names that the labels index: the sorted names of the
        subdirectories with `_` as a space, or ImageNet's 1,000 class names.

    Raises:
        FileNotFoundError: If the directory is missing or has no images.
        ValueError: If an image is not in a class directory.
    """
    if name == "imagenet":
        return imagenet_photos(data), get_imagenet_classes()
    images = folder_photos(get_data_directory(data) / name)
    for image in images:
        if "/" not in image.name:
            raise ValueError(f"{image.path} isn't in a directory named by its class.")
    directories = [image.name.partition("/")[0] for image in images]
    labels = {directory: label for label, directory in enumerate(sorted(set(directories)))}
    labelled_images = [
        replace(image, label=labels[directory])
        for image, directory in zip(images, directories, strict=True)
    ]
    return labelled_images, [directory.replace("_", " ") for directory in labels]


def camera_photos(data: PathLike | None = None) -> dict[Photo, tuple[float, float]]:
    """List the linear camera images in `data`/color, with their measured illuminants.

    Args:
        data: The data directory. By default, the environment variable `FMC_DATA`.

    Returns:
        For each image in `illuminants.csv`, its illuminant's log-chroma (u, v), which is
        (log(g / r), log(g / b)).

    Raises:
        FileNotFoundError: If the directory, the table or a listed image is missing.
        ValueError: If the table is malformed, or an `r`, `g` or `b` is not positive and finite.
    """
    root = require_directory(get_data_directory(data) / "color")
    table = read_file_table(root / "illuminants.csv", ["r", "g", "b"], POSITIVE_NUMBER)
    illuminants = {}
    for name, rgb in table.items():
        log_r, log_g, log_b = map(math.log, rgb)
        illuminants[Photo(name, root / name)] = (log_g - log_r, log_g - log_b)
    return illuminants


def get_data_directory(data: PathLike | None = None) -> Path:
    """Return `data`, or else `FMC_DATA`. Raise `FileNotFoundError` if it is unset or missing."""
    directory = data or os.getenv("FMC_DATA")
    if not directory:
        raise FileNotFoundError("This needs a data folder: pass --data DIR or set FMC_DATA.")
    return require_directory(directory)


def require_directory(directory: PathLike) -> Path:
    """Return `directory` with `~` expanded. Raise `FileNotFoundError` if it doesn't exist."""
    path = Path(directory).expanduser()
    if not path.is_dir():
        raise FileNotFoundError(f"The data folder {path} doesn't exist.")
    return path
