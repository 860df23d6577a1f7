"""Short digests of named trees, such as the optimizer's state of each weight. They detect accidents, not forgeries.

Each step hashes the optimizer's state twice, and it is larger than the weights. So tensors on the host use XXH3, which
is several times as fast as BLAKE3. If any tensor is on a GPU, all use BLAKE3, for which there are kernels.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from gradstore.recording.capture import Measure, measure_nothing
from gradstore.recording.weight_digests import checksums, digest_weights
from gradstore.runtime.lazy import PendingMapping
from gradstore.values import scalars

DIGEST_BYTES = 8


class EntryDigests(NamedTuple):
    uses_blake3: bool
    by_name: Mapping[str, bytes]
    """Reading a digest may wait for the GPU."""

    def changed(self, before: "EntryDigests") -> list[str]:
        return [name for name, digest in self.by_name.items() if before.by_name.get(name) != digest]

    def packed(self) -> bytes:
        return b"".join(self.by_name[name] for name in sorted(self.by_name))


def digest_entries(entries: Mapping[str, Any], measure: Measure, uses_blake3: bool | None = None) -> EntryDigests:
    """Pass `uses_blake3` to get digests that can be compared with earlier ones, wherever the tensors are now."""
    tensors: dict[str, Any] = {}
    rows = {name: list(_rows(entry, tensors)) for name, entry in entries.items()}
    on_device = {} if uses_blake3 is False else measure(tensors, False)
    uses_blake3 = uses_blake3 or bool(on_device)
    on_host = {key: each for key, each in tensors.items() if key not in on_device}
    if uses_blake3:
        hashes = {key: each.digest for key, each in digest_weights(on_host, measure_nothing).items()}
    else:
        hashes = checksums(on_host)

    def combine() -> dict[str, bytes]:
        known: dict[Any, Any] = hashes | {key: each.digest for key, each in on_device.items()}
        return {name: xxh3_64_digest(b"".join(known.get(row, row) for row in own)) for name, own in rows.items()}

    return EntryDigests(uses_blake3, PendingMapping(entries, combine))


def _rows(tree: Any, tensors: dict[str, Any]) -> Iterator[bytes | str]:
    """The bytes to hash, with a key of `tensors` in place of each tensor. The order of a dict's keys is ignored."""
    if isinstance(tree, Mapping):
        yield b"{%d" % len(tree)
        for key in sorted(tree, key=ascii):
            yield ascii(key).encode()
            yield from _rows(tree[key], tensors)
    elif isinstance(tree, list | tuple):
        yield b"[%d" % len(tree)
        for each in tree:
            yield from _rows(each, tensors)
    elif not isinstance(tree, np.number) and (scalar := scalars.as_scalar(tree)):
        yield ascii(scalar).encode()
    else:
        tensors[key := str(len(tensors))] = tree
        yield key


def entries_of(optimizer_state: Any) -> Mapping[str, Any]:
    """The parts of an optimizer's state that have a digest each. A state that is not a dict by name is one part."""
    is_named = isinstance(optimizer_state, Mapping) and all(type(key) is str and key for key in optimizer_state)
    return optimizer_state if is_named else {"": optimizer_state}


def with_entries(optimizer_state: Any, changed: Mapping[str, Any], removed: list[str] | None = None) -> Any:
    """The optimizer's state with some of its entries replaced, and some removed."""
    if not changed and not removed:
        return optimizer_state
    entries = {name: each for name, each in entries_of(optimizer_state).items() if name not in (removed or ())}
    entries |= changed
    return entries.get("", entries)
