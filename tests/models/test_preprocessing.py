"""The tensor that reaches each network, against its library's own transform."""

import open_clip
import pytest
import timm
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fmc_utils as fmc
from fmc_utils.models.preprocessing import Resize

MEAN = [0.2, 0.5, 0.7]
STD = [0.3, 0.25, 0.4]
TOLERANCE = 0.03  # 8-bit rounding in both passes of Pillow's resize, divided by STD
NORMALIZATION = {"image_mean": MEAN, "image_std": STD}
SQUARE = {"height": 30, "width": 30}


def capture_input(network, function, image):
    inputs = []
    with network.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        function(image)
    return inputs[0][0].cpu()


def assert_same_input(model, image, expected, tolerance=TOLERANCE):
    actual = capture_input(model.network, model, image)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("load", [fmc.load_classifier, fmc.load_features])
@pytest.mark.parametrize(
    "config",
    [
        {"crop_pct": 1.0},
        {"crop_pct": 0.6},
        {"crop_pct": 1.2},
        {"crop_pct": 1.0, "interpolation": "bilinear"},
        {"crop_pct": 1.0, "interpolation": "lanczos"},
        {"crop_pct": 0.9, "crop_mode": "squash"},
        {"crop_pct": 0.9, "crop_mode": "border"},
        {"crop_pct": 1.0, "input_size": (3, 60, 30)},
        {"crop_pct": 1.0, "input_size": (3, 30, 50), "crop_mode": "squash"},
    ],
    ids=str,
)
def test_timm_input_matches_timm_transform(tiny_models, tmp_path, textured_image, load, config):
    defaults = {"mean": MEAN, "std": STD, "input_size": (3, 30, 30), "interpolation": "bicubic"}
    config = defaults | config
    name = f"local-dir:{tiny_models.save_timm(tmp_path, **config)}"
    data_config = timm.data.resolve_model_data_config(timm.create_model(name))
    expected = timm.data.create_transform(**data_config)(fmc.to_pil(textured_image))
    model = load(name, precision="fp32")
    # The filter's support crosses the crop's edge in timm, which resizes first.
    actual = capture_input(model.network, model, textured_image)
    assert actual.shape == expected.shape
    torch.testing.assert_close(
        actual[:, 3:-3, 3:-3], expected[:, 3:-3, 3:-3], atol=TOLERANCE, rtol=0
    )


def test_load_features_with_size_uses_the_whole_square(tiny_models, tmp_path, make_random_tensor):
    tiny_models.save_timm(tmp_path, mean=MEAN, std=STD, crop_pct=0.5, crop_mode="squash")
    model = fmc.load_features(f"local-dir:{tmp_path}", 40, "fp32")
    image = make_random_tensor(3, 40, 60)
    mean, std = torch.tensor([MEAN, STD])[..., None, None]
    assert_same_input(model, image, (image[..., 10:50] - mean) / std, 1e-6)


@pytest.mark.parametrize(
    ("config", "square_size"),
    [
        ({}, 32),
        ({"interpolation": "bilinear"}, 32),
        ({"resize_mode": "squash"}, None),
        ({"resize_mode": "longest", "fill_color": 100}, None),
        ({"size": (32, 48)}, None),
    ],
    ids=str,
)
def test_clip_input_matches_open_clip_transform(
    tiny_models, tmp_path, textured_image, config, square_size
):
    name = f"local-dir:{tiny_models.save_clip(tmp_path, mean=MEAN, std=STD, **config)}"
    image = textured_image[:, :256, :384]
    _, _, transform = open_clip.create_model_and_transforms(name)
    clip = fmc.load_clip(name, precision="fp32")
    actual = capture_input(clip.visual.network, clip.encode_image, image)
    expected = transform(fmc.to_pil(image))
    torch.testing.assert_close(actual[..., 2:-2], expected[..., 2:-2], atol=TOLERANCE, rtol=0)
    assert clip.size == square_size


def test_class_energy_scores_the_whole_image_if_clip_squashes(
    tiny_models, tmp_path, textured_image
):
    tiny_models.save_clip(tmp_path, resize_mode="squash")
    clip = fmc.load_clip(f"local-dir:{tmp_path}", precision="fp32")
    energy = fmc.ClassEnergy(clip, ["cat", "cup"])
    family = fmc.Rotation(4)
    expected = energy([family(textured_image, angle) for angle in family.grid])
    actual = energy.score([textured_image], family, family.grid)[0]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("quick_gelu", "expected"), [(False, "GELU"), (True, "QuickGELU")])
def test_clip_directory_keeps_its_activation(tiny_models, tmp_path, quick_gelu, expected):
    clip = fmc.load_clip(f"local-dir:{tiny_models.save_clip(tmp_path, quick_gelu=quick_gelu)}")
    class_names = {type(module).__name__ for module in clip.modules()}
    assert {name for name in class_names if "GELU" in name} == {expected}


def test_ovseg_follows_the_named_config(tiny_models, tmp_path, textured_image):
    tiny_models.save_clip(tmp_path, mean=MEAN, std=STD, resize_mode="squash")
    name = f"local-dir:{tmp_path}"
    reference, _, transform = open_clip.create_model_and_transforms(name)
    weights = reference.state_dict(prefix="clip_adapter.clip_model.")
    torch.save({"model": weights}, tmp_path / "ovseg.pth")
    clip = fmc.load_ovseg(tmp_path / "ovseg.pth", "fp32", name)
    assert_same_input(clip.visual, textured_image, transform(fmc.to_pil(textured_image)))


