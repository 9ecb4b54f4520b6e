import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import fmc_utils as fmc
from fmc_utils.cli import app

COLOR = fmc.ColorCast()
CONTRAST = fmc.Contrast()


@pytest.fixture(scope="module")
def palace():
    return fmc.demo_photos()["palace"].load()


def make_rgb(red, green, blue):
    return torch.tensor([red, green, blue])[:, None, None]


@pytest.mark.parametrize("family", [COLOR, CONTRAST])
def test_photometric_probe_preserves_clean_images(family):
    images = [fmc.demo_photos()[name].load() for name in ("coffee", "tripod", "uniform", "palace")]
    assert all(map(torch.equal, fmc.canonicalize(images, family).image, images, strict=True))


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("cast", [(0.8, -0.3), (-0.5, -0.9), (0.2, 0.7)])
def test_color_probe_recovers_cast_in_one_evaluation(palace, cast, clip):
    tinted = fmc.tint(palace, cast, clip)
    result = fmc.canonicalize(tinted, COLOR)
    assert fmc.cast_scores(cast, result.params)["chroma_error"] < (0.15 if clip else 0.05)
    assert torch.equal(result.image, COLOR.correct(tinted, result.params))
    assert result.evaluations == 1


@pytest.mark.parametrize("log_gamma", [-1.5, 1.5])
def test_contrast_probe_recovers_gamma(demo_images, log_gamma):
    corrupted = [fmc.gamma(image, log_gamma) for image in demo_images]
    corrections = fmc.canonicalize(corrupted, CONTRAST).params
    assert (corrections + log_gamma).abs().max() < 0.6


def test_color_probe_is_clamped_only_by_explicit_limit(palace):
    tinted = fmc.tint(palace, (1.4, 0.2))
    assert fmc.canonicalize(tinted, COLOR).params[0] == pytest.approx(-1.4, abs=0.1)
    assert fmc.canonicalize(tinted, fmc.ColorCast(1)).params[0] == -1


@given(st.tuples(*[st.integers(0, 255)] * 3), st.integers(1, 40), st.integers(1, 40), st.booleans())
def test_photometric_probe_preserves_constant_images(color, height, width, gate):
    image = np.full((height, width, 3), color, dtype=np.uint8)
    for family in COLOR, CONTRAST:
        result = fmc.canonicalize(image, family, gate=gate)
        assert not np.any(result.params)
        assert result.energies.isfinite().all()


@pytest.mark.parametrize("gate", [False, True])
def test_color_probe_preserves_grayscale_and_saturated_images(palace, make_random_tensor, gate):
    gray = palace.mean(0).expand(3, -1, -1)
    pure_red = gray * make_rgb(1.0, 0, 0)
    saturated_red = gray * make_rgb(1.0, 0.05, 0.1)
    bars = torch.tensor([[1.0, 1, 0.2], [0.2, 0.8, 0], [0, 0.1, 0.6]])[:, None].repeat(1, 9, 9)
    noisy_constant = make_rgb(0.8, 0.4, 0.2) + 0.02 * make_random_tensor(3, 40, 40)
    images = [gray, gray * 0.1, pure_red, saturated_red, bars, noisy_constant]
    assert not fmc.canonicalize(images, COLOR, gate=gate).params.any()


def test_color_probe_is_invariant_to_batching_scale_and_letterbox(palace, demo_images):
    tinted = fmc.tint(palace, (0.5, 0.5))
    expected = fmc.canonicalize(tinted, COLOR).params
    upscaled = tinted.repeat_interleave(4, 1).repeat_interleave(4, 2)
    letterboxed = torch.nn.functional.pad(tinted, (0, 0, 200, 200))
    batched = fmc.canonicalize([demo_images[0], tinted, upscaled, letterboxed], COLOR).params
    assert batched[1].tolist() == pytest.approx(expected, abs=1e-9)
    assert (batched[2:] - batched[1]).abs().max() < 0.03


def test_color_probe_is_an_energy_for_color_only(palace):
    clean_energy, tinted_energy = fmc.load_probe("color")([palace, fmc.tint(palace, (0.6, -0.6))])
    assert 0 <= clean_energy < 0.5 < 3 < tinted_energy
    with pytest.raises(ValueError, match="probe for color, but the family Contrast"):
        fmc.canonicalize(palace, CONTRAST, fmc.load_probe("color"))


def test_photometric_probe_repr_shows_kind_and_description():
    probe = fmc.load_probe("contrast")
    assert repr(probe) == f"PhotometricProbe(kind='contrast', description={probe.description!r})"


def test_canonicalize_composes_color_and_rotation_probes(palace):
    families = [COLOR, fmc.Rotation(4)]
    corrupted = fmc.tint(palace, (0.6, -0.4)).rot90(1, (1, 2))
    result = fmc.canonicalize(corrupted, families)
    assert result.params == (pytest.approx((-0.6, 0.4), abs=0.05), 270)
    assert result.evaluations <= 1 + 8
    assert 0.5 < result.confidence <= 1
    assert (result.image - palace).abs().max() < 0.05
    assert torch.equal(fmc.Canonicalized(lambda x: x, families)(corrupted), result.image)

    batch_result = fmc.canonicalize([corrupted, palace], families)
    assert batch_result.params[1].tolist() == [270, 0]
    assert torch.equal(batch_result.image[1], palace)
    with pytest.raises(TypeError, match="family must be a Family"):
        fmc.canonicalize(palace, [])


def test_fit_probe_command_learns_neutral_color_of_training_images(tmp_path, demo_images):
    directory = tmp_path / "under water"
    directory.mkdir()
    tinted = [fmc.tint(image, (0.8, -0.3)) for image in demo_images[[1, 3, 4]]]
    for index in range(12):
        fmc.to_pil(tinted[index % 3][:, 4 * index :]).save(directory / f"{index}.png")
    probe_path = tmp_path / "color.safetensors"
    command = ["fit-probe", str(directory), "--kind", "color", "--out", str(probe_path)]
    assert "of 12 images" in CliRunner().invoke(app, command).stdout
    assert fmc.canonicalize(tinted, COLOR).params.norm(dim=1).min() > 0.5
    refitted_probe = fmc.load_probe(probe_path)
    assert fmc.canonicalize(tinted, COLOR, refitted_probe).params.norm(dim=1).max() < 0.1


@pytest.mark.parametrize("cast", [(0.6, -0.5), (-0.8, 0.3), (0.7, 0.7)])
def test_color_cast_restores_clipped_highlights(cast):
    image = fmc.demo_photos()["palace"].load(224)
    tinted = fmc.tint(image, cast, clip=True)
    restored = fmc.canonicalize(tinted, fmc.ColorCast(highlights=True))
    baseline = fmc.canonicalize(tinted, fmc.ColorCast(highlights=False))
    assert restored.params == baseline.params
    assert torch.equal(baseline.image, COLOR(tinted, baseline.params))

    is_white = image.amin(0) > 0.93
    assert restored.image[:, is_white].std(0).mean() < baseline.image[:, is_white].std(0).mean() / 2
    is_unclipped = tinted.amax(0) < 0.94
    assert torch.equal(restored.image[:, is_unclipped], baseline.image[:, is_unclipped])
