"""Replay an update by running the real optimizer on bare tensors, without the model."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, TypeVar

import torch

from gradstore.errors import InvalidInputError, LimitError, NoPayloadError, parsing
from gradstore.recording.objects import kind_of
from gradstore.recording.run import Call, Rules, State, StoredTape
from gradstore.runs.attachments import entry_name
from gradstore.torch import compat, stepping, switches
from gradstore.torch.device import generators, measuring, placement
from gradstore.torch.device.placement import Layout
from gradstore.torch.objects import TorchObjects, has_own_dispatch, is_plain
from gradstore.torch.optimizers import (
    ATTRIBUTES_ENTRY,
    BUILT_IN,
    SETTINGS_ENTRY,
    LiveOptimizer,
    parameter_names,
)
from gradstore.torch.ranks import is_distributed
from gradstore.torch.tape import interpreter
from gradstore.torch.tape.parsing import Program, parse
from gradstore.torch.twins import OptimizerLike, build_twin, given_for, recorded_optimizers

T = TypeVar("T")

GRADIENT_ATTRIBUTE = "gradient attribute"
"""A key of the environment: the attribute of a weight, other than `grad`, in which the loop keeps its gradient."""

_NOT_ELEMENTWISE = ("Adafactor", "LBFGS", "Muon")
_DETERMINISTIC = "torch.use_deterministic_algorithms(True)"


def check_is_torch(environment: Mapping[str, Any]) -> None:
    if environment["framework"] != "torch":
        raise InvalidInputError(f"this run was recorded with {environment['framework']}, not with PyTorch")


def parsed(tape: StoredTape) -> Program:
    with parsing("the tape"):
        return parse(tape.program.numpy().tobytes(), tape.constants.numpy().tobytes())


class TorchRules(Rules):
    framework = "torch"
    measure = staticmethod(measuring.measure)
    objects = TorchObjects

    def __init__(self, optimizer: OptimizerLike, live_devices: Mapping[str, torch.device] | None = None) -> None:
        """`live_devices` has the device of each weight in the caller's model. A replay prefers those devices."""
        self._given, self._live_devices = optimizer, live_devices or {}
        self.devices: set[torch.device] = set()
        """The devices of the weights in each optimizer's last update, or in a recomputed backward pass."""
        self._devices_by_optimizer: dict[int, set[torch.device]] = {}
        self.is_compiled = False
        """Whether the recorded step runs under `torch.compile`, which rounds differently. A replay is always eager."""
        self._had_sparse_gradients = False
        self._twins: dict[int, tuple[object, LiveOptimizer]] = {}
        self._subclasses = TorchObjects()

    def machine(self) -> dict[str, Any]:
        return {
            "torch": str(torch.__version__),
            "instruction set": torch.backends.cpu.get_cpu_capability(),
            "processor": torch.cpu.get_capabilities()["cpu_name"] if hasattr(torch.cpu, "get_capabilities") else None,
            "GPU": placement.device_names(self.devices),
            "the step": "compiled" if self.is_compiled else "eager",
        }

    def replay(self, environment: Mapping[str, Any], state: State, call: Call) -> State:
        check_is_torch(environment)
        return self.reproduce(environment, partial(self._step, environment, state, call))

    def run_tape(self, environment: Mapping[str, Any], tape: StoredTape, weights: Any, earlier: Any) -> dict[str, Any]:
        program = parsed(tape)
        self.devices = {slot.device for slot in program.slots if slot.kind == "weight"} or self.devices
        self.devices = self.devices or {slot.device for slot in program.slots}  # a snapshot's tape has only inputs
        sources = {"weight": weights, "input": tape.inputs, "gradient": earlier}
        return self.reproduce(environment, partial(interpreter.run, program, sources))

    def reproduce(self, environment: Mapping[str, Any], work: Callable[[], T]) -> T:
        """The thread count affects how sums and 16-bit updates round."""
        with ExitStack() as undo:
            before = torch.get_num_threads()
            if (threads := min(max(environment.get("threads", before), 1), 1024)) != before:
                undo.callback(torch.set_num_threads, before)
                torch.set_num_threads(threads)
            undo.enter_context(switches.set_to(environment.get("switches", {})))
            try:
                return switches.with_flushing(environment.get("flushes denormals", []), work)
            except torch.OutOfMemoryError as error:
                self._twins.clear()
                raise LimitError(
                    "the GPU ran out of memory: a replay needs room there for its own weights, gradients and optimizer "
                    "state. Restore before you move the model to the GPU, or restore a snapshot, which needs no replay"
                ) from error

    def is_setting(self, entry: str) -> bool:
        return entry.endswith(SETTINGS_ENTRY)

    def read_random_state(self) -> dict[str, Any]:
        return super().read_random_state() | generators.read(self.devices)

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        super().set_random_state(state)
        generators.load(state, {})

    def nondeterminism(self, environment: Mapping[str, Any], in_backward: bool) -> list[str]:
        if not environment["machine"].get("GPU") or environment.get("switches", {}).get(switches.DETERMINISTIC) == 2:
            return []
        what = "a backward pass" if in_backward else "an update from sparse gradients"
        cause = f"on a GPU {what} is reproducible only under {_DETERMINISTIC}, and the run was recorded without that"
        return [cause] if in_backward or self._had_sparse_gradients else []

    def finish_replay(self, state: State) -> State:
        self._twins.clear()
        return placement.on_host(state) if self.devices - {placement.CPU} else state

    def _step(self, environment: Mapping[str, Any], state: State, call: Call) -> State:
        settings = call.settings
        if not settings["called"]:
            return state
        number = settings.get("optimizer", 0)
        recorded = recorded_optimizers(environment)[number]
        if environment.get("shards") and (kind := recorded["optimizer"].rpartition(".")[2]) in _NOT_ELEMENTWISE:
            raise NoPayloadError(f"{kind} updates a shard from the other ranks' shards too")
        names = [name for name in parameter_names(*settings["groups"]) if name in state["weights"]]
        weights = self._placed_weights(state["weights"], names, environment["layouts"])
        self._devices_by_optimizer[number] = {each.device for each in weights.values()}
        self.devices = set().union(*self._devices_by_optimizer.values())
        twin = self._loaded_twin(environment, number, weights, state["optimizer"], settings["groups"])
        for key in ("grad_scale", "found_inf"):
            if (value := settings.get(key)) is not None:
                setattr(twin.optimizer, key, value.to(weights[names[0]].device))
            elif hasattr(twin.optimizer, key):
                delattr(twin.optimizer, key)

        attribute = environment.get(GRADIENT_ATTRIBUTE)
        set_gradients = partial(self._set_gradients, weights, attribute)
        with_gradient = parameter_names(settings["gradients"]) if "gradients" in settings else call.gradients
        set_gradients({name: call.gradients[name] for name in with_gradient if name in weights})
        with ExitStack() as entered:
            entered.enter_context(stepping.replaying())
            entered.enter_context(self.drawing_from(call.random))
            kinds = {each.type for each in self.devices}
            entered.enter_context(switches.autocast_as(recorded.get("autocast", {}), kinds))
            if recorded["optimizer"] not in BUILT_IN:  # the user has seen its warnings while it trained
                entered.enter_context(warnings.catch_warnings(action="ignore"))
            if is_distributed() and recorded["optimizer"] not in BUILT_IN:
                entered.enter_context(compat.refusing_collectives(_collective_error))
            try:
                _call_step(twin.optimizer, settings, set_gradients)
            except AttributeError as error:
                if not isinstance(given_for(self._given, environment, number), type):
                    raise
                raise InvalidInputError(
                    f"{recorded['optimizer']} holds something that a store cannot, such as a function or the model "
                    f"({error}); pass an instance as optimizer=, and not the class"
                ) from error
        set_gradients({})

        entries = twin.entries(with_groups=False, ignored=attribute)
        own = {entry_name(number, name) for name in (*names, ATTRIBUTES_ENTRY)}
        if entry_name(number, SETTINGS_ENTRY) not in state["optimizer"]:  # format 1 keeps no attributes
            entries = {name: each for name, each in entries.items() if name in own and ATTRIBUTES_ENTRY not in name}
        others = {name: each for name, each in state["optimizer"].items() if name not in own}
        state["weights"] |= {name: self._subclasses.describe(each) for name, each in weights.items()}
        return state | {"optimizer": others | entries}

    def _placed_weights(
        self, stored: Mapping[str, Any], names: list[str], layouts: Mapping[str, Layout]
    ) -> dict[str, torch.Tensor]:
        """The trained weights, with the kind of device and the memory layout that they had in the recorded update."""
        choose_device, weights = cache(placement.replay_device), {}
        for name in names:
            recorded, order = layouts.get(name, placement.PLAIN)
            device = choose_device(recorded, self._live_devices.get(name))
            if kind_of(weight := stored[name]) == "unknown":
                continue
            if kind_of(weight):
                weights[name] = self._subclasses.rebuild(placement.moved(weight, device))
            else:
                weights[name] = placement.with_layout(weight, device, order)
        return weights

    def _loaded_twin(
        self,
        environment: Mapping[str, Any],
        number: int,
        weights: dict[str, torch.Tensor],
        entries: Mapping[str, Any],
        groups: list[Any],
    ) -> LiveOptimizer:
        """An optimizer with the recorded groups and the state's tensors. It is reused for the same weights."""
        recorded = recorded_optimizers(environment)[number]
        key = recorded["optimizer"], [group["params"] for group in groups], list(map(id, weights.values()))
        if number not in self._twins or self._twins[number][0] != key:
            self._twins.pop(number, None)  # free the old optimizer first, or the GPU would hold the weights of both
            given = given_for(self._given, environment, number)
            has_attributes = "attributes" in entries.get(entry_name(number, SETTINGS_ENTRY), ())
            self._twins[number] = key, build_twin(given, recorded, number, weights, groups, has_attributes)
        twin = self._twins[number][1]
        twin.load(entries, groups, recorded)
        return twin

    def _set_gradients(self, weights: dict[str, torch.Tensor], attribute: str | None, given: Mapping[str, Any]) -> None:
        for name, weight in weights.items():
            gradient = given.get(name)
            if is_plain(gradient):
                self._had_sparse_gradients |= gradient.is_sparse
                gradient = (
                    gradient.to(weight.device) if has_own_dispatch(weight) else placement.placed(gradient, weight)
                )
            elif gradient is not None:
                gradient = self._subclasses.rebuild(placement.moved(gradient, weight.device))
            if attribute:
                setattr(weight, attribute, gradient)
            weight.grad = gradient if gradient is None or gradient.dtype == weight.dtype else gradient.to(weight.dtype)


def _call_step(optimizer: Any, settings: Mapping[str, Any], set_gradients: Callable[[Any], None]) -> None:
    """Call `step` with the recorded arguments, and with a closure that repeats the recorded losses and gradients."""
    calls, objects = list(settings.get("closure", ())), TorchObjects(optimizer)

    def closure() -> Any:
        call = calls.pop(0)
        if "gradients" in call:
            set_gradients(call["gradients"])
        return call["loss"]

    stored = settings.get("arguments", {"positional": [None] * bool(calls), "keywords": {}})
    positional, keywords = (objects.rebuild(stored[key]) for key in ("positional", "keywords"))
    if calls and "closure" in keywords:
        keywords["closure"] = closure
    elif calls:
        positional[0] = closure
    optimizer.step(*positional, **keywords)


def _collective_error(operator: str) -> Exception:
    return NoPayloadError(f"the update exchanges data with other ranks, in {operator}, which a replay cannot repeat")
