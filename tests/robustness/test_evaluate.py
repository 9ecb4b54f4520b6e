import csv

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import fmc_utils as fmc
from fmc_utils.robustness import evaluate
from fmc_utils.robustness.report import OUTPUT_FILENAMES

RAMP = torch.linspace(0.9, 0.1, 8)[:, None].expand(3, 8, 8)
PAIRS = [(RAMP, 0), (0.8 * RAMP, 0), (0.6 * RAMP, 0)]


def classify_brightest_edge(images):
    """Predict 0, 1, 2 or 3 if the top, left, bottom or right edge is brightest."""
    edges = images[:, :, 0], images[..., 0], images[:, :, -1], images[..., -1]
    return torch.stack([edge.mean((1, 2)) for edge in edges], 1)


def compute_edge_energy(images):
    return -100 * classify_brightest_edge(images)[:, 0]


def evaluate_rotations(dataset=PAIRS, model=classify_brightest_edge, **options):
    options.setdefault("energy", compute_edge_energy)
    return fmc.evaluate_robustness(model, dataset, fmc.Rotation(4), **options)


def get_accuracy(report, method):
    return report.accuracy[report.accuracy.method == method]["mean"].tolist()


def write_class_directories(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        fmc.to_pil(RAMP).save(root / name / "image.png")
    return root


def test_evaluate_robustness_reports_accuracy_gains_and_cost(monkeypatch):
    monkeypatch.setattr(evaluate, "load_clip", lambda: None)
    monkeypatch.setattr(evaluate, "ClassEnergy", lambda *_, **__: compute_edge_energy)
    report = evaluate_rotations(class_names=["top", "left", "bottom", "right"])
    assert get_accuracy(report, "none") == [100, 0, 0, 0]
    for method in "FMC", "ours", "oracle":
        assert get_accuracy(report, method) == [100] * 4
    assert report.gains.query("method == 'ours'")["low"].tolist() == [0, 100, 100, 100]
    assert report.cost.method.tolist() == list(evaluate.METHODS)
    assert report.cost.model_passes.tolist() == [1, 4, 1, 1, 1]
    assert report.cost.energy_evaluations.tolist() == [0, 0, 4, 4, 0]


@pytest.mark.parametrize("family", [fmc.ColorCast(), fmc.Contrast(1)], ids=repr)
def test_oracle_inverts_photometric_corruptions(family):
    def classify_corruption(images):
        means = images.mean((2, 3))
        error = means.std(1) if family.target == "color" else (means.mean(1) - 0.5).abs()
        return torch.stack([0.01 - error, 0 * error], 1)

    dataset = [(torch.full((3, 8, 8), 0.5), 0)] * 2
    methods = ["averaging", "oracle"]
    report = fmc.evaluate_robustness(classify_corruption, dataset, family, methods=methods)
    assert get_accuracy(report, "oracle") == [100] * 5
    assert sorted(get_accuracy(report, "none")) == [0, 0, 0, 0, 100]


@pytest.mark.parametrize("is_normalized", [False, True])
def test_evaluate_robustness_adapts_inputs_and_restores_training_mode(is_normalized):
    model = nn.Sequential(nn.Conv2d(1, 2, (8, 12)), nn.Flatten(), nn.BatchNorm1d(2)).double()
    inputs = []
    model.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    images = torch.linspace(0, 1, 12).expand(2, 1, 8, 12)
    normalized_images = (images - 0.5) / 0.25
    dataset = TensorDataset(normalized_images if is_normalized else images, torch.tensor([0, 1]))
    evaluate_rotations(dataset, model, mean=0.5, std=0.25)
    torch.testing.assert_close(inputs[1].float(), normalized_images)
    assert all(module.training for module in model.modules())
    assert model[2].num_batches_tracked == 0


def test_class_directories_are_matched_by_name_or_index(tmp_path):
    write_class_directories(tmp_path, "3", "Bottom_edge", "top")
    names = ["top", "left", "bottom edge", "right"]
    report = evaluate_rotations(tmp_path, class_names=names, methods=["oracle"])
    assert report.predictions.drop_duplicates("item").label.tolist() == [3, 2, 0]
    with pytest.raises(ValueError, match="class directory 'Bottom_edge' must match"):
        evaluate_rotations(tmp_path)


def test_list_class_photos_matches_wnids_and_numeric_names(tmp_path):
    photos, names = fmc.list_class_photos(write_class_directories(tmp_path / "a", "n01443537"))
    assert names[photos[0].label] == "goldfish"
    photos, _ = fmc.list_class_photos(write_class_directories(tmp_path / "b", "1"), ["1", "2"])
    assert photos[0].label == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": [RAMP]}, "must be labelled"),
        ({"dataset": TensorDataset(RAMP[None])}, "must be labelled"),
        ({"dataset": [fmc.Photo("a", "a.png")]}, "label None for item a"),
        ({"dataset": []}, "at least one image"),
        ({"dataset": [(RAMP, 0), (RAMP, 4)]}, "0 to 3, got 4 for item 1"),
        ({"dataset": TensorDataset(RAMP[None], torch.tensor([-1]))}, "0 to 3, got -1"),
        ({"image_count": 10**9}, "image_count must be an integer from 1 to 3"),
        ({"size": 10**9}, "size must be an integer from 1 to 4096"),
        ({"shifts": range(10**9)}, "at most 360 values"),
        ({"shifts": [float("nan")]}, "within ±360"),
        ({"methods": ["FMC"]}, "class_names must be given"),
        ({"methods": ["best"]}, "methods must be"),
        ({"class_names": ["a", "b"]}, "model's 4 classes, got 2"),
        ({"model": lambda images: images}, "scores per image"),
    ],
)
def test_evaluate_robustness_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate_rotations(**options)


def test_evaluate_robustness_rejects_a_directory_without_classes(tmp_path):
    fmc.to_pil(RAMP).save(tmp_path / "image.png")
    with pytest.raises(ValueError, match="labelled by class directories"):
        evaluate_rotations(tmp_path)


def test_cache_is_reused_until_the_weights_or_an_image_change(tmp_path):
    directory = write_class_directories(tmp_path / "data", "0")
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))

    def get_timings():
        report = evaluate_rotations(directory, model, cache_directory=tmp_path / "cache")
        return tuple(report.cost.milliseconds)

    timings = [get_timings()]
    assert get_timings() == timings[0]
    model[1].bias.data += 1
    timings.append(get_timings())
    Image.new("RGB", (8, 8)).save(directory / "0/image.png")
    timings.append(get_timings())
    assert len(set(timings)) == 3


def test_save_escapes_text_and_preserves_unrelated_files(tmp_path):
    directory = write_class_directories(tmp_path / "data", "=1+1")
    names = ["$\\invalid{$", "=1+1", "c", "d"]
    report = evaluate_rotations(directory, class_names=names, methods=["ours"])
    report.save(tmp_path / "out")
    report.save(tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == set(OUTPUT_FILENAMES)
    rows = csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines())
    assert next(rows)["name"] == "'=1+1/image.png"

    (tmp_path / "cost.csv").write_text("unrelated")
    with pytest.raises(FileExistsError, match="isn't from an earlier evaluation"):
        report.save(tmp_path)
    assert (tmp_path / "cost.csv").read_text() == "unrelated"
