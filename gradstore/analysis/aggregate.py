"""`aggregate`: combine versions into a new one that has them as its parents."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from multiformats import CID

from gradstore.analysis.diff import differences
from gradstore.analysis.distances import norm
from gradstore.analysis.reductions import Reduction, is_float
from gradstore.analysis.sides import BATCH_BYTES, Side
from gradstore.blocks.lmdb.local import local
from gradstore.codecs.compressor import Compressor, start_encoding
from gradstore.codecs.registry import CodecLike
from gradstore.errors import InvalidInputError
from gradstore.history.commit import find_destination
from gradstore.history.revisions import Revision, label
from gradstore.history.walk import Progress, check_progress
from gradstore.runtime.forks import no_fork
from gradstore.store import Store, context_of
from gradstore.tensorlogic.arrays import pieces, widened
from gradstore.values.dtypes import Array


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
    """Store the `mean`, `sum`, `momentum`, `median` or `trimmed_mean` of versions; `meta["aggregate"]` records how.

    `weights` are for the mean and the sum. Momentum is `v = beta * v + x`, in the order given. The trimmed mean
    drops the share `trim` of the values at each end. `clip` first scales each input down to that L2 norm.
    Inputs that differ in names, dtypes or shapes are refused, and so are non-finite ones unless they are allowed.
    """
    check_progress(progress)
    context = context_of(store)
    if isinstance(revisions, str | CID) or not isinstance(revisions, Iterable) or not (revisions := list(revisions)):
        raise InvalidInputError(f"aggregate takes a list of at least one revision, not {revisions!r:.80}")
    if meta is not None and (not isinstance(meta, Mapping) or "aggregate" in meta):
        raise InvalidInputError(
            "meta must be a dict without the key 'aggregate', under which the operation is recorded"
        )
    reduction = Reduction(method, len(revisions), weights, beta, trim, clip)
    start_encoding(codec, None)  # refuses a wrong one before any work
    with no_fork():
        parents = find_destination(
            local(context.database), revisions, ref, step
        ).parents  # refuses now what the put would
        sides = [Side(context, node, label(each)) for node, each in zip(parents, revisions, strict=True)]
        for side in sides:
            _check_fits(sides[0], side)
        scales = [1.0 if clip is None else _clipping_scale(side, float(clip)) for side in sides]
        leaves = {name: sides[0].scalar(name) for name in sides[0].names if name not in sides[0].tensors}
        held = len(sides) if reduction.ranks else 1
        for batch in sides[0].batches(list(sides[0].tensors), BATCH_BYTES // held):
            inputs = (_checked(side.load(batch), side.where, allow_nonfinite) for side in sides)
            leaves |= _checked(reduction.apply(inputs, scales), f"the {method}", allow_nonfinite)
            if progress:
                progress(len(leaves), len(sides[0].names))
        operation = reduction.record | ({} if clip is None else {"scales": scales})
        return store.put(
            sides[0].content.schema.build(leaves),
            [str(node.link) for node in parents],
            ref=ref,
            step=step,
            codec=codec,
            meta={**(meta or {}), "aggregate": operation},
        )


def _check_fits(first: Side, side: Side) -> None:
    for each in differences(first, side, dict.fromkeys([*first.names, *side.names])):
        if each.before != each.after:
            raise InvalidInputError(
                f"cannot aggregate {side.where}: {each.name!r} is {each.after or 'missing':.80} there, "
                f"but {each.before or 'missing':.80} in {first.where}"
            )


def _checked(arrays: dict[str, Array], where: str, allow_nonfinite: bool) -> dict[str, Array]:
    """Judged by what was decoded: stored statistics are from before a lossy codec, and only the writer's word."""
    for name, array in () if allow_nonfinite else arrays.items():
        if is_float(array) and not np.isfinite(array).all():
            raise InvalidInputError(f"cannot aggregate: {name!r} of {where} has non-finite values")
    return arrays


def _clipping_scale(side: Side, limit: float) -> float:
    """By the norm of the finite values of all its float tensors together."""
    norms = []
    for batch in side.batches(list(side.tensors)):
        for flat in (array.reshape(-1) for array in side.load(batch).values() if is_float(array)):
            parts = (widened(flat[piece]) for piece in pieces(len(flat)))
            norms += [norm(part[np.isfinite(part)]) for part in parts]
    return min(limit / total, 1.0) if (total := math.hypot(*norms)) else 1.0
