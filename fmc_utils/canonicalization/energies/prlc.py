"""PRLC, the FMC paper's baseline: a small orientation CNN that is trained with a classifier."""

from collections.abc import Sequence
from itertools import batched

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm, trange

from fmc_utils.canonicalization.energies.base import Energy
from fmc_utils.canonicalization.families.rotation import Rotation
from fmc_utils.datasets.images import Photo
from fmc_utils.images.geometry import crop_center_square, make_disc_mask, rotate
from fmc_utils.images.io import Images
from fmc_utils.models.base import ImageModel
from fmc_utils.utils.device import build_initialized, make_training_autocast

BASE_CHANNEL_COUNT = 16  # of the aligner's first layer; twice that was no better on held-out images
ROTATION_COUNT = 8  # multiples of 45°
BATCH_SIZE = 32
FEATURE_BATCH_SIZE = 4  # images, each of which has `ROTATION_COUNT` rotations
DROPOUT_PROBABILITY = 0.3
PRIOR_LOSS_WEIGHT = 100.0  # of the prior that training images are upright; the classifier's is 1
ALIGNER_LEARNING_RATE = 4e-3
HEAD_LEARNING_RATE = 2e-3
BACKBONE_LEARNING_RATE = 2e-5
WEIGHT_DECAY = 0.1
MIN_CROP_FRACTION = 0.75
MAX_SHIFT = 0.125  # in coordinates that run from -1 to 1
LOG_EXPOSURE_STD = 0.2
LOG_CHANNEL_GAIN_STD = 0.05


