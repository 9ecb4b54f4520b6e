"""Content digests of files, recomputed only when a file's metadata changes."""

import hashlib
import json
import stat
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

SECOND_NS = 10**9
FINE_TICK_NS = 20_000_000  # upper bound on the kernel's timestamp resolution
COARSE_TICK_NS = 2 * SECOND_NS  # for file systems that store whole seconds

type Signature = tuple[int, int, int, int]


def get_file_type(path: str) -> str:
    """Return "file", "directory", "special" or "missing", following symbolic links."""
    try:
        mode = Path(path).stat().st_mode
    except OSError, ValueError:
        return "missing"
    if stat.S_ISREG(mode):
        return "file"
    return "directory" if stat.S_ISDIR(mode) else "special"


def get_signature(path: Path) -> Signature:
    """Return the size, modification time, change time and inode of `path`."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def wait_for_next_tick(signature: Signature) -> bool:
    """Wait briefly until any further write to a file would change its `signature`.

    Returns:
        False if a write could still go unnoticed, so that `signature` must not be relied on.
    """
    change_time = signature[2]
    tick = FINE_TICK_NS if change_time % SECOND_NS else COARSE_TICK_NS
    remaining = change_time + tick - time.time_ns()
    if remaining > FINE_TICK_NS:
        return False
    if remaining > 0:
        time.sleep(remaining / SECOND_NS)
    return True


class FileDigests:
    """Digests by file signature, in an append-only index that processes share.

    Args:
        index_path: The index, with one JSON entry per line. Corrupt lines are skipped.
    """

    def __init__(self, index_path: Path) -> None:
        self._index_path = index_path
        self._entries: dict[str, tuple[Signature, str]] = {}
        with suppress(FileNotFoundError), index_path.open("rb") as index:
            for line in index:
                with suppress(ValueError, TypeError):
                    name, signature, digest = json.loads(line)
                    self._entries[name] = (tuple(signature), digest)

    def get_digest(self, name: str) -> str:
        """Return the digest of the file `name`, or its type if it isn't a regular file."""
        file_type = get_file_type(name)
        if file_type != "file":
            return file_type
        try:
            return self._hash_file(Path(name).absolute())
        except OSError:
            return "unreadable"

    def _hash_file(self, path: Path) -> str:
        signature = get_signature(path)
        entry = self._entries.get(str(path))
        if entry and entry[0] == signature:
            return entry[1]
        is_reliable = wait_for_next_tick(signature)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        if is_reliable:
            self._entries[str(path)] = (signature, digest)
            self._append_entry(json.dumps([str(path), signature, digest]))
        return digest

    def _append_entry(self, line: str) -> None:
        with suppress(OSError):  # a read-only cache is still usable
            self._index_path.parent.mkdir(parents=True, exist_ok=True)
            with self._index_path.open("ab", buffering=0) as index:
                index.write(f"{line}\n".encode())


@lru_cache(maxsize=4)
def load_file_digests(cache_directory: Path) -> FileDigests:
    """Return the index in the absolute `cache_directory`, which is read once per process."""
    return FileDigests(cache_directory / "file_digests.jsonl")
