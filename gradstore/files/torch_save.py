"""Find the tensors in a file that `torch.save` wrote, in its zip format or its older one. This needs no PyTorch."""

import io
import re
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np

from gradstore.errors import InvalidInputError, natural, typed
from gradstore.files import compat
from gradstore.files.archives import data_offset
from gradstore.files.inputs import DamagedFileError, FileTensor, InputFile, Region
from gradstore.files.pickles import Call, PlainData, unpickle
from gradstore.values import frameworks
from gradstore.values.dtypes import DTYPES, Array, DType, Spec
from gradstore.values.forms import Form, points_outside

_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
}
_PACKED_BITS = {"quint4x2": 4, "quint2x4": 2}
_ID_AS_TEXT = re.compile(r"\('storage', <class '([\w.]+)'>, '(\w+)', '[^']*', (\d+)(?:, None)?\)")


@dataclass(frozen=True)
class _Storage:
    """A pickle's reference to the memory of one or more tensors."""

    key: str
    dtype: DType
    length: int
    first: int = 0
    """In elements, like `length`. Only a view of a storage, from before PyTorch 0.4, does not begin at 0."""


def read_torch_save(file: InputFile, start: int = 0, size: int | None = None) -> tuple[Any, set[str]]:
    """The tree in the file, or in `size` bytes of it, with a `FileTensor` for each tensor; and `PlainData.unknown`."""
    with file.parse("pt", start, size) as stream:
        read = _read_zip if stream.read(2) == b"PK" else _read_old_format
        root, region_of = read(file, start, stream)
        converter = _TorchData(region_of)
        return converter.convert(root), converter.unknown


def _read_zip(file: InputFile, start: int, stream: IO[bytes]) -> tuple[Any, Callable[[_Storage], Region]]:
    with zipfile.ZipFile(stream) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def region(name: str) -> Region:
        member = members[name]
        offset = start + data_offset(stream, member)
        if member.compress_type == zipfile.ZIP_STORED:
            return Region(file, offset, member.file_size)

        def inflate() -> Array:
            with file.parse("pt"):
                data = zlib.decompress(file.read((offset, member.compress_size)).data, -zlib.MAX_WBITS)
                return np.frombuffer(data, np.uint8, member.file_size)

        return Region(file, offset, member.file_size, inflate)

    def storage_region(storage: _Storage) -> Region:
        found = region(f"data/{storage.key}")
        word = np.dtype(f">u{storage.dtype.word_size}")
        swapped = found._replace(decode=lambda: _bytes_of(found).view(word).byteswap().view(np.uint8))
        return swapped if is_big_endian else found

    is_big_endian = "byteorder" in members and _bytes_of(region("byteorder")).tobytes() == b"big"
    pickled = _bytes_of(region("data.pkl")).tobytes()
    if members["data.pkl"].CRC not in (0, zlib.crc32(pickled)):  # PyTorch has an option to write no checksums
        raise ValueError("its pickle does not match its checksum")
    return unpickle(io.BytesIO(pickled), partial(_storage, {})), storage_region


def _bytes_of(region: Region) -> Array:
    return region.tensor(Spec(DTYPES["uint8"], (region.size,))).load()[0]


def _read_old_format(file: InputFile, start: int, stream: IO[bytes]) -> tuple[Any, Callable[[_Storage], Region]]:
    """Five pickles: a magic number, a version, the machine, the value and the storages' keys. Then the storages."""
    dtypes: dict[str, DType] = {}
    stream.seek(0)
    *_, root, keys = [unpickle(stream, partial(_storage, dtypes)) for _ in range(5)]
    regions = {}
    for key in keys:
        size = int.from_bytes(stream.read(8), "little") * dtypes[key].itemsize
        regions[key] = Region(file, start + stream.tell(), size)
        if stream.seek(size, io.SEEK_CUR) > file.size:
            raise ValueError("it ends before its data does")
    return root, lambda storage: regions[storage.key]


def _storage(dtypes: dict[str, DType], identifier: Any) -> Any:
    """Resolve a persistent id of the pickle, and note the storage's dtype in `dtypes`."""
    if isinstance(identifier, str) and (found := _ID_AS_TEXT.fullmatch(identifier)):  # pickle protocol 0
        kind, key, length, view = found[1], found[2], int(found[3]), None
    elif identifier[0] == "module":  # the old format adds the source code to the class of a pickled model
        return identifier[1]
    else:
        kind, key, length, view = identifier[1].name, identifier[2], identifier[4], [*identifier, None][5]
    name = kind.rpartition(".")[2].removesuffix("Storage")
    dtypes.setdefault(key, dtype := _dtype(_STORAGE_DTYPES.get(name, name.lower())))
    return _Storage(key, dtype, view[2], view[1]) if view else _Storage(key, dtype, length)


def _dtype(name: str) -> DType:
    if (name := name.removeprefix("torch.")) not in DTYPES:
        raise InvalidInputError(f"the dtype {name!r:.80} is unknown to this release")
    return DTYPES[name]


