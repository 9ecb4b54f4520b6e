"""Run each notebook under `study` on downloaded data, and under `paper` on native layouts.

The data sets are miniature, the sizes are at most the demo's, and the models are tiny and random.
"""

import shutil
from dataclasses import replace
from functools import partial

import nbformat
import open_clip
import pandas as pd
import pytest
import timm
import torch
import transformers
from PIL import Image
from timm.models.resnet import BasicBlock, ResNet

import fmc_utils as fmc
from fmc_utils.datasets.download import download_data
from fmc_utils.experiments.paths import get_repository_root
from fmc_utils.models.base import IMAGENET_MEAN_STD, ImageModel
from fmc_utils.models.clip import Clip
from fmc_utils.models.detector import load_detector
from fmc_utils.models.diffusion import Diffusion
from fmc_utils.models.sam import Sam
from fmc_utils.utils.device import fork_seeded_rng

NOTEBOOK_PATHS = sorted((get_repository_root() / "notebooks").glob("0[1-9]*.ipynb"))
PARAMETER_OVERRIDES = {
    "01": {"n_fmc": 1},
    "05": {"n": 1, "budget": 32},
    "07": {"n": 1, "steps": 20},
    "08": {"epochs": 1, "steps": 2, "train": 10, "n": 2},
    "09": {"steps": 2},
}
# A substring of the name of a model that only the paper profile loads, by notebook number.
PAPER_MODELS = {"01": "ViT-H-14", "03": "ovseg.pth", "04": "zero123", "09": "stable-diffusion-2"}
TEDDY_BEAR_LABEL = 850


def make_tiny_network(name, class_count):
    if name.startswith("resnet"):
        network = ResNet(BasicBlock, (1, 1, 1, 2), class_count, channels=(8, 8, 8, 8))
    else:
        network = timm.models.VisionTransformer(32, 16, 3, class_count, embed_dim=8, num_heads=1)
    if class_count:  # always predict one class, so that its objects pass the screening as hard
        network.get_classifier().bias.data[TEDDY_BEAR_LABEL] = 20
    return ImageModel(network, 32, *IMAGENET_MEAN_STD)


def make_tiny_clip(*_):
    vision_config = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16}
    text_config = {"width": 8, "heads": 1, "layers": 1}
    model = open_clip.CLIP(8, vision_config, text_config)
    open_clip.set_model_preprocess_cfg(model, {"size": 32, "mean": [0.5] * 3, "std": [0.5] * 3})
    return Clip(model, "ViT-B-32")


def make_tiny_sam(*_):
    vision_config = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "mlp_dim": 8,
    }
    size_config = {"image_size": 64, "patch_size": 16}
    config = transformers.SamConfig(
        vision_config=vision_config | size_config | {"window_size": 0},
        prompt_encoder_config=size_config,
        mask_decoder_config={"mlp_dim": 8},
    )
    return Sam(transformers.SamModel(config))


