"""Write and read the building blocks of chunks: varints, entropy-coded streams, byte planes and number lists."""

import threading

import numpy as np
import zstandard

from gradstore.errors import CorruptError
from gradstore.ipld.link import MAX_BLOCK_BYTES
from gradstore.values.dtypes import Array

# Symbol streams contain no repeated runs, so these parameters reduce zstd to little more than its Huffman coder.
# On such streams, plain level 1 is several times slower and its output is larger.
_HUFFMAN = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7, window_log=17, chain_log=6, search_log=1
)
_MIN_CODED_BYTES = 24
_GAP = np.dtype("<u4")


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.huffman = zstandard.ZstdCompressor(compression_params=_HUFFMAN)
        self.repeats = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def split_into_blocks(data: bytes) -> list[bytes]:
    return [data[at : at + MAX_BLOCK_BYTES] for at in range(0, len(data), MAX_BLOCK_BYTES)]


class Writer:
    """Collects the pieces of a chunk; a `Reader` reads them back in the same order."""

    def __init__(self) -> None:
        self._pieces: list[bytes | memoryview] = []

    def __len__(self) -> int:
        return sum(map(len, self._pieces))

    def finish(self, header: bytes = b"") -> bytes:
        return b"".join([header, *self._pieces])

    def extend(self, other: "Writer") -> None:
        self._pieces += other._pieces

    def put(self, data: bytes) -> None:
        self._pieces.append(data)

    def sized(self, data: bytes | memoryview) -> None:
        """A length, then the bytes."""
        self.varint(len(data))
        self._pieces.append(data)

    def varint(self, *numbers: int) -> None:
        """Unsigned LEB128."""
        data = bytearray()
        for number in numbers:
            while number > 0x7F:
                data.append(number & 0x7F | 0x80)
                number >>= 7
            data.append(number)
        self._pieces.append(bytes(data))

    def array(self, array: Array) -> None:
        """The bytes of a contiguous array."""
        self._pieces.append(array.data.cast("B") if array.size else b"")

    def stream(self, symbols: Array, repeats: bool = False) -> None:
        """A length, then a zstd frame or, if that is no shorter, the plain bytes. `repeats` enables LZ matching."""
        data: bytes | memoryview = symbols.reshape(-1).data
        if len(data) >= _MIN_CODED_BYTES:
            data = min(data, (_contexts.repeats if repeats else _contexts.huffman).compress(data), key=len)
        self.sized(data)

    def planes(self, words: Array) -> None:
        """Byte planes: a stream of the lowest byte of every word, then a stream of the next byte, and so on."""
        flat = words.reshape(-1)
        for byte in range(words.itemsize if words.size else 0):
            self.stream((flat >> 8 * byte).astype(np.uint8))

    def numbers(self, numbers: Array) -> None:
        """Mostly small numbers: a stream of min(number, 255), then the planes of the numbers from 255 up."""
        self.stream(np.minimum(numbers, 255).astype(np.uint8))
        self.planes(numbers[numbers >= 255])

    def indices(self, indices: Array) -> None:
        """Increasing indices into a tile, written as the `numbers` of words skipped before each."""
        self.numbers((np.diff(indices, prepend=-1) - 1).astype(_GAP))


class Reader:
    """Reads what a `Writer` wrote. Every result has exactly the requested length, so kernels need no bounds checks."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._at = 0

    def finish(self) -> None:
        if self._at != len(self._data):
            raise CorruptError(f"a chunk has {len(self._data) - self._at} bytes after its end")

    def take(self, length: int) -> memoryview:
        self._at += length
        if self._at > len(self._data):
            raise CorruptError("a chunk is truncated")
        return self._data[self._at - length : self._at]

    def sized(self, most: int) -> memoryview:
        return self.take(self.varint(most))

    def varint(self, most: int) -> int:
        data, at, number, shift, byte = self._data, self._at, 0, 0, 0x80
        while byte > 0x7F:
            if at == len(data) or shift > 56:
                raise CorruptError("a chunk is truncated")
            byte = data[at]
            at, number, shift = at + 1, number | (byte & 0x7F) << shift, shift + 7
        if number > most:
            raise CorruptError(f"a chunk holds the number {number} where the maximum is {most}")
        self._at = at
        return number

    def array(self, count: int, dtype: np.dtype[np.generic]) -> Array:
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def remainder(self, dtype: np.dtype[np.generic]) -> Array:
        return self.array((len(self._data) - self._at) // dtype.itemsize, dtype)

    def stream(self, count: int) -> Array:
        data: bytes | memoryview = self.sized(count)
        if len(data) < count:
            try:
                if zstandard.frame_content_size(data) != count:
                    raise CorruptError("a stream in a chunk has the wrong length")
                data = _contexts.decompressor.decompress(data, allow_extra_data=False)
            except zstandard.ZstdError as error:
                raise CorruptError(f"a stream in a chunk does not decode: {error}") from error
        return np.frombuffer(data, np.uint8)

    def planes(self, out: Array) -> Array:
        flat = out.reshape(-1)
        for byte in range(out.itemsize if out.size else 0):
            if byte:
                flat |= np.left_shift(self.stream(out.size), 8 * byte, dtype=out.dtype)
            else:
                flat[:] = self.stream(out.size)
        return out

    def numbers(self, count: int, dtype: np.dtype[np.generic]) -> Array:
        small = self.stream(count)
        numbers, large = small.astype(dtype), np.flatnonzero(small == 255)
        numbers[large] = self.planes(np.empty(len(large), dtype))
        return numbers

    def indices(self, count: int, size: int) -> Array:
        indices: Array = np.cumsum(self.numbers(count, _GAP), dtype=np.int64) + np.arange(count)
        if count and indices[-1] >= size:
            raise CorruptError("a chunk holds an index outside its tile")
        return indices
