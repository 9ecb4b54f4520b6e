"""A cached result is recomputed if, and only if, something that its call used has changed."""

import importlib
import os
import shutil
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import fmc_utils as fmc
from fmc_utils.experiments import file_digests
from fmc_utils.experiments.libraries import PACKAGE_NAME

PRELUDE = """
import functools, glob, importlib, os, subprocess, sys, tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import numpy as np, torch, fmc_utils as fmc
DATA = Path(ROOT, "data")
"""


class Project:
    """Runs a notebook cell that defines `evaluate`, in a new namespace each time."""

    def __init__(self, root, capsys):
        self.root = root
        self.data = root / "data"
        self.data.mkdir()
        self.computed = []
        self._capsys = capsys

    def run(self, source, items=(0, 1)):
        namespace = {"__name__": "__main__", "ROOT": str(self.root)}
        exec(PRELUDE + textwrap.dedent(source), namespace)
        wrapper = "def function(item):\n print(item)\n return {'value': evaluate(item)}"
        exec(wrapper, namespace)
        table = fmc.map_items(namespace["function"], items, self.root / "cache")
        self.computed = self._capsys.readouterr().out.split()
        return table["value"].tolist()

    def assert_tracks(self, source, write, expected=(1, 2)):
        """Check that `write(2)` invalidates the results for `write(1)`, and nothing else does."""
        for value, expected_result in enumerate(expected, 1):
            write(value)
            assert self.run(source) == [expected_result] * 2
            assert self.run(source) == [expected_result] * 2
            assert self.computed == []

    def write_number(self, value):
        (self.data / "k.txt").write_text(str(value))


@pytest.fixture
def project(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, capsys)


@pytest.mark.parametrize(
    "expression",
    [
        "(DATA / 'k.txt').read_text()",
        "Path('data/k.txt').read_bytes()",
        "open(ROOT + '/data/k.txt').read()",
        "os.read(os.open('data/k.txt', os.O_RDONLY), 9)",
        "np.loadtxt('data/k.txt')",
        "ThreadPoolExecutor().submit((DATA / 'k.txt').read_text).result()",
        "subprocess.check_output(['cat', 'data/k.txt'])",
        "torch.from_file('data/k.txt', size=1, dtype=torch.uint8) - ord('0')",
    ],
)
def test_file_reads_are_tracked(project, expression):
    project.assert_tracks(f"def evaluate(item): return int({expression})", project.write_number)


@pytest.mark.parametrize(
    ("save", "expression"),
    [
        (save_file, "safetensors.torch.load_file('data/k')['k']"),
        (save_file, "safetensors.safe_open(DATA / 'k', 'pt').get_tensor('k')"),
        (torch.save, "torch.load(DATA / 'k', mmap=True)['k']"),
    ],
)
def test_native_reads_are_tracked(project, save, expression):
    source = f"import safetensors.torch\ndef evaluate(item): return int({expression})"
    project.assert_tracks(source, lambda k: save({"k": torch.tensor([k])}, project.data / "k"))


@pytest.mark.parametrize(
    "expression",
    [
        "(DATA / '2').exists()",
        "(DATA / '2').is_file()",
        "os.path.isfile('data/2')",
        "os.access('data/2', os.R_OK)",
        "len(os.listdir('data')) - 1",
        "len(list(DATA.iterdir())) - 1",
        "len(list(DATA.rglob('*'))) - 1",
        "len(glob.glob('data/*')) - 1",
    ],
)
def test_existence_tests_and_listings_are_tracked(project, expression):
    source = f"def evaluate(item): return 1 + int({expression})"
    project.assert_tracks(source, lambda k: (project.data / str(k)).touch())


def test_symbolic_link_target_is_tracked(project):
    def retarget(value):
        (project.data / str(value)).write_text(str(value))
        (project.data / "link").unlink(missing_ok=True)
        (project.data / "link").symlink_to(str(value))

    source = "def evaluate(item): return int((DATA / 'link').resolve().read_text())"
    project.assert_tracks(source, retarget)


def test_temporary_file_with_the_name_of_an_input_does_not_hide_it(project):
    source = """
        def evaluate(item):
            with tempfile.TemporaryDirectory() as directory:
                Path(directory, "data").mkdir()
            return int(open("data/k.txt").read())
    """
    project.assert_tracks(source, project.write_number)


