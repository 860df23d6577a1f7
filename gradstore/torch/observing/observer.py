"""Turn the calls of a model into rows: its inputs, its draws from the generators, and what each module computed."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from gradstore.errors import GradStoreError
from gradstore.runs.observations import DIGEST_BYTES, Kind, Phase
from gradstore.torch import compat, switches
from gradstore.torch.device import generators
from gradstore.torch.observing.calls import CallTracker, ModuleCall
from gradstore.torch.observing.tensors import (
    MAX_LEAVES,
    SCALARS,
    Measurement,
    Measurer,
    is_code,
    leaves_of,
    short_digest,
    tensors_of,
)
from gradstore.values import frameworks

MAX_ROWS = 200_000
LOSS_NODES = 32
"""How many autograd nodes, from the loss on, are searched for the targets of a loss function."""

_run_hook = compat.never_compiled(CallTracker.guarded)  # a compiled function may call `backward`


class Row(NamedTuple):
    order: int
    forward_pass: ModuleCall | None
    """The outermost call, for a row that is kept only if that call matters to the update."""
    kind: Kind
    module: nn.Module | None
    name: str
    producer: nn.Module | None
    measurement: Measurement


@dataclass
class Collected:
    """All that has been observed since the last update."""

    rows: deque[Row] = field(default_factory=lambda: deque(maxlen=MAX_ROWS))
    without_gradients: dict[nn.Module, list[Row]] = field(default_factory=dict)
    """For each module that the loop called under `no_grad`, the rows of its last such call."""
    switches: dict[str, Any] = field(default_factory=dict)
    compiled: set[nn.Module] = field(default_factory=set)
    detaching: dict[nn.Module, None] = field(default_factory=dict)
    without_input_graph: set[nn.Module] = field(default_factory=set)
    incomplete_reason: str = ""
    backward_passes: int = 0


class Observer(CallTracker):
    """Its owner sets the public attributes."""

    def __init__(self, keeps_inputs: bool, keeps_modules: bool, serves_tape: bool) -> None:
        super().__init__()
        self.keeps_inputs, self.keeps_modules = keeps_inputs or keeps_modules, keeps_modules
        self.follows_graph = keeps_modules or serves_tape
        self.is_wanted: Callable[[], bool] = lambda: True
        self.devices = frozenset[torch.device]()
        self.on_batch: Callable[[ModuleCall | None, str, torch.Tensor], None] | None = None
        """Gets each tensor of a batch, with the outermost call that it is an input of. A loss's target has none."""
        self.old_gradients: Callable[[], dict[str, torch.Tensor]] = dict
        self.collected = Collected()
        self._orders, self._measure = count(), Measurer()
        self._generators: tuple[int, dict[str, bytes]] | None = None
        self._switches_read = 0
        self._has_called = False  # since the last backward pass

    def take(self) -> Collected:
        """End an update's observations, and begin those of the next."""
        self.guarded(self._note_draws, bool(self.collected.backward_passes), None, "late draw")
        taken, self.collected = self.collected, Collected()
        self._generators, self._switches_read, self._has_called = None, 0, False
        self.skips_inner_calls = False
        self._measure.clear()
        if len(taken.rows) == MAX_ROWS:
            taken.incomplete_reason = f"the step has more than {MAX_ROWS:,} observations"
        return taken

    def place(self) -> tuple[nn.Module | None, Phase | None]:
        """The module and phase of the operator that is running. It has neither before a call or after `backward`."""
        node = compat.running_node()
        if call := self.running or self.maker_of(node):
            return call.module, "backward" if node else "forward"
        if hasattr(node, "variable"):  # it adds to a weight's gradient
            return None, "backward"
        return None, "loss" if node or self._has_called else None

    def on_error(self, error: Exception) -> None:
        self.collected.incomplete_reason = f"observing the step failed ({error!r:.200})"

    def on_compiled_call(self) -> None:
        if self.running and self.follows_graph:
            self.collected.compiled.add(self.running.module)
        elif not self.running and torch.is_grad_enabled():
            self.collected.incomplete_reason = "the loop calls a compiled function, and no input inside that is seen"

    def on_enter(self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if call.is_recomputation:
            return
        if not call.parent:
            self._enter_model(call, {**dict(enumerate(args)), **kwargs})
        elif self._sees_inside(call):
            self._add_tensors("argument", call, {**dict(enumerate(args)), **kwargs}, call.parent.module)
            if not any(each.requires_grad for _, each in tensors_of((args, kwargs))):
                self.collected.without_input_graph.add(call.module)
        # A trainer may enter autocast inside the model's `forward`, so the first inner call has the last word.
        if self._switches_read < 1 + bool(call.parent) and self._has_gradients(call):
            self._switches_read += 1
            self.skips_inner_calls = self._switches_read == 2 and not self.follows_graph
            autocast = switches.read_autocast({"cpu", *(each.type for each in self.devices)})
            self.collected.switches = switches.read() | {
                "autocast": ", ".join(each.removeprefix("torch.") for each in autocast.values()) or None,
                "training mode": call.outermost.module.training,
            }

    def _enter_model(self, call: ModuleCall, arguments: dict[Any, Any]) -> None:
        if not self.is_wanted():
            return
        if torch.is_grad_enabled():
            call.rows = self.collected.rows
        else:
            call.rows = self.collected.without_gradients[call.module] = []
        leaves = list(islice(leaves_of(arguments, opens_objects=True), MAX_LEAVES + 1)) if arguments else []
        computed = {name for name, each in leaves if getattr(each, "grad_fn", None) and isinstance(each, torch.Tensor)}
        for name, leaf in leaves:
            if name not in computed:
                self._add_input(call, name, leaf)
            elif self.keeps_modules or not self._has_called:  # later ones come from the calls before
                self._add("argument", call, name, None, leaf)
        if len(leaves) > MAX_LEAVES:
            self._note_incomplete(call, f"the model gets more than {MAX_LEAVES} inputs")
        self._note_draws(bool(computed), call)
        self._has_called |= torch.is_grad_enabled()

    def _add_input(self, call: ModuleCall, name: str, leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor) and self.on_batch and torch.is_grad_enabled():
            self.on_batch(call, name, leaf)
        if isinstance(leaf, (*SCALARS, list, tuple)):
            text = ascii(leaf)
            self._append("option", call, name, None, _constant(text[:40], short_digest(text.encode())))
        elif not is_code(leaf) and not self._add("input", call, name, None, leaf):
            self._note_incomplete(call, f"the model's input {name!r} is a {type(leaf).__name__} that cannot be hashed")

    def _note_incomplete(self, call: ModuleCall, reason: str) -> None:
        if self._has_gradients(call):
            self.collected.incomplete_reason = reason

    def on_exit(self, call: ModuleCall, result: Any) -> None:
        is_outermost = call.rows is not None
        if is_outermost:
            self._note_draws(True, call)
        if self.keeps_modules and not call.is_recomputation and (is_outermost or self._sees_inside(call)):
            self._add_tensors("output", call, result, call.module)
        if is_outermost or (self.keeps_modules and self.is_wanted()):
            with_graph = [(name, each) for name, each in tensors_of(result) if each.grad_fn]
            for name, tensor in with_graph:
                self._watch_output(tensor.grad_fn, tensor.output_nr, call, name)
            if self.keeps_modules and torch.is_grad_enabled() and not with_graph:
                self.collected.detaching[call.module] = None

    def _sees_inside(self, call: ModuleCall) -> bool:
        """An evaluation under `no_grad` would be slowed down for nothing."""
        return self.keeps_modules and self._has_gradients(call)

    def _has_gradients(self, call: ModuleCall) -> bool:
        return call.outermost.rows is self.collected.rows

    def _watch_output(self, node: Any, index: int, call: ModuleCall, name: str) -> None:
        """A tensor may be the output of several calls. Its gradient reaches the last of them first."""
        if (outputs := node.metadata.get(self._measure)) is None:
            outputs = node.metadata[self._measure] = []
            node.register_prehook(partial(_run_hook, self, self._on_output_gradient, outputs))
        outputs.insert(0, (index, call, name))

    def _on_output_gradient(self, outputs: list[tuple[int, ModuleCall, str]], gradients: Any) -> None:
        for index, call, name in outputs:
            call.outermost.is_reached = True
            if self.keeps_modules and gradients[index] is not None:
                self._add("output gradient", call, name, call.parent.module if call.parent else None, gradients[index])

    def on_node(self, node: Any, call: ModuleCall, leaving: list[int]) -> None:
        if not (self.keeps_modules and leaving and self.is_wanted()) or compat.is_checkpoint_node(node):
            return
        edges: list[tuple[int, Kind, str]] = []
        for index in leaving:
            if isinstance(leaf := getattr(node.next_functions[index][0], "variable", None), nn.Parameter):
                name = next((name for name, each in call.module.named_parameters() if each is leaf), "")
                edges.append((index, "weight gradient", name))
            elif call.is_recomputation or not compat.running_node():  # else it only leaves a checkpointed part
                edges.append((index, "input gradient", ""))
        node.register_hook(partial(_run_hook, self, self._on_node_gradients, call, edges))

    def _on_node_gradients(self, call: ModuleCall, edges: list[tuple[int, Kind, str]], gradients: Any, _: Any) -> None:
        for index, kind, name in edges:
            if gradients[index] is not None:
                self._add(kind, call, name, call.module, gradients[index])

    def on_backward(self, roots: list[torch.Tensor]) -> None:
        if not (self._has_called or self.collected.without_gradients):
            return
        self._note_draws(True)
        for name, target in enumerate(_targets_of(roots)):
            self._add("target", None, str(name), None, target)
            if self.on_batch:
                self.on_batch(None, "target", target)
        for name, root in enumerate(roots):
            self._add("loss", None, str(name), None, root)
        if not self.collected.backward_passes:
            for weight, gradient in self.old_gradients().items():
                self._add("old gradient", None, weight, None, gradient)
        self.collected.backward_passes += 1
        self._has_called = False

    def on_backward_end(self) -> None:
        self._note_draws(bool(self.collected.backward_passes))

    def _note_draws(self, matter: bool, call: ModuleCall | None = None, kind: Kind = "draw") -> None:
        """If the draws since the last call of this method `matter`, add a row for each generator that has advanced.

        A generator that the step never uses gets no row, so that it may differ between runs that are otherwise equal.
        """
        if not self.keeps_inputs or not (call or self._generators):
            return
        before, self._generators = self._generators, (next(self._orders), now := _generator_digests(self.devices))
        for name, state in before[1].items() if before and matter else ():
            if now.get(name, state) != state:
                half = DIGEST_BYTES // 2
                measurement = _constant("", state[:half] + now[name][:half])
                self._append(kind, call, name, None, measurement, before and before[0])

    def _add_tensors(self, kind: Kind, call: ModuleCall, value: Any, producer: nn.Module) -> None:
        for name, tensor in tensors_of(value):
            self._add(kind, call, name, producer, tensor)

    def _add(self, kind: Kind, call: ModuleCall | None, name: str, producer: nn.Module | None, value: Any) -> bool:
        """False for a value that has no data to hash, such as a tensor inside `vmap`."""
        with suppress(GradStoreError):
            if self.keeps_inputs and (isinstance(value, torch.Tensor) or frameworks.source(value)):
                self._append(kind, call, name, producer, self._measure(value, kind in ("input", "target")))
                return True
        return False

    def _append(
        self, kind: Kind, call: ModuleCall | None, name: str, producer: Any, measurement: Measurement, order: Any = None
    ) -> None:
        forward_pass = call.outermost if call and not kind.endswith("gradient") else None
        rows = forward_pass.rows if forward_pass else self.collected.rows
        order = next(self._orders) if order is None else order
        rows.append(Row(order, forward_pass, kind, call.module if call else None, name, producer, measurement))


def _constant(spec: str, digest: bytes) -> Measurement:
    return lambda: (spec, digest)


def _generator_digests(devices: frozenset[torch.device]) -> dict[str, bytes]:
    states = generators.read(devices)
    tensors = {"torch": states["torch"]} | (states.get("devices") or {"cuda": states["cuda"]})
    numpy_state = np.random.get_state(legacy=False)["state"].values()
    return {
        "python": short_digest(np.int64(hash(random.getstate()[1])).tobytes()),
        "numpy": short_digest(b"".join(each.tobytes() if np.ndim(each) else b"%d" % each for each in numpy_state)),
        **{name: short_digest(each.numpy().tobytes()) for name, each in tensors.items() if each is not None},
    }


def _targets_of(losses: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The labels that PyTorch's own loss functions were given. They often bypass the model."""
    nodes = [each.grad_fn for each in losses if each.grad_fn]
    for node in islice(nodes, LOSS_NODES):
        if (target := compat.saved_target(node)) is None:
            nodes += [each for each, _ in node.next_functions if each and each not in nodes]
        elif not target.requires_grad:
            yield target
