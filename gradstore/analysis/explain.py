"""`explain`: the plan behind a get. It reads the same blocks as a get, but decodes nothing."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

from gradstore.analysis.arguments import Names, select_names
from gradstore.blocks.database import Database, RecordReader
from gradstore.codecs.lossless import Lossless, tile_modes
from gradstore.errors import NoPayloadError
from gradstore.history.ancestry import line
from gradstore.history.content import Content
from gradstore.history.node import Node
from gradstore.history.payload import Chunk
from gradstore.history.revisions import Revision, label, locate
from gradstore.ipld.link import Link
from gradstore.runs.attachments import RESUME, SNAPSHOT, TAPE, is_standalone
from gradstore.runtime.cache import Cache
from gradstore.runtime.forks import no_fork
from gradstore.store import Store, context_of
from gradstore.tensorlogic.get import trusted_resolver
from gradstore.tensorlogic.plan import Operation as PlannedOperation
from gradstore.tensorlogic.plan import Plan
from gradstore.tensorlogic.reconstruct import PACK_CACHE_BYTES
from gradstore.values.dtypes import Spec

T = TypeVar("T")

BASE_SEARCH_VERSIONS = 20_000

_PARTS = {"dense": ("",), "coo": ("values", "indices"), "affine": ("integers", "scales", "zero points")}


@dataclass(frozen=True, slots=True)
class Operation:
    """One decode step of a plan: a codec turns chunks, and the results of earlier operations, into an array."""

    part: str
    """For a sparse or quantized tensor, the array that is being decoded, such as "indices"; otherwise empty."""
    codec: str
    base: str | None
    """The CID of the base that this operation decodes, or None if it decodes the tensor itself."""
    step: int | None
    """The step of the nearest version that holds the decoded array, if that is within 20,000 first parents."""
    chunks: int
    chunk_bytes: int
    modes: dict[str, int]
    """The number of chunks in each mode of `lossless`. "factors" counts the chunks of shared low-rank factors."""
    blocks: list[str]
    """The CIDs of the raw blocks that hold the chunks."""


@dataclass(frozen=True, slots=True)
class TensorPlan:
    """How one tensor is rebuilt."""

    name: str
    spec: str
    raw_bytes: int
    codec: str
    """The codec that the put asked for, with its options."""
    operations: list[Operation]
    """In decoding order, so the deepest base is first. Empty if the tensor has no payload."""
    lossy: bool
    error: float
    """The measured L2 error, relative to the norm of what was put."""
    max_error: float
    feedback: str | None


@dataclass(frozen=True, slots=True)
class Explanation:
    """The result of `explain`."""

    version: str
    step: int
    tensors: list[TensorPlan]
    blocks: int
    """The number of blocks, nodes included, that a cold get reads after it has resolved the revision."""
    bytes_read: int
    """The size of those blocks. A block is read whole to check its CID, even if other tensors share it."""
    replayed: int = 0
    """For a taped step, the number of steps that a cold get rebuilds, this one included."""


class _ReadTracker(Database):
    """Wraps a database, with an empty cache of parsed blocks, and records the size of each block that is read."""

    def __init__(self, database: Database) -> None:
        super().__init__(database.where)
        self._database = database
        self.lengths: dict[Link, int] = {}
        self._recent: Cache[bytes] = Cache(PACK_CACHE_BYTES)

    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        def track_and_use(blocks: list[memoryview]) -> T:
            self.lengths.update(zip(links, map(len, blocks), strict=True))
            return use(blocks)

        return self._database.borrow(links, track_and_use)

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
    """One array in a chain of bases, with the chunks of it that the get needs."""

    operation: PlannedOperation
    link: Link | None
    chunks: list[Chunk] = field(default_factory=list)
    modes: Counter[str] = field(default_factory=Counter)
    step: int | None = None


def explain(store: Store, revision: Revision, names: Names = None, *, attachment: str | None = None) -> Explanation:
    """Describe what `store.get(revision, names=names, attachment=attachment)` reads and decodes with an empty cache.

    Raises NotFoundError for an unknown revision, name or attachment, and NoPayloadError for a taped step unless the
    store has `trust_tapes`.

        tl.explain(store, "run@20", "fc.weight").bytes_read
    """
    database, where = context_of(store).database, label(revision)
    with no_fork():
        tracker = _ReadTracker(database)
        node = Node(tracker, locate(database, revision))
        content = node.content(attachment, where)
        plan = Plan(tracker, content, set(select_names(names, content.schema.names, where)))
        is_expired = node.is_expired()
        chains = {
            (name, part): [] if is_expired else _chain(tracker, plan.operation(array))
            for name, tensor in plan.tensors.items()
            for part, array in enumerate(tensor.arrays)
        }
        _find_steps(Node(database, node.link), attachment, chains)
        tensors, replayed = [_tensor_plan(plan, name, chains) for name in plan.tensors], 0
        if taped := node.taped_names.intersection(plan.tensors) if attachment is None and not is_expired else ():
            trusted_resolver(context_of(store), where)
            replayed, operation = _tape_operation(tracker, node, where)
            tensors = [
                replace(each, codec=TAPE, operations=[operation]) if each.name in taped else each for each in tensors
            ]
    lengths = tracker.lengths
    return Explanation(str(node.link), node.step, tensors, len(lengths), sum(lengths.values()), replayed)


def _tape_operation(database: _ReadTracker, node: Node, where: str) -> tuple[int, Operation]:
    """Read what a replay to a taped step reads. Returns the number of its steps, and the step's own operation."""
    steps: list[Node] = []
    for start in line(node):
        if start.is_expired():
            raise NoPayloadError(f"{where} cannot be rebuilt: step {start.step} has expired")
        if SNAPSHOT in start.attachments and (steps or is_standalone(start)):
            break
        steps.append(start)
    else:
        raise NoPayloadError(f"{where} cannot be rebuilt: this store has no snapshot before it")

    def chunks_of(content: Content) -> list[Chunk]:
        plan = Plan(database, content)
        levels = [level for _, array in plan.arrays() for level in _chain(database, plan.operation(array))]
        return [chunk for level in levels for chunk in level.chunks]

    chunks_of(start.attachments[SNAPSHOT])
    for step in steps:
        for name in step.contents.keys() - {SNAPSHOT, RESUME}:
            chunks_of(step.contents[name])
    chunks = [chunk for name in node.tape_attachments for chunk in chunks_of(node.attachments[name])]
    blocks = list(dict.fromkeys(str(chunk.block) for chunk in chunks))
    own = Operation("", TAPE, None, node.step, len(chunks), sum(chunk.length for chunk in chunks), {}, blocks)
    return len(steps) or 1, own


