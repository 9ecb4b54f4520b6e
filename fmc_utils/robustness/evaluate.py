"""`evaluate_robustness` joins a classifier, a labelled data set and a family."""

import os
import warnings
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import pandas as pd
import torch
from tqdm import tqdm

from fmc_utils.canonicalization.energies.base import EnergyFunction
from fmc_utils.canonicalization.energies.classification import ClassEnergy
from fmc_utils.canonicalization.families.base import Family
from fmc_utils.canonicalization.searches import Search
from fmc_utils.canonicalization.stages import Energies, Searches
from fmc_utils.datasets.labelled import IndexedDataset, Sample, list_class_photos, select_samples
from fmc_utils.experiments.cache import map_items
from fmc_utils.models.adapter import ChannelValues, ClassifierAdapter, Model
from fmc_utils.models.clip import Clip, load_clip
from fmc_utils.models.evaluation_mode import use_evaluation_mode
from fmc_utils.models.labels import (
    IMAGENET_CLASS_COUNT,
    ClassNames,
    get_class_names,
    list_class_names,
)
from fmc_utils.robustness.evaluator import Batch, Evaluator, compute_scores, validate_label
from fmc_utils.robustness.report import RobustnessReport, build_report
from fmc_utils.robustness.sweeps import create_sweep
from fmc_utils.utils.device import runtime
from fmc_utils.utils.files import PathLike
from fmc_utils.utils.validation import validate_integer

METHODS = ("none", "averaging", "FMC", "ours", "oracle")
IMAGENET_TOP5_WEIGHT = 0.08  # the paper's


def evaluate_robustness(
    model: Model,
    dataset: IndexedDataset | PathLike,
    family: Family,
    *,
    class_names: ClassNames | None = None,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    methods: Sequence[str] | None = None,
    shifts: Sequence[float] | None = None,
    energy: EnergyFunction | None = None,
    search: Search | None = None,
    clip: Clip | None = None,
    image_count: int | None = None,
    size: int | None = None,
    seed: int = 0,
    cache_directory: PathLike | None = None,
) -> RobustnessReport:
    """Measure a classifier's accuracy against the angle, cast or gamma, under each defense.

    Args:
        model: A module or a function from images [B, C, H, W] to class scores, which may be inside
            a `ModelOutput`, a mapping or a tuple. A module runs in evaluation mode, and its mode
            is restored afterwards.
        dataset: Upright, correctly colored images: a torch data set or a list of (image, label)
            pairs or `Photo`s, whose labels index the model's outputs; or a directory with one
            subdirectory per class, named by the class's name, wnid or index.
        family: A `Rotation`, a `ColorCast` or a `Contrast`.
        class_names: The name of each output, as a list or a mapping. FMC needs them.
        mean: The mean that the model's inputs are normalized with, if they are. The data set's
            tensors may be in [0, 1], or already normalized.
        std: The corresponding standard deviation.
        methods: The defenses to compare with "none": any of "averaging", "FMC", "ours" and
            "oracle". By default all, with FMC only if `class_names` is given.
        shifts: Up to 360 angles in degrees, lengths of the cast's (u, v), or values of log γ.
            0 is always added. By default, they cover the family's range.
        energy: The energy of "ours". By default, the family's probe.
        search: The search of "ours". By default, the family's for `energy`.
        clip: FMC's CLIP. By default, `load_clip()`.
        image_count: The size of a random subset to evaluate. By default, all images.
        size: If given, each image's central square is resized to this side, up to 4,096 pixels,
            before it is corrupted.
        seed: The seed of the subset, and of the casts' directions.
        cache_directory: If given, each batch's results are stored there, and a later call reuses
            them while the model, the images, the settings and the code are unchanged.

    Returns:
        Tables of accuracy, paired gains, cost and predictions; a figure; and a sheet of failures.
        `save(directory)` writes them.

    Raises:
        TypeError: If `family` or `dataset` has an unsupported type.
        ValueError: If `dataset` is empty or unlabelled, a label or a class directory isn't one of
            the model's classes, the model's output is invalid, or an argument is out of bounds.

    Example:
        >>> import fmc_utils as fmc
        >>> import torch
        >>> def classify(images):  # class 0 if the top row is brighter than the bottom row
        ...     return images.mean((1, 3))[:, [0, -1]]
        >>> image = torch.linspace(1, 0, 8)[:, None].expand(3, 8, 8)
        >>> report = fmc.evaluate_robustness(
        ...     classify, [(image, 0)], fmc.Rotation(2), methods=["oracle"]
        ... )
        >>> report.accuracy.query("shift == 180")[["method", "mean"]].values.tolist()
        [['none', 0.0], ['oracle', 100.0]]
    """
    validate_integer("seed", seed, minimum=0)
    sweep = create_sweep(family, shifts)
    names = None if class_names is None else list_class_names(class_names)
    selected_methods = _select_methods(methods, has_class_names=names is not None)
    classifier = ClassifierAdapter(model, mean, std)
    with torch.no_grad(), use_evaluation_mode(classifier):
        entries = dataset
        if isinstance(entries, str | os.PathLike):
            entries, _ = list_class_photos(entries)
        samples, reader = select_samples(entries, image_count, size, seed)
        reader = reader.detect_normalization(samples, classifier.normalization)
        class_count = compute_scores(classifier, [reader.load(samples[0])[0]]).shape[1]
        names = get_class_names(model, class_count) if names is None else names
        if len(names) != class_count:
            raise ValueError(
                f"class_names must name each of the model's {class_count} classes, "
                f"got {len(names)} names"
            )
        if isinstance(dataset, str | os.PathLike):  # its labels depend on the model's classes
            photos, _ = list_class_photos(dataset, names)
            samples, _ = select_samples(photos, image_count, size, seed)
        if reader.dataset is None:  # these labels can be read without loading any image
            for sample in samples:
                validate_label(sample, reader.read(sample)[1], class_count)
        _warn_about_class_count(dataset, class_count)

        settings: dict[str, tuple[Energies, Searches]] = {}
        if "ours" in selected_methods:
            settings["ours"] = (family.get_default_energy() if energy is None else energy, search)
        if "FMC" in selected_methods:
            top5 = IMAGENET_TOP5_WEIGHT if class_count == IMAGENET_CLASS_COUNT else 0
            settings["FMC"] = (ClassEnergy(clip or load_clip(), names, top5=top5), None)
        evaluator = Evaluator(
            classifier, class_count, reader, family, sweep, selected_methods, settings, seed
        )
        results = _evaluate_batches(evaluator, samples, cache_directory)
        return build_report(results, evaluator, samples, names)


