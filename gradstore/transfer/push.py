"""`Store.push`: send a remote the blocks that it lacks, and then move its ref."""

from collections import defaultdict
from contextlib import closing, suppress
from operator import attrgetter

from gradstore.blocks.database import Database
from gradstore.blocks.lmdb.local import local
from gradstore.errors import ConflictError, CorruptError, InvalidInputError, NotFoundError
from gradstore.history import refs
from gradstore.history.ancestry import line, shared_length
from gradstore.history.node import Node, has_payload
from gradstore.history.revisions import Revisions, label, resolve
from gradstore.history.walk import BlockSet, Progress, check_progress
from gradstore.ipld.link import Link
from gradstore.runtime.lazy import lazy
from gradstore.transfer.addresses import Address
from gradstore.transfer.connect import connect
from gradstore.transfer.external import MAX_RACES, RefPush, Remote, RemoteRef
from gradstore.transfer.pull import copy_histories
from gradstore.transfer.report import Totals, TransferReport
from gradstore.transfer.selection import (
    Selection,
    check_new_name,
    collect,
    descends,
    expand,
    gc_as_conflict,
    outlines,
    resolve_named,
    select,
)

COMPARISONS = 4096  # between histories in one push, to find related refs
FEWEST_COMPARISONS = 8  # for each new ref, however many there are


def push(
    source: Database, address: Address, revisions: Revisions, to: str | None, force: bool, progress: Progress | None
) -> TransferReport:
    progress, chosen = check_progress(progress), expand(source, revisions)
    check_new_name(to, len(chosen))
    named = [resolve_named(source, revision, to) for revision in chosen]
    with closing(connect(address, to_push=True)) as remote:
        if not isinstance(remote, Remote):  # another local store
            return copy_histories(local(remote), source, chosen, to, None, force, progress)
        tips: dict[str, Node] = {}
        for revision, (name, tip) in zip(chosen, named, strict=True):
            if not name:
                raise InvalidInputError(
                    f"{label(revision)} is not a ref, and remotes keep only refs; name it with `to`"
                )
            if tips.setdefault(name, tip).link != tip.link:
                raise InvalidInputError(f"two of the revisions would become the ref {name!r}; push them separately")
        totals, related = Totals(), _RelatedRefs(source, remote, len(tips))
        for name, tip in tips.items():
            with gc_as_conflict(source, source.sweeps()):  # a push holds no lease on the blocks that it reads
                _push_ref(remote, name, tip, force, related, totals, progress)
            related.pushed.append((name, tip))
            totals.refs[name] = tip.link
        return totals.report()


def _push_ref(
    remote: Remote, name: str, tip: Node, force: bool, related: "_RelatedRefs", totals: Totals, progress: Progress
) -> None:
    for _ in range(MAX_RACES):
        remote.reset()
        sweeps = remote.sweeps()
        if (old := remote.read_ref(name)) and not force and not descends(tip, old.tip):
            raise ConflictError(
                f"the ref {name!r} of {remote.where} is at {old.tip}, which is not an ancestor of {tip.link}; "
                "pull it first, push under another name with `to`, or use `force`"
            )
        try:
            prepared = _prepare(remote, name, old, tip, None if old else related.nearest(name, tip))
            if old and old.tip == tip.link and not prepared.outgoing.versions:
                return remote.confirm(old, totals)
            if remote.send(prepared, totals, progress):
                totals.versions += len(prepared.outgoing.versions)
                return None
        except CorruptError:
            if remote.sweeps() == sweeps:
                raise
    raise ConflictError(f"other pushes or gcs keep changing the ref {name!r} of {remote.where}; try again")


