"""The quarter probe: slower and more accurate than the upright probe, for 90° rotations only.

These rotations leave no padded corners to mask, so it uses the whole image, resized to a square.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from fmc_utils.canonicalization.energies.base import Energy
from fmc_utils.canonicalization.families.base import Family
from fmc_utils.canonicalization.families.rotation import Rotation
from fmc_utils.canonicalization.probes.optimization import fit_standardized_weights
from fmc_utils.canonicalization.probes.serialization import write_weights
from fmc_utils.canonicalization.probes.view_features import (
    extract_view_features,
    is_point_symmetric,
    resize_images,
)
from fmc_utils.datasets.images import Photo
from fmc_utils.datasets.sampling import item_rng
from fmc_utils.images.geometry import resize
from fmc_utils.models.base import ImageModel
from fmc_utils.models.dinov2 import load_dinov2
from fmc_utils.utils.device import Device, Precision
from fmc_utils.utils.files import PathLike

INPUT_SIZE = 196
VIEW_ANGLES = (0, 90, 180, 270)
RIDGE_WEIGHT = 4.0  # divided by the number of training images
MAX_CROP_ASPECT_RATIO = 1.5
FLIP_PROBABILITY = 0.5


def load_quarter_backbone(
    precision: Precision | None = None, device: Device | None = None
) -> ImageModel:
    """Load DINOv2-base, with no pixel masked."""
    pixel_mask = torch.ones(INPUT_SIZE, INPUT_SIZE, dtype=torch.bool)
    return load_dinov2("facebook/dinov2-base", pixel_mask, precision, device=device)


class QuarterProbe(Energy):
    """The negative log-probability that an image is upright, among its four 90° rotations.

    `load_probe` and `fit_probe` construct it. The arguments are also its attributes.

    Args:
        backbone: The DINOv2 feature extractor, with D outputs.
        head: A CPU matrix of shape [D, 4] that maps a view's features to a logit for each
            correction in `VIEW_ANGLES`.
        description: How the head was fitted.
    """

    targets = frozenset({Rotation.target})

    def __init__(self, backbone: ImageModel, head: Tensor, description: str) -> None:
        super().__init__(self._score_batch, temperature=1.0)
        self.backbone = backbone
        self.head = head
        self.description = description

    def __repr__(self) -> str:
        return f"{type(self).__name__}(description={self.description!r})"

    def score(self, images: Sequence[Tensor], family: Family, params: Tensor) -> Tensor:
        """Compute the energy of every image under every parameter.

        Args:
            images: B images in [0, 1], each of shape [3, H, W].
            family: The family that generates the candidates.
            params: N parameters of `family`. For a `Rotation`, degrees counter-clockwise.

        Returns:
            Energies in nats, of shape [B, N], on the CPU.

        Raises:
            ValueError: If a rotation angle is not a multiple of 90°.
        """
        if not isinstance(family, Rotation):
            return super().score(images, family, params)
        unsupported_angles = params[params % 90 != 0]
        if len(unsupported_angles):
            raise ValueError(
                "params must be multiples of 90° for the quarter probe, "
                f"got {unsupported_angles[0].item():g}°: use Rotation(4)"
            )
        angle_indices = (params % 360 // 90).long()
        return self._compute_energies(images)[:, angle_indices]

    def cost(self, family: Family, candidates: int) -> int:
        """Count the backbone evaluations that `score` makes for one image.

        Args:
            family: The family that generates the candidates.
            candidates: The number of candidates.

        Returns:
            4 for a `Rotation`, and otherwise 4 for each candidate.
        """
        if isinstance(family, Rotation):
            return len(VIEW_ANGLES)
        return len(VIEW_ANGLES) * candidates

    def save(self, path: PathLike) -> None:
        """Write the head and the description, without the backbone, for `load_probe`.

        Args:
            path: The safetensors file to write.
        """
        write_weights(path, "quarter", {"head": self.head}, self.description)

    def _score_batch(self, images: Tensor) -> Tensor:
        return self._compute_energies(list(images))[:, 0]

    def _compute_energies(self, images: Sequence[Tensor]) -> Tensor:
        """Return the energies [B, 4] after a rotation by each of `VIEW_ANGLES`."""
        resized = resize_images(
            self.backbone, images, lambda batch: resize(batch, INPUT_SIZE, INPUT_SIZE)
        )
        features = extract_view_features(self.backbone, resized, VIEW_ANGLES)
        logits = _compute_logits(features.double(), self.head.double())
        is_symmetric = is_point_symmetric(resized).cpu()
        logits = logits.masked_fill(is_symmetric[:, None], 0)
        return -logits.log_softmax(1).float()


def fit_quarter_probe(photos: Sequence[Photo], seed: int = 0) -> QuarterProbe:
    """Fit the head on upright `photos`, by logistic regression on the view-averaged logits."""
    backbone = load_quarter_backbone()
    crops = (_make_training_crop(photo, seed) for photo in tqdm(photos, "photos", mininterval=1))
    features = torch.cat(
        [extract_view_features(backbone, crop[None], VIEW_ANGLES) for crop in crops]
    )

    def compute_loss(head: Tensor, standardized_features: Tensor) -> Tensor:
        logits = _compute_logits(standardized_features, head)
        cross_entropy = -F.log_softmax(logits, 1)[:, 0].mean()
        return cross_entropy + RIDGE_WEIGHT / len(photos) * head.square().sum()

    # The feature mean is not needed afterwards: averaged over views, it shifts all logits equally.
    head_shape = (features.shape[-1], len(VIEW_ANGLES))
    head, _, std = fit_standardized_weights(features, head_shape, compute_loss)
    description = f"Fitted on {len(photos)} images with seed {seed}."
    return QuarterProbe(backbone, head / std[:, None], description)


def _compute_logits(features: Tensor, head: Tensor) -> Tensor:
    """Map features [B, 4, D] to logits [B, 4] that each of `VIEW_ANGLES` is the correction."""
    view_logits = features @ head
    # Each view's logits are relative to its own rotation, so shift them into the input's frame.
    aligned_logits = [view_logits[:, index].roll(index, 1) for index in range(len(VIEW_ANGLES))]
    return torch.stack(aligned_logits).mean(0)


def _make_training_crop(photo: Photo, seed: int) -> Tensor:
    """Return a random crop, resized to a square and randomly mirrored."""
    image = photo.load()
    rng = item_rng(photo.name, seed)
    height, width = image.shape[1:]
    # Portrait and landscape are equally likely. Otherwise the distortion from resizing would
    # reveal the orientation of most photos.
    aspect_ratio = MAX_CROP_ASPECT_RATIO ** rng.uniform(-1, 1)
    crop_height = max(1, round(min(height, width / aspect_ratio)))
    crop_width = max(1, round(min(width, height * aspect_ratio)))
    top, left = rng.integers([height - crop_height + 1, width - crop_width + 1])
    crop = image[:, top : top + crop_height, left : left + crop_width]
    resized = resize(crop, INPUT_SIZE, INPUT_SIZE)
    return resized.flip(2) if rng.random() < FLIP_PROBABILITY else resized
