"""A search that runs NES on a Gaussian process of the classifier's margins, to save renders."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.gaussian_process.kernels import Matern, WhiteKernel
from torch import Tensor

from fmc_utils.attacks import nes
from fmc_utils.attacks.mixture import (
    Mixture,
    embed_viewpoints,
    get_coordinate_layout,
    latents_to_viewpoints,
    sample_uniform_viewpoints,
    viewpoints_to_latents,
)
from fmc_utils.attacks.victim import Victim
from fmc_utils.rendering.camera import Ranges
from fmc_utils.utils.gaussian_process import GaussianProcess
from fmc_utils.utils.process_state import PROCESS_STATE_LOCK

# Rendering.
MAX_ROUND_COUNT = 8
BUDGET_PER_EXTRA_ROUND = 40
EXPLORATION_LOG_STD = 0.25  # added to log σ, so that renders cover a failing region's boundary

# The Gaussian process.
MAX_GP_SAMPLES = 1500  # renders that it is conditioned on
MAX_KERNEL_FIT_SAMPLES = 350  # renders that its hyperparameters are fitted to
MAX_ABSOLUTE_MARGIN = 1e6
MIN_STD = 1e-12
TARGET_MARGIN_QUANTILE = 0.1

# Initialization of the mixture.
CANDIDATE_COUNT = 4000
MIN_CANDIDATE_TEMPERATURE = 0.1
CLUSTER_DISTANCE_PENALTY = 8
MAX_INITIAL_MEAN = 1.5
INITIAL_PERIODIC_STD = 0.15
INITIAL_BOUNDED_STD = 0.4

# NES on the Gaussian process.
NES_SAMPLE_COUNT = 1000
NES_STEP_COUNT = 15
FINAL_NES_STEP_COUNT = 60
INITIAL_LEARNING_RATE = 0.8
FINAL_LEARNING_RATE = 0.2


@dataclass(frozen=True)
class Surrogate:
    """The default search: maximizes P(misclassification) + `entropy_weight`·entropy.

    Each of up to eight rounds renders viewpoints, fits a Gaussian process to all margins so far,
    and runs NES on that model, which needs no further renders.

    Attributes:
        components: The number of Gaussians in the mixture, from 1 to 200.
        entropy_weight: The non-negative weight of the entropy. A larger weight gives more varied
            viewpoints, of which fewer are misclassified.

    Raises:
        ValueError: If `components` or `entropy_weight` is out of range.
    """

    components: int = 15
    entropy_weight: float = 0.01

    def __post_init__(self) -> None:
        nes.validate_search_settings(self.components, self.entropy_weight)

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
            start: A mixture that supplies half of the first round's viewpoints. If None, they are
                all uniform.

        Yields:
            The mixture after each round.
        """
        margin_model = _MarginModel(ranges)
        mixture = start
        for round_index, cumulative_budget in enumerate(_get_cumulative_budgets(budget)):
            render_count = cumulative_budget - len(victim.views)
            if mixture is None:
                uniform_count = render_count
            elif round_index == 0:
                uniform_count = render_count // 2
            else:
                uniform_count = render_count // 10
            viewpoints = sample_uniform_viewpoints(ranges, uniform_count, rng)
            if mixture is not None:
                mixture_viewpoints = _sample_widened(mixture, render_count - uniform_count, rng)
                viewpoints = torch.cat([viewpoints, mixture_viewpoints])
            victim.query_loss(viewpoints)

            margins = victim.margins.clamp(-MAX_ABSOLUTE_MARGIN, MAX_ABSOLUTE_MARGIN)
            new_margins = margins[-render_count:]
            if round_index == 0:
                margin_model.prior_mean = float(new_margins[: uniform_count or render_count].mean())
                error_std = float(new_margins.std(correction=0)) / 2
            else:
                # These residuals are held out: the model has not been fitted to this round yet.
                residuals = margin_model.predict_margins(viewpoints) - new_margins
                error_std = float(residuals.square().mean().sqrt())
            margin_model.fit(victim.views, margins, rng, optimize_kernel=round_index % 2 == 0)

            # If few or no viewpoints are misclassified, target the smallest margins instead of 0.
            target_margin = max(float(new_margins.quantile(TARGET_MARGIN_QUANTILE)), 0)
            objective = partial(margin_model.predict_probability_below, target_margin, error_std)
            mixture = self._initialize_mixture(objective, ranges, victim.views, rng)
            step_count = FINAL_NES_STEP_COUNT if cumulative_budget == budget else NES_STEP_COUNT
            for rate in np.linspace(INITIAL_LEARNING_RATE, FINAL_LEARNING_RATE, step_count):
                learning_rates = (rate, rate, rate / 2)
                mixture = nes.update_mixture(
                    mixture, objective, NES_SAMPLE_COUNT, self.entropy_weight, learning_rates, rng
                )
            yield mixture

    def _initialize_mixture(
        self,
        objective: Callable[[Tensor], Tensor],
        ranges: Ranges,
        rendered_viewpoints: Tensor,
        rng: np.random.Generator,
    ) -> Mixture:
        """Put a component on each cluster of high `objective`, to cover every failing region."""
        uniform_viewpoints = sample_uniform_viewpoints(ranges, CANDIDATE_COUNT, rng)
        candidates = torch.cat([uniform_viewpoints, rendered_viewpoints[-MAX_GP_SAMPLES:]])
        temperature = max(self.entropy_weight, MIN_CANDIDATE_TEMPERATURE)
        weights = (objective(candidates) / temperature).softmax(0).numpy()
        embeddings = embed_viewpoints(ranges, candidates)
        kmeans = KMeans(self.components, random_state=int(rng.integers(2**31)))
        with PROCESS_STATE_LOCK:  # KMeans replaces the warning filters and BLAS's thread limit
            distances = kmeans.fit_transform(embeddings, sample_weight=weights)
        scores = np.log(weights + 1e-300)[:, None] - CLUSTER_DISTANCE_PENALTY * distances**2
        representatives = candidates[scores.argmax(0)]
        means = viewpoints_to_latents(ranges, representatives).nan_to_num()
        means = means.clamp(-MAX_INITIAL_MEAN, MAX_INITIAL_MEAN)
        is_periodic = get_coordinate_layout(ranges).is_periodic
        stds = torch.where(is_periodic, INITIAL_PERIODIC_STD, INITIAL_BOUNDED_STD).double()
        return Mixture(ranges, means.new_zeros(len(means)), means, stds.expand_as(means).log())


