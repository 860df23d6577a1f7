"""Read tensor files, without running any code that they contain."""

import copy
import json
import zipfile
from collections.abc import Callable
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from gradstore.errors import InvalidInputError
from gradstore.files.archives import data_offset
from gradstore.files.inputs import FilePath, FileTensor, InputFile, Region
from gradstore.files.kinds import tensor_kind
from gradstore.files.torch_save import read_torch_save
from gradstore.runtime.text import listed
from gradstore.values import frameworks
from gradstore.values.dtypes import DTYPES, Array, Spec, from_numpy
from gradstore.values.forms import Form, Source, to_numpy
from gradstore.values.tree import flatten
from gradstore.values.words import flat_words

FP4_PAIR = "float4_e2m1fn_x2"
SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": FP4_PAIR,
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}


class Contents(NamedTuple):
    """What a file holds, found from its headers alone."""

    tree: Any
    """Its value, with a `FileTensor` for each tensor."""
    unknown: set[str]
    """The classes, functions and dtypes that the tree only outlines."""
    metadata: dict[str, str]


def load(path: FilePath) -> Any:
    """Return the value in a .safetensors, .npy, .npz or `torch.save` file. The format is detected from the content.

    The tensors of a `torch.save` file are PyTorch's, and the others NumPy's. A Namespace becomes a dict, and a path, a
    dtype or a device becomes text, so that `Store.put` accepts the result. `files.put` keeps such objects as they are.

    Raises NotFoundError for a missing file, CorruptError for a damaged one, and InvalidInputError for an unknown
    format or for objects of other classes.

        store.put(files.load("step-1.safetensors"), ref="run")
    """
    kind = tensor_kind(file := InputFile(path))
    contents = read_contents(file, kind)
    if contents.unknown:
        raise InvalidInputError(
            f"{path} holds {listed(sorted(contents.unknown)):.300}, which cannot be loaded as plain data; "
            "`gradstore put` and `files.put` store such a file as it is"
        )
    make = frameworks.builder("torch") if kind == "pt" else _to_numpy if kind == "safetensors" else to_numpy
    return _loaded(contents.tree, make)


def metadata(path: FilePath) -> dict[str, str]:
    """Return the metadata in a safetensors file's header, or {} for another format. Raises the errors of `load`.

    For example, `files.metadata("model.safetensors")` may give `{"format": "pt"}`.
    """
    return _read_safetensors(file).metadata if tensor_kind(file := InputFile(path)) == "safetensors" else {}


def read_contents(file: InputFile, kind: str) -> Contents:
    if kind == "safetensors":
        contents = _read_safetensors(file)
    elif kind == "pt":
        contents = Contents(*read_torch_save(file), {})
    else:
        contents = Contents(_read_npy(file) if kind == "npy" else _read_npz(file), set(), {})
    flatten(contents.tree, file.path)  # refuses what `put` would refuse, with the file's name in the message
    return contents


def build_tensor(source: Source, make: frameworks.Builder) -> Any:
    """Load a tensor, and give it to a framework's builder."""
    arrays = map(flat_words, source.load(), source.form.arrays)
    return make(source.form, [np.require(words, requirements="W") for words in arrays])


def _loaded(tree: Any, make: frameworks.Builder) -> Any:
    if isinstance(tree, dict):
        mapping = copy.copy(tree)  # keeps the type, and a state dict's `_metadata`
        for key, child in tree.items():
            mapping[key] = _loaded(child, make)
        return mapping
    if isinstance(tree, list | tuple):
        return type(tree)(_loaded(child, make) for child in tree)
    return build_tensor(tree, make) if isinstance(tree, Source) else tree


def _to_numpy(form: Form, arrays: Any) -> Array:
    """NumPy has no pairs of FP4 values, so each value gets a byte."""
    array = to_numpy(form, arrays)
    if form.dtype.name != FP4_PAIR:
        return array
    values = np.stack([array & 15, array >> 4], -1).reshape(*form.shape[:-1], 2 * form.shape[-1])
    return values.view(DTYPES["float4_e2m1fn"].numpy)


def _read_safetensors(file: InputFile) -> Contents:
    """The library validates the header. Its own loaders lack dtypes, or keep the whole file mapped."""
    import safetensors

    with file.parse("safetensors") as stream, safetensors.safe_open(file.path, "numpy"):
        start = 8 + int.from_bytes(stream.read(8), "little")
        header, data = json.loads(stream.read(start - 8)), Region(file, start, file.size - start)
        contents = Contents({}, set(), header.pop("__metadata__", None) or {})
        for name, field in header.items():
            (begin, end), shape, dtype = field["data_offsets"], field["shape"], SAFETENSORS_DTYPES.get(field["dtype"])
            if dtype == FP4_PAIR and shape[-1] % 2 == 0:
                shape[-1] //= 2
            elif dtype in (FP4_PAIR, None):
                contents.unknown.add(f"packed {field['dtype']} values")
                dtype, shape = "bits8", [end - begin]
            contents.tree[name] = data.tensor(Spec(DTYPES[dtype], tuple(shape)), begin)
        return contents


def _read_npy(file: InputFile) -> FileTensor:
    def load() -> list[Array]:
        with file.parse("npy") as stream:
            return _read_array(file, stream)

    with file.parse("npy") as stream:
        return _array(file, stream, Region(file, 0, file.size), load)


def _read_npz(file: InputFile) -> dict[str, FileTensor]:
    """`np.load` would return the tensor "w" for the name "w.npy", if a file has both names."""

    def load(member: zipfile.ZipInfo) -> list[Array]:
        with file.parse("npz"), archive.open(member) as array:
            return _read_array(file, array)

    tensors = {}
    with file.parse("npz") as stream:
        archive = zipfile.ZipFile(stream)
        for member in archive.infolist():
            is_stored = member.compress_type == zipfile.ZIP_STORED
            region = Region(file, data_offset(stream, member), member.file_size) if is_stored else None
            with archive.open(member) as array:
                tensors[member.filename.removesuffix(".npy")] = _array(file, array, region, partial(load, member))
    return tensors


def _read_array(file: InputFile, stream: Any) -> list[Array]:
    array = np.lib.format.read_array(stream, allow_pickle=False)
    file.on_read(array.nbytes)
    return [array]


def _array(file: InputFile, stream: IO[bytes], region: Region | None, load: Callable[[], list[Array]]) -> FileTensor:
    """Describe the .npy data in `stream`. `region` is its place in the file, unless it is compressed."""
    is_short = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    if dtype.kind not in "biufc":
        what = "Python objects" if dtype.hasobject else dtype
        raise InvalidInputError(f"{file.path} holds an array of {what!s:.80}, which cannot be stored")
    spec = Spec(from_numpy(dtype), shape)
    extent = region.tensor(spec, stream.tell()).extents[0] if region else None
    if extent and is_fortran:
        extent = extent._replace(axes=tuple(reversed(range(len(shape)))))
    is_stored_as_it_is = dtype.byteorder != ">" and dtype.char not in "gG"  # a long double loses its padding
    return FileTensor(Form("dense", *spec), load, extents=(extent if is_stored_as_it_is else None,))
