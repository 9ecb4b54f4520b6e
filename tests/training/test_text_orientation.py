import struct
from pathlib import Path

import matplotlib
import pytest
import torch

import fmc_utils as fmc
from fmc_utils.datasets.synthetic_pages import TextSource
from fmc_utils.training import text_orientation


@pytest.fixture
def source(tmp_path):
    """Return one font, and a gettext catalog with one translation of 300 words."""
    font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    (tmp_path / font.name).symlink_to(font)
    words = " ".join(f"word{chr(97 + index % 26) * 3}{index}" for index in range(300)).encode()
    header = struct.pack("<11I", 0x950412DE, 0, 1, 28, 36, 0, 0, 1, 44, len(words), 46)
    (tmp_path / "words.mo").write_bytes(header + b"k\0" + words + b"\0")
    return TextSource(tmp_path, tmp_path)


def test_resumed_training_equals_uninterrupted_training(source, tmp_path, monkeypatch):
    monkeypatch.setattr(text_orientation, "BATCH_SIZE", 8)
    monkeypatch.setattr(text_orientation, "CHECKPOINT_INTERVAL", 3)
    photos = [fmc.demo_photos()["cat"]]
    checkpoint = tmp_path / "checkpoint"
    expected = text_orientation.train_text_orientation(source, photos, 5, checkpoint)
    assert expected.features[1].num_batches_tracked == 5

    resumed = text_orientation.train_text_orientation(source, photos, 5, checkpoint)  # from step 3
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), atol=0, rtol=0)
    with pytest.raises(ValueError, match="is from a training with steps=5"):
        text_orientation.train_text_orientation(source, photos, 6, checkpoint)


def test_text_source_requires_fonts_and_words(tmp_path):
    with pytest.raises(ValueError, match="must have a Latin font"):
        TextSource(tmp_path, tmp_path)
