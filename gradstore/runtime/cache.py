"""A least-recently-used cache, bounded in bytes and safe to share between threads."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from gradstore.runtime.mutex import Mutex

V = TypeVar("V")

ITEM_OVERHEAD_BYTES = 512


class Cache(Generic[V]):
    """Holds values until together they exceed `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self._items: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._lock = Mutex()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def add(self, key: Hashable, value: V, size: int) -> None:
        size += ITEM_OVERHEAD_BYTES
        with self._lock:
            if key in self._items or size > self.limit:
                return
            self._items[key] = value, size
            self.size += size
            while self.size > self.limit:
                self.size -= self._items.popitem(last=False)[1][1]

    def pop(self, key: Hashable) -> V | None:
        with self._lock:
            if key not in self._items:
                return None
            value, size = self._items.pop(key)
            self.size -= size
            return value

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self.size = 0
