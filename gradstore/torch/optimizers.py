"""Recognize optimizers, read their whole state as named entries, and load those entries again.

An optimizer has one entry for each weight in its `.state`. One from outside `torch.optim` may keep state anywhere, so
it has two more: "#settings", with its parameter groups and small attributes, and "#attributes", with the large ones.
In a list of optimizers, the entries of the second have the prefix "1:", and so on.
"""

import math
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from gradstore.errors import GradStoreError, InvalidInputError
from gradstore.recording.loop import bytes_in
from gradstore.recording.objects import MISSING, kind_of
from gradstore.runs.attachments import entry_name
from gradstore.runtime.lazy import lazy
from gradstore.torch import shards
from gradstore.torch.device.placement import GroupPlacement
from gradstore.torch.objects import TorchObjects, has_own_dispatch, is_optimizer
from gradstore.values.tree import flatten

SETTINGS_ENTRY, ATTRIBUTES_ENTRY = "#settings", "#attributes"

# A class name that is read from a store is looked up only here, and never imported.
BUILT_IN: dict[str, type[Optimizer]] = {
    f"torch.optim.{name}": kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
}

_SMALL_BYTES = 8192
_OTHER_STATE, _WEIGHT_ATTRIBUTES = "#state", "#weights"
_TRAINERS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


def class_name(optimizer: Any) -> str:
    kind, public_name = type(optimizer), f"torch.optim.{type(optimizer).__name__}"
    return public_name if BUILT_IN.get(public_name) is kind else f"{kind.__module__}.{kind.__qualname__}"


def is_built_in(optimizer: Any) -> bool:
    return class_name(optimizer) in BUILT_IN


def has_class_name(optimizer: Any, recorded: str) -> bool:
    """For an optimizer or its class. The module is ignored, because it changes when a script becomes a package."""
    kind = optimizer if isinstance(optimizer, type) else type(optimizer)
    return kind.__name__ == recorded.rpartition(".")[2]


def optimizer_list(given: Any) -> list[Any]:
    """The user's optimizer, or list of them, without wrappers."""
    optimizers = [inner_optimizer(each) for each in (given if isinstance(given, list | tuple) else [given])]
    if not optimizers or len(set(map(id, optimizers))) < len(optimizers):
        raise InvalidInputError("a list of optimizers must have at least one, and none twice")
    return optimizers


def wrappers_of(given: Any) -> list[Any]:
    """The user's own wrappers that `optimizer_list` removes."""
    found = []
    for wrapper in given if isinstance(given, list | tuple) else [given]:
        inner = inner_optimizer(wrapper)
        while wrapper is not inner:
            found += [] if _is_from_trainer(wrapper) else [wrapper]
            wrapper = wrapper.optimizer
    return found


def _is_from_trainer(wrapper: Any) -> bool:
    return any(kind.__module__.partition(".")[0] in _TRAINERS for kind in type(wrapper).__mro__)


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer that does the work, without wrappers that only pass calls on, as those of trainers do."""
    while is_optimizer(inner := getattr(optimizer, "optimizer", None)) and not _adds_state(optimizer, inner):
        optimizer = inner
    if not is_optimizer(optimizer):
        raise InvalidInputError(
            f"expected a torch.optim.Optimizer, or an object with step() and param_groups, "
            f"not a {type(optimizer).__name__}"
        )
    if any(kind.__module__.startswith("torch.distributed.optim.") for kind in type(optimizer).__mro__):
        raise InvalidInputError(
            f"a {type(optimizer).__name__} exchanges weights within its step, which cannot be replayed; "
            "use a plain optimizer, with `fully_shard` to shard its state"
        )
    return optimizer


def _adds_state(wrapper: Any, inner: Any) -> bool:
    """Whether the wrapper is an optimizer in its own right, as Lookahead is."""
    if not is_optimizer(wrapper) or _is_from_trainer(wrapper):
        return False
    objects = TorchObjects()
    passed_on = set(map(id, objects.attributes_of(inner).values()))
    own = (each for each in objects.attributes_of(wrapper).values() if id(each) not in passed_on)
    return any(isinstance(each, torch.Tensor | list | dict) for each in own)


def weights_of(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def state_of(optimizer: Any) -> MutableMapping[Any, Any]:
    """`optimizer.state`. If it has none, or builds it on each access, its attributes hold all of its state."""
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, MutableMapping) and state is optimizer.state else {}


def _has_only_tensors(state: Mapping[Any, Any]) -> bool:
    """Whether each weight's state is a flat dict of ordinary tensors, which needs no description."""
    if not set(map(type, state.values())) <= {dict}:
        return False
    return set(map(type, chain.from_iterable(map(dict.values, state.values())))) <= {torch.Tensor, type(None)}


def parameter_names(*recorded_groups: Mapping[str, Any]) -> list[str]:
    return [name for group in recorded_groups for name in group["params"].split("\0") if name]


