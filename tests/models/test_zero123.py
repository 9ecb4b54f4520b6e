import json
import shutil

import pytest
import torch

import fmc_utils as fmc
from fmc_utils.experiments.cache_key import compute_cache_key
from fmc_utils.images.geometry import crop_center_square
from fmc_utils.models.loading import ModelError
from fmc_utils.utils.device import fork_seeded_rng


def compute_brightness(images):
    return images.mean((1, 2, 3))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """The same tiny random components, in both published layouts."""
    import diffusers
    import transformers
    from safetensors.torch import save_file

    block_config = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    vision_config = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "patch_size": 56,
    }
    with fork_seeded_rng(0):
        components = {
            "unet": diffusers.UNet2DConditionModel(
                8, 8, 4, cross_attention_dim=12, attention_head_dim=2, **block_config,
                down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
                up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            ),
            "vae": diffusers.AutoencoderKL(
                3, 3, ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2, **block_config
            ),
            "image_encoder": transformers.CLIPVisionModelWithProjection(
                transformers.CLIPVisionConfig(
                    projection_dim=12, num_hidden_layers=1, **vision_config
                )
            ),
            "scheduler": diffusers.DDIMScheduler(
                1000, 0.00085, 0.012, "scaled_linear", clip_sample=False, steps_offset=1
            ),
        }  # fmt: skip
        projection_weights = torch.nn.Linear(16, 12).state_dict()
    directories = []
    for layout, layer in {"cc_projection": "projection", "clip_camera_projection": "proj"}.items():
        directory = tmp_path_factory.mktemp(layout)
        directories.append(directory)
        for name, component in components.items():
            component.save_pretrained(directory / name)
        (directory / layout).mkdir()
        weights = {f"{layer}.{name}": value for name, value in projection_weights.items()}
        save_file(weights, directory / layout / "diffusion_pytorch_model.safetensors")
        (directory / layout / "config.json").write_text('{"embedding_dim": 12}')
        model_index = dict.fromkeys([*components, layout], "")
        (directory / "model_index.json").write_text(json.dumps(model_index))
    return directories


def test_zero123_views_are_independent_of_layout_and_batch_size(
    checkpoints, demo_images, monkeypatch
):
    offsets = torch.tensor([[30.0, 0], [30, 60], [-150, 0]])
    model = fmc.load_zero123(checkpoints[0], 2, precision="fp32")
    other_layout_model = fmc.load_zero123(checkpoints[1], 2, precision="fp32")
    views = model(demo_images[0])(offsets)
    assert views.shape == (3, 3, 16, 16)
    assert len(views.unique(dim=0)) == 3
    monkeypatch.setenv("FMC_BATCH_SIZE", "1")
    other_layout_views = other_layout_model(demo_images[0])(offsets)
    torch.testing.assert_close(other_layout_views, views, rtol=0, atol=1e-4)
    assert not torch.allclose(model(demo_images[1])(offsets), views)
    reloaded_model = fmc.load_zero123(checkpoints[0], 2, precision="fp32")
    assert compute_cache_key(model) == compute_cache_key(reloaded_model)


def test_zero123_conditioning_matches_training_convention(checkpoints, demo_images):
    model = fmc.load_zero123(checkpoints[0], 2, precision="fp32")
    arguments = {}
    for module in model.projection, model.unet:
        module.register_forward_pre_hook(lambda module, args: arguments.update({module: args}))
    model(demo_images[0])(torch.tensor([[90.0, 30]]))
    camera_embedding = arguments[model.projection][0][0, -4:]
    assert camera_embedding.tolist() == pytest.approx([-0.5236, 1, 0, 0], abs=1e-4)
    inputs, _, tokens = arguments[model.unet]
    assert not tokens[0].any()
    assert not inputs[0, 4:].any()
    assert inputs[1, 4:].any()


def test_zero123_works_as_a_family_in_the_default_precision(checkpoints, demo_images):
    family = fmc.NovelViews(fmc.load_zero123(checkpoints[1], steps=1))
    result = fmc.canonicalize(demo_images[0], family, compute_brightness, gate=False)
    assert float(compute_brightness(result.image[None])) == pytest.approx(
        float(result.energies.min())
    )


def test_load_zero123_takes_steps_guidance_and_seed_by_position(checkpoints):
    model = fmc.load_zero123(checkpoints[0], 50, 2, 7)
    assert (len(model.scheduler.timesteps), model.guidance, model.seed) == (50, 2, 7)
    with pytest.raises(ValueError, match="steps must be an integer from 1 to 999, got 'fp32'"):
        fmc.load_zero123(checkpoints[0], "fp32")


@pytest.mark.parametrize(
    ("config", "positions"),
    [
        # The resize of Zero123's training aligns corners, so only flat regions are comparable.
        ({"image_mean": [0.2, 0.5, 0.7], "image_std": [0.3, 0.2, 0.4]}, [0, 112]),
        ({"do_normalize": False, "resample": 2}, range(224)),
        ({"size": {"shortest_edge": 448}}, range(28, 196)),
    ],
    ids=["normalization", "bilinear", "crop"],
)
def test_zero123_follows_its_feature_extractor(checkpoints, tmp_path, config, positions):
    from transformers import CLIPImageProcessor

    directory = shutil.copytree(checkpoints[0], tmp_path / "zero123")
    processor = CLIPImageProcessor(**config)
    processor.save_pretrained(directory / "feature_extractor")
    model = fmc.load_zero123(directory, 1, precision="fp32")
    inputs = []
    model.image_encoder.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    image = torch.full((3, 32, 32), 0.4)
    model(image)
    square = fmc.to_pil(crop_center_square(fmc.object_crop(image), model.size))
    expected = processor(square, return_tensors="pt").pixel_values
    diagonal = (..., list(positions), list(positions))
    torch.testing.assert_close(inputs[0].cpu()[diagonal], expected[diagonal], atol=0.08, rtol=0)


def test_load_zero123_rejects_other_pipelines(tmp_path):
    (tmp_path / "model_index.json").write_text('{"unet": ""}')
    with pytest.raises(ModelError, match="isn't Zero123"):
        fmc.load_zero123(tmp_path)
