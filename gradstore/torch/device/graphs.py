"""Record beside CUDA graphs. The replay of a graph runs no Python, so no hook sees a step inside it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gradstore.torch.intercepting import intercepting

STEP_IN_GRAPH = (
    "a CUDA graph updates the weights, and gradstore cannot see the steps that its replays make: they are neither "
    "counted nor recorded. Capture only the forward and backward pass, and call optimizer.step() outside the graph"
)


def is_capturing() -> bool:
    """Whether CUDA work that this thread starts now goes into a graph, and does not run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextmanager
def watching(
    before_capture: Callable[[], None], read_state: Callable[[], object], on_update: Callable[[], None]
) -> Iterator[None]:
    """Call `before_capture` as any capture begins, and `on_update` after each replay of a graph that trains.

    A graph trains if its first replay changes what `read_state` returns. That finds graphs from before this call too.
    """
    trains: WeakKeyDictionary[torch.cuda.CUDAGraph, bool] = WeakKeyDictionary()

    def capture(begin: Callable[..., None], graph: torch.cuda.CUDAGraph, *arguments: Any, **options: Any) -> None:
        before_capture()
        trains.pop(graph, None)
        begin(graph, *arguments, **options)

    def replay(run: Callable[..., None], graph: torch.cuda.CUDAGraph) -> None:
        before = None if graph in trains or is_capturing() else read_state()
        run(graph)
        if before is not None:
            trains[graph] = read_state() != before
        if trains.get(graph):
            on_update()

    with (
        intercepting(torch.cuda.CUDAGraph, "capture_begin", capture),
        intercepting(torch.cuda.CUDAGraph, "replay", replay),
    ):
        yield
