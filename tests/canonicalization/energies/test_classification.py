import pytest
import torch

import fmc_utils as fmc

CLASS_NAMES = ["cat", "coffee", "tripod", "uniform", "palace", "rocket"]


def test_class_energy_matches_a_manual_calculation(clip):
    cosines = torch.tensor([[0.30, 0.20, 0.10, 0.25, 0.15, 0.02]])  # mean 0.17; top five 0.20
    for settings, expected in (
        ({}, 0.59 * 0.17 - 0.41 * 0.30),
        ({"top5": 0.08}, 0.59 * 0.17 - 0.41 * 0.30 - 0.08 * 0.20),
        ({"alpha": 0}, -0.30),
        ({"alpha": 1.31}, 1.31 * 0.17 + 0.31 * 0.30),
    ):
        energy = fmc.ClassEnergy(clip, CLASS_NAMES, **settings)
        assert energy.from_logits(cosines).item() == pytest.approx(expected, abs=1e-7)


def test_class_energy_applies_its_formula_to_its_logits(clip, demo_images):
    energy = fmc.ClassEnergy(clip, CLASS_NAMES)
    cosines = energy.logits(demo_images)
    assert cosines.argmax(1).tolist() == [0, 1, 2, 3, 4]
    torch.testing.assert_close(energy(demo_images), 0.59 * cosines.mean(1) - 0.41 * cosines.amax(1))


def test_class_energy_rejects_invalid_class_names(clip):
    for names in ["cat"], ["cat", "cat"]:
        with pytest.raises(ValueError, match="inverted"):
            fmc.ClassEnergy(clip, names)
    for names in "cat", [], ["cat", None]:
        with pytest.raises(ValueError, match="class_names"):
            fmc.ClassEnergy(clip, names)


def test_class_energy_repr_shows_its_weights(clip):
    energy = fmc.ClassEnergy(clip, CLASS_NAMES, top5=0.08)
    assert repr(energy) == "ClassEnergy(<6 classes>, alpha=0.59, top5=0.08)"
