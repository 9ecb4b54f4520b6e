"""COCO's mean average precision (mAP) of masks and boxes under rotations, with intervals."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd
import torch
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fmc_utils.datasets.coco import Annotation, Scene, pack_masks
from fmc_utils.images.inverse_rotation import enclose_points, get_box_corners, unrotate_points
from fmc_utils.utils.process_state import suppress_stdout

BOOTSTRAP_RESAMPLE_COUNT = 300  # few, since each one accumulates the precision curves again
INTERVAL_PERCENTILES = (2.5, 97.5)
MAX_DETECTIONS_PER_IMAGE = 100
MEASURE_NAMES = {"segm": ("mask_map", "map_gain"), "bbox": ("box_map", "box_map_gain")}

type IouType = Literal["segm", "bbox"]


def mask_map(
    scenes: Sequence[Scene], table: pd.DataFrame, by: Sequence[str], baseline: tuple[Hashable, ...]
) -> pd.DataFrame:
    """Compute each group's COCO mask mAP over IoU 0.5 to 0.95, and its gain over a baseline.

    The 95% bootstrap intervals resample whole scenes, each with all of its rotations.

    Args:
        scenes: The ground truth. Scenes that `table` doesn't name are ignored.
        table: The predictions, with one row per group, scene and rotation. Besides the columns
            in `by`, it has `item` (the scene's name), `turn` (a multiple of 90°,
            counter-clockwise), `masks` (from `pack_masks`, in the rotated frame) and `scores`.
            The last two have one entry per non-crowd object of the scene.
        by: The columns that define the groups.
        baseline: The baseline group's values of the columns in `by`.

    Returns:
        A table in the format of `summarize`, with the measures `mask_map`, in percent, and
        `map_gain`, in percentage points. `n` is the number of scenes.

    Raises:
        KeyError: If `baseline` is not a group, or a group lacks a row for a scene and rotation.
        ValueError: If a row doesn't have one mask and one score per non-crowd object.
    """

    def get_truth(scene: Scene, angle: float) -> list[Annotation]:
        masks = pack_masks(scene.decode_masks(), angle)
        return list(map(_attach_mask, scene.objects, masks, strict=True))

    def get_predictions(scene: Scene, angle: float, row: pd.Series) -> list[Annotation]:
        prompted = [annotation for annotation in scene.objects if not annotation["iscrowd"]]
        return [
            {**_attach_mask(annotation, mask), "score": score}
            for annotation, mask, score in zip(prompted, row["masks"], row["scores"], strict=True)
        ]

    return _summarize_map(scenes, table, by, baseline, "segm", get_truth, get_predictions)


def compute_box_map(
    scenes: Sequence[Scene], table: pd.DataFrame, by: Sequence[str], baseline: tuple[Hashable, ...]
) -> pd.DataFrame:
    """Compute each group's COCO box mAP over IoU 0.5 to 0.95, and its gain over a baseline.

    The 95% bootstrap intervals resample whole scenes, each with all of its rotations.

    Args:
        scenes: The ground truth. Scenes that `table` doesn't name are ignored.
        table: The predictions, with one row per group, scene and rotation. Besides the columns
            in `by`, it has `item` (the scene's name), `turn` (a multiple of 90°,
            counter-clockwise), `boxes` ([N, 4] as left, top, right and bottom, in pixels of the
            rotated frame), `classes` (N names) and `scores`. Classes that no scene has are ignored.
        by: The columns that define the groups.
        baseline: The baseline group's values of the columns in `by`.

    Returns:
        A table in the format of `summarize`, with the measures `box_map`, in percent, and
        `box_map_gain`, in percentage points. `n` is the number of scenes.

    Raises:
        KeyError: If `baseline` is not a group, or a group lacks a row for a scene and rotation.
        ValueError: If a row doesn't have one class and one score per box.
    """
    category_ids = {
        annotation["category_name"]: annotation["category_id"]
        for scene in scenes
        for annotation in scene.objects
    }

    def get_truth(scene: Scene, angle: float) -> list[Annotation]:
        return [_attach_box(annotation, annotation["bbox"]) for annotation in scene.objects]

    def get_predictions(scene: Scene, angle: float, row: pd.Series) -> list[Annotation]:
        # IoU is invariant under 90° rotations, so all boxes are compared in the upright frame.
        corners = get_box_corners(torch.as_tensor(row["boxes"], dtype=torch.float64).reshape(-1, 4))
        boxes = enclose_points(unrotate_points(corners, angle, scene.shape))
        boxes[:, 2:] -= boxes[:, :2]
        return [
            _attach_box({"category_id": category_ids[name], "score": score}, box)
            for box, name, score in zip(boxes.tolist(), row["classes"], row["scores"], strict=True)
            if name in category_ids
        ]

    return _summarize_map(scenes, table, by, baseline, "bbox", get_truth, get_predictions)


def _attach_mask(annotation: Annotation, mask: Mapping[str, object]) -> Annotation:
    return {**annotation, "segmentation": mask, "area": float(rle.area(mask))}


def _attach_box(annotation: Annotation, box: Sequence[float]) -> Annotation:
    """Add a box given as (left, top, width, height)."""
    return {**annotation, "bbox": box, "area": box[2] * box[3]}


def _summarize_map(
    scenes: Sequence[Scene],
    table: pd.DataFrame,
    by: Sequence[str],
    baseline: tuple[Hashable, ...],
    iou_type: IouType,
    get_truth: Callable[[Scene, float], list[Annotation]],
    get_predictions: Callable[[Scene, float, pd.Series], list[Annotation]],
) -> pd.DataFrame:
    scene_names = set(table["item"])
    scenes = [scene for scene in scenes if scene.name in scene_names]
    angles = sorted(set(table["turn"]))
    inputs = [(scene, angle) for scene in scenes for angle in angles]
    ground_truth = _build_coco_dataset([get_truth(scene, angle) for scene, angle in inputs])

    rng = np.random.default_rng(0)
    resamples = rng.integers(len(scenes), size=(BOOTSTRAP_RESAMPLE_COUNT, len(scenes)))
    scene_indices = np.vstack([np.arange(len(scenes)), resamples])  # row 0 is the point estimate
    maps_by_group = {}
    for key, group in table.groupby(list(by), sort=False):
        indexed = group.set_index(["item", "turn"])
        images = [
            get_predictions(scene, angle, indexed.loc[scene.name, angle]) for scene, angle in inputs
        ]
        predictions = _build_coco_dataset(images)
        maps_by_group[key] = _compute_resampled_maps(
            ground_truth, predictions, scene_indices, iou_type
        )

    rows = []
    for key, maps in maps_by_group.items():
        gains = maps - maps_by_group[baseline]
        for measure, estimates in zip(MEASURE_NAMES[iou_type], (maps, gains), strict=True):
            low, high = np.percentile(estimates[1:], INTERVAL_PERCENTILES)
            rows.append([*key, measure, estimates[0], low, high, len(scenes)])
    return pd.DataFrame(rows, columns=[*by, "measure", "mean", "low", "high", "n"])


def _build_coco_dataset(images: Sequence[Sequence[Annotation]]) -> COCO:
    """Build an indexed data set, in which an image's id is its index in `images`."""
    annotations: list[Annotation] = []
    for image_id, image_annotations in enumerate(images):
        for annotation in image_annotations:
            annotations.append({**annotation, "id": len(annotations) + 1, "image_id": image_id})
    category_ids = sorted({annotation["category_id"] for annotation in annotations})
    dataset = COCO()
    dataset.dataset = {
        # The sizes must be present, but run-length masks and boxes don't need them.
        "images": [{"id": index, "height": 0, "width": 0} for index in range(len(images))],
        "categories": [{"id": category_id} for category_id in category_ids],
        "annotations": annotations,
    }
    with suppress_stdout():
        dataset.createIndex()
    return dataset


def _compute_resampled_maps(
    ground_truth: COCO, predictions: COCO, scene_indices: np.ndarray, iou_type: IouType
) -> np.ndarray:
    """Return the mAP in percent for each row of `scene_indices` [resamples, scenes]."""
    evaluation = COCOeval(ground_truth, predictions, iou_type)
    settings = evaluation.params
    settings.areaRng = settings.areaRng[:1]  # only the range that covers all areas
    settings.maxDets = [MAX_DETECTIONS_PER_IMAGE]
    scene_count = scene_indices.shape[1]
    maps = []
    with suppress_stdout():
        evaluation.evaluate()
        # [categories, scenes, rotations]
        matches = np.array(evaluation.evalImgs).reshape(len(settings.catIds), scene_count, -1)
        for indices in scene_indices:
            evaluation.evalImgs = list(matches[:, indices].flat)
            evaluation.accumulate()
            precision = evaluation.eval["precision"]  # -1 for a category without ground truth
            maps.append(100 * precision[precision >= 0].mean())
    return np.array(maps)
