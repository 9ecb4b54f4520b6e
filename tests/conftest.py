import gzip
import json
import pickle
from pathlib import Path

import diffusers
import numpy as np
import pillow_heif
import pytest
import torch
import transformers
import trimesh
from hypothesis import settings

import fmc_utils as fmc
from fmc_utils.datasets import coco

TINY_UNET_CONFIG = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
PLAIN_BLOCKS = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}

pillow_heif.register_heif_opener()  # for tests that save HEIF; the package does not register it
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def unset_data_environment_variable(monkeypatch):
    monkeypatch.delenv("FMC_DATA", raising=False)


@pytest.fixture(scope="session")
def demo_images():
    """Five upright demo photos, [5, 3, 224, 224]."""
    demo = fmc.demo_photos()
    return torch.stack(
        [demo[name].load(224) for name in ("cat", "coffee", "tripod", "uniform", "palace")]
    )


@pytest.fixture(scope="session")
def clip():
    return fmc.load_clip()


def compute_vertical_gradient(images):
    row_weights = torch.linspace(-1, 1, images.shape[-2])
    return (images.mean((1, 3)) * row_weights).mean(1)


@pytest.fixture(scope="session")
def vertical_gradient_energy():
    """An energy without a model, which is lowest when the top of the image is brightest."""
    return compute_vertical_gradient


@pytest.fixture(scope="session")
def make_random_tensor():
    return lambda *shape, seed=0: torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def make_pipeline(latent, prediction):
    """Random components in the real layout: DDPM's, or Stable Diffusion's."""
    torch.manual_seed(0)
    scheduler = diffusers.DDIMScheduler(
        prediction_type=prediction, steps_offset=1, clip_sample=False
    )
    if not latent:
        return diffusers.DDPMPipeline(
            diffusers.UNet2DModel(16, **TINY_UNET_CONFIG, **PLAIN_BLOCKS), scheduler
        )
    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1}
    text_config = transformers.CLIPTextConfig(
        vocab_size=2, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=1, bos_token_id=0, eos_token_id=1,
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2,
        **TINY_UNET_CONFIG,
    )  # fmt: skip
    return diffusers.StableDiffusionPipeline(
        vae,
        transformers.CLIPTextModel(text_config).eval(),
        transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77),
        diffusers.UNet2DConditionModel(
            8, cross_attention_dim=8, **TINY_UNET_CONFIG, **PLAIN_BLOCKS
        ),
        scheduler,
        None,
        None,
        requires_safety_checker=False,
    )


@pytest.fixture(scope="session")
def make_tiny_pipeline():
    return make_pipeline


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def unpack_coco(url, cache, output_directory, md5):
    instances = json.loads(Path(coco.__file__).with_name("demo_instances.json").read_text())
    for image in instances["images"]:
        photo = fmc.demo_photos()[image["file_name"]]
        image["file_name"] = f"{image['id']:012d}.jpg"
        if url.endswith("/val2017.zip"):
            write_file(output_directory / "val2017" / image["file_name"], photo.path.read_bytes())
    if url.endswith("/annotations_trainval2017.zip"):
        write_file(
            output_directory / "annotations/instances_val2017.json", json.dumps(instances).encode()
        )


@pytest.fixture(scope="session")
def archive_pixels():
    return np.random.default_rng(0).integers(0, 256, (10, 3 * 96 * 96), dtype=np.uint8)


@pytest.fixture
def download_directory(tmp_path, monkeypatch, archive_pixels):
    """A data directory for `fmc download` to fill."""
    cache = tmp_path / "data/.downloads"
    class_names = ["cat", "oak_tree"]
    labels = [0, 1] * 5
    batch = {"data": archive_pixels[:, :3072], "labels": labels}
    batch |= {"label_names": class_names, "fine_label_names": class_names}
    for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch", "batches.meta"]:
        write_file(cache / "cifar-10-batches-py" / name, pickle.dumps(batch))
    for name in "train", "test", "meta":
        write_file(cache / "cifar-100-python" / name, pickle.dumps(batch))
    for split in "train", "test":
        write_file(cache / f"stl10_binary/{split}_X.bin", archive_pixels.tobytes())
        write_file(cache / f"stl10_binary/{split}_y.bin", bytes(label + 1 for label in labels))
    write_file(cache / "stl10_binary/class_names.txt", b"airplane\nbird\n")
    jpegs = [fmc.demo_photos()[name].path.read_bytes() for name in ("rocket", "uniform")]
    for split in "train", "val":
        for index, jpeg in enumerate(jpegs):
            write_file(cache / f"imagenette2-320/{split}/n03888257/{split}_{index}.JPEG", jpeg)
    write_file(cache / "VOCdevkit/VOC2007/JPEGImages/000005.jpg", jpegs[0])
    write_file(cache / "VOCdevkit/VOC2007/ImageSets/Main/trainval.txt", b"000005\n")
    lvis = {"teddy_bear": ["a", "b", "c", "cloud"], "vase": ["d", "e"], "no_such_class": ["f"]}
    paths = {uid: f"glbs/000-001/{uid}.glb" for ids in lvis.values() for uid in ids}
    for name, content in {"lvis-annotations": lvis, "object-paths": paths}.items():
        write_file(cache / f"objaverse/{name}.json.gz", gzip.compress(json.dumps(content).encode()))
    for index, (uid, path) in enumerate(paths.items()):
        box = trimesh.creation.box((1, 1 + index / 4, 1))
        geometry = trimesh.PointCloud(np.eye(3)) if uid == "cloud" else box
        write_file(cache / "objaverse" / path, trimesh.Scene([geometry]).export(file_type="glb"))
    for module in "cifar", "stl10":
        monkeypatch.setattr(f"torchvision.datasets.{module}.check_integrity", lambda *_: True)
    for module in "cifar", "stl10", "imagenette", "voc":
        monkeypatch.setattr(
            f"torchvision.datasets.{module}.download_and_extract_archive", lambda *_, **__: None
        )
    monkeypatch.setattr("torchvision.datasets.utils.download_and_extract_archive", unpack_coco)
    monkeypatch.setattr(
        "fmc_utils.datasets.download.hf_hub_download",
        lambda repo, name, repo_type, local_dir: local_dir / name,
    )
    return cache.parent
