# mypy: ignore-errors
"""The Warp kernels that trace a mesh, on the CPU or on CUDA."""

import warp as wp

wp.set_module_options({"enable_backward": False, "fast_math": True})

MAX_LAYERS = wp.constant(6)  # translucent surfaces per ray
OPAQUE_ALPHA = wp.constant(0.99)  # a ray terminates above it
RAY_EPSILON = wp.constant(1.0e-4)  # prevents a continued ray from hitting the same surface
MAX_RAY_LENGTH = wp.constant(1.0e6)
EDGE_THRESHOLD = wp.constant(0.12)  # pixels with a larger second difference get four more rays
OCCLUSION_GRID_SIZE = wp.constant(28)  # vertices per side of the ambient occlusion grid
OCCLUSION_EXTENT = wp.constant(1.2)  # half the side of that grid
OCCLUSION_RAY_COUNT = wp.constant(24)
OCCLUSION_RAY_LENGTH = wp.constant(0.8)
OCCLUSION_NORMAL_OFFSET = wp.constant(0.14)  # the grid is sampled this far above a surface
GOLDEN_ANGLE = wp.constant(2.39996)  # radians


@wp.struct
class Scene:
    """The arrays of a `Mesh` on the device, with its ambient occlusion grid."""

    mesh: wp.uint64
    normals: wp.array2d(dtype=wp.vec3)  # by face and corner, as are the next two
    colors: wp.array2d(dtype=wp.vec4)
    uvs: wp.array2d(dtype=wp.vec2)
    textures: wp.array(dtype=wp.vec3i)  # by face: its texture's texel offset, width and height
    texels: wp.array(dtype=wp.vec4ub)
    ambient_occlusion: wp.array3d(dtype=float)


@wp.kernel
def compute_ambient_occlusion(scene: Scene):
    """Store the unoccluded fraction of directions at each grid vertex, for soft shadows."""
    i, j, k = wp.tid()
    spacing = 2.0 * OCCLUSION_EXTENT / float(OCCLUSION_GRID_SIZE - 1)
    point = wp.vec3(float(i), float(j), float(k)) * spacing - wp.vec3(OCCLUSION_EXTENT)
    visibility = float(0.0)  # noqa: UP018 (Warp's way to declare a variable)
    for ray_index in range(OCCLUSION_RAY_COUNT):
        height = 1.0 - (float(ray_index) + 0.5) / (0.5 * float(OCCLUSION_RAY_COUNT))
        radius = wp.sqrt(1.0 - height * height)
        angle = GOLDEN_ANGLE * float(ray_index)
        direction = wp.vec3(radius * wp.cos(angle), height, radius * wp.sin(angle))
        if not wp.mesh_query_ray_anyhit(scene.mesh, point, direction, OCCLUSION_RAY_LENGTH):
            visibility += 1.0 / float(OCCLUSION_RAY_COUNT)
    scene.ambient_occlusion[i, j, k] = visibility


@wp.func
def sample_ambient_occlusion(scene: Scene, point: wp.vec3):
    """Return the trilinearly interpolated unoccluded fraction at `point`."""
    cells_per_unit = float(OCCLUSION_GRID_SIZE - 1) / (2.0 * OCCLUSION_EXTENT)
    position = (point + wp.vec3(OCCLUSION_EXTENT)) * cells_per_unit
    i, j, k = int(position[0]), int(position[1]), int(position[2])
    x, y, z = position[0] - float(i), position[1] - float(j), position[2] - float(k)
    grid = scene.ambient_occlusion
    value_00 = wp.lerp(grid[i, j, k], grid[i, j, k + 1], z)
    value_01 = wp.lerp(grid[i, j + 1, k], grid[i, j + 1, k + 1], z)
    value_10 = wp.lerp(grid[i + 1, j, k], grid[i + 1, j, k + 1], z)
    value_11 = wp.lerp(grid[i + 1, j + 1, k], grid[i + 1, j + 1, k + 1], z)
    return wp.lerp(wp.lerp(value_00, value_01, y), wp.lerp(value_10, value_11, y), x)


@wp.func
def get_texel(scene: Scene, texture: wp.vec3i, column: int, row: int):
    """Return a texel's RGBA in [0, 1], wrapping around the texture's edges."""
    width, height = texture[1], texture[2]
    value = scene.texels[texture[0] + (row + height) % height * width + (column + width) % width]
    return wp.vec4(float(value[0]), float(value[1]), float(value[2]), float(value[3])) / 255.0


@wp.func
def sample_texture(scene: Scene, texture: wp.vec3i, uv: wp.vec2):
    """Sample a repeating texture bilinearly, with v = 0 at the bottom."""
    x = (uv[0] - wp.floor(uv[0])) * float(texture[1]) - 0.5
    y = (wp.ceil(uv[1]) - uv[1]) * float(texture[2]) - 0.5
    i, j = int(wp.floor(x)), int(wp.floor(y))
    s, t = x - wp.floor(x), y - wp.floor(y)
    upper = wp.lerp(get_texel(scene, texture, i, j), get_texel(scene, texture, i + 1, j), s)
    lower = wp.lerp(get_texel(scene, texture, i, j + 1), get_texel(scene, texture, i + 1, j + 1), s)
    return wp.lerp(upper, lower, t)


