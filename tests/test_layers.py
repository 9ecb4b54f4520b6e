"""Imports point down the layer table, and the packages of one layer are independent."""

import ast
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

import pytest

import fmc_utils

PACKAGE_DIRECTORY = Path(fmc_utils.__file__).parent
LAYERS = [  # from the highest to the lowest
    ["__main__"],
    ["cli"],
    ["benchmarking", "robustness"],
    ["tools", "experiments"],
    ["plotting"],
    ["evaluation"],
    ["training"],
    ["canonicalization", "attacks"],
    ["datasets"],
    ["models", "rendering"],
    ["images"],
    ["utils"],
]
DEPTHS = {package: depth for depth, packages in enumerate(LAYERS) for package in packages}
# `fmc_utils` itself exports names from every layer, so no module may import from it.
ROOT_DEPTH = -1


def find_imports(source: str, relative_path: Path) -> Iterator[str]:
    """Yield the absolute name of every import in a module, including those inside functions."""
    parent_package = ".".join(["fmc_utils", *relative_path.parent.parts])
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), parent_package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def find_violations(source: str, relative_path: Path) -> list[str]:
    """Return the imports of a module that point to a higher layer, or across its own layer."""
    importer = relative_path.parts[0].removesuffix(".py")
    violations = []
    for name in find_imports(source, relative_path):
        root, _, remainder = name.partition(".")
        imported = remainder.partition(".")[0]
        if root != "fmc_utils" or imported == importer:
            continue
        if DEPTHS.get(imported, ROOT_DEPTH) <= DEPTHS[importer]:
            violations.append(name)
    return violations


def list_modules() -> list[Path]:
    """Return the relative path of every module except the root `__init__.py`."""
    paths = [path.relative_to(PACKAGE_DIRECTORY) for path in PACKAGE_DIRECTORY.rglob("*.py")]
    return sorted(path for path in paths if path != Path("__init__.py"))


def test_layer_table_lists_every_package():
    assert {path.parts[0].removesuffix(".py") for path in list_modules()} == set(DEPTHS)


def test_imports_point_to_lower_layers():
    violations = [
        f"{path} imports {name}"
        for path in list_modules()
        for name in find_violations((PACKAGE_DIRECTORY / path).read_text("utf-8"), path)
    ]
    assert violations == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from fmc_utils.datasets.images import Photo", "fmc_utils.datasets.images.Photo"),
        ("import fmc_utils.datasets.images", "fmc_utils.datasets.images"),
        ("import os, fmc_utils.rendering.mesh as mesh", "fmc_utils.rendering.mesh"),
        ("import fmc_utils as fmc", "fmc_utils"),
        ("from fmc_utils import utils, plotting", "fmc_utils.plotting"),
        ("from fmc_utils import canonicalize", "fmc_utils.canonicalize"),
        ("from ..rendering.mesh import Mesh", "fmc_utils.rendering.mesh.Mesh"),
        ("from .. import cli", "fmc_utils.cli"),
        ("def load():\n    import fmc_utils.training", "fmc_utils.training"),
    ],
)
def test_find_violations_detects_upward_and_sibling_imports(source, expected):
    assert find_violations(source, Path("models/clip.py")) == [expected]


@pytest.mark.parametrize(
    "source",
    [
        "import torch",
        "import fmc_utils.images.io",
        "from fmc_utils import utils",
        "from fmc_utils.models.base import ImageModel",
        "from . import base",
        "from ..utils.device import runtime",
    ],
)
def test_find_violations_accepts_downward_and_internal_imports(source):
    assert find_violations(source, Path("models/clip.py")) == []
