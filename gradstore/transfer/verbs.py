"""The four transfers as the facade calls them: each connects to its other side, and reports."""

from contextlib import closing

from gradstore.blocks.database import Database
from gradstore.blocks.lmdb.local import LocalDatabase, local
from gradstore.errors import InvalidInputError
from gradstore.history.revisions import Revisions
from gradstore.history.walk import Progress, check_progress
from gradstore.transfer.addresses import Address, File
from gradstore.transfer.connect import connect
from gradstore.transfer.export_car import write_car
from gradstore.transfer.import_car import read_car
from gradstore.transfer.pull import pull_histories
from gradstore.transfer.push import push_histories
from gradstore.transfer.remote import Remote
from gradstore.transfer.repair import repair_blocks
from gradstore.transfer.report import Tally, TransferReport
from gradstore.transfer.selection import expanded


def export_car(
    source: Database, revisions: Revisions, file: File, since: Revisions, depth: int | None, progress: Progress | None
) -> TransferReport:
    write_car(source, revisions, file, since, depth, tally := Tally(), _listener(progress))
    return tally.report()


def import_car(store: Database, file: File, to: str | None, force: bool, progress: Progress | None) -> TransferReport:
    read_car(_writable(store), file, to, force, tally := Tally(), _listener(progress))
    return tally.report()


def push(
    source: Database, address: Address, revisions: Revisions, to: str | None, force: bool, progress: Progress | None
) -> TransferReport:
    tally, progress = Tally(), _listener(progress)
    with closing(connect(address, to_push=True)) as remote:
        if isinstance(remote, Remote):
            push_histories(source, remote, revisions, to, force, tally, progress)
        else:
            pull_histories(local(remote), source, expanded(source, revisions), to, None, force, tally, progress)
    return tally.report()


def pull(
    store: Database,
    address: Address,
    revisions: Revisions,
    to: str | None,
    depth: int | None,
    force: bool,
    repair: bool,
    progress: Progress | None,
) -> TransferReport:
    store, tally, progress = _writable(store), Tally(), _listener(progress)
    if repair and (to is not None or depth is not None or force):
        raise InvalidInputError("a repair moves no ref and adds no version, so it takes no `to`, `depth` or `force`")
    with closing(connect(address, to_pull=not repair)) as source:
        if repair:
            repair_blocks(store, source, revisions, tally, progress)
        else:
            pull_histories(store, source, revisions, to, depth, force, tally, progress)
    return tally.report()


def _writable(database: Database) -> LocalDatabase:
    (store := local(database)).check_writable()
    return store


def _listener(progress: Progress | None) -> Progress:
    check_progress(progress)
    return progress or (lambda done, total: None)
