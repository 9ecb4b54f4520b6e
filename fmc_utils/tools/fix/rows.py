"""The rows of report.csv and left-out.csv. Field names are the column names."""

from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Self


@dataclass(frozen=True, slots=True)
class ReportRow:
    """The result for one image. The numeric fields are None if `status` is "error".

    Attributes:
        file: The POSIX path relative to the input directory.
        angle: The counter-clockwise rotation in degrees: applied, or required if "skipped".
        confidence: The probability that the correction, or its absence, is correct.
        status: "turned", "recolored", "recolored and turned", "baked", "unchanged", "unsure",
            "skipped" or "error".
        u: The first log-chroma coordinate of the color correction.
        v: The second one.
        message: The cause of an error or a skip, and anything that was dropped or renamed.
        likely_angle: The most probable angle, if no angle was probable enough to apply.
        output: The copy's POSIX path relative to the output directory, or "" without a copy.
    """

    file: str
    angle: float | None = None
    confidence: float | None = None
    status: str = "error"
    u: float | None = None
    v: float | None = None
    message: str = ""
    likely_angle: float | None = None
    output: str = ""

    @property
    def is_modified(self) -> bool:
        """Whether the copy differs from its source."""
        return self.status not in ("unchanged", "unsure", "skipped", "error")

    def append_message(self, message: str) -> Self:
        """Return this row with `message` after its own."""
        return replace(self, message=f"{self.message} {message}".strip())


class Reason(StrEnum):
    """Why an entry of the input directory has no copy."""

    VIDEO = "video"
    RAW = "RAW file"
    SIDECAR = "sidecar without an image"
    OTHER_FILE = "other file"
    HIDDEN = "hidden"
    SYSTEM_DIRECTORY = "system directory"
    EARLIER_OUTPUT = "earlier output"
    EXTERNAL_LINK = "link outside the input"
    DIRECTORY_LINK = "link to an input directory"
    BROKEN_LINK = "broken link"
    SPECIAL_FILE = "special file"
    ERROR = "error"


@dataclass(frozen=True, slots=True)
class LeftOutRow:
    """A file or a directory that has no copy, and no row in report.csv."""

    file: str
    reason: Reason
    message: str = ""


def format_error(error: Exception, path: Path, name: str) -> str:
    """Return the message of `error` on one line, with the absolute `path` replaced by `name`."""
    message = str(error).replace(str(path), name)
    return " ".join(message.split()) or type(error).__name__
