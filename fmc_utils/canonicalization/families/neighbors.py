"""Adjacency between the candidates of a fine grid, which the gate uses to find energy basins."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

MAX_COARSE_COUNT = 8  # a grid with at most this many candidates is coarse
MAX_COARSE_AXIS_COUNT = 4  # a parameter with at most this many values is categorical
RADIUS_FRACTION = 1 / 24  # of an axis: 15° of a full circle
MIN_RADIUS = 1.25  # in steps along an axis
SCATTERED_RADIUS = 2.5  # in mean distances between candidates that form no regular grid
MAX_SCATTERED_FRACTION = 1 / 6  # of an axis
CATEGORICAL_RADIUS = 0.5  # in steps; below 1, so that distinct values are never adjacent
MAX_NEIGHBOR_DISTANCE = 1 + 1e-9  # in graph coordinates, with a tolerance for rounding
MAX_WRAPAROUND_RATIO = 1.5  # of a periodic axis's end-to-end distance to that between neighbors


@dataclass(frozen=True)
class NeighborGraph:
    """Candidates are adjacent if their coordinates differ by at most 1 along every axis.

    Attributes:
        coordinates: [N, D], from 0 up to `extents`.
        extents: [D], the length of each axis, which is its period if it is periodic.
        is_periodic: Whether an axis wraps around. Takes the axis and a candidate's index, and is
            called only if the result can affect a component.
    """

    coordinates: np.ndarray
    extents: np.ndarray
    is_periodic: Callable[[int, int], bool]

    def find_component(self, index: int, included: Tensor) -> tuple[Tensor, Tensor]:
        """Find the connected component of candidate `index` among the `included` candidates.

        Args:
            index: The candidate to start from. It is always part of the component.
            included: Boolean mask [N] of the candidates that a path may pass through.

        Returns:
            Boolean masks [N] of the component, and of the component with its neighbors.
        """
        from scipy.spatial import KDTree

        mask = included.numpy().copy()
        mask[index] = True
        periods = self._get_periods(index, mask)
        reached = np.arange(len(mask)) == index
        frontier = np.array([index])
        while len(frontier):
            remaining = np.flatnonzero(~reached)
            tree = KDTree(self.coordinates[frontier], boxsize=periods)
            distances, _ = tree.query(
                self.coordinates[remaining], p=np.inf, distance_upper_bound=MAX_NEIGHBOR_DISTANCE
            )
            neighbors = remaining[np.isfinite(distances)]
            reached[neighbors] = True
            frontier = neighbors[mask[neighbors]]
        return torch.from_numpy(reached & mask), torch.from_numpy(reached)

    def _get_periods(self, index: int, mask: np.ndarray) -> np.ndarray:
        """Return each axis's period, padded so that nothing wraps where the axis isn't periodic."""
        periods = self.extents + 2
        for axis, values in enumerate(self.coordinates[mask].T):
            wraparound_gap = self.extents[axis] - np.ptp(values)
            if wraparound_gap <= MAX_NEIGHBOR_DISTANCE and self.is_periodic(axis, index):
                periods[axis] = self.extents[axis]
        return periods


def build_angle_graph(angles: Tensor, radius: float) -> NeighborGraph:
    """Connect the `angles` that are at most `radius` degrees apart on the circle."""
    extent = 360 / radius
    coordinates = (angles.double().numpy()[:, None] % 360 / radius) % extent
    return NeighborGraph(coordinates, np.array([extent]), lambda axis, index: True)


def build_grid_graph(
    tried: Tensor, render_thumbnail: Callable[[Tensor], Tensor]
) -> NeighborGraph | None:
    """Connect nearby parameters, whatever their order, units and spacing.

    Args:
        tried: The parameters, [N] or [N, D].
        render_thumbnail: Maps one row of `tried` to a small transformed test pattern. An axis is
            periodic if the patterns at its two ends are as similar as adjacent ones.

    Returns:
        The graph, or None if every parameter has so few values that it counts as categorical.
    """
    table = tried.reshape(len(tried), -1)
    axes = [column.double().round(decimals=9).unique(return_inverse=True) for column in table.T]
    ranks = np.stack([inverse.numpy() for _, inverse in axes], 1)
    counts = ranks.max(0) + 1
    is_fine = counts > MAX_COARSE_AXIS_COUNT
    if len(table) <= MAX_COARSE_COUNT or not is_fine.any():
        return None
    radii = np.maximum(RADIUS_FRACTION * counts, MIN_RADIUS)
    if math.prod(counts.tolist()) > 2 * len(table):
        fraction = SCATTERED_RADIUS * len(table) ** (-1 / is_fine.sum())
        radii = np.maximum(radii, min(fraction, MAX_SCATTERED_FRACTION) * counts)
    radii = np.where(is_fine, radii, CATEGORICAL_RADIUS)

    def is_periodic(axis: int, index: int) -> bool:
        def render_at(rank: int) -> Tensor:
            params = table[index].clone()
            params[axis] = table[int(np.argmax(ranks[:, axis] == rank)), axis]
            return render_thumbnail(params.view(tried.shape[1:]))

        last = int(counts[axis]) - 1
        step = min(int(radii[axis]), last)
        start, after_start, before_end, end = map(render_at, (0, step, last - step, last))
        step_distance = max(float(start.dist(after_start)), float(end.dist(before_end)))
        return float(start.dist(end)) < MAX_WRAPAROUND_RATIO * step_distance

    return NeighborGraph(ranks / radii, counts / radii, is_periodic)
