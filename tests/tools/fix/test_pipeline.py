import errno
import os
import random
import signal
import struct
import subprocess
import sys
import time
import zlib
from contextlib import contextmanager

import pandas as pd
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import fmc_utils as fmc
from fmc_utils.cli import app
from fmc_utils.models.loading import ModelError
from fmc_utils.tools.fix.contact_sheet import select_rows
from fmc_utils.tools.fix.output_directory import lock_output_directory
from fmc_utils.tools.fix.prediction import Prediction, Predictor
from fmc_utils.tools.fix.rows import ReportRow


def load_demo_image(name, angle=0):
    return fmc.to_pil(fmc.demo_photos()[name].load(224)).rotate(angle)


def invoke_fix(source, output_directory, *options):
    return CliRunner().invoke(app, ["fix", str(source), "--out", str(output_directory), *options])


@pytest.fixture
def album(source):
    directory = source / "día 1"
    directory.mkdir()
    load_demo_image("palace").save(directory / "UP.JPG")
    load_demo_image("palace", 90).save(directory / "side.jpg")
    load_demo_image("uniform", 180).save(source / "=down.png")
    for name in (".DS_Store", "._UP.JPG", "notes.txt"):
        (directory / name).write_text("not an image")
    return source


def test_command_corrects_a_tree_and_reports_a_broken_file(album, output_directory, read_tree):
    (album / "cut.jpg").write_bytes((album / "día 1/UP.JPG").read_bytes()[:3000])
    inputs = read_tree(album)
    result = invoke_fix(album, output_directory)
    assert result.exit_code == 1
    assert "cut.jpg" in result.stderr
    assert "2 turned" in result.stdout
    report = pd.read_csv(output_directory / "report.csv")
    assert list(report) == [
        "file", "angle", "confidence", "status", "u", "v", "message", "likely_angle", "output"
    ]  # fmt: skip
    assert report[["file", "status"]].values.tolist() == [
        ["'=down.png", "turned"],
        ["cut.jpg", "error"],
        ["día 1/UP.JPG", "unchanged"],
        ["día 1/side.jpg", "turned"],
    ]
    assert report.angle.dropna().tolist() == [180, 0, 270]
    assert "truncated" in report.message[1]
    assert read_tree(album) == inputs
    assert not (output_directory / "cut.jpg").exists()
    assert read_tree(output_directory)["día 1/UP.JPG"] == inputs["día 1/UP.JPG"]
    expected = fmc.load_image(album / "día 1/side.jpg").rot90(3, (1, 2))
    assert torch.equal(fmc.load_image(output_directory / "día 1/side.jpg"), expected)
    with Image.open(output_directory / "report.png") as contact_sheet:
        assert contact_sheet.width > 500


