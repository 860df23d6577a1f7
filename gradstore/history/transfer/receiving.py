"""Take a history into a store. Its blocks are written first, unseen; one last transaction makes all of it visible."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from gradstore.blocks.batch import Batch
from gradstore.blocks.database import BadBlockError, Database, RecordReader
from gradstore.blocks.folder import DATA_FILE
from gradstore.blocks.local import LocalDatabase, View
from gradstore.errors import ConflictError, CorruptError, NotFoundError
from gradstore.history import absent, expiry, journal, refs
from gradstore.history.ancestry import is_on_line
from gradstore.history.commit import redirect
from gradstore.history.holdings import Holdings
from gradstore.history.node import Node, check_lineage, skip_link
from gradstore.history.transfer.foreign import Manifested
from gradstore.history.transfer.report import Tally
from gradstore.history.transfer.selection import Selection, descends, outlines, ref_at
from gradstore.history.walk import Progress
from gradstore.ipld import dagcbor
from gradstore.ipld.link import MAX_BLOCK_BYTES, Link
from gradstore.runtime.cache import Cache
from gradstore.runtime.disk import writing_back
from gradstore.runtime.forks import no_fork

T = TypeVar("T")

COMMIT_BYTES = 32 << 20
_RECENT_BYTES = 64 << 20


class _UnmetError(NotFoundError):
    """The store lacks what the sender took it to have."""


def checked_node(link: Link, data: bytes) -> Any:
    """Our readers take the canonical form for granted, so a node from elsewhere is held to it here."""
    try:
        return dagcbor.decode(data)
    except CorruptError as error:
        raise BadBlockError(link, str(error)) from None


def is_version(node: Any) -> bool:
    return type(node) is dict and "gradstore" in node


class Arrival(Database):
    """The store as it would be with all that `source` has. A node that only `source` has is taken as it is read."""

    def __init__(self, store: LocalDatabase, batch: Batch, tally: Tally) -> None:
        super().__init__(store.where)
        self.store, self.tally, self._batch = store, tally, batch
        self.source: Database = store
        self.versions: dict[Link, bytes] = {}
        """They wait for the last transaction, since a version that is in a store is whole."""
        self._sweeps = store.sweeps()
        self._taken: set[Link] = set()
        self._recent: Cache[bytes] = Cache(_RECENT_BYTES)

    def take(self, link: Link, data: bytes | memoryview) -> None:
        """`data` has been checked against `link`."""
        if len(data) > MAX_BLOCK_BYTES:
            raise BadBlockError(link, f"longer than the limit of {MAX_BLOCK_BYTES} bytes")
        if link.is_node:
            if is_version(checked_node(link, data := bytes(data))):
                self.versions[link] = data
                return
            self._recent.add(link, data, len(data))
        if link not in self._taken:
            self._taken.add(link)
            self.tally.count([] if self.store.has(link) else [len(data)])
            self._batch.add(link, data)  # even so, which mends a damaged copy

    def flush(self) -> None:
        self._batch.flush()

    def borrow(self, links: Sequence[Link], use: Callable[[list[memoryview]], T]) -> T:
        return use([memoryview(self._block(link)) for link in links])

    def size(self, link: Link) -> int | None:
        return len(self.versions[link]) if link in self.versions else self.store.size(link)

    def records(self, work: Callable[[RecordReader], T]) -> T:
        return self.source.records(lambda theirs: self.store.records(lambda ours: work(_Outlines(theirs, ours))))

    @contextmanager
    def trusting_nothing(self) -> Iterator[None]:
        """Here a link that should lead to a version, and does not, is not the caller's mistake."""
        try:
            yield
        except _UnmetError:
            raise
        except NotFoundError as error:
            raise CorruptError(f"{self.source.where} holds no sound history: {error}") from None

    def check_required(self) -> None:
        if lacking := next((link for link in self._requires() if not self.store.has(link)), None):
            raise _UnmetError(
                f"{self.source.where} holds only what is new since version {lacking}, which {self.where} lacks; "
                "import that first"
            )

    def _requires(self) -> list[Link]:
        return self.source.requires if isinstance(self.source, Manifested) else []

    @contextmanager
    def _counting_on_store(self) -> Iterator[None]:
        """What `since` left out may have expired here, which is no damage."""
        try:
            yield
        except BadBlockError as error:
            if not self._requires() or not error.args[1].startswith("missing"):
                raise
            raise _UnmetError(
                f"{self.source.where} holds only what is new since version {self._requires()[0]}, and counts on block "
                f"{error.args[0]}, which {self.where} lacks; if that history has expired or is partial there, export "
                "without `since`"
            ) from None

    def has_payload_of(self, version: Link) -> bool:
        """Whether the source does."""
        return not self.source.records(lambda records: expiry.is_expired(records, version))

    def _block(self, link: Link) -> bytes:
        if data := self.versions.get(link) or self._recent.get(link):
            return data
        with suppress(BadBlockError):
            return self.store.get(link)
        self.take(link, data := self.source.get(link))
        return data

    def land(self, plan: "Plan", progress: Progress) -> None:
        """Fetch what the versions hold and the store lacks, and then commit."""
        holdings, expired, first_holder, done = Holdings(), set[Link](), dict[Link, int](), 0

        def lacking() -> Iterator[Link]:
            """Lazily, so that the first blocks are on their way while later versions are still being read."""
            for number, version in enumerate(plan.versions):
                _check_version(node := Node(self, version))
                if not self.has_payload_of(version):
                    expired.add(version)
                for link in holdings.add(node, with_payload=version not in expired):
                    if link not in self._taken and not self.store.has(link):
                        first_holder[link] = number
                        yield link

        with self._counting_on_store():
            for link, data in self.source.fetch(lacking()):
                self.take(link, data)
                progress(done := max(done, first_holder.pop(link)), len(plan.versions))
        progress(len(plan.versions), len(plan.versions))
        self.flush()
        nodes = {link: self.get(link) for link in plan.versions}

        def commit(view: View) -> tuple[list[Link], list[Link]]:
            if view.sweeps() != self._sweeps:
                _check_not_swept(view, [*holdings.blocks, *plan.relied_on])
            new = _add_versions(view, plan, nodes, expired)
            return list(new), _move_roots(view, plan, new)

        new, heads = self.store.change(commit)
        self.tally.count(len(nodes[link]) for link in new)
        self.tally.versions += len(plan.versions)
        self.tally.name({name: move.new for name, move in plan.moves.items()}, heads)


