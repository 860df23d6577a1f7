"""Compute, store and compare the digests that each step keeps of its weights and buffers.

A digest tells whether a replayed tensor is identical. If it is not, a few sampled values tell rounding from forgery.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from xxhash import xxh3_128_digest

from gradstore.codecs.lossless.probes import positions
from gradstore.history.version import Version, node_of
from gradstore.ipld import dagcbor
from gradstore.recording.capture import SAMPLES, Measure, Measured, measure_nothing, run_on_spare_cores
from gradstore.runs.attachments import stored_weight_digests
from gradstore.runtime.forks import no_fork
from gradstore.runtime.lazy import PendingMapping
from gradstore.runtime.workers import Job
from gradstore.tensorlogic.arrays import dense_array
from gradstore.values import frameworks, words
from gradstore.values.dtypes import Array, Spec
from gradstore.values.forms import Source
from gradstore.values.schema import Schema
from gradstore.values.tree import flatten

T = TypeVar("T")


class WeightDigest(NamedTuple):
    digest: bytes
    samples: bytes = b""
    """Little-endian float32."""
    checksum: bytes | None = None
    """Detects edits between steps five times as fast as the digest. Only host tensors have one; it is not stored."""

    def distance(self, other: "WeightDigest") -> float:
        """The relative distance between the sampled values. It can be 0 even if the digests differ."""
        if self.digest == other.digest:
            return 0.0
        if not self.samples or len(self.samples) != len(other.samples):
            return np.inf
        return _relative_distance(np.frombuffer(self.samples, "<f4"), np.frombuffer(other.samples, "<f4"))


def pack_weight_digests(digests: Mapping[str, WeightDigest]) -> bytes:
    """All digests as one bytes value, because a put spends more time on each leaf than on hashing a small tensor."""
    return dagcbor.encode_bytes_by_name({name: each.digest + each.samples for name, each in digests.items()})


def read_weight_digests(version: Version) -> dict[str, dict[str, WeightDigest]]:
    stored = stored_weight_digests(node_of(version))
    return {part: {name: WeightDigest(*each) for name, each in digests.items()} for part, digests in stored.items()}


def digest_weights(
    tensors: Mapping[str, Any], measure: Measure, before: Mapping[str, WeightDigest] | None = None
) -> Mapping[str, WeightDigest]:
    """If a GPU hashes some of the tensors, the first read of a value from the result waits for it.

    A tensor on the host that still has its checksum from `before` keeps that digest.
    """
    on_device = measure(tensors, False)
    known = {each.checksum: each for name in tensors if (each := before.get(name))} if before else {}
    on_host = {name: tensors[name] for name in tensors if name not in on_device}
    on_host = _hash_each(on_host, partial(_digest_dense, known), _digest_any)
    if not on_device:
        return on_host
    return PendingMapping(tensors, lambda: on_host | {name: _from_device(each) for name, each in on_device.items()})


def with_unchanged(names: Collection[str], before: Mapping[str, T], changed: Mapping[str, T]) -> dict[str, T]:
    joined = {**before, **changed}
    return joined if len(joined) == len(names) else {name: joined[name] for name in names}


def changed_names(before: Mapping[str, WeightDigest], now: Mapping[str, WeightDigest | Measured]) -> list[str]:
    return [name for name, each in now.items() if name not in before or before[name].digest != each.digest]


def changed_on_host(known: Mapping[str, WeightDigest], tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors that are new or have changed since `digest_weights` returned `known`."""
    now = checksums(tensors)

    def has_changed(name: str, before: WeightDigest) -> bool:
        if before.checksum is None:  # the tensor was on a GPU then
            return digest_weights({name: tensors[name]}, measure_nothing)[name].digest != before.digest
        return before.checksum != now[name]

    return {name: each for name, each in tensors.items() if name not in known or has_changed(name, known[name])}


def checksums(tensors: Mapping[str, Any]) -> dict[str, bytes]:
    return _hash_each(tensors, _checksum, lambda value: _digest_any(value).digest)


