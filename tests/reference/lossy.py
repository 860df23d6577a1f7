"""Lossy payloads."""

import math

import ml_dtypes
import numpy as np

from tests.reference import chunks

INTEGERS = {"bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"}


def parts(pieces):
    found = {}
    for _ in range(pieces.varint()):
        name, dtype = pieces.sized().decode(), pieces.sized().decode()
        shape = [pieces.varint() for _ in range(pieces.varint())]
        element, _, _, slices = chunks.layout(dtype, shape)
        if math.prod(shape) * element.itemsize <= 32:
            found[name] = pieces.words(math.prod(shape), element).reshape(shape)
        elif dtype in INTEGERS:
            found[name] = chunks.integers(pieces, math.prod(shape)).astype(element).reshape(shape)
        else:
            found[name] = chunks.exact_array([pieces.sized() for _ in slices], dtype, shape, [], set())
    return found


def splitmix(seed, number):
    z = (int(seed) + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def double(array):
    return array.astype(np.float64)


def cast(size, values, scale=None):
    return values.astype(np.float32) if scale is None else double(values) * scale


def quantize(size, codes, block, scale, zero_point):
    blocks = np.arange(size) // block
    return (double(zero_point)[blocks] + double(scale)[blocks] * codes.ravel()).astype(scale.dtype)


def natural(size, signs, exponents):
    values = double(signs)
    values[signs != 0] *= [2.0 ** int(exponent) for exponent in exponents]
    return values


def randomk(size, seed, values):
    taken = set()
    for number, last in enumerate(range(size - len(values), size)):
        drawn = splitmix(seed, number) % (last + 1)
        taken.add(last if drawn in taken else drawn)
    return sorted(taken), double(values) * (size / len(values))


def powersgd(size, p, q):
    return sum(np.outer(*pair) for pair in zip(double(p).T, double(q).T, strict=True)).astype(p.dtype)


def sketch(size, seed, table):
    rows, columns = table.shape
    slots = np.array([splitmix(seed, number) % (2 * columns) for number in range(rows * size)]).reshape(rows, size)
    guesses = np.sort(np.take_along_axis(table, slots // 2, 1) * (1 - slots % 2 * 2).astype(table.dtype), axis=0)
    return (guesses[rows // 2] if rows % 2 else guesses[rows // 2 - 1] / 2 + guesses[rows // 2] / 2) + 0.0


def bounded(size, codes, base=None, step=None, stride=None, width=None, centre=None, negative=None):
    if step is not None:
        return (codes + (0 if base is None else np.rint(np.clip(double(base) / step, -(2**52), 2**52)))) * step
    if base is not None:
        codes = codes + (abs(base).view(f"i{width}").astype(np.int64) + stride // 2) // stride
        negative = negative ^ np.signbit(base)
    return ((codes + centre) * stride).astype(f"i{width}").view(f"f{width}") * np.where(negative, -1, 1)


CODECS = {
    **{function.__name__: function for function in (cast, quantize, natural, randomk, powersgd, sketch, bounded)},
    **dict.fromkeys(["qsgd", "ternary"], lambda size, codes, scale: double(codes) * scale),
    **dict.fromkeys(["topk", "threshold"], lambda size, indices, values: (indices, values)),
    "sign": lambda size, negative, scale: np.where(negative, -scale, scale),
    "codebook": lambda size, codes, centres: centres[codes],
}


@np.errstate(all="ignore")
def decode(codec, data, dtype, shape, base=None):
    pieces, element = chunks.Pieces(data), np.dtype(getattr(ml_dtypes, dtype, dtype))
    flags, frame, own = pieces.varint(), parts(pieces), parts(pieces)
    assert not pieces.data
    size, working = math.prod(shape), np.float64 if dtype == "float64" else np.float32
    places = frame.get("places", np.zeros(0, int))
    where = np.delete(np.arange(size), places) if flags & 1 else np.arange(size)
    if flags >> 1 == 2:
        own["base"] = np.where(np.isfinite(base), base.astype(working), working(0))
    values = CODECS[codec](len(where), **own)
    if isinstance(values, tuple):
        where, values = values
    values = (double(values) * frame["gain"] if "gain" in frame else values).astype(working).ravel()
    result = base.ravel().copy() if flags >> 1 == 1 else np.zeros(size, element)
    if flags >> 1 == 1:
        values = values + result[where].astype(working)
    most = working(ml_dtypes.finfo(element).max)
    result[where] = np.clip(values, -most, most).astype(element)
    result[places] = frame.get("kept", [])
    return result.reshape(shape)
