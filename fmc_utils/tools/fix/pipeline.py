"""`fix`: discover the images, process them in parallel, and write the copies and the reports."""

import os
from collections.abc import Generator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from tqdm import tqdm

from fmc_utils.canonicalization.probes.loading import Probe
from fmc_utils.tools.fix.discovery import discover_inputs
from fmc_utils.tools.fix.group_writer import GroupWriter, RunResult
from fmc_utils.tools.fix.output_directory import OutputDirectory, lock_output_directory
from fmc_utils.tools.fix.prediction import Options, Predictor
from fmc_utils.tools.fix.processing import process_group
from fmc_utils.tools.fix.report import (
    add_unprocessed_rows,
    create_report_table,
    select_report_names,
    write_reports,
)
from fmc_utils.utils.files import PathLike
from fmc_utils.utils.parallel import map_parallel


def fix(
    source: PathLike,
    out: PathLike,
    rotation: int | str = 4,
    color: bool = False,
    bake: bool = False,
    dry_run: bool = False,
    probe: PathLike | Probe | None = None,
) -> pd.DataFrame:
    """Write a corrected copy of an image, or of each image under a directory, with its companions.

    Inputs are never changed, and no copy is replaced by a different photo. `out` also gets
    report.csv, report.png and, if anything has no copy, left-out.csv. A stopped run writes them
    too, and the same call resumes it.

    Args:
        source: An image, or a directory that is searched recursively.
        out: The output directory. It may be inside `source`.
        rotation: The candidate angles: 4 (multiples of 90°), 8 (of 45°), "any" or "off".
        color: Whether to correct color casts too.
        bake: Whether to rotate the pixels instead of editing the orientation metadata.
        dry_run: Whether to write nothing.
        probe: A refitted probe, or its file. One of kind "upright" or "quarter" replaces all
            bundled rotation models, and one of kind "color" the bundled color probe.

    Returns:
        One row for each image in `source`, with the fields of `ReportRow` as columns. An image
        that fails has the status "error", and doesn't stop the run.

    Raises:
        FileNotFoundError: `source` doesn't exist, or contains no images.
        FileExistsError: A report file in `out` was created or edited by the user.
        OSError: The disk is full, or a first-stage model can't be loaded.
        RuntimeError: Another run is writing to `out`.
        ValueError: `rotation` or `probe` is invalid, or an output would replace an input.

    Example:
        >>> import fmc_utils as fmc
        >>> upright = fmc.to_pil(fmc.demo_photos()["palace"].load(224))
        >>> upright.rotate(90).save("sideways.jpg")
        >>> report = fmc.fix("sideways.jpg", "fixed")
        >>> report[["file", "angle", "status"]].values.tolist()
        [['sideways.jpg', 270.0, 'turned']]
    """
    with TemporaryDirectory() as directory:
        probe_path = None
        if isinstance(probe, str | os.PathLike):
            probe_path = Path(probe).expanduser()
        elif probe is not None:
            probe_path = Path(directory, "probe.safetensors")
            probe.save(probe_path)
        options = Options(str(rotation).lower(), color, bake, probe_path)
        result = run_fix(source, out, options, dry_run)
    return create_report_table(result.rows.values())


def run_fix(source: PathLike, out: PathLike, options: Options, dry_run: bool) -> RunResult:
    """Run `fix`, and return the whole outcome, including what was left out or renamed."""
    predictor = Predictor(options)
    output_path = Path(out).expanduser()
    inventory = discover_inputs(Path(source).expanduser().absolute(), output_path)
    with (
        nullcontext(OutputDirectory(output_path, inventory.source))
        if dry_run
        else lock_output_directory(output_path, inventory.source)
    ) as directory:
        report_names = select_report_names(directory, inventory)
        writer = GroupWriter(directory, inventory.groups, dry_run)
        result = writer.result
        result.left_out += inventory.left_out
        jobs = (
            (group, directory.journal.find_group_entries(group.stem)) for group in inventory.groups
        )
        outputs = map_parallel(partial(process_group, predictor), jobs, use_threads=True)
        try:
            with tqdm(desc="photos", total=len(inventory.images)) as progress_bar:
                for group, output in zip(inventory.groups, outputs, strict=True):
                    writer.write_group(group, output)
                    progress_bar.update(len(group.images))
            if not dry_run:
                write_reports(directory, inventory, result, report_names)
        except BaseException as error:
            if not dry_run:
                with suppress(OSError):  # the original error explains a full disk
                    add_unprocessed_rows(directory, inventory, result, error)
                    write_reports(directory, inventory, result, report_names)
            raise
        finally:
            if isinstance(outputs, Generator):
                outputs.close()  # cancels the pending jobs
    return result
