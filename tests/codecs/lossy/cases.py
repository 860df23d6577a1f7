"""Codec lists and helpers for the tests of the lossy codecs."""

import ml_dtypes
import numpy as np

from gradstore import Compressor

FLOATS = [np.dtype(kind) for kind in (np.float32, ml_dtypes.bfloat16, np.float16, np.float64)]
LOSSY = [
    "cast:dtype=bfloat16",
    "cast:dtype=float16",
    "cast:dtype=float8_e4m3fn",
    "quantize:bits=8,block=256",
    "quantize:bits=2,block=256",
    "qsgd:levels=16",
    "sign",
    "ternary",
    "natural",
    "codebook:bins=16",
    "topk:ratio=0.05",
    "threshold:value=0.02",
    "randomk:ratio=0.1",
    "powersgd:rank=2",
    "sketch:ratio=0.2,rows=5",
    "bounded:abs=0.001",
    "bounded:rel=0.05",
    "adaptive:error=0.2",
]


def through(codec, x):
    compressor = Compressor(codec)
    return compressor.decompress(compressor.compress(x))


def wide(x):
    return np.asarray(x).astype(np.float64)


def squared(x):
    return float(np.square(wide(x)).sum())


def relative_error(y, x):
    unit = np.abs(wide(x)).max()
    return (squared(wide(y) / unit - wide(x) / unit) / squared(wide(x) / unit)) ** 0.5
