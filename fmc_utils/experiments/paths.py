"""The locations of the notebooks and the committed figures, and the names of the profiles."""

from importlib.resources import files
from pathlib import Path
from typing import Literal, get_args

type Profile = Literal["demo", "study", "paper"]

PROFILES: tuple[Profile, ...] = get_args(Profile.__value__)


def validate_profile(profile: str) -> None:
    """Raise a ValueError unless `profile` is one of `PROFILES`."""
    if profile not in PROFILES:
        raise ValueError(f"profile must be demo, study or paper, got {profile!r}.")


def get_repository_root() -> Path:
    """Return the parent of `notebooks` and `figures`: inside the wheel, or else the checkout."""
    package_directory = Path(str(files(__name__.partition(".")[0])))
    shipped_directory = package_directory / "shipped"
    return shipped_directory if shipped_directory.is_dir() else package_directory.parent
