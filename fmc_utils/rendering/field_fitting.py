"""Fit a radiance field to posed images."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import trange

from fmc_utils.rendering.camera import UpAxis, compute_pixel_rays, get_y_up_rotation
from fmc_utils.rendering.field import OCCUPANCY_GRID_SIZE, RAY_BATCH_SIZE, Field
from fmc_utils.rendering.posed_images import PosedImages, load_posed
from fmc_utils.rendering.visual_hull import initialize_from_visual_hull
from fmc_utils.utils.files import PathLike
from fmc_utils.utils.validation import validate_integer

SAMPLES_PER_STEP = 2**15  # the ray count adapts to reach it
INITIAL_RAY_COUNT = 1024
MIN_RAY_COUNT = 256
MAX_RAY_COUNT = RAY_BATCH_SIZE // 2
TABLE_LEARNING_RATE = 0.06
MLP_LEARNING_RATE = 0.01
FINAL_LEARNING_RATE_FACTOR = 0.05
MIN_TRAINING_WEIGHT = 2e-4  # samples that contribute less to a pixel are skipped
MAX_STEPS = 1_000_000
FIRST_PRUNING_STEP = 99
PRUNING_INTERVAL = 200  # steps
MIN_OPTICAL_DEPTH = 2e-3  # per step; cells below it are pruned
MIN_SURFACE_WEIGHT = 0.02
MIN_SURFACE_POINTS = 10
OUTLIER_FRACTION = 2e-4  # of surface points, ignored at each extreme


def fit_field(folder: PathLike, steps: int = 2000, up: UpAxis = "z", seed: int = 0) -> Field:
    """Fit a radiance field to posed images of one object.

    Args:
        folder: A directory with `transforms_train.json`, as `load_posed` reads it. It must list
            four or more views of the whole object, on a white or transparent background.
        steps: The number of optimizer steps, at most 1,000,000.
        up: The up axis of the cameras' world frame.
        seed: The seed of the initial weights and of ray sampling.

    Returns:
        A frozen field, named after the directory. Like a mesh, it is centered, scaled to fit the
        unit sphere, and rotated to Y up.

    Raises:
        FileNotFoundError: If the pose file or an image is missing.
        ValueError: If `steps`, `up` or the pose file is invalid, there are too few views, an image
            has a background or disagrees with its pose, or the fitted field is empty.
    """
    validate_integer("steps", steps, maximum=MAX_STEPS)
    rotation = torch.from_numpy(get_y_up_rotation(up)).float()
    posed = load_posed(folder)
    generator = torch.Generator().manual_seed(seed)
    with torch.enable_grad():
        field = Field(Path(folder).resolve().name, generator)
        initialize_from_visual_hull(field, posed)
        sampler = _RaySampler(field, posed, generator)
        _optimize_field(field, sampler, steps, generator)
        field.requires_grad_(False).zero_grad()
        _set_object_frame(field, sampler, rotation.to(field.table))
    return field


class _RaySampler:
    """Samples the training images' pixels, as rays in the cube's frame."""

    def __init__(self, field: Field, posed: PosedImages, generator: torch.Generator) -> None:
        self.generator = generator
        device = field.table.device
        self.cameras = field.from_file @ posed.cameras.to(device)
        height, width = posed.pixels.shape[2:]
        self.camera_directions = compute_pixel_rays(posed.field_of_view, height, width).to(device)
        self.pixels = posed.pixels.flatten(2).to(device)
        self.has_masks = bool((posed.pixels[:, 3].amin((1, 2)) < 255).all())

    def sample_rays(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return origins [N, 3], unit directions [N, 3], and RGB on white with alpha [N, 4]."""
        image_count, _, pixel_count = self.pixels.shape
        image_indices = torch.randint(image_count, (count,), generator=self.generator)
        pixel_indices = torch.randint(pixel_count, (count,), generator=self.generator)
        cameras = self.cameras[image_indices]
        directions = (cameras[:, :3, :3] * self.camera_directions[pixel_indices, None]).sum(2)
        rgba = self.pixels[image_indices, :, pixel_indices] / 255
        return cameras[:, :3, 3], F.normalize(directions), rgba


