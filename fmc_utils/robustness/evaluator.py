"""Corrupt, defend and classify one batch of labelled images."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
import torchvision.transforms.v2.functional as TF
from torch import Tensor

from fmc_utils.canonicalization.families.base import Family
from fmc_utils.canonicalization.stages import Energies, Searches
from fmc_utils.datasets.labelled import Sample, SampleReader
from fmc_utils.evaluation.defenses import apply_correction, run_defense
from fmc_utils.models.adapter import ClassifierAdapter
from fmc_utils.robustness.sweeps import Params, Sweep
from fmc_utils.utils.batching import batch_by_pixel_count, map_batches


@dataclass(frozen=True)
class Batch:
    """The unit of work that is cached. Errors refer to it by `name`."""

    name: str
    samples: Sequence[Sample]


@dataclass(frozen=True)
class Evaluator:
    """Everything that the predictions depend on, except for the samples.

    Attributes:
        classifier: The model under test.
        class_count: The number of its outputs.
        reader: Loads the samples.
        family: The transformations to undo.
        sweep: The corruptions.
        methods: The defenses to compare.
        settings: The energy and the search of each method that canonicalizes.
        seed: The seed of the casts' directions.
    """

    classifier: ClassifierAdapter
    class_count: int
    reader: SampleReader
    family: Family
    sweep: Sweep
    methods: Sequence[str]
    settings: Mapping[str, tuple[Energies, Searches]]
    seed: int

    def evaluate_batch(self, batch: Batch) -> dict[str, object]:
        """Classify each sample under each shift and method.

        Returns:
            `labels` [B], `predictions` [B, shifts, methods], and each method's total `seconds` and
            energy `evaluations`.
        """
        labels = []

        def load_image(sample: Sample) -> Tensor:
            image, label = self.reader.load(sample)
            validate_label(sample, label, self.class_count)
            labels.append(label)
            return image

        predictions = []
        costs = np.zeros((2, len(self.methods)))
        names = (sample.name for sample in batch.samples)
        with torch.no_grad():
            for images in batch_by_pixel_count(map(load_image, batch.samples)):
                predictions.append(self._predict(images, list(islice(names, len(images))), costs))
        seconds, evaluations = costs.tolist()
        return {
            "labels": labels,
            "predictions": np.concatenate(predictions).tolist(),
            "seconds": seconds,
            "evaluations": evaluations,
        }

    def correct_images(
        self, method: str, images: Sequence[Tensor], corruptions: Sequence[Params]
    ) -> tuple[Sequence[Tensor], int]:
        """Return a method's corrected images, and the number of energy evaluations that it made.

        Only the oracle reads `corruptions`. Averaging selects no image, so it returns `images`.
        """
        if method in ("none", "averaging"):
            return images, 0
        if method == "oracle":
            return self._apply(method, images, np.negative(corruptions).tolist()), 0
        result = run_defense(self.family, images, method, *self.settings[method])
        corrections = torch.as_tensor(result.params).tolist()
        evaluation_count = int(torch.as_tensor(result.evaluations).sum())
        return self._apply(method, images, corrections), evaluation_count

    def _predict(self, images: list[Tensor], names: list[str], costs: np.ndarray) -> np.ndarray:
        """Return predictions [B, shifts, methods], and add seconds and evaluations to `costs`."""
        predictions = np.empty((len(images), len(self.sweep.shifts), len(self.methods)), dtype=int)
        for shift_index, shift in enumerate(self.sweep.shifts):
            corruptions = [self.sweep.get_params(shift, name, self.seed) for name in names]
            corrupted_images = list(map(self.sweep.apply, images, corruptions, strict=True))
            for method_index, method in enumerate(self.methods):
                start_time = time.perf_counter()
                inputs, evaluation_count = self.correct_images(
                    method, corrupted_images, corruptions
                )
                if method == "averaging":
                    scores = self._average_scores(inputs)
                else:
                    scores = compute_scores(self.classifier, inputs)
                predictions[:, shift_index, method_index] = scores.argmax(1).tolist()
                costs[:, method_index] += (time.perf_counter() - start_time, evaluation_count)
        return predictions

    def _average_scores(self, images: Sequence[Tensor]) -> Tensor:
        scores = [
            compute_scores(
                self.classifier, self._apply("averaging", images, [params] * len(images))
            )
            for params in self.sweep.averaging_grid
        ]
        return torch.stack(scores).mean(0)

    def _apply(
        self, method: str, images: Sequence[Tensor], corrections: Sequence[Params]
    ) -> list[Tensor]:
        """Apply corrections, and crop or pad to each input's shape, which a model may require."""
        return [
            TF.center_crop(apply_correction(self.family, image, method, params), [*image.shape[1:]])
            for image, params in zip(images, corrections, strict=True)
        ]


def compute_scores(classifier: ClassifierAdapter, images: Iterable[Tensor]) -> Tensor:
    """Return the scores [N, classes] of images of any shapes. Raise `ValueError` if invalid."""

    def classify_batch(batch: Tensor) -> Tensor:
        scores = classifier(batch)
        if scores.ndim != 2 or len(scores) != len(batch) or scores.shape[1] < 2:
            raise ValueError(
                f"model must return two or more scores per image, [{len(batch)}, classes], "
                f"got shape {list(scores.shape)}"
            )
        return scores

    scores = map_batches(classify_batch, images).cpu()
    if not scores.amax(1).isfinite().all():
        raise ValueError("model must return finite scores, got NaN or infinite values")
    return scores


def validate_label(sample: Sample, label: int, class_count: int) -> None:
    """Raise `ValueError` unless `label` is the index of one of the model's outputs."""
    if not 0 <= label < class_count:
        raise ValueError(
            f"Each label must be one of the model's class indices, 0 to {class_count - 1}, "
            f"got {label} for item {sample.name}"
        )
