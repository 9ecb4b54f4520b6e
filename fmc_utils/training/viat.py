"""VIAT: train a classifier on adversarial viewpoints of 3D objects, and on clean images."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, is_dataclass
from itertools import batched, islice, tee
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from fmc_utils.attacks.gmvfool import AttackSearch, gmvfool
from fmc_utils.attacks.logits import LogitTransform
from fmc_utils.attacks.mixture import Mixture
from fmc_utils.attacks.nes import NES
from fmc_utils.attacks.victim import MAX_BUDGET, Renderable, Victim, render_to_device
from fmc_utils.canonicalization.wrapper import Canonicalized
from fmc_utils.datasets.objects import Asset
from fmc_utils.models.adapter import ChannelValues, ClassifierAdapter
from fmc_utils.models.base import ImageModel
from fmc_utils.rendering.camera import Ranges
from fmc_utils.training.checkpoint import Checkpoint
from fmc_utils.training.clean_images import CleanImages, Photos, make_loader
from fmc_utils.training.model_split import Tail
from fmc_utils.training.view_cache import Pool
from fmc_utils.utils.device import make_training_autocast, move_to_device, runtime
from fmc_utils.utils.files import PathLike
from fmc_utils.utils.validation import validate_integer

DISTILLATION_TEMPERATURE = 2.0
TRIAL_VIEW_COUNT = 8  # rendered first, to validate the labels and infer the kind of outputs
SGD_MOMENTUM = 0.9
MAX_COUNTS = {"epochs": 10_000, "steps": 1_000_000, "renders": 65_536, "clean": 65_536}
MAX_WORKERS = 256


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of `viat`.

    The paper uses `clean=32 * renders`, `optimizer="sgd"`, `rate=1e-3`, `distill=0` and
    `budgets=(5000, 1000)`.

    Attributes:
        views: The search of the inner attack, or a `Ranges` to train on uniform viewpoints.
        ranges: The viewpoint bounds of the inner attack.
        budgets: The number of renders for an object's first attack, and for each later one. Each
            is at most 100,000.
        borrow: The probability of sampling a viewpoint from the attack on another object of the
            same class.
        epochs: The number of epochs, at most 10,000. The first attacks every object, and each later
            one attacks one object per class again.
        steps: The number of optimizer steps per epoch, at most 1,000,000.
        renders: The number of renders per step, at most 65,536.
        clean: The number of clean images per step, at most 65,536.
        optimizer: "adamw" (without weight decay) or "sgd" (with momentum 0.9).
        rate: The initial learning rate, which decays to 0 on a cosine schedule.
        distill: The weight of the distillation loss on clean images, with the initial model as
            teacher. If 0, the loss is one mean cross-entropy over all renders and clean images.

    Raises:
        ValueError: If a count is out of range, `borrow` is outside [0, 1], `rate` is not
            positive and finite, `distill` is negative, or `optimizer` is unknown.
    """

    views: AttackSearch | Ranges = field(default_factory=NES)
    ranges: Ranges = field(default_factory=Ranges)
    budgets: tuple[int, int] = (500, 300)
    borrow: float = 0.5
    epochs: int = 8
    steps: int = 30
    renders: int = 16
    clean: int = 16
    optimizer: Literal["adamw", "sgd"] = "adamw"
    rate: float = 2e-4
    distill: float = 16.0

    def __post_init__(self) -> None:
        for name, maximum in MAX_COUNTS.items():
            validate_integer(name, getattr(self, name), maximum=maximum)
        initial_budget, warm_start_budget = self.budgets
        validate_integer("budgets[0]", initial_budget, maximum=MAX_BUDGET)
        validate_integer("budgets[1]", warm_start_budget, maximum=MAX_BUDGET)
        if not 0 <= self.borrow <= 1:
            raise ValueError(f"borrow must be from 0 to 1, got {self.borrow!r}")
        if not 0 < self.rate < math.inf:
            raise ValueError(f"rate must be positive and finite, got {self.rate!r}")
        if not self.distill >= 0:
            raise ValueError(f"distill must be non-negative, got {self.distill!r}")
        if self.optimizer not in ("adamw", "sgd"):
            raise ValueError(f"optimizer must be 'adamw' or 'sgd', got {self.optimizer!r}")


class _RenderSample(NamedTuple):
    object_index: int
    source_index: int  # of the object whose distribution the viewpoint is sampled from
    seed: int


class _StepSample(NamedTuple):
    renders: list[_RenderSample]
    photo_batches: list[tuple[int, ...]]  # the indices of each micro-batch of clean images


