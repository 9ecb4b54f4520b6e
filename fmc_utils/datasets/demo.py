"""The demo data: photos that dependencies ship, and meshes built from code."""

from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import trimesh
from scipy.interpolate import make_interp_spline
from trimesh.transformations import rotation_matrix, translation_matrix

from fmc_utils.datasets.images import Photo, imagenet_photos
from fmc_utils.datasets.objects import Asset
from fmc_utils.datasets.sampling import item_rng
from fmc_utils.images.io import to_pil
from fmc_utils.utils.files import PathLike

# Openly licensed photos that our dependencies ship: (package, file, model-labelled ImageNet class).
DEMO_IMAGES = {
    "cat": ("scikit-image", "skimage/data/chelsea.png", 285),
    "coffee": ("scikit-image", "skimage/data/coffee.png", 967),
    "rocket": ("scikit-image", "skimage/data/rocket.jpg", 657),
    "tripod": ("scikit-image", "skimage/data/camera.png", 872),
    "uniform": ("matplotlib", "matplotlib/mpl-data/sample_data/grace_hopper.jpg", 652),
    "palace": ("scikit-learn", "sklearn/datasets/images/china.jpg", 698),
    "flower": ("scikit-learn", "sklearn/datasets/images/flower.jpg", 985),
}
CROP_SIZE = 64  # pixels
CROP_FRACTION_RANGE = (0.6, 0.9)  # of the source image's shorter side


def demo_photos() -> dict[str, Photo]:
    """List the seven demo images, which are read from installed packages.

    Returns:
        The images by name, with model-labelled ImageNet class indices: "cat", "coffee", "rocket",
        "tripod", "uniform", "palace" and "flower".
    """
    return {
        name: Photo(name, Path(str(distribution(package).locate_file(file))), label)
        for name, (package, file, label) in DEMO_IMAGES.items()
    }


def write_demo_sets(folder: PathLike, train: int = 8, test: int = 2) -> list[str]:
    """Write two small data sets for `class_photos`, each as `NAME` and `NAME_train`.

    Each of a data set's three classes consists of random crops of one demo image, resized to 64
    pixels. Training and test crops therefore overlap.

    Args:
        folder: The output data directory.
        train: The number of training images per class.
        test: The number of test images per class.

    Returns:
        The names of the data sets.
    """
    dataset_classes = {
        "things": ("cat", "coffee", "flower"),
        "scenes": ("rocket", "tripod", "palace"),
    }
    for name, classes in dataset_classes.items():
        for image in (demo_photos()[key] for key in classes):
            pil_image = to_pil(image.load())
            rng = item_rng(image.name, 0)
            for index in range(train + test):
                side = int(rng.uniform(*CROP_FRACTION_RANGE) * min(pil_image.size))
                left = int(rng.integers(pil_image.width - side))
                top = int(rng.integers(pil_image.height - side))
                split = f"{name}_train" if index < train else name
                path = Path(folder, split, image.name, f"{index}.png")
                path.parent.mkdir(parents=True, exist_ok=True)
                crop_box = (left, top, left + side, top + side)
                pil_image.resize((CROP_SIZE, CROP_SIZE), box=crop_box).save(path)
    return list(dataset_classes)


def list_labelled_photos(data: PathLike | None) -> list[Photo]:
    """List the ImageNet images in the directory `data`, or the demo images if it is None."""
    return imagenet_photos(data) if data else list(demo_photos().values())


def demo_objects() -> dict[str, Asset]:
    """List the three demo objects, whose meshes are built procedurally on loading.

    Returns:
        The objects by name, with ImageNet class indices: "mug", "vase" and "table".
    """
    shapes = {"mug": (_build_mug, 504), "vase": (_build_vase, 883), "table": (_build_table, 532)}
    return {name: Asset(name, *shape) for name, shape in shapes.items()}


