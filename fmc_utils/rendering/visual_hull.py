"""The visual hull: the volume that is consistent with the silhouettes of posed images."""

import math

import torch
import torch.nn.functional as F
from scipy.ndimage import binary_fill_holes
from torch import Tensor

from fmc_utils.rendering.camera import compute_focal_length
from fmc_utils.rendering.field import OCCUPANCY_GRID_SIZE, Field
from fmc_utils.rendering.posed_images import PosedImages

WHITE_THRESHOLD = 248  # of 255; JPEG compression darkens white slightly
MAX_MISMATCH = 0.25  # the fraction of a frame's mask that may lie outside the hull's projection
MAX_MASK_COVERAGE = 0.98  # a silhouette that covers more of its frame includes a background
MIN_IMAGE_COUNT = 4
MIN_AXIS_EIGENVALUE = 0.02  # below it, the optical axes are too close to parallel to intersect
COARSE_GRID_SIZE = OCCUPANCY_GRID_SIZE // 2
COARSE_GRID_SCALE = 2.4  # its side, in half-widths of the view frustum at the object's distance


def initialize_from_visual_hull(field: Field, posed: PosedImages) -> None:
    """Fit a field's cube around the visual hull, and mark the hull as occupied.

    Args:
        field: The field whose `from_file` and occupancy grid are set.
        posed: Images of one object, on a white or transparent background.

    Raises:
        ValueError: If there are too few distinct views, or a frame has a background, faces away
            from the object, or disagrees with the other frames.
    """
    positions = posed.cameras[:, :3, 3]
    optical_axes = -posed.cameras[:, :3, 2]
    # The center is the least-squares intersection of the optical axes.
    projectors = torch.eye(3) - optical_axes[:, :, None] * optical_axes[:, None]
    if (
        len(positions) < MIN_IMAGE_COUNT
        or torch.linalg.eigvalsh(projectors.mean(0))[0] < MIN_AXIS_EIGENVALUE
    ):
        raise ValueError(
            "A field needs four or more images, from different sides of the object, "
            f"got {len(positions)} images"
        )
    projected_positions = projectors @ positions[..., None]
    center = torch.linalg.solve(projectors.sum(0), projected_positions.sum(0))[:, 0]
    distances = ((center - positions) * optical_axes).sum(1)
    if (distances <= 0).any():
        raise ValueError(
            f"The camera of {posed.names[int(distances.argmin())]} faces away from the object. "
            "A transform_matrix is camera-to-world, and a camera looks along its own −Z."
        )

    height, width = posed.pixels.shape[2:]
    half_angle_tangent = max(height, width) / 2 / compute_focal_length(posed.field_of_view, width)
    side = COARSE_GRID_SCALE * float(distances.median()) * half_angle_tangent
    masks = _extract_silhouettes(posed)
    coarse_grid = _VoxelGrid(posed, masks, center, side, COARSE_GRID_SIZE)
    # Tolerate outliers, so that an incorrect frame is reported and doesn't carve the object.
    coarse_hull = coarse_grid.carve_hull(max_misses=math.ceil(len(masks) / 10))
    coarse_grid.validate_frames(coarse_hull)

    low = coarse_hull.nonzero().amin(0) - 1
    high = coarse_hull.nonzero().amax(0) + 2
    center = center + side * ((low + high) / (2 * COARSE_GRID_SIZE) - 0.5)
    side *= float((high - low).max()) / COARSE_GRID_SIZE
    field.set_occupancy(_VoxelGrid(posed, masks, center, side, OCCUPANCY_GRID_SIZE).carve_hull())
    field.from_file[:3] = torch.cat([torch.eye(3) / side, 0.5 - center[:, None] / side], 1)


def _extract_silhouettes(posed: PosedImages) -> Tensor:
    """Return masks [N, 1, H, W]. In opaque images, white connected to the border is background."""
    masks = posed.pixels[:, 3:] > 0
    for name, pixels, mask in zip(posed.names, posed.pixels, masks, strict=True):
        if mask.all():
            is_nonwhite = pixels[:3].amin(0).numpy() < WHITE_THRESHOLD
            mask[0] = torch.from_numpy(binary_fill_holes(is_nonwhite))
        if mask.float().mean() > MAX_MASK_COVERAGE:
            raise ValueError(
                f"The frame {name} has a background: a field needs the object alone, on a white "
                "or transparent background."
            )
    return masks