class Prlc(nn.Module):
    """An orientation energy, `aligner`, and a linear classifier that is trained through it.

    Call `fit` or `load_state_dict` before use.

    Args:
        trunk: The backbone that computes the classifier's features, from `load_features`.
        classes: The number of classes.
        size: The diameter in pixels of the central disc that the aligner reads.
        seed: The random seed for initialization and training.
    """

    def __init__(self, trunk: ImageModel, classes: int, size: int = 32, seed: int = 0) -> None:
        super().__init__()
        self.trunk = trunk
        self.size = size
        self.seed = seed
        feature_count = len(trunk(torch.zeros(3, 1, 1)))
        generator = torch.Generator().manual_seed(seed)
        self.head = build_initialized(
            lambda: nn.Sequential(nn.BatchNorm1d(feature_count), nn.Linear(feature_count, classes)),
            generator,
        )
        self.scorer = build_initialized(lambda: _build_scorer(size), generator)
        self.to(trunk.mean.device).eval().requires_grad_(False)

    @property
    def aligner(self) -> Energy:
        """The orientation network as an energy for `Rotation`: minus its score for upright."""

        def prlc_aligner(images: Tensor) -> Tensor:
            return -self._score_images(images).to(images.device)

        energy = Energy(prlc_aligner, self.size, temperature=1.0)
        energy.scorer = self.scorer  # a submodule, so that `to` converts it
        energy.targets = frozenset({Rotation.target})
        return energy

    def forward(self, images: Images) -> Tensor:
        """Classify images without aligning them.

        Args:
            images: One image or several, in any form that `canonicalize` accepts.

        Returns:
            Logits: [B, classes] for a batch or a list, [classes] for one image.
        """
        features = self.trunk(images)
        logits = self.head(torch.atleast_2d(features).to(self.trunk.mean))
        return logits.view(*features.shape[:-1], -1).to(features.device)

    def _score_images(self, images: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return upright scores [B]. With a `generator`, dropout precedes the last layer."""
        crops = crop_center_square(images, self.size).to(next(self.scorer.parameters()))
        pixels = (crops - 0.5) * make_disc_mask(self.size).to(crops)
        features = self.scorer[:-1](pixels.contiguous(memory_format=torch.channels_last))
        if generator is not None:
            keep_probability = 1 - DROPOUT_PROBABILITY
            mask = torch.empty_like(features, device="cpu")
            mask.bernoulli_(keep_probability, generator=generator).div_(keep_probability)
            features = features * mask.to(features.device)
        return self.scorer[-1](features)[:, 0].float()

    def fit(
        self, photos: Sequence[Photo], epochs: int = 50, tune_trunk: bool = False
    ) -> dict[str, Tensor]:
        """Train the aligner and the classifier in place.

        The classifier receives the rotation that the aligner selects, and its loss reaches the
        aligner through a straight-through gradient.

        Args:
            photos: At least two upright images, each with a label.
            epochs: The number of passes over `photos`.
            tune_trunk: Whether to train the backbone too. If False, the features of each image's
                eight rotations are computed only once.

        Returns:
            The trained entries of `state_dict`. Unless `tune_trunk` is set, they omit the backbone,
            and `load_state_dict` needs `strict=False`.

        Raises:
            ValueError: If there are fewer than two images, or one has no label.
        """
        unlabeled_count = sum(photo.label is None for photo in photos)
        if len(photos) < 2 or unlabeled_count:
            raise ValueError(
                "photos must have at least 2 items, each with a label, "
                f"got {len(photos)} with {unlabeled_count} unlabeled"
            )
        device = self.trunk.mean.device
        labels = torch.tensor([photo.label for photo in photos], device=device)
        thumbnails = torch.stack([photo.load(self.size) for photo in photos]).to(device)

        trained_modules: list[nn.Module] = [self.scorer, self.head]
        learning_rates = [ALIGNER_LEARNING_RATE, HEAD_LEARNING_RATE]
        if tune_trunk:
            trained_modules.append(self.trunk.network.float())
            learning_rates.append(BACKBONE_LEARNING_RATE)
        else:
            cached_features = self._extract_rotation_features(photos)
        parameter_groups = [
            {"params": module.requires_grad_().parameters()} for module in trained_modules
        ]
        optimizer = torch.optim.AdamW(parameter_groups, weight_decay=WEIGHT_DECAY)
        batch_count = max(1, len(photos) // BATCH_SIZE)
        total_steps = epochs * batch_count + 1
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rates, total_steps)

        self.scorer.train()
        self.head.train()
        generator = torch.Generator().manual_seed(self.seed)
        with torch.enable_grad():
            for _ in trange(epochs, desc="epochs", mininterval=1):
                permutation = torch.randperm(len(photos), generator=generator)
                for indices in permutation.tensor_split(batch_count):
                    scores = self._score_augmented_rotations(thumbnails[indices], generator)
                    if tune_trunk:
                        rotations = self._load_rotations([photos[index] for index in indices])
                        features = self.trunk.forward_crops(_select_rotation(scores, rotations))
                    else:
                        features = _select_rotation(scores, cached_features[indices])
                    logits = self.head(features)
                    prior_loss = -scores.log_softmax(1)[:, 0].mean()
                    loss = F.cross_entropy(logits, labels[indices]) + PRIOR_LOSS_WEIGHT * prior_loss
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    scheduler.step()
        self.eval().requires_grad_(False).zero_grad()
        return {
            name: value
            for name, value in self.state_dict().items()
            if tune_trunk or not name.startswith("trunk.")
        }

    def _load_rotations(self, photos: Sequence[Photo]) -> Tensor:
        """Return each image's rotations at the backbone's input size, [B, 8, 3, S, S]."""
        images = torch.stack([photo.load(self.trunk.size) for photo in photos])
        return _stack_rotations(images.to(self.trunk.mean.device))

    def _extract_rotation_features(self, photos: Sequence[Photo]) -> Tensor:
        """Return the backbone's features of each image's rotations, [B, 8, features]."""
        batches = list(batched(photos, FEATURE_BATCH_SIZE, strict=False))
        features = [
            self.trunk(self._load_rotations(batch).flatten(0, 1))
            for batch in tqdm(batches, "features", mininterval=1)
        ]
        return torch.cat(features).unflatten(0, (-1, ROTATION_COUNT))

    def _score_augmented_rotations(self, upright: Tensor, generator: torch.Generator) -> Tensor:
        """Return scores [B, 8] for an augmented copy of each image, rotated by 0°, 45°, ..."""
        count = len(upright)
        device = upright.device
        is_mirrored, is_diagonal = torch.rand(2, count, generator=generator) < 0.5
        # Half start at 45°, or the CNN would learn that the sharpest candidate is the upright one.
        angles = torch.deg2rad(torch.where(is_diagonal, 45.0, 0.0))
        cos = angles.cos()
        sin = angles.sin()
        signs = torch.where(is_mirrored, -1, 1)
        linear = torch.stack([signs * cos, -signs * sin, sin, cos], 1).view(count, 2, 2)
        scale_samples = torch.rand(count, 1, 1, generator=generator)
        scales = MIN_CROP_FRACTION + (1 - MIN_CROP_FRACTION) * scale_samples
        shifts = 2 * MAX_SHIFT * torch.rand(count, 2, 1, generator=generator) - MAX_SHIFT
        matrices = torch.cat([linear * scales, shifts], 2).to(device)
        grid = F.affine_grid(matrices, list(upright.shape), align_corners=False)
        augmented = F.grid_sample(upright, grid, "bicubic", "reflection", align_corners=False)

        log_exposures = LOG_EXPOSURE_STD * torch.randn(count, 1, 1, 1, generator=generator)
        log_channel_gains = LOG_CHANNEL_GAIN_STD * torch.randn(count, 3, 1, 1, generator=generator)
        gains = (log_exposures + log_channel_gains).exp()
        augmented = (augmented * gains.to(device)).clamp(0, 1)

        with make_training_autocast():
            rotations = _stack_rotations(augmented).flatten(0, 1)
            scores = self._score_images(rotations, generator).view(count, ROTATION_COUNT)
        # Reorder the scores so that index k refers to the original image rotated by k * 45°.
        offsets = torch.where(is_diagonal, 1, 0)
        order = (signs[:, None] * torch.arange(ROTATION_COUNT) - offsets[:, None]) % ROTATION_COUNT
        return scores.gather(1, order.to(device))


def _select_rotation(scores: Tensor, inputs: Tensor) -> Tensor:
    """Index `inputs` [B, 8, ...] by the argmax of `scores` [B, 8], with a softmax's gradient."""
    probabilities = scores.softmax(1)
    weights = F.one_hot(scores.argmax(1), ROTATION_COUNT) + probabilities - probabilities.detach()
    return torch.einsum("bk,bk...->b...", weights, inputs)


def _stack_rotations(images: Tensor) -> Tensor:
    """Rotate images [B, 3, S, S] by 0°, 45°, ..., giving [B, 8, 3, S, S]."""
    diagonal = rotate(images, 45)
    rotations = [rotate(base, angle) for angle in range(0, 360, 90) for base in (images, diagonal)]
    return torch.stack(rotations, 1)


def _build_scorer(size: int) -> nn.Sequential:
    """Build the CNN that maps images [B, 3, size, size] to scores [B, 1]."""
    layers: list[nn.Module] = []
    in_channels = 3
    for width_multiplier, stride in (1, 2), (1, 1), (2, 2), (2, 2):
        out_channels = width_multiplier * BASE_CHANNEL_COUNT
        kernel_size = stride + 2
        convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, 1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
        in_channels = out_channels
    feature_count = in_channels * (size // 8) ** 2  # three layers have stride 2
    # The identity marks where dropout is applied, and keeps the keys of saved weights valid.
    return nn.Sequential(*layers, nn.Flatten(), nn.Identity(), nn.Linear(feature_count, 1))
