"""Load the classifier and the family that command-line options or notebook parameters name."""

import os
from pathlib import Path

import torch

from fmc_utils.canonicalization.families.base import Family
from fmc_utils.canonicalization.families.photometric import ColorCast, Contrast
from fmc_utils.canonicalization.families.rotation import Rotation
from fmc_utils.datasets.images import require_directory
from fmc_utils.models.base import ImageModel
from fmc_utils.models.classifier import load_classifier
from fmc_utils.models.clip import ZeroShot, load_clip
from fmc_utils.models.labels import get_class_names
from fmc_utils.utils.device import Precision
from fmc_utils.utils.files import PathLike

DEFAULT_MODEL = "resnet50.a1_in1k"


def load_named_classifier(
    model: PathLike, precision: Precision | None = None
) -> tuple[ImageModel, list[str]]:
    """Load a classifier, with the names of its outputs.

    Args:
        model: A local model directory, or a name for `load_classifier`.
        precision: "fp32", "fp16" or "bf16". The default is the fastest on this device.

    Returns:
        The classifier, and the class names in its config. Without those, ImageNet's for 1,000
        classes, or else the indices.

    Raises:
        ModelError: If the model is unknown, or can't be downloaded or read.
    """
    path = Path(model).expanduser()
    classifier = load_classifier(str(path.absolute() if path.is_dir() else model), precision)
    class_count = len(classifier(torch.zeros(3, classifier.size, classifier.size)))
    return classifier, get_class_names(classifier, class_count)


def load_command_classifier(
    model: str | None, class_names: str | None
) -> tuple[ImageModel | ZeroShot, list[str]]:
    """Load the classifier that the options `--model` and `--class-names` select.

    Args:
        model: A directory, or a name for `load_classifier`. None selects zero-shot CLIP if there
            are `class_names`, and otherwise `DEFAULT_MODEL`.
        class_names: Comma-separated names, or the path of a file with one per line. By default,
            the names in the model's config.

    Returns:
        The classifier, and one name per output.

    Raises:
        ValueError: If `class_names` has fewer than two names, or not one per output of `model`.
    """
    names = None if class_names is None else parse_class_names(class_names)
    if model is None and names:
        return ZeroShot(load_clip(), names), names
    classifier, model_names = load_named_classifier(model or DEFAULT_MODEL)
    class_count = len(model_names)
    if names and len(names) != class_count:
        raise ValueError(
            f"--class-names must name each of the model's {class_count} classes, "
            f"got {len(names)} names"
        )
    return classifier, names or model_names


def parse_class_names(text: str) -> list[str]:
    """Return the lines of the file `text` if it exists, and otherwise split `text` at commas."""
    path = os.path.expanduser(text)  # noqa: PTH111  (a list of names may be an invalid path)
    is_file = os.path.isfile(path)  # noqa: PTH113
    parts = Path(path).read_text("utf-8-sig").splitlines() if is_file else text.split(",")
    names = [part.strip() for part in parts if part.strip()]
    if len(names) < 2:
        raise ValueError(
            "--class-names must be two or more comma-separated names, or a file with one per "
            f"line, got {text!r}"
        )
    return names


def get_input_size(classifier: ImageModel | ZeroShot) -> int:
    """Return the longer side of a classifier's input, in pixels."""
    return classifier.clip.visual.size if isinstance(classifier, ZeroShot) else classifier.size


def create_family(name: str, angle_count: int) -> Family:
    """Return the family `name`: "rotation", with `angle_count` angles, "color" or "contrast"."""
    families = {"rotation": Rotation(angle_count), "color": ColorCast(), "contrast": Contrast()}
    if name not in families:
        raise ValueError(f"--family must be one of {list(families)}, got {name!r}")
    return families[name]


def validate_directories(directory: Path, output_directory: Path) -> None:
    """Raise if the data set is missing, or if a rerun would read the figures as its images."""
    if output_directory.resolve().is_relative_to(require_directory(directory).resolve()):
        raise ValueError(f"--out must be outside the data set {directory}, got {output_directory}")
