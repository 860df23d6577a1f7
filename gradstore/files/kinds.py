"""Tell the kinds of tensor file apart: by content for reading, by name for writing."""

import os
import zipfile
from pathlib import Path

from gradstore.errors import CorruptError, InvalidInputError, NotFoundError, StorageError

FilePath = str | os.PathLike[str]

_SUFFIXES = {".safetensors": "safetensors", ".npy": "npy", ".npz": "npz", ".pt": "pt", ".pth": "pt"}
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


def kind_of(path: FilePath) -> str:
    """One of "safetensors", "npy", "npz" and "pt", told by the file's content and not its name."""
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
        raise CorruptError(f"{path} is a cut or damaged .npz or .pt file") from error
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start.startswith(b"\x80") and _OLD_TORCH_MAGIC in start:
        return "pt"
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    raise InvalidInputError(f"{path} is {'not a .safetensors, .npy, .npz or .pt file' if start else 'empty'}")


def kind_for(path: FilePath) -> str:
    """The kind of file that `save` writes under this name."""
    if (suffix := Path(path).suffix.lower()) not in _SUFFIXES:
        raise InvalidInputError(f"cannot tell what to write to {path}; end its name in {', '.join(_SUFFIXES)}")
    if not os.path.isdir(Path(path).parent) or os.path.isdir(path):
        raise InvalidInputError(f"cannot write {path}: it is a folder, or its folder does not exist")
    return _SUFFIXES[suffix]
