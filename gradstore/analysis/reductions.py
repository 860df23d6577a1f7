"""The methods of `aggregate`, over arrays."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from gradstore.analysis.options import number
from gradstore.errors import InvalidInputError
from gradstore.runtime.floats import ieee_floats
from gradstore.tensorlogic.arrays import PIECE_ELEMENTS, pieces, wide_type, widened
from gradstore.values.dtypes import Array, from_numpy
from gradstore.values.names import suggestion

METHODS = {
    "mean": "weights",
    "weighted_mean": "weights",
    "sum": "weights",
    "momentum": "beta",
    "median": None,
    "trimmed_mean": "trim",
}
"""Each one's option."""

DEFAULT_BETA, DEFAULT_TRIM = 0.9, 0.1


def is_float(array: Array) -> bool:
    return from_numpy(array.dtype).is_float


class Reduction:
    """A method with its options checked: a weighted sum of `count` inputs, or the mean of their middle ranks."""

    def __init__(
        self,
        method: str,
        count: int,
        weights: Iterable[float] | None,
        beta: float | None,
        trim: float | None,
        clip: float | None,
    ) -> None:
        if not isinstance(method, str) or method not in METHODS:
            way_out = suggestion(str(method), METHODS) or f"; the methods are {', '.join(METHODS)}"
            raise InvalidInputError(f"unknown method {method!r:.80}{way_out}")
        for option, value in (("weights", weights), ("beta", beta), ("trim", trim)):
            if value is not None and option != METHODS[method]:
                raise InvalidInputError(f"{method} takes no {option}")
        self.record: dict[str, Any] = {"method": method}
        """The operation, for the result's meta."""
        self.ranks: slice | None = None
        self._factors, self._divisor = [1.0] * count, 1.0
        if method == "momentum":
            beta = self.record["beta"] = number("beta", DEFAULT_BETA if beta is None else beta, "from 0 to 1", 0, 1)
            self._factors = [beta**age for age in reversed(range(count))]
        elif method == "median":
            self.ranks = slice((count - 1) // 2, count // 2 + 1)
        elif method == "trimmed_mean":
            trim = number(
                "trim", DEFAULT_TRIM if trim is None else trim, "from 0 to below 0.5", 0, math.nextafter(0.5, 0)
            )
            dropped = min(math.floor(round(trim * count, 9)), (count - 1) // 2)  # 0.29 * 100 is just below 29
            self.ranks = slice(dropped, count - dropped)
            self.record |= {"trim": trim, "dropped": dropped}
        else:
            self._weigh(method, count, weights)
        if clip is not None:
            self.record["clip"] = number("clip", clip, "above 0", math.ulp(0))

    def _weigh(self, method: str, count: int, weights: Iterable[float] | None) -> None:
        if weights is not None or method == "weighted_mean":
            given = weights.tolist() if weights is not None and hasattr(weights, "tolist") else weights
            given = list(given) if isinstance(given, Iterable) and not isinstance(given, Mapping | Set) else []
            if len(given) != count:
                raise InvalidInputError(f"weights must be a list of {count} numbers, one for each input")
            least, words = (-math.inf, "") if method == "sum" else (0, "from 0 up")
            self._factors = self.record["weights"] = [number("a weight", each, words, least) for each in given]
        if method != "sum":
            try:
                self._divisor = math.fsum(self._factors)
            except OverflowError:
                raise InvalidInputError("the weights add up to more than a float holds; scale them down") from None
            if not self._divisor:
                raise InvalidInputError("the weights of a mean cannot all be 0")

    def apply(self, inputs: Iterable[Mapping[str, Array]], scales: Sequence[float]) -> dict[str, Array]:
        """In float64; floats then return to their own dtype. `scales` apply to each input's floats."""
        with ieee_floats(), np.errstate(all="ignore"):
            if self.ranks is None:
                return self._sums(inputs, scales)
            held = list(inputs)
            return {name: self._ranked(name, [each[name] for each in held], scales) for name in held[0]}

    def _sums(self, inputs: Iterable[Mapping[str, Array]], scales: Sequence[float]) -> dict[str, Array]:
        """Holds one input at a time."""
        sums: dict[str, Array] = {}
        dtypes = {}
        for arrays, factor, scale in zip(inputs, self._factors, scales, strict=True):
            for name, array in arrays.items():
                if name not in sums:
                    sums[name], dtypes[name] = np.zeros(array.shape, wide_type([array.dtype])), _result_type(array)
                total, flat = sums[name].reshape(-1), array.reshape(-1)
                for piece in pieces(array.size if factor else 0):
                    total[piece] += widened(flat[piece]) * (factor * scale if is_float(array) else factor)
        return {name: np.divide(sums[name], self._divisor, out=sums[name]).astype(dtypes[name]) for name in sums}

    def _ranked(self, name: str, arrays: Sequence[Array], scales: Sequence[float]) -> Array:
        """A NaN ranks above every number, so that it is the first to be dropped."""
        if wide_type([arrays[0].dtype]).kind == "c":
            raise InvalidInputError(f"{name!r} is complex, and so has no {self.record['method']}")
        result = np.empty(arrays[0].shape, _result_type(arrays[0]))
        for piece in pieces(result.size, max(4 * PIECE_ELEMENTS // len(arrays), 1)):
            stacked = np.stack([widened(array.reshape(-1)[piece]) for array in arrays], axis=1)
            stacked *= scales if is_float(arrays[0]) else 1
            stacked.sort()
            result.reshape(-1)[piece] = stacked[:, self.ranks].mean(axis=1)
        return result


def _result_type(array: Array) -> np.dtype[Any]:
    return array.dtype if is_float(array) else np.dtype(np.float64)
