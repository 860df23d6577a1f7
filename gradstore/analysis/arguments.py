"""Check and resolve the arguments that the analyses share: step ranges, tensor names and numbers."""

import math
import sys
from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any, NamedTuple

from gradstore.errors import InvalidInputError
from gradstore.history.ancestry import first_height, newest_before, oldest_where
from gradstore.history.arguments import check_step_range
from gradstore.history.node import Node
from gradstore.history.revisions import Revision, label, resolve
from gradstore.runtime.forks import no_fork
from gradstore.runtime.text import as_text
from gradstore.store import Store, context_of
from gradstore.tensorlogic.context import Context
from gradstore.values.names import patterns_of, select

Names = str | Iterable[str] | None
"""Tensor names or `fnmatch` patterns. None means all tensors."""


class Span(NamedTuple):
    """`head` and its first parents down to `height`. The span is empty if `height` is above `head`."""

    context: Context
    where: str
    """The revision as the user gave it, for messages."""
    head: Node
    height: int


def span_of(store: Store, revision: Revision, start: int | None = None, stop: int | None = None) -> Span:
    """The versions up to `revision` with `start <= step < stop`."""
    check_step_range(start, stop)
    context = context_of(store)
    with no_fork():
        head = resolve(context.database, revision)
        last = head if stop is None else newest_before(head, stop)
        if not last or last.step < (start or 0):
            return Span(context, label(revision), head, head.height + 1)
        height = oldest_where(last, lambda each: each.step >= start).height if start else first_height(last)
        return Span(context, label(revision), last, height)


def select_names(names: Names, available: Collection[str], where: str) -> list[str]:
    """The available names that `names` selects, in their original order."""
    selected = available if names is None else select(patterns_of(names), available, where)
    return [name for name in available if name in selected]


def check_number(name: str, value: Any, bounds: str, least: float = -math.inf, most: float = math.inf) -> float:
    """Return `value` as a float if it is finite and between `least` and `most`. `bounds` states those in words."""
    fits_float = isinstance(value, Real) and (not isinstance(value, int) or abs(value) <= sys.float_info.max)
    if not fits_float or not math.isfinite(value) or not least <= value <= most:
        shown = repr(value) if isinstance(value, str) else as_text(value)
        raise InvalidInputError(f"{name} must be a finite number {bounds}".rstrip() + f", not {shown:.80}")
    return float(value)
