"""Detect optimizer steps inside CUDA graphs. Replaying a graph runs no Python, so no hook sees those steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gradstore.recording.run import State
from gradstore.recording.weight_digests import digest_weights
from gradstore.torch.device.measuring import measure
from gradstore.torch.intercepting import intercepting

STEP_IN_GRAPH = (
    "a CUDA graph updates the weights, and gradstore cannot see the steps that its replays make: they are neither "
    "counted nor recorded. Capture only the forward and backward pass, and call optimizer.step() outside the graph"
)


def is_capturing() -> bool:
    """Whether CUDA work that this thread starts now is captured into a graph instead of being run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextmanager
def watching(
    before_capture: Callable[[], None], read_state: Callable[[], State | None], on_update: Callable[[], None]
) -> Iterator[None]:
    """Call `before_capture` before any graph is captured, and `on_update` after each replay of a training graph.

    A graph counts as training if its first replay changes the weights or the optimizer's state. That test also covers
    graphs that were captured before this call. No graph is tested while `read_state` returns None.
    """
    trains: WeakKeyDictionary[torch.cuda.CUDAGraph, bool] = WeakKeyDictionary()

    def capture(begin: Callable[..., None], graph: torch.cuda.CUDAGraph, *arguments: Any, **options: Any) -> None:
        before_capture()
        trains.pop(graph, None)
        begin(graph, *arguments, **options)

    def replay(run: Callable[..., None], graph: torch.cuda.CUDAGraph) -> None:
        state = None if graph in trains or is_capturing() else read_state()
        before = state and _digests(state)
        run(graph)
        if state:
            trains[graph] = _digests(state) != before
        if trains.get(graph):
            on_update()

    with (
        intercepting(torch.cuda.CUDAGraph, "capture_begin", capture),
        intercepting(torch.cuda.CUDAGraph, "replay", replay),
    ):
        yield


def _digests(state: State) -> list[bytes]:
    state_values = (each for own in state["optimizer"].values() if isinstance(own, dict) for each in own.values())
    tensors = (each for each in (*state["weights"].values(), *state_values) if getattr(each, "is_cuda", False))
    digests = digest_weights({str(index): each for index, each in enumerate(tensors)}, measure)
    return [each.digest for each in digests.values()]