def test_fix_with_color_and_bake(source, output_directory, read_tree):
    image = fmc.demo_photos()["palace"].load(224)
    fmc.to_pil(fmc.tint(image, (0.6, -0.4)).rot90(1, (1, 2))).save(source / "tinted.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    load_demo_image("palace", 90).save(source / "tagged.jpg", exif=exif)
    Image.new("RGB", (50, 50), "gray").save(source / "blank.png")
    pages = [load_demo_image("cat")]
    load_demo_image("palace", 90).save(source / "pages.tif", save_all=True, append_images=pages)
    report = fmc.fix(source, output_directory, color=True, bake=True)
    assert report.status.tolist() == ["unsure", "skipped", "baked", "recolored and turned"]
    assert report.likely_angle.notna().tolist() == [True, False, False, False]
    assert report.angle[1] == 270
    assert (fmc.load_image(output_directory / "tinted.png") - image).abs().mean() < 0.05
    with Image.open(output_directory / "tagged.jpg") as baked:
        assert baked.getexif().get(0x0112, 1) == 1
    for name in ("blank.png", "pages.tif"):
        assert read_tree(output_directory)[name] == read_tree(source)[name]


def test_dry_run_writes_nothing(album, output_directory, predicted_paths):
    result = invoke_fix(album, output_directory, "--dry-run")
    assert "side.jpg': turned, 90°" in result.stdout
    assert "notes.txt" in result.stdout
    assert not output_directory.exists()


def test_unsupported_edit_is_skipped_in_dry_and_real_runs(
    source, output_directory, predicted_paths, write_image, read_tree
):
    write_image(source / "a.webp", quality=80)
    (source / "a.xmp").write_text("sidecar")
    dry_report = fmc.fix(source, output_directory, dry_run=True)
    report = fmc.fix(source, output_directory)
    assert report.equals(dry_report)
    assert report[["status", "angle"]].values.tolist() == [["skipped", 90]]
    assert report.message[0]
    assert read_tree(source).items() <= read_tree(output_directory).items()


def test_output_may_be_inside_input_but_may_not_replace_it(album, predicted_paths):
    report = fmc.fix(album, album / "fixed")
    assert len(report) == 3
    assert fmc.fix(album, album / "fixed").equals(report)
    assert fmc.fix(album / "=down.png", album / "one").file.tolist() == ["=down.png"]
    for source in (album, album / "=down.png"):
        with pytest.raises(ValueError, match="input itself"):
            fmc.fix(source, album)
    linked_directory = album.with_name("linked")
    linked_directory.mkdir()
    (linked_directory / "día 1").symlink_to(album / "día 1")
    with pytest.raises(ValueError, match="one of the inputs"):
        fmc.fix(album, linked_directory)


def test_fix_never_replaces_a_users_file(album, output_directory, predicted_paths):
    output_directory.mkdir()
    (output_directory / "=down.png").write_text("created")
    assert fmc.fix(album, output_directory).status.tolist() == ["error", "turned", "turned"]
    (output_directory / "día 1/UP.JPG").write_text("edited")
    assert fmc.fix(album, output_directory).status.tolist() == ["error", "error", "turned"]
    assert (output_directory / "=down.png").read_text() == "created"
    assert (output_directory / "día 1/UP.JPG").read_text() == "edited"
    (output_directory / "report.csv").write_text("notes")
    with pytest.raises(FileExistsError, match=r"report\.csv"):
        fmc.fix(album, output_directory)


def test_rerun_predicts_only_missing_outputs_or_new_options(
    album, output_directory, predicted_paths, read_tree
):
    load_demo_image("cat").save(album / "report.png")
    fmc.fix(album, output_directory)
    expected = read_tree(output_directory)
    assert expected["report_.png"] == b"contact sheet"
    predicted_paths.clear()
    (output_directory / "=down.png").unlink()
    fmc.fix(album, output_directory)
    assert predicted_paths == [album / "=down.png"]
    assert read_tree(output_directory) == expected
    fmc.fix(album, output_directory, bake=True)
    assert len(predicted_paths) == 5
    assert read_tree(output_directory).keys() == expected.keys()


def kill_at_call(call_index):
    """Send SIGKILL to this process just before that many file flushes or renames."""
    call_count = 0

    def wrap(function):
        def call(*arguments):
            nonlocal call_count
            call_count += 1
            if call_count == call_index:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)

        return call

    os.fsync = wrap(os.fsync)
    os.replace = wrap(os.replace)


