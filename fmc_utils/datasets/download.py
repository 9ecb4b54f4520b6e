"""Download the public part of a data directory, through torchvision and the Hugging Face Hub."""

import filecmp
import gzip
import json
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock
from huggingface_hub import hf_hub_download
from torchvision import datasets
from tqdm import tqdm

from fmc_utils.datasets.images import Photo, folder_photos
from fmc_utils.datasets.sampling import item_rng, sample
from fmc_utils.models.labels import get_imagenet_classes
from fmc_utils.rendering.loading import load_object
from fmc_utils.utils.tables import write_table

CACHE_DIRECTORY = ".downloads"
OBJECT_CLASS_COUNT = 40
LVIS_OBJECT_COUNT = 400
COCO_MD5 = {
    "zips/val2017.zip": "442b8da7639aecaf257c1dceb8ba8c80",
    "annotations/annotations_trainval2017.zip": "f4bbac642086de4f52a3fdda2de5fa2c",
}
IMAGENETTE = "imagenette2-320"
IMAGENETTE_SUBSETS = {"imagenet": ("val", 950), "imagenet_train": ("train", 1000)}
OPTIONAL_DATA_NOTE = (
    "color, sequences and nerf are optional, and come from their makers: see data/README.md."
)

type Writer = Callable[[Path], None]  # fills an empty directory
type ClassDataset = datasets.CIFAR10 | datasets.STL10


def download_data(data: Path, names: Sequence[str] = (), full: bool = False) -> Iterator[str]:
    """Create data sets that don't exist yet. Each one appears only when it is complete.

    Args:
        data: The data directory.
        names: The subdirectories to create. By default, all that `study` needs.
        full: Whether to take whole data sets, and `objaverse`, for the `paper` profile.

    Yields:
        Status messages.

    Raises:
        ValueError: If a name is unknown.
        RuntimeError: If any data set failed, after all have been attempted.
    """
    writers = _get_writers(data, full)
    for name in names:
        if name not in writers:
            choices = ", ".join(writers)
            raise ValueError(f"Can't fetch {name!r}: choose from {choices}. {OPTIONAL_DATA_NOTE}")
    requested = list(names) or [name for name in writers if full or name != "objaverse"]
    if IMAGENETTE_SUBSETS.keys() & requested:
        for name in _find_incomplete_imagenette_sets(data):
            backup = tempfile.mkdtemp(prefix="incomplete-", dir=data / CACHE_DIRECTORY)
            shutil.move(data / name, backup)
            requested.append(name)
            yield f"{name} came from an interrupted extraction, and was moved to {backup}."

    errors: dict[str, Exception] = {}
    for name in dict.fromkeys(requested):
        if (data / name).exists():
            yield f"{name} is there already, and was left as it is."
            continue
        try:
            _create_directory(data / name, writers[name])
        except Exception as error:
            errors[name] = error
            yield f"{name} failed: {type(error).__name__}: {error}"
        else:
            yield f"Made {data / name}."
    yield OPTIONAL_DATA_NOTE
    if errors:
        raise RuntimeError(
            f"Failed to download {', '.join(errors)}. Run the command again to retry."
        ) from ExceptionGroup("Download errors", list(errors.values()))


def _get_writers(data: Path, full: bool) -> dict[str, Writer]:
    def limit_count(count: int) -> int | None:
        return None if full else count

    cache = data / CACHE_DIRECTORY
    write_classes = partial(_write_classes, data)
    return {
        "cifar10": partial(write_classes, datasets.CIFAR10, "test", limit_count(1000)),
        "cifar10_train": partial(write_classes, datasets.CIFAR10, "train", limit_count(2000)),
        "cifar100": partial(write_classes, datasets.CIFAR100, "test", limit_count(1000)),
        "cifar100_train": partial(write_classes, datasets.CIFAR100, "train", limit_count(2000)),
        "stl10": partial(write_classes, datasets.STL10, "test", limit_count(500)),
        "stl10_train": partial(write_classes, datasets.STL10, "train", limit_count(1000)),
        **{
            name: partial(_write_imagenette, cache, split, limit_count(count))
            for name, (split, count) in IMAGENETTE_SUBSETS.items()
        },
        "photos_train": partial(_write_voc, cache, limit_count(1600)),
        "coco": partial(_write_coco, cache),
        "objects": partial(_write_objects, cache, 10 if full else 3),
        "objaverse": partial(_write_lvis, cache),
    }


