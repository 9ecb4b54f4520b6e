"""What a cached result depends on: observe its state, store it, and validate it later."""

import hashlib
import importlib
import json
import os
import re
from collections.abc import Iterable
from enum import StrEnum, auto
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fmc_utils.experiments.cache_key import compute_cache_key, get_memoized_entries, is_memoized
from fmc_utils.experiments.file_digests import get_file_type, load_file_digests
from fmc_utils.experiments.libraries import get_version
from fmc_utils.experiments.sources import find_module_file, read_source
from fmc_utils.utils.files import write_bytes

UNKNOWN_STATE = "unknown"  # equals no observed state
MAX_DATA_DEPTH = 8
# Variables that differ between processes, terminals or jobs. They count only if read by name.
PER_PROCESS_VARIABLES = re.compile(
    r"_|(OLD)?PWD|SHLVL|TMPDIR|HOSTNAME|COLUMNS|LINES|DISPLAY|STY|FMC_RAY|CUDA_VISIBLE_DEVICES"
    r"|(JPY|SLURM|PBS|RAY|SSH|TMUX|TERM|XDG|DBUS|VSCODE|PYTEST|MAKE|KMP|__KMP).*|.*(PID|SESSION).*"
)


class Kind(StrEnum):
    """The aspect of the environment that a dependency covers."""

    CONTENT = auto()  # a file's bytes
    EXISTENCE = auto()  # a path's file type, and its target if it is a symbolic link
    METADATA = auto()  # a file's size and modification time
    LISTING = auto()  # a directory's entries
    VARIABLE = auto()  # one environment variable
    ENVIRONMENT = auto()  # all environment variables
    MODULE = auto()  # a module's source
    GLOBAL = auto()  # a global variable of a helper module
    VERSION = auto()  # a distribution's version


class Dependency(NamedTuple):
    """One input of a result.

    Attributes:
        kind: What is observed.
        name: A path, or the name of an environment variable, a module or a distribution.
        detail: The file of a `MODULE`, or the variable name of a `GLOBAL`.
    """

    kind: Kind
    name: str
    detail: str = ""


type States = dict[Dependency, str]
type EncodedStates = list[list[str]]


def encode_states(states: States) -> EncodedStates:
    """Convert `states` to a value that JSON can store."""
    return [[*dependency, state] for dependency, state in states.items()]


def decode_states(rows: EncodedStates) -> States:
    """Invert `encode_states`."""
    return {Dependency(Kind(kind), name, detail): state for kind, name, detail, state in rows}


def observe_state(dependency: Dependency, cache_directory: Path) -> str:
    """Return a short string that changes whenever `dependency` does.

    Args:
        dependency: What to observe.
        cache_directory: The absolute directory that holds the index of file digests.
    """
    name = dependency.name
    match dependency.kind:
        case Kind.CONTENT:
            return load_file_digests(cache_directory).get_digest(name)
        case Kind.EXISTENCE:
            return _observe_existence(name)
        case Kind.METADATA:
            return _observe_metadata(name)
        case Kind.LISTING:
            return _observe_listing(name, cache_directory)
        case Kind.VARIABLE:
            return _hash_secret(json.dumps([name, os.environ.get(name)]))
        case Kind.ENVIRONMENT:
            names = sorted(key for key in os.environ if not PER_PROCESS_VARIABLES.fullmatch(key))
            return _hash_secret(json.dumps([[key, os.environ.get(key)] for key in names]))
        case Kind.MODULE:
            file_name = find_module_file(name) or dependency.detail
            source = read_source(name, file_name) if file_name else None
            return source.digest if source else "missing"
        case Kind.GLOBAL:
            return _observe_global(name, dependency.detail)
        case Kind.VERSION:
            return get_version(name)


