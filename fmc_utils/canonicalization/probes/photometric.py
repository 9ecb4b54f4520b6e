"""The color and contrast probes.

A small network detects a color cast or a gamma curve, and fuses classical estimates of it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fmc_utils.canonicalization.energies.base import Energy
from fmc_utils.canonicalization.probes.photometric_features import (
    PhotometricFeatures,
    extract_color_features,
    extract_contrast_features,
)
from fmc_utils.canonicalization.probes.serialization import PhotometricKind, write_weights
from fmc_utils.utils.device import build_on_meta
from fmc_utils.utils.files import PathLike

FEATURE_EXTRACTORS = {"color": extract_color_features, "contrast": extract_contrast_features}
HIDDEN_WIDTH = 192
RESIDUAL_SCALE = 0.25
# A larger log-chroma shift is outside the training range, and is attributed to the scene's own
# color rather than to the illuminant.
MAX_COLOR_SHIFT = 2.0


def stack_features(samples: Sequence[PhotometricFeatures]) -> list[Tensor]:
    """Return the estimates [B, K, D], features [B, C] and validity flags [B], all as float32."""
    return [torch.from_numpy(np.stack(field)).float() for field in zip(*samples, strict=True)]


class EstimateFusionNetwork(nn.Module):
    """An MLP that predicts a shift as a convex combination of estimates, plus a residual.

    Args:
        estimate_count: The number K of classical estimates.
        parameter_count: The dimension D of a shift: 2 for color, 1 for contrast.
        feature_count: The number C of auxiliary features.
    """

    def __init__(self, estimate_count: int, parameter_count: int, feature_count: int) -> None:
        super().__init__()
        input_width = estimate_count * parameter_count + feature_count
        output_width = (estimate_count + 1) * parameter_count + 1
        self.layers = nn.Sequential(
            nn.BatchNorm1d(input_width, affine=False),
            nn.Linear(input_width, HIDDEN_WIDTH),
            nn.GELU(),
            nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH),
            nn.GELU(),
            nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH),
            nn.GELU(),
            nn.Linear(HIDDEN_WIDTH, output_width),
        )

    def forward(self, estimates: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Fuse the estimates.

        Args:
            estimates: Shape [B, K, D], in the family's parameters.
            features: Shape [B, C].

        Returns:
            The predicted shifts, of shape [B, D], and logits of shape [B] that there is a shift.
        """
        reference = estimates[:, :1]
        relative_estimates = torch.cat([reference, estimates[:, 1:] - reference], 1)
        output = self.layers(torch.cat([relative_estimates.flatten(1), features], 1))
        shift_terms = output[:, 1:].unflatten(1, (-1, estimates.shape[-1]))
        weights = shift_terms[:, 1:].softmax(1)
        weighted_mean = (weights * estimates).sum(1)
        shifts = weighted_mean + shift_terms[:, 0] * RESIDUAL_SCALE
        logits = output[:, 0]
        return shifts, logits


class PhotometricProbe(Energy):
    """The negative log-probability that an image has no color cast, or no gamma curve.

    `load_probe` and `fit_probe` construct it. The arguments are also its attributes.

    Args:
        kind: "color" for the family `ColorCast`, or "contrast" for `Contrast`.
        network: The fitted network. It is frozen and converted to float64 in place. Its inputs
            are NumPy statistics, so `to` and `half` leave it in float64 on the CPU.
        description: How the network was fitted.
    """

    def __init__(
        self, kind: PhotometricKind, network: EstimateFusionNetwork, description: str
    ) -> None:
        super().__init__(self._score_batch, temperature=1.0)
        self.kind = kind
        self.description = description
        self.targets = frozenset({kind})
        # float64 makes results independent of batch size.
        self.network = network.double().eval().requires_grad_(False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(kind={self.kind!r}, description={self.description!r})"

    @property
    def input_device(self) -> None:
        """None: the probe reads only a sample of the pixels, from any device."""
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Ignore conversions, as the network runs in float64 on the CPU."""
        return self

    def predict_correction(self, images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Predict each image's correction, and whether it needs one.

        Args:
            images: B images in [0, 1], each of shape [3, H, W].

        Returns:
            Two CPU tensors. The first has the float64 parameters to apply if a correction is
            needed: log-chroma (u, v) of shape [B, 2], or log γ of shape [B, 1]. The second has the
            logits that it is needed, of shape [B]. A logit is 0 if the image gives no evidence,
            or its color shift exceeds `MAX_COLOR_SHIFT`.
        """
        extract_features = FEATURE_EXTRACTORS[self.kind]
        samples = [extract_features(image) for image in images]
        estimates, features, validity_flags = stack_features(samples)
        shifts, logits = self.network(estimates.double(), features.double())
        is_valid = validity_flags.bool()
        if self.kind == "color":
            is_valid &= shifts.abs().amax(1) <= MAX_COLOR_SHIFT
        return -shifts, logits.where(is_valid, 0).float()

    def save(self, path: PathLike) -> None:
        """Write the network's weights, as float32, and the description, for `load_probe`.

        Args:
            path: The safetensors file to write.
        """
        weights = {name: value.float() for name, value in self.network.state_dict().items()}
        write_weights(path, self.kind, weights, self.description)

    def _score_batch(self, images: Tensor) -> Tensor:
        _, logits = self.predict_correction(list(images))
        return F.softplus(logits)


def load_fusion_network(
    kind: PhotometricKind, weights: Mapping[str, Tensor]
) -> EstimateFusionNetwork:
    """Construct the network for `kind` from the state dict `weights`."""
    example = FEATURE_EXTRACTORS[kind](torch.zeros(3, 1, 1))
    estimate_count, parameter_count = example.estimates.shape
    network = build_on_meta(
        lambda: EstimateFusionNetwork(estimate_count, parameter_count, len(example.features))
    )
    network.load_state_dict(weights, assign=True)
    return network
