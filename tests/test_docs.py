import ast
import importlib
import inspect
import re
from annotationlib import Format
from functools import partial

import pytest

import fmc_utils as fmc
from fmc_utils.experiments.paths import get_repository_root

get_signature = partial(inspect.signature, annotation_format=Format.STRING)
ROOT = get_repository_root()
PAGES = [ROOT / "README.md", ROOT / "data/README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/extending.md"])
def test_python_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_api_page_names_every_export():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text("utf-8")))
    assert set(fmc.__all__) - words == set()


# The classes whose methods the docs show, by the receiver's name or, without one, the method's.
METHOD_OWNERS = {
    "Run": ["Run"],
    "energy": ["Energy"],
    "family": ["Family"],
    "sam": ["models.sam.Sam"],
    "tail": ["Tail"],
    "candidates": ["Family"],
    "correct": ["Family"],
    "fit": ["Prlc"],
    "get_default_energy": ["Family"],
    "get_default_search": ["Family"],
    "invert_masks": ["Family"],
    "invert_points": ["Family"],
    "is_lossless": ["Family"],
    "load": ["datasets.videos.Video"],
    "log_density": ["Attack"],
    "logits": ["ZeroShot"],
    "preview": ["Family"],
    "sample": ["Ranges"],
    "save": ["tools.audit.Audit", "robustness.report.RobustnessReport", "Attack", "UprightProbe"],
    "supports": ["Bayesian"],
}
# Inline calls that are examples, whose arguments are the reader's variables and values.
EXAMPLES = {
    "NES(1, 0.01, samples=51)",
    "family.correct(input, params)",
    "Pool(views, tail.features(images))",
    "Ranges(polar=(0, 180))",
    "Surrogate(entropy_weight=0.004)",
}


def find_documented_calls():
    """Yield each inline code span that starts with a call."""
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
        for span in re.findall(r"`([^`\n]+)`", prose):
            if re.match(r"[\w.]+\(", span):
                yield span


def parse_calls(span):
    """Return the calls in `span`. Positional arguments may follow keywords, as in signatures."""
    source = span.removeprefix(".")
    source = re.sub(r"(\w+=[^,()]+), (\w+), (\w+),", r"\1, \2=..., \3=...,", source)
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]


def resolve_callables(call, is_method):
    """Return the signatures that `call` may refer to: none if it isn't this package's."""
    *receiver, name = ast.unparse(call.func).removeprefix("fmc.").split(".")
    if not receiver and not is_method and name in fmc.__all__:
        return [get_signature(getattr(fmc, name))]
    signatures = []
    for path in METHOD_OWNERS.get(receiver[0] if receiver else name, []):
        module, _, class_name = f"fmc_utils.{path}".rpartition(".")
        owner = getattr(importlib.import_module(module), class_name)
        method = getattr(owner, name, None) or getattr(owner, "forward", owner.__call__)
        parameters = list(get_signature(method).parameters.values())
        signatures.append(inspect.Signature(parameters[1:]))
    return signatures


def find_mismatch(call, signature, is_example):
    """Return the first difference in names, order or defaults, or None."""
    names = list(signature.parameters)
    documented = [getattr(node, "id", None) for node in call.args]
    keywords = [keyword.arg for keyword in call.keywords]
    try:
        signature.bind_partial(*documented, **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    if is_example:
        return None
    for expected, actual in zip(documented, names, strict=False):
        if expected not in (None, actual):
            return f"{expected} is named {actual}"
    if keywords != names[len(documented) : len(documented) + len(keywords)]:
        return f"the order is {names}"
    for keyword in call.keywords:
        expected = ast.literal_eval(keyword.value)
        actual = signature.parameters[keyword.arg].default
        if expected is not ... and expected != actual:
            return f"{keyword.arg} defaults to {actual!r}"
    return None


@pytest.mark.parametrize("span", sorted(set(find_documented_calls())))
def test_documented_signature_matches_the_code(span):
    for call in parse_calls(span):
        signatures = resolve_callables(call, span.startswith("."))
        assert signatures, f"{ast.unparse(call.func)} is neither exported nor in METHOD_OWNERS"
        is_example = span in EXAMPLES or span.startswith("fmc.")
        mismatches = [find_mismatch(call, signature, is_example) for signature in signatures]
        assert None in mismatches, f"{ast.unparse(call)}: {mismatches}"


@pytest.mark.parametrize(
    "span",
    [
        "view_logits(thing, model, views)",
        "gmvfool(object, model, label, budget=10)",
        "gmvfool(object, model, label, seed=0, budget=1000)",
        "Rotation(count=4)",
    ],
)
def test_find_mismatch_detects_wrong_names_defaults_and_order(span):
    (call,) = parse_calls(span)
    (signature,) = resolve_callables(call, is_method=False)
    assert find_mismatch(call, signature, is_example=False)
