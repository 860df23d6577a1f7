"""Copy a live value, so that training may go on while it is written."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from gradstore.codecs import tiles
from gradstore.codecs.fingerprint import Fingerprint
from gradstore.history.content import Summary
from gradstore.history.payload import Entry
from gradstore.recording.measures import Measure, Measured
from gradstore.runtime.forks import no_fork
from gradstore.runtime.lazy import PendingMapping
from gradstore.runtime.threads import default_threads
from gradstore.runtime.workers import Job, run
from gradstore.tensorlogic.arrays import dense_array
from gradstore.tensorlogic.put import PreparedArray, PreparedTensor
from gradstore.tensorlogic.statistics import measure_all
from gradstore.values.dtypes import Array, Spec
from gradstore.values.forms import Form, Source
from gradstore.values.schema import Schema
from gradstore.values.tree import flatten
from gradstore.values.words import digest, from_words


class Captured(NamedTuple):
    value: Any
    """For `put` only: its tensors are opaque."""
    nbytes: int


How = Literal["copy", "fingerprint"]


def on_spare_cores(jobs: list[Job]) -> None:
    """Half of the cores: the framework's own threads go on spinning on the others after each of its operations."""
    run(jobs, max(default_threads() // 2, 1))


def capture(value: Any, what: str, how: How = "copy") -> Captured:
    """Whatever cannot be stored is refused now, in the training thread.

    With "fingerprint", a dense tensor in this machine's memory is described where it lies, and never copied.
    """
    fingerprint = how == "fingerprint"
    with no_fork():
        flat = flatten(value, what)
        schema = Schema(flat.tokens)
        nbytes = sum(spec.nbytes for spec in schema.arrays)
        leaves: dict[str, Any] = dict(zip(schema.scalars, flat.scalars, strict=True))
        jobs = []
        for name, source in zip(schema.tensors, flat.tensors, strict=True):
            if source.copy:
                leaves[name] = source.copy()
                continue
            specs = source.form.arrays
            if fingerprint and len(specs) == 1:
                jobs.append(Job(specs[0].nbytes, partial(_describe, source, name, leaves)))
                continue
            matrices = [np.empty(tiles.grid(spec).size, spec.dtype.word) for spec in specs]
            work, leaves[name] = (
                partial(_copy, source, matrices),
                Source(source.form, partial(_arrays, matrices, specs)),
            )
            jobs.append(Job(specs[0].nbytes, work))
        on_spare_cores(jobs)
        return Captured(schema.build(leaves), nbytes)


def fingerprints(leaves: Mapping[str, Any], what: str, measure: Measure) -> Captured:
    """Like `capture` with "fingerprint", but a device measures its own tensors. Reading the value waits for it."""
    on_device = measure(leaves, True)
    rest, nbytes = capture({name: each for name, each in leaves.items() if name not in on_device}, what, "fingerprint")
    return Captured(PendingMapping(leaves, lambda: rest | device_fingerprints(on_device)), nbytes)


def device_fingerprints(measured: Mapping[str, Measured]) -> dict[str, PreparedTensor]:
    return {
        name: _fingerprint(Form("dense", *each.spec), Summary(each.digest, *each.statistics))
        for name, each in measured.items()
        if each.statistics
    }


def fingerprint_of(tensor: Any, what: str, measure: Measure) -> Callable[[], PreparedTensor]:
    """Gives a leaf for `put` that holds no values, wherever the tensor lies. A sparse one counts as dense."""
    if on_device := measure({"": tensor}, True):
        return lambda: device_fingerprints(on_device)[""]
    with no_fork():
        [source] = flatten(tensor, what).tensors
        if source.form.layout != "dense":
            [source] = flatten(dense_array(source)).tensors
        leaves: dict[str, PreparedTensor] = {}
        _describe(source, "", leaves)
        return lambda: leaves[""]


class PendingNumber:
    """A tensor of one element, as it is now, for a step's meta. Only `item` waits for the tensor's device."""

    shape = ()

    def __init__(self, tensor: Any) -> None:
        self._copy = capture(tensor, "a logged value").value

    def item(self) -> Any:
        return dense_array(self._copy).item()


def _describe(source: Source, name: str, leaves: dict[str, Any]) -> None:
    [array], [spec] = source.load(), source.form.arrays
    matrix = tiles.as_matrix(array, spec)
    leaves[name] = _fingerprint(source.form, Summary(digest(matrix, spec), *measure_all(matrix, spec)[:5]))


def _fingerprint(form: Form, summary: Summary) -> PreparedTensor:
    return PreparedTensor(form, list, arrays=(PreparedArray(summary, Entry(Fingerprint.id)),))


def _copy(source: Source, matrices: list[Array]) -> None:
    for array, spec, matrix in zip(source.load(), source.form.arrays, matrices, strict=True):
        np.copyto(matrix, tiles.as_matrix(array, spec))


def _arrays(matrices: list[Array], specs: tuple[Spec, ...]) -> list[Array]:
    return list(map(from_words, matrices, specs))
