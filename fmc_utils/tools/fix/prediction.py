"""Predict the rotation and the color correction that one image requires."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

import safetensors.torch
from torch import Tensor

from fmc_utils.canonicalization.core import canonicalize
from fmc_utils.canonicalization.families.photometric import ColorCast
from fmc_utils.canonicalization.families.rotation import Rotation
from fmc_utils.canonicalization.gate import compute_log_posterior
from fmc_utils.canonicalization.probes.loading import Probe, get_default_probe, load_probe
from fmc_utils.canonicalization.probes.serialization import read_weights
from fmc_utils.canonicalization.searches import EarlyStop
from fmc_utils.images.io import load_preview
from fmc_utils.models.loading import ModelError
from fmc_utils.tools.fix.journal import format_settings
from fmc_utils.tools.fix.pages import estimate_page_probabilities

ROTATION_COUNTS = {"4": 4, "8": 8, "any": None, "off": 1}
RIGHT_ANGLES = (0.0, 90.0, 180.0, 270.0)
# Stricter than the gate of `canonicalize`: a wrong rotation costs an album more than a classifier.
MIN_ROTATION_CONFIDENCE = 0.85
MIN_FIRST_STAGE_CONFIDENCE = 0.998  # below this, a 90° rotation requires the second-stage probe
_probe_lock = Lock()


@dataclass(frozen=True)
class Options:
    """The options of `fix` that determine an image's output."""

    rotation: str = "4"
    color: bool = False
    bake: bool = False
    probe: Path | None = None

    def __post_init__(self) -> None:
        if self.rotation not in ROTATION_COUNTS:
            raise ValueError(f"rotation must be 4, 8, any or off, got {self.rotation!r}.")


@dataclass(frozen=True)
class Prediction:
    """The correction for one image.

    Attributes:
        angle: The counter-clockwise rotation to apply, in degrees.
        confidence: The probability that the correction is correct.
        cast: The color correction (u, v).
        is_unsure: Whether `angle` is 0 although the image is more likely rotated than upright.
        likely_angle: The most probable angle, if `is_unsure`.
        model_error: Why the second-stage probe was required but unavailable, or "".
    """

    angle: float = 0.0
    confidence: float = 1.0
    cast: tuple[float, float] = (0.0, 0.0)
    is_unsure: bool = False
    likely_angle: float | None = None
    model_error: str = ""


class Predictor:
    """Predicts corrections for one run. It is thread-safe and picklable.

    Args:
        options: The run's options.

    Attributes:
        settings: A description of all that determines an image's output, for the journal.

    Raises:
        ValueError: If `options.probe` is not a probe, or the other options make no use of it.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self._load_errors: dict[str, str] = {}
        self._refitted_probes: dict[str, Probe] = {}
        probe_digest = None
        if options.probe:
            kind, weights, _ = read_weights(options.probe)
            _validate_probe_kind(kind, options)
            self._refitted_probes[kind] = load_probe(options.probe)
            probe_digest = hashlib.sha256(safetensors.torch.save(weights)).hexdigest()
        self.settings = format_settings(options.rotation, options.color, options.bake, probe_digest)

    def predict_correction(self, path: Path) -> Prediction:
        """Predict from a downscaled copy of the image at `path`.

        Returns:
            The color cast and the angle to apply, with their confidence.

        Raises:
            ModelError: A first-stage probe can't be loaded.
            ValueError: The image can't be decoded.
        """
        image = load_preview(path)
        cast = (0.0, 0.0)
        confidence = 1.0
        if self.options.color:
            result = canonicalize(image, ColorCast(), self._load_probe("color"))
            image = result.image
            cast = (round(result.params[0], 3), round(result.params[1], 3))
            confidence = result.confidence
        if self.options.rotation == "off":
            return Prediction(confidence=round(confidence, 3), cast=cast)

        probabilities, model_error = self._estimate_angle_probabilities(path, image)
        likely_angle = max(probabilities, key=probabilities.__getitem__)
        is_confident = probabilities[likely_angle] >= MIN_ROTATION_CONFIDENCE and not model_error
        angle = likely_angle if is_confident else 0.0
        is_unsure = probabilities[angle] < 0.5
        return Prediction(
            angle=angle,
            confidence=round(confidence * probabilities[angle], 3),
            cast=cast,
            is_unsure=is_unsure,
            likely_angle=likely_angle if is_unsure else None,
            model_error=model_error,
        )

    def _estimate_angle_probabilities(
        self, path: Path, image: Tensor
    ) -> tuple[dict[float, float], str]:
        """Return the probability of each candidate angle, and any second-stage load error."""
        if "quarter" in self._refitted_probes:
            return _estimate_right_angle_probabilities(image, self._load_probe("quarter")), ""
        if "upright" not in self._refitted_probes:
            page_probabilities = estimate_page_probabilities(path, image)
            if page_probabilities:
                return dict(zip(RIGHT_ANGLES, page_probabilities, strict=True)), ""
        family = Rotation(ROTATION_COUNTS[self.options.rotation])
        search = EarlyStop(
            min_rotation_probability=MIN_FIRST_STAGE_CONFIDENCE,
            max_upright_probability=1 - MIN_FIRST_STAGE_CONFIDENCE,
        )
        result = canonicalize(image, family, self._load_probe("upright"), search)
        probabilities = {
            angle: _compute_probability(family, result.energies, angle)
            for angle in (*RIGHT_ANGLES, result.params)
        }
        requires_second_stage = (
            "upright" not in self._refitted_probes  # the bundled second stage knows other images
            and result.params % 90 == 0
            and probabilities[0] < 0.5
            and max(probabilities.values()) < MIN_FIRST_STAGE_CONFIDENCE
        )
        if not requires_second_stage:
            return probabilities, ""
        try:
            probe = self._load_probe("quarter")
        except ModelError as error:
            return probabilities, str(error)
        right_angle_probability = sum(probabilities.values())
        conditional = _estimate_right_angle_probabilities(image, probe)
        return {angle: right_angle_probability * conditional[angle] for angle in RIGHT_ANGLES}, ""

    def _load_probe(self, kind: str) -> Probe:
        """Load a probe once for all threads. A failed download is not retried for each image."""
        if kind in self._refitted_probes:
            return self._refitted_probes[kind]
        with _probe_lock:
            if kind in self._load_errors:
                raise ModelError(self._load_errors[kind])
            try:
                return get_default_probe(kind)
            except ModelError as error:
                self._load_errors[kind] = str(error)
                raise


def _validate_probe_kind(kind: str, options: Options) -> None:
    requirements = {
        "upright": (options.rotation != "off", "rotation must not be off"),
        "quarter": (options.rotation == "4", "rotation must be 4"),
        "color": (options.color, "color must be enabled"),
        "contrast": (False, "fix doesn't correct contrast"),
    }
    is_used, requirement = requirements[kind]
    if not is_used:
        raise ValueError(f"probe {options.probe} is of kind {kind!r}, for which {requirement}")


def _estimate_right_angle_probabilities(image: Tensor, probe: Probe) -> dict[float, float]:
    family = Rotation(4)
    energies = canonicalize(image, family, probe).energies
    return {angle: _compute_probability(family, energies, angle) for angle in RIGHT_ANGLES}


def _compute_probability(family: Rotation, energies: Tensor, angle: float) -> float:
    is_equivalent = family.same_answer(family.grid, family.grid.new_tensor(angle))
    return float(compute_log_posterior(energies, 1.0).exp()[is_equivalent].sum())
