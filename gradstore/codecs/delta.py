"""The lossless delta coder on its own, without a store."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradstore.codecs import envelope, tiles
from gradstore.codecs.envelope import CHECK_BYTES
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.streams import Reader, Writer
from gradstore.errors import InvalidInputError
from gradstore.runtime import workers
from gradstore.runtime.forks import no_fork
from gradstore.runtime.threads import default_threads
from gradstore.values import frameworks, words
from gradstore.values.dtypes import Array, Spec

_MAGIC = b"GSD"


def encode_delta(base: Any, target: Any) -> bytes:
    """Code `target` exactly, using `base` wherever that makes it smaller.

    Both are dense NumPy, PyTorch or JAX arrays, of one dtype and shape.
    """
    with no_fork():
        (spec, before), (target_spec, after) = _matrix(base, "base"), _matrix(target, "target")
        if spec != target_spec:
            raise InvalidInputError(f"the base is {spec} but the target is {target_spec}; they must agree")

        def encode(tile: int) -> bytes:
            return Lossless().encode(tiles.cut(after, spec, tile), spec.dtype, [tiles.cut(before, spec, tile)]).data

        chunks: list[bytes] = []
        workers.run(_jobs(spec, encode), default_threads(), chunks.append)
        lengths = Writer()
        lengths.varint(*map(len, chunks))
        return envelope.seal(_MAGIC, words.digest(before, spec)[:CHECK_BYTES], lengths.finish(), *chunks)


def decode_delta(base: Any, data: bytes) -> Array:
    """The target that `encode_delta(base, target)` made `data` from, as a fresh NumPy array."""
    reader = Reader(envelope.unseal(_MAGIC, data, "a delta", "encode_delta"))
    with no_fork():
        spec, before = _matrix(base, "base")
        if reader.take(CHECK_BYTES) != words.digest(before, spec)[:CHECK_BYTES]:
            raise InvalidInputError("this is not the base that the delta was made against")
        lengths = [reader.varint(tiles.TILE_BYTES) for _ in range(tiles.grid(spec).count)]
        chunks = [reader.take(length) for length in lengths]
        reader.finish()
        after = np.empty(before.shape, spec.dtype.word)

        def decode(tile: int) -> None:
            base_tile = tiles.cut(before, spec, tile)
            out = np.empty_like(base_tile)
            Lossless().decode(chunks[tile], spec.dtype, [base_tile], out)
            tiles.grid(spec).view(after, tile)[...] = out

        workers.run(_jobs(spec, decode), default_threads())
        return words.from_words(after, spec)


def compression_ratio(original_size: int, compressed_size: int) -> float:
    """`original_size / compressed_size`: above 1 is smaller. Nothing to nothing is 1; something to nothing, inf."""
    if original_size < 0 or compressed_size < 0:
        raise InvalidInputError(f"sizes cannot be negative: {original_size} and {compressed_size}")
    if not compressed_size:
        return math.inf if original_size else 1.0
    return original_size / compressed_size


def _jobs(spec: Spec, work: Callable[[int], Any]) -> list[workers.Job]:
    count = tiles.grid(spec).count
    return [workers.Job(spec.nbytes // count, partial(work, tile)) for tile in range(count)]


def _matrix(array: Any, role: str) -> tuple[Spec, Array]:
    try:
        source = frameworks.source(array)
    except InvalidInputError as error:
        raise InvalidInputError(f"cannot code the {role}: {error}") from None
    if not source or source.form.layout != "dense":
        raise InvalidInputError(f"the {role} must be a dense array, which this {type(array).__name__} is not")
    [spec], [loaded] = source.form.arrays, source.load()
    return spec, tiles.as_matrix(loaded, spec)
