"""Convert a classifier's outputs to logits, whether they are probabilities, cosines or logits."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fmc_utils.models.adapter import ClassifierAdapter
from fmc_utils.models.clip import ZeroShot

type LogitTransform = Callable[[Tensor], Tensor]

SUM_TOLERANCE = 1e-2  # of a row of probabilities, which may have been computed in bf16
COSINE_SUM_TOLERANCE = 1e-5  # where cosines are possible too: four of them sum to about 1


def infer_logit_transform(model: object, outputs: Tensor) -> LogitTransform:
    """Return the differentiable function that maps the outputs of `model` to logits.

    Args:
        model: The classifier. If it is or contains a `ZeroShot`, outputs in [−1, 1] are cosines,
            which get CLIP's logit scale.
        outputs: A sample of its outputs, [N, classes]. Non-negative rows that sum to 1 are
            probabilities. Log-probabilities are valid logits already.

    Returns:
        A function from outputs [N, classes] to logits of the same shape.
    """
    while isinstance(model, ClassifierAdapter):
        model = model.model
    zero_shot = _find_zero_shot(model)
    if zero_shot is not model:
        tolerance = SUM_TOLERANCE if zero_shot is None else COSINE_SUM_TOLERANCE
        if _is_distribution(outputs, tolerance):
            return _probabilities_to_logits
        if _is_distribution(outputs.exp(), tolerance):
            return keep_logits
    if zero_shot is not None and outputs.abs().max() <= 1 + SUM_TOLERANCE:
        return partial(torch.mul, other=zero_shot.clip.text.logit_scale.exp().item())
    return keep_logits


def keep_logits(outputs: Tensor) -> Tensor:
    """Return `outputs` unchanged, as they are logits already."""
    return outputs


def _probabilities_to_logits(probabilities: Tensor) -> Tensor:
    # A saturated softmax underflows to 0, whose logarithm would make losses infinite.
    return probabilities.clamp(min=torch.finfo(torch.float32).tiny).log()


def _is_distribution(rows: Tensor, tolerance: float) -> bool:
    return bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() <= tolerance).all())


def _find_zero_shot(model: object) -> ZeroShot | None:
    owner = getattr(model, "__self__", model)  # of a bound method, such as `forward`
    modules = owner.modules() if isinstance(owner, nn.Module) else ()
    return next((module for module in modules if isinstance(module, ZeroShot)), None)
