import pytest
import torch
from torch import nn

import fmc_utils as fmc
from fmc_utils.attacks.logits import infer_logit_transform, keep_logits

CLASS_NAMES = ["vase", "cat", "car", "dog"]
ACTIVATIONS = {
    "logits": lambda logits: logits,
    "probabilities": lambda logits: logits.softmax(1),
    "log-probabilities": lambda logits: logits.log_softmax(1),
    "bf16 probabilities": lambda logits: logits.softmax(1).bfloat16(),
    "numpy probabilities": lambda logits: logits.double().softmax(1).numpy(),
}


@pytest.fixture(scope="module")
def pool(make_random_tensor):
    return fmc.Pool(fmc.Ranges().sample(3), make_random_tensor(3, 3, 8, 8))


@pytest.fixture(scope="module")
def zero_shot(clip):
    return fmc.ZeroShot(clip, CLASS_NAMES)


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_audit_reports_the_models_probability_and_margin(pool, activation):
    logits = torch.tensor([0.001, 0.997, 0.001, 0.001]).log() + 3

    def classify(images):
        return activation(logits.expand(len(images), 4))

    names = {"dog": 3, "cat": 1, "vase": 0, "car": 2}
    result = fmc.audit(
        object=pool, model=classify, label="cat", class_names=names, budget=2, step=180
    )
    assert result.views["confidence"].tolist() == pytest.approx(
        [0.997] * len(result.views), abs=1e-4
    )
    assert set(result.views["taken_for"]) == {"cat"}
    assert result.views["correct"].all()
    assert result.attack.margins.tolist() == pytest.approx([6.905] * 2, abs=0.01)


def test_attack_margins_are_finite_for_saturated_probabilities(pool):
    attack = fmc.gmvfool(pool, lambda images: torch.eye(2)[[1] * len(images)], 0, budget=4)
    assert attack.margins.isfinite().all()
    assert (attack.margins < -50).all()


@pytest.mark.parametrize("is_canonicalized", [False, True])
def test_attack_margins_of_a_zero_shot_model_use_the_logit_scale(
    pool, zero_shot, vertical_gradient_energy, is_canonicalized
):
    model = (
        fmc.Canonicalized(zero_shot, fmc.Rotation(2), vertical_gradient_energy)
        if is_canonicalized
        else zero_shot
    )
    attack = fmc.gmvfool(pool, model, 0, budget=2, search=fmc.NES())
    cosines = fmc.view_logits(pool, model, attack.views)
    assert cosines.abs().max() < 1
    expected = 100 * (cosines[:, 0] - cosines[:, 1:].amax(1))
    torch.testing.assert_close(attack.margins.float(), expected, atol=0.01, rtol=0)


def test_audit_scales_zero_shot_cosines(pool, zero_shot, monkeypatch):
    cosines = torch.tensor([0.28, 0.24, 0.24, 0.24])  # they sum to 1, like probabilities
    monkeypatch.setattr(zero_shot, "forward", lambda images: cosines.expand(len(images), 4))
    result = fmc.audit(pool, zero_shot, "vase", CLASS_NAMES, budget=2, step=180)
    expected = (100 * cosines).softmax(0)[0].item()
    assert result.views["confidence"][0] == pytest.approx(expected, abs=1e-4)


def test_infer_logit_transform_does_not_rescale_converted_cosines(zero_shot):
    wrapper = nn.Sequential(zero_shot)
    logits = torch.tensor([[25.1, 25.0]])
    assert infer_logit_transform(wrapper, logits) is keep_logits
    for outputs in logits.softmax(1), logits.log_softmax(1):
        converted = infer_logit_transform(wrapper, outputs)(outputs)
        torch.testing.assert_close(converted, logits.log_softmax(1))
