"""Write a processed group under names that replace no other photo."""

import errno
import hashlib
import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from fmc_utils.tools.fix.companions import read_patched_chunks
from fmc_utils.tools.fix.grouping import ImageGroup, SourceFile, normalize_name
from fmc_utils.tools.fix.journal import FileEntry, Origin
from fmc_utils.tools.fix.output_directory import OutputDirectory
from fmc_utils.tools.fix.processing import CompanionOutput, GroupOutput, ImageOutput
from fmc_utils.tools.fix.rows import LeftOutRow, Reason, ReportRow, format_error
from fmc_utils.tools.fix.versions import find_superseded_entries, get_output_name

DISK_FULL_ERRNOS = {errno.ENOSPC, errno.EDQUOT}


@dataclass
class RunResult:
    """The outcome of a run so far. In a dry run, what the outcome would be.

    Attributes:
        rows: The report row of each image, by its name.
        left_out: The other entries of the input that have no copy.
        companion_count: The number of companions that have a copy.
        renamed: The new name of each earlier output whose source has changed, by its old name.
        provisional_count: The number of images that lack a required second-stage prediction.
        left_out_name: The file that lists `left_out`, once it is written.
    """

    rows: dict[str, ReportRow] = field(default_factory=dict)
    left_out: list[LeftOutRow] = field(default_factory=list)
    companion_count: int = 0
    renamed: dict[str, str] = field(default_factory=dict)
    provisional_count: int = 0
    left_out_name: str = ""


