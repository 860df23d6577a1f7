"""Copy CUDA tensors to the host through a bounded pool of pinned buffers.

A copy has two stages. The GPU writes to a pinned buffer in stream order, so later work on that stream cannot change
the result, and no thread waits. The first thread that needs the values, or the buffer, moves them to ordinary memory.
"""

from collections import deque
from collections.abc import Callable
from itertools import islice

import numpy as np
import torch

from gradstore.runtime import workers
from gradstore.runtime.mutex import Mutex
from gradstore.runtime.threads import default_threads
from gradstore.values.dtypes import Array

BUFFER_BYTES = 8 << 20
MAX_BUFFERS = 32
ALIGNMENT = 256


class _Transfer:
    """Bytes on their way from the GPU, through part of a pinned buffer, to their destination."""

    def __init__(self, data: torch.Tensor, staging: torch.Tensor, destination: Array) -> None:
        staging.copy_(data, non_blocking=True)
        self._arrived = torch.cuda.Event(blocking=True)  # a thread that waits for it sleeps, and does not spin
        self._arrived.record(torch.cuda.current_stream(data.device))
        self._staging, self._lock = staging, Mutex()
        self.destination: Array | None = destination
        """None once the transfer is finished."""

    def finish(self) -> None:
        with self._lock:
            if self.destination is not None:
                self._arrived.synchronize()
                np.copyto(self.destination, self._staging.numpy())
                self.destination = None


class _Buffer:
    def __init__(self, memory: torch.Tensor) -> None:
        self.memory, self.used = memory, 0
        self.transfers: list[_Transfer] = []

    def finish(self) -> None:
        for transfer in self.transfers:
            transfer.finish()


_buffers: deque[_Buffer] = deque()  # from the oldest to the one that is being filled
_filling = Mutex()


def start_copy(data: torch.Tensor) -> Callable[[], Array]:
    """Start to copy a vector of bytes on the current stream. Returns a function that waits for the copy.

    This call itself waits only while every buffer of the pool is in use.
    """
    result, transfers, at = np.empty(len(data), np.uint8), [], 0
    with _filling:
        while at < len(result):
            buffer = _buffer_with_room()
            size = min(len(result) - at, BUFFER_BYTES - buffer.used)
            staging = buffer.memory[buffer.used : buffer.used + size]
            buffer.used += size + -size % ALIGNMENT
            transfers.append(_Transfer(data[at : at + size], staging, result[at : at + size]))
            buffer.transfers.append(transfers[-1])
            at += size

    def wait() -> Array:
        for transfer in transfers:
            transfer.finish()
        return result

    return wait


def _buffer_with_room() -> _Buffer:
    if _buffers and _buffers[-1].used < BUFFER_BYTES:
        return _buffers[-1]
    if len(_buffers) >= MAX_BUFFERS and not _is_free(_buffers[0]):
        older_half = islice(_buffers, MAX_BUFFERS // 2)  # meanwhile the GPU goes on filling the other half
        workers.run([workers.Job(BUFFER_BYTES, each.finish) for each in older_half], default_threads())
    if _buffers and _is_free(_buffers[0]):
        memory = _buffers.popleft().memory
    else:
        with torch.inference_mode(False):  # an inference tensor cannot be written outside inference mode
            memory = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    _buffers.append(_Buffer(memory))
    return _buffers[-1]


def _is_free(buffer: _Buffer) -> bool:
    return all(transfer.destination is None for transfer in buffer.transfers)
