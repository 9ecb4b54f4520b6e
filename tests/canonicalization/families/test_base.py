import pytest
import torch

import fmc_utils as fmc


def test_family_rejects_a_grid_that_lacks_the_identity_or_is_not_numeric():
    with pytest.raises(ValueError, match="identity"):
        fmc.Family(torch.pow, [0.5, 1, 2])
    with pytest.raises(ValueError, match="identity"):
        fmc.Family(torch.pow, [(0, 0), (0, 1)], identity=(0, 0, 0))
    with pytest.raises(ValueError, match="numbers"):
        fmc.Family(torch.pow, ["a", "b"])


def test_family_protects_its_input_and_validates_its_output(make_random_tensor):
    image = make_random_tensor(3, 4, 4)
    gain = fmc.Family(torch.Tensor.mul_, [0.5, 1, 9], identity=1)
    gain(image, 0.5)
    assert torch.equal(image, make_random_tensor(3, 4, 4))
    with pytest.raises(ValueError, match=r"family's output for 9.*range"):
        gain(image, 9)


@pytest.mark.parametrize("family", [fmc.Rotation(4), fmc.ColorCast(), fmc.Contrast()], ids=repr)
def test_canonicalize_returns_a_copy_of_an_unchanged_image(make_random_tensor, family):
    image = make_random_tensor(3, 8, 8)
    result = fmc.canonicalize(image, family, lambda x: x.mean((1, 2, 3)) * 0, fmc.Exhaustive())
    assert torch.equal(result.image, image)
    assert result.image.data_ptr() != image.data_ptr()


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (fmc.Family(torch.mul, [1, 2], identity=1), "Family(mul, grid=[1, 2], identity=1)"),
        (fmc.Family(torch.add, range(20)), "Family(add, grid=<20 candidates>, identity=0)"),
        (fmc.Rotation(), "Rotation()"),
        (fmc.Rotation(8), "Rotation(8)"),
        (fmc.ColorCast(), "ColorCast()"),
        (fmc.ColorCast(0.5, highlights=False), "ColorCast(0.5, highlights=False)"),
        (fmc.Contrast(1), "Contrast(1)"),
        (fmc.NovelViews(print), "NovelViews(print, <60 viewpoints>)"),
    ],
)
def test_family_repr_shows_its_arguments(family, expected):
    assert repr(family) == expected
