"""Wrap a method of one object, or of a whole class, for calls that PyTorch has no hook for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


class _InterceptedMethod:
    """Replaces the method. Several recorders can share one instance, and remove their wrappers in any order."""

    def __init__(self, owner: Any, name: str) -> None:
        self.replaced_attribute, self._original = vars(owner).get(name), getattr(owner, name)
        self._owner, self._name = owner, name
        self.wrappers: list[Callable[..., Any]] = []

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        method = self._original
        for wrapper in self.wrappers:
            method = partial(wrapper, method)
        return method(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        """A scheduler wraps `optimizer.step.__func__`, and looks for its own mark on the method."""
        if name == "__func__":
            return lambda _owner, *arguments, **options: self(*arguments, **options)
        return getattr(self._original, name)

    def __get__(self, instance: object, _kind: object = None) -> Any:
        """When set on a class, bind the instance as a function would."""
        return self if instance is None else partial(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled or copied owner gets the plain method."""
        return partial, (getattr(type(self._owner), self._name), self._owner)


@contextmanager
def intercepting(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within the `with` block, `owner.name(...)` calls `wrapper(original_method, ...)`."""
    if not isinstance(method := getattr(owner, name), _InterceptedMethod):
        setattr(owner, name, method := _InterceptedMethod(owner, name))
    method.wrappers.append(wrapper)
    try:
        yield
    finally:
        method.wrappers.remove(wrapper)
        if not method.wrappers and getattr(owner, name) is method:
            setattr(owner, name, method.replaced_attribute) if method.replaced_attribute else delattr(owner, name)
