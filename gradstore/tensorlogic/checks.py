"""Verify one version: its node agrees with its parent, its blocks are intact, and its tensors decode."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from multiformats import CID

from gradstore.blocks.database import BadBlockError
from gradstore.codecs.fingerprint import Fingerprint
from gradstore.errors import CorruptError, FormatVersionError, LimitError, NotFoundError
from gradstore.history.content import LISTS, Content
from gradstore.history.meta import decode_meta
from gradstore.history.node import Node, check_lineage, skip_link
from gradstore.history.payload import Entry
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Link
from gradstore.runtime.cache import ITEM_OVERHEAD_BYTES, Cache
from gradstore.runtime.memory import check_memory
from gradstore.runtime.workers import Job, run
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.plan import Operation
from gradstore.tensorlogic.reconstruct import MAX_BASES, Decoder
from gradstore.values import words

Faults = dict[str, Link | None]
"""Each distinct error message, and the damaged block if there is one."""


@dataclass(frozen=True, slots=True)
class Problem:
    """One fault that `verify` found, with as much as is known about where it is."""

    message: str
    version: CID | None = None
    step: int | None = None
    attachment: str | None = None
    tensor: str | None = None
    block: CID | None = None
    """The block that is damaged or missing."""

    def __str__(self) -> str:
        location = [
            f"version {str(self.version)[-8:]}" if self.version else "",
            "" if self.step is None else f"step {self.step}",
            "" if self.attachment is None else f"attachment {self.attachment!r}",
            "" if self.tensor is None else f"tensor {self.tensor!r}",
        ]
        return ": ".join(filter(None, [", ".join(filter(None, location)), self.message]))


def bad_block(error: Exception) -> Link | None:
    return error.args[0] if isinstance(error, BadBlockError) else None


@contextmanager
def noting(faults: Faults) -> Iterator[None]:
    try:
        yield
    except (CorruptError, LimitError) as error:
        faults[str(error)] = bad_block(error)


def _problems(faults: Faults, node: Node, attachment: str | None = None, tensor: str | None = None) -> list[Problem]:
    return [
        Problem(message, node.link.cid(), node.step, attachment, tensor, block.cid() if block else None)
        for message, block in faults.items()
    ]


class Checker:
    """Verifies versions one by one, and reads a block only once however many versions share it."""

    def __init__(self, context: Context, deep: bool) -> None:
        self._context = replace(context, cache=Cache(0))  # trust nothing decoded earlier
        self._database, self._deep, self._most_cached = context.database, deep, context.cache.limit
        self.bytes_read = 0
        self._blocks: dict[Link, int | Faults] = {}  # each block's length, or its faults
        self._bases: dict[Link, Faults | None] = {}  # the faults in each base's chain

    def check(self, link: Link) -> tuple[list[Problem], bool]:
        """A version's problems, and whether it has expired. An expired version may lack its chunks and bases."""
        try:
            node = Node(self._database, link)
        except CorruptError as error:
            return [Problem(str(error), link.cid(), block=link.cid())], False
        faults: Faults = {}
        contents: dict[str | None, Content] = {None: node.value}
        is_expired = True  # if the expiry record is damaged, report only that and no missing chunks
        with noting(faults):
            is_expired = node.is_expired()
        with noting(faults):
            _check_node(node, self._deep)
        with noting(faults):
            contents = node.contents
        problems = _problems(faults, node)
        for attachment, content in contents.items():
            problems += self._check_content(node, attachment, content, is_expired)
        return problems, is_expired

    def _check_content(self, node: Node, attachment: str | None, content: Content, is_expired: bool) -> list[Problem]:
        faults: Faults = {}
        with noting(faults):
            digest = content.schema.digest([summary.digest for summary in content.summaries], content.scalars)
            content.check_lengths()
            if digest != content.digest:
                raise CorruptError("the value's digest does not follow from its schema, summary and scalars")
        if faults:
            return self._check_remains(node, attachment, content, is_expired, faults)
        self._make_room_for_bases(content)
        decoder, problems = Decoder(self._context), list[Problem]()

        def check(name: str, array: int) -> list[Problem]:
            faults = self._entry_faults(content, array, is_expired)
            if not faults and not is_expired:
                try:
                    self._check_decoding(decoder, content, array)
                except (CorruptError, LimitError) as error:
                    faults = {str(error): bad_block(error)}
            return _problems(faults, node, attachment, name) if faults else []

        arrays = ((name, array) for name, tensor in content.schema.tensors.items() for array in tensor.arrays)
        jobs = (Job(content.schema.arrays[array].nbytes, partial(check, name, array)) for name, array in arrays)
        run(jobs, self._context.threads, problems.extend)
        return problems

    def _make_room_for_bases(self, content: Content) -> None:
        """Let the cache hold a few values of this size. A larger one would fill up with bases that nothing needs."""
        cache, size = self._context.cache, sum(each.nbytes + 2 * ITEM_OVERHEAD_BYTES for each in content.schema.arrays)
        cache.limit = min(max(cache.limit, (MAX_BASES + 2) * size), self._most_cached)

    def _check_remains(
        self, node: Node, attachment: str | None, content: Content, is_expired: bool, faults: Faults
    ) -> list[Problem]:
        """Find the remaining bad blocks of a value whose schema, summary or scalars are damaged."""
        for key in LISTS:
            with suppress(CorruptError, LimitError):
                for link in content.stored_list(key).links():
                    if not isinstance(found := self._block(link), int):
                        faults |= found
        with noting(faults):
            for array in range(len(content.payload)):
                faults |= self._entry_faults(content, array, is_expired)
        return _problems(faults, node, attachment)

    def _entry_faults(self, content: Content, array: int, is_expired: bool) -> Faults:
        try:
            entry = Entry.from_node(content.payload[array])
            if not is_expired:
                return self._chain_faults(entry)
            entry.read_chunks(self._database)
        except (CorruptError, LimitError) as error:
            return {str(error): bad_block(error)}
        return {}

    def _chain_faults(self, entry: Entry) -> Faults:
        """The faults in the chunks of an array and its bases. Costs fall along a chain, which bounds the recursion."""
        faults: Faults = {}
        try:
            for chunk in entry.read_chunks(self._database):
                if isinstance(found := self._block(chunk.block), int):
                    chunk.check_within(found)
                else:
                    faults |= found
            if entry.base:
                base = entry.read_base(self._database)
                if entry.base not in self._bases:
                    self._bases[entry.base] = self._chain_faults(base) or None
                faults |= self._bases[entry.base] or {}
        except (CorruptError, LimitError) as error:
            faults[str(error)] = bad_block(error)
        return faults

    def _block(self, link: Link) -> int | Faults:
        if link not in self._blocks:
            try:
                self._blocks[link] = length = self._database.borrow([link], lambda blocks: len(blocks[0]))
                self.bytes_read += length
            except CorruptError as error:
                self._blocks[link] = {str(error): link}
        return self._blocks[link]

    def _check_decoding(self, decoder: Decoder, content: Content, array: int) -> None:
        entry, spec = content.entry(array), content.schema.arrays[array]
        if entry.chunks is None and entry.codec == Fingerprint.id:
            return
        with suppress(*() if self._deep else [FormatVersionError]):  # a shallow check accepts an unknown codec
            operation = Operation(self._database, spec, entry)
            if not operation.codec.has_payload:
                raise CorruptError("a fingerprint has chunks")
            _ = operation.chunks, operation.base and operation.base.chunks
        if self._deep:
            with check_memory(spec.nbytes, "it"):
                decoded = decoder.decode_whole(operation, keep=entry.base is not None)
            if words.digest(decoded, spec) != (entry.loss.digest if entry.loss else content.summaries[array].digest):
                raise CorruptError("its decoded values do not match its digest")


def _check_node(node: Node, deep: bool) -> None:
    """Check the node's encoding, its meta, and the fields that are derived from its parent."""
    if deep:
        dagcbor.decode(node.database.get(node.link))
    if "meta" in node.fields:
        decode_meta(node.fields["meta"])
    try:
        parent = node.ancestor(node.parents[0]) if node.parents else None
        skip = skip_link(parent) if parent else None
    except (CorruptError, NotFoundError):  # the walk over the history has reported it
        return
    check_lineage(node, parent, skip)
