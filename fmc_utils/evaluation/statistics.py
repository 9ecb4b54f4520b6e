"""Means, medians and ratios with 95% confidence intervals.

The sampling unit is the item, since the rows of one item are not independent.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from fmc_utils.utils.intervals import compute_wilson_interval
from fmc_utils.utils.process_state import suppress_warnings

BOOTSTRAP_RESAMPLE_COUNT = 2000
BOOTSTRAP_BATCH_SIZE = 100

type Statistic = Callable[..., np.ndarray]  # reduces its arrays along the keyword argument `axis`


def compute_confidence_interval(
    values: ArrayLike, median: bool = False
) -> tuple[float, float, float]:
    """Compute a sample's mean or median, with its 95% confidence interval.

    Args:
        values: Independent observations [N]. Booleans get the Wilson interval, and numbers get
            a percentile bootstrap with a fixed seed. Their order has no effect.
        median: Whether to estimate the median instead of the mean. Ignored for Booleans.

    Returns:
        The estimate, the lower bound and the upper bound. A bootstrap's bounds are NaN if N < 2.
    """
    array = np.asarray(values)
    if array.dtype == bool:
        low, high = compute_wilson_interval(int(array.sum()), len(array))
        return float(array.mean()), low, high
    if median:
        return _compute_bootstrap_interval(np.median, np.sort(array))
    return _compute_bootstrap_interval(np.mean, np.sort(array))


def ratio(top: ArrayLike, bottom: ArrayLike) -> tuple[float, float, float]:
    """Compute the ratio of two sums, with its 95% interval from a paired bootstrap.

    Args:
        top: The terms of the numerator [N], one per item.
        bottom: The terms of the denominator [N], for the same items in the same order.

    Returns:
        `sum(top) / sum(bottom)`, the lower bound and the upper bound. The bounds are NaN if N < 2.

    Raises:
        ValueError: If the lengths of `top` and `bottom` are incompatible.
    """
    with suppress_warnings(RuntimeWarning):  # 0 / 0 gives NaN
        return _compute_bootstrap_interval(_divide_sums, top, bottom)


def _divide_sums(numerators: np.ndarray, denominators: np.ndarray, axis: int) -> np.ndarray:
    return numerators.sum(axis) / denominators.sum(axis)


def _compute_bootstrap_interval(
    statistic: Statistic, *columns: ArrayLike
) -> tuple[float, float, float]:
    """Return `statistic` of the paired `columns`, and the bounds of its 95% interval."""
    arrays = [np.asarray(column, dtype=float) for column in columns]
    estimate = float(statistic(*arrays, axis=0))
    if len(arrays[0]) < 2:
        return estimate, np.nan, np.nan
    result = stats.bootstrap(
        arrays,
        statistic,
        n_resamples=BOOTSTRAP_RESAMPLE_COUNT,
        batch=BOOTSTRAP_BATCH_SIZE,
        paired=True,
        method="percentile",
        rng=0,
    )
    low, high = result.confidence_interval
    return estimate, float(low), float(high)


def summarize(
    table: pd.DataFrame,
    by: Sequence[str],
    values: Sequence[str],
    paper: Mapping[tuple[Hashable, ...], Sequence[float]] | None = None,
    median: bool = False,
) -> pd.DataFrame:
    """Compute each group's mean or median over items, with its 95% confidence interval.

    An item's rows within a group are averaged first. The interval is Wilson's if the column is
    Boolean and each item's rows agree, and otherwise a percentile bootstrap with a fixed seed.

    Args:
        table: Per-item results, as from `Run.map`, with the column `item` and those in `by` and
            `values`.
        by: The columns that define the groups.
        values: The columns to summarize. Boolean columns are reported in percent.
        paper: Published results for some groups. A key holds a group's values of `by`, and its
            numbers are in the order of `values`.
        median: Whether to estimate the median over items instead of the mean.

    Returns:
        One row per group and entry of `values`, in order of first appearance. The columns are
        those in `by`, `measure` (the entry of `values`), `mean` or `median`, `low`, `high`, `n`
        (the number of items) and, if `paper` is given, `paper` (NaN where there is none).

    Raises:
        ValueError: If a column in `values` has a missing value.
    """
    rows = []
    for key, group in table.groupby(list(by), sort=False, dropna=False):
        published_results = dict(zip(values, (paper or {}).get(key, ()), strict=False))
        for measure in values:
            if group[measure].isna().any():
                raise ValueError(
                    f"table must have no missing values, got a row with no {measure!r} "
                    f"in group {key}."
                )
            item_means = group.groupby("item")[measure].mean()
            is_boolean = group[measure].dtype == bool
            if is_boolean and item_means.isin([0, 1]).all():
                item_means = item_means == 1
            scale = 100 if is_boolean else 1
            interval = [scale * value for value in compute_confidence_interval(item_means, median)]
            published_result = published_results.get(measure, np.nan)
            rows.append([*key, measure, *interval, len(item_means), published_result])
    estimate_column = "median" if median else "mean"
    columns = [*by, "measure", estimate_column, "low", "high", "n", "paper"]
    summary = pd.DataFrame(rows, columns=columns)
    return summary if paper else summary.drop(columns="paper")


def summarize_differences(
    table: pd.DataFrame,
    by: Sequence[str],
    values: Sequence[str],
    baseline: str,
    *,
    column: str = "method",
    reverse: bool = False,
) -> pd.DataFrame:
    """Summarize each method's difference from a baseline, paired by item.

    An item's rows within a group are averaged first. Each mean is then paired with the baseline's
    mean for the same item and the same values of the other columns in `by`.

    Args:
        table: Per-item results, with the column `item` and those in `by` and `values`.
        by: The columns that define the groups. They must include `column`.
        values: The columns to compare. Differences of Boolean columns are in percentage points.
        baseline: The value of `column` that marks the baseline's rows.
        column: The column that names the methods.
        reverse: If True, compute baseline minus method instead of method minus baseline.

    Returns:
        A table in the format of `summarize`, without the baseline's own rows. Groups are in the
        order of their first appearance in `table`.

    Raises:
        ValueError: If `by` lacks `column`, or an item has no value or no baseline to pair with.
    """
    if column not in by:
        raise ValueError(f"by must include column {column!r}, got {list(by)!r}")
    scales = [100 if table[value].dtype == bool else 1 for value in values]
    groups = table.groupby([*by, "item"], sort=False, dropna=False)
    item_means = groups[list(values)].mean(skipna=False) * scales

    is_baseline = item_means.index.get_level_values(column) == baseline
    method_means = item_means[~is_baseline]
    baseline_means = item_means[is_baseline].droplevel(column)
    paired_means = baseline_means.reindex(method_means.index.droplevel(column)).to_numpy()
    differences = paired_means - method_means if reverse else method_means - paired_means
    return summarize(differences.reset_index(), by, values)


def get_point_estimates(summary: pd.DataFrame) -> pd.Series:
    """Return the `median` column of a summary if it has one, and otherwise its `mean` column."""
    return summary["median" if "median" in summary else "mean"]


def tabulate(
    summary: pd.DataFrame, rows: str | list[str], columns: str | list[str]
) -> pd.DataFrame:
    """Pivot a summary into a table of formatted intervals.

    Args:
        summary: A table in the format of `summarize`.
        rows: The column or columns of `summary` that become the index.
        columns: The column or columns of `summary` that become the columns.

    Returns:
        A table of strings such as "75.0 [53.1, 88.8]", followed by "; paper 72.0" where there is
        a published result. A cell shows the first matching row of `summary`, or "" if none does.
    """
    intervals = zip(get_point_estimates(summary), summary["low"], summary["high"], strict=True)
    cells = [f"{estimate:z.1f} [{low:z.1f}, {high:z.1f}]" for estimate, low, high in intervals]
    if "paper" in summary:
        cells = [
            cell if pd.isna(published_result) else f"{cell}; paper {published_result}"
            for cell, published_result in zip(cells, summary["paper"], strict=True)
        ]
    table = summary.assign(text=cells).pivot_table(
        values="text", index=rows, columns=columns, aggfunc="first", sort=False
    )
    return table.fillna("")
