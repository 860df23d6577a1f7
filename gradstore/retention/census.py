"""Expire and delete old payloads of one run while it grows, at a cost that does not grow with its history.

`expire` and `gc` read every version. A `Census` does that once, and then reads only the versions that are added. A call
that changes the store in any other way deletes the record `census` (see `notify_budgets`), and the census starts over.

As in a gc, every transaction that deletes first reads the versions that other writers have added, and counts as a
sweep. Unlike a gc, it deletes no version, and no block of a dropped version.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

from gradstore.blocks.database import Database
from gradstore.blocks.lmdb import leases
from gradstore.blocks.lmdb.local import LocalDatabase, View
from gradstore.history import refs
from gradstore.history.ancestry import is_on_line, line, shared_length
from gradstore.history.node import Node, has_payload, node_or_outline
from gradstore.history.payload import Entry
from gradstore.history.version_records import CENSUS_KEY, EXPIRED
from gradstore.ipld.link import Link
from gradstore.retention.expire import Needs, Policy
from gradstore.retention.gc import checked_roots
from gradstore.retention.marking import versions_among
from gradstore.runs.attachments import budget_of, is_standalone

KEYS_AT_ONCE = 200  # per write transaction; each key may take a new page until the transaction has ended
UNMAP_BYTES = 32 << 20
_PAGE_BYTES, _ENTRY_BYTES = 4096, 64  # LMDB gives whole pages to a value of half a page or more


@dataclass(eq=False)
class Group:
    """Versions that expire together: one snapshot, or the steps that are replayed from the snapshot before them."""

    is_snapshot: bool
    first_step: int
    first_height: int
    last_step: int = 0
    is_abandoned: bool = False
    """Whether a rewind has left these versions under an unnamed head."""
    versions: list[Link] = field(default_factory=list)
    blocks: dict[Link, int] = field(default_factory=dict)
    """The chunks and bases that the versions need, each with the room that it takes on disk."""
    new_bytes: int = 0
    """The room of the blocks that the groups just before this one do not have."""


class Census:
    """The payloads of a store, from the view of the ref `ref`. Versions without a payload block are ignored."""

    def __init__(self, database: LocalDatabase, ref: str, is_own_branch: Callable[[str], bool]) -> None:
        """`is_own_branch` names the refs that the recorder makes beside `ref`. They keep none of its payloads."""
        self._database, self._ref, self._is_own_branch = database, ref, is_own_branch
        self._token: bytes | None = None
        self._head: Link | None = None
        self.groups: list[Group] = []
        """The run's unexpired versions, oldest first, after those that it has abandoned."""
        self.holders: list[str] = []
        """The other refs and heads that needed some of `groups` at the last call of `releasable`."""

    def add(self, version: Link) -> int:
        """Note the run's new head, and return the room of the payload blocks that it has added."""
        self._head = version
        return self._database.read(lambda view: _append(self.groups, Node(view, version)))

    def releasable(self, head: Link | None) -> list[Group]:
        """The groups that no other ref or head needs."""
        while head != self._head or not self._database.read(self._catch_up):
            self._start_over(head)
        return self._database.read(self._unneeded)

    def release(self, groups: list[Group]) -> bool:
        """Expire `groups`, and delete the blocks that only they need. Returns False if another writer interfered."""

        def expire(versions: list[Link], view: View) -> bool:
            if is_allowed := self._catch_up(view) and set(groups) <= set(self._unneeded(view)):
                for link in versions:
                    EXPIRED.add(view.txn_records, link)
            return is_allowed

        newest_first = [link for group in groups for link in reversed(group.versions)]  # the rest stay restorable
        is_done = False
        try:
            with self._database.gc_lock():  # a gc reads the bases of the versions that it has found unexpired
                if all(self._database.change(partial(expire, batch)) for batch in _batches(newest_first)):
                    self.groups = [group for group in self.groups if group not in groups]
                    is_done = self._delete({link for group in groups for link in group.blocks})
        finally:
            self._token = self._token if is_done else None
        if room_of(groups) >= UNMAP_BYTES:
            self._database.unmap()  # deleting a block maps its pages, which inflates the resident size
        return is_done

    def _delete(self, blocks: set[Link]) -> bool:
        def delete(batch: list[Link], view: View) -> bool:
            if is_current := self._catch_up(view):
                for link in self._unused(set(batch)) - leases.leased(view.folder):
                    view.delete(link)
                records = view.txn_records
                records.state = records.state._replace(sweeps=records.state.sweeps + 1)
            return is_current

        self._database.file.free_dead_readers()
        batches = _batches(list(self._unused(blocks)))
        # LMDB reuses the pages that a transaction has freed only after one more.
        return not batches or all(self._database.change(partial(delete, batch)) for batch in [*batches, []])

    def _unused(self, blocks: set[Link]) -> set[Link]:
        blocks = blocks.difference(self._unbudgeted)
        for groups in (self.groups, *self._budgeted.values()):
            for group in groups:
                blocks -= group.blocks.keys() & blocks
        return blocks

    def _start_over(self, head: Link | None) -> None:
        """Read every version, and delete the chunks that none needs, which a killed writer may have left."""
        database, self._token, self._head = self._database, None, head
        self._unbudgeted: set[Link] = set()
        self._budgeted: dict[str, list[Group]] = defaultdict(list)  # by ref; other budgets keep expiring these
        self._merged: set[Link] = set()
        self._shared: dict[Link, int] = {}  # for the tips seen last, the length of the line that they share with ours
        self._needs: dict[tuple[Link, Policy], set[Link]] = {}
        with database.gc_lock():
            database.check_pages()
            database.clear_leftovers()
            database.records(checked_roots)
            token, roots = database.change(lambda view: (_token_of(view), refs.read_roots(view.txn_records)))
            chunks, heights = database.read(self._list_blocks)
            self.groups = []
            for key, tip in roots.items():
                shared = self._shared[tip] = self._shared_length(database, tip)
                if shared and self._is_own_head(database, key, tip):
                    self.groups += self._take_line(tip, shared, heights, is_abandoned=True)
            self.groups += self._take_line(head, 0, heights) if head else []
            for link in sorted(heights, key=heights.__getitem__):
                self._add_other(Node(database, link))
            self._token = token
            self._delete(chunks)

    def _list_blocks(self, view: View) -> tuple[set[Link], dict[Link, int]]:
        """All chunks, and the height of each unexpired version, even if it has been dropped."""
        chunks, heights = set(), {}

        def visit(blocks: Iterator[tuple[Link, int]]) -> None:
            for link, _ in blocks:
                if not link.is_node:
                    chunks.add(link)
                elif versions_among(view, [link]):
                    self._merged.update((node := Node(view, link)).parents[1:])
                    if not node.is_expired():
                        heights[link] = node.height

        view.sizes(visit)
        return chunks, heights

    def _take_line(self, tip: Link, lowest: int, heights: dict[Link, int], is_abandoned: bool = False) -> list[Group]:
        """Move the versions from height `lowest` up to `tip` out of `heights` and into groups."""
        nodes = takewhile(lambda node: node.height >= lowest, line(Node(self._database, tip)))
        groups: list[Group] = []
        for link in reversed([node.link for node in nodes if heights.pop(node.link, None) is not None]):
            _append(groups, Node(self._database, link))
        for group in groups:
            group.is_abandoned = is_abandoned
        return groups

    def _catch_up(self, view: View) -> bool:
        """Read the versions that other writers have added. Returns False if the census must start over."""
        if not self._token or view.txn_records.get(CENSUS_KEY) != self._token:
            return False
        shared: dict[Link, int] = {}
        pending = [*refs.read_roots(view.txn_records).values(), *self._merged]
        while pending:
            if (tip := pending.pop()) in shared:
                continue
            shared[tip] = self._shared[tip] if tip in self._shared else self._shared_length(view, tip)
            added = []
            for node in () if tip in self._shared else line(node_or_outline(view, tip)):
                if node.link in self._shared or node.height < shared[tip] or node.is_outline:
                    break
                added += [] if node.is_expired() else [node.link]
                self._merged.update(node.parents[1:])
                pending += node.parents[1:]
            for link in reversed(added):
                self._add_other(Node(view, link))
        self._shared = shared
        for groups in self._budgeted.values():
            groups[:] = [group for group in groups if any(has_payload(view, link) for link in group.versions)]
        return True

    def _add_other(self, node: Node) -> None:
        if budget := budget_of(node):
            _append(self._budgeted[budget.ref], node)
        else:
            self._unbudgeted.update(_payload_blocks(node))

    def _shared_length(self, database: Database, tip: Link) -> int:
        """This never changes, since the `budget` attachment keeps our later versions out of every existing history."""
        if not self._head or (node := node_or_outline(database, tip)).is_outline:
            return 0
        return shared_length(node, Node(database, self._head), lambda each: each.link)

    def _is_own_head(self, database: Database, key: bytes, tip: Link) -> bool:
        budget = budget_of(Node(database, tip)) if key.startswith(refs.HEAD_PREFIX) else None
        return budget is not None and budget.ref == self._ref

    def _unneeded(self, view: View) -> list[Group]:
        records, groups, self.holders = view.txn_records, self.groups, []
        others: list[tuple[str, Link, Policy | None]] = [(f"a merge of {tip}", tip, None) for tip in self._merged]
        for key, tip in refs.read_roots(records).items():
            name = refs.root_name(key)
            if name != self._ref and not self._is_own_branch(name) and self._shared.get(tip) != 0:
                policy = Policy.from_bytes(records.get(refs.POLICY_PREFIX + key))
                others += [] if self._is_own_head(view, key, tip) else [(name, tip, policy)]
        needs, self._needs = self._needs, {}
        for name, tip, policy in others:
            if policy:
                needed = self._needs[tip, policy] = (
                    needs.get((tip, policy)) or Needs.of(Node(view, tip), policy).versions
                )
                left = [group for group in groups if needed.isdisjoint(group.versions)]
            else:
                shared = self._shared[tip] if tip in self._shared else self._shared_length(view, tip)
                left = [group for group in groups if not shared or not _reaches(view, tip, shared, group)]
            self.holders += [name] if len(left) < len(groups) else []
            groups = left
        return list(groups)


