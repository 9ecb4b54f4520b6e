"""Read a delimited table that has one row per file, as people and spreadsheets write it."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

DELIMITERS = ",;\t|"
DECIMAL_SEPARATORS = {".": ",", ",": "."}  # each with its thousands separator
SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
TEXT_ESCAPE = re.compile(r"""^(?:'(.*)|="(.*)")$""")  # how spreadsheets mark a cell as text


class Constraint(NamedTuple):
    """A predicate on the numbers in a table, and its description for error messages."""

    description: str
    is_satisfied: Callable[[float], bool]


FINITE = Constraint("a finite number", math.isfinite)
POSITIVE_NUMBER = Constraint("a positive, finite number", lambda value: 0 < value < math.inf)
CLASS_INDEX = Constraint("a non-negative integer", lambda value: value >= 0 and value.is_integer())


class _Row(NamedTuple):
    line_number: int
    cells: dict[str, str]


def read_file_table(
    path: Path, columns: Sequence[str] = (), constraint: Constraint = FINITE
) -> dict[str, tuple[float, ...]]:
    """Read a UTF-8 table whose `file` column holds paths relative to the table's directory.

    The delimiter is a comma, a semicolon, a tab or a vertical bar, and the decimal separator is a
    point or a comma. Lines above the header, empty rows, `#` comments, repeated headers, duplicate
    rows and other columns are ignored.

    Args:
        path: The table.
        columns: The lowercase names of the numeric columns to read.
        constraint: What each of their values must satisfy.

    Returns:
        Each file's values in the order of `columns`, by file name, sorted.

    Raises:
        FileNotFoundError: If the table or a file that it lists doesn't exist.
        ValueError: If the table is malformed or ambiguous. The message names the line and value.
    """
    lines = _read_lines(path)
    required_columns = ["file", *columns]
    header_index, delimiter = _find_header(path, lines, required_columns)
    rows = list(_read_rows(path, lines, header_index, delimiter, required_columns))
    if not rows:
        raise ValueError(f"{path} has no rows below its header on line {header_index + 1}.")
    numeric_cells = [row.cells[column] for row in rows for column in columns]
    decimal_separator = _infer_decimal_separator(numeric_cells, delimiter)

    table: dict[str, tuple[float, ...]] = {}
    line_numbers: dict[str, int] = {}
    for row in rows:
        name = _resolve_file_name(path.parent, row.cells["file"])
        try:
            values = tuple(
                _parse_cell(column, row.cells[column], decimal_separator, constraint)
                for column in columns
            )
        except ValueError as error:
            raise ValueError(f"{path}, line {row.line_number}: {error}") from None
        line_numbers.setdefault(name, row.line_number)
        if table.setdefault(name, values) != values:
            raise ValueError(
                f"{path}, lines {line_numbers[name]} and {row.line_number}: the rows disagree on "
                f"{name!r}, with {table[name]} and {values}."
            )

    missing = [name for name in table if not (path.parent / name).is_file()]
    if missing:
        raise FileNotFoundError(
            f"{len(missing)} of the {len(table)} files in {path} are missing, such as "
            f"{missing[0]!r} on line {line_numbers[missing[0]]}."
        )
    return dict(sorted(table.items()))


def _read_lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line_number}: byte {error.object[error.start]:#x} is not valid UTF-8. "
            'Save the table as "CSV UTF-8".'
        ) from None
    return list(io.StringIO(text.replace("\ufeff", "")))  # concatenated files have several BOMs


def _normalize_column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.lstrip("#").strip().casefold())


