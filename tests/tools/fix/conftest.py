import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fmc_utils.tools.fix import report
from fmc_utils.tools.fix.prediction import Prediction, Predictor


@pytest.fixture
def predicted_paths(monkeypatch):
    """Replace the model and the contact sheet, and record the path of each prediction.

    An image requires 90°, unless its name contains "upright".
    """
    paths = []

    def predict_correction(self, path):
        paths.append(path)
        return Prediction(angle=0.0 if "upright" in path.name else 90.0)

    monkeypatch.setattr(Predictor, "predict_correction", predict_correction)
    monkeypatch.setattr(report, "render_contact_sheet", lambda rows, paths: b"contact sheet")
    return paths


@pytest.fixture
def write_image():
    """Return a function that writes a noise image, seeded by `seed` or else by its name."""

    def write(path: Path, seed: int | None = None, **options) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32(os.fsencode(path.name)) if seed is None else seed)
        Image.fromarray(rng.integers(0, 256, (24, 32, 3), dtype=np.uint8)).save(path, **options)
        return path

    return write


@pytest.fixture
def read_tree():
    """Return a function that reads each file under a directory, except in `.fmc-fix`."""

    def read(directory: Path) -> dict[str, bytes]:
        return {
            path.relative_to(directory).as_posix(): path.read_bytes()
            for path in directory.rglob("*")
            if path.is_file() and ".fmc-fix" not in path.parts
        }

    return read


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "in"
    path.mkdir()
    return path


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"
