"""Verify a history: every block is present and intact. A deep check also decodes each tensor and checks its digest."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from multiformats import CID

from gradstore.blocks.database import Database, RecordReader
from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.errors import CorruptError, NotFoundError
from gradstore.history import refs
from gradstore.history.node import Node, check_present
from gradstore.history.version_records import OUTLINES
from gradstore.history.walk import Progress, check_progress, reachable
from gradstore.ipld.link import Link
from gradstore.runtime.cache import Cache
from gradstore.runtime.forks import no_fork
from gradstore.tensorlogic.checks import Checker, Problem, bad_block
from gradstore.tensorlogic.context import Context

UNMAP_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class VerifyReport:
    """The result of `Store.verify`. It is truthy if no problem was found."""

    problems: list[Problem]
    versions: int
    """The number of versions that were checked."""
    expired: int = 0
    """How many of those versions have expired. Expiry is not a problem."""
    boundary: tuple[CID, ...] = ()
    """The versions whose parents were left out by a partial pull or import. They are not problems either."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(context: Context, start: Link | None, deep: bool, progress: Progress | None) -> VerifyReport:
    """Check `start` and its ancestors. Without `start`, check the data file, the records and every history.

    If a gc ran meanwhile, each apparent problem is checked again inside one read transaction, which no gc can affect.
    """
    check_progress(progress)
    database, sweeps, expired = context.database, _sweeps(context.database), 0
    with no_fork():
        database.parsed.clear()
    links, problems = _walk(start, database)
    if problems and _sweeps(database) != sweeps:
        links, problems = database.read(partial(_walk, start))
        if start:
            check_present(database, start)
    problems = [Problem(fault) for fault in (() if start else database.faults())] + problems
    checker = Checker(context, deep)
    for done, link in enumerate(links, 1):
        with no_fork():
            found, is_expired = checker.check(link)
            if found and _sweeps(database) != sweeps:
                found, is_expired = database.read(partial(_check_again, link, deep))
        problems += found
        expired += is_expired
        if checker.bytes_read >= UNMAP_BYTES and isinstance(database, LocalDatabase):
            checker.bytes_read = 0
            with no_fork():
                database.unmap()  # the pages of small blocks, and those around large ones, inflate the resident size
        if progress:
            progress(done, len(links))
    return VerifyReport(problems, len(links), expired, _boundary(database, links))


def _sweeps(database: Database) -> int | None:
    with suppress(CorruptError):
        return database.sweeps()
    return None


def _check_again(link: Link, deep: bool, view: Database) -> tuple[list[Problem], bool]:
    if not view.has(link):  # it has been dropped
        return [], False
    return Checker(Context(view, Cache(0), threads=1), deep).check(link)


def _boundary(database: Database, links: list[Link]) -> tuple[CID, ...]:
    found = []
    with suppress(CorruptError):  # all damage has been reported
        for link in links if database.records(OUTLINES.may_exist) else ():
            with suppress(CorruptError, NotFoundError):
                found += [link.cid()] if Node(database, link).is_boundary() else []
    return tuple(found)


def _walk(start: Link | None, database: Database) -> tuple[list[Link], list[Problem]]:
    problems = []

    def unreadable(link: Link, error: Exception) -> None:
        problems.append(Problem(str(error), link.cid(), block=link.cid() if bad_block(error) else None))

    return reachable(database, [start] if start else _readable_roots(database), unreadable), problems


def _readable_roots(database: Database) -> list[Link]:
    """The targets of the readable refs and heads. `database.faults` reports the unreadable ones."""
    roots = []

    def read(records: RecordReader) -> None:
        for key in refs.root_keys(records):
            with suppress(CorruptError):
                roots.append(refs.read_root(records, key))

    with suppress(CorruptError):
        database.records(read)
    return [link for link in roots if link]
