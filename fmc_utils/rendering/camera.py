"""The camera model. A viewpoint is a vector (tilt, azimuth, polar, distance, x, y)."""

import math
from dataclasses import astuple, dataclass, fields
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation
from torch import Tensor

from fmc_utils.utils.device import Device, supports_float64
from fmc_utils.utils.validation import validate_integer

FIELD_OF_VIEW = 39.6  # degrees, as in NeRF-synthetic
MAX_RENDER_SIZE = 4096  # pixels per side
MAX_RENDER_PIXELS = 2**30  # in one call: 17 GB with the mask, or 21,399 images of 224 px
MAX_VIEW_COUNT = 1_000_000
AXES = {"x": (1, 0, 0), "y": (0, 1, 0), "z": (0, 0, 1)}

type UpAxis = Literal["x", "y", "z", "-x", "-y", "-z"]
type Interval = tuple[float, float]


@dataclass(frozen=True)
class Ranges:
    """The (low, high) bounds of each viewpoint coordinate. The defaults are the paper's.

    Equal bounds fix a coordinate. Lengths are in units of the object's bounding radius.

    Attributes:
        tilt: In degrees. As it increases, a level camera's image rotates clockwise.
        azimuth: In degrees, from the object's front (+Z) toward +X.
        polar: In degrees from the zenith (+Y). 90 is level, and below 0 the camera is upside down.
        distance: The camera's distance from the origin, along its optical axis.
        x: The camera's offset to its right.
        y: The camera's offset along its up direction.

    Raises:
        ValueError: If bounds are not a finite, ordered pair, `distance` is not positive, or
            `azimuth` spans more than 360°.
    """

    tilt: Interval = (-30, 30)
    azimuth: Interval = (-180, 180)
    polar: Interval = (-70, 70)
    distance: Interval = (3, 5)
    x: Interval = (-0.5, 0.5)
    y: Interval = (-0.5, 0.5)

    def __post_init__(self) -> None:
        for name, interval in vars(self).items():
            if np.shape(interval) != (2,) or not -np.inf < interval[0] <= interval[1] < np.inf:
                raise ValueError(f"{name} must be finite bounds (low, high), got {interval!r}")
            object.__setattr__(self, name, (float(interval[0]), float(interval[1])))
        if self.distance[0] <= 0:
            raise ValueError(f"distance must be positive, got {self.distance}")
        if self.azimuth[1] - self.azimuth[0] > 360:
            raise ValueError(f"azimuth must be at most 360° wide, got {self.azimuth}")

    @property
    def bounds(self) -> Tensor:
        """The lower and upper bounds, as float64 [2, 6]."""
        return torch.tensor(astuple(self), dtype=torch.float64).T

    @property
    def entropy(self) -> float:
        """The maximum entropy: the uniform distribution's, in nats, with angles in degrees."""
        widths = self.bounds.diff(dim=0)
        return float(widths[widths > 0].log().sum())

    def sample(self, n: int, seed: int = 0) -> Tensor:
        """Sample viewpoints uniformly in each coordinate.

        Args:
            n: The number of viewpoints, at most 1,000,000.
            seed: The random seed.

        Returns:
            Viewpoints as float64 [n, 6] on the CPU, with columns in the order of `COORDINATES`.

        Raises:
            ValueError: If `n` is out of range.
        """
        validate_integer("n", n, minimum=0, maximum=MAX_VIEW_COUNT)
        low, high = self.bounds
        return low + (high - low) * torch.from_numpy(np.random.default_rng(seed).random((n, 6)))


COORDINATES = [field.name for field in fields(Ranges)]
NATURAL = Ranges(tilt=(0, 0), polar=(55, 85), distance=(3.2, 4), x=(0, 0), y=(0, 0))


def as_viewpoints(views: Tensor | ArrayLike) -> tuple[Tensor, bool]:
    """Validate viewpoints, and convert them to a batch.

    Args:
        views: Viewpoints [N, 6], or one viewpoint [6].

    Returns:
        The viewpoints as float64 [N, 6], and whether the input was a single one. They are on the
        CPU if their device lacks float64; see `get_views_device`.

    Raises:
        ValueError: If `views` has another shape, or is not finite.
    """
    views = views if isinstance(views, Tensor) else torch.tensor(np.asarray(views, dtype=float))
    if views.ndim not in (1, 2) or views.shape[-1] != 6:
        names = ", ".join(COORDINATES)
        raise ValueError(f"views must have shape [6] or [N, 6] ({names}), got {list(views.shape)}")
    if not views.isfinite().all():
        raise ValueError("views must be finite, got NaN or infinite values")
    if not supports_float64(views.device):
        views = views.cpu()
    return torch.atleast_2d(views).double(), views.ndim == 1


def get_views_device(views: object) -> torch.device:
    """Return the device that renders of `views` belong on: theirs if a tensor, else the CPU."""
    return views.device if isinstance(views, Tensor) else torch.device("cpu")


