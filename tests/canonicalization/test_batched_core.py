"""`canonicalize` processes a batch as tensors, with the results of one image at a time."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fmc_utils as fmc
from fmc_utils.models.base import ImageModel

HOST_READ_OPERATORS = ("_local_scalar_dense", "is_nonzero", "nonzero", "equal")
MAX_HOST_READS = 4  # per batch and search stage
CASES = {
    "C8": (fmc.Rotation(8), None),
    "any angle": (fmc.Rotation(), None),
    "color": (fmc.ColorCast(), fmc.Exhaustive()),
    "contrast": (fmc.Contrast(), fmc.Exhaustive()),
}
parametrize_cases = pytest.mark.parametrize(("family", "search"), CASES.values(), ids=CASES)


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.overloadpacket.__name__] += 1
        return operator(*args, **(kwargs or {}))


def count_operators(*arguments):
    with OperatorCounter() as counter:
        fmc.canonicalize(*arguments)
    return counter.counts


def count_host_reads(counts):
    return sum(counts[name] for name in HOST_READ_OPERATORS)


def score_corner(images):
    return (images[:, 0, 3, 4] - images[:, 2, 4, 3] - 0.2).abs()


@pytest.fixture(autouse=True)
def use_cpu_batches(monkeypatch):
    monkeypatch.setenv("FMC_DEVICE", "cpu")
    monkeypatch.setenv("FMC_BATCH_SIZE", "16")


@pytest.fixture
def images(make_random_tensor):
    return make_random_tensor(16, 3, 12, 12)


@parametrize_cases
@pytest.mark.parametrize("container", [torch.clone, list])
def test_operator_count_barely_depends_on_image_count(
    images, family, search, container, monkeypatch
):
    monkeypatch.setenv("FMC_BATCH_SIZE", "512")  # all candidates fit in one call of the energy
    small, large = (
        count_operators(container(images[:count]), family, score_corner, search)
        for count in (2, 16)
    )
    assert large.total() < 1.5 * small.total()
    assert count_host_reads(large) <= MAX_HOST_READS


def test_operator_count_stays_similar_at_the_cpu_batch_size(images, vertical_gradient_energy):
    small, large = (
        count_operators(images[:count], fmc.Rotation(8), vertical_gradient_energy)
        for count in (2, 16)
    )
    assert large.total() < 1.5 * small.total()
    assert count_host_reads(large) <= MAX_HOST_READS


def test_class_energy_does_not_read_per_forward_pass(clip, images, monkeypatch):
    energy = fmc.ClassEnergy(clip, ["cat", "dog"])
    torch.testing.assert_close(energy(images[:1]), energy.from_logits(energy.logits(images[:1])))
    feature_count = energy.logits.prompts.shape[1]
    monkeypatch.setattr(
        clip.visual.network, "forward", lambda pixels: pixels.flatten(1)[:, :feature_count]
    )
    counts = count_operators(images, fmc.Rotation(8), energy)
    assert count_host_reads(counts) <= MAX_HOST_READS
    assert counts["grid_sampler_2d"] <= 5  # four diagonal angles, and the correction


def test_image_model_validates_and_resizes_a_batch_at_once(images):
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 2))
    model = ImageModel(network, 8, [0.5] * 3, [0.5] * 3, precision="fp32")
    with OperatorCounter() as counter:
        model(images)
    assert counter.counts["aminmax"] == counter.counts["_upsample_bicubic2d_aa"] == 1


@parametrize_cases
@pytest.mark.parametrize("width", [12, 9])
@pytest.mark.parametrize("gate", [True, False])
def test_batched_results_equal_per_image_results(images, family, search, width, gate, monkeypatch):
    monkeypatch.setenv("FMC_BATCH_SIZE", "5")
    images = images[:7, ..., :width]
    batched = fmc.canonicalize(images, family, score_corner, search, gate)
    monkeypatch.setattr(family, "one_by_one", True)
    assert not family.is_batched
    expected = fmc.canonicalize(images, family, score_corner, search, gate)
    assert torch.equal(batched.params, expected.params)
    for name in "image", "energies", "tried", "confidence", "evaluations":
        torch.testing.assert_close(getattr(batched, name), getattr(expected, name))


@parametrize_cases
def test_gradients_reach_every_image_of_a_batch(images, family, search):
    images = images.clone().requires_grad_()
    fmc.canonicalize(images, family, score_corner, search, gate=False).image.sum().backward()
    assert images.grad.isfinite().all()
    assert images.grad.flatten(1).any(1).all()


@pytest.mark.parametrize(
    "method_name", ["candidates", "correct", "preview", "same_answer", "rivals", "preference"]
)
def test_overridden_method_receives_one_image_at_a_time(images, method_name):
    shapes = set()

    def record_call(self, *arguments):
        shapes.add(tuple(tuple(value.shape) for value in arguments if torch.is_tensor(value)))
        return getattr(fmc.Rotation, method_name)(self, *arguments)

    family = type("CustomRotation", (fmc.Rotation,), {method_name: record_call})(4)
    result = fmc.canonicalize(images, family, score_corner)
    expected = fmc.canonicalize(images, fmc.Rotation(4), score_corner)
    assert torch.equal(result.image, expected.image)
    (argument_shapes,) = shapes
    assert set(argument_shapes) <= {(3, 12, 12), (4,), ()}


def test_search_may_score_a_different_number_of_candidates_per_image(images):
    def search_prefixes(images, family, energy):
        grids = [family.grid[: 2 + index] for index in range(len(images))]
        return [
            fmc.Trace(grid, energy.score([image], family, grid)[0], len(grid))
            for image, grid in zip(images, grids, strict=True)
        ]

    result = fmc.canonicalize(images[:3], fmc.Rotation(4), score_corner, search_prefixes)
    assert list(map(len, result.tried)) == result.evaluations.tolist() == [2, 3, 4]


@pytest.mark.parametrize("family", [fmc.Rotation(8), fmc.ColorCast(), fmc.Contrast()], ids=repr)
def test_score_paired_is_the_diagonal_of_score(images, family):
    energy = 2 * fmc.Energy(score_corner) + fmc.Energy(score_corner, size=8)
    mixed = [image[:, : 10 + index % 2] for index, image in enumerate(images[:6])]
    params = family.grid[:6]
    expected = energy.score(mixed, family, params).diagonal()
    torch.testing.assert_close(energy.score_paired(mixed, family, params), expected)
