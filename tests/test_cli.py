import subprocess
import sys

import pytest
import torch
import transformers
from typer.testing import CliRunner

import fmc_utils as fmc
from fmc_utils.cli import app
from fmc_utils.datasets.images import get_data_directory
from fmc_utils.robustness import loading


def test_cli_import_loads_no_heavy_library():
    script = "import sys, fmc_utils.cli; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "pandas", "papermill"} & set(module_names)


def test_main_prints_an_error_without_a_traceback(tmp_path):
    with pytest.raises(FileNotFoundError) as expected:
        get_data_directory(tmp_path / "absent")
    script = "from fmc_utils.cli import main; main()"
    command = [sys.executable, "-c", script, "bench", "--data", tmp_path / "absent"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == f"Error: {expected.value}\n"
    assert str(tmp_path / "absent") in result.stderr


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to a directory with a tiny classifier in `model`, and class directories in `data`."""
    monkeypatch.chdir(tmp_path)
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], id2label={0: "vase", 1: "cup"}
    )
    transformers.ResNetForImageClassification(config).save_pretrained("model")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("model")
    for name in "cup", "vase":
        (tmp_path / "data" / name).mkdir(parents=True)
        fmc.to_pil(torch.rand(3, 20, 30)).save(f"data/{name}/image.png")
    return tmp_path


def run_command(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout


def test_evaluate_command_loads_a_local_model_and_resumes(working_directory):
    command = "evaluate data --model model --out out --family contrast --method oracle"
    output = run_command(command)
    assert "Contrast(), n = 2 images" in output
    assert "cup/image.png,-2,none,1," in (working_directory / "out/predictions.csv").read_text()
    assert run_command(command) == output  # including the timings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out data/out", "--out must be outside"),
        ("--out out --family blur", "--family must be"),
        ("--out out --class-names a,b,c", "model's 2 classes, got 3"),
        ("--out out --class-names a,b", "class directory 'cup' must match"),
        ("--out out --class-names absent.txt", "two or more"),
    ],
)
def test_evaluate_command_rejects_invalid_options(working_directory, options, message):
    with pytest.raises(ValueError, match=message):
        run_command(f"evaluate data --model model {options}")


def test_audit_command_loads_a_local_model(working_directory):
    fmc.demo_objects()["vase"].path().export("vase.ply")
    output = run_command("audit vase.ply --label cup --model model --budget 2 --step 180 --out out")
    assert "Accuracy for cup (1)" in output


def test_class_names_without_a_model_select_zero_shot_clip(tmp_path, monkeypatch):
    class MockClip(torch.nn.Module):
        def encode_text(self, texts):
            return torch.eye(len(texts))

    monkeypatch.setattr(loading, "load_clip", MockClip)
    (tmp_path / "names.txt").write_text("cup, teacup\n\nvase\n")
    classifier, names = loading.load_command_classifier(None, str(tmp_path / "names.txt"))
    assert isinstance(classifier, fmc.ZeroShot)
    assert names == ["cup, teacup", "vase"]
    assert loading.parse_class_names("coffee mug, vase") == ["coffee mug", "vase"]
