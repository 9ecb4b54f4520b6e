"""The only code that changes the output directory. Every write is atomic and journaled."""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout

from fmc_utils.tools.fix.grouping import SourceFile
from fmc_utils.tools.fix.journal import STATE_DIRECTORY, FileEntry, Journal, Origin
from fmc_utils.tools.fix.permissions import (
    Permissions,
    apply_permissions,
    create_directory,
    ignore_unsupported,
    read_permissions,
)
from fmc_utils.utils.files import write_atomically


class OutputDirectory:
    """Writes files, and refuses any write that would lose data or leave the directory.

    The constructor only reads. Writes require `lock_output_directory`.

    Args:
        path: The directory, which need not exist.
        source: The input file or directory. Copies of its directories get their permissions.
    """

    def __init__(self, path: Path, source: Path) -> None:
        self.path = path
        self._source_directory = source if source.is_dir() else None
        self.journal = Journal(path)

    def check_writable(self, name: str, origin: Origin | None = None) -> None:
        """Check that the file `name` may be created or replaced.

        Args:
            name: The POSIX path relative to this directory.
            origin: The source of the new content, or None for a report.

        Raises:
            FileExistsError: The file is the user's, or is the copy of different source content.
            NotADirectoryError: One of its parent directories is a link or a file.
        """
        self.check_parents(name)
        if not os.path.lexists(self.path / name):
            return
        entry = self.journal.find_current_entry(name)
        if entry is None:
            raise FileExistsError(
                f"{name} already exists in the output directory, and fmc fix didn't write it under "
                "that name or it was edited since: move it, or choose another output directory."
            )
        if entry.origin and (origin is None or origin.sha256 != entry.origin.sha256):
            raise FileExistsError(
                f"{name} in the output directory is the copy of a different file: "
                "move it, or choose another output directory."
            )

    def check_parents(self, name: str) -> None:
        """Raise NotADirectoryError if a parent directory of `name` is a link or a file."""
        for parent in PurePosixPath(name).parents[:-1]:
            directory = self.path / parent
            if directory.is_symlink() or (directory.exists() and not directory.is_dir()):
                raise NotADirectoryError(
                    f"{name} can't be written, because {parent} in the output directory "
                    "is a link or a file."
                )

    def write_copy(self, entry: FileEntry, chunks: Iterable[bytes], source: SourceFile) -> None:
        """Write `chunks` to `entry.file`, with the times and the permissions of `source`.

        The entry is journaled with the digest of `chunks` as its `sha256`.
        """
        self.check_writable(entry.file, entry.origin)
        if self._source_directory:
            for parent in reversed(PurePosixPath(entry.file).parents[:-1]):
                permissions = read_permissions(self._source_directory / parent)
                create_directory(self.path / parent, permissions)
        self._write(entry, chunks, self._get_copy_permissions(source), source.path.stat())

    def update_copy(self, entry: FileEntry, source: SourceFile) -> None:
        """Journal `entry` for an up-to-date copy, and remove access that `source` doesn't grant."""
        if entry != self.journal.find_current_entry(entry.file):
            self.journal.append(entry)
        path = self.path / entry.file
        current = Permissions(stat.S_IMODE(path.stat().st_mode), path.stat().st_gid)
        limit = self._get_copy_permissions(source)
        if current.exceeds(limit):
            apply_permissions(path, current.restrict_to(limit))

    def write_report(self, name: str, content: bytes, permissions: Permissions) -> None:
        """Write a file that a later run may replace."""
        self._write(FileEntry(name, sha256=""), [content], permissions)

    def rename_copies(self, new_entries: dict[str, FileEntry]) -> None:
        """Rename each file in the keys of `new_entries` to the `file` of its new entry."""
        for entry in new_entries.values():
            self.check_writable(entry.file, entry.origin)
            self.journal.append(entry)
        for name, entry in new_entries.items():
            (self.path / name).replace(self.path / entry.file)

    def _write(
        self,
        entry: FileEntry,
        chunks: Iterable[bytes],
        permissions: Permissions,
        source_status: os.stat_result | None = None,
    ) -> None:
        digest = hashlib.sha256()
        with write_atomically(
            self.path / entry.file, self.journal.temporary_directory
        ) as temporary_path:
            temporary_path.touch(mode=0o600)
            with temporary_path.open("wb") as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
            if source_status:
                times = (source_status.st_atime_ns, source_status.st_mtime_ns)
                with ignore_unsupported():
                    os.utime(temporary_path, ns=times)
            apply_permissions(temporary_path, permissions)
            self.check_writable(entry.file, entry.origin)
            self.journal.append(replace(entry, sha256=digest.hexdigest()))

    def _get_copy_permissions(self, source: SourceFile) -> Permissions:
        """Where an output directory is more open than its source, restrict the file instead."""
        permissions = source.permissions
        if self._source_directory:
            for parent in PurePosixPath(source.name).parents:
                limit = read_permissions(self._source_directory / parent)
                if read_permissions(self.path / parent).exceeds(limit):
                    permissions = permissions.restrict_to(limit)
        return permissions


@contextmanager
def lock_output_directory(path: Path, source: Path) -> Iterator[OutputDirectory]:
    """Create the output directory, lock it, and clean up after an interrupted run.

    Args:
        path: The output directory.
        source: The input. If it is a directory, a new output directory gets its permissions.

    Yields:
        The directory, open for writing.

    Raises:
        NotADirectoryError: The state directory is a link.
        RuntimeError: Another run holds the lock.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        create_directory(path, read_permissions(source))
    path.mkdir(exist_ok=True)
    state_directory = path / STATE_DIRECTORY
    if state_directory.is_symlink():
        raise NotADirectoryError(f"{state_directory} must be a directory, got a link.")
    state_directory.mkdir(mode=0o700, exist_ok=True)
    with ignore_unsupported():
        state_directory.chmod(0o700)
    try:
        lock = FileLock(state_directory / "lock").acquire(timeout=0)
    except Timeout:
        raise RuntimeError(f"Another fmc fix is writing to {path}.") from None
    with lock:
        directory = OutputDirectory(path, source)
        temporary_directory = directory.journal.temporary_directory
        if os.path.lexists(temporary_directory):
            shutil.rmtree(temporary_directory)
        directory.journal.compact()
        yield directory
        directory.journal.compact()
        temporary_directory.rmdir()