class _Outlines:
    """The only records that a walk asks for."""

    def __init__(self, *sides: RecordReader) -> None:
        self._sides = sides

    def get(self, key: bytes) -> bytes | None:
        return next(filter(None, (side.get(key) for side in self._sides)), None)

    def keys(self, prefix: bytes) -> list[bytes]:
        return [key for side in self._sides for key in side.keys(prefix)]

    def may_hold(self, prefix: bytes) -> bool:
        return any(side.may_hold(prefix) for side in self._sides)


@contextmanager
def arriving(store: LocalDatabase, tally: Tally) -> Iterator[Arrival]:
    with no_fork(), writing_back(store.folder / DATA_FILE), Batch(store, True, COMMIT_BYTES) as batch:
        try:
            yield Arrival(store, batch, tally)
        except BaseException:
            with suppress(Exception):  # the next try need not fetch these again
                batch.flush()
            raise


class Move(NamedTuple):
    old: Link | None
    new: Link
    tip: Link
    """What has arrived. It is `new`, unless the ref is ahead and stays."""


@dataclass(frozen=True, slots=True)
class Plan:
    versions: list[Link]
    """Those to add, or to give their payloads back; parents first."""
    outlines: Mapping[Link, bytes]
    relied_on: list[Link]
    """The versions of the store that they lead to."""
    moves: Mapping[str, Move]
    heads: Sequence[Link]


