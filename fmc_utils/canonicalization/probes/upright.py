"""The upright probe: an energy that needs neither labels nor class names.

A view is a rotated copy of an image's central disc. From each view's features, a linear head
predicts a Fourier series that gives a logit for every rotation angle. The series of all views are
phase-shifted into the input's frame and averaged.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fmc_utils.canonicalization.energies.base import Energy
from fmc_utils.canonicalization.families.base import Family
from fmc_utils.canonicalization.families.rotation import Rotation
from fmc_utils.canonicalization.probes.serialization import write_weights
from fmc_utils.canonicalization.probes.view_features import (
    extract_view_features,
    is_point_symmetric,
    resize_images,
)
from fmc_utils.images.geometry import crop_center_square, make_disc_mask
from fmc_utils.models.base import ImageModel
from fmc_utils.models.dinov2 import load_dinov2
from fmc_utils.utils.device import Device, Precision
from fmc_utils.utils.files import PathLike

INPUT_SIZE = 224
# Each count of evenly spaced views has its own head.
COARSE_VIEW_COUNTS = (1, 4, 8)  # for multiples of 45°
FINE_VIEW_COUNT = 16  # for other angles


def load_upright_backbone(
    precision: Precision | None = None, device: Device | None = None
) -> ImageModel:
    """Load DINOv2-small, restricted to the central disc of its input."""
    return load_dinov2(
        "facebook/dinov2-small", make_disc_mask(INPUT_SIZE), precision, device=device
    )


def get_view_angles(view_count: int) -> list[float]:
    """Return `view_count` evenly spaced angles in degrees, starting at 0."""
    return [360 * index / view_count for index in range(view_count)]


def get_view_schedule(family: Rotation) -> tuple[int, ...]:
    """Return the view counts that can distinguish the family's angles, in ascending order."""
    return COARSE_VIEW_COUNTS if family.n in (1, 2, 4, 8) else (FINE_VIEW_COUNT,)


def compute_rotation_logits(coefficients: Tensor, view_angles: Tensor, angles: Tensor) -> Tensor:
    """Average the Fourier series of all views, and evaluate the result at `angles`.

    Args:
        coefficients: Shape [B, V, 2M]: for each view, the interleaved real and imaginary parts of
            the coefficients of orders 1 to M.
        view_angles: Shape [V] or [B, V]: each view's rotation relative to its image, in degrees.
        angles: Shape [N], in degrees counter-clockwise.

    Returns:
        Logits of shape [B, N] that each image is rotated from upright by each of `angles`.
    """
    series = torch.view_as_complex(coefficients.unflatten(-1, (-1, 2)))
    orders = torch.arange(1, series.shape[-1] + 1)

    def compute_fourier_basis(degrees: Tensor) -> Tensor:
        phases = torch.deg2rad(degrees.double())[..., None] * orders
        return torch.exp(1j * phases).to(series.dtype)

    mean_series = (series * compute_fourier_basis(view_angles)).mean(1)
    return (mean_series @ compute_fourier_basis(angles).T).real