class _VoxelGrid:
    """A cube of length `side` around `center`, with `resolution` cells per side."""

    def __init__(
        self, posed: PosedImages, masks: Tensor, center: Tensor, side: float, resolution: int
    ) -> None:
        self.posed = posed
        self.masks = masks
        self.resolution = resolution
        self.focal_length = compute_focal_length(posed.field_of_view, masks.shape[3])
        coordinates = (torch.arange(resolution) + 0.5) / resolution - 0.5
        self.points = center + side * torch.cartesian_prod(coordinates, coordinates, coordinates)
        distances = (center - posed.cameras[:, :3, 3]).norm(dim=1)
        cell_sizes = self.focal_length * side / resolution / distances  # in each frame's pixels
        self.dilation_radii = cell_sizes.ceil().int().tolist()

    def carve_hull(self, max_misses: int = 0) -> Tensor:
        """Mark cells that half the cameras see, and at most `max_misses` see as background."""
        remaining = torch.arange(len(self.points))
        miss_counts = torch.zeros(len(remaining))
        unseen_counts = torch.zeros(len(remaining))
        for index, mask in enumerate(self.masks):
            pixel_indices, is_inside = self._project_points(index, self.points[remaining])
            is_foreground = _dilate_mask(mask, self.dilation_radii[index])[pixel_indices]
            miss_counts[remaining] += is_inside & ~is_foreground
            unseen_counts[remaining] += ~is_inside
            is_consistent = miss_counts[remaining] <= max_misses
            is_visible = unseen_counts[remaining] <= len(self.masks) / 2
            remaining = remaining[is_consistent & is_visible]
        hull = torch.zeros(len(self.points), dtype=torch.bool).index_fill(0, remaining, True)
        return hull.view(self.resolution, self.resolution, self.resolution)

    def validate_frames(self, hull: Tensor) -> None:
        """Raise `ValueError` for the first frame whose mask disagrees with `hull`."""
        points = self.points[hull.flatten()]
        for index, (mask, radius) in enumerate(zip(self.masks, self.dilation_radii, strict=True)):
            pixel_indices, is_inside = self._project_points(index, points)
            projection = torch.zeros(mask.numel()).index_fill(0, pixel_indices[is_inside], 1)
            is_covered = _dilate_mask(projection.view_as(mask), radius)
            mask_exceeds_hull = (mask.flatten() & ~is_covered).sum() > MAX_MISMATCH * mask.sum()
            is_foreground = _dilate_mask(mask, 2 * radius)[pixel_indices]
            hull_exceeds_mask = (is_inside & ~is_foreground).float().mean() > 2 * MAX_MISMATCH
            if mask_exceeds_hull or not len(points) or hull_exceeds_mask:
                raise ValueError(
                    f"The silhouette of frame {self.posed.names[index]} is inconsistent with the "
                    "other frames: check that the poses correspond to the images."
                )

    def _project_points(self, index: int, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points' flat pixel indices in frame `index`, and whether they are in view."""
        camera = self.posed.cameras[index]
        height, width = self.masks.shape[2:]
        x, y, z = ((points - camera[:3, 3]) @ camera[:3, :3]).T
        column = (width / 2 - self.focal_length * x / z).floor()
        row = (height / 2 + self.focal_length * y / z).floor()
        is_inside = (z < 0) & (column >= 0) & (column < width) & (row >= 0) & (row < height)
        return (row * width + column).where(is_inside, 0).long(), is_inside


def _dilate_mask(mask: Tensor, radius: int) -> Tensor:
    """Dilate a mask [1, H, W] by `radius` pixels, and flatten it to [H·W]."""
    dilated = F.max_pool2d(mask.float(), (2 * radius + 1, 1), stride=1, padding=(radius, 0))
    dilated = F.max_pool2d(dilated, (1, 2 * radius + 1), stride=1, padding=(0, radius))
    return dilated.flatten() > 0
