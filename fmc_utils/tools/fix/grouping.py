"""Group the images that share a stem with their companions: sidecars and Live Photo videos."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from fmc_utils.tools.fix.permissions import Permissions

SIDECAR_SUFFIXES = {".xmp", ".aae"}
LIVE_VIDEO_SUFFIXES = {".mov", ".mp4"}
RAW_SUFFIXES = {
    ".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".gpr", ".iiq", ".kdc", ".mef",
    ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf",
    ".srw", ".x3f",
}  # fmt: skip
# Apple Photos exports the adjustments of IMG_0001.HEIC's original as IMG_O0001.AAE.
ORIGINAL_AAE_MARKER = re.compile(r"(?<=_)O(?=\d[^/]*$)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class SourceFile:
    """A regular input file.

    Attributes:
        name: The POSIX path relative to the input directory.
        path: The absolute path.
        permissions: The permissions for its copy.
    """

    name: str
    path: Path
    permissions: Permissions

    @property
    def suffix(self) -> str:
        """The last extension of the name, with its dot."""
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        """`name` without `suffix`, including its directories."""
        return self.name.removesuffix(self.suffix)


@dataclass(frozen=True, slots=True)
class Companion:
    """A sidecar or a Live Photo's video.

    Attributes:
        file: The companion itself.
        extension: The end of its name after the group's stem: ".mov" or ".jpg.xmp".
        image_names: The images that it describes.
        is_shared_with_raw: Whether it also describes a RAW file.
    """

    file: SourceFile
    extension: str
    image_names: tuple[str, ...]
    is_shared_with_raw: bool = False


@dataclass(slots=True)
class ImageGroup:
    """Files that applications associate by name, so their copies must share a stem too."""

    stem: str
    images: list[SourceFile] = field(default_factory=list)
    companions: list[Companion] = field(default_factory=list)

    @property
    def files(self) -> list[SourceFile]:
        """The images, then their companions."""
        return [*self.images, *(companion.file for companion in self.companions)]


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case or Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()


def group_files(
    images: Iterable[SourceFile], other_files: Sequence[SourceFile]
) -> tuple[list[ImageGroup], list[SourceFile]]:
    """Group `images` by stem, and attach their companions.

    Args:
        images: The image files.
        other_files: All other files.

    Returns:
        The groups, and the files of `other_files` that belong to none.
    """
    groups: dict[str, ImageGroup] = {}
    images_by_stem: dict[str, list[SourceFile]] = defaultdict(list)
    images_by_name: dict[str, list[SourceFile]] = defaultdict(list)
    for image in images:
        groups.setdefault(image.stem, ImageGroup(image.stem)).images.append(image)
        images_by_stem[normalize_name(image.stem)].append(image)
        images_by_name[normalize_name(image.name)].append(image)
    raw_stems = {
        normalize_name(file.stem) for file in other_files if file.suffix.lower() in RAW_SUFFIXES
    }

    unmatched_files = []
    for file in other_files:
        suffix = file.suffix.lower()
        key = normalize_name(file.stem)
        extension = file.suffix
        owners = []
        if suffix in SIDECAR_SUFFIXES and key in images_by_name:
            owners = _select_closest_spelling(images_by_name[key], file.stem)
            extension = PurePosixPath(file.stem).suffix + file.suffix
        elif suffix in SIDECAR_SUFFIXES | LIVE_VIDEO_SUFFIXES:
            if suffix == ".aae" and key not in images_by_stem:
                key = ORIGINAL_AAE_MARKER.sub("", key)
            owners = _select_closest_spelling(images_by_stem.get(key, []), file.stem)
        if not owners:
            unmatched_files.append(file)
            continue
        image_names = tuple(image.name for image in owners)
        is_shared_with_raw = suffix == ".xmp" and key in raw_stems
        companion = Companion(file, extension, image_names, is_shared_with_raw)
        groups[owners[0].stem].companions.append(companion)
    return list(groups.values()), unmatched_files


def _select_closest_spelling(images: list[SourceFile], stem: str) -> list[SourceFile]:
    """Return the images of one group, and prefer those whose stem or name is exactly `stem`."""
    exact_matches = [image for image in images if stem in (image.stem, image.name)]
    return exact_matches or [image for image in images if image.stem == images[0].stem]
