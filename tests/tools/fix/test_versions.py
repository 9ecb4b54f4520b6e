import shutil

import pandas as pd
import pytest

import fmc_utils as fmc

pytestmark = pytest.mark.usefixtures("predicted_paths")


@pytest.fixture
def read_copies(output_directory, read_tree):
    def read():
        files = read_tree(output_directory)
        return {name: files[name] for name in files if not name.startswith(("report", "left-out"))}

    return read


def test_same_name_from_two_sources_keeps_both(
    tmp_path, output_directory, write_image, read_copies, predicted_paths
):
    first = write_image(tmp_path / "card1/upright.jpg", seed=1)
    second = write_image(tmp_path / "card2/upright.jpg", seed=2)
    (tmp_path / "card1/broken.jpg").write_text("not an image")
    (tmp_path / "card1/clip.avi").write_text("video")
    fmc.fix(first.parent, output_directory)
    dry_report = fmc.fix(second.parent, output_directory, dry_run=True)
    report = fmc.fix(second.parent, output_directory)
    assert report.equals(dry_report)
    assert report.output.tolist() == ["upright~2.jpg"]
    table = pd.read_csv(output_directory / "report.csv", keep_default_na=False)
    assert sorted(table.output) == ["", "upright.jpg", "upright~2.jpg"]
    assert pd.read_csv(output_directory / "left-out.csv").file.tolist() == ["clip.avi"]

    predicted_paths.clear()
    for path in (first, second):
        fmc.fix(path.parent, output_directory)
    assert predicted_paths == []
    fmc.fix(second.parent, output_directory, rotation=8)
    assert read_copies() == {
        "upright.jpg": first.read_bytes(),
        "upright~2.jpg": second.read_bytes(),
    }


@pytest.mark.parametrize("options", [{}, {"rotation": "off"}])
def test_changed_source_is_redone_and_its_earlier_copies_are_kept(
    source, output_directory, write_image, read_copies, options
):
    contents = [write_image(source / "upright.jpg", seed=0).read_bytes()]
    (source / "upright.mov").write_bytes(b"first video")
    fmc.fix(source, output_directory)
    (source / "upright.mov").unlink()
    for seed in (1, 2):
        contents.append(write_image(source / "upright.jpg", seed=seed).read_bytes())
        dry_report = fmc.fix(source, output_directory, dry_run=True, **options)
        assert fmc.fix(source, output_directory, **options).equals(dry_report)
    assert read_copies() == {
        "upright~2.jpg": contents[0],
        "upright~2.mov": b"first video",
        "upright~3.jpg": contents[1],
        "upright.jpg": contents[2],
    }
    assert len(pd.read_csv(output_directory / "report.csv")) == 3


def test_changed_sidecar_keeps_its_earlier_copy(source, output_directory, write_image, read_copies):
    content = write_image(source / "upright.jpg").read_bytes()
    for sidecar in (b"first", b"second"):
        (source / "upright.xmp").write_bytes(sidecar)
        fmc.fix(source, output_directory)
    assert read_copies() == {
        "upright.jpg": content,
        "upright.xmp": b"second",
        "upright~2.xmp": b"first",
    }


def test_companions_are_never_paired_with_another_sources_image(
    tmp_path, output_directory, write_image, read_copies
):
    write_image(tmp_path / "card1/upright_1.png")
    write_image(tmp_path / "card2/upright_1.jpg")
    for name in ("upright_1.jpg.xmp", "upright_O1.AAE", "upright_1.MOV"):
        (tmp_path / "card2" / name).write_text(name)
    for card in ("card1", "card2"):
        fmc.fix(tmp_path / card, output_directory)
    assert read_copies().keys() == {
        "upright_1.png",
        "upright_1~2.jpg",
        "upright_1~2.jpg.xmp",
        "upright_O1~2.AAE",
        "upright_1~2.MOV",
    }


@pytest.mark.parametrize(
    "names",
    [
        ("upright.jpg", "upright.JPG"),
        ("upright-a.jpg", "upright-A.jpg"),
        ("upright-\u00e9.jpg", "upright-e\u0301.jpg"),
        ("upright.jpg", "upright.jpg", "upright~2.jpg"),
        ("upright~2.jpg", "upright.jpg", "upright.jpg"),
    ],
)
def test_similar_names_are_all_kept_or_refused(
    tmp_path, output_directory, write_image, read_copies, names
):
    copied_contents = []
    for seed, name in enumerate(names):
        path = write_image(tmp_path / f"card{seed}" / name, seed=seed)
        row = fmc.fix(path.parent, output_directory).iloc[0]
        if row.status == "error":  # the file system doesn't distinguish the names
            assert f"{name} already exists" in row.message
        else:
            copied_contents.append(path.read_bytes())
    assert sorted(read_copies().values()) == sorted(copied_contents)


def test_moved_source_resumes(source, output_directory, write_image, read_copies, predicted_paths):
    write_image(source / "a.jpg")
    fmc.fix(source, output_directory)
    fmc.fix(shutil.move(source, source.with_name("moved")), output_directory)
    assert len(predicted_paths) == 1
    assert read_copies().keys() == {"a.jpg"}


def test_contact_sheet_never_replaces_an_earlier_sources_image(
    tmp_path, output_directory, write_image
):
    write_image(tmp_path / "card1/report.png")
    write_image(tmp_path / "card2/a.jpg")
    fmc.fix(tmp_path / "card1", output_directory)
    expected = (output_directory / "report.png").read_bytes()
    fmc.fix(tmp_path / "card2", output_directory)
    assert (output_directory / "report.png").read_bytes() == expected


@pytest.mark.parametrize("is_new_card", [False, True])
def test_rows_of_removed_files_are_kept_with_their_cards_copies(
    source, output_directory, write_image, is_new_card
):
    write_image(source / "a.jpg", seed=1)
    for name in ("broken.jpg", "clip.avi"):
        (source / name).write_text(name)
    fmc.fix(source, output_directory)
    for name in ("broken.jpg", "clip.avi"):
        (source / name).unlink()
    write_image(source / "a.jpg", seed=2 if is_new_card else 1)
    for _ in range(2):
        assert fmc.fix(source, output_directory).file.tolist() == ["a.jpg"]
        names = pd.read_csv(output_directory / "report.csv").file.tolist()
        names += pd.read_csv(output_directory / "left-out.csv").file.tolist()
        assert names == (["a.jpg", "a.jpg", "broken.jpg", "clip.avi"] if is_new_card else ["a.jpg"])
