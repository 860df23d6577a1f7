"""Find the versions that the ranks of one run have recorded of a step."""

import re
from itertools import islice
from typing import NamedTuple, TypeVar

from gradstore.errors import InvalidInputError, NotFoundError
from gradstore.history.revisions import Revision, label
from gradstore.history.version import Version
from gradstore.runs.ranks import Rank, rank_of, rank_ref
from gradstore.runtime.text import counted, listed
from gradstore.store import Store, context_of

R = TypeVar("R", bound=Revision)

OTHER_LAUNCH = "they were recorded in different launches, or began to count from different steps"


class Member(NamedTuple):
    ref: str
    version: Version
    rank: Rank

    @property
    def where(self) -> str:
        return f"{self.ref}@{self.version.step}"


def split(revision: Revision) -> tuple[str, str]:
    """A revision's name, and any `@STEP` and `~N` after it."""
    name = re.split("[~@]", label(revision), maxsplit=1)[0]
    return name, label(revision)[len(name) :]


def has_shards(store: Store, run: str) -> bool:
    """Whether a sharded run has this name."""
    first = rank_ref(run, 0)
    return first in store.refs and bool((rank := rank_of(next(store.log(first)))) and rank.sharded)


def any_rank(store: Store, revision: R) -> R | str:
    """`revision` or, where only the ranks have a ref of its name, the same step of the lowest that is here."""
    context_of(store)
    name, place = split(revision)
    if name in store.refs:
        if has_shards(store, name):
            raise InvalidInputError(
                f"{name!r} names both a ref and the sharded run in {rank_ref(name, 0)} and so on; "
                "give the ref another name, and drop it"
            )
        return revision
    pattern = re.compile(rf"{re.escape(name)}/rank(0|[1-9][0-9]*)")
    numbers = [int(found[1]) for ref in store.refs if (found := pattern.fullmatch(ref))]
    return rank_ref(name, min(numbers)) + place if numbers else revision


def shard_members(store: Store, revision: Revision) -> list[Member] | None:
    """Every rank of a sharded run at one step; None if `revision` does not name such a run as a whole."""
    if (lowest := any_rank(store, revision)) == revision:
        return None
    name, place = split(revision)
    first = member(store, *split(lowest))
    members = [member(store, ref, place) for ref in refs_of(store, name, first.rank)]
    if len(steps := {each.version.step for each in members}) > 1:
        ends = listed([each.where for each in sorted(members, key=lambda each: each.version.step)])
        raise InvalidInputError(f"the ranks are at different steps ({ends}); ask for one, such as {name}@{min(steps)}")
    for number, each in enumerate(members):
        if (each.rank.number, each.rank.world) != (number, len(members)):
            cause = f"it was recorded by rank {each.rank.number} of {each.rank.world}"
            raise InvalidInputError(f"{each.where} cannot be rank {number} of {len(members)}: {cause}")
    check_launch(members)
    return members


def member(store: Store, ref: str, place: str = "") -> Member:
    version = next(store.log(ref + place))
    if not (rank := rank_of(version)):
        raise InvalidInputError(f"{ref}{place} was not recorded by one of several ranks")
    return Member(ref, version, rank)


def refs_of(store: Store, run: str, rank: Rank) -> list[str]:
    """Those of every rank in the world of `rank`, which must all be here."""
    here = set(store.refs)
    refs = (rank.ref(run, number) for number in range(rank.world))
    if missing := list(islice((ref for ref in refs if ref not in here), 1000)):
        raise NotFoundError(
            f"{run!r} was recorded by {counted(rank.world, 'rank')}, and this store lacks {listed(missing)}; "
            "every rank must push its ref to it"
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
