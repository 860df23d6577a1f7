"""`Store.follow`: yield the versions of a ref as they are written."""

import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter

from gradstore.blocks.database import Database
from gradstore.errors import CorruptError, InvalidInputError, NotFoundError
from gradstore.history import refs
from gradstore.history.ancestry import first_height, onward, shared_length
from gradstore.history.arguments import brief, check_seconds, checked_count
from gradstore.history.node import Node
from gradstore.history.revisions import label, resolve
from gradstore.history.version import Version


def follow(database: Database, ref: str, last: int, interval: float) -> Iterator[Version]:
    """Checks the arguments at once, and returns an endless iterator."""
    count, tip = checked_count("last", last, 0) or 0, resolve(database, ref)
    check_seconds("interval", interval)
    if not refs.find_ref(database, ref):
        raise InvalidInputError(f"only a ref can be followed, and {brief(label(ref))} names one fixed version")
    return _follow(database, ref, tip, tip.height + 1 - count, interval)


def _follow(database: Database, ref: str, tip: Node, height: int, interval: float) -> Iterator[Version]:
    while True:
        yield from map(Version, onward(tip, max(height, first_height(tip))))
        while (link := refs.find_ref(database, ref)) == tip.link:
            time.sleep(interval)
        if not link:
            raise NotFoundError(f"the ref {ref!r} has been dropped")
        previous, tip = tip, Node(database, link)
        height = tip.height
        with suppress(CorruptError, NotFoundError):  # a gc may have removed the history that the ref has left
            height = shared_length(previous, tip, attrgetter("link"))
        if height <= previous.height:
            warnings.warn(
                f"{ref} was moved, and its history no longer has the step {previous.step} shown", stacklevel=2
            )
