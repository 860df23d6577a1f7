"""Data that exercises the codecs, and ways to compare, inspect and damage stores."""

import gc
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np

import gradstore
from gradstore.ipld.link import Link

ROOT = Path(__file__).parent.parent
TUNED = [np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)]


def assert_same(got, expected):
    """The same types, structure, order and bits."""
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_same(list(got.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        same_bits = got.tobytes() == expected.tobytes()  # apart, or pytest would diff megabytes
        assert same_bits
    elif isinstance(expected, float | complex):
        assert struct.pack("2d", got.real, got.imag) == struct.pack("2d", expected.real, expected.imag)
    else:
        assert got == expected


def words(array):
    return array.view(f"u{array.itemsize}")


def random_bits(rng, shape, dtype):
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return rng.integers(256, size=count, dtype=np.uint8).view(dtype).reshape(shape)


def gradient(rng, shape=(96, 160), dtype=np.float32):
    """Noise whose scale is a row's times a column's."""
    scale = np.exp(rng.normal(size=(shape[0], 1))) * np.exp(rng.normal(size=shape[1]))
    return (0.01 * scale * rng.normal(size=shape)).astype(dtype)


def low_rank(rng, shape=(96, 160), dtype=np.float32, rank=6, noise=0.02):
    """A gradient as a batch makes it: a sum of outer products of falling size, and some noise."""
    left, right = gradient(rng, (shape[0], 1), "f8"), gradient(rng, (1, shape[1]), "f8")
    product = rng.normal(size=(shape[0], rank)) / np.arange(1, rank + 1) @ rng.normal(size=(rank, shape[1]))
    return (100 * (abs(left) + 0.01) * (abs(right) + 0.01) * (product + noise * rng.normal(size=shape))).astype(dtype)


def factored_showcase(rng, dtype, shape=(64, 80)):
    """Three steps of tensors that between them take every path of `level=max`."""
    moving, velocity, steps = rng.normal(size=shape), rng.normal(size=shape), []
    rows, columns = rng.random((shape[0], 1)) < 0.7, rng.random(shape[1]) < 0.7
    rate = 1e-3 if dtype.itemsize > 2 else 1e-2
    for _ in range(3):
        moving = moving + rate * (velocity := velocity + 3 * rng.normal(size=(shape[0], 1)) * rng.normal(size=shape[1]))
        wild = low_rank(rng, shape, dtype)
        wild[0, :8] = [np.nan, np.inf, -np.inf, -0.0, 0.0, 6e-8, 1e-40, 60000]
        steps.append({
            "noisy": low_rank(rng, shape, dtype),
            "exact": low_rank(rng, shape, dtype, noise=0),
            "steep": low_rank(rng, shape, dtype, rank=12, noise=3e-4),
            "tiny": (low_rank(rng, shape) * 2.0**-72).astype(dtype),
            "dead units": np.where(rows & columns, low_rank(rng, shape, dtype), dtype.type(0)),
            "wild": wild,
            "clipped": (low_rank(rng, shape, ml_dtypes.bfloat16).astype("f4") * np.float32(0.37)).astype(dtype),
            "moving": moving.astype(dtype),
        })  # fmt: skip
    return steps


def clipped(rng, shape, precision=ml_dtypes.bfloat16):
    """A float32 gradient that was computed under autocast, and then scaled."""
    return gradient(rng, shape, precision).astype(np.float32) * np.float32(0.7312)


def trajectory(rng, steps, shape=(96, 160), dtype=np.float32, rate=None):
    """Weights under momentum."""
    rate = rate or (1e-3 if np.dtype(dtype).itemsize > 2 else 2e-2)
    weights, velocity, result = rng.normal(size=shape), rng.normal(size=shape), []
    for _ in range(steps):
        velocity = 0.9 * velocity + 0.3 * rng.normal(size=shape)
        weights = weights + rate * velocity
        result.append(weights.astype(dtype))
    return result


def nudged(rng, array, share):
    """A copy in which some values have moved to a neighbouring float."""
    result = array.copy()
    words(result)[rng.random(array.shape) < share] += 1
    return result


def showcase(rng, dtype, shape=(96, 160)):
    """Three steps of tensors that between them take every lossless mode."""
    moving, still, half_frozen = (
        trajectory(rng, 3, shape, dtype),
        gradient(rng, shape, dtype),
        trajectory(rng, 3, shape, dtype),
    )
    rows, columns, steps = rng.random((shape[0], 1)) < 0.7, rng.random(shape[1]) < 0.7, []
    for step in range(3):
        wild = moving[step].copy()
        wild[0, :8] = [np.nan, np.inf, -np.inf, -0.0, 0.0, 6e-8, 1e-30, 60000]
        mixed = gradient(rng, shape, np.float32)
        mixed[::2] = mixed[::2].astype(ml_dtypes.bfloat16)
        still = nudged(rng, still, 0.03)
        steps.append({
            "noise": gradient(rng, shape, dtype),
            "positive": abs(gradient(rng, shape, dtype)),
            "relu": gradient(rng, shape, dtype) * (rng.random(shape) < 0.6).astype(dtype),
            "dead units": np.where(rows & columns, gradient(rng, shape, dtype), dtype.type(0)),
            "autocast": gradient(rng, shape, ml_dtypes.bfloat16).astype(dtype),
            "clipped": np.where(rng.random(shape) < 0.01, gradient(rng, shape), clipped(rng, shape)).astype(dtype),
            "mixed": mixed.astype(dtype),
            "codebook": rng.choice(rng.normal(size=9), shape).astype(dtype),
            "zeros": np.zeros(shape, dtype),
            "bits": random_bits(rng, shape, dtype),
            "counts": (rng.integers(200, size=shape) + (rng.integers(3, size=shape) << 16)).astype(np.int32),
            "moving": moving[step],
            "coarse": moving[step].astype(ml_dtypes.bfloat16).astype(dtype),
            "wild": wild,
            "few moved": still,
            "half frozen": np.where(rows, half_frozen[step], half_frozen[0]),
        })  # fmt: skip
    return steps


def cold(store, **options):
    """Another handle on the store, with nothing cached."""
    return gradstore.open(store.path, "r", **options)


def snapshot(store):
    """Every key and value in the store's database."""
    return store._database.transact(lambda txn: {bytes(key): bytes(value) for key, value in txn.cursor()})


def overwrite(store, key, value):
    """Change the database behind the store's back; None deletes."""
    store._database.transact(lambda txn: txn.delete(key) if value is None else txn.put(key, value), write=True)


def block_key(link):
    return b"b" + (link.binary if isinstance(link, Link) else bytes(link))[::-1]


def flip(store, key, at=-1):
    data = bytearray(snapshot(store)[key])
    data[at] ^= 1
    overwrite(store, key, bytes(data))


def entry_of(store, revision, name=""):
    content = store.info(revision)._node.value
    return content.entry(content.schema.tensors[name].arrays[0])


def first_block(store, revision, name=""):
    return entry_of(store, revision, name).read_chunks(store._database)[0].block


def python(code, *arguments, **options):
    """Run code in a new interpreter, and return what it printed."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@contextmanager
def hiding_the_heap():
    """`record_all` searches the heap, where other tests have left their models and optimizers."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
