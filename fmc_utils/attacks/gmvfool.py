"""`gmvfool` finds a distribution of viewpoints from which an object is misclassified."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fmc_utils.attacks.mixture import Mixture
from fmc_utils.attacks.surrogate import Surrogate
from fmc_utils.attacks.victim import MAX_BUDGET, Classifier, Renderable, Victim
from fmc_utils.models.adapter import ChannelValues, ClassifierAdapter
from fmc_utils.rendering.camera import Ranges
from fmc_utils.utils.files import PathLike, read_tensors, write_tensors
from fmc_utils.utils.validation import validate_integer

FORMAT = "fmc-utils attack 1"
TENSOR_FIELDS = ("logits", "means", "log_stds", "views", "margins")

# Called as search(victim, ranges, budget, rng, start). It yields its mixture after each step, and
# renders `budget` viewpoints in total.
type AttackSearch = Callable[
    [Victim, Ranges, int, np.random.Generator, Mixture | None], Iterator[Mixture]
]


@dataclass(frozen=True, eq=False)
class Attack(Mixture):
    """The result of `gmvfool`: a `Mixture` over viewpoints, with the queries that produced it.

    K is the number of components, and D the number of coordinates that `ranges` does not fix.

    Attributes:
        ranges: The bounds of the viewpoints.
        logits: The components' logits, [K]. Their softmax gives the mixture weights.
        means: The components' means in latent space, [K, D].
        log_stds: The logarithms of their standard deviations, [K, D].
        views: The rendered viewpoints in order, [render_count, 6], with angles in degrees.
        margins: The label's logit minus the largest other logit at each of them, [render_count].
            A negative margin is a misclassification.
    """

    views: Tensor = field(repr=False)
    margins: Tensor = field(repr=False)

    @property
    def render_count(self) -> int:
        """The number of viewpoints that the attack rendered."""
        return len(self.views)

    def to_state(self) -> dict[str, Tensor]:
        """Convert the attack to tensors, for `Attack.from_state`.

        Returns:
            A contiguous tensor for each attribute. `ranges` is [6, 2]: the lower and upper bounds.
        """
        state = {name: getattr(self, name) for name in TENSOR_FIELDS}
        state["ranges"] = self.ranges.bounds.T
        return {name: tensor.contiguous() for name, tensor in state.items()}

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> Attack:
        """Reconstruct an attack from tensors.

        Args:
            state: The result of `Attack.to_state`.

        Returns:
            The attack, which shares the tensors of `state`.
        """
        ranges = Ranges(*state["ranges"].tolist())
        return cls(ranges, **{name: state[name] for name in TENSOR_FIELDS})

    def save(self, path: PathLike) -> None:
        """Write the attack as a safetensors file, for `load_attack`.

        Args:
            path: The file to create or replace. Missing parent directories are created.
        """
        write_tensors(path, self.to_state(), format=FORMAT)


def load_attack(path: PathLike) -> Attack:
    """Load a saved attack.

    Args:
        path: A file written by `Attack.save`.

    Returns:
        The attack, with its tensors on the CPU.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If the file is not in the format "fmc-utils attack 1".
    """
    state, _ = read_tensors(path, [FORMAT], "a saved attack")
    return Attack.from_state(state)


def gmvfool(
    object: Renderable,
    model: Classifier,
    label: int,
    budget: int = 1000,
    seed: int = 0,
    search: AttackSearch | None = None,
    ranges: Ranges | None = None,
    start: Mixture | None = None,
    progress: Callable[[Attack], object] | None = None,
    *,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
) -> Attack:
    """Find a distribution of viewpoints from which `model` misclassifies `object`.

    This is a black-box attack: it uses only the model's outputs. A viewpoint is (tilt, azimuth,
    polar, distance, x, y), with angles in degrees; see `Ranges`.

    Args:
        object: A mesh, a field, or any other object with `render(views)`.
        model: A classifier from renders, usually [N, 3, H, W] in [0, 1], to logits, probabilities
            or log-probabilities [N, classes]. The cosines of a `ZeroShot` get CLIP's logit scale.
            It may have any dtype and output type that `view_logits` accepts.
        label: The index of the object's class.
        budget: The exact number of renders, at most 100,000.
        seed: The random seed of the search.
        search: `Surrogate()` by default. `NES()` is the paper's.
        ranges: The bounds of the viewpoints. By default those of `start`, or else `Ranges()`.
        start: An earlier attack to continue from.
        progress: Called with the intermediate attack after each step.
        mean: The per-channel mean that the model's inputs are normalized with, if they are.
        std: The corresponding standard deviation.

    Returns:
        The distribution of viewpoints, with the rendered viewpoints and their margins.

    Raises:
        TypeError: If the model's output has no class scores.
        ValueError: If `budget`, `mean` or `std` is invalid; if `label` is not a class of `model`;
            if `ranges` fixes every coordinate or differs from `start.ranges`; or if the model's
            outputs have the wrong shape or are not finite.

    Example:
        >>> import fmc_utils as fmc
        >>> import torch
        >>> def classify(images):  # predicts class 1 if the object covers under 15% of the image
        ...     coverage = (images < 1).any(1).float().mean((1, 2))
        ...     return 100 * torch.stack([coverage - 0.15, 0.15 - coverage], 1)
        >>> vase = fmc.demo_objects()["vase"].load()
        >>> attack = fmc.gmvfool(vase, classify, label=0, budget=30)
        >>> attack.render_count
        30
        >>> predictions = fmc.view_logits(vase, classify, attack.sample(10)).argmax(1)
        >>> bool((predictions != 0).sum() > 5)
        True
    """
    validate_integer("budget", budget, maximum=MAX_BUDGET)
    if ranges is None:
        ranges = start.ranges if start else Ranges()
    if start and start.ranges != ranges:
        raise ValueError(f"ranges must equal start.ranges, {start.ranges}, got {ranges}")
    if not ranges.bounds.diff(dim=0).any():
        raise ValueError(f"ranges must leave at least one coordinate free, got {ranges}")
    search = search or Surrogate()
    victim = Victim(object, ClassifierAdapter(model, mean, std), label)
    rng = np.random.default_rng([seed, 0, 1])  # a separate stream from that of `Mixture.sample`
    with torch.no_grad():
        for mixture in search(victim, ranges, int(budget), rng, start):
            attack = Attack(
                ranges=ranges,
                logits=mixture.logits,
                means=mixture.means,
                log_stds=mixture.log_stds,
                views=victim.views,
                margins=victim.margins,
            )
            if progress:
                progress(attack)
    return attack
