"""Load tensor files, without running any code that they contain."""

import json
import os
import pickle
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gradstore.errors import CorruptError, GradStoreError, InvalidInputError, NotFoundError, StorageError
from gradstore.values import frameworks
from gradstore.values.dtypes import DTYPES, Array
from gradstore.values.tree import flatten

FilePath = str | os.PathLike[str]

_OLD_TORCH_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}


def load(path: FilePath) -> Any:
    """Return the value in a .safetensors, .npy, .npz or .pt file. The format is detected from the content.

    Raises NotFoundError for a missing file, CorruptError for a damaged one, and InvalidInputError for an unknown
    format or for content that `put` would refuse, such as pickled objects.

        store.put(files.load("step-1.safetensors"), ref="run")
    """
    kind = detect_kind(path)
    value = _read(path, kind, _LOADERS[kind])
    flatten(value, str(path))  # refuses what `put` would refuse, with the file's name in the message
    return value


def metadata(path: FilePath) -> dict[str, str]:
    """Return the metadata in a safetensors file's header, or {} for another format. Raises the errors of `load`.

    For example, `files.metadata("model.safetensors")` may give `{"format": "pt"}`.
    """
    if (kind := detect_kind(path)) != "safetensors":
        return {}
    return _read(path, kind, _safetensors_header)[0].get("__metadata__") or {}


def detect_kind(path: FilePath) -> str:
    """Return "safetensors", "npy", "npz" or "pt", judging by the file's content and not its name."""
    path = os.path.expanduser(path)
    try:
        if Path(path).is_fifo():
            raise InvalidInputError(f"{path} is a pipe; save it to a file first")
        with open(path, "rb") as file:
            start = file.read(32)
        if start.startswith(b"PK") and start[2:4] in (b"\x03\x04", b"\x05\x06"):
            with zipfile.ZipFile(path) as archive:
                members = archive.namelist()
            if any(member.endswith("/data.pkl") for member in members):
                return "pt"
            if all(member.endswith(".npy") for member in members):
                return "npz"
    except FileNotFoundError:
        raise NotFoundError(f"there is no file {path}") from None
    except IsADirectoryError:
        raise InvalidInputError(f"{path} is a folder; name the files in it") from None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
    except zipfile.BadZipFile as error:
        raise CorruptError(f"{path} is a truncated or damaged .npz or .pt file") from error
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start.startswith(b"\x80") and _OLD_TORCH_MAGIC in start:
        return "pt"
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    raise InvalidInputError(f"{path} is {'not a .safetensors, .npy, .npz or .pt file' if start else 'empty'}")


def _read(path: FilePath, kind: str, reader: Callable[[str], Any]) -> Any:
    """Call `reader`, and translate the errors that each library raises for a bad file."""
    try:
        return reader(os.path.expanduser(path))
    except GradStoreError:
        raise
    except Exception as error:
        if "allow_pickle" in str(error):
            raise InvalidInputError(f"{path} holds an array of Python objects, which cannot be stored") from error
        reason = str(error).partition("\n")[0]
        raise CorruptError(f"{path} is a truncated or damaged .{kind} file: {reason}") from error


def _safetensors_header(path: str) -> tuple[dict[str, Any], int]:
    """Return the header and the offset of the data that follows it."""
    import safetensors

    with safetensors.safe_open(path, "numpy"), open(path, "rb") as file:  # safe_open validates the header
        length = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(length)), 8 + length


def _load_safetensors(path: str) -> dict[str, Array]:
    """The library's own NumPy loader lacks the float8 types."""
    (header, start), tensors = _safetensors_header(path), {}
    header.pop("__metadata__", None)
    for name, field in header.items():
        if field["dtype"] not in SAFETENSORS_DTYPES:
            raise InvalidInputError(f"{name!r} in {path} has the packed dtype {field['dtype']}; save it as .pt")
        (begin, end), dtype = field["data_offsets"], DTYPES[SAFETENSORS_DTYPES[field["dtype"]]].numpy
        data = np.fromfile(path, np.uint8, end - begin, offset=start + begin)
        tensors[name] = data.view(dtype).reshape(field["shape"])
    return tensors


def _load_npz(path: str) -> dict[str, Array]:
    """`np.load` would return the tensor "w" for the name "w.npy", if a file has both names."""
    tensors = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                tensors[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
    return tensors


def _load_pt(path: str) -> Any:
    frameworks.builder("torch")  # raises a clear error if PyTorch is not installed
    import torch

    try:
        # Pass an open file: given a path, torch.load would choose the format by the suffix.
        with warnings.catch_warnings(action="ignore"), open(path, "rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InvalidInputError(
            f"{path} holds objects other than tensors, and loading those could run code; save a state_dict"
        ) from error


_LOADERS: dict[str, Callable[[str], Any]] = {
    "safetensors": _load_safetensors,
    "npy": lambda path: np.load(path, allow_pickle=False),
    "npz": _load_npz,
    "pt": _load_pt,
}
