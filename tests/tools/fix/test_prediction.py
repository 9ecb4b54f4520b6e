from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import fmc_utils as fmc
from fmc_utils.cli import app
from fmc_utils.models.loading import ModelError
from fmc_utils.tools.fix import prediction as prediction_module
from fmc_utils.tools.fix import report


@pytest.fixture
def probabilities(monkeypatch):
    """Replace the probes by a mapping from each kind to its probabilities of the four angles."""
    probabilities_by_kind = {}

    def canonicalize(image, family, kind, search=None):
        values = torch.tensor(probabilities_by_kind[kind])
        return SimpleNamespace(params=90.0 * int(values.argmax()), energies=-values.log())

    monkeypatch.setattr(prediction_module, "get_default_probe", str)
    monkeypatch.setattr(prediction_module, "canonicalize", canonicalize)
    return probabilities_by_kind


@pytest.mark.parametrize(
    ("first_stage", "second_stage", "expected"),
    [
        ([0.6, 0.4, 0, 0], None, (0, 0.6, None)),
        ([0, 0.999, 0.001, 0], None, (90, 0.999, None)),
        ([0.01, 0.99, 0, 0], [0.9, 0.1, 0, 0], (0, 0.9, None)),
        ([0.4, 0.3, 0.3, 0], [0.05, 0, 0.95, 0], (180, 0.95, None)),
        ([0.4, 0.3, 0.3, 0], [0.2, 0, 0.8, 0], (0, 0.2, 180)),
    ],
)
def test_predictor_uses_the_second_stage_only_if_the_first_is_unsure(
    source, write_image, probabilities, first_stage, second_stage, expected
):
    probabilities.update(upright=first_stage, quarter=second_stage)
    predictor = prediction_module.Predictor(prediction_module.Options())
    prediction = predictor.predict_correction(write_image(source / "a.png"))
    assert (prediction.angle, prediction.confidence, prediction.likely_angle) == expected


def test_second_stage_failure_completes_the_run_and_a_rerun_retries(
    source, output_directory, write_image, read_tree, probabilities, monkeypatch
):
    failed_loads = []

    def load_probe(kind):
        if kind == "quarter":
            failed_loads.append(kind)
            raise ModelError("No connection.")
        return kind

    probabilities.update(upright=[0.05, 0.95, 0, 0], quarter=[0.01, 0.99, 0, 0])
    monkeypatch.setattr(report, "render_contact_sheet", lambda rows, paths: None)
    for name in ("a.jpg", "b.jpg", "c.jpg"):
        write_image(source / name)
    with monkeypatch.context() as patch:
        patch.setattr(prediction_module, "get_default_probe", load_probe)
        result = CliRunner().invoke(app, ["fix", str(source), "--out", str(output_directory)])
    assert result.exit_code == 1
    assert "3 unsure" in result.stdout
    assert len(failed_loads) == 1
    assert read_tree(source).items() < read_tree(output_directory).items()
    assert b"No connection." in read_tree(output_directory)["report.csv"]
    table = fmc.fix(source, output_directory)
    assert table.status.tolist() == ["turned"] * 3
    assert table.output.equals(table.file)


@pytest.mark.parametrize("kind", ["upright", "quarter"])
def test_fix_uses_a_refitted_probe_and_redoes_earlier_outputs(tmp_path, demo_images, kind):
    source = tmp_path / "a.png"
    fmc.to_pil(demo_images[4]).save(source)
    assert fmc.fix(source, tmp_path / "out").angle.tolist() == [0]

    # Shift the head's votes by 180°, as fitting on upside-down images would.
    probe = fmc.load_probe(kind)
    if kind == "quarter":
        probe.head = probe.head.roll(2, 1)
    else:
        for head in probe.heads.values():
            head.unflatten(0, (-1, 2))[::2] *= -1  # the odd Fourier orders
    assert fmc.fix(source, tmp_path / "out", probe=probe).angle.tolist() == [180]
    probe.save(tmp_path / "probe.safetensors")
    arguments = ["--out", str(tmp_path / "cli"), "--probe", str(tmp_path / "probe.safetensors")]
    assert "1 turned" in CliRunner().invoke(app, ["fix", str(source), *arguments]).stdout


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("color", {}, "color must be enabled"),
        ("contrast", {"color": True}, "doesn't correct contrast"),
        ("upright", {"rotation": "off"}, "rotation must not be off"),
    ],
)
def test_fix_refuses_a_probe_that_it_would_not_use(tmp_path, kind, options, cause):
    with pytest.raises(ValueError, match=cause):
        fmc.fix(tmp_path, tmp_path / "out", probe=fmc.load_probe(kind), **options)
    assert not (tmp_path / "out").exists()
