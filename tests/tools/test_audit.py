import pandas as pd
import pytest
import torch
import trimesh
from typer.testing import CliRunner

import fmc_utils as fmc
from fmc_utils.cli import app
from fmc_utils.tools.audit import OUTPUT_FILENAMES

CLASS_NAMES = ["box", "=red"]
RED = (255, 0, 0)
GRAY = (99, 99, 99)


@pytest.fixture(scope="module")
def box():
    """A gray box with a red underside."""
    mesh = trimesh.creation.box()
    mesh.visual.face_colors = [RED if normal[1] < -0.5 else GRAY for normal in mesh.face_normals]
    return fmc.load_object(mesh)


def classify_by_redness(images):
    redness = (images[:, 0] - images[:, 1]).mean((1, 2))
    return torch.stack([torch.full_like(redness, 0.02), redness], 1)


def test_audit_finds_misclassified_underside(box, tmp_path):
    result = fmc.audit(box, classify_by_redness, "Box", CLASS_NAMES, budget=60, step=45)
    result.save(tmp_path)
    result.save(tmp_path)  # an earlier audit may be overwritten
    views = pd.read_csv(tmp_path / "views.csv")
    sphere = views[views.kind == "sphere"]
    attack = views[views.kind == "attack"]
    assert sphere.correct[sphere.polar < 90].all()
    assert not sphere.correct[sphere.polar > 135].any()
    assert attack.correct.mean() < 0.2
    assert set(views.taken_for) == {"box", "'=red"}
    assert "natural views       100%" in result.summary
    assert "too" not in result.summary
    assert {path.name for path in tmp_path.iterdir()} == set(OUTPUT_FILENAMES)


@pytest.mark.parametrize(
    ("label", "expected_text"),
    [(0, "No failing view was found"), (1, "fails on natural views too")],
)
def test_audit_summary_reports_no_failures_or_natural_failures(box, label, expected_text):
    def predict_box(images):
        return torch.tensor([[1.0, 0.0]] * len(images))

    assert (
        expected_text in fmc.audit(box, predict_box, label, CLASS_NAMES, budget=5, step=90).summary
    )


def test_audit_command_writes_results_and_preserves_unrelated_files(tmp_path):
    fmc.demo_objects()["vase"].path().export(tmp_path / "vase.ply")
    command = [
        "audit",
        str(tmp_path / "vase.ply"),
        "--label",
        "vase",
        "--model",
        "resnet18.a1_in1k",
    ]
    command += ["--budget", "10", "--step", "90", "--out"]
    result = CliRunner().invoke(app, [*command, str(tmp_path / "out")])
    assert result.exit_code == 0
    assert "Accuracy for vase (883)" in result.stdout
    assert fmc.load_attack(tmp_path / "out/attack.safetensors").render_count == 10

    (tmp_path / "map.png").write_text("unrelated")
    rejected_result = CliRunner().invoke(app, [*command, str(tmp_path)])
    assert "isn't from an earlier audit" in str(rejected_result.exception)
    assert (tmp_path / "map.png").read_text() == "unrelated"
