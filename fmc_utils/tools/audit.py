"""`audit` reports the viewpoints from which a classifier misclassifies one object."""

from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from tqdm import tqdm

from fmc_utils.attacks.gmvfool import Attack, gmvfool
from fmc_utils.attacks.logits import infer_logit_transform
from fmc_utils.attacks.victim import MAX_BUDGET, Classifier, Renderable, view_logits
from fmc_utils.evaluation.statistics import compute_confidence_interval
from fmc_utils.models.adapter import ChannelValues, ClassifierAdapter
from fmc_utils.models.labels import ClassNames, find_label, list_class_names
from fmc_utils.plotting import plot_sphere, show
from fmc_utils.rendering.camera import COORDINATES, NATURAL, Ranges
from fmc_utils.utils.files import SUMMARY_FILENAME, PathLike, validate_report_directory, write_bytes
from fmc_utils.utils.tables import write_figure, write_table
from fmc_utils.utils.validation import validate_integer

OUTPUT_FILENAMES = ("views.csv", "map.png", "failures.png", "attack.safetensors", SUMMARY_FILENAME)
SUMMARY_HEADING = "Viewpoint audit. Accuracy for"  # identifies the output of an earlier audit
SUMMARY_TITLES = {
    "natural": "natural views",
    "sphere": "all around",
    "attack": "the attack's views",
}
FULL_SPHERE = Ranges(polar=(0, 180))
SAMPLE_COUNT = 100  # of natural viewpoints, and of samples from the attack
VIEWS_PER_CELL = 2
SPHERE_BATCH_SIZE = 64  # renders between updates of the progress bar
MAX_SHEET_IMAGES = 24
SHEET_COLUMN_COUNT = 6
MIN_NATURAL_ACCURACY = 0.5  # below it, the summary suggests causes other than the viewpoint


@dataclass(frozen=True)
class Audit:
    """The result of `audit`.

    Attributes:
        views: One row per render, except for the attack's own queries. The columns are the six
            `COORDINATES` (angles in degrees), `kind`, `correct`, the predicted class as `taken_for`
            and `taken_for_index`, and its probability as `confidence`. `kind` is "natural",
            "sphere" or "attack"; or "search" for misclassified queries of the attack, which are
            added only if every other row is correct.
        attack: The attack's distribution of viewpoints, and its queries.
        summary: The accuracy for each kind of viewpoint with a 95% interval, and the most frequent
            wrong predictions, as text.
        sphere: A map of the results over azimuth and polar angle.
        sheet: A contact sheet of up to 24 misclassified renders, or of correct ones if none fails.
    """

    views: pd.DataFrame
    attack: Attack
    summary: str
    sphere: Figure
    sheet: Figure

    def save(self, folder: PathLike) -> None:
        """Write views.csv, map.png, failures.png, attack.safetensors and summary.txt.

        Args:
            folder: The output directory, created if missing. Only the files of an earlier audit are
                overwritten.

        Raises:
            NotADirectoryError: If `folder` is a file.
            FileExistsError: If an output file exists and is not from an earlier audit.
        """
        validate_output_directory(folder)
        views_path, sphere_path, sheet_path, attack_path, summary_path = (
            Path(folder, name) for name in OUTPUT_FILENAMES
        )
        write_bytes(summary_path, f"{self.summary}\n".encode())
        write_table(views_path, self.views)
        write_figure(sphere_path, self.sphere)
        write_figure(sheet_path, self.sheet)
        self.attack.save(attack_path)


def validate_output_directory(directory: PathLike) -> None:
    """Raise an `OSError` if saving would overwrite anything but an earlier audit."""
    validate_report_directory(directory, OUTPUT_FILENAMES, SUMMARY_HEADING, "audit")


