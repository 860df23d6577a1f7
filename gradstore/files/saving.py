"""Save values as tensor files."""

import json
import math
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gradstore.errors import InvalidInputError
from gradstore.files.archives import update_checksums
from gradstore.files.inputs import FilePath, FileTensor, InputFile
from gradstore.files.layout import write_array
from gradstore.files.loading import FP4_PAIR, SAFETENSORS_DTYPES, build_tensor
from gradstore.files.torch_save import read_torch_save
from gradstore.runtime.disk import replacing
from gradstore.values import frameworks
from gradstore.values.dtypes import DTYPES, Array
from gradstore.values.forms import Form, Source, StreamedSource, to_numpy
from gradstore.values.schema import Schema
from gradstore.values.tree import flatten

_KINDS = {
    **{f".{kind}": kind for kind in ("safetensors", "npy", "npz", "pt")},
    **dict.fromkeys((".pth", ".ckpt", ".bin", ".pth.tar", ".pt.tar"), "pt"),
}
_SAFETENSORS_CODES = {name: code for code, name in SAFETENSORS_DTYPES.items()} | {"float4_e2m1fn": "F4"}
_IN_MEMORY_BYTES = 64 << 20


def save(value: Any, path: FilePath, *, metadata: Mapping[str, str] | None = None) -> list[str]:
    """Write an array or a tree to `path` atomically, in the format that the suffix names.

    The suffixes .pt, .pth, .ckpt, .bin and .pth.tar name the format of `torch.save`, which keeps the tree and its
    scalars. The others, .safetensors, .npy and .npz, hold tensors by name, and the result lists the names of the
    scalars that were left out. `metadata` goes into a safetensors header.

    Raises InvalidInputError if the format cannot hold the value, and StorageError if writing fails.

        files.save(store.get("run@7"), "step-7.safetensors")
    """
    if metadata is not None and not is_metadata(metadata):
        raise InvalidInputError(f"metadata must be a dict from text to text, not {metadata!r:.80}")
    kind, flat = kind_to_write(path), flatten(value)
    schema = Schema(flat.tokens)
    tensors = dict(zip(schema.tensors, flat.tensors, strict=True))
    with replacing(path) as partial:
        if kind == "pt":
            _save_pt(schema, tensors, dict(zip(schema.scalars, flat.scalars, strict=True)), partial)
            return []
        _check_format_can_hold(tensors, kind, path)
        if kind == "safetensors":
            _save_safetensors(tensors, partial, metadata)
        else:
            _save_numpy(tensors, kind, partial)
    return list(schema.scalars)


def kind_of_suffix(path: FilePath) -> str | None:
    return next((kind for suffix, kind in _KINDS.items() if Path(path).name.lower().endswith(suffix)), None)


def kind_to_write(path: FilePath) -> str:
    """Return the format that the suffix of `path` names, and check that its folder exists."""
    if not (kind := kind_of_suffix(path)):
        raise InvalidInputError(f"cannot tell which format to write to {path}; end its name in {', '.join(_KINDS)}")
    check_file_path(path)
    return kind


def check_file_path(path: FilePath) -> None:
    target = Path(os.path.expanduser(path))
    if not os.path.isdir(target.parent) or os.path.isdir(target):
        raise InvalidInputError(f"cannot write {path}: it is a folder, or its folder does not exist")


def is_metadata(metadata: object) -> bool:
    """Whether `metadata` fits into a safetensors header."""
    return isinstance(metadata, Mapping) and all(_is_utf8(text) for pair in metadata.items() for text in pair)


def _is_utf8(text: object) -> bool:
    return isinstance(text, str) and text.encode(errors="ignore").decode() == text


def _numpy_dtype(form: Form) -> np.dtype[Any]:
    """The dtype of the array that `to_numpy` returns."""
    return DTYPES["float32"].numpy if form.layout == "affine" else form.dtype.numpy


