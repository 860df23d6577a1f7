"""`aggregate`: combine versions into a new version that has them as its parents."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from multiformats import CID

from gradstore.analysis.arguments import check_number
from gradstore.analysis.diff import differences
from gradstore.analysis.distances import l2_norm
from gradstore.analysis.stored_value import BATCH_BYTES, StoredValue
from gradstore.blocks.lmdb.local import local
from gradstore.codecs.compressor import Compressor, start_encoding
from gradstore.codecs.registry import CodecLike
from gradstore.errors import InvalidInputError
from gradstore.history.commit import find_destination
from gradstore.history.revisions import Revision, label
from gradstore.history.walk import Progress, check_progress
from gradstore.runtime.floats import ieee_floats
from gradstore.runtime.forks import no_fork
from gradstore.store import Store, context_of
from gradstore.tensorlogic.arrays import PIECE_ELEMENTS, pieces, wide_type, widened
from gradstore.values.dtypes import Array, from_numpy
from gradstore.values.names import suggestion

METHODS = ("mean", "weighted_mean", "sum", "momentum", "median", "trimmed_mean")
DEFAULT_BETA, DEFAULT_TRIM = 0.9, 0.1

_METHODS_OF_OPTION = {"weights": ("mean", "weighted_mean", "sum"), "beta": ("momentum",), "trim": ("trimmed_mean",)}


def aggregate(
    store: Store,
    revisions: Sequence[Revision],
    method: str = "mean",
    *,
    weights: Iterable[float] | None = None,
    beta: float | None = None,
    trim: float | None = None,
    clip: float | None = None,
    allow_nonfinite: bool = False,
    ref: str | None = None,
    step: int | None = None,
    codec: CodecLike | Compressor = "lossless",
    meta: Mapping[Any, Any] | None = None,
    progress: Progress | None = None,
) -> CID:
    """Combine versions element by element, store the result with them as its parents, and return its CID.

    `method` is "mean" or "sum" (with optional `weights`, one for each revision), "weighted_mean" (which requires
    them), "momentum" (`v = beta * v + x` over the revisions in order), "median", or "trimmed_mean" (which drops the
    share `trim` of the values at each end). `clip` first scales each input down to that L2 norm. `ref`, `step`,
    `codec` and `meta` are as in `Store.put`, and `meta["aggregate"]` records the method and its options.

    Raises InvalidInputError if the inputs differ in names, dtypes, shapes or scalars, or if an input or the result is
    not finite and `allow_nonfinite` is not set.

        tl.aggregate(store, ["worker0", "worker1"], "mean", weights=[3, 1], ref="global")
    """
    check_progress(progress)
    context = context_of(store)
    if isinstance(revisions, str | CID) or not isinstance(revisions, Iterable) or not (revisions := list(revisions)):
        raise InvalidInputError(f"aggregate takes a list of at least one revision, not {revisions!r:.80}")
    if meta is not None and (not isinstance(meta, Mapping) or "aggregate" in meta):
        raise InvalidInputError("meta must be a dict without the key 'aggregate', which is reserved for the method")
    reduction = _Reduction(method, len(revisions), weights=weights, beta=beta, trim=trim)
    if clip is not None:
        clip = check_number("clip", clip, "above 0", math.ulp(0))
    with no_fork():
        # These two calls raise the errors that the final put would, before any tensor is decoded.
        start_encoding(codec, None)
        parents = find_destination(local(context.database), revisions, ref, step).parents
        values = [StoredValue(context, node, label(each)) for node, each in zip(parents, revisions, strict=True)]
        first = values[0]
        for value in values:
            _check_same_structure(first, value)
        scales = [_clipping_scale(value, clip) if clip else 1.0 for value in values]
        leaves = {name: first.scalar(name) for name in first.names if name not in first.tensors}
        inputs_in_memory = len(values) if reduction.middle else 1
        for batch in first.batches(first.tensors, BATCH_BYTES // inputs_in_memory):
            inputs = (_check_finite(value.load(batch), value.where, allow_nonfinite) for value in values)
            leaves |= _check_finite(reduction.apply(inputs, scales), f"the {method}", allow_nonfinite)
            if progress:
                progress(len(leaves), len(first.names))
        meta = {**(meta or {}), "aggregate": reduction.options | ({"clip": clip, "scales": scales} if clip else {})}
        result = first.content.schema.build(leaves)
        return store.put(result, [str(node.link) for node in parents], ref=ref, step=step, codec=codec, meta=meta)


class _Reduction:
    """A method and its checked options: a weighted sum of the inputs, or the mean of their `middle` sorted values."""

    def __init__(self, method: str, count: int, **given: Any) -> None:
        if not isinstance(method, str) or method not in METHODS:
            hint = suggestion(str(method), METHODS) or f"; the methods are {', '.join(METHODS)}"
            raise InvalidInputError(f"unknown method {method!r:.80}{hint}")
        given = {option: value for option, value in given.items() if value is not None}
        for option in given:
            if method not in _METHODS_OF_OPTION[option]:
                raise InvalidInputError(f"{method} takes no {option}")
        self.options: dict[str, Any] = {"method": method}
        self.middle: slice | None = None
        self._factors, self._divisor = [1.0] * count, 1.0
        if method == "momentum":
            beta = self.options["beta"] = check_number("beta", given.get("beta", DEFAULT_BETA), "from 0 to 1", 0, 1)
            self._factors = [beta**age for age in reversed(range(count))]
        elif method == "median":
            self.middle = slice((count - 1) // 2, count // 2 + 1)
        elif method == "trimmed_mean":
            below_half = math.nextafter(0.5, 0)
            trim = check_number("trim", given.get("trim", DEFAULT_TRIM), "from 0 to below 0.5", 0, below_half)
            dropped = min(math.floor(round(trim * count, 9)), (count - 1) // 2)  # 0.29 * 100 is just below 29
            self.middle = slice(dropped, count - dropped)
            self.options |= {"trim": trim, "dropped": dropped}
        else:
            self._set_weights(method, count, given.get("weights"))

    def _set_weights(self, method: str, count: int, weights: Any) -> None:
        if weights is not None or method == "weighted_mean":
            weights = weights.tolist() if hasattr(weights, "tolist") else weights
            weights = list(weights) if isinstance(weights, Iterable) and not isinstance(weights, Mapping | Set) else []
            if len(weights) != count:
                raise InvalidInputError(f"weights must be a list of {count} numbers, one for each input")
            least, bounds = (-math.inf, "") if method == "sum" else (0, "from 0 up")
            self._factors = self.options["weights"] = [check_number("a weight", w, bounds, least) for w in weights]
        if method != "sum":
            try:
                self._divisor = math.fsum(self._factors)
            except OverflowError:
                raise InvalidInputError("the sum of the weights overflows a float; scale them down") from None
            if not self._divisor:
                raise InvalidInputError("the weights of a mean cannot all be 0")

    def apply(self, inputs: Iterable[Mapping[str, Array]], scales: Sequence[float]) -> dict[str, Array]:
        """Reduce in float64, after multiplying each input's float tensors by its scale."""
        with ieee_floats(), np.errstate(all="ignore"):
            if self.middle is None:
                return self._weighted_sums(inputs, scales)
            loaded = list(inputs)
            return {name: self._middle_mean(name, [each[name] for each in loaded], scales) for name in loaded[0]}

    def _weighted_sums(self, inputs: Iterable[Mapping[str, Array]], scales: Sequence[float]) -> dict[str, Array]:
        """Holds only one input in memory at a time."""
        sums: dict[str, Array] = {}
        dtypes = {}
        for arrays, factor, scale in zip(inputs, self._factors, scales, strict=True):
            for name, array in arrays.items():
                if name not in sums:
                    sums[name], dtypes[name] = np.zeros(array.shape, wide_type([array.dtype])), _result_dtype(array)
                total, flat = sums[name].reshape(-1), array.reshape(-1)
                for piece in pieces(array.size if factor else 0):
                    total[piece] += widened(flat[piece]) * (factor * scale if _is_float(array) else factor)
        return {name: np.divide(sums[name], self._divisor, out=sums[name]).astype(dtypes[name]) for name in sums}

    def _middle_mean(self, name: str, arrays: Sequence[Array], scales: Sequence[float]) -> Array:
        """NaN sorts above every number, so it is dropped first."""
        if wide_type([arrays[0].dtype]).kind == "c":
            raise InvalidInputError(f"{name!r} is complex, and so has no {self.options['method']}")
        result = np.empty(arrays[0].shape, _result_dtype(arrays[0]))
        for piece in pieces(result.size, max(4 * PIECE_ELEMENTS // len(arrays), 1)):
            stacked = np.stack([widened(array.reshape(-1)[piece]) for array in arrays], axis=1)
            stacked *= scales if _is_float(arrays[0]) else 1
            stacked.sort()
            result.reshape(-1)[piece] = stacked[:, self.middle].mean(axis=1)
        return result


def _is_float(array: Array) -> bool:
    return from_numpy(array.dtype).is_float


def _result_dtype(array: Array) -> np.dtype[Any]:
    return array.dtype if _is_float(array) else np.dtype(np.float64)


def _check_same_structure(first: StoredValue, value: StoredValue) -> None:
    for each in differences(first, value):
        if each.before != each.after:
            raise InvalidInputError(
                f"cannot aggregate {value.where}: {each.name!r} is {each.after or 'missing':.80} there, "
                f"but {each.before or 'missing':.80} in {first.where}"
            )


def _check_finite(arrays: dict[str, Array], where: str, allow_nonfinite: bool) -> dict[str, Array]:
    """Checks the decoded arrays. Stored statistics describe the values before a lossy codec, and could be forged."""
    for name, array in arrays.items():
        if not allow_nonfinite and _is_float(array) and not np.isfinite(array).all():
            raise InvalidInputError(f"cannot aggregate: {name!r} of {where} has non-finite values")
    return arrays


def _clipping_scale(value: StoredValue, max_norm: float) -> float:
    """The factor that limits the joint norm of the finite values of all float tensors to `max_norm`."""
    norms = []
    for batch in value.batches(value.tensors):
        for flat in (array.reshape(-1) for array in value.load(batch).values() if _is_float(array)):
            parts = (widened(flat[piece]) for piece in pieces(len(flat)))
            norms += [l2_norm(part[np.isfinite(part)]) for part in parts]
    return min(max_norm / total, 1.0) if (total := math.hypot(*norms)) else 1.0
