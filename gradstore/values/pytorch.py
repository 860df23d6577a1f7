"""PyTorch tensors to stored arrays and back. Imported only once the user has imported or asked for torch."""

import operator
import warnings
from collections.abc import Sequence

import numpy as np
import torch

from gradstore.errors import InvalidInputError
from gradstore.values import pinned
from gradstore.values.dtypes import DTYPES, Array, DType, Spec
from gradstore.values.forms import Form, Source, check_indices, points_outside
from gradstore.values.words import from_words

_INTEGERS = {1: "|u1", 2: "<i2", 4: "<i4", 8: "<i8", 16: "<c16"}
_TORCH_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_PACKED_BITS = {"quint4x2": 4, "quint2x4": 2}


def source(tensor: torch.Tensor) -> Source:
    dtype = _checked_dtype(tensor)
    tensor, shape = tensor.detach(), tuple(tensor.shape)
    if tensor.is_cuda and dense_spec(tensor):
        return _cuda_source(tensor, Form("dense", dtype, shape))
    if not tensor.is_cpu:  # copy in this thread: only its stream waits for the pending work on the device
        if not tensor.is_quantized and _has_memory(tensor):
            _check_storage(tensor)
        tensor = tensor.cpu()
    if tensor.layout == torch.strided:
        tensor = _with_memory(tensor)
    if tensor.is_quantized:
        per_tensor = tensor.qscheme() == torch.per_tensor_affine
        if not per_tensor and tensor.qscheme() != torch.per_channel_affine:
            raise InvalidInputError(f"its scheme, {tensor.qscheme()}, is not supported; put .dequantize()")
        form = Form("affine", dtype, shape, () if per_tensor else (tensor.q_per_channel_axis(),))
        return Source(form, lambda: _affine_arrays(tensor, form))
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    if tensor.layout == torch.strided:
        return Source(Form("dense", dtype, shape), lambda: [_bits(tensor)])
    coo = tensor if tensor.is_sparse else tensor.to_sparse_coo()
    # Despite their names, these two are PyTorch's documented way to read a tensor that is not coalesced.
    values, indices = _with_memory(coo._values()), _bits(_with_memory(coo._indices()))
    form = Form("coo", dtype, shape, (coo.sparse_dim(), len(values), int(coo.is_coalesced())))
    if points_outside(form, indices):
        raise InvalidInputError(f"it has an index outside its shape, {shape}")
    return Source(form, lambda: [_bits(values), indices])


def _checked_dtype(tensor: torch.Tensor) -> DType:
    """Refuses a tensor that cannot be stored."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise InvalidInputError(f"its dtype, {tensor.dtype}, is unknown to this release")
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise InvalidInputError("it holds no data yet (it is on the meta device, or uninitialised)")
    if tensor.is_nested:
        raise InvalidInputError("it is a nested tensor; put the list that .unbind() gives")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        kind = type(tensor).__name__
        raise InvalidInputError(f"a {kind} wraps other tensors; put those (for a DTensor, .to_local())")
    return DTYPES[name]


def _has_memory(tensor: torch.Tensor) -> bool:
    """False for a sparse tensor, one that `torch.func` traces, and the unallocated zero tensors that autograd makes."""
    try:
        storage = tensor.untyped_storage()
        return bool(storage.data_ptr()) or not storage.nbytes()
    except RuntimeError:
        return False


def _with_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Clone an unallocated zero tensor of autograd, to give it memory. A traced tensor has none even then."""
    if not _has_memory(tensor) and not _has_memory(tensor := tensor.clone()):
        raise InvalidInputError("it is being traced by torch.func, and holds no data; call put outside grad and vmap")
    return tensor


def dense_spec(tensor: torch.Tensor) -> Spec | None:
    """The dtype and shape of a tensor whose elements a device may read from its storage; None for any other."""
    try:
        dtype = _checked_dtype(tensor)
        if tensor.layout != torch.strided or tensor.is_quantized or not tensor.numel() or not _has_memory(tensor):
            return None
        _check_storage(tensor)
    except InvalidInputError:
        return None
    return Spec(dtype, tuple(tensor.shape))


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether a dense tensor's memory holds its elements as they are stored: in C order, and not lazily negated."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's stored bytes, on its device. Copied as integers unless it `is_flat`, so no bit changes."""
    integers = tensor.detach().resolve_conj().resolve_neg().view(_TORCH_INTEGERS[tensor.element_size()])
    return integers.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _cuda_source(tensor: torch.Tensor, form: Form) -> Source:
    if torch.cuda.is_current_stream_capturing():
        raise InvalidInputError("a CUDA graph is being captured, so it holds no data yet; put it after a replay")
    stream = torch.cuda.current_stream(tensor.device)

    def load() -> list[Array]:
        with torch.cuda.stream(stream):  # another thread may call this, and has another current stream
            return [as_integers(flat_bytes(tensor).cpu().numpy())]

    def copy() -> Source:
        wait = pinned.start_copy(flat_bytes(tensor))
        return Source(form, lambda: [as_integers(wait())])

    def as_integers(data: Array) -> Array:
        return data.view(_INTEGERS[form.dtype.itemsize]).reshape(form.shape)

    return Source(form, load, copy)


def to_torch(form: Form, arrays: Sequence[Array]) -> torch.Tensor:
    """Build a CPU tensor from the words of its stored arrays."""
    if form.layout == "affine":
        return _affine_tensor(form, *map(from_words, arrays, form.arrays))
    values, *rest = map(_tensor, arrays, form.arrays)
    if form.layout == "dense":
        return values
    check_indices(form, rest[0].numpy())
    coalesced = bool(form.options[2])
    return torch.sparse_coo_tensor(
        rest[0], values, form.shape, device="cpu", is_coalesced=coalesced, check_invariants=False
    )


def _bits(tensor: torch.Tensor) -> Array:
    """A view of a CPU tensor's elements as NumPy integers, which exist for every dtype."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.numel():
        return np.zeros(tensor.shape, _INTEGERS[tensor.element_size()])
    return np.asarray(_Memory(tensor))


class _Memory:
    """Lends NumPy a tensor's memory. `Tensor.numpy` would forbid resizing it, which quantization observers do."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, size, shape, strides = tensor, tensor.element_size(), tuple(tensor.shape), tensor.stride()
        _check_storage(tensor)
        self.__array_interface__ = {
            "version": 3,
            "typestr": _INTEGERS[size],
            "shape": shape,
            "strides": tuple(size * each for each in strides),
            "data": (tensor.data_ptr(), False),
        }


def _check_storage(tensor: torch.Tensor) -> None:
    shape, strides = tensor.shape, tensor.stride()
    last = tensor.storage_offset() + sum(map(operator.mul, shape, strides)) - sum(strides)
    if tensor.numel() and (last + 1) * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise InvalidInputError(f"cannot store a tensor of shape {list(shape)}: its storage has been freed")


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise InvalidInputError(f"PyTorch has no dtype {name}; get it as NumPy")
    return dtype


def _tensor(words: Array, spec: Spec) -> torch.Tensor:
    dtype = _dtype(spec.dtype.name)
    if not words.size:
        return torch.empty(spec.shape, dtype=dtype, device="cpu")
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
        warnings.simplefilter("ignore")  # PyTorch warns that quantized tensors are deprecated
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
