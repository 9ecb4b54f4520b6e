"""Fit a color or contrast probe on synthetically corrupted copies of unlabelled photos."""

import io
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from fmc_utils.canonicalization.probes.photometric import (
    FEATURE_EXTRACTORS,
    EstimateFusionNetwork,
    PhotometricProbe,
    stack_features,
)
from fmc_utils.canonicalization.probes.photometric_features import PhotometricFeatures
from fmc_utils.canonicalization.probes.serialization import PhotometricKind
from fmc_utils.datasets.images import Photo
from fmc_utils.datasets.sampling import item_rng
from fmc_utils.images.color import apply_gamma, log_chroma_to_illuminant, quantize_image
from fmc_utils.images.geometry import rotate
from fmc_utils.images.io import as_image, to_pil
from fmc_utils.utils.device import build_initialized

MAX_IMAGE_SIZE = 384
THUMBNAIL_SIZE = 128  # an image whose shorter side is below this counts as a thumbnail
SAMPLES_PER_IMAGE = 40
SAMPLES_PER_THUMBNAIL = 8

# Augmentation and corruption. Each range is sampled uniformly.
CROP_PROBABILITY = 0.6
CROP_FRACTION_RANGE = (0.5, 1)
SHORTER_SIDE_RANGE = (96, 224)
UNSHIFTED_PROBABILITY = 0.25
LOG_GAMMA_RANGE = (-2.2, 2.2)
CAST_SCALES = (0.4, 1.1, 1.6)
CAST_SCALE_PROBABILITIES = (0.15, 0.7, 0.15)
LOG_GAIN_DIVISOR_RANGE = (-1, 0.3)
ROTATION_PROBABILITY = 0.05
JPEG_PROBABILITY = 0.2
JPEG_QUALITY_RANGE = (70, 96)

# The simulated raw sensor, which replaces a fraction of the color casts.
SENSOR_PROBABILITY = 0.25
DECODING_GAMMA_RANGE = (2, 2.6)
CROSSTALK_RANGE = (0.1, 0.3)
CROSSTALK_VARIATION_RANGE = (0.3, 1.7)
HIGHLIGHT_EXPONENT = 4
HIGHLIGHT_GAIN_RANGE = (0, 1.5)
HIGHLIGHT_CHROMA_STD = 0.05
MAX_SPECULAR_COUNT = 3
MAX_SPECULAR_SIZE = 4  # in pixels
SPECULAR_CHROMA_STD = 0.4
SPECULAR_LOG_INTENSITY_RANGE = (0, 3)
SENSOR_SHIFT_RANGE = (-0.8, 1.8)
SENSOR_LOG_MEAN_RANGE = (-3, -1.2)
SENSOR_MAX_VALUES = (255, 65535)

# Optimization.
MIN_STEPS = 200
MAX_STEPS = 12_000
SAMPLES_PER_EXTRA_STEP = 10
BATCH_SIZE = 256
MAX_LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.2
ERROR_OFFSET = 0.02  # bounds the square root's gradient at zero error
DETECTION_LOSS_WEIGHT = 0.3
SHIFTED_WEIGHT_DISCOUNT = 2 / 3  # gives shifted and unshifted samples equal prior probability


def fit_photometric_probe(
    kind: PhotometricKind, photos: Sequence[Photo], seed: int = 0
) -> PhotometricProbe:
    """Fit a probe that treats the color or contrast of `photos` as canonical."""
    samples = []
    for photo in tqdm(photos, "photos", mininterval=1):
        samples += extract_training_features(kind, photo, seed)
    if not samples:
        raise ValueError(
            f"sources must contain a photograph to fit a {kind} probe, "
            f"got {len(photos)} images that are all grayscale, flat or graphics"
        )
    inputs, shifts = zip(*samples, strict=True)
    estimates, features, _ = stack_features(inputs)
    network = fit_fusion_network(estimates, features, torch.tensor(np.array(shifts)).float(), seed)
    description = f"Fitted on {len(shifts)} copies of {len(photos)} images with seed {seed}."
    return PhotometricProbe(kind, network, description)


