"""Validation of arguments, with uniform error messages."""

from numbers import Integral


def validate_integer(
    name: str, value: object, *, minimum: int = 1, maximum: int | None = None
) -> None:
    """Check that an argument is an integer within inclusive bounds.

    Args:
        name: The parameter's name, for the error message.
        value: The argument. Python and NumPy integers are accepted; floats such as 2.0 are not.
        minimum: The smallest valid value.
        maximum: The largest valid value, or None for no upper bound.

    Raises:
        ValueError: If `value` is not an integer, or is out of bounds.
    """
    if isinstance(value, Integral):
        number = int(value)
        if number >= minimum and (maximum is None or number <= maximum):
            return
    raise ValueError(f"{name} must be {_describe_bounds(minimum, maximum)}, got {value!r}")


def _describe_bounds(minimum: int, maximum: int | None) -> str:
    if maximum is not None:
        return f"an integer from {minimum} to {maximum}"
    if minimum == 0:
        return "a non-negative integer"
    if minimum == 1:
        return "a positive integer"
    return f"an integer of at least {minimum}"
