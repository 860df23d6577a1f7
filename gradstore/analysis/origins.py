"""What `diverge` and `scan` know of where a difference, or a non-finite value, began."""

from typing import Literal, NamedTuple

from gradstore.history.node import Node
from gradstore.runs.observations import Phase
from gradstore.store import Store

Source = Literal["data", "random", "computation"]

NOWHERE = 1 << 62


class RunStep(NamedTuple):
    """One run's version of the step."""

    store: Store
    node: Node
    run: str
    """The revision as the user gave it."""


class Origin(NamedTuple):
    source: Source | None = None
    reason: str = ""
    """A clause that can follow "because"."""
    module: str | None = None
    phase: Phase | None = None
    advice: str = ""
    position: int = NOWHERE
    """How many observations came before it. Among several ranks, the one with the lowest is the cause."""


class OperatorDifference(NamedTuple):
    """The first operator that gives two tapes different results."""

    operator: str
    operators: tuple[str | None, str | None]
    """What each run calls there. None for a run that has no call in place of the other's."""
    module: str | None
    phase: Phase | None
    has_other_input: bool
    """Whether both runs call it, with different tensors from outside the step."""
    measured_at: str | None = None
    """The first operator from there on that both runs call. The two figures below compare its results."""
    relative_l2: float | None = None
    max_abs: float | None = None


def earliest(origins: list[Origin], unknown: Origin | None = None) -> tuple[Origin, int | None]:
    """The first of the ranks' origins, with its rank if no other is as early.

    `unknown` stands for a rank without observations. It is the result if no other rank has a definite origin, and it
    leaves the rank open, since the difference may have begun in both.
    """
    first = min(origins, key=lambda each: each.position)
    ranks = [number for number, each in enumerate(origins) if each.position == first.position]
    if first.position == NOWHERE:
        return unknown or next((each for each in origins if not each.source), first), None
    return first, ranks[0] if len(ranks) == 1 < len(origins) and not unknown else None


def module_text(name: str) -> str:
    return f"the module {name!r}" if name else "the model's top-level code"