def test_edit_by_another_thread_during_the_call_is_detected(project):
    with ThreadPoolExecutor(1) as editor:
        editor.submit(project.write_number, 1).result()
        thread = threading.current_thread()
        thread.edit = lambda: editor.submit(project.write_number, 2).result()
        source = """
            import threading
            def evaluate(item):
                k = int((DATA / "k.txt").read_text())
                threading.current_thread().edit()
                return k
        """
        assert project.run(source, [0]) == [1]
        assert project.run(source, [0]) == [2]
        del thread.edit


@pytest.mark.parametrize("file", ["(DATA / 'k.txt')", "list(os.scandir(DATA))[0]"])
def test_file_size_is_tracked(project, file):
    source = f"def evaluate(item): return {file}.stat().st_size"
    project.assert_tracks(source, lambda k: project.write_number("x" * k))


@pytest.mark.parametrize(
    "expression",
    ["os.getenv('K')", "os.environ.copy()['K']", "os.path.expandvars('$K')", "os.environb[b'K']"],
)
def test_environment_variables_are_tracked_but_not_stored(project, monkeypatch, expression):
    source = f"def evaluate(item): return int({expression}[-1:])"
    project.assert_tracks(source, lambda k: monkeypatch.setenv("K", f"password{k}"))
    monkeypatch.setenv("JPY_PARENT_PID", "123")
    project.run(source)
    assert project.computed == []
    files = [path for path in (project.root / "cache").rglob("*") if path.is_file()]
    assert not any(b"password" in path.read_bytes() for path in files)


def test_scheduling_variables_keep_results(project, monkeypatch):
    source = """
        def evaluate(item):
            with tempfile.TemporaryDirectory():
                return fmc.runtime().precision
    """
    project.run(source)
    for name in ("FMC_BATCH_SIZE", "TMPDIR", "UNRELATED"):
        monkeypatch.setenv(name, "3")
    project.run(source)
    assert project.computed == []


MEMOIZED = "@functools.{}\ndef load(): return int((DATA / 'k.txt').read_text())\n"


@pytest.mark.parametrize(
    "definition",
    [
        MEMOIZED.format("cache"),
        MEMOIZED.format("cache") + "load()",
        MEMOIZED.format("lru_cache(4)") + "load()",
        "memo = {}\ndef load():\n"
        " if not memo: memo[0] = int((DATA / 'k.txt').read_text())\n return memo[0]",
        "k = None\ndef load():\n global k\n k = k or int((DATA / 'k.txt').read_text())\n return k",
        "class Config:\n @functools.cached_property\n"
        " def k(self): return int((DATA / 'k.txt').read_text())\n"
        "config = Config()\ndef load(): return config.k",
    ],
)
def test_memoized_reads_count_for_every_item(project, definition):
    project.assert_tracks(definition + "\ndef evaluate(item): return load()", project.write_number)


def test_only_the_item_that_read_a_file_is_recomputed(project):
    directories = [project.data / name for name in "ab"]
    for directory in directories:
        directory.mkdir()
        (directory / "1").write_text("1")
    source = "def evaluate(item): return sum(int(path.read_text()) for path in item.iterdir())"
    assert project.run(source, directories) == [1, 1]
    (directories[0] / "1").write_text("5")
    assert project.run(source, directories) == [5, 1]
    assert project.computed == [str(directories[0])]
    (directories[1] / "2").write_text("2")
    assert project.run(source, directories) == [5, 3]
    assert project.computed == [str(directories[1])]


def test_own_outputs_keep_results(project):
    source = """
        LOG = Path(ROOT, "log")
        def evaluate(item):
            with LOG.open("a") as log:
                log.write("called")
            if not (DATA / f"{item}.txt").exists():
                (DATA / f"{item}.txt").write_text("1")
            torch.save(torch.tensor(item), DATA / "last.pt")
            with tempfile.TemporaryDirectory() as directory:
                np.save(f"{directory}/k.npy", torch.load(DATA / "last.pt").numpy())
                return int(np.load(f"{directory}/k.npy"))
    """
    (project.root / "log").touch()
    assert project.run(source) == project.run(source) == [0, 1]
    assert project.computed == []


def test_nested_call_passes_its_dependencies_to_the_outer_call(project):
    source = """
        def load(item): return int((DATA / "k.txt").read_text())
        def evaluate(item): return fmc.Run("inner", out=ROOT).keep(load, 0)
    """
    project.assert_tracks(source, project.write_number)


