"""Read parts of objects that never change: just those bytes at first, and whole pages once that would be slower."""

from collections.abc import Callable

from gradstore.blocks.remote.objects import Objects
from gradstore.errors import CorruptError
from gradstore.runtime.cache import Cache

PAGE_BYTES = 1 << 20
CACHE_BYTES = 128 << 20


class Ranges:
    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.by_pages = False
        """Set it when the reader turns out to be walking a history, not seeking in one."""
        self._pages: Cache[memoryview] = Cache(CACHE_BYTES)

    def exactly(self, name: str, start: int = 0, length: int | None = None) -> memoryview:
        if (data := self.objects.read(name, start, length)) is None:
            raise CorruptError(f"{self.objects.where} has lost its {name}")
        return data

    def around(self, name: str, start: int, length: int, by_pages: bool = False) -> memoryview:
        """For bytes whose neighbours may be wanted too."""
        if (whole := self._pages.get(name)) is not None:
            return whole[start : start + length]
        if not (by_pages or self.by_pages):
            return self.exactly(name, start, length)
        first, offset = divmod(start, PAGE_BYTES)
        pages = [self._page(name, first + page) for page in range((offset + length - 1) // PAGE_BYTES + 1)]
        return (pages[0] if len(pages) == 1 else memoryview(b"".join(pages)))[offset : offset + length]

    def whole(self, name: str, check: Callable[[memoryview], None]) -> memoryview:
        if (data := self._pages.get(name)) is None:
            check(data := self.exactly(name))
            self._pages.add(name, data, len(data))
        return data

    def has_whole(self, name: str) -> bool:
        return name in self._pages

    def _page(self, name: str, number: int) -> memoryview:
        if (page := self._pages.get((name, number))) is None:
            self._pages.add((name, number), page := self.exactly(name, number * PAGE_BYTES, PAGE_BYTES), len(page))
        return page
