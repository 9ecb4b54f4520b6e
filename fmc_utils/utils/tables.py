"""Write tables and figures atomically."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from fmc_utils.utils.files import write_atomically, write_bytes

FIGURE_DPI = 120
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write `table` as `encode_csv` encodes it."""
    write_bytes(path, encode_csv(table))


def write_figure(path: Path, figure: Figure) -> None:
    """Write `figure` in the format that the suffix of `path` names."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=FIGURE_DPI)


def encode_csv(table: pd.DataFrame) -> bytes:
    """Return `table` as UTF-8 CSV, with six significant digits and without its index."""
    escaped = table.map(_escape_formula)
    text = escaped.to_csv(index=False, float_format=_format_float, lineterminator="\n")
    return text.encode(errors="backslashreplace")  # a file name may not be valid Unicode


def _format_float(value: float) -> str:
    return f"{value:z.6g}"


def _escape_formula(value: object) -> object:
    """Prefix text that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and value.startswith(FORMULA_PREFIXES):
        return f"'{value}"
    return value
