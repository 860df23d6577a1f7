"""`diff`: what differs between two versions, tensor by tensor."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from gradstore.analysis.arguments import Names, select_names
from gradstore.analysis.distances import distance
from gradstore.analysis.stored_value import StoredValue, load_all
from gradstore.history.revisions import Revision, label, resolve
from gradstore.runtime.forks import no_fork
from gradstore.runtime.text import as_text
from gradstore.store import Store, context_of

Kind = Literal["added", "removed", "reshaped", "changed", "recoded"]


@dataclass(frozen=True, slots=True)
class Difference:
    """A leaf that differs. The measures, from `differing` on, are None unless both tensors could be decoded.

    A non-finite difference makes `max_abs` infinite. `relative_l2` and `cosine` cover the finite values; if those are
    all equal, `relative_l2` is infinite too.
    """

    name: str
    kind: Kind
    """The kind "recoded" means that the same tensor was put, but a lossy codec altered it."""
    before: str | None
    """A tensor's dtype and shape, or a scalar's value."""
    after: str | None
    differing: int | None = None
    """The number of values that differ."""
    first_index: tuple[int, ...] | None = None
    max_abs: float | None = None
    relative_l2: float | None = None
    """The norm of the difference, divided by the norm of the first version's tensor."""
    cosine: float | None = None
    nonfinite: int | None = None
    """The number of differing values that are non-finite in either tensor."""
    lossy: bool = False
    """Whether the measures include a codec's error."""


def diff(
    store: Store,
    a: Revision,
    b: Revision,
    *,
    other: Store | None = None,
    names: Names = None,
    attachment: str | None = None,
) -> list[Difference]:
    """List the leaves that differ between versions `a` and `b`. Equal tensors are not decoded.

    `other` is the store of `b`, if it is not `store`. `names` selects leaves by name or pattern, and `attachment`
    compares that attachment instead of the values. Raises NotFoundError for an unknown revision, name or attachment,
    and NoPayloadError if a taped step differs and its store lacks `trust_tapes`.

        tl.diff(store, "good@20", "bad@20")[0].max_abs
    """
    with no_fork():
        before, after = value_at(store, a, attachment), value_at(store if other is None else other, b, attachment)
        found = list(differences(before, after, names))
        for value in (before, after) if any(each.kind == "changed" for each in found) else ():
            value.check_trust()
        return measured(before, after, found)


def measured(before: StoredValue, after: StoredValue, unmeasured: Iterable[Difference]) -> list[Difference]:
    """The differences, each with its measures if both tensors can be decoded."""
    found = {each.name: each for each in unmeasured}
    changed = [name for name in found if found[name].kind in ("changed", "recoded") and name in before.tensors]
    for name, (x, y) in load_all((before, after), changed):
        measures = distance(x, y)._asdict()
        del measures["l2"], measures["along"]
        if measures["nonfinite"]:  # otherwise a NaN among equal values would look like no difference
            measures["max_abs"], measures["relative_l2"] = math.inf, measures["relative_l2"] or math.inf
        found[name] = replace(found[name], **measures, lossy=bool(before.loss(name) or after.loss(name)))
    return list(found.values())


def value_at(store: Store, revision: Revision, attachment: str | None = None) -> StoredValue:
    context = context_of(store)
    return StoredValue(context, resolve(context.database, revision), label(revision), attachment)


def differences(before: StoredValue, after: StoredValue, names: Names = None) -> Iterator[Difference]:
    """Find the leaves that differ by their digests. Nothing is decoded, so the measures are None."""
    for name in select_names(names, dict.fromkeys([*before.names, *after.names]), f"{before.where} or {after.where}"):
        kind: Kind
        if name not in before.names or name not in after.names:
            kind = "removed" if name in before.names else "added"
        elif before.identity(name) != after.identity(name):
            kind = "changed" if before.shape(name) == after.shape(name) else "reshaped"
        elif len({(loss := value.loss(name)) and loss.digest for value in (before, after)}) > 1:
            kind = "recoded"
        else:
            continue
        yield Difference(name, kind, _describe(before, name), _describe(after, name))


def _describe(value: StoredValue, name: str) -> str | None:
    if name not in value.names:
        return None
    if name in value.tensors:
        return str(value.spec(name))
    return repr(scalar) if isinstance(scalar := value.scalar(name), str) else as_text(scalar)
