import pytest
import torch

import fmc_utils as fmc
from fmc_utils.canonicalization.probes import quarter
from fmc_utils.canonicalization.probes.serialization import read_weights

C4 = fmc.Rotation(4)


@pytest.fixture(scope="module")
def probe():
    return fmc.load_probe("quarter")


def test_quarter_probe_recovers_each_90_degree_rotation(probe):
    image = fmc.demo_photos()["palace"].load()
    rotated_images = [C4(image, angle) for angle in C4.grid]
    result = fmc.canonicalize([*rotated_images, torch.zeros_like(image)], C4, probe)
    assert result.params.tolist() == [0, 270, 180, 90, 0]
    assert result.confidence[:4].min() > 0.9
    assert result.confidence[4] == pytest.approx(0.25)
    assert probe(C4(image, 90)) == pytest.approx(float(result.energies[0, 1]), abs=0.5)
    with pytest.raises(ValueError, match="multiples of 90° for the quarter probe, got 45°"):
        fmc.canonicalize(image, fmc.Rotation(8), probe)


def test_quarter_probe_repr_shows_description(probe):
    assert repr(probe) == f"QuarterProbe(description={probe.description!r})"


def test_fit_quarter_probe_learns_training_orientation_and_saves_format_1(
    tmp_path, demo_images, monkeypatch
):
    monkeypatch.setattr(quarter, "INPUT_SIZE", 112)
    for index, image in enumerate([*demo_images, *demo_images]):
        fmc.to_pil(C4(image, 180)).save(tmp_path / f"{index}.png")
    path = tmp_path / "head.safetensors"
    fmc.fit_probe(tmp_path, kind="quarter").save(path)
    result = fmc.canonicalize(demo_images[2:], C4, fmc.load_probe(path), gate=False)
    assert result.params.tolist() == [180] * 3
    assert b'"fmc-utils quarter probe 1"' in path.read_bytes()[:400]
    _, weights, _ = read_weights(path)
    assert weights["head"].shape == (4608, 4)
