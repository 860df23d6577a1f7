"""`explain`: the plan behind a get. It reads the blocks that a get would, and decodes none."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

from gradstore.blocks.database import Database, RecordReader
from gradstore.codecs.lossless import Lossless, tile_modes
from gradstore.history.ancestry import line
from gradstore.history.node import Node
from gradstore.history.payload import Chunk, Entry
from gradstore.history.revisions import Revision, label, locate
from gradstore.ipld.link import Link
from gradstore.runtime.cache import Cache
from gradstore.runtime.forks import no_fork
from gradstore.store import Store, context_of
from gradstore.tensorlogic.plan import Operation as Planned
from gradstore.tensorlogic.plan import Plan
from gradstore.tensorlogic.reconstruct import PACK_CACHE_BYTES
from gradstore.values.dtypes import Spec
from gradstore.values.names import patterns_of, select

T = TypeVar("T")

BASE_SEARCH_VERSIONS = 20_000

_PARTS = {"dense": ("",), "coo": ("values", "indices"), "affine": ("integers", "scales", "zero points")}


@dataclass(frozen=True, slots=True)
class Operation:
    """A codec turns chunks, and the results before it, into an array."""

    part: str
    """Which of a sparse or quantized tensor's arrays it works towards; "" for a dense one."""
    codec: str
    base: str | None
    """The CID of the base that it decodes; None for the tensor itself."""
    step: int | None
    """Of the nearest version that holds what it decodes, if that is a first parent within 20,000 versions."""
    chunks: int
    chunk_bytes: int
    modes: dict[str, int]
    """How many of the chunks take each mode of `lossless`, or hold the `factors` of its level max."""
    blocks: list[str]
    """The CIDs of the raw blocks that hold the chunks."""


@dataclass(frozen=True, slots=True)
class TensorPlan:
    name: str
    spec: str
    raw_bytes: int
    codec: str
    """As it was asked for."""
    operations: list[Operation]
    """In the order of their work, the deepest base first; none if there is no payload."""
    lossy: bool
    error: float
    """The measured L2 error, relative to the norm of what was put."""
    max_error: float
    feedback: str | None


@dataclass(frozen=True, slots=True)
class Explanation:
    version: str
    step: int
    tensors: list[TensorPlan]
    blocks: int
    """How many a get reads with nothing cached, nodes included, once it has found the version."""
    bytes_read: int
    """Their size. A block is read whole, to be checked, even if other tensors share it."""


class _Watched(Database):
    """The same database with nothing parsed yet, which notes the size of each block that is read."""

    def __init__(self, database: Database) -> None:
        super().__init__(database.where)
        self._database = database
        self.lengths: dict[Link, int] = {}
        self._recent: Cache[bytes] = Cache(PACK_CACHE_BYTES)

    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        def noting(blocks: list[memoryview]) -> T:
            self.lengths.update(zip(links, map(len, blocks), strict=True))
            return use(blocks)

        return self._database.borrow(links, noting)

    def size(self, link: Link) -> int | None:
        return self._database.size(link)

    def records(self, work: Callable[[RecordReader], T]) -> T:
        return self._database.records(work)

    def chunk(self, chunk: Chunk) -> memoryview:
        if (block := self._recent.get(chunk.block)) is None:
            self._recent.add(chunk.block, block := self.get(chunk.block), len(block))
        return chunk.cut(memoryview(block))


@dataclass(slots=True)
class _Level:
    """What is needed of one array in a chain of bases."""

    operation: Planned
    link: Link | None
    chunks: list[Chunk] = field(default_factory=list)
    modes: Counter[str] = field(default_factory=Counter)
    step: int | None = None


def explain(
    store: Store, revision: Revision, names: str | Iterable[str] | None = None, *, attachment: str | None = None
) -> Explanation:
    """What `store.get(revision, names=names, attachment=attachment)` does, when nothing is cached."""
    database, where = context_of(store).database, label(revision)
    with no_fork():
        watched = _Watched(database)
        node = Node(watched, locate(database, revision))
        content = node.content(attachment, where)
        plan = Plan(
            watched, content, None if names is None else select(patterns_of(names), content.schema.names, where)
        )
        is_expired = node.is_expired()
        chains = {
            (name, part): [] if is_expired else _chain(watched, plan.operation(array))
            for name, tensor in plan.tensors.items()
            for part, array in enumerate(tensor.arrays)
        }
        _find_steps(Node(database, node.link), attachment, chains)
        tensors = [_tensor_plan(plan, name, chains) for name in plan.tensors]
    return Explanation(str(node.link), node.step, tensors, len(watched.lengths), sum(watched.lengths.values()))