class _TorchData(PlainData):
    """Adds rules for the functions with which PyTorch's pickles rebuild tensors."""

    def __init__(self, region_of: Callable[[_Storage], Region]) -> None:
        super().__init__()
        self._region_of = region_of

    def convert_node(self, node: Any) -> Any:
        return self._dense(node, 0, (node.length,), (1,)) if isinstance(node, _Storage) else super().convert_node(node)

    def convert_call(self, call: Call) -> Any:
        function = call.name.rpartition(".")[2] if call.name.startswith("torch.") else ""
        words: list[Any] = [compat.TORCH_BUILDERS.get(function, function), *call.args]
        match words:
            case "Size", tuple(shape):
                return self.convert(shape)
            case "device", *parts:
                return ":".join(str(self.convert(part)) for part in parts)
            case "layout", str(layout):
                return layout
            case "tensor", _Storage() as storage, first, shape, strides, *rest:
                return _resolved(self._dense(storage, first, shape, strides), *rest[2:3])
            case "tensor with dtype", _Storage() as storage, first, shape, strides, _, _, dtype, *rest:
                typed_storage = _Storage(storage.key, _dtype(dtype.name), 0)
                return _resolved(self._dense(typed_storage, first, shape, strides), *rest[:1])
            case "wrapped tensor", tensor, *_:
                return self.convert(tensor)
            case "tensor subclass", rebuild, _, args, state:
                inner = rebuild(*args)
                inner.state = state  # a subclass such as DTensor keeps its data in attributes
                return self.convert(inner)
            case "quantized tensor", _Storage() as storage, first, shape, strides, quantizer, *_:
                return self._quantized(storage, first, tuple(shape), strides, *self.convert(quantizer)[1:])
            case "sparse tensor", layout, parts:
                return _sparse(self.convert(layout), *self.convert(parts))
        return super().convert_call(call)

    def _dense(self, storage: _Storage, first: int, shape: Any, strides: Any) -> FileTensor:
        start = (storage.first + natural(first)) * storage.dtype.itemsize
        return self._region_of(storage).tensor(Spec(storage.dtype, tuple(shape)), start, strides)

    def _quantized(self, storage: _Storage, first: int, shape: Any, strides: Any, *quantizer: Any) -> Any:
        scales, zero_points, *axis = quantizer
        form = Form("affine", storage.dtype, shape, tuple(map(natural, axis)))
        if bits := _PACKED_BITS.get(form.dtype.name):
            packed, shifts = self._region_of(storage), np.arange(0, 8, bits, dtype=np.uint8)

            def unpack() -> Array:
                return (_bytes_of(packed)[:, None] >> shifts & (1 << bits) - 1).reshape(-1)

            region = packed._replace(size=packed.size * len(shifts), decode=unpack)
            integers = region.tensor(form.arrays[0], first, strides)
        else:
            integers = self._dense(_Storage(storage.key, form.arrays[0].dtype, 0), first, shape, strides)
        if not axis:
            scales, zero_points = (
                FileTensor(Form("dense", *spec), partial(list, [np.array(number, spec.dtype.numpy)]))
                for number, spec in zip(quantizer, form.arrays[1:], strict=True)
            )
        return _composite(form, integers=integers, scales=scales, zero_points=zero_points)


def _resolved(tensor: FileTensor, flags: dict[str, bool] | None = None) -> FileTensor:
    """Apply the conjugation and negation that PyTorch saves as flags."""
    if not flags or not (flags.get("conj") or flags.get("neg")):
        return tensor

    def load() -> list[Array]:
        array = tensor.load()[0].view(tensor.form.dtype.numpy)
        array = np.conjugate(array) if flags.get("conj") else array
        return [np.asarray(np.negative(array) if flags.get("neg") else array)]

    return FileTensor(tensor.form, load)


def _composite(form: Form, **parts: FileTensor) -> Any:
    """A tensor of several stored arrays, or the dict of its parts if `form` cannot describe them."""
    if [typed(part, FileTensor).form.arrays[0] for part in parts.values()] != list(form.arrays):
        return parts

    def load() -> list[Array]:
        arrays = [part.load()[0].view(part.form.dtype.numpy) for part in parts.values()]
        if form.layout == "coo" and points_outside(form, arrays[1]):
            raise DamagedFileError(f"a sparse tensor in a .pt file has an index outside its shape {form.shape}")
        return arrays

    return FileTensor(form, load, extents=tuple(part.extents[0] for part in parts.values()))


def _sparse(layout: str, *parts: Any) -> Any:
    if layout == "torch.sparse_coo":
        indices, values, shape, *is_coalesced = parts
        options = (*indices.form.shape, int(any(is_coalesced)))
        return _composite(Form("coo", values.form.dtype, shape, options), values=values, indices=indices)
    make = frameworks.builder("torch")  # a store keeps the compressed layouts as COO, and PyTorch converts them
    import torch

    compressed, plain, values = (make(part.form, [np.array(part.load()[0], order="C")]) for part in parts[:3])
    kind = {str(each): each for each in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)}
    return torch.sparse_compressed_tensor(
        compressed, plain, values, parts[3], layout=kind[layout], check_invariants=True
    )
