"""Explain a step whose gradients differ, from all that the runs have kept: each rank's observations, and tapes."""

from collections.abc import Collection
from importlib import import_module

from gradstore.analysis.environments import environment_of
from gradstore.analysis.observation_comparison import ObservationComparison, harmless_labels
from gradstore.analysis.origins import OperatorDifference, Origin, RunStep, earliest, module_text
from gradstore.analysis.ranks import ranks_at
from gradstore.errors import FormatVersionError, InvalidInputError, LimitError, NoPayloadError, ReplayError
from gradstore.history.node import Node
from gradstore.runs.attachments import RANK
from gradstore.runs.observations import StepObservations, read_observations
from gradstore.store import context_of


def find_origin(
    a: RunStep, b: RunStep, tensors: Collection[str], missing: Collection[str], is_exact: bool
) -> tuple[Origin, int | None]:
    """Also returns the rank in which the difference began, unless it began in several at once."""
    ranks_a, ranks_b = (ranks_at(each.node, each.run) for each in (a, b))
    if len(ranks_a) != len(ranks_b):
        return Origin(None, f"the runs have {len(ranks_a)} and {len(ranks_b)} ranks"), None
    origins, unknown = [], None
    for x, y in zip(ranks_a, ranks_b, strict=True):
        if x and y and (observed := _observed(x, y)):
            before = _observed(x.parent(), y.parent())
            harmless = harmless_labels(*before) if before else set()
            origins.append(
                ObservationComparison(*observed, (a.run, b.run), tensors, is_exact, harmless).origin(missing)
            )
        else:
            origins.append(unknown := Origin(advice=_advice_without_observations(a, bool(x and y))))
    return earliest(origins, unknown)


def _observed(a: Node | None, b: Node | None) -> tuple[StepObservations, StepObservations] | None:
    return (x, y) if a and b and (x := read_observations(a)) and (y := read_observations(b)) else None


def _advice_without_observations(step: RunStep, has_all_ranks: bool) -> str:
    if not has_all_ranks:
        return "The source is unknown, because a store lacks this step of a rank. Name both runs as `record` did"
    if environment_of(step).get("framework") != "torch":
        return ""
    return (
        "The source is unknown, because a run has no digests of its inputs. Record both with inputs=True, which is the "
        "default, and call the model outside compiled code. Add modules=True to name the module"
    )


def with_operator(a: RunStep, b: RunStep, origin: Origin) -> tuple[Origin, OperatorDifference | None]:
    """Replay both runs' tapes if that can tell more than `origin`. Otherwise the advice says what is missing."""
    if origin.source == "data":
        return origin, None
    if not (a.node.tape_attachments and b.node.tape_attachments):
        can_tape = origin.module is not None and RANK not in a.node.attachments and not origin.advice
        advice = 'Record both runs with codec="tape" to name the operator' if can_tape else origin.advice
        return origin._replace(advice=advice), None
    if not all(context_of(each.store).resolver for each in (a, b)):
        advice = "Both runs have tapes. With trust_tapes=True (--trust-tapes), a replay names the operator"
        return origin._replace(advice=advice), None
    try:
        # That function belongs to a layer above this one, and needs PyTorch.
        found = import_module("gradstore.torch.inspecting").compare_operators(a, b, origin.source is not None)
    except (ImportError, NoPayloadError, ReplayError, InvalidInputError, FormatVersionError, LimitError) as error:
        return origin._replace(advice=f"The operator is unknown, because the tapes cannot be replayed: {error}"), None
    if found and found.has_other_input and found.phase == "loss":
        return Origin("data", "a tensor that goes straight into the loss differs, such as its labels"), None
    if found and found.has_other_input:  # a tape leaves out what involves no weight, as it does the data pipeline
        where = "" if found.module is None else f" in {module_text(found.module)}"
        advice = (
            f"The operator is unknown: {found.operator}{where} reads a tensor that differs, and that is stored in the "
            "model or computed without any weight"
        )
        return origin._replace(advice=advice), None
    return (_placed_by(found, origin) if found else origin), found


def _placed_by(operator: OperatorDifference, origin: Origin) -> Origin:
    """The tapes know the module even if the runs were recorded without `modules`."""
    if origin.phase is not None:
        return origin._replace(advice="")
    reason = origin.reason
    if origin.source != "random" and operator.module is not None:
        reason = f"the {operator.phase} pass of {module_text(operator.module)} computes differently"
    return Origin(origin.source, reason, operator.module, operator.phase)
