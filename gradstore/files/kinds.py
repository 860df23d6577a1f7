"""Tell a file's format from its content, and name the formats that gradstore cannot read as tensors."""

import zipfile

from gradstore.errors import InvalidInputError
from gradstore.files.inputs import InputFile

TENSOR_KINDS = ("safetensors", "npy", "npz", "pt")

_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_OLD_TORCH_MARKS = (b"\x8a\x0a" + _OLD_TORCH_MAGIC.to_bytes(10, "little"), b"L%dL" % _OLD_TORCH_MAGIC)
_BY_START = {
    b"\x93NUMPY": "npy",
    b"version https://git-lfs": "a Git LFS pointer, whose data `git lfs pull` fetches",
    b"GGUF": "a GGUF model",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "a gzip archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"\xfd7zXZ": "an xz archive",
    **{bytes([0x80, protocol]): "a pickle that torch.save did not write" for protocol in range(2, 6)},
}
_BY_MEMBER = {
    "archive_format": "a torch.export archive",
    "serialized_exported_program.json": "a torch.export archive",
    "constants.pkl": "a TorchScript archive",
    ".data/extern_modules": "a torch.package archive",
    "data.pkl": "pt",
    "model.weights.h5": "a Keras model",
}
_BY_SUFFIX = {".onnx": "an ONNX model", ".msgpack": "a MessagePack file", ".pb": "a protocol buffer"}


def kind_of(file: InputFile) -> str:
    """One of `TENSOR_KINDS`, "distcp", a description such as "a GGUF model", or "" for an unknown format."""
    if file.path.endswith(".distcp"):
        return "distcp"
    with file.parse("npz or .pt") as stream:
        start = stream.read(512)
        if start[:4] in (b"PK\x03\x04", b"PK\x05\x06"):
            with zipfile.ZipFile(stream) as archive:
                return _zip_kind(archive.infolist())
    if start[:1] in (b"\x80", b"L") and any(mark in start[:32] for mark in _OLD_TORCH_MARKS):
        return "pt"
    if is_safetensors(start):
        return "safetensors"
    if start[257:262] == b"ustar":
        return "a tar archive"
    by_suffix = next((kind for suffix, kind in _BY_SUFFIX.items() if file.path.endswith(suffix)), "")
    return next((kind for mark, kind in _BY_START.items() if start.startswith(mark)), by_suffix)


def is_safetensors(start: bytes) -> bool:
    """Whether these bytes begin with the length of a safetensors header, and with its JSON."""
    return start[4:9] == b"\0\0\0\0{"


def _zip_kind(members: list[zipfile.ZipInfo]) -> str:
    if all(member.filename.endswith(".npy") for member in members):
        return "npz"
    names = {member.filename.split("/", 1)[-1] for member in members}  # PyTorch puts all members into one folder
    kind = next((kind for name, kind in _BY_MEMBER.items() if name in names), "a zip archive")
    # zipfile reads the last of several archives that follow each other, and its members begin far into the file.
    return "distcp" if kind == "pt" and min(member.header_offset for member in members) else kind


def tensor_kind(file: InputFile) -> str:
    """Like `kind_of`, but raises InvalidInputError unless the file holds tensors and can be read by itself."""
    if (kind := kind_of(file)) in TENSOR_KINDS:
        return kind
    if kind == "distcp":
        raise InvalidInputError(f"{file.path} is one part of a PyTorch distributed checkpoint; put its whole folder")
    if not file.size:
        raise InvalidInputError(f"{file.path} is empty")
    raise InvalidInputError(
        f"{file.path} is {kind}{', ' * bool(kind)}not a .safetensors, .npy, .npz or torch.save file; "
        "to keep it as bytes, put a folder that holds it"
    )
