"""The suites of `fmc bench`: our methods, their baselines, and how predictions are scored."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fmc_utils.attacks.gmvfool import Attack, AttackSearch, gmvfool
from fmc_utils.attacks.nes import NES
from fmc_utils.attacks.surrogate import Surrogate
from fmc_utils.attacks.victim import Renderable
from fmc_utils.canonicalization.core import canonicalize
from fmc_utils.canonicalization.energies.base import Energy
from fmc_utils.canonicalization.energies.classification import ClassEnergy
from fmc_utils.canonicalization.energies.diffusion import DiffusionEnergy
from fmc_utils.canonicalization.families.base import Family
from fmc_utils.canonicalization.families.photometric import ColorCast
from fmc_utils.canonicalization.families.rotation import Rotation
from fmc_utils.canonicalization.wrapper import Canonicalized
from fmc_utils.datasets.demo import demo_objects, list_labelled_photos
from fmc_utils.datasets.images import Photo
from fmc_utils.datasets.objects import Asset, labelled_objects
from fmc_utils.datasets.sampling import item_rng, sample
from fmc_utils.evaluation.attack_success import (
    compute_attack_success_rate,
    compute_random_success_rate,
    select_hard_objects,
)
from fmc_utils.evaluation.baselines import gray_world, white_patch
from fmc_utils.evaluation.corruptions import tint, turn
from fmc_utils.evaluation.metrics import cast_scores, pose_scores
from fmc_utils.models.classifier import load_classifier
from fmc_utils.models.clip import load_clip
from fmc_utils.models.diffusion import load_diffusion
from fmc_utils.models.labels import get_imagenet_classes
from fmc_utils.rendering.camera import Ranges
from fmc_utils.utils.device import Precision
from fmc_utils.utils.files import PathLike

type Method[Input, Prediction] = Callable[[list[Input]], Iterable[Prediction]]
type Parameters = float | Sequence[float]
type Correction = tuple[Tensor, Parameters]  # a corrected image, and the parameters applied to it
type Scores = dict[str, float]

C4 = Rotation(4)
C8 = Rotation(8)
COLOR_CAST = ColorCast()
IMAGE_SIZE = 224  # pixels
CLIPPING_PROBABILITY = 0.5
TOP5_WEIGHT = 0.08
TIMESTEPS = range(50, 301, 25)  # at the paper's timesteps, noise obscures a 32 px image
EVALUATION_VIEW_COUNT = 400  # the number of viewpoints on which an attack is scored

get_reference_classifier = cache(load_classifier)


@dataclass(frozen=True, kw_only=True)
class BenchmarkSuite[Item, Input, Target, Prediction]:
    """Methods that are compared on the same inputs.

    Attributes:
        methods: A factory for each method, by name. A method maps a batch of inputs to their
            predictions, and only that call is timed.
        baseline: The name of the method that speeds are compared with.
        select_items: Returns the items for a data directory, a maximum count and a seed.
        make_case: Returns the method's input and the target, for an item and a random generator.
        score: Returns the value of each measure, for an item, its target and a prediction.
        legend: The description below the printed table.
        item_count_divisor: The suite gets one input for this many of the option `-n`.
    """

    methods: dict[str, Callable[[], Method[Input, Prediction]]]
    baseline: str
    select_items: Callable[[PathLike | None, int, int], Sequence[Item]]
    make_case: Callable[[Item, np.random.Generator], tuple[Input, Target]]
    score: Callable[[Item, Target, Prediction], Scores]
    legend: str
    item_count_divisor: int = 1


class _AttackInput(NamedTuple):
    renderable: Renderable
    label: int
    seed: int


def make_unbatched_method(
    family: Family, energy: Callable[[Tensor], Tensor]
) -> Method[Tensor, Correction]:
    """Build the paper's method as its authors run it, with one candidate per forward pass.

    Args:
        family: Its whole grid is scored.
        energy: Maps one image [3, H, W] to a scalar.

    Returns:
        A function from images to the lowest-energy candidate of each, with its parameters.
    """
    grid = family.grid.tolist()

    def select_parameters(image: Tensor) -> Parameters:
        return min(grid, key=lambda params: float(energy(family(image, params))))

    return _make_per_image_method(family, select_parameters)


def make_unbatched_diffusion_energy(energy: DiffusionEnergy) -> Callable[[Tensor], Tensor]:
    """Build an equivalent of `energy` that encodes and denoises the image once per timestep.

    Args:
        energy: Supplies the model, the timesteps and the noise.

    Returns:
        A function from one image [3, H, W] to its scalar energy.
    """

    def compute_energy(image: Tensor) -> Tensor:
        model = energy.model
        timesteps = energy.timesteps.to(model.alphas_cumprod.device)
        noises = energy.sample_noise(model.encode(image[None]))
        errors = [
            model.compute_noise_errors(model.encode(image[None]), noise, timestep)
            for noise, timestep in zip(noises.split(1), timesteps.split(1), strict=True)
        ]
        return torch.cat(errors).mean()

    return compute_energy


def _make_batched_method(
    family: Family, energy: Energy | None = None, gate: bool = True
) -> Method[Tensor, Correction]:
    def correct_images(images: list[Tensor]) -> Iterable[Correction]:
        result = canonicalize(images, family, energy, gate=gate)
        return zip(result.image, result.params.tolist(), strict=True)

    return correct_images


def _make_per_image_method(
    family: Family, select_parameters: Callable[[Tensor], Parameters]
) -> Method[Tensor, Correction]:
    def correct_images(images: list[Tensor]) -> list[Correction]:
        corrections = []
        for image in images:
            params = select_parameters(image)
            corrections.append((family(image, params), params))
        return corrections

    return correct_images


def _make_attack_method(search: AttackSearch, budget: int) -> Method[_AttackInput, Attack]:
    def attack_objects(inputs: list[_AttackInput]) -> list[Attack]:
        return [
            gmvfool(renderable, get_reference_classifier(), label, budget, seed, search)
            for renderable, label, seed in inputs
        ]

    return attack_objects


def _make_uniform_distributions(inputs: list[_AttackInput]) -> list[Ranges]:
    return [Ranges()] * len(inputs)


def load_class_energy(precision: Precision | None = None) -> ClassEnergy:
    """Load the paper's energy on CLIP ViT-B/32 and the ImageNet classes, in `precision`."""
    return ClassEnergy(load_clip(precision=precision), get_imagenet_classes(), top5=TOP5_WEIGHT)