def _optimize_field(
    field: Field, sampler: _RaySampler, steps: int, generator: torch.Generator
) -> None:
    optimizer = torch.optim.Adam(
        [field.table], lr=TABLE_LEARNING_RATE, betas=(0.9, 0.99), eps=1e-12, fused=True
    )
    optimizer.add_param_group({"params": field.color.parameters(), "lr": MLP_LEARNING_RATE})
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: FINAL_LEARNING_RATE_FACTOR ** (step / steps)
    )
    hull = field.clearance == 0
    ray_count = INITIAL_RAY_COUNT
    for step in trange(steps, desc=field.name, mininterval=1):
        origins, directions, target_rgba = sampler.sample_rays(ray_count)
        jitter = torch.rand(ray_count, generator=generator).to(origins)
        rgba, points, _ = field.trace_rays(origins, directions, MIN_TRAINING_WEIGHT, jitter)
        background: Tensor | int = 1
        if sampler.has_masks:  # a random background penalizes white density in empty space
            background = torch.rand(ray_count, 3, generator=generator).to(origins)
        target = target_rgba[:, :3] + (background - 1) * (1 - target_rgba[:, 3:])
        prediction = rgba[:, :3] + background * (1 - rgba[:, 3:])
        loss = F.smooth_l1_loss(prediction, target, beta=0.2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

        target_ray_count = ray_count * SAMPLES_PER_STEP // max(len(points), 1)
        ray_count = min(max(target_ray_count, MIN_RAY_COUNT), 2 * ray_count, MAX_RAY_COUNT)
        if step % PRUNING_INTERVAL == FIRST_PRUNING_STEP or step == steps - 1:
            _prune_occupancy(field, hull, generator)


@torch.no_grad()
def _prune_occupancy(field: Field, hull: Tensor, generator: torch.Generator) -> None:
    """Keep the cells of `hull` that exceed `MIN_OPTICAL_DEPTH`, or adjoin one that does."""
    cells = hull.nonzero()
    jitter = torch.rand(cells.shape, generator=generator).to(cells.device)
    points = (cells + jitter) / OCCUPANCY_GRID_SIZE
    feature_batches = map(field.encode_points, points.split(RAY_BATCH_SIZE))
    optical_depth = torch.cat([field.compute_optical_depth(batch) for batch in feature_batches])
    occupied = torch.zeros_like(hull).index_put(tuple(cells.T), optical_depth > MIN_OPTICAL_DEPTH)
    for axis in range(3):
        occupied = occupied | occupied.roll(1, axis) | occupied.roll(-1, axis)
    field.set_occupancy(hull & occupied)


def _set_object_frame(field: Field, sampler: _RaySampler, rotation: Tensor) -> None:
    """Set `field.from_object` so that the visible surface is centered in the unit sphere."""
    origins, directions, _ = sampler.sample_rays(2 * RAY_BATCH_SIZE)
    _, points, weights = field.trace_rays(origins, directions, MIN_SURFACE_WEIGHT)
    if len(points) < MIN_SURFACE_POINTS:
        raise ValueError("The field is empty: the images show no object, or steps is too small.")
    surface = points[weights >= weights.median()] @ rotation.T
    quantiles = surface.new_tensor([OUTLIER_FRACTION, 1 - OUTLIER_FRACTION])
    center = surface.quantile(quantiles, 0).mean(0)
    radius = (surface - center).norm(dim=1).quantile(1 - OUTLIER_FRACTION)
    scale_and_translation = torch.cat([radius * torch.eye(3).to(rotation), center[:, None]], 1)
    field.from_object[:3] = rotation.T @ scale_and_translation
