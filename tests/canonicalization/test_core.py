import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fmc_utils as fmc

C4 = fmc.Rotation(4)
C8 = fmc.Rotation(8)


def make_gradient_image(height=24, width=24):
    """Return an image that is bright at the top and dark at the bottom."""
    return torch.linspace(1, 0, height)[:, None].expand(3, height, width).clone()


@pytest.mark.parametrize("angle", [0, 90, 180, 270])
def test_canonicalize_inverts_a_right_angle_rotation_losslessly(vertical_gradient_energy, angle):
    image = make_gradient_image(10, 16)
    result = fmc.canonicalize(C4(image, angle), C4, vertical_gradient_energy)
    assert torch.equal(result.image, image)
    assert (result.params, result.evaluations) == (-angle % 360, 4)
    assert result.confidence > 0.9
    assert result.tried[result.energies.argmin()] == result.params


@given(st.integers(0, 10**6), st.integers(1, 3), st.sampled_from([C4, C8]))
def test_canonicalize_without_gate_is_rotation_invariant(
    make_random_tensor, vertical_gradient_energy, seed, right_angle_count, family
):
    image = make_random_tensor(3, 12, 12, seed=seed)
    rotated_image = image.rot90(right_angle_count, (1, 2))
    original = fmc.canonicalize(image, family, vertical_gradient_energy, gate=False)
    rotated = fmc.canonicalize(rotated_image, family, vertical_gradient_energy, gate=False)
    torch.testing.assert_close(original.image, rotated.image)
    assert original.params == (rotated.params + 90 * right_angle_count) % 360
    assert torch.equal(original.image, family(image, original.params))


@given(st.permutations(range(6)), st.integers(1, 9), st.booleans())
def test_canonicalize_is_independent_of_batch_size_and_order(
    make_random_tensor, vertical_gradient_energy, order, batch_size, gate
):
    images = [make_random_tensor(3, 8 + i % 2, 8 + i % 3, seed=i) for i in range(6)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FMC_BATCH_SIZE", str(batch_size))
        batch_result = fmc.canonicalize(
            [images[i] for i in order], C8, vertical_gradient_energy, gate=gate
        )
    for batch_index, i in enumerate(order):
        single_result = fmc.canonicalize(images[i], C8, vertical_gradient_energy, gate=gate)
        assert batch_result.params[batch_index] == single_result.params
        assert torch.equal(batch_result.image[batch_index], single_result.image)
        assert batch_result.confidence[batch_index] == pytest.approx(
            single_result.confidence, abs=1e-4
        )


@given(st.integers(0, 10**6), st.sampled_from([1e-6, 0.5, 1e6]))
def test_gate_is_invariant_to_energy_scale(
    make_random_tensor, vertical_gradient_energy, seed, scale
):
    image = make_random_tensor(3, 12, 12, seed=seed)
    energy = fmc.Energy(vertical_gradient_energy)
    unscaled = fmc.canonicalize(image, C8, 1 * energy)
    scaled = fmc.canonicalize(image, C8, scale * energy)
    assert unscaled.params == scaled.params
    assert unscaled.confidence == pytest.approx(scaled.confidence, abs=1e-4)


def test_gate_keeps_the_identity_if_the_margin_is_small():
    gains = fmc.Family(torch.mul, [1, 0.5], identity=1)
    weak_energy = fmc.Energy(lambda images: images.mean((1, 2, 3)), temperature=0.5)
    strong_energy = fmc.Energy(lambda images: images.mean((1, 2, 3)), temperature=0.05)
    white = torch.ones(3, 2, 2)
    gated = fmc.canonicalize(white, gains, weak_energy)
    assert (gated.params, gated.confidence) == (1, pytest.approx(1 / (1 + np.e)))
    assert fmc.canonicalize(white, gains, weak_energy, gate=False).params == 0.5
    assert fmc.canonicalize(white, gains, strong_energy).params == 0.5


@pytest.mark.parametrize("family", [C4, C8, fmc.Rotation()])
def test_canonicalize_keeps_blank_and_symmetric_images_with_low_confidence(
    make_random_tensor, vertical_gradient_energy, clip, family
):
    noise = make_random_tensor(3, 32, 32)
    images = torch.stack([noise * 0, noise * 0 + 0.6, (noise + noise.flip(1, 2)) / 2])
    for energy in None, vertical_gradient_energy, fmc.ClassEnergy(clip, ["cat", "dog", "car"]):
        result = fmc.canonicalize(images, family, energy)
        assert torch.equal(result.image, images)
        assert result.confidence.max() < 0.55


def test_canonicalize_supports_a_custom_family_with_two_parameters():
    impulse = torch.zeros(3, 5, 5)
    impulse[:, 1, 3] = 1
    grid = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)]
    shifts = fmc.Family(lambda image, shift: image.roll(shift, (1, 2)), grid)
    assert fmc.canonicalize(impulse, shifts, lambda x: -x[:, 0, 2, 2]).params == (1, -1)
    with pytest.raises(ValueError, match="no default energy"):
        fmc.canonicalize(impulse, shifts)


