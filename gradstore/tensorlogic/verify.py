"""Check a history: that every block is there and whole, and, deeply, that it decodes to what was put."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from multiformats import CID

from gradstore.blocks.database import Database, RecordReader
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


@dataclass(frozen=True, slots=True)
class VerifyReport:
    """What `verify` found."""

    problems: list[Problem]
    versions: int
    """How many were checked."""
    expired: int = 0
    """How many of those have expired. That is no problem."""
    boundary: tuple[CID, ...] = ()
    """Where a history is knowingly partial: the versions whose parents were left out. That is no problem either."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(context: Context, start: Link | None, deep: bool, progress: Progress | None) -> VerifyReport:
    """Check `start` and all its ancestors or, without it, the file, the records and all that they lead to.

    Where a gc has been at work, what looks like a problem is checked again on one view, which no gc can change.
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
    checker = Checker(replace(context, cache=Cache(context.cache.limit)), deep)  # trust nothing decoded earlier
    for done, link in enumerate(links, 1):
        with no_fork():
            found, is_expired = checker.check(link)
            if found and _sweeps(database) != sweeps:
                found, is_expired = database.read(partial(_check_again, link, deep))
        problems += found
        expired += is_expired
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

    return reachable(database, [start] if start else _sound_roots(database), unreadable), problems


def _sound_roots(database: Database) -> list[Link]:
    """What is wrong with the others is found with the records."""
    roots = []

    def read(records: RecordReader) -> None:
        for key in refs.root_keys(records):
            with suppress(CorruptError):
                roots.append(refs.read_root(records, key))

    with suppress(CorruptError):
        database.records(read)
    return [link for link in roots if link]