def _chain(database: _ReadTracker, top: PlannedOperation) -> list[_Level]:
    """The array and then its bases. As in a get, each tile follows only as many bases as its own chunks need."""
    if not top.codec.has_payload:
        return []
    levels = [_Level(top, None)]

    def level(depth: int) -> _Level | None:
        if depth == len(levels) and (base := levels[-1].operation.base):
            levels.append(_Level(base, levels[-1].operation.entry.base))
        return levels[depth] if depth < len(levels) else None

    first_tiled = 0  # a chain is any number of lossy arrays, which are read whole, and then tiled exact arrays
    while (lossy := level(first_tiled)) and not lossy.operation.is_tiled:
        lossy.chunks = lossy.operation.chunks
        for chunk in lossy.chunks:
            database.chunk(chunk)
        first_tiled += 1
    for tile in range(top.grid.count if first_tiled < len(levels) else 0):
        depth, count = first_tiled, 1
        while count and (exact := level(depth)):
            depth, count = depth + 1, max(count - 1, _read_tile(database, exact, tile))
    return levels


def _read_tile(database: _ReadTracker, level: _Level, tile: int) -> int:
    """Add a tile's chunk to `level`, and return the number of bases that the chunk needs."""
    operation = level.operation
    if not level.chunks:
        for chunk in operation.shared_chunks:
            level.chunks.append(chunk)
            level.modes["factors"] += 1
            database.chunk(chunk)
    level.chunks.append(operation.chunks[tile])
    data, tile_bytes = database.chunk(level.chunks[-1]), operation.tile_bytes(tile)
    if isinstance(operation.codec, Lossless):
        level.modes["raw" if len(data) == tile_bytes else tile_modes.NAMES[tile_modes.header(data).mode]] += 1
    return operation.tile_codec.base_count(data, tile_bytes)


def _find_steps(node: Node, attachment: str | None, chains: dict[tuple[str, int], list[_Level]]) -> None:
    """Set each level's step. A base does not link to its version, so search the ancestors for the same entry."""
    pending = {key: list(levels) for key, levels in chains.items() if levels}
    for ancestor in islice(line(node), BASE_SEARCH_VERSIONS):
        content = ancestor.value if attachment is None else ancestor.attachments.get(attachment)
        for (name, part), levels in list(pending.items()):
            if not content or name not in content.schema.tensors or part >= len(content.schema.tensors[name].arrays):
                continue
            entry = content.entry(content.schema.tensors[name].arrays[part])
            if entry.as_base() == levels[0].operation.entry.as_base():
                levels.pop(0).step = ancestor.step
            if not levels:
                del pending[name, part]
        if not pending:
            return


def _tensor_plan(plan: Plan, name: str, chains: dict[tuple[str, int], list[_Level]]) -> TensorPlan:
    form, arrays = plan.tensors[name]
    entry = plan.content.entry(arrays[0])
    operations = [
        Operation(
            _PARTS[form.layout][part],
            level.operation.entry.codec_name,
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
    codec, loss = entry.label or entry.codec_name, entry.loss
    error, max_error, feedback = (loss.error, loss.max_error, loss.feedback) if loss else (0.0, 0.0, None)
    return TensorPlan(name, spec, raw_bytes, codec, operations, bool(error or max_error), error, max_error, feedback)
