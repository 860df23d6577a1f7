"""Copy or fingerprint live tensors in the training thread, so that training can continue while they are written."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradstore.codecs import tiles
from gradstore.codecs.fingerprint import Fingerprint
from gradstore.history.content import Summary
from gradstore.history.payload import Entry
from gradstore.runtime.forks import no_fork
from gradstore.runtime.lazy import PendingMapping
from gradstore.runtime.threads import default_threads
from gradstore.runtime.workers import Job, run
from gradstore.tensorlogic.arrays import dense_array
from gradstore.tensorlogic.put import PreparedArray, PreparedTensor
from gradstore.tensorlogic.statistics import measure_all
from gradstore.values import frameworks
from gradstore.values.dtypes import Array, Spec
from gradstore.values.forms import Form, Source
from gradstore.values.frameworks import Framework
from gradstore.values.schema import Schema
from gradstore.values.tree import flatten
from gradstore.values.words import digest, from_words

SAMPLES = 8
"""How many values of a weight are stored beside its digest."""
LONG_WORK_BYTES = 64 << 20


class Captured(NamedTuple):
    value: Any
    """Its tensors are opaque objects that only `put` can read."""
    nbytes: int = 0


class Measured(NamedTuple):
    """What a GPU reports about a tensor that stays in its memory."""

    spec: Spec
    digest: bytes
    samples: bytes
    """The bytes of the elements at `probes.positions(size, SAMPLES)`."""
    statistics: tuple[float, float, float, int, int] | None
    """Norm, mean, largest magnitude, zero count and non-finite count, if statistics were requested."""


Measure = Callable[[Mapping[str, Any], bool], Mapping[str, Measured]]
"""`measure(tensors, with_statistics)` starts hashing those of the named tensors that a device can hash itself.

The result has a key for each such tensor, and reading a value waits for the device. The values describe the tensors
as they were at the call, and keep no tensor alive.
"""


def measure_nothing(tensors: Mapping[str, Any], with_statistics: bool) -> Mapping[str, Measured]:
    """The `Measure` that leaves every tensor to the host."""
    return {}


def run_on_spare_cores(jobs: list[Job]) -> None:
    """Use half of the cores, because the framework's own threads keep spinning on the others after each operator.

    They do so for some milliseconds, so long work gets all the cores.
    """
    is_long = sum(job.size for job in jobs) >= LONG_WORK_BYTES
    run(jobs, default_threads() if is_long else max(default_threads() // 2, 1))


def capture(value: Any, what: str, is_fingerprint: Callable[[str], bool] = lambda name: False) -> Captured:
    """Copy `value`. Anything that cannot be stored raises here, in the training thread, with `what` in the message.

    A dense tensor in host memory whose name passes `is_fingerprint` is hashed in place instead of being copied.
    """
    with no_fork():
        flat = flatten(value, what)
        schema = Schema(flat.tokens)
        leaves: dict[str, Any] = dict(zip(schema.scalars, flat.scalars, strict=True))
        jobs = []
        for name, source in zip(schema.tensors, flat.tensors, strict=True):
            specs = source.form.arrays
            if source.copy:  # a GPU tensor, which is copied asynchronously
                leaves[name] = source.copy()
            elif len(specs) == 1 and is_fingerprint(name):
                jobs.append(Job(specs[0].nbytes, partial(_fingerprint_into, leaves, name, source)))
            else:
                matrices = [np.empty(tiles.grid(spec).size, spec.dtype.word) for spec in specs]
                leaves[name] = Source(source.form, partial(_as_arrays, matrices, specs))
                jobs.append(Job(specs[0].nbytes, partial(_copy_into, matrices, source)))
        run_on_spare_cores(jobs)
        return Captured(schema.build(leaves), sum(spec.nbytes for spec in schema.arrays))


def duplicate(value: Any, framework: Framework) -> Any:
    """A live or captured value as `get` would return it after a put, in new arrays on the host."""
    build = frameworks.builder(framework)
    with no_fork():
        flat = flatten(value)
        schema = Schema(flat.tokens)
        leaves: dict[str, Any] = dict(zip(schema.scalars, flat.scalars, strict=True))
        for name, source in zip(schema.tensors, flat.tensors, strict=True):
            matrices = [np.empty(tiles.grid(spec).size, spec.dtype.word) for spec in source.form.arrays]
            _copy_into(matrices, source)
            leaves[name] = build(source.form, matrices)
        return schema.build(leaves)


def capture_named(
    tensors: Mapping[str, Any], what: str, is_fingerprint: Callable[[str], bool], measure: Measure
) -> Captured:
    """Like `capture`, but a GPU fingerprints its own tensors. Reading the captured value then waits for the GPU."""
    on_device = measure({name: each for name, each in tensors.items() if is_fingerprint(str(name))}, True)
    if not on_device:
        return capture(tensors, what, is_fingerprint)
    on_host, nbytes = capture({name: tensors[name] for name in tensors if name not in on_device}, what, is_fingerprint)
    return Captured(PendingMapping(tensors, lambda: on_host | device_fingerprints(on_device)), nbytes)


def device_fingerprints(measured: Mapping[str, Measured]) -> dict[str, PreparedTensor]:
    return {
        name: _prepared(Form("dense", *each.spec), Summary(each.digest, *each.statistics))
        for name, each in measured.items()
        if each.statistics
    }


def fingerprint_of(tensor: Any, what: str, measure: Measure) -> Callable[[], PreparedTensor]:
    """Fingerprint a tensor on any device, treating a sparse one as dense. Calling the result waits for the device."""
    if on_device := measure({"": tensor}, True):
        return lambda: device_fingerprints(on_device)[""]
    with no_fork():
        [source] = flatten(tensor, what).tensors
        if source.form.layout != "dense":
            [source] = flatten(dense_array(source)).tensors
        fingerprint = _fingerprint(source)
    return lambda: fingerprint


class PendingNumber:
    """The current value of a one-element tensor, for a step's meta. Only `item()` waits for the tensor's device."""

    shape = ()

    def __init__(self, tensor: Any) -> None:
        self._copy = capture(tensor, "a logged value").value

    def item(self) -> Any:
        return dense_array(self._copy).item()


def _fingerprint_into(leaves: dict[str, Any], name: str, source: Source) -> None:
    leaves[name] = _fingerprint(source)


def _fingerprint(source: Source) -> PreparedTensor:
    [array], [spec] = source.load(), source.form.arrays
    matrix = tiles.as_matrix(array, spec)
    return _prepared(source.form, Summary(digest(matrix, spec), *measure_all(matrix, spec)[:5]))


def _prepared(form: Form, summary: Summary) -> PreparedTensor:
    return PreparedTensor(form, list, arrays=(PreparedArray(summary, Entry(Fingerprint.id)),))


def _copy_into(matrices: list[Array], source: Source) -> None:
    for array, spec, matrix in zip(source.load(), source.form.arrays, matrices, strict=True):
        np.copyto(matrix, tiles.as_matrix(array, spec))


def _as_arrays(matrices: list[Array], specs: tuple[Spec, ...]) -> list[Array]:
    return list(map(from_words, matrices, specs))
