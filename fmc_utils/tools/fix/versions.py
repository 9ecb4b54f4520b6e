"""Number the groups that have the same name, so that no photo replaces a different one.

A source that has changed can't be told from a different photo at the same path, such as on a
reformatted memory card. So an output is replaced only by another output of the same source content.
"""

from collections import defaultdict
from collections.abc import Sequence

from fmc_utils.tools.fix.grouping import ImageGroup, normalize_name
from fmc_utils.tools.fix.journal import FileEntry, Origin


def get_output_name(origin: Origin, number: int) -> str:
    """Return the name of a source's copy: "a.jpg.xmp" for number 1, and "a~2.jpg.xmp" for 2."""
    if number == 1:
        return origin.name
    return f"{origin.name.removesuffix(origin.extension)}~{number}{origin.extension}"


def select_number(
    group: ImageGroup, origins: Sequence[Origin], entries: Sequence[FileEntry]
) -> int | None:
    """Select the version that `group` is written to.

    Args:
        group: The source files.
        origins: The origins of its readable files.
        entries: The current outputs of all groups with the same stem.

    Returns:
        The number of the version that has one of these images, else of one from the same
        directory, else 1 if there is no conflict with it. None if a new number is required.
    """
    versions: dict[int, list[FileEntry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.number):
        versions[entry.number].append(entry)
    for number, version in versions.items():
        if _has_same_image(origins, version):
            return number
    directory = str(group.images[0].path.parent)
    for number, version in versions.items():
        if any(entry.origin and entry.origin.directory == directory for entry in version):
            return number
    return None if _has_conflict(group, versions[1]) else 1


def find_superseded_entries(
    group: ImageGroup, origins: Sequence[Origin], version: Sequence[FileEntry]
) -> list[FileEntry]:
    """Return the outputs in `version` that must be renamed before `origins` are written to it.

    If the images have changed, their companions are renamed with them.
    """
    if not _has_same_image(origins, version) and _has_conflict(group, version):
        return list(version)
    digests = {origin.name: origin.sha256 for origin in origins}
    return [
        entry
        for entry in version
        if entry.origin
        and entry.origin.name in digests
        and entry.origin.sha256 != digests[entry.origin.name]
    ]


def _has_same_image(origins: Sequence[Origin], version: Sequence[FileEntry]) -> bool:
    sources = {(origin.name, origin.sha256) for origin in origins}
    return any(
        entry.row and entry.origin and (entry.origin.name, entry.origin.sha256) in sources
        for entry in version
    )


def _has_conflict(group: ImageGroup, version: Sequence[FileEntry]) -> bool:
    """Return whether a name is in both, or a companion would be paired with an unrelated image."""
    if not version:
        return False
    if group.companions or any(entry.row is None for entry in version):
        return True
    names = {normalize_name(image.name) for image in group.images}
    return any(entry.origin and normalize_name(entry.origin.name) in names for entry in version)
