import pytest
import torch
from safetensors.torch import save_file

import fmc_utils as fmc
from fmc_utils.canonicalization.probes.upright import compute_rotation_logits
from fmc_utils.images.geometry import compute_angular_distance, make_disc_mask

C4 = fmc.Rotation(4)
C8 = fmc.Rotation(8)


@pytest.fixture(scope="module")
def probe():
    return fmc.load_probe()


def test_compute_rotation_logits_peaks_at_angle_consistent_with_all_views():
    view_angles = torch.arange(0, 360, 45)
    # Each view's series peaks at 100° plus the view's own angle.
    phases = torch.deg2rad(view_angles + 100.0)[:, None] * torch.arange(1, 7)
    coefficients = torch.stack([phases.cos(), -phases.sin()], -1).flatten(1)[None]
    logits = compute_rotation_logits(coefficients, view_angles, torch.arange(360))[0]
    assert logits.argmax() == 100
    assert logits.max() == pytest.approx(6)


def test_upright_probe_preserves_upright_images():
    images = [photo.load() for photo in fmc.demo_photos().values()]
    for family in C4, C8, fmc.Rotation():
        result = fmc.canonicalize(images, family)
        assert all(map(torch.equal, result.image, images, strict=True))


@pytest.mark.parametrize("method", fmc.ROTATION_METHODS)
def test_upright_probe_recovers_c8_rotations_of_every_method(demo_images, method):
    angles = [45, 90, 135, 180, 315]
    rotated_images = [
        fmc.turn(image, angle, method) for image, angle in zip(demo_images, angles, strict=True)
    ]
    corrections = fmc.canonicalize(rotated_images, C8).params
    assert corrections.tolist() == [360 - angle for angle in angles]


def test_upright_probe_recovers_arbitrary_angles(demo_images):
    angles = torch.tensor([52, 111, 203, 331])
    rotated_images = list(map(fmc.turn, demo_images[1:], angles, strict=True))
    corrections = fmc.canonicalize(rotated_images, fmc.Rotation()).params
    assert compute_angular_distance(corrections, -angles).max() <= 8


def test_continuous_rotation_prefers_exact_multiple_of_90_degrees():
    image = fmc.demo_photos()["palace"].load()
    assert torch.equal(fmc.canonicalize(C4(image, 90), fmc.Rotation()).image, image)


def test_ungated_upright_probe_is_invariant_to_90_degree_rotations(make_random_tensor, demo_images):
    fp32_probe = fmc.load_probe(precision="fp32")
    for image in demo_images[0], make_random_tensor(3, 224, 224):
        rotated_images = [C4(image, angle) for angle in C4.grid]
        result = fmc.canonicalize(rotated_images, C8, fp32_probe, gate=False)
        for index in range(4):
            torch.testing.assert_close(result.image[index], result.image[0], atol=1e-4, rtol=0)
            aligned_energies = result.energies[index].roll(2 * index)
            torch.testing.assert_close(aligned_energies, result.energies[0], atol=0.01, rtol=0)


def test_upright_probe_score_matches_energy_of_each_candidate(probe, demo_images):
    result = fmc.canonicalize(demo_images[0], C4, probe, gate=False)
    expected = probe([C4(demo_images[0], angle) for angle in C4.grid])
    torch.testing.assert_close(result.energies, expected, atol=0.3, rtol=0)


def test_upright_probe_ignores_pixels_outside_disc(probe, make_random_tensor, demo_images):
    dilated_mask = torch.nn.functional.max_pool2d(make_disc_mask(224)[None].float(), 5, 1, 2)[0] > 0
    noisy_image = torch.where(dilated_mask, demo_images[0], make_random_tensor(3, 224, 224))
    torch.testing.assert_close(probe(noisy_image), probe(demo_images[0]), atol=0.01, rtol=0)


def test_upright_probe_repr_shows_description(probe):
    assert repr(probe) == f"UprightProbe(description={probe.description!r})"


def test_early_stop_skips_views_and_is_independent_of_batch(monkeypatch, demo_images):
    images = [*map(fmc.turn, demo_images, [0, 45, 90, 0, 225], strict=True), torch.zeros(3, 50, 70)]
    batched = fmc.canonicalize(images, C8)
    assert batched.evaluations.min() == 1
    assert batched.evaluations[-1] == 8
    monkeypatch.setenv("FMC_BATCH_SIZE", "1")
    unbatched = fmc.canonicalize(images[::-1], C8)
    assert torch.equal(unbatched.params.flip(0), batched.params)
    torch.testing.assert_close(unbatched.confidence.flip(0), batched.confidence, atol=0.01, rtol=0)


def test_load_probe_rejects_other_files(tmp_path):
    save_file({"weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    (tmp_path / "text.safetensors").write_text("plain text")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="a probe from `fmc fit-probe`"):
            fmc.load_probe(path)
