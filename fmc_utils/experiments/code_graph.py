"""Follow references from definition to definition, to find the modules that code depends on."""

import struct
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path

from fmc_utils.experiments.cache_key import Reference
from fmc_utils.experiments.dependencies import UNKNOWN_STATE, Dependency, Kind
from fmc_utils.experiments.libraries import ModuleIndex, Origin
from fmc_utils.experiments.sources import (
    MODULE_BODY,
    Definition,
    Source,
    find_module_file,
    find_module_spec,
    read_source,
)

WEIGHTS_PATTERN = "*.safetensors"

_start_time = time.time()
_imported_digests: dict[str, tuple[ModuleSpec, str]] = {}


@dataclass(frozen=True)
class Variable:
    """A global variable of a helper module."""

    module_name: str
    name: str


class CodeGraph:
    """A traversal that reports each dependency once.

    Static references cover what execution doesn't show: constants, memoized results and
    kernels that are compiled from source.

    Args:
        module_index: Classifies modules. The traversal stops at libraries.
    """

    def __init__(self, module_index: ModuleIndex) -> None:
        self._module_index = module_index
        self._visited: set[Reference] = set()
        self._sources: dict[tuple[str, str], Source | None] = {}

    def visit(self, references: Iterable[Reference]) -> Iterator[Dependency | Variable]:
        """Yield what `references` depend on, except for what earlier calls have yielded."""
        pending = list(references)
        while pending:
            reference = pending.pop()
            if reference in self._visited:
                continue
            self._visited.add(reference)
            for result in self._expand(reference):
                if isinstance(result, Reference):
                    pending.append(result)
                else:
                    yield result

    def _expand(self, reference: Reference) -> Iterator[Reference | Dependency | Variable]:
        module_name = reference.module_name
        origin = self._module_index.get_origin(module_name)
        if origin is Origin.STANDARD_LIBRARY or module_name in ("", "__main__"):
            return
        if origin is not Origin.PACKAGE:
            for distribution_name in self._module_index.get_distributions(module_name):
                yield Dependency(Kind.VERSION, distribution_name)
        if origin is Origin.LIBRARY:
            return
        file_name = reference.file_name or find_module_file(module_name)
        key = (module_name, file_name)
        if key not in self._sources:
            self._sources[key] = read_source(module_name, file_name) if file_name else None
            yield Dependency(Kind.MODULE, module_name, file_name)
            yield Reference(module_name, MODULE_BODY, file_name=file_name)
        source = self._sources[key]
        definitions = source.definitions if source else {}
        name = reference.name
        if name in ("", "*"):
            for attribute in definitions if name else reference.attributes:
                yield reference._replace(name=attribute)
            return
        while name not in definitions and "." in name:  # a nested function or class
            name = name.rpartition(".")[0]
        if name in definitions:
            if origin is Origin.HELPER and definitions[name].is_variable:
                yield Variable(module_name, name)
            yield from self._expand_definition(reference, definitions[name], file_name)
        for imported_module, _ in definitions.get("*", Definition()).imports:
            yield Reference(imported_module, name, reference.attributes)
        is_package = not file_name or Path(file_name).stem == "__init__"
        if is_package and not name.startswith("__") and find_module_spec(f"{module_name}.{name}"):
            yield Reference(f"{module_name}.{name}", "", reference.attributes)

    def _expand_definition(
        self, reference: Reference, definition: Definition, file_name: str
    ) -> Iterator[Reference | Dependency]:
        module_name = reference.module_name
        attributes = frozenset(definition.attributes)
        source = self._sources[module_name, file_name]
        assert source is not None
        for name in definition.names:
            target = source.definitions.get(name)
            if target is not None or "*" in source.definitions:
                is_import = target is None or bool(target.imports)
                selected = attributes if is_import else frozenset()
                yield Reference(module_name, name, selected, reference.file_name)
        for imported_module, name in definition.imports:
            is_alias = not definition.names and not attributes
            yield Reference(imported_module, name, reference.attributes if is_alias else attributes)
        if self._module_index.get_origin(module_name) is Origin.PACKAGE:
            yield from _find_package_resources(module_name, Path(file_name).parent, definition)


def _find_package_resources(
    module_name: str, directory: Path, definition: Definition
) -> Iterator[Reference | Dependency]:
    """Yield the kernels and weights that this package loads by name, once per process."""
    package_name = module_name.rpartition(".")[0]
    for text in definition.strings:
        relative_name = text.removeprefix(f"{package_name}.")
        if (directory / f"{relative_name.replace('.', '/')}.py").is_file():
            yield Reference(f"{package_name}.{relative_name}", "*")
    if "__file__" in definition.names:
        for path in sorted(directory.rglob(WEIGHTS_PATTERN)):
            yield Dependency(Kind.CONTENT, str(path))


def get_imported_digest(dependency: Dependency, file_digest: str) -> str:
    """Return the digest of a module as it was imported, which may predate its file.

    Args:
        dependency: The module.
        file_digest: The digest of the module's file now.
    """
    spec = getattr(sys.modules.get(dependency.name), "__spec__", None)
    if spec is None:
        return file_digest
    entry = _imported_digests.get(dependency.name)
    if entry is None or entry[0] is not spec:  # a reload replaces the spec
        entry = (spec, UNKNOWN_STATE if _is_edited_since_import(spec) else file_digest)
        _imported_digests[dependency.name] = entry
    return entry[1]


def _is_edited_since_import(spec: ModuleSpec) -> bool:
    """Compare the source's timestamp and size with those in the bytecode file's header."""
    if spec.origin and spec.cached:
        with suppress(OSError, struct.error), Path(spec.cached).open("rb") as bytecode:
            flags, timestamp, size = struct.unpack("<4xIII", bytecode.read(16))
            status = Path(spec.origin).stat()
            is_different = (timestamp, size) != (int(status.st_mtime), status.st_size)
            return not flags and is_different and status.st_ctime > _start_time
    return False
