"""Estimate the cost of each notebook's `paper` profile from measured unit costs.

Usage: python benchmarks/paper_costs.py --data DIRECTORY

Network passes are counted in floating-point operations, on the papers' architectures without
weights. The other steps are timed on one core of this machine.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import diffusers
import numpy as np
import open_clip
import pandas as pd
import timm
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import fmc_utils as fmc
from fmc_utils.evaluation.statistics import compute_confidence_interval

ASSUMED_FLOPS_PER_SECOND = 100e12  # about a third of an A100's fp16 peak
SAMPLE_COUNT = 20
FIELD_COUNT = 3
FIELD_STEP_COUNTS = (20, 70)  # their difference excludes the set-up
# The dominant units of each notebook, and their counts.
WORKLOADS = {
    "01": {"ViT-H-14": 70_000 * 129, "Gaussian process": 70_000 * 5},
    "02": {"ViT-H-14": 50_000 * 100},
    "03": {"ViT-L-14": 510 * 50, "decoding": 510 * 50},
    "04": {"Zero123 UNet": 400 * 36 * 59 * 100},
    "05": {"ResNet-50": 1_000 * 30_000, "render": 1_000 * 30_000},
    "06": {"ResNet-50 training": 8 * 79e6, "decoding": 8 * 79e6},
    "07": {"field step": 1_000 * 10_000},
    "08": {"ViT-H-14": 20_000 * 100},
    "09": {"SAM ViT-H": 5_000 * 4, "Stable Diffusion 2 UNet": 5_000 * 4 * 25},
}


def count_flops(function: Callable[[], object]) -> int:
    """Return the floating-point operations of one call."""
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def count_network_flops() -> dict[str, int]:
    """Return the operations of one pass of each network, on one image."""
    with torch.device("meta"):
        image = torch.empty(1, 3, 224, 224)
        timestep = torch.zeros(1)
        vit_h = open_clip.CLIP(**open_clip.get_model_config("ViT-H-14")).visual
        vit_l = open_clip.CLIP(**open_clip.get_model_config("ViT-L-14")).visual
        resnet = timm.create_model("resnet50")
        zero123 = diffusers.UNet2DConditionModel(in_channels=8, cross_attention_dim=768)
        stable_diffusion = diffusers.UNet2DConditionModel(
            cross_attention_dim=1024, attention_head_dim=(5, 10, 20, 20), use_linear_projection=True
        )
        sam_config = transformers.SamVisionConfig(
            hidden_size=1280,
            num_hidden_layers=32,
            num_attention_heads=16,
            global_attn_indexes=[7, 15, 23, 31],
        )
        sam = transformers.SamVisionModel(sam_config)
        passes = {
            "ViT-H-14": lambda: vit_h(image),
            "ViT-L-14": lambda: vit_l(image),
            "ResNet-50": lambda: resnet(image),
            "ResNet-50 training": lambda: resnet(image).sum().backward(),
            "Zero123 UNet": lambda: zero123(
                torch.empty(1, 8, 32, 32), timestep, torch.empty(1, 1, 768)
            ),
            "Stable Diffusion 2 UNet": lambda: stable_diffusion(
                torch.empty(1, 4, 64, 64), timestep, torch.empty(1, 77, 1024)
            ),
            "SAM ViT-H": lambda: sam(torch.empty(1, 3, 1024, 1024)),
        }
        return {name: count_flops(function) for name, function in passes.items()}


def time_calls[Item](function: Callable[[Item], object], items: Sequence[Item]) -> np.ndarray:
    """Return the seconds of one call per item, after a warm-up."""
    function(items[0])
    seconds = []
    for item in items:
        start = time.perf_counter()
        function(item)
        seconds.append(time.perf_counter() - start)
    return np.array(seconds)


def time_host_steps(data: Path) -> dict[str, np.ndarray]:
    """Return samples of the seconds that each step outside a network takes."""
    photos = fmc.sample(fmc.imagenet_photos(data), SAMPLE_COUNT)
    meshes = [asset.load() for asset in fmc.sample(fmc.labelled_objects(data), SAMPLE_COUNT)]
    views = fmc.Ranges().sample(SAMPLE_COUNT)
    thumbnails = [photo.load(8) for photo in photos]

    def search(image: torch.Tensor) -> None:
        fmc.canonicalize(image, fmc.ColorCast(), lambda images: images.std((1, 2, 3)))

    field_seconds = []
    for mesh in meshes[:FIELD_COUNT]:
        with TemporaryDirectory() as directory:
            fmc.write_posed(mesh, directory, train=20, test=1, size=100)
            short, long = time_calls(lambda n: fmc.fit_field(directory, n), FIELD_STEP_COUNTS)
        field_seconds.append((long - short) / np.ptp(FIELD_STEP_COUNTS))
    return {
        "decoding": time_calls(lambda photo: photo.load(224), photos),
        "render": time_calls(lambda mesh: mesh.render(views), meshes) / len(views),
        "Gaussian process": time_calls(search, thumbnails),
        "field step": np.array(field_seconds),
    }


def main() -> None:
    """Print the unit costs, and each notebook's estimate."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    flops = count_network_flops()
    seconds = time_host_steps(arguments.data)
    for name, count in flops.items():
        print(f"{name}: {count / 1e9:,.0f} GFLOP")
    for name, samples in seconds.items():
        mean, low, high = (1000 * value for value in compute_confidence_interval(samples))
        print(f"{name}: {mean:.1f} ms [{low:.1f}, {high:.1f}], n = {len(samples)}")

    rows = {}
    for notebook, counts in WORKLOADS.items():
        total_flops = sum(count * flops.get(name, 0) for name, count in counts.items())
        core_seconds = sum(count * np.mean(seconds.get(name, 0)) for name, count in counts.items())
        rows[notebook] = {
            "GPU-hours": total_flops / ASSUMED_FLOPS_PER_SECOND / 3600,
            "core-hours": core_seconds / 3600,
        }
    print(pd.DataFrame(rows).T.round(1).to_string(), fmc.runtime(), sep="\n")


if __name__ == "__main__":
    main()
