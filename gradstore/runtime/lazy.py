"""Values that are computed on first use."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from gradstore.runtime.mutex import Mutex

T = TypeVar("T")


class Once(Generic[T]):
    """Runs a slow function once, while other threads wait for its result. After an error, the next call retries."""

    def __init__(self) -> None:
        self._lock = Mutex()
        self._results: list[T] = []

    def __call__(self, compute: Callable[[], T]) -> T:
        with self._lock:
            if not self._results:
                self._results.append(compute())
            return self._results[0]


class lazy(Generic[T]):  # noqa: N801
    """Like `functools.cached_property`, without the lock that all instances share before Python 3.12.

    Two threads may both compute the value, so the computation must be safe to repeat.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value


class PendingMapping(Mapping[str, T]):
    """A mapping whose keys are known at once. Reading any value first calls `compute`, which may wait for a GPU."""

    def __init__(self, keys: Iterable[str], compute: Callable[[], Mapping[str, T]]) -> None:
        self._keys, self._compute = dict.fromkeys(keys), compute

    @lazy
    def _values(self) -> Mapping[str, T]:
        return self._compute()

    def __getitem__(self, key: str) -> T:
        return self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