def run_until_killed(source, output_directory, call_index):
    """Run `fix` in a child process, and return whether it was killed."""
    process_id = os.fork()
    if process_id == 0:
        try:
            kill_at_call(call_index)
            fmc.fix(source, output_directory)
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(process_id, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fix_resumes_after_20_kills(
    source, output_directory, tmp_path, predicted_paths, write_image, read_tree
):
    for index in range(30):
        write_image(source / f"{index}.jpg")
    fmc.fix(source, tmp_path / "expected")
    expected = read_tree(tmp_path / "expected")
    rng = random.Random(0)
    for _ in range(20):
        assert run_until_killed(source, output_directory, rng.randint(1, 9))
        assert read_tree(output_directory).items() <= expected.items()
    assert 5 < len(read_tree(output_directory)) < 30
    with (output_directory / ".fmc-fix/journal.jsonl").open("ab") as file:
        file.write(b'{"file": "partial li')
    fmc.fix(source, output_directory)
    assert read_tree(output_directory) == expected


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("call_index", range(3, 13))
def test_kill_while_superseding_a_photo_loses_nothing(
    source, output_directory, predicted_paths, write_image, read_tree, call_index
):
    first_image = write_image(source / "upright.jpg", seed=1).read_bytes()
    (source / "upright.aae").write_bytes(b"first")
    fmc.fix(source, output_directory)
    second_image = write_image(source / "upright.jpg", seed=2).read_bytes()
    (source / "upright.aae").write_bytes(b"second")
    assert run_until_killed(source, output_directory, call_index)
    fmc.fix(source, output_directory)
    outputs = read_tree(output_directory)
    assert {name: outputs[name] for name in outputs if name.startswith("upright")} == {
        "upright.jpg": second_image,
        "upright.aae": b"second",
        "upright~2.jpg": first_image,
        "upright~2.aae": b"first",
    }


@contextmanager
def start_command(source, output_directory):
    command = [sys.executable, "-m", "fmc_utils", "fix", source, "--out", output_directory]
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_new_image(process, directory, timeout=600):
    initial_count = len(list(directory.glob("*.jpg")))
    deadline = time.monotonic() + timeout
    while len(list(directory.glob("*.jpg"))) == initial_count:
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_real_command_resumes_after_sigkill_and_sigterm(
    source, output_directory, tmp_path, read_tree
):
    for index in range(20):
        load_demo_image("palace", 90 * index).save(source / f"{index:02}.jpg")
    fmc.fix(source, tmp_path / "expected")
    expected = read_tree(tmp_path / "expected")

    with start_command(source, output_directory) as process:
        wait_for_new_image(process, output_directory)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert read_tree(output_directory).items() < expected.items()

    with start_command(source, output_directory) as process:
        wait_for_new_image(process, output_directory)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    report = pd.read_csv(output_directory / "report.csv")
    assert len(report) == 20
    assert 0 < (report.status == "error").sum() < 20

    fmc.fix(source, output_directory)
    assert read_tree(output_directory) == expected


@pytest.mark.parametrize("error", [ModelError("no connection"), KeyboardInterrupt()])
def test_stopped_run_writes_its_report(
    source, output_directory, predicted_paths, write_image, monkeypatch, error
):
    def predict_correction(self, path):
        if path.name == "b.jpg":
            raise error
        return Prediction(angle=90.0)

    for name in ("a.jpg", "b.jpg", "c.jpg", "d.jpg"):
        write_image(source / name)
    fmc.fix(source / "d.jpg", output_directory)
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(Predictor, "predict_correction", predict_correction)
        fmc.fix(source, output_directory)
    report = pd.read_csv(output_directory / "report.csv")
    assert report.status.tolist() == ["turned", "error", "error", "turned"]
    assert "the run stopped" in report.message[1]
    assert set(fmc.fix(source, output_directory).status) == {"turned"}


@pytest.mark.parametrize("failing_call", [4, 5], ids=["journal", "image"])
def test_full_disk_stops_the_run_with_a_report_and_no_partial_file(
    source, output_directory, predicted_paths, write_image, monkeypatch, failing_call
):
    descriptors = []

    def fsync(descriptor):
        descriptors.append(descriptor)
        if len(descriptors) == failing_call:
            raise OSError(errno.ENOSPC, "No space left on device")

    write_image(source / "a.jpg")
    write_image(source / "b.jpg")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="is full"):
        patch.setattr(os, "fsync", fsync)
        fmc.fix(source, output_directory)
    assert [path.name for path in output_directory.rglob("*.jpg")] == ["a.jpg"]
    assert pd.read_csv(output_directory / "report.csv").status.tolist() == ["turned", "error"]
    assert set(fmc.fix(source, output_directory).status) == {"turned"}


def test_two_runs_cannot_share_an_output_directory(album, output_directory, predicted_paths):
    lock = lock_output_directory(output_directory, album)
    with lock, pytest.raises(RuntimeError, match="Another"):
        fmc.fix(album, output_directory)


def test_contact_sheet_shows_modified_images_first():
    rows = [ReportRow(f"{index}.jpg", 0, 0.1, "unsure") for index in range(30)]
    rows += [
        ReportRow("skipped.webp", 90, 0.86, "skipped"),
        ReportRow("certain.jpg", 90, 0.99, "turned"),
        ReportRow("doubtful.jpg", 90, 0.9, "turned"),
        ReportRow("broken.jpg"),
    ]
    names = [row.file for row in select_rows(rows)]
    assert len(names) == 24
    assert names[:4] == ["doubtful.jpg", "certain.jpg", "skipped.webp", "0.jpg"]


@pytest.mark.parametrize(
    ("side", "message"),
    [(14_200, "truncated"), (16_000, "250 megapixels"), (60_000, "250 megapixels")],
)
def test_pixel_limit_is_above_200_megapixels_and_read_from_the_header(
    source, output_directory, side, message
):
    path = source / "huge.png"
    Image.new("L", (1, 1)).save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content[:45])
    assert message in fmc.fix(source, output_directory).message[0]
