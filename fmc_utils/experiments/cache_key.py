"""Hash a value, following functions into their code and the globals that they use."""

import dis
import functools
import gc
import hashlib
import inspect
import os
import pickle
import sys
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import resolve_name
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import NamedTuple, Protocol, TypeGuard

import torch

from fmc_utils.experiments.libraries import PACKAGE_NAME
from fmc_utils.experiments.sources import CLASS_BODY

IGNORED_MEMBERS = {"_abc_impl", "__annotate__", "__annotate_func__"}
MEMOIZED_TYPE = type(functools.cache(len))


class Memoized(Protocol):
    """A function that `functools.cache` or `functools.lru_cache` wraps."""

    __wrapped__: Callable[..., object]

    def cache_info(self) -> functools._CacheInfo:
        """Return the hit and miss counts, the maximum size and the current size."""

    def cache_clear(self) -> None:
        """Remove all entries."""


class Reference(NamedTuple):
    """A use of a module's definition.

    Attributes:
        module_name: The absolute name of the module.
        name: The qualified name of the definition; "" for the module; "*" for all definitions.
        attributes: The attributes that may be read, if the reference resolves to a module.
        file_name: The module's file, if `module_name` may not be importable.
    """

    module_name: str
    name: str = ""
    attributes: frozenset[str] = frozenset()
    file_name: str = ""


@dataclass
class Analysis:
    """The digest of a value, and what the value refers to.

    Attributes:
        digest: Covers data, tensors, path names and the code that isn't installed.
        paths: The paths in the value. The digest doesn't cover their content.
        references: The installed or imported definitions. The digest covers only their names.
        code_objects: The code that the digest covers.
        mutable_objects: Containers and closure cells in which a call could keep state.
        memoized_functions: The memoized functions that the value refers to.
    """

    digest: str = ""
    paths: set[str] = field(default_factory=set)
    references: set[Reference] = field(default_factory=set)
    code_objects: set[CodeType] = field(default_factory=set)
    mutable_objects: dict[int, object] = field(default_factory=dict)
    memoized_functions: list[Memoized] = field(default_factory=list)


def compute_cache_key(value: object) -> str:
    """Return a digest of `value` that is the same in every process. See `analyze_value`."""
    return analyze_value(value).digest


def analyze_value(value: object, tracked_functions: Collection[Memoized] = ()) -> Analysis:
    """Hash `value`, and collect the paths and definitions that it refers to.

    Args:
        value: Any picklable value, function, class or module.
        tracked_functions: Memoized functions whose entries are left out of the digest, because
            the reads that produced them are recorded.

    Returns:
        The digest, with the paths, definitions and mutable state that `value` refers to.

    Raises:
        TypeError: If `value` refers to an object that can't be pickled.
    """
    analysis = Analysis()
    try:
        analysis.digest = _HashingPickler(analysis, tracked_functions).compute_digest(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        message = f"Can't compute a cache key: the function or item must be picklable, but {error}"
        raise TypeError(message) from None
    return analysis


def is_memoized(value: object) -> TypeGuard[Memoized]:
    """Return whether `value` is a `functools.cache` or `functools.lru_cache` wrapper."""
    return type(value) is MEMOIZED_TYPE


def find_references(code: CodeType, namespace: dict[str, object]) -> Iterator[Reference]:
    """Yield the modules that `code` imports, or reads from its global `namespace`."""
    nested_code = list(_walk_code(code))
    attributes = frozenset(name for nested in nested_code for name in nested.co_names)
    for name in attributes:
        value = namespace.get(name)
        if isinstance(value, ModuleType):
            yield Reference(value.__name__, "", attributes)
    for nested in nested_code:
        arguments: list[object] = []
        for instruction in dis.get_instructions(nested):
            if instruction.opname == "IMPORT_NAME":
                level = arguments[-2] if isinstance(arguments[-2], int) else 0
                package = str(namespace.get("__package__") or "")
                with suppress(ImportError):
                    module_name = resolve_name("." * level + instruction.argval, package)
                    yield Reference(module_name, "", attributes)
                    yield Reference(module_name.partition(".")[0], "", attributes)
            if instruction.opname != "EXTENDED_ARG":
                arguments.append(instruction.argval)


class _HashingPickler(pickle.Pickler):
    """Serializes by value what pickle would store by name or by address."""

    def __init__(self, analysis: Analysis, tracked_functions: Collection[Memoized]) -> None:
        self._hash = hashlib.sha256()
        super().__init__(SimpleNamespace(write=self._hash.update), protocol=5)
        self._analysis = analysis
        self._tracked_functions = tracked_functions
        self._definition_indices: dict[object, int] = {}

    def compute_digest(self, value: object) -> str:
        self.dump(value)
        return self._hash.hexdigest()[:32]

    def persistent_id(self, value: object) -> object:
        if type(value) is str:  # pickle distinguishes equal strings by identity
            return value.encode(errors="surrogatepass")
        if value is None or type(value) in (int, float, bool, bytes, tuple):
            return None
        if value is os.environ:  # reads of it are tracked
            return b"os.environ"
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            digest = hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()
            return str(value.dtype), tuple(value.shape), digest
        if isinstance(value, Path):
            self._analysis.paths.add(str(value))
            return "path", str(value)
        if isinstance(value, CodeType):
            self._analysis.code_objects.add(value)
            return _normalize_code(value)
        if isinstance(value, ModuleType | FunctionType | type):
            return self._describe_definition(value)
        if isinstance(value, staticmethod | classmethod):
            return (value.__func__,)
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, functools.cached_property):
            return (value.func,)
        if inspect.ismethod(value):
            return value.__func__, value.__self__
        if is_memoized(value):
            return self._describe_memoized(value)
        self._collect_state(value)
        if isinstance(value, set | frozenset):
            return sorted(
                _HashingPickler(self._analysis, self._tracked_functions).compute_digest(element)
                for element in value
            )
        return None

    def _collect_state(self, value: object) -> None:
        if isinstance(value, dict | list | set):
            self._analysis.mutable_objects[id(value)] = value
        elif not getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
            attributes = getattr(value, "__dict__", None)
            if isinstance(attributes, dict):
                self._analysis.mutable_objects[id(attributes)] = attributes

    def _describe_memoized(self, function: Memoized) -> object:
        self._analysis.memoized_functions.append(function)
        if _is_installed(function.__module__) or function in self._tracked_functions:
            return function.__wrapped__, []
        return function.__wrapped__, get_memoized_entries(function)

    def _describe_definition(self, value: ModuleType | FunctionType | type) -> object:
        if isinstance(value, ModuleType):
            reference = Reference(value.__name__)
        elif isinstance(value, type):
            reference = Reference(str(value.__module__), f"{value.__qualname__}.{CLASS_BODY}")
        else:
            reference = Reference(str(value.__module__), value.__qualname__)
        name = f"{reference.module_name}:{reference.name}"
        if value in self._definition_indices:
            return f"{name}:{self._definition_indices[value]}".encode()
        is_installed = _is_installed(reference.module_name)
        if is_installed:
            self._analysis.references.add(reference)
            if not isinstance(value, FunctionType) or "<locals>" not in value.__code__.co_qualname:
                return name.encode()
        self._definition_indices[value] = len(self._definition_indices)
        if not isinstance(value, FunctionType):
            self._analysis.mutable_objects[id(value)] = vars(value)
            return name, _get_members(value), getattr(value, "__bases__", ())
        closure = [_read_cell(cell) for cell in value.__closure__ or ()]
        if is_installed:  # a closure from an installed factory or decorator, such as no_grad
            return name, [content for content in closure if _is_closure_input(content)]
        return self._describe_function(value, closure)

    def _describe_function(self, function: FunctionType, closure: list[object]) -> object:
        code = function.__code__
        namespace = function.__globals__
        used_globals = {
            instruction.argval: namespace[instruction.argval]
            for nested in _walk_code(code)
            for instruction in dis.get_instructions(nested)
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            and instruction.argval in namespace
        }
        visible = used_globals | dict(zip(code.co_freevars, closure, strict=True))
        visible["__package__"] = namespace.get("__package__")
        self._analysis.references.update(find_references(code, visible))
        for state in (namespace, vars(function), *(function.__closure__ or ())):
            self._analysis.mutable_objects[id(state)] = state
        return code, function.__defaults__, function.__kwdefaults__, closure, used_globals


