import numpy as np
import pytest

from fmc_utils.utils.validation import validate_integer


@pytest.mark.parametrize("value", [1, 5, np.int64(3)])
def test_validate_integer_accepts_values_within_inclusive_bounds(value):
    validate_integer("steps", value, minimum=1, maximum=5)


@pytest.mark.parametrize(
    ("value", "bounds", "expected"),
    [
        (-1, {"minimum": 0}, "steps must be a non-negative integer, got -1"),
        (0, {}, "steps must be a positive integer, got 0"),
        (1, {"minimum": 2}, "steps must be an integer of at least 2, got 1"),
        (6, {"maximum": 5}, "steps must be an integer from 1 to 5, got 6"),
        (2.0, {}, "steps must be a positive integer, got 2.0"),
        ("2", {}, "steps must be a positive integer, got '2'"),
        (None, {}, "steps must be a positive integer, got None"),
    ],
)
def test_validate_integer_names_parameter_constraint_and_value(value, bounds, expected):
    with pytest.raises(ValueError) as error:
        validate_integer("steps", value, **bounds)
    assert str(error.value) == expected
