"""A tape sees memory, not tensors: each tensor is a view of a storage, so operators that make views need no entry."""

from functools import lru_cache
from typing import NamedTuple, TypeGuard

import torch
from torch import nn

from gradstore.torch import compat
from gradstore.torch.objects import has_own_dispatch

ALIGNMENT = 64
"""Some kernels, such as MKL's, round differently depending on a tensor's address modulo this."""


class View(NamedTuple):
    """How a tensor lies in its storage. The strides and the offset count elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    is_conjugate: bool = False
    is_negated: bool = False

    @property
    def span(self) -> int:
        """The number of elements from the first to the last, including any gaps."""
        if 0 in self.shape:
            return 0
        return 1 + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))

    @property
    def end(self) -> int:
        """The size in bytes that the storage must have."""
        return (self.offset + span) * self.dtype.itemsize if (span := self.span) else 0

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """The caller must have checked `end`, or PyTorch would enlarge the storage."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.strides)
        tensor = tensor.conj() if self.is_conjugate else tensor
        return compat.negated_view(tensor) if self.is_negated else tensor


def view_of(tensor: torch.Tensor) -> View:
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return _shared_view(tensor.dtype, *layout, tensor.is_conj(), tensor.is_neg())


_shared_view = lru_cache(4096)(View)  # fewer new objects in a trace mean fewer runs of Python's garbage collector


def flat_view(dtype: torch.dtype, length: int, offset: int = 0) -> View:
    return View(dtype, (length,), (1,), offset)


def is_dense(value: object) -> TypeGuard[torch.Tensor]:
    """Whether `value` is a tensor that a `View` of its storage describes completely."""
    if not isinstance(value, torch.Tensor):
        return False
    if type(value) not in (torch.Tensor, nn.Parameter) and (has_own_dispatch(value) or nn.parameter.is_lazy(value)):
        return False
    is_special = value.is_meta or value.is_nested or value.is_quantized or compat.is_zero_tensor(value)
    return value.layout == torch.strided and not is_special


def is_exposed(tensor: torch.Tensor) -> bool:
    """Whether NumPy may write to the tensor. `Tensor.numpy()` makes its storage unresizable, which is the only sign."""
    return not tensor.untyped_storage().resizable()


def aligned_zeros(nbytes: int, alignment: int, device: torch.device) -> torch.UntypedStorage:
    storage = torch.zeros(nbytes + alignment, dtype=torch.uint8, device=device).untyped_storage()
    return storage[alignment:] if alignment else storage  # PyTorch allocates at multiples of ALIGNMENT
