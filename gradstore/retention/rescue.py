"""`Store.rescue`: rebuild damaged records. It changes no block, and makes every version in the store reachable."""

from dataclasses import dataclass

from multiformats import CID

from gradstore.blocks.lmdb.local import LocalDatabase, View
from gradstore.history import refs
from gradstore.history.version_records import notify_budgets
from gradstore.retention.marking import versions_among
from gradstore.runtime.reprs import short_repr


@dataclass(frozen=True, slots=True)
class RescueReport:
    """The result of `Store.rescue`."""

    removed: tuple[str, ...]
    """The keys of the records that failed their checksums, such as `ref:main`."""
    heads: tuple[CID, ...]
    """The new unnamed heads: the versions that no ref, head or child pointed at."""

    __repr__ = short_repr


def rescue(database: LocalDatabase) -> RescueReport:
    database.check_writable()
    with database.gc_lock():
        database.check_pages()
        versions = versions_among(database, database.sizes(lambda blocks: [link for link, _ in blocks if link.is_node]))
        tips = {link for link, parents in versions.items() if parents is not None}
        tips.difference_update(parent for parents in versions.values() for parent in parents or ())

        def rebuild(view: View) -> RescueReport:
            removed = view.txn_records.rebuild()
            notify_budgets(view.txn_records)
            heads = sorted(tips.difference(refs.read_roots(view.txn_records).values()))
            for link in heads:
                refs.add_head(view.txn_records, link)
            names = tuple(key.decode(errors="backslashreplace") for key in removed)
            return RescueReport(names, tuple(link.cid() for link in heads))

        return database.change(rebuild)