def _prepare(remote: Remote, name: str, old: RemoteRef | None, tip: Node, related_ref: str | None) -> RefPush:
    """Choose the versions that the remote's ref lacks, and those whose payloads it lacks and the source has."""
    source, known, versions = tip.database, BlockSet(), None
    left_out, expired = (old.outlines, remote.expired_versions(old)) if old else ({}, set())
    revivable = source.read(lambda view: {link for link in expired if has_payload(view, link)})
    if old and source.has(old.tip):
        known.add(base := Node(source, old.tip), with_payload=old.tip not in expired and not base.is_expired())
        if not revivable and not any(map(source.has, left_out)):
            versions = _appended_since(base, tip)
    if versions is None:
        history = select(source, [tip.link])
        on_remote = _versions_on_remote(remote, old, source, history) - revivable if old else set()
        versions = [link for link in history.versions if link not in on_remote]
        on_remote.update(versions)
        if history.frontier:
            left_out = left_out | outlines(source, history.frontier, on_remote.__contains__)
            left_out = {link: node for link, node in left_out.items() if link not in on_remote}
        else:  # the history is complete, so forget the versions that a forced push abandons
            left_out, expired = {}, expired.intersection(history.versions)
    outgoing = collect(source, versions, left_out, known)
    return RefPush(source, name, old, tip.link, outgoing, expired.difference(versions) | outgoing.expired, related_ref)


def _appended_since(base: Node, tip: Node) -> list[Link] | None:
    """The fast path, without a walk of the whole history: the versions from `base` to `tip`, if they form a chain."""
    added: list[Link] = []
    for node in line(tip):
        if node.link == base.link:
            return added[::-1]
        if node.height <= base.height or len(node.parents) != 1:
            break
        added.append(node.link)
    return None


def _versions_on_remote(remote: Remote, old: RemoteRef, source: Database, history: Selection) -> set[Link]:
    """The versions in the history of the remote's ref, read from the source if possible.

    The remote is walked only if the push could otherwise declare a version left out or expired that the remote has.
    """
    is_left_out = old.outlines.__contains__
    found = select(source, [old.tip], is_left_out) if source.has(old.tip) else Selection([], {old.tip})
    if found.frontier - old.outlines.keys() and (
        history.frontier or not all(has_payload(source, link) for link in history.versions)
    ):
        with suppress(CorruptError):  # a forced push may be meant to replace a damaged history
            found = select(remote, [old.tip], is_left_out)
    return set(found.versions)


class _RelatedRefs:
    """Finds the remote's ref that shares the most history with a new ref, so that shared blocks are not sent again.

    To save requests, it compares with the local ref of the same name. Damaged histories are skipped.
    """

    def __init__(self, source: Database, remote: Remote, ref_count: int) -> None:
        self._source, self._remote = source, remote
        self._max_comparisons = max(COMPARISONS // ref_count, FEWEST_COMPARISONS)
        self.pushed: list[tuple[str, Node]] = []
        """Refs that this push has sent since the last call of `nearest`."""

    def nearest(self, name: str, tip: Node) -> str | None:
        if not self.pushed and self._source.records(refs.ref_names) in ([], [name]):
            return None
        for other, node in self.pushed:
            self._by_origin[_origin(node)].append((other, node))
        self.pushed.clear()
        shared = {}
        for other, node in self._by_origin[_origin(tip)][-self._max_comparisons :]:
            with suppress(CorruptError, NotFoundError):
                shared[other] = shared_length(tip, node, attrgetter("link"))
        return max(shared, key=shared.__getitem__, default=None)

    @lazy
    def _by_origin(self) -> dict[Link, list[tuple[str, Node]]]:
        groups, names = defaultdict(list), []
        with suppress(CorruptError):
            names = self._remote.ref_names()
        for name in sorted(set(names).intersection(self._source.records(refs.ref_names))):
            with suppress(CorruptError, NotFoundError):
                node = resolve(self._source, name)
                groups[_origin(node)].append((name, node))
        return groups


def _origin(node: Node) -> Link:
    """The version at height 0 on the line of `node`."""
    while node.parents:
        node = node.skip_ancestor()
    return node.link
