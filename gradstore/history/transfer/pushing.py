"""Push: send a remote what it lacks of a history, and then move its ref."""

from contextlib import suppress
from operator import attrgetter

from gradstore.blocks.database import Database
from gradstore.errors import ConflictError, CorruptError, InvalidInputError, NotFoundError
from gradstore.history import refs
from gradstore.history.ancestry import line, shared_length
from gradstore.history.holdings import Holdings
from gradstore.history.node import Node
from gradstore.history.revisions import label
from gradstore.history.transfer.foreign import Remote, RemoteRef, Shipment
from gradstore.history.transfer.report import Tally
from gradstore.history.transfer.selection import (
    Cargo,
    Revisions,
    beside_gc,
    cargo_of,
    check_renaming,
    descends,
    expanded,
    named,
    outlines,
    select,
)
from gradstore.history.walk import Progress
from gradstore.ipld.link import Link

MAX_RACES = 8
MAX_RELATIVES = 3


def push(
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
    for name, tip in tips.items():
        with beside_gc(source):
            _push(remote, name, tip, force, tally, progress)
        tally.name({name: tip.link})


def _push(remote: Remote, name: str, tip: Node, force: bool, tally: Tally, progress: Progress) -> None:
    for _ in range(MAX_RACES):
        remote.forget()
        was = remote.ref(name)
        if was and not force and not descends(tip, was.tip):
            raise _conflict(remote, name, tip, was.tip)
        cargo = _cargo(tip, was)
        if was and was.tip == tip.link and not cargo.versions:
            return remote.confirm(name, was, tally)
        shipment = Shipment(tip.database, name, tip.link, cargo, was, [] if was else _relatives(name, tip))
        if remote.send(shipment, tally, progress):
            tally.versions += len(cargo.versions)
            return None
    raise ConflictError(f"other pushes keep moving the ref {name!r} of {remote.where}; try again")


def _conflict(remote: Remote, name: str, tip: Node, theirs: Link) -> ConflictError:
    return ConflictError(
        f"the ref {name!r} of {remote.where} is at {theirs}, from which {tip.link} does not follow; "
        "pull it first, push under another name with `to`, or use `force`"
    )


def _cargo(tip: Node, was: RemoteRef | None) -> Cargo:
    source, known = tip.database, Holdings()
    left_out = dict(was.outlines) if was else {}
    base = Node(source, was.tip) if was and source.has(was.tip) else None
    if was and base:
        known.add(base, with_payload=not was.is_expired and not base.is_expired())
        if not any(map(source.has, left_out)) and (added := _added_since(base, tip)) is not None:
            return cargo_of(source, added, left_out, known)
    there = set(select(source, [base.link], left_out.__contains__).versions) if base else set()
    history = select(source, [tip.link])
    versions = [link for link in history.versions if link not in there]
    there.update(versions)
    left_out |= outlines(source, history.beyond, there.__contains__)
    return cargo_of(source, versions, {link: node for link, node in left_out.items() if link not in there}, known)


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


def _relatives(name: str, tip: Node) -> list[str]:
    roots = tip.database.records(refs.read_roots)
    others = {refs.root_name(key): link for key, link in roots.items() if key.startswith(refs.REF_PREFIX)}
    shared = {}
    for other in others.keys() - {name}:
        with suppress(CorruptError, NotFoundError):  # damage in another history must not hold this one back
            shared[other] = shared_length(tip, Node(tip.database, others[other]), attrgetter("link"))
    return sorted(filter(shared.get, shared), key=lambda other: (-shared[other], other))[:MAX_RELATIVES]
