"""`gather`: join the shards that the ranks of a distributed run have recorded into whole tensors."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from gradstore.analysis.arguments import Names, select_names
from gradstore.analysis.ranks import shard_members
from gradstore.analysis.stored_value import StoredValue
from gradstore.codecs import tiles
from gradstore.errors import InvalidInputError, NoPayloadError
from gradstore.history.ancestry import line
from gradstore.history.node import Node
from gradstore.history.revisions import Revision, label
from gradstore.history.version import node_of
from gradstore.runs.attachments import SNAPSHOT, is_recorded
from gradstore.runs.ranks import Rank, Shard
from gradstore.runtime.forks import no_fork
from gradstore.runtime.memory import check_memory
from gradstore.runtime.text import listed
from gradstore.store import Store, context_of
from gradstore.tensorlogic.arrays import dense_array
from gradstore.values import frameworks, words
from gradstore.values.dtypes import Array, Spec, from_numpy
from gradstore.values.forms import Form
from gradstore.values.frameworks import Framework

Part = Literal["gradients", "weights", "buffers", "optimizer"]


def gather(
    store: Store, revision: Revision, part: Part = "gradients", *, names: Names = None, framework: Framework = "numpy"
) -> dict[str, Any]:
    """Return the whole tensors of a step by name: for `run@5`, from the shards in `run/rank0@5`, `run/rank1@5`, ...

    `part` is "gradients" or, at a step with a snapshot, "weights", "buffers" or "optimizer" (with names such as
    `fc.weight/exp_avg`). `names` and `framework` are as in `Store.get`. A run that is not sharded gives its one ref's
    tensors. Raises NotFoundError if the store lacks a rank's ref, NoPayloadError if the step has no snapshot, and
    InvalidInputError if the shards do not belong together.

        tl.gather(store, "run@5")["fc.weight"]
    """
    if part not in get_args(Part):
        raise InvalidInputError(f"part must be one of {', '.join(map(repr, get_args(Part)))}, not {part!r}")
    make, where, members = frameworks.builder(framework), label(revision), shard_members(store, revision)
    versions = [(each.where, each.version) for each in members] if members else [(where, next(store.log(revision)))]
    attachment, prefix = (None, "") if part == "gradients" else (SNAPSHOT, f"{part}/")
    values, pieces = [], defaultdict[str, list[_Piece]](list)
    with no_fork():
        for number, (own_where, version) in enumerate(versions):
            if attachment:
                _check_snapshot(node_of(version), where)
            values.append(value := StoredValue(context_of(store), node_of(version), own_where, attachment))
            for name in (path.removeprefix(prefix) for path in value.tensors if path.startswith(prefix)):
                shard = _shard(members[number].rank, part, name) if members else None
                pieces[name].append(_Piece(number, shard, value.spec(prefix + name), value.identity(prefix + name)))
    wholes = {n: _WholeTensor(pieces[n], part, f"{n!r} of {where}") for n in select_names(names, pieces, where)}
    with check_memory(sum(whole.spec.nbytes for whole in wholes.values()), where):
        for number, value in enumerate(values):  # one rank at a time, to bound the memory used beside the result
            needed = [prefix + name for name, whole in wholes.items() if number in whole.regions]
            for path, array in value.load(needed).items():
                wholes[path.removeprefix(prefix)].add(number, array)
    return {name: whole.build(make) for name, whole in wholes.items()}


def assemble(
    held: Sequence[tuple[Rank, Mapping[str, Any]]], part: Part, where: str, framework: Framework
) -> dict[str, Any]:
    """Like `gather`, for weights or buffers that are in memory. `held` has each rank with its tensors by name."""
    results, make = {}, frameworks.builder(framework)
    for name in {name: None for _, tensors in held for name in tensors}:
        arrays, pieces = {}, []
        for rank, tensors in held:
            if name in tensors and (source := frameworks.source(tensors[name])):
                array = arrays[rank.number] = dense_array(source)
                spec = Spec(from_numpy(array.dtype), array.shape)
                digest = words.digest(words.as_words(array, spec), spec)
                pieces.append(_Piece(rank.number, _shard(rank, part, name), spec, digest))
        if not pieces:  # a module's extra state, which is not a tensor
            results[name] = next(tensors[name] for _, tensors in held if name in tensors)
            continue
        whole = _WholeTensor(pieces, part, f"{name!r} of {where}")
        for number in whole.regions:
            whole.add(number, arrays[number])
        results[name] = whole.build(make)
    return results


class _Piece(NamedTuple):
    """One rank's shard or copy of a tensor."""

    rank: int
    shard: Shard | None
    spec: Spec
    digest: object


