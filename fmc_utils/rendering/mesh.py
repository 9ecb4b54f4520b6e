"""A triangle mesh, rendered by ray tracing."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fmc_utils.rendering.camera import FIELD_OF_VIEW, BaseRenderer, compute_focal_length
from fmc_utils.rendering.warp_runtime import (
    get_views_per_launch,
    get_warp_device,
    launch_kernel,
    load_kernels,
    run_in_threads,
)

if TYPE_CHECKING:
    import warp as wp


@dataclass(frozen=True, eq=False)
class Mesh(BaseRenderer):
    """A triangle mesh inside the unit sphere, with Y up, as `load_object` returns it.

    Attributes:
        name: The object's name.
        corners: The position of each face's corners, as float32 [faces, 3, 3].
        normals: Unit shading normals [faces, 3, 3].
        colors: RGBA [faces, 3, 4] in [0, 1], which multiplies the texture.
        uvs: Texture coordinates [faces, 3, 2], with v = 0 at the bottom.
        textures: Each face's texture, as int32 [faces, 3]: its offset in `texels`, its width (0 if
            there is no texture) and its height.
        texels: The concatenated pixels of all textures, as uint8 RGBA [texels, 4].
    """

    name: str
    corners: np.ndarray = field(repr=False)
    normals: np.ndarray = field(repr=False)
    colors: np.ndarray = field(repr=False)
    uvs: np.ndarray = field(repr=False)
    textures: np.ndarray = field(repr=False)
    texels: np.ndarray = field(repr=False)

    def _render_batch(self, cameras: Tensor, size: int) -> Tensor:
        import warp as wp

        scene, _, device = self._scene
        kernels = load_kernels("mesh_kernels", device)
        images = torch.empty(len(cameras), 4, size, size, device=device)
        pixel_size = 1 / compute_focal_length(FIELD_OF_VIEW, size)
        cameras = cameras.float().to(device, non_blocking=True)
        views_per_launch = get_views_per_launch(len(cameras), device)

        def render_chunk(start: int) -> None:
            rows = slice(start, start + views_per_launch)
            poses = wp.from_torch(cameras[rows], wp.mat44)
            grid_shape = (len(poses), size, size)
            primary_colors = wp.from_torch(images.new_empty(*grid_shape, 4), wp.vec4)
            inputs = [scene, poses, pixel_size, primary_colors]
            launch_kernel(kernels.trace_primary_rays, grid_shape, inputs, device)
            output = wp.from_torch(images[rows])
            launch_kernel(kernels.antialias_edges, grid_shape, [*inputs, output], device)

        run_in_threads(render_chunk, range(0, len(cameras), views_per_launch), device)
        return images

    @cached_property
    def _scene(self) -> tuple[object, wp.Mesh, torch.device]:
        """The kernels' `Scene`, the Warp mesh that it references by ID only, and their device."""
        import warp as wp

        device = get_warp_device()
        kernels = load_kernels("mesh_kernels", device)
        with wp.ScopedDevice(str(device)):
            points = wp.array(self.corners.reshape(-1, 3), wp.vec3)
            indices = wp.array(np.arange(len(points)), wp.int32)
            warp_mesh = wp.Mesh(points, indices, bvh_constructor="sah")
            scene = kernels.Scene()
            scene.mesh = warp_mesh.id
            scene.normals = wp.array(self.normals, wp.vec3)
            scene.colors = wp.array(self.colors, wp.vec4)
            scene.uvs = wp.array(self.uvs, wp.vec2)
            scene.textures = wp.array(self.textures, wp.vec3i)
            scene.texels = wp.array(self.texels, wp.vec4ub)
            scene.ambient_occlusion = wp.zeros((kernels.OCCLUSION_GRID_SIZE,) * 3, float)
            wp.launch(kernels.compute_ambient_occlusion, scene.ambient_occlusion.shape, [scene])
            wp.synchronize_device()
        return scene, warp_mesh, device

    def __getstate__(self) -> dict[str, object]:
        """Omit the cached Warp scene, which can't be pickled."""
        return {item.name: getattr(self, item.name) for item in fields(self)}
