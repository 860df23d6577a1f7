"""`gather`: the whole tensors of a step that several ranks have recorded in shards."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from gradstore.analysis.ranks import shard_members
from gradstore.codecs import tiles
from gradstore.errors import InvalidInputError, NoPayloadError
from gradstore.history.revisions import Revision, label
from gradstore.history.version import Version
from gradstore.runs.attachments import SNAPSHOT
from gradstore.runs.ranks import Rank, Shard
from gradstore.runtime.memory import check_memory
from gradstore.runtime.text import listed
from gradstore.store import Store
from gradstore.tensorlogic.arrays import dense_array
from gradstore.values import frameworks, words
from gradstore.values.dtypes import DTYPES, Array, Spec, from_numpy
from gradstore.values.forms import Form
from gradstore.values.frameworks import Framework
from gradstore.values.names import patterns_of, select
from gradstore.values.tree import flatten

Part = Literal["gradients", "weights", "buffers", "optimizer"]


def gather(
    store: Store,
    revision: Revision,
    part: Part = "gradients",
    *,
    names: str | Iterable[str] | None = None,
    framework: Framework = "numpy",
) -> dict[str, Any]:
    """The whole tensors of a step by name: `run@5` from the shards in `run/rank0@5`, `run/rank1@5` and so on.

    The parts other than the gradients are a snapshot's; the optimizer's tensors are named as `fc.weight/exp_avg`.
    Of a run that is not sharded, it gives what that one ref holds.
    """
    if part not in get_args(Part):
        raise InvalidInputError(f"part must be one of {', '.join(map(repr, get_args(Part)))}, not {part!r}")
    make, where = frameworks.builder(framework), label(revision)
    members = shard_members(store, revision)
    versions = [each.version for each in members] if members else [next(store.log(revision))]
    attachment, prefix = (None, "") if part == "gradients" else (SNAPSHOT, f"{part}/")
    held = [_tensors(store, version, attachment, prefix, where) for version in versions]
    wanted = {name: None for tensors in held for name in tensors}
    if names is not None:
        chosen = select(patterns_of(names), wanted, where)
        wanted = {name: None for name in wanted if name in chosen}

    wholes = {}
    for name in wanted:
        pieces = [
            _Piece(number, _shard(members[number].rank, part, name) if members else None, *tensors[name])
            for number, tensors in enumerate(held)
            if name in tensors
        ]
        wholes[name] = _Whole(pieces, f"{name!r} of {where}", must_agree=part != "buffers")
    with check_memory(sum(whole.nbytes for whole in wholes.values()), where):
        for number, version in enumerate(versions):  # so that only one rank's shards are in memory beside the result
            if needed := [name for name, whole in wholes.items() if whole.needs(number)]:
                for name, array in _read(store, version, attachment, prefix, needed).items():
                    wholes[name].add(number, array)
    return {name: whole.tensor(make) for name, whole in wholes.items()}


def assemble(
    held: Sequence[tuple[Rank, Mapping[str, Any]]], part: Part, where: str, framework: Framework
) -> dict[str, Any]:
    """`gather` for weights or buffers that are in memory, each rank's by name."""
    results, make = {}, frameworks.builder(framework)
    for name in {name: None for _, tensors in held for name in tensors}:
        holders = {rank.number: (rank, tensors[name]) for rank, tensors in held if name in tensors}
        arrays = {
            number: dense_array(source) for number, (_, each) in holders.items() if (source := frameworks.source(each))
        }
        if not arrays:  # a module's extra state
            results[name] = holders[min(holders)][1]
            continue
        pieces = []
        for number, array in arrays.items():
            spec = Spec(from_numpy(array.dtype), array.shape)
            digest = words.digest(words.as_words(array, spec), spec).hex()
            pieces.append(_Piece(number, _shard(holders[number][0], part, name), spec.shape, spec.dtype.name, digest))
        whole = _Whole(pieces, f"{name!r} of {where}", must_agree=part != "buffers")
        for number in filter(whole.needs, arrays):
            whole.add(number, arrays[number])
        results[name] = whole.tensor(make)
    return results


class _Piece(NamedTuple):
    """What one rank holds of a tensor."""

    rank: int
    shard: Shard | None
    shape: tuple[int, ...]
    dtype: str
    digest: str


