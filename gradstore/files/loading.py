"""Load tensor files, running no code from them."""

import json
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradstore.errors import CorruptError, GradStoreError, InvalidInputError
from gradstore.files.kinds import SAFETENSORS_DTYPES, FilePath, kind_of
from gradstore.values import frameworks
from gradstore.values.dtypes import DTYPES, Array
from gradstore.values.tree import flatten


def load(path: FilePath) -> Any:
    """The value in a file, ready for `put`. No code in the file is run."""
    kind = kind_of(path)
    with _reading(path, kind):
        value = _LOADERS[kind](path)
    flatten(value, str(path))  # refuses what `put` would, and names the file
    return value


def metadata(path: FilePath) -> dict[str, str]:
    """The free text in the header of a safetensors file; empty for other files."""
    if (kind := kind_of(path)) != "safetensors":
        return {}
    with _reading(path, kind):
        return _safetensors_header(path)[0].get("__metadata__") or {}


@contextmanager
def _reading(path: FilePath, kind: str) -> Iterator[None]:
    try:
        yield
    except GradStoreError:
        raise
    except Exception as error:  # each library has its own errors for a damaged file
        if "allow_pickle" in str(error):
            raise InvalidInputError(f"{path} holds an array of Python objects, which cannot be stored") from error
        raise CorruptError(f"{path} is a cut or damaged .{kind} file: {str(error).partition(chr(10))[0]}") from error


def _safetensors_header(path: FilePath) -> tuple[dict[str, Any], int]:
    import safetensors

    with safetensors.safe_open(path, "numpy"), open(path, "rb") as file:  # the library checks the header
        length = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(length)), 8 + length


def _load_safetensors(path: FilePath) -> dict[str, Array]:
    """The library's own NumPy loader lacks the float8 types."""
    (header, start), tensors = _safetensors_header(path), {}
    header.pop("__metadata__", None)
    with open(path, "rb") as file:
        for name, field in header.items():
            if field["dtype"] not in SAFETENSORS_DTYPES:
                raise InvalidInputError(f"{name!r} in {path} has the packed dtype {field['dtype']}; save it as .pt")
            begin, end = field["data_offsets"]
            file.seek(start + begin)
            dtype = DTYPES[SAFETENSORS_DTYPES[field["dtype"]]].numpy
            tensors[name] = np.fromfile(file, np.uint8, end - begin).view(dtype).reshape(field["shape"])
    return tensors


def _load_npz(path: FilePath) -> dict[str, Array]:
    """Asked for "w.npy", np.load gives the tensor "w" if there is one."""
    tensors = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                tensors[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
    return tensors


def _load_pt(path: FilePath) -> Any:
    frameworks.builder("torch")
    import torch

    try:
        # Given a name, torch would trust its suffix.
        with warnings.catch_warnings(action="ignore"), open(path, "rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InvalidInputError(
            f"{path} holds objects other than tensors, and loading those could run code; save a state_dict"
        ) from error


_LOADERS: dict[str, Callable[[FilePath], Any]] = {
    "safetensors": _load_safetensors,
    "npy": lambda path: np.load(path, allow_pickle=False),
    "npz": _load_npz,
    "pt": _load_pt,
}
