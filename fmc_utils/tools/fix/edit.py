"""An edit of an image's pixels, at any bit depth, and the result of applying it to a file."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image, ImageSequence
from torch import Tensor

from fmc_utils.canonicalization.families.photometric import ColorCast
from fmc_utils.images.files import open_image
from fmc_utils.images.geometry import rotate
from fmc_utils.tools.fix.orientation import PixelTransform

NO_CAST = (0.0, 0.0)
STRIP_PIXEL_COUNT = 2**20  # pixels that are recolored at a time
LOSSY_QUALITY = 90  # for WebP, HEIC and AVIF, whose files don't record their quality setting


class UnsupportedEditError(ValueError):
    """The edit can't be made without losing data, so the file must be copied unchanged."""


@dataclass(frozen=True)
class EncodedFile:
    """The content of an edited file, and the name of each part that had to be dropped."""

    content: bytes
    dropped: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PixelEdit:
    """A color correction followed by a geometric transform.

    Attributes:
        transform: Where each stored pixel moves.
        cast: The `ColorCast` parameters (u, v) to apply.
        allow_lossy: Whether the user asked for an edit that compresses a lossy file again.
    """

    transform: PixelTransform
    cast: tuple[float, float] = NO_CAST
    allow_lossy: bool = False

    @property
    def is_exact(self) -> bool:
        """Whether the edit only permutes pixels."""
        return self.transform.residual_angle == 0 and not any(self.cast)

    def apply(self, pixels: np.ndarray, max_value: float | None = None) -> np.ndarray:
        """Edit an array of samples.

        Args:
            pixels: Shape [H, W] or [H, W, C]. With C ≥ 3, the first three channels are RGB.
            max_value: The value of white. By default, the maximum of an integer dtype, else 1.

        Returns:
            A contiguous array with the same dtype and number of dimensions.
        """
        if max_value is None:
            max_value = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
        samples = np.atleast_3d(pixels)
        if any(self.cast) and samples.shape[2] >= 3:
            samples = self._recolor(samples, max_value)
        if self.transform.is_mirrored:
            samples = samples[:, ::-1]
        samples = np.rot90(samples, self.transform.rotation_count)
        if self.transform.residual_angle:
            planes = np.moveaxis(samples, 2, 0)
            samples = np.dstack([_apply_in_float(self._resample, p, max_value) for p in planes])
        return np.ascontiguousarray(samples if pixels.ndim == 3 else samples[..., 0])

    def apply_to_image(self, image: Image.Image) -> Image.Image:
        """Edit a PIL image of 8 bits or fewer. An inexact edit expands a palette to RGB or RGBA."""
        if image.mode == "1":
            edited = self.apply_to_image(image.convert("L"))
            return edited.convert("1", dither=Image.Dither.NONE)
        if image.mode == "P" and not self.is_exact:
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if image.mode == "CMYK":  # inverted, ink amounts scale like light
            pixels = 255 - self.apply(255 - np.asarray(image))
        else:
            pixels = self.apply(np.asarray(image))
        edited = Image.frombytes(image.mode, pixels.shape[1::-1], pixels.tobytes())
        if image.palette:
            edited.putpalette(image.palette)
        return edited

    def apply_to_frames(self, content: bytes) -> tuple[list[Image.Image], list[float]]:
        """Edit each composited frame of a file.

        Returns:
            The RGB or RGBA frames, and the duration of each in milliseconds.
        """
        frames = []
        durations = []
        with open_image(content) as image:
            for frame in ImageSequence.Iterator(image):
                mode = "RGBA" if frame.has_transparency_data else "RGB"
                frames.append(self.apply_to_image(frame.convert(mode)))
                durations.append(frame.info.get("duration", 0))
        return frames, durations

    def _resample(self, plane: Tensor) -> Tensor:
        return rotate(plane, self.transform.residual_angle)

    def _recolor(self, samples: np.ndarray, max_value: float) -> np.ndarray:
        def correct(image: Tensor) -> Tensor:
            return ColorCast().correct(image.clamp(0, 1), self.cast)

        result = samples.copy()
        colors = result.reshape(-1, result.shape[2])[:, :3]
        # The correction is scaled by the brightest values, so each strip includes the image's.
        peaks = [colors[:, channel].max() for channel in range(3)]
        for start in range(0, len(colors), STRIP_PIXEL_COUNT):
            strip = colors[start : start + STRIP_PIXEL_COUNT]
            image = np.vstack([strip, peaks]).T[:, None]
            strip[:] = _apply_in_float(correct, image, max_value)[:, 0, :-1].T
        return result


def _apply_in_float(
    function: Callable[[Tensor], Tensor], samples: np.ndarray, max_value: float
) -> np.ndarray:
    """Call `function` on the samples scaled to [0, 1], and convert its output back."""
    scaled = torch.from_numpy(samples.astype(np.float32, order="C")).div_(max_value)
    output = function(scaled).clamp_(0, 1).mul_(max_value)
    if samples.dtype.kind != "f":
        output.round_()
    return output.numpy().astype(samples.dtype)
