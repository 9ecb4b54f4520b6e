"""Compare batched canonicalization on CUDA with the CPU, and count its synchronizations."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fmc_utils as fmc

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

FAMILIES = [fmc.Rotation(8), fmc.Rotation(), fmc.ColorCast(), fmc.Contrast()]


class HostReadCounter(TorchDispatchMode):
    """Counts the operators that take a CUDA tensor, and return a number or a CPU tensor."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        is_on_host = isinstance(output, int | float) or getattr(output, "is_cpu", False)
        self.count += is_on_host and any(getattr(value, "is_cuda", False) for value in args)
        return output


@pytest.fixture
def energy(make_random_tensor):
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 1, bias=False), nn.Flatten(0))
    network[1].load_state_dict({"weight": make_random_tensor(1, 3 * 16 * 16) - 0.5})
    return fmc.Energy(network)


@pytest.mark.parametrize("input_device", ["cpu", "cuda"])
@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_batched_canonicalize_matches_cpu(energy, make_random_tensor, family, input_device):
    images = make_random_tensor(8, 3, 16, 16, seed=1)
    search = None if isinstance(family, fmc.Rotation) else fmc.Exhaustive()
    expected = fmc.canonicalize(images, family, energy, search)
    actual = fmc.canonicalize(images.to(input_device), family, energy.cuda(), search)
    assert actual.image.device.type == input_device
    assert torch.equal(actual.params, expected.params)
    torch.testing.assert_close(actual.image.cpu(), expected.image, rtol=0, atol=1e-4)


@pytest.mark.parametrize("input_device", ["cpu", "cuda"])
def test_class_energy_needs_at_most_four_host_reads(make_random_tensor, input_device):
    energy = fmc.ClassEnergy(fmc.load_clip(device="cuda"), ["cat", "dog"])
    images = make_random_tensor(64, 3, 224, 224).to(input_device)
    with HostReadCounter() as counter:
        fmc.canonicalize(images, fmc.Rotation(8), energy)
    assert counter.count <= 4
