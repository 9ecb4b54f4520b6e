"""The success rate of viewpoint attacks, and the selection of objects that are hard to attack."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from fmc_utils.attacks.victim import Classifier, Renderable, view_logits
from fmc_utils.datasets.objects import Asset
from fmc_utils.rendering.camera import Ranges

SCREENING_VIEW_COUNT = 15
HARD_OBJECT_THRESHOLD = 34.0  # percent: at most 5 of the 15 screening views are misclassified
# The attacks' hyperparameters were tuned on these objects.
TUNING_OBJECT_FILENAMES = ("ycb_power_drill.glb", "blendswap_cc0_crate.glb", "scopia_cup.glb")


def compute_attack_success_rate(
    renderable: Renderable, model: Classifier, label: int, viewpoints: Tensor
) -> float:
    """Compute the percentage of viewpoints from which a model misclassifies an object.

    Args:
        renderable: A mesh, a radiance field or another object with a `render` method.
        model: A classifier from images [B, 3, H, W] in [0, 1] to logits [B, classes].
        label: The index of the object's true class.
        viewpoints: Viewpoints of shape [N, 6], as from `Attack.sample` or `Ranges.sample`.

    Returns:
        The success rate in percent, from 0 to 100.

    Raises:
        ValueError: If `viewpoints` or the model's output has the wrong shape, or is not finite.
    """
    predictions = view_logits(renderable, model, viewpoints).argmax(1)
    return 100 * float((predictions != label).float().mean())


def compute_random_success_rate(asset: Asset, model: Classifier, seed: int = 0) -> float:
    """Compute the success rate of 15 uniformly random viewpoints, for `select_hard_objects`.

    Args:
        asset: The labelled object to load and render.
        model: A classifier from images [B, 3, H, W] in [0, 1] to logits [B, classes].
        seed: The experiment's seed. The viewpoints are drawn with `seed + 1`, so that they differ
            from those of `Ranges().sample(n, seed)`, on which the object may be evaluated.

    Returns:
        The success rate in percent, from 0 to 100.
    """
    viewpoints = Ranges().sample(SCREENING_VIEW_COUNT, seed + 1)
    return compute_attack_success_rate(asset.load(), model, asset.label, viewpoints)


def select_hard_objects(
    assets: Sequence[Asset],
    success_rates: Iterable[float],
    *,
    threshold: float = HARD_OBJECT_THRESHOLD,
    exclude_tuning_objects: bool = True,
) -> Iterator[Asset]:
    """Select the objects that random viewpoints seldom cause a model to misclassify.

    Args:
        assets: The candidate objects.
        success_rates: One result of `compute_random_success_rate` per asset, in percent. It is
            consumed lazily, so a generator renders only as many objects as the caller needs.
        threshold: An object is selected if its success rate is below this percentage.
        exclude_tuning_objects: Whether to skip the three objects that the attacks were tuned on.

    Yields:
        The selected assets, in their original order.

    Raises:
        ValueError: If `assets` and `success_rates` differ in length.
    """
    for asset, success_rate in zip(assets, success_rates, strict=True):
        if exclude_tuning_objects and asset.name.endswith(TUNING_OBJECT_FILENAMES):
            continue
        if success_rate < threshold:
            yield asset
