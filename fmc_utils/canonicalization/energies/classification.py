"""FMC's classification energy, computed from CLIP's cosine similarities."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from fmc_utils.canonicalization.energies.base import Energy
from fmc_utils.models.clip import DEFAULT_PROMPT_TEMPLATE, Clip, ZeroShot

DEFAULT_ALPHA = 0.59  # the paper's value for ImageNet
# CLIP's logits are its cosines times 100, and the largest cosine has a weight of about 0.4.
TEMPERATURE = 0.004


def compute_class_energy(
    cosines: Tensor, alpha: float = DEFAULT_ALPHA, top5: float = 0.0
) -> Tensor:
    """Map cosine similarities [..., classes] to energies [...], by the formula of `ClassEnergy`."""
    top_cosines = cosines.topk(min(5, cosines.shape[-1])).values
    max_cosine = top_cosines[..., 0]
    return alpha * cosines.mean(-1) - (1 - alpha) * max_cosine - top5 * top_cosines.mean(-1)


class ClassEnergy(Energy):
    """FMC's classification energy, α·mean(s) − (1 − α)·max(s) − top5·mean(five largest s).

    s holds CLIP's unscaled cosine similarities between the image and one prompt per class.

    Args:
        clip: The model, from `load_clip`.
        class_names: The names of the classes.
        alpha: The weight α of the mean similarity.
        top5: The weight of the five largest similarities. The paper uses 0.08 on ImageNet.
        prompt: The prompt template, into which each class name is formatted.

    Attributes:
        logits: The zero-shot classifier, which maps images to s, [B, classes].

    Raises:
        ValueError: If `class_names` is not a non-empty list of strings, or has only one distinct
            name while `alpha` is at least 0.5.
    """

    def __init__(
        self,
        clip: Clip,
        class_names: Sequence[str],
        alpha: float = DEFAULT_ALPHA,
        top5: float = 0.0,
        prompt: str = DEFAULT_PROMPT_TEMPLATE,
    ) -> None:
        self.logits = ZeroShot(clip, class_names, prompt)
        self.alpha = alpha
        self.top5 = top5
        self._class_count = len(class_names)
        if len(set(class_names)) == 1 and alpha >= 0.5:
            raise ValueError(
                "alpha must be below 0.5 if class_names has only one class, or the energy is "
                f"inverted or constant, got {alpha!r}"
            )
        super().__init__(self._compute_energies, size=clip.size, temperature=TEMPERATURE)

    def _format_arguments(self) -> list[str]:
        return [f"<{self._class_count} classes>", f"alpha={self.alpha}", f"top5={self.top5}"]

    def from_logits(self, cosines: Tensor, alpha: float | None = None) -> Tensor:
        """Compute energies from precomputed outputs of `logits`.

        Args:
            cosines: The cosine similarities, [..., classes].
            alpha: The weight α, or None for this energy's own.

        Returns:
            The energies, [...].
        """
        return compute_class_energy(cosines, self.alpha if alpha is None else alpha, self.top5)

    def _compute_energies(self, images: Tensor) -> Tensor:
        """Skip the validation in `logits`, which would synchronize once per forward pass."""
        encoder = self.logits.clip.visual
        prompts = self.logits.prompts.float()
        features = encoder.forward_crops(encoder.resize(images)).to(prompts.device)
        cosines = F.normalize(features, dim=-1) @ prompts.T
        return self.from_logits(cosines).to(images.device)
