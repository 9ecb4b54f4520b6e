import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from fmc_utils.experiments.notebook_runner import (
    find_notebooks,
    parse_parameters,
    read_parameter_names,
)

FMC = Path(sys.executable).with_name("fmc")


def write_notebook(path, *cells, declarations='profile = "demo"\nout = "runs"\nflag = True'):
    parameters = new_code_cell(declarations)
    parameters.metadata.tags = ["parameters"]
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    cells = [parameters, *map(new_code_cell, cells)]
    path.parent.mkdir(exist_ok=True)
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path


def run_figures(notebook, output_directory, *arguments):
    command = [FMC, "figures", notebook, "--out", output_directory, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_parse_parameters_preserves_value_types():
    parsed = parse_parameters(["a=false", "b=None", "c=1e-3", "d=02_x", "e=[1, 2]", "f=x=y"])
    assert parsed == {"a": False, "b": None, "c": 0.001, "d": "02_x", "e": [1, 2], "f": "x=y"}


def test_find_notebooks_matches_by_number():
    assert [path.stem for path in find_notebooks(["02"])] == ["02_c8_rotation"]
    with pytest.raises(FileNotFoundError, match="choose from 00_start_here"):
        find_notebooks(["99"])


@pytest.mark.parametrize(
    ("declarations", "expected"),
    [
        ('a = "year=2020"  # default = none', "a"),
        ("a: dict[str, int] | None = None\nb: int", "ab"),
        ("a = dict(\n    x=1,\n    y=2,\n)", "a"),
        ('a = """\nx = 1\n"""', "a"),
        ("a, (b, *c) = 1, (2, 3)", "abc"),
        ("a = b = 1; c = a == b", "abc"),
        ("%matplotlib inline\nif True:\n    a = 1", "a"),
        ("a = [x for x in range(3)]\ndef f():\n    y = 1\nf.z = 2", "a"),
        ("", ""),
    ],
)
def test_read_parameter_names_parses_any_assignment(tmp_path, declarations, expected):
    notebook = write_notebook(tmp_path / "a.ipynb", declarations=declarations)
    assert read_parameter_names(notebook) == set(expected)


def test_read_parameter_names_reports_a_syntax_error(tmp_path):
    notebook = write_notebook(tmp_path / "a.ipynb", declarations="a = = 1")
    with pytest.raises(ValueError, match=r"a\.ipynb has a syntax error"):
        read_parameter_names(notebook)


def test_figures_command_injects_exact_parameters_without_warnings(tmp_path):
    declarations = 'out = "runs"  # default = here\nsize, text = (1, 1), "a=b"'
    check = f"assert (out, size, text) == ({str(tmp_path)!r}, (2, 3), 'x=\\\\')"
    source = write_notebook(tmp_path / "a.ipynb", check, declarations=declarations)
    result = run_figures(source, tmp_path, "-p", "size=(2, 3)", "-p", "text=x=\\")
    assert result.returncode == 0, result.stderr
    assert "unknown" not in result.stderr.lower()


def test_figures_command_passes_parameters_and_preserves_the_source(tmp_path):
    source = write_notebook(tmp_path / "{a} b.ipynb", "assert flag is False and profile == 'paper'")
    before = source.read_bytes()
    result = run_figures(source, tmp_path / "{out}", "--profile", "paper", "-p", "flag=false")
    assert result.returncode == 0, result.stderr
    assert source.read_bytes() == before
    assert (tmp_path / "{out}/paper/{a} b.ipynb").exists()


@pytest.mark.parametrize(
    ("cell", "arguments", "message"),
    [
        ("1 / 0", [], "a.ipynb failed in code cell 3 (`1 / 0`): ZeroDivisionError"),
        ("import os; os._exit(1)", [], "a.ipynb failed in code cell 3 (`import os"),
        ("raise SystemExit", [], "code cell 3 (`raise SystemExit`): it exited early"),
        ("pass", ["-p", "flga=1"], "Unknown parameter 'flga': in its parameters cell, a.ipynb"),
        ("pass", ["--profile", "full"], "must be demo, study or paper"),
    ],
)
def test_figures_command_reports_the_failing_notebook_and_cell(tmp_path, cell, arguments, message):
    result = run_figures(
        write_notebook(tmp_path / "a.ipynb", "x = 1", cell, "x = 2"), tmp_path, *arguments
    )
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback (most" not in result.stderr


def test_figures_command_refuses_to_overwrite_the_source(tmp_path):
    source = write_notebook(tmp_path / "demo/a.ipynb", "pass")
    before = source.read_bytes()
    assert "would overwrite" in run_figures(source, tmp_path).stderr
    assert source.read_bytes() == before


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_figures_command_stops_its_kernel_when_killed_and_resumes(tmp_path, signal_number):
    cell = (
        "import fmc_utils as fmc, os, time\n"
        "def work(i):\n"
        "    with open('log', 'a') as log: print(i, os.getpid(), file=log)\n"
        "    while i == 2 and os.path.exists('lock'): time.sleep(0.1)\n"
        "    return {'square': i * i}\n"
        "assert fmc.Run('a', out=out).map(work, range(4)).square.tolist() == [0, 1, 4, 9]"
    )
    source = write_notebook(tmp_path / "a.ipynb", cell)
    log_path = tmp_path / "log"
    log_path.touch()
    lock_path = tmp_path / "lock"
    lock_path.touch()
    process = subprocess.Popen([FMC, "figures", source, "--out", tmp_path])
    try:
        wait_until(lambda: log_path.read_text().count("\n") == 3)
        process.send_signal(signal_number)
        assert process.wait(60) != 0
        kernel_pid = log_path.read_text().split()[1]
        wait_until(lambda: not is_running(kernel_pid))
    finally:
        lock_path.unlink()
        process.kill()
    assert run_figures(source, tmp_path).returncode == 0
    assert log_path.read_text().split()[::2] == ["0", "1", "2", "2", "3"]


def is_running(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout
    return status[:1] not in (b"", b"Z")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