def extract_training_features(
    kind: PhotometricKind, photo: Photo, seed: int
) -> list[tuple[PhotometricFeatures, np.ndarray]]:
    """Return the features and the true shift of each valid corrupted copy of `photo`."""
    rng = item_rng(photo.name, seed)
    pil_image = to_pil(photo.load())
    pil_image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
    is_thumbnail = min(pil_image.size) < THUMBNAIL_SIZE
    sample_count = SAMPLES_PER_THUMBNAIL if is_thumbnail else SAMPLES_PER_IMAGE
    samples = []
    for _ in range(sample_count):
        image, shift = make_corrupted_sample(kind, pil_image, rng)
        features = FEATURE_EXTRACTORS[kind](image)
        if features.is_valid:
            samples.append((features, shift))
    return samples


def make_corrupted_sample(
    kind: PhotometricKind, pil_image: Image.Image, rng: np.random.Generator
) -> tuple[Tensor, np.ndarray]:
    """Crop an image, apply a random shift or none, and quantize or JPEG-compress the result.

    Args:
        kind: Whether the shift is a color cast or a gamma curve.
        pil_image: The canonical RGB image.
        rng: The source of all randomness.

    Returns:
        The image in [0, 1], of shape [3, H, W], and the applied shift: log-chroma (u, v) of shape
        [2], or log γ of shape [1].
    """
    image = _crop_randomly(pil_image, rng)
    shift = np.zeros(2 if kind == "color" else 1)
    if rng.random() > UNSHIFTED_PROBABILITY:
        if kind == "contrast":
            shift = rng.uniform(*LOG_GAMMA_RANGE, 1)
            image = apply_gamma(image, shift[0])
        elif rng.random() < SENSOR_PROBABILITY:
            return _simulate_raw_sensor(image, rng)
        else:
            image, shift = _apply_random_cast(image, rng)
    if rng.random() < ROTATION_PROBABILITY:
        image = rotate(image, rng.uniform(0, 360))
    if rng.random() < JPEG_PROBABILITY:
        buffer = io.BytesIO()
        to_pil(image).save(buffer, "JPEG", quality=int(rng.integers(*JPEG_QUALITY_RANGE)))
        return as_image(Image.open(buffer)), shift
    return quantize_image(image), shift


def fit_fusion_network(
    estimates: Tensor, features: Tensor, shifts: Tensor, seed: int
) -> EstimateFusionNetwork:
    """Train the network to detect and regress shifts.

    The regression loss is the square root of the error. It is concave, so the network selects an
    exact estimate instead of averaging it with others.

    Args:
        estimates: Shape [N, K, D].
        features: Shape [N, C].
        shifts: The true shifts, of shape [N, D]. Unshifted samples have zeros.
        seed: Of the initial weights and the batches.

    Returns:
        The trained network, on the CPU.
    """
    generator = torch.Generator().manual_seed(seed)
    sample_count, estimate_count, parameter_count = estimates.shape
    step_count = min(MAX_STEPS, MIN_STEPS + sample_count // SAMPLES_PER_EXTRA_STEP)
    with torch.enable_grad():
        network = build_initialized(
            lambda: EstimateFusionNetwork(estimate_count, parameter_count, features.shape[1]),
            generator,
        )
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, MAX_LEARNING_RATE, total_steps=step_count
        )
        batches = torch.randint(sample_count, (step_count, BATCH_SIZE), generator=generator)
        for indices in tqdm(batches, "steps", mininterval=1):
            predicted_shifts, logits = network(estimates[indices], features[indices])
            loss = _compute_loss(predicted_shifts, logits, shifts[indices])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
    return network


def _compute_loss(predicted_shifts: Tensor, logits: Tensor, shifts: Tensor) -> Tensor:
    labels = shifts.any(1).float()  # 1 for shifted samples, which alone have a regression loss
    root_errors = ((predicted_shifts - shifts).norm(dim=1) + ERROR_OFFSET).sqrt()
    sample_weights = 1 - SHIFTED_WEIGHT_DISCOUNT * labels
    cross_entropy = F.binary_cross_entropy_with_logits(logits, labels, sample_weights)
    return (root_errors * labels).mean() + DETECTION_LOSS_WEIGHT * cross_entropy