def _hash_each(
    values: Mapping[str, Any], hash_dense: Callable[[Array, Spec], T], hash_other: Callable[[Any], T]
) -> dict[str, T]:
    """Dense tensors are hashed on the thread pool, and other values in this thread."""
    results: dict[str, T] = {}

    def work(name: str, source: Source) -> None:
        [array], [spec] = source.load(), source.form.arrays
        results[name] = hash_dense(np.ascontiguousarray(words.as_words(array, spec), spec.dtype.word).reshape(-1), spec)

    with no_fork():
        jobs = []
        for name, value in values.items():  # `source` must run in this thread, to pick up its CUDA stream
            if (source := frameworks.source(value)) and source.form.layout == "dense":
                jobs.append(Job(source.form.arrays[0].nbytes, partial(work, name, source)))
            else:
                results[name] = hash_other(value)
        run_on_spare_cores(jobs)
    return {name: results[name] for name in values}


def _checksum(flat: Array, spec: Spec) -> bytes:
    return words.digest_header(spec) + xxh3_128_digest(flat.data)


def _digest_dense(known: Mapping[bytes | None, WeightDigest], flat: Array, spec: Spec) -> WeightDigest:
    checksum = _checksum(flat, spec)
    return known.get(checksum) or WeightDigest(
        words.digest(flat, spec), _as_float32(sampled(flat, spec), spec), checksum
    )


def _digest_any(value: Any) -> WeightDigest:
    """For a sparse or quantized tensor, a scalar or a tree. No values are sampled."""
    flat = flatten(value)
    arrays = (pair for source in flat.tensors for pair in zip(source.load(), source.form.arrays, strict=True))
    digests = [words.digest(words.as_words(array, spec), spec) for array, spec in arrays]
    digest = Schema(flat.tokens).digest(digests, flat.scalars)
    return WeightDigest(digest, b"", digest)


def _from_device(measured: Measured) -> WeightDigest:
    return WeightDigest(measured.digest, _as_float32(measured.samples, measured.spec))


def sampled(contiguous_words: Array, spec: Spec) -> bytes:
    """The bytes of the elements that are stored beside a digest."""
    elements = contiguous_words.reshape(-1, spec.dtype.itemsize // spec.dtype.word_size)
    return elements[positions(len(elements), SAMPLES)].tobytes()


def _as_float32(samples: bytes, spec: Spec) -> bytes:
    """Empty for integer and complex dtypes."""
    if not spec.dtype.is_float or spec.dtype.itemsize != spec.dtype.word_size:
        return b""
    values = np.frombuffer(samples, spec.dtype.numpy)
    return (values.clip(-3e38, 3e38) if values.itemsize > 4 else values).astype("<f4").tobytes()


def differences(ours: Any, theirs: Any) -> dict[str, float]:
    """The leaves in which two trees differ, with their relative distance. It is infinite where none can be computed."""
    with no_fork():
        a, b = _leaves(ours), _leaves(theirs)
        found = dict.fromkeys((name for name in a | b if name not in a or name not in b), np.inf)
        for name in (name for name in a if name in b and _digest_any(a[name]) != _digest_any(b[name])):
            x, y = _as_numbers(a[name]), _as_numbers(b[name])
            found[name] = np.inf if x is None or y is None or x.shape != y.shape else _relative_distance(x, y)
        return found


def _relative_distance(a: Array, b: Array) -> float:
    """`norm(a - b) / norm(b)` over the finite values, or infinity if the non-finite values differ."""
    a, b = (each.astype(complex if each.dtype.kind == "c" else float) for each in (a, b))
    finite = np.isfinite(b)
    if not np.isfinite(a[finite]).all() or not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    error, norm = (float(np.linalg.norm(each)) for each in (a[finite] - b[finite], b[finite]))
    return error / norm if norm else np.inf if error else 0.0


def _leaves(value: Any) -> dict[str, Any]:
    flat = flatten(value)
    schema = Schema(flat.tokens)
    return dict(zip([*schema.tensors, *schema.scalars], [*flat.tensors, *flat.scalars], strict=True))


def _as_numbers(leaf: Any) -> Array | None:
    if isinstance(leaf, Source):
        return dense_array(leaf)
    return np.array(leaf) if isinstance(leaf, float) else None
