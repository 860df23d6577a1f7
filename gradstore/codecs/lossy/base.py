"""The interface of a lossy codec, and helpers that the built-in lossy codecs share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, NamedTuple

import numpy as np

from gradstore.codecs.base import Codec, IntRange
from gradstore.errors import CorruptError
from gradstore.runtime.deferred import deferred_kernel
from gradstore.values.dtypes import Array

Parts = Mapping[str, Array]
Shape = tuple[int, ...]
Seed = Annotated[int | None, IntRange(0, 2**64 - 1)]

u64 = np.uint64

BASE = "base"
"""A codec that returns `Hints.base` under this part name gets it back in `decompress`. Only a link is stored."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Hints:
    """The context that `LossyCodec.compress` receives with the values."""

    seed: int = 0
    """The seed to use. If the codec's `seed` option is None, it is derived from the step, the name and the values."""
    earlier: Parts = field(default_factory=dict)
    """The codec's `warm_parts` from the previous step, if any. Their shapes may no longer match."""
    base: Array | None = None
    """For a codec that `predicts`: the previous step's decoded values, if they are likely to help."""
    feedback: bool = False
    """Whether error feedback is on. Feedback converges only if the error is smaller than the input."""

    def generator(self) -> np.random.Generator:
        """A generator seeded with `seed`. Never use one in `decompress`: NumPy's random streams may change."""
        return np.random.default_rng(self.seed)


class Sparse(NamedTuple):
    """A result of `decompress` that is zero except for `values` at the increasing flat `indices`."""

    indices: Array
    values: Array


class LossyCodec(Codec):
    """The base class of lossy codecs, which map finite floats to a few named arrays (*parts*) and back.

    gradstore handles dtypes, non-finite values, error feedback, entropy coding and measuring the error.

        @gradstore.codecs.register
        @dataclass(frozen=True)
        class Integers(LossyCodec):
            id = "acme.integers"

            def compress(self, values, hints):
                return {"codes": np.rint(values).astype("i4")}

            @staticmethod
            def decompress(parts, shape):
                return parts["codes"].astype("f4")
    """

    contractive: ClassVar[bool] = False
    """Whether the error's norm is known to stay below the input's. If not, feedback damps the output until it does."""
    predicts: ClassVar[bool] = False
    """Whether the codec wants `Hints.base`. If so, even under ef21 it receives the values, not their difference."""
    warm_parts: ClassVar[tuple[str, ...]] = ()
    """The parts to pass to the next step as `Hints.earlier`, for a warm start."""

    # The next two and `_violations` are private, because not every combination with the public settings works.
    _ignores_positions: ClassVar[bool] = False
    """If true, the codec receives a flat copy without the non-finite values. Otherwise those are replaced by zeros."""
    _bounds_error: ClassVar[bool] = False
    """Whether the codec guarantees only an error bound, so that a smaller exact encoding may be stored instead."""

    def compress(self, values: Array, hints: Hints) -> Parts | None:
        """Return the parts for a tensor, or None to store the tensor exactly.

        `values` is read-only, finite and non-empty. It is float64 for a float64 tensor, and otherwise float32.
        """
        raise NotImplementedError

    @staticmethod
    def decompress(parts: Parts, shape: Shape) -> Array | Sparse:
        """Rebuild the floats from the parts alone. The result must have the same bits on every machine."""
        raise NotImplementedError

    @staticmethod
    def derived(parts: Parts, shape: Shape) -> Parts:
        """Extra parts for inspection, which are computed from the stored parts."""
        return {}

    def _violations(self, values: Array, decoded: Callable[[], Array]) -> Array | None:
        """A mask of the values whose result in `decoded()` breaks the codec's guarantee. Those are stored exactly."""
        return None


def part(parts: Parts, name: str, kinds: str, shape: tuple[int | None, ...]) -> Array:
    """Return a stored part after checking its NumPy dtype kind and its shape, in which None matches any length."""
    found = parts.get(name)
    if found is None or found.dtype.kind not in kinds or not (found.shape == shape or _fits(found.shape, shape)):
        raise CorruptError(f"the part {name!r} of a lossy payload is missing, or has the wrong dtype or shape")
    return found


def _fits(shape: Shape, wanted: tuple[int | None, ...]) -> bool:
    return len(shape) == len(wanted) and all(want in (None, has) for want, has in zip(wanted, shape, strict=True))


def share_of(size: int, ratio: float) -> int:
    return max(round(size * ratio), 1)


def splitmix(seed: int, first: int, count: int, limit: int, growth: int = 0) -> Array:
    """SplitMix64's outputs from number `first` on. The i-th of them is taken modulo `limit + i * growth`.

    This generator is part of the stored format, so decoding may rely on it. A library's random stream could change.
    """
    out = np.empty(count, np.int64)
    _splitmix(u64(seed), u64(first), u64(limit), u64(growth), out)
    return out


@deferred_kernel
def _splitmix(seed: np.uint64, first: np.uint64, limit: np.uint64, growth: np.uint64, out: Array) -> None:
    for i in range(len(out)):
        z = seed + (first + u64(i) + u64(1)) * u64(0x9E3779B97F4A7C15)
        z = (z ^ z >> u64(30)) * u64(0xBF58476D1CE4E5B9)
        z = (z ^ z >> u64(27)) * u64(0x94D049BB133111EB)
        out[i] = (z ^ z >> u64(31)) % (limit + u64(i) * growth)
