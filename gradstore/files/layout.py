"""The *layout* of stored files: what a version needs besides its tensors to write its files again, byte for byte.

A file is a series of tensors with other bytes between them: headers, pickles, padding, or a whole file of another
kind. The tensors are in the version's value. The layout is an attachment that holds those other bytes in pieces, and
an index that says where each tensor goes. So nothing in a file has to be understood in order to come back.
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from gradstore.errors import CorruptError, FormatVersionError, natural, parsing, typed
from gradstore.files.inputs import Checkpoint, FileTensor, InputFile
from gradstore.values.dtypes import DTYPES, Array
from gradstore.values.forms import Form, Source, StreamedSource
from gradstore.values.schema import Schema
from gradstore.values.tree import flatten

ATTACHMENT = "gradstore.files"
INDEX = "index"
FORMAT = 1
PIECE_BYTES = 16 << 20


class Placement(NamedTuple):
    """Where a file holds one stored array of the version's value."""

    offset: int
    size: int
    name: str
    part: int
    """Which of the tensor's stored arrays it is: 0 unless the tensor is sparse or quantized."""
    axes: tuple[int, ...]


class StoredFile(NamedTuple):
    kind: str
    """The format in which it was read, or "bytes"."""
    size: int
    placements: list[Placement]


def describe(value: Any, checkpoint: Checkpoint, kinds: Mapping[str, str]) -> dict[str, Source | Array]:
    """The layout of a checkpoint whose tensors are in `value`. `kinds` has the format of each file."""
    flat = flatten(value)
    found: dict[InputFile, list[Placement]] = defaultdict(list)
    for name, tensor in zip(Schema(flat.tokens).tensors, flat.tensors, strict=True):
        for part, extent in enumerate(tensor.extents if isinstance(tensor, FileTensor) else ()):
            if extent:
                size = tensor.form.arrays[part].nbytes
                found[extent.file].append(Placement(extent.offset, size, name, part, extent.axes))
    stored, pieces = {}, {}
    for name, file in checkpoint.files.items():
        placements, end = [], 0
        for placement in sorted(found[file], key=lambda each: (each.offset, -each.size)):
            if placement.offset >= end:  # tied weights, and other views of one storage, overlap
                placements.append(placement)
                end = placement.offset + placement.size
        stored[name] = StoredFile(kinds[name], file.size, placements)
        for number, ranges in enumerate(_pieces(stored[name])):
            form = Form("dense", DTYPES["uint8"], (sum(size for _, size in ranges),))
            pieces[piece_name(number, name)] = StreamedSource(form, partial(_read_piece, file, ranges))
    index = {"format": FORMAT, "files": stored, "folders": checkpoint.empty_folders if checkpoint.is_folder else None}
    if is_file_suffix(checkpoint.suffix):
        index["suffix"] = checkpoint.suffix
    return {INDEX: np.frombuffer(json.dumps(index, separators=(",", ":")).encode(), np.uint8), **pieces}


def piece_name(number: int, file_name: str) -> str:
    return f"{number}/{file_name}"


def is_file_suffix(suffix: str) -> bool:
    """True for ".ckpt" or ".json", and false for the end of a name such as "Qwen2.5-7B" or "model.v2"."""
    return suffix[1:].isalpha()


def _read_piece(file: InputFile, ranges: list[tuple[int, int]]) -> list[Array]:
    return [file.read(*ranges)]


def _pieces(file: StoredFile) -> Iterator[list[tuple[int, int]]]:
    """The bytes that no tensor covers, as (offset, size) ranges, in pieces of `PIECE_BYTES` and a shorter last one."""
    ranges, room, start = [], PIECE_BYTES, 0
    for stop, skipped in [*((each.offset, each.size) for each in file.placements), (file.size, 0)]:
        while start < stop:
            ranges.append((start, size := min(stop - start, room)))
            start, room = start + size, room - size
            if not room:
                yield ranges
                ranges, room = [], PIECE_BYTES
        start += skipped
    if ranges:
        yield ranges


class Layout:
    """A stored layout. It comes from whoever wrote the store, so every name and size is checked."""

    def __init__(self, leaves: Mapping[str, Any], where: str) -> None:
        self._leaves, self._what = leaves, f"the list of files of {where}"
        with parsing(self._what):
            try:
                index = json.loads(leaves[INDEX].load()[0].tobytes())
            except RecursionError:
                raise ValueError("it is nested too deeply") from None
            if index["format"] > FORMAT:
                raise FormatVersionError(f"a newer release stored the files of {where}; upgrade gradstore")
            self.is_folder = index["folders"] is not None
            self.suffix = typed(index.get("suffix", ""), str)
            self.empty_folders = list(map(_checked_name, index["folders"] or ()))
            self.files = {
                _checked_name(name): StoredFile(typed(kind, str), natural(size), [Placement(*each) for each in placed])
                for name, (kind, size, placed) in index["files"].items()
            }
            if not self.is_folder and len(self.files) != 1:
                raise ValueError("it has neither one file nor a folder")

    def write(self, name: str, tensors: Mapping[str, Any], path: Path, on_write: Callable[[int], None]) -> None:
        """Write the file `name` to `path`, with one tensor in memory at a time."""
        file, end = self.files[name], 0
        others = _ByteQueue(self._leaves, name)
        with parsing(self._what), path.open("wb") as stream:
            for offset, size, tensor, part, axes in [*file.placements, Placement(file.size, 0, "", 0, ())]:
                for data in others.take(natural(offset - end)):
                    on_write(stream.write(data))
                if size and write_array(stream, tensors[tensor].load()[part], axes, on_write) != size:
                    raise CorruptError(f"{self._what} has the wrong size for {tensor!r:.80}")
                end = offset + size


class _ByteQueue:
    """The bytes of one file that belong to no tensor, in order."""

    def __init__(self, leaves: Mapping[str, Any], name: str) -> None:
        self._leaves, self._name, self._number, self._rest = leaves, name, 0, memoryview(b"")

    def take(self, size: int) -> Iterator[memoryview]:
        while size:
            if not self._rest:
                self._rest = self._leaves[piece_name(self._number, self._name)].load()[0].data.cast("B")
                self._number += 1
            data, self._rest = self._rest[:size], self._rest[size:]
            size -= len(data)
            yield data


def write_array(stream: Any, array: Array, axes: Any = (), on_write: Callable[[int], None] = lambda size: None) -> int:
    """Write the elements in the order of `axes`, or in C order, without copying the whole array. Returns the size."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for block in np.nditer(array.transpose(axes) if axes else array, flags, order="C", buffersize=1 << 20):
        on_write(stream.write(np.ascontiguousarray(block).view(np.uint8).data))
    return array.nbytes


def _checked_name(name: str) -> str:
    path = PurePath(typed(name, str))  # on Windows, it also splits at backslashes and finds drives
    if b"\0" in os.fsencode(name) or path.anchor or ".." in path.parts or list(path.parts) != name.split("/"):
        raise ValueError(f"{name!r:.80} does not name a file inside a folder")
    return name
