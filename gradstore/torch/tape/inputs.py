"""Copy the tensors that come into a traced step from outside. Equal values are copied only once."""

import weakref

import torch

from gradstore.errors import InvalidInputError
from gradstore.recording.capture import capture
from gradstore.recording.entry_digests import digest_entries
from gradstore.recording.weight_digests import digest_weights
from gradstore.torch.device import graphs
from gradstore.torch.device.measuring import measure
from gradstore.torch.tape.trace import Input, Slot, Use
from gradstore.torch.tape.views import ALIGNMENT, View, flat_view, view_of


def digest_of(tensor: torch.Tensor) -> bytes:
    return digest_entries({"": tensor}, measure).by_name[""]


def portable_digest(tensor: torch.Tensor) -> str:
    """Unlike `digest_of`, this is the same on every device."""
    return digest_weights({"": tensor}, measure)[""].digest[:8].hex()


class Inputs:
    def __init__(self) -> None:
        self._by_digest = weakref.WeakValueDictionary[bytes, Input]()
        self.copied_bytes = 0

    def copy_of(self, flat: torch.Tensor) -> Input:
        if flat.is_cuda and graphs.is_capturing():
            raise InvalidInputError("the step runs in a CUDA graph")
        if not (found := self._by_digest.get(digest := digest_of(flat))):
            found = self._by_digest[digest] = Input(
                digest, flat_view(flat.dtype, len(flat)), *capture(flat, "an input")
            )
            self.copied_bytes += found.nbytes
        return found


def outside_use(tensor: torch.Tensor) -> tuple[Use, torch.Tensor]:
    """A new slot for a tensor from outside, and the elements to copy into it.

    Those are not the whole storage, since a batch may be a small view of the whole data set.
    """
    if (view := view_of(tensor)).span > 2 * tensor.numel():
        view = view_of(tensor := tensor.clone())
    flat = flat_view(view.dtype, view.span, view.offset).on(tensor.untyped_storage())
    slot = Slot("input", tensor.device, flat.nbytes, flat.data_ptr() % ALIGNMENT)
    return Use(slot, View(*view[:3], 0, *view[4:])), flat
