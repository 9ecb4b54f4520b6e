import numpy as np
import torch

import fmc_utils as fmc
from fmc_utils.attacks.mixture import latents_to_viewpoints
from fmc_utils.attacks.nes import compute_natural_gradients

ENTROPY_WEIGHT = 0.3


def compute_fitness(mixture, latents):
    _, azimuth, polar, distance, x, _ = latents_to_viewpoints(mixture.ranges, latents).T
    loss = azimuth.deg2rad().sin() + (polar / 70) ** 2 + x * distance
    return loss - ENTROPY_WEIGHT * mixture.compute_latent_log_density(latents)


def test_compute_natural_gradients_matches_autograd(make_random_mixture):
    mixture = make_random_mixture(fmc.Ranges(), 1)
    rng = np.random.default_rng(0)
    latents, component_indices, noise = mixture.sample_latents(400_000, rng, antithetic=True)
    fitness = compute_fitness(mixture, latents)
    natural_gradients = compute_natural_gradients(mixture, fitness, component_indices, noise)

    logits = mixture.logits.clone().requires_grad_()
    means = mixture.means.clone().requires_grad_()
    log_stds = mixture.log_stds.clone().requires_grad_()
    differentiable_mixture = fmc.Mixture(mixture.ranges, logits, means, log_stds)
    weights = logits.softmax(0)
    stds = log_stds.exp()
    component_fitness = [
        compute_fitness(differentiable_mixture, mean + std * noise[:100_000]).mean()
        for mean, std in zip(means, stds, strict=True)
    ]
    mean_fitness = weights @ torch.stack(component_fitness)
    gradients = torch.autograd.grad(mean_fitness, [logits, means, log_stds])
    fisher_diagonals = (weights, weights[:, None] / stds**2, 2 * weights[:, None])
    for actual, gradient, fisher in zip(
        natural_gradients, gradients, fisher_diagonals, strict=True
    ):
        torch.testing.assert_close(actual, (gradient / fisher).detach(), atol=0.02, rtol=0.03)
