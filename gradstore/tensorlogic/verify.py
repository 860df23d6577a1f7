"""Check a history: that every block is there and whole, and, deeply, that it decodes to what was put."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from multiformats import CID

from gradstore.codecs.fingerprint import Fingerprint
from gradstore.errors import CorruptError, FormatVersionError, NotFoundError, parsing
from gradstore.history import refs
from gradstore.history.content import Content
from gradstore.history.meta import decode_meta
from gradstore.history.node import Node, history_digest, skip_link
from gradstore.history.payload import Chunk, Entry
from gradstore.history.walk import Progress, reachable
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Link
from gradstore.runtime.cache import Cache
from gradstore.runtime.forks import no_fork
from gradstore.runtime.workers import Job, run
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.plan import Operation, Plan
from gradstore.tensorlogic.reconstruct import Decoder
from gradstore.values import words


@dataclass(frozen=True, slots=True)
class Problem:
    """One fault, with as much of its place as is known."""

    message: str
    version: CID | None = None
    step: int | None = None
    attachment: str | None = None
    tensor: str | None = None

    def __str__(self) -> str:
        place = [
            f"version {str(self.version)[-8:]}" if self.version else "",
            "" if self.step is None else f"step {self.step}",
            "" if self.attachment is None else f"attachment {self.attachment!r}",
            "" if self.tensor is None else f"tensor {self.tensor!r}",
        ]
        return ": ".join(filter(None, [", ".join(filter(None, place)), self.message]))


@dataclass(frozen=True, slots=True)
class VerifyReport:
    """What `verify` found."""

    problems: list[Problem]
    versions: int
    """How many were checked."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(context: Context, start: Link | None, deep: bool, progress: Progress | None) -> VerifyReport:
    """Check `start` and all its ancestors or, without it, all that the refs and heads lead to."""
    checker = _Checker(replace(context, cache=Cache(context.cache.limit)), deep)  # trust nothing decoded earlier
    with no_fork():
        context.database.parsed.clear()
    links = reachable(context.database, [start] if start else checker.roots(), checker.unreadable)
    for done, link in enumerate(links, 1):
        with no_fork():
            checker.check_version(Node(context.database, link))
        if progress:
            progress(done, len(links))
    return VerifyReport(checker.problems, len(links))


class _Checker:
    def __init__(self, context: Context, deep: bool) -> None:
        self.problems: list[Problem] = []
        self._context, self._database, self._deep = context, context.database, deep
        self._blocks: dict[Link, int | str] = {}  # a block's length, or what is wrong with it
        self._bases: dict[Link, str | None] = {}  # what is wrong with a base or any below it

    def roots(self) -> list[Link]:
        roots = []
        for key in self._database.records(refs.root_keys):
            with self._noting(None):
                if link := self._database.records(partial(refs.read_root, key=key)):
                    roots.append(link)
        return roots

    def unreadable(self, link: Link, error: Exception) -> None:
        self.problems.append(Problem(str(error), link.cid() if link.is_node else None))

    def check_version(self, node: Node) -> None:
        with self._noting(node):
            _check_node(node, self._deep)
        contents: dict[str | None, Content] = {None: node.value}
        with self._noting(node):
            contents |= node.attachments.items()
        for attachment, content in contents.items():
            with self._noting(node, attachment):
                self._check_content(node, attachment, content)

    def _check_content(self, node: Node, attachment: str | None, content: Content) -> None:
        schema, plan, decoder = content.schema, Plan(self._database, content), Decoder(self._context)
        if schema.digest([summary.digest for summary in content.summaries], content.scalars) != content.digest:
            raise CorruptError("the value's digest does not follow from its schema, summary and scalars")

        def check(name: str, array: int) -> list[Problem]:
            try:
                entry = content.entry(array)
                if entry.chunks is not None or entry.codec != Fingerprint.id:
                    self._check_blocks(entry)
                    with suppress(*() if self._deep else [FormatVersionError]):  # blocks need no codec to be checked
                        self._check_decoding(decoder, plan.operation(array), content.summaries[array].digest)
            except CorruptError as error:
                return [Problem(str(error), node.link.cid(), node.step, attachment, name)]
            return []

        jobs = (Job(schema.arrays[array].nbytes, partial(check, name, array)) for name, array in plan.arrays())
        run(jobs, self._context.threads, self.problems.extend)

    def _check_decoding(self, decoder: Decoder, operation: Operation, digest: bytes) -> None:
        _ = operation.chunks, operation.base and operation.base.chunks
        if self._deep:
            decoded, loss = decoder.decode_whole(operation, keep=operation.entry.base is not None), operation.entry.loss
            if words.digest(decoded, operation.spec) != (loss.digest if loss else digest):
                raise CorruptError("it decodes to other content than its digest names")

    def _check_blocks(self, entry: Entry) -> None:
        """Check the chunks of an array and of its bases, reading no block twice."""
        followed: list[Link] = []
        fault = None
        try:
            while True:
                for chunk in entry.read_chunks(self._database):
                    self._check_chunk(chunk)
                if not (base := entry.base):
                    break
                entry = entry.read_base(self._database)
                if base in self._bases:
                    fault = self._bases[base]
                    break
                followed.append(base)
        except CorruptError as error:
            fault = str(error)
        self._bases.update(dict.fromkeys(followed, fault))
        if fault:
            raise CorruptError(fault)

    def _check_chunk(self, chunk: Chunk) -> None:
        if chunk.block not in self._blocks:
            try:
                self._blocks[chunk.block] = len(self._database.get(chunk.block))
            except CorruptError as error:
                self._blocks[chunk.block] = str(error)
        if isinstance(found := self._blocks[chunk.block], str):
            raise CorruptError(found)
        chunk.check_within(found)

    @contextmanager
    def _noting(self, node: Node | None, attachment: str | None = None) -> Iterator[None]:
        try:
            yield
        except CorruptError as error:
            place = (node.link.cid(), node.step, attachment) if node else ()
            self.problems.append(Problem(str(error), *place))


def _check_node(node: Node, deep: bool) -> None:
    """The fields that follow from a version's parent must do so."""
    if deep:
        dagcbor.decode(node.database.get(node.link))
    if "meta" in node.fields:
        decode_meta(node.fields["meta"])
    try:
        parent = node.parent()
        skip = skip_link(parent) if parent else None
    except (CorruptError, NotFoundError):  # reported where the walk met it
        return
    with parsing("version", node.link):
        history = history_digest(parent, node.step, node.fields["value"], node.fields.get("attachments", {}))
    checks = {
        "step": not parent or node.step > parent.step,
        "height": node.height == (parent.height + 1 if parent else 0),
        "skip link": node.skip == skip,
        "history digest": node.history == history,
    }
    if wrong := [field for field, holds in checks.items() if not holds]:
        raise CorruptError(f"its {' and '.join(wrong)} cannot follow from its parent")
