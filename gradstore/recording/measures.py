"""What a device reports about tensors that stay in its memory: digests, sampled values and statistics."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gradstore.values.dtypes import Spec

SAMPLES = 8
"""How many values of a weight are kept beside its digest."""


class Measured(NamedTuple):
    spec: Spec
    digest: bytes
    samples: bytes
    """The bytes of the elements at `probes.positions(size, SAMPLES)`."""
    statistics: tuple[float, float, float, int, int] | None
    """Norm, mean, largest magnitude, zeros and non-finite values, if they were asked for."""


Measure = Callable[[Mapping[str, Any], bool], Mapping[str, Measured]]
"""Takes leaves by name, and whether statistics are wanted. Starts work on those that a device can measure.

The result's keys are those leaves, and only a look at its values waits for the device. They describe the leaves as
they were at the call, and keep none of them alive.
"""


def measure_nothing(leaves: Mapping[str, Any], with_statistics: bool) -> Mapping[str, Measured]:
    """The `Measure` that leaves everything to the host."""
    return {}
