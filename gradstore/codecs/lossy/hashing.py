"""Random numbers that decoding may rely on: they are part of the format, where a library's stream could change."""

import numpy as np

from gradstore.runtime.deferred import deferred_kernel
from gradstore.values.dtypes import Array

u64 = np.uint64


def draws(seed: int, first: int, count: int, limit: int, growth: int = 0) -> Array:
    """SplitMix64's outputs from number `first` on, each modulo a limit that grows by `growth` from one to the next."""
    out = np.empty(count, np.int64)
    _draw(u64(seed), u64(first), u64(limit), u64(growth), out)
    return out


@deferred_kernel
def _draw(seed: np.uint64, first: np.uint64, limit: np.uint64, growth: np.uint64, out: Array) -> None:
    for i in range(len(out)):
        z = seed + (first + u64(i) + u64(1)) * u64(0x9E3779B97F4A7C15)
        z = (z ^ z >> u64(30)) * u64(0xBF58476D1CE4E5B9)
        z = (z ^ z >> u64(27)) * u64(0x94D049BB133111EB)
        out[i] = (z ^ z >> u64(31)) % (limit + u64(i) * growth)