def _split_header(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [_normalize_column_name(cell) for cell in cells]


def _find_header(path: Path, lines: list[str], columns: list[str]) -> tuple[int, str]:
    """Return the index of the first line that names all `columns`, and its delimiter."""
    closest_index = 0
    fewest_missing = columns
    for index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            header = _split_header(line[: csv.field_size_limit()], delimiter)
            missing = [column for column in columns if column not in header]
            if not missing:
                return index, delimiter
            if len(missing) < len(fewest_missing):
                closest_index = index
                fewest_missing = missing
    closest_line = lines[closest_index].strip()[:80] if lines else ""
    raise ValueError(
        f"{path} must be UTF-8, with a header that names the columns {', '.join(columns)}, "
        f"separated by commas, semicolons or tabs. Line {closest_index + 1}, {closest_line!r}, "
        f"lacks {', '.join(fewest_missing)}."
    )


def _read_records(
    path: Path, lines: list[str], start_index: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's first line number and its stripped cells."""
    trimmed_lines = (line.rstrip(" \n") + "\n" for line in lines[start_index:])
    padding = re.compile(f'" +(?={re.escape(delimiter)})')  # which strict parsing would reject
    reader = csv.reader(
        (padding.sub('"', line) for line in trimmed_lines),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )
    line_number = start_index + 1
    try:
        for cells in reader:
            yield line_number, [cell.strip() for cell in cells]
            line_number = start_index + reader.line_num + 1
    except csv.Error as error:
        line = lines[line_number - 1].strip()
        raise ValueError(
            f"{path}, line {line_number}: invalid quoting in {line!r}: {error}."
        ) from None


def _read_rows(
    path: Path, lines: list[str], header_index: int, delimiter: str, columns: list[str]
) -> Iterator[_Row]:
    header = _split_header(lines[header_index], delimiter)
    for line_number, cells in _read_records(path, lines, header_index + 1, delimiter):
        if not any(cells):
            continue
        location = f"{path}, line {line_number}"
        line = lines[line_number - 1].strip()
        if set(columns) <= {_normalize_column_name(cell) for cell in cells}:
            header = [_normalize_column_name(cell) for cell in cells]
            continue
        named_cells = list(zip(header, cells, strict=False))
        row = dict(named_cells)
        if line.startswith("#") and not (path.parent / row.get("file", "")).is_file():
            continue
        if any(cells[len(header) :]):
            raise ValueError(
                f"{location}: {line!r} has {len(cells)} cells, but the header has {len(header)}. "
                f"Quote any value that contains {delimiter!r}."
            )
        for column in columns:
            if len({cell for name, cell in named_cells if name == column}) > 1:
                raise ValueError(f"{location}: the columns named {column} disagree in {line!r}.")
            if not row.get(column):
                raise ValueError(f"{location}: {line!r} is a row without a {column} value.")
        yield _Row(line_number, row)


def _resolve_file_name(directory: Path, cell: str) -> str:
    """Return the spelling of the path in `cell` that exists, or else its literal spelling."""
    literal = cell.replace("\\", "/")
    unescaped = TEXT_ESCAPE.sub(r"\1\2", literal)
    spellings = [
        literal,
        unescaped,
        *(unicodedata.normalize(form, unescaped) for form in ("NFC", "NFD", "NFKC")),
    ]
    name = next((name for name in spellings if (directory / name).is_file()), literal)
    return str(PurePosixPath(name))


def _parse_readings(cell: str) -> dict[str, float]:
    """Return the value of `cell` under each decimal separator with which it is a valid number."""
    text = SPACED_THOUSANDS.sub("", TEXT_ESCAPE.sub(r"\1\2", cell))
    readings = {}
    for decimal, thousands in DECIMAL_SEPARATORS.items():
        integer = rf"(?:\d*|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+)"
        mantissa = rf"(?=[{decimal}]?\d){integer}(?:[{decimal}]\d*)?"
        if re.fullmatch(rf"[+-]?{mantissa}(?:[eE][+-]?\d+)?", text):
            readings[decimal] = float(text.replace(thousands, "").replace(decimal, "."))
    return readings


def _infer_decimal_separator(cells: list[str], delimiter: str) -> str | None:
    """Return the separator that resolves cells such as 1,234, or None if the table doesn't."""
    readings = [_parse_readings(cell) for cell in cells]
    proven = {separator for reading in readings if len(reading) == 1 for separator in reading}
    if proven:
        return proven.pop() if len(proven) == 1 else None
    used = {separator for separator in DECIMAL_SEPARATORS if any(separator in c for c in cells)}
    if used == {"."} and delimiter != ";":  # semicolons suggest a locale with decimal commas
        return "."
    if len(used) == 1 and all(used & set(cell) for cell in cells):  # a fixed number of decimals
        return used.pop()
    return None


def _parse_cell(
    column: str, cell: str, decimal_separator: str | None, constraint: Constraint
) -> float:
    readings = _parse_readings(cell)
    values = set(readings.values())
    if decimal_separator in readings:
        values = {readings[decimal_separator]}
    if len(values) > 1:
        raise ValueError(
            f"{column} is ambiguous: {cell!r} may be {min(values):g} or {max(values):g}. "
            "Remove the thousands separator, or append a 0 to the decimals."
        )
    if not values or not constraint.is_satisfied(*values):
        raise ValueError(f"{column} must be {constraint.description}, got {cell!r}.")
    return values.pop()
