"""Decide what an arriving history adds to a store, and where its refs go."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradstore.blocks.database import BadBlockError
from gradstore.errors import ConflictError
from gradstore.history.node import Node
from gradstore.history.transfer.receiving import Arrival
from gradstore.history.transfer.selection import Selection, descends, outlines, ref_at
from gradstore.ipld.link import Link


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
