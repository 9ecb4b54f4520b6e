import pytest
import torch
from typer.testing import CliRunner

import fmc_utils as fmc
from fmc_utils.canonicalization.probes.upright import (
    FINE_VIEW_COUNT,
    compute_rotation_logits,
    get_view_angles,
)
from fmc_utils.canonicalization.probes.upright_fitting import fit_head
from fmc_utils.cli import app


def test_fit_head_recovers_angle_despite_nuisance_features(make_random_tensor):
    angles = make_random_tensor(200, 2) * 360
    view_angles = torch.tensor(get_view_angles(FINE_VIEW_COUNT))
    phases = torch.deg2rad(angles[..., None] + view_angles)
    # The nuisance is the same in every view, and larger than the signal.
    nuisance = 5 * make_random_tensor(200, 2, 1, 2, seed=1)
    features = torch.stack([phases.cos(), phases.sin()], -1) + nuisance
    head = fit_head(features[:150, :, ::2], angles[:150], FINE_VIEW_COUNT)  # fitted on eight views
    coefficients = features[150:, 1] @ head[:, :-1].T + head[:, -1]
    predictions = compute_rotation_logits(coefficients, view_angles, torch.arange(360)).argmax(1)
    assert fmc.pose_scores(angles[150:, 1], -predictions)["error"].mean() < 3


def test_fit_probe_command_learns_orientation_of_training_images(tmp_path, demo_images):
    directory = tmp_path / "upside down"
    directory.mkdir()
    for index, image in enumerate([*demo_images, *demo_images[..., 20:-20, 20:-20]]):
        fmc.to_pil(image.flip(1, 2)).save(directory / f"{index}.JPG")
    probe_path = tmp_path / "head.safetensors"
    command = ["fit-probe", str(directory), "--out", str(probe_path)]
    assert "Fitted on 10 images" in CliRunner().invoke(app, command).stdout
    result = fmc.canonicalize(demo_images, fmc.Rotation(8), fmc.load_probe(probe_path), gate=False)
    assert result.params.tolist() == [180] * 5
    assert isinstance(CliRunner().invoke(app, command).exception, FileExistsError)


def test_fit_probe_rejects_too_few_images(tmp_path, demo_images):
    fmc.to_pil(demo_images[0]).save(tmp_path / "only.png")
    with pytest.raises(ValueError, match="at least 10 images, got 1"):
        fmc.fit_probe(tmp_path)
