import json
import shutil
from pathlib import Path

import pytest
import torch

import fmc_utils as fmc
from fmc_utils.datasets import coco

DEMO_INSTANCES_PATH = Path(coco.__file__).with_name("demo_instances.json")


def test_pack_masks_rotates_like_rotation_family(make_random_tensor):
    masks = make_random_tensor(3, 5, 8) > 0.5
    unpacked = fmc.unpack_masks(json.loads(json.dumps(fmc.pack_masks(masks, 90))))
    assert torch.equal(unpacked.float(), fmc.Rotation(4)(masks.float(), 90))


@pytest.mark.parametrize(
    ("image_directory", "annotation_file"),
    [("images", "instances.json"), ("val2017", "annotations/instances_val2017.json")],
)
def test_coco_scenes_reads_both_layouts_and_omits_crowd_boxes(
    tmp_path, image_directory, annotation_file
):
    content = json.loads(DEMO_INSTANCES_PATH.read_text())
    content["annotations"][1] |= {"iscrowd": 1}
    content["annotations"][1]["segmentation"] = {"size": [400, 600], "counts": [10, 7, 239983]}
    content["annotations"][2]["iscrowd"] = 1  # the only object in the rocket image
    for directory in image_directory, "annotations":
        (tmp_path / "coco" / directory).mkdir(parents=True)
    (tmp_path / "coco" / annotation_file).write_text(json.dumps(content), encoding="utf-8-sig")
    with pytest.raises(FileNotFoundError, match="2 of the 2 photos"):
        fmc.coco_scenes(tmp_path)
    for name, image in fmc.demo_photos().items():
        shutil.copy(image.path, tmp_path / "coco" / image_directory / name)
    (coffee, tripod), classes = fmc.coco_scenes(tmp_path)
    assert coffee.boxes.tolist() == [[173, 18, 409, 305]] and coffee.decode_masks()[1].sum() == 7
    assert tripod.name == "tripod" and classes[0] == "cup"
    (tmp_path / "coco" / annotation_file).write_text("{}")
    with pytest.raises(ValueError, match="isn't a COCO instances file"):
        fmc.coco_scenes(tmp_path)
