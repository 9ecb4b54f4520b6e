"""The defenses that evaluations compare: what each one predicts, and how that is applied."""

from torch import Tensor

from fmc_utils.canonicalization.core import canonicalize
from fmc_utils.canonicalization.families.base import Family, ParamsLike
from fmc_utils.canonicalization.result import ArrayResult
from fmc_utils.canonicalization.stages import Energies, Searches
from fmc_utils.images.io import ImageLike, Images

USES_GATE = {"FMC": False, "ours": True, "ours, no gate": False}


def run_defense(
    family: Family, images: Images, method: str, energy: Energies = None, search: Searches = None
) -> ArrayResult:
    """Canonicalize images as one of the compared methods does.

    Args:
        family: The transformations to undo.
        images: One image or several, as for `canonicalize`.
        method: "ours", which uses the gate; or "FMC" or "ours, no gate", which don't.
        energy: The energy, by default the family's probe. FMC requires one, its `ClassEnergy`.
        search: The search, by default the family's for `energy`.

    Returns:
        The result of `canonicalize`.

    Raises:
        ValueError: If `method` is unknown, or is "FMC" without an energy.
    """
    if method not in USES_GATE:
        raise ValueError(f"method must be one of {list(USES_GATE)}, got {method!r}")
    if method == "FMC" and energy is None:
        raise ValueError("energy must be given if method is 'FMC', got None")
    return canonicalize(images, family, energy, search, gate=USES_GATE[method])


def apply_correction(family: Family, image: ImageLike, method: str, params: ParamsLike) -> Tensor:
    """Apply a method's correction. Only ours and the oracle also restore clipped highlights.

    Args:
        family: The transformations to undo.
        image: One corrupted image.
        method: The name of the method that predicted `params`.
        params: The parameters of `family` to apply.

    Returns:
        The classifier's input, [3, H', W'] in [0, 1].
    """
    if method in ("ours", "oracle"):
        return family.correct(image, params)
    return family(image, params)
