import diffusers
import pytest
import torch

import fmc_utils as fmc
from fmc_utils.models.loading import ModelError

TIMESTEPS = [10, 500, 980]


@torch.no_grad()
def compute_reference_energy(pipeline, image):
    """Compute the energy one timestep at a time, with the scheduler interpreting the output."""
    clean = image[None] * 2 - 1
    conditioning = ()
    if hasattr(pipeline, "vae"):
        clean = pipeline.vae.encode(clean).latent_dist.mean * 0.18215
        tokens = pipeline.tokenizer([""], padding="max_length", return_tensors="pt").input_ids
        conditioning = (pipeline.text_encoder(tokens)[0],)
    noises = torch.randn(
        len(TIMESTEPS), *clean.shape[1:], generator=torch.Generator().manual_seed(3)
    )
    scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
    scheduler.set_timesteps(1000)
    errors = []
    for timestep, noise in zip(torch.tensor(TIMESTEPS), noises, strict=True):
        noisy = scheduler.add_noise(clean, noise[None], timestep)
        output = pipeline.unet(noisy, timestep, *conditioning).sample
        predicted_clean = scheduler.step(output, timestep, noisy).pred_original_sample
        alpha_cumprod = scheduler.alphas_cumprod[timestep]
        residual = noisy - alpha_cumprod.sqrt() * predicted_clean
        predicted_noise = residual / (1 - alpha_cumprod).sqrt()
        errors.append((predicted_noise - noise).square())
    return torch.stack(errors).mean()


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_diffusion_energy_matches_a_reference_implementation(
    tmp_path, monkeypatch, make_random_tensor, make_tiny_pipeline, latent, prediction
):
    monkeypatch.setenv("FMC_BATCH_SIZE", "4")  # so that a batch spans several images
    pipeline = make_tiny_pipeline(latent, prediction)
    pipeline.save_pretrained(tmp_path)
    energy = fmc.DiffusionEnergy(fmc.load_diffusion(tmp_path, "fp32"), TIMESTEPS, seed=3)
    images = make_random_tensor(3, 3, 16, 16)
    expected = torch.stack([compute_reference_energy(pipeline, image) for image in images])
    torch.testing.assert_close(energy(images), expected, rtol=1e-4, atol=0)
    assert fmc.canonicalize(images[0], fmc.Rotation(4), energy).evaluations == 4 * len(TIMESTEPS)
    assert repr(energy) == "DiffusionEnergy(<3 timesteps>, seed=3)"


def test_diffusion_rejects_an_unknown_prediction_type_or_timestep(tmp_path, make_tiny_pipeline):
    make_tiny_pipeline(False, "flow").save_pretrained(tmp_path / "flow")
    with pytest.raises(ModelError, match="prediction_type is 'flow'"):
        fmc.load_diffusion(tmp_path / "flow")
    make_tiny_pipeline(False, "epsilon").save_pretrained(tmp_path / "epsilon")
    with pytest.raises(ValueError, match="from 0 to 999"):
        fmc.DiffusionEnergy(fmc.load_diffusion(tmp_path / "epsilon"), [500, 1000])


def test_diffusion_crops_to_the_shape_of_a_non_square_model(
    tmp_path, make_tiny_pipeline, make_random_tensor
):
    pipeline = make_tiny_pipeline(False, "epsilon")
    pipeline.unet.register_to_config(sample_size=(16, 32))
    pipeline.save_pretrained(tmp_path)
    model = fmc.load_diffusion(tmp_path, "fp32")
    images = make_random_tensor(1, 3, 32, 32)
    assert torch.equal(model.encode(images).cpu(), images[..., 8:24, :] * 2 - 1)
    assert fmc.DiffusionEnergy(model).size is None


def test_load_diffusion_rejects_missing_weights(tmp_path, make_tiny_pipeline):
    pipeline = make_tiny_pipeline(False, "epsilon")
    pipeline.unet.conv_in.bias = None
    pipeline.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"its unet has no weights for conv_in\.bias"):
        fmc.load_diffusion(tmp_path)


def test_diffusion_energy_is_lower_for_photos_than_for_noise(demo_images, make_random_tensor):
    energy = fmc.DiffusionEnergy(fmc.load_diffusion(), [100, 300])
    assert energy(demo_images[:2]).max() < energy(make_random_tensor(3, 32, 32)) / 2
