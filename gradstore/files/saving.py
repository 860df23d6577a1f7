"""Save values as tensor files."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gradstore.codecs import tiles
from gradstore.errors import InvalidInputError
from gradstore.files.loading import SAFETENSORS_DTYPES, FilePath
from gradstore.runtime.disk import replacing
from gradstore.values import frameworks
from gradstore.values.dtypes import Array
from gradstore.values.schema import Schema
from gradstore.values.tree import flatten

_KINDS = {".safetensors": "safetensors", ".npy": "npy", ".npz": "npz", ".pt": "pt", ".pth": "pt"}


def save(value: Any, path: FilePath, *, metadata: Mapping[str, str] | None = None) -> list[str]:
    """Write an array or a tree to `path` atomically, in the format that the suffix names.

    Only .pt keeps the tree and its scalars. The other formats hold tensors by name, and the result lists the names of
    the scalars that were left out. `metadata` goes into a safetensors header.

    Raises InvalidInputError if the format cannot hold the value, and StorageError if writing fails.

        files.save(store.get("run@7"), "step-7.safetensors")
    """
    if metadata is not None and not is_metadata(metadata):
        raise InvalidInputError(f"metadata must be a dict from text to text, not {metadata!r:.80}")
    kind, flat = kind_to_write(path), flatten(value)
    schema, make = Schema(flat.tokens), frameworks.builder("torch" if kind == "pt" else "numpy")
    tensors = {}
    for name, source in zip(schema.tensors, flat.tensors, strict=True):
        matrices = zip(map(tiles.as_matrix, source.load(), source.form.arrays), source.form.arrays, strict=True)
        tensors[name] = make(
            source.form, [np.require(matrix, spec.dtype.word, ["C", "W"]) for matrix, spec in matrices]
        )
    with replacing(path) as partial:
        if kind == "pt":
            import torch

            with partial.open("wb") as file:
                torch.save(schema.build(tensors | dict(zip(schema.scalars, flat.scalars, strict=True))), file)
        else:
            _check_format_can_hold(tensors, kind, path)
            _save_tensors(tensors, kind, partial, metadata)
    return [] if kind == "pt" else list(schema.scalars)


def kind_to_write(path: FilePath) -> str:
    """Return the format that the suffix of `path` names, and check that its folder exists."""
    target = Path(os.path.expanduser(path))
    if target.suffix.lower() not in _KINDS:
        raise InvalidInputError(f"cannot tell which format to write to {path}; end its name in {', '.join(_KINDS)}")
    if not os.path.isdir(target.parent) or os.path.isdir(target):
        raise InvalidInputError(f"cannot write {path}: it is a folder, or its folder does not exist")
    return _KINDS[target.suffix.lower()]


def is_metadata(metadata: object) -> bool:
    """Whether `metadata` fits into a safetensors header."""
    return isinstance(metadata, Mapping) and all(_is_utf8(text) for pair in metadata.items() for text in pair)


def _is_utf8(text: object) -> bool:
    return isinstance(text, str) and text.encode(errors="ignore").decode() == text


def _check_format_can_hold(tensors: dict[str, Array], kind: str, path: FilePath) -> None:
    if kind == "npy" and len(tensors) != 1:
        raise InvalidInputError(f"{path} can hold one tensor, not {len(tensors)}; pick one, or write .npz")
    for name, array in tensors.items():
        if kind == "safetensors":
            fits, other = array.dtype.name in SAFETENSORS_DTYPES.values(), ".npz or .pt"
        else:
            fits, other = array.dtype.type.__module__ == "numpy", ".safetensors or .pt"
        if not fits:
            raise InvalidInputError(f"a .{kind} file cannot hold {name!r}, which is {array.dtype}; write {other}")
        if kind != "npy" and (name == "__metadata__" or "\0" in name or not _is_utf8(name)):
            raise InvalidInputError(f"a .{kind} file cannot hold the name {name!r}; write .pt")


def _save_tensors(tensors: dict[str, Array], kind: str, path: Path, metadata: Mapping[str, str] | None) -> None:
    if kind == "safetensors":
        import safetensors.numpy

        path.touch()
        mode = path.stat().st_mode
        try:
            safetensors.numpy.save_file(tensors, path, dict(metadata) if metadata else None)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        path.chmod(mode)  # the library makes the file private, whatever the umask
    elif kind == "npy":
        with path.open("wb") as file:
            np.save(file, next(iter(tensors.values())))
    else:
        # np.savez would mistake tensors named "file" or "allow_pickle" for its own arguments.
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in tensors.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
