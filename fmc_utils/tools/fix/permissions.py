"""POSIX permissions for outputs, which must be no more readable than their sources."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

# The errors of file systems without modes or groups, such as FAT and some network shares.
UNSUPPORTED_ERRNOS = {errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL}


@dataclass(frozen=True, slots=True)
class Permissions:
    """The mode bits and the group of a file or a directory.

    Attributes:
        mode: The permission bits.
        group_id: The owning group, or None for the default group.
        is_directory: If true, read access also requires the search bit.
    """

    mode: int
    group_id: int | None = None
    is_directory: bool = False

    @property
    def is_group_readable(self) -> bool:
        """Whether the group can read the file, or list and enter the directory."""
        required = 0o050 if self.is_directory else 0o040
        return self.mode & required == required

    @property
    def is_world_readable(self) -> bool:
        """Whether all users can read the file, or list and enter the directory."""
        required = 0o055 if self.is_directory else 0o044
        return self.mode & required == required

    def restrict_to(self, limit: Permissions) -> Permissions:
        """Return these permissions without any reader that `limit` excludes."""
        if limit.is_world_readable:
            return self
        if limit.is_group_readable and self.group_id == limit.group_id:
            return Permissions(self.mode & ~0o007, self.group_id, self.is_directory)
        if limit.is_group_readable and self.is_world_readable:
            return Permissions(self.mode & ~0o027, limit.group_id, self.is_directory)
        return Permissions(self.mode & ~0o077, self.group_id, self.is_directory)

    def exceeds(self, limit: Permissions) -> bool:
        """Return whether these permissions grant read or search access that `limit` doesn't."""
        if self.mode & ~limit.mode & 0o055:
            return True
        group_only_bits = (self.mode >> 3) & ~limit.mode & 0o005
        return self.group_id != limit.group_id and bool(group_only_bits)


PUBLIC = Permissions(0o644)
PRIVATE = Permissions(0o600)


def read_permissions(path: Path) -> Permissions:
    """Return the permissions for a copy of `path`: writable by its owner, and not executable."""
    status = path.stat()
    mode = stat.S_IMODE(status.st_mode)
    if not mode & stat.S_IROTH and _has_acl(path):
        mode &= ~0o070  # these bits are the ACL's mask, and not the owning group's permissions
    if stat.S_ISDIR(status.st_mode):
        return Permissions(mode | 0o700, status.st_gid, is_directory=True)
    return Permissions(mode & 0o666 | 0o600, status.st_gid)


def read_effective_permissions(path: Path, root: Path) -> Permissions:
    """Return the permissions of `path`, restricted by each directory from `root` down to it."""
    permissions = read_permissions(path)
    for parent in path.relative_to(root).parents:
        permissions = permissions.restrict_to(read_permissions(root / parent))
    return permissions


def apply_permissions(path: Path, permissions: Permissions) -> None:
    """Set the group and the mode. If the group can't be set, it gets only the access of others."""
    mode = permissions.mode
    if permissions.group_id not in (None, path.stat().st_gid):
        with ignore_unsupported():
            path.chmod(mode & 0o700)  # the new group must not inherit the old group's access
            os.chown(path, -1, permissions.group_id)
        if path.stat().st_gid != permissions.group_id:
            common_bits = mode & (mode >> 3) & 0o007
            mode = mode & 0o1700 | common_bits << 3 | common_bits
    with ignore_unsupported():
        path.chmod(mode)


def create_directory(path: Path, permissions: Permissions) -> None:
    """Create `path` unless it exists. It is private until `permissions` are applied."""
    if not path.is_dir():
        path.mkdir(mode=0o700)
        apply_permissions(path, permissions)


@contextmanager
def ignore_unsupported() -> Iterator[None]:
    """Suppress the error of a metadata operation that the file system or the user can't perform."""
    try:
        yield
    except OSError as error:
        if error.errno not in UNSUPPORTED_ERRNOS:
            raise


def _has_acl(path: Path) -> bool:
    if hasattr(os, "listxattr"):
        with ignore_unsupported():
            return "system.posix_acl_access" in os.listxattr(path)
    return False
