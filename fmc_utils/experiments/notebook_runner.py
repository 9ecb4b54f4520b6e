"""Run notebooks through papermill, and report the cell in which one fails."""

import ast
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import nbformat
import papermill
from IPython.core.inputtransformer2 import TransformerManager

from fmc_utils.experiments.paths import get_repository_root, validate_profile

KEYWORD_VALUES = {"true": True, "false": False, "none": None, "null": None}
NESTED_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension)


class NotebookError(RuntimeError):
    """A notebook stopped before its last cell."""


def parse_parameters(assignments: Sequence[str]) -> dict[str, object]:
    """Parse command-line parameters.

    Args:
        assignments: Strings of the form NAME=VALUE.

    Returns:
        Each value by name: a Python literal if it parses as one, and otherwise a string.

    Raises:
        ValueError: If an assignment has no equals sign.
    """
    parameters = {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        if not separator:
            raise ValueError(f"A parameter must have the form NAME=VALUE, got {assignment!r}.")
        parameters[name] = _parse_value(text)
    return parameters


def find_notebooks(names: Sequence[str]) -> list[Path]:
    """Resolve notebook names.

    Args:
        names: Paths of notebooks, or prefixes of this package's notebooks, such as "02". If
            empty, all of this package's notebooks are selected.

    Returns:
        The absolute paths, without duplicates.

    Raises:
        FileNotFoundError: If a name matches no notebook.
    """
    paths = []
    for name in names or [""]:
        if name.endswith(".ipynb") and Path(name).is_file():
            paths.append(Path(name))
            continue
        bundled_paths = sorted((get_repository_root() / "notebooks").glob("[0-9][0-9]_*.ipynb"))
        matches = [path for path in bundled_paths if path.name.startswith(name)]
        if not matches:
            choices = ", ".join(path.stem for path in bundled_paths)
            raise FileNotFoundError(f"There is no notebook {name!r}: choose from {choices}.")
        paths += matches
    return list(dict.fromkeys(path.resolve() for path in paths))


def read_parameter_names(notebook: Path) -> set[str]:
    """Return the variables that a notebook's first cell tagged `parameters` assigns or annotates.

    Args:
        notebook: The path of the notebook.

    Raises:
        ValueError: If the cell has a syntax error.
    """
    cells = [cell for cell in _read_code_cells(notebook) if "parameters" in _get_tags(cell)]
    if not cells:
        return set()
    source = TransformerManager().transform_cell(cells[0].source)  # expands IPython's magics
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        message = f"The parameters cell of {notebook.name} has a syntax error: {error}"
        raise ValueError(message) from None
    return set(_find_assigned_names(tree))


def run_notebooks(
    notebooks: Sequence[Path],
    profile: str,
    data: Path | None,
    out: Path,
    parameters: Mapping[str, object],
) -> Iterator[Path]:
    """Validate the arguments against every notebook, and then run the notebooks in order.

    Args:
        notebooks: The source notebooks, which are never modified.
        profile: "demo", "study" or "paper".
        data: The data directory, or None for the notebooks' default.
        out: The output directory.
        parameters: Further values. Each notebook receives those that it declares.

    Yields:
        The path of each executed copy, in `out`/`profile`.

    Raises:
        ValueError: If a parameter is reserved or unknown, a notebook doesn't accept `profile`,
            or an executed copy would overwrite a source notebook.
        NotebookError: If a notebook fails.
    """
    validate_profile(profile)
    options = {
        "profile": profile,
        "data": str(data.resolve()) if data else None,
        "out": str(out.resolve()),
    }
    declared_names = {path: read_parameter_names(path) for path in notebooks}
    _check_parameter_names(set(parameters), set(options), declared_names)
    output_paths = {path: out.resolve() / profile / path.name for path in notebooks}
    for path, output_path in output_paths.items():
        if output_path.exists() and any(output_path.samefile(source) for source in notebooks):
            raise ValueError(
                f"The run would overwrite the notebook {output_path}: choose another --out."
            )
        if profile != "demo" and "profile" not in declared_names[path]:
            raise ValueError(f"{path.name} has no `profile` in its parameters cell.")
    values = {**options, **parameters}
    for path, output_path in output_paths.items():
        arguments = {name: value for name, value in values.items() if name in declared_names[path]}
        _execute_notebook(path, output_path, arguments)
        yield output_path


def _parse_value(text: str) -> object:
    if text.lower() in KEYWORD_VALUES:
        return KEYWORD_VALUES[text.lower()]
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError:
        return text


def _find_assigned_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, NESTED_SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _find_assigned_names(child)


def _check_parameter_names(
    names: set[str], option_names: set[str], declared_names: Mapping[Path, set[str]]
) -> None:
    reserved_names = names & option_names
    if reserved_names:
        name = min(reserved_names)
        raise ValueError(f"Set {name} with --{name}, not with -p.")
    unknown_names = names.difference(*declared_names.values())
    if unknown_names:
        choices = "; ".join(
            f"{path.name} has {', '.join(sorted(declared - option_names)) or 'no others'}"
            for path, declared in declared_names.items()
        )
        name = min(unknown_names)
        raise ValueError(f"Unknown parameter {name!r}: in its parameters cell, {choices}.")


def _inject_parameters(source: Path, parameters: dict[str, object]) -> nbformat.NotebookNode:
    """Return the notebook with a cell that assigns `parameters`, after its parameters cell.

    papermill's own injection converts tuples to strings, and warns of the valid names that its
    line-based parser misses.
    """
    notebook = nbformat.v4.upgrade(nbformat.read(source, as_version=4))
    if not parameters:
        return notebook
    lines = [
        f"{name} = {ast.unparse(ast.Constant(value))}"  # type: ignore[arg-type]
        for name, value in parameters.items()
    ]
    cells = [cell for cell in notebook.cells if "injected-parameters" not in _get_tags(cell)]
    index = next(index for index, cell in enumerate(cells) if "parameters" in _get_tags(cell))
    metadata = {"tags": ["injected-parameters"]}
    cells.insert(index + 1, nbformat.v4.new_code_cell("\n".join(lines), metadata=metadata))
    notebook.cells = cells
    notebook.metadata["papermill"] = {"parameters": json.loads(json.dumps(parameters, default=str))}
    return notebook


def _execute_notebook(source: Path, output_path: Path, parameters: dict[str, object]) -> None:
    notebook = _inject_parameters(source, parameters)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.unlink(missing_ok=True)
    try:
        papermill.execute_notebook(
            notebook,
            _escape_braces(output_path),
            kernel_name="python3",
            cwd=source.parent,
            progress_bar={"desc": source.stem, "unit": "cell"},
            stderr_file=sys.stderr,  # shows the progress bars of the items
            extra_arguments=["--IPKernelApp.log_level=ERROR"],
        )
    except papermill.PapermillExecutionError as error:
        cause = f"{error.ename}: {error.evalue}"
    except Exception as error:  # the kernel died or was stopped
        cause = f"{type(error).__name__}: {error}"
    else:
        if all(cell.metadata.papermill.start_time for cell in _read_code_cells(output_path)):
            return
        cause = "it exited early"
    location = _describe_last_started_cell(output_path)
    raise NotebookError(
        f"{source.name} failed {location}: {cause}\nThe traceback is in {output_path}"
    )


def _describe_last_started_cell(output_path: Path) -> str:
    cells = _read_code_cells(output_path) if output_path.exists() else []
    started_cells = [cell for cell in cells if cell.metadata.papermill.start_time]
    if not started_cells:
        return "before its first cell"
    first_line = started_cells[-1].source.strip().partition("\n")[0]
    return f"in code cell {len(started_cells)} (`{first_line}`)"


def _escape_braces(path: Path) -> str:
    """Escape `path` for papermill, which treats paths as format strings."""
    return str(path).replace("{", "{{").replace("}", "}}")


def _read_code_cells(notebook: Path) -> list[nbformat.NotebookNode]:
    """Return the code cells, except for the one that papermill injects."""
    return [
        cell
        for cell in nbformat.read(notebook, as_version=4).cells
        if cell.cell_type == "code" and "injected-parameters" not in _get_tags(cell)
    ]


def _get_tags(cell: nbformat.NotebookNode) -> list[str]:
    return cell.metadata.get("tags", [])
