"""What `drop` and `expire` share: finding the ref or head that is meant, and weighing what they would free."""

from collections.abc import Iterable

from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.errors import InvalidInputError
from gradstore.history import refs
from gradstore.history.revisions import Revision, label, locate
from gradstore.ipld.link import Link
from gradstore.retention.marking import Marker


def root_key(database: LocalDatabase, revision: Revision, verb: str) -> bytes:
    """The key of the ref, or else the unnamed head, that `revision` names."""
    key = b""
    if isinstance(revision, str) and not refs.name_problem(revision):
        key = refs.ref_key(revision)
    elif named := Link.parse(label(revision)):  # without reading the version, which may be lost
        key = refs.head_key(named)
    if key and database.records(lambda records: records.get(key) is not None):
        return key
    link, roots = locate(database, revision), database.records(refs.read_roots)
    if refs.head_key(link) in roots:
        return refs.head_key(link)
    name = next((refs.root_name(key) for key, root in roots.items() if root == link), None)
    way_out = f"name the ref {name!r}, which is there" if name else "`refs` lists them"
    raise InvalidInputError(f"{verb} takes a ref or an unnamed head, and {label(revision)} is neither; {way_out}")


def weigh(database: LocalDatabase, marker: Marker, given_up: Iterable[Link]) -> tuple[int, int]:
    """How many versions and bytes `given_up` would keep alive as they are now, beyond what `marker` was given.

    Damage is passed over, since dropping a history is a way to be rid of that.
    """
    marker.finish(past_damage=True)
    kept, versions = set(marker.live), len(marker.versions - marker.outlines)
    marker.as_expired = ()
    marker.add(given_up)
    marker.finish(past_damage=True)
    freed = marker.live - kept
    database.check_pages()
    versions = len(marker.versions - marker.outlines) - versions
    return versions, database.sizes(lambda all_: sum(n for link, n in all_ if link in freed))
