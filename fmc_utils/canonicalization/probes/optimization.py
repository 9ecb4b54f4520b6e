"""The optimization that fits the linear heads of the rotation probes."""

from collections.abc import Callable

import torch
from torch import Tensor

MAX_ITERATIONS = 60
MIN_FEATURE_STD = 1e-3  # avoids dividing a constant feature by zero


def fit_standardized_weights(
    features: Tensor,
    weight_shape: tuple[int, int],
    compute_loss: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Standardize features, then minimize a loss with L-BFGS, starting from zero weights.

    Args:
        features: Float features of shape [samples, views, D]. They are standardized in place,
            because a copy can take hundreds of megabytes.
        weight_shape: The shape of the weight matrix.
        compute_loss: Maps the weights and the standardized features to a scalar loss.

    Returns:
        The fitted weights, which apply to standardized features, and the mean and the standard
        deviation of each feature, both of shape [D].
    """
    mean = features.mean((0, 1))
    std = features.std((0, 1)).clamp(min=MIN_FEATURE_STD)
    features.sub_(mean).div_(std)

    weights = torch.zeros(weight_shape, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe")

    def evaluate_loss() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss(weights, features)
        loss.backward()
        return loss

    optimizer.step(evaluate_loss)
    return weights.detach(), mean, std
