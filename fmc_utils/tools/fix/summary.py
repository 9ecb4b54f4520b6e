"""Format the outcome of a run for the terminal."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from fmc_utils.tools.fix.group_writer import RunResult
from fmc_utils.tools.fix.rows import Reason

MAX_LISTED_NAMES = 3


def format_errors(result: RunResult) -> list[str]:
    """Return a line for each failure. `repr` escapes any control characters in a file name."""
    failures = [(row.file, row.message) for row in result.rows.values() if row.status == "error"]
    failures += [(row.file, row.message) for row in result.left_out if row.reason == Reason.ERROR]
    lines = [f"{name!r}: {message!r}" for name, message in sorted(failures)]
    if result.provisional_count:
        lines.append(
            f"The second-stage model could not be loaded, so {result.provisional_count} photos "
            "were not checked with it, and were not rotated. Rerun to finish them."
        )
    return lines


def format_summary(result: RunResult, output_directory: Path, dry_run: bool) -> list[str]:
    """Return lines that list what was changed, renamed and left out, and end with the totals."""
    lines = []
    for row in result.rows.values():
        if dry_run and row.status not in ("unchanged", "error"):
            lines.append(f"{row.file!r}: {row.status}, {row.angle:g}°, {row.confidence:.0%}")
        if row.output not in ("", row.file):
            lines.append(f"{row.file!r}: its copy is {row.output!r}, as another has that name.")
    for old_name, new_name in result.renamed.items():
        lines.append(f"{old_name!r} has changed: the earlier copy is kept as {new_name!r}.")

    if result.left_out:
        location = f" (see {output_directory / result.left_out_name})" if not dry_run else ""
        lines.append(f"Left out{location}:")
    for reason in Reason:
        names = sorted(row.file for row in result.left_out if row.reason == reason)
        if names:
            lines.append(f"  {reason} ({len(names)}): {_format_names(names)}")

    totals = _format_counts(row.status for row in result.rows.values())
    if result.companion_count:
        totals += f"; companion files: {result.companion_count}"
    ending = "Nothing was written." if dry_run else f"See {output_directory / 'report.csv'}."
    return [*lines, f"{totals}. {ending}"]


def _format_names(names: list[str]) -> str:
    text = ", ".join(map(repr, names[:MAX_LISTED_NAMES]))
    return f"{text}, …" if len(names) > MAX_LISTED_NAMES else text


def _format_counts(statuses: Iterable[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(statuses).most_common())
