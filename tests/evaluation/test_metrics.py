import numpy as np
import pytest

import fmc_utils as fmc

LOG_2 = np.log(2)


def test_cast_scores_matches_closed_form():
    angle = np.degrees(np.arccos(4 / np.sqrt(3 * 6)))  # between (1, 1, 1) and (2, 1, 1)
    expected = {"chroma_error": LOG_2, "light_error": angle}
    assert fmc.cast_scores((-LOG_2, 0), (0, 0)) == pytest.approx(expected)
    assert max(fmc.cast_scores((0.3, -0.2), (-0.3, 0.2)).values()) == 0


@pytest.mark.parametrize(("turn", "applied", "error"), [(45, 315, 0), (350, 0, 10), (90, 90, 180)])
def test_pose_scores_wraps_the_error_at_360_degrees(turn, applied, error):
    scores = fmc.pose_scores(turn, applied)
    assert (scores["error"], scores["exact"]) == (error, error == 0)
