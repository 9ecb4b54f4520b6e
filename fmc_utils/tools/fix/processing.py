"""Compute the outputs of one image group. This runs in a worker, and writes nothing."""

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from threading import Lock

from PIL import ExifTags

from fmc_utils.images.files import open_image
from fmc_utils.models.loading import ModelError
from fmc_utils.tools.fix.companions import Patch, create_patch
from fmc_utils.tools.fix.edit import UnsupportedEditError
from fmc_utils.tools.fix.grouping import Companion, ImageGroup, SourceFile
from fmc_utils.tools.fix.journal import FileEntry, Origin, compute_sha256
from fmc_utils.tools.fix.prediction import Prediction, Predictor
from fmc_utils.tools.fix.rewrite import Reorientation, rewrite_image
from fmc_utils.tools.fix.rows import LeftOutRow, Reason, ReportRow, format_error
from fmc_utils.tools.fix.versions import select_number

_resampling_lock = Lock()  # resampling a full-size image takes every core, and much memory


@dataclass
class ImageOutput:
    """An image's row and new content. `content` is None if the existing copy is up to date."""

    source: SourceFile
    origin: Origin
    row: ReportRow
    content: bytes | None = None
    reorientation: Reorientation | None = None


@dataclass
class CompanionOutput:
    """A companion's edit. `patch` is None if the existing copy is up to date."""

    companion: Companion
    origin: Origin
    patch: Patch | None = None


@dataclass
class GroupOutput:
    """The result of `process_group`.

    Attributes:
        number: The version to write to, or None if a new one is required.
        images: The images to copy.
        companions: The companions to copy.
        errors: The rows of the images that failed.
        left_out: The companions that could not be read.
    """

    number: int | None = None
    images: list[ImageOutput] = field(default_factory=list)
    companions: list[CompanionOutput] = field(default_factory=list)
    errors: list[ReportRow] = field(default_factory=list)
    left_out: list[LeftOutRow] = field(default_factory=list)


def process_group(predictor: Predictor, job: tuple[ImageGroup, Sequence[FileEntry]]) -> GroupOutput:
    """Predict and apply the corrections of a group, and reuse what an earlier run recorded.

    Args:
        predictor: The models and the options.
        job: The group, and the current journal entries of the groups with its stem.

    Returns:
        The files to write, and the failures.

    Raises:
        ModelError: A first-stage probe can't be loaded.
    """
    group, entries = job
    output = GroupOutput()
    _read_sources(group, predictor.settings, output)
    origins = [item.origin for item in output.images]
    origins += [item.origin for item in output.companions]
    output.number = select_number(group, origins, entries)
    current_entries = {
        _get_cache_key(entry.origin): entry
        for entry in entries
        if entry.origin and entry.number == output.number
    }
    is_up_to_date = all(_get_cache_key(origin) in current_entries for origin in origins)

    for image in list(output.images):
        entry = current_entries.get(_get_cache_key(image.origin))
        previous_row = entry.row if entry else None
        if previous_row and is_up_to_date:
            image.row = previous_row
            image.content = None
            continue
        try:
            _correct_image(image, previous_row, predictor)
        except ModelError:
            raise
        except Exception as error:  # each codec raises its own exception types
            output.images.remove(image)
            output.errors.append(_create_error_row(image.source, error))
    if not is_up_to_date:
        _update_companions(output)
    return output


def _read_sources(group: ImageGroup, settings: str, output: GroupOutput) -> None:
    """Add each readable file to `output` with its digest, and each other one as a failure."""

    def create_origin(file: SourceFile, extension: str, sha256: str, settings: str) -> Origin:
        return Origin(file.name, extension, group.stem, str(file.path.parent), sha256, settings)

    for image in group.images:
        try:
            with open_image(
                image.path
            ):  # checks the header, so that a huge non-image is never read
                content = image.path.read_bytes()
        except Exception as error:  # each codec raises its own exception types
            output.errors.append(_create_error_row(image, error))
            continue
        origin = create_origin(image, image.suffix, hashlib.sha256(content).hexdigest(), settings)
        output.images.append(ImageOutput(image, origin, ReportRow(image.name), content))

    image_digests = ",".join(image.origin.sha256 for image in output.images)
    for companion in group.companions:
        file = companion.file
        try:
            sha256 = compute_sha256(file.path)
        except OSError as error:
            output.left_out.append(_create_left_out_row(file, error))
            continue
        dependencies = f"{settings} raw={companion.is_shared_with_raw} images={image_digests}"
        origin = create_origin(file, companion.extension, sha256, dependencies)
        output.companions.append(CompanionOutput(companion, origin))


