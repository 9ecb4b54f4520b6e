"""Read and write images with camera poses, in the NeRF-synthetic format."""

import json
import math
import warnings
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fmc_utils.images.color import to_uint8
from fmc_utils.images.io import load_image_with_alpha
from fmc_utils.rendering.camera import (
    FIELD_OF_VIEW,
    MAX_RENDER_PIXELS,
    MAX_RENDER_SIZE,
    BaseRenderer,
    Ranges,
    compute_camera_poses,
    get_y_up_rotation,
)
from fmc_utils.utils.device import runtime
from fmc_utils.utils.files import PathLike, write_atomically, write_bytes
from fmc_utils.utils.validation import validate_integer

MAX_SPLIT_SIZE = 10_000  # views that `write_posed` writes
HEMISPHERE = Ranges(tilt=(0, 0), polar=(0, 90), distance=(3.2, 3.2), x=(0, 0), y=(0, 0))
MAX_IMAGE_SIZE = 800  # pixels; larger images are downsampled, as a field can't resolve more
DISTORTION_KEYS = ("k1", "k2", "p1", "p2")


@dataclass(frozen=True, eq=False)
class PosedImages:
    """Images of one object with their cameras, as `load_posed` returns them.

    Attributes:
        names: Each frame's `file_path`, with forward slashes.
        pixels: RGB on white, and the mask, as uint8 [N, 4, H, W].
        cameras: Camera-to-world matrices [N, 4, 4] in the file's frame. Each looks along its −Z.
        field_of_view: The horizontal field of view, in degrees.
    """

    names: list[str] = field(repr=False)
    pixels: Tensor = field(repr=False)
    cameras: Tensor = field(repr=False)
    field_of_view: float


def load_posed(folder: PathLike, split: str = "train") -> PosedImages:
    """Load images and camera poses in the NeRF-synthetic format.

    Args:
        folder: A directory with `transforms_{split}.json`. That file has `camera_angle_x` in
            radians, and `frames`, each with a `file_path` and a camera-to-world `transform_matrix`.
        split: The split's name, such as "train" or "test".

    Returns:
        The frames, downsampled by an integer factor to at most 800 pixels. Blank frames are
        skipped with a warning.

    Raises:
        FileNotFoundError: If the pose file or an image is missing.
        ValueError: If the pose file is malformed or has lens distortion, a pose is not rigid, an
            image is unreadable or of another size, or all frames are blank.
    """
    path = Path(folder) / f"transforms_{split}.json"
    if not path.is_file():
        raise FileNotFoundError(f"There is no {path}: posed images need NeRF-synthetic's layout.")
    try:
        content = json.loads(path.read_bytes())
        frames = list(content["frames"])
        angle = float(content["camera_angle_x"])
        names = [frame["file_path"].replace("\\", "/") for frame in frames]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} must be JSON with camera_angle_x, and frames with a file_path each: {error!r}"
        ) from None
    if not frames:
        raise ValueError(f"{path} must list at least one frame, got none")
    if not 0 < angle < math.pi:
        raise ValueError(f"camera_angle_x in {path} must be in radians, from 0 to π, got {angle}")
    for key in DISTORTION_KEYS:
        if content.get(key):
            raise ValueError(f"{path} has lens distortion ({key}): undistort the images.")

    cameras: list[Tensor] = []
    images: list[Tensor] = []
    for name, frame in zip(names, frames, strict=True):
        description = f"The frame {name} of {path}"
        cameras.append(_parse_pose(frame.get("transform_matrix"), description))
        image = load_image_with_alpha(_find_image(path.parent, name, description))
        if not images:
            size = content.get("h", image.shape[1]), content.get("w", image.shape[2])
        if image.shape[1:] != size:
            actual_size = list(image.shape[1:])
            raise ValueError(f"{description} is {actual_size} px, but should be {list(size)}.")
        downsampling_factor = math.ceil(max(size) / MAX_IMAGE_SIZE)
        images.append(to_uint8(torch.nn.functional.avg_pool2d(image, downsampling_factor)))

    valid_indices = [index for index, image in enumerate(images) if not _is_blank(image)]
    if not valid_indices:
        raise ValueError(f"Every frame of {path} is blank.")
    blank_names = [name for index, name in enumerate(names) if index not in valid_indices]
    if blank_names:
        summary = f"{len(blank_names)} of {len(names)} frames of {path}"
        warnings.warn(f"{summary} are blank, and skipped: {blank_names[0]}, …", stacklevel=2)
    return PosedImages(
        names=[names[index] for index in valid_indices],
        pixels=torch.stack(images)[valid_indices],
        cameras=torch.stack(cameras)[valid_indices],
        field_of_view=math.degrees(angle),
    )