def _select_methods(methods: Sequence[str] | None, has_class_names: bool) -> list[str]:
    if methods is None:
        return [method for method in METHODS if method != "FMC" or has_class_names]
    if not set(methods) <= set(METHODS) or not set(methods) - {"none"}:
        raise ValueError(f"methods must be one or more of {list(METHODS[1:])}, got {methods!r}")
    if "FMC" in methods and not has_class_names:
        raise ValueError("class_names must be given if methods includes 'FMC', got None")
    return [method for method in METHODS if method == "none" or method in methods]


def _warn_about_class_count(dataset: object, class_count: int) -> None:
    """Warn if a torchvision data set numbers its own classes, which aren't the model's."""
    classes = getattr(dataset, "class_to_idx", None)
    if classes and len(classes) != class_count and not getattr(dataset, "target_transform", None):
        warnings.warn(
            f"dataset numbers {len(classes)} classes, but the model has {class_count}. Its labels "
            "are used as the model's indices: pass the directory to match classes by name.",
            stacklevel=3,
        )


def _evaluate_batches(
    evaluator: Evaluator, samples: Sequence[Sample], cache_directory: PathLike | None
) -> pd.DataFrame:
    batches = [
        Batch(f"the batch from {chunk[0].name} to {chunk[-1].name}", chunk)
        for chunk in batched(samples, runtime().batch_size, strict=False)
    ]
    if cache_directory is not None:
        return map_items(evaluator.evaluate_batch, batches, Path(cache_directory).expanduser())
    progress = tqdm(batches, desc="evaluate_batch", unit="batch", mininterval=1)
    return pd.DataFrame(map(evaluator.evaluate_batch, progress))
