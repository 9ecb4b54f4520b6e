"""The range of corruptions that each family is evaluated on."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fmc_utils.canonicalization.families.base import Family
from fmc_utils.canonicalization.families.photometric import ColorCast, Contrast
from fmc_utils.canonicalization.families.rotation import Rotation
from fmc_utils.datasets.sampling import item_rng
from fmc_utils.evaluation.corruptions import gamma, tint, turn
from fmc_utils.images.color import MAX_LOG_SHIFT

MAX_SHIFT_COUNT = 360
MAX_GRID_ANGLE_COUNT = 16  # a finer `Rotation` is tested and averaged on fewer angles

type Params = float | list[float]


@dataclass(frozen=True)
class Sweep:
    """A corruption, and the values of it to test.

    Attributes:
        axis_label: The name and unit of a shift.
        corrupt: Maps an image and parameters to the corrupted image.
        shifts: The angles, cast strengths or values of log γ, in ascending order. One is 0.
        max_shift: The largest valid absolute shift.
        averaging_grid: The family's parameters that the averaging baseline applies.
        has_direction: Whether a shift is the length of a vector (u, v) with a random direction.
    """

    axis_label: str
    corrupt: Callable[..., Tensor]
    shifts: list[float]
    max_shift: float
    averaging_grid: Sequence[Params]
    has_direction: bool = False

    def get_params(self, shift: float, name: str, seed: int) -> Params:
        """Return the corruption's parameters for the image called `name`."""
        if not self.has_direction:
            return shift
        direction = item_rng(name, seed).uniform(0, 2 * np.pi)
        return [shift * float(np.cos(direction)), shift * float(np.sin(direction))]

    def apply(self, image: Tensor, params: Params) -> Tensor:
        """Corrupt an image. Parameters of zero leave it exactly as it is."""
        return self.corrupt(image, params) if np.any(params) else image


def create_sweep(family: Family, shifts: Sequence[float] | None = None) -> Sweep:
    """Return the sweep for `family`, with the given `shifts` and 0, or else with its defaults.

    Raises:
        TypeError: If `family` is not a `Rotation`, a `ColorCast` or a `Contrast`.
        ValueError: If `shifts` has too many values, no nonzero value, or one out of bounds.
    """
    sweep = _create_default_sweep(family)
    if shifts is None:
        return sweep
    if len(shifts) > MAX_SHIFT_COUNT:
        raise ValueError(f"shifts must have at most {MAX_SHIFT_COUNT} values, got {len(shifts)}")
    values = np.asarray(shifts, dtype=float)
    if values.ndim != 1 or not values.any() or not (abs(values) <= sweep.max_shift).all():
        raise ValueError(
            f"shifts must be numbers within ±{sweep.max_shift:g}, not all 0, "
            f"got {reprlib.repr(shifts)}"
        )
    return replace(sweep, shifts=sorted({0.0, *values.tolist()}))


def _create_default_sweep(family: Family) -> Sweep:
    match family:
        case Rotation(n=int(angle_count)) if 1 < angle_count <= MAX_GRID_ANGLE_COUNT:
            angles = _list_angles(angle_count)
            return Sweep("angle (°)", turn, angles, 360, angles)
        case Rotation():
            return Sweep("angle (°)", turn, _list_angles(12), 360, _list_angles(8))
        case ColorCast():
            limit = family.limit or 1
            strengths = np.linspace(0, limit, 5).tolist()
            axis = (-limit, 0.0, limit)
            grid = [[u, v] for u in axis for v in axis]
            return Sweep("cast strength", tint, strengths, MAX_LOG_SHIFT, grid, has_direction=True)
        case Contrast():
            log_gammas = ((family.limit or 2) * np.linspace(-1, 1, 5)).tolist()
            return Sweep("log γ", gamma, log_gammas, MAX_LOG_SHIFT, log_gammas)
    raise TypeError(f"family must be a Rotation, a ColorCast or a Contrast, got {family!r}")


def _list_angles(count: int) -> list[float]:
    return [360 * index / count for index in range(count)]
