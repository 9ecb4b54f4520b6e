"""An energy is a module."""

import copy

import pytest
import torch
from torch import nn

import fmc_utils as fmc
from fmc_utils.canonicalization.probes.loading import get_default_probe
from fmc_utils.canonicalization.probes.quarter import QuarterProbe
from fmc_utils.experiments.cache_key import compute_cache_key
from fmc_utils.models.base import ImageModel


@pytest.fixture
def network():
    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(48, 1), nn.Flatten(0)).eval()


@pytest.fixture
def images(make_random_tensor):
    return make_random_tensor(3, 3, 4, 4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_conversion_reaches_the_networks_of_a_sum(network, images, dtype):
    energy = 2 * fmc.Energy(network) + fmc.load_probe("color")
    expected = energy(images)
    energy.to(dtype)
    assert network[2].weight.dtype == dtype
    torch.testing.assert_close(energy(images), expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_rotation_probe_keeps_its_energies_after_conversion(images, dtype):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 3))
    backbone = ImageModel(network, 16, [0.5] * 3, [0.5] * 3, precision="fp32")
    probe = QuarterProbe(backbone, torch.eye(3, 4), "")
    expected = probe(images)
    torch.testing.assert_close(probe.to(dtype)(images), expected, rtol=0, atol=5e-3)
    assert network[2].weight.dtype == dtype


def test_energy_stays_in_eval_mode(network):
    parent = nn.Sequential(-fmc.Energy(network)).train()
    assert not any(module.training for module in parent[0].modules())


def test_str_shows_the_networks(network):
    assert "Linear(in_features=48" in str(2 * fmc.Energy(network))


def test_subclass_may_assign_a_network_before_calling_init(network, images):
    class CustomEnergy(fmc.Energy):
        def __init__(self):
            self.network = network
            super().__init__(lambda images: self.network(images))

    energy = CustomEnergy()
    assert list(energy.children()) == [network]
    assert energy(images).shape == (3,)


def test_converting_a_copy_leaves_the_default_probe_unchanged():
    shared = get_default_probe("upright")
    weight = next(shared.parameters())
    dtype = weight.dtype
    private = shared.copy_if_shared()
    assert next(private.parameters()).data_ptr() == weight.data_ptr()
    assert private.copy_if_shared() is private
    private.to("cpu", torch.float64)
    assert private.function.__self__ is private
    assert weight.dtype == dtype
    assert shared.backbone.mean.dtype == torch.float32


def test_cache_key_covers_the_weights_of_an_energy(network):
    energy = 2 * fmc.Energy(network)
    key = compute_cache_key(energy)
    assert compute_cache_key(copy.deepcopy(energy)) == key
    nn.init.zeros_(network[2].weight)
    assert compute_cache_key(energy) != key
