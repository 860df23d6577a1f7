"""A least-recently-used cache, bounded in bytes and safe to share between threads."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from gradstore.runtime.mutex import Mutex

V = TypeVar("V")

ENTRY_OVERHEAD_BYTES = 512


class Cache(Generic[V]):
    """Holds values until together they exceed `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._lock = Mutex()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def add(self, key: Hashable, value: V, size: int) -> None:
        size += ENTRY_OVERHEAD_BYTES
        with self._lock:
            if key in self._entries or size > self.limit:
                return
            self._entries[key] = value, size
            self.size += size
            while self.size > self.limit:
                self.size -= self._entries.popitem(last=False)[1][1]

    def pop(self, key: Hashable) -> V | None:
        with self._lock:
            if key not in self._entries:
                return None
            value, size = self._entries.pop(key)
            self.size -= size
            return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.size = 0
