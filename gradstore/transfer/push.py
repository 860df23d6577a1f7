"""Push: send a remote what it lacks of a history, and then move its ref."""

from contextlib import suppress

from gradstore.blocks.database import Database
from gradstore.errors import ConflictError, CorruptError, InvalidInputError
from gradstore.history.ancestry import line
from gradstore.history.holdings import Holdings
from gradstore.history.node import Node
from gradstore.history.revisions import Revisions, label
from gradstore.history.version_records import is_unexpired
from gradstore.history.walk import Progress
from gradstore.ipld.link import Link
from gradstore.transfer.relatives import Relatives
from gradstore.transfer.remote import Remote, RemoteRef, Shipment
from gradstore.transfer.report import Tally
from gradstore.transfer.selection import (
    Selection,
    beside_gc,
    cargo_of,
    check_renaming,
    descends,
    expanded,
    named,
    outlines,
    select,
)

MAX_RACES = 8


def push_histories(
    source: Database,
    remote: Remote,
    revisions: Revisions,
    to: str | None,
    force: bool,
    tally: Tally,
    progress: Progress,
) -> None:
    chosen, tips = expanded(source, revisions), dict[str, Node]()
    check_renaming(to, len(chosen))
    for revision in chosen:
        name, tip = named(source, revision, to)
        if not name:
            raise InvalidInputError(f"{label(revision)} is no ref, and a remote keeps only those; name it with `to`")
        if tips.setdefault(name, tip).link != tip.link:
            raise InvalidInputError(f"two of the revisions would both become the ref {name!r}; push them apart")
    relatives = Relatives(source, remote, len(tips))
    for name, tip in tips.items():
        with beside_gc(source):
            _push(remote, name, tip, force, relatives, tally, progress)
        relatives.note(name, tip)
        tally.name({name: tip.link})


def _push(
    remote: Remote, name: str, tip: Node, force: bool, relatives: Relatives, tally: Tally, progress: Progress
) -> None:
    for _ in range(MAX_RACES):
        remote.forget()
        if not (was := remote.ref(name)):
            shipment = _first_shipment(name, tip, relatives.nearest(name, tip))
        elif force or descends(tip, was.tip):
            shipment = _next_shipment(remote, name, tip, was)
        else:
            raise _conflict(remote, name, tip, was.tip)
        if was and was.tip == tip.link and not shipment.cargo.versions:
            return remote.confirm(name, was, tally)
        if remote.send(shipment, tally, progress):
            tally.versions += len(shipment.cargo.versions)
            return None
    raise ConflictError(f"other pushes keep moving the ref {name!r} of {remote.where}; try again")


def _conflict(remote: Remote, name: str, tip: Node, theirs: Link) -> ConflictError:
    return ConflictError(
        f"the ref {name!r} of {remote.where} is at {theirs}, from which {tip.link} does not follow; "
        "pull it first, push under another name with `to`, or use `force`"
    )


def _first_shipment(name: str, tip: Node, relative: str | None) -> Shipment:
    history = select(source := tip.database, [tip.link])
    left_out = outlines(source, history.beyond, set(history.versions).__contains__)
    cargo = cargo_of(source, history.versions, left_out, Holdings())
    return Shipment(source, name, tip.link, cargo, cargo.expired, None, relative)


def _next_shipment(remote: Remote, name: str, tip: Node, was: RemoteRef) -> Shipment:
    """The versions that the remote's ref lacks, or has without the payloads that they have here."""
    source, known, left_out, expired = tip.database, Holdings(), was.outlines, remote.expired(was)
    revivable = source.read(lambda view: {link for link in expired if _has_payload(view, link)})
    versions = None
    if source.has(was.tip):
        known.add(base := Node(source, was.tip), with_payload=was.tip not in expired and not base.is_expired())
        if not revivable and not any(map(source.has, left_out)):
            versions = _added_since(base, tip)
    if versions is None:
        history = select(source, [tip.link])
        there = _versions_there(remote, was, source, history) - revivable
        versions = [link for link in history.versions if link not in there]
        there.update(versions)
        if history.beyond:
            left_out = left_out | outlines(source, history.beyond, there.__contains__)
            left_out = {link: node for link, node in left_out.items() if link not in there}
        else:  # which sheds what `force` has left behind
            left_out, expired = {}, expired.intersection(history.versions)
    cargo = cargo_of(source, versions, left_out, known)
    return Shipment(source, name, tip.link, cargo, expired.difference(versions) | cargo.expired, was, None)


def _has_payload(source: Database, version: Link) -> bool:
    return source.records(lambda records: is_unexpired(records, version)) and source.has(version)


def _versions_there(remote: Remote, was: RemoteRef, source: Database, history: Selection) -> set[Link]:
    """Those of the remote's ref. It is asked only where we might call one left out or expired that it has."""
    is_left_out = was.outlines.__contains__
    there = select(source, [was.tip], is_left_out) if source.has(was.tip) else Selection([], {was.tip})
    if there.beyond - was.outlines.keys() and (
        history.beyond or not all(_has_payload(source, link) for link in history.versions)
    ):
        with suppress(CorruptError):  # `force` may be meant to replace a damaged history
            there = select(remote, [was.tip], is_left_out)
    return set(there.versions)


def _added_since(base: Node, tip: Node) -> list[Link] | None:
    """The usual case, which takes no walk through the whole history: plain steps on top of `base`."""
    added: list[Link] = []
    for node in line(tip):
        if node.link == base.link:
            return added[::-1]
        if node.height <= base.height or len(node.parents) != 1:
            break
        added.append(node.link)
    return None
