"""`Store.drop`: remove refs and unnamed heads. Their versions stay until a gc, so `set_ref` can still restore them."""

from collections.abc import Sequence
from dataclasses import dataclass

from multiformats import CID

from gradstore.blocks.lmdb.local import LocalDatabase, View
from gradstore.history import refs
from gradstore.history.revisions import Revision, find_root
from gradstore.history.version_records import notify_budgets
from gradstore.ipld.link import Link
from gradstore.retention.marking import estimate_freed
from gradstore.runtime.reprs import short_repr


@dataclass(frozen=True, slots=True)
class DropReport:
    """The result of `Store.drop`. Only a dry run sets `versions` and `freed_bytes`, since that reads every history."""

    dropped: dict[str, CID]
    """The version that each dropped ref pointed at. An unnamed head is listed under its CID."""
    versions: int | None = None
    """How many versions become unreachable."""
    freed_bytes: int | None = None
    """How many bytes the next gc will free because of this drop."""

    __repr__ = short_repr


def drop(database: LocalDatabase, revisions: Sequence[Revision], heads: bool, dry_run: bool) -> DropReport:
    database.check_writable(dry_run)

    def remove(view: View) -> dict[bytes, Link]:
        records = view.txn_records
        keys = [find_root(view, revision, "drop") for revision in revisions]
        keys += records.keys(refs.HEAD_PREFIX) if heads else []
        roots = {key: link for key in keys if (link := refs.read_root(records, key))}
        for key in () if dry_run else roots:
            refs.remove_root(records, key)
            notify_budgets(records)
        return roots

    roots = database.read(remove) if dry_run else database.change(remove)
    dropped = {refs.root_name(key): link.cid() for key, link in roots.items()}
    if not dry_run:
        return DropReport(dropped)
    kept = [link for key, link in database.records(refs.read_roots).items() if key not in roots]
    return DropReport(dropped, *estimate_freed(database, kept, dropped=roots.values()))
