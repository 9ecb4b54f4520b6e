import subprocess
import sys

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import fmc_utils as fmc
from fmc_utils.cli import app

INFERENCE_SCRIPT = """
import sys
sys.modules["torch"] = None  # any import of it fails
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
batches = np.load(sys.argv[2])
np.savez(sys.argv[3], **{name: session.run(None, {"images": batches[name]})[0] for name in batches})
"""


@pytest.mark.parametrize("angle_count", [4, 8])
def test_exported_network_matches_the_probe_without_torch(tmp_path, angle_count):
    path = tmp_path / "orientation.onnx"
    arguments = ["export", "--out", str(path), "--rotation", str(angle_count)]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert isinstance(CliRunner().invoke(app, arguments).exception, FileExistsError)
    assert [file.name for file in tmp_path.iterdir()] == [path.name]
    assert fmc.__path__[0].encode() not in path.read_bytes()

    pixels = np.asarray(fmc.to_pil(fmc.demo_photos()["palace"].load()))
    small = np.asarray(fmc.to_pil(fmc.demo_photos()["cat"].load(40)))
    batches = {
        "landscape": np.stack([pixels, np.rot90(pixels, 2)]),
        "portrait": np.rot90(pixels)[None],
        "small": small[None],
        "blank": np.full((1, 1, 5, 3), 128, np.uint8),
    }
    np.savez(tmp_path / "in.npz", **batches)
    files = [path, tmp_path / "in.npz", tmp_path / "out.npz"]
    subprocess.run([sys.executable, "-c", INFERENCE_SCRIPT, *files], check=True)
    outputs = np.load(tmp_path / "out.npz")
    angles = {name: (outputs[name].argmax(1) * 360 / angle_count).tolist() for name in outputs}
    assert (angles["landscape"], angles["portrait"]) == ([0, 180], [270])
    assert outputs["blank"] == pytest.approx(1 / angle_count)

    probe = fmc.load_probe(precision="fp32")
    family = fmc.Rotation(angle_count)
    for name, batch in batches.items():
        images = list(torch.from_numpy(batch.copy()).permute(0, 3, 1, 2) / 255)
        crops, features = probe.extract_features(images, family)
        energies = probe.compute_energies(crops, features[:, :: 8 // angle_count], family.grid)
        np.testing.assert_allclose(np.log(outputs[name]), (-energies).log_softmax(1), atol=0.05)


def test_export_refuses_another_kind_of_probe(tmp_path):
    fmc.load_probe("color").save(tmp_path / "color.safetensors")
    arguments = ["--out", str(tmp_path / "a.onnx"), "--probe", str(tmp_path / "color.safetensors")]
    assert "kind 'upright'" in str(CliRunner().invoke(app, ["export", *arguments]).exception)
