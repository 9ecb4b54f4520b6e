"""Figures in a common style.

Each function returns a figure that pyplot doesn't manage, so a notebook displays it only as a
cell's result. The figure's label holds its caption, which `Run.save` writes to a text file.
"""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import cycle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.typing import ColorType
from PIL import Image

from fmc_utils.evaluation.statistics import get_point_estimates, tabulate
from fmc_utils.images.io import ImageLike, Images, as_batch, to_pil

BLUE, ORANGE, GREEN, RED, PURPLE, BROWN, PINK, GRAY, YELLOW, SKY = sns.color_palette("colorblind")
METHOD_COLORS: dict[str, ColorType] = {
    "none": GRAY,
    "averaging": PURPLE,
    "gray-world": PURPLE,
    "white-patch": GREEN,
    "white-patch, 99th percentile": YELLOW,
    "mid-gray": GREEN,
    "FMC": ORANGE,
    "FMC, tuned": PINK,
    "FMC, α = 0.59": BROWN,
    "PRLC": GREEN,
    "PRLC, with ResNet-50": GREEN,
    "PRLC, with ViT": PURPLE,
    "random views": GRAY,
    "ViewFool": PURPLE,
    "GMVFool": ORANGE,
    "standard": (0.25, 0.25, 0.25),
    "restricted": YELLOW,
    "natural views": GREEN,
    "VIAT": ORANGE,
    "nearest training view": GRAY,
    "random order": GRAY,
    "random candidate": YELLOW,
    "softmax entropy": GREEN,
    "true label (oracle)": (0.0, 0.0, 0.0),
    "ours": BLUE,
    "ours, refitted": BLUE,
    "ours, no gate": SKY,
    "ours, tuned": SKY,
    "oracle": (0.0, 0.0, 0.0),
}
FALLBACK_COLORS = (GREEN, RED, BROWN, PINK, YELLOW)
AXIS_LABELS = {
    "exact": "exact pose (%)",
    "within_45": "within 45° (%)",
    "within_5": "within 5° (%)",
    "error": "mean error (°)",
    "success": "fresh views that fool the model (%)",
    "entropy": "entropy (nats)",
    "cut": "views that cut the object off (%)",
    "mask_map": "mask mAP (%)",
    "map_gain": "mask mAP above none (points)",
    "box_map": "box mAP (%)",
    "box_map_gain": "box mAP above none (points)",
    "chroma_error": "median log-chroma error",
    "gamma_error": "median error in log γ",
    "light_error": "median error of the light (°)",
}
STYLE: dict = {**sns.axes_style("whitegrid"), "font.size": 9, "text.parse_math": False}

# Lengths are in inches.
FIGURE_WIDTH = 11
CAPTION_HEIGHT = 0.5
CAPTION_CHARACTERS_PER_INCH = 16
MAX_IMAGE_WIDTH = 2.6
IMAGE_TITLE_HEIGHT = 0.3
MAX_IMAGE_PIXELS = (512, 512)
MAX_PANELS_PER_ROW = 3
COLOR_RANGE_FACTOR = 1.6  # keeps a heatmap's cells light enough for dark annotations


def show(
    images: Images, titles: Iterable[object] = (), columns: int = 8, caption: str = ""
) -> Figure:
    """Draw images in a grid.

    Args:
        images: One image, a batch [B, 3, H, W] in [0, 1], or a list of tensors, arrays, PIL
            images or paths. Each is downscaled to at most 512 pixels a side.
        titles: The titles, in the order of `images`. A title that starts with ✗ is red.
        columns: The maximum number of images per row.
        caption: The text below the figure.

    Returns:
        The figure.

    Raises:
        ValueError: If an image is invalid.
    """
    batch, _ = as_batch(images)
    column_count = min(columns, len(batch))
    row_count = math.ceil(len(batch) / column_count)
    image_width = min(MAX_IMAGE_WIDTH, FIGURE_WIDTH / column_count)
    size = (image_width * column_count, (image_width + IMAGE_TITLE_HEIGHT) * row_count)
    with _create_figure(row_count, column_count, size, caption) as (figure, axes):
        for axis in axes.flat:
            axis.set_axis_off()
        for axis, image in zip(axes.flat, batch, strict=False):
            axis.imshow(create_thumbnail(image))
        for axis, title in zip(axes.flat, map(str, titles), strict=False):
            axis.set_title(title, size=9, color=RED if title.startswith("✗") else "0.1")
    return figure


