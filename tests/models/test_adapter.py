from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.modeling_outputs import ImageClassifierOutput

import fmc_utils as fmc
from fmc_utils.models.adapter import ClassifierAdapter, Normalization, extract_class_scores
from fmc_utils.utils.device import fork_seeded_rng

MEAN = (0.4, 0.5, 0.6)
STD = (0.2, 0.3, 0.4)
OUTPUT_TYPES = {
    "tensor": lambda scores: scores,
    "array": lambda scores: scores.numpy(),
    "ModelOutput": lambda scores: ImageClassifierOutput(logits=scores),
    "object": lambda scores: SimpleNamespace(logits=scores),
    "dict": lambda scores: {"features": scores + 1, "logits": scores},
    "dict with another key": lambda scores: {"scores": scores, "loss": scores.sum()},
    "tuple": lambda scores: (scores, None),
    "list": lambda scores: [scores, scores + 1],
    "list of rows": list,
}


def make_network(channel_count=3):
    with fork_seeded_rng(0):
        return nn.Sequential(nn.Conv2d(channel_count, 4, 8), nn.Flatten())


@pytest.fixture
def images(make_random_tensor):
    return make_random_tensor(2, 3, 8, 8)


@pytest.mark.parametrize("wrap", OUTPUT_TYPES.values(), ids=OUTPUT_TYPES)
def test_extract_class_scores_accepts_each_output_type(wrap):
    scores = torch.arange(6.0).view(2, 3)
    assert extract_class_scores(wrap(scores)).equal(scores)


@pytest.mark.parametrize("output", [None, "cat", {}, {"a": torch.eye(2), "b": torch.eye(2)}])
def test_extract_class_scores_rejects_output_without_identifiable_scores(output):
    with pytest.raises(TypeError, match="model"):
        extract_class_scores(output)


@pytest.mark.parametrize(
    ("mean", "std", "message"),
    [
        (0.5, None, "given together"),
        ((0.5, 0.5), 1, "mean must be 1 or 3"),
        (float("nan"), 1, "mean must be 1 or 3"),
        (0.5, (1, 0, 1), "std must be 1 or 3 positive"),
    ],
)
def test_normalization_rejects_invalid_arguments(mean, std, message):
    with pytest.raises(ValueError, match=message):
        Normalization.from_arguments(mean, std)


def test_normalization_is_invertible(images):
    normalization = Normalization.from_arguments(MEAN, STD)
    torch.testing.assert_close(normalization.apply(images)[:, 2], (images[:, 2] - 0.6) / 0.4)
    torch.testing.assert_close(normalization.invert(normalization.apply(images)), images)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_classifier_adapter_casts_to_the_models_dtype(images, dtype):
    actual = ClassifierAdapter(make_network().to(dtype))(images)
    torch.testing.assert_close(actual, make_network()(images), atol=0.02, rtol=0)


def test_classifier_adapter_scales_uint8_images(images):
    adapter = ClassifierAdapter(make_network())
    pixels = (images * 255).to(torch.uint8)
    assert adapter(pixels).equal(adapter(pixels / 255))


def test_classifier_adapter_converts_only_rgb_to_grayscale(images):
    network = make_network(1)
    luma = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
    torch.testing.assert_close(ClassifierAdapter(network)(images), network(luma))
    assert ClassifierAdapter(network)(luma).equal(network(luma))
    with pytest.raises(ValueError, match="1 value for grayscale"):
        ClassifierAdapter(network, MEAN, STD)(images)


def test_nested_classifier_adapters_normalize_once(images):
    adapter = ClassifierAdapter(make_network(), MEAN, STD)
    assert ClassifierAdapter(adapter)(images).equal(adapter(images))


@pytest.mark.parametrize("channel_count", [1, 3])
def test_classifier_adapter_uses_the_input_format_of_canonicalized(
    images, vertical_gradient_energy, channel_count
):
    network = make_network(channel_count)
    options = {"mean": MEAN[:channel_count], "std": STD[:channel_count]}
    robust = fmc.Canonicalized(network, fmc.Rotation(1), vertical_gradient_energy, **options)
    expected = ClassifierAdapter(network, **options)(images)
    torch.testing.assert_close(ClassifierAdapter(robust)(images), expected)
