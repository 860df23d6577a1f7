"""Carry out a plan, tile by tile: each goes up its whole chain of bases while it is in the processor's cache.

A lossy array is decoded in one piece instead.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from gradstore.codecs import tiles
from gradstore.codecs.base import SharedPredictor, TileCodec
from gradstore.codecs.lossy.payload import Payload, max_payload_bytes
from gradstore.errors import CorruptError, NoPayloadError
from gradstore.history.payload import OWN_BLOCK_BYTES, Chunk, Entry
from gradstore.runtime.cache import Cache
from gradstore.runtime.memory import Allocator
from gradstore.runtime.workers import Job, run
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.plan import Operation, Plan
from gradstore.values.dtypes import Array
from gradstore.values.words import digest

PACK_CACHE_BYTES = 48 << 20
MAX_REACH = 2


class Task:
    """One tile to decode, and its place in the result."""

    def __init__(self, name: str, operation: Operation, matrix: Array, tile: int, keep: bool) -> None:
        self.name, self.operation, self.tile, self.keep = name, operation, tile, keep
        self.chunk, self.place = operation.chunks[tile], operation.grid.view(matrix, tile)

    def contiguous(self) -> Array:
        """What to decode into: the place itself, unless the tile is narrower than its matrix."""
        return self.place if self.place.flags.c_contiguous else np.empty(self.place.shape, self.place.dtype)

    def settle(self, out: Array) -> None:
        if out is not self.place:
            self.place[...] = out


class WholeTask(NamedTuple):
    """One lossy array to decode, and the list to add its words to."""

    name: str
    operation: Operation
    keep: bool
    result: list[Array]


def _tasks(
    plan: Plan, keep: Callable[[str, Entry], bool], where: str, results: dict[str, list[Array]]
) -> Iterator[Task | WholeTask]:
    """Each tile of the plan. An array is allocated, and put into `results`, when its turn comes."""
    arrays, specs = plan.arrays(), plan.content.schema.arrays
    allocator = Allocator(sum(specs[array].nbytes for _, array in arrays))
    for name, array in arrays:
        operation = plan.operation(array)
        if not operation.codec.has_payload:
            raise NoPayloadError(f"{where} holds only a fingerprint of {name!r}")
        if not operation.is_tiled:
            yield WholeTask(name, operation, keep(name, operation.entry), results[name])
            continue
        _, kept = operation.chunks, keep(name, operation.entry)  # checks the size before it is allocated
        results[name].append(matrix := allocator.empty(operation.grid.size, operation.spec.dtype.word))
        for tile in range(operation.grid.count):
            yield Task(name, operation, matrix, tile, kept)


class Decoder:
    """Decodes for the length of one call. It keeps the blocks that small chunks share, to hash each only once."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._packs: Cache[bytes] = Cache(PACK_CACHE_BYTES)

    def run(self, plan: Plan, keep: Callable[[str, Entry], bool], where: str) -> dict[str, list[Array]]:
        """The words of each tensor's arrays. The tiles of those that `keep` picks go into the cache too."""
        results: dict[str, list[Array]] = {name: [] for name in plan.tensors}
        run(self._jobs(_tasks(plan, keep, where, results), where), self._context.threads)
        return results

    def _jobs(self, tasks: Iterator[Task | WholeTask], where: str) -> Iterator[Job]:
        for task in tasks:
            if isinstance(task, Task) and not task.tile and task.operation.shared_chunks:
                yield Job(
                    task.operation.spec.nbytes, partial(self._prepare, task.operation), background=True, early=True
                )
            size = task.place.nbytes if isinstance(task, Task) else task.operation.spec.nbytes
            yield Job(size, partial(self._fill_or_explain, task, where))

    def _fill_or_explain(self, task: Task | WholeTask, where: str) -> None:
        try:
            if isinstance(task, Task):
                self.fill(task)
            else:
                task.result.append(self._checked(task.operation, task.keep))
        except CorruptError as error:
            raise CorruptError(f"cannot read {task.name!r} of {where}: {error}") from error

    def fill(self, task: Task) -> None:
        if self._needs_chain(task):
            out = task.contiguous()
            self.decode(task.operation, task.tile, 1, task.keep, out)
            task.settle(out)
        elif task.chunk.length < OWN_BLOCK_BYTES:
            self._decode_alone(task, self._chunk(task.chunk))
        else:
            self._shared(task.operation)  # now, since no thread may wait for another inside a transaction
            self._context.database.borrow(
                [task.chunk.block], lambda blocks: self._decode_alone(task, task.chunk.cut(blocks[0]))
            )

    def _decode_alone(self, task: Task, chunk: memoryview) -> None:
        self._decode_tile(task.operation, task.tile, chunk, (), out := task.contiguous())
        task.settle(out)

    def _decode_tile(
        self, operation: Operation, tile: int, chunk: memoryview, bases: Sequence[Array], out: Array
    ) -> None:
        if shared := self._shared(operation):
            shared.decode(tile, chunk, bases, out)
        else:
            operation.tile_codec.decode(chunk, operation.spec.dtype, bases, out)

    def _shared(self, operation: Operation) -> SharedPredictor | None:
        if not (chunks := operation.shared_chunks):
            return None
        codec = operation.tile_codec
        return operation.shared(lambda: codec.read_predictor(self._joined(chunks, operation), operation.spec))

    def _prepare(self, operation: Operation) -> None:
        with suppress(CorruptError):  # its tiles will meet it again, and say whose it is
            self._shared(operation)

    def _needs_chain(self, task: Task) -> bool:
        cache, operation = self._context.cache, task.operation
        return bool(task.keep or operation.entry.base or (cache.size and operation.key(task.tile) in cache))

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
            reach = operation.tile_codec.base_count(source, tile_bytes) if isinstance(source, memoryview) else 0
            count = max(count - 1, reach)
            operation = operation.base if count else None

        nearest: list[Array] = []
        for depth, (operation, source) in reversed(list(enumerate(chain))):
            target = None if depth else out
            if isinstance(source, memoryview):
                result = np.empty(shape, top.spec.dtype.word) if target is None else target
                self._decode_tile(operation, tile, source, nearest, result)
                if keep and depth < MAX_REACH:
                    cache.add(
                        operation.key(tile), tiles.read_only(result.copy() if result is out else result), tile_bytes
                    )
                source = tiles.read_only(result)
            elif target is not None:
                target[...] = source
            nearest = [source, *nearest][:MAX_REACH]
        return nearest

    def _checked(self, operation: Operation, keep: bool) -> Array:
        """A user's codec may have changed since it wrote, which no block's hash would show."""
        words, loss = self.decode_whole(operation, keep), operation.entry.loss
        if not loss or digest(words, operation.spec) != loss.digest:
            raise CorruptError(f"the codec {operation.entry.codec} decodes it to other values than when it was put")
        return words if words.flags.writeable else words.copy()

    def decode_whole(self, top: Operation, keep: bool) -> Array:
        """The flat words of an array of any codec; read-only if the cache holds them."""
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
        _ = operation.chunks  # checks the declared size before it is allocated
        matrix = np.empty(operation.grid.size, operation.spec.dtype.word)
        for tile in range(operation.grid.count):
            self.fill(Task("", operation, matrix, tile, keep))
        return matrix.reshape(-1)

    def _chunk(self, chunk: Chunk) -> memoryview:
        block = self._packs.get(chunk.block)
        if block is None:
            block = self._context.database.get(chunk.block)
            if chunk.length < len(block):
                self._packs.add(chunk.block, block, len(block))
        return chunk.cut(memoryview(block))