def write_group(states: States, parent_id: str, cache_directory: Path) -> str:
    """Store dependencies that many results share.

    Args:
        states: The dependencies, with their states.
        parent_id: The ID of a group that this one extends, or an empty string.
        cache_directory: The root of the cache.

    Returns:
        The ID of the group, which is a hash of its content.
    """
    content = json.dumps({"parent": parent_id, "states": sorted(encode_states(states))}).encode()
    group_id = hashlib.sha256(content).hexdigest()[:32]
    write_bytes(_get_group_path(group_id, cache_directory), content)
    return group_id


class Validator:
    """Compares stored states with the present, and observes each dependency only once.

    Args:
        cache_directory: The absolute root of the cache.
    """

    def __init__(self, cache_directory: Path) -> None:
        self._cache_directory = cache_directory
        self._observed: States = {}
        self._group_validity = {"": True}

    def is_current(self, states: States) -> bool:
        """Return whether every dependency still has its state in `states`."""
        for dependency, state in states.items():
            if dependency not in self._observed:
                self._observed[dependency] = observe_state(dependency, self._cache_directory)
            if self._observed[dependency] != state:
                return False
        return True

    def is_group_current(self, group_id: str) -> bool:
        """Return whether a group and its ancestors are readable and current."""
        chain = []
        while group_id not in self._group_validity:
            try:
                parent_id, states = _read_group(group_id, self._cache_directory)
            except OSError, ValueError:
                self._group_validity[group_id] = False
            else:
                chain.append((group_id, states))
                group_id = parent_id
        is_valid = self._group_validity[group_id]
        for child_id, states in reversed(chain):
            is_valid = is_valid and self.is_current(states)
            self._group_validity[child_id] = is_valid
        return is_valid


def read_groups(group_ids: Iterable[str], cache_directory: Path) -> States:
    """Return the dependencies of the groups `group_ids` and of their ancestors."""
    merged: States = {}
    visited = {""}
    for group_id in group_ids:
        while group_id not in visited:
            visited.add(group_id)
            group_id, states = _read_group(group_id, cache_directory)
            merged |= states
    return merged


def _read_group(group_id: str, cache_directory: Path) -> tuple[str, States]:
    group = json.loads(_get_group_path(group_id, cache_directory).read_bytes())
    return group["parent"], decode_states(group["states"])


def _get_group_path(group_id: str, cache_directory: Path) -> Path:
    return cache_directory / "dependencies" / f"{group_id}.json"


def _observe_existence(name: str) -> str:
    try:
        return f"{get_file_type(name)} at {Path(name).readlink()}"
    except OSError, ValueError:
        return get_file_type(name)


def _observe_metadata(name: str) -> str:
    if get_file_type(name) != "file":
        return _observe_existence(name)
    try:
        status = Path(name).stat()
    except OSError, ValueError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns}"


def _observe_listing(name: str, cache_directory: Path) -> str:
    try:
        with os.scandir(name) as entries:
            listing = sorted(
                (entry.name, entry.is_dir())
                for entry in entries
                if entry.name != cache_directory.name
                or Path(entry.path).absolute() != cache_directory
            )
    except OSError, ValueError:
        return get_file_type(name)
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:32]


def _observe_global(module_name: str, name: str) -> str:
    try:
        value = vars(importlib.import_module(module_name)).get(name)
        if is_memoized(value):
            return compute_cache_key(get_memoized_entries(value))
        return compute_cache_key(value) if _is_plain_data(value, MAX_DATA_DEPTH) else "opaque"
    except Exception:  # a helper's import can raise anything
        return "opaque"


def _is_plain_data(value: object, max_depth: int) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return max_depth > 0 and all(_is_plain_data(element, max_depth - 1) for element in value)
    return isinstance(value, str | bytes | int | float | Path | np.ndarray | torch.Tensor | None)


@lru_cache(maxsize=256)
def _hash_secret(text: str) -> str:
    """Hash with a key derivation function, because environment variables hold credentials."""
    return hashlib.scrypt(text.encode(), salt=b"fmc-utils", n=2**12, r=8, p=1, dklen=16).hex()
