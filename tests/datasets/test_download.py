import numpy as np
from PIL import Image
from typer.testing import CliRunner

import fmc_utils as fmc
from fmc_utils.cli import app


def run_download(data, *arguments):
    return CliRunner().invoke(app, ["download", "--data", str(data), *arguments])


def test_download_output_is_readable_by_every_loader(download_directory, archive_pixels):
    result = run_download(download_directory, "--full")
    assert result.exit_code == 0 and "data/README.md" in result.stdout
    images, classes = fmc.class_photos("cifar100", download_directory)
    assert classes == ["cat", "oak tree"] and [image.label for image in images] == [0] * 5 + [1] * 5
    expected = archive_pixels[2, :3072].reshape(3, 32, 32).transpose(1, 2, 0)
    assert np.array_equal(Image.open(images[1].path), expected)
    assert len(fmc.class_photos("cifar10_train", download_directory)[0]) == 50
    assert fmc.class_photos("stl10", download_directory)[1] == ["airplane", "bird"]
    first = fmc.imagenet_photos(download_directory, train=True)[0]
    assert (first.name, first.label) == ("n03888257/train_0.JPEG", 701)
    assert len(fmc.folder_photos(download_directory / "photos_train")) == 1
    assert len(fmc.coco_scenes(download_directory)[0]) == 3
    assert [(asset.name, asset.label) for asset in fmc.labelled_objects(download_directory)] == [
        *((f"teddy_bear/{uid}.glb", 850) for uid in "abc"),
        *((f"vase/{uid}.glb", 883) for uid in "de"),
    ]
    assets, classes = fmc.lvis_objects(download_directory)
    class_by_uid = {asset.name: classes[asset.label] for asset in assets}
    assert (len(class_by_uid), class_by_uid["a"], class_by_uid["f"]) == (
        6,
        "teddy bear",
        "no such class",
    )


def test_download_uses_existing_extracted_archive(download_directory):
    (download_directory / ".downloads/stl10_binary").rename(download_directory / "stl10_binary")
    assert run_download(download_directory, "stl10").exit_code == 0
    assert len(fmc.class_photos("stl10", download_directory)[0]) == 10


def test_download_keeps_existing_directory(download_directory):
    (download_directory / "imagenet").mkdir()
    (download_directory / "imagenet/mine.txt").write_text("mine")
    assert (
        "imagenet is there already" in run_download(download_directory, "imagenet", "stl10").stdout
    )
    assert sorted(path.name for path in download_directory.glob("[!.]*/*")) == [
        "airplane",
        "bird",
        "mine.txt",
    ]
    assert "Can't fetch 'nerf'" in str(run_download(download_directory, "nerf").exception)