class _Whole:
    """A tensor that is put together. Of a piece that several ranks hold, it needs the first rank's only."""

    def __init__(self, pieces: Sequence[_Piece], what: str, must_agree: bool) -> None:
        self._blocks: dict[int, tuple[slice, ...]] = {}
        self._array: Array | None = None
        forms = {(piece.dtype, piece.shard.whole if piece.shard else piece.shape) for piece in pieces}
        if len(forms) > 1:
            raise InvalidInputError(f"the ranks do not belong together: {what} is both {min(forms)} and {max(forms)}")
        [(dtype, self._shape)] = forms
        self.nbytes = math.prod(self._shape) * DTYPES[dtype].itemsize
        firsts: dict[tuple[tuple[int, int], ...], _Piece] = {}
        for piece in [piece for piece in pieces if 0 not in piece.shape] or pieces[:1]:
            offset = piece.shard.offset if piece.shard else (0,) * len(piece.shape)
            spans = tuple((start, start + size) for start, size in zip(offset, piece.shape, strict=False))
            first = firsts.setdefault(spans, piece)
            if must_agree and first.digest != piece.digest:
                raise InvalidInputError(
                    f"ranks {first.rank} and {piece.rank} hold copies of {what}, and those differ; leave it out with "
                    "names=, or get it from one rank's ref. `blame` tells when copies of a weight parted"
                )
            self._blocks[first.rank] = tuple(slice(*span) for span in spans)
        if not _tile(list(firsts), self._shape):
            holders = listed([str(piece.rank) for piece in pieces], 8)
            raise InvalidInputError(
                f"the shards of {what} do not make up its shape; the ranks that have one: {holders}"
            )

    def needs(self, rank: int) -> bool:
        return rank in self._blocks

    def add(self, rank: int, array: Array) -> None:
        if array.shape == self._shape:
            self._array = array
            return
        if self._array is None:
            self._array = np.empty(self._shape, array.dtype)
        self._array[self._blocks[rank]] = array

    def tensor(self, make: frameworks.Builder) -> Any:
        assert self._array is not None
        spec = Spec(from_numpy(self._array.dtype), self._shape)
        return make(Form("dense", *spec), [tiles.as_matrix(self._array, spec)])


def _tile(blocks: list[tuple[tuple[int, int], ...]], shape: tuple[int, ...]) -> bool:
    """Whether distinct blocks cover a shape once. A mesh cuts along whole axes, so they must form a grid."""
    if any(len(block) != len(shape) for block in blocks):
        return False
    cuts = [sorted({block[axis] for block in blocks}) for axis in range(len(shape))]
    are_whole = all(
        [start for start, _ in spans] + [size] == [0] + [stop for _, stop in spans]
        for spans, size in zip(cuts, shape, strict=True)
    )
    return 0 in shape or (are_whole and len(blocks) == math.prod(map(len, cuts)))


def _shard(rank: Rank, part: Part, name: str) -> Shard | None:
    if part != "optimizer":
        return rank.shards.get(name)
    weight, _, key = name.rpartition("/")
    return rank.shards.get(weight) if key in rank.sharded_state else None


def _tensors(
    store: Store, version: Version, attachment: str | None, prefix: str, where: str
) -> dict[str, tuple[tuple[int, ...], str, str]]:
    if attachment and attachment not in version.attachments:
        nearest = next((each.step for each in store.log(version) if attachment in each.attachments), None)
        way_out = (
            "" if nearest is None else f"; the nearest before it is at step {nearest}, and `restore` replays others"
        )
        raise NoPayloadError(f"{where} has no snapshot{way_out}")
    tensors = version.attachments[attachment].tensors if attachment else version.tensors
    return {
        name.removeprefix(prefix): (each.shape, each.dtype, each.digest)
        for name, each in tensors.items()
        if name.startswith(prefix)
    }


def _read(store: Store, version: Version, attachment: str | None, prefix: str, names: list[str]) -> dict[str, Array]:
    wanted = {prefix + name for name in names}
    stored = [name for name in (version.attachments[attachment] if attachment else version).tensors if name in wanted]
    sources = flatten(store.get(version, names=stored, attachment=attachment)).tensors
    return {name.removeprefix(prefix): source.load()[0] for name, source in zip(stored, sources, strict=True)}
