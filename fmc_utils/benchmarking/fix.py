"""Benchmark the accuracy of `fix` with its defaults, and the time and memory of the command."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from fmc_utils.datasets.images import Photo
from fmc_utils.datasets.sampling import item_rng, sample
from fmc_utils.evaluation.statistics import compute_confidence_interval
from fmc_utils.images.io import to_pil
from fmc_utils.tools.fix.pipeline import fix
from fmc_utils.utils.device import get_peak_memory_gb, runtime

# The thresholds of `fix` were tuned on this many ImageNet images, sampled with seed 0.
TUNING_IMAGE_COUNT = 350
MAX_DISTINCT_FILES = 50


def exclude_tuning_photos(photos: Sequence[Photo]) -> list[Photo]:
    """Return the ImageNet photos that the thresholds of `fix` were not tuned on."""
    if len(photos) <= TUNING_IMAGE_COUNT:
        return list(photos)
    tuning_photos = set(sample(photos, TUNING_IMAGE_COUNT, 0))
    return [photo for photo in photos if photo not in tuning_photos]


def measure_accuracy(photos: Sequence[Photo], image_count: int | None, seed: int) -> Iterator[str]:
    """Run `fix` on each image twice: upright, and rotated by a random multiple of 90°.

    Args:
        photos: Upright images.
        image_count: The number to sample, or None for all.
        seed: The seed of the sample and of the angles.

    Yields:
        Lines of text, each with a rate and its confidence interval.
    """
    angles_by_name: dict[str, int] = {}
    with tempfile.TemporaryDirectory() as directory:
        for photo in sample(photos, image_count, seed, allow_fewer=True):
            pil_image = to_pil(photo.load())
            random_angle = 90 * int(item_rng(photo.name, seed).integers(1, 4))
            for angle in (0, random_angle):
                name = f"{len(angles_by_name)}.jpg"
                angles_by_name[name] = angle
                pil_image.rotate(angle, expand=True).save(Path(directory, name), quality=95)
        report = fix(directory, Path(directory, "out"), dry_run=True)

    input_angles = report["file"].map(angles_by_name)
    is_rotated = input_angles != 0
    is_correct = (input_angles + report["angle"]) % 360 == 0
    is_wrongly_rotated = ~is_correct & (report["angle"] != 0)
    yield _format_rate("Turned photos corrected", is_correct[is_rotated])
    yield _format_rate("Turned photos turned wrongly", is_wrongly_rotated[is_rotated])
    yield _format_rate("Upright photos turned", ~is_correct[~is_rotated])
    is_near_threshold = report["confidence"].between(0.85, 0.95)
    if is_near_threshold.any():
        mean_confidence = report["confidence"][is_near_threshold].mean()
        title = f"Right, of answers with confidence 0.85 to 0.95 (mean {mean_confidence:.2f})"
        yield _format_rate(title, is_correct[is_near_threshold])


def measure_speed(photos: Sequence[Photo], file_count: int, megapixels: float, seed: int) -> str:
    """Time `fmc fix` in a subprocess, on JPEG files of which a tenth are sideways.

    Args:
        photos: Upright images. Up to 50 are enlarged, given sensor noise, and repeated.
        file_count: The number of files.
        megapixels: The size of each file.
        seed: The seed of the sample and of the noise.

    Returns:
        A line of text with the time, the throughput and the peak memory, and the time that one
        thread of Pillow takes to decode the same files in full.
    """
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.jpg") for index in range(file_count)]
        _write_test_files(photos, paths, megapixels, seed)
        megabytes = paths[0].stat().st_size / 1e6
        command = [sys.executable, "-m", "fmc_utils", "fix", directory, "--out", f"{directory}/out"]
        start_time = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start_time
        decoding_seconds = _time_full_decoding(paths)
    gigabytes = get_peak_memory_gb(children=True)
    return (
        f"{file_count} JPEGs of {megapixels:g} megapixels and about {megabytes:.1f} MB: "
        f"{seconds:.1f} s with start-up, {file_count / seconds:.1f} a second, "
        f"{gigabytes:.2f} GB at most. That is {seconds / decoding_seconds:.1f} times the "
        f"{decoding_seconds:.1f} s of decoding them with Pillow. {runtime()}."
    )


def _time_full_decoding(paths: Sequence[Path]) -> float:
    start_time = time.perf_counter()
    for path in paths:
        with Image.open(path) as pil_image:
            pil_image.load()
    return time.perf_counter() - start_time


def _write_test_files(
    photos: Sequence[Photo], paths: Sequence[Path], megapixels: float, seed: int
) -> None:
    width = round(1000 * (megapixels * 4 / 3) ** 0.5)
    height = width * 3 // 4
    noise = np.random.default_rng(seed).integers(-4, 5, (height, width, 1), dtype=np.int16)
    distinct_photos = sample(photos, min(len(paths), MAX_DISTINCT_FILES), seed, allow_fewer=True)
    for index, photo in enumerate(distinct_photos):
        pixels = np.asarray(to_pil(photo.load()).resize((width, height))) + noise
        pil_image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        angle = 90 if index % 10 == 9 else 0
        pil_image.rotate(angle, expand=True).save(paths[index], quality=92)
    for index in range(len(distinct_photos), len(paths)):
        paths[index].hardlink_to(paths[index % len(distinct_photos)])


def _format_rate(title: str, outcomes: pd.Series) -> str:
    mean, low, high = (100 * value for value in compute_confidence_interval(outcomes))
    return f"{title}: {mean:.1f}% [{low:.1f}, {high:.1f}], n = {len(outcomes)}"