def viat(
    model: nn.Module,
    objects: Sequence[Asset | tuple[Renderable, int]],
    photos: Photos,
    recipe: Recipe | None = None,
    checkpoint: PathLike | None = None,
    seed: int = 0,
    *,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    workers: int | None = None,
) -> dict[str, Tensor]:
    """Train a copy of a classifier on adversarial viewpoints of 3D objects, and on clean images.

    The parameters that require gradients are trained. If none does, all are, except for a timm
    model's classifier layer when distilling. Batch statistics stay fixed, and so does the energy
    of a `Canonicalized` model.

    Args:
        model: A classifier from images [B, 3, H, W] in [0, 1] to logits, probabilities or
            log-probabilities [B, classes], or a `Tail`. It is not modified. It may have any dtype
            and output type that `view_logits` accepts.
        objects: `Asset`s, or (object, class index) pairs. For a `Tail`, each object must render
            features, as a `Pool` of `Tail.features` does.
        photos: `Photo`s, which are loaded at 224 px, or a data set of (image, class index) pairs
            of one size. For a `Tail`, pairs of features and class index. A class index may be None
            unless `recipe.distill` is 0.
        recipe: The hyperparameters, `Recipe()` by default.
        checkpoint: A safetensors file that is written after each epoch. If it exists, the same call
            resumes from it.
        seed: The random seed of the attacks and the batches.
        mean: The per-channel mean that the model's inputs are normalized with, if they are. It is
            applied to renders and to `photos`, which must be in [0, 1].
        std: The corresponding standard deviation.
        workers: The number of processes that load `photos`, at most 256. By default one per core,
            up to 16, on Linux with CUDA, and otherwise none.

    Returns:
        The trained copy's state dict, in float32 on the CPU. For a model from `load_classifier` or
        a `Tail`, it is that of the timm or transformers `network`.

    Raises:
        TypeError: If `model` is not a module with parameters.
        ValueError: If `objects` or `photos` is empty; if an object's label is not a class of
            `model`; if a required label is None; if `checkpoint` is not from this run; if `mean`,
            `std` or `workers` is invalid; or if the loss is not finite.

    Example:
        >>> import fmc_utils as fmc
        >>> from torch import nn
        >>> model = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 1000))
        >>> objects = [(fmc.demo_objects()["vase"].load(), 883)]
        >>> photos = [fmc.demo_photos()["cat"]]
        >>> recipe = fmc.Recipe(epochs=1, steps=2, budgets=(8, 4), renders=2, clean=2)
        >>> weights = fmc.viat(model, objects, photos, recipe)
        >>> model.load_state_dict(weights)
        <All keys matched successfully>
    """
    recipe = recipe or Recipe()
    student = _copy_without_energies(model) if isinstance(model, nn.Module) else None
    if student is None or next(student.parameters(), None) is None:
        raise TypeError(f"model must be a torch module with parameters, got {type(model).__name__}")
    classifier = ClassifierAdapter(student, mean, std)
    if workers is not None:
        validate_integer("workers", workers, minimum=0, maximum=MAX_WORKERS)
    if len(objects) == 0:
        raise ValueError("objects must not be empty")
    if len(photos) == 0:
        raise ValueError("photos must not be empty")
    labelled_objects = [_load_labelled_object(entry) for entry in objects]
    labels = [label for _, label in labelled_objects]
    trial_renderable, _ = labelled_objects[0]

    # The student stays in evaluation mode: batches of renders would bias its batch statistics.
    classifier.to(runtime().device, torch.float32).eval()
    teacher = _copy_without_energies(classifier).requires_grad_(False) if recipe.distill else None
    if not any(parameter.requires_grad for parameter in student.parameters()):
        _unfreeze_parameters(classifier, trial_renderable, freeze_classifier=teacher is not None)
    optimizer = _make_optimizer(student, recipe)
    to_logits = _run_trial_queries(classifier, trial_renderable, labels)

    settings = {name: _serialize_setting(value) for name, value in vars(recipe).items()}
    settings |= {
        "objects": [
            (getattr(renderable, "name", None), label) for renderable, label in labelled_objects
        ],
        "photos": len(photos),
        "seed": seed,
        "tail": getattr(model, "first_module_name", None),
        "normalization": _serialize_setting(classifier.normalization),
    }
    state = Checkpoint(checkpoint, student, optimizer, recipe.ranges, settings)

    if teacher is None:  # one mean over the renders and the clean images
        render_divisor = clean_divisor = recipe.renders + recipe.clean
        clean_weight = 1.0
        state.migrate_loss_scale(recipe.renders / render_divisor)
    else:
        render_divisor = recipe.renders
        clean_divisor = recipe.clean
        clean_weight = recipe.distill

    clean_images = CleanImages(photos, needs_labels=teacher is None)
    first_epoch = state.completed_epochs
    epochs = trange(
        first_epoch, recipe.epochs, initial=first_epoch, total=recipe.epochs, desc="epochs"
    )
    for epoch in epochs:
        rng = np.random.default_rng([seed, epoch])
        distributions: Sequence[Mixture | Ranges]
        if isinstance(recipe.views, Ranges):
            distributions = [recipe.views] * len(labelled_objects)
        else:
            for index in _select_objects_to_attack(labels, epoch):
                renderable, label = labelled_objects[index]
                state.attacks[index] = _attack_object(
                    classifier, to_logits, renderable, label, recipe, state.attacks.get(index), rng
                )
            distributions = [state.attacks[index] for index in range(len(labelled_objects))]

        # The loader reads ahead in its own copy of the samples.
        samples, loader_samples = tee(_sample_steps(labels, len(photos), recipe, rng))
        photo_batches = (batch for sample in loader_samples for batch in sample.photo_batches)
        worker_seed = int(np.random.default_rng([seed, epoch, 1]).integers(2**63))
        loader = iter(make_loader(clean_images, photo_batches, workers, worker_seed))
        for step, sample in enumerate(samples, epoch * recipe.steps):
            optimizer.param_groups[0]["lr"] = _compute_learning_rate(recipe, step)
            optimizer.zero_grad()
            render_batches = _render_batches(labelled_objects, distributions, sample.renders)
            loss = _accumulate_gradients(classifier, to_logits, render_batches, render_divisor)
            clean_batches = islice(loader, len(sample.photo_batches))
            loss += _accumulate_gradients(
                classifier, to_logits, clean_batches, clean_divisor, teacher, clean_weight
            )
            if not loss.isfinite():
                raise ValueError(f"The loss must be finite, got {loss.item()}: lower recipe.rate")
            optimizer.step()
        del loader  # stops its workers
        state.finish_epoch()
    return {name: tensor.cpu() for name, tensor in _get_network(student).state_dict().items()}