@wp.func
def shade_surface(albedo: wp.vec3, normal: wp.vec3, visibility: float, camera: wp.mat44):
    """Return the RGB under a sky light, and key and fill lights that are fixed to the camera."""
    key_direction = wp.transform_vector(camera, wp.vec3(-0.45, 0.6, 0.66))
    fill_direction = wp.transform_vector(camera, wp.vec3(0.8, -0.1, 0.59))
    halfway = wp.transform_vector(camera, wp.vec3(-0.247, 0.329, 0.911))
    key_light = 0.6 * wp.max(wp.dot(normal, key_direction), 0.0)
    fill_light = 0.15 * wp.max(wp.dot(normal, fill_direction), 0.0)
    diffuse = key_light + fill_light
    ambient_factor = wp.clamp(1.7 * visibility, 0.1, 1.0)
    light = (0.26 + 0.1 * normal[1]) * ambient_factor + diffuse * (0.25 + 0.75 * ambient_factor)
    specular = wp.max(wp.dot(normal, halfway), 0.0)
    for _ in range(6):  # a Blinn-Phong exponent of 64
        specular *= specular
    # Colors are stored with a gamma of about 2, and light adds in linear units.
    color = wp.cw_mul(albedo, albedo) * light
    color += wp.vec3(0.1 * specular * ambient_factor + 0.008 * light)
    return wp.min(wp.vec3(wp.sqrt(color[0]), wp.sqrt(color[1]), wp.sqrt(color[2])), wp.vec3(1.0))


@wp.func
def trace_ray(scene: Scene, camera: wp.mat44, pixel_size: float, column: float, row: float):
    """Return premultiplied RGBA at (`column`, `row`), in pixels from the image center."""
    origin = wp.transform_point(camera, wp.vec3(0.0))
    camera_direction = wp.vec3(column * pixel_size, -row * pixel_size, -1.0)
    ray = wp.normalize(wp.transform_vector(camera, camera_direction))
    rgba = wp.vec4(0.0)
    for _layer in range(MAX_LAYERS):
        hit = wp.mesh_query_ray(scene.mesh, origin, ray, MAX_RAY_LENGTH)
        if not hit.result:
            break
        face = hit.face
        u, v, w = hit.u, hit.v, 1.0 - hit.u - hit.v  # barycentric coordinates
        color = u * scene.colors[face, 0] + v * scene.colors[face, 1] + w * scene.colors[face, 2]
        if scene.textures[face][1] > 0:
            uv = u * scene.uvs[face, 0] + v * scene.uvs[face, 1] + w * scene.uvs[face, 2]
            color = wp.cw_mul(color, sample_texture(scene, scene.textures[face], uv))
        normal = (
            u * scene.normals[face, 0] + v * scene.normals[face, 1] + w * scene.normals[face, 2]
        )
        normal = wp.normalize(normal) * wp.sign(hit.sign)  # both sides of a face are lit
        point = origin + hit.t * ray
        visibility = sample_ambient_occlusion(scene, point + OCCLUSION_NORMAL_OFFSET * normal)
        rgb = shade_surface(wp.vec3(color[0], color[1], color[2]), normal, visibility, camera)
        rgba += wp.vec4(rgb[0], rgb[1], rgb[2], 1.0) * color[3] * (1.0 - rgba[3])
        if rgba[3] > OPAQUE_ALPHA:
            return rgba / rgba[3]
        origin = point + RAY_EPSILON * ray
    return rgba


@wp.kernel
def trace_primary_rays(
    scene: Scene,
    cameras: wp.array(dtype=wp.mat44),
    pixel_size: float,
    output: wp.array3d(dtype=wp.vec4),
):
    """Trace one ray through the center of each pixel of each camera."""
    index, row, column = wp.tid()
    center = 0.5 * float(output.shape[1] - 1)
    output[index, row, column] = trace_ray(
        scene, cameras[index], pixel_size, float(column) - center, float(row) - center
    )


@wp.kernel
def antialias_edges(
    scene: Scene,
    cameras: wp.array(dtype=wp.mat44),
    pixel_size: float,
    primary_colors: wp.array3d(dtype=wp.vec4),
    output: wp.array4d(dtype=float),
):
    """Supersample edge pixels, and write `output` [N, 4, H, W]: RGB on white, and the mask."""
    index, row, column = wp.tid()
    last_index = primary_colors.shape[1] - 1
    color = wp.vec4(primary_colors[index, row, column])
    above = primary_colors[index, wp.max(row - 1, 0), column]
    below = primary_colors[index, wp.min(row + 1, last_index), column]
    left = primary_colors[index, row, wp.max(column - 1, 0)]
    right = primary_colors[index, row, wp.min(column + 1, last_index)]
    difference = wp.max(wp.abs(above + below - 2.0 * color), wp.abs(left + right - 2.0 * color))
    if wp.max(difference) > EDGE_THRESHOLD:
        x, y = float(column) - 0.5 * float(last_index), float(row) - 0.5 * float(last_index)
        camera = cameras[index]
        offset = wp.vec2(0.4, 0.2)
        for _ in range(4):
            color += trace_ray(scene, camera, pixel_size, x + offset[0], y + offset[1])
            offset = wp.vec2(-offset[1], offset[0])
        color /= 5.0
    for channel in range(3):
        output[index, channel, row, column] = wp.clamp(color[channel] + 1.0 - color[3], 0.0, 1.0)
    output[index, 3, row, column] = wp.clamp(color[3], 0.0, 1.0)