def plan(
    arrival: Arrival, selection: Selection, names: Mapping[str, Link], heads: Sequence[Link], revive: bool, force: bool
) -> Plan:
    """With `revive`, a version that has expired here gets its payload back if the source has it."""
    store = arrival.store

    def is_wanted(link: Link) -> bool:
        if not store.has(link):
            return True
        return revive and Node(store, link).is_expired() and arrival.has_payload_of(link) and arrival.source.has(link)

    moves = {name: _move(arrival, name, tip, force) for name, tip in names.items()}
    versions = dict.fromkeys(filter(is_wanted, selection.versions))
    relied_on = [link for link in selection.versions if link not in versions]

    def is_there(link: Link) -> bool:
        if link not in versions and store.has(link):
            relied_on.append(Node(store, link).link)  # which refuses a block that is no version
            return True
        return link in versions

    if lost := next((tip for tip in (*names.values(), *heads) if not is_there(tip)), None):
        raise BadBlockError(lost, f"left out of {arrival.source.where}, though a ref or head is there")
    return Plan(list(versions), outlines(arrival, selection.beyond, is_there), relied_on, moves, heads)


def _move(arrival: Arrival, name: str, tip: Link, force: bool) -> Move:
    if not (old := ref_at(arrival.store, name)) or force:
        return Move(old, tip, tip)
    ours, theirs = Node(arrival, old), Node(arrival, tip)
    ways = [(theirs, ours), (ours, theirs)]
    for newer, older in ways if theirs.height >= ours.height else ways[::-1]:  # a "no" takes reading a whole history
        if descends(newer, older.link):
            return Move(old, newer.link, tip)
    raise ConflictError(
        f"the ref {name!r} is at {old} in {arrival.store.where}, and {tip} is not known to follow from that; "
        "take it under another name with `to`, or use `force`, which keeps the old history as an unnamed head"
    )


def _check_version(node: Node) -> None:
    try:
        parent = node.ancestor(node.parents[0]) if node.parents else None
        check_lineage(node, parent, skip_link(parent) if parent else None)
    except BadBlockError:
        raise
    except (CorruptError, NotFoundError) as error:
        raise CorruptError(f"version {node.link} is not sound: {error}") from None


def _check_not_swept(view: View, links: Sequence[Link]) -> None:
    try:
        for link in links:
            view.require(link)
    except BadBlockError as error:
        raise ConflictError(f"a gc of {view.where} has come between ({error}); try again") from None


def _add_versions(view: View, plan: Plan, nodes: Mapping[Link, bytes], expired: set[Link]) -> Collection[Link]:
    """It returns those that are new. One that has its payload here keeps it."""
    records, is_partial = view.held, absent.are_any(view.held)
    new = dict.fromkeys(link for link in plan.versions if not view.has(link))
    view.write(list(nodes.items()))
    for link in plan.versions:
        if link in expired and link in new:
            expiry.mark(records, link)
        is_revived = link not in expired and expiry.unmark(records, link)
        if (is_partial and absent.unmark(records, link)) or is_revived:  # a gc under way has to look at it again
            journal.note(records, link)
    for link, node in plan.outlines.items():
        if not view.has(link):
            absent.mark(records, link, node)
    return new


def _move_roots(view: View, plan: Plan, new: Collection[Link]) -> list[Link]:
    """It returns the versions that have arrived without a name, or lie beyond a gap in the history of theirs."""
    records, heads = view.held, list(plan.heads)
    for name, (old, target, tip) in plan.moves.items():
        redirect(records, name, old, target, left_behind=bool(old and not descends(Node(view, target), old)))
        heads += [] if descends(Node(view, target), tip) else [tip]
    for head in heads:
        if head in new or not _is_on_a_line(view, head):
            refs.keep_as_head(records, head)
            journal.note(records, head)
    if records.may_hold(refs.HEAD_PREFIX):
        refs.forget_heads(records, (parent for link in new for parent in Node(view, link).parents))
    return heads


def _is_on_a_line(view: View, version: Link) -> bool:
    """Of any ref or head."""
    if refs.read_root(view.held, refs.head_key(version)):
        return True
    node = Node(view, version)
    return any(is_on_line(node, Node(view, root)) for root in refs.read_roots(view.held).values())