def _chain(database: _Watched, top: Planned) -> list[_Level]:
    """The tensor first. Each tile follows the bases only as far as its own chunks reach, as in `Decoder.decode`."""
    if not top.codec.has_payload:
        return []
    levels = [_Level(top, None)]

    def level(depth: int) -> _Level | None:
        if depth == len(levels) and (base := levels[-1].operation.base):
            levels.append(_Level(base, levels[-1].operation.entry.base))
        return levels[depth] if depth < len(levels) else None

    first_tiled = 0
    while (lossy := level(first_tiled)) and not lossy.operation.is_tiled:
        lossy.chunks = lossy.operation.chunks
        for chunk in lossy.chunks:
            database.chunk(chunk)
        first_tiled += 1
    for tile in range(top.grid.count if first_tiled < len(levels) else 0):
        depth, count = first_tiled, 1
        while count and (exact := level(depth)):
            depth, count = depth + 1, max(count - 1, _note_tile(database, exact, tile))
    return levels


def _note_tile(database: _Watched, level: _Level, tile: int) -> int:
    """How many bases the tile's chunk needs."""
    operation, (rows, columns) = level.operation, level.operation.grid.shape(tile)
    if not level.chunks:
        for chunk in operation.shared_chunks:
            level.chunks.append(chunk)
            level.modes["factors"] += 1
            database.chunk(chunk)
    level.chunks.append(operation.chunks[tile])
    data, tile_bytes = database.chunk(level.chunks[-1]), rows * columns * operation.spec.dtype.word_size
    if isinstance(operation.codec, Lossless):
        level.modes["raw" if len(data) == tile_bytes else tile_modes.NAMES[tile_modes.header(data).mode]] += 1
    return operation.tile_codec.base_count(data, tile_bytes)


def _find_steps(node: Node, attachment: str | None, chains: dict[tuple[str, int], list[_Level]]) -> None:
    """A base names no version, so look for the ancestors that hold the same entries."""
    pending = {key: list(levels) for key, levels in chains.items() if levels}
    for ancestor in islice(line(node), BASE_SEARCH_VERSIONS):
        content = ancestor.value if attachment is None else ancestor.attachments.get(attachment)
        for (name, part), levels in list(pending.items()):
            if not content or name not in content.schema.tensors or part >= len(content.schema.tensors[name].arrays):
                continue
            if _is_same(content.entry(content.schema.tensors[name].arrays[part]), levels[0].operation.entry):
                levels.pop(0).step = ancestor.step
            if not levels:
                del pending[name, part]
        if not pending:
            return


def _is_same(a: Entry, b: Entry) -> bool:
    return a.as_base() == b.as_base()


def _tensor_plan(plan: Plan, name: str, chains: dict[tuple[str, int], list[_Level]]) -> TensorPlan:
    form, arrays = plan.tensors[name]
    entry = plan.content.entry(arrays[0])
    operations = [
        Operation(
            _PARTS[form.layout][part],
            level.operation.entry.codec,
            str(level.link) if level.link else None,
            level.step,
            len(level.chunks),
            sum(chunk.length for chunk in level.chunks),
            dict(level.modes),
            list(dict.fromkeys(str(chunk.block) for chunk in level.chunks)),
        )
        for part in range(len(arrays))
        for level in reversed(chains[name, part])
    ]
    spec, raw_bytes = str(Spec(form.dtype, form.shape)), sum(each.nbytes for each in form.arrays)
    result = TensorPlan(name, spec, raw_bytes, entry.label or entry.codec, operations, False, 0.0, 0.0, None)
    if (loss := entry.loss) is None:
        return result
    is_lossy = bool(loss.error or loss.max_error)
    return replace(result, lossy=is_lossy, error=loss.error, max_error=loss.max_error, feedback=loss.feedback)
