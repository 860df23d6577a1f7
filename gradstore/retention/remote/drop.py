"""`Store.drop` on a remote: end a ref's log with a record that has no value."""

from collections.abc import Sequence

from gradstore.blocks.remote.objects import Objects
from gradstore.blocks.remote.ref_state import RefState
from gradstore.blocks.remote.reflog import RefLog
from gradstore.retention.drop import DropReport
from gradstore.retention.remote.contents import estimate_freed, gc_as_conflict


def drop(objects: Objects, names: Sequence[str], dry_run: bool) -> DropReport:
    log, dropped = RefLog(objects), {}
    for name in names:
        while update := log.read(name):
            dropped[name] = RefState.of(update, objects.where).tip.cid()
            if dry_run or log.swap(name, update, None):
                break
    if not dry_run:
        return DropReport(dropped)
    with gc_as_conflict(objects):
        return DropReport(dropped, *estimate_freed(objects, names, {}))