@pytest.mark.parametrize("angle", [7, 101, 352])
def test_coarse_to_fine_recovers_a_known_angle(angle):
    upright = make_gradient_image(64, 64)

    def compute_distance(images):
        return (images - upright)[..., 16:-16, 16:-16].square().mean((1, 2, 3))

    result = fmc.canonicalize(
        fmc.turn(upright, angle), fmc.Rotation(), compute_distance, gate=False
    )
    assert (result.params, result.evaluations) == (360 - angle, 38)


def test_canonicalize_stacks_images_only_if_their_shapes_match(vertical_gradient_energy):
    wide = make_gradient_image(8, 12)
    uniform = fmc.canonicalize(torch.stack([wide, wide.flip(1)]), C4, vertical_gradient_energy)
    assert uniform.image.shape == (2, 3, 8, 12)
    mixed = fmc.canonicalize(
        torch.stack([wide, C4(make_gradient_image(12, 8), 90)]), C4, vertical_gradient_energy
    )
    assert [tuple(image.shape) for image in mixed.image] == [(3, 8, 12), (3, 12, 8)]


def test_canonicalize_accepts_pil_images_and_uint8_arrays(vertical_gradient_energy):
    pil_image = fmc.to_pil(C4(make_gradient_image(), 90))
    assert fmc.canonicalize(pil_image, C4, vertical_gradient_energy).params == 270
    for batch in [pil_image, np.asarray(pil_image)], np.stack([pil_image, pil_image]):
        assert fmc.canonicalize(batch, C4, vertical_gradient_energy).params.tolist() == [270, 270]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(8, 8, 3), r"shape \[3, H, W\].*\[8, 8, 3\]"),
        (torch.zeros(2, 1, 8, 8), "shape"),
        (torch.zeros(1, 2, 3, 8, 8), "shape"),
        (torch.zeros(3, 0, 8), "shape"),
        (np.zeros((3, 8, 8), np.uint8), "shape"),
        (torch.zeros(3, 8, 8, dtype=torch.int64), "dtype.*int64"),
        (np.zeros((8, 8, 3), np.int32), "dtype.*int32"),
        (torch.full((3, 8, 8), 255.0), r"range \[0, 1\].*255"),
        (torch.full((3, 8, 8), -2.1), "range"),
        (torch.full((3, 8, 8), torch.nan), "NaN"),
        (torch.zeros(0, 3, 8, 8), "empty"),
        ([], "empty"),
        (None, "NoneType"),
    ],
)
def test_canonicalize_rejects_invalid_images_with_a_one_sentence_error(
    vertical_gradient_energy, images, message
):
    with pytest.raises((ValueError, TypeError), match=message) as error:
        fmc.canonicalize(images, C4, vertical_gradient_energy)
    assert ". " not in str(error.value) and "\n" not in str(error.value)


def test_canonicalized_is_rotation_invariant_and_propagates_gradients(
    make_random_tensor, vertical_gradient_energy
):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 5)).eval()
    robust = fmc.Canonicalized(model, C4, vertical_gradient_energy, gate=False)
    images = make_random_tensor(3, 3, 8, 8).requires_grad_()
    logits = robust(images)
    torch.testing.assert_close(robust(images.rot90(1, (2, 3))), logits)
    assert robust(images[0]).shape == (5,)
    logits.sum().backward()
    assert images.grad.abs().min() > 0
    assert [parameter.grad is not None for parameter in robust.parameters()] == [True, True]


def test_canonicalized_passes_the_whole_batch_in_training_mode(
    monkeypatch, make_random_tensor, vertical_gradient_energy
):
    monkeypatch.setenv("FMC_BATCH_SIZE", "2")
    norm = torch.nn.BatchNorm2d(3)
    fmc.Canonicalized(norm, C4, vertical_gradient_energy)(make_random_tensor(7, 3, 4, 4))
    assert norm.num_batches_tracked == 1
