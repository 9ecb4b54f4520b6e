"""Read GLB, glTF, OBJ, PLY and STL files, or a trimesh object, into a `Mesh`."""

import base64
import io
import json
import os
import re
import struct
from codecs import BOM_UTF8
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import trimesh
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fmc_utils.rendering.camera import UpAxis, get_y_up_rotation
from fmc_utils.rendering.field import Field, load_field
from fmc_utils.rendering.mesh import Mesh
from fmc_utils.utils.files import PathLike

SUFFIXES = (".glb", ".gltf", ".obj", ".ply", ".stl")
MTL_TEXTURE_OPTIONS = re.compile(r"^(-[a-z]+(\s+(-?[\d.]+|on|off))+\s+)+")  # precede the filename
PLACEHOLDER_IMAGE = b"P6 1 1 255 ..."  # a PPM file of one pixel
GLB_HEADER = struct.Struct("<4s8xI4x")  # the magic number, and the length of the JSON chunk
GLB_CHUNK_HEADER_SIZE = 8
CREASE_ANGLE = np.radians(35)  # edges that bend less than this are shaded smooth
MAX_TEXTURE_SIZE = 1024  # pixels; larger textures are downsampled
DEFAULT_GRAY = 0.72  # the albedo of a mesh without colors
MIN_FACE_AREA = 1e-14  # after normalization; smaller faces are degenerate

# RGBA pixels by (image ID, whether alpha is ignored). The key None holds a placeholder texel.
type TextureAtlas = dict[tuple[int, bool] | None, np.ndarray]


def load_object(
    source: PathLike | trimesh.Trimesh | trimesh.Scene, up: UpAxis = "y"
) -> Mesh | Field:
    """Load a 3D object for rendering.

    A mesh keeps its base color, texture (downsampled to 1,024 pixels), vertex colors and opacity.
    Normal maps, metalness, texture transforms, animation and stored normals are ignored.

    Args:
        source: A GLB, glTF, OBJ, PLY or STL file, a trimesh object, or a `.safetensors` file from
            `Field.save`. Files that a mesh references must be in its directory or below.
        up: The source's up axis. It must be "y" for a field, which `fit_field` has already rotated.

    Returns:
        A mesh or a field, centered, scaled to fit the unit sphere, and rotated so that `up` is +Y.

    Raises:
        FileNotFoundError: If `source` is missing, or a file it references is missing or corrupt.
        ValueError: If `up` is invalid, or `source` is unsupported, malformed, or has no faces, or
            a texture exceeds Pillow's pixel limit (by default, about 179 megapixels).

    Example:
        >>> import fmc_utils as fmc
        >>> import trimesh
        >>> cube = fmc.load_object(trimesh.creation.box())  # or fmc.load_object("chair.glb")
        >>> cube.render([0, 30, 65, 3.5, 0, 0], size=32, mask=True).shape
        torch.Size([4, 32, 32])
        >>> cube.render(fmc.NATURAL.sample(2), size=32).shape
        torch.Size([2, 3, 32, 32])
    """
    rotation = get_y_up_rotation(up)
    is_in_memory = isinstance(source, trimesh.parent.Geometry)
    name = "The mesh" if is_in_memory else os.fspath(source)
    if Path(name).suffix.lower() == ".safetensors" and Path(name).is_file():
        if not np.array_equal(rotation, np.eye(3)):
            raise ValueError(
                f"up must be 'y' for the field {name}, got {up!r}: pass the up axis to fit_field."
            )
        return load_field(name)
    scene = trimesh.Scene([source]) if is_in_memory else _read_scene(Path(name))
    return _build_mesh(scene, rotation, name)


def _build_mesh(scene: trimesh.Scene, rotation: np.ndarray, name: str) -> Mesh:
    """Merge a scene's parts, normalize them, and drop degenerate faces."""
    atlas: TextureAtlas = {None: np.zeros((1, 4), np.uint8)}
    parts = []
    for transform, key in map(scene.graph.get, scene.graph.nodes_geometry):
        part = scene.geometry[key]
        if len(getattr(part, "faces", ())):
            parts.append(_extract_face_arrays(part, transform, atlas, name))
    if not parts:
        has_vertices = any(len(part.vertices) for part in scene.geometry.values())
        description = "a point cloud or lines" if has_vertices else "empty"
        raise ValueError(f"{name} is {description}: no faces.")
    corners, colors, uvs, textures = map(np.concatenate, zip(*parts, strict=True))
    if not np.isfinite(corners).all():
        raise ValueError(f"{name} has vertices that are NaN or infinite.")
    corners = _normalize_corners(corners, rotation)
    has_area = trimesh.triangles.area(corners) > MIN_FACE_AREA
    if not has_area.any():
        raise ValueError(f"{name} has no face with any area, or is compressed (Draco, meshopt).")
    corners = corners[has_area]
    return Mesh(
        name=Path(name).stem,
        corners=corners.astype(np.float32),
        normals=_compute_smooth_normals(corners).astype(np.float32),
        colors=colors[has_area].astype(np.float32),
        uvs=uvs[has_area].astype(np.float32),
        textures=textures[has_area].astype(np.int32),
        texels=np.concatenate([pixels.reshape(-1, 4) for pixels in atlas.values()]),
    )


