"""The probe file format: safetensors, with the probe's kind and format version in the header."""

from collections.abc import Mapping
from typing import Literal

from torch import Tensor

from fmc_utils.utils.files import PathLike, read_tensors, write_tensors

type PhotometricKind = Literal["color", "contrast"]
type ProbeKind = Literal["upright", "quarter", "color", "contrast"]

PROBE_KINDS: tuple[ProbeKind, ...] = ("upright", "quarter", "color", "contrast")
PROBE_FORMATS = {kind: f"fmc-utils {kind} probe 1" for kind in PROBE_KINDS}


def write_weights(
    path: PathLike, kind: ProbeKind, weights: Mapping[str, Tensor], description: str
) -> None:
    """Write a probe's tensors, with a `description` of how they were fitted."""
    write_tensors(path, weights, format=PROBE_FORMATS[kind], about=description)


def read_weights(path: PathLike) -> tuple[ProbeKind, dict[str, Tensor], str]:
    """Return the kind, the tensors and the description that `write_weights` stored."""
    kinds_by_format = {format_name: kind for kind, format_name in PROBE_FORMATS.items()}
    weights, metadata = read_tensors(path, kinds_by_format, "a probe from `fmc fit-probe`")
    return kinds_by_format[metadata["format"]], weights, metadata["about"]
