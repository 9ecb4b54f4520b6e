"""Atomic file writes, and safetensors files that are tagged with a format name and version."""

import os
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

type PathLike = str | os.PathLike[str]

SUMMARY_FILENAME = "summary.txt"


@contextmanager
def write_atomically(path: Path, temporary_directory: Path | None = None) -> Iterator[Path]:
    """Replace `path` atomically with a temporary file, unless the `with` block raises.

    Args:
        path: The destination. Missing parent directories are created.
        temporary_directory: A directory on the same file system. Defaults to `path.parent`.

    Yields:
        The path of the temporary file, which the caller creates. It has the suffix of `path`.
    """
    temporary_directory = temporary_directory or path.parent
    temporary_path = temporary_directory / f".{uuid.uuid4().hex}{path.suffix}"
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_directory.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: PathLike, content: bytes) -> None:
    """Write `content` to `path` atomically, and create any missing parent directories."""
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(content)


def write_tensors(path: PathLike, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    """Write a safetensors file atomically.

    Args:
        path: The destination.
        tensors: Tensors by name, on any device. They may share storage.
        **metadata: Header entries. `read_tensors` requires one named `format`.
    """
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_bytes(path, save(copies, metadata))


def read_tensors(
    path: PathLike, formats: Collection[str], description: str
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Read a file that `write_tensors` wrote.

    Args:
        path: The safetensors file.
        formats: The accepted values of the header's `format` entry.
        description: The expected kind of file, for the error message: "a saved attack".

    Returns:
        The CPU tensors by name, and the header's metadata.

    Raises:
        ValueError: The file is not a safetensors file, or its format is not in `formats`.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") not in formats:
                raise SafetensorError(f"its format is {metadata.get('format')!r}")
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except SafetensorError as error:
        raise ValueError(f"{path} isn't {description}: {error}.") from None
    return tensors, metadata


def validate_report_directory(
    directory: PathLike, filenames: Collection[str], summary_heading: str, kind: str
) -> None:
    """Check that writing a report would overwrite only an earlier report of the same kind.

    Args:
        directory: The output directory, which need not exist.
        filenames: The report's files.
        summary_heading: The start of its summary.txt, which identifies an earlier report.
        kind: The report's name for the error message, such as "audit".

    Raises:
        NotADirectoryError: If `directory` is a file.
        FileExistsError: If one of `filenames` exists, and is not from an earlier report.
    """
    if Path(directory).is_file():
        raise NotADirectoryError(f"The output path must be a directory, got the file {directory}")
    summary_path = Path(directory, SUMMARY_FILENAME)
    if summary_path.is_file() and summary_path.read_bytes().startswith(summary_heading.encode()):
        return
    for name in filenames:
        path = Path(directory, name)
        if os.path.lexists(path):
            raise FileExistsError(
                f"{path} isn't from an earlier {kind}: choose another output directory"
            )
