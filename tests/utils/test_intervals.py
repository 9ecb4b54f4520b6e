import math

import pytest

from fmc_utils.utils.intervals import compute_wilson_interval


@pytest.mark.parametrize("success_count", [0, 7, 20])
def test_compute_wilson_interval_matches_closed_form(success_count):
    trial_count = 20
    z = 1.959964
    center = (success_count + z**2 / 2) / (trial_count + z**2)
    variance = success_count * (trial_count - success_count) / trial_count + z**2 / 4
    radius = z * math.sqrt(variance) / (trial_count + z**2)

    actual = compute_wilson_interval(success_count, trial_count)

    assert actual == pytest.approx((center - radius, center + radius), abs=1e-6)
