"""`Store.expire` on a remote, by the rules of a local store: a version expires when no ref needs its payload.

Each ref has an index of its own, so every ref that has such a version gets a new index.
"""

from collections.abc import Iterable

from gradstore.blocks.remote.objects import Objects, RangeReader
from gradstore.blocks.remote.reflog import RefLog
from gradstore.errors import ConflictError
from gradstore.history.ancestry import is_on_line
from gradstore.history.node import Node
from gradstore.ipld.link import Link
from gradstore.retention.expire import ExpireReport, Needs, Policy, checked_policy
from gradstore.retention.remote.contents import RefContents, estimate_freed, gc_as_conflict

MAX_RACES = 8


def expire(objects: Objects, name: str, keep_last: int | None, keep_every: int | None, dry_run: bool) -> ExpireReport:
    last, every = checked_policy(keep_last, keep_every)
    log, reader, expired = RefLog(objects), RangeReader(objects), set[Link]()
    with gc_as_conflict(objects):
        for _ in range(MAX_RACES):
            refs = {update.name: RefContents(reader, update) for update in map(log.read, log.names()) if update}
            if not (ref := refs.pop(name, None)):
                break
            if not (policy := Policy.of(tip := Node(ref, ref.state.tip), last, every)):
                return ExpireReport(0, 0, (), 0, 0 if dry_run else None)
            released = set((own := Needs.of(tip, policy)).released())
            spared: dict[str, set[Link]] = {}
            expiring: dict[str, set[Link]] = {}
            for other, contents in refs.items():
                if shared := _unexpired(contents, released):
                    needs = Needs.of(Node(contents, contents.state.tip), _stored_policy(contents))
                    spared[other], expiring[other] = shared & needs.versions, shared.intersection(needs.old)
            all_spared = set[Link]().union(*spared.values())
            expiring = {each: links - all_spared for each, links in expiring.items() if links - all_spared}
            expiring[name] = _unexpired(ref, released) - all_spared
            expired.update(*expiring.values())
            freed = estimate_freed(objects, (), expiring)[1] if dry_run else None
            is_done = dry_run or (
                ref.expire(log, expiring.pop(name), policy.to_bytes())
                and all(refs[each].expire(log, links, refs[each].state.policy) for each, links in expiring.items())
            )
            if is_done:
                spared_for = tuple(other for other, links in spared.items() if links)
                return ExpireReport(len(expired), len(all_spared), spared_for, own.replayed(), freed)
    raise ConflictError(f"the ref {name!r} of {objects.where} was changed or dropped while it was being expired")


def _unexpired(ref: RefContents, versions: Iterable[Link]) -> set[Link]:
    return {link for link in versions if (location := ref.locate(link)) and not location.expired}


def _stored_policy(ref: RefContents) -> Policy | None:
    """The policy of the ref's last `expire`, unless a forced push has since moved the ref to another history."""
    if (policy := Policy.from_bytes(ref.state.policy)) and ref.has(policy.newest):
        return policy if is_on_line(Node(ref, policy.newest), Node(ref, ref.state.tip)) else None
    return None
