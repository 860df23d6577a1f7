"""Refs and unnamed heads, together called *roots*: the records from which every kept version is reachable."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from multiformats import CID

from gradstore.blocks.database import Database, RecordReader
from gradstore.blocks.records import Records
from gradstore.errors import ConflictError, InvalidInputError, NotFoundError
from gradstore.history.arguments import brief
from gradstore.ipld.link import Link

REF_PREFIX = b"ref:"
HEAD_PREFIX = b"head:"
POLICY_PREFIX = b"policy:"  # followed by a root's key; holds the policy of that root's last `expire`
MAX_NAME_BYTES = 255

_RULES = {
    "it is empty": r"\A\Z",
    "it has a space, a control character, or one of ~ ^ : ? * [ \\ @": r"[\x00-\x20\x7f-\x9f~^:?*\[\\@\ud800-\udfff]",
    "it has two dots or slashes in a row": r"\.\.|//",
    "it begins with a dash or a slash, or ends with a slash or a dot": r"\A[-/]|[/.]\Z",
    "a part of it begins with a dot or ends with .lock": r"(\A|/)\.|\.lock(/|\Z)",
}


def name_problem(name: object) -> str | None:
    """The reason why `name` cannot name a ref, or None. The rules are git's, and "@" is reserved for steps."""
    if not isinstance(name, str):
        return "it is not a string"
    if len(name) > MAX_NAME_BYTES or len(name.encode(errors="ignore")) > MAX_NAME_BYTES:
        return f"it is longer than {MAX_NAME_BYTES} bytes"
    return _text_problem(str.__str__(name))


@lru_cache(256)  # a run checks the same name at every step
def _text_problem(name: str) -> str | None:
    for problem, pattern in _RULES.items():
        if re.search(pattern, name):
            return problem
    return "it is a CID" if Link.parse(name) else None


def check_name(name: str) -> None:
    if problem := name_problem(name):
        raise InvalidInputError(f"{brief(name, 80)} cannot name a ref: {problem}")


def read_root(records: RecordReader, key: bytes) -> Link | None:
    binary = records.get(key)
    return Link(binary) if binary else None


def read_ref(records: RecordReader, name: str) -> Link | None:
    return read_root(records, ref_key(name))


def find_ref(database: Database, name: str) -> Link | None:
    """The version of the ref `name`; None if there is no such ref, or the name is not valid."""
    return None if name_problem(name) else database.records(lambda records: read_ref(records, name))


def ref_names(records: RecordReader) -> list[str]:
    return list(map(root_name, records.keys(REF_PREFIX)))


def read_heads(records: RecordReader) -> list[Link]:
    return [link for key in records.keys(HEAD_PREFIX) if (link := read_root(records, key))]


def root_keys(records: RecordReader) -> list[bytes]:
    return records.keys(REF_PREFIX) + records.keys(HEAD_PREFIX)


def read_roots(records: RecordReader) -> dict[bytes, Link]:
    """Every ref and unnamed head, by its key."""
    return {key: link for key in root_keys(records) if (link := read_root(records, key))}


def root_name(key: bytes) -> str:
    """A ref's name, or an unnamed head's CID."""
    return key.partition(b":")[2].decode(errors="replace")


def move_ref(records: Records, name: str, expected: Link | None, target: Link) -> None:
    """Compare and swap. Unless `target` descends from `expected`, the caller must also call `keep_abandoned`."""
    if (current := read_ref(records, name)) != expected:
        raise conflict(name, current, expected)
    records.put(ref_key(name), target.binary)
    remove_heads(records, [target])


def keep_abandoned(records: Records, name: str, old: Link) -> None:
    """After the ref `name` has left the history of `old`, keep `old` as an unnamed head unless a ref points at it."""
    records.delete(POLICY_PREFIX + ref_key(name))
    if all(read_ref(records, other) != old for other in ref_names(records)):
        add_head(records, old)


def conflict(name: str, current: Link | None, expected: Link | None) -> ConflictError:
    found = f"is at {current}" if current else "does not exist"
    wanted = f"to be at {expected}" if expected else "not to exist"
    return ConflictError(f"the ref {name!r} {found}, but was expected {wanted}")


def add_head(records: Records, link: Link) -> None:
    records.put(head_key(link), link.binary)


def remove_heads(records: Records, links: Iterable[Link]) -> None:
    """Remove the unnamed heads, if any, of versions that a ref or a child now keeps reachable."""
    for link in links:
        remove_root(records, head_key(link))


def remove_root(records: Records, key: bytes) -> None:
    if records.delete(key):
        records.delete(POLICY_PREFIX + key)


def ref_key(name: str) -> bytes:
    return REF_PREFIX + name.encode()


def head_key(link: Link) -> bytes:
    return HEAD_PREFIX + str(link).encode()


class Refs(Mapping[str, CID]):
    """A live, read-only view of a store's refs."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def __getitem__(self, name: str) -> CID:
        if not (link := find_ref(self._database, name)):
            raise NotFoundError(f"there is no ref {brief(name)}")
        return link.cid()

    def __iter__(self) -> Iterator[str]:
        return iter(self._database.records(ref_names))

    def __len__(self) -> int:
        return len(self._database.records(ref_names))

    def __repr__(self) -> str:
        return repr({name: str(cid) for name, cid in self.items()})

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle holds the refs as they are now."""
        return dict, (list(self.items()),)
