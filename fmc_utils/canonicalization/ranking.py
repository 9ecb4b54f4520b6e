"""Rank the given views of one object, from the most typical to the least."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from fmc_utils.canonicalization.energies.base import EnergyFunction, as_energy
from fmc_utils.canonicalization.energies.classification import compute_class_energy
from fmc_utils.datasets.videos import Video, find_videos
from fmc_utils.images.io import Images, as_batch, as_image
from fmc_utils.models.clip import Clip, ZeroShot, load_clip
from fmc_utils.models.labels import get_imagenet_classes

LOGIT_SCALE = 100  # CLIP is trained with its cosines times this as logits
MIN_VOTER_COUNT = 3  # frames that determine the consensus class


@dataclass(frozen=True)
class Ranking:
    """The frames of one object, sorted from the most typical to the least.

    Attributes:
        images: The frames as they were scored, each [3, H, W] in [0, 1].
        names: Their file names, or their indices in the input list.
        energies: Their energies in ascending order, [N], on the CPU.
        skipped: The reason that each unusable frame was skipped, by file name.
    """

    images: list[Tensor] = field(repr=False)
    names: list[str | int]
    energies: Tensor = field(repr=False)
    skipped: Mapping[str, str]

    @property
    def best(self) -> str | int:
        """The name of the frame with the lowest energy."""
        return self.names[0]


def compute_consensus_energy(cosines: Tensor) -> Tensor:
    """Compute each frame's negative log-odds of the class that the best frames agree on.

    The best third of the frames (at least three) by FMC's classification energy determine that
    class. That energy alone would reward a frame that is confidently misclassified.

    Args:
        cosines: CLIP's cosine similarities for the frames of one object, [frames, classes].

    Returns:
        Float32 energies in nats, [frames], on the device of `cosines`.
    """
    device = cosines.device
    cosines = cosines.cpu()  # MPS has no float64
    logits = LOGIT_SCALE * cosines.double()
    voter_count = max(MIN_VOTER_COUNT, math.ceil(len(cosines) / 3))
    voter_indices = compute_class_energy(cosines).argsort(stable=True)[:voter_count]
    consensus_class = logits[voter_indices].mean(0).argmax()
    other_logits = logits.index_fill(1, consensus_class, -math.inf)
    other_logsumexp = other_logits.logsumexp(1) if logits.shape[1] > 1 else 0
    return (other_logsumexp - logits[:, consensus_class]).float().to(device)


def rank_frames(
    frames: Images | Video,
    class_names: Sequence[str] | None = None,
    clip: Clip | None = None,
    energy: EnergyFunction | None = None,
) -> Ranking:
    """Rank the frames of one object, by default with `compute_consensus_energy`.

    Args:
        frames: A directory with one sequence of frames, a `Video`, or a list or batch of images.
        class_names: The classes of the consensus energy. None selects ImageNet's.
        clip: The model of the consensus energy. None selects `load_clip()`.
        energy: An energy that scores each frame independently, to use instead.

    Returns:
        The ranking, with `names`, `images` and `energies` from best to worst, the `best` name, and
        the `skipped` frames.

    Raises:
        ValueError: If `energy` is combined with `class_names` or `clip`, or if `frames` has several
            sequences or no usable frame.
    """
    if energy is not None and (class_names is not None or clip is not None):
        raise ValueError("Pass either class_names and clip, or energy, but not both")
    if isinstance(frames, str | os.PathLike) and not Path(frames).is_file():
        videos = find_videos(frames)
        if len(videos) > 1:
            raise ValueError(
                f"frames must contain one sequence, got {len(videos)} sequences in {frames}"
            )
        frames = videos[0]

    names: list[str | int]
    if isinstance(frames, Video):
        loaded = frames.load()
        images = loaded.images
        names = list(loaded.names)
        skipped = loaded.skipped
        if not images:
            raise ValueError(f"{frames.name} has no usable frame: {skipped}")
    else:
        batch, _ = as_batch(frames)
        images = [as_image(image) for image in batch]
        names = list(range(len(images)))
        skipped = {}

    if energy is None:
        if class_names is None:
            class_names = get_imagenet_classes()
        classifier = ZeroShot(clip or load_clip(), class_names)
        energies = compute_consensus_energy(classifier(images))
    else:
        energies = as_energy(energy)(images)
    energies, order = energies.cpu().sort(stable=True)
    return Ranking(
        images=[images[index] for index in order],
        names=[names[index] for index in order],
        energies=energies,
        skipped=skipped,
    )
