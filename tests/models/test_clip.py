import json

import open_clip
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import fmc_utils as fmc
from fmc_utils.models.loading import ModelError


def test_zero_shot_cosines_match_open_clip(demo_images):
    reference, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    pil_images = [fmc.to_pil(image) for image in demo_images]
    tokens = open_clip.tokenize(["a photo of a cat.", "a photo of a very small cup of coffee."])
    pixels = torch.stack([transform(image) for image in pil_images])
    with torch.no_grad():
        image_embeddings, text_embeddings, _ = reference.eval()(pixels, tokens)
    clip = fmc.load_clip("ViT-B-32-quickgelu", precision="fp32")
    actual = fmc.ZeroShot(clip, ["cat", "very small cup of coffee"])(pil_images)
    torch.testing.assert_close(actual, image_embeddings @ text_embeddings.T, atol=1e-5, rtol=0)


@given(
    st.lists(
        st.lists(st.sampled_from(["a", "photo", "Ökö", "."]), max_size=5), min_size=1, max_size=4
    )
)
@example([["a"] * 100, ["a"] * 100])
def test_packed_encode_text_matches_open_clip(clip, sentences):
    texts = [" ".join(words) for words in sentences]
    tokens = open_clip.tokenize(texts).to(clip.text.logit_scale.device)
    expected = clip.text.encode_text(tokens, normalize=True)
    torch.testing.assert_close(clip.encode_text(texts), expected, atol=1e-5, rtol=0)


def test_encode_text_returns_identical_rows_for_equal_texts_across_batches(clip):
    texts = ["a missile.", *(f"a thing, number {n}." for n in range(70)), "A  Missile."]
    embeddings = clip.encode_text(texts)
    assert torch.equal(embeddings[0], embeddings[-1])
    assert len(embeddings.unique(dim=0)) == 71


def test_load_ovseg_extracts_clip_from_checkpoint(tmp_path):
    vision_config = {"image_size": 28, "layers": 1, "width": 64, "patch_size": 14}
    config = {"embed_dim": 8, "quick_gelu": True, "vision_cfg": vision_config}
    config["text_cfg"] = {"width": 64, "heads": 1, "layers": 1}
    (tmp_path / "tiny-ovseg.json").write_text(json.dumps(config))
    open_clip.add_model_config(tmp_path / "tiny-ovseg.json")
    reference = open_clip.create_model("tiny-ovseg").eval()
    weights = reference.state_dict() | {"visual.mask_embedding": torch.ones(3, 4, 64)}
    weights = {f"clip_adapter.clip_model.{name}": value for name, value in weights.items()}
    torch.save({"model": weights | {"backbone.x": torch.ones(1)}}, tmp_path / "ovseg.pth")
    clip = fmc.load_ovseg(tmp_path / "ovseg.pth", "fp32", "tiny-ovseg")
    torch.testing.assert_close(
        clip.visual.network.cpu().state_dict(), reference.visual.state_dict()
    )
    torch.save({"model": {"backbone.x": torch.ones(1)}}, tmp_path / "ovseg.pth")
    with pytest.raises(ModelError, match=r"no clip_adapter\.clip_model"):
        fmc.load_ovseg(tmp_path / "ovseg.pth", "fp32", "tiny-ovseg")
