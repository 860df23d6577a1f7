"""Check the numbers that users give as options."""

import math
import sys
from numbers import Real
from typing import Any

from gradstore.errors import InvalidInputError
from gradstore.runtime.text import as_text


def number(name: str, value: Any, words: str, least: float = -math.inf, most: float = math.inf) -> float:
    """`value` as a float, if it is finite and within the bounds, which `words` describe."""
    fits = isinstance(value, Real) and (not isinstance(value, int) or abs(value) <= sys.float_info.max)
    if not fits or not math.isfinite(value) or not least <= value <= most:
        shown = repr(value) if isinstance(value, str) else as_text(value)
        raise InvalidInputError(f"{name} must be a finite number {words}".rstrip() + f", not {shown:.80}")
    return float(value)
