"""Launch the kernels on a batch of tensors, on a side stream, and copy their results to the host."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
import triton.language as tl

from gradstore.codecs.lossless.probes import positions
from gradstore.recording.capture import SAMPLES, Measured
from gradstore.torch.device import addressing, hashing, statistics
from gradstore.values import pinned
from gradstore.values.dtypes import Array, DType, Spec
from gradstore.values.words import digest_header

LANES = 128
"""Threads in a block of the hashing kernels."""

DIGEST_BYTES = 32
SAMPLE_BYTES = 16 * SAMPLES  # complex128 is PyTorch's widest dtype

_OPTIONS = {"enable_fp_fusion": True}  # Triton warns if this is left to its default, which differs between releases
_NUMBER_TYPES = {
    "bcomplex32": "bfloat16",
    "complex32": "float16",
    "complex64": "float32",
    "complex128": "float64",
    "bits16": "uint16",
}


def launch(
    tensors: Sequence[torch.Tensor], specs: tuple[Spec, ...], with_statistics: bool
) -> Callable[[], list[Measured]]:
    """Start measuring contiguous, non-empty tensors of one dtype on one device.

    The current stream waits until the tensors have been read, since its next kernel may overwrite them. It does not
    wait for the tree merge, the combined statistics or the copy to the host. The returned function waits for those.
    """
    device = tensors[0].device
    streams = torch.get_device_module(device)
    current, side = streams.current_stream(device), _side_stream(device)
    with streams.stream(side):
        batch = _batch(specs, device)
        addresses = _upload(np.array([each.data_ptr() for each in tensors], np.int64), device)
        side.wait_stream(current)
        try:
            nodes, samples = batch.hash_chunks(addresses), batch.gather_samples(addresses)
            parts = batch.measure_parts(addresses) if with_statistics else None
        finally:
            current.wait_stream(side)
        columns = [batch.merge_trees(nodes), samples, *([] if parts is None else [batch.combine_parts(parts)])]
        results = torch.cat([each.view(torch.uint8) for each in columns], dim=1).view(-1)
        wait = pinned.start_copy(results) if results.is_cuda else results.numpy
    return lambda: list(map(_measured, specs, wait().reshape(len(specs), -1)))


def _measured(spec: Spec, row: Array) -> Measured:
    data, numbers = row.tobytes(), row[DIGEST_BYTES + SAMPLE_BYTES :].view("<f8").tolist()
    samples = data[DIGEST_BYTES : DIGEST_BYTES + min(spec.nbytes, SAMPLES * spec.dtype.itemsize)]
    found = (numbers[0], numbers[1], numbers[2], int(numbers[3]), int(numbers[4])) if numbers else None
    return Measured(spec, data[:DIGEST_BYTES], samples, found)


class _Batch:
    """The tables that the kernels need for tensors of given dtypes and shapes. They stay on the device."""

    def __init__(self, specs: tuple[Spec, ...], device: torch.device) -> None:
        self._count, self._dtype, self._device = len(specs), specs[0].dtype, device
        headers = np.array([digest_header(spec) for spec in specs])
        header_sizes, self._header_words = np.strings.str_len(headers), -(-headers.itemsize // 4)
        lengths = np.array([math.prod(spec.shape) for spec in specs], np.int64)
        sizes = lengths * self._dtype.itemsize
        chunks = -(-(header_sizes + sizes) // hashing.CHUNK_BYTES.value)
        levels = range(1, int(chunks.max() - 1).bit_length() + 1)
        node_starts = _starts(np.array([chunks, *((chunks + (1 << level - 1) - 1) >> level for level in levels)]))
        part_starts = _starts(-(-lengths // statistics.PART_ELEMENTS.value))
        self._nodes_by_level, self._parts = node_starts[:, -1].tolist(), int(part_starts[-1])

        self._headers = _upload(headers.astype(f"S{4 * self._header_words}").view(np.uint8), device)
        self._header_sizes, self._lengths, self._sizes, self._node_starts, self._part_starts = (
            _upload(each, device) for each in (header_sizes, lengths, sizes, node_starts, part_starts)
        )
        self._sample_offsets = _upload(np.array([_sample_offsets(spec) for spec in specs]), device)
        self._byte_values = _upload(_byte_values(self._dtype), device)

    def hash_chunks(self, addresses: torch.Tensor) -> torch.Tensor:
        nodes = self._empty(self._nodes_by_level[0], 8, torch.int32)
        headers = self._headers, self._header_sizes, self._header_words
        hashing.hash_chunks[(math.ceil(len(nodes) / LANES),)](
            addresses, self._sizes, *headers, self._node_starts, self._count, nodes, LANES, **_OPTIONS
        )
        return nodes

    def merge_trees(self, nodes: torch.Tensor) -> torch.Tensor:
        for level, parents in enumerate(self._nodes_by_level[1:], 1):
            hashing.merge_level[(math.ceil(parents / LANES),)](
                self._node_starts, self._count, level, nodes, LANES, **_OPTIONS
            )
        return nodes.index_select(0, self._node_starts[0, :-1])

    def gather_samples(self, addresses: torch.Tensor) -> torch.Tensor:
        samples = self._empty(self._count, SAMPLE_BYTES, torch.uint8)
        addressing.gather_bytes[(self._count,)](addresses, self._sample_offsets, samples, SAMPLE_BYTES, **_OPTIONS)
        return samples

    def measure_parts(self, addresses: torch.Tensor) -> torch.Tensor:
        parts = self._empty(self._parts, 5, torch.float64)
        statistics.measure_parts[(self._parts,)](
            addresses,
            self._lengths,
            self._part_starts,
            self._count,
            self._byte_values,
            parts,
            *number_type(self._dtype),
            **_OPTIONS,
        )
        return parts

    def combine_parts(self, parts: torch.Tensor) -> torch.Tensor:
        rows = self._empty(self._count, 5, torch.float64)
        statistics.combine_parts[(self._count,)](self._lengths, self._part_starts, parts, rows, **_OPTIONS)
        return rows

    def _empty(self, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(rows, columns, dtype=dtype, device=self._device)


_batch = lru_cache(256)(_Batch)


def number_type(dtype: DType) -> tuple[Any, bool]:
    """The Triton type that `measure_parts` reads for a dtype, and whether an element is two such numbers."""
    name = "uint8" if dtype.itemsize == 1 else _NUMBER_TYPES.get(dtype.name, dtype.name)
    return getattr(tl, name), "complex" in dtype.name


def _starts(counts: Array) -> Array:
    """The exclusive prefix sums along the last axis, followed by the total."""
    return np.cumulative_sum(counts, axis=-1, include_initial=True)


def _sample_offsets(spec: Spec) -> Array:
    size = spec.dtype.itemsize
    return np.resize(positions(math.prod(spec.shape), SAMPLES)[:, None] * size + np.arange(size), SAMPLE_BYTES)


def _byte_values(dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtype.numpy if dtype.itemsize == 1 else np.uint8).astype(np.float64)


def _upload(array: Array, device: torch.device) -> torch.Tensor:
    """Copy through pinned memory, since a copy from pageable memory may wait for the stream."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@cache
def _side_stream(device: torch.device) -> Any:
    """A high-priority stream, so that the small final kernels do not queue behind the next forward pass."""
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        return torch.get_device_module(device).Stream(priority=-1)