def _create_directory(output_directory: Path, write: Writer) -> None:
    """Create a directory atomically, under a lock, because concurrent runs share the cache."""
    cache = output_directory.parent / CACHE_DIRECTORY
    cache.mkdir(parents=True, exist_ok=True)
    temporary_directory = cache / f"{output_directory.name}.draft"
    with FileLock(cache / "lock"):
        if output_directory.exists():
            return
        shutil.rmtree(temporary_directory, ignore_errors=True)
        temporary_directory.mkdir()
        try:
            write(temporary_directory)
            temporary_directory.rename(output_directory)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)


def _write_classes(
    data: Path,
    dataset_class: type[ClassDataset],
    split: str,
    max_count: int | None,
    output_directory: Path,
) -> None:
    """Write the first images of each class as PNGs, in one directory per class."""
    dataset = _load_or_download(data, dataset_class, split)
    labels = np.array(dataset.targets if hasattr(dataset, "targets") else dataset.labels)
    count_per_class = None if max_count is None else max_count // len(dataset.classes)
    for label, name in enumerate(dataset.classes):
        (output_directory / name).mkdir()
        for index in np.flatnonzero(labels == label)[:count_per_class]:
            dataset[index][0].save(output_directory / name / f"{index:05d}.png")


def _load_or_download(data: Path, dataset_class: type[ClassDataset], split: str) -> ClassDataset:
    """Load the user's extracted copy or the cached one, if intact. Only the cache is written to."""
    cache = data / CACHE_DIRECTORY
    options = {"split": split} if dataset_class is datasets.STL10 else {"train": split == "train"}
    for root in data, cache:
        with suppress(RuntimeError, OSError):  # a missing, corrupt or unreadable file
            dataset = dataset_class(root, **options)
            if _has_all_class_names(dataset):
                return dataset
    # `download=True` would skip an extraction that lacks only the file of class names.
    url = dataset_class.url
    datasets.utils.download_and_extract_archive(url, cache, cache, md5=dataset_class.tgz_md5)
    return dataset_class(cache, **options)


def _has_all_class_names(dataset: ClassDataset) -> bool:
    if not isinstance(dataset, datasets.STL10):
        return True  # verified by its checksum
    return len(getattr(dataset, "classes", [])) > dataset.labels.max()


class _Imagenette(datasets.Imagenette):
    def _check_exists(self) -> bool:
        """Force extraction, because torchvision takes any existing directory as complete."""
        return False


def _write_imagenette(
    cache: Path, split: str, max_count: int | None, output_directory: Path
) -> None:
    _Imagenette(cache, split, "320px", download=True)
    _copy_sample(cache / IMAGENETTE / split, max_count, output_directory)


def _find_incomplete_imagenette_sets(data: Path) -> list[str]:
    """Find the data sets that are unmodified copies of a partial extraction in the cache."""
    cache = data / CACHE_DIRECTORY
    names = []
    for name, (split, count) in IMAGENETTE_SUBSETS.items():
        with suppress(OSError, EOFError, tarfile.TarError):
            extracted = folder_photos(cache / IMAGENETTE / split)
            subsets = [extracted, sample(extracted, count, allow_fewer=True)]
            is_copy = any(_is_exact_copy(subset, data / name) for subset in subsets)
            if is_copy and not _is_extracted(cache, split):
                names.append(name)
    return names


def _is_exact_copy(images: list[Photo], directory: Path) -> bool:
    paths = {path for path in directory.rglob("*") if not path.is_dir()}
    if directory.is_symlink() or paths != {directory / image.name for image in images}:
        return False
    return all(filecmp.cmp(image.path, directory / image.name) for image in images)


