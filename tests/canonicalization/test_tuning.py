import pytest

import fmc_utils as fmc


def test_tune_finds_a_known_optimum_with_weights_of_different_scales():
    calls = []

    def score(a, b):
        calls.append((a, b))
        return -((a - 0.3) ** 2) - ((b - 700) / 1000) ** 2

    weights = fmc.tune(score, {"a": (0, 1), "b": (0, 1000)}, steps=60)
    assert len(calls) == 60
    assert weights == pytest.approx({"a": 0.3, "b": 700}, rel=0.15)


def test_tune_deterministically_selects_the_center_of_a_plateau():
    weights = [fmc.tune(lambda a: 0.2 < a < 0.6, {"a": (0, 1)}, steps=60) for _ in range(2)]
    assert weights[0] == weights[1] == pytest.approx({"a": 0.4}, abs=0.08)


def test_tune_never_scores_below_start():
    weights = fmc.tune(lambda a: abs(a - 1.31) < 1e-9, {"a": (0, 1)}, steps=15, start={"a": 1.31})
    assert weights == pytest.approx({"a": 1.31})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": {"a": (1, 1)}}, "low < high"),
        ({"steps": 0}, "steps"),
        ({"start": {"b": 0}}, "start"),
        ({"score": lambda a: float("nan")}, "is nan"),
    ],
)
def test_tune_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        fmc.tune(**{"score": lambda a: a, "bounds": {"a": (0, 1)}} | arguments)
