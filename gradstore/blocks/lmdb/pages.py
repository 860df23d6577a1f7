"""Parse and check LMDB's data file directly. LMDB itself trusts its pages, and crashes if they are cut or damaged.

If other processes may be writing, call these functions inside a transaction, which stops pages from being reused.
"""

import os
import struct
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from gradstore.errors import CorruptError

_META = struct.Struct("<16xI20xI36xQ40xQQQ")
_PAGE = struct.Struct("<10xHH2x")  # a page's flags, and where its array of node offsets ends
_NODE = struct.Struct("<IHH")  # the value's length and flags (in a branch: the child's page number); the key's length
_MAGIC = 0xBEEFC0DE
_BRANCH = _OVERFLOWS = 1  # LMDB's page flag P_BRANCH, and its node flag F_BIGDATA
_NO_PAGE = (1 << 64) - 1
_VERIFY_ATTEMPTS = 4
_ADVICE = "restore it from a copy"


class _Meta(NamedTuple):
    magic: int
    page_bytes: int
    free_root: int
    root: int
    last_page: int
    transaction: int


def _metas(file: BinaryIO) -> list[_Meta]:
    """The two meta pages, the newer last. A writer may be changing one, so they are read until two reads agree."""
    before: list[_Meta] = []
    while True:
        metas: list[_Meta] = []
        for _ in range(2):
            file.seek(metas[0].page_bytes if metas else 0)
            if len(data := file.read(_META.size)) < _META.size:
                raise CorruptError(f"{file.name} is cut short: even its header is incomplete")
            metas.append(_Meta._make(_META.unpack(data)))
            if metas[-1].magic != _MAGIC or not metas[-1].page_bytes:
                raise CorruptError(f"{file.name} is damaged, or is not an LMDB file: its header is wrong")
        if metas == before:
            return sorted(metas, key=lambda meta: meta.transaction)
        before = metas


def check_header(path: str) -> None:
    """Refuse a truncated file, or one whose header would make LMDB open an outdated state."""
    with open(path, "rb", buffering=0) as file:
        older, newer = _metas(file)
        if newer.transaction > older.transaction + 1 or newer.transaction == older.transaction != 0:
            raise CorruptError(f"{path} is damaged: its header does not tell which state is the latest")
        size, expected = os.fstat(file.fileno()).st_size, (newer.last_page + 1) * newer.page_bytes
        # A healthy file can be short too: if the missing pages are all free, or if a commit is in progress.
        if size < expected and not _is_free_from(file, newer, size // newer.page_bytes) and _metas(file)[1] == newer:
            raise CorruptError(f"{path} is cut short: it has {size} of {expected} bytes; {_ADVICE}")


def _is_free_from(file: BinaryIO, meta: _Meta, first: int) -> bool:
    """Whether every page from number `first` on is in LMDB's free list."""
    free: set[int] = set()
    with suppress(struct.error, OSError, OverflowError, ValueError):  # the free list is cut or damaged too
        for _, length, flags, data in _leaves(file, meta, meta.free_root):
            if flags & _OVERFLOWS:
                file.seek(int.from_bytes(data[:8], "little") * meta.page_bytes + _PAGE.size)
                data = memoryview(file.read(min(length, first * meta.page_bytes)))
            numbers = struct.iter_unpack("<Q", data[8:length])  # the first 8 bytes are a count
            free.update(number for (number,) in numbers if first <= number <= meta.last_page)
    return len(free) == meta.last_page + 1 - first


def check_pages(path: str) -> None:
    """Refuse a file unless its keys are in order, and each page is valid and either used once or free."""
    check_header(path)
    if faults := _faults(path):
        more = f", and {len(faults) - 1} more" if len(faults) > 1 else ""
        raise CorruptError(f"{path} is damaged ({faults[0]}{more}); {_ADVICE}")
    deque(sizes(path), maxlen=0)  # also compares branch keys with leaf keys, which `lmdb.verify` does not


def _faults(path: str) -> list[str]:
    from lmdb import verify

    faults: list[str] = []
    for _ in range(_VERIFY_ATTEMPTS):  # a concurrent commit can cause a false alarm, but never the same one twice
        before = faults
        try:
            faults = verify.verify(path)
        except verify.VerifyError as error:
            faults = [str(error)]
        if faults in ([], before):
            break
    return faults


def used_bytes(tree: Mapping[str, Any]) -> int:
    """The size of the data file without its free pages, given LMDB's `stat`."""
    pages = 2 + tree["branch_pages"] + tree["leaf_pages"] + tree["overflow_pages"]  # 2 pages of header
    return int(pages * tree["psize"])


def sizes(path: str, transaction: int | None = None) -> Iterator[tuple[bytes, int]]:
    """Yield each key and the length of its value. The file must have passed `check_pages`.

    This avoids a py-lmdb cursor, which reads every value that it passes, and so the whole store, from the disk.

    A commit writes the file's header just before it becomes visible to readers. So the newest state is used only if the
    caller's `transaction` already sees it. Otherwise the previous state is used, whose keys any reader can find.
    """
    with open(path, "rb", buffering=0) as file:
        older, newer = _metas(file)
        meta = newer if transaction is None or newer.transaction <= transaction else older
        for key, length, _, _ in _leaves(file, meta, meta.root):
            yield key, length


def _leaves(file: BinaryIO, meta: _Meta, root: int) -> Iterator[tuple[bytes, int, int, memoryview]]:
    """Walk a B+tree in key order. Yield each key, its value's length, its flags, and the page from the value on."""
    pending: list[tuple[int, bytes, bytes | None]] = [(root, b"", None)]  # a page, and its range of keys
    seen = {_NO_PAGE}
    while pending:
        number, least, beyond = pending.pop()
        if number in seen:
            continue
        seen.add(number)
        file.seek(number * meta.page_bytes)
        flags, end = _PAGE.unpack_from(page := file.read(meta.page_bytes))
        items = []
        for at in struct.unpack_from(f"<{(end - _PAGE.size) // 2}H", page, _PAGE.size):
            low, high, key_bytes = _NODE.unpack_from(page, at)
            value_at = at + _NODE.size + key_bytes
            items.append((page[at + _NODE.size : value_at], low, high, memoryview(page)[value_at:]))
        if flags & _BRANCH:
            keys = [least, *(key for key, *_ in items[1:])]
            children = [high << 32 | low for _, low, high, _ in items]
            pending += reversed(list(zip(children, keys, [*keys[1:], beyond], strict=False)))
            continue
        if root == meta.root and items and (items[0][0] < least or (beyond is not None and items[-1][0] >= beyond)):
            raise CorruptError(f"{file.name} is damaged (page {number} holds keys that a search would miss); {_ADVICE}")
        yield from items
