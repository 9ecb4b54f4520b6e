"""The base class of energies, and their weighted sums."""

import copy
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from numbers import Real
from typing import Literal, Self, cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fmc_utils.canonicalization.families.base import Family
from fmc_utils.images.io import Images, as_batch, as_image_batches
from fmc_utils.utils.batching import ImageBatch, map_batches, map_shapes, move_batch, split_batch

type EnergyFunction = Callable[[Tensor], Tensor | ArrayLike]


class _EvalModule(nn.Module):
    """A module that stays in eval mode, and accepts submodules before `__init__` has run."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        module = super().__new__(cls)
        nn.Module.__init__(module)
        module.training = False
        return module

    def train(self, mode: bool = True) -> Self:
        """Put all submodules in eval mode.

        Args:
            mode: Ignored, so that training a parent module leaves the energies unchanged.

        Returns:
            This module.
        """
        return super().train(False)


class Energy(_EvalModule):
    """A function that maps each image to one number; lower is more typical.

    Energies can be added, subtracted and scaled, as in `probe + 250 * class_energy`. The class also
    works as a decorator. An energy is a module, so `to` and `half` convert its networks, and it
    stays in eval mode.

    Args:
        function: Maps images [B, 3, H, W] in [0, 1] to energies [B].
        size: If given, `function` reads only a central square, resized to this many pixels, so a
            family may downscale large images first.
        temperature: The energy difference that corresponds to odds of e to 1. If None, the gate and
            the confidence estimate it from the standard deviation over an image's candidates.

    Attributes:
        targets: The `Family.target` of each probe that the energy contains.
        is_shared: Whether this is a default probe, which the whole process uses.

    Raises:
        TypeError: If `function` is not callable.
        ValueError: If `temperature` is not positive.

    Example:
        >>> import fmc_utils as fmc
        >>> import torch
        >>> @fmc.Energy
        ... def brightness(images):
        ...     return images.mean((1, 2, 3))
        >>> 2 * brightness
        2 * Energy(brightness)
        >>> (2 * brightness)(torch.ones(2, 3, 8, 8))
        tensor([2., 2.])
    """

    targets: frozenset[str] = frozenset()
    is_shared = False
    converts_inputs = True

    def __init__(
        self,
        function: EnergyFunction,
        size: int | None = None,
        temperature: float | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"energy must be callable, got {type(function).__name__}")
        if temperature is not None and not temperature > 0:
            raise ValueError(f"temperature must be positive, got {temperature!r}")
        self.function = function
        self.size = size
        self.temperature = temperature
        if isinstance(function, Energy):
            self.targets = function.targets

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._format_arguments())})"

    def __str__(self) -> str:
        """Return `repr`, followed by the networks that the energy contains."""
        lines = [repr(self)]
        for energy in self.modules():
            if isinstance(energy, Energy) and not isinstance(energy, WeightedSum):
                lines += [
                    textwrap.indent(f"({name}): {child!r}", "  ")
                    for name, child in energy.named_children()
                    if not isinstance(child, Energy)
                ]
        return "\n".join(lines)

    def _format_arguments(self) -> list[str]:
        """Return the arguments that `repr` shows."""
        if isinstance(self.function, Energy):
            arguments = [repr(self.function)]
        else:
            arguments = [getattr(self.function, "__name__", type(self.function).__name__)]
        if self.size is not None:
            arguments.append(f"size={self.size}")
        if self.temperature is not None:
            arguments.append(f"temperature={self.temperature}")
        return arguments

    @property
    def input_device(self) -> torch.device | None:
        """The device on which to build candidates: that of the weights, or None for any."""
        if isinstance(self.function, Energy):
            return self.function.input_device
        weight = next(chain(self.parameters(), self.buffers()), None)
        return None if weight is None else weight.device

    def copy_if_shared(self) -> Self:
        """Return this energy, or a private copy of a default probe.

        The copy shares the weights' storage until it is converted, so it takes no memory, and `to`
        and `half` leave the default probe unchanged.
        """
        if not self.is_shared:
            return self
        with torch.inference_mode(False):
            memo: dict[int, object] = {id(buffer): buffer for buffer in self.buffers()}
            for parameter in self.parameters():
                memo[id(parameter)] = nn.Parameter(parameter.detach(), parameter.requires_grad)
            energy = copy.deepcopy(self, memo)
        energy.is_shared = False
        return energy

    def __call__(self, images: Images) -> Tensor:
        """Call `forward` and the module's hooks.

        Args:
            images: One image or several, in any form that `canonicalize` accepts.

        Returns:
            Float32 energies: [B] for a batch or a list, a scalar for one image.
        """
        return super().__call__(images)

    def forward(self, images: Images) -> Tensor:
        """Compute the energy of each image.

        Args:
            images: One image or several, in any form that `canonicalize` accepts.

        Returns:
            Float32 energies: [B] for a batch or a list, a scalar for one image.

        Raises:
            TypeError: If an image has an unsupported type, or the function's output isn't numeric.
            ValueError: If an image is invalid, or the output isn't one finite number per image.
        """
        batch, is_single = as_batch(images)
        energies = map_batches(self._evaluate_batch, as_image_batches(batch))
        _validate_finite(energies)
        return energies[0] if is_single else energies

    def score(self, images: Sequence[Tensor], family: Family, params: Tensor) -> Tensor:
        """Compute the energy of every candidate of every image.

        Args:
            images: B images, each [3, H, W] in [0, 1].
            family: The family that generates the candidates.
            params: The candidates' parameters, [N] or [N, D].

        Returns:
            The energies, [B, N], on the CPU.
        """
        return self._score_candidates(images, family, params.expand(len(images), *params.shape))

    def score_per_image(self, images: Sequence[Tensor], family: Family, params: Tensor) -> Tensor:
        """Compute the energies of candidates whose parameters differ between the images.

        Args:
            images: B images, each [3, H, W] in [0, 1].
            family: The family that generates the candidates.
            params: Each image's own parameters, [B, N] or [B, N, D].

        Returns:
            The energies, [B, N], on the CPU.
        """
        if type(self).score is Energy.score and "score" not in vars(self):
            return self._score_candidates(images, family, params)
        pairs = zip(images, params, strict=True)
        return torch.cat([self.score([image], family, rows) for image, rows in pairs])

    def score_paired(self, images: Sequence[Tensor], family: Family, params: Tensor) -> Tensor:
        """Compute the energy of one candidate per image.

        Args:
            images: B images, each [3, H, W] in [0, 1].
            family: The family that generates the candidates.
            params: One row of parameters per image, [B] or [B, D].

        Returns:
            The energies, [B], on the CPU.
        """
        return self.score_per_image(images, family, params[:, None])[:, 0]

    def _score_candidates(self, images: Sequence[Tensor], family: Family, params: Tensor) -> Tensor:
        """Map B images and their parameters [B, N] or [B, N, D] to energies [B, N] on the CPU."""
        order: list[int] = []
        if family.is_batched:
            candidates = self._generate_batches(images, family, params, order)
        else:
            candidates = (
                candidate
                for image, rows in zip(images, params, strict=True)
                for candidate in family.candidates(family.preview(image, self.size), rows)
            )
        energies = map_batches(self._evaluate_batch, candidates).cpu()
        _validate_finite(energies)
        if order:
            energies = energies[torch.tensor(order).argsort()]
        return energies.view(params.shape[:2])

    def _generate_batches(
        self, images: Sequence[Tensor], family: Family, params: Tensor, order: list[int]
    ) -> Iterator[ImageBatch]:
        """Yield batches of candidates, and append their flat indices in [B, N] to `order`."""
        rows = params.tolist()
        candidate_count = params.shape[1]
        start = 0
        for batch in split_batch(images):
            moved = move_batch(batch, self.input_device)
            previews = map_shapes(lambda group: family.preview(group, self.size), moved)
            # Only candidates of one shape can share a call, so other shapes go image by image.
            groups = [previews] if isinstance(previews, Tensor) else [row[None] for row in previews]
            for group in groups:
                indices = range(start, start + len(group))
                start = indices.stop
                for column in range(candidate_count):
                    order.extend(index * candidate_count + column for index in indices)
                    yield family.transform_batch(group, [rows[index][column] for index in indices])

    def cost(self, family: Family, candidates: int) -> int:
        """Count the model evaluations that `score` needs for one image.

        Args:
            family: The family that generates the candidates.
            candidates: The number of candidates.

        Returns:
            The number of images that are passed through a model.
        """
        return candidates

    def supports(self, family: Family) -> bool:
        """Check whether this energy applies to a family.

        Args:
            family: The family that generates the candidates.

        Returns:
            False if the energy contains a probe that was fitted for another family.
        """
        return family.target is None or self.targets <= {family.target}

    def restrict_to(self, family: Family) -> Energy | None:
        """Select the part of this energy that applies to a family.

        Args:
            family: The family that generates the candidates.

        Returns:
            That part, or None if no part applies.
        """
        return self if self.supports(family) else None

    def _evaluate_batch(self, images: Tensor) -> Tensor:
        """Call `function` on images [B, 3, H, W], and validate its output's shape."""
        output = self.function(_convert_input(images, self.function))
        try:
            energies = torch.as_tensor(output).float()
        except TypeError, ValueError, RuntimeError:
            raise TypeError(
                f"energy must return numbers, but returned {type(output).__name__}"
            ) from None
        if energies.shape != (len(images),):
            raise ValueError(
                f"energy must return one number per image, shape [{len(images)}], "
                f"but returned shape {list(energies.shape)}"
            )
        return energies

    def __add__(self, other: EnergyFunction | Literal[0]) -> Energy:
        if isinstance(other, Real) and other == 0:  # the start value of sum()
            return self
        return WeightedSum([(1.0, self), (1.0, as_energy(cast(EnergyFunction, other)))])

    def __mul__(self, weight: float) -> Energy:
        if not isinstance(weight, Real) or not math.isfinite(weight):
            raise TypeError(f"An energy's weight must be a finite number, got {weight!r}")
        return WeightedSum([(float(weight), self)])

    def __neg__(self) -> Energy:
        return self * -1.0

    def __sub__(self, other: EnergyFunction) -> Energy:
        return self + -as_energy(other)

    def __rsub__(self, other: EnergyFunction | Literal[0]) -> Energy:
        return -self + other

    def __truediv__(self, divisor: float) -> Energy:
        return self * (1 / divisor)

    __radd__ = __add__
    __rmul__ = __mul__


