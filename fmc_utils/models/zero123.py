"""Zero123, built from diffusers' components: novel views of the object in one image."""

import json
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fmc_utils.images.geometry import crop_center_square, object_crop
from fmc_utils.images.io import ImageLike
from fmc_utils.models.hub import Repository
from fmc_utils.models.isolation import isolate_construction
from fmc_utils.models.loading import (
    DIFFUSERS_WEIGHTS,
    find_processor_directory,
    load_diffusers_network,
    load_transformers_network,
    make_configs_deterministic,
    report_load_errors,
)
from fmc_utils.models.preprocessing import (
    Preprocessing,
    Resize,
    parse_image_processor,
    parse_interpolation,
    parse_normalization,
)
from fmc_utils.utils.batching import get_batch_size
from fmc_utils.utils.device import Device, Precision, runtime
from fmc_utils.utils.files import PathLike
from fmc_utils.utils.validation import validate_integer

if TYPE_CHECKING:
    from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
    from transformers import CLIPVisionModelWithProjection

# The camera projection's directory in each published layout, and its layer's name there.
PROJECTION_LAYERS = {"cc_projection": "projection", "clip_camera_projection": "proj"}
CAMERA_EMBEDDING_SIZE = 4
MAX_STEPS = 999
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
# Their preprocessing is CLIP's default, so cached weights need no further file.
ORIGINAL_MODELS = ("kxic/zero123-xl", "ashawkey/zero123-xl-diffusers")


class Zero123(nn.Module):
    """A generator for `NovelViews`. `load_zero123` constructs it.

    Args:
        unet: The noise predictor, whose input is the noisy latents and the input image's latents.
        vae: The autoencoder.
        image_encoder: CLIP's image encoder.
        projection: Maps the image embedding and the camera embedding to the UNet's token.
        scheduler: The DDIM scheduler. Its timesteps are set here.
        preprocessing: Of the image encoder.
        steps: The number of DDIM steps for each view.
        guidance: The scale of classifier-free guidance.
        seed: Of the initial noise, which is the same for every view.

    Attributes:
        size: The side of the generated images, in pixels.
    """

    def __init__(
        self,
        unet: UNet2DConditionModel,
        vae: AutoencoderKL,
        image_encoder: CLIPVisionModelWithProjection,
        projection: nn.Linear,
        scheduler: DDIMScheduler,
        preprocessing: Preprocessing,
        steps: int,
        guidance: float,
        seed: int,
    ) -> None:
        super().__init__()
        self.unet = unet
        self.vae = vae
        self.image_encoder = image_encoder
        self.projection = projection
        self.scheduler = scheduler
        self.preprocessing = preprocessing
        self.guidance = guidance
        self.seed = seed
        scheduler.set_timesteps(steps)
        vae_scale_factor = 2 ** (len(self.vae.config.block_out_channels) - 1)
        self.size = self.unet.config.sample_size * vae_scale_factor

    @torch.no_grad()
    def forward(self, image: ImageLike) -> Callable[[Tensor], Tensor]:
        """Encode an image, to generate novel views of its object.

        Args:
            image: One object on a white background, in [0, 1].

        Returns:
            A function from camera offsets of shape [N, 2], as (azimuth, elevation) in degrees
            relative to `image`, to float32 images in [0, 1] of shape [N, 3, size, size].

        Raises:
            ValueError: If `image` is entirely white.
        """
        crop = crop_center_square(object_crop(image), self.size)[None].to(self.vae.device)
        encoder_input = self._preprocess(crop).to(self.image_encoder.dtype)
        image_embedding = self.image_encoder(encoder_input).image_embeds
        # Zero123 is conditioned on latents without the VAE's scaling factor.
        image_latents = self.vae.encode((2 * crop - 1).to(self.vae.dtype)).latent_dist.mode()
        return partial(self._generate_views, image_embedding, image_latents)

    def _preprocess(self, crop: Tensor) -> Tensor:
        """Return the image encoder's input."""
        resize = self.preprocessing.resize
        if resize.interpolation == "bicubic" and resize.crop_fraction == 1:
            # Zero123 was trained with this variant, which neither antialiases nor clamps.
            size = (resize.height, resize.width)
            resized = F.interpolate(crop, size, mode="bicubic", align_corners=True)
        else:
            resized = resize(crop)
        mean = resized.new_tensor(self.preprocessing.mean).view(3, 1, 1)
        std = resized.new_tensor(self.preprocessing.std).view(3, 1, 1)
        return (resized - mean) / std

    @torch.no_grad()
    def _generate_views(
        self, image_embedding: Tensor, image_latents: Tensor, offsets: Tensor
    ) -> Tensor:
        azimuth, elevation = torch.as_tensor(offsets).float().deg2rad().T
        radius = torch.zeros_like(azimuth)
        cameras = torch.stack([-elevation, azimuth.sin(), azimuth.cos(), radius], 1)
        image_embeddings = image_embedding.expand(len(cameras), -1)
        conditioning = torch.cat([image_embeddings, cameras.to(image_embedding)], 1)
        tokens = self.projection(conditioning)[:, None]
        batches = tokens.split(get_batch_size(self.size))
        return torch.cat([self._denoise(batch, image_latents) for batch in batches])

    def _denoise(self, tokens: Tensor, image_latents: Tensor) -> Tensor:
        """Sample an image for each token, by DDIM with classifier-free guidance."""
        generator = torch.Generator().manual_seed(self.seed)
        noise = torch.randn(image_latents.shape, generator=generator)
        image_latents = image_latents.expand(len(tokens), -1, -1, -1)
        latents = noise.to(image_latents.device).expand_as(image_latents)  # fp32 at any precision

        # The first half of each batch is unconditional.
        tokens = torch.cat([torch.zeros_like(tokens), tokens])
        image_latents = torch.cat([torch.zeros_like(image_latents), image_latents])
        for timestep in self.scheduler.timesteps:
            inputs = torch.cat([latents.repeat(2, 1, 1, 1).to(image_latents), image_latents], 1)
            output = self.unet(inputs, timestep, tokens).sample.float()
            unconditional_noise, conditional_noise = output.chunk(2)
            guidance_term = self.guidance * (conditional_noise - unconditional_noise)
            predicted_noise = unconditional_noise + guidance_term
            latents = self.scheduler.step(predicted_noise, timestep, latents).prev_sample
        latents = latents / self.vae.config.scaling_factor
        pixels = self.vae.decode(latents.to(self.vae.dtype)).sample
        return (pixels.float() / 2 + 0.5).clamp(0, 1)


