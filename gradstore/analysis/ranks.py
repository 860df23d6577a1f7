"""Find the refs and versions that the ranks of a distributed run have recorded."""

import re
from itertools import islice
from typing import NamedTuple, TypeVar

from gradstore.errors import InvalidInputError, NotFoundError
from gradstore.history.ancestry import newest_before
from gradstore.history.node import Node
from gradstore.history.revisions import Revision, label, resolve
from gradstore.history.version import Version
from gradstore.runs.ranks import Rank, rank_of, rank_ref
from gradstore.runtime.text import counted, listed
from gradstore.store import Store, context_of

R = TypeVar("R", bound=Revision)

MAX_RANKS = 1 << 20
OTHER_LAUNCH = "they were recorded in different launches, or began to count from different steps"


class Member(NamedTuple):
    """One rank's version of a step."""

    ref: str
    version: Version
    rank: Rank

    @property
    def where(self) -> str:
        return f"{self.ref}@{self.version.step}"


def split(revision: Revision) -> tuple[str, str]:
    """Split a revision into its name and its suffix of `@STEP` and `~N`."""
    name = re.split("[~@]", label(revision), maxsplit=1)[0]
    return name, label(revision)[len(name) :]


def has_shards(store: Store, run: str) -> bool:
    """Whether `run` is the name of a sharded run."""
    first = rank_ref(run, 0)
    return first in store.refs and bool((rank := rank_of(next(store.log(first)))) and rank.sharded)


def any_rank(store: Store, revision: R) -> R | str:
    """Return `revision` or, if it names a run that has only per-rank refs, the same step of the store's lowest rank."""
    context_of(store)  # raises if `store` is not a Store
    name, suffix = split(revision)
    if name in store.refs:
        if has_shards(store, name):
            raise InvalidInputError(
                f"{name!r} names both a ref and the sharded run in {rank_ref(name, 0)} and so on; "
                "copy the ref to another name, and then drop it"
            )
        return revision
    pattern = re.compile(rf"{re.escape(name)}/rank(0|[1-9][0-9]*)")
    numbers = [int(found[1]) for ref in store.refs if (found := pattern.fullmatch(ref))]
    return rank_ref(name, min(numbers)) + suffix if numbers else revision


def shard_members(store: Store, revision: Revision) -> list[Member] | None:
    """Every rank's version of one step of a sharded run, or None if `revision` names a single ref or version."""
    if (lowest := any_rank(store, revision)) == revision:
        return None
    name, suffix = split(revision)
    first = member_at(store, *split(lowest))
    members = [member_at(store, ref, suffix) for ref in rank_refs(store, name, first.rank)]
    if len(steps := {each.version.step for each in members}) > 1:
        ends = listed([each.where for each in sorted(members, key=lambda each: each.version.step)])
        raise InvalidInputError(f"the ranks are at different steps ({ends}); ask for one, such as {name}@{min(steps)}")
    for number, each in enumerate(members):
        if (each.rank.number, each.rank.world) != (number, len(members)):
            cause = f"it was recorded by rank {each.rank.number} of {each.rank.world}"
            raise InvalidInputError(f"{each.where} cannot be rank {number} of {len(members)}: {cause}")
    check_launch(members)
    return members


def shard_revisions(store: Store, revision: Revision) -> list[Revision]:
    """The same revision of each rank of a sharded run, or else `revision` alone."""
    if (lowest := any_rank(store, revision)) == revision:
        return [revision]
    name, suffix = split(revision)
    return [ref + suffix for ref in rank_refs(store, name, member_at(store, *split(lowest)).rank)]


def ranks_at(node: Node, revision: str) -> list[Node | None]:
    """Each rank's version of the step of `node`, which `revision` leads to. None for a rank that the store lacks."""
    if not (rank := rank_of(Version(node))):
        return [node]
    run = split(revision)[0].removesuffix(rank_ref("", rank.number))

    def version_of(number: int) -> Node | None:
        try:
            found = newest_before(resolve(node.database, rank.ref(run, number)), node.step + 1)
        except (NotFoundError, InvalidInputError):
            return None
        other = found and found.step == node.step and rank_of(Version(found))
        return found if other and other.launch == rank.launch else None

    return [node if number == rank.number else version_of(number) for number in range(min(rank.world, MAX_RANKS))]


def member_at(store: Store, ref: str, suffix: str = "") -> Member:
    version = next(store.log(ref + suffix))
    if not (rank := rank_of(version)):
        raise InvalidInputError(f"{ref}{suffix} was not recorded by one of several ranks")
    return Member(ref, version, rank)


def rank_refs(store: Store, run: str, rank: Rank) -> list[str]:
    """The refs of all ranks that were launched with `rank`. Raises NotFoundError if the store lacks any."""
    existing = set(store.refs)
    refs = (rank.ref(run, number) for number in range(rank.world))
    if missing := list(islice((ref for ref in refs if ref not in existing), 1000)):
        raise NotFoundError(
            f"{run!r} was recorded by {counted(rank.world, 'rank')}, and this store lacks {listed(missing)}; "
            "every rank must push its ref to this store"
        )
    return [rank.ref(run, number) for number in range(rank.world)]


def check_launch(members: list[Member]) -> None:
    first = members[0]
    for each in members:
        if (each.rank.launch, each.rank.sharded) != (first.rank.launch, first.rank.sharded):
            raise InvalidInputError(
                f"{first.where} and {each.where} do not belong together: {OTHER_LAUNCH}; "
                "push every rank's ref of the same launch, or ask for a step from before the run was restarted"
            )
