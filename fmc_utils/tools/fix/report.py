"""Write report.csv, left-out.csv and report.png. The tables cover earlier runs too."""

import itertools
from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path

import pandas as pd

from fmc_utils.tools.fix.contact_sheet import render_contact_sheet
from fmc_utils.tools.fix.discovery import Inventory
from fmc_utils.tools.fix.group_writer import RunResult
from fmc_utils.tools.fix.grouping import normalize_name
from fmc_utils.tools.fix.journal import RunEntry
from fmc_utils.tools.fix.output_directory import OutputDirectory
from fmc_utils.tools.fix.permissions import read_effective_permissions
from fmc_utils.tools.fix.rows import LeftOutRow, ReportRow
from fmc_utils.utils.tables import encode_csv

NUMERIC_COLUMNS = ("angle", "confidence", "u", "v", "likely_angle")


@dataclass(frozen=True)
class ReportNames:
    """The names of the report files in the output directory."""

    table: str
    left_out: str
    contact_sheet: str


def select_report_names(directory: OutputDirectory, inventory: Inventory) -> ReportNames:
    """Return names that no copy has. Underscores are appended to a stem as required.

    Raises:
        FileExistsError: The user has created or edited a file with one of these names.
    """
    input_names = {normalize_name(image.name.partition("/")[0]) for image in inventory.images}

    def select_name(stem: str, suffix: str) -> str:
        names = (f"{stem}{'_' * count}{suffix}" for count in itertools.count())
        return next(name for name in names if name not in input_names and not is_copy(name))

    def is_copy(name: str) -> bool:
        entry = directory.journal.find_current_entry(name)
        return bool(entry and entry.origin)

    names = ReportNames(
        table="report.csv",
        left_out=select_name("left-out", ".csv"),
        contact_sheet=select_name("report", ".png"),
    )
    for name in astuple(names):
        directory.check_writable(name)
    return names


def create_report_table(rows: Iterable[ReportRow]) -> pd.DataFrame:
    """Return a table with the fields of `ReportRow` as columns, sorted by `file`."""
    columns = [field.name for field in fields(ReportRow)]
    records = [astuple(row) for row in sorted(rows, key=lambda row: row.file)]
    return pd.DataFrame(records, columns=columns).astype(dict.fromkeys(NUMERIC_COLUMNS, float))


def add_unprocessed_rows(
    directory: OutputDirectory, inventory: Inventory, result: RunResult, cause: BaseException
) -> None:
    """Add a row for each image that a stopped run didn't reach: its recorded row, or an error."""
    recorded_rows = {
        (entry.origin.name, _read_mtime(directory.path / entry.file)): entry.row
        for entry in directory.journal.list_existing_entries()
        if entry.origin and entry.row
    }
    is_failure = isinstance(cause, Exception)
    description = " ".join(str(cause).split()) if is_failure else "It was interrupted."
    message = f"Not processed, because the run stopped. {description}"
    for image in inventory.images:
        # A copy has its source's modification time, which is quicker to compare than a digest.
        recorded_row = recorded_rows.get((image.name, _read_mtime(image.path)))
        result.rows.setdefault(image.name, recorded_row or ReportRow(image.name, message=message))


def write_reports(
    directory: OutputDirectory, inventory: Inventory, result: RunResult, names: ReportNames
) -> None:
    """Write the report files, readable only by users who can read all that they describe."""
    journal = directory.journal
    rows = list(result.rows.values())
    current_outputs = {row.output for row in rows}
    permissions = inventory.report_permissions
    for entry in journal.list_existing_entries():
        if entry.row and entry.file not in current_outputs:
            rows.append(entry.row.append_message("From an earlier run."))
            limit = read_effective_permissions(directory.path / entry.file, directory.path)
            permissions = permissions.restrict_to(limit)

    source = str(inventory.source)
    errors = [row for row in result.rows.values() if row.status == "error"]
    left_out = sorted(result.left_out, key=lambda row: row.file)
    run = RunEntry(source, errors, left_out.copy(), inventory.report_permissions)
    earlier_runs = [entry for entry in journal.runs.values() if entry.source != source]
    has_earlier_copies = len(rows) > len(result.rows)
    if has_earlier_copies and source in journal.runs:  # such as another card at the same path
        removed = _select_removed_files(journal.runs[source])
        earlier_runs.append(removed)
        run = _merge_runs(run, removed)
    for earlier_run in earlier_runs:
        if earlier_run.errors or earlier_run.left_out:
            note = f"From an earlier run on {earlier_run.source}."
            rows += [row.append_message(note) for row in earlier_run.errors]
            for row in earlier_run.left_out:
                left_out.append(replace(row, message=f"{row.message} {note}".strip()))
            permissions = permissions.restrict_to(earlier_run.permissions)

    directory.write_report(names.table, encode_csv(create_report_table(rows)), permissions)
    if left_out or journal.find_current_entry(names.left_out):
        columns = [field.name for field in fields(LeftOutRow)]
        table = pd.DataFrame([astuple(row) for row in left_out], columns=columns)
        directory.write_report(names.left_out, encode_csv(table), permissions)
        result.left_out_name = names.left_out
    if journal.runs.get(source) != run:
        journal.append(run)
    paths = {image.name: image.path for image in inventory.images}
    contact_sheet = render_contact_sheet(list(result.rows.values()), paths)
    if contact_sheet:
        directory.write_report(names.contact_sheet, contact_sheet, inventory.report_permissions)


def _select_removed_files(run: RunEntry) -> RunEntry:
    """Return `run` with only the rows of files that its input directory no longer has."""
    source = Path(run.source)
    if not source.is_dir():
        return replace(run, errors=[], left_out=[])
    errors = [row for row in run.errors if _is_removed(source / row.file)]
    left_out = [row for row in run.left_out if _is_removed(source / row.file)]
    return replace(run, errors=errors, left_out=left_out)


def _merge_runs(run: RunEntry, earlier_run: RunEntry) -> RunEntry:
    if not earlier_run.errors and not earlier_run.left_out:
        return run
    return RunEntry(
        source=run.source,
        errors=run.errors + earlier_run.errors,
        left_out=run.left_out + earlier_run.left_out,
        permissions=run.permissions.restrict_to(earlier_run.permissions),
    )


def _is_removed(path: Path) -> bool:
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _read_mtime(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