class _WholeTensor:
    """A tensor that is being joined. `regions` has the ranks to read it from: the first holder of each shard."""

    def __init__(self, pieces: Sequence[_Piece], part: Part, what: str) -> None:
        self.regions: dict[int, tuple[slice, ...]] = {}
        self._array: Array | None = None
        specs = [Spec(piece.spec.dtype, piece.shard.whole) if piece.shard else piece.spec for piece in pieces]
        self.spec = specs[0]
        if others := [spec for spec in specs if spec != self.spec]:
            raise InvalidInputError(f"the ranks do not belong together: {what} is both {self.spec} and {others[0]}")
        first_holders: dict[tuple[tuple[int, int], ...], _Piece] = {}
        for piece in [piece for piece in pieces if 0 not in piece.spec.shape] or pieces[:1]:
            offset = piece.shard.offset if piece.shard else (0,) * len(piece.spec.shape)
            bounds = tuple((start, start + size) for start, size in zip(offset, piece.spec.shape, strict=False))
            first = first_holders.setdefault(bounds, piece)
            if first.digest != piece.digest and part != "buffers":  # buffers, such as BatchNorm's, differ by rank
                raise InvalidInputError(
                    f"ranks {first.rank} and {piece.rank} hold copies of {what}, and those differ; leave it out with "
                    "names=, or get it from one rank's ref. `blame` finds the step at which a weight's copies drifted"
                )
            self.regions[first.rank] = tuple(slice(*each) for each in bounds)
        if not _covers_once(list(first_holders), self.spec.shape):
            holders = listed([str(piece.rank) for piece in pieces], 8)
            raise InvalidInputError(f"the shards of {what} do not make up its shape; the ranks with a shard: {holders}")

    def add(self, rank: int, array: Array) -> None:
        if array.shape == self.spec.shape:
            self._array = array
            return
        if self._array is None:
            self._array = np.empty(self.spec.shape, array.dtype)
        self._array[self.regions[rank]] = array

    def build(self, make: frameworks.Builder) -> Any:
        assert self._array is not None
        spec = Spec(from_numpy(self._array.dtype), self.spec.shape)
        return make(Form("dense", *spec), [tiles.as_matrix(self._array, spec)])


def _covers_once(boxes: list[tuple[tuple[int, int], ...]], shape: tuple[int, ...]) -> bool:
    """Whether distinct boxes cover `shape` exactly once. A device mesh splits whole axes, so they must form a grid."""
    if any(len(box) != len(shape) for box in boxes):
        return False
    intervals = [sorted({box[axis] for box in boxes}) for axis in range(len(shape))]
    is_gapless = all(
        [start for start, _ in axis] + [size] == [0] + [stop for _, stop in axis]
        for axis, size in zip(intervals, shape, strict=True)
    )
    return 0 in shape or (is_gapless and len(boxes) == math.prod(map(len, intervals)))


def _shard(rank: Rank, part: Part, name: str) -> Shard | None:
    if part != "optimizer":
        return rank.shards.get(name)
    weight, _, key = name.rpartition("/")
    weight = weight if weight in rank.shards else weight.partition(":")[2]  # as in "1:fc.bias", for a second optimizer
    return rank.shards.get(weight) if key in rank.sharded_state else None


def _check_snapshot(node: Node, where: str) -> None:
    """A user's own attachment named "snapshot" does not count."""
    nearest = next((each for each in line(node) if SNAPSHOT in each.attachments and is_recorded(each)), None)
    if nearest is not node:
        hint = f"; the nearest before it is at step {nearest.step}, and `restore` replays any step" if nearest else ""
        raise NoPayloadError(f"{where} has no snapshot{hint}")