def _convert_input(images: Tensor, function: EnergyFunction) -> Tensor:
    """Convert `images` to the dtype and device of a plain module's weights."""
    if not isinstance(function, nn.Module):
        return images
    if any(getattr(module, "converts_inputs", False) for module in function.modules()):
        return images
    weights = chain(function.parameters(), function.buffers())
    return images.to(next(filter(torch.is_floating_point, weights), images))


def _validate_finite(energies: Tensor) -> None:
    if not energies.isfinite().all():
        raise ValueError("energy returned NaN or infinite values, but they must be finite")


def as_energy(function: EnergyFunction) -> Energy:
    """Wrap `function` in an `Energy`, unless it is one."""
    return function if isinstance(function, Energy) else Energy(function)


class WeightedSum(Energy):
    """A weighted sum of energies, each of which keeps its own `size` and `score` method.

    The temperature is the largest weighted temperature of a term, or None if one is unknown.

    Args:
        terms: Pairs of a weight and an energy.
    """

    def __init__(self, terms: Sequence[tuple[float, Energy]]) -> None:
        self.terms = terms
        self.energies = nn.ModuleList(term for _, term in terms)
        temperatures = [
            abs(weight) * (term.temperature or math.inf) for weight, term in terms if weight
        ]
        max_temperature = max(temperatures, default=math.inf)
        temperature = max_temperature if max_temperature < math.inf else None
        super().__init__(self._sum_terms, temperature=temperature)
        self.targets = frozenset().union(*(term.targets for _, term in terms))

    def __repr__(self) -> str:
        return " + ".join(_format_term(weight, term) for weight, term in self.terms)

    @property
    def input_device(self) -> torch.device | None:
        """The terms' common device. If they differ it is None, and each term moves the images."""
        devices = {term.input_device for _, term in self.terms}
        return devices.pop() if len(devices) == 1 else None

    def restrict_to(self, family: Family) -> Energy | None:
        """Drop the terms for other families, if the sum also has a probe for `family`."""
        if self.supports(family):
            return self
        if family.target not in self.targets:
            return None
        restricted = [(weight, term.restrict_to(family)) for weight, term in self.terms]
        terms = [(weight, term) for weight, term in restricted if term is not None]
        if len(terms) == 1:
            weight, term = terms[0]
            if weight == 1:
                return term
        return WeightedSum(terms) if terms else None

    def _sum_terms(self, images: Tensor) -> Tensor:
        weighted = [weight * term(images).to(images.device) for weight, term in self.terms]
        return torch.stack(weighted).sum(0)

    def score(self, images: Sequence[Tensor], family: Family, params: Tensor) -> Tensor:
        """Return the weighted sum of the terms' scores, [B, N]."""
        weighted = [weight * term.score(images, family, params) for weight, term in self.terms]
        return torch.stack(weighted).sum(0)

    def score_per_image(self, images: Sequence[Tensor], family: Family, params: Tensor) -> Tensor:
        """Return the weighted sum of the terms' scores under each image's parameters, [B, N]."""
        weighted = [
            weight * term.score_per_image(images, family, params) for weight, term in self.terms
        ]
        return torch.stack(weighted).sum(0)

    def cost(self, family: Family, candidates: int) -> int:
        """Return the sum of the terms' costs."""
        return sum(term.cost(family, candidates) for _, term in self.terms)


def _format_term(weight: float, term: Energy) -> str:
    if weight == 1:
        return repr(term)
    if isinstance(term, WeightedSum):
        return f"{weight:g} * ({term!r})"
    return f"{weight:g} * {term!r}"