def _safetensors_field(form: Form) -> dict[str, Any] | None:
    """A tensor's dtype and shape in a header, or None if the format cannot hold it."""
    shape, is_pair = list(form.shape), form.dtype.name == FP4_PAIR
    code = _SAFETENSORS_CODES.get(FP4_PAIR if is_pair else _numpy_dtype(form).name)
    if is_pair and shape:
        shape[-1] *= 2
    return {"dtype": code, "shape": shape} if code and (code != "F4" or math.prod(shape) % 2 == 0) else None


def _check_format_can_hold(tensors: dict[str, Source], kind: str, path: FilePath) -> None:
    if kind == "npy" and len(tensors) != 1:
        raise InvalidInputError(f"{path} can hold one tensor, not {len(tensors)}; pick one, or write .npz")
    for name, tensor in tensors.items():
        dtype = _numpy_dtype(tensor.form)
        if kind == "safetensors":
            fits, other = bool(_safetensors_field(tensor.form)), ".npz or .pt"
        else:
            fits, other = dtype.type.__module__ == "numpy", ".safetensors or .pt"
        if not fits:
            raise InvalidInputError(f"a .{kind} file cannot hold {name!r}, which is {dtype}; write {other}")
        if kind != "npy" and (name == "__metadata__" or "\0" in name or not _is_utf8(name)):
            raise InvalidInputError(f"a .{kind} file cannot hold the name {name!r}; write .pt")


def _save_safetensors(tensors: dict[str, Source], path: Path, metadata: Mapping[str, str] | None) -> None:
    """The library's writer needs all tensors in memory. Like it, this aligns them by writing wider dtypes first."""
    names = sorted(tensors, key=lambda name: (-_numpy_dtype(tensors[name].form).itemsize, name))
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for name in names:
        field = header[name] = _safetensors_field(tensors[name].form) or {}
        count = math.prod(field["shape"])
        size = count // 2 if field["dtype"] == "F4" else count * _numpy_dtype(tensors[name].form).itemsize
        field["data_offsets"] = [end, end := end + size]
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(_packed(build_tensor(tensors[name], to_numpy)).data)


def _packed(array: Array) -> Array:
    data = array.reshape(-1).view(np.uint8)
    return data[::2] & 15 | data[1::2] << 4 if array.dtype.name == "float4_e2m1fn" else data


def _save_numpy(tensors: dict[str, Source], kind: str, path: Path) -> None:
    if kind == "npy":
        with path.open("wb") as file:
            np.save(file, build_tensor(next(iter(tensors.values())), to_numpy))
        return
    # np.savez would mistake tensors named "file" or "allow_pickle" for its own arguments.
    with zipfile.ZipFile(path, "w") as archive:
        for name, tensor in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, build_tensor(tensor, to_numpy))


def _save_pt(schema: Schema, tensors: dict[str, Source], scalars: dict[str, Any], path: Path) -> None:
    """`torch.save` needs all tensors at once. So a large value is saved without its data, which is then filled in."""
    make = frameworks.builder("torch")
    import torch

    is_streamed = all(isinstance(each, StreamedSource) and each.form.layout == "dense" for each in tensors.values())
    is_large = sum(each.form.arrays[0].nbytes for each in tensors.values()) > _IN_MEMORY_BYTES
    with path.open("wb") as file:
        if not (is_streamed and is_large and path.is_file()):
            torch.save(schema.build({name: build_tensor(each, make) for name, each in tensors.items()} | scalars), file)
            return
        # Memory that is never touched is not resident.
        blanks = {
            name: make(each.form, [np.empty(each.form.arrays[0].nbytes, np.uint8)]) for name, each in tensors.items()
        }
        with torch.serialization.skip_data():
            torch.save(schema.build(blanks | scalars), file)
    places = flatten(read_torch_save(InputFile(path))[0]).tensors
    with path.open("r+b") as file:
        for tensor, place in zip(tensors.values(), places, strict=True):
            if isinstance(place, FileTensor) and (extent := place.extents[0]):
                file.seek(extent.offset)
                write_array(file, tensor.load()[0])
    update_checksums(path)