def room_of(groups: Iterable[Group]) -> int:
    """The room on disk of the groups' blocks, each counted once."""
    blocks: dict[Link, int] = {}
    for group in groups:
        blocks |= group.blocks
    return sum(blocks.values())


def _reaches(view: View, tip: Link, shared: int, group: Group) -> bool:
    if group.is_abandoned:
        return is_on_line(Node(view, group.versions[0]), Node(view, tip))
    return group.first_height < shared


def _append(groups: list[Group], node: Node) -> int:
    """Add a version to the groups of its line, and return the room of its new blocks."""
    if not (blocks := _payload_blocks(node)):
        return 0
    new = blocks
    for group in groups[-2:]:  # these hold the last step and the last snapshot
        new = {link: room for link, room in new.items() if link not in group.blocks}
    if (is_snapshot := is_standalone(node)) or not groups or groups[-1].is_snapshot or groups[-1].is_abandoned:
        groups.append(Group(is_snapshot, node.step, node.height))
    group, new_bytes = groups[-1], sum(new.values())
    group.versions.append(node.link)
    group.blocks |= blocks
    group.last_step, group.new_bytes = node.step, group.new_bytes + new_bytes
    return new_bytes


def _payload_blocks(node: Node) -> dict[Link, int]:
    """The blocks that a version needs only until it expires, with their room on disk. No chunk is read."""
    database, sizes = node.database, dict[Link, int]()
    for content in node.contents.values():
        for entry in map(Entry.from_node, content.payload.items()):
            while True:
                for block, offset, length in entry.read_chunks(database):
                    sizes[block] = max(sizes.get(block, 0), offset + length)
                if not entry.base or entry.base in sizes:
                    break
                sizes[entry.base] = 2 * _ENTRY_BYTES
                entry = entry.read_base(database)
    padded = {link: size + _ENTRY_BYTES for link, size in sizes.items()}
    return {link: size if 2 * size < _PAGE_BYTES else size + -size % _PAGE_BYTES for link, size in padded.items()}


def _token_of(view: View) -> bytes:
    if not (token := view.txn_records.get(CENSUS_KEY)):
        view.upgrade_format()
        view.txn_records.put(CENSUS_KEY, token := os.urandom(8))
    return token


def _batches(links: list[Link]) -> list[list[Link]]:
    return [links[start : start + KEYS_AT_ONCE] for start in range(0, len(links), KEYS_AT_ONCE)]
