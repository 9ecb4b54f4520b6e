import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import fmc_utils as fmc
from fmc_utils.benchmarking import suites
from fmc_utils.benchmarking.runner import (
    run_benchmark,
    run_render_benchmark,
    select_methods,
    summarize_speeds,
)
from fmc_utils.benchmarking.suites import make_unbatched_diffusion_energy, make_unbatched_method
from fmc_utils.cli import app
from fmc_utils.models.diffusion import Diffusion


def test_unbatched_method_matches_canonicalize(demo_images):
    energy = fmc.ClassEnergy(
        fmc.load_clip(precision="fp32"), ["cat", "coffee", "tripod"], top5=0.08
    )
    images = torch.stack(list(map(fmc.turn, demo_images[:3], [45, 180, 270], strict=True)))
    corrected_images, angles = zip(
        *make_unbatched_method(fmc.Rotation(8), energy)(images), strict=True
    )
    result = fmc.canonicalize(images, fmc.Rotation(8), energy, gate=False)
    assert result.params.tolist() == list(angles)
    assert torch.equal(result.image, torch.stack(corrected_images))


def test_unbatched_diffusion_energy_matches_batched(make_tiny_pipeline, demo_images):
    energy = fmc.DiffusionEnergy(Diffusion(make_tiny_pipeline(True, "epsilon"), "fp32"), [10, 500])
    torch.testing.assert_close(
        make_unbatched_diffusion_energy(energy)(demo_images[0]), energy(demo_images[0])
    )


def test_run_benchmark_compares_attacks_with_random_viewpoints(monkeypatch):
    def attack_with_reduced_budget(renderable, model, label, budget, seed, search):
        return fmc.gmvfool(renderable, model, label, budget // 250, seed, search)

    monkeypatch.setattr(suites, "EVALUATION_VIEW_COUNT", 8)
    monkeypatch.setattr(suites, "gmvfool", attack_with_reduced_budget)
    summary, report = run_benchmark("attack", ["none", "GMVFool", "ours"], None, 1)
    table = summary.set_index(["method", "measure"])["mean"]
    assert table["ours", "entropy"] < table["none", "entropy"] == fmc.Ranges().entropy
    assert table["GMVFool", "speed-up"] == 1
    assert "attacks/hour" in report


def test_summarize_speeds_divides_total_times():
    timings = pd.DataFrame({"images": [4, 2], "plain loop": [8.0, 4.0], "ours": [1.0, 2.0]})
    table = summarize_speeds(timings, "plain loop").set_index(["method", "measure"])["mean"]
    assert table["ours"].to_dict() == pytest.approx({"images/s": 2, "speed-up": 4})


def test_bench_command_reports_accuracy_and_speed(tmp_path):
    methods = ["--method", "none", "--method", "bare", "--method", "ours"]
    families = ["--family", "rotation", "--family", "upright", "--family", "color"]
    csv_path = tmp_path / "summary.csv"
    result = CliRunner().invoke(
        app, ["bench", "-n", "9", *methods, *families, "--csv", str(csv_path)]
    )
    assert "n = 9 inputs, of 7 demo items" in result.stdout
    table = pd.read_csv(csv_path).set_index(["method", "measure"])["mean"].sort_index()
    assert table["ours", "exact"].item() > table["none", "exact"].item()
    assert table["ours", "light_error"].item() < table["none", "light_error"].item()
    assert (table["ours", "images/s"] > 0).tolist() == [True] * 3
    assert table["bare", "time against bare"].item() == 1


def test_select_methods_keeps_only_families_with_the_method():
    assert select_methods([], ["gray-world"]) == {"color": ["gray-world"]}
    with pytest.raises(ValueError, match=r"method must be one of .*, got 'plain loop'"):
        select_methods(["color"], ["plain loop"])


def test_run_render_benchmark_reports_renderer_and_classifier():
    report = run_render_benchmark(list(fmc.demo_objects().values()), object_count=2)
    assert "renderer" in report
    assert "ResNet-50" in report
    assert "n = 2 objects" in report
