import builtins
import errno
import io
import os
import socket
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import fmc_utils as fmc
from fmc_utils.cli import app

pytestmark = pytest.mark.usefixtures("predicted_paths")


def read_reasons(output_directory):
    table = pd.read_csv(output_directory / "left-out.csv")
    return dict(zip(table.file, table.reason, strict=True))


def deny_access(monkeypatch, owner, attribute, names):
    """Make a function fail on these file names, as permission bits don't bind the root user."""
    function = getattr(owner, attribute)

    def call(path, *arguments, **options):
        if isinstance(path, str | Path) and Path(path).name in names:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return function(path, *arguments, **options)

    monkeypatch.setattr(owner, attribute, call)


def test_every_entry_is_copied_or_listed(source, output_directory, write_image, monkeypatch):
    write_image(source / "a.jpg")
    expected = {
        "clip.MOV": "video",
        "a.CR2": "RAW file",
        "a.CR2.xmp": "sidecar without an image",
        "notes.txt": "other file",
        ".hidden.jpg": "hidden",
    }
    for name in expected:
        (source / name).write_text(name)
    os.mkfifo(source / "fifo.jpg")
    (source / "dangling.jpg").symlink_to("missing.jpg")
    (source / "cycle.jpg").symlink_to("cycle.jpg")
    monkeypatch.chdir(source)  # a socket's path has a length limit
    with socket.socket(socket.AF_UNIX) as unix_socket:
        unix_socket.bind("a.mov")
    expected |= dict.fromkeys(["fifo.jpg", "a.mov"], "special file")
    expected |= dict.fromkeys(["dangling.jpg", "cycle.jpg"], "broken link")

    result = CliRunner().invoke(app, ["fix", str(source), "--out", str(output_directory)])
    assert result.exit_code == 0
    assert all(name in result.stdout for name in [*expected, "left-out.csv"])
    assert read_reasons(output_directory) == expected
    assert pd.read_csv(output_directory / "report.csv").file.tolist() == ["a.jpg"]
    with pytest.raises(ValueError, match="regular file"):
        fmc.fix(source / "fifo.jpg", output_directory)


@pytest.mark.parametrize(("name", "exit_code"), [("lost+found", 0), ("private", 1)])
def test_unreadable_directory_is_reported(
    source, output_directory, write_image, monkeypatch, name, exit_code
):
    write_image(source / "a.jpg")
    (source / name).mkdir()
    deny_access(monkeypatch, Path, "iterdir", {name})
    result = CliRunner().invoke(app, ["fix", str(source), "--out", str(output_directory)])
    assert result.exit_code == exit_code
    assert name in result.stdout
    assert read_reasons(output_directory).keys() == {name}
    assert (output_directory / "a.jpg").exists()


def test_unreadable_files_are_reported(source, output_directory, write_image, monkeypatch):
    for stem in ("a", "b"):
        write_image(source / f"{stem}.jpg")
        (source / f"{stem}.aae").write_text(stem)
    for module in (builtins, io):
        deny_access(monkeypatch, module, "open", {"a.jpg", "b.aae"})
    report = fmc.fix(source, output_directory)
    assert report.status.tolist() == ["error", "turned"]
    assert "Permission denied" in report.message[0]
    assert read_reasons(output_directory) == {"a.aae": "error", "b.aae": "error"}


def test_links_do_not_pull_in_outside_files(source, output_directory, tmp_path, write_image):
    write_image(source / "sub/a.jpg")
    write_image(tmp_path / "outside.jpg")
    (source / "home").symlink_to("..")
    (source / "outside.jpg").symlink_to("../outside.jpg")
    (source / "sub/a.xmp").symlink_to(tmp_path / "outside.jpg")
    (source / "sub/parent").symlink_to("..")
    (source / "alias.jpg").symlink_to("sub/a.jpg")
    assert fmc.fix(source, output_directory).file.tolist() == ["alias.jpg", "sub/a.jpg"]
    assert read_reasons(output_directory) == {
        "home": "link outside the input",
        "outside.jpg": "link outside the input",
        "sub/a.xmp": "link outside the input",
        "sub/parent": "link to an input directory",
    }


def test_earlier_output_is_not_input(source, output_directory, write_image):
    write_image(source / "a.jpg")
    fmc.fix(source, source / "old/fixed")
    assert fmc.fix(source, output_directory).file.tolist() == ["a.jpg"]
    assert read_reasons(output_directory) == {"old/fixed": "earlier output"}


def test_nothing_is_written_through_a_link(source, output_directory, tmp_path, write_image):
    outside_directory = tmp_path / "outside"
    outside_directory.mkdir()
    output_directory.mkdir()
    write_image(source / "a.jpg")
    write_image(source / "sub/deeper/b.jpg")
    (output_directory / "a.jpg").symlink_to(outside_directory / "a.jpg")
    (output_directory / "sub").symlink_to(outside_directory)
    (output_directory / ".fmc-fix").symlink_to(outside_directory)
    with pytest.raises(NotADirectoryError, match="link"):
        fmc.fix(source, output_directory)
    (output_directory / ".fmc-fix").unlink()
    assert fmc.fix(source, output_directory).status.tolist() == ["error", "error"]
    assert list(outside_directory.iterdir()) == []
