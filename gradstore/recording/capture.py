"""Copy a live value, so that training may go on while it is written."""

from typing import Any, NamedTuple

import numpy as np

from gradstore.codecs import tiles
from gradstore.runtime.forks import no_fork
from gradstore.runtime.memory import Allocator
from gradstore.values.forms import Source
from gradstore.values.schema import Schema
from gradstore.values.tree import flatten
from gradstore.values.words import from_words


class Captured(NamedTuple):
    value: Any
    """For `put` only: its tensors are opaque."""
    nbytes: int


def capture(value: Any, what: str) -> Captured:
    """Whatever cannot be stored is refused now, in the training thread."""
    with no_fork():
        flat = flatten(value, what)
        schema = Schema(flat.tokens)
        nbytes = sum(spec.nbytes for spec in schema.arrays)
        allocator = Allocator(nbytes)
        leaves: dict[str, Any] = dict(zip(schema.scalars, flat.scalars, strict=True))
        for name, source in zip(schema.tensors, flat.tensors, strict=True):
            leaves[name] = source.copy() if source.copy else _copy(source, allocator)
        return Captured(schema.build(leaves), nbytes)


def _copy(source: Source, allocator: Allocator) -> Source:
    arrays = []
    for array, spec in zip(source.load(), source.form.arrays, strict=True):
        matrix = allocator.empty(tiles.grid(spec).size, spec.dtype.word)
        np.copyto(matrix, tiles.as_matrix(array, spec))
        arrays.append(from_words(matrix, spec))
    return Source(source.form, lambda: arrays)