def compute_camera_poses(views: Tensor | ArrayLike) -> Tensor:
    """Compute the camera pose of each viewpoint.

    In a Z-up frame, the pose is Rz(azimuth)·Ry(−tilt)·Rx(polar)·Translate(x, y, distance). A polar
    angle of 90° and an azimuth of 0° therefore face the +Z side of the Y-up object.

    Args:
        views: Viewpoints [N, 6] or [6].

    Returns:
        Camera-to-world matrices as float64 [N, 4, 4], with Y up. A camera looks along its own −Z.

    Raises:
        ValueError: If `views` is malformed, or a distance is not positive.
    """
    viewpoints, _ = as_viewpoints(views)
    tilt, azimuth, polar, distance, x, y = viewpoints.detach().cpu().numpy().T
    if (distance <= 0).any():
        raise ValueError(f"The distance in views must be positive, got {distance.min()}")
    angles = np.stack([azimuth, -tilt, polar], 1)
    z_to_y = Rotation.from_euler("x", -90, degrees=True)
    rotation = z_to_y * Rotation.from_euler("ZYX", angles, degrees=True)
    matrices = np.tile(np.eye(4), (len(angles), 1, 1))
    matrices[:, :3, :3] = rotation.as_matrix()
    matrices[:, :3, 3] = rotation.apply(np.stack([x, y, distance], 1))
    return torch.from_numpy(matrices)


def get_y_up_rotation(up: UpAxis) -> np.ndarray:
    """Return the rotation matrix [3, 3] that maps the axis `up` to +Y."""
    axis = AXES.get(str(up).lower().removeprefix("-").removeprefix("+"))
    if axis is None:
        raise ValueError(f"up must be one of x, y, z, -x, -y and -z, got {up!r}")
    direction = np.multiply(axis, -1 if up.startswith("-") else 1)
    rotation_axis = np.array([1, 0, 0]) if direction[1] else np.cross(direction, (0, 1, 0))
    return Rotation.from_rotvec(np.arccos(direction[1]) * rotation_axis).as_matrix().round()


def compute_focal_length(field_of_view: float, width: int) -> float:
    """Compute the focal length of a pinhole camera.

    Args:
        field_of_view: The horizontal field of view, in degrees.
        width: The image width, in pixels.

    Returns:
        The focal length, in pixels. Its reciprocal is the width of a pixel at unit depth.
    """
    return width / 2 / math.tan(math.radians(field_of_view / 2))


def compute_pixel_rays(field_of_view: float, height: int, width: int) -> Tensor:
    """Compute the camera-frame direction [H·W, 3] through each pixel's center, with z = −1."""
    pixel_size = 1 / compute_focal_length(field_of_view, width)
    row, column = torch.cartesian_prod(torch.arange(height), torch.arange(width)).T
    x = (column - (width - 1) / 2) * pixel_size
    y = ((height - 1) / 2 - row) * pixel_size
    return torch.stack([x, y, -torch.ones_like(x)], 1)


class BaseRenderer:
    """The `render` interface of meshes and fields. Subclasses implement `_render_batch`."""

    def render(
        self,
        views: Tensor | ArrayLike,
        size: int = 224,
        mask: bool = False,
        *,
        device: Device | None = None,
    ) -> Tensor:
        """Render the object on a white background, with a field of view of 39.6°.

        Args:
            views: Viewpoints [N, 6], or one viewpoint [6], as (tilt, azimuth, polar, distance,
                x, y). Angles are in degrees; see `Ranges`.
            size: The height and width of the images in pixels, at most 4096.
            mask: Whether to add a fourth channel: the fraction of each pixel that is covered.
            device: The device of the result. By default that of `views` if it is a tensor, and
                otherwise the CPU.

        Returns:
            Float RGB images [N, 3, size, size] in [0, 1], or [3, size, size] for one viewpoint.

        Raises:
            ValueError: If `size` is out of range, `views` is malformed or not finite, a
                distance is not positive, or the images have more than 2³⁰ pixels in total.
        """
        validate_integer("size", size, maximum=MAX_RENDER_SIZE)
        device = device or get_views_device(views)
        viewpoints, is_single = as_viewpoints(views)
        max_count = MAX_RENDER_PIXELS // int(size) ** 2
        if len(viewpoints) > max_count:
            raise ValueError(
                f"views must have at most {max_count} rows at size {size}, got {len(viewpoints)}"
            )
        if len(viewpoints):
            images = self._render_batch(compute_camera_poses(viewpoints), size)
        else:
            images = torch.empty(0, 4, size, size)
        if not mask:
            images = images[:, :3].contiguous()
        return (images[0] if is_single else images).to(device)

    def _render_batch(self, cameras: Tensor, size: int) -> Tensor:
        """Render camera-to-world poses [N, 4, 4] as [N, 4, size, size]: RGB on white, and mask."""
        raise NotImplementedError
