"""The option `max_bytes`: decide when a run needs a snapshot, and which of its payloads make room for the next step.

The run's *room* is what the budget leaves after all that it may not delete: fingerprints and other runs. Beyond two
snapshots, a quarter of the room may go to the steps between two snapshots, and a third to older snapshots.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from multiformats import CID

from gradstore.blocks.lmdb.local import local
from gradstore.errors import ConflictError, InvalidInputError, StorageError
from gradstore.history.version import Version, node_of
from gradstore.ipld.link import Link
from gradstore.recording.loop import Loop, bytes_in
from gradstore.recording.run import State
from gradstore.recording.step import Step
from gradstore.retention.census import Census, Group, room_of
from gradstore.runs.attachments import BudgetMark, budget_of, is_own_branch
from gradstore.runtime.text import listed, size
from gradstore.store import Store, context_of

if TYPE_CHECKING:
    from gradstore.recording.pusher import Pusher

FILL = 0.85
"""The share of the budget that may hold data. The rest is for the free pages in LMDB's file."""
OWN_WEIGHT = 1.1
"""A run counts its own payloads higher than the rest, so that of several runs the largest one thins first."""
TOLERANCE = 1.1
FIRST_STEPS = 250
"""A budget must have room for the fingerprints of this many steps."""
STEP_BYTES, TENSOR_BYTES, TRANSACTION_BYTES = 4000, 300, 300_000  # estimates for a fingerprint, and for LMDB


@dataclass(frozen=True)
class Sizes:
    """Estimates of a run's bytes, from before its first step."""

    frozen: int
    """What all snapshots share."""
    snapshot: int
    """What a snapshot adds, with its step's gradients."""
    step: int
    fingerprint: int

    @staticmethod
    def of(state: State, trained: list[str], loop: Loop) -> "Sizes":
        fingerprint = STEP_BYTES + TENSOR_BYTES * (len(state["weights"]) + len(state["buffers"]))
        buffers = bytes_in(state["buffers"])
        if loop.is_replica:
            return Sizes(0, 2 * buffers, buffers, fingerprint)
        weights, optimizer = bytes_in([state["weights"][name] for name in trained]), bytes_in(state["optimizer"])
        if loop.rules.framework == "torch" and optimizer < weights:  # it creates its state in the first step
            optimizer = 2 * weights
        step = 0 if loop.keeps_only_fingerprints else weights
        return Sizes(bytes_in(state["weights"]) - weights, weights + optimizer + buffers + step, step, fingerprint)


