"""Remove refs and unnamed heads. Their versions stay until a gc, and `set_ref` can bring them back till then."""

from collections.abc import Sequence
from dataclasses import dataclass

from multiformats import CID

from gradstore.blocks.lmdb.local import LocalDatabase, View
from gradstore.errors import InvalidInputError
from gradstore.history import refs
from gradstore.history.revisions import Revision
from gradstore.ipld.link import Link
from gradstore.retention.marking import Marker
from gradstore.retention.roots import root_key, weigh


@dataclass(frozen=True, slots=True)
class DropReport:
    """Only a dry run counts `versions` and `freed_bytes`, since that takes reading every history."""

    dropped: dict[str, CID]
    """Where each was, by ref name, or by CID for an unnamed head."""
    versions: int | None = None
    """That nothing else leads to."""
    freed_bytes: int | None = None
    """By the next gc, because of this drop."""


def drop(database: LocalDatabase, revisions: Sequence[Revision], heads: bool, dry_run: bool) -> DropReport:
    database.check_writable(dry_run)
    if not revisions and not heads:
        raise InvalidInputError("name a ref or an unnamed head to drop, or ask for all unnamed heads")

    def choose(view: View) -> dict[bytes, Link]:
        keys = [root_key(view, revision, "drop") for revision in revisions]
        keys += view.txn_records.keys(refs.HEAD_PREFIX) if heads else []
        return {key: link for key in keys if (link := refs.read_root(view.txn_records, key))}

    def remove(view: View) -> dict[bytes, Link]:
        for key in (chosen := choose(view)):
            refs.remove_root(view.txn_records, key)
        return chosen

    chosen = database.read(choose) if dry_run else database.change(remove)
    dropped = {refs.root_name(key): link.cid() for key, link in chosen.items()}
    if not dry_run:
        return DropReport(dropped)
    marker = Marker(database)
    marker.add(link for key, link in database.records(refs.read_roots).items() if key not in chosen)
    return DropReport(dropped, *weigh(database, marker, chosen.values()))
