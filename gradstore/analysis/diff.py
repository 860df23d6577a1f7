"""`diff`: what differs between two versions, tensor by tensor."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from gradstore.analysis.distances import distance
from gradstore.analysis.sides import Side, load_pairs
from gradstore.history.revisions import Revision, label, resolve
from gradstore.runtime.forks import no_fork
from gradstore.runtime.text import as_text
from gradstore.store import Store, context_of
from gradstore.values.names import patterns_of, select


@dataclass(frozen=True, slots=True)
class Difference:
    """One leaf that differs. The measures are those of a changed tensor, and None where a side has no payload.

    A difference that is not finite makes `max_abs` infinite. `relative_l2` and `cosine` cover the other places; if
    those are equal, `relative_l2` is infinite too.
    """

    name: str
    kind: Literal["added", "removed", "reshaped", "changed", "recoded"]
    """`recoded` means that the same was put, and that a lossy codec made something else of it."""
    before: str | None
    """A tensor's dtype and shape, or a scalar's value."""
    after: str | None
    differing: int | None = None
    """How many values differ."""
    first_index: tuple[int, ...] | None = None
    max_abs: float | None = None
    relative_l2: float | None = None
    """The norm of the difference over the norm of the first version's tensor."""
    cosine: float | None = None
    nonfinite: int | None = None
    """How many of the values that differ are not finite on both sides."""
    lossy: bool = False
    """Whether the measures include a codec's error."""


def diff(
    store: Store,
    a: Revision,
    b: Revision,
    *,
    other: Store | None = None,
    names: str | Iterable[str] | None = None,
    attachment: str | None = None,
) -> list[Difference]:
    """The leaves that differ from `a` to `b`, which is in `other` if that is given. Equal tensors are not decoded."""
    with no_fork():
        before, after = _side(store, a, attachment), _side(store if other is None else other, b, attachment)
        wanted = dict.fromkeys([*before.names, *after.names])
        if names is not None:
            chosen = select(patterns_of(names), wanted, f"{before.where} or {after.where}")
            wanted = dict.fromkeys(name for name in wanted if name in chosen)
        found = {each.name: each for each in differences(before, after, wanted)}
        changed = [name for name in found if found[name].kind in ("changed", "recoded") and name in before.tensors]
        for name, x, y in load_pairs(before, after, changed):
            measures = distance(x, y)._asdict()
            del measures["l2"]
            if measures["nonfinite"]:  # or a NaN among equal values would look like no difference
                measures["max_abs"], measures["relative_l2"] = math.inf, measures["relative_l2"] or math.inf
            found[name] = replace(found[name], **measures, lossy=bool(before.loss(name) or after.loss(name)))
        return list(found.values())


def _side(store: Store, revision: Revision, attachment: str | None) -> Side:
    context = context_of(store)
    return Side(context, resolve(context.database, revision), label(revision), attachment)


def differences(before: Side, after: Side, names: Iterable[str]) -> Iterator[Difference]:
    """As far as the nodes tell."""
    for name in names:
        if name not in before.names:
            yield Difference(name, "added", None, _describe(after, name))
        elif name not in after.names:
            yield Difference(name, "removed", _describe(before, name), None)
        elif before.identity(name) != after.identity(name):
            kind: Literal["changed", "reshaped"] = "changed" if before.shape(name) == after.shape(name) else "reshaped"
            yield Difference(name, kind, _describe(before, name), _describe(after, name))
        elif len({(loss := side.loss(name)) and loss.digest for side in (before, after)}) > 1:
            yield Difference(name, "recoded", _describe(before, name), _describe(after, name))


def _describe(side: Side, name: str) -> str:
    if name in side.tensors:
        return str(side.spec(name))
    return repr(value) if isinstance(value := side.scalar(name), str) else as_text(value)
