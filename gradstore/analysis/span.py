"""The part of a history that a call asks about."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gradstore.analysis.series import Series, read_series
from gradstore.errors import InvalidInputError
from gradstore.history.ancestry import first_height, newest_before, oldest_where
from gradstore.history.node import Node
from gradstore.history.revisions import Revision, label, resolve
from gradstore.history.walk import Progress
from gradstore.runtime.forks import no_fork
from gradstore.store import Store, context_of
from gradstore.tensorlogic.context import Context
from gradstore.values.names import patterns_of, select


class Span(NamedTuple):
    """The line of `head` from `height` up. It is empty if `height` is above `head`."""

    context: Context
    where: str
    head: Node
    height: int

    def series(self, fields: Sequence[str], names: str | Iterable[str] | None, progress: Progress | None) -> Series:
        patterns = None if names is None else patterns_of(names)
        series = read_series(self.head, self.height, fields, patterns, progress)
        if patterns and series.links:
            select(patterns, series.tensors.rows | self.head.value.schema.tensors, self.where)
        return series


def span_of(store: Store, revision: Revision, start: int | None = None, stop: int | None = None) -> Span:
    """The versions up to `revision` with `start <= step < stop`."""
    for bound in (start, stop):
        if bound is not None and not (hasattr(bound, "__index__") and bound >= 0):
            raise InvalidInputError(f"start and stop are steps, which are integers from 0 up; {bound!r} is not")
    context = context_of(store)
    with no_fork():
        head = resolve(context.database, revision)
        last = head if stop is None else newest_before(head, stop)
        if not last or last.step < (start or 0):
            return Span(context, label(revision), head, head.height + 1)
        height = oldest_where(last, lambda each: each.step >= start).height if start else first_height(last)
        return Span(context, label(revision), last, height)