def audit(
    object: Renderable,
    model: Classifier,
    label: int | str,
    class_names: ClassNames,
    budget: int = 600,
    step: int = 15,
    ranges: Ranges = FULL_SPHERE,
    seed: int = 0,
    *,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
) -> Audit:
    """Measure how a classifier's accuracy on one object depends on the viewpoint.

    It classifies 100 `NATURAL` viewpoints, a grid over the whole sphere, and 100 new samples from
    a `gmvfool` attack.

    Args:
        object: A mesh, a field, or any other object with `render(views)`.
        model: A classifier from renders [N, 3, H, W] in [0, 1] to logits, probabilities or
            log-probabilities [N, classes]. The cosines of a `ZeroShot` get CLIP's logit scale.
            It may have any dtype and output type that `view_logits` accepts.
        label: The object's class, as an index or one of `class_names`.
        class_names: A list in the order of the model's outputs, or a mapping between names and
            indices in either direction.
        budget: The number of renders for the attack, at most 100,000.
        step: The size of the grid's cells in degrees, a divisor of 180. Each gets two renders.
        ranges: The viewpoint bounds of the attack. By default the paper's, but with polar angles
            from 0° to 180°.
        seed: The random seed of the viewpoints and the attack.
        mean: The per-channel mean that the model's inputs are normalized with, if they are.
        std: The corresponding standard deviation.

    Returns:
        The table of viewpoints and predictions, the attack, a summary and two figures.

    Raises:
        TypeError: If `class_names` is a string or a set, or the model's output has no class scores.
        ValueError: If `label`, `budget`, `step`, `ranges`, `mean` or `std` is invalid; if the
            model's outputs are; or if `class_names` does not have one name per output.

    Example:
        >>> import fmc_utils as fmc
        >>> import torch
        >>> def classify(images):  # always predicts class 0
        ...     return torch.tensor([2.0, 0.0]).expand(len(images), 2)
        >>> vase = fmc.demo_objects()["vase"].load()
        >>> result = fmc.audit(vase, classify, "vase", ["vase", "plate"], budget=10, step=90)
        >>> print(result.summary.splitlines()[-1])
        No failing view was found in 226 renders.
    """
    validate_integer("budget", budget, maximum=MAX_BUDGET)
    classifier = ClassifierAdapter(model, mean, std)
    names = list_class_names(class_names)
    label_index = find_label(label, names)
    sphere_viewpoints = _sample_sphere_viewpoints(step, seed)
    to_logits = None

    def classify_viewpoints(kind: str, viewpoints: torch.Tensor) -> pd.DataFrame:
        nonlocal to_logits
        outputs = view_logits(object, classifier, viewpoints)
        progress_bar.update(len(viewpoints))
        if outputs.shape[1] != len(names):
            raise ValueError(
                f"class_names must name each of the model's {outputs.shape[1]} classes, "
                f"got {len(names)} names"
            )
        to_logits = to_logits or infer_logit_transform(model, outputs)
        confidences, predictions = to_logits(outputs).softmax(1).max(1)
        return pd.DataFrame(viewpoints.numpy(), columns=COORDINATES).assign(
            kind=kind,
            correct=(predictions == label_index).numpy(),
            taken_for=[names[prediction] for prediction in predictions],
            taken_for_index=predictions.numpy(),
            confidence=confidences.numpy(),
        )

    def update_progress(attack: Attack) -> None:
        progress_bar.update(renders_before_attack + attack.render_count - progress_bar.n)

    render_count = len(sphere_viewpoints) + budget + 2 * SAMPLE_COUNT
    with tqdm(desc="renders", total=render_count, mininterval=1) as progress_bar:
        tables = [classify_viewpoints("natural", NATURAL.sample(SAMPLE_COUNT, seed))]
        for batch in sphere_viewpoints.split(SPHERE_BATCH_SIZE):
            tables.append(classify_viewpoints("sphere", batch))
        renders_before_attack = progress_bar.n
        attack = gmvfool(
            object, classifier, label_index, budget, seed, ranges=ranges, progress=update_progress
        )
        tables.append(classify_viewpoints("attack", attack.sample(SAMPLE_COUNT, seed)))
    table = pd.concat(tables, ignore_index=True)
    misclassified_queries = attack.views[attack.margins < 0]
    if table["correct"].all() and len(misclassified_queries) > 0:
        search_table = classify_viewpoints("search", misclassified_queries[:MAX_SHEET_IMAGES])
        table = pd.concat([table, search_table], ignore_index=True)

    label_text = f"{names[label_index]} ({label_index})"
    caption = f"Label: {label_text}. Two renders in each cell, without tilt or shift."
    return Audit(
        views=table,
        attack=attack,
        summary=_format_summary(table, label_text, attack),
        sphere=plot_sphere(table[table["kind"] == "sphere"], step, caption),
        sheet=_plot_contact_sheet(object, table, label_text, seed),
    )


