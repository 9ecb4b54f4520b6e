"""Images with instance annotations in the COCO format."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pycocotools import mask as rle
from torch import Tensor

from fmc_utils.datasets.demo import demo_photos
from fmc_utils.datasets.images import Photo, get_data_directory
from fmc_utils.utils.files import PathLike

# COCO's JSON objects, in the form that pycocotools takes.
type Annotation = Mapping[str, Any]
type RunLengthEncoding = dict[str, str | list[int]]


@dataclass(frozen=True)
class Scene(Photo):
    """An image with its COCO instance annotations.

    Crowd annotations get no box, and count as neither true nor false positives in evaluation.

    Attributes:
        shape: The image's (height, width), in pixels.
        objects: The annotations, each with `category_id`, `category_name`, `bbox` (x, y, width,
            height in pixels), `segmentation` and `iscrowd`.
    """

    shape: tuple[int, int] = (0, 0)
    objects: Sequence[Annotation] = field(default=(), compare=False, repr=False)

    @property
    def boxes(self) -> Tensor:
        """The boxes [N, 4] of non-crowd objects, as (left, top, right, bottom) in pixels."""
        instances = [annotation for annotation in self.objects if not annotation["iscrowd"]]
        boxes = torch.tensor([annotation["bbox"] for annotation in instances]).float()
        return torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1)

    def decode_masks(self) -> Tensor:
        """Decode the segmentation of each annotation.

        Returns:
            Boolean masks [objects, H, W] in the order of `objects`, crowds included.
        """
        encodings = []
        for annotation in self.objects:
            encoding = rle.frPyObjects(annotation["segmentation"], *self.shape)
            encodings.append(rle.merge(encoding) if isinstance(encoding, list) else encoding)
        return unpack_masks(encodings)


def coco_scenes(data: PathLike | None = None) -> tuple[list[Scene], list[str]]:
    """List the annotated images in `data`/coco.

    The layout is `val2017/` with `annotations/instances_val2017.json`, or else `images/` with
    `instances.json`.

    Args:
        data: The data directory. By default, the environment variable `FMC_DATA`.

    Returns:
        The scenes that have a non-crowd object, sorted by name, and the category names.

    Raises:
        FileNotFoundError: If the data directory, the annotation file or an image is missing.
        ValueError: If the annotation file is malformed.
    """
    root = get_data_directory(data) / "coco"
    if (root / "val2017").is_dir():
        return _read_instances(
            root / "annotations/instances_val2017.json", (root / "val2017").joinpath
        )
    return _read_instances(root / "instances.json", (root / "images").joinpath)


def demo_scenes() -> tuple[list[Scene], list[str]]:
    """List three demo images with approximate, model-labelled outlines.

    Returns:
        The scenes, sorted by name, and the category names.
    """
    images = demo_photos()
    path = Path(__file__).with_name("demo_instances.json")
    return _read_instances(path, lambda name: images[name].path)


def _read_instances(
    path: Path, locate_image: Callable[[str], Path]
) -> tuple[list[Scene], list[str]]:
    """Read a COCO instances file. `locate_image` maps a `file_name` to its path."""
    annotations_by_image = defaultdict(list)
    scenes = []
    try:
        content = json.loads(path.read_bytes())
        names_by_id = {category["id"]: category["name"] for category in content["categories"]}
        for annotation in content["annotations"]:
            fields = {key: annotation[key] for key in ("category_id", "bbox", "segmentation")}
            fields["category_name"] = names_by_id[annotation["category_id"]]
            fields["iscrowd"] = annotation.get("iscrowd", 0)
            annotations_by_image[annotation["image_id"]].append(fields)
        for image in content["images"]:
            name = image["file_name"]
            objects = annotations_by_image[image["id"]]
            if not all(annotation["iscrowd"] for annotation in objects):
                shape = (image["height"], image["width"])
                scenes.append(Scene(name, locate_image(name), shape=shape, objects=objects))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} isn't a COCO instances file: {error!r}.") from None
    missing_paths = [scene.path for scene in scenes if not scene.path.is_file()]
    if missing_paths:
        summary = f"{len(missing_paths)} of the {len(scenes)} photos"
        raise FileNotFoundError(f"{summary} in {path} are missing, such as {missing_paths[0]}.")
    return sorted(scenes, key=lambda scene: scene.name), list(names_by_id.values())


def pack_masks(masks: Tensor, turn: float = 0) -> list[RunLengthEncoding]:
    """Rotate masks, and encode them as COCO run-length encodings.

    Args:
        masks: Boolean masks [N, H, W], on the CPU.
        turn: A counter-clockwise angle in degrees, which is rounded to a multiple of 90.

    Returns:
        One JSON-serializable encoding per mask, with the keys `size` and `counts`.
    """
    planes = masks.rot90(round(turn / 90), (1, 2)).permute(1, 2, 0).byte().numpy()
    codes = rle.encode(np.asfortranarray(planes))
    return [code | {"counts": code["counts"].decode()} for code in codes]


def unpack_masks(codes: Sequence[Mapping[str, object]]) -> Tensor:
    """Decode COCO run-length encodings.

    Args:
        codes: N encodings of the same size, as `pack_masks` returns them.

    Returns:
        Boolean masks [N, H, W].
    """
    return torch.from_numpy(rle.decode(list(codes))).permute(2, 0, 1).bool()
