"""`download_data` after interruptions, with torchvision's real checksums and extraction."""

import hashlib
import io
import shutil
import tarfile
import zipfile
from pathlib import Path
from urllib.error import URLError

import pytest
from torchvision import datasets
from torchvision.datasets.utils import check_integrity, download_and_extract_archive

from fmc_utils.datasets import download as download_module
from fmc_utils.datasets.download import download_data

ARCHIVE_DIRECTORIES = {
    "cifar-10-python.tar.gz": "cifar-10-batches-py",
    "cifar-100-python.tar.gz": "cifar-100-python",
    "stl10_binary.tar.gz": "stl10_binary",
    "imagenette2-320.tgz": "imagenette2-320",
    "VOCtrainval_06-Nov-2007.tar": "VOCdevkit",
}
NAMES = ["cifar10", "cifar100", "stl10", "imagenet", "photos_train", "coco", "objaverse"]


def compute_md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def read_tree(directory):
    files = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory): path.read_bytes() for path in files}


def truncate_file(path, fraction=0.5):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * fraction)])


@pytest.fixture
def remote(download_directory, tmp_path, monkeypatch):
    """A directory of miniature archives that stands in for every server. `data` becomes empty."""
    remote = (download_directory / ".downloads").rename(tmp_path / "remote")
    for archive_name, directory in ARCHIVE_DIRECTORIES.items():
        mode = "w" if archive_name.endswith(".tar") else "w:gz"
        with tarfile.open(remote / archive_name, mode) as archive:
            archive.add(remote / directory, directory)
    for name in download_module.COCO_MD5:
        with zipfile.ZipFile(remote / Path(name).name, "w") as archive:
            archive.writestr(f"{name}.txt", "content")
        monkeypatch.setitem(download_module.COCO_MD5, name, compute_md5(remote / Path(name).name))

    for dataset in datasets.CIFAR10, datasets.CIFAR100, datasets.STL10:
        directory = remote / dataset.base_folder
        monkeypatch.setattr(dataset, "tgz_md5", compute_md5(remote / dataset.filename))
        for attribute in "train_list", "test_list":
            paths = [directory / name for name, _ in getattr(dataset, attribute)]
            checksums = [[path.name, compute_md5(path)] for path in paths if path.exists()]
            monkeypatch.setattr(dataset, attribute, checksums)
        if hasattr(dataset, "meta"):
            meta_md5 = compute_md5(directory / dataset.meta["filename"])
            monkeypatch.setitem(dataset.meta, "md5", meta_md5)
    url, _ = datasets.Imagenette._ARCHIVES["320px"]
    imagenette_md5 = compute_md5(remote / Path(url).name)
    monkeypatch.setitem(datasets.Imagenette._ARCHIVES, "320px", (url, imagenette_md5))
    voc = datasets.voc.DATASET_YEAR_DICT["2007"]
    monkeypatch.setitem(voc, "md5", compute_md5(remote / voc["filename"]))

    def open_url(request):
        path = remote / Path(request.full_url).name
        if not path.exists():
            raise URLError("connection refused")
        response = io.BytesIO(path.read_bytes())
        response.url = request.full_url
        response.length = path.stat().st_size
        return response

    def download_from_hub(repository, name, repo_type, local_dir):
        if not (local_dir / name).exists():
            (local_dir / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(remote / "objaverse" / name, local_dir / name)
        return local_dir / name

    monkeypatch.setattr("urllib.request.urlopen", open_url)
    monkeypatch.setattr(download_module, "hf_hub_download", download_from_hub)
    for module in datasets.cifar, datasets.stl10:
        monkeypatch.setattr(module, "check_integrity", check_integrity)
    for module in datasets.cifar, datasets.stl10, datasets.imagenette, datasets.voc, datasets.utils:
        monkeypatch.setattr(module, "download_and_extract_archive", download_and_extract_archive)
    return remote


@pytest.mark.parametrize("name", NAMES)
def test_download_repairs_any_partial_file_in_the_cache(download_directory, remote, name):
    list(download_data(download_directory, [name]))
    expected = read_tree(download_directory / name)
    assert expected
    cache = download_directory / ".downloads"
    cached_files = read_tree(cache)
    for relative_path in cached_files:
        for interrupt in Path.unlink, truncate_file:
            shutil.rmtree(download_directory / name)
            shutil.rmtree(cache)
            for path, content in cached_files.items():
                (cache / path).parent.mkdir(parents=True, exist_ok=True)
                (cache / path).write_bytes(content)
            interrupt(cache / relative_path)
            (cache / f"{name}.draft/stale").mkdir(parents=True)
            list(download_data(download_directory, [name]))
            assert read_tree(download_directory / name) == expected, relative_path


def test_download_resumes_after_interrupted_extraction(download_directory, remote, monkeypatch):
    def extract_partially(archive, path, **options):
        archive.extract(next(member for member in archive if member.isfile()), path)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tarfile.TarFile, "extractall", extract_partially)
        list(download_data(download_directory, ["imagenet_train"]))
    assert not (download_directory / "imagenet_train").exists()
    list(download_data(download_directory, ["imagenet_train"]))
    assert read_tree(download_directory / "imagenet_train") == read_tree(
        remote / "imagenette2-320/train"
    )


def test_download_continues_after_a_failure(download_directory, remote):
    (remote / "cifar-10-python.tar.gz").unlink()
    truncate_file(remote / "imagenette2-320.tgz")
    next((remote / "objaverse").rglob("*.glb")).unlink()
    with pytest.raises(RuntimeError, match=r"Failed to download cifar10, imagenet, objaverse\."):
        list(download_data(download_directory, NAMES))
    created = {path.name for path in download_directory.glob("[!.]*")}
    assert created == {"cifar100", "stl10", "photos_train", "coco"}


@pytest.mark.parametrize("has_user_file", [False, True])
def test_download_replaces_a_copy_of_a_partial_extraction(
    download_directory, remote, has_user_file
):
    list(download_data(download_directory, ["imagenet"]))
    expected = read_tree(download_directory / "imagenet")
    for directory in (
        download_directory / "imagenet",
        download_directory / ".downloads/imagenette2-320/val",
    ):
        (directory / "n03888257/val_1.JPEG").unlink()
    if has_user_file:
        (download_directory / "imagenet/notes.txt").write_text("notes")
        expected = read_tree(download_directory / "imagenet")
    list(download_data(download_directory, ["imagenet"]))
    assert read_tree(download_directory / "imagenet") == expected


def test_download_keeps_a_complete_or_pruned_data_set(download_directory, remote):
    list(download_data(download_directory, ["imagenet"]))
    assert "is there already" in next(download_data(download_directory, ["imagenet"]))
    (download_directory / "imagenet/n03888257/val_1.JPEG").unlink()
    assert "is there already" in next(download_data(download_directory, ["imagenet"]))


def test_download_never_writes_to_a_users_incomplete_copy(download_directory, remote):
    shutil.copytree(remote / "stl10_binary", download_directory / "stl10_binary")
    truncate_file(download_directory / "stl10_binary/test_X.bin")
    expected = read_tree(download_directory / "stl10_binary")
    list(download_data(download_directory, ["stl10"]))
    assert read_tree(download_directory / "stl10_binary") == expected
    assert len(read_tree(download_directory / "stl10")) == 10