def _load_diffusion_energy(precision: Precision | None = None) -> DiffusionEnergy:
    return DiffusionEnergy(load_diffusion(precision=precision), TIMESTEPS)


def _sample_photos(data_directory: PathLike | None, max_count: int, seed: int) -> list[Photo]:
    return sample(list_labelled_photos(data_directory), max_count, seed, allow_fewer=True)


def _sample_hard_objects(data_directory: PathLike | None, max_count: int, seed: int) -> list[Asset]:
    """Sample objects that pass `select_hard_objects`, or the demo's if there is no directory."""
    if not data_directory:
        return sample(list(demo_objects().values()), max_count, seed, allow_fewer=True)
    assets = labelled_objects(data_directory)
    assets = sorted(assets, key=lambda asset: item_rng(asset.name, seed).random())
    model = get_reference_classifier()
    success_rates = (compute_random_success_rate(asset, model, seed) for asset in assets)
    hard_assets = list(islice(select_hard_objects(assets, success_rates), max_count))
    if not hard_assets:
        raise ValueError(
            f"{data_directory} must contain an object that random viewpoints seldom cause the "
            f"model to misclassify, got none among {len(assets)} objects."
        )
    return hard_assets


def _make_rotation_case(
    angle_count: int, photo: Photo, rng: np.random.Generator
) -> tuple[Tensor, int]:
    angle = 360 // angle_count * int(rng.integers(angle_count))
    return turn(photo.load(IMAGE_SIZE), angle), angle


def _make_color_case(photo: Photo, rng: np.random.Generator) -> tuple[Tensor, list[float]]:
    chroma = rng.uniform(-1, 1, 2).tolist()
    clip = rng.random() < CLIPPING_PROBABILITY
    return tint(photo.load(IMAGE_SIZE), chroma, clip=clip), chroma


def _make_attack_case(asset: Asset, rng: np.random.Generator) -> tuple[_AttackInput, Renderable]:
    renderable = asset.load()
    renderable.render(Ranges().sample(1))  # builds the acceleration structure
    seed = int(rng.integers(2**31))
    return _AttackInput(renderable, asset.label, seed), renderable


def _score_logits(photo: Photo, logits: Tensor) -> Scores:
    return {"top1": int(logits.argmax()) == photo.label}