def _find_image(directory: Path, name: str, description: str) -> Path:
    for extension in "", ".png", ".jpg":
        path = directory / (name + extension)
        if path.is_file():
            return path
    raise FileNotFoundError(f"{description} has no image.")


def _is_blank(rgba: Tensor) -> bool:
    """Return whether an image [4, H, W] is fully transparent or constant."""
    return not (rgba[3].any() and rgba.flatten(1).diff().any())


def _parse_pose(matrix: object, description: str) -> Tensor:
    try:
        pose = np.array(matrix, dtype=float).reshape(4, 4)
    except ValueError, TypeError:
        raise ValueError(f"{description} has no 4 × 4 transform_matrix.") from None
    rotation = pose[:3, :3]
    is_orthogonal = np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01)
    is_rotation = is_orthogonal and np.linalg.det(rotation) > 0
    if not (is_rotation and np.isfinite(pose).all() and np.allclose(pose[3], [0, 0, 0, 1])):
        raise ValueError(f"{description} has a transform_matrix that isn't a rigid transform.")
    return torch.from_numpy(pose).float()


def write_posed(
    mesh: BaseRenderer,
    folder: PathLike,
    train: int = 100,
    test: int = 20,
    size: int = 224,
    seed: int = 0,
) -> None:
    """Render an object as in IM3D, and write it in the NeRF-synthetic format, with Z up.

    Cameras are uniform by area over the upper hemisphere, at distance 3.2. Images are RGBA PNGs.

    Args:
        mesh: The object, from `load_object`.
        folder: The output directory. Earlier output of this function is overwritten.
        train: The number of training views, at most 10,000.
        test: The number of test views, at most 10,000.
        size: The height and width of the images in pixels, at most 4096.
        seed: The seed of the viewpoints.

    Raises:
        ValueError: If `train`, `test` or `size` is out of range.
        FileExistsError: If `folder` has a split that this function didn't write.
    """
    validate_integer("train", train, maximum=MAX_SPLIT_SIZE)
    validate_integer("test", test, maximum=MAX_SPLIT_SIZE)
    validate_integer("size", size, maximum=MAX_RENDER_SIZE)
    views = HEMISPHERE.sample(train + test, seed)
    views[:, 2] = (views[:, 2] / 90).acos().rad2deg()  # uniform by area
    to_z_up = np.eye(4)
    to_z_up[:3, :3] = get_y_up_rotation("z").T
    metadata = {"camera_angle_x": math.radians(FIELD_OF_VIEW), "made_by": "fmc-utils"}
    for split in "train", "test":
        path = Path(folder, f"transforms_{split}.json")
        is_own_output = path.exists() and b'"made_by": "fmc-utils"' in path.read_bytes()
        if not is_own_output and (path.exists() or Path(folder, split).exists()):
            raise FileExistsError(
                f"{folder} has a {split} split from another source: choose a new folder."
            )
    batch_size = min(runtime().batch_size, MAX_RENDER_PIXELS // size**2)
    for split, split_views in {"train": views[:train], "test": views[train:]}.items():
        path = Path(folder, f"transforms_{split}.json")
        # List no frames until all images are complete.
        write_bytes(path, json.dumps(metadata | {"frames": []}).encode())
        frames: list[dict[str, object]] = []
        for batch in map(torch.stack, batched(split_views, batch_size, strict=False)):
            images = mesh.render(batch, size, mask=True)
            for image, pose in zip(images, compute_camera_poses(batch), strict=True):
                name = f"./{split}/r_{len(frames)}"
                _write_rgba(Path(folder, f"{name}.png"), image)
                matrix = to_z_up @ pose.numpy()
                frames.append({"file_path": name, "transform_matrix": matrix.tolist()})
        write_bytes(path, json.dumps(metadata | {"frames": frames}, indent=1).encode())


def _write_rgba(path: Path, render: Tensor) -> None:
    """Write a render [4, H, W] with straight alpha, undoing its compositing on white."""
    mask = render[3:]
    color = (render[:3] - 1 + mask) / mask.clamp(min=1e-6)
    rgba = to_uint8(torch.cat([color, mask]))
    with write_atomically(path) as temporary_path:
        Image.fromarray(rgba.permute(1, 2, 0).numpy()).save(temporary_path)