def demo_variants(n: int) -> list[Asset]:
    """List variants of the demo objects, with deterministically varied heights and colors.

    Args:
        n: The number of variants per demo object.

    Returns:
        3·`n` objects, grouped by class, with names such as "mug 0".
    """
    return [
        Asset(f"{name} {index}", partial(_build_variant, name, index), asset.label)
        for name, asset in demo_objects().items()
        for index in range(n)
    ]


def _build_variant(name: str, index: int) -> trimesh.Trimesh:
    build_mesh = demo_objects()[name].path
    rng = item_rng(name, index)
    assert callable(build_mesh)
    mesh = build_mesh().apply_scale((1, rng.uniform(0.75, 1.3), 1))
    colors = mesh.visual.vertex_colors[:, rng.permutation(3)] * rng.uniform(0.7, 1, 3)
    return _set_vertex_colors(mesh, colors.astype(np.uint8))


def _set_vertex_colors(
    mesh: trimesh.Trimesh, color: tuple[int, int, int] | np.ndarray
) -> trimesh.Trimesh:
    mesh.visual = trimesh.visual.ColorVisuals(mesh, vertex_colors=color)
    return mesh


def _revolve_profile(profile: np.ndarray | list[tuple[float, float]]) -> trimesh.Trimesh:
    """Build the solid of revolution of (radius, height) points around the Y axis."""
    z_to_y = rotation_matrix(-np.pi / 2, (1, 0, 0))
    return trimesh.creation.revolve(profile, sections=48).apply_transform(z_to_y)


def _build_mug() -> trimesh.Trimesh:
    outer_profile = [(0, 0), (0.34, 0), (0.38, 0.015), (0.4, 0.05), (0.4, 0.93), (0.392, 0.95)]
    inner_profile = [(0.392, 0.95), (0.375, 0.95), (0.365, 0.93), (0.365, 0.08), (0, 0.06)]
    handle = trimesh.creation.torus(0.33, 0.05, 40, 12).apply_scale((1, 1.05, 1.6))
    handle.update_faces(handle.triangles_center[:, 0] > -0.09)
    handle.apply_translation((0.46, 0.495, 0))
    exterior = _set_vertex_colors(_revolve_profile(outer_profile) + handle, (240, 240, 240))
    return exterior + _set_vertex_colors(_revolve_profile(inner_profile), (40, 70, 150))


def _build_vase() -> trimesh.Trimesh:
    heights = np.linspace(0, 1.5, 61)
    knot_heights = [0, 0.1, 0.45, 0.8, 1.1, 1.3, 1.5]
    knot_radii = [0.22, 0.22, 0.38, 0.44, 0.24, 0.14, 0.24]
    radii = make_interp_spline(knot_heights, knot_radii)(heights)
    outer_profile = np.column_stack([radii, heights])
    inner_profile = (outer_profile - (0.02, 0))[:30:-1]  # from the rim, halfway down
    vase = _revolve_profile(np.vstack([[0, 0], outer_profile, inner_profile, [0, 0.75]]))
    stripe_heights = (0.25, 0.6, 0.7, 0.8, 1.25)
    is_stripe = (abs(vase.vertices[:, 1, None] - stripe_heights) < 0.03).any(1)
    colors = np.where(is_stripe[:, None], (235, 235, 240), (35, 70, 160))
    return _set_vertex_colors(vase, colors.astype(np.uint8))


def _build_table() -> trimesh.Trimesh:
    def make_box(size: tuple[float, ...], center: tuple[float, ...]) -> trimesh.Trimesh:
        return trimesh.creation.box(size, translation_matrix(center))

    legs = [make_box((0.08, 0.7, 0.08), (x, 0.35, z)) for x in (-0.68, 0.68) for z in (-0.38, 0.38)]
    frame = trimesh.util.concatenate([*legs, make_box((1.4, 0.09, 0.8), (0, 0.655, 0))])
    top = make_box((1.6, 0.05, 1), (0, 0.725, 0))
    return _set_vertex_colors(frame, (120, 72, 40)) + _set_vertex_colors(top, (160, 102, 58))
