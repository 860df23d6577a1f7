"""Parse a stored program and its constants, and refuse whatever is malformed or too large before anything runs."""

import json
import math
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, get_args

import torch
import zstandard

from gradstore.errors import CorruptError, FormatVersionError, LimitError, natural, parsing, typed
from gradstore.runs.observations import Phase
from gradstore.runtime.memory import memory_bytes
from gradstore.torch.device.placement import replay_device
from gradstore.torch.objects import dtype_named
from gradstore.torch.tape.operators import Operator, allowed_operator, tensors_among
from gradstore.torch.tape.views import ALIGNMENT, View
from gradstore.values.forms import MAX_DIMENSIONS

MAX_CALLS = 1 << 20
MAX_JSON_BYTES = 1 << 27

_STATE_BYTES = 8192  # a bound for the state of a generator, which a run keeps after each random call
_META = torch.device("meta")
_NAMED = {"layout": torch.layout, "memory_format": torch.memory_format}


class Slot(NamedTuple):
    kind: str
    device: torch.device
    nbytes: int
    alignment: int
    contents: dict[str, View]
    """Unless the slot is computed: the named tensors that fill it."""


class Use(NamedTuple):
    slot: int
    view: View
    end: int
    """`view.end`, computed once."""


class Call(NamedTuple):
    operator: Operator
    is_grad_enabled: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Use | None]
    random: tuple[torch.device, str | int] | None
    """The generator's device, and its state: an input's key, or the position of the call that left it behind."""
    releases: list[int]
    """The slots that no later call needs."""

    def reads(self) -> list[Use]:
        return _uses_among((*self.args, *self.kwargs.values()))

    def writes(self) -> list[Use]:
        """Its new results, and then the arguments that it changes."""
        return [each for each in self.results if each] + _uses_among(self.operator.written(self.args, self.kwargs))


def _uses_among(values: Iterable[Any]) -> list[Use]:
    return [use for each in values for use in (each if type(each) is list else [each]) if type(use) is Use]


class Program(NamedTuple):
    slots: list[Slot]
    calls: list[Call]
    outputs: dict[str, Use]
    written: set[int]
    """The slots that some call writes to in place."""
    batch: list[tuple[str, Use, str]]
    """The name, use and digest of each input of the model and each target of the loss."""
    places: list[tuple[int, str | None, Phase | None]]
    """For each stretch of calls: its length, and their module and phase."""


@lru_cache(4)
def parse(program: bytes, constants: bytes) -> Program:
    try:
        with parsing("the tape"):
            fields = _unpacked(program)
            if natural(fields["version"] - 1):
                raise FormatVersionError("a newer release wrote this tape; upgrade gradstore")
            return _Parser(typed(_unpacked(constants), list)).program(fields)
    except (zstandard.ZstdError, RecursionError) as error:
        raise CorruptError(f"the tape is malformed ({error})") from error


def _unpacked(data: bytes) -> Any:
    if not 0 <= zstandard.frame_content_size(data) <= MAX_JSON_BYTES:
        raise LimitError(f"a tape's program must declare its size, and have at most {MAX_JSON_BYTES} bytes")
    return json.loads(zstandard.decompress(data))


