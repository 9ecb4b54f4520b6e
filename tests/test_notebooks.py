"""Check that the notebooks' stored outputs are consistent, and that nbval detects a change."""

import hashlib
import re
import subprocess
import sys

import nbformat
import pytest

from fmc_utils.experiments.paths import get_repository_root

REPOSITORY_ROOT = get_repository_root()
NOTEBOOK_PATHS = sorted((REPOSITORY_ROOT / "notebooks").glob("*.ipynb"))
CHECKSUM_PATTERN = re.compile(r"(\S+\.csv): \d+ rows, (partial )?checksum (\w+)")


def read_code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def run_nbval(notebook, directory):
    nbformat.write(notebook, directory / "copy.ipynb")
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "copy.ipynb"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


@pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_execution_counts_are_sequential(path):
    execution_counts = [cell.execution_count for cell in read_code_cells(path)]
    assert execution_counts == list(range(1, len(execution_counts) + 1))


def test_demo_tables_match_checksums_in_validated_outputs():
    cells = [cell for path in NOTEBOOK_PATHS for cell in read_code_cells(path)]
    validated_cells = [cell for cell in cells if not cell.metadata.get("tags")]
    stdout = "".join(output.get("text", "") for cell in validated_cells for output in cell.outputs)
    checksums = CHECKSUM_PATTERN.findall(stdout)
    demo_directory = REPOSITORY_ROOT / "figures/demo"
    tables = {path.name: path.read_bytes() for path in demo_directory.glob("*.csv")}

    assert checksums
    assert {name for name, *_ in checksums} == set(tables)
    for name, partial_marker, checksum in checksums:
        if not partial_marker:
            assert hashlib.sha256(tables[name]).hexdigest().startswith(checksum)


def test_nbval_fails_when_figure_data_changes(tmp_path):
    notebook = nbformat.read(REPOSITORY_ROOT / "notebooks/00_start_here.ipynb", as_version=4)
    cell_prefixes = ("import fmc_utils", 'profile = "demo"', 'run = fmc.Run("00_start_here"')
    notebook.cells = [cell for cell in notebook.cells if cell.source.startswith(cell_prefixes)]
    assert "3 passed" in run_nbval(notebook, tmp_path).stdout

    figure_cell = notebook.cells[-1]
    figure_cell.source = figure_cell.source.replace('"cat": 90', '"cat": 180')
    result = run_nbval(notebook, tmp_path)

    assert result.returncode == 1
    assert "1 failed, 2 passed" in result.stdout
    assert "checksum" in result.stdout
