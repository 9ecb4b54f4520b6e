import json
from pathlib import Path

import pandas as pd
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.transforms.v2.functional import rotate_bounding_boxes
from torchvision.tv_tensors import BoundingBoxFormat

import fmc_utils as fmc
from fmc_utils.datasets import coco
from fmc_utils.evaluation import average_precision

DEMO_ANNOTATIONS_PATH = Path(coco.__file__).with_name("demo_instances.json")


@pytest.fixture(autouse=True)
def reduce_resample_count(monkeypatch):
    monkeypatch.setattr(average_precision, "BOOTSTRAP_RESAMPLE_COUNT", 20)


def compute_reference_map(predictions, iou_type):
    """Return pycocotools' mAP in percent, given one upright prediction per demo annotation."""
    ground_truth = COCO()
    ground_truth.dataset = json.loads(DEMO_ANNOTATIONS_PATH.read_text())
    annotations = ground_truth.dataset["annotations"]
    for index, annotation in enumerate(annotations, 1):
        annotation |= {"id": index, "area": 1000}
    ground_truth.createIndex()
    results = [
        {key: annotation[key] for key in ("image_id", "category_id")} | prediction | {"score": 0.9}
        for annotation, prediction in zip(annotations, predictions, strict=True)
    ]
    reference = COCOeval(ground_truth, ground_truth.loadRes(results), iou_type)
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert 0.1 < reference.stats[0] < 0.9
    return 100 * reference.stats[0]


def make_predictions(scenes, method, transform_masks):
    rows = []
    for scene in scenes:
        for angle in (0, 90, 180, 270):
            masks = fmc.pack_masks(transform_masks(scene.decode_masks()), angle)
            scores = [0.9] * len(masks)
            rows.append({"item": scene.name, "turn": angle, "masks": masks, "scores": scores})
    return pd.DataFrame(rows).assign(method=method)


def test_mask_map_matches_pycocotools():
    scenes, _ = fmc.demo_scenes()
    shifted = make_predictions(scenes, "shifted", lambda masks: masks.roll(5, 2))
    table = pd.concat([shifted, make_predictions(scenes, "true", lambda masks: masks)])
    summary = fmc.mask_map(scenes, table, ["method"], ("shifted",)).set_index(["method", "measure"])

    masks = [mask for masks in shifted.query("turn == 0").masks for mask in masks]
    expected_map = compute_reference_map([{"segmentation": mask} for mask in masks], "segm")
    assert summary["mean"]["shifted", "mask_map"] == pytest.approx(expected_map)
    assert summary["mean"]["true", "map_gain"] == pytest.approx(100 - expected_map)
    assert summary["low"]["shifted", "mask_map"] < summary["high"]["shifted", "mask_map"]


def test_compute_box_map_matches_pycocotools():
    scenes, _ = fmc.demo_scenes()
    rows = []
    for scene in scenes:
        classes = [annotation["category_name"] for annotation in scene.objects]
        for angle in (0, 90, 180, 270):
            for method, shift in (("shifted", 5), ("true", 0)):
                boxes = scene.boxes + shift
                boxes, _ = rotate_bounding_boxes(
                    boxes,
                    BoundingBoxFormat.XYXY,
                    scene.shape,
                    angle,
                    expand=True,
                    clamping_mode=None,
                )
                prediction = {"boxes": boxes, "classes": classes, "scores": [0.9] * len(boxes)}
                rows.append({"item": scene.name, "turn": angle, "method": method, **prediction})
    summary = fmc.compute_box_map(scenes, pd.DataFrame(rows), ["method"], ("shifted",))
    means = summary.set_index(["method", "measure"])["mean"]

    boxes = [annotation["bbox"] for scene in scenes for annotation in scene.objects]
    shifted = [{"bbox": [x + 5, y + 5, width, height]} for x, y, width, height in boxes]
    expected_map = compute_reference_map(shifted, "bbox")
    assert means["shifted", "box_map"] == pytest.approx(expected_map)
    assert means["true", "box_map_gain"] == pytest.approx(100 - expected_map)