def _load_labelled_object(entry: Asset | tuple[Renderable, int]) -> tuple[Renderable, int]:
    if isinstance(entry, Asset):
        return entry.load(), entry.label
    return entry[0], int(entry[1])


def _copy_without_energies[T: nn.Module](model: T) -> T:
    """Copy a model. Its energies are shared with the copy, but are not among its submodules.

    They are therefore not trained, cast or saved, even if they use the classifier's own network.

    Returns:
        The copy.
    """
    memo = {id(wrapper.energies): wrapper.energies for wrapper in _find_canonicalized(model)}
    copied_model = copy.deepcopy(model, memo)
    for wrapper in _find_canonicalized(copied_model):
        energies = wrapper.energies
        del wrapper.energies
        vars(wrapper)["energies"] = energies
    return copied_model


def _find_canonicalized(model: nn.Module) -> list[Canonicalized]:
    return [module for module in model.modules() if isinstance(module, Canonicalized)]


def _get_network[T](model: T) -> T | nn.Module:
    return model.network if isinstance(model, ImageModel | Tail) else model


def _unfreeze_parameters(
    model: ClassifierAdapter, renderable: Renderable, freeze_classifier: bool
) -> None:
    """Make every parameter trainable, optionally except for a timm model's classifier layer."""
    model.requires_grad_()
    get_classifier = getattr(_get_network(model.model), "get_classifier", None)
    if freeze_classifier and get_classifier is not None:
        get_classifier().requires_grad_(False)  # training this layer costs the most clean accuracy
    with torch.enable_grad():
        inputs = renderable.render(Ranges().sample(1)).to(runtime().device, torch.float32)
        has_trainable_output = model(inputs).requires_grad
    if not has_trainable_output:  # a `Tail` whose only parameters are the classifier layer's
        model.requires_grad_()


def _make_optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(parameters, weight_decay=0, fused=True)
    return torch.optim.SGD(parameters, momentum=SGD_MOMENTUM)


def _run_trial_queries(
    model: nn.Module, renderable: Renderable, labels: Sequence[int]
) -> LogitTransform:
    """Validate `labels` before training, and return the map from the model's outputs to logits."""
    for label in (min(labels), max(labels)):
        victim = Victim(renderable, model, label)
        victim.query_loss(Ranges().sample(TRIAL_VIEW_COUNT))
    assert victim.to_logits is not None
    return victim.to_logits


def _serialize_setting(setting: object) -> object:
    """Convert a field of `Recipe` to the JSON value that checkpoints store."""
    if is_dataclass(setting):
        return [type(setting).__name__, *vars(setting).values()]
    if callable(setting):
        return getattr(setting, "__name__", type(setting).__name__)
    return setting


def _compute_learning_rate(recipe: Recipe, step: int) -> float:
    progress = step / (recipe.epochs * recipe.steps)
    return recipe.rate * (1 + math.cos(math.pi * progress)) / 2


