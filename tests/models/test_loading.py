import huggingface_hub
import pytest
import torch

import fmc_utils as fmc
from fmc_utils.images.geometry import make_disc_mask
from fmc_utils.models.dinov2 import load_dinov2
from fmc_utils.models.loading import ModelError


def test_a_failed_download_is_one_sentence(monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no route to the hub\nand forty more lines")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args, **kwargs: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    monkeypatch.setattr("fmc_utils.models.hub.RETRY_DELAYS", ())
    for load, name in (
        (fmc.load_classifier, "resnet50"),
        (fmc.load_clip, "ViT-B"),
        (lambda: load_dinov2("facebook/dinov2-small", make_disc_mask(28)), "dinov2"),
        (fmc.load_sam, "sam-vit-base"),
        (fmc.load_diffusion, "ddpm"),
    ):
        with pytest.raises(ModelError, match=rf"\ACan't download.*{name}.*no route to the hub\)\Z"):
            load()


def test_unknown_weights_never_leave_a_random_model():
    with pytest.raises(ModelError, match="no_such_tag"):
        fmc.load_clip(pretrained="no_such_tag")
    with pytest.raises(ModelError, match="no_such_net"):
        fmc.load_classifier("no_such_net")
    with pytest.raises(ModelError, match="classifier"):
        fmc.load_classifier("facebook/dinov2-small")  # a trunk without a head


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="fp32, fp16 or bf16"):
        fmc.load_classifier("resnet18.a1_in1k", precision="int8")


@pytest.mark.parametrize(
    ("load", "save_name", "prefix"),
    [
        (fmc.load_classifier, "save_timm", "local-dir:"),
        (fmc.load_classifier, "save_transformers", ""),
        (fmc.load_features, "save_timm", "local-dir:"),
        (fmc.load_clip, "save_clip", "local-dir:"),
        (fmc.load_sam, "save_sam", ""),
    ],
)
def test_loader_uses_the_given_device_and_its_precision(
    tiny_models, tmp_path, monkeypatch, load, save_name, prefix
):
    monkeypatch.delenv("FMC_PRECISION", raising=False)
    directory = getattr(tiny_models, save_name)(tmp_path)
    model = load(f"{prefix}{directory}", device="meta")
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