def get_memoized_entries(function: Memoized) -> list[object]:
    """Return the arguments and results that `function` holds, which functools doesn't expose."""
    if not function.cache_info().currsize:
        return []
    referents = [value for value in gc.get_referents(function) if value is not vars(function)]
    if function.cache_info().maxsize is None:
        return [value for value in referents if isinstance(value, dict)]
    return referents[1 : 1 + 3 * function.cache_info().currsize]


def _get_members(namespace: ModuleType | type) -> dict[str, object]:
    return {
        name: member
        for name, member in vars(namespace).items()
        if name not in IGNORED_MEMBERS and (not name.startswith("__") or inspect.isfunction(member))
    }


def _read_cell(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _is_closure_input(value: object) -> bool:
    input_types = (FunctionType, str, int, float, Path, torch.Tensor, torch.nn.Module)
    return isinstance(value, input_types)


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _normalize_code(code: CodeType) -> object:
    """Return the instructions of `code`, without docstrings, line numbers and file name."""
    instructions: list[dis.Instruction] = []
    bytecode = dis.Bytecode(code)
    for instruction in bytecode:
        is_store = instruction.opname == "STORE_NAME"
        if is_store and instruction.argval in ("__doc__", "__firstlineno__"):
            instructions.pop()
        elif instruction.opname not in ("NOP", "EXTENDED_ARG"):
            instructions.append(instruction)
    get_index = functools.partial(bisect_left, [entry.offset for entry in instructions])
    operations = [
        (entry.opname, get_index(entry.argval) if entry.opcode in dis.hasjump else entry.argval)
        for entry in instructions
    ]
    handlers = [
        [get_index(entry.start), get_index(entry.end), get_index(entry.target)]
        for entry in bytecode.exception_entries  # type: ignore[attr-defined]
    ]
    signature = [code.co_argcount, code.co_kwonlyargcount, *code.co_varnames, *code.co_freevars]
    return operations, handlers, signature


def _is_installed(module_name: str) -> bool:
    """Return whether a module is hashed by name, unlike a notebook or a user's script."""
    top_level_name = module_name.partition(".")[0]
    if top_level_name == PACKAGE_NAME or top_level_name in sys.stdlib_module_names:
        return True
    module = sys.modules.get(top_level_name)
    location = str(getattr(module, "__file__", None) or getattr(module, "__path__", ""))
    is_in_site = "site-packages" in location or "dist-packages" in location
    return is_in_site and top_level_name != "__main__"