def make_view_generator(image):
    """Mock Zero123: return a function that shifts a thumbnail of `image` by each offset."""
    thumbnail = image[:, ::8, ::8]

    def generate_views(offsets):
        shifts = [int(azimuth + elevation) // 30 for azimuth, elevation in offsets]
        return torch.stack([thumbnail.roll(shift, 2) for shift in shifts])

    return generate_views


@pytest.fixture
def requested_models(monkeypatch, make_tiny_pipeline):
    """Mock the model loaders and reduce the sizes. Return the list of the loaders' arguments."""
    loader_arguments = []
    select_by_profile = fmc.Run.select_by_profile

    def load_mock(factory, *arguments, **_):
        loader_arguments.extend(map(str, arguments))
        with fork_seeded_rng(0):
            return factory(*arguments[:1])

    def select_reduced_size(run, demo, study, paper):
        """Select the demo's value for numeric settings, and the profile's value for the others."""
        value = select_by_profile(run, demo, study, paper)
        if isinstance(value, fmc.Recipe):
            return replace(value, budgets=(4, 4), epochs=1, steps=1, renders=2, clean=2)
        demo_element = demo[0] if isinstance(demo, list | tuple) else demo
        return demo if isinstance(demo_element, int | float) else value

    factories = {
        "load_classifier": partial(make_tiny_network, class_count=1000),
        "robustness.loading.load_classifier": partial(make_tiny_network, class_count=1000),
        "load_features": partial(make_tiny_network, class_count=0),
        "load_detector": lambda *_: load_detector(size=64),
        "load_sam": make_tiny_sam,
        "load_diffusion": lambda name=None: Diffusion(make_tiny_pipeline(bool(name), "epsilon")),
        "load_zero123": lambda _: make_view_generator,
        "experiments.run.load_clip": make_tiny_clip,
        "experiments.run.load_ovseg": make_tiny_clip,
    }
    for name, factory in factories.items():
        monkeypatch.setattr(f"fmc_utils.{name}", partial(load_mock, factory))
    monkeypatch.setattr(fmc.Run, "select_by_profile", select_reduced_size)
    monkeypatch.setattr("fmc_utils.experiments.run.write_figure", lambda path, figure: None)
    monkeypatch.setattr("fmc_utils.evaluation.average_precision.BOOTSTRAP_RESAMPLE_COUNT", 5)
    monkeypatch.setattr(fmc, "Bayesian", partial(fmc.Bayesian, steps=1))
    return loader_arguments


def add_native_layouts(data_directory):
    """Add ImageNet's splits, CO3D, a NeRF-synthetic scene and camera images to a full download."""
    (data_directory / "imagenet").rename(data_directory / "val")
    (data_directory / "imagenet").mkdir()
    (data_directory / "val").rename(data_directory / "imagenet/val")
    (data_directory / "imagenet_train").rename(data_directory / "imagenet/train")

    image_path = fmc.demo_photos()["cat"].path
    pil_image = Image.open(image_path).resize((48, 32))
    for video_name in "apple/110_13051_23361", "apple/189_20393_38136", "cup/12_100_593":
        video_directory = data_directory / "co3d" / video_name
        for subdirectory in "images", "masks", "depths":
            (video_directory / subdirectory).mkdir(parents=True)
        for index in range(1, 12):
            frame = pil_image.rotate(10 * index)
            frame.save(video_directory / f"images/frame{index:06d}.jpg")
            frame.convert("L").save(video_directory / f"masks/frame{index:06d}.png")

    fmc.write_posed(fmc.demo_objects()["vase"].load(), data_directory / "nerf/vase", 8, 2, 32)

    color_directory = data_directory / "color"
    color_directory.mkdir()
    shutil.copy(image_path, color_directory / "field_001.png")
    (color_directory / "illuminants.csv").write_text("file,r,g,b\nfield_001.png,0.4,0.8,0.45\n")


def execute_notebook(path, parameters):
    """Execute the code cells up to the committed study, which is the same in every profile."""
    namespace = {"__name__": "__main__"}
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.source.startswith("## The committed study"):
            break
        if cell.cell_type == "code":
            exec(cell.source, namespace)
        if "parameters" in cell.metadata.get("tags", []):
            namespace |= parameters


@pytest.mark.parametrize("profile", ["study", "paper"])
@pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_notebook_writes_all_tables(download_directory, requested_models, tmp_path, path, profile):
    is_paper_profile = profile == "paper"
    list(download_data(download_directory, full=is_paper_profile))
    if is_paper_profile:
        add_native_layouts(download_directory)
    number = path.name[:2]
    parameters = {"profile": profile, "data": download_directory, "out": tmp_path}

    execute_notebook(path, parameters | PARAMETER_OVERRIDES.get(number, {}))

    output_directory = tmp_path / profile
    demo_directory = get_repository_root() / "figures/demo"
    expected_names = {csv_path.name for csv_path in demo_directory.glob(f"{number}_*.csv")}
    tables = {csv_path.name: pd.read_csv(csv_path) for csv_path in output_directory.glob("*.csv")}
    assert expected_names <= tables.keys()
    assert not any(table.empty for table in tables.values())
    for caption_path in output_directory.glob("*.txt"):
        assert "Demo" not in caption_path.read_text("utf-8")
    if number in PAPER_MODELS:
        uses_paper_model = any(PAPER_MODELS[number] in name for name in requested_models)
        assert uses_paper_model == is_paper_profile


@pytest.mark.parametrize("path", NOTEBOOK_PATHS[:2], ids=lambda path: path.stem)
def test_notebook_evaluates_a_custom_model_and_dataset(requested_models, tmp_path, path):
    for class_name in "goldfish", "teddy_bear":
        (tmp_path / "classes" / class_name).mkdir(parents=True)
        image = fmc.to_pil(fmc.demo_photos()["cat"].load(32))
        image.save(tmp_path / "classes" / class_name / "image.png")
    parameters = {"model": "resnet_custom", "dataset": str(tmp_path / "classes"), "out": tmp_path}

    execute_notebook(path, parameters | PARAMETER_OVERRIDES.get(path.name[:2], {}))

    items = pd.read_csv(tmp_path / "demo" / f"{path.stem}_items.csv")
    is_correct = items["top1" if "top1" in items else "model"]
    assert is_correct.equals(items["item"] == "teddy_bear/image.png")
    assert "resnet_custom" in requested_models
