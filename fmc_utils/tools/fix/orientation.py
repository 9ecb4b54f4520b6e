"""EXIF orientation values, and where an edit moves each point of an image."""

import math
from dataclasses import dataclass

# The EXIF orientation for 0, 1, 2 and 3 counter-clockwise 90° rotations of the stored pixels.
ROTATED = (1, 8, 3, 6)
# The same, after a left-right flip.
MIRRORED = (2, 5, 4, 7)


def rotate_orientation(orientation: int, angle: float) -> int:
    """Return the EXIF orientation that displays an image rotated by a further `angle`.

    Args:
        orientation: The current EXIF orientation, from 1 to 8.
        angle: A multiple of 90, in degrees counter-clockwise.
    """
    cycle = MIRRORED if orientation in MIRRORED else ROTATED
    return cycle[(cycle.index(orientation) + round(angle / 90)) % 4]


@dataclass(frozen=True)
class PixelTransform:
    """The geometric change to stored pixels: their EXIF orientation is applied, then a rotation.

    Attributes:
        source_size: The width and height of the stored pixels, before the change.
        orientation: The EXIF orientation of the source, from 1 to 8.
        angle: The rotation of the displayed image, in degrees counter-clockwise.
    """

    source_size: tuple[int, int]
    orientation: int
    angle: float

    @property
    def is_mirrored(self) -> bool:
        """Whether the transform starts with a left-right flip."""
        return self.orientation in MIRRORED

    @property
    def rotation_count(self) -> int:
        """The number of counter-clockwise 90° rotations that follow the flip, from 0 to 3."""
        cycle = MIRRORED if self.is_mirrored else ROTATED
        return (cycle.index(self.orientation) + round(self.angle / 90)) % 4

    @property
    def residual_angle(self) -> float:
        """The final rotation, from -45° to 45°, which keeps the frame and needs resampling."""
        return self.angle - 90 * round(self.angle / 90)

    @property
    def swaps_axes(self) -> bool:
        """Whether width and height change places."""
        return self.rotation_count % 2 == 1

    @property
    def output_size(self) -> tuple[int, int]:
        """The width and height after the change."""
        width, height = self.source_size
        return (height, width) if self.swaps_axes else (width, height)

    def map_point(self, x: float, y: float) -> tuple[float, float]:
        """Map a point, given as fractions of the width and height from the top left corner."""
        if self.is_mirrored:
            x = 1 - x
        for _ in range(self.rotation_count):
            x, y = y, 1 - x
        width, height = self.output_size
        x_offset = (x - 0.5) * width
        y_offset = (y - 0.5) * height
        cosine = math.cos(math.radians(self.residual_angle))
        sine = math.sin(math.radians(self.residual_angle))
        return (
            0.5 + (cosine * x_offset + sine * y_offset) / width,
            0.5 + (cosine * y_offset - sine * x_offset) / height,
        )

    def map_pixel_point(self, x: float, y: float) -> tuple[float, float]:
        """Map a point, given in pixels from the top left corner."""
        x, y = self.map_point(x / self.source_size[0], y / self.source_size[1])
        return x * self.output_size[0], y * self.output_size[1]

    def map_rectangle(
        self, left: int, top: int, width: int, height: int
    ) -> tuple[int, int, int, int]:
        """Map a rectangle in pixels, such as an animation frame, under a 90° rotation or flip."""
        x, y = self.map_pixel_point(left + width / 2, top + height / 2)
        if self.swaps_axes:
            width, height = height, width
        return round(x - width / 2), round(y - height / 2), width, height
