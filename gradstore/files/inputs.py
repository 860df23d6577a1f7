"""The files that are being stored, and the tensors that lie in them. A tensor is read only when it is encoded."""

import io
import mmap
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from gradstore.errors import (
    ConflictError,
    CorruptError,
    GradStoreError,
    InvalidInputError,
    NotFoundError,
    StorageError,
    natural,
)
from gradstore.values.dtypes import Array, Spec
from gradstore.values.forms import Form, StreamedSource
from gradstore.values.words import element_dtype

FilePath = str | os.PathLike[str]

_MAPPED_BYTES = 1 << 20


class DamagedFileError(CorruptError):
    """The damage is in a user's file, and not in the store."""


class InputFile:
    """A regular file. It is opened for each read, since a folder can have more files than a process may hold open."""

    def __init__(self, path: FilePath) -> None:
        self.path = os.path.expanduser(path)
        self.on_read: Callable[[int], None] = lambda size: None
        with reading(self.path):
            self._status = os.stat(self.path)
        if stat.S_ISDIR(self._status.st_mode):
            raise InvalidInputError(f"{self.path} is a folder; name the files in it")
        if not stat.S_ISREG(self._status.st_mode):
            raise InvalidInputError(f"{self.path} is a pipe or a device; save it to a file first")
        self.size = self._status.st_size

    def read(self, *ranges: tuple[int, int]) -> Array:
        """The bytes of these (offset, size) ranges, joined."""
        data, filled = _new_buffer(sum(size for _, size in ranges)), 0
        for offset, size in ranges:
            filled += self.read_into(data[filled : filled + size], offset)
        if filled != len(data):
            raise DamagedFileError(f"{self.path} is truncated")
        self.on_read(filled)
        return data

    def read_into(self, buffer: Any, offset: int) -> int:
        """Raises ConflictError if the file has changed, so that no version mixes two states of it."""
        with reading(self.path), open(self.path, "rb") as stream:
            stream.seek(offset)
            count, now = stream.readinto(buffer), os.fstat(stream.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
            raise ConflictError(f"{self.path} changed while it was being read; try again once it is complete")
        return count

    @contextmanager
    def parse(self, kind: str, start: int = 0, size: int | None = None) -> Iterator[IO[bytes]]:
        """Yields the file, or a part of it, as a stream. The error of a parser in the block is reported as damage.

        The stream holds no file descriptor, and stays usable after the block.
        """
        try:
            yield io.BufferedReader(_Window(self, start, self.size if size is None else size))
        except GradStoreError:
            raise
        except Exception as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise DamagedFileError(f"{self.path} is a truncated or damaged .{kind} file: {reason:.200}") from error


def _new_buffer(size: int) -> Array:
    """A large buffer is mapped, so that freeing it returns it. Otherwise malloc keeps tens of MB for each thread."""
    if size < _MAPPED_BYTES:
        return np.empty(size, np.uint8)
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)


@dataclass
class Checkpoint:
    """The files of one version."""

    path: Path
    """The folder, or the first file."""
    files: dict[str, InputFile]
    """By their names in the folder."""
    is_folder: bool
    """False for a file that is stored by itself. Shards come back as a folder."""
    empty_folders: list[str] = field(default_factory=list)
    step: int | None = None
    """The number in the folder's name."""
    suffix: str = ""
    """The suffix of the folder's name. Lightning, for example, writes a sharded checkpoint as the folder last.ckpt."""
    keys: set[object] = field(default_factory=set)
    """For files that were named directly, the keys at the top of their trees."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


class _Window(io.RawIOBase):
    def __init__(self, file: InputFile, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, natural(start), size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        count = self._file.read_into(memoryview(buffer)[: self._size - self._position], self._start + self._position)
        self._position += count
        return count


@contextmanager
def reading(path: FilePath) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise NotFoundError(f"there is no file {path}") from None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error


class Extent(NamedTuple):
    """Where a file holds exactly the bytes of an array: little-endian, and without gaps."""

    file: InputFile
    offset: int
    axes: tuple[int, ...] = ()
    """The array's axes from the outermost in the file to the innermost. Empty for C order."""


@dataclass(frozen=True, slots=True)
class FileTensor(StreamedSource):
    extents: tuple[Extent | None, ...] = (None,)
    """For each stored array, its extent if it has one. A slice with gaps, for example, has none."""


class Region(NamedTuple):
    """Bytes of a file in which tensors lie."""

    file: InputFile
    offset: int
    size: int
    decode: Callable[[], Array] | None = None
    """Returns the bytes, if the file does not hold them as they are: if they are compressed or big-endian."""

    def tensor(self, spec: Spec, start: int = 0, strides: Sequence[int] | None = None) -> FileTensor:
        """The tensor that begins `start` bytes into the region. `strides` count elements, and default to C order."""
        shape, itemsize = tuple(map(natural, spec.shape)), spec.dtype.itemsize
        steps = _dense_strides(shape, range(len(shape))) if strides is None else list(map(natural, strides))
        last = sum((length - 1) * step for length, step in zip(shape, steps, strict=True))
        size = (last + 1) * itemsize if spec.nbytes else 0
        if self.offset < 0 or (not self.decode and self.offset + self.size > self.file.size):
            raise ValueError("it ends before its data does")
        if size and natural(start) + size > self.size:
            raise ValueError(f"a tensor of {spec} does not fit into its {self.size} bytes")

        def load() -> list[Array]:
            if not size:
                return [np.empty(shape, element_dtype(spec))]
            data = self.decode()[start:] if self.decode else self.file.read((self.offset + start, size))
            return [np.ndarray(shape, element_dtype(spec), data, strides=[step * itemsize for step in steps])]

        extent = None
        for axes in ((), tuple(sorted(range(len(shape)), key=lambda axis: -steps[axis]))):
            dense = _dense_strides(shape, axes or range(len(shape)))
            if all(length == 1 or step == wanted for length, step, wanted in zip(shape, steps, dense, strict=True)):
                extent = Extent(self.file, self.offset + start, axes) if size and not self.decode else None
                break
        return FileTensor(Form("dense", spec.dtype, shape), load, extents=(extent,))


def _dense_strides(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(axes):
        strides[axis], step = step, step * shape[axis]
    return strides
