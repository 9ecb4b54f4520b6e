"""A diffusion model from diffusers, reduced to its noise prediction error."""

import inspect
import json
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fmc_utils.models.hub import Repository
from fmc_utils.models.isolation import isolate_construction
from fmc_utils.models.loading import (
    load_diffusers_network,
    load_transformers_network,
    make_configs_deterministic,
    report_load_errors,
)
from fmc_utils.models.preprocessing import Resize
from fmc_utils.utils.device import Device, Precision, runtime
from fmc_utils.utils.files import PathLike

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

UNUSED_COMPONENTS = ("safety_checker", "feature_extractor", "image_encoder")
PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")


class Diffusion(nn.Module):
    """The frozen parts of a diffusers pipeline that `DiffusionEnergy` needs.

    Args:
        pipeline: Operates on pixels, or on a VAE's latents with a text prompt.
        precision: "fp32", "fp16" or "bf16". The default is the fastest on `device`.
        device: The device to load the model on. The default is that of `runtime`.

    Attributes:
        size: The longer side of the model's images, in pixels.
        alphas_cumprod: The noise schedule's ᾱ for each timestep.
        prompt_embeddings: Of the empty prompt, or None for a model on pixels.

    Raises:
        ValueError: If the scheduler's `prediction_type` is not in `PREDICTION_TYPES`.
    """

    alphas_cumprod: Tensor
    prompt_embeddings: Tensor | None

    def __init__(
        self,
        pipeline: DiffusionPipeline,
        precision: Precision | None = None,
        *,
        device: Device | None = None,
    ) -> None:
        super().__init__()
        settings = runtime(precision, device)
        self.prediction_type = pipeline.scheduler.config.prediction_type
        if self.prediction_type not in PREDICTION_TYPES:
            raise ValueError(
                f"the scheduler's prediction_type is {self.prediction_type!r}, "
                f"but must be one of {PREDICTION_TYPES}"
            )
        self.unet = pipeline.unet
        self.vae = getattr(pipeline, "vae", None)
        make_configs_deterministic(self.unet, self.vae)
        height, width = _get_image_shape(pipeline)
        self.resize = Resize(height, width)
        self.size = max(height, width)
        prompt_embeddings = None
        if self.vae is not None:
            with torch.no_grad():
                prompt_embeddings = pipeline.encode_prompt("", pipeline.device, 1, False)[0]
        self.register_buffer("prompt_embeddings", prompt_embeddings)
        self.to(settings.device, settings.dtype).eval().requires_grad_(False)
        # Registered after the cast, so that the schedule stays in fp32.
        alphas_cumprod = pipeline.scheduler.alphas_cumprod.float().to(settings.device)
        self.register_buffer("alphas_cumprod", alphas_cumprod)

    def encode(self, images: Tensor) -> Tensor:
        """Convert images to the UNet's input space, without noise.

        Args:
            images: Shape [B, 3, H, W], in [0, 1]. They are center-cropped and resized.

        Returns:
            Float32 samples of shape [B, C, h, w] on the model's device: pixels in [−1, 1], or the
            scaled mode of the VAE's latent distribution.
        """
        pixels = self.resize(images.float()).to(self.alphas_cumprod) * 2 - 1
        if self.vae is None:
            return pixels
        latents = self.vae.encode(pixels.to(self.vae.dtype)).latent_dist.mode()
        return latents.float() * self.vae.config.scaling_factor

    def compute_noise_errors(self, samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """Add noise to samples, and measure how well the UNet predicts it.

        Args:
            samples: The result of `encode`, of shape [B, C, h, w].
            noise: Standard normal noise, broadcastable with `samples`.
            timesteps: Each row's integer index into the noise schedule, of shape [B].

        Returns:
            The mean squared error of the predicted noise, of shape [B].
        """
        alphas_cumprod = self.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        signal_scale = alphas_cumprod.sqrt()
        noise_scale = (1 - alphas_cumprod).sqrt()
        noisy_samples = signal_scale * samples + noise_scale * noise
        conditioning = []
        if self.prompt_embeddings is not None:
            conditioning.append(self.prompt_embeddings.expand(len(noisy_samples), -1, -1))
        output = self.unet(noisy_samples.to(self.unet.dtype), timesteps, *conditioning).sample
        prediction = output[:, : noisy_samples.shape[1]].float()  # further channels are a variance
        if self.prediction_type == "v_prediction":
            predicted_noise = signal_scale * prediction + noise_scale * noisy_samples
        elif self.prediction_type == "sample":
            predicted_noise = (noisy_samples - signal_scale * prediction) / noise_scale
        else:
            predicted_noise = prediction
        return (predicted_noise - noise).square().mean((1, 2, 3))


def load_diffusion(
    name: PathLike = "google/ddpm-cifar10-32",
    precision: Precision | None = None,
    *,
    device: Device | None = None,
) -> Diffusion:
    """Load a diffusers pipeline. The FMC paper's is Stable Diffusion 2 base.

    Args:
        name: `owner/name` on the hub, or a directory.
        precision: "fp32", "fp16" or "bf16". The default is the fastest on `device`.
        device: The device to load the model on. The default is that of `runtime`.

    Returns:
        The frozen model, for `DiffusionEnergy`.

    Raises:
        ModelError: If the pipeline is unknown or unsupported, or can't be downloaded or read.
    """
    with report_load_errors(str(name)), isolate_construction():
        return Diffusion(_load_pipeline(Repository.from_name(str(name))), precision, device=device)


def _load_pipeline(repository: Repository) -> DiffusionPipeline:
    """Assemble a pipeline from its components."""
    # `DiffusionPipeline.from_pretrained` would send requests for cached files, accept missing
    # weights, and show a progress bar that only a process-wide setting disables.
    import diffusers

    index = json.loads(repository.fetch_file("model_index.json").read_bytes())
    if "vqvae" in index:
        raise ValueError("the pipeline's autoencoder must be a vae, got a vqvae")
    pipeline_class = getattr(diffusers, index["_class_name"])
    arguments: dict[str, object] = {}
    for name in inspect.signature(pipeline_class).parameters:
        if name in UNUSED_COMPONENTS or index.get(name) == [None, None]:
            arguments[name] = None
        elif name == "requires_safety_checker":
            arguments[name] = False
        elif isinstance(index.get(name), list):
            arguments[name] = _load_component(repository, name, *index[name])
        elif name in index:
            arguments[name] = index[name]
    return pipeline_class(**arguments)


def _load_component(repository: Repository, name: str, library: str, class_name: str) -> object:
    """Load a component from its subdirectory, or from the root, where early pipelines store it."""
    import diffusers
    import transformers

    if library == "transformers":
        component_class = getattr(transformers, class_name)
        if issubclass(component_class, nn.Module):
            return load_transformers_network(component_class, repository, name)
        return component_class.from_pretrained(repository.fetch_tokenizer(name))
    component_class = getattr(diffusers, class_name)
    config_name = component_class.config_name
    config_path = repository.fetch_file(f"{name}/{config_name}", config_name)
    if not issubclass(component_class, nn.Module):
        return component_class.from_pretrained(config_path.parent)
    is_nested = repository.find_cached_file(f"{name}/{config_name}") is not None
    return load_diffusers_network(component_class, repository, name if is_nested else "")


def _get_image_shape(pipeline: DiffusionPipeline) -> tuple[int, int]:
    sample_size = pipeline.unet.config.sample_size
    height, width = (sample_size,) * 2 if isinstance(sample_size, int) else sample_size
    scale = getattr(pipeline, "vae_scale_factor", 1)
    return height * scale, width * scale
