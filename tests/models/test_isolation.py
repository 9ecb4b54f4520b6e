"""Loading preserves process-wide state, with several threads and after failures."""

import logging
import os
import random
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import diffusers
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
import trimesh

import fmc_utils as fmc
from fmc_utils.models.isolation import hide_transformers_progress, isolate_construction
from fmc_utils.models.loading import ModelError

WARP_SCRIPT = """
import os
from concurrent.futures import ThreadPoolExecutor
import trimesh, warp
import fmc_utils as fmc

def render(_):
    return fmc.load_object(trimesh.creation.box()).render([0, 30, 65, 3.5, 0, 0], size=8)

del os.dup2
expected = warp.config.log_level, warp.get_logger()
with ThreadPoolExecutor(4) as pool:
    list(pool.map(render, range(4)))
assert (warp.config.log_level, warp.get_logger()) == expected
"""


def snapshot_process_state():
    names = ("", "trimesh", "transformers", "diffusers", "huggingface_hub", "timm", "open_clip")
    loggers = [logging.getLogger(name) for name in names]
    return {
        "logging.disable": logging.root.manager.disable,
        "loggers": [(log.level, log.propagate, [*log.handlers], [*log.filters]) for log in loggers],
        "hub progress": huggingface_hub.utils.are_progress_bars_disabled(),
        "transformers progress": transformers.logging.is_progress_bar_enabled(),
        "transformers hook": transformers.logging._tqdm_hook,
        "diffusers progress": diffusers.utils.logging.is_progress_bar_enabled(),
        "warning filters": list(warnings.filters),
        "environment": dict(os.environ),
        "torch RNG": torch.get_rng_state().tolist(),
        "numpy RNG": np.random.get_state()[1].tolist(),
        "python RNG": random.getstate(),
        "default dtype": torch.get_default_dtype(),
        "torch.nn.init": dict(vars(torch.nn.init)),
        "torch.linspace": torch.linspace,
        "tie_weights": transformers.PreTrainedModel.tie_weights,
    }


@pytest.fixture(scope="module")
def loaders(tmp_path_factory, tiny_models, make_tiny_pipeline):
    root = tmp_path_factory.mktemp("models")
    make_tiny_pipeline(True, "epsilon").save_pretrained(root / "diffusion")
    trimesh.creation.box().export(root / "box.glb")
    return [
        partial(fmc.load_classifier, f"local-dir:{tiny_models.save_timm(root / 'timm')}"),
        partial(fmc.load_features, f"local-dir:{root / 'timm'}", 40),
        partial(fmc.load_classifier, tiny_models.save_transformers(root / "transformers")),
        partial(fmc.load_clip, f"local-dir:{tiny_models.save_clip(root / 'clip')}"),
        partial(fmc.load_sam, tiny_models.save_sam(root / "sam")),
        partial(fmc.load_diffusion, root / "diffusion"),
        partial(fmc.load_object, root / "box.glb"),
    ]


def test_concurrent_loading_preserves_process_state(loaders, tiny_models, tmp_path):
    (tiny_models.save_sam(tmp_path) / "model.safetensors").write_bytes(b"truncated")

    def load_corrupt_model():
        with pytest.raises(ModelError):
            fmc.load_sam(tmp_path)

    expected = snapshot_process_state()
    with ThreadPoolExecutor(4) as pool:
        functions = [load for load in [*loaders, load_corrupt_model] for _ in range(4)]
        list(pool.map(lambda load: load(), functions))
    assert snapshot_process_state() == expected


def test_loading_prints_nothing(loaders, capfd, caplog, monkeypatch):
    for name in ("transformers", "diffusers"):
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
    for load in loaders:
        load()
    assert capfd.readouterr() == ("", "")
    assert caplog.messages == []


def test_construction_preserves_the_random_sequence_of_other_threads():
    generator = torch.Generator()
    generator.set_state(torch.get_rng_state())
    expected = [torch.rand(3, generator=generator) for _ in range(2)]
    with ThreadPoolExecutor(1) as pool, isolate_construction():
        torch.nn.Linear(4, 4)
        torch.randn_like(torch.randn(3))
        first = pool.submit(torch.rand, 3).result()
    torch.testing.assert_close([first, torch.rand(3)], expected)


def test_progress_bars_of_other_threads_stay_visible(capfd):
    def show_bar(description):
        list(transformers.logging.tqdm(range(1), desc=description, disable=False))

    with ThreadPoolExecutor(1) as pool, hide_transformers_progress():
        show_bar("loading thread")
        pool.submit(show_bar, "other thread").result()
    stderr = capfd.readouterr().err
    assert "other thread" in stderr
    assert "loading thread" not in stderr


def test_first_render_is_quiet_and_preserves_warp_settings():
    command = [sys.executable, "-c", WARP_SCRIPT]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert process.stdout == ""
