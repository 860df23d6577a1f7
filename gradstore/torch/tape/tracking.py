"""Which storages a tape can reproduce, and from which calls.

A storage is *tracked* if it is a weight, or if a recorded call has written it. Any other tensor is copied as an input
when a recorded call reads it. So it is always correct to stop tracking a storage.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from gradstore.torch.tape.inputs import digest_of
from gradstore.torch.tape.trace import Call, Slot, calls_leading_to
from gradstore.torch.tape.views import ALIGNMENT, flat_view, is_dense, view_of


@dataclass(slots=True)
class Track:
    storage: Any
    """A weak reference, whose callback ends the tracking."""
    slot: Slot
    writer: Call | None
    depends_on_weights: bool
    was_resizable: bool
    """See `views.is_exposed`."""


class Tracks:
    """The tracked storages since the last update."""

    def __init__(self) -> None:
        self._by_id: dict[int, Track] = {}
        self.is_exposed = False
        """Whether NumPy had access to a tensor before the step's last use of it."""
        self.written_weights: set[int] = set()
        """The ids of the weights' storages that an operator has written to."""

    def clear(self) -> None:
        self._by_id.clear()
        self.is_exposed, self.written_weights = False, set()

    def of(self, tensor: torch.Tensor) -> Track | None:
        kind = type(tensor)
        if (kind is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested) and not is_dense(tensor):
            return None
        storage = tensor.untyped_storage()
        track = self._by_id.get(id(storage))
        if track and track.slot.kind == "weight":
            return track
        if kind is not torch.Tensor and issubclass(kind, nn.Parameter):
            track = self.hold(tensor, "weight")  # of any model, so that a teacher's forward pass is on the tape too
            if not storage.resizable() and track.slot.held:
                track.slot.digest = digest_of(track.slot.held[1].on(storage))
            return track
        if track and track.was_resizable and not storage.resizable():
            if not track.depends_on_weights:  # such as a batch that was allocated here and filled through NumPy
                del self._by_id[id(storage)]
                return None
            self.is_exposed = True
        return track

    def add(self, storage: Any, slot: Slot, depends_on_weights: bool = False) -> Track:
        key, by_id = id(storage), self._by_id
        reference = weakref.ref(storage, partial(by_id.pop, key))  # `pop` takes the dead reference as its default
        track = by_id[key] = Track(reference, slot, None, depends_on_weights, storage.resizable())
        return track

    def hold(self, tensor: torch.Tensor, kind: Any) -> Track:
        """Track a storage whose values are looked up only at the end of the step."""
        storage = tensor.untyped_storage()
        slot = Slot(kind, tensor.device, storage.nbytes(), storage.data_ptr() % ALIGNMENT, origin=id(storage))
        slot.held = storage, flat_view(tensor.dtype, slot.nbytes // tensor.dtype.itemsize)
        return self.add(storage, slot, depends_on_weights=True)

    def before_write(self, tensor: torch.Tensor, is_zeroing: bool = False) -> Track | None:
        """The track to record the write on. None for a weight, whose new values are stored as an edit."""
        if not (track := self.of(tensor)):
            if not (is_zeroing and is_dense(tensor) and _fills_storage(tensor)):
                return None
            # With `zero_grad(set_to_none=False)`, this is where a gradient's storage enters the step.
            storage = tensor.untyped_storage()
            self.is_exposed |= not storage.resizable()
            return self.add(storage, Slot("input", tensor.device, storage.nbytes(), storage.data_ptr() % ALIGNMENT))
        slot = track.slot
        if slot.held and id(slot.held[0]) == slot.origin and (slot.is_read or slot.kind == "gradient"):
            slot.held = slot.held[0].clone(), slot.held[1]
        if slot.kind != "weight":
            return track
        self.written_weights.add(slot.origin)
        self.hold(tensor, "weight")
        return None

    def forget(self, written: Iterable[torch.Tensor]) -> None:
        """For tensors that a call writes to without being recorded."""
        for tensor in written:
            if self.before_write(tensor):
                del self._by_id[id(tensor.untyped_storage())]

    def needed_calls(self) -> list[Call]:
        return calls_leading_to(track.writer for track in list(self._by_id.values()))

    def forget_calls(self) -> None:
        for key in [key for key, track in list(self._by_id.items()) if track.writer]:
            self._by_id.pop(key, None)


def _fills_storage(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == view_of(tensor).end == tensor.untyped_storage().nbytes()
