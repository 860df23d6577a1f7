"""Check the arguments that many calls share, and quote wrong ones in error messages."""

import operator
from typing import Any

from gradstore.errors import InvalidInputError


def brief(value: object, most: int = 300) -> str:
    """`repr(value)`, cut to `most` characters, without the cost of printing a huge string or integer."""
    if isinstance(value, int) and value.bit_length() > 4096:  # Python refuses to print these in decimal
        return f"<an integer of {value.bit_length()} bits>"
    text = repr(value[:most] if isinstance(value, str | bytes) else value)
    return text if len(text) <= most else f"{text[:most]}..."


def checked_count(name: str, value: Any, least: int, most: int | None = None) -> int | None:
    """Return the optional argument `name` as a Python integer from `least` to `most`."""
    if value is None:
        return None
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_integer or (count := operator.index(value)) < least or (most and count > most):
        allowed = f"from {least} to {most}" if most else f"from {least} up"
        raise InvalidInputError(f"{name} must be an integer {allowed}, not {brief(value, 40)}")
    return count


def check_seconds(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e10:
        raise InvalidInputError(f"{name} must be a number of seconds from 0 up, not {brief(value, 40)}")


def check_step_range(start: int | None, stop: int | None) -> None:
    for bound in (start, stop):
        if bound is not None and not (hasattr(bound, "__index__") and bound >= 0):
            raise InvalidInputError(f"start and stop are steps, which are integers from 0 up; {bound!r} is not")
