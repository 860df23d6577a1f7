"""Carry out a plan, tile by tile: each goes up its whole chain of bases while it is in the processor's cache."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gradstore.codecs import tiles
from gradstore.errors import CorruptError, NoPayloadError
from gradstore.history.payload import OWN_BLOCK_BYTES, Chunk, Entry
from gradstore.runtime.cache import Cache
from gradstore.runtime.workers import Job, run
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.plan import Operation, Plan
from gradstore.values.dtypes import Array

PACK_CACHE_BYTES = 48 << 20
MAX_REACH = 2


class Decoder:
    """Decodes for the length of one call. It keeps the blocks that small chunks share, to hash each only once."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._packs: Cache[bytes] = Cache(PACK_CACHE_BYTES)

    def run(self, plan: Plan, keep: Callable[[str, Entry], bool], where: str) -> dict[str, list[Array]]:
        """The words of each tensor's arrays. The tiles of those that `keep` picks go into the cache too."""
        results: dict[str, list[Array]] = {name: [] for name in plan.tensors}

        def fill(name: str, operation: Operation, matrix: Array, tile: int, kept: bool) -> None:
            try:
                self.fill(operation, matrix, tile, kept)
            except CorruptError as error:
                raise CorruptError(f"cannot read {name!r} of {where}: {error}") from error

        def jobs() -> Iterator[Job]:
            arrays = plan.arrays()
            matrices = tiles.empty_matrices([plan.content.schema.arrays[array] for _, array in arrays])
            for name, array in arrays:
                operation = plan.operation(array)
                if not operation.codec.has_payload:
                    raise NoPayloadError(f"{where} holds only a fingerprint of {name!r}")
                count, kept = len(operation.chunks), keep(name, operation.entry)  # checked before it is allocated
                results[name].append(matrix := next(matrices))
                for tile in range(count):
                    yield Job(matrix.nbytes // count, partial(fill, name, operation, matrix, tile, kept))

        run(jobs(), self._context.threads)
        return results

    def fill(self, operation: Operation, matrix: Array, tile: int, keep: bool) -> None:
        """Decode one tile into its place in `matrix`."""
        chunk, codec, dtype = operation.chunks[tile], operation.codec, operation.spec.dtype
        with tiles.Filling(matrix, operation.grid, tile) as out:
            if (
                keep
                or operation.entry.base
                or (self._context.cache.size and operation.key(tile) in self._context.cache)
            ):
                self.decode(operation, tile, 1, keep, out)
            elif chunk.length < OWN_BLOCK_BYTES:
                codec.decode(self._chunk(chunk), dtype, (), out)
            else:
                self._context.database.borrow(chunk.block, lambda block: codec.decode(chunk.cut(block), dtype, (), out))

    def decode(self, top: Operation, tile: int, count: int, keep: bool, out: Array | None = None) -> list[Array]:
        """One tile of `top` and of its bases, nearest first: `count` of them, or as many as exist."""
        cache, shape = self._context.cache, top.grid.shape(tile)
        tile_bytes = shape[0] * shape[1] * top.spec.dtype.word_size
        chain: list[tuple[Operation, Array | memoryview]] = []
        operation: Operation | None = top
        while operation:
            found = cache.get(operation.key(tile)) if cache.size else None
            source = self._chunk(operation.chunks[tile]) if found is None else found
            chain.append((operation, source))
            count = max(count - 1, operation.codec.reach(source, tile_bytes) if isinstance(source, memoryview) else 0)
            operation = operation.base if count else None

        nearest: list[Array] = []
        for depth, (operation, source) in reversed(list(enumerate(chain))):
            target = None if depth else out
            if isinstance(source, memoryview):
                result = np.empty(shape, top.spec.dtype.word) if target is None else target
                operation.codec.decode(source, top.spec.dtype, nearest, result)
                if keep and depth < MAX_REACH:
                    cache.add(operation.key(tile), tiles.frozen(result.copy() if result is out else result), tile_bytes)
                source = tiles.frozen(result)
            elif target is not None:
                target[...] = source
            nearest = [source, *nearest][:MAX_REACH]
        return nearest

    def _chunk(self, chunk: Chunk) -> memoryview:
        block = self._packs.get(chunk.block)
        if block is None:
            block = self._context.database.get(chunk.block)
            if chunk.length < len(block):
                self._packs.add(chunk.block, block, len(block))
        return chunk.cut(memoryview(block))