def _is_extracted(cache: Path, split: str) -> bool:
    with tarfile.open(cache / f"{IMAGENETTE}.tgz") as archive:
        for member in archive:
            path = cache / member.name
            is_in_split = member.isfile() and path.is_relative_to(cache / IMAGENETTE / split)
            if is_in_split and not (path.is_file() and path.stat().st_size == member.size):
                return False
    return True


def _write_voc(cache: Path, max_count: int | None, output_directory: Path) -> None:
    datasets.VOCDetection(cache, "2007", "trainval", download=True)  # always extracts
    _copy_sample(cache / "VOCdevkit/VOC2007/JPEGImages", max_count, output_directory)


def _write_coco(cache: Path, output_directory: Path) -> None:
    for archive, md5 in COCO_MD5.items():
        url = f"http://images.cocodataset.org/{archive}"
        datasets.utils.download_and_extract_archive(url, cache, output_directory, md5=md5)


def _copy_sample(directory: Path, max_count: int | None, output_directory: Path) -> None:
    for image in sample(folder_photos(directory), max_count, allow_fewer=True):
        (output_directory / image.name).parent.mkdir(exist_ok=True)
        shutil.copyfile(image.path, output_directory / image.name)


def _write_objects(cache: Path, count_per_class: int, output_directory: Path) -> None:
    """Write objects of the LVIS classes whose name is that of exactly one ImageNet class."""
    class_names = get_imagenet_classes()
    uids_by_class = {
        name: uids
        for name, uids in _fetch_json(cache, "lvis-annotations").items()
        if class_names.count(name.replace("_", " ")) == 1
    }
    paths = _fetch_json(cache, "object-paths")
    class_count = OBJECT_CLASS_COUNT * count_per_class // 3
    rows = []
    for name in tqdm(_shuffle_names(list(uids_by_class))[:class_count], "classes"):
        (output_directory / name).mkdir()
        meshes = _fetch_meshes(cache, [paths[uid] for uid in uids_by_class[name]])
        for file in islice(meshes, count_per_class):
            shutil.copyfile(file, output_directory / name / file.name)
            rows.append((f"{name}/{file.name}", class_names.index(name.replace("_", " "))))
    table = pd.DataFrame(rows, columns=["file", "class_index"])
    write_table(output_directory / "objects.csv", table)


def _write_lvis(cache: Path, output_directory: Path) -> None:
    uids_by_class = _fetch_json(cache, "lvis-annotations")
    paths = _fetch_json(cache, "object-paths")
    shutil.copy(_fetch_file(cache, "lvis-annotations.json.gz"), output_directory)
    meshes = _fetch_meshes(
        cache, sorted({paths[uid] for uids in uids_by_class.values() for uid in uids})
    )
    for file in tqdm(islice(meshes, LVIS_OBJECT_COUNT), "objects", LVIS_OBJECT_COUNT):
        directory = output_directory / "glbs" / file.parent.name
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, directory)


def _fetch_meshes(cache: Path, paths: list[str]) -> Iterator[Path]:
    """Fetch meshes in a fixed random order, omitting unsupported ones, such as point clouds."""
    for path in _shuffle_names(paths):
        file = _fetch_file(cache, path)
        try:
            load_object(file)
        except ValueError, FileNotFoundError:
            continue
        yield file


def _shuffle_names(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: item_rng(name, 0).random())


def _fetch_json(cache: Path, name: str) -> dict:
    return json.loads(gzip.decompress(_fetch_file(cache, f"{name}.json.gz").read_bytes()))


def _fetch_file(cache: Path, name: str) -> Path:
    """Fetch a file of Objaverse, replacing a cached copy that is truncated."""
    directory = cache / "objaverse"
    if (directory / name).exists() and _is_truncated(directory / name):
        (directory / name).unlink()
    file = hf_hub_download("allenai/objaverse", name, repo_type="dataset", local_dir=directory)
    return Path(file)


def _is_truncated(path: Path) -> bool:
    content = path.read_bytes()
    if path.suffix == ".glb":  # its 12-byte header ends with the file's length
        return len(content) < max(12, int.from_bytes(content[8:12], "little"))
    try:
        return not gzip.decompress(content)
    except EOFError, gzip.BadGzipFile, zlib.error:
        return True