def create_thumbnail(image: ImageLike) -> Image.Image:
    """Return an 8-bit copy of `image`, downscaled to at most 512 pixels a side."""
    pil_image = to_pil(image)
    pil_image.thumbnail(MAX_IMAGE_PIXELS)
    return pil_image


def plot_lines(
    summary: pd.DataFrame,
    x: str,
    xlabel: str,
    ylabel: str | None,
    caption: str,
    log_x: bool = False,
) -> Figure:
    """Plot a summary as curves: one panel per measure, and one line and interval band per method.

    Args:
        summary: A table in the format of `summarize`, with the columns `method` and `x`. A method
            whose name contains "oracle" gets a dashed line.
        x: The name of the numeric column on the x axis. Each of its values gets a tick.
        xlabel: The label of the x axis.
        ylabel: The label of every y axis. If None, each panel is labelled by its measure.
        caption: The text below the figure.
        log_x: Whether the x axis is logarithmic.

    Returns:
        The figure, with up to three panels per row.
    """
    panels = summary.groupby("measure", sort=False)
    colors = _assign_colors(summary["method"].unique())
    column_count = min(MAX_PANELS_PER_ROW, panels.ngroups)
    row_count = math.ceil(panels.ngroups / column_count)
    size = (FIGURE_WIDTH, 0.8 + 3 * row_count)
    with _create_figure(row_count, column_count, size, caption) as (figure, axes):
        for axis in axes.flat[panels.ngroups :]:
            axis.set_axis_off()
        for axis, (measure, panel) in zip(axes.flat, panels, strict=False):
            for method, rows in panel.groupby("method", sort=False):
                rows = rows.sort_values(x)
                estimates = get_point_estimates(rows)
                color = colors[str(method)]
                line_format = "--" if "oracle" in str(method) else "o-"
                axis.plot(rows[x], estimates, line_format, color=color, markersize=3, label=method)
                axis.fill_between(rows[x], rows["low"], rows["high"], color=color, alpha=0.1, lw=0)
            ticks = panel[x].unique()
            if log_x:
                axis.set_xscale("log")
                axis.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
                axis.minorticks_off()
            panel_ylabel = ylabel or AXIS_LABELS.get(str(measure), measure)
            axis.set(title=measure, xlabel=xlabel, ylabel=panel_ylabel, xticks=ticks)
    return figure


def plot_dots(
    summary: pd.DataFrame, row: str, caption: str, units: Mapping[str, str] | str = AXIS_LABELS
) -> Figure:
    """Plot a summary as dots with intervals: one panel per measure, and one dot per method.

    Args:
        summary: A table in the format of `summarize`, with the columns `method` and `row`. Its
            `paper` column, if any, is drawn as crosses.
        row: The name of the column whose values divide the y axis into labelled groups.
        caption: The text below the figure.
        units: The x axis label for each measure, or a string to append to every measure's name.
            A measure that the mapping lacks is labelled by its name.

    Returns:
        The figure, with its panels in one row.
    """
    panels = summary.groupby("measure", sort=False)
    colors = _assign_colors(summary["method"].unique())
    positions = _compute_dot_positions(summary, row)
    group_positions = positions.groupby(row, sort=False)["y"]
    group_centers = group_positions.mean()
    separator_positions = group_positions.min().iloc[1:] - 1
    max_position = positions["y"].max()
    size = (FIGURE_WIDTH, 1.3 + 0.19 * (max_position + 2))
    with _create_figure(1, panels.ngroups, size, caption) as (figure, axes):
        for axis, (measure, panel) in zip(axes[0], panels, strict=True):
            panel = panel.merge(positions)
            for method, rows in panel.groupby("method", sort=False):
                estimates = get_point_estimates(rows)
                color = colors[str(method)]
                axis.hlines(rows["y"], rows["low"], rows["high"], color=color)
                axis.plot(estimates, rows["y"], "o", color=color, markersize=5, label=method)
            if "paper" in panel:
                axis.plot(panel["paper"], panel["y"], "x", color=RED, label="the paper's figure")
            xlabel = f"{measure} {units}" if isinstance(units, str) else units.get(measure, measure)
            tick_labels = group_centers.index if axis is axes[0, 0] else [""] * len(group_centers)
            axis.set_yticks(group_centers, tick_labels)
            axis.set(xlabel=xlabel, ylim=(max_position + 1, -1))
            axis.grid(False, axis="y")
            for position in separator_positions:
                axis.axhline(position, color="0.8", linewidth=0.8)
    return figure


