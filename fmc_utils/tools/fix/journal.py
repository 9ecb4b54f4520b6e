"""The output directory's write-ahead log: which files `fix` wrote, and from which sources."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from fmc_utils.tools.fix.permissions import Permissions
from fmc_utils.tools.fix.rows import LeftOutRow, Reason, ReportRow
from fmc_utils.utils.files import write_atomically

STATE_DIRECTORY = ".fmc-fix"
FORMAT = "fmc-utils fix journal 2"
FORMAT_1 = "fmc-utils fix journal 1"

type JsonObject = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Origin:
    """The source of an output file.

    Attributes:
        name: The source's POSIX path relative to the input directory.
        extension: The end of `name` after the stem: ".jpg" or ".jpg.xmp".
        group: The stem of its `ImageGroup`.
        directory: The absolute directory that contained it, or None if that wasn't recorded.
        sha256: The digest of its content.
        settings: All else that determined the output, or None if a rerun must process it again.
    """

    name: str
    extension: str
    group: str
    directory: str | None
    sha256: str
    settings: str | None


@dataclass(frozen=True, slots=True)
class FileEntry:
    """A write to the output directory.

    Attributes:
        file: The POSIX path relative to the output directory.
        sha256: The digest of the content written.
        origin: The source, or None for a report.
        number: The version number in the name, which is 1 if `file` has the source's name.
        row: The report row, for an image.
    """

    file: str
    sha256: str
    origin: Origin | None = None
    number: int = 1
    row: ReportRow | None = None


@dataclass(frozen=True, slots=True)
class RunEntry:
    """What the latest run on the input `source` did not copy, and who may read that list."""

    source: str
    errors: list[ReportRow]
    left_out: list[LeftOutRow]
    permissions: Permissions


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal digest of a file, which is read in chunks."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def format_settings(rotation: str, color: bool, bake: bool, probe_digest: str | None = None) -> str:
    """Return the `Origin.settings` of an image that was processed with these options."""
    settings = f"rotation={rotation} color={color} bake={bake}"
    return f"{settings} probe={probe_digest}" if probe_digest else settings


class Journal:
    """A JSON Lines file to which each entry is appended before its file appears.

    A file belongs to `fix` only while its digest matches an entry, so a file that the user has
    created or edited is never replaced.

    Args:
        output_directory: The directory that the journal describes. It need not exist.

    Raises:
        ValueError: The journal is corrupt, or has an unknown format.
    """

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        self.path = output_directory / STATE_DIRECTORY / "journal.jsonl"
        self.temporary_directory = output_directory / STATE_DIRECTORY / "drafts"
        self.runs: dict[str, RunEntry] = {}
        self._entries_by_file: dict[str, list[FileEntry]] = defaultdict(list)
        self._files_by_group: dict[str, set[str]] = defaultdict(set)
        self._digests: dict[str, tuple[tuple[int, ...], str]] = {}
        try:
            for entry in _read_entries(self.path):
                self._index_entry(entry)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"Can't read {self.path} ({error}): choose another output directory."
            ) from None

    def get_entries(self, name: str) -> list[FileEntry]:
        """Return every entry for the output file `name`, oldest first."""
        return self._entries_by_file.get(name, [])

    def find_current_entry(self, name: str) -> FileEntry | None:
        """Return the latest entry that matches the content of the output file `name`, if any."""
        entries = self.get_entries(name)
        digest = self._compute_digest(name) if entries else None
        return next((entry for entry in reversed(entries) if entry.sha256 == digest), None)

    def find_group_entries(self, group: str) -> list[FileEntry]:
        """Return the current entries of all files that were copied from a group with this stem."""
        entries = map(self.find_current_entry, sorted(self._files_by_group.get(group, ())))
        return [
            entry for entry in entries if entry and entry.origin and entry.origin.group == group
        ]

    def list_existing_entries(self) -> Iterator[FileEntry]:
        """Yield an entry for each recorded file that exists, edited or not, in order of name."""
        for name, entries in sorted(self._entries_by_file.items()):
            if not (self.output_directory / name).is_file():
                continue
            current_entry = self.find_current_entry(name) if len(entries) > 1 else None
            yield current_entry or entries[-1]

    def append(self, entry: FileEntry | RunEntry) -> None:
        """Append `entry` durably. A failed write leaves no partial line."""
        line = _encode_line(asdict(entry))
        size = self.path.stat().st_size
        try:
            with self.path.open("ab") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            os.truncate(self.path, size)
            raise
        self._index_entry(entry)

    def compact(self) -> None:
        """Rewrite the journal in the current format, without obsolete entries or a partial line."""
        with write_atomically(self.path, self.temporary_directory) as temporary_path:
            temporary_path.touch(mode=0o600)
            with temporary_path.open("wb") as file:
                file.write(_encode_line({"format": FORMAT}))
                for name, entries in sorted(self._entries_by_file.items()):
                    current_entry = self.find_current_entry(name) if len(entries) > 1 else None
                    for entry in [current_entry] if current_entry else entries:
                        file.write(_encode_line(asdict(entry)))
                for run in self.runs.values():
                    file.write(_encode_line(asdict(run)))

    def _index_entry(self, entry: FileEntry | RunEntry) -> None:
        if isinstance(entry, RunEntry):
            self.runs[entry.source] = entry
            return
        self._entries_by_file[entry.file].append(entry)
        self._digests.pop(entry.file, None)
        if entry.origin:
            self._files_by_group[entry.origin.group].add(entry.file)

    def _compute_digest(self, name: str) -> str | None:
        """Return the digest of a readable regular file, cached until its inode changes."""
        path = self.output_directory / name
        if path.is_symlink() or not path.is_file():
            return None
        status = path.stat()
        signature = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if name not in self._digests or self._digests[name][0] != signature:
            try:
                self._digests[name] = (signature, compute_sha256(path))
            except PermissionError:
                return None
        return self._digests[name][1]


def _read_entries(path: Path) -> Iterator[FileEntry | RunEntry]:
    if not path.exists():
        return
    # Any bytes after the last newline are an append that was interrupted.
    lines = path.read_bytes().split(b"\n")[:-1]
    if not lines:
        return
    journal_format = json.loads(lines[0])["format"]
    if journal_format not in (FORMAT, FORMAT_1):
        raise ValueError(f"its format is {journal_format!r}")
    decode_entry = _decode_entry if journal_format == FORMAT else _migrate_format_1_entry
    for line in lines[1:]:
        yield decode_entry(json.loads(line))


def _decode_entry(fields: JsonObject) -> FileEntry | RunEntry:
    if "source" in fields:
        errors = [ReportRow(**row) for row in fields["errors"]]
        left_out = [
            LeftOutRow(row["file"], Reason(row["reason"]), row["message"])
            for row in fields["left_out"]
        ]
        return RunEntry(fields["source"], errors, left_out, Permissions(**fields["permissions"]))
    origin = Origin(**fields["origin"]) if fields["origin"] else None
    row = ReportRow(**fields["row"]) if fields["row"] else None
    return FileEntry(fields["file"], fields["sha256"], origin, fields["number"], row)


def _migrate_format_1_entry(fields: JsonObject) -> FileEntry:
    """Format 1 has only reports and images, under their source's name, with no directory."""
    name = fields["file"]
    if "input" not in fields:
        return FileEntry(name, fields["sha256"])
    source_sha256, *options = fields["input"]
    extension = PurePosixPath(name).suffix
    group = name.removesuffix(extension)
    origin = Origin(name, extension, group, None, source_sha256, format_settings(*options))
    row = ReportRow(name, **fields["row"], output=name)
    return FileEntry(name, fields["sha256"], origin, row=row)


def _encode_line(fields: JsonObject) -> bytes:
    return json.dumps(fields).encode() + b"\n"
