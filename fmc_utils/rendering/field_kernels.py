# mypy: ignore-errors
"""The Warp kernels of a radiance field: hash grid encoding and ray marching."""

import warp as wp

wp.set_module_options({"enable_backward": False, "fast_math": True})

LEVEL_COUNT = wp.constant(6)
HASH_TABLE_SIZE = wp.constant(2**17)  # rows per level
MAX_SAMPLES_PER_RAY = wp.constant(96)
LevelVector = wp.types.vector(LEVEL_COUNT, float)
RESOLUTIONS = wp.constant(LevelVector(12.0, 24.0, 48.0, 84.0, 147.0, 256.0))  # cells per side
PRIME_Y = wp.constant(wp.uint32(2654435761))
PRIME_Z = wp.constant(wp.uint32(805459861))
DENSE_RESOLUTION_LIMIT = wp.constant(49.0)  # coarser levels have a row for each grid vertex
DENSE_STRIDE = wp.constant(wp.uint32(50))
STEP_SIZE = wp.constant(1.0 / 256.0)
LOG_OPTICAL_DEPTH_BIAS = wp.constant(-4.0)  # a step's log optical depth where features are zero
MAX_LOG_OPTICAL_DEPTH = wp.constant(4.0)
MIN_TRANSMITTANCE = wp.constant(0.003)  # a ray terminates below it
MAX_COORDINATE = wp.constant(0.9999)  # keeps grid indices in bounds


@wp.func
def locate_corner(resolution: float, point: wp.vec3, corner: int):
    """Return the table row and trilinear weight of one of the 8 grid vertices around `point`."""
    position = point * resolution
    x, y, z = int(position[0]), int(position[1]), int(position[2])
    i, j, k = corner & 1, (corner >> 1) & 1, corner >> 2
    weight = (
        wp.abs(position[0] - float(x + 1 - i))
        * wp.abs(position[1] - float(y + 1 - j))
        * wp.abs(position[2] - float(z + 1 - k))
    )
    vertex_x, vertex_y, vertex_z = wp.uint32(x + i), wp.uint32(y + j), wp.uint32(z + k)
    row = vertex_x ^ (vertex_y * PRIME_Y) ^ (vertex_z * PRIME_Z)
    if resolution < DENSE_RESOLUTION_LIMIT:
        row = vertex_x + DENSE_STRIDE * (vertex_y + DENSE_STRIDE * vertex_z)
    return int(row & wp.uint32(HASH_TABLE_SIZE - 1)), weight


@wp.func
def interpolate_features(table: wp.array2d(dtype=wp.vec4), level: int, point: wp.vec3):
    """Return one level's trilinearly interpolated features at `point`."""
    features = wp.vec4(0.0)
    for corner in range(8):
        row, weight = locate_corner(RESOLUTIONS[level], point, corner)
        features += weight * table[level, row]
    return features


@wp.kernel
def encode_points(
    points: wp.array(dtype=wp.vec3),
    output: wp.array2d(dtype=wp.vec4),
    table: wp.array2d(dtype=wp.vec4),
):
    """Write the features of each point at each level to `output` [N, levels]."""
    index = wp.tid()
    for level in range(LEVEL_COUNT):
        output[index, level] = interpolate_features(table, level, points[index])


@wp.kernel
def scatter_gradients(
    level: int,
    points: wp.array(dtype=wp.vec3),
    gradients: wp.array2d(dtype=wp.vec4),
    output: wp.array2d(dtype=wp.vec4),
):
    """Accumulate the gradient of `encode_points` for one level of the table in `output`."""
    index = wp.tid()
    for corner in range(8):
        row, weight = locate_corner(RESOLUTIONS[level], points[index], corner)
        wp.atomic_add(output, level, row, weight * gradients[index, level])


@wp.kernel
def march_rays(
    origins: wp.array(dtype=wp.vec3),
    directions: wp.array(dtype=wp.vec3),
    depth_ranges: wp.array(dtype=wp.vec2),
    depths: wp.array2d(dtype=float),
    counts: wp.array(dtype=int),
    table: wp.array2d(dtype=wp.vec4),
    clearance: wp.array3d(dtype=wp.uint8),
    min_weight: float,
):
    """Record the depths of samples whose weight exceeds `min_weight`, until the ray is opaque."""
    index = wp.tid()
    grid_size = float(clearance.shape[0])
    depth = depth_ranges[index][0]
    max_depth = depth_ranges[index][1]
    # In Warp, a cast declares a mutable variable.
    transmittance = float(1.0)  # noqa: UP018
    count = int(0)  # noqa: UP018, RUF046
    while depth < max_depth and transmittance > MIN_TRANSMITTANCE and count < MAX_SAMPLES_PER_RAY:
        point = origins[index] + depth * directions[index]
        point = wp.min(wp.max(point, wp.vec3(0.0)), wp.vec3(MAX_COORDINATE))
        cell = point * grid_size
        free_cells = int(clearance[int(cell[0]), int(cell[1]), int(cell[2])])
        if free_cells == 0:
            log_optical_depth = float(LOG_OPTICAL_DEPTH_BIAS)
            for level in range(LEVEL_COUNT):
                log_optical_depth += interpolate_features(table, level, point)[0]
            optical_depth = wp.exp(wp.min(log_optical_depth, MAX_LOG_OPTICAL_DEPTH))
            weight = transmittance * (1.0 - wp.exp(-optical_depth))
            if weight > min_weight:
                depths[index, count] = depth
                transmittance -= weight
                count += 1
        depth += STEP_SIZE * wp.max(1.0, wp.floor(float(free_cells - 1) / (grid_size * STEP_SIZE)))
    counts[index] = count
