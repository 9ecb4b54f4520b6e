import os
import sys

import pytest
import torch

import fmc_utils as fmc


def compute_rows(item):
    print("computed", getattr(item, "name", item))
    if item == 2 and os.getenv("FAIL"):
        raise OSError("simulated failure")
    return [{"k": k, "value": torch.tensor(1 / 3)} for k in range(2)]


def test_map_items_resumes_after_a_failure(tmp_path, monkeypatch, capsys):
    expected = fmc.map_items(compute_rows, range(4), tmp_path / "a")
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(OSError, match="The item was 2"):
        fmc.map_items(compute_rows, range(4), tmp_path / "b")
    monkeypatch.delenv("FAIL")
    capsys.readouterr()
    assert fmc.map_items(compute_rows, range(4), tmp_path / "b").equals(expected)
    assert capsys.readouterr().out == "computed 2\ncomputed 3\n"
    subset = fmc.map_items(compute_rows, [3, 0], tmp_path / "b")
    assert subset["item"].tolist() == ["3", "3", "0", "0"]
    assert capsys.readouterr().out == ""


def test_map_items_recomputes_after_a_change_of_file_label_or_precision(
    tmp_path, monkeypatch, capsys
):
    def is_recomputed(content, label, precision):
        (tmp_path / "a.jpg").write_text(content)
        monkeypatch.setenv("FMC_PRECISION", precision)
        fmc.map_items(compute_rows, [fmc.Photo("a", tmp_path / "a.jpg", label)], tmp_path / "cache")
        return bool(capsys.readouterr().out)

    assert is_recomputed("x", 1, "fp32")
    assert not is_recomputed("x", 1, "fp32")
    assert is_recomputed("y", 1, "fp32")
    assert is_recomputed("x", 2, "fp32")
    assert is_recomputed("x", 1, "bf16")


def test_map_items_rejects_an_item_without_rows(tmp_path):
    with pytest.raises(ValueError, match="no result for 1"):
        fmc.map_items(lambda item: [{"x": 0}] * (1 - item), [0, 1], tmp_path)


def test_keep_calls_the_function_once_per_item(tmp_path, capsys):
    def train(size):
        print("training", size)
        return {"weights": torch.arange(size)}

    run = fmc.Run("trial", out=tmp_path)
    assert [run.keep(train, size)["weights"].sum() for size in (3, 4, 3)] == [3, 6, 3]
    assert capsys.readouterr().out == "training 3\ntraining 4\n"


def compute_batch_rows(items):
    print("batch", len(items))
    return [compute_rows(item) for item in items]


def test_map_in_batches_resumes_per_item_and_fills_batches(tmp_path, monkeypatch, capsys):
    expected = fmc.map_items(compute_rows, range(6), tmp_path / "expected")
    run = fmc.Run("trial", out=tmp_path)
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(OSError, match="The batch was 2, 3"):
        run.map(compute_batch_rows, [1, 4, 2, 3], batch_size=2)
    monkeypatch.delenv("FAIL")
    capsys.readouterr()
    assert run.map(compute_batch_rows, range(6), batch_size=3).equals(expected)
    assert capsys.readouterr().out.splitlines() == [
        *("batch 3", "computed 0", "computed 2", "computed 3"),
        *("batch 1", "computed 5"),
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="needs posix_fadvise")
def test_map_items_in_batches_reads_ahead_and_tracks_files(tmp_path, monkeypatch):
    def read_files(photos):
        return [{"text": photo.path.read_text()} for photo in photos]

    photos = [fmc.Photo(name, tmp_path / f"{name}.jpg") for name in "abc"]
    for photo in photos:
        photo.path.write_text(photo.name)
    advised_inodes = []
    monkeypatch.setattr(
        os, "posix_fadvise", lambda file, *_: advised_inodes.append(os.fstat(file).st_ino)
    )
    fmc.map_items(read_files, photos, tmp_path / "cache", batch_size=2)
    assert advised_inodes == [photos[2].path.stat().st_ino]
    photos[1].path.write_text("changed")
    table = fmc.map_items(read_files, photos, tmp_path / "cache", batch_size=2)
    assert table["text"].tolist() == ["a", "changed", "c"]


def test_map_items_rejects_invalid_batch_size_or_result_count(tmp_path):
    with pytest.raises(ValueError, match="batch_size must be an integer from 1 to 65536"):
        fmc.map_items(compute_batch_rows, [0], tmp_path, batch_size=0)
    with pytest.raises(ValueError, match="each of its 2 items, got 1"):
        fmc.map_items(lambda items: [{"x": 0}], [0, 1], tmp_path, batch_size=2)