class LiveOptimizer:
    """The optimizer at position `number` of a run's list. `weights` has the run's weights by name."""

    def __init__(
        self,
        optimizer: Any,
        number: int,
        weights: Mapping[str, torch.Tensor],
        containers: tuple[list[dict[str, Any]], MutableMapping[Any, Any]] | None = None,
    ) -> None:
        """`containers` are the parameter groups and the state, for an optimizer that gets them only from `load`."""
        self.optimizer, self.number, self.weights = optimizer, number, weights
        self._containers = containers
        self._names = {id(each): name for name, each in weights.items()}
        self.left_out: list[str] = []
        """The types of the values in the weights' state that `entries` could not describe."""

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self._containers[0] if self._containers else self.optimizer.param_groups

    @property
    def state(self) -> MutableMapping[Any, Any]:
        return self._containers[1] if self._containers else state_of(self.optimizer)

    @lazy
    def own_weights(self) -> dict[str, torch.Tensor]:
        own = set(map(id, weights_of(self.optimizer)))
        return {name: each for name, each in self.weights.items() if id(each) in own}

    def stored_groups(self) -> list[dict[str, Any]]:
        """`param_groups` as a step's settings hold them, in which "params" is the weights' names joined by NUL."""
        return [_storable(group | {"params": self._joined_names(group)}) for group in self.groups]

    def _joined_names(self, group: Mapping[str, Any]) -> str:
        return "\0".join(map(self._names.__getitem__, map(id, group["params"])))

    def _objects(self) -> TorchObjects:
        shared = {"optimizer": self.optimizer, "groups": self.groups, "state": self.state}
        shared |= {f"group:{number}": group for number, group in enumerate(self.groups)}
        return TorchObjects(self.optimizer, shared | {f"weight:{name}": each for name, each in self.weights.items()})

    def entries(self, with_groups: bool, ignored: str | None = None) -> dict[str, Any]:
        """`with_groups` asks for "#settings" even from `torch.optim`. `ignored` names an attribute of the weights.

        An entry may be the live dict of a weight's state.
        """
        objects, state, entries, is_foreign = cache(self._objects), self.state, {}, not is_built_in(self.optimizer)
        self.left_out = []
        if not is_foreign and _has_only_tensors(state):
            by_id = dict(zip(map(id, state), state.values(), strict=True))  # hashing a tensor is slow
            entries = {name: own for key, name in self._names.items() if (own := by_id.get(key))}
        else:
            for name, weight in self.weights.items():
                if (own := state.get(weight)) is not None and (not isinstance(own, dict) or own):
                    entries[name] = objects().describe(shards.local_state(own, weight, name))
            self.left_out = list(objects().left_out)
        if with_groups or is_foreign:
            groups = [objects().describe(group | {"params": self._joined_names(group)}) for group in self.groups]
            entries[SETTINGS_ENTRY] = {"groups": groups}
        if is_foreign:
            attributes = self._described_attributes(objects(), ignored)
            large = {name: each for name, each in attributes.items() if _is_large(name, each)}
            entries[SETTINGS_ENTRY]["attributes"] = {name: attributes[name] for name in attributes if name not in large}
            entries |= {ATTRIBUTES_ENTRY: large} if large else {}
            self.left_out += [each for each in objects().left_out if each in ("list", "deque", "set")]
        return {entry_name(self.number, name): each for name, each in entries.items()} if self.number else entries

    def _described_attributes(self, objects: TorchObjects, ignored: str | None) -> dict[str, Any]:
        objects.longest_list = 1000  # a log that grows at each step would be stored at each step
        attributes = objects.attributes_of(self.optimizer)
        if other_state := {key: each for key, each in self.state.items() if id(key) not in self._names}:
            attributes[_OTHER_STATE] = other_state
        weights = [weight for group in self.groups for weight in group["params"]]
        on_weights = {self._names[id(each)]: _public_attributes(each, ignored) for each in weights}
        if on_weights := {name: each for name, each in on_weights.items() if each}:
            attributes[_WEIGHT_ATTRIBUTES] = on_weights
        return {name: objects.describe(each, (id(self.optimizer),)) for name, each in attributes.items()}

    def rebuilt_states(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        """Each weight's state, on the host. Raises InvalidInputError if that needs a class that is not imported."""
        objects, stored = self._objects(), {name: entry_name(self.number, name) for name in self.weights}
        return {name: objects.rebuild(entries[entry]) for name, entry in stored.items() if entry in entries}

    def load(
        self,
        entries: Mapping[str, Any],
        groups: Sequence[Mapping[str, Any]] | None,
        recorded: Mapping[str, Any],
        sharded_keys: Collection[str] = (),
        drops_attributes: bool = True,
    ) -> None:
        """This avoids `load_state_dict`, which would cast the state to each weight's dtype.

        `groups` are stored groups that override those of the entries. `recorded` is this optimizer's part of the
        environment. `drops_attributes` removes the attributes that the optimizer did not have yet at that step.
        """
        settings = entries.get(entry_name(self.number, SETTINGS_ENTRY), {})
        groups = _merged_groups(settings.get("groups"), groups)
        if len(self.groups) != len(groups):
            del self.groups[len(groups) :]
            self.groups.extend(dict(getattr(self.optimizer, "defaults", {})) for _ in groups[len(self.groups) :])
        objects = self._objects()
        self.state.clear()
        for number, (group, stored) in enumerate(zip(self.groups, groups, strict=True)):
            names = [name for name in parameter_names(stored) if name in self.weights]
            placement, params = GroupPlacement.recorded(recorded, number, stored), group.setdefault("params", [])
            params[:] = [self.weights[name] for name in names]
            rebuilt = {key: objects.rebuild(each, _template(each, group, key)) for key, each in stored.items()}
            if "attributes" in settings:
                group.clear()
            group.update(
                placement.settings({key: each for key, each in rebuilt.items() if each is not MISSING}, params)
            )
            for name in names:
                if (entry := entry_name(self.number, name)) in entries:
                    self._load_state(self.weights[name], entries[entry], objects, placement, sharded_keys)
        if "attributes" in settings:
            large = entries.get(entry_name(self.number, ATTRIBUTES_ENTRY), {})
            self._load_attributes(settings["attributes"] | large, objects, drops_attributes)
        self._containers = None

    def _load_state(
        self, weight: torch.Tensor, described: Any, objects: TorchObjects, at: GroupPlacement, sharded: Collection[str]
    ) -> None:
        state = self.state[weight] = objects.rebuild(at.state(described, shards.local(weight)))
        for key in sharded:
            if key in state:
                state[key] = shards.distribute_like(state[key], weight)

    def _load_attributes(self, described: dict[str, Any], objects: TorchObjects, drops_attributes: bool) -> None:
        objects.device = next((shards.local(each).device for group in self.groups for each in group["params"]), None)
        self.state.update(objects.rebuild(described.pop(_OTHER_STATE, {})))
        for name, attributes in described.pop(_WEIGHT_ATTRIBUTES, {}).items():
            if name in self.weights:
                objects.load_attributes(self.weights[name], attributes)
        for name, each in objects.attributes_of(self.optimizer).items():
            if (
                name not in described
                and not callable(each)
                and (drops_attributes or hasattr(type(self.optimizer), name))
            ):
                delattr(self.optimizer, name)
        objects.load_attributes(self.optimizer, described)


def _is_large(name: str, described: Any) -> bool:
    return name == _WEIGHT_ATTRIBUTES or bytes_in(described) > _SMALL_BYTES


def _public_attributes(weight: torch.Tensor, ignored: str | None) -> dict[str, Any]:
    """What a script has set on a weight for its optimizer, such as `weight.lr_scale`."""
    if has_own_dispatch(weight):  # its attributes are its data
        return {}
    attributes = {name: each for name, each in vars(weight).items() if name != ignored}
    return {name: each for name, each in attributes.items() if not name.startswith("_") or type(each) in (int, float)}


def _template(described: Any, group: Mapping[str, Any], key: str) -> Any:
    """Use the live value as a template only for a described object. A plain tensor goes to its recorded device."""
    return group.get(key, MISSING) if _has_tags(described) else MISSING


def _merged_groups(described: list[Any] | None, stored: Sequence[Mapping[str, Any]] | None) -> list[Mapping[str, Any]]:
    """Prefer the step's recorded settings, except for values such as dtypes, which only "#settings" can hold."""
    if stored is None or described is None or len(described) != len(stored):
        return list(stored or described or ())
    return [
        own | {key: each for key, each in given.items() if not _has_tags(own.get(key))}
        for own, given in zip(described, stored, strict=True)
    ]


def _has_tags(described: Any) -> bool:
    if isinstance(described, dict):
        return bool(kind_of(described)) or any(map(_has_tags, described.values()))
    return isinstance(described, list | tuple) and any(map(_has_tags, described))


def plain_defaults(optimizer: Any) -> dict[str, Any]:
    """`optimizer.defaults` with numbers for tensors. A replay uses them only as arguments of the constructor."""
    return {key: _to_python(each, torch.Tensor) for key, each in _storable(getattr(optimizer, "defaults", {})).items()}


def _storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the values that cannot be stored, such as functions. An optimizer that needs them has its own."""
    kept = {}
    for key, value in settings.items():
        value = _to_python(value, np.generic)  # a NumPy scalar would be read back as a tensor, which rounds differently
        try:
            if not isinstance(value, float | int | str | None):
                flatten(value)
        except GradStoreError:
            continue
        kept[key] = value
    return kept


def has_narrow_numpy_setting(optimizer: Any) -> bool:
    values = (each for group in optimizer.param_groups for key, each in group.items() if key != "params")
    scalars = (each for value in values for each in (value if type(value) in (tuple, list) else [value]))
    return any(isinstance(each, np.float32 | np.float16) for each in scalars)


def _to_python(value: Any, kind: Any) -> Any:
    """Replace each instance of `kind` in `value` by a Python number or list."""
    if type(value) in (tuple, list):
        return type(value)(_to_python(each, kind) for each in value)
    if not isinstance(value, kind):
        return value
    return value.item() if math.prod(value.shape) == 1 else value.tolist()
