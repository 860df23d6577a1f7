"""Run a parsed tape: the only code in gradstore that executes anything from a store."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import ExitStack
from typing import Any

import torch

from gradstore.errors import CorruptError, GradStoreError, ReplayError
from gradstore.torch import switches
from gradstore.torch.tape.operators import default_generator, tensors_among
from gradstore.torch.tape.parsing import Call, Program, Slot, Use
from gradstore.torch.tape.views import ALIGNMENT, aligned_zeros, is_dense, view_of

Sources = Mapping[str, MutableMapping[str, Any]]
"""The tensors that a tape starts from, by the kind of their slot and their name."""


def run(
    program: Program,
    sources: Sources,
    positions: Iterable[int] | None = None,
    watch: Callable[[int, list[torch.Tensor]], object] | None = None,
) -> dict[str, torch.Tensor]:
    """The tape's outputs. No tensor of `sources` is changed, and neither is any random generator.

    `positions` selects the calls to run. `watch` gets each call's position and the tensors of its `writes`.

    A tensor that does not lie in memory as it did when it was recorded is replaced in `sources` by a copy that does.
    """
    devices = {slot.device for slot in program.slots} | {call.random[0] for call in program.calls if call.random}
    with ExitStack() as undo:
        undo.enter_context(switches.autocast_as({}, {each.type for each in devices}))
        undo.enter_context(torch.no_grad())
        for generator in map(default_generator, devices):
            undo.callback(generator.set_state, generator.get_state())
        return _Interpreter(program, sources).run(range(len(program.calls)) if positions is None else positions, watch)


class _Interpreter:
    def __init__(self, program: Program, sources: Sources) -> None:
        self._program, self._sources = program, sources
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._states: dict[Any, torch.Tensor] = dict(sources["input"])

    def run(
        self, positions: Iterable[int], watch: Callable[[int, list[torch.Tensor]], object] | None
    ) -> dict[str, torch.Tensor]:
        what = "a gradient"
        try:
            for position in positions:
                what = (call := self._program.calls[position]).operator.name
                self._call(position, call)
                if watch:
                    watch(position, list(map(self._tensor, call.writes())))
                for slot in call.releases:
                    del self._storages[slot]
            return {name: self._tensor(each) for name, each in self._program.outputs.items()}
        except (GradStoreError, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            raise ReplayError(f"the tape fails at {what} ({type(error).__name__}: {error!s:.300})") from error

    def _call(self, position: int, call: Call) -> None:
        operator = call.operator
        args = [self._argument(each) for each in call.args]
        kwargs = {key: self._argument(each) for key, each in call.kwargs.items()}
        torch.set_grad_enabled(call.is_grad_enabled)
        if call.random:
            (generator := default_generator(call.random[0])).set_state(self._states[call.random[1]])
        result = (operator.run_in_order if operator.is_unordered else operator.function)(*args, **kwargs)
        if call.random:
            self._states[position] = generator.get_state()
        for use, tensor in zip(call.results, tensors_among((result,)), strict=True):
            if use:
                self._keep(use, tensor)
                if operator.is_uninitialized:  # else a write that the tape has missed might be there by chance
                    self._tensor(use).zero_()

    def _keep(self, use: Use, tensor: torch.Tensor) -> None:
        view, slot = view_of(tensor), self._program.slots[use.slot]
        if view[:2] != use.view[:2]:
            raise ValueError(f"it gives {view.dtype}{list(view.shape)}, not {use.view.dtype}{list(use.view.shape)}")
        if view == use.view:
            self._storages[use.slot] = tensor.untyped_storage()
        else:  # another machine's kernel has chosen other strides
            self._storages[use.slot] = aligned_zeros(slot.nbytes, 0, tensor.device)
            self._tensor(use).copy_(tensor)

    def _argument(self, value: Any) -> Any:
        if type(value) is Use:
            return self._tensor(value)
        return [self._argument(each) for each in value] if type(value) is list else value

    def _tensor(self, use: Use) -> torch.Tensor:
        slot = self._program.slots[use.slot]
        if (storage := self._storages.get(use.slot)) is None:
            storage = self._storages[use.slot] = self._filled(slot, use.slot in self._program.written)
        if not use.end <= storage.nbytes() <= slot.nbytes + ALIGNMENT:
            raise ValueError(f"a view reaches to byte {use.end} of a storage of {storage.nbytes()} bytes")
        return use.view.on(storage)

    def _filled(self, slot: Slot, is_written: bool) -> torch.UntypedStorage:
        source = self._sources[slot.kind]
        for name, view in slot.contents.items():
            if not is_dense(found := source.get(name)) or (found.dtype, found.shape) != view[:2]:
                raise CorruptError(f"the tape needs the {slot.kind} {name!r:.200} as {view.dtype}{list(view.shape)}")
        if not is_written and (storage := _storage_as_recorded(slot, source)) is not None:
            return storage
        storage = aligned_zeros(slot.nbytes, slot.alignment, slot.device)
        for name, view in slot.contents.items():
            placed = view.on(storage).copy_(source[name].detach())
            if not is_written:
                source[name] = placed
        return storage


def _storage_as_recorded(slot: Slot, source: Mapping[str, torch.Tensor]) -> torch.UntypedStorage | None:
    """The storage of the slot's tensors, if it can be used without a copy."""
    storages = [source[name].untyped_storage() for name in slot.contents]
    if not storages or any(each is not storages[0] for each in storages):
        return None
    found = storages[0].device, storages[0].nbytes(), storages[0].data_ptr() % ALIGNMENT
    is_same = found == slot[1:4] and all(view_of(source[name]) == view for name, view in slot.contents.items())
    return storages[0] if is_same else None
