"""The tables and figures of a robustness evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator

from fmc_utils.datasets.labelled import Sample
from fmc_utils.evaluation.statistics import summarize, summarize_differences, tabulate
from fmc_utils.plotting import create_thumbnail, plot_lines, show
from fmc_utils.robustness.evaluator import Evaluator
from fmc_utils.utils.files import SUMMARY_FILENAME, PathLike, validate_report_directory, write_bytes
from fmc_utils.utils.tables import write_figure, write_table

TABLE_NAMES = ("overall", "accuracy", "gains", "cost", "predictions")
OUTPUT_FILENAMES = (
    SUMMARY_FILENAME,
    *(f"{name}.csv" for name in TABLE_NAMES),
    "accuracy.png",
    "failures.png",
)
SUMMARY_HEADING = "Robustness evaluation."  # identifies the output of an earlier evaluation
ACCURACY_MEASURE = "top-1 (%)"
GAIN_MEASURE = "gain over none (points)"
MAX_FAILURE_COUNT = 12
SHEET_COLUMN_COUNT = 6
MAX_TITLE_LENGTH = 19  # characters
MAX_TICK_COUNT = 16


@dataclass(frozen=True, repr=False)
class RobustnessReport:
    """The result of `evaluate_robustness`. `low` and `high` bound 95% intervals over images.

    Attributes:
        overall: Accuracy and gain by `condition`, "clean" or "corrupted", and `method`.
        accuracy: Top-1 accuracy in percent, by `method` and `shift`.
        gains: Accuracy minus that of "none" in points, paired by image, by `method` and `shift`.
        cost: Each method's `model_passes`, `energy_evaluations` and `milliseconds` per image.
        predictions: One row per image, shift and method.
        summary: `overall` and `cost` as text.
        figure: Accuracy and gain against the shift.
        sheet: Up to 12 misclassified images, before and after their correction.
    """

    overall: pd.DataFrame
    accuracy: pd.DataFrame
    gains: pd.DataFrame
    cost: pd.DataFrame
    predictions: pd.DataFrame
    summary: str
    figure: Figure
    sheet: Figure

    def __repr__(self) -> str:
        return self.summary

    def save(self, directory: PathLike) -> None:
        """Write each table as CSV, and summary.txt, accuracy.png and failures.png.

        Args:
            directory: The output directory, created if missing. Only the files of an earlier
                evaluation are overwritten.

        Raises:
            NotADirectoryError: If `directory` is a file.
            FileExistsError: If an output file exists and is not from an earlier evaluation.
        """
        root = Path(directory).expanduser()
        validate_output_directory(root)
        write_bytes(root / SUMMARY_FILENAME, f"{self.summary}\n".encode())
        for name in TABLE_NAMES:
            write_table(root / f"{name}.csv", getattr(self, name))
        write_figure(root / "accuracy.png", self.figure)
        write_figure(root / "failures.png", self.sheet)


def validate_output_directory(directory: PathLike) -> None:
    """Raise an `OSError` if saving would overwrite anything but an earlier evaluation."""
    validate_report_directory(directory, OUTPUT_FILENAMES, SUMMARY_HEADING, "evaluation")


def build_report(
    results: pd.DataFrame,
    evaluator: Evaluator,
    samples: Sequence[Sample],
    class_names: Sequence[str],
) -> RobustnessReport:
    """Summarize `results`, which has one row of `Evaluator.evaluate_batch` per batch."""
    predictions = _tabulate_predictions(results, evaluator, samples)
    accuracy, gains = _summarize_accuracy(predictions, ["method", "shift"])
    conditions = predictions["shift"].eq(0).map({True: "clean", False: "corrupted"})
    by_condition = predictions.assign(condition=conditions).sort_values("condition", kind="stable")
    overall = pd.concat(_summarize_accuracy(by_condition, ["condition", "method"]))
    cost = _compute_cost(results, evaluator, len(samples))

    caption = f"{evaluator.family!r}, n = {len(samples)} images. 95% intervals over images."
    if "oracle" in evaluator.methods:
        caption += " The oracle is given the true corruption, so it isn't a usable defense."
    tables = [
        tabulate(rows, "method", "condition").rename_axis(index=None, columns=measure).to_string()
        for measure, rows in overall.groupby("measure", sort=False)
    ]
    cost_text = f"Cost per image:\n{cost.round(1).to_string(index=False)}"
    curves = pd.concat([accuracy, gains])
    figure = plot_lines(curves, "shift", evaluator.sweep.axis_label, None, caption)
    for axis in figure.axes:
        axis.set_title("")  # the y axis has the same label
        if len(evaluator.sweep.shifts) > MAX_TICK_COUNT:
            axis.xaxis.set_major_locator(AutoLocator())
    return RobustnessReport(
        overall=overall.reset_index(drop=True),
        accuracy=accuracy,
        gains=gains,
        cost=cost,
        predictions=predictions,
        summary="\n\n".join([f"{SUMMARY_HEADING} {caption}", *tables, cost_text]),
        figure=figure,
        sheet=_plot_failures(predictions, evaluator, samples, class_names),
    )


def _tabulate_predictions(
    results: pd.DataFrame, evaluator: Evaluator, samples: Sequence[Sample]
) -> pd.DataFrame:
    levels = [range(len(samples)), evaluator.sweep.shifts, evaluator.methods]
    index = pd.MultiIndex.from_product(levels, names=["item", "shift", "method"])
    table = index.to_frame(index=False)
    table.insert(1, "name", np.array([sample.name for sample in samples], object)[table["item"]])
    table["label"] = np.concatenate(list(results["labels"]))[table["item"]]
    table["prediction"] = np.concatenate(list(results["predictions"])).ravel()
    table["correct"] = table["prediction"] == table["label"]
    return table


def _summarize_accuracy(table: pd.DataFrame, by: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the accuracy of each group, and its paired gain over the method "none"."""
    accuracy = summarize(table, by, ["correct"])
    gains = summarize_differences(table, by, ["correct"], "none")
    return accuracy.assign(measure=ACCURACY_MEASURE), gains.assign(measure=GAIN_MEASURE)