class _Parser:
    def __init__(self, constants: list[Any]) -> None:
        self._constants, self._limit = list(map(_from_json, constants)), memory_bytes()
        self._views: dict[int, tuple[View, int]] = {}
        self._last_use: dict[int, int] = {}  # for each slot so far, the position of the last call that has it
        self._position = self._largest_result = 0
        self._written: set[int] = set()
        self._calls: list[Call] = []

    def program(self, fields: Any) -> Program:
        if len(fields["calls"]) > MAX_CALLS:
            raise LimitError(f"a tape has {len(fields['calls'])} calls, over the limit of {MAX_CALLS}")
        self._slots = [self._slot(*each) for each in fields["slots"]]
        sizes = []
        for self._position, row in enumerate(fields["calls"]):
            known = len(self._last_use)
            self._calls.append(self._call(*row))
            sizes.append(sum(each.nbytes for each in self._slots[known : len(self._last_use)]))
        self._position = len(self._calls)
        outputs = {typed(name, str): self._use(each) for name, each in fields["outputs"].items()}
        batch = [
            (typed(name, str), self._use(use), typed(self._constant(digest), str))
            for name, *use, digest in fields.get("batch", ())
        ]
        places = [_place(*each) for each in fields.get("places", ())]
        for slot, position in self._last_use.items():
            if position < len(self._calls):
                self._calls[position].releases.append(slot)
        self._check_peak(sizes)
        return Program(self._slots, self._calls, outputs, self._written, batch, places)

    def _check_peak(self, allocated: list[int]) -> None:
        live = peak = 0
        for call, size in zip(self._calls, allocated, strict=True):
            peak = max(peak, live := live + size)
            live -= sum(self._slots[each].nbytes for each in call.releases)
        at_end = sum(self._slots[slot].nbytes for slot, last in self._last_use.items() if last == len(self._calls))
        self._check_size(max(peak, at_end) + _STATE_BYTES * sum(bool(call.random) for call in self._calls))

    def _check_size(self, nbytes: int) -> None:
        if nbytes > self._limit:
            raise LimitError(f"a tape needs {nbytes} bytes, and this process can have {self._limit}")

    def _constant(self, index: Any) -> Any:
        return self._constants[natural(index)]

    def _slot(self, kind: str, size: int, contents: list[Any]) -> Slot:
        device, nbytes, alignment = self._constant(size)
        named = {typed(self._constant(name), str): self._view(view, natural(nbytes))[0] for name, view in contents}
        kinds = ("input", "weight", "gradient") if named else ("input", "computed")
        if kind not in kinds or natural(alignment) >= ALIGNMENT:
            raise ValueError(f"a slot of the kind {kind!r:.40} with the alignment {alignment}")
        return Slot(kind, typed(device, torch.device), natural(nbytes), alignment, named)

    def _view(self, index: int, nbytes: int) -> tuple[View, int]:
        if index not in self._views:
            view = View(*self._constant(index))
            numbers = [natural(each) for each in (*view.shape, *view.strides, view.offset)]
            if not len(view.shape) == len(view.strides) <= MAX_DIMENSIONS or max(numbers) >= 1 << 48:
                raise ValueError(f"a view of the shape {view.shape!r:.80}")
            typed(view.is_conjugate, bool), typed(view.is_negated, bool)
            self._check_size(math.prod(filter(None, view.shape)) * typed(view.dtype, torch.dtype).itemsize)
            self._views[index] = view, view.end
        if self._views[index][1] > nbytes:
            raise ValueError(f"a view reaches to byte {self._views[index][1]} of a storage of {nbytes} bytes")
        return self._views[index]

    def _use(self, field: Any, is_result: bool = False) -> Use:
        """Slots are numbered in the order of their first use, which for a computed one must be as a result."""
        slot, view = field
        is_new, is_computed = natural(slot) not in self._last_use, self._slots[slot].kind == "computed"
        if (is_new and slot != len(self._last_use)) or is_result != (is_new and is_computed):
            raise ValueError(f"slot {slot} is used out of order")
        self._last_use[slot] = self._position
        return Use(slot, *self._view(view, self._slots[slot].nbytes))

    def _argument(self, field: Any) -> Any:
        if type(field) is not list:
            return self._constant(field)
        if field[0] not in ("tensor", "list"):
            raise ValueError(f"an argument of the kind {field[0]!r:.40}")
        return self._use(field[1:]) if field[0] == "tensor" else [self._argument(each) for each in field[1:]]

    def _call(self, name: str, is_grad_enabled: bool, args: Any, kwargs: Any, results: Any, random: Any) -> Call:
        operator = allowed_operator(name)
        args = tuple(map(self._argument, args))
        kwargs = {typed(key, str): self._argument(each) for key, each in kwargs.items()}
        for argument, kind in operator.enum_arguments.items():
            if (value := operator.argument(argument, args, kwargs)) is not None:
                typed(value, kind)
        self._written.update(use.slot for use in _uses_among(operator.written(args, kwargs)))
        self._check_size(_result_bytes(operator, _without_slots(args), _without_slots(tuple(kwargs.items()))))
        results = [None if each is None else self._use(each, is_result=True) for each in results]
        if random is not None:
            device, source, index = random
            state = typed(self._constant(index), str) if source == "input" else natural(index)
            if source != "input" and (source != "after" or not self._calls[index].random):
                raise ValueError("a generator's state follows a call that has none")
            random = typed(self._constant(device), torch.device), state
        return Call(operator, typed(is_grad_enabled, bool), args, kwargs, results, random, [])


def _place(length: Any, module: Any, phase: Any) -> tuple[int, str | None, Phase | None]:
    if phase not in (None, *get_args(Phase)):
        raise ValueError(f"the phase {phase!r:.40}")
    return natural(length), None if module is None else typed(module, str), phase


def _from_json(value: Any) -> Any:
    if type(value) is list:
        return tuple(each if type(each) is int else _from_json(each) for each in value)
    if type(value) is not dict:
        return value
    [(kind, content)] = value.items()
    match kind:
        case "dtype":
            return dtype_named(content)
        case "device":
            return replay_device(content)
        case "complex":
            return complex(*content)
    return typed(vars(torch)[content], _NAMED[kind])


def _without_slots(value: Any) -> Any:
    """Arguments as a hashable key. Each scalar comes with its type, since 1, 1.0 and True are equal as keys."""
    if type(value) is Use:
        return value.view
    return (tuple, *map(_without_slots, value)) if type(value) in (list, tuple) else (type(value), value)


def _on_meta(key: Any) -> Any:
    if type(key) is View:
        return torch.empty_strided(key.shape, key.strides, dtype=key.dtype, device=_META)
    return [_on_meta(each) for each in key[1:]] if key[0] is tuple else _META if key[0] is torch.device else key[1]


@lru_cache(1 << 14)
def _result_bytes(operator: Operator, args: Any, kwargs: Any) -> int:
    """Run the call without data. That gives the size of its result, and checks the shapes for kernels that do not."""
    try:
        with warnings.catch_warnings(action="ignore"):
            options = dict(_on_meta(kwargs)) | ({"device": _META} if operator.takes_device else {})
            options.pop("pin_memory", None)
            results = tensors_among((operator.function(*_on_meta(args), **options),))
            return sum(each.untyped_storage().nbytes() for each in results)
    except Exception as error:
        if not operator.trusts_shapes or isinstance(error, NotImplementedError) or "meta tensor" in str(error):
            with suppress(Exception):  # if the size depends on the data, as in `nonzero`, assume the largest
                shape = torch.broadcast_shapes(*(each.shape for each in tensors_among(_on_meta(args))))
                return math.prod(shape) * 8
            return 0
        raise CorruptError(f"the tape calls {operator.name} with arguments that do not fit ({error!s:.200})") from error
