"""What `record` attaches to a version, as far as it can be read without a payload. docs/format.md describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gradstore.errors import natural, typed
from gradstore.history.node import Node
from gradstore.ipld import dagcbor
from gradstore.values import scalars

SETTINGS, MARKS, EDITS, BUFFERS = "settings", "marks", "edits", "buffers"
SNAPSHOT, RESUME, ENVIRONMENT, BACKWARD = "snapshot", "resume", "environment", "backward"
RANK, LOCAL = "rank", "local"

SKIPPED, LOSS_SCALE = "skipped", "loss_scale"
"""Keys of a step's meta."""


class Shard(NamedTuple):
    """Where a rank's part of a tensor lies."""

    whole: tuple[int, ...]
    """The shape of the whole tensor."""
    offset: tuple[int, ...]
    """An empty shard lies at the end."""


@dataclass(frozen=True)
class Rank:
    """Which of several processes recorded a version."""

    number: int
    world: int
    sharded: bool
    """Whether each rank has a part of the model; if not, each has a replica of rank 0's."""
    launch: str
    """The same for the ranks that were started together, and for no others."""
    shards: Mapping[str, Shard] = field(default_factory=dict)
    """By weight or buffer. The others are whole."""
    sharded_state: tuple[str, ...] = ()
    """The keys of the optimizer's state that are cut up as their weight is."""

    @property
    def is_replica(self) -> bool:
        """Whether it leaves gradients, weights and optimizer state to rank 0."""
        return not self.sharded and self.number > 0

    def ref(self, run: str, number: int | None = None) -> str:
        """Where this rank, or another of its world, records `run`."""
        number = self.number if number is None else number
        return rank_ref(run, number) if self.sharded or number else run

    def pack(self) -> bytes:
        shards = {name: list(map(list, each)) for name, each in self.shards.items()}
        return dagcbor.encode(vars(self) | {"shards": shards, "sharded_state": list(self.sharded_state)})

    @staticmethod
    def unpack(data: bytes) -> "Rank":
        """For use inside `parsing`."""
        fields = dagcbor.decode(data)
        number, world = natural(fields["number"]), natural(fields["world"])
        shards = {name: Shard(*(tuple(map(natural, part)) for part in each)) for name, each in fields["shards"].items()}
        if number >= world or any(len(each.whole) != len(each.offset) for each in shards.values()):
            raise ValueError("a rank lies outside its world, or a shard outside its tensor")
        keys = tuple(typed(key, str) for key in fields["sharded_state"])
        return Rank(number, world, typed(fields["sharded"], bool), typed(fields["launch"], str), shards, keys)


def rank_ref(run: str, number: int) -> str:
    return f"{run}/rank{number}"


def split_marks(data: bytes) -> dict[str, tuple[bytes, bytes]]:
    """Each name's digest and samples."""
    return {name: (mark[:32], mark[32:]) for name, mark in dagcbor.decode(data).items()}


def pack_backward(norms: Mapping[str, float]) -> dict[str, Any]:
    """`norms` is in the order of the backward pass; a norm is infinite where a value was not finite."""
    return {"names": "\0".join(norms), "norms": np.array(list(norms.values()), "<f8").tobytes()}


def backward_list(node: Node) -> Any:
    """The stored bytes of a recorded step's backward statistics, if it has any."""
    attachments = node.fields.get("attachments", {})
    return attachments[BACKWARD]["scalars"] if BACKWARD in attachments and MARKS in attachments else None


def unpack_backward(data: bytes) -> tuple[list[str], bytes]:
    """The names and the packed norms; for use inside `parsing`. It passes the schema by, which is slow to read."""
    joined, norms = dagcbor.decode_own(data)
    names = typed(scalars.decode(joined), str).split("\0")
    if len(typed(norms, bytes)) != 8 * len(names):
        raise ValueError("a backward pass has another number of norms than of names")
    return names, norms
