"""Run the self-check on copies of the globals, closure cells and class attributes that the user's update uses."""

import dis
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from gradstore.recording.objects import Objects


class _Variable(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


class Surroundings:
    """The variables that some functions and classes refer to, with copies of the values that they have now.

    A later restore does not have the values that these variables take as training goes on. So a trial run on the
    copies both leaves the live values alone and reveals an update that depends on them.
    """

    def __init__(self, code: Iterable[Any], objects: Objects, attributes: Iterable[tuple[object, str]] = ()) -> None:
        """`attributes` has further variables, each as an object and the name of its attribute."""
        self._objects = objects
        self._variables: dict[object, _Variable] = {
            (id(owner), name): _Variable(partial(getattr, owner, name), partial(setattr, owner, name))
            for owner, name in attributes
        }
        self._seen: set[int] = set()
        for each in code:
            self._add(each)
        self._first_values = objects.copy([variable.get() for variable in self._variables.values()], {})

    @contextmanager
    def as_first_seen(self) -> Iterator[None]:
        with ExitStack() as undo:
            for variable, value in zip(
                self._variables.values(), self._objects.copy(self._first_values, {}), strict=True
            ):
                with suppress(KeyError, AttributeError, ValueError):  # the variable has been deleted
                    undo.callback(_set_if_changed, variable, variable.get())
                    _set_if_changed(variable, value)
            yield

    def _add(self, code: Any) -> None:
        """Follow the functions that `code` calls by name, as long as they belong to the owner's packages."""
        code = code.func if isinstance(code, partial) else code
        code = code.__func__ if isinstance(code, MethodType | staticmethod | classmethod) else code
        if not isinstance(code, FunctionType | type) or id(code) in self._seen:
            return
        self._seen.add(id(code))
        if isinstance(code, FunctionType):
            self._add(getattr(code, "__wrapped__", None))
        module = code.__module__ if isinstance(code, type) else code.__globals__.get("__name__", "")
        if str(module).partition(".")[0] not in self._objects.packages:
            return
        for key, variable in _class_variables(code) if isinstance(code, type) else _function_variables(code):
            value = variable.get()
            if isinstance(value, FunctionType | staticmethod | classmethod | type):
                self._add(value)
            elif not inspect.ismodule(value):
                self._variables[key] = variable


def _set_if_changed(variable: _Variable, value: Any) -> None:
    if variable.get() is not value:
        variable.set(value)


def _class_variables(kind: type) -> Iterator[tuple[object, _Variable]]:
    for name in vars(kind):
        if not name.startswith("__") or name == "__call__":
            yield (kind, name), _Variable(partial(vars(kind).__getitem__, name), partial(setattr, kind, name))


def _function_variables(function: FunctionType) -> Iterator[tuple[object, _Variable]]:
    scope = function.__globals__
    for name in _names_in(function.__code__) & scope.keys():
        yield (id(scope), name), _Variable(partial(scope.__getitem__, name), partial(scope.__setitem__, name))
    for cell in function.__closure__ or ():
        variable = _Variable(partial(getattr, cell, "cell_contents"), partial(setattr, cell, "cell_contents"))
        with suppress(ValueError):  # the cell is still empty
            variable.get()
            yield id(cell), variable


def _names_in(code: CodeType) -> set[str]:
    """The global variables that the code reads or writes."""
    own = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    return own.union(*(_names_in(each) for each in code.co_consts if type(each) is CodeType))