def load_zero123(
    name: PathLike = "kxic/zero123-xl",
    steps: int = 50,
    guidance: float = 3,
    seed: int = 0,
    precision: Precision | None = None,
    *,
    device: Device | None = None,
) -> Zero123:
    """Load Zero123, a generator for `NovelViews`.

    Args:
        name: `owner/name` on the hub or a directory, in the layout of `kxic/zero123-xl` or
            `ashawkey/zero123-xl-diffusers`.
        steps: The number of DDIM steps for each view, from 1 to 999.
        guidance: The scale of classifier-free guidance.
        seed: Of the initial noise, which is the same for every view.
        precision: "fp32", "fp16" or "bf16". The default is the fastest on `device`.
        device: The device to load the model on. The default is that of `runtime`.

    Returns:
        The frozen model. Pass it to `NovelViews`.

    Raises:
        ValueError: If `steps` is not an integer from 1 to 999.
        ModelError: If the model isn't Zero123, or can't be downloaded or read.
    """
    validate_integer("steps", steps, maximum=MAX_STEPS)
    settings = runtime(precision, device)
    with report_load_errors(str(name)), isolate_construction():
        from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
        from transformers import CLIPVisionModelWithProjection

        repository = Repository.from_name(str(name))
        index = json.loads(repository.fetch_file("model_index.json").read_bytes())
        layout = next((directory for directory in PROJECTION_LAYERS if directory in index), None)
        if layout is None:
            raise ValueError(
                f"model_index.json has no {' or '.join(PROJECTION_LAYERS)}, so it isn't Zero123"
            )
        encoder = load_transformers_network(
            CLIPVisionModelWithProjection, repository, "image_encoder"
        )
        unet = load_diffusers_network(UNet2DConditionModel, repository, "unet")
        vae = load_diffusers_network(AutoencoderKL, repository, "vae")
        projection = _load_projection(repository, layout, encoder.config.projection_dim)
        preprocessing = _read_preprocessing(repository, encoder.config.image_size)
        scheduler_directory = repository.fetch_file("scheduler/scheduler_config.json").parent
        scheduler = DDIMScheduler.from_pretrained(
            scheduler_directory, clip_sample=False, steps_offset=1
        )
    make_configs_deterministic(unet, vae, scheduler)
    model = Zero123(unet, vae, encoder, projection, scheduler, preprocessing, steps, guidance, seed)
    return model.to(settings.device, settings.dtype).eval().requires_grad_(False)


def _load_projection(repository: Repository, layout: str, width: int) -> nn.Linear:
    """Load the layer that maps the image embedding and 4 camera coordinates to a token."""
    from diffusers.models.model_loading_utils import load_state_dict

    weights = load_state_dict(str(repository.fetch_weights(DIFFUSERS_WEIGHTS, layout)))
    layer = nn.Linear(width + CAMERA_EMBEDDING_SIZE, width)
    prefix = PROJECTION_LAYERS[layout]
    layer.load_state_dict({key: weights[f"{prefix}.{key}"] for key in ("weight", "bias")})
    return layer


def _read_preprocessing(repository: Repository, image_size: int) -> Preprocessing:
    """Read the image encoder's preprocessing config. Without one, return CLIP's default."""
    from transformers import CLIPImageProcessor

    is_original = repository.name in ORIGINAL_MODELS and not repository.is_local
    directory = None if is_original else find_processor_directory(repository, "feature_extractor")
    if directory is None:
        return Preprocessing(Resize(image_size, image_size), CLIP_MEAN, CLIP_STD)
    processor = CLIPImageProcessor.from_pretrained(directory)
    preprocessing = parse_image_processor(processor)
    if preprocessing is None:
        resize = Resize(image_size, image_size, interpolation=parse_interpolation(processor))
        return Preprocessing(resize, *parse_normalization(processor))
    return preprocessing