class _Resolver(trimesh.resolvers.FilePathResolver):
    """Records the files that can't be read, which trimesh would silently omit."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.suffix = path.suffix.lower()
        self.request_count = 0
        self.failures: list[str] = []
        self.pixel_limit_error: Image.DecompressionBombError | None = None

    def get(self, name: str) -> bytes:
        filename = MTL_TEXTURE_OPTIONS.sub("", name.strip()).strip('"').replace("\\", "/")
        is_texture = self._is_texture(filename)
        self.request_count += 1
        for candidate in filename, unquote(filename):
            with suppress(OSError, ValueError):
                content = super().get(candidate).removeprefix(BOM_UTF8)
                if is_texture:
                    try:
                        Image.open(io.BytesIO(content)).load()
                    except Image.DecompressionBombError as error:
                        self.pixel_limit_error = error
                        return PLACEHOLDER_IMAGE
                return content
        self.failures.append(filename)
        if is_texture:  # trimesh would log the exception's traceback; `_read_scene` reports it
            return PLACEHOLDER_IMAGE
        raise FileNotFoundError(filename)

    def _is_texture(self, filename: str) -> bool:
        if self.suffix == ".obj":
            return self.request_count > 0  # the first request is for the MTL file
        if self.suffix == ".ply":
            return True
        return Path(filename).suffix.lower() in Image.registered_extensions()


def _read_scene(path: Path) -> trimesh.Scene:
    if not path.is_file():
        raise FileNotFoundError(f"There is no object at {path}.")
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"source must end in {', '.join(SUFFIXES)} or .safetensors, got {path}")
    resolver = _Resolver(path)
    try:
        content = path.read_bytes().removeprefix(BOM_UTF8)
        scene = trimesh.load_scene(io.BytesIO(content), suffix[1:], resolver, process=False)
        has_broken_image = suffix in (".glb", ".gltf") and _has_broken_image(content, resolver)
    except Image.DecompressionBombError as error:
        resolver.pixel_limit_error = error
    except Exception as error:  # each parser raises its own exception types
        if not resolver.failures:
            raise ValueError(f"Can't read {path} as a mesh: {error!r}") from error
    if resolver.pixel_limit_error:
        raise ValueError(
            f"{path} has a texture over Pillow's pixel limit: downsample it, or raise "
            f"PIL.Image.MAX_IMAGE_PIXELS. {resolver.pixel_limit_error}"
        )
    if resolver.failures:
        raise FileNotFoundError(
            f"{path} needs {resolver.failures[0]}, which is missing from its directory, or broken."
        )
    if has_broken_image:
        raise ValueError(f"{path} has an embedded texture that is broken, or in an unknown format.")
    return scene


def _has_broken_image(content: bytes, resolver: _Resolver) -> bool:
    """Whether a GLB or glTF file has an image that Pillow can't open, which trimesh omits."""
    magic, json_length = GLB_HEADER.unpack_from(content)
    binary_chunk = b""
    if magic == b"glTF":
        json_end = GLB_HEADER.size + json_length
        binary_chunk = content[json_end + GLB_CHUNK_HEADER_SIZE :]
        content = content[GLB_HEADER.size : json_end]
    document = json.loads(trimesh.util.decode_text(content))

    @cache
    def read_uri(uri: str | None) -> bytes:
        if uri is None:
            return binary_chunk
        _, separator, data = uri.partition("base64,")
        return base64.b64decode(data) if separator else resolver.get(uri)

    for image in document.get("images", []):
        if image.get("mimeType") == "image/ktx2":  # an optional alternative to another image
            continue
        try:
            if "bufferView" in image:
                view = document["bufferViews"][image["bufferView"]]
                buffer = read_uri(document["buffers"][view["buffer"]].get("uri"))
                start = view.get("byteOffset", 0)
                encoded = buffer[start : start + view["byteLength"]]
            else:
                encoded = read_uri(image["uri"])
            Image.open(io.BytesIO(encoded))
        except KeyError, OSError, ValueError:
            return True
    return False


