"""`canonicalize` joins a family, an energy and a search."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple, overload

import torch
from PIL import Image
from torch import Tensor

from fmc_utils.canonicalization.families.base import Family
from fmc_utils.canonicalization.frames import AppliedTransform
from fmc_utils.canonicalization.gate import select_candidates
from fmc_utils.canonicalization.result import (
    ArrayResult,
    BatchResult,
    ImageResult,
    Result,
    StagedArrayResult,
    StagedBatchResult,
    StagedImageResult,
    Tensors,
)
from fmc_utils.canonicalization.stages import Energies, Families, Searches, Stage, resolve_stages
from fmc_utils.images.io import ImageLike, Images, as_batch, as_image_batches
from fmc_utils.utils.batching import ImageBatch, map_groups, move_batch, stack_if_uniform
from fmc_utils.utils.files import PathLike


class _Selection(NamedTuple):
    """The search's traces and the gate's decisions for one batch."""

    tried: Tensors
    energies: Tensors
    evaluations: Sequence[int]
    params: Tensor
    confidences: Tensor
    transforms: list[tuple[AppliedTransform]]


@overload
def canonicalize(  # type: ignore[overload-overlap]  # a str is a path, not a sequence
    images: Image.Image | PathLike,
    family: Family,
    energy: Energies = None,
    search: Searches = None,
    gate: bool = True,
) -> ImageResult: ...
@overload
def canonicalize(  # type: ignore[overload-overlap]  # a str is a path, not a sequence
    images: Image.Image | PathLike,
    family: Sequence[Family],
    energy: Energies = None,
    search: Searches = None,
    gate: bool = True,
) -> StagedImageResult: ...
@overload
def canonicalize(
    images: Sequence[ImageLike],
    family: Family,
    energy: Energies = None,
    search: Searches = None,
    gate: bool = True,
) -> BatchResult: ...
@overload
def canonicalize(
    images: Sequence[ImageLike],
    family: Sequence[Family],
    energy: Energies = None,
    search: Searches = None,
    gate: bool = True,
) -> StagedBatchResult: ...
@overload
def canonicalize(
    images: Images,
    family: Family,
    energy: Energies = None,
    search: Searches = None,
    gate: bool = True,
) -> ArrayResult: ...
@overload
def canonicalize(
    images: Images,
    family: Sequence[Family],
    energy: Energies = None,
    search: Searches = None,
    gate: bool = True,
) -> StagedArrayResult: ...
def canonicalize(
    images: Images,
    family: Families,
    energy: Energies = None,
    search: Searches = None,
    gate: bool = True,
) -> Result:
    """Transform each image to its most typical candidate, the one with the lowest energy.

    A family defines the candidates, an energy scores them, and a search chooses which to score.

    Args:
        images: One RGB image: a tensor [3, H, W], an array [H, W], [H, W, 3] or [H, W, 4], a PIL
            image or a path. Or several: a tensor [B, 3, H, W], an array [B, H, W, C], or a list of
            images of any sizes. Values are uint8, or floats in [0, 1] without normalization.
        family: The transformations to undo, or a list of families to undo in order (put color
            before rotation). The families, with their parameters:
            - `Rotation(n)`: a multiple of 360 / n degrees, counter-clockwise.
            - `Rotation()`: any whole number of degrees.
            - `ColorCast()`: the log-chroma (u, v) of an illuminant.
            - `Contrast()`: log γ.
            - `NovelViews(generator)`: an (azimuth, elevation) offset in degrees.
            - `Family(transform, grid, identity)`: user-defined.
        energy: The energy to minimize, or a list with one per family. None selects the family's
            bundled probe; `NovelViews` and `Family` have none. Otherwise `load_probe(...)`,
            `ClassEnergy`, `DiffusionEnergy`, `SamEnergy`, `Energy`, a weighted sum of those, or any
            function from images [B, 3, H, W] to energies [B]. A single energy that contains a probe
            applies to that probe's family and to user-defined ones, and the other families of a
            list use their defaults.
        search: The search, or a list with one per family. None selects the family's default, as
            does a family in a list that a single search doesn't support. The searches:
            - `Exhaustive()`: the whole grid of any family.
            - `EarlyStop()`: the default for rotations with the upright probe and the gate.
            - `CoarseToFine()`: the default for `Rotation()` with another energy.
            - `Propose()`: the default for `ColorCast` and `Contrast` with their probes.
            - `Bayesian()`: their default with another energy.
            - `Orbit()`: the default for `NovelViews`.
        gate: Keep an image unchanged unless another candidate is clearly best. If False, the
            lowest energy always wins, as in the paper.

    Returns:
        A `Result`. For one image and one family, its fields are:

        - `image`: the selected candidate at full size, float32 [3, H', W'] in [0, 1].
        - `params`: the parameters that map the input to `image`, a number or a tuple.
        - `confidence`: the probability that `params` is correct (within 15° for more than 8
          angles). With the color and contrast probes, the probability that changing or keeping
          the image was correct. Only the probes are calibrated.
        - `tried`: the scored parameters, [N] or [N, D].
        - `energies`: their energies, [N].
        - `evaluations`: the number of images that were passed through a model.

        For several images, each field has one entry per image: a tensor, or a list if the shapes
        differ. For a list of families, `params`, `energies` and `tried` are tuples with an entry
        per family, confidences multiply, and evaluations add. The methods `invert_boxes`,
        `invert_points` and `invert_masks` map predictions on `image` back to the input.

    Raises:
        TypeError: If an argument has an unsupported type.
        ValueError: If an image is invalid, `energy` or `search` doesn't suit `family`, or the
            energy doesn't return one finite number per image.
        FileNotFoundError: If a path doesn't exist.

    Example:
        >>> import fmc_utils as fmc
        >>> image = fmc.demo_photos()["palace"].load(224)
        >>> rotated = image.rot90(1, (1, 2))
        >>> result = fmc.canonicalize(rotated, fmc.Rotation(4))
        >>> result.params, result.image.equal(image)
        (270.0, True)
        >>> fmc.canonicalize([image, rotated], fmc.Rotation(4)).params.tolist()
        [0.0, 270.0]
    """
    stage_fields = []
    stage_transforms = []
    for stage in resolve_stages(family, energy, search, gate):
        result = _run_stage(images, stage, gate)
        if isinstance(family, Family):
            return result
        images = result.image
        stage_transforms.append([transforms[0] for transforms in result.transforms])
        stage_fields.append(
            (result.params, result.confidence, result.energies, result.tried, result.evaluations)
        )
    params, confidences, energies, tried, evaluations = zip(*stage_fields, strict=True)
    return Result(
        image=result.image,
        params=params,
        confidence=math.prod(confidences),
        energies=energies,
        tried=tried,
        evaluations=sum(evaluations),
        transforms=list(zip(*stage_transforms, strict=True)),
        is_batch=result.is_batch,
    )


def _run_stage(images: Images, stage: Stage, gate: bool) -> Result:
    """Canonicalize `images` with one family."""
    batch, is_single = as_batch(images)
    image_count = len(batch)
    selections: list[_Selection] = []
    corrected = _join_batches(_correct_batches(batch, stage, gate, selections.append), image_count)
    tried, energies, evaluations, params, confidences, transforms = zip(*selections, strict=True)
    if is_single:
        (selection,) = selections
        values = selection.params.tolist()[0]
        return Result(
            image=corrected[0],
            params=tuple(values) if isinstance(values, list) else values,
            confidence=selection.confidences.item(),
            energies=selection.energies[0],
            tried=selection.tried[0].clone(),
            evaluations=selection.evaluations[0],
            transforms=selection.transforms,
        )
    return Result(
        image=corrected,
        params=torch.cat(params),
        confidence=torch.cat(confidences).float(),
        energies=_join_batches(energies, image_count),
        tried=_join_batches(tried, image_count),
        evaluations=torch.tensor(list(chain.from_iterable(evaluations))),
        transforms=list(chain.from_iterable(transforms)),
        is_batch=True,
    )


def _correct_batches(
    inputs: Sequence[ImageLike],
    stage: Stage,
    gate: bool,
    on_selection: Callable[[_Selection], object],
) -> Iterator[ImageBatch]:
    """Yield each corrected batch on its input's device, after calling `on_selection`."""
    family = stage.family
    parts = ([image] for image in inputs) if family.one_by_one else [inputs]
    for batch in chain.from_iterable(map(as_image_batches, parts)):
        # A user's transform may work only on the device that the user chose.
        moved = move_batch(batch, stage.energy.input_device if family.is_batched else None)
        images = tuple(moved)
        selection = _select_params(images, stage, gate)
        on_selection(selection)
        if not family.is_batched:
            yield stack_if_uniform(list(map(family.correct, images, selection.params, strict=True)))
            continue
        corrected = map_groups(family.correct_batch, moved, selection.params.tolist())
        if isinstance(batch, Tensor):
            yield move_batch(corrected, batch.device)
        else:
            pairs = zip(corrected, batch, strict=True)
            yield stack_if_uniform([output.to(image.device) for output, image in pairs])


