"""Fit the upright probe's heads on unlabelled upright photos."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from scipy.optimize import minimize_scalar
from torch import Tensor
from tqdm import tqdm

from fmc_utils.canonicalization.probes.optimization import fit_standardized_weights
from fmc_utils.canonicalization.probes.upright import (
    COARSE_VIEW_COUNTS,
    FINE_VIEW_COUNT,
    UprightProbe,
    compute_rotation_logits,
    get_view_angles,
    load_upright_backbone,
)
from fmc_utils.canonicalization.probes.view_features import extract_view_features
from fmc_utils.datasets.images import Photo
from fmc_utils.datasets.sampling import item_rng
from fmc_utils.images.geometry import crop_center_square
from fmc_utils.images.io import as_image, to_pil
from fmc_utils.models.base import ImageModel
from fmc_utils.utils.intervals import compute_wilson_interval

TRAINING_VIEW_COUNT = 8
TRAINING_VIEW_ANGLES = get_view_angles(TRAINING_VIEW_COUNT)
# The classes of the loss: angular errors in degrees, so class 0 is the correct one.
ERROR_STEP = 5
ERROR_ANGLES = torch.arange(0, 360, ERROR_STEP)
C8_CLASSES = slice(None, None, 45 // ERROR_STEP)
# With all 8 views, samples alternate between the two copies of `_make_rotated_copies`.
C8_SAMPLES = slice(0, None, 2)
CONTINUOUS_ANGLE_SAMPLES = slice(1, None, 2)

COARSE_MAX_ORDER = 16
FINE_MAX_ORDER = 7  # higher Fourier orders would bias predictions toward TRAINING_VIEW_ANGLES
RIDGE_WEIGHT = 8.0  # divided by the number of training images
FEW_VIEWS_RIDGE_FACTOR = 3  # for heads with fewer than TRAINING_VIEW_COUNT views
HOLDOUT_STRIDE = 5  # every fifth image is held out for calibration
# Calibration never sharpens the probabilities, since test images may be harder than these.
LOGIT_SCALE_BOUNDS = (0.1, 1)

MAX_IMAGE_SIZE = 1024
RESAMPLING_FILTERS = ("NEAREST", "BILINEAR", "BILINEAR", "BICUBIC")  # sampled uniformly
WHITE_FILL_PROBABILITY = 0.3
EXPAND_PROBABILITY = 0.1


def fit_upright_probe(photos: Sequence[Photo], seed: int = 0) -> UprightProbe:
    """Fit and calibrate a head for each view count on upright `photos`."""
    backbone = load_upright_backbone()
    features, angles = extract_training_features(backbone, photos, seed)
    is_held_out = torch.arange(len(photos)) % HOLDOUT_STRIDE == 0
    heads = {}
    for view_count in tqdm((*COARSE_VIEW_COUNTS, FINE_VIEW_COUNT), "heads"):
        # A preliminary fit gives held-out logits, which calibrate the fit on all images.
        preliminary_head = fit_head(features[~is_held_out], angles[~is_held_out], view_count)
        held_out_samples = _group_views(features[is_held_out], angles[is_held_out], view_count)
        logits = _compute_logits(preliminary_head, *held_out_samples)
        head = fit_head(features, angles, view_count)
        heads[view_count] = head * _fit_logit_scale(logits, view_count)
        if view_count == TRAINING_VIEW_COUNT:
            is_correct = logits[C8_SAMPLES, C8_CLASSES].argmax(1) == 0

    accuracy = is_correct.float().mean()
    low, high = compute_wilson_interval(int(is_correct.sum()), len(is_correct))
    description = (
        f"Fitted on {len(photos)} images with seed {seed}. With {len(is_correct)} of them held "
        f"out, it found {accuracy:.1%} of their C8 turns (95% interval {low:.1%}-{high:.1%})."
    )
    return UprightProbe(backbone, heads, description)


def extract_training_features(
    backbone: ImageModel, photos: Sequence[Photo], seed: int
) -> tuple[Tensor, Tensor]:
    """Run the backbone on 8 views of two randomly rotated copies of each photo.

    Args:
        backbone: The feature extractor, with D outputs.
        photos: P upright photos.
        seed: Of the rotations and augmentations.

    Returns:
        The fp16 features, of shape [P, 2, 8, D], and each copy's rotation in degrees
        counter-clockwise, of shape [P, 2].
    """
    features = []
    angles = []
    for photo in tqdm(photos, "photos", mininterval=1):
        images, copy_angles = zip(*_make_rotated_copies(photo, seed), strict=True)
        crops = torch.stack([crop_center_square(image, backbone.size) for image in images])
        features.append(extract_view_features(backbone, crops, TRAINING_VIEW_ANGLES).half())
        angles.append(copy_angles)
    return torch.stack(features), torch.tensor(angles)


def fit_head(features: Tensor, angles: Tensor, view_count: int) -> Tensor:
    """Fit a head by logistic regression on the view-averaged logits.

    Including the average in the loss makes the head learn the signal that averaging preserves.

    Args:
        features: Shape [P, 2, 8, D], from `extract_training_features`.
        angles: Shape [P, 2], from `extract_training_features`.
        view_count: The number of views that the head will be used with.

    Returns:
        A matrix of shape [2M, D + 1] for M Fourier orders, whose last column is the bias.
    """
    inputs, view_angles = _group_views(features, angles, view_count)
    max_order = FINE_MAX_ORDER if view_count == FINE_VIEW_COUNT else COARSE_MAX_ORDER
    orders = torch.arange(1, max_order + 1).repeat_interleave(2)
    damping = orders[:, None] ** -0.5
    ridge_weight = RIDGE_WEIGHT / len(features)
    if view_count < TRAINING_VIEW_COUNT:
        ridge_weight *= FEW_VIEWS_RIDGE_FACTOR

    def compute_loss(weights: Tensor, standardized_inputs: Tensor) -> Tensor:
        logits = _compute_logits(weights * damping, standardized_inputs, view_angles)
        return _compute_cross_entropy(logits, view_count) + ridge_weight * weights.square().sum()

    weight_shape = (len(orders), inputs.shape[-1] + 1)
    weights, mean, std = fit_standardized_weights(inputs, weight_shape, compute_loss)

    # Fold the standardization into the head.
    head = weights * damping
    slopes = head[:, :-1] / std
    bias = head[:, -1] - slopes @ mean
    return torch.cat([slopes, bias[:, None]], 1)


def _make_rotated_copies(photo: Photo, seed: int) -> list[tuple[Tensor, float]]:
    """Return (image, angle) for a C8 rotation of `photo`, and for any rotation of its mirror."""
    rng = item_rng(photo.name, seed)
    pil_image = to_pil(photo.load())
    pil_image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
    mirrored = pil_image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    c8_angle = 45.0 * rng.integers(8)
    continuous_angle = rng.uniform(0, 360)
    copies = []
    for source, angle in (pil_image, c8_angle), (mirrored, continuous_angle):
        # Filter, fill and canvas vary, so that resampling artifacts don't reveal the angle.
        resample = Image.Resampling[rng.choice(RESAMPLING_FILTERS)]
        fill = "white" if rng.random() < WHITE_FILL_PROBABILITY else "black"
        expand = rng.random() < EXPAND_PROBABILITY
        rotated = source.rotate(angle, resample, expand=expand, fillcolor=fill)
        copies.append((as_image(rotated), float(angle)))
    return copies


def _group_views(features: Tensor, angles: Tensor, view_count: int) -> tuple[Tensor, Tensor]:
    """Return features [N, V, D] and true angles [N, V] for all N sets of V evenly spaced views."""
    group_size = min(view_count, TRAINING_VIEW_COUNT)  # the 16-view head is fitted on 8 views

    def group(tensor: Tensor) -> Tensor:
        return tensor.unflatten(2, (group_size, -1)).transpose(2, 3).flatten(0, 2).float()

    view_angles = angles[..., None] + torch.tensor(TRAINING_VIEW_ANGLES)
    return group(features), group(view_angles)


def _compute_logits(head: Tensor, features: Tensor, view_angles: Tensor) -> Tensor:
    """Return a logit for each sample and each of `ERROR_ANGLES`."""
    coefficients = F.linear(features, head[:, :-1], head[:, -1])
    return compute_rotation_logits(coefficients, view_angles, ERROR_ANGLES)


def _compute_cross_entropy(logits: Tensor, view_count: int) -> Tensor:
    """Average two cross-entropies: over all `ERROR_ANGLES`, and over the multiples of 45°."""
    fine_logits = logits[CONTINUOUS_ANGLE_SAMPLES] if view_count == FINE_VIEW_COUNT else logits
    fine_log_likelihood = fine_logits.log_softmax(1)[:, 0].mean()
    c8_log_likelihood = logits[:, C8_CLASSES].log_softmax(1)[:, 0].mean()
    return -(fine_log_likelihood + c8_log_likelihood) / 2


def _fit_logit_scale(logits: Tensor, view_count: int) -> float:
    """Return the inverse temperature that minimizes the cross-entropy of held-out `logits`."""

    def compute_loss(scale: float) -> float:
        return float(_compute_cross_entropy(logits * scale, view_count))

    return float(minimize_scalar(compute_loss, bounds=LOGIT_SCALE_BOUNDS).x)