class Budget:
    """Used by the writer thread, except for `takes_snapshot`."""

    def __init__(
        self, store: Store, run: str, loop: Loop, sizes: Sizes, head: Version | None, warn: Callable[[str], None]
    ) -> None:
        """Raises InvalidInputError if the budget is too small, unless the run is resumed with the one that it had."""
        self._store, self._database, self._options, self._warn = (
            store,
            local(context_of(store).database),
            loop.options,
            warn,
        )
        ref = loop.rank.ref(run) if loop.rank else run
        self._max_bytes = int(loop.options.max_bytes or 0)
        self.mark = BudgetMark(ref, self._max_bytes, os.urandom(6).hex())
        self._shard_prefix = f"{run}/rank" if loop.rank and loop.rank.sharded else None
        self._sizes, self._snapshot_bytes, self._step_bytes = sizes, sizes.snapshot, sizes.step
        self._has_measured_step = self._wants_snapshot = self._has_warned = False
        self._limit, self._file_bytes = FILL * self._max_bytes, self._database.disk_bytes()
        self._census = Census(self._database, ref, lambda name: is_own_branch(run, name))
        self._own_bytes = room_of(self._census.releasable(node_of(head).link if head else None))
        earlier = head and budget_of(node_of(head))
        if not earlier or earlier.max_bytes != self._max_bytes:
            self._check()
        self._plan_snapshots()

    def _check(self) -> None:
        sizes, kept = self._sizes, self._database.used_bytes() - self._own_bytes
        payloads = sizes.frozen + 2 * (sizes.snapshot + sizes.step)
        least = (kept + FIRST_STEPS * sizes.fingerprint + TRANSACTION_BYTES + OWN_WEIGHT * payloads) / FILL
        if self._max_bytes < least:
            raise InvalidInputError(
                f"max_bytes={self._max_bytes} is too small: it must be at least {_rounded_up(least)}. The store has "
                f"{size(kept)} that this run may not delete, and the run needs room for two snapshots of about "
                f"{size(sizes.snapshot)}, a few steps, and about {size(sizes.fingerprint)} of fingerprints a step"
            )

    def shrink_file(self, head: CID | None, pusher: "Pusher | None") -> None:
        """If the store was larger than the budget before recording began, thin it and compact it."""
        if self._file_bytes > TOLERANCE * self._max_bytes:
            self.make_room(Step(0), head, pusher)
            try:
                self._store.compact()
            except (ConflictError, StorageError) as error:
                self._has_warned = True
                self._warn(f"the store's file takes {size(self._file_bytes)}, which is more than max_bytes: {error}")
            self._file_bytes = self._database.disk_bytes()

    def takes_snapshot(self, number: int) -> bool:
        """Multiples of a power of two, so that the ranks of a run keep the same steps."""
        is_wanted, self._wants_snapshot = self._wants_snapshot, False
        interval = self._interval
        return is_wanted or (interval < self._options.snapshot_every and number % interval < self._options.every)

    def make_room(self, step: Step, head: CID | None, pusher: "Pusher | None") -> None:
        """Thin the run until `step` fits."""
        incoming = min(step.nbytes, 2 * self._step_bytes)
        if step.is_snapshot:
            shared = self._sizes.frozen if self._census.groups else 0
            incoming = max(step.nbytes - shared, self._snapshot_bytes)
            if prefix := self._shard_prefix:  # the other ranks are writing theirs too
                incoming *= max(sum(name.startswith(prefix) for name in self._store.refs), 1)
        while self._excess(incoming) > 0:
            releasable = self._census.releasable(Link.of(head) if head else None)
            self._own_bytes = room_of(releasable)
            self._plan_snapshots()
            if (excess := self._excess(incoming)) <= 0:
                break
            excess += max(self._spare_bytes, 0) / 16  # or every step would have to thin
            if not (chosen := self._choose(releasable, excess)):
                break
            if pusher and not pusher.wait_for(
                max((each.last_step for each in chosen if not each.is_abandoned), default=-1)
            ):
                arrived = [each for each in releasable if each.is_abandoned or each.last_step <= pusher.arrived_step]
                chosen = self._choose(arrived, excess) or chosen
            self._wants_snapshot |= self._census.groups[-1] in chosen and not step.is_snapshot
            if self._census.release(chosen):
                self._own_bytes = room_of(each for each in releasable if each not in chosen)
                if pusher:
                    pusher.note_deleted([(each.first_step, each.last_step) for each in chosen if not each.is_abandoned])

    def add(self, version: CID, is_snapshot: bool) -> None:
        """Account for a step that has been written."""
        is_first = not self._census.groups
        self._own_bytes += (new_bytes := self._census.add(Link.of(version)))
        if not is_snapshot:  # quick to rise and slow to fall
            self._step_bytes = max(new_bytes, (7 * self._step_bytes + new_bytes) // 8 * self._has_measured_step)
            self._has_measured_step = True
        elif not is_first:
            self._snapshot_bytes = new_bytes
        self._plan_snapshots()
        before, self._file_bytes = self._file_bytes, self._database.disk_bytes()
        if self._file_bytes > max(before, (1 + FILL) / 2 * self._max_bytes):  # the free pages are too scattered to use
            self._limit = max(self._limit - (self._file_bytes - before), FILL / 2 * self._max_bytes)
        if self._file_bytes > max(before, self._max_bytes) and not self._has_warned:
            self._has_warned = True
            self._warn_of_overflow()

    def _excess(self, incoming: int) -> float:
        return self._database.used_bytes() + (OWN_WEIGHT - 1) * self._own_bytes + OWN_WEIGHT * incoming - self._limit

    def _plan_snapshots(self) -> None:
        room = self._own_bytes - self._excess(0) / OWN_WEIGHT
        self._spare_bytes = room - self._sizes.frozen - 2 * self._snapshot_bytes
        self._replayed_bytes = max(self._spare_bytes / 4, self._snapshot_bytes / 2, self._max_bytes / 100)
        steps = self._options.every * self._replayed_bytes / max(self._step_bytes, 1)
        self._interval = 1 << max(int(steps).bit_length() - 1, 1)

    def _choose(self, releasable: list[Group], excess: float) -> list[Group]:
        """The groups that free about `excess` bytes. Steps come before the snapshot that they are replayed from."""
        allowed, chosen = set(releasable), list[Group]()
        left = list(self._census.groups)
        while excess > 0 and (group := self._least_valuable(left, allowed)):
            left.remove(group)
            chosen.append(group)
            excess -= group.new_bytes
        return chosen

    def _least_valuable(self, groups: list[Group], allowed: set[Group]) -> Group | None:
        if abandoned := [each for each in groups if each.is_abandoned and each in allowed]:
            return abandoned[-1]
        if not (groups := [each for each in groups if not each.is_abandoned]):
            return None
        newest = max((at for at, each in enumerate(groups) if each.is_snapshot), default=0)
        old = [at for at in range(newest) if groups[at] in allowed]
        steps = [groups[at] for at in old if not groups[at].is_snapshot]
        bare = [groups[at] for at in old if groups[at].is_snapshot and groups[at + 1].is_snapshot]
        if bare and (not steps or len(bare) > max(self._spare_bytes / 3 / max(self._snapshot_bytes, 1), 1)):
            return min(bare, key=lambda each: _worth(each.first_step, groups[0].first_step, groups[-1].last_step))
        if steps:
            return steps[0]
        last = groups[-1]  # steps have outgrown their estimate, and the snapshot that was asked for has yet to come
        is_too_large = not last.is_snapshot and last.new_bytes > 2 * self._replayed_bytes
        return last if is_too_large and last in allowed else None

    def _warn_of_overflow(self) -> None:
        kept, holders = self._database.used_bytes() - self._own_bytes, self._census.holders
        advice = f". Other refs need old steps of this run ({listed(holders)}); expire or drop them" if holders else ""
        self._warn(
            f"the store has outgrown max_bytes={self._max_bytes}: it holds {size(kept)} of fingerprints and other "
            f"data that {self.mark.ref!r} may not delete, and a snapshot takes {size(self._snapshot_bytes)}. Recording "
            f"goes on, and keeps as little as it can{advice}"
        )


def _worth(step: int, oldest: int, newest: int) -> float:
    """The largest power of two that divides a snapshot's step, over its age. So the gaps grow with the age."""
    return math.inf if step == oldest else (step & -step) / (newest - step)


def _rounded_up(count: float) -> int:
    """To three digits, and by at least 0.5%, so that the figure is still enough after a small change to the store."""
    unit = 10 ** (len(str(int(count))) - 3)
    return int(math.ceil(1.005 * count / unit) * unit)