def _extract_face_arrays(
    part: trimesh.Trimesh, transform: np.ndarray, atlas: TextureAtlas, name: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return a part's corners, colors, uvs and textures (see `Mesh`), and extend `atlas`."""
    faces = np.asarray(part.faces)
    visual = part.visual
    if faces.min() < 0 or faces.max() >= len(part.vertices):
        raise ValueError(f"{name} has faces whose vertex indices are out of range.")
    corners = trimesh.transform_points(part.vertices, transform)[faces]
    colors = np.ones((len(faces), 3, 4))
    uvs = np.zeros((len(faces), 3, 2))
    texture = (0, 0, 0)
    if visual.kind == "texture":
        color_factor, image, is_opaque = _parse_material(visual.material)
        colors *= color_factor
        vertex_colors = visual.vertex_attributes.get("color")
        if vertex_colors is not None:
            colors *= trimesh.visual.color.to_rgba(vertex_colors)[faces] / 255
        if is_opaque:
            colors[..., 3] = 1
        if image is not None and visual.uv is not None:
            texture = _add_texture(atlas, image, is_opaque, name)
            uvs = np.nan_to_num(visual.uv, posinf=0, neginf=0)[faces][..., :2]
    elif visual.kind == "vertex":
        colors *= visual.vertex_colors[faces] / 255
    elif visual.kind == "face":
        colors *= visual.face_colors[:, None] / 255
    else:
        colors[..., :3] = DEFAULT_GRAY
    if visual.kind != "texture" and not colors[..., 3].any():
        colors[..., 3] = 1  # scanners without alpha often write zeros
    return corners, colors, uvs, np.tile(texture, (len(faces), 1))


def _parse_material(
    material: trimesh.visual.material.Material,
) -> tuple[np.ndarray, Image.Image | None, bool]:
    """Return a material's RGBA factor, its texture, and whether to ignore alpha."""
    if isinstance(material, trimesh.visual.material.PBRMaterial):
        factor = np.full(4, 255) if material.baseColorFactor is None else material.baseColorFactor
        return factor / 255, material.baseColorTexture, material.alphaMode in (None, "OPAQUE")
    # In an MTL file, a texture replaces the diffuse color.
    rgb = np.ones(3) if material.image is not None else material.diffuse[:3] / 255
    alpha = float(np.ravel(material.kwargs.get("d", 1))[0])
    return np.append(rgb, alpha), material.image, False


def _add_texture(
    atlas: TextureAtlas, image: Image.Image, is_opaque: bool, name: str
) -> tuple[int, int, int]:
    """Add `image` to `atlas` if it is new, and return its texel offset, width and height."""
    key = (id(image), is_opaque)
    if key not in atlas:
        try:
            rgba = image.convert("RGB").convert("RGBA") if is_opaque else image.convert("RGBA")
        except OSError as error:
            raise ValueError(f"{name} has a broken texture: {error}") from error
        rgba.thumbnail((MAX_TEXTURE_SIZE, MAX_TEXTURE_SIZE))
        atlas[key] = np.asarray(rgba)
    preceding_textures = list(atlas.values())[: list(atlas).index(key)]
    offset = sum(pixels.size for pixels in preceding_textures) // 4
    height, width, _ = atlas[key].shape
    return offset, width, height


def _normalize_corners(corners: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """Center the bounding box, apply `rotation`, and scale to the unit sphere."""
    center = (corners.min((0, 1)) + corners.max((0, 1))) / 2
    corners = (corners - center) @ rotation.T
    radius = np.linalg.norm(corners, axis=2).max()
    return corners / (radius or 1)


def _compute_smooth_normals(corners: np.ndarray) -> np.ndarray:
    """Compute area-weighted normals [faces, 3, 3], shared across edges under `CREASE_ANGLE`."""
    _, vertex_indices = trimesh.grouping.unique_rows(corners.reshape(-1, 3), digits=5)
    faces = vertex_indices.reshape(-1, 3)
    face_pairs, edges = trimesh.graph.face_adjacency(faces, return_edges=True)
    weighted_normals = trimesh.triangles.cross(corners)
    unit_normals = weighted_normals / np.linalg.norm(weighted_normals, axis=1, keepdims=True)
    cosines = (unit_normals[face_pairs[:, 0]] * unit_normals[face_pairs[:, 1]]).sum(1)
    is_smooth = cosines > np.cos(CREASE_ANGLE)
    face_pairs = face_pairs[is_smooth]
    edges = edges[is_smooth]

    # For each edge's two faces and two endpoints, find the face's corner at that endpoint.
    corner_in_face = (faces[face_pairs][:, :, None] == edges[:, None, :, None]).argmax(3)
    corner_indices = 3 * face_pairs[..., None] + corner_in_face
    rows = corner_indices[:, 0].ravel()
    columns = corner_indices[:, 1].ravel()
    graph = coo_array((np.ones(len(rows)), (rows, columns)), shape=(faces.size, faces.size))
    _, groups = connected_components(graph, directed=False)

    components = weighted_normals.repeat(3, 0).T
    normals = np.stack([np.bincount(groups, component) for component in components], 1)[groups]
    lengths = np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-30)
    return (normals / lengths).reshape(-1, 3, 3)