@pytest.mark.parametrize(
    ("class_prefix", "config"),
    [
        ("ViT", {"size": SQUARE}),
        ("ViT", {"size": {"height": 30, "width": 50}, "resample": 3}),
        ("ViT", {"size": SQUARE, "resample": 0}),
        ("ViT", {"size": SQUARE, "do_normalize": False}),
        ("ViT", {"size": SQUARE, "rescale_factor": 1 / 510}),
        ("ViT", {"size": SQUARE, "do_rescale": False, "image_std": [70, 80, 90]}),
        ("ViT", {"do_resize": False}),
        ("Bit", {"size": {"shortest_edge": 50}, "crop_size": SQUARE}),
        ("Bit", {"size": {"shortest_edge": 20}, "crop_size": SQUARE}),
        ("Bit", {"size": {"shortest_edge": 50}, "do_center_crop": False}),
        ("DeiT", {"size": {"height": 40, "width": 40}, "crop_size": SQUARE}),
        ("ConvNext", {"size": {"shortest_edge": 30}, "crop_pct": 0.6}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("EfficientNet", {"size": SQUARE, "image_std": [0.7, 0.6, 0.8]}),
        ("Levit", {"size": {"shortest_edge": 30}, "crop_size": SQUARE}),
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": SQUARE}),
        ("PoolFormer", {"size": {"shortest_edge": 30}, "crop_size": SQUARE}),
    ],
    ids=str,
)
def test_transformers_input_matches_image_processor(
    tiny_models, tmp_path, textured_image, class_prefix, config
):
    processor = getattr(transformers, f"{class_prefix}ImageProcessor")(**NORMALIZATION | config)
    model = fmc.load_classifier(tiny_models.save_transformers(tmp_path, processor), "fp32")
    expected = processor(fmc.to_pil(textured_image), return_tensors="pt").pixel_values[0]
    actual = capture_input(model.network, model, textured_image)
    assert actual.shape == expected.shape
    torch.testing.assert_close(
        actual[:, 2:-2, 2:-2], expected[:, 2:-2, 2:-2], atol=TOLERANCE, rtol=0
    )
    image = textured_image.clone().requires_grad_()
    assert torch.autograd.grad(model(image).sum(), image)[0].any()


def test_timm_model_in_transformers_follows_timm_config(tiny_models, tmp_path, textured_image):
    tiny_models.save_timm(tmp_path, mean=MEAN, std=STD, crop_mode="squash")
    expected = fmc.load_classifier(f"local-dir:{tmp_path}", "fp32").resize
    assert fmc.load_classifier(tmp_path, "fp32").resize == expected


@pytest.mark.parametrize(
    "config",
    [NORMALIZATION, {"do_normalize": False}, {"size": {"longest_edge": 48}, "resample": 3}],
    ids=str,
)
def test_sam_input_matches_image_processor(tiny_models, tmp_path, textured_image, config):
    sizes = {"size": {"longest_edge": 64}, "pad_size": {"height": 64, "width": 64}}
    processor = transformers.SamImageProcessor(**sizes | config)
    sam = fmc.load_sam(tiny_models.save_sam(tmp_path, processor), "fp32")
    expected = processor(fmc.to_pil(textured_image), return_tensors="pt").pixel_values[0]
    actual = capture_input(sam.network.vision_encoder, sam.embed, textured_image)
    torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("mode", ["crop", "squash", "pad"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 500), (37, 20)])
def test_resize_returns_its_shape_for_any_input(make_random_tensor, mode, shape):
    assert Resize(8, 12, mode, 0.9)(make_random_tensor(2, 3, *shape)).shape == (2, 3, 8, 12)


class RejectFloat64(TorchDispatchMode):
    """MPS has no float64."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        outputs = func(*args, **(kwargs or {}))
        dtypes = [getattr(output, "dtype", None) for output in tree_leaves(outputs)]
        assert torch.float64 not in dtypes, func
        return outputs


def test_models_create_no_float64(tiny_models, make_tiny_pipeline, tmp_path, textured_image):
    processor = transformers.LevitImageProcessor()
    tiny_models.save_timm(tmp_path / "timm", crop_mode="border")
    make_tiny_pipeline(True, "epsilon").save_pretrained(tmp_path / "diffusion")
    clip = fmc.load_clip(f"local-dir:{tiny_models.save_clip(tmp_path / 'clip')}")
    sam = fmc.load_sam(tiny_models.save_sam(tmp_path / "sam"))
    functions = [
        fmc.load_classifier(f"local-dir:{tmp_path / 'timm'}"),
        fmc.load_classifier(tiny_models.save_transformers(tmp_path / "levit", processor)),
        lambda image: fmc.ZeroShot(clip, ["cat", "cup"])(image),
        fmc.DiffusionEnergy(fmc.load_diffusion(tmp_path / "diffusion"), [10]),
        fmc.SamEnergy(sam, 1),
        lambda image: sam.masks(sam.embed(image), [[1.5, 2.5, 30.5, 40.5]]),
    ]
    with RejectFloat64():
        for function in functions:
            function(textured_image)
