import errno
import os
from pathlib import Path

import pytest
from PIL import Image

import fmc_utils as fmc

FILENAMES = ["n01443537/a.JPEG", "n15075141/b.jpg"]


@pytest.fixture
def data(tmp_path):
    for name in FILENAMES:
        path = tmp_path / "imagenet" / name
        path.parent.mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(path, "JPEG")
    for name in ".DS_Store", "n01443537/._a.JPEG", "notes.txt":
        (tmp_path / "imagenet" / name).write_text("junk")
    return tmp_path


def test_imagenet_photos_labels_by_class_index(data):
    images = fmc.imagenet_photos(data)
    assert [(image.name, image.label) for image in images] == [
        (FILENAMES[0], 1),
        (FILENAMES[1], 999),
    ]
    assert fmc.get_imagenet_classes()[1] == "goldfish"


def test_imagenet_photos_reports_missing_listed_image(data):
    table = "\r\n".join(["file", *(name.replace("/", "\\") for name in FILENAMES), ""])
    (data / "imagenet/labels.csv").write_text(table, encoding="utf-8-sig")
    assert [image.name for image in fmc.imagenet_photos(data)] == FILENAMES
    (data / "imagenet" / FILENAMES[1]).unlink()
    with pytest.raises(FileNotFoundError, match=r"1 of the 2.*b\.jpg"):
        fmc.imagenet_photos(data)


def test_imagenet_photos_rejects_blank_filename(data):
    (data / "imagenet/labels.csv").write_text(f"file,wnid\n{FILENAMES[0]},x\n,\n,n15075141\n")
    with pytest.raises(ValueError, match="without a file"):
        fmc.imagenet_photos(data)


def test_image_loaders_report_missing_directory(tmp_path):
    with pytest.raises(FileNotFoundError, match="--data DIR or set FMC_DATA"):
        fmc.imagenet_photos()
    with pytest.raises(FileNotFoundError, match="imagenet doesn't exist"):
        fmc.imagenet_photos(tmp_path)
    with pytest.raises(FileNotFoundError, match="no images"):
        fmc.folder_photos(tmp_path)


def test_sample_rejects_n_above_item_count(data):
    with pytest.raises(ValueError, match=r"number of items \(2\), got 3"):
        fmc.sample(fmc.imagenet_photos(data), 3)


def test_class_photos_labels_by_directory(tmp_path):
    for name in "pickup_truck/b.png", "apple/a.PNG", "apple/._a.PNG":
        path = tmp_path / "cifar100" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    images, classes = fmc.class_photos("cifar100", tmp_path)
    assert [classes[image.label] for image in images] == ["apple", "pickup truck"]
    (tmp_path / "cifar100/stray.png").touch()
    with pytest.raises(ValueError, match=r"stray\.png isn't in a directory"):
        fmc.class_photos("cifar100", tmp_path)


def test_camera_photos_reads_illuminants_by_column_name(tmp_path):
    directory = tmp_path / "color"
    directory.mkdir()
    (directory / "a.png").touch()
    (directory / "illuminants.csv").write_text("B, File ,g,r\n0.2,a.png,0.4,0.8\n", "utf-8-sig")
    assert list(fmc.camera_photos(tmp_path).values()) == [pytest.approx((-0.6931, 0.6931), 1e-3)]
    for rows, cause in ("a.png,0,1,1", "positive"), ("a.png,1,1,1\na.png,2,1,1", "disagree"):
        (directory / "illuminants.csv").write_text(f"file,r,g,b\n{rows}\n")
        with pytest.raises(ValueError, match=cause):
            fmc.camera_photos(tmp_path)


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def list_names(directory, **options):
    return [image.name for image in fmc.folder_photos(directory, **options)]


def test_folder_photos_follows_links_except_to_ancestors(tmp_path):
    create_files(
        tmp_path, "home/Pictures/a.jpg", "home/private.jpg", "disk/data/b.jpg", "disk/c.jpg"
    )
    root = tmp_path / "home/Pictures"
    (root / "home").symlink_to("..")
    (root / "top").symlink_to(tmp_path)
    (root / "self").symlink_to(".")
    (root / "data").symlink_to(tmp_path / "disk/data")
    (root / "data/disk").symlink_to(tmp_path / "disk")
    assert list_names(root) == ["a.jpg", "data/b.jpg"]


def test_folder_photos_skips_links_to_ancestors_of_a_linked_root(tmp_path):
    create_files(tmp_path, "disk/data/a.jpg", "home/private.jpg")
    (tmp_path / "home/Pictures").symlink_to(tmp_path / "disk/data")
    (tmp_path / "disk/data/home").symlink_to(tmp_path / "home")
    assert list_names(tmp_path / "home/Pictures") == ["a.jpg"]


def test_folder_photos_skips_links_into_the_excluded_directory(tmp_path):
    create_files(tmp_path, "a.jpg", "output/album/b.jpg")
    (tmp_path / "link").symlink_to("output/album")
    assert list_names(tmp_path, exclude_directory=tmp_path / "output") == ["a.jpg"]


def test_folder_photos_reports_unreadable_directories(tmp_path, monkeypatch):
    def scan_directory(path):
        if Path(path).name in ("lost+found", "locked"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return original_scandir(path)

    original_scandir = os.scandir
    monkeypatch.setattr(os, "scandir", scan_directory)  # file modes don't restrict the superuser
    create_files(tmp_path, "a.jpg", "lost+found/b.jpg")
    assert list_names(tmp_path) == ["a.jpg"]

    create_files(tmp_path, "locked/c.jpg")
    with pytest.raises(PermissionError, match="locked"):
        list_names(tmp_path)
    errors = []
    assert list_names(tmp_path, on_error=errors.append) == ["a.jpg"]
    assert [Path(error.filename).name for error in errors] == ["locked", "lost+found"]
