from pathlib import Path

import pytest
import torch
from torch import nn

import fmc_utils as fmc

SEARCHES = {"Surrogate": fmc.Surrogate(), "GMVFool": fmc.NES(), "ViewFool": fmc.NES(1, 0.01, 51)}


class SyntheticProblem:
    """Both an object that renders its viewpoints, and a model that fails near `azimuths`."""

    def __init__(self, azimuths=(0, 180), radius=25):
        self.azimuths = torch.tensor(azimuths)
        self.radius = radius
        self.render_count = 0

    def render(self, views):
        self.render_count += len(views)
        return views

    def compute_distances(self, views):
        azimuth_offsets = (views[:, 1:2] - self.azimuths + 180) % 360 - 180
        return (azimuth_offsets**2 + (views[:, 2:3] - 30) ** 2).sqrt()

    def __call__(self, views):
        margin = 3 * ((self.compute_distances(views).amin(1) - self.radius) / 30).tanh()
        return torch.stack([margin, torch.zeros_like(margin)], 1)

    def compute_success_rate(self, attack):
        return float((self(attack.sample(1000)).argmax(1) == 1).float().mean())


@pytest.mark.parametrize(
    ("search", "budget"), [(None, 400), (fmc.NES(entropy_weight=0.2, rates=(0.1, 0.3, 0.3)), 5000)]
)
def test_gmvfool_finds_both_modes_including_one_across_180_degrees(search, budget):
    problem = SyntheticProblem()
    attack = fmc.gmvfool(problem, problem, 0, budget, search=search)
    views = attack.sample(1000)
    is_in_mode = problem.compute_distances(views) < 25
    assert problem.compute_success_rate(fmc.Ranges()) < 0.12
    assert problem.compute_success_rate(attack) > 0.85
    assert is_in_mode.float().mean(0).min() > 0.15
    assert 0.2 < (views[is_in_mode[:, 1], 1] > 0).float().mean() < 0.8
    assert attack.entropy > 10  # the failing region's entropy is 13.1


@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
@pytest.mark.parametrize("budget", [1, 2, 41, 103])
def test_gmvfool_renders_exactly_the_budget(search, budget):
    problem = SyntheticProblem()
    attack = fmc.gmvfool(problem, problem, 0, budget, search=search)
    assert problem.render_count == attack.render_count == budget
    assert attack.sample(3).isfinite().all()
    assert attack.entropy <= fmc.Ranges().entropy


@pytest.mark.parametrize("search", [None, fmc.NES()], ids=["Surrogate", "GMVFool"])
def test_saved_attack_round_trips_and_warm_starts_gmvfool(tmp_path, search):
    problem = SyntheticProblem([90], radius=12)
    ranges = fmc.Ranges(polar=(0, 120), x=(0, 0))
    original = fmc.gmvfool(problem, problem, 0, 3000 if search else 300, 0, search, ranges)
    original.save(tmp_path / "new/attack.safetensors")
    loaded = fmc.load_attack(tmp_path / "new/attack.safetensors")
    assert loaded.ranges == ranges
    assert torch.equal(loaded.sample(5), original.sample(5))
    assert loaded.entropy == original.entropy
    assert torch.equal(loaded.margins, original.margins)
    warm_started = fmc.gmvfool(problem, problem, 0, 30, 1, search, start=loaded)
    cold_started = fmc.gmvfool(problem, problem, 0, 30, 1, search, ranges)
    assert (
        problem.compute_success_rate(warm_started)
        > problem.compute_success_rate(cold_started) + 0.3
    )


def test_gmvfool_depends_only_on_seed_and_samples_new_viewpoints():
    problem = SyntheticProblem()
    rng_state = torch.get_rng_state()
    attack, repeated, reseeded = (fmc.gmvfool(problem, problem, 0, 30, seed) for seed in (0, 0, 1))
    assert torch.equal(attack.sample(9), repeated.sample(9))
    assert not torch.equal(attack.views, reseeded.views)
    assert torch.cdist(attack.sample(30), attack.views).min() > 0.01
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("logits", [[1.0, 0.0], [0.0, 1.0]], ids=["never fails", "always fails"])
def test_gmvfool_returns_near_uniform_distribution_for_constant_model(logits):
    attack = fmc.gmvfool(SyntheticProblem(), lambda x: torch.tensor([logits] * len(x)), 0, 90)
    assert attack.entropy > fmc.Ranges().entropy - 0.3


def test_gmvfool_preserves_training_mode_and_batch_statistics():
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2)).double()
    fmc.gmvfool(SyntheticProblem(), model, 0, 20, search=fmc.NES())
    assert model.training
    assert model[0].training
    assert model[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label": 2}, "label must be a class of model, from 0 to 1, got 2"),
        ({"label": "mug"}, "class index"),
        ({"budget": 0}, "budget"),
        ({"model": lambda views: views[:, 0]}, "two or more logits"),
        ({"model": lambda views: views * float("nan")}, "NaN"),
    ],
)
def test_gmvfool_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        fmc.gmvfool(
            **{"object": SyntheticProblem(), "model": SyntheticProblem(), "label": 0} | arguments
        )


def test_load_attack_rejects_other_file_formats(tmp_path):
    fmc.load_probe("color").save(tmp_path / "probe")
    with pytest.raises(ValueError, match="isn't a saved attack"):
        fmc.load_attack(tmp_path / "probe")


def test_load_attack_reads_format_1():
    attack = fmc.load_attack(Path(__file__).with_name("attack_format_1.safetensors"))
    assert attack.ranges == fmc.Ranges(x=(0, 0))
    assert attack.margins.tolist() == [-1.5]
    assert attack.log_density(attack.views).item() == pytest.approx(-15.7070, abs=1e-3)
