"""Render patches of text in many scripts, and of graphics, with the defects of scans."""

import gettext
import io
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from fontTools.ttLib import TTFont
from fontTools.unicodedata import script
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

PATCH_SIZE = 160
SUPERSAMPLING = 2
FONT_SUFFIXES = (".ttf", ".otf", ".ttc")
FONT_SIZE_RANGE = (7, 44)  # pixels in the final patch
MIN_SCRIPT_WORD_COUNT = 200
LATIN_FRACTION = 0.5
VERTICAL_SCRIPTS = ("Hani", "Hira", "Kana")  # which may be written in columns
EXCLUDED_FONT_NAMES = ("D050000L", "StandardSymbols")  # which map letters to symbols


class TextSource:
    """Words by script, and the fonts that can render them.

    Args:
        font_directory: Searched recursively for TrueType and OpenType fonts.
        text_directory: Searched recursively for gettext catalogs (.mo), whose translations supply
            the words.

    Raises:
        ValueError: If no font covers any of the scripts.
    """

    def __init__(self, font_directory: Path, text_directory: Path) -> None:
        words = _read_words(text_directory)
        self.words: dict[str, list[str]] = {}
        self.fonts: dict[str, list[tuple[Path, set[str]]]] = defaultdict(list)
        for path in sorted(font_directory.rglob("*")):
            if path.suffix not in FONT_SUFFIXES or path.name.startswith(EXCLUDED_FONT_NAMES):
                continue
            with TTFont(path, fontNumber=0, lazy=True) as font:
                characters = set(map(chr, font.getBestCmap() or ()))
            for name, script_words in words.items():
                sample = script_words[:: len(script_words) // 100]
                if np.mean([characters.issuperset(word) for word in sample]) > 0.6:
                    self.fonts[name].append((path, characters))
                    self.words[name] = script_words
        if "Latn" not in self.words:
            raise ValueError(
                f"{font_directory} must have a Latin font, and {text_directory} gettext catalogs"
            )

    def render_text(self, rng: np.random.Generator) -> Image.Image:
        """Return upright black text on white, at `SUPERSAMPLING` times the patch's size."""
        is_latin = rng.random() < LATIN_FRACTION
        name = "Latn" if is_latin else _choose(sorted(self.words), rng, self._get_weights())
        path, characters = _choose(self.fonts[name], rng)
        size = round(SUPERSAMPLING * np.exp(rng.uniform(*np.log(FONT_SIZE_RANGE))))
        font = ImageFont.truetype(path, size)
        is_vertical = name in VERTICAL_SCRIPTS and rng.random() < 0.2
        is_upper = rng.random() < 0.3
        is_sparse = rng.random() < 0.3
        number_fraction = _choose([0.05, 0.3, 1.0], rng, [5, 3, 1]) if "0" in characters else 0
        line_height = size * rng.uniform(1.05, 2.0)

        side = PATCH_SIZE * SUPERSAMPLING
        page = Image.new("L", (side, side), 255)
        draw = ImageDraw.Draw(page)
        position = -rng.uniform(0, line_height / 2)
        while position < side:
            word_count = rng.integers(1, 3) if is_sparse else 3 + side // (2 * size)
            words = [
                _make_number(rng) if rng.random() < number_fraction else self._get_word(name, rng)
                for _ in range(word_count)
            ]
            separator = "" if name in VERTICAL_SCRIPTS else " " * _choose([1, 4], rng, [5, 1])
            line = separator.join(words)
            line = "".join(c for c in (line.upper() if is_upper else line) if c in characters)
            start = rng.uniform(0, side / 2) if is_sparse else -rng.uniform(0, size)
            if is_vertical:
                for index, character in enumerate(line):
                    draw.text((position, start + index * size), character, 0, font)
            else:
                draw.text((start, position), line, 0, font)
            position += line_height * (rng.integers(1, 4) if is_sparse else 1)
        return page

    def _get_word(self, script_name: str, rng: np.random.Generator) -> str:
        return _choose(self.words[script_name], rng)

    def _get_weights(self) -> list[float]:
        return [len(self.words[name]) ** 0.25 for name in sorted(self.words)]


def render_graphics(rng: np.random.Generator, shape_count: int) -> Image.Image:
    """Return rules, boxes, curves and markers on white, at the size of `render_text`."""
    side = PATCH_SIZE * SUPERSAMPLING
    page = Image.new("L", (side, side), 255)
    draw = ImageDraw.Draw(page)
    for _ in range(shape_count):
        left, top = rng.uniform(-20, side, 2)
        extent = np.exp(rng.uniform(np.log(4), np.log(side), 2))
        box = (left, top, left + extent[0], top + extent[1])
        shade = int(rng.integers(0, 200))
        width = int(rng.integers(1, 5))
        fill = int(rng.integers(80, 255)) if rng.random() < 0.4 else None
        match rng.integers(5):
            case 0:
                draw.line((0, top, side, top), shade, width)
            case 1:
                draw.line((left, 0, left, side), shade, width)
            case 2:
                draw.rectangle(box, fill, shade, width)
            case 3:
                draw.ellipse(box, fill, shade, width)
            case _:
                points = np.array([left, top]) + rng.normal(0, 25, (8, 2)).cumsum(0)
                draw.line(points.ravel().tolist(), shade, width)
    return page


def degrade_page(page: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Reduce a rendered page to `PATCH_SIZE`, with the defects of a random printer and scanner."""
    if rng.random() < 0.5:  # scanned, as opposed to a screenshot
        page = page.rotate(rng.normal(0, 2.5), Image.Resampling.BILINEAR, fillcolor=255)
        page = page.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.6)))
        pixels = np.asarray(page) + rng.normal(0, rng.uniform(0, 30), (page.height, page.width))
        if rng.random() < 0.3:  # thresholded, which thins or thickens the strokes
            pixels = np.where(pixels > rng.uniform(110, 190), 255, 0)
        page = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    if rng.random() < 0.3:  # a low resolution, enlarged
        low_side = int(rng.uniform(0.6, 1) * PATCH_SIZE)
        page = page.resize((low_side, low_side), Image.Resampling.BILINEAR)
    page = page.resize((PATCH_SIZE, PATCH_SIZE), Image.Resampling.BILINEAR)
    ink = int(rng.integers(0, 150))
    paper = int(rng.integers(ink + 60, 256))
    page = page.point(lambda value: ink + value * (paper - ink) // 255)
    if rng.random() < 0.2:
        page = ImageOps.invert(page)
    if rng.random() < 0.5:
        stream = io.BytesIO()
        page.save(stream, "JPEG", quality=int(rng.integers(40, 95)))
        page = Image.open(stream).copy()
    return page


def _read_words(directory: Path) -> dict[str, list[str]]:
    """Return the words of all catalogs by ISO 15924 script code, for scripts that have enough."""
    words = defaultdict(set)
    for path in sorted(directory.rglob("*.mo")):
        with suppress(OSError, UnicodeError, IndexError, ValueError), path.open("rb") as file:
            catalog = gettext.GNUTranslations(file)._catalog  # type: ignore[attr-defined]
            for key, text in catalog.items():
                for word in text.split() if key else ():  # the empty key holds the header
                    words[script(word[len(word) // 2])].add(word[:20])
    return {
        name: sorted(script_words)
        for name, script_words in words.items()
        if len(script_words) >= MIN_SCRIPT_WORD_COUNT and name not in ("Zyyy", "Zinh", "Zzzz")
    }


def _make_number(rng: np.random.Generator) -> str:
    value = np.exp(rng.uniform(0, 9))
    layout = _choose(["{:.0f}", "{:.2f}", "{:.1f}%", "{:,.0f}", "${:.2f}", "{:05.0f}"], rng)
    return layout.format(value)


def _choose[T](
    options: Sequence[T], rng: np.random.Generator, weights: Sequence[float] | None = None
) -> T:
    probabilities = None if weights is None else np.array(weights) / sum(weights)
    return options[rng.choice(len(options), p=probabilities)]