def _sample_sphere_viewpoints(step: int, seed: int) -> torch.Tensor:
    """Sample `VIEWS_PER_CELL` viewpoints in each cell of a grid over azimuth and polar angle."""
    validate_integer("step", step, maximum=180)
    if 180 % step:
        raise ValueError(f"step must be a divisor of 180 degrees, got {step!r}")
    cell_origins = torch.cartesian_prod(torch.arange(-180, 180, step), torch.arange(0, 180, step))
    cell_ranges = replace(NATURAL, azimuth=(0, step), polar=(0, step))
    viewpoints = cell_ranges.sample(VIEWS_PER_CELL * len(cell_origins), seed)
    viewpoints[:, 1:3] += cell_origins.repeat(VIEWS_PER_CELL, 1)  # azimuth and polar angle
    return viewpoints


def _format_summary(table: pd.DataFrame, label_text: str, attack: Attack) -> str:
    lines = [f"{SUMMARY_HEADING} {label_text}, with 95% intervals:"]
    for kind, title in SUMMARY_TITLES.items():
        correct = table["correct"][table["kind"] == kind]
        mean, low, high = (100 * value for value in compute_confidence_interval(correct))
        lines.append(f"  {title:<19}{mean:4.0f}% [{low:.0f}, {high:.0f}], n = {len(correct)}")
    failures = table[~table["correct"]]
    if failures.empty:
        render_count = len(table) + attack.render_count
        lines.append(f"No failing view was found in {render_count} renders.")
        return "\n".join(lines)
    frequent_predictions = failures["taken_for"].value_counts().index[:3]
    lines.append(f"Most often taken for: {', '.join(frequent_predictions)}.")
    natural_rows = table[table["kind"] == "natural"]
    if natural_rows["correct"].mean() < MIN_NATURAL_ACCURACY:
        prediction = natural_rows["taken_for"][~natural_rows["correct"]].mode()[0]
        lines.append(
            f"The model fails on natural views too, mostly as {prediction}, so the viewpoint isn't "
            "the only cause. Check the label, and the up axis."
        )
    return "\n".join(lines)


def _plot_contact_sheet(
    renderable: Renderable, table: pd.DataFrame, label_text: str, seed: int
) -> Figure:
    """Plot misclassified renders, covering as many distinct predictions as possible."""
    failures = table[~table["correct"]].sample(frac=1, random_state=seed)
    if failures.empty:
        rows = table.tail(SHEET_COLUMN_COUNT)
        caption = f"No failing view was found. All of these pass for {label_text}."
    else:
        rank_within_class = failures.groupby("taken_for").cumcount()
        rows = failures.loc[rank_within_class.sort_values(kind="stable").index[:MAX_SHEET_IMAGES]]
        caption = f"Views of {label_text} that the model gets wrong, and what it took them for."
    titles = [
        f"{'✓' if row.correct else '✗'} {row.taken_for:.19} {row.confidence:.0%}\n"
        f"azimuth {row.azimuth:z.0f}°, polar {row.polar:z.0f}°"
        for row in rows.itertuples()
    ]
    images = renderable.render(rows[COORDINATES].to_numpy())
    return show(images, titles, SHEET_COLUMN_COUNT, caption)
