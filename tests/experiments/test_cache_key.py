import os
import subprocess
import sys

import pytest

import fmc_utils as fmc
from fmc_utils.experiments.cache_key import compute_cache_key

CELL = """
import dataclasses, functools, torch
alpha, names, unused = 0.5, {"a", "b", "c"}, 1
model = torch.nn.Linear(1, 1)
model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
@dataclasses.dataclass
class Shift:
    by = 7
    times: int = 3
    @property
    def amount(self): return self.by * self.times + 0.25
@functools.cache
def helper(x, power=2): return x**power * alpha
@torch.no_grad()
def evaluate(item):
    return {"y": [helper(item) + len(names) + Shift().amount for _ in [model]][0] + 100}
"""


def define_function(source):
    namespace = {"__name__": "notebook_cell"}
    exec(source, namespace)
    return namespace["evaluate"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 0.5", "= 0.6"),  # a global that only a helper uses
        ('"c"', '"d"'),
        ("torch.zeros", "torch.ones"),  # a weight
        ("power=2", "power=3"),
        ("by = 7", "by = 8"),
        ("int = 3", "int = 4"),
        ("0.25", "0.75"),
        ("+ 100", "- 100"),
        ("+ 100", "+ 101"),
    ],
)
def test_cache_key_covers_what_the_function_uses(old, new):
    edited = CELL.replace(old, new)
    assert compute_cache_key(define_function(edited)) != compute_cache_key(define_function(CELL))


def test_cache_key_ignores_comments_and_unused_values():
    edited = "# a comment\n\n" + CELL.replace('"c"}, 1', '"c"}, 2')
    assert compute_cache_key(define_function(edited)) == compute_cache_key(define_function(CELL))


def test_cache_key_ignores_docstrings_and_line_numbers():
    template = """{0}
def evaluate(item):
    {1}
    class Local:
        {1}
        size = 3
    try:
        return [Local.size for _ in range(item) if item > 1.5] or None
    except ValueError:
        return "text"
"""
    plain = define_function(template.format("", ""))
    documented = define_function(template.format("\n\n", '"A docstring."'))
    assert compute_cache_key(plain) == compute_cache_key(documented)


def test_cache_key_is_the_same_in_another_process():
    script = (
        "from fmc_utils.experiments.cache_key import compute_cache_key\n"
        "namespace = {'__name__': 'notebook_cell'}\n"
        f"exec({CELL!r}, namespace)\n"
        "print(compute_cache_key(namespace['evaluate']))"
    )
    env = {**os.environ, "PYTHONHASHSEED": "123"}
    output = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert output.strip() == compute_cache_key(define_function(CELL))


def test_cache_key_of_a_real_model_is_unchanged_by_use(clip, demo_images):
    energy = fmc.ClassEnergy(clip, ["cat", "dog"]) + fmc.load_probe()
    before = compute_cache_key(energy)
    energy(demo_images[:1])
    fmc.ZeroShot(clip, ["an unheard-of word"])
    assert compute_cache_key(energy) == before


def test_cache_key_of_a_diffusion_model_is_the_same_in_every_process():
    script = (
        "import fmc_utils as fmc\n"
        "from fmc_utils.experiments.cache_key import compute_cache_key\n"
        "print(compute_cache_key(fmc.load_diffusion()))"
    )
    keys = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in ("1", "2")
    }
    assert len(keys) == 1
