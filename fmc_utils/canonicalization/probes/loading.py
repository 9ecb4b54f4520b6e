"""Load or fit a probe of any kind: upright, quarter, color or contrast."""

import threading
from functools import cache
from pathlib import Path
from typing import Literal, overload

import torch
from tqdm import tqdm

from fmc_utils.canonicalization.probes.photometric import PhotometricProbe, load_fusion_network
from fmc_utils.canonicalization.probes.quarter import (
    QuarterProbe,
    fit_quarter_probe,
    load_quarter_backbone,
)
from fmc_utils.canonicalization.probes.serialization import (
    PROBE_KINDS,
    PhotometricKind,
    ProbeKind,
    read_weights,
)
from fmc_utils.canonicalization.probes.upright import UprightProbe, load_upright_backbone
from fmc_utils.datasets.images import Photo, folder_photos
from fmc_utils.datasets.sampling import sample
from fmc_utils.utils.device import Device, Precision, Runtime, runtime
from fmc_utils.utils.files import PathLike

type Probe = UprightProbe | QuarterProbe | PhotometricProbe

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
MIN_TRAINING_IMAGES = 10
MAX_TRAINING_IMAGES = 5000  # larger sets are subsampled
_LOAD_LOCK = threading.Lock()  # `cache` alone lets concurrent callers each load a copy


@overload
def load_probe(
    name: Literal["upright"] = ..., precision: Precision | None = ..., device: Device | None = ...
) -> UprightProbe: ...
@overload
def load_probe(
    name: Literal["quarter"], precision: Precision | None = ..., device: Device | None = ...
) -> QuarterProbe: ...
@overload
def load_probe(
    name: PhotometricKind, precision: Precision | None = ..., device: Device | None = ...
) -> PhotometricProbe: ...
@overload
def load_probe(
    name: PathLike, precision: Precision | None = ..., device: Device | None = ...
) -> Probe: ...
def load_probe(
    name: ProbeKind | PathLike = "upright",
    precision: Precision | None = None,
    device: Device | None = None,
) -> Probe:
    """Load a probe: a fitted energy that needs neither labels nor class names.

    Args:
        name: The path of a file from `fmc fit-probe` or a probe's `save`, or a bundled probe:
            "upright" for any `Rotation`, "quarter" (slower and more accurate) for `Rotation(4)`,
            "color" for `ColorCast`, or "contrast" for `Contrast`.
        precision: Of a rotation probe's DINOv2 backbone: "fp32", "fp16" or "bf16". The default is
            the fastest on this device. The color and contrast probes ignore it.
        device: The device of that backbone. The default is that of `runtime`.

    Returns:
        An `Energy` whose value is the negative log-probability that an image is canonical.

    Raises:
        FileNotFoundError: If `name` is neither a bundled probe nor an existing file.
        ValueError: If the file is not a probe.
        ModelError: If the backbone can't be downloaded or read.
    """
    path = WEIGHTS_DIRECTORY / f"{name}_probe.safetensors" if name in PROBE_KINDS else name
    kind, weights, description = read_weights(path)
    if kind == "upright":
        heads = {int(view_count): weights[view_count] for view_count in sorted(weights)}
        return UprightProbe(load_upright_backbone(precision, device), heads, description)
    if kind == "quarter":
        return QuarterProbe(load_quarter_backbone(precision, device), weights["head"], description)
    return PhotometricProbe(kind, load_fusion_network(kind, weights), description)


def get_default_probe(kind: str) -> Probe:
    """Return the bundled probe of `kind`, which is loaded once for each `Runtime`."""
    with _LOAD_LOCK:
        return _load_bundled_probe(kind, runtime())


@cache
def _load_bundled_probe(kind: str, settings: Runtime) -> Probe:
    with torch.inference_mode(False):  # the cached probe outlives the caller's inference mode
        probe = load_probe(kind, settings.precision)
    probe.is_shared = True
    return probe


@overload
def fit_probe(
    *sources: PathLike | Photo, kind: Literal["upright"] = ..., seed: int = ...
) -> UprightProbe: ...
@overload
def fit_probe(
    *sources: PathLike | Photo, kind: Literal["quarter"], seed: int = ...
) -> QuarterProbe: ...
@overload
def fit_probe(
    *sources: PathLike | Photo, kind: PhotometricKind, seed: int = ...
) -> PhotometricProbe: ...
@overload
def fit_probe(*sources: PathLike | Photo, kind: str, seed: int = ...) -> Probe: ...
def fit_probe(
    *sources: PathLike | Photo, kind: ProbeKind | str = "upright", seed: int = 0
) -> Probe:
    """Fit a probe on unlabelled images, which define the canonical orientation, color or contrast.

    Args:
        *sources: Directories of images, or `Photo`s, with at least 10 images in total. Of more
            than 5,000 images, a random subset of 5,000 is used.
        kind: "upright", "quarter", "color" or "contrast", as in `load_probe`.
        seed: Of the subset, the augmentations and the training.

    Returns:
        The probe. Its `description` summarizes the fit, and its `save(path)` writes a file for
        `load_probe`.

    Raises:
        ValueError: If `kind` is unknown, there are too few images, or one can't be decoded; or if
            no image is usable for a color or contrast probe, which skips flat images and graphics.
        ModelError: If a rotation probe's backbone can't be downloaded or read.
    """
    from fmc_utils.canonicalization.probes.photometric_fitting import fit_photometric_probe
    from fmc_utils.canonicalization.probes.upright_fitting import fit_upright_probe

    if kind not in PROBE_KINDS:
        raise ValueError(f"kind must be upright, quarter, color or contrast, got {kind!r}")
    photos: list[Photo] = []
    for source in sources:
        photos += [source] if isinstance(source, Photo) else folder_photos(source)
    if len(photos) < MIN_TRAINING_IMAGES:
        raise ValueError(
            f"sources must contain at least {MIN_TRAINING_IMAGES} images, got {len(photos)}"
        )
    photos = sample(photos, MAX_TRAINING_IMAGES, seed, allow_fewer=True)
    for photo in tqdm(photos, "reading", mininterval=1):
        photo.load()  # fail on a corrupt file before the slow feature extraction
    if kind == "upright":
        return fit_upright_probe(photos, seed)
    if kind == "quarter":
        return fit_quarter_probe(photos, seed)
    return fit_photometric_probe(kind, photos, seed)