def _select_params(images: Sequence[Tensor], stage: Stage, gate: bool) -> _Selection:
    """Run the search and the gate on one batch."""
    family, energy, search = stage
    with torch.no_grad():
        traces = search(images, family, energy)
    if len(traces) != len(images):
        raise ValueError(
            f"search must return one Trace per image ({len(images)}), got {len(traces)}"
        )
    tried_rows, energy_rows, evaluations = zip(*traces, strict=True)
    tried = stack_if_uniform(tried_rows)
    energies = stack_if_uniform(energy_rows)
    params, confidences = select_candidates(
        images, family, tried, energies, energy.temperature, gate
    )
    transforms = [
        (AppliedTransform(family, row, (image.shape[1], image.shape[2])),)
        for image, row in zip(images, params, strict=True)
    ]
    return _Selection(tried, energies, evaluations, params, confidences, transforms)


def _join_batches(batches: Iterable[ImageBatch], count: int) -> Tensors:
    """Concatenate `count` rows without holding two copies, or list them if their shapes differ."""
    stream = iter(batches)
    first = next(stream)
    if not isinstance(first, Tensor):
        return [*first, *chain.from_iterable(stream)]
    if len(first) == count:
        return first.contiguous()
    if first.requires_grad:  # writing in place would make the backward pass quadratic
        return stack_if_uniform([*first, *chain.from_iterable(stream)])
    joined = first.new_empty(count, *first.shape[1:])
    start = 0
    for batch in chain([first], stream):
        if not isinstance(batch, Tensor) or batch.shape[1:] != joined.shape[1:]:
            return [*joined[:start], *batch, *chain.from_iterable(stream)]
        joined[start : start + len(batch)] = batch
        start += len(batch)
    return joined
