"""A PyTorch training loop as the collectors see it, and the base class of collectors that need their own hooks."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from gradstore.errors import InvalidInputError
from gradstore.recording import extras
from gradstore.recording.loop import Loop, Part, UpdateInputs
from gradstore.recording.options import Options
from gradstore.recording.run import Rules, State
from gradstore.recording.step import Collector
from gradstore.recording.surroundings import Surroundings
from gradstore.runs.attachments import entry_name, numbered
from gradstore.runs.ranks import Rank
from gradstore.torch import checking, compat, shards, switches
from gradstore.torch.device import generators, placement
from gradstore.torch.live import GradientSource, LiveModel, raw_gradients
from gradstore.torch.objects import TorchObjects, is_plain
from gradstore.torch.optimizers import class_name, has_narrow_numpy_setting, is_built_in, plain_defaults, weights_of
from gradstore.torch.rules import GRADIENT_ATTRIBUTE, TorchRules
from gradstore.torch.watching import TensorWatch


class TorchLoop(Loop):
    rules: TorchRules
    new_watch = TensorWatch

    def __init__(
        self, model: nn.Module, optimizers: list[Any], options: Options, rank: Rank | None, gradients: GradientSource
    ) -> None:
        self.optimizers, self.live = optimizers, LiveModel(model, optimizers)
        if any(each.is_meta and each.requires_grad for optimizer in optimizers for each in weights_of(optimizer)):
            raise InvalidInputError("the model is on the meta device; start recording once its weights have values")
        self._gradient_source = gradients
        self._gradient_attribute = gradients if isinstance(gradients, str) else None
        rules = TorchRules(optimizers, self.live.devices())
        rules.devices = self.live.trained_devices
        super().__init__({"weights": self.live.weights}, rules, options, rank)
        self._defaults: dict[int, tuple[list[Any], dict[str, Any]]] = {}
        self._trained: dict[str, None] = {}
        self._training: tuple[LiveModel, str, list[int]] | None = None
        self._checks = 0
        self.autocast: dict[int, dict[str, str]] = {}
        """For each optimizer, the `autocast` within which it made its last update."""

    def refresh(self) -> None:
        """Pick up parameters that have been added, replaced or moved since the last update."""
        if not self.live.is_current(self.optimizers):
            self.live = LiveModel(self.live.model, self.optimizers, self.live.sharded)
            self.live.watch_structure()
            self.rules.devices = self.live.trained_devices

    def optimizer_state(self) -> dict[str, Any]:
        return self.live.optimizer_state(self._gradient_attribute)

    def state(self, optimizer_state: dict[str, Any] | None = None) -> State:
        """The state of the tensors that the last `refresh` found."""
        state = self.live.model_state()
        state["optimizer"] = self.optimizer_state() if optimizer_state is None else optimizer_state
        for what, types in self.live.left_out.items():
            self.warn_of_left_out(what, types)
        return state

    def gradients(self, numbers: Sequence[int]) -> dict[str, Any]:
        found = self.live.gradients(numbers, self._gradient_source)
        if callable(self._gradient_source) and not self._gradient_attribute and found:
            # If the function only reads an attribute, a replay must set that attribute for the optimizer.
            weight = self.live.weights[name := next(iter(found))]
            gradient = raw_gradients({name: weight}, self._gradient_source)[name]
            self._gradient_attribute = next((key for key, each in vars(weight).items() if each is gradient), None)
        return found

    def read_state(self) -> State:
        self.refresh()
        return self.state()

    def read_settings(self) -> Any:
        self.refresh()
        return {numbered("groups", each.number): each.stored_groups() for each in self.live.optimizers}

    def read_random_state(self) -> dict[str, Any]:
        return extras.random_state() | generators.read(set(self.live.devices().values()))

    def read_environment(self) -> dict[str, Any]:
        is_on_device = any(device != "cpu" for device, _ in self.live.layouts.values())
        first, *more = (self._describe_optimizer(number, is_on_device) for number in range(len(self.optimizers)))
        trained, on_cpu = self._read_trained()
        optional = {
            "more optimizers": more,
            "shards": bool(self.live.sharded),
            "flushes denormals": on_cpu and switches.read_flushing(max(on_cpu) > compat.SERIAL_ELEMENTS),
            GRADIENT_ATTRIBUTE: self._gradient_attribute,
        }
        return first | {
            "threads": torch.get_num_threads(),
            "layouts": self.live.layouts,
            "aliases": self.live.aliases,
            "trained": trained,
            "switches": switches.read(),
            **{key: value for key, value in optional.items() if value},
        }

    def _read_trained(self) -> tuple[str, list[int]]:
        """The joined names of the weights that have been trained so far, and the sizes of those on the CPU."""
        if not self._training or self._training[0] is not self.live:
            live = self.live
            trained = [
                live.names[id(each)] for own in self.optimizers for each in weights_of(own) if each.requires_grad
            ]
            self._trained |= dict.fromkeys(trained)  # it only grows, so that freezing in turns does not change it
            weights = (live.weights[name] for name in self._trained if name in live.weights)
            on_cpu = [own.numel() for each in weights if not is_lazy(each) and (own := shards.local(each)).is_cpu]
            self._training = live, "\0".join(self._trained), on_cpu
        return self._training[1:]

    def _describe_optimizer(self, number: int, is_on_device: bool) -> dict[str, Any]:
        live = self.live.optimizers[number]
        if not self.is_partial and has_narrow_numpy_setting(live.optimizer):
            self.warn(
                "a setting of the optimizer is a NumPy float32 or float16, which a replay treats as a Python float and "
                "may round differently; convert it with float(), or the run may restore only at its snapshots"
            )
        # The defaults are cached until one is replaced, because reading a rate from a GPU tensor waits for the GPU.
        raw = list(getattr(live.optimizer, "defaults", {}).values())
        if number not in self._defaults or list(map(id, raw)) != list(map(id, self._defaults[number][0])):
            self._defaults[number] = raw, plain_defaults(live.optimizer)
        description: dict[str, Any] = {"optimizer": class_name(live.optimizer), "defaults": self._defaults[number][1]}
        if len(self.optimizers) > 1:
            description["params"] = "\0".join(map(self.live.names.__getitem__, map(id, weights_of(live.optimizer))))
        if autocast := self.autocast.get(number):
            description["autocast"] = autocast
        if is_on_device:
            description["placements"] = placement.GroupPlacement.of_groups(live.groups, live.state)
        return description

    def runs_user_code(self, settings: Any) -> bool:
        optimizer = self.optimizers[settings.get("optimizer", 0)]
        is_known = is_built_in(optimizer) and (
            self.live.has_only_plain_tensors or all(is_plain(shards.local(each)) for each in weights_of(optimizer))
        )
        return bool(settings["called"]) and not is_known

    def updated_entries(self, inputs: UpdateInputs) -> set[str] | None:
        optimizer = self.optimizers[number := inputs.settings.get("optimizer", 0)]
        if self._gradient_source or not is_built_in(optimizer) or isinstance(optimizer, torch.optim.LBFGS):
            return None
        return {entry_name(number, name) for name in inputs.gradients}

    @contextmanager
    def calling_before_use(self, extra: object, callback: Callable[[], None]) -> Iterator[None]:
        """A teacher's BatchNorm statistics advance in its next forward pass."""
        with ExitStack() as hooks:
            for module in extra.modules() if isinstance(extra, nn.Module) else ():
                if next(module.buffers(recurse=False), None) is not None:
                    hooks.enter_context(module.register_forward_pre_hook(_BeforeTraining(callback)))
            yield

    def arrangement(self, settings: Any) -> Hashable:
        if not settings["called"] or self.is_known_inexact:
            return None
        groups = settings["groups"]
        flags = tuple(each for group in groups for each in group.values() if isinstance(each, str | bool | None))
        return id(self.optimizers[settings.get("optimizer", 0)]), self.rules.is_compiled, flags

    def part_to_check(self, inputs: UpdateInputs, sample_bytes: int | None) -> Part | None:
        self._checks += 1
        part = checking.part_to_check(inputs, sample_bytes, self.options.check_bytes, self._checks)
        has_user_code = not all(map(is_built_in, self.optimizers)) or self.runs_user_code(inputs.settings)
        return checking.watching_the_rest(part, inputs) if part and has_user_code else part

    def surroundings(self) -> Surroundings:
        objects, code = TorchObjects(), []
        for optimizer in self.optimizers:
            objects.packages |= TorchObjects(optimizer).packages
            values = [*objects.attributes_of(optimizer).values()]
            values += [each for group in optimizer.param_groups for each in group.values()]
            code += [*type(optimizer).__mro__, *values, *(kind for each in values for kind in type(each).__mro__)]
        return Surroundings(code, objects)

    @contextmanager
    def trial_rules(self) -> Iterator[Rules]:
        with checking.shielded([each for each in self.optimizers if not is_built_in(each)]):
            yield TorchRules(self.optimizers, self.live.devices())

    def likely_cause(self, settings: Any) -> str:
        optimizer = self.optimizers[settings.get("optimizer", 0)]
        if self.rules.is_compiled:
            return "The step runs under torch.compile, which rounds differently from a replay; call it uncompiled"
        if self.live.sharded:
            return f"{type(optimizer).__name__} probably updates a shard from the other ranks' shards too"
        if is_built_in(optimizer):
            return (
                "The optimizer has a nondeterministic kernel, or the weights are a subclass that computes differently"
            )
        return (
            f"{type(optimizer).__name__} probably depends on something that gradstore cannot record, such as a global "
            "variable, an iterator or tensors that share memory; or it moves the weights before it calls its closure"
        )


class _BeforeTraining:
    """A forward pre-hook that leaves no trace of gradstore in a checkpoint or copy of its module."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __call__(self, module: nn.Module, _arguments: object) -> None:
        if module.training and not torch.compiler.is_compiling():
            self._callback()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ({}, "get")  # as a hook, `{}.get(module, arguments)` returns the arguments unchanged


class TorchCollector(Collector):
    """A collector that can also observe the forward and backward pass. It adds its hooks' handles to `hooks`."""

    loop: TorchLoop

    def hook_model(self, hooks: ExitStack) -> None:
        """Called once, when recording begins."""

    def enter_update(self) -> None:
        """Called before any collector sees an update, whether or not that is recorded."""

    def leave_update(self) -> None:
        """Called after all collectors have seen an update."""

    def hook_weight(self, name: str, weight: torch.Tensor, hooks: ExitStack) -> None:
        """Called once for each trainable weight, including those that are added or unfrozen later."""
