"""PyTorch tensors to stored arrays and back. Imported only once the user has imported or asked for torch."""

import operator
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch

from gradstore.errors import InvalidInputError
from gradstore.values.dtypes import DTYPES, Array, Spec
from gradstore.values.forms import Form, Source, check_indices, points_outside
from gradstore.values.words import from_words

_INTEGERS = {1: "|u1", 2: "<i2", 4: "<i4", 8: "<i8", 16: "<c16"}
_PACKED_BITS = {"quint4x2": 4, "quint2x4": 2}


def source(tensor: torch.Tensor) -> Source:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise InvalidInputError(f"its dtype, {tensor.dtype}, is unknown to this release")
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise InvalidInputError("it holds no data yet (it is on the meta device, or uninitialised)")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise InvalidInputError("it is being traced by torch.func, and holds no data; call put outside grad and vmap")
    if tensor.is_nested:
        raise InvalidInputError("it is a nested tensor; put the list that .unbind() gives")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        kind = type(tensor).__name__
        raise InvalidInputError(f"a {kind} wraps other tensors; put those (for a DTensor, .to_local())")
    tensor, dtype, shape = tensor.detach(), DTYPES[name], tuple(tensor.shape)
    if tensor.is_cuda and tensor.layout == torch.strided and not tensor.is_quantized:
        return _cuda_source(tensor.resolve_conj().resolve_neg(), Form("dense", dtype, shape))
    if tensor.is_cuda:
        tensor = tensor.cpu()
    if tensor.is_quantized:
        per_tensor = tensor.qscheme() == torch.per_tensor_affine
        if not per_tensor and tensor.qscheme() != torch.per_channel_affine:
            raise InvalidInputError(f"its scheme, {tensor.qscheme()}, is not supported; put .dequantize()")
        form = Form("affine", dtype, shape, () if per_tensor else (tensor.q_per_channel_axis(),))
        return Source(form, lambda: _affine_arrays(tensor.cpu(), form))
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    if tensor.layout == torch.strided:
        return Source(Form("dense", dtype, shape), lambda: [_bits(tensor)])
    coo = tensor if tensor.is_sparse else tensor.to_sparse_coo()
    form = Form("coo", dtype, shape, (coo.sparse_dim(), coo._nnz(), int(coo.is_coalesced())))
    indices = _bits(coo._indices())
    if points_outside(form, indices):
        raise InvalidInputError(f"it has an index outside its shape, {shape}")
    return Source(form, lambda: [_bits(coo._values()), indices])


def _cuda_source(tensor: torch.Tensor, form: Form) -> Source:
    """Another thread loads it, and that one does not wait for this thread's stream by itself."""
    stream = torch.cuda.current_stream(tensor.device)

    def once_done(tensor: torch.Tensor) -> Callable[[], list[Array]]:
        done = stream.record_event()

        def load() -> list[Array]:
            done.synchronize()
            return [_bits(tensor)]

        return load

    def copy() -> Source:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return Source(form, once_done(pinned.copy_(tensor, non_blocking=True)))

    return Source(form, once_done(tensor), copy)


def to_torch(form: Form, arrays: Sequence[Array]) -> torch.Tensor:
    """The CPU tensor that the words of these stored arrays spell."""
    if form.layout == "affine":
        return _affine_tensor(form, *map(from_words, arrays, form.arrays))
    values, *rest = map(_tensor, arrays, form.arrays)
    if form.layout == "dense":
        return values
    check_indices(form, rest[0].numpy())
    coalesced = bool(form.options[2])
    return torch.sparse_coo_tensor(rest[0], values, form.shape, is_coalesced=coalesced, check_invariants=False)


def _bits(tensor: torch.Tensor) -> Array:
    """The tensor's elements as NumPy integers, which exist for every dtype; a view where it is on the CPU."""
    if tensor.is_conj() or tensor.is_neg() or not tensor.is_cpu:
        tensor = tensor.resolve_conj().resolve_neg().cpu()
    if not tensor.numel() or tensor._is_zerotensor():
        return np.zeros(tensor.shape, _INTEGERS[tensor.element_size()])
    return np.asarray(_Memory(tensor))


class _Memory:
    """Lends NumPy a tensor's memory. After `Tensor.numpy` it could never be resized, as observers' buffers are."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, size, shape, strides = tensor, tensor.element_size(), tuple(tensor.shape), tensor.stride()
        last = tensor.storage_offset() + sum(map(operator.mul, shape, strides)) - sum(strides)
        if (last + 1) * size > tensor.untyped_storage().nbytes():
            raise InvalidInputError(f"cannot store a tensor of shape {list(shape)}: its storage has been freed")
        self.__array_interface__ = {
            "version": 3,
            "typestr": _INTEGERS[size],
            "shape": shape,
            "strides": tuple(size * each for each in strides),
            "data": (tensor.data_ptr(), False),
        }


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise InvalidInputError(f"PyTorch has no dtype {name}; get it as NumPy")
    return dtype


def _tensor(words: Array, spec: Spec) -> torch.Tensor:
    dtype = _dtype(spec.dtype.name)
    if not words.size:
        return torch.empty(spec.shape, dtype=dtype)
    return torch.from_numpy(words.reshape(-1).view(np.uint8)).view(dtype).reshape(spec.shape)


def _affine_arrays(tensor: torch.Tensor, form: Form) -> list[Array]:
    integers = tensor.int_repr().numpy()
    if bits := _PACKED_BITS.get(form.dtype.name):
        fields = integers.reshape(-1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
        integers = fields.reshape(-1)[: tensor.numel()].reshape(form.shape)
    if form.options:
        return [integers, tensor.q_per_channel_scales().numpy(), tensor.q_per_channel_zero_points().numpy()]
    return [integers, np.array(tensor.q_scale(), np.float64), np.array(tensor.q_zero_point(), np.int64)]


def _affine_tensor(form: Form, integers: Array, scales: Array, zero_points: Array) -> torch.Tensor:
    dtype, blank = _dtype(form.dtype.name), torch.zeros(form.shape, dtype=torch.float32, device="cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch deprecates these; the user has been told when making them
        if form.options:
            channels = torch.from_numpy(scales), torch.from_numpy(zero_points), form.options[0]
            tensor = torch.quantize_per_channel(blank, *channels, dtype)
        else:
            tensor = torch.quantize_per_tensor(blank, float(scales), int(zero_points), dtype)
    data = integers.reshape(-1).view(np.uint8)
    if bits := _PACKED_BITS.get(form.dtype.name):
        fields = np.pad(data, (0, -len(data) % (8 // bits))).reshape(-1, 8 // bits)
        data = np.bitwise_or.reduce(fields << np.arange(0, 8, bits, dtype=np.uint8), axis=1)
    storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    storage[: len(data)] = torch.from_numpy(data)
    return tensor
