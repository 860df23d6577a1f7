"""Explain a step whose gradients differ, from all that the runs have kept: their ranks, environments and tapes."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from gradstore.analysis.origins import Comparison, OperatorDifference, Origin
from gradstore.analysis.ranks import ranks_at
from gradstore.analysis.stored_value import StoredValue
from gradstore.errors import FormatVersionError, InvalidInputError, LimitError, NoPayloadError, ReplayError
from gradstore.history.ancestry import line, newest_before
from gradstore.history.node import Node
from gradstore.runs.attachments import ENVIRONMENT, is_recorded
from gradstore.runs.observations import read_observations
from gradstore.store import Store, context_of

_COMPARED_KEYS = ("optimizer", "threads", "flushes denormals", "framework")


class RunStep(NamedTuple):
    """One run's version of the step."""

    store: Store
    node: Node
    run: str
    """The revision as the user gave it."""


def find_origin(
    a: RunStep, b: RunStep, tensors: Collection[str], missing: Collection[str], is_exact: bool
) -> tuple[Origin, int | None]:
    """Also returns the rank in which the difference began, unless it began in several at once."""
    ranks_a, ranks_b = (ranks_at(each.node, each.run) for each in (a, b))
    if len(ranks_a) != len(ranks_b):
        return Origin(None, f"the runs have {len(ranks_a)} and {len(ranks_b)} ranks"), None
    origins, unknown = [], None
    for x, y in zip(ranks_a, ranks_b, strict=True):
        observed = [node and read_observations(node) for node in (x, y)]
        if observed[0] and observed[1]:
            origins.append(Comparison(observed[0], observed[1], (a.run, b.run), tensors, is_exact).origin(missing))
        else:
            origins.append(unknown := Origin(advice=_advice_without_observations(a, bool(x and y))))
    return earliest(origins, unknown)


def earliest(origins: list[Origin], unknown: Origin | None = None) -> tuple[Origin, int | None]:
    """The first of the ranks' origins, with its rank if no other is as early.

    `unknown` stands for a rank without observations. It is the result if no other rank has a definite origin.
    """
    first = min(origins, key=lambda each: each.position)
    ranks = [number for number, each in enumerate(origins) if each.position == first.position]
    if first.position == Origin().position:
        return unknown or next((each for each in origins if not each.source), first), None
    return first, ranks[0] if len(ranks) == 1 < len(origins) else None


def _advice_without_observations(step: RunStep, has_all_ranks: bool) -> str:
    if not has_all_ranks:
        return "The source is unknown, because a store lacks this step of a rank. Name both runs as `record` did"
    if environment_of(step).get("framework") != "torch":
        return ""
    return (
        "The source is unknown, because a run has no digests of its inputs. Record both with inputs=True, which is the "
        "default, and call the model outside compiled code. Add modules=True to name the module"
    )


def find_operator(a: RunStep, b: RunStep, origin: Origin) -> tuple[OperatorDifference | None, str]:
    """Replay both runs' tapes if that can tell more than `origin`. Otherwise the text says what is missing."""
    if origin.source == "data":
        return None, ""
    if not (a.node.tape_attachments and b.node.tape_attachments):
        return None, 'Record both runs with codec="tape" to name the operator' * (origin.module is not None)
    if not all(context_of(each.store).resolver for each in (a, b)):
        return None, "Both runs have tapes. With trust_tapes=True (--trust-tapes), a replay names the operator"
    try:
        # That function belongs to a layer above this one, and needs PyTorch.
        return import_module("gradstore.torch.inspecting").compare_operators(a, b, origin.source is not None), ""
    except (ImportError, NoPayloadError, ReplayError, InvalidInputError, FormatVersionError, LimitError) as error:
        return None, f"The operator is unknown, because the tapes cannot be replayed: {error}"


def environment_changes(a: RunStep, b: RunStep) -> dict[str, tuple[Any, Any]]:
    """What differs between the machines and switches, of all that both runs have recorded."""
    ours, theirs = environment_of(a), environment_of(b)
    return {name: (value, theirs[name]) for name, value in ours.items() if theirs.get(name, value) != value}


def environment_of(step: RunStep) -> dict[str, Any]:
    """The machine and the switches by name, as they were in the step's forward pass."""
    if not is_recorded(step.node):
        return {}
    observed = read_observations(step.node)
    start = newest_before(step.node, observed.environment_step + 1) if observed else step.node
    holder = next((each for each in line(start) if ENVIRONMENT in each.attachments), None)
    found = dict(_entries(StoredValue(context_of(step.store), holder, step.run, ENVIRONMENT))) if holder else {}
    return found | (observed.switches if observed else {})


def _entries(environment: StoredValue) -> Iterator[tuple[str, Any]]:
    leaves: Mapping[str, Any] = dict(zip(environment.content.schema.scalars, environment.content.scalars, strict=True))
    with suppress(KeyError):
        yield "flushes denormals", leaves["flushes denormals/0"]
    for path, value in leaves.items():
        group, _, name = path.partition("/")
        if group in ("machine", "switches") or path in _COMPARED_KEYS:
            yield name or path, value