def _get_cumulative_budgets(budget: int) -> list[int]:
    """Return the render count after each round. The first of several takes a fifth of `budget`."""
    round_count = min(MAX_ROUND_COUNT, 1 + budget // BUDGET_PER_EXTRA_ROUND)
    totals = np.unique(np.linspace(budget / 5, budget, round_count).round())
    return [*totals[totals > 0][:-1].astype(int), budget]


def _sample_widened(mixture: Mixture, count: int, rng: np.random.Generator) -> Tensor:
    """Sample viewpoints [count, 6] from `mixture` with increased standard deviations."""
    log_stds = (mixture.log_stds + EXPLORATION_LOG_STD).clamp(*nes.LOG_STD_BOUNDS)
    latents, _, _ = replace(mixture, log_stds=log_stds).sample_latents(count, rng)
    return latents_to_viewpoints(mixture.ranges, latents)


class _MarginModel:
    """A Gaussian process from viewpoints to margins, which is `prior_mean` far from any render."""

    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.prior_mean = 0.0
        embedding_size = embed_viewpoints(ranges, ranges.sample(1)).shape[1]
        matern = Matern(np.ones(embedding_size), length_scale_bounds=(0.05, 50), nu=1.5)
        self.kernel = 1.0 * matern + WhiteKernel(0.05, noise_level_bounds=(1e-3, 1))

    def fit(
        self, viewpoints: Tensor, margins: Tensor, rng: np.random.Generator, optimize_kernel: bool
    ) -> None:
        """Condition on a random subset of the renders, after refitting the kernel if requested."""
        self.margin_std = max(float(margins.std(correction=0)), MIN_STD)
        inputs = embed_viewpoints(self.ranges, viewpoints)
        targets = (margins.numpy() - self.prior_mean) / self.margin_std
        permutation = rng.permutation(len(inputs))
        if optimize_kernel:
            subset = permutation[:MAX_KERNEL_FIT_SAMPLES]
            self.kernel = GaussianProcess(self.kernel).fit(inputs[subset], targets[subset]).kernel_
        subset = permutation[:MAX_GP_SAMPLES]
        self.regressor = GaussianProcess(self.kernel, optimizer=None)
        self.regressor.fit(inputs[subset], targets[subset])

    def predict_margins(self, viewpoints: Tensor) -> Tensor:
        """Return the posterior mean of the margins [N] at viewpoints [N, 6]."""
        standardized = self.regressor.predict_mean(embed_viewpoints(self.ranges, viewpoints))
        return torch.from_numpy(standardized * self.margin_std + self.prior_mean)

    def predict_probability_below(
        self, target_margin: float, error_std: float, viewpoints: Tensor
    ) -> Tensor:
        """Return P(margin < `target_margin`) [N], for Gaussian errors of `error_std`."""
        z_scores = (target_margin - self.predict_margins(viewpoints)) / max(error_std, MIN_STD)
        return torch.special.ndtr(z_scores)
