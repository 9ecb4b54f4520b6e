"""Natural evolution strategies on a mixture: maximize E[loss] + λ·entropy from losses alone."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fmc_utils.attacks.mixture import (
    Mixture,
    get_coordinate_layout,
    latents_to_viewpoints,
    sample_uniform_viewpoints,
    viewpoints_to_latents,
)
from fmc_utils.attacks.victim import MAX_BUDGET, Victim
from fmc_utils.rendering.camera import Ranges
from fmc_utils.utils.validation import validate_integer

LOG_STD_BOUNDS = (math.log(0.01), 0.0)  # above σ = 1, tanh concentrates samples at a range's bounds
MAX_ABSOLUTE_MEAN = 3.0  # tanh saturates beyond this
MIN_LOG_WEIGHT = -12
MAX_COMPONENT_COUNT = 200
INITIAL_MEAN_SCALE = 0.5
INITIAL_BOUNDED_STD = 0.75
INITIAL_PERIODIC_STD = 0.5  # for one component; divided by the fourth root of their number


@dataclass(frozen=True)
class NES:
    """The paper's GMVFool search: natural evolution strategies on the cross-entropy.

    It needs a budget of about 5,000 renders. ViewFool is `NES(1, 0.01, samples=51)`.

    Attributes:
        components: The number of Gaussians in the mixture, from 1 to 200.
        entropy_weight: The non-negative weight λ in the objective E[cross-entropy] + λ·entropy.
        samples: The number of renders per step, at least 2.
        rates: The learning rates of the mixture's logits, means and log standard deviations.

    Raises:
        ValueError: If `components`, `entropy_weight` or `samples` is out of range.
    """

    components: int = 15
    entropy_weight: float = 0.05
    samples: int = 100
    rates: tuple[float, float, float] = (0.5, 0.3, 0.3)

    def __post_init__(self) -> None:
        validate_search_settings(self.components, self.entropy_weight)
        validate_integer("samples", self.samples, minimum=2, maximum=MAX_BUDGET)

    def __call__(
        self,
        victim: Victim,
        ranges: Ranges,
        budget: int,
        rng: np.random.Generator,
        start: Mixture | None,
    ) -> Iterator[Mixture]:
        """Run the search. `gmvfool` calls this method.

        Args:
            victim: The model and object to query.
            ranges: The bounds of the viewpoints.
            budget: The total number of renders.
            rng: The random number generator.
            start: The initial mixture, or None for a random one of `components` Gaussians.

        Yields:
            The mixture after each step.
        """
        mixture = start or _initialize_mixture(ranges, self.components, rng)
        while len(victim.views) < budget:
            sample_count = min(self.samples, budget - len(victim.views))
            mixture = update_mixture(
                mixture, victim.query_loss, sample_count, self.entropy_weight, self.rates, rng
            )
            yield mixture


def validate_search_settings(components: int, entropy_weight: float) -> None:
    """Raise ValueError if a setting that `NES` and `Surrogate` share is out of range."""
    validate_integer("components", components, maximum=MAX_COMPONENT_COUNT)
    if not 0 <= entropy_weight < math.inf:
        raise ValueError(f"entropy_weight must be non-negative and finite, got {entropy_weight!r}")


def _initialize_mixture(ranges: Ranges, component_count: int, rng: np.random.Generator) -> Mixture:
    """Create components with random means, which together cover `ranges` about uniformly."""
    viewpoints = sample_uniform_viewpoints(ranges, component_count, rng)
    latents = viewpoints_to_latents(ranges, viewpoints)
    is_periodic = get_coordinate_layout(ranges).is_periodic
    mean_scale = INITIAL_MEAN_SCALE if component_count > 1 else 0
    means = torch.where(is_periodic, latents, latents * mean_scale)
    periodic_std = INITIAL_PERIODIC_STD / component_count**0.25
    stds = torch.where(is_periodic, periodic_std, INITIAL_BOUNDED_STD).double().expand_as(means)
    return Mixture(ranges, means.new_zeros(component_count), means, stds.log())


def compute_natural_gradients(
    mixture: Mixture, fitness: Tensor, component_indices: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Estimate the natural gradients of the expected fitness.

    Args:
        mixture: The mixture that the samples were drawn from.
        fitness: The fitness of each sample, [N].
        component_indices: The component of each sample, [N], from `Mixture.sample_latents`.
        noise: The standard normal noise of each sample, [N, D], from the same call.

    Returns:
        The gradients for the logits [K], the means [K, D] and the log standard deviations [K, D].
    """
    membership = F.one_hot(component_indices, len(mixture.logits)).double()
    sample_counts = membership.sum(0)
    # The paper's γ / ω, with the empirical mixture weights of this sample as ω.
    sample_weights = membership / sample_counts.clamp(min=1)
    component_fitness = sample_weights.T @ fitness
    advantages = sample_weights * (fitness - component_fitness[component_indices])[:, None]
    logit_gradient = torch.where(sample_counts > 0, component_fitness - fitness.mean(), 0)
    mean_gradient = mixture.log_stds.exp() * (advantages.T @ noise)
    log_std_gradient = advantages.T @ (noise.square() - 1) / 2
    return logit_gradient, mean_gradient, log_std_gradient


def update_mixture(
    mixture: Mixture,
    compute_loss: Callable[[Tensor], Tensor],
    sample_count: int,
    entropy_weight: float,
    learning_rates: tuple[float, float, float],
    rng: np.random.Generator,
) -> Mixture:
    """Take one natural-gradient ascent step on E[loss] + `entropy_weight`·entropy.

    Args:
        mixture: The current mixture.
        compute_loss: Maps viewpoints [N, 6] to the losses [N] to maximize.
        sample_count: The number of viewpoints to evaluate, drawn in antithetic pairs.
        entropy_weight: The weight of the entropy.
        learning_rates: The step sizes of the logits, the means and the log standard deviations.
        rng: The random number generator.

    Returns:
        The updated mixture.
    """
    latents, component_indices, noise = mixture.sample_latents(sample_count, rng, antithetic=True)
    losses = compute_loss(latents_to_viewpoints(mixture.ranges, latents))
    fitness = losses - entropy_weight * mixture.compute_latent_log_density(latents)
    # Standardizing makes the learning rates independent of the scale of the loss.
    fitness = fitness / fitness.std(correction=0).clamp(min=1e-9)
    gradients = compute_natural_gradients(mixture, fitness, component_indices, noise)
    logit_step, mean_step, log_std_step = (
        rate * gradient for rate, gradient in zip(learning_rates, gradients, strict=True)
    )
    return Mixture(
        mixture.ranges,
        (mixture.logits + logit_step).log_softmax(0).clamp(min=MIN_LOG_WEIGHT),
        (mixture.means + mean_step).clamp(-MAX_ABSOLUTE_MEAN, MAX_ABSOLUTE_MEAN),
        (mixture.log_stds + log_std_step).clamp(*LOG_STD_BOUNDS),
    )
