"""DINOv2, the backbone of the rotation probes.

It is built directly from its weights, because importing transformers takes several seconds.
"""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from fmc_utils.models.base import IMAGENET_MEAN_STD, ImageModel
from fmc_utils.models.hub import Repository
from fmc_utils.models.loading import report_load_errors
from fmc_utils.utils.device import Device, Precision, runtime

PATCH_SIZE = 14  # in pixels
HEAD_DIM = 64  # channels per attention head
BLOCK_COUNT = 12
PRETRAINED_GRID_SIZE = 37  # patches per side in the stored position embeddings
LAYER_NORM_EPSILON = 1e-6
FEATURE_BLOCK_INDICES = (7, 9, 11)


def load_dinov2(
    name: str,
    pixel_mask: Tensor,
    precision: Precision | None = None,
    device: Device | None = None,
) -> ImageModel:
    """Load DINOv2 as a feature extractor for a masked square image.

    Args:
        name: `facebook/dinov2-small` or `facebook/dinov2-base`.
        pixel_mask: Booleans of shape [S, S], true for the pixels that the network uses. S is the
            input size, a multiple of 14.
        precision: "fp32", "fp16" or "bf16". The default is the fastest on `device`.
        device: The device to load the model on. The default is that of `runtime`.

    Returns:
        A frozen model that concatenates the class token and the mean patch token of each block in
        `FEATURE_BLOCK_INDICES`.

    Raises:
        ModelError: If the weights can't be downloaded or read.
    """
    with report_load_errors(name):
        weights = load_file(Repository.on_hub(name).fetch_file("model.safetensors"))
    network = _FeatureExtractor(weights, pixel_mask, runtime(precision, device).dtype)
    return ImageModel(
        network, len(pixel_mask), *IMAGENET_MEAN_STD, precision=precision, device=device
    )


class _FeatureExtractor(nn.Module):
    pixel_mask: Tensor
    patch_indices: Tensor  # patches that are mostly unmasked; the others are never computed
    position_embeddings: Tensor  # row 0 includes the class token, so its input is zero

    def __init__(self, weights: dict[str, Tensor], pixel_mask: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        # Each block is cast at once, so that the whole network is never held in fp32.
        self.blocks = nn.ModuleList(
            _TransformerBlock(weights, f"encoder.layer.{index}").to(dtype)
            for index in range(BLOCK_COUNT)
        )
        self.patch_embed = _load_linear(weights, "embeddings.patch_embeddings.projection")
        self.norm = _load_layer_norm(weights, "layernorm")

        patch_coverage = F.avg_pool2d(pixel_mask[None].float(), PATCH_SIZE).flatten()
        patch_indices = (patch_coverage > 0.5).nonzero()[:, 0]
        pretrained_embeddings = weights["embeddings.position_embeddings"][0]
        class_embedding = pretrained_embeddings[:1] + weights["embeddings.cls_token"][0]
        grid_shape = (1, -1, PRETRAINED_GRID_SIZE, PRETRAINED_GRID_SIZE)
        grid = pretrained_embeddings[1:].T.reshape(grid_shape)
        grid = F.interpolate(grid, len(pixel_mask) // PATCH_SIZE, mode="bicubic")
        patch_embeddings = grid[0].flatten(1).T[patch_indices]
        self.register_buffer("pixel_mask", pixel_mask)
        self.register_buffer("patch_indices", patch_indices)
        self.register_buffer("position_embeddings", torch.cat([class_embedding, patch_embeddings]))

    def forward(self, pixels: Tensor) -> Tensor:
        patches = F.pixel_unshuffle(pixels * self.pixel_mask, PATCH_SIZE).flatten(2).mT
        patch_tokens = self.patch_embed(patches[:, self.patch_indices])
        tokens = F.pad(patch_tokens, (0, 0, 1, 0)) + self.position_embeddings
        features = []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in FEATURE_BLOCK_INDICES:
                normalized = self.norm(tokens).float()
                features += [normalized[:, 0], normalized[:, 1:].mean(1)]
        return torch.cat(features, 1)


class _TransformerBlock(nn.Module):
    """A pre-norm block, with the attention scale and LayerScale folded into its linear layers."""

    def __init__(self, weights: dict[str, Tensor], prefix: str) -> None:
        super().__init__()
        attention_scale = weights[f"{prefix}.layer_scale1.lambda1"]
        mlp_scale = weights[f"{prefix}.layer_scale2.lambda1"]
        width = len(attention_scale)
        qkv_names = [f"{prefix}.attention.attention.{name}" for name in ("query", "key", "value")]
        qkv_scale = torch.tensor([HEAD_DIM**-0.5, 1, 1]).repeat_interleave(width)
        self.norm1 = _load_layer_norm(weights, f"{prefix}.norm1")
        self.qkv = _load_linear(weights, *qkv_names, scale=qkv_scale)
        self.proj = _load_linear(weights, f"{prefix}.attention.output.dense", scale=attention_scale)
        self.norm2 = _load_layer_norm(weights, f"{prefix}.norm2")
        self.fc1 = _load_linear(weights, f"{prefix}.mlp.fc1")
        self.fc2 = _load_linear(weights, f"{prefix}.mlp.fc2", scale=mlp_scale)

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(tokens)).unflatten(2, (3, -1, HEAD_DIM))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each [B, heads, tokens, HEAD_DIM]
        if tokens.is_cuda:
            context = F.scaled_dot_product_attention(query, key, value, scale=1.0)
        else:  # for so few tokens, explicit products can be several times faster on a CPU
            context = (query @ key.mT).softmax(3) @ value
        tokens = tokens + self.proj(context.transpose(1, 2).flatten(2))
        return tokens + self.fc2(F.gelu(self.fc1(self.norm2(tokens))))


def _load_linear(weights: dict[str, Tensor], *names: str, scale: Tensor | None = None) -> nn.Linear:
    """Return one layer that concatenates the named layers' outputs, multiplied by `scale`."""
    weight = torch.cat([weights[f"{name}.weight"].flatten(1) for name in names])
    bias = torch.cat([weights[f"{name}.bias"] for name in names])
    if scale is not None:
        weight *= scale[:, None]
        bias *= scale
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    return layer


def _load_layer_norm(weights: dict[str, Tensor], name: str) -> nn.LayerNorm:
    layer = nn.LayerNorm(len(weights[f"{name}.bias"]), LAYER_NORM_EPSILON)
    layer.load_state_dict({key: weights[f"{name}.{key}"] for key in ("weight", "bias")})
    return layer