def _make_correction_scorer(
    compute_scores: Callable[..., Mapping[str, float]], measures: Sequence[str]
) -> Callable[[Photo, Parameters, Correction], Scores]:
    """Build a scorer that reports `measures` of `compute_scores`, and the classifier's top-1."""

    def score_correction(photo: Photo, corruption: Parameters, correction: Correction) -> Scores:
        image, params = correction
        scores = compute_scores(corruption, params)
        logits = get_reference_classifier()(image)
        return {measure: scores[measure] for measure in measures} | _score_logits(photo, logits)

    return score_correction


def _score_attack(asset: Asset, renderable: Renderable, distribution: Attack | Ranges) -> Scores:
    viewpoints = distribution.sample(EVALUATION_VIEW_COUNT)
    model = get_reference_classifier()
    success_rate = compute_attack_success_rate(renderable, model, asset.label, viewpoints)
    return {"success": success_rate, "entropy": distribution.entropy}


BENCHMARK_SUITES: dict[str, BenchmarkSuite] = {
    "rotation": BenchmarkSuite(
        methods={
            "none": lambda: _make_per_image_method(C8, lambda image: 0),
            "plain loop": lambda: make_unbatched_method(C8, load_class_energy("fp32")),
            "FMC": lambda: _make_batched_method(C8, load_class_energy(), gate=False),
            "ours": lambda: _make_batched_method(C8),
            "ours, no gate": lambda: _make_batched_method(C8, gate=False),
        },
        baseline="plain loop",
        select_items=_sample_photos,
        make_case=partial(_make_rotation_case, 8),
        score=_make_correction_scorer(pose_scores, ["exact", "error"]),
        legend=(
            "Random C8 rotations at 224 px. "
            "plain loop: CLIP ViT-B/32 in fp32, one candidate per pass. "
            "FMC: the same, batched. ours: the upright probe on DINOv2-small."
        ),
    ),
    "upright": BenchmarkSuite(
        methods={
            "bare": get_reference_classifier,
            "ours": lambda: Canonicalized(get_reference_classifier(), C8),
        },
        baseline="bare",
        select_items=_sample_photos,
        make_case=partial(_make_rotation_case, 1),
        score=lambda photo, angle, logits: _score_logits(photo, logits),
        legend="Upright photos at 224 px. bare: ResNet-50. ours: Canonicalized with Rotation(8).",
    ),
    "color": BenchmarkSuite(
        methods={
            "none": lambda: _make_per_image_method(COLOR_CAST, lambda image: (0, 0)),
            "gray-world": lambda: _make_per_image_method(COLOR_CAST, gray_world),
            "white-patch": lambda: _make_per_image_method(COLOR_CAST, white_patch),
            "FMC": lambda: _make_batched_method(
                ColorCast(highlights=False), load_class_energy(), gate=False
            ),
            "ours": lambda: _make_batched_method(COLOR_CAST),
        },
        baseline="FMC",
        select_items=_sample_photos,
        make_case=_make_color_case,
        score=_make_correction_scorer(cast_scores, ["light_error"]),
        legend=(
            "Random casts at 224 px, half clipped. "
            "FMC: 35 Bayesian evaluations of CLIP ViT-B/32. ours: the color probe."
        ),
    ),
    "diffusion": BenchmarkSuite(
        methods={
            "plain loop": lambda: make_unbatched_method(
                C4, make_unbatched_diffusion_energy(_load_diffusion_energy("fp32"))
            ),
            "FMC": lambda: _make_batched_method(C4, _load_diffusion_energy(), gate=False),
        },
        baseline="plain loop",
        select_items=_sample_photos,
        make_case=partial(_make_rotation_case, 4),
        score=_make_correction_scorer(pose_scores, ["exact"]),
        legend=(
            f"Random C4 rotations, and {len(TIMESTEPS)} timesteps of a 32 px CIFAR10 DDPM, "
            "a stand-in for Stable Diffusion. "
            "plain loop: fp32, one candidate and one timestep per pass. FMC: batched."
        ),
        item_count_divisor=2,
    ),
    "attack": BenchmarkSuite(
        methods={
            "none": lambda: _make_uniform_distributions,
            "GMVFool": lambda: _make_attack_method(NES(), budget=5000),
            "ours": lambda: _make_attack_method(Surrogate(entropy_weight=0.004), budget=750),
        },
        baseline="GMVFool",
        select_items=_sample_hard_objects,
        make_case=_make_attack_case,
        score=_score_attack,
        legend=(
            f"Objects against ResNet-50, scored on {EVALUATION_VIEW_COUNT} fresh views. "
            "none: random views. GMVFool: the paper's 5,000 renders. "
            "ours: 750 renders of Surrogate(entropy_weight=0.004)."
        ),
        item_count_divisor=25,
    ),
}