def _compute_cost(results: pd.DataFrame, evaluator: Evaluator, image_count: int) -> pd.DataFrame:
    input_count = image_count * len(evaluator.sweep.shifts)
    grid_size = len(evaluator.sweep.averaging_grid)
    return pd.DataFrame(
        {
            "method": evaluator.methods,
            "model_passes": [grid_size if name == "averaging" else 1 for name in evaluator.methods],
            "energy_evaluations": np.sum(list(results["evaluations"]), 0) / input_count,
            "milliseconds": 1000 * np.sum(list(results["seconds"]), 0) / input_count,
        }
    )


def _plot_failures(
    predictions: pd.DataFrame,
    evaluator: Evaluator,
    samples: Sequence[Sample],
    class_names: Sequence[str],
) -> Figure:
    """Plot distinct misclassified images, starting with those that are correct when clean."""
    method = next(name for name in ("ours", "FMC", "none") if name in evaluator.methods)
    clean_rows = predictions.query("method == 'none' and shift == 0").set_index("item")
    rows = predictions[predictions["method"] == method].sample(frac=1, random_state=0)
    rows = rows.assign(fails_when_clean=~rows["item"].map(clean_rows["correct"]))
    if rows["correct"].all():
        rows = rows.drop_duplicates("item").head(SHEET_COLUMN_COUNT // 2)
        caption = f"Method {method!r} has no failure. These are correct examples."
    else:
        rows = rows[~rows["correct"]].sort_values("fails_when_clean", kind="stable")
        rows = rows.drop_duplicates("item").head(MAX_FAILURE_COUNT)
        caption = f"Failures of method {method!r}."
    caption += (
        f" Each pair is the input, with its label and {evaluator.sweep.axis_label}; then its "
        "correction, with the prediction."
    )

    images = []
    titles = []
    for row in rows.to_dict("records"):
        sample = samples[row["item"]]
        corruption = evaluator.sweep.get_params(row["shift"], sample.name, evaluator.seed)
        image = evaluator.sweep.apply(evaluator.reader.load(sample)[0], corruption)
        corrected_images, _ = evaluator.correct_images(method, [image], [corruption])
        images += [create_thumbnail(image), create_thumbnail(corrected_images[0])]
        label = class_names[row["label"]][:MAX_TITLE_LENGTH]
        prediction = class_names[row["prediction"]][:MAX_TITLE_LENGTH]
        titles.append(f"{label} at {row['shift']:.3g}")
        titles.append(f"{'✓' if row['correct'] else '✗'} {prediction}")
    return show(images, titles, SHEET_COLUMN_COUNT, caption)
