"""Records that say something about one version, since its node can never change.

- `EXPIRED`: `expire` released the version's payload, so a missing chunk is not damage.
- `OUTLINES`: a partial history leaves the version out, and the record holds its node, called its *outline*. The
  versions that its skip links lead to have outlines too. That is enough to check the oldest version that is present,
  and to give new versions the skip links that they would have in the complete history.
- `JOURNAL`: a writer pointed a ref or head at the version while a gc was running.
"""

from dataclasses import dataclass

from gradstore.blocks.database import RecordReader
from gradstore.blocks.records import Records
from gradstore.errors import CorruptError
from gradstore.ipld.link import Link


@dataclass(frozen=True, slots=True)
class VersionRecords:
    """One kind of record, whose key is `prefix` followed by a version's CID."""

    prefix: bytes

    def key(self, version: Link) -> bytes:
        return self.prefix + str(version).encode()

    def get(self, records: RecordReader, version: Link) -> bytes | None:
        return records.get(self.key(version))

    def add(self, records: Records, version: Link, value: bytes | None = None) -> None:
        records.put(self.key(version), value or version.binary)

    def remove(self, records: Records, version: Link) -> bool:
        """Return whether the record existed."""
        return records.delete(self.key(version))

    def version_of(self, key: bytes) -> Link | None:
        return Link.parse(key.removeprefix(self.prefix).decode(errors="replace"))

    def versions(self, records: RecordReader) -> list[Link]:
        return list(filter(None, map(self.version_of, records.keys(self.prefix))))

    def may_exist(self, records: RecordReader) -> bool:
        return records.may_hold(self.prefix)


EXPIRED, OUTLINES, JOURNAL = map(VersionRecords, (b"expired:", b"outline:", b"moved:"))
CENSUS_KEY = b"census"


def is_unexpired(records: RecordReader, version: Link) -> bool:
    """A damaged record counts as expired. That is safe for writers: it only costs them a delta."""
    try:
        return not EXPIRED.get(records, version)
    except CorruptError:
        return False


def notify_gc(records: Records, version: Link) -> None:
    """Tell a running gc, if there is one, that `version` is reachable now."""
    if records.state.collector:
        JOURNAL.add(records, version)


def notify_budgets(records: Records) -> None:
    """Tell the recorders that have a `max_bytes` of a change other than new versions at the end of a history."""
    records.delete(CENSUS_KEY)
