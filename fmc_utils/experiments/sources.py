"""Parse a module's source, without importing it, into a digest and the names that it uses."""

import ast
import hashlib
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from importlib.machinery import ModuleSpec
from pathlib import Path

from fmc_utils.experiments.file_digests import Signature, get_signature, wait_for_next_tick

MODULE_BODY = "<module>"  # the top-level statements that define no name
CLASS_BODY = "<class>"  # the statements of a class, other than its methods
FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass
class Definition:
    """What the statements that define one name refer to.

    Attributes:
        names: Names in the same module.
        attributes: Attribute names and identifier strings, which may select from any module.
        strings: String constants that could name a module.
        imports: Pairs of an absolute module name and an imported name, empty for the module.
        is_variable: Whether the name is assigned at the top level.
    """

    names: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    imports: set[tuple[str, str]] = field(default_factory=set)
    is_variable: bool = False


class Source:
    """One version of a module's file.

    Args:
        path: A Python source file, or a compiled module, which has no definitions.
        package: The package that relative imports start from.
    """

    def __init__(self, path: Path, package: str) -> None:
        self._path = path
        self._package = package
        self._content = path.read_bytes()

    @cached_property
    def digest(self) -> str:
        """A hash that ignores comments, docstrings and formatting."""
        content = ast.dump(self._tree).encode() if self._tree else self._content
        return hashlib.sha256(content).hexdigest()[:32]

    @cached_property
    def definitions(self) -> dict[str, Definition]:
        """Top-level names and `Class.method` names. The key "*" holds the star imports."""
        definitions: dict[str, Definition] = defaultdict(Definition)
        statements = list(self._tree.body) if self._tree else []
        stub_path = self._path.with_name("__init__.pyi")
        if self._path.stem == "__init__" and stub_path.is_file():  # lists lazy imports
            stub = _parse_source(stub_path.read_bytes())
            statements += stub.body if stub else []
        for statement in statements:
            self._add_statement(statement, definitions)
        return dict(definitions)

    @cached_property
    def _tree(self) -> ast.Module | None:
        return _parse_source(self._content) if self._path.suffix == ".py" else None

    def _add_statement(self, node: ast.AST, definitions: dict[str, Definition]) -> None:
        match node:
            case ast.Import() | ast.ImportFrom():
                for name, target in self._resolve_imports(node):
                    definitions[name].imports.add(target)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._add_references(node, definitions[node.name])
            case ast.ClassDef():
                self._add_class(node, definitions)
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
                pass
            case ast.If() | ast.Try() | ast.ExceptHandler():
                for child in ast.iter_child_nodes(node):
                    self._add_statement(child, definitions)
            case _:
                targets = [
                    child.id
                    for child in _walk_runtime_nodes(node)
                    if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)
                ]
                for name in targets:
                    definitions[name].is_variable = True
                    self._add_references(node, definitions[name])
                if not targets or not isinstance(node, ast.Assign | ast.AnnAssign | ast.TypeAlias):
                    self._add_references(node, definitions[MODULE_BODY])

    def _add_class(self, node: ast.ClassDef, definitions: dict[str, Definition]) -> None:
        self._add_references(node, definitions[node.name])
        body_name = f"{node.name}.{CLASS_BODY}"
        class_body = definitions[body_name]
        for child in ast.iter_child_nodes(node):
            if isinstance(child, FUNCTION_NODES):
                method = definitions[f"{node.name}.{child.name}"]
                method.names.add(body_name)
                self._add_references(child, method)
            else:
                self._add_references(child, class_body)

    def _add_references(self, root: ast.AST, definition: Definition) -> None:
        for node in _walk_runtime_nodes(root):
            match node:
                case ast.Name():
                    definition.names.add(node.id)
                case ast.Attribute():
                    definition.attributes.add(node.attr)
                case ast.Constant(value=str(text)) if text.replace(".", "_").isidentifier():
                    definition.attributes.add(text)
                    definition.strings.add(text)
                case ast.Import() | ast.ImportFrom():
                    definition.imports.update(target for _, target in self._resolve_imports(node))

    def _resolve_imports(
        self, node: ast.Import | ast.ImportFrom
    ) -> Iterator[tuple[str, tuple[str, str]]]:
        """Yield each name that `node` binds, with the module and name that it imports."""
        for alias in node.names:
            if isinstance(node, ast.Import):
                top_level_name = alias.name.partition(".")[0]
                yield alias.asname or top_level_name, (alias.name, "")
                if not alias.asname:
                    yield top_level_name, (top_level_name, "")
                continue
            relative_name = "." * node.level + (node.module or "")
            with suppress(ImportError):
                module_name = importlib.util.resolve_name(relative_name, self._package)
                yield alias.asname or alias.name, (module_name, alias.name)


def find_module_spec(module_name: str) -> ModuleSpec | None:
    """Return the spec of a module, or None. Unlike `importlib.util.find_spec`, import nothing."""
    if module_name in sys.modules:
        return getattr(sys.modules[module_name], "__spec__", None)
    parent_name = module_name.rpartition(".")[0]
    search_path = None
    if parent_name:
        parent = find_module_spec(parent_name)
        if parent is None or parent.submodule_search_locations is None:
            return None
        search_path = parent.submodule_search_locations
    for finder in sys.meta_path:
        with suppress(ImportError, KeyError, AttributeError):
            spec = finder.find_spec(module_name, search_path)
            if spec is not None:
                return spec
    return None


def find_module_file(module_name: str) -> str:
    """Return the path of the file that defines a module, or an empty string."""
    spec = find_module_spec(module_name)
    return spec.origin if spec and spec.has_location and spec.origin else ""


def read_source(module_name: str, file_name: str) -> Source | None:
    """Return the current source of the module in `file_name`, or None if it is unreadable."""
    path = Path(file_name)
    package = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
    try:
        signature = get_signature(path)
        if wait_for_next_tick(signature):
            return _read_unchanged_source(path, package, signature)
        return Source(path, package)
    except OSError:
        return None


@lru_cache(maxsize=1024)
def _read_unchanged_source(path: Path, package: str, signature: Signature) -> Source:
    return Source(path, package)


def _parse_source(content: bytes) -> ast.Module | None:
    """Return the syntax tree without docstrings, or None if `content` has a syntax error."""
    try:
        tree = ast.parse(content)
    except SyntaxError, ValueError:
        return None
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        for field_name in ("body", "orelse", "finalbody", "handlers", "cases"):
            statements = getattr(node, field_name, [])
            statements[:] = [child for child in statements if not _is_inert(child)]
            pending.extend(statements)
    return tree


def _is_inert(node: ast.AST) -> bool:
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Pass)


def _walk_runtime_nodes(root: ast.AST) -> Iterator[ast.AST]:
    """Yield `root` and its descendants, except for type annotations."""
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
        pending.extend(child for child in ast.iter_child_nodes(node) if child is not annotation)