def plot_grid(
    summary: pd.DataFrame, row: str, column: str, label: str, caption: str, diverging: bool = False
) -> Figure:
    """Plot a summary as heatmaps, annotated with means and intervals: one panel per measure.

    Args:
        summary: A table of means in the format of `summarize`, with the columns `row` and `column`.
        row: The name of the column whose values become the heatmap's rows.
        column: The name of the column whose values become the heatmap's columns.
        label: The quantity and its unit, for the panel titles.
        caption: The text below the figure.
        diverging: Whether to use a red-to-blue colormap with white at zero, for signed values.

    Returns:
        The figure. Its panels share one color scale.
    """
    panels = summary.groupby("measure", sort=False)
    color_limit = COLOR_RANGE_FACTOR * summary["mean"].abs().max()
    width = FIGURE_WIDTH if panels.ngroups > 1 else 8
    height = 1.2 + 0.38 * summary[row].nunique()
    with _create_figure(1, panels.ngroups, (width, height), caption) as (figure, axes):
        for axis, (measure, panel) in zip(axes[0], panels, strict=True):
            means = panel.pivot_table("mean", row, column, sort=False)
            annotations = tabulate(panel, row, column).replace(r" \[", "\n[", regex=True)
            sns.heatmap(
                means,
                annot=annotations.values,
                fmt="",
                annot_kws={"size": 7.5, "color": "0.1"},
                cmap="RdBu" if diverging else "Blues",
                vmin=-color_limit if diverging else 0,
                vmax=color_limit,
                cbar=False,
                linewidths=1,
                yticklabels=axis is axes[0, 0],
                ax=axis,
            )
            title = f"{measure}: {label}" if panels.ngroups > 1 else label
            axis.set(title=title, ylabel="")
            axis.tick_params(rotation=0)
    return figure


