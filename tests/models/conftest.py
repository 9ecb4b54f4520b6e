"""Tiny models with random weights, saved in each library's format."""

import json

import open_clip
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

from fmc_utils.utils.device import fork_seeded_rng

TINY_TRANSFORMER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


class TinyModels:
    """Each method writes a model into `directory`, and returns that directory."""

    @staticmethod
    def save_timm(directory, **preprocessing):
        directory.mkdir(parents=True, exist_ok=True)
        with fork_seeded_rng(0):
            network = timm.create_model("test_resnet")
        config = network.pretrained_cfg | {"input_size": (3, 32, 32)} | preprocessing
        document = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": config}
        (directory / "config.json").write_text(json.dumps(document))
        save_file(network.state_dict(), directory / "model.safetensors")
        return directory

    @staticmethod
    def save_clip(directory, size=32, quick_gelu=False, text_config=None, **preprocessing):
        directory.mkdir(parents=True, exist_ok=True)
        config = {
            "embed_dim": 8,
            "quick_gelu": quick_gelu,
            "vision_cfg": {"image_size": size, "layers": 1, "width": 64, "patch_size": 16},
            "text_cfg": text_config or {"width": 8, "heads": 1, "layers": 1},
        }
        document = {"model_cfg": config, "preprocess_cfg": preprocessing}
        (directory / "open_clip_config.json").write_text(json.dumps(document))
        network_class = open_clip.CustomTextCLIP if text_config else open_clip.CLIP
        with fork_seeded_rng(0):
            weights = network_class(**config).state_dict()
        save_file(weights, directory / "open_clip_model.safetensors")
        return directory

    @staticmethod
    def save_transformers(directory, processor=None, **options):
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
        with fork_seeded_rng(0):
            transformers.ResNetForImageClassification(config).save_pretrained(directory, **options)
        (processor or transformers.ViTImageProcessor()).save_pretrained(directory)
        return directory

    @staticmethod
    def save_sam(directory, processor=None):
        sizes = {"image_size": 64, "patch_size": 16}
        config = transformers.SamConfig(
            vision_config=TINY_TRANSFORMER | sizes | {"mlp_dim": 8, "window_size": 0},
            prompt_encoder_config=sizes,
            mask_decoder_config={"mlp_dim": 8},
        )
        with fork_seeded_rng(0):
            transformers.SamModel(config).save_pretrained(directory)
        if processor is not None:
            processor.save_pretrained(directory)
        return directory

    @staticmethod
    def save_text_encoder(directory):
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "cup"]
        vocabulary = {word: index for index, word in enumerate(words)}
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(directory)
        config = transformers.BertConfig(vocab_size=len(words), **TINY_TRANSFORMER)
        config.save_pretrained(directory)
        return directory


@pytest.fixture(scope="session")
def tiny_models():
    return TinyModels


@pytest.fixture(scope="session")
def textured_image():
    """[3, 300, 420] with 8-bit values, and enough detail to tell resampling filters apart."""
    y, x = torch.meshgrid(torch.arange(300), torch.arange(420), indexing="ij")
    sinusoids = torch.stack([x / 11, y / 9, (x + y) / 17]).sin()
    return ((0.5 + 0.4 * sinusoids) * 255).round() / 255
