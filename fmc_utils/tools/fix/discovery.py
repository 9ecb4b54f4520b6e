"""List the input: the images to process, their companions, and every entry that is left out."""

import mimetypes
from dataclasses import dataclass, field
from pathlib import Path

from fmc_utils.datasets.images import SYSTEM_DIRECTORY_NAMES, has_image_extension
from fmc_utils.tools.fix.grouping import (
    RAW_SUFFIXES,
    SIDECAR_SUFFIXES,
    ImageGroup,
    SourceFile,
    group_files,
)
from fmc_utils.tools.fix.journal import STATE_DIRECTORY
from fmc_utils.tools.fix.permissions import (
    PUBLIC,
    Permissions,
    read_effective_permissions,
    read_permissions,
)
from fmc_utils.tools.fix.rows import LeftOutRow, Reason, format_error

CAMCORDER_SUFFIXES = {".mts", ".m2ts", ".m4v", ".mkv", ".lrv"}  # not in every MIME table


@dataclass
class Inventory:
    """The contents of the input.

    Attributes:
        source: The resolved input directory, or the input file in its resolved directory.
        groups: The images and their companions.
        left_out: The entries that are not copied.
        report_permissions: Permissions that admit only users who can read all of the above.
    """

    source: Path
    groups: list[ImageGroup] = field(default_factory=list)
    left_out: list[LeftOutRow] = field(default_factory=list)
    report_permissions: Permissions = PUBLIC

    @property
    def images(self) -> list[SourceFile]:
        """The images of all groups, in order."""
        return [image for group in self.groups for image in group.images]


def discover_inputs(source: Path, output_directory: Path) -> Inventory:
    """List `source` without opening any file, and without following a link out of it.

    Args:
        source: An image, or a directory of images.
        output_directory: The destination, which is excluded if it is inside `source`.

    Returns:
        The inventory, with at least one image.

    Raises:
        FileNotFoundError: `source` doesn't exist, or contains no images.
        NotADirectoryError: `output_directory` is a file.
        ValueError: `source` is a special file, or an output path is the path of an input.
    """
    if not source.exists():
        raise FileNotFoundError(f"The input {source} doesn't exist.")
    if not source.is_dir() and not source.is_file():
        raise ValueError(f"The input must be a regular file or a directory, got {source}.")
    if output_directory.exists():
        if not output_directory.is_dir():
            raise NotADirectoryError(f"out must be a directory, got the file {output_directory}.")
        if output_directory.samefile(source if source.is_dir() else source.parent):
            raise ValueError(
                f"{output_directory} contains the input itself: choose another output directory, "
                "or a subdirectory."
            )

    if source.is_dir():
        inventory = _discover_directory(source.resolve(), output_directory.resolve())
    else:
        inventory = _discover_file(source.parent.resolve() / source.name)
    files = [file for group in inventory.groups for file in group.files]
    input_paths = {file.path.resolve() for file in files}
    for file in files:
        output_path = output_directory / file.name
        if output_path.resolve() in input_paths:
            raise ValueError(
                f"{output_path} is one of the inputs: choose another output directory."
            )
        inventory.report_permissions = inventory.report_permissions.restrict_to(file.permissions)
    return inventory


def _discover_file(path: Path) -> Inventory:
    image = SourceFile(path.name, path, read_permissions(path))
    siblings = [
        SourceFile(sibling.name, sibling, read_permissions(sibling))
        for sibling in sorted(path.parent.glob("*"))
        if sibling != path and sibling.is_file() and not sibling.is_symlink()
    ]
    groups, _ = group_files([image], siblings)
    return Inventory(path, groups)


def _discover_directory(root: Path, output_directory: Path) -> Inventory:
    inventory = Inventory(root)
    images: list[SourceFile] = []
    other_files: list[SourceFile] = []
    pending_directories = [root]
    while pending_directories:
        directory = pending_directories.pop()
        try:
            paths = list(directory.iterdir())
            permissions = read_permissions(directory)
        except OSError as error:
            if directory == root:
                raise
            inventory.left_out.append(_describe_failure(directory, root, error))
            continue
        inventory.report_permissions = inventory.report_permissions.restrict_to(permissions)
        for path in paths:
            if path == output_directory:
                continue
            name = path.relative_to(root).as_posix()
            try:
                reason = _get_exclusion_reason(path, root)
                if reason:
                    inventory.left_out.append(LeftOutRow(name, reason))
                elif path.is_dir():
                    pending_directories.append(path)
                else:
                    files = images if has_image_extension(path) else other_files
                    files.append(SourceFile(name, path, _read_file_permissions(path, root)))
            except OSError as error:
                inventory.left_out.append(_describe_failure(path, root, error))

    images.sort(key=lambda file: file.name)
    other_files.sort(key=lambda file: file.name)
    inventory.groups, unmatched_files = group_files(images, other_files)
    inventory.left_out += [LeftOutRow(file.name, _classify_file(file)) for file in unmatched_files]
    if not images:
        reasons = ", ".join(sorted({row.reason for row in inventory.left_out}))
        details = f" Its entries are left out as: {reasons}." if reasons else ""
        raise FileNotFoundError(f"The directory {root} contains no images.{details}")
    return inventory


def _get_exclusion_reason(path: Path, root: Path) -> Reason | None:
    """Return why `path` is not read, or None for a directory or a regular file to read."""
    if path.name.startswith("."):
        return Reason.HIDDEN
    if path.name in SYSTEM_DIRECTORY_NAMES:
        return Reason.SYSTEM_DIRECTORY
    path.lstat()  # raises in a directory without search permission, which `is_dir` would hide
    if path.is_symlink():
        if not path.exists():
            return Reason.BROKEN_LINK
        target = path.resolve()
        if not target.is_relative_to(root):
            return Reason.EXTERNAL_LINK
        if target.is_dir():
            return Reason.DIRECTORY_LINK
        parents = target.relative_to(root).parents[:-1]
        if any(_is_output_directory(root / parent) for parent in parents):
            return Reason.EARLIER_OUTPUT
    if path.is_dir():
        return Reason.EARLIER_OUTPUT if _is_output_directory(path) else None
    return None if path.is_file() else Reason.SPECIAL_FILE


def _is_output_directory(directory: Path) -> bool:
    return (directory / STATE_DIRECTORY).is_dir()


def _read_file_permissions(path: Path, root: Path) -> Permissions:
    if path.is_symlink():  # its copy is outside the directories that protect its target
        return read_effective_permissions(path.resolve(), root)
    return read_permissions(path)


def _describe_failure(path: Path, root: Path, error: OSError) -> LeftOutRow:
    name = path.relative_to(root).as_posix()
    reason = Reason.SYSTEM_DIRECTORY if path.name == "lost+found" else Reason.ERROR
    return LeftOutRow(name, reason, format_error(error, path, name))


def _classify_file(file: SourceFile) -> Reason:
    suffix = file.suffix.lower()
    if suffix in RAW_SUFFIXES:
        return Reason.RAW
    if suffix in SIDECAR_SUFFIXES:
        return Reason.SIDECAR
    media_type = mimetypes.guess_file_type(file.path)[0] or ""
    if suffix in CAMCORDER_SUFFIXES or media_type.startswith("video/"):
        return Reason.VIDEO
    return Reason.OTHER_FILE
