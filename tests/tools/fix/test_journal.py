import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import fmc_utils as fmc


@pytest.fixture
def journal_path(source, output_directory, predicted_paths):
    """The journal of an output directory that was written in format 1."""
    Image.new("1", (1, 1)).save(source / "a.ppm")
    shutil.copytree(source, output_directory)
    path = output_directory / ".fmc-fix/journal.jsonl"
    path.parent.mkdir()
    shutil.copy(Path(__file__).with_name("journal_format_1.jsonl"), path)
    return path


def test_format_1_is_resumed_and_migrated(source, output_directory, journal_path, predicted_paths):
    assert fmc.fix(source, output_directory).confidence.tolist() == [0.123]
    header = journal_path.read_text().splitlines()[0]
    assert json.loads(header) == {"format": "fmc-utils fix journal 2"}
    assert journal_path.stat().st_mode & 0o777 == 0o600
    (source / "a.xmp").write_text("sidecar")
    assert fmc.fix(source, output_directory).confidence.tolist() == [0.123]
    assert (output_directory / "a.xmp").read_text() == "sidecar"
    assert predicted_paths == []


def test_format_1_output_survives_a_different_source(
    source, output_directory, journal_path, write_image
):
    expected = (source / "a.ppm").read_bytes()
    write_image(source / "a.ppm")
    assert fmc.fix(source, output_directory).output.tolist() == ["a~2.ppm"]
    assert (output_directory / "a.ppm").read_bytes() == expected


def test_unknown_format_is_refused(source, output_directory, journal_path):
    journal_path.write_text('{"format": "fmc-utils fix journal 3"}\n')
    with pytest.raises(ValueError, match="journal 3"):
        fmc.fix(source, output_directory)
