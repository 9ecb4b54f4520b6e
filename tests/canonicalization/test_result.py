import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fmc_utils as fmc

SIDES = st.integers(48, 120)
RIGHT_ANGLES = st.sampled_from([0, 90, 180, 270])


def rotate_by(images, *angles):
    """Return the result of a search that is forced to select one of `angles` for each image."""
    remaining = list(angles)

    def search(batch, family, energy):
        return [fmc.Trace(family.grid, (family.grid != remaining.pop(0)).float(), 0) for _ in batch]

    return fmc.canonicalize(images, fmc.Rotation(), torch.mean, search, gate=False)


def get_pixel_centers(height, width):
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([x, y], -1) + 0.5


@given(SIDES, SIDES, st.integers(0, 359))
def test_invert_points_finds_the_source_of_each_pixel(height, width, angle):
    # Each pixel's color encodes its position, so the rotated image shows where it came from.
    centers = get_pixel_centers(height, width)
    image = torch.cat([centers.permute(2, 0, 1) / 128, torch.ones(1, height, width)])
    result = rotate_by(image, angle)
    points = result.invert_points(get_pixel_centers(*result.image.shape[1:]))
    is_interior = ((points > 3) & (points < torch.tensor([width, height]) - 3)).all(-1)
    expected = result.image[:2].permute(1, 2, 0) * 128
    assert is_interior.sum() > 1000
    torch.testing.assert_close(points[is_interior], expected[is_interior], atol=0.1, rtol=0)


@given(SIDES, SIDES, st.integers(0, 359), st.sampled_from([torch.bool, torch.long, torch.float32]))
def test_invert_masks_and_boxes_restore_a_rectangle(height, width, angle, dtype):
    box = torch.tensor([width // 2 - 14, height // 2 - 3, width // 2 + 6, height // 2 + 9])
    mask = torch.zeros(height, width, dtype=torch.bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    result = rotate_by(mask.float().expand(3, -1, -1), angle)
    rotated_mask = result.image[0] > 0.5
    inverted_mask = result.invert_masks(rotated_mask.to(dtype))
    assert inverted_mask.dtype == dtype
    assert ((inverted_mask > 0.5) != mask).sum() <= (0 if angle % 90 == 0 else 24)

    coordinates = rotated_mask.nonzero().flip(1)
    inverted_box = result.invert_boxes(torch.cat([coordinates.amin(0), coordinates.amax(0) + 1]))
    if angle % 90 == 0:
        assert inverted_box.tolist() == box.tolist()
    assert (inverted_box[:2] <= box[:2] + 1.5).all()
    assert (inverted_box[2:] >= box[2:] - 1.5).all()
    assert ((inverted_box - box).view(2, 2).mean(0).abs() < 1.5).all()  # the same center


@given(RIGHT_ANGLES, RIGHT_ANGLES)
def test_invert_methods_take_one_entry_per_image_of_a_batch(make_random_tensor, first, second):
    images = make_random_tensor(2, 3, 6, 10)
    result = rotate_by(images, first, second)
    assert torch.equal(torch.stack(result.invert_masks(list(result.image))), images)
    whole_frames = [[[0, 0, image.shape[2], image.shape[1]]] for image in result.image]
    assert result.invert_boxes(torch.tensor(whole_frames)).tolist() == [[[0, 0, 10, 6]]] * 2
    assert [boxes.shape for boxes in result.invert_boxes([[], []])] == [(0, 4)] * 2
    with pytest.raises(ValueError, match="one entry per image, 2, got 1"):
        result.invert_points([[1, 2]])


def test_invert_masks_composes_families(vertical_gradient_energy):
    image = torch.linspace(0, 1, 10).expand(3, 6, 10)
    families = [fmc.Contrast(), fmc.Rotation(4)]
    result = fmc.canonicalize(image, families, vertical_gradient_energy, fmc.Exhaustive())
    expected = fmc.Contrast()(image, result.params[0])
    assert result.params[1] == 90
    assert torch.equal(result.invert_masks(result.image), expected)


def test_invert_methods_name_invalid_shapes_and_missing_inverses(vertical_gradient_energy):
    image = torch.zeros(3, 4, 4)
    with pytest.raises(ValueError, match=r"boxes must have shape \[\.\.\., 4\], got \[2, 3\]"):
        rotate_by(image, 90).invert_boxes(torch.zeros(2, 3))
    flips = fmc.Family(lambda image, flip: image.flip(-2) if flip else image, [0, 1])
    with pytest.raises(ValueError, match="has no inverse: override invert_points"):
        fmc.canonicalize(image, flips, vertical_gradient_energy).invert_points([1, 2])
