"""Marks: what a step keeps of its weights and buffers, to check a replay against.

A digest tells whether a tensor is the same. A few sampled values tell rounding from forgery when it is not.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradstore.codecs import tiles
from gradstore.codecs.lossless.probes import positions
from gradstore.runtime import workers
from gradstore.runtime.forks import no_fork
from gradstore.runtime.pool import default_threads
from gradstore.values import frameworks, words
from gradstore.values.dtypes import Array
from gradstore.values.forms import Source, to_numpy
from gradstore.values.schema import Schema
from gradstore.values.tree import flatten

SAMPLES = 8


class Mark(NamedTuple):
    digest: bytes
    samples: bytes = b""
    """Little-endian float32."""

    def to_bytes(self) -> bytes:
        return self.digest + self.samples

    @staticmethod
    def from_bytes(data: bytes) -> "Mark":
        return Mark(data[:32], data[32:])

    def distance(self, other: "Mark") -> float:
        """0 for equal content; otherwise how far apart the samples are, which may be 0 too."""
        if self.digest == other.digest:
            return 0.0
        if not self.samples or len(self.samples) != len(other.samples):
            return np.inf
        return relative_distance(np.frombuffer(self.samples, "<f4"), np.frombuffer(other.samples, "<f4"))


def take_marks(leaves: Mapping[str, Any]) -> dict[str, Mark]:
    def job(leaf: Any) -> workers.Job:
        source = frameworks.source(leaf)
        if source and source.form.layout == "dense":
            return workers.Job(source.form.arrays[0].nbytes, partial(_mark, source))
        return workers.Job(0, lambda: Mark(value_digest(leaf)))

    marks: list[Mark] = []
    with no_fork():
        workers.run([job(leaf) for leaf in leaves.values()], default_threads(), marks.append)
    return dict(zip(leaves, marks, strict=True))


def _mark(source: Source) -> Mark:
    [array], [spec] = source.load(), source.form.arrays
    matrix, samples = tiles.as_matrix(array, spec), b""
    if spec.dtype.is_float and spec.dtype.itemsize == spec.dtype.word_size:
        chosen = matrix.flat[positions(matrix.size, SAMPLES)].astype(spec.dtype.word).view(spec.dtype.numpy)
        with np.errstate(all="ignore"):
            samples = chosen.astype("<f4").tobytes()
    return Mark(words.digest(matrix, spec), samples)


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
    pairs = zip(leaf.load(), leaf.form.arrays, strict=True)
    return to_numpy(leaf.form, [np.ascontiguousarray(tiles.as_matrix(*pair), pair[1].dtype.word) for pair in pairs])