def plot_sphere(views: pd.DataFrame, step: int, caption: str) -> Figure:
    """Plot a classifier's accuracy over the sphere of viewpoints, as an equirectangular map.

    Args:
        views: One row per render, with the columns `azimuth` (−180° to 180°), `polar` (0° from
            above to 180° from below) and the Boolean `correct`. Every cell must have a render.
        step: The side of a cell, in degrees.
        caption: The text below the figure.

    Returns:
        The figure.
    """
    cells = (views[["polar", "azimuth"]] // step * step).astype(int)
    accuracies = 100 * views["correct"].groupby([cells["polar"], cells["azimuth"]]).mean().unstack()
    with _create_figure(1, 1, (9, 4.4), caption) as (figure, axes):
        axis = axes[0, 0]
        image = axis.imshow(accuracies, extent=(-180, 180, 180, 0), cmap="RdBu", vmin=-10, vmax=110)
        figure.colorbar(image, label="accuracy (%)").ax.set_ylim(0, 100)
        axis.set_xticks(range(-180, 181, 90), ["−180\nback", "−90", "0\nfront", "90", "180\nback"])
        axis.set_yticks(range(0, 181, 45), ["above 0", "45", "level 90", "135", "below 180"])
        axis.set(xlabel="azimuth (°)", ylabel="polar angle (°)")
        axis.grid(False)
    return figure


def plot_landscape(points: pd.DataFrame, caption: str) -> Figure:
    """Plot an energy over the `ColorCast` parameters, with a search's path and the predictions.

    Args:
        points: A table with the log-chroma columns `u` and `v`, `energy` and `role`. Rows with the
            role "grid" define the contours, and "tried" rows are the search's evaluations, in
            order. Any other role names a method, and its row holds that method's prediction.
        caption: The text below the figure.

    Returns:
        The figure.

    Raises:
        KeyError: If no row has the role "grid", or none has the role "tried".
    """
    points_by_role = dict(list(points.groupby("role", sort=False)))
    grid = points_by_role.pop("grid")
    path = points_by_role.pop("tried")
    colors = _assign_colors(map(str, points_by_role))
    with _create_figure(1, 1, (7.5, 6), caption) as (figure, axes):
        axis = axes[0, 0]
        contours = axis.tricontourf(grid["u"], grid["v"], grid["energy"], levels=14, cmap="Greys_r")
        figure.colorbar(contours, label="energy (dark is more typical)")
        axis.plot(path["u"], path["v"], color=ORANGE, alpha=0.35, linewidth=0.8)
        sizes = range(6, 6 + 2 * len(path), 2)
        axis.scatter(path["u"], path["v"], sizes, color=ORANGE, label="tried (later is larger)")
        for method, rows in points_by_role.items():
            axis.plot(
                rows["u"],
                rows["v"],
                "P" if method == "oracle" else "*",
                color=colors[str(method)],
                markersize=15,
                markeredgecolor="white",
                label=method,
                clip_on=False,
            )
        axis.set(xlabel="u applied (log G/R)", ylabel="v applied (log G/B)", aspect="equal")
        axis.grid(False)
    return figure


@contextmanager
def _create_figure(
    row_count: int, column_count: int, size: tuple[float, float], caption: str
) -> Iterator[tuple[Figure, np.ndarray]]:
    """Create a styled figure, and on exit add the first panel's legend above all panels.

    Args:
        row_count: The number of rows of panels.
        column_count: The number of columns of panels.
        size: The width and height in inches, excluding the caption.
        caption: The text below the panels, or "" for none.

    Yields:
        The figure, and its axes as an array [row_count, column_count].
    """
    width, height = size
    if caption:
        height += CAPTION_HEIGHT
    with plt.rc_context(STYLE):
        figure, axes = plt.subplots(row_count, column_count, figsize=(width, height), squeeze=False)
        plt.close(figure)  # otherwise a notebook displays it twice
        figure.set_layout_engine("constrained")
        figure.set_label(caption)
        if caption:
            lines = textwrap.wrap(caption, int(width * CAPTION_CHARACTERS_PER_INCH))
            figure.supxlabel("\n".join(lines), x=0.01, ha="left", size=8, color="0.25")
        yield figure, axes
        handles, labels = axes[0, 0].get_legend_handles_labels()
        if labels:
            figure.legend(handles, labels, loc="outside upper center", ncols=8, frameon=False)


def _assign_colors(methods: Iterable[str]) -> dict[str, ColorType]:
    """Return `METHOD_COLORS`, extended with a fallback color for each unlisted method."""
    unlisted_methods = [method for method in methods if method not in METHOD_COLORS]
    return METHOD_COLORS | dict(zip(unlisted_methods, cycle(FALLBACK_COLORS), strict=False))


def _compute_dot_positions(summary: pd.DataFrame, group_column: str) -> pd.DataFrame:
    """Return the position `y` of each group and method, with a gap of one between groups."""
    positions = summary[[group_column, "method"]].drop_duplicates()
    group_indices = {name: index for index, name in enumerate(positions[group_column].unique())}
    positions = positions.sort_values(
        group_column, key=lambda names: names.map(group_indices), kind="stable"
    )
    positions["y"] = positions[group_column].map(group_indices) + list(range(len(positions)))
    return positions
