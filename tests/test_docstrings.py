import doctest
import inspect
import re
from annotationlib import Format

import pytest

import fmc_utils as fmc

MAIN_ENTRY_POINTS = [
    "canonicalize",
    "Canonicalized",
    "Family",
    "Energy",
    "load_image",
    "fix",
    "load_object",
    "gmvfool",
    "audit",
    "viat",
]


def list_public_callables():
    """Return each exported function and class, and each public method that the package defines."""
    callables = {}
    for name in fmc.__all__:
        export = getattr(fmc, name)
        if inspect.isfunction(inspect.unwrap(export)) or inspect.isclass(export):
            callables[name] = export
        if not inspect.isclass(export):
            continue
        for member_name, member in inspect.getmembers(export, callable):
            is_public = member_name == "__call__" or not member_name.startswith("_")
            if is_public and (getattr(member, "__module__", None) or "").startswith("fmc_utils"):
                callables[f"{name}.{member_name}"] = member
    return callables


def find_undocumented_parameters(function):
    signature = inspect.signature(function, annotation_format=Format.STRING)
    sections = re.findall(
        r"^(?:Args|Attributes):\n((?:    .*\n?)+)", inspect.getdoc(function), re.M
    )
    documented = re.findall(r"^    \**(\w+):", "".join(sections), re.M)
    return [name for name in signature.parameters if name not in [*documented, "self"]]


PUBLIC_CALLABLES = list_public_callables()


def test_find_undocumented_parameters_reports_a_missing_entry():
    def scale(image, factor):
        """Multiply an image by factor.

        Args:
            image: The input.
        """

    assert find_undocumented_parameters(scale) == ["factor"]


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_docstring_describes_every_parameter(name):
    assert inspect.getdoc(PUBLIC_CALLABLES[name])
    assert find_undocumented_parameters(PUBLIC_CALLABLES[name]) == []


@pytest.mark.parametrize(
    "name", [n for n, export in PUBLIC_CALLABLES.items() if ">>>" in (export.__doc__ or "")]
)
def test_docstring_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(PUBLIC_CALLABLES[name].__doc__, {}, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize("name", MAIN_ENTRY_POINTS)
def test_main_entry_point_has_an_example(name):
    assert ">>> import fmc_utils as fmc" in getattr(fmc, name).__doc__