class GroupWriter:
    """Writes groups, and collects the outcome in `result`.

    Args:
        directory: The destination.
        groups: All groups of the run, whose stems are not available as numbered names.
        dry_run: If true, make the same checks but write nothing.
    """

    def __init__(
        self, directory: OutputDirectory, groups: Iterable[ImageGroup], dry_run: bool
    ) -> None:
        self.result = RunResult()
        self._directory = directory
        self._journal = directory.journal
        self._reserved_stems = {normalize_name(group.stem) for group in groups}
        self._dry_run = dry_run

    def write_group(self, group: ImageGroup, output: GroupOutput) -> None:
        """Write the images of `output`, then the companions of those that were written.

        Raises:
            OSError: The disk is full. Any other failure is recorded in `result`.
        """
        self.result.rows.update({row.file: row for row in output.errors})
        self.result.left_out += output.left_out
        number = 1
        try:
            if output.images:
                number = self._prepare_version(group, output)
        except OSError as error:
            for image in output.images:
                self._record_image_failure(image.source, error)
        else:
            for image in output.images:
                try:
                    self._write_image(image, number)
                except OSError as error:
                    self._record_image_failure(image.source, error)
        for item in output.companions:
            try:
                self._write_companion(item, number)
            except OSError as error:
                message = self._format_failure(item.companion.file, error)
                self.result.left_out.append(LeftOutRow(item.origin.name, Reason.ERROR, message))

    def _prepare_version(self, group: ImageGroup, output: GroupOutput) -> int:
        """Return the number to write to, after renaming any outputs that it would replace."""
        self._directory.check_parents(group.images[0].name)
        origins = [item.origin for item in output.images]
        origins += [item.origin for item in output.companions]
        entries = self._journal.find_group_entries(group.stem)
        used_numbers = {entry.number for entry in entries}
        number = output.number
        if number is None or any(self._is_of_other_group(origin, number) for origin in origins):
            return self._allocate_number(group.stem, origins, used_numbers)
        version = [entry for entry in entries if entry.number == number]
        superseded_entries = find_superseded_entries(group, origins, version)
        if superseded_entries:
            self._rename_entries(group.stem, superseded_entries, used_numbers)
        return number

    def _is_of_other_group(self, origin: Origin, number: int) -> bool:
        """Return whether the name is taken, as by the second "a.jpg" for a source "a~2.jpg"."""
        entry = self._journal.find_current_entry(get_output_name(origin, number))
        return bool(entry and entry.origin and entry.origin.group != origin.group)

    def _allocate_number(self, stem: str, origins: Sequence[Origin], used_numbers: set[int]) -> int:
        def is_available(number: int) -> bool:
            numbered_stem = f"{stem}~{number}"
            paths = [self._directory.path / get_output_name(origin, number) for origin in origins]
            return not (
                number in used_numbers
                or normalize_name(numbered_stem) in self._reserved_stems
                or self._journal.find_group_entries(numbered_stem)
                or any(map(os.path.lexists, paths))
            )

        return next(filter(is_available, itertools.count(2)))

    def _rename_entries(
        self, stem: str, entries: Sequence[FileEntry], used_numbers: set[int]
    ) -> None:
        # An interrupted rename has journaled all of its new names. Resume with the same number.
        pending_numbers = {
            number
            for number in used_numbers
            if all(self._is_journaled(_renumber_entry(entry, number)) for entry in entries)
        }
        origins = [entry.origin for entry in entries if entry.origin]
        number = self._allocate_number(stem, origins, used_numbers - pending_numbers)
        new_entries = {entry.file: _renumber_entry(entry, number) for entry in entries}
        if not self._dry_run:
            self._directory.rename_copies(new_entries)
        self.result.renamed.update({name: entry.file for name, entry in new_entries.items()})

    def _is_journaled(self, entry: FileEntry) -> bool:
        return entry in self._journal.get_entries(entry.file)

    def _write_image(self, image: ImageOutput, number: int) -> None:
        name = get_output_name(image.origin, number)
        row = replace(image.row, output=name)
        entry = FileEntry(name, "", image.origin, number, row)
        current_entry = self._journal.find_current_entry(name)
        is_up_to_date = image.content is None or (
            current_entry is not None
            and current_entry.sha256 == hashlib.sha256(image.content).hexdigest()
        )
        self._write_file(entry, None if is_up_to_date else [image.content or b""], image.source)
        self.result.rows[row.file] = row
        if image.origin.settings is None:
            self.result.provisional_count += 1

    def _write_companion(self, item: CompanionOutput, number: int) -> None:
        source = item.companion.file
        if not any(self.result.rows[name].output for name in item.companion.image_names):
            self.result.left_out.append(
                LeftOutRow(source.name, Reason.ERROR, "Its image could not be copied.")
            )
            return
        chunks = None
        if item.patch is not None:
            chunks = read_patched_chunks(source.path, item.patch, item.origin.sha256)
        entry = FileEntry(get_output_name(item.origin, number), "", item.origin, number)
        self._write_file(entry, chunks, source)
        self.result.companion_count += 1

    def _write_file(
        self, entry: FileEntry, chunks: Iterable[bytes] | None, source: SourceFile
    ) -> None:
        """Write `chunks`, or if they are None, keep the existing copy."""
        if self._dry_run:
            if entry.file not in self.result.renamed:
                self._directory.check_writable(entry.file, entry.origin)
        elif chunks is not None:
            self._directory.write_copy(entry, chunks, source)
        else:
            current_entry = self._journal.find_current_entry(entry.file)
            if current_entry is None:
                raise OSError(f"{entry.file} in the output directory changed during the run.")
            self._directory.update_copy(replace(entry, sha256=current_entry.sha256), source)

    def _record_image_failure(self, source: SourceFile, error: OSError) -> None:
        message = self._format_failure(source, error)
        self.result.rows[source.name] = ReportRow(source.name, message=message)

    def _format_failure(self, source: SourceFile, error: OSError) -> str:
        """Return the message for a failure of one file, or raise if every write would fail."""
        if error.errno in DISK_FULL_ERRNOS:
            raise OSError(
                f"The disk of {self._directory.path} is full. Free some space, and rerun to resume."
            ) from error
        return format_error(error, source.path, source.name)


def _renumber_entry(entry: FileEntry, number: int) -> FileEntry:
    """Return the entry of a superseded output, which its source directory no longer has."""
    if entry.origin is None:
        raise ValueError(f"entry must have an origin, got the report {entry.file}.")
    name = get_output_name(entry.origin, number)
    row = replace(entry.row, output=name) if entry.row else None
    return FileEntry(name, entry.sha256, replace(entry.origin, directory=None), number, row)
