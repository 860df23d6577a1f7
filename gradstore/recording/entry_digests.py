"""Short digests of named trees, such as the optimizer's state of each weight. They detect accidents, not forgeries.

Each step hashes the optimizer's state twice, and it is larger than the weights. So tensors on the host use XXH3, which
is several times as fast as BLAKE3. If any tensor is on a GPU, all use BLAKE3, for which there are kernels.
"""

from collections.abc import Collection, Container, Iterator, Mapping
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from gradstore.recording.capture import Measure, measure_nothing
from gradstore.recording.loop import Watch
from gradstore.recording.weight_digests import checksums, digest_weights, with_unchanged
from gradstore.runtime.lazy import PendingMapping
from gradstore.values import scalars

DIGEST_BYTES = 8


class EntryDigests(NamedTuple):
    uses_blake3: bool
    by_name: Mapping[str, bytes]
    """Reading a digest may wait for the GPU."""

    def changed(self, before: "EntryDigests") -> list[str]:
        return [name for name, digest in self.by_name.items() if before.by_name.get(name) != digest]

    def packed(self, left_out: Collection[str]) -> bytes:
        names = sorted(filterfalse(left_out.__contains__, self.by_name))
        return b"".join(map(self.by_name.__getitem__, names))


class WatchedEntries:
    """The digests of entries of which few may change in a step, as in a mixture of experts."""

    def __init__(self, watch: Watch, measure: Measure) -> None:
        self._watch, self._measure = watch, measure
        self.known: EntryDigests | None = None
        """The result of the last `update`."""

    def changed(self, entries: Mapping[str, Any]) -> list[str]:
        """The entries that are new or differ from `known`. Waits for the GPU."""
        assert self.known
        return digest_entries(self._watch.suspects(entries), self._measure, self.known.uses_blake3).changed(self.known)

    def update(
        self, entries: Mapping[str, Any], uses_blake3: bool | None = None, only: Container[str] | None = None
    ) -> EntryDigests:
        """Pass `only` if it is certain that no other known entry has changed."""
        before, self.known = self.known, None
        if not before or before.uses_blake3:
            suspects = entries
        elif only is None:
            suspects = self._watch.suspects(entries)
        else:
            suspects = {name: each for name, each in entries.items() if name in only or name not in before.by_name}
        now = digest_entries(suspects, self._measure, uses_blake3)
        if now.uses_blake3 and len(suspects) < len(entries):  # a tensor has moved to a GPU
            now = digest_entries(suspects := entries, self._measure, True)
        if not now.uses_blake3:
            now = EntryDigests(False, with_unchanged(entries, before.by_name if before else {}, now.by_name))
        self._watch.remember(entries, suspects)
        self.known = now
        return now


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
    is_named = (
        isinstance(optimizer_state, Mapping) and set(map(type, optimizer_state)) <= {str} and "" not in optimizer_state
    )
    return optimizer_state if is_named else {"": optimizer_state}


def with_entries(optimizer_state: Any, changed: Mapping[str, Any], removed: list[str] | None = None) -> Any:
    """The optimizer's state with some of its entries replaced, and some removed."""
    if not changed and not removed:
        return optimizer_state
    entries = {name: each for name, each in entries_of(optimizer_state).items() if name not in (removed or ())}
    entries |= changed
    return entries.get("", entries)