class UprightProbe(Energy):
    """The negative log-probability that an image is upright, among all 360 whole degrees.

    `load_probe` and `fit_probe` construct it. The arguments are also its attributes.

    Args:
        backbone: The DINOv2 feature extractor, with D outputs. Probes can share one.
        heads: For each view count (1, 4, 8 and 16), a CPU matrix of shape [2M, D + 1] that maps
            features to M complex Fourier coefficients. Its last column is the bias.
        description: How the heads were fitted.
    """

    targets = frozenset({Rotation.target})

    def __init__(self, backbone: ImageModel, heads: Mapping[int, Tensor], description: str) -> None:
        super().__init__(self._score_batch, size=INPUT_SIZE, temperature=1.0)
        self.backbone = backbone
        self.heads = dict(heads)
        self.description = description

    def __repr__(self) -> str:
        return f"{type(self).__name__}(description={self.description!r})"

    def score(self, images: Sequence[Tensor], family: Family, params: Tensor) -> Tensor:
        """Compute the energy of every image under every parameter.

        For a `Rotation`, all angles are scored from one set of views.

        Args:
            images: B images in [0, 1], each of shape [3, H, W].
            family: The family that generates the candidates.
            params: N parameters of `family`. For a `Rotation`, degrees counter-clockwise.

        Returns:
            Energies in nats, of shape [B, N], on the CPU.
        """
        if not isinstance(family, Rotation):
            return super().score(images, family, params)
        crops, features = self.extract_features(images, family)
        return self.compute_energies(crops, features, params)

    def cost(self, family: Family, candidates: int) -> int:
        """Count the backbone evaluations that `score` makes for one image.

        Args:
            family: The family that generates the candidates.
            candidates: The number of candidates.

        Returns:
            8 or 16 for a `Rotation`, and otherwise 8 for each candidate.
        """
        if isinstance(family, Rotation):
            return get_view_schedule(family)[-1]
        return COARSE_VIEW_COUNTS[-1] * candidates

    def preprocess_images(self, images: Sequence[Tensor]) -> Tensor:
        """Crop and resize the central square of each image.

        Args:
            images: B images in [0, 1], each of shape [3, H, W].

        Returns:
            Crops in [0, 1] of shape [B, 3, 224, 224], on the backbone's device.
        """
        return resize_images(
            self.backbone, images, lambda batch: crop_center_square(batch, INPUT_SIZE)
        )

    def extract_features(self, images: Sequence[Tensor], family: Rotation) -> tuple[Tensor, Tensor]:
        """Run the backbone. Probes with the same backbone can share this expensive step.

        Args:
            images: B images in [0, 1], each of shape [3, H, W].
            family: Determines the view count V: 8 if all its angles are multiples of 45°, else 16.

        Returns:
            The first two arguments of `compute_energies`: the crops, of shape [B, 3, 224, 224],
            and the features of their views, of shape [B, V, D] on the CPU.
        """
        crops = self.preprocess_images(images)
        view_angles = get_view_angles(get_view_schedule(family)[-1])
        return crops, extract_view_features(self.backbone, crops, view_angles)

    def compute_energies(self, crops: Tensor, features: Tensor, angles: Tensor) -> Tensor:
        """Compute the energy of each image after a rotation by each of `angles`.

        Args:
            crops: The result of `preprocess_images`. A crop that is invariant to a 180° rotation
                gets the same energy at every angle.
            features: Shape [B, V, D], on the CPU, for V evenly spaced views. V is a key of `heads`.
            angles: Shape [N], in degrees counter-clockwise.

        Returns:
            Energies in nats, of shape [B, N], on the CPU.
        """
        view_count = features.shape[1]
        head = self.heads[view_count].double()  # float64 makes results independent of batch size
        coefficients = features.double() @ head[:, :-1].T + head[:, -1]
        is_symmetric = is_point_symmetric(crops).cpu()
        coefficients = coefficients.masked_fill(is_symmetric[:, None, None], 0)

        view_angles = torch.tensor(get_view_angles(view_count))
        all_logits = compute_rotation_logits(coefficients, view_angles, torch.arange(360))
        log_normalizer = all_logits.logsumexp(1, keepdim=True)
        logits = compute_rotation_logits(coefficients, view_angles, -angles)
        return (log_normalizer - logits).float()

    def save(self, path: PathLike) -> None:
        """Write the heads and the description, without the backbone, for `load_probe`.

        Args:
            path: The safetensors file to write.
        """
        weights = {str(view_count): head for view_count, head in self.heads.items()}
        write_weights(path, "upright", weights, self.description)

    def _score_batch(self, images: Tensor) -> Tensor:
        energies = self.score(list(images), Rotation(1), torch.zeros(1))
        return energies[:, 0].to(images.device)
