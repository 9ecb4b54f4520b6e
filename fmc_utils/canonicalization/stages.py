"""Resolve the `family`, `energy` and `search` arguments into one stage per family."""

from collections.abc import Sequence
from typing import NamedTuple

from fmc_utils.canonicalization.energies.base import Energy, EnergyFunction, as_energy
from fmc_utils.canonicalization.families.base import Family
from fmc_utils.canonicalization.searches import Search

type Families = Family | Sequence[Family]
type Energies = EnergyFunction | Sequence[EnergyFunction | None] | None
type Searches = Search | Sequence[Search | None] | None


class Stage(NamedTuple):
    """A family, with the energy and the search that canonicalize it."""

    family: Family
    energy: Energy
    search: Search


def resolve_stages(family: Families, energy: Energies, search: Searches, gate: bool) -> list[Stage]:
    """Pair each family with an energy and a search.

    Args:
        family: A family, or a list of families.
        energy: An energy, a list with one per family, or None for the defaults.
        search: A search, a list with one per family, or None for the defaults.
        gate: Whether the gate is enabled, which can affect the default search.

    Returns:
        One stage per family, in order.

    Raises:
        TypeError: If `family` is neither a family nor a non-empty list of families.
        ValueError: If a list has the wrong length, a family has no energy, or a probe is given
            for a family that it wasn't fitted for.
    """
    members = family if isinstance(family, list | tuple) else [family]
    families = [member for member in members if isinstance(member, Family)]
    if not families or len(families) < len(members):
        raise TypeError(
            f"family must be a Family, such as Rotation(8), or a list of families, got {family!r}"
        )
    energies = _resolve_energies(families, energy)
    searches = _resolve_searches(families, energies, search, gate)
    return list(map(Stage, families, energies, searches, strict=True))


def _resolve_energies(families: Sequence[Family], energy: Energies) -> list[Energy]:
    if isinstance(energy, Sequence) and not isinstance(energy, str):
        _validate_length("energy", energy, families)
        entries = list(energy)
    elif energy is None or len(families) == 1:
        entries = [energy] * len(families)
    else:
        entries = [as_energy(energy).restrict_to(family) for family in families]
        if all(entry is None for entry in entries):
            _validate_targets(as_energy(energy), families[0])

    energies = []
    for family, entry in zip(families, entries, strict=True):
        resolved = as_energy(family.get_default_energy() if entry is None else entry)
        _validate_targets(resolved, family)
        energies.append(resolved)
    return energies


def _resolve_searches(
    families: Sequence[Family], energies: Sequence[Energy], search: Searches, gate: bool
) -> list[Search]:
    pairs = list(zip(families, energies, strict=True))
    if isinstance(search, Sequence):
        _validate_length("search", search, families)
        entries = list(search)
    else:
        entries = [search] * len(pairs)
        if search is not None and hasattr(search, "supports"):
            supported = [search.supports(*pair) for pair in pairs]
            if any(supported):  # otherwise the search raises its own error
                entries = [search if is_supported else None for is_supported in supported]
    return [
        family.get_default_search(energy, gate) if entry is None else entry
        for (family, energy), entry in zip(pairs, entries, strict=True)
    ]


def _validate_length(name: str, entries: Sequence[object], families: Sequence[Family]) -> None:
    if len(entries) != len(families):
        raise ValueError(
            f"{name} must have one entry per family ({len(families)}), got {len(entries)}."
        )


def _validate_targets(energy: Energy, family: Family) -> None:
    if not energy.supports(family):
        targets = " and ".join(sorted(energy.targets - {family.target}))
        raise ValueError(
            f"energy has a probe for {targets}, but the family {type(family).__name__} changes "
            f"{family.target}: pass an energy for {family.target}, or None for the default."
        )
