"""The `rank` attachment: which process of a distributed run recorded a version, and which shards it held."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gradstore.errors import natural, parsing, typed
from gradstore.history.version import Version, node_of
from gradstore.ipld import dagcbor
from gradstore.runs.attachments import RANK, is_recorded


class Shard(NamedTuple):
    """The position of one rank's shard in the whole tensor."""

    whole: tuple[int, ...]
    """The shape of the whole tensor."""
    offset: tuple[int, ...]
    """The index of the shard's first element. An empty shard is positioned at the end of the tensor."""


@dataclass(frozen=True)
class Rank:
    """Which of several processes recorded a version."""

    number: int
    world: int
    sharded: bool
    """Whether each rank has a part of the model; if not, each has a replica of rank 0's."""
    launch: str
    """A token that is shared only by ranks that started recording together."""
    shards: Mapping[str, Shard] = field(default_factory=dict)
    """By the name of a weight or buffer. Tensors that are not listed are not sharded."""
    sharded_state: tuple[str, ...] = ()
    """The keys of the optimizer's state whose tensors are sharded like their weight."""

    @property
    def is_replica(self) -> bool:
        """Whether this is a DDP rank other than 0, which stores no gradients, weights or optimizer state."""
        return not self.sharded and self.number > 0

    def ref(self, run: str, number: int | None = None) -> str:
        """The ref under which this rank, or rank `number` of the same world, records `run`."""
        number = self.number if number is None else number
        return rank_ref(run, number) if self.sharded or number else run

    def pack(self) -> bytes:
        shards = {name: list(map(list, each)) for name, each in self.shards.items()}
        return dagcbor.encode(vars(self) | {"shards": shards, "sharded_state": list(self.sharded_state)})

    @staticmethod
    def unpack(data: bytes) -> "Rank":
        """Call this inside `parsing`, which reports malformed data as CorruptError."""
        fields = dagcbor.decode(data)
        number, world = natural(fields["number"]), natural(fields["world"])
        shards = {name: Shard(*(tuple(map(natural, part)) for part in each)) for name, each in fields["shards"].items()}
        if number >= world or any(len(each.whole) != len(each.offset) for each in shards.values()):
            raise ValueError("a rank exceeds its world size, or a shard's offset and shape differ in length")
        keys = tuple(typed(key, str) for key in fields["sharded_state"])
        return Rank(number, world, typed(fields["sharded"], bool), typed(fields["launch"], str), shards, keys)


def rank_ref(run: str, number: int) -> str:
    return f"{run}/rank{number}"


def rank_of(version: Version) -> Rank | None:
    """None for a version that a single process recorded, or that `record` did not write."""
    if RANK not in (node := node_of(version)).attachments or not is_recorded(node):
        return None
    with parsing("the rank of step", node.step):
        return Rank.unpack(typed(node.attachments[RANK].scalars[0], bytes))
