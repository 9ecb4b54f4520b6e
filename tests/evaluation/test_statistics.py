import numpy as np
import pandas as pd
import pytest

import fmc_utils as fmc
from fmc_utils.evaluation.statistics import compute_confidence_interval


def test_confidence_interval_of_booleans_matches_wilson_closed_form():
    assert compute_confidence_interval([True] * 10) == pytest.approx(
        (1, 10 / (10 + 1.959964**2), 1)
    )


def test_confidence_interval_of_numbers_matches_normal_approximation():
    values = np.random.default_rng(0).normal(size=400)
    mean, low, high = compute_confidence_interval(values)
    assert (mean - low, high - mean) == pytest.approx([1.96 * values.std() / 20] * 2, rel=0.1)
    assert compute_confidence_interval(values[::-1]) == pytest.approx((mean, low, high))


def test_summarize_is_invariant_to_repeated_rows():
    table = pd.DataFrame({"item": range(20), "method": "a", "correct": np.arange(20) < 15})
    summary = fmc.summarize(table, ["method"], ["correct"])
    assert (summary["mean"][0], summary["n"][0]) == (75, 20)
    assert fmc.summarize(pd.concat([table] * 8), ["method"], ["correct"]).equals(summary)


def test_summarize_rejects_a_missing_value():
    table = pd.DataFrame({"item": [0, 1], "method": "a", "error": [1.0, None]})
    with pytest.raises(ValueError, match="no 'error'"):
        fmc.summarize(table, ["method"], ["error"])


def test_summarize_median_renames_the_column_and_ignores_an_outlier():
    table = pd.DataFrame({"item": range(21), "method": "a", "error": [*range(20), 1000]})
    summary = fmc.summarize(table, ["method"], ["error"], median=True)
    assert "mean" not in summary
    assert summary["low"][0] < summary["median"][0] == 10


def test_ratio_resamples_in_pairs():
    assert fmc.ratio([2, 20, 6], [1, 10, 3]) == (2, 2, 2)


def make_paired_table():
    """Return scores in which "ours" exceeds "none" by exactly 2 on every item."""
    rows = [("a", "none", 10.0), ("b", "none", 50.0), ("b", "ours", 52.0), ("a", "ours", 12.0)]
    return pd.DataFrame(rows, columns=["item", "method", "score"])


@pytest.mark.parametrize(("reverse", "expected"), [(False, 2), (True, -2)])
def test_summarize_differences_pairs_rows_by_item(reverse, expected):
    table = make_paired_table()
    summary = fmc.summarize_differences(table, ["method"], ["score"], "none", reverse=reverse)
    assert summary.to_numpy().tolist() == [["ours", "score", expected, expected, expected, 2]]


def test_summarize_differences_reports_booleans_in_percentage_points():
    table = make_paired_table().assign(correct=[False, True, True, True])
    summary = fmc.summarize_differences(table, ["method"], ["correct"], "none")
    assert summary["mean"].tolist() == [50]


def test_summarize_differences_rejects_item_without_baseline():
    table = make_paired_table().iloc[1:]
    with pytest.raises(ValueError, match="score"):
        fmc.summarize_differences(table, ["method"], ["score"], "none")
