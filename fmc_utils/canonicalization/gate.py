"""Select a candidate from the energies, and compute its confidence."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from fmc_utils.canonicalization.families.base import Family
from fmc_utils.canonicalization.families.neighbors import NeighborGraph

IDENTITY_LOG_PRIOR = 1.5  # nats by which a change must beat the unchanged image
MIN_MARGIN = 0.2  # nats; a symmetric image has two best candidates at least this close
BASIN_DEPTH = 1.5  # nats; a barrier this high separates two minima of a fine grid
TOLERANCE = 1e-6  # relative differences below this are ties
TEMPERATURES_PER_STD = 8  # an unknown temperature is the energies' std divided by this
MIN_TEMPERATURE = 1e-30  # avoids a division by zero if all energies are 0
GATE_METHODS = ("is_identity", "same_answer", "rivals", "preference")


def compute_log_posterior(energies: Tensor, temperature: float | None) -> Tensor:
    """Convert energies to log-probabilities, under a uniform prior.

    Args:
        energies: The energies of one image's candidates, [N], or of several, [B, N].
        temperature: The energy difference that equals one nat. If None, it is estimated from the
            standard deviation of `energies`, unless that is only rounding error.

    Returns:
        Float64 log-probabilities, in the shape of `energies`.
    """
    scale: float | Tensor
    if temperature is None:
        rounding_error = 100 * TOLERANCE * energies.abs().amax(-1, keepdim=True).double()
        std = energies.std(-1, correction=0, keepdim=True).double()
        scale = (std / TEMPERATURES_PER_STD).maximum(rounding_error).clamp(min=MIN_TEMPERATURE)
    else:
        scale = temperature
    return (-energies.double() / scale).log_softmax(-1)


def select_candidates(
    images: Sequence[Tensor],
    family: Family,
    tried: Tensor | Sequence[Tensor],
    energies: Tensor | Sequence[Tensor],
    temperature: float | None,
    gate: bool,
) -> tuple[Tensor, Tensor]:
    """Select one of the scored candidates of each image.

    Args:
        images: The B inputs, each [3, H, W].
        family: The family that `tried` belongs to.
        tried: The scored parameters, [B, N] or [B, N, D], or a list if N differs between images.
        energies: Their energies, [B, N], or a list.
        temperature: The energy's temperature, or None if it is unknown.
        gate: Whether to keep the identity unless another candidate is clearly best.

    Returns:
        The selected parameters, [B] or [B, D], and the float64 probabilities that they are
        correct, [B].

    Raises:
        ValueError: If an image's `tried` lacks the family's identity.
    """
    is_stacked = isinstance(tried, Tensor) and isinstance(energies, Tensor)
    if is_stacked and family.is_builtin(*GATE_METHODS):
        return _select_batch(
            images, family, cast(Tensor, tried), cast(Tensor, energies), temperature, gate
        )
    selections = [
        _select_batch([image], family, rows[None], row_energies[None], temperature, gate)
        for image, rows, row_energies in zip(images, tried, energies, strict=True)
    ]
    params, confidences = zip(*selections, strict=True)
    return torch.cat(params), torch.cat(confidences)


def _select_batch(
    images: Sequence[Tensor],
    family: Family,
    tried: Tensor,
    energies: Tensor,
    temperature: float | None,
    gate: bool,
) -> tuple[Tensor, Tensor]:
    """Apply the gate to all rows at once. A user's override of `GATE_METHODS` needs B = 1."""
    image_indices = torch.arange(len(images))
    flat_tried = tried.flatten(0, 1)

    def gather(values: Tensor, indices: Tensor) -> Tensor:
        return values[image_indices, indices]

    def compare(method: Callable[[Tensor, Tensor], Tensor], indices: Tensor) -> Tensor:
        """Compare each image's parameters with those at its index. Built-in methods broadcast."""
        params = gather(tried, indices)
        paired = params[0] if len(images) == 1 else params.repeat_interleave(tried.shape[1], 0)
        return method(flat_tried, paired).reshape(energies.shape)

    is_identity = family.is_identity(flat_tried).reshape(energies.shape)
    if not is_identity.any(1).all():
        raise ValueError(f"search must score the family's identity, {family.identity.tolist()}")
    log_probabilities = compute_log_posterior(energies, temperature)
    optional_graphs = map(family.build_neighbor_graph, images, tried, strict=True)
    graphs = {row: graph for row, graph in enumerate(optional_graphs) if graph is not None}
    indices = is_identity.int().argmax(1)

    if gate:
        scores = (log_probabilities.flatten() + family.preference(flat_tried)).view_as(energies)
        scores_with_prior = scores + torch.where(is_identity, IDENTITY_LOG_PRIOR, 0.0)
        best_scores, best = scores_with_prior.max(1)
        rivals = compare(family.rivals, best).clone()
        for row, graph in graphs.items():
            if best[row] != indices[row]:
                rivals[row] &= is_identity[row] | ~_find_basin(graph, scores[row], int(best[row]))
        is_beaten = best_scores[:, None] - scores_with_prior > MIN_MARGIN
        indices = best.where((is_beaten | ~rivals).all(1), indices)
        if temperature is not None:  # an estimate can't tell a near-tie from a real difference
            for row in graphs:
                indices[row] = _prefer_lossless(family, tried[row], scores[row], int(indices[row]))
    else:
        best_energies, best = energies.min(1)
        gains = gather(energies, indices) - best_energies
        indices = best.where(gains > TOLERANCE * energies.abs().amax(1), indices)

    equivalent = compare(family.same_answer, indices)
    if not family.defines("same_answer"):
        for row, graph in graphs.items():
            equivalent[row] |= _find_half_depth_basin(
                graph, log_probabilities[row], int(indices[row])
            )
    confidences = log_probabilities.exp().where(equivalent, 0).sum(1).clamp(max=1)
    return gather(tried, indices), confidences


def _prefer_lossless(family: Family, tried: Tensor, scores: Tensor, index: int) -> int:
    """Replace `index` by an equivalent candidate that needs no resampling, if it nearly ties."""
    eligible = family.is_lossless(tried) & family.same_answer(tried, tried[index])
    eligible &= scores > scores[index] - BASIN_DEPTH
    return int(eligible.nonzero()[0]) if eligible.any() else index


def _find_basin(graph: NeighborGraph, scores: Tensor, index: int) -> Tensor:
    """Return the mask of candidates that share the optimum of `index`, and so aren't rivals."""
    _, basin = graph.find_component(index, scores > scores[index] - BASIN_DEPTH)
    if basin.all():  # the optima repeat all over the grid, so none is singled out
        return torch.zeros_like(basin)
    return basin


def _find_half_depth_basin(graph: NeighborGraph, scores: Tensor, index: int) -> Tensor:
    """Find the candidates around `index` whose score is nearer to its score than to the median.

    Those that clearly beat it are excluded: an identity on a basin's slope isn't its optimum.

    Returns:
        A Boolean mask, [N].
    """
    lower_bound = (scores[index] + scores.median()) / 2
    upper_bound = scores[index] + IDENTITY_LOG_PRIOR + MIN_MARGIN
    return graph.find_component(index, (scores > lower_bound) & (scores <= upper_bound))[0]
