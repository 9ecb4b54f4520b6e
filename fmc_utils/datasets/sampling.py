"""Random sampling that depends on item names and a seed, and not on order."""

import hashlib
import os
from collections.abc import Sequence
from typing import Protocol

import numpy as np


class Named(Protocol):
    """An item with a stable name, such as a `Photo` or an `Asset`."""

    @property
    def name(self) -> str:
        """An identifier that is the same on every machine."""


def item_rng(name: str, *seed: int) -> np.random.Generator:
    """Create a random generator for one item, independent of item order and batching.

    Args:
        name: The item's name.
        *seed: Non-negative integers that select the random stream.

    Returns:
        A generator whose state depends only on `name` and `seed`.
    """
    digest = hashlib.sha256(os.fsencode(name)).digest()
    return np.random.default_rng([*seed, int.from_bytes(digest)])


def sample[Item: Named](
    photos: Sequence[Item], n: int | None, seed: int = 0, allow_fewer: bool = False
) -> list[Item]:
    """Select a random subset, by item name and regardless of order.

    For one seed, samples are nested: a smaller one is a subset of every larger one.

    Args:
        photos: Hashable items with a `name`, such as `Photo` or `Asset` instances.
        n: The number of items to select, or None for all.
        seed: The random seed.
        allow_fewer: Whether to return all items, and not raise, if there are fewer than `n`.

    Returns:
        The selected items, in their original order.

    Raises:
        ValueError: If `n` is below 1, or exceeds the number of items and `allow_fewer` is false.
    """
    if n is None or (allow_fewer and n >= len(photos)):
        return list(photos)
    if not 1 <= n <= len(photos):
        raise ValueError(f"n must be from 1 to the number of items ({len(photos)}), got {n}")
    shuffled = sorted(photos, key=lambda item: item_rng(item.name, seed, 1).random())
    selected = set(shuffled[:n])
    return [item for item in photos if item in selected]
