import pytest
import torch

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
    """A directory in CO3D v2's layout, with every kind of unusable frame in one sequence."""
    sequence_directory = tmp_path / "teddy_bear/12_34_56"
    for index in range(1, 8):
        image = torch.zeros(3, 40, 60) if index == 2 else make_random_tensor(3, 40, 60)
        write_image(sequence_directory / f"images/frame{index:06d}.jpg", image)
        write_image(
            sequence_directory / f"depths/frame{index:06d}.jpg.geometric.png",
            make_random_tensor(3, 40, 60),
        )
    masks = {
        1: make_box_mask(0.9),
        2: make_box_mask(),
        3: make_box_mask(0),
        4: make_box_mask(0.2),
        6: make_box_mask(1, 2),
    }
    for index, mask in masks.items():
        write_image(sequence_directory / f"masks/frame{index:06d}.png", mask)
    (sequence_directory / "images/frame000007.jpg").write_bytes(b"truncated")
    (sequence_directory / "images/._frame000001.jpg").write_bytes(b"")
    (tmp_path / "teddy_bear/frame_annotations.jgz").write_bytes(b"")
    (tmp_path / "teddy_bear/set_lists").mkdir()
    for name in "frame10.PNG", "frame2.PNG":
        write_image(tmp_path / "vase/plain" / name, make_random_tensor(3, 40, 60))
    return tmp_path


def test_consensus_energy_ranks_a_confidently_misclassified_frame_last():
    cosines = torch.tensor([[0.25, 0.24], [0.2, 0.3], [0.33, 0.22], [0.28, 0.22]])
    assert fmc.compute_consensus_energy(cosines).argsort().tolist() == [2, 3, 0, 1]
    # Many uncertain frames don't outweigh a few confident ones.
    mostly_uncertain = torch.tensor([[0.2, 0.23]] * 6 + [[0.3, 0.2]] * 2)
    assert fmc.compute_consensus_energy(mostly_uncertain).argmin() == 6


def test_rank_frames_selects_the_best_frame_of_a_directory(tmp_path, demo_images, clip):
    cat, coffee = demo_images[:2]
    for name, image in {"a": coffee, "b": cat, "c": cat.flip(1), "d": 0 * cat}.items():
        write_image(tmp_path / f"{name}.png", image)
    ranking = fmc.rank_frames(tmp_path, ["cat", "coffee", "dog"], clip)
    assert ranking.best in ("b.png", "c.png")
    assert ranking.names[-1] == "a.png"
    assert ranking.skipped == {"d.png": "blank"}
    assert fmc.rank_frames([cat, 0 * cat], energy=lambda x: x.mean((1, 2, 3))).names == [1, 0]


def test_rank_frames_rejects_several_sequences_and_no_usable_frame(co3d_directory):
    with pytest.raises(ValueError, match="2 sequences"):
        fmc.rank_frames(co3d_directory)
    write_image(co3d_directory / "dark/only.png", make_box_mask(0))
    with pytest.raises(ValueError, match=r"no usable frame.*blank"):
        fmc.rank_frames(co3d_directory / "dark")
