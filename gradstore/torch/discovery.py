"""Find the optimizers, models, schedulers and scaler of a script that never names them, among the live objects."""

import gc
import inspect
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from gradstore.runs.attachments import numbered
from gradstore.torch.live import inner_model
from gradstore.torch.objects import TorchObjects, is_optimizer
from gradstore.torch.optimizers import inner_optimizer, weights_of


class LiveObjects:
    """One scan of the heap. Objects are picked by their type, since touching an arbitrary one may run its code."""

    def __init__(self) -> None:
        gc.collect()  # or a discarded optimizer would count
        objects = gc.get_objects()
        kinds = {
            kind
            for kind in set(map(type, objects))
            if issubclass(kind, nn.Module) or inspect.isfunction(inspect.getattr_static(kind, "step", None))
        }
        self._objects = [each for each in objects if type(each) in kinds]

    def _of_type(self, kind: type) -> list[Any]:
        return [each for each in self._objects if issubclass(type(each), kind)]

    def optimizers(self) -> list[Any]:
        """Those that have a weight to train, without those that are part of another."""
        found = {}
        for each in self._objects:
            with suppress(Exception):  # an object that is half built, or that gradstore refuses
                if is_optimizer(each) and any(weight.requires_grad for weight in weights_of(each)):
                    inner = inner_optimizer(each)
                    found[id(inner)] = inner
        return _outermost(list(found.values()))

    def model_of(self, optimizers: Sequence[Any]) -> nn.Module:
        """The outermost module that has the optimizers' weights. Several are joined under their variables' names."""
        modules = [each for each in self._of_type(nn.Module) if "training" in vars(each)]
        children = {id(child) for module in modules for child in module.children()}
        roots = {id(inner): inner for inner in (inner_model(each) for each in modules if id(each) not in children)}
        owned = {key: set(map(id, root.parameters())) for key, root in roots.items()}
        missing, chosen = {id(weight) for optimizer in optimizers for weight in weights_of(optimizer)}, []
        while (
            owned and missing & owned[best := max(owned, key=lambda key: (len(owned[key] & missing), len(owned[key])))]
        ):
            chosen.append(roots[best])
            missing -= owned[best]
        if not chosen:  # the optimizers have master copies of the weights
            chosen = [root for root in roots.values() if any(each.grad is not None for each in root.parameters())]
        if len(chosen) == 1:
            return chosen[0]
        variables, joined = dict(_variables_holding_modules()), nn.ModuleDict()
        for module in sorted(chosen, key=lambda each: variables.get(id(each), "")):
            name = variables.get(id(module), type(module).__name__.lower())
            while hasattr(joined, name):
                name += "_"
            joined[name] = module
        return joined

    def scaler(self) -> Any:
        return next((each for each in self._of_type(torch.amp.GradScaler) if each.is_enabled()), None)

    def schedulers(self, optimizers: Collection[Any]) -> dict[str, Any]:
        """Named "scheduler", "scheduler.1" and so on, in the order of their optimizers."""
        found = _outermost([each for each in self._of_type(LRScheduler) if hasattr(each, "optimizer")])
        own = [each for optimizer in optimizers for each in found if _schedules(each, optimizer)]
        return {numbered("scheduler", number): each for number, each in enumerate(own)}


def _schedules(scheduler: Any, optimizer: Any) -> bool:
    return not set(map(id, weights_of(scheduler.optimizer))).isdisjoint(map(id, weights_of(optimizer)))


def _outermost(objects: list[Any]) -> list[Any]:
    """Those that no other holds, as an attribute or in an attribute's list or dict."""
    held: set[int] = set()
    for each in objects:
        for value in TorchObjects().attributes_of(each).values():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
            held.update(map(id, (value, *items)))
    return [each for each in objects if id(each) not in held]


def _variables_holding_modules() -> Iterator[tuple[int, str]]:
    """Each module's id with a variable's name, from the innermost frame outward, so that the outermost name wins."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "gradstore.")):
            for name, value in frame.f_locals.items():
                if issubclass(type(value), nn.Module) and "training" in vars(value):
                    yield id(inner_model(value)), name
