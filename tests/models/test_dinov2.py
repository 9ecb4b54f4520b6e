import pytest
import torch
import transformers

from fmc_utils.models.dinov2 import FEATURE_BLOCK_INDICES, load_dinov2


@pytest.mark.parametrize("size", [112, 224])
def test_load_dinov2_matches_transformers(demo_images, size):
    pixel_mask = torch.ones(size, size, dtype=torch.bool)
    backbone = load_dinov2("facebook/dinov2-small", pixel_mask, "fp32")
    reference = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    crops = demo_images[:2, :, :size, :size]
    pixels = backbone.normalize_crops(crops).cpu()
    hidden_states = reference(pixels, output_hidden_states=True).hidden_states
    features = []
    for index in FEATURE_BLOCK_INDICES:
        tokens = reference.layernorm(hidden_states[index + 1])
        features += [tokens[:, 0], tokens[:, 1:].mean(1)]
    expected = torch.cat(features, 1)
    torch.testing.assert_close(backbone.forward_crops(crops), expected, atol=2e-3, rtol=0)


def test_fused_attention_matches_explicit_products(demo_images, monkeypatch):
    pixel_mask = torch.ones(28, 28, dtype=torch.bool)
    backbone = load_dinov2("facebook/dinov2-small", pixel_mask, "fp32", device="cpu")
    crops = demo_images[:2, :, :28, :28]
    expected = backbone.forward_crops(crops)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    torch.testing.assert_close(backbone.forward_crops(crops), expected, atol=2e-3, rtol=0)
