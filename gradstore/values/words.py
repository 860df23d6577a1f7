"""View arrays as unsigned integers, called words, for hashing and coding. No float arithmetic can change a bit."""

from typing import Any

import numpy as np
from blake3 import blake3

from gradstore.values.dtypes import Array, Spec


def as_words(array: Array, spec: Spec) -> Array:
    """A view of `array` with the words of each element in C order. It keeps the strides and byte order."""
    dtype = spec.dtype
    if dtype.itemsize >= 16 and dtype.name != "complex128":
        words = np.array(array, dtype.numpy, order="C").reshape(-1).view(dtype.word)
        if dtype.name in ("float80", "complex160"):
            words[1::2] &= 0xFFFF  # the padding holds whatever was in memory
        return words
    word = dtype.word.newbyteorder(">") if array.dtype.byteorder == ">" else dtype.word
    return array.view(word) if dtype.itemsize == dtype.word_size else array[..., None].view(word)


def contiguous(words: Array, spec: Spec) -> Array:
    """Words in C order, little-endian and aligned: copied only if necessary."""
    words = np.ascontiguousarray(words, spec.dtype.word)
    return words if words.flags.aligned else words.copy()


def flat_words(array: Array, spec: Spec) -> Array:
    return contiguous(as_words(array, spec), spec).reshape(-1)


def from_words(words: Array, spec: Spec) -> Array:
    """View contiguous `words` as a NumPy array of the dtype and shape in `spec`."""
    return np.ndarray(spec.shape, spec.dtype.numpy, words)


def element_dtype(spec: Spec) -> np.dtype[Any]:
    """A NumPy dtype that holds the bits of one element. Unlike `DType.numpy`, it never needs `ml_dtypes`."""
    return np.dtype(f"<u{spec.dtype.itemsize}") if spec.dtype.itemsize <= 8 else spec.dtype.numpy


def digest_header(spec: Spec) -> bytes:
    """The bytes that are hashed before an array's data."""
    return f"{spec.dtype.name} {','.join(map(str, spec.shape))}\n".encode()


def digest(words: Array, spec: Spec) -> bytes:
    """BLAKE3 of an array's dtype, shape and little-endian C-order bytes."""
    hasher = blake3(digest_header(spec))
    if words.flags.c_contiguous and words.dtype == spec.dtype.word:
        hasher.update(words.reshape(-1).view(np.uint8).data)
    elif words.size:
        options: dict[str, Any] = {"op_flags": ["readonly", "contig"], "op_dtypes": [spec.dtype.word], "order": "C"}
        pieces = np.nditer(words, ["external_loop", "buffered"], buffersize=1 << 18, **options)
        for piece in pieces:
            hasher.update(np.asarray(piece).view(np.uint8).data)
    return hasher.digest()
