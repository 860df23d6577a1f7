"""The element types that can be stored, and the dtype and shape of a stored array."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from gradstore.errors import FormatVersionError, InvalidInputError

Array = npt.NDArray[Any]

# NumPy's longdouble is x87's 80-bit float in 16 bytes, IEEE's 128-bit float, or just a double.
_LONG_DOUBLES = {63: ("float80", "complex160"), 112: ("float128", "complex256")}
_IN_NEWER_ML_DTYPES = ("bcomplex32", "complex32", "float8_e5m3fnu", "int1", "uint1")


@dataclass(frozen=True, slots=True, eq=False)
class DType:
    """An element type. Codecs see its elements as one or more unsigned little-endian words."""

    name: str
    itemsize: int
    word_size: int
    is_float: bool = False
    mantissa: int = 0
    """The mantissa bits of float32, bfloat16 and float16, which have kernels of their own; 0 for other types."""

    @property
    def word(self) -> np.dtype[Any]:
        return _WORDS[self.word_size]

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype. A type that only PyTorch has maps to unsigned integers."""
        return _numpy_dtype(self)


class Spec(NamedTuple):
    """The dtype and shape of a stored array."""

    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


def _table() -> dict[str, DType]:
    float8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e5m3fnu", "e8m0fnu")
    small_floats = ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", *(f"float8_{name}" for name in float8)]
    packed = ("bits8", "bits1x8", "bits2x4", "bits4x2", "float4_e2m1fn_x2")
    quantized = ("qint8", "quint8", "quint4x2", "quint2x4")
    dtypes = [
        DType("float32", 4, 4, True, mantissa=23),
        DType("bfloat16", 2, 2, True, mantissa=7),
        DType("float16", 2, 2, True, mantissa=10),
        DType("float64", 8, 8, True),
        DType("float80", 16, 8, True),
        DType("float128", 16, 8, True),
        DType("bcomplex32", 4, 2, True),
        DType("complex32", 4, 2, True),
        DType("complex64", 8, 4, True),
        DType("complex128", 16, 8, True),
        DType("complex160", 32, 8, True),
        DType("complex256", 32, 8, True),
        DType("bits16", 2, 2),
        DType("qint32", 4, 4),
        *(DType(name, 1, 1, True) for name in small_floats),
        *(DType(name, 1, 1) for name in ("bool", *packed, *quantized)),
        *(DType(f"{sign}int{bits}", 1, 1) for sign in ("", "u") for bits in range(1, 9)),
        *(DType(f"{sign}int{8 * size}", size, size) for sign in ("", "u") for size in (2, 4, 8)),
    ]
    return {dtype.name: dtype for dtype in dtypes}


DTYPES = _table()
_WORDS: dict[int, np.dtype[Any]] = {size: np.dtype(f"<u{size}") for size in (1, 2, 4, 8)}


def stored_dtype(name: str) -> DType:
    """The type whose name in a schema is `name`."""
    if name not in DTYPES:
        raise FormatVersionError(f"this release does not know the dtype {name!r}; upgrade gradstore")
    return DTYPES[name]


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType:
    """The stored type of a NumPy dtype, in either byte order."""
    name = dtype.name
    if dtype.type in (np.longdouble, np.clongdouble):
        name = _long_double_names()[dtype.kind == "c"]
    if name not in DTYPES:
        raise InvalidInputError(f"its dtype, {dtype}, is not numeric")
    return DTYPES[name]


def _long_double_names() -> tuple[str, str]:
    return _LONG_DOUBLES.get(np.finfo(np.longdouble).nmant, ("float64", "complex128"))


@cache
def _numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype.name in ("float80", "float128", "complex160", "complex256"):
        if dtype.name not in _long_double_names():
            raise InvalidInputError(f"NumPy has no {dtype.name} on this machine")
        return np.dtype(np.clongdouble if dtype.name.startswith("complex") else np.longdouble)
    if hasattr(np, dtype.name):
        return np.dtype(dtype.name)
    import ml_dtypes  # slow to import, and most stores never need it

    if dtype.name in _IN_NEWER_ML_DTYPES and not hasattr(ml_dtypes, dtype.name):
        raise InvalidInputError(f"the dtype {dtype.name} needs ml_dtypes 0.7 or later, not {ml_dtypes.__version__}")
    return np.dtype(getattr(ml_dtypes, dtype.name, dtype.word))
