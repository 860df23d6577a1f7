"""Check a codec's options, and give them plain types, so that equal codecs print alike."""

import math
import sys
from numbers import Integral, Real
from typing import Any, NoReturn

from gradstore.codecs.base import Codec
from gradstore.errors import InvalidInputError

MAX_SEED = (1 << 64) - 1


def refuse(codec: Codec, name: str, wanted: str) -> NoReturn:
    raise InvalidInputError(f"{codec.id}: {name} must be {wanted}, not {getattr(codec, name)!r:.80}")


def integer(codec: Codec, name: str, least: int, most: int | None = None) -> None:
    value = getattr(codec, name)
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) <= (most or math.inf):
        refuse(codec, name, f"an integer from {least} {f'to {most}' if most else 'up'}")
    object.__setattr__(codec, name, int(value))


def positive(codec: Codec, name: str, most: float = math.inf, zero: bool = False) -> None:
    value = getattr(codec, name)
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    number: Any = value.item() if hasattr(value, "item") and is_number else value
    if not is_number or not 0 <= number <= min(most, sys.float_info.max) or not (number or zero):
        limit = "" if most == math.inf else f", and at most {most:g}"
        refuse(codec, name, f"a finite number {'from 0 up' if zero else 'above 0'}{limit}")
    object.__setattr__(codec, name, float(value))


def seed(codec: Codec) -> None:
    if vars(codec)["seed"] is not None:
        integer(codec, "seed", 0, MAX_SEED)


def one_of(codec: Codec, first: str, second: str) -> str:
    """Which of two options was given."""
    given = [name for name in (first, second) if getattr(codec, name) is not None]
    if len(given) != 1:
        raise InvalidInputError(f"{codec.id} takes either {first}= or {second}=, such as {codec.id}:{first}=0.01")
    return given[0]