def test_asset_material_and_texture_are_tracked(project):
    geometry = "v -1 -1 0\nv 1 -1 0\nv 0 1 0\nv 0 0 1\nvt 0 0\nvt 1 0\nvt 0 1\n"
    faces = "f 1/1 2/2 3/3\nf 1/1 2/2 4/3\nf 2/1 3/2 4/3\nf 3/1 1/2 4/3\n"
    (project.data / "a.obj").write_text(f"mtllib a.mtl\n{geometry}usemtl m\n{faces}")
    (project.data / "a.mtl").write_text("newmtl m\nKd 1 1 1\nmap_Kd a.png\n")
    Image.new("RGB", (4, 4), "red").save(project.data / "a.png")
    Image.new("RGB", (4, 4), "blue").save(project.data / "b.png")
    source = """
        def evaluate(item):
            image = fmc.Asset("a", DATA / "a.obj", 0).load().render([0, 30, 65, 3.5, 0, 0], 16)
            return int(image.reshape(3, -1).mean(1).argmax())
    """
    assert project.run(source) == project.run(source) == [0, 0]
    assert project.computed == []
    Image.new("RGB", (4, 4), "green").save(project.data / "a.png")
    assert project.run(source) == [1, 1]
    (project.data / "a.mtl").write_text("newmtl m\nKd 1 1 1\nmap_Kd b.png\n")
    assert project.run(source) == [2, 2]


@pytest.fixture(params=["site-packages", "checkout"])
def install_helper(request, project, monkeypatch):
    """A function that writes the package `helper`, and unloads it as a new process would."""
    directory = project.root / request.param
    (directory / "helper").mkdir(parents=True)
    (directory / "helper-1.dist-info").mkdir()
    (directory / "helper-1.dist-info/RECORD").write_text("helper/__init__.py,,\n")
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload():
        for name in ("helper", "helper.constants"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def install(constants, version="1", header=""):
        source = f"{header}\nfrom .constants import K\ndef get(): return K\n"
        (directory / "helper/__init__.py").write_text(source)
        (directory / "helper/constants.py").write_text(constants)
        metadata = f"Name: helper\nVersion: {version}\n"
        (directory / "helper-1.dist-info/METADATA").write_text(metadata)
        unload()

    yield install
    unload()


HELPER_USES = [
    "import helper\ndef evaluate(item): return helper.get()",
    "from helper import get\ndef evaluate(item): return get()",
    "def evaluate(item):\n import helper\n return helper.get()",
    "import helper as _\ndef evaluate(item):\n from helper import K\n return K",
    "def evaluate(item): return importlib.import_module('helper').K",
]


@pytest.mark.parametrize("source", HELPER_USES)
def test_helper_code_is_tracked_but_its_comments_are_not(project, install_helper, source):
    project.assert_tracks(source, lambda k: install_helper(f"K = {k}"))
    install_helper("# A comment.\nK = 2", header='"""A docstring."""')
    project.run(source)
    assert project.computed == []


@pytest.mark.parametrize("source", HELPER_USES)
def test_file_that_a_helper_reads_on_import_is_tracked(project, install_helper, source):
    def write(value):
        project.write_number(value)
        install_helper("K = int(open('data/k.txt').read())")

    project.assert_tracks(source, write)


def test_helper_version_is_tracked(project, install_helper):
    for version in "12":
        install_helper("K = 1", version)
        project.run(HELPER_USES[2])
        assert project.computed == ["0", "1"]


def test_result_of_an_outdated_import_is_not_reused(project, install_helper):
    install_helper("K = 1")
    project.run(HELPER_USES[2])
    Path(sys.modules["helper.constants"].__file__).write_text("K = 2")
    assert project.run(HELPER_USES[2]) == [1, 1]
    install_helper("K = 2")
    assert project.run(HELPER_USES[2]) == [2, 2]


@pytest.mark.parametrize(
    ("library", "is_used"), [("torchvision", True), ("ftfy", True), ("seaborn", False)]
)
def test_used_library_versions_are_tracked(project, monkeypatch, library, is_used):
    source = "def evaluate(item):\n import ftfy\n return ftfy.fix_text('a')"
    project.run(source)
    directory = project.root / f"site-packages/{library}-999.dist-info"
    directory.mkdir(parents=True)
    (directory / "METADATA").write_text(f"Name: {library}\nVersion: 999\n")
    (directory / "RECORD").write_text(f"{library}/__init__.py,,\n")
    monkeypatch.syspath_prepend(directory.parent)
    project.run(source)
    assert bool(project.computed) == is_used


def test_library_build_with_the_same_version_is_tracked(project, monkeypatch):
    directory = project.root / "site-packages/torchvision-1.dist-info"
    directory.mkdir(parents=True)
    (directory / "METADATA").write_text("Name: torchvision\nVersion: 1\n")
    monkeypatch.syspath_prepend(directory.parent)
    for checksum in "ab":
        (directory / "RECORD").write_text(f"torchvision/__init__.py,sha256={checksum},1\n")
        project.run("def evaluate(item): return item")
        assert project.computed == ["0", "1"]


def test_unchanged_files_are_hashed_once(project, monkeypatch):
    source = "def evaluate(item): return int((DATA / 'k.txt').read_text())"
    project.write_number(1)
    project.run(source)
    project.write_number(1)
    project.run(source)
    assert project.computed == []
    file_digests.load_file_digests.cache_clear()
    monkeypatch.delattr("hashlib.file_digest")
    project.run(source)
    assert project.computed == []


def test_immediate_edit_with_the_same_size_and_mtime_is_detected(tmp_path):
    digests = file_digests.FileDigests(tmp_path / "index")
    path = tmp_path / "k.txt"
    results = set()
    for value in range(10):
        path.write_text(str(value))
        os.utime(path, ns=(0, 0))
        results.add(digests.get_digest(str(path)))
    assert len(results) == 10


@pytest.mark.parametrize("pattern", ["dependencies/*", "[0-9a-f]" * 32 + "/*"])
def test_truncated_cache_files_are_recomputed(project, pattern):
    source = "def evaluate(item): return item"
    project.run(source)
    for path in (project.root / "cache").glob(pattern):
        path.write_bytes(path.read_bytes()[:-2])
    assert project.run(source) == project.run(source) == [0, 1]
    assert project.computed == []


def test_concurrent_maps_track_their_own_files_and_release_the_hooks(tmp_path):
    def read_number(index):
        return {"value": int((tmp_path / str(index)).read_text())}

    def run_map(index):
        return fmc.map_items(read_number, [index], tmp_path / "cache")["value"][0]

    tools = [sys.monitoring.get_tool(tool_id) for tool_id in range(6)]
    for offset in (0, 10):
        for index in range(8):
            (tmp_path / str(index)).write_text(str(index + offset))
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(run_map, range(8))) == [index + offset for index in range(8)]
    with pytest.raises(FileNotFoundError):
        run_map(99)
    assert [sys.monitoring.get_tool(tool_id) for tool_id in range(6)] == tools