def _get_cache_key(origin: Origin) -> tuple[str, str, str | None]:
    return origin.name, origin.sha256, origin.settings


def _correct_image(
    image: ImageOutput, previous_row: ReportRow | None, predictor: Predictor
) -> None:
    """Set the row of `image`, and replace its source content with the corrected content."""
    source = image.source
    if previous_row:
        prediction = _restore_prediction(previous_row)
    else:
        prediction = predictor.predict_correction(source.path)
    bake = predictor.options.bake
    image.row = ReportRow(
        file=source.name,
        angle=prediction.angle,
        confidence=prediction.confidence,
        status=_select_status(source, prediction, bake),
        u=prediction.cast[0],
        v=prediction.cast[1],
        likely_angle=prediction.likely_angle,
    )
    if prediction.model_error:
        image.origin = replace(image.origin, settings=None)
        image.row = image.row.append_message(
            f"Rerun to check it with the second-stage model. {prediction.model_error}"
        )
    if not image.row.is_modified or image.content is None:
        return
    try:
        with _resampling_lock if prediction.angle % 90 else nullcontext():
            result = rewrite_image(image.content, prediction.angle, prediction.cast, bake)
    except UnsupportedEditError as error:
        image.row = replace(image.row, status="skipped").append_message(str(error))
        return
    image.content = result.content
    image.reorientation = result.reorientation
    image.row = image.row.append_message(result.message)


def _restore_prediction(row: ReportRow) -> Prediction:
    return Prediction(
        angle=row.angle or 0.0,
        confidence=row.confidence or 0.0,
        cast=(row.u or 0.0, row.v or 0.0),
        is_unsure=row.status == "unsure",
        likely_angle=row.likely_angle,
    )


def _select_status(source: SourceFile, prediction: Prediction, bake: bool) -> str:
    if any(prediction.cast):
        return "recolored and turned" if prediction.angle else "recolored"
    if prediction.angle:
        return "turned"
    if bake:
        with open_image(source.path) as pil_image:
            if pil_image.getexif().get(ExifTags.Base.Orientation) in range(2, 9):
                return "baked"
    return "unsure" if prediction.is_unsure else "unchanged"


def _update_companions(output: GroupOutput) -> None:
    """Set the patch of each companion. One that can't be edited is copied unchanged."""
    for item in list(output.companions):
        companion = item.companion
        images = [image for image in output.images if image.source.name in companion.image_names]
        item.patch = Patch()
        if any(image.origin.settings is None for image in images):
            item.origin = replace(item.origin, settings=None)
        reorientations = [image.reorientation for image in images]
        has_moved_pixels = any(change and change.moved_pixels for change in reorientations)
        try:
            if companion.is_shared_with_raw and has_moved_pixels:
                raise UnsupportedEditError("It also describes a RAW file, which is not rewritten.")
            item.patch = create_patch(companion.file.path, reorientations)
        except UnsupportedEditError as error:
            message = f"{companion.file.name} was copied unchanged: {error}"
            for image in images:
                image.row = image.row.append_message(message)
        except OSError as error:
            output.companions.remove(item)
            output.left_out.append(_create_left_out_row(companion.file, error))


def _create_error_row(source: SourceFile, error: Exception) -> ReportRow:
    return ReportRow(source.name, message=format_error(error, source.path, source.name))


def _create_left_out_row(source: SourceFile, error: Exception) -> LeftOutRow:
    return LeftOutRow(source.name, Reason.ERROR, format_error(error, source.path, source.name))
