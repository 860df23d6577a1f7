"""Turn a trace into a program and its constants, each as compressed JSON. docs/format.md specifies both."""

import json
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import zstandard

from gradstore.errors import InvalidInputError
from gradstore.torch.tape.inputs import Inputs
from gradstore.torch.tape.trace import Call, Input, Slot, Trace, Use, calls_leading_to
from gradstore.torch.tape.views import View, view_of
from gradstore.values.dtypes import Array

_NAMED = {torch.dtype: "dtype", torch.device: "device", torch.layout: "layout", torch.memory_format: "memory_format"}


class _Size(NamedTuple):
    device: torch.device
    nbytes: int
    alignment: int


class TapeWriter:
    """The result is in `program`, `constants`, `inputs` and `gradients`."""

    def __init__(
        self,
        trace: Trace,
        weights: Mapping[str, torch.Tensor],
        earlier_gradients: Mapping[str, torch.Tensor],
        copies: Inputs,
        is_shared: Callable[[Input], bool],
    ) -> None:
        """A replay will have `weights` and `earlier_gradients` by name. Any other held storage becomes an input."""
        self._copies, self._is_shared = copies, is_shared
        self._weights, self._earlier = _by_storage(weights), _by_storage(earlier_gradients)
        self._constants: dict[Hashable, tuple[int, Any]] = {}
        self._slots: dict[Slot, int] = {}
        self._slot_rows: list[Any] = []
        self._keys: dict[Input, str] = {}
        self._states: dict[bytes, list[Any]] = {}
        self.inputs: dict[str, Input] = {}
        """Those that are stored with this step, by their key."""
        self.shared: dict[str, Input] = {}
        """Those that other steps are likely to have too."""
        self.gradients: dict[str, torch.Tensor] = {}
        """The earlier gradients that the tape starts from, as they were when the trace began."""
        self.is_suspect = False
        """Whether NumPy may have changed an input between its use and its copy."""
        self._batch_calls = {call.number for call in calls_leading_to(each.writer for each in trace.batch)}
        self._numbers = [call.number for call in trace.calls]
        calls = [self._call(position, call) for position, call in enumerate(trace.calls)]
        outputs = {name: self._use(each) for name, each in trace.outputs.items()}
        batch = [[each.name, *self._use(each.use), self._constant(each.digest)] for each in trace.batch]
        stretches = groupby(call.place for call in trace.calls)
        places = [[len(list(own)), trace.module_names.get(module), phase] for (module, phase), own in stretches]
        fields = {"slots": self._slot_rows, "calls": calls, "outputs": outputs, "batch": batch, "places": places}
        self.program = _packed({"version": 1} | fields)
        self.constants = _packed([value for _, value in self._constants.values()])

    def _call(self, position: int, call: Call) -> list[Any]:
        args = [self._argument(each) for each in call.args]
        kwargs = {key: self._argument(each) for key, each in call.kwargs.items()}
        results = [each and self._use(each) for each in call.results]
        return [call.operator.name, call.is_grad_enabled, args, kwargs, results, self._random(position, call)]

    def _random(self, position: int, call: Call) -> list[Any] | None:
        """A generator's state is stored only if no earlier call of the tape began or ended with it."""
        if not call.random:
            return None
        device, before, after = call.random
        source = self._states.get(key := before.numpy().tobytes())
        if source and source[0] == "after" and call.number in self._batch_calls:  # the batch is read without the model
            source = source if self._numbers[source[1]] in self._batch_calls else None
        if not source:
            source = self._states[key] = ["input", self._constant(self._key(self._copies.copy_of(before)))]
        self._states[after.numpy().tobytes()] = ["after", position]
        return [self._constant(device), *source]

    def _argument(self, value: Any) -> Any:
        if type(value) is Use:
            return ["tensor", *self._use(value)]
        if type(value) is list and value and type(value[0]) is not int and any(type(each) is Use for each in value):
            return ["list", *map(self._argument, value)]
        return self._constant(None if isinstance(value, torch.Generator) else value)

    def _use(self, use: Use) -> list[int]:
        if use.slot not in self._slots:
            self._slots[use.slot] = len(self._slots)
            self._slot_rows.append(self._slot(use.slot))
        return [self._slots[use.slot], self._constant(use.view)]

    def _slot(self, slot: Slot) -> list[Any]:
        kind, copy, named = slot.kind, slot.input, {}
        if slot.held:
            storage, whole = slot.held
            named = (self._weights if kind == "weight" else self._earlier).get(slot.origin, {})
            if kind == "weight" and id(storage) != slot.origin:  # overwritten since it was read
                named = {}
            if not _cover(named.values(), slot.nbytes):
                kind, copy = "input", self._copies.copy_of(whole.on(storage))
                self.is_suspect |= not storage.resizable() and copy.digest != slot.digest
            elif kind == "gradient":
                self.gradients |= {name: view.on(storage) for name, view in named.items()}
        if copy:
            named = {self._key(copy, is_weight=slot.kind == "weight"): copy.view}
        contents = [[self._constant(name), self._constant(view)] for name, view in named.items()]
        return [kind, self._constant(_Size(slot.device, slot.nbytes, slot.alignment)), contents]

    def _key(self, copy: Input, is_weight: bool = False) -> str:
        """A step's own inputs are numbered, so that all steps have the same schema."""
        if copy not in self._keys:
            is_shared = is_weight or self._is_shared(copy)
            self._keys[copy] = key = copy.digest.hex() if is_shared else str(len(self.inputs))
            (self.shared if is_shared else self.inputs)[key] = copy
        return self._keys[copy]

    def _constant(self, value: Any) -> int:
        key = value if type(value) in (View, _Size) else repr(value)  # as keys, 1, 1.0 and True would be equal
        if not (found := self._constants.get(key)):
            found = self._constants[key] = len(self._constants), _to_json(value)
        return found[0]


def _by_storage(tensors: Mapping[str, torch.Tensor]) -> dict[int, dict[str, View]]:
    found: dict[int, dict[str, View]] = {}
    for name, tensor in tensors.items():
        found.setdefault(id(tensor.untyped_storage()), {})[name] = view_of(tensor)
    return found


def _cover(views: Iterable[View], nbytes: int) -> bool:
    """Whether the views have every byte of a storage. If not, the tape may read bytes that a replay lacks."""
    end = 0
    for start, stop in sorted((v.offset * v.dtype.itemsize, v.end) for v in views if v.span == math.prod(v.shape)):
        end = max(end, stop) if start <= end else end
    return end == nbytes


def _to_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [each if type(each) is int else _to_json(each) for each in value]
    if type(value) in _NAMED:
        return {_NAMED[type(value)]: str(value).removeprefix("torch.")}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if not isinstance(value, int | float | str | None):
        raise InvalidInputError(f"an operator's argument is a {type(value).__name__}")
    return value


def _packed(value: Any) -> Array:
    return np.frombuffer(zstandard.compress(json.dumps(value, separators=(",", ":")).encode()), np.uint8)
