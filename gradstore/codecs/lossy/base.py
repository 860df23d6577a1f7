"""What a lossy codec is: two methods between finite floats and a few named arrays, its *parts*.

All else is done for it, in `message`: non-finite values, dtypes, feedback, entropy coding and measuring the error.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from gradstore.codecs.base import Codec
from gradstore.errors import CorruptError
from gradstore.values.dtypes import Array

Parts = Mapping[str, Array]
Shape = tuple[int, ...]

BASE = "base"
"""A codec that lists `Hints.base` as this part gets it back in `decompress`. It is linked to, not stored again."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Hints:
    """What `compress` may use besides the values."""

    seed: int = 0
    """A random codec has an option `seed`. Where that is None, this differs with the step, the name and the values."""
    earlier: Parts = field(default_factory=dict)
    """The codec's `warm_parts` from the step before, where there are any. Their shapes may no longer fit."""
    base: Array | None = None
    """For a codec that `predicts`: what the step before decoded to, where that is likely to help."""
    feedback: bool = False
    """Whether what is lost now will be sent later, which needs an error below the input."""

    def generator(self) -> np.random.Generator:
        """For `compress` only: NumPy's streams may change, and `decompress` must not."""
        return np.random.default_rng(self.seed)


class Sparse(NamedTuple):
    """A tensor that is zero but for `values` at the flat `indices`. Under feedback it is cheap to apply."""

    indices: Array
    values: Array


class LossyCodec(Codec):
    """Subclass it as a frozen dataclass with an `id`, and pass the class to `register`."""

    contractive: ClassVar[bool] = False
    """Whether the error is known to stay below the input. If not, feedback damps the output so that it does."""
    predicts: ClassVar[bool] = False
    """Whether it wants `Hints.base`. If so it is given the whole values under ef21 too, and not their difference."""
    warm_parts: ClassVar[tuple[str, ...]] = ()
    """The parts that it wants back at the next step, as `Hints.earlier`."""

    # These two and `_misses` are for the built-in codecs alone: not every combination with the others works.
    _ignores_places: ClassVar[bool] = False
    """If so, non-finite values are cut out of a flat copy; otherwise zeros stand in for them."""
    _promises_error: ClassVar[bool] = False
    """Whether it promises nothing but a small error, so that an exact coding will do where that is smaller."""

    def compress(self, values: Array, hints: Hints) -> Parts | None:
        """The parts of a tensor, or None to have it stored exactly.

        `values` are read-only, finite, not empty, and float32 or, if the tensor is, float64.
        """
        raise NotImplementedError

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Array | Sparse:
        """The floats that the parts stand for, with the same bits on every machine. It sees none of the options."""
        raise NotImplementedError

    @staticmethod
    def derived(parts: Parts, shape: Shape) -> Parts:
        """Further parts for people to look at, which follow from the stored ones."""
        return {}

    def _misses(self, values: Array, decoded: Array) -> Array | None:
        """A mask of the values that came out too wrong once rounded to the tensor's dtype; those are kept exactly."""
        return None


def part(parts: Parts, name: str, kinds: str, shape: tuple[int | None, ...]) -> Array:
    """A stored part, if its dtype is of one of NumPy's `kinds` and it has that shape; None stands for any length."""
    found = parts.get(name)
    if found is None or found.dtype.kind not in kinds or not (found.shape == shape or _fits(found.shape, shape)):
        raise CorruptError(f"its part {name!r} is missing, or has the wrong type or shape")
    return found


def _fits(shape: Shape, wanted: tuple[int | None, ...]) -> bool:
    return len(shape) == len(wanted) and all(want in (None, has) for want, has in zip(wanted, shape, strict=True))


def share_of(size: int, ratio: float) -> int:
    """The nearest whole number, but at least one."""
    return max(round(size * ratio), 1)