def _crop_randomly(pil_image: Image.Image, rng: np.random.Generator) -> Tensor:
    """Return a random crop or the whole image, downscaled to a random size."""
    size = np.array(pil_image.size)
    crop_size = size
    if rng.random() < CROP_PROBABILITY:
        crop_size = size * rng.uniform(*CROP_FRACTION_RANGE, 2)
    top_left = rng.uniform(0, size - crop_size)
    box = np.concatenate([top_left, np.minimum(top_left + crop_size, size)])
    scale = min(1, rng.uniform(*SHORTER_SIDE_RANGE) / crop_size.min())
    output_size = np.ceil(crop_size * scale).astype(int)
    return as_image(pil_image.resize(output_size.tolist(), Image.Resampling.BICUBIC, box.tolist()))


def _apply_random_cast(image: Tensor, rng: np.random.Generator) -> tuple[Tensor, np.ndarray]:
    """Return `image` under a random illuminant and exposure, and the illuminant's log-chroma."""
    shift = rng.uniform(-1, 1, 2) * rng.choice(CAST_SCALES, p=CAST_SCALE_PROBABILITIES)
    gains = log_chroma_to_illuminant(shift.tolist())
    # The exposure avoids clipping, or makes the mean gain 1, or is random near those two.
    random_divisor = np.exp(rng.uniform(*LOG_GAIN_DIVISOR_RANGE))
    divisor = rng.choice([gains.max(), gains.mean(), random_divisor])
    return (image * (gains / divisor)[:, None, None]).clamp(0, 1), shift


def _simulate_raw_sensor(image: Tensor, rng: np.random.Generator) -> tuple[Tensor, np.ndarray]:
    """Return a linear, dark image with crosstalk and no white balance, and its log-chroma shift."""
    linear = image ** rng.uniform(*DECODING_GAMMA_RANGE)
    crosstalk = rng.uniform(*CROSSTALK_RANGE) * rng.uniform(*CROSSTALK_VARIATION_RANGE, (3, 3))
    identity = torch.eye(3)
    mixing = identity + torch.from_numpy(crosstalk).float() * (1 - identity)
    raw = torch.einsum("ij,jhw->ihw", mixing / mixing.sum(1, keepdim=True), linear)

    # Tone mapping compresses highlights to white. In a raw image they keep their color, specular
    # reflections are brighter still, and both clip where they exceed the sensor's range.
    highlight_weights = linear.mean(0) ** HIGHLIGHT_EXPONENT
    raw = raw * (1 + rng.uniform(*HIGHLIGHT_GAIN_RANGE) * highlight_weights)
    highlight_gains = _sample_illuminant(HIGHLIGHT_CHROMA_STD, rng) * 3**0.5  # 1 if neutral
    raw = raw * highlight_gains[:, None, None] ** highlight_weights
    for _ in range(rng.integers(MAX_SPECULAR_COUNT + 1)):
        top, left = rng.integers(highlight_weights.shape)
        color = _sample_illuminant(SPECULAR_CHROMA_STD, rng)
        intensity = np.exp(rng.uniform(*SPECULAR_LOG_INTENSITY_RANGE))
        height = rng.integers(1, MAX_SPECULAR_SIZE + 1)
        width = rng.integers(1, MAX_SPECULAR_SIZE + 1)
        raw[:, top : top + height, left : left + width] = (color * intensity)[:, None, None]

    shift = rng.uniform(*SENSOR_SHIFT_RANGE, 2)
    raw = raw * log_chroma_to_illuminant(shift.tolist())[:, None, None]
    target_mean = np.exp(rng.uniform(*SENSOR_LOG_MEAN_RANGE))
    raw = (raw * target_mean / raw.mean().clamp(min=1e-6)).clamp(0, 1)
    max_value = int(rng.choice(SENSOR_MAX_VALUES))
    return quantize_image(raw, max_value), shift


def _sample_illuminant(chroma_std: float, rng: np.random.Generator) -> Tensor:
    return log_chroma_to_illuminant(rng.normal(0, chroma_std, 2).tolist())
