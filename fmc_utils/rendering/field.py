"""A radiance field based on Instant-NGP, with the same `render` interface as a mesh."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from scipy.ndimage import distance_transform_cdt
from torch import Tensor, nn

from fmc_utils.rendering.camera import FIELD_OF_VIEW, BaseRenderer, compute_pixel_rays
from fmc_utils.rendering.posed_images import PosedImages
from fmc_utils.rendering.warp_runtime import (
    get_views_per_launch,
    get_warp_device,
    launch_kernel,
    load_kernels,
    run_in_threads,
)
from fmc_utils.utils.device import build_initialized
from fmc_utils.utils.files import PathLike, read_tensors, write_tensors

if TYPE_CHECKING:
    import warp as wp

FORMAT = "fmc-utils field 1"
OCCUPANCY_GRID_SIZE = 128  # cells per side
MIN_RENDER_WEIGHT = 1e-3  # samples that contribute less to a rendered pixel are not shaded
RAY_BATCH_SIZE = 2**16
CUDA_RAY_BATCH_SIZE = 2**20  # 20 images of 224 px, whose sample depths take 0.4 GB
FEATURES_PER_LEVEL = 4
DIRECTION_FEATURE_COUNT = 8
INITIAL_FEATURE_STD = 1e-3
MAX_COORDINATE = 0.9999  # keeps grid indices in bounds; must match the kernels
MAX_LOG_OPTICAL_DEPTH = 4  # must match the kernels
MAX_CLEARANCE = 255  # cells; the largest uint8
CUBE_MARGIN = 1e-3  # rays are clipped this far inside the unit cube
MAX_RAY_LENGTH = 2  # exceeds the cube's diagonal


class Field(nn.Module, BaseRenderer):
    """A radiance field: a hash grid over the unit cube, an occupancy grid, and a color MLP.

    The log-density is linear in the features, so a ray can terminate at a surface without
    evaluating the MLP. `fit_field` and `load_object` return fitted instances.

    Args:
        name: The object's name.
        generator: The source of the initial weights. By default, a new generator with seed 0.

    Attributes:
        table: The hash grid's features [levels, rows, 4].
        color: The MLP from features and view direction to RGB logits.
        clearance: Each cell's chessboard distance to the nearest occupied cell, in cells, as
            uint8 [128, 128, 128].
        from_file: The transform [4, 4] from the training cameras' frame to the unit cube.
        from_object: The transform [4, 4] from the Y-up frame of viewpoints to the unit cube.
    """

    clearance: Tensor
    from_file: Tensor
    from_object: Tensor

    def __init__(self, name: str, generator: torch.Generator | None = None) -> None:
        super().__init__()
        generator = generator or torch.Generator().manual_seed(0)
        self.name = name
        device = get_warp_device()
        kernels = load_kernels("field_kernels", device)
        table_shape = (kernels.LEVEL_COUNT, kernels.HASH_TABLE_SIZE, FEATURES_PER_LEVEL)
        noise = torch.randn(table_shape, generator=generator)
        self.table = nn.Parameter(INITIAL_FEATURE_STD * noise)
        self.color = build_initialized(lambda: _build_color_network(kernels.LEVEL_COUNT), generator)
        grid_shape = (OCCUPANCY_GRID_SIZE,) * 3
        self.register_buffer("clearance", torch.zeros(grid_shape, dtype=torch.uint8))
        self.register_buffer("from_file", torch.eye(4))
        self.register_buffer("from_object", torch.eye(4))
        self.to(device)

    def _render_batch(self, cameras: Tensor, size: int) -> Tensor:
        poses = [self.from_object @ camera for camera in cameras.to(self.from_object)]
        max_view_count = max(1, CUDA_RAY_BATCH_SIZE // size**2)
        batches = torch.stack(poses).split(get_views_per_launch(max_view_count, self.table.device))
        return torch.cat(
            [self._render_poses(batch, FIELD_OF_VIEW, size, size) for batch in batches]
        )

    def psnr(self, posed: PosedImages) -> Tensor:
        """Compute the peak signal-to-noise ratio of renders against reference images, on white.

        Args:
            posed: N images, with cameras in the same frame as the training cameras.

        Returns:
            Each image's PSNR in dB, as [N] on the CPU.
        """
        errors = []
        for pixels, camera in zip(posed.pixels, posed.cameras.to(self.from_file), strict=True):
            render = self.picture(self.from_file @ camera, posed.field_of_view, *pixels.shape[1:])
            errors.append((render[:3].cpu() - pixels[:3] / 255).square().mean())
        return -10 * torch.stack(errors).log10()

    def picture(self, camera: Tensor, field_of_view: float, height: int, width: int) -> Tensor:
        """Render one image from an arbitrary pinhole camera.

        Args:
            camera: The camera-to-cube matrix [4, 4], on the field's device. It looks along −Z.
            field_of_view: The horizontal field of view, in degrees.
            height: The image height, in pixels.
            width: The image width, in pixels.

        Returns:
            RGB on white, and the mask, as [4, height, width] in [0, 1].
        """
        return self._render_poses(camera[None], field_of_view, height, width)[0]

    @torch.no_grad()
    def _render_poses(self, poses: Tensor, field_of_view: float, height: int, width: int) -> Tensor:
        """Render camera-to-cube matrices [N, 4, 4] as [N, 4, height, width]."""
        pixel_rays = compute_pixel_rays(field_of_view, height, width).to(poses)
        directions = torch.cat([pixel_rays @ pose[:3, :3].T for pose in poses])
        directions = nn.functional.normalize(directions)
        origins = poses[:, None, :3, 3].expand(-1, len(pixel_rays), -1).flatten(0, 1)
        batch_size = CUDA_RAY_BATCH_SIZE if poses.is_cuda else RAY_BATCH_SIZE
        batches = zip(origins.split(batch_size), directions.split(batch_size), strict=True)
        rgba = torch.cat(
            [self.trace_rays(*batch, min_weight=MIN_RENDER_WEIGHT)[0] for batch in batches]
        )
        images = rgba.view(-1, height, width, 4).permute(0, 3, 1, 2).contiguous()
        color, mask = images.split(3, dim=1)
        return torch.cat([color + 1 - mask, mask], 1).clamp(0, 1)

    def trace_rays(
        self, origins: Tensor, directions: Tensor, min_weight: float, jitter: Tensor | float = 0.5
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Volume-render rays, differentiably with respect to the field's parameters.

        Args:
            origins: Ray origins [N, 3], in the cube's frame.
            directions: Unit directions [N, 3], in the cube's frame.
            min_weight: Samples whose compositing weight doesn't exceed this are skipped.
            jitter: The offset of each ray's first sample, in steps: [N] or a scalar, in [0, 1).

        Returns:
            Premultiplied RGBA [N, 4], and the points [S, 3] and weights [S] of all samples.
        """
        ray_indices, points = self._sample_points(origins, directions, min_weight, jitter)
        features = self.encode_points(points)
        optical_depth = self.compute_optical_depth(features)
        # One exclusive prefix sum over all samples, rebased at the first sample of each ray.
        prefix_sum = optical_depth.double().cumsum(0) - optical_depth
        first_sample_indices = torch.searchsorted(ray_indices, ray_indices)
        accumulated_depth = prefix_sum - prefix_sum.index_select(0, first_sample_indices)
        transmittance = (-accumulated_depth.float()).exp()
        opacity = -(-optical_depth).expm1()
        weights = transmittance * opacity

        # Spherical harmonics of degrees 1 and 2, unnormalized.
        x, y, z = directions.unbind(1)
        harmonics = torch.stack([x, y, z, x * y, y * z, x * z, x * x - y * y, z * z - 1 / 3], 1)
        colors = self.color(torch.cat([features.flatten(1), harmonics[ray_indices]], 1)).sigmoid()
        sample_rgba = torch.cat([colors * weights[:, None], weights[:, None]], 1)
        rgba = sample_rgba.new_zeros(len(directions), 4).index_add(0, ray_indices, sample_rgba)
        return rgba, points, weights

    def encode_points(self, points: Tensor) -> Tensor:
        """Interpolate the hash grid's features. Gradients flow to the table only.

        Args:
            points: Points [N, 3], which are clamped to the unit cube.

        Returns:
            Features [N, levels, 4].
        """
        return _HashGridEncoding.apply(points.clamp(0, MAX_COORDINATE).contiguous(), self.table)

    def compute_optical_depth(self, features: Tensor) -> Tensor:
        """Compute the optical depth of one ray-marching step.

        Args:
            features: Features [N, levels, 4] from `encode_points`.

        Returns:
            Optical depths [N].
        """
        bias = load_kernels("field_kernels", self.table.device).LOG_OPTICAL_DEPTH_BIAS
        return (features[..., 0].sum(1) + bias).clamp(max=MAX_LOG_OPTICAL_DEPTH).exp()

    def set_occupancy(self, cells: Tensor) -> None:
        """Restrict ray marching to the occupied cells.

        Args:
            cells: A Boolean grid [128, 128, 128] over the unit cube, true where occupied.
        """
        distances = distance_transform_cdt(~cells.cpu().numpy())
        distances[distances < 0] = MAX_CLEARANCE  # SciPy returns −1 if no cell is occupied
        self.clearance.copy_(torch.from_numpy(distances).clamp(max=MAX_CLEARANCE))

    def _sample_points(
        self, origins: Tensor, directions: Tensor, min_weight: float, jitter: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        """Return the samples' ray indices [S] and points [S, 3], sorted by ray and depth."""
        import warp as wp

        device = self.table.device
        kernels = load_kernels("field_kernels", device)
        near, far = _intersect_unit_cube(origins, directions)
        # March from the entry point: for a distant camera, a step would be lost to rounding.
        entry_points = (origins + near[:, None] * directions).contiguous()
        lengths = (far - near).clamp(max=MAX_RAY_LENGTH)
        depth_ranges = torch.stack([0 * near + jitter * kernels.STEP_SIZE, lengths], 1)
        depths = directions.new_empty(len(directions), kernels.MAX_SAMPLES_PER_RAY)
        counts = torch.empty(len(directions), dtype=torch.int32, device=device)
        row_arguments = [
            (entry_points, wp.vec3),
            (directions, wp.vec3),
            (depth_ranges, wp.vec2),
            (depths, None),
            (counts, None),
        ]
        table = wp.from_torch(self.table.detach(), wp.vec4)
        clearance = wp.from_torch(self.clearance)
        _launch_over_rows(kernels.march_rays, row_arguments, [table, clearance, min_weight])

        ray_indices = torch.repeat_interleave(counts.long())
        ray_offsets = counts.cumsum(0) - counts
        sample_indices = torch.arange(len(ray_indices), device=device) - ray_offsets[ray_indices]
        sample_depths = depths[ray_indices, sample_indices, None]
        return ray_indices, entry_points[ray_indices] + sample_depths * directions[ray_indices]

    def save(self, path: PathLike) -> None:
        """Save the field, in a file that `load_object` reads.

        Args:
            path: The output path, ending in `.safetensors`.

        Raises:
            ValueError: If `path` has another extension.
        """
        if Path(path).suffix.lower() != ".safetensors":
            raise ValueError(f"path must end in .safetensors, got {path}")
        write_tensors(path, self.state_dict(), format=FORMAT)


def _build_color_network(level_count: int) -> nn.Sequential:
    input_size = FEATURES_PER_LEVEL * level_count + DIRECTION_FEATURE_COUNT
    return nn.Sequential(
        nn.Linear(input_size, 64), nn.ReLU(inplace=True),
        nn.Linear(64, 32), nn.ReLU(inplace=True),
        nn.Linear(32, 3),
    )  # fmt: skip


def load_field(path: PathLike) -> Field:
    """Load a file that `Field.save` wrote, as a frozen field named after the file's stem."""
    weights = read_tensors(path, [FORMAT], "a radiance field from fit_field")[0]
    field = Field(Path(path).stem)
    field.load_state_dict(weights)
    return field.requires_grad_(False)


def _intersect_unit_cube(origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the depths [N] at which rays enter and leave the cube, by the slab method."""
    nonzero_directions = directions.where(directions.abs() > 1e-9, 1e-9)
    lower_depths = (CUBE_MARGIN - origins) / nonzero_directions
    upper_depths = (1 - CUBE_MARGIN - origins) / nonzero_directions
    near = lower_depths.minimum(upper_depths).amax(1).clamp(min=0)
    far = lower_depths.maximum(upper_depths).amin(1)
    return near, far


def _launch_over_rows(
    kernel: wp.Kernel,
    row_arguments: list[tuple[Tensor, type | None]],
    shared_arguments: list[object],
) -> None:
    """Launch one kernel thread per row of `row_arguments`, pairs of tensor and Warp dtype."""
    import warp as wp

    first_tensor, _ = row_arguments[0]
    row_count = len(first_tensor)
    device = first_tensor.device
    chunk_count = 1 if device.type == "cuda" else 2 * torch.get_num_threads() - 1
    chunk_size = math.ceil(row_count / chunk_count)

    def launch_chunk(start: int) -> None:
        rows = slice(start, start + chunk_size)
        arrays = [wp.from_torch(tensor[rows], dtype) for tensor, dtype in row_arguments]
        launch_kernel(kernel, len(arrays[0]), [*arrays, *shared_arguments], device)

    run_in_threads(launch_chunk, range(0, row_count, chunk_size or 1), device)


class _HashGridEncoding(torch.autograd.Function):
    """Maps points [N, 3] and the hash table to features [N, levels, 4]."""

    @staticmethod
    def forward(context: Any, points: Tensor, table: Tensor) -> Tensor:
        import warp as wp

        context.points = points
        context.table_shape = table.shape
        features = table.new_empty(len(points), len(table), FEATURES_PER_LEVEL)
        kernel = load_kernels("field_kernels", table.device).encode_points
        table_array = wp.from_torch(table.detach(), wp.vec4)
        _launch_over_rows(kernel, [(points, wp.vec3), (features, wp.vec4)], [table_array])
        return features

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        import warp as wp

        device = gradients.device
        table_gradients = gradients.new_zeros(context.table_shape)
        arrays = [
            wp.from_torch(context.points, wp.vec3),
            wp.from_torch(gradients.contiguous(), wp.vec4),
            wp.from_torch(table_gradients, wp.vec4),
        ]
        kernel = load_kernels("field_kernels", device).scatter_gradients

        def scatter_level(level: int) -> None:  # levels share no rows, so threads don't race
            launch_kernel(kernel, len(gradients), [level, *arrays], device)

        run_in_threads(scatter_level, range(len(table_gradients)), device)
        return None, table_gradients
