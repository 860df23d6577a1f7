"""Build the *twin* of a recorded optimizer: one of the same class that works on a replay's own weights."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from gradstore.errors import InvalidInputError
from gradstore.torch.device.placement import GroupPlacement
from gradstore.torch.objects import TorchObjects, is_optimizer
from gradstore.torch.optimizers import (
    BUILT_IN,
    LiveOptimizer,
    class_name,
    has_class_name,
    inner_optimizer,
    is_built_in,
    parameter_names,
    state_of,
)

_One = Optimizer | Callable[..., Any]
OptimizerLike = _One | Sequence[_One] | None


def recorded_optimizers(environment: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """For each optimizer of the run, its class name as "optimizer", its "defaults" and its "placements"."""
    return [environment, *environment.get("more optimizers", ())]


def given_for(given: OptimizerLike, environment: Mapping[str, Any], number: int) -> Any:
    """The instance, class or factory among the user's that stands for one recorded optimizer, or None."""
    names = [each["optimizer"] for each in recorded_optimizers(environment)]
    choices = list(given) if isinstance(given, Sequence) else [] if given is None else [given]
    in_place = choices[number : number + 1] if len(choices) == len(names) else []
    for each in in_place + choices:
        if has_class_name(found := each if callable(each) else as_recorded(each, names[number]), names[number]):
            return found
    is_wrapper = in_place and isinstance(in_place[0], type) and not issubclass(in_place[0], Optimizer)
    return in_place[0] if in_place and not (is_wrapper and names[number] in BUILT_IN) else None


def as_recorded(optimizer: Any, recorded: str) -> Any:
    """The optimizer without its wrappers. Format 1 recorded the innermost one, even under a wrapper like Lookahead."""
    found = inner = inner_optimizer(optimizer)
    while not has_class_name(inner, recorded):
        if not is_optimizer(inner := getattr(inner, "optimizer", None)):
            return found
    return inner


def build_twin(
    given: Any,
    recorded: Mapping[str, Any],
    number: int,
    weights: Mapping[str, torch.Tensor],
    stored_groups: list[Any],
    has_attributes: bool,
) -> LiveOptimizer:
    """The twin has no state yet. `has_attributes` tells that the run has the attributes that a constructor sets."""
    name, groups = recorded["optimizer"], []
    for at, group in enumerate(stored_groups):
        params = [weights[each] for each in parameter_names(group) if each in weights]
        groups.append(GroupPlacement.recorded(recorded, at, group).settings(group, params))
    if given is not None and not callable(given):
        if not has_class_name(given, name):
            raise InvalidInputError(f"the run was recorded with {name}, not with {class_name(given)}")
        if not is_built_in(given):
            return _copy_with_groups(given, number, weights, groups)
        given = type(given)
    if not (make := given or BUILT_IN.get(name)) and name.startswith("__main__."):
        raise InvalidInputError(
            f"the run was recorded with {name}, a class of the training script; pass that class as optimizer=, or to "
            f"the command as --optimizer MODULE.{name[9:]}, from a module that can be imported without training"
        )
    if not make:
        raise InvalidInputError(
            f"the run was recorded with {name}; pass that class as optimizer=, or to the command as --optimizer {name}"
        )
    try:
        accepted = inspect.signature(make).parameters
        defaults = {key: value for key, value in recorded["defaults"].items() if key in accepted}
        made = make([group | {"params": list(group["params"])} for group in groups], **defaults)
        if not is_built_in(made):  # the copy shares no helper, such as a registry, with other instances
            return _copy_with_groups(made, number, weights, groups)
    except (TypeError, ValueError, AttributeError):  # its constructor takes other arguments
        if not (has_attributes and isinstance(make, type)):
            raise
        return LiveOptimizer(TorchObjects().blank(make), number, weights, (groups, defaultdict(dict)))
    return LiveOptimizer(made, number, weights)


def _copy_with_groups(
    optimizer: Any, number: int, weights: Mapping[str, torch.Tensor], groups: list[dict[str, Any]]
) -> LiveOptimizer:
    """Copy a user-defined optimizer, since the arguments of its constructor are unknown."""
    objects, live_groups, live_state = TorchObjects(optimizer), optimizer.param_groups, state_of(optimizer)
    state = defaultdict[Any, Any](getattr(live_state, "default_factory", None))
    copies: dict[int, Any] = {id(live_groups): groups, id(live_state): state}
    for live, group in zip(live_groups, groups, strict=False):
        copies[id(live)] = group
        if len(live["params"]) == len(group["params"]):
            copies |= dict(zip(map(id, live["params"]), group["params"], strict=True))
    twin = objects.copy_attributes(optimizer, copies)
    templates = [*live_groups, *[getattr(optimizer, "defaults", {})] * len(groups)]
    for template, group in zip(templates, groups, strict=False):
        group |= {key: objects.copy(each, copies) for key, each in template.items() if key not in group}
    return LiveOptimizer(twin, number, weights, (groups, state))
