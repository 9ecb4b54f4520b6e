import pytest
import torch
from PIL import Image

import fmc_utils as fmc


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    fmc.to_pil(image.expand(3, -1, -1)).save(path)


def make_box_mask(value=1.0, scale=1):
    mask = torch.zeros(1, 40 * scale, 60 * scale)
    mask[:, 10 * scale : 20 * scale, 20 * scale : 40 * scale] = value
    return mask


@pytest.fixture
def co3d_directory(tmp_path, make_random_tensor):
    """The CO3D v2 layout, with every kind of irregular frame in one sequence."""
    sequence = tmp_path / "teddy_bear/12_34_56"
    for index in range(1, 8):
        image = make_random_tensor(3, 40, 60)
        if index == 2:
            image = torch.zeros_like(image)
        write_image(sequence / f"images/frame{index:06d}.jpg", image)
        write_image(
            sequence / f"depths/frame{index:06d}.jpg.geometric.png", make_random_tensor(3, 40, 60)
        )
    for index, mask in {
        1: make_box_mask(0.9),
        2: make_box_mask(),
        3: make_box_mask(0),
        4: make_box_mask(0.2),
        6: make_box_mask(1, 2),
    }.items():
        write_image(sequence / f"masks/frame{index:06d}.png", mask)
    (sequence / "images/frame000007.jpg").write_bytes(b"cut short")
    (sequence / "images/._frame000001.jpg").write_bytes(b"")
    (tmp_path / "teddy_bear/frame_annotations.jgz").write_bytes(b"")
    (tmp_path / "teddy_bear/set_lists").mkdir()
    for name in "frame10.PNG", "frame2.PNG":
        write_image(tmp_path / "vase/plain" / name, make_random_tensor(3, 40, 60))
    return tmp_path


def test_find_videos_reads_both_layouts_in_natural_order(co3d_directory):
    sequence, plain = fmc.find_videos(co3d_directory)
    assert (sequence.name, sequence.category, len(sequence.files)) == (
        "teddy_bear/12_34_56",
        "teddy bear",
        7,
    )
    assert plain.load().names == ["frame2.PNG", "frame10.PNG"]
    assert fmc.find_videos(co3d_directory / "teddy_bear/12_34_56")[0].files == sequence.files


def test_video_load_reports_skipped_and_unmasked_frames(co3d_directory):
    frames = fmc.find_videos(co3d_directory)[0].load()
    assert [name[10] for name in frames.names] == ["1", "5", "6"] and frames.unmasked == 1
    assert list(frames.skipped.values()) == ["blank", "empty mask", "empty mask", "unreadable"]
    assert {image.shape for image in frames.images} == {(3, 256, 256)}
    for image in frames.images[::2]:  # the mask that is twice as large selects the same box
        assert (image.amin(0) < 1).nonzero().amin(0).tolist() == [78, 28]


def test_video_load_spaces_frames_evenly(co3d_directory):
    frames = fmc.find_videos(co3d_directory)[0].load(3)
    assert [*frames.names, *frames.skipped] == [f"frame00000{i}.jpg" for i in (1, 4, 7)]


def test_video_load_accepts_alpha_mask_and_rejects_other_aspect_ratio(co3d_directory):
    path = co3d_directory / "teddy_bear/12_34_56/masks/frame000006.png"
    video = fmc.find_videos(co3d_directory)[0]
    expected = video.load().images[2]
    alpha_mask = Image.new("RGBA", (60, 40), "white")
    alpha_mask.putalpha(fmc.to_pil(make_box_mask().expand(3, -1, -1)).convert("L"))
    alpha_mask.save(path)
    assert torch.equal(video.load().images[2], expected)
    write_image(path, make_box_mask().mT)
    with pytest.raises(ValueError, match=r"frame000006\.jpg is"):
        video.load()
