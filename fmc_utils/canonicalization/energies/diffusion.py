"""FMC's diffusion energy: the error of a diffusion model's noise prediction."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fmc_utils.canonicalization.energies.base import Energy
from fmc_utils.canonicalization.families.base import Family
from fmc_utils.models.diffusion import Diffusion
from fmc_utils.utils.batching import get_batch_size
from fmc_utils.utils.validation import validate_integer


class DiffusionEnergy(Energy):
    """The mean squared error of the predicted noise, averaged over `timesteps`.

    Every image gets the same noise, so energies differ only because the images do.

    Args:
        model: The diffusion model, from `load_diffusion`.
        timesteps: Indices into the model's noise schedule. Each costs one evaluation per image.
        seed: The random seed of the noise.

    Raises:
        ValueError: If `timesteps` is empty, or has a value that is not an index of the schedule.
    """

    def __init__(
        self, model: Diffusion, timesteps: Iterable[int] = range(500, 1000, 20), seed: int = 0
    ) -> None:
        timesteps = list(timesteps)
        if not timesteps:
            raise ValueError("timesteps must not be empty")
        max_timestep = len(model.alphas_cumprod) - 1
        for index, timestep in enumerate(timesteps):
            validate_integer(f"timesteps[{index}]", timestep, minimum=0, maximum=max_timestep)
        self.model = model
        self.timesteps = torch.tensor(timesteps)
        self.seed = seed
        super().__init__(self._compute_energies, size=model.resize.square_size)

    def _format_arguments(self) -> list[str]:
        return [f"<{len(self.timesteps)} timesteps>", f"seed={self.seed}"]

    def cost(self, family: Family, candidates: int) -> int:
        """Count the model evaluations that `score` needs for one image.

        Args:
            family: The family that generates the candidates.
            candidates: The number of candidates.

        Returns:
            The number of candidates times the number of timesteps.
        """
        return candidates * len(self.timesteps)

    def sample_noise(self, clean: Tensor) -> Tensor:
        """Sample the standard normal noise of each timestep, which is the same on every call.

        Args:
            clean: Encoded images, [B, C, H, W].

        Returns:
            The noise, [timesteps, C, H, W], with the dtype and device of `clean`.
        """
        generator = torch.Generator().manual_seed(self.seed)
        return torch.randn(len(self.timesteps), *clean.shape[1:], generator=generator).to(clean)

    def _compute_energies(self, images: Tensor) -> Tensor:
        batch_size = get_batch_size(self.model.size)
        clean = torch.cat([self.model.encode(batch) for batch in images.split(batch_size)])
        noise = self.sample_noise(clean)
        timesteps = self.timesteps.to(clean.device)
        timestep_count = len(timesteps)
        errors = []
        for pair_indices in torch.arange(len(clean) * timestep_count).split(batch_size):
            image_indices = pair_indices // timestep_count
            timestep_indices = pair_indices % timestep_count
            batch_errors = self.model.compute_noise_errors(
                clean[image_indices], noise[timestep_indices], timesteps[timestep_indices]
            )
            errors.append(batch_errors)
        return torch.cat(errors).view(-1, timestep_count).mean(1).to(images.device)
