"""Marks: what a step keeps of its weights and buffers, to check a replay against.

A digest tells whether a tensor is the same. A few sampled values tell rounding from forgery when it is not.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from xxhash import xxh3_128_intdigest as _checksum_of

from gradstore.codecs.lossless.probes import positions
from gradstore.history.version import Version, node_of
from gradstore.ipld import dagcbor
from gradstore.recording.capture import on_spare_cores
from gradstore.recording.measures import SAMPLES, Measure, Measured, measure_nothing
from gradstore.runs.attachments import stored_weight_digests
from gradstore.runtime import workers
from gradstore.runtime.forks import no_fork
from gradstore.runtime.lazy import PendingMapping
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
    checksum: int | None = None
    """Not stored, and taken only on the host. It is five times as fast as the digest, and notices an accident."""

    def distance(self, other: "WeightDigest") -> float:
        """0 for equal content; otherwise how far apart the samples are, which may be 0 too."""
        if self.digest == other.digest:
            return 0.0
        if not self.samples or len(self.samples) != len(other.samples):
            return np.inf
        return relative_distance(np.frombuffer(self.samples, "<f4"), np.frombuffer(other.samples, "<f4"))


def pack_weight_digests(marks: Mapping[str, WeightDigest]) -> bytes:
    """One scalar, since a put spends more on each leaf than on hashing a small tensor."""
    return dagcbor.encode({name: mark.digest + mark.samples for name, mark in marks.items()})


def read_weight_digests(version: Version) -> dict[str, dict[str, WeightDigest]]:
    stored = stored_weight_digests(node_of(version))
    return {part: {name: WeightDigest(*each) for name, each in digests.items()} for part, digests in stored.items()}


def digest_weights(leaves: Mapping[str, Any], measure: Measure) -> Mapping[str, WeightDigest]:
    """Where a device takes some of the marks, the first look at a value waits for it."""
    on_device = measure(leaves, False)
    rest = {name: leaf for name, leaf in leaves.items() if name not in on_device}
    on_host = _for_each(rest, _mark, lambda leaf: WeightDigest(digest := value_digest(leaf), b"", _checksum_of(digest)))
    return PendingMapping(leaves, lambda: on_host | {name: _device_mark(each) for name, each in on_device.items()})


def changed_on_host(marks: Mapping[str, WeightDigest], leaves: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves that `marks`, which `digest_weights` gave, lack or no longer fit."""
    checksums = _for_each(leaves, _checksum, lambda leaf: _checksum_of(value_digest(leaf)))

    def has_changed(name: str, mark: WeightDigest) -> bool:
        if mark.checksum is None:  # the leaf has been moved off its device since
            return digest_weights({name: leaves[name]}, measure_nothing)[name].digest != mark.digest
        return mark.checksum != checksums[name]

    return {name: leaf for name, leaf in leaves.items() if name not in marks or has_changed(name, marks[name])}


def _for_each(leaves: Mapping[str, Any], dense: Callable[[Array, Spec], T], other: Callable[[Any], T]) -> dict[str, T]:
    results: dict[str, T] = {}

    def work(name: str, source: Source) -> None:
        [array], [spec] = source.load(), source.form.arrays
        results[name] = dense(np.ascontiguousarray(words.as_words(array, spec), spec.dtype.word).reshape(-1), spec)

    with no_fork():
        jobs = []
        for name, leaf in leaves.items():  # in this thread, whose stream a GPU's tensors must wait for
            if (source := frameworks.source(leaf)) and source.form.layout == "dense":
                jobs.append(workers.Job(source.form.arrays[0].nbytes, partial(work, name, source)))
            else:
                results[name] = other(leaf)
        on_spare_cores(jobs)
    return {name: results[name] for name in leaves}


def _checksum(flat: Array, spec: Spec) -> int:
    return _checksum_of(flat.data) ^ hash(spec)


def _mark(flat: Array, spec: Spec) -> WeightDigest:
    return WeightDigest(words.digest(flat, spec), _as_float32(sampled(flat, spec), spec), _checksum(flat, spec))


def _device_mark(measured: Measured) -> WeightDigest:
    return WeightDigest(measured.digest, _as_float32(measured.samples, measured.spec))


def sampled(contiguous_words: Array, spec: Spec) -> bytes:
    """The bytes of the elements that a mark keeps."""
    elements = contiguous_words.reshape(-1, spec.dtype.itemsize // spec.dtype.word_size)
    return elements[positions(len(elements), SAMPLES)].tobytes()


def _as_float32(samples: bytes, spec: Spec) -> bytes:
    """Nothing, unless the samples are real floats."""
    if not spec.dtype.is_float or spec.dtype.itemsize != spec.dtype.word_size:
        return b""
    values = np.frombuffer(samples, spec.dtype.numpy)
    return (values.clip(-3e38, 3e38) if values.itemsize > 4 else values).astype("<f4").tobytes()


def value_digest(value: Any) -> bytes:
    flat = flatten(value)
    arrays = (pair for source in flat.tensors for pair in zip(source.load(), source.form.arrays, strict=True))
    digests = [words.digest(words.as_words(array, spec), spec) for array, spec in arrays]
    return Schema(flat.tokens).digest(digests, flat.scalars)


def differences(ours: Any, theirs: Any) -> dict[str, float]:
    """For each leaf in which two values differ, how far apart they are."""
    with no_fork():
        a, b = _leaves(ours), _leaves(theirs)
        found = dict.fromkeys((name for name in a | b if name not in a or name not in b), np.inf)
        for name in (name for name in a if name in b and value_digest(a[name]) != value_digest(b[name])):
            x, y = _numbers(a[name]), _numbers(b[name])
            found[name] = np.inf if x is None or y is None or x.shape != y.shape else relative_distance(x, y)
        return found


def relative_distance(a: Array, b: Array) -> float:
    """The norm of the difference over the norm of `b`. Non-finite values must agree."""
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


def _numbers(leaf: Any) -> Array | None:
    if not isinstance(leaf, Source):
        return np.array(leaf) if isinstance(leaf, float) else None
    return dense_array(leaf)
