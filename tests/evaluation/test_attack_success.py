from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fmc_utils as fmc

ASSET_NAMES = ["chair.glb", "cups/scopia_cup.glb", "lamp.glb", "table.glb"]
ASSETS = [fmc.Asset(name, Path(name), 0) for name in ASSET_NAMES]
IDENTITY_RENDERER = SimpleNamespace(render=lambda viewpoints: viewpoints)


def classify_by_azimuth(viewpoints):
    """Predict class 1 where the azimuth is positive, and class 0 elsewhere."""
    azimuths = viewpoints[:, 1]
    return torch.stack([-azimuths, azimuths], dim=1)


@pytest.mark.parametrize(("label", "expected"), [(0, 25), (1, 75)])
def test_compute_attack_success_rate_is_percentage_of_misclassified_views(label, expected):
    viewpoints = torch.tensor([[0.0, azimuth, 60, 4, 0, 0] for azimuth in (-90, -60, -30, 30)])
    actual = fmc.compute_attack_success_rate(
        IDENTITY_RENDERER, classify_by_azimuth, label, viewpoints
    )
    assert actual == expected


def test_compute_random_success_rate_uses_separate_viewpoints():
    asset = SimpleNamespace(load=lambda: IDENTITY_RENDERER, label=0)
    azimuths = fmc.Ranges().sample(15, seed=4)[:, 1]
    expected = 100 * int((azimuths > 0).sum()) / 15
    actual = fmc.compute_random_success_rate(asset, classify_by_azimuth, seed=3)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "expected_indices"),
    [({}, [0]), ({"threshold": 90}, [0, 2]), ({"exclude_tuning_objects": False}, [0, 1])],
)
def test_select_hard_objects_applies_threshold_and_exclusion(options, expected_indices):
    actual = fmc.select_hard_objects(ASSETS, [100 * 5 / 15, 0, 100 * 6 / 15, 90], **options)
    assert list(actual) == [ASSETS[index] for index in expected_indices]


def test_select_hard_objects_consumes_success_rates_lazily():
    success_rates = iter([0, 1, 2, 3])
    assert next(fmc.select_hard_objects(ASSETS, success_rates)) == ASSETS[0]
    assert list(success_rates) == [1, 2, 3]