def _select_objects_to_attack(labels: Sequence[int], epoch: int) -> list[int]:
    """Return every object's index in epoch 0, and later one per class in round-robin order."""
    if epoch == 0:
        return list(range(len(labels)))
    indices_by_label: dict[int, list[int]] = {}
    for index, label in enumerate(labels):
        indices_by_label.setdefault(label, []).append(index)
    return [indices[(epoch - 1) % len(indices)] for indices in indices_by_label.values()]


def _attack_object(
    model: nn.Module,
    to_logits: LogitTransform,
    renderable: Renderable,
    label: int,
    recipe: Recipe,
    start: Mixture | None,
    rng: np.random.Generator,
) -> Mixture:
    """Run the inner attack on one object, continuing from `start` if it is given."""
    assert not isinstance(recipe.views, Ranges)
    initial_budget, warm_start_budget = recipe.budgets
    budget = initial_budget if start is None else warm_start_budget
    seed = int(rng.integers(2**31))

    def compute_logits(batch: Tensor) -> Tensor:
        return to_logits(model(move_to_device(batch, runtime().device))).cpu()

    classifier = model
    with torch.no_grad(), make_training_autocast():
        if isinstance(renderable, Pool):
            # Classify each cached view once, so that the attack's queries are only lookups.
            renderable = renderable.map(compute_logits)
            classifier = nn.Identity()
        return gmvfool(
            renderable, classifier, label, budget, seed, recipe.views, recipe.ranges, start
        )


def _sample_steps(
    labels: Sequence[int], photo_count: int, recipe: Recipe, rng: np.random.Generator
) -> Iterator[_StepSample]:
    """Yield the random choices of each step of an epoch. They don't depend on the model."""
    batch_size = runtime().batch_size
    for _ in range(recipe.steps):
        object_indices = rng.integers(len(labels), size=recipe.renders).tolist()
        renders = [_sample_render(index, labels, recipe.borrow, rng) for index in object_indices]
        photo_indices = rng.integers(photo_count, size=recipe.clean).tolist()
        yield _StepSample(renders, list(batched(photo_indices, batch_size, strict=False)))


def _sample_render(
    index: int, labels: Sequence[int], borrow: float, rng: np.random.Generator
) -> _RenderSample:
    same_class_indices = [
        other_index
        for other_index, label in enumerate(labels)
        if label == labels[index] and other_index != index
    ]
    source_index = index
    if same_class_indices and rng.random() < borrow:
        source_index = int(rng.choice(same_class_indices))
    return _RenderSample(index, source_index, int(rng.integers(2**63)))


def _render_batches(
    labelled_objects: Sequence[tuple[Renderable, int]],
    distributions: Sequence[Mixture | Ranges],
    samples: Sequence[_RenderSample],
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield micro-batches of (renders, labels) in order, with one call of `render` per object."""
    settings = runtime()
    for batch in batched(samples, settings.batch_size, strict=False):
        viewpoints = [distributions[sample.source_index].sample(1, sample.seed) for sample in batch]
        rows_by_object: dict[int, list[int]] = {}
        for row, sample in enumerate(batch):
            rows_by_object.setdefault(sample.object_index, []).append(row)
        images: dict[int, Tensor] = {}
        for index, rows in rows_by_object.items():
            renderable, _ = labelled_objects[index]
            object_viewpoints = torch.cat([viewpoints[row] for row in rows])
            renders = render_to_device(renderable, object_viewpoints, settings.device)
            images.update(zip(rows, renders, strict=True))
        labels = [labelled_objects[sample.object_index][1] for sample in batch]
        yield torch.stack([images[row] for row in range(len(batch))]), torch.tensor(labels)


def _accumulate_gradients(
    model: nn.Module,
    to_logits: LogitTransform,
    batches: Iterable[tuple[Tensor, Tensor]],
    divisor: int,
    teacher: nn.Module | None = None,
    weight: float = 1.0,
) -> Tensor:
    """Backpropagate `weight` / `divisor` times the summed cross-entropy of `batches`.

    The targets are the labels or, given a `teacher`, its temperature-scaled probabilities.

    Returns:
        The loss, detached and still on the device.
    """
    device = runtime().device
    temperature = 1.0 if teacher is None else DISTILLATION_TEMPERATURE
    losses = []
    for images, labels in batches:
        inputs = move_to_device(images, device)
        with torch.enable_grad(), make_training_autocast():
            if teacher is None:
                targets = move_to_device(labels, device)
            else:
                targets = (to_logits(teacher(inputs)) / temperature).softmax(1)
            loss = F.cross_entropy(to_logits(model(inputs)) / temperature, targets, reduction="sum")
            loss = loss * weight * temperature**2 / divisor
        loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()
