"""Error metrics for rotations and color casts."""

from collections.abc import Mapping, Sequence
from typing import overload

import numpy as np
import pandas as pd
from torch import Tensor

from fmc_utils.images.color import log_chroma_to_illuminant
from fmc_utils.images.geometry import compute_angular_distance

EXACT_POSE_TOLERANCE = 0.5  # degrees

type AngleArray = np.ndarray | pd.Series | Tensor


@overload
def pose_scores(turn: float, applied: float) -> dict[str, float]: ...
@overload
def pose_scores[Angles: AngleArray](turn: Angles | float, applied: Angles) -> dict[str, Angles]: ...
def pose_scores(
    turn: AngleArray | float, applied: AngleArray | float
) -> Mapping[str, AngleArray | float]:
    """Measure how closely a corrective rotation inverts a known rotation.

    Args:
        turn: The rotation of the input, in degrees counter-clockwise. A number, or an array,
            tensor or column of numbers.
        applied: The correction, such as `Result.params`, in degrees counter-clockwise. It must
            broadcast with `turn`.

    Returns:
        Four entries with the broadcast shape: `error`, the residual angle from 0° to 180°, and
        the Booleans `exact` (below 0.5°), `within_5` (at most 5°) and `within_45` (at most 45°).
    """
    error = compute_angular_distance(applied, -turn)  # type: ignore[type-var]
    return {
        "error": error,
        "exact": error < EXACT_POSE_TOLERANCE,
        "within_5": error <= 5,
        "within_45": error <= 45,
    }


def cast_scores(cast: Sequence[float], applied: Sequence[float]) -> dict[str, float]:
    """Measure how closely a color correction inverts a known color cast.

    Args:
        cast: The illuminant's log-chroma (u, v), as passed to `tint`.
        applied: The correction's `ColorCast` parameters (u, v). An exact one is minus `cast`.

    Returns:
        `chroma_error`, the Euclidean norm of the residual log-chroma, and `light_error`, the
        angle in degrees between the RGB vectors of the true and the estimated illuminant.
    """
    true_illuminant = log_chroma_to_illuminant(list(cast)).double().numpy()
    estimated_illuminant = log_chroma_to_illuminant(list(np.negative(applied))).double().numpy()
    sine = np.linalg.norm(np.cross(true_illuminant, estimated_illuminant))
    cosine = true_illuminant @ estimated_illuminant
    return {
        "chroma_error": float(np.linalg.norm(np.add(cast, applied))),
        "light_error": float(np.degrees(np.arctan2(sine, cosine))),
    }
