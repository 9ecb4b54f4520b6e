"""Render report.png: a sample of the images before and after, with the changes first."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from fmc_utils.canonicalization.families.photometric import ColorCast
from fmc_utils.images.geometry import rotate
from fmc_utils.images.io import load_preview
from fmc_utils.tools.fix.rows import ReportRow
from fmc_utils.utils.process_state import suppress_warnings

MAX_IMAGE_COUNT = 24
MAX_UNCHANGED_COUNT = 4
MAX_TITLE_LENGTH = 18


def select_rows(rows: Sequence[ReportRow]) -> list[ReportRow]:
    """Return the rows to show: modified, then skipped, then unsure, each least confident first.

    Unchanged images are shown only if there are no others.
    """
    copied_rows = [row for row in rows if row.status != "error"]
    copied_rows.sort(
        key=lambda row: (not row.is_modified, row.status != "skipped", row.confidence, row.file)
    )
    notable_rows = [row for row in copied_rows if row.status != "unchanged"]
    return notable_rows[:MAX_IMAGE_COUNT] or copied_rows[:MAX_UNCHANGED_COUNT]


def render_contact_sheet(rows: Sequence[ReportRow], paths: Mapping[str, Path]) -> bytes | None:
    """Render the rows that `select_rows` selects.

    Args:
        rows: The rows of one run.
        paths: The source of each row, by its `file`.

    Returns:
        A PNG file, or None if there is no image to show.
    """
    from fmc_utils.plotting import show  # matplotlib is slow to import, and a dry run skips it

    images = []
    titles = []
    for row in select_rows(rows):
        try:
            before = load_preview(paths[row.file])
        except OSError, ValueError:  # the source was removed or changed during the run
            continue
        after = before
        if row.is_modified:
            recolored = ColorCast().correct(before, (row.u or 0.0, row.v or 0.0))
            after = rotate(recolored, row.angle or 0.0)
        images += [before, after]
        titles += [_shorten_name(row.file), _format_status(row)]
    if not images:
        return None
    modified_count = sum(row.is_modified for row in rows)
    caption = (
        f"Before and after: {len(images) // 2} of {len(rows)} photos, {modified_count} changed. "
        "Changed photos come first, starting with the least certain."
    )
    stream = io.BytesIO()
    with suppress_warnings(UserWarning):  # a name may have glyphs that the font lacks
        show(images, titles, caption=caption).savefig(stream, format="png", dpi=120)
    return stream.getvalue()


def _shorten_name(name: str) -> str:
    name = name.encode(errors="replace").decode()
    return name if len(name) <= MAX_TITLE_LENGTH else f"…{name[1 - MAX_TITLE_LENGTH :]}"


def _format_status(row: ReportRow) -> str:
    if row.status == "unsure":
        return f"unsure\nlikely needs {row.likely_angle:g}°" if row.likely_angle else "unsure"
    if row.status == "skipped":
        return f"skipped\nneeds {row.angle:g}°" if row.angle else "skipped"
    status = f"{row.status} {row.angle:g}°" if row.angle else row.status
    return f"{status.replace(' and ', ',\n')}\n{row.confidence:.0%} sure"