@pytest.mark.parametrize(
    "save", ["checkpoint.write_text(str(k))", "torch.save(torch.tensor(k), checkpoint)"]
)
def test_scratch_directory_follows_the_reads_of_an_interrupted_call(project, save):
    source = f"""
        def evaluate(item):
            checkpoint = fmc.Run("a", out=ROOT).scratch(item) / "checkpoint"
            if checkpoint.exists():
                return "resumed"
            checkpoint.parent.mkdir(parents=True)
            k = int((DATA / "k.txt").read_text())
            {save}
            raise InterruptedError
    """
    for value in (1, 2):
        project.write_number(value)
        with pytest.raises(InterruptedError):
            project.run(source, [0])
        assert project.run(source, [0]) == ["resumed"]
    with pytest.raises(InterruptedError):
        project.run(source.replace("k = int", "k = 2 * int"), [0])


SCRIPT = """
import fmc_utils as fmc
run = fmc.Run("a")
mesh = fmc.demo_objects()["table"].load()
mesh.render([0, 30, 65, 3.5, 0, 0], 8)  # loads the kernels before the cached call
def render(item):
    print("render")
    return {"value": float(mesh.render([0, 30, 65, 3.5, 0, 0], 8).mean())}
def sample(item):
    print("sample")
    return {"value": fmc.item_rng("a", item).random()}
run.map(render, [0])
run.map(sample, [0])
print(run.scratch(fmc.Recipe()))
"""


def test_only_used_package_code_invalidates_results_in_a_new_process(tmp_path):
    package = tmp_path / PACKAGE_NAME
    shutil.copytree(Path(fmc.__file__).parent, package)

    def run_script():
        command = [sys.executable, "-c", SCRIPT]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    def append_code(marker):
        paths = [path for path in package.rglob("*.py") if marker in path.read_text("utf-8")]
        assert paths
        for path in paths:
            path.write_text(path.read_text("utf-8") + "\nEDITED = 1\n", "utf-8")

    *computed, scratch = run_script()
    assert computed == ["render", "sample"]
    for path in package.rglob("*.py"):
        source = path.read_text("utf-8").replace('"""', '"""Edited. ', 1)
        path.write_text(f"# A comment.\n{source}", "utf-8")
    append_code("def plot_dots(")
    append_code("class DiffusionEnergy(")
    assert run_script() == [scratch]
    append_code("@wp.kernel")
    append_code("class Recipe")
    *computed, new_scratch = run_script()
    assert computed == ["render"]
    assert new_scratch != scratch
