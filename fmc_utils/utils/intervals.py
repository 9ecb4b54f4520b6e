"""The confidence interval of a proportion, which probe fitting and evaluation both report."""

from scipy.stats import binomtest


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Compute the 95% Wilson score interval of a binomial proportion.

    Args:
        success_count: The number of successes, from 0 to `trial_count`.
        trial_count: The number of trials, at least 1.

    Returns:
        The lower and upper bounds, as fractions in [0, 1].

    Raises:
        ValueError: If a count is out of range.
    """
    low, high = binomtest(success_count, trial_count).proportion_ci(method="wilson")
    return float(low), float(high)
