"""Decode the arrays of a plan.

An exact array is decoded tile by tile, and each tile goes through its whole chain of bases while it is in the CPU
cache. A lossy array is decoded in one piece.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from gradstore.codecs import tiles
from gradstore.codecs.base import SharedPredictor, TileCodec
from gradstore.codecs.lossy.payload import Payload, max_payload_bytes
from gradstore.errors import CorruptError, NoPayloadError
from gradstore.history.payload import OWN_BLOCK_BYTES, Chunk, Entry
from gradstore.runtime.cache import Cache
from gradstore.runtime.workers import Job, run
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.plan import Operation, Plan
from gradstore.values.dtypes import Array
from gradstore.values.words import digest

PACK_CACHE_BYTES = 48 << 20
MAX_BASES = 2  # a tile is predicted from at most its base and that base's base


class Decoder:
    """Serves one call into the store. It caches the blocks that small chunks share, to hash each block only once.

    Wherever a method takes `keep`, that says whether the decoded values also go into the store's cache.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._packs: Cache[memoryview] = Cache(PACK_CACHE_BYTES)

    def run(self, plan: Plan, keep: Callable[[str, Entry], bool], where: str) -> dict[str, list[Array]]:
        """The words of each tensor's stored arrays. `where` names the version in error messages."""
        results: dict[str, list[Array]] = {name: [] for name in plan.tensors}

        def decode(name: str, work: Callable[..., None], *arguments: object) -> None:
            try:
                work(*arguments)
            except CorruptError as error:
                raise CorruptError(f"cannot read {name!r} of {where}: {error}") from error

        def jobs() -> Iterator[Job]:
            for name, array in plan.arrays():
                operation = plan.operation(array)
                size, is_kept = operation.spec.nbytes, keep(name, operation.entry)
                if not operation.codec.has_payload:
                    raise NoPayloadError(f"{where} holds only a fingerprint of {name!r}")
                if not operation.is_tiled:
                    yield Job(size, partial(decode, name, self._append_lossy, operation, is_kept, results[name]))
                    continue
                results[name].append(matrix := _allocate(operation))
                if operation.shared_chunks:
                    yield Job(size, partial(self._preload_predictor, operation), background=True, early=True)
                for tile in range(operation.grid.count):
                    target = operation.grid.view(matrix, tile)
                    yield Job(target.nbytes, partial(decode, name, self._fill, operation, tile, is_kept, target))

        run(jobs(), self._context.threads)
        return results

    def _fill(self, operation: Operation, tile: int, keep: bool, target: Array) -> None:
        """Decode one tile into `target`, which is a view of the array's matrix."""
        cache, chunk = self._context.cache, operation.chunks[tile]
        out = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
        if keep or operation.entry.base or (cache.size and operation.key(tile) in cache):
            self.decode(operation, tile, 1, keep, out)
        elif chunk.length < OWN_BLOCK_BYTES:
            self._decode_tile(operation, tile, self._chunk(chunk), (), out)
        else:  # straight from the database's memory, with no copy
            self._predictor(operation)  # load it first: no thread may wait for another inside a transaction
            self._context.database.borrow(
                [chunk.block], lambda blocks: self._decode_tile(operation, tile, chunk.cut(blocks[0]), (), out)
            )
        if out is not target:
            target[...] = out

    def _decode_tile(
        self, operation: Operation, tile: int, chunk: memoryview, bases: Sequence[Array], out: Array
    ) -> None:
        if predictor := self._predictor(operation):
            predictor.decode(tile, chunk, bases, out)
        else:
            operation.tile_codec.decode(chunk, operation.spec.dtype, bases, out)

    def _predictor(self, operation: Operation) -> SharedPredictor | None:
        if not (chunks := operation.shared_chunks):
            return None
        codec = operation.tile_codec
        return operation.predictor(lambda: codec.read_predictor(self._joined(chunks, operation), operation.spec))

    def _preload_predictor(self, operation: Operation) -> None:
        with suppress(CorruptError):  # a tile's job raises the error again, with the tensor's name
            self._predictor(operation)

    def decode(self, top: Operation, tile: int, count: int, keep: bool, out: Array | None = None) -> list[Array]:
        """Decode a tile of `top` and the same tile of its bases. Returns up to `count` tiles, nearest first."""
        cache, shape = self._context.cache, top.grid.shape(tile)
        tile_bytes = top.tile_bytes(tile)
        chain: list[tuple[Operation, Array | memoryview]] = []  # with each base's cached tile, or else its chunk
        operation: Operation | None = top
        while operation:
            found = cache.get(operation.key(tile)) if cache.size else None
            source = self._chunk(operation.chunks[tile]) if found is None else found
            chain.append((operation, source))
            bases_needed = operation.tile_codec.base_count(source, tile_bytes) if isinstance(source, memoryview) else 0
            count = max(count - 1, bases_needed)
            operation = operation.base if count else None

        nearest: list[Array] = []
        for depth, (operation, source) in reversed(list(enumerate(chain))):
            target = None if depth else out
            if isinstance(source, memoryview):
                result = np.empty(shape, top.spec.dtype.word) if target is None else target
                self._decode_tile(operation, tile, source, nearest, result)
                if keep and depth < MAX_BASES:
                    cache.add(
                        operation.key(tile), tiles.read_only(result.copy() if result is out else result), tile_bytes
                    )
                source = tiles.read_only(result)
            elif target is not None:
                target[...] = source
            nearest = [source, *nearest][:MAX_BASES]
        return nearest

    def _append_lossy(self, operation: Operation, keep: bool, arrays: list[Array]) -> None:
        """Checks the digest too: a user's codec may have changed since the put, which no block's hash would show."""
        words, loss = self.decode_whole(operation, keep), operation.entry.loss
        if not loss or digest(words, operation.spec) != loss.digest:
            raise CorruptError(f"the codec {operation.entry.codec} decodes it to different values than when it was put")
        arrays.append(words if words.flags.writeable else words.copy())

    def decode_whole(self, top: Operation, keep: bool) -> Array:
        """The flat words of an array of any codec. They are read-only if the cache holds them."""
        cache = self._context.cache
        chain: list[Operation] = []
        operation: Operation | None = top
        while operation and (words := cache.get(operation.whole_key)) is None:
            if operation.is_tiled:
                words = self._all_tiles(operation, keep and not chain)
                break
            chain.append(operation)
            operation = operation.base
        for operation in reversed(chain):
            words = self.payload(operation).decode(words, in_place=words is not None and words.flags.writeable)
        assert words is not None
        if keep and chain:
            cache.add(top.whole_key, words := tiles.read_only(words), words.nbytes)
        return words

    def payload(self, operation: Operation) -> Payload:
        assert not isinstance(operation.codec, TileCodec)
        return Payload.from_bytes(operation.codec, operation.spec, self._joined(operation.chunks, operation))

    def _joined(self, chunks: Sequence[Chunk], operation: Operation) -> bytes:
        if sum(chunk.length for chunk in chunks) > max_payload_bytes(operation.spec):  # a list can repeat one block
            raise CorruptError(f"a payload is far longer than its array of {operation.spec}")
        return b"".join(map(self._chunk, chunks))

    def _all_tiles(self, operation: Operation, keep: bool) -> Array:
        matrix = _allocate(operation)
        for tile in range(operation.grid.count):
            self._fill(operation, tile, keep, operation.grid.view(matrix, tile))
        return matrix.reshape(-1)

    def _chunk(self, chunk: Chunk) -> memoryview:
        block = self._packs.get(chunk.block)
        if block is None:
            # NumPy copies without the GIL, which `bytes` would hold while the other threads wait.
            block = self._context.database.borrow([chunk.block], lambda blocks: np.array(blocks[0])).data.toreadonly()
            if chunk.length < len(block):
                self._packs.add(chunk.block, block, len(block))
        return chunk.cut(block)


def _allocate(operation: Operation) -> Array:
    _ = operation.chunks  # checks the declared size against the number of chunks
    return np.empty(operation.grid.size, operation.spec.dtype.word)
