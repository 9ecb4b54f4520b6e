"""Classify modules by origin, and find the distributions that installed them."""

import hashlib
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from importlib import metadata
from pathlib import Path

PACKAGE_NAME = __name__.partition(".")[0]
MAX_HELPER_MODULES = 300  # a larger distribution is identified by its version alone


class Origin(Enum):
    """Where a module comes from, which determines how a change to it is detected."""

    STANDARD_LIBRARY = auto()  # by the Python version
    LIBRARY = auto()  # by its version: a requirement of this package, or a large distribution
    PACKAGE = auto()  # by its source
    HELPER = auto()  # by its source, its global variables and, if installed, its version


@dataclass(frozen=True)
class ModuleIndex:
    """The installed distributions, by top-level module name."""

    distributions: dict[str, list[str]]
    libraries: frozenset[str]

    def get_origin(self, module_name: str) -> Origin:
        """Return the origin of the module with the absolute name `module_name`."""
        top_level_name = module_name.partition(".")[0]
        if top_level_name == PACKAGE_NAME:
            return Origin.PACKAGE
        if top_level_name in sys.stdlib_module_names:
            return Origin.STANDARD_LIBRARY
        return Origin.LIBRARY if top_level_name in self.libraries else Origin.HELPER

    def get_distributions(self, module_name: str) -> list[str]:
        """Return the names of the distributions that provide the module `module_name`."""
        return self.distributions.get(module_name.partition(".")[0], [])


def get_version(distribution_name: str) -> str:
    """Return a distribution's version and a hash of its installer's checksums, or "missing".

    The hash distinguishes builds that share a version, such as two installs from Git.
    """
    try:
        distribution = metadata.distribution(distribution_name)
    except metadata.PackageNotFoundError:
        return "missing"
    record = distribution.read_text("RECORD") or ""
    checksums = re.findall(r"\.(?:py|so|pyd),sha256=([\w-]+)", record)
    digest = hashlib.sha256("".join(sorted(checksums)).encode()).hexdigest()[:8]
    return f"{distribution.version} {digest}"


def get_module_index() -> ModuleIndex:
    """Return the index for the distributions that are on `sys.path` now."""
    directories = [Path(entry) for entry in sys.path]
    paths = [path for directory in directories for path in sorted(directory.glob("*.dist-info"))]
    return _build_module_index(tuple(paths))


@lru_cache(maxsize=1)
def _build_module_index(paths: tuple[Path, ...]) -> ModuleIndex:
    # metadata.packages_distributions takes seconds, because it stats every installed file.
    installed = {
        _normalize_name(path.name.partition("-")[0]): metadata.Distribution.at(path)
        for path in reversed(paths)
    }
    requirements = _find_requirements(installed)
    distributions = defaultdict(list)
    libraries = set()
    for name, distribution in installed.items():
        record = distribution.read_text("RECORD") or ""
        module_names = set(re.findall(r"^(\w+)(?:/|\.py,|\.[^/,]*(?:so|pyd),)", record, re.M))
        module_names.update((distribution.read_text("top_level.txt") or "").split())
        for module_name in module_names or {name}:
            distributions[module_name].append(name)
        if name in requirements or record.count(".py,") > MAX_HELPER_MODULES:
            libraries.update(module_names)
    return ModuleIndex(dict(distributions), frozenset(libraries))


def _find_requirements(installed: dict[str, metadata.PathDistribution]) -> set[str]:
    """Return this package's transitive requirements, without optional ones."""
    names = set()
    pending = [PACKAGE_NAME]
    while pending:
        name = pending.pop()
        if name in names or name not in installed:
            continue
        names.add(name)
        text = installed[name].read_text("METADATA") or ""
        requirements = re.findall(r"^Requires-Dist: (?!.*extra ==)([\w.-]+)", text, re.M)
        pending.extend(map(_normalize_name, requirements))
    return names


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()
