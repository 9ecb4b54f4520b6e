from pathlib import Path

import matplotlib
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

import fmc_utils as fmc
from fmc_utils.images.io import as_image, load_preview
from fmc_utils.models.text_orientation import load_text_orientation, select_tiles
from fmc_utils.tools.fix.pages import estimate_page_probabilities

SENTENCE = "Invoice 2041 is payable within thirty days of delivery at the address given below"
WORDS = SENTENCE.split()
SERIF_FONT = Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf")


def render_page(ink="black", paper="white", font_path=SERIF_FONT):
    page = Image.new("RGB", (850, 1100), paper)
    font = ImageFont.truetype(font_path, 18) if font_path else ImageFont.load_default(18)
    for row in range(30):
        line = " ".join(WORDS[(5 * row + index) % len(WORDS)] for index in range(13))
        ImageDraw.Draw(page).text((60, 70 + 32 * row), line, ink, font)
    return page


def predict_angles(page, directory):
    """Return the angles that `fix` applies to `page` under 0 to 3 rotations."""
    for angle in (0, 90, 180, 270):
        page.rotate(angle, expand=True).save(directory / f"{angle:03d}.jpg", quality=85)
    return fmc.fix(directory, directory / "out", dry_run=True).angle.tolist()


@pytest.mark.parametrize(("ink", "paper"), [("black", "white"), ("white", "navy")])
def test_fix_orients_pages_by_their_text(tmp_path, ink, paper):
    assert predict_angles(render_page(ink, paper), tmp_path) == [0, 270, 180, 90]


def test_fix_makes_no_wrong_rotation_in_a_font_that_it_reads_poorly(tmp_path):
    angles = predict_angles(render_page(font_path=None), tmp_path)
    for actual, expected in zip(angles, [0, 270, 180, 90], strict=True):
        assert actual in (0, expected)


def test_photos_and_blank_images_are_not_pages(tmp_path):
    Image.new("L", (600, 800), 255).save(tmp_path / "blank.png")
    for path in [tmp_path / "blank.png", *(photo.path for photo in fmc.demo_photos().values())]:
        assert estimate_page_probabilities(path, load_preview(path)) is None


def test_count_votes_commutes_with_rotation():
    network = load_text_orientation()
    page = as_image(render_page()).mean(0)
    votes = network.count_votes(page)
    torch.testing.assert_close(
        network.count_votes(page.rot90(1)), votes.roll(-1), atol=0.05, rtol=0
    )


@pytest.mark.parametrize("size", [(1, 1), (3, 5000), (4000, 3000)])
def test_select_tiles_is_bounded_for_any_size(size):
    tiles = select_tiles(torch.zeros(size))
    assert 3 <= len(tiles) <= 72
    assert tiles.shape[1:] == (1, 64, 64)
