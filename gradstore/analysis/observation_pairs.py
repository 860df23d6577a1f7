"""Match the observations of one step in two runs, and keep the pairs that differ."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from gradstore.runs.observations import DIGEST_BYTES, Kind, Observation


class Pair(NamedTuple):
    """An observation and its counterpart in the other run, if there is one."""

    position: int
    occurrence: int
    """How many earlier rows of the step have the same label."""
    a: Observation | None
    b: Observation | None

    @property
    def row(self) -> Observation:
        row = self.a or self.b
        assert row
        return row

    @property
    def kind(self) -> Kind:
        return self.row.kind

    @property
    def call_text(self) -> str:
        return f" (call {self.occurrence + 1} of the step)" if self.occurrence else ""

    @property
    def starts_differently(self) -> bool:
        """For a draw. The first half of its digest stands for the generator's state before it."""
        half = DIGEST_BYTES // 2
        return bool(self.a and self.b and self.a.digest[:half] != self.b.digest[:half])


def differing_pairs(a: list[Observation], b: list[Observation]) -> list[Pair]:
    """In the order of execution. A row that only `b` has is placed just after the last row that both have."""
    ours, theirs, pairs, position = _keyed(a), _keyed(b), [], 0
    for key, (_, row) in theirs.items():
        if key in ours:
            position = ours[key][0] + 1
        else:
            pairs.append(Pair(position, key[1], None, row))
    pairs += [Pair(at, key[1], row, theirs[key][1] if key in theirs else None) for key, (at, row) in ours.items()]
    return sorted(filter(_differs, pairs), key=lambda each: each.position)


def _keyed(rows: list[Observation]) -> dict[tuple[Hashable, int], tuple[int, Observation]]:
    keyed: dict[tuple[Hashable, int], tuple[int, Observation]] = {}
    seen = Counter[Hashable]()
    for position, row in enumerate(rows):
        keyed[row.label, seen[row.label]] = position, row
        seen[row.label] += 1
    return keyed


def _differs(pair: Pair) -> bool:
    a, b, kind = pair.a, pair.b, pair.kind
    if kind == "old gradient":
        return bool(a and a.norm) != bool(b and b.norm)
    if not (a and b):  # in the forward pass, a difference in structure counts once it changes a value
        return kind in ("input", "draw", "late draw") or kind.endswith("gradient")
    if a.spec != b.spec and (kind == "target" or (kind == "argument" and a.name != "0")):
        return False  # another form of the same thing, such as the masks of two attention kernels
    return not a.equals(b)
