"""Watch the calls of a method, on one object or on a whole class, where PyTorch has no hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

Watcher = Callable[..., Any]
"""Gets the method to call, and then the call's arguments."""


class _Method:
    """Stands in for the method. Several recorders may share it, and leave in any order."""

    def __init__(self, owner: Any, name: str) -> None:
        self.own, self._original = vars(owner).get(name), getattr(owner, name)
        self._owner, self._name = owner, name
        self.watchers: list[Watcher] = []

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        method = self._original
        for watcher in self.watchers:
            method = partial(watcher, method)
        return method(*arguments, **options)

    def __get__(self, instance: object, _kind: object = None) -> Any:
        """On a class, it binds the instance as a function would."""
        return self if instance is None else partial(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner is not watched."""
        return partial, (getattr(type(self._owner), self._name), self._owner)


@contextmanager
def intercepting(owner: Any, name: str, watcher: Watcher) -> Iterator[None]:
    if not isinstance(method := getattr(owner, name), _Method):
        setattr(owner, name, method := _Method(owner, name))
    method.watchers.append(watcher)
    try:
        yield
    finally:
        method.watchers.remove(watcher)
        if not method.watchers and getattr(owner, name) is method:
            setattr(owner, name, method.own) if method.own else delattr(owner, name)
