"""Copy a live value, so that training may go on while it is written."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from gradstore.codecs import tiles
from gradstore.codecs.fingerprint import Fingerprint
from gradstore.history.payload import Entry
from gradstore.history.summary import Summary
from gradstore.runtime.forks import no_fork
from gradstore.runtime.memory import Allocator
from gradstore.runtime.pool import default_threads
from gradstore.runtime.workers import LARGE_BYTES, Job, run
from gradstore.tensorlogic.ahead import HeadStart
from gradstore.tensorlogic.arrays import dense_array
from gradstore.tensorlogic.kept import Kept, KeptArray
from gradstore.tensorlogic.statistics import measure_all
from gradstore.values.dtypes import Array, Spec
from gradstore.values.forms import Source
from gradstore.values.schema import Schema
from gradstore.values.tree import flatten
from gradstore.values.words import digest, from_words


class Captured(NamedTuple):
    value: Any
    """For `put` only: its tensors are opaque."""
    nbytes: int


How = Literal["copy", "fingerprint"] | HeadStart
Spread = Callable[[list[Job]], None]
"""Does jobs on several threads, while the training thread waits."""


def on_spare_cores(jobs: list[Job]) -> None:
    """Half of the cores: the framework's own threads go on spinning on the others after each of its operations."""
    run(jobs, max(default_threads() // 2, 1))


def capture(value: Any, what: str, how: How = "copy", spread: Spread = on_spare_cores) -> Captured:
    """Whatever cannot be stored is refused now, in the training thread.

    With "fingerprint", a dense tensor in this machine's memory is described where it lies, and never copied. With a
    `HeadStart`, a large one is also coded now.
    """
    fingerprint = how == "fingerprint"
    with no_fork():
        flat = flatten(value, what)
        schema = Schema(flat.tokens)
        nbytes = sum(spec.nbytes for spec in schema.arrays)
        allocator = Allocator(0 if fingerprint else nbytes)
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
            matrices = [allocator.empty(tiles.grid(spec).size, spec.dtype.word) for spec in specs]
            work, leaves[name] = (
                partial(_copy, source, matrices),
                Source(source.form, partial(_arrays, matrices, specs)),
            )
            if isinstance(how, HeadStart) and len(specs) == 1 and specs[0].nbytes >= LARGE_BYTES:
                work, nbytes = partial(_code, work, how, name, leaves), nbytes + specs[0].nbytes
            jobs.append(Job(specs[0].nbytes, work))
        spread(jobs)
        return Captured(schema.build(leaves), nbytes)


def fingerprint_of(tensor: Any, what: str) -> Any:
    """A leaf for `put` that holds no values, wherever the tensor lies. A sparse one counts as dense."""
    with no_fork():
        [source] = flatten(tensor, what).tensors
        if source.form.layout != "dense":
            [source] = flatten(dense_array(source)).tensors
        leaves: dict[str, Any] = {}
        _describe(source, "", leaves)
        return leaves[""]


def _describe(source: Source, name: str, leaves: dict[str, Any]) -> None:
    [array], [spec] = source.load(), source.form.arrays
    matrix = tiles.as_matrix(array, spec)
    summary = Summary(digest(matrix, spec), *measure_all(matrix, spec)[:5])
    leaves[name] = Kept(source.form, list, arrays=(KeptArray(summary, Entry(Fingerprint.id)),))


def _copy(source: Source, matrices: list[Array]) -> None:
    for array, spec, matrix in zip(source.load(), source.form.arrays, matrices, strict=True):
        np.copyto(matrix, tiles.as_matrix(array, spec))


def _code(copy: Callable[[], None], head_start: HeadStart, name: str, leaves: dict[str, Any]) -> None:
    copy()
    leaves[name] = head_start.coded(name, leaves[name])


def _arrays(matrices: list[Array], specs: tuple[Spec, ...]) -> list[Array]:
    return list(map(from_words, matrices, specs))
