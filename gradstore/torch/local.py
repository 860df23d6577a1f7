"""Fingerprint this rank's own gradients, before a collective mixes them with those of the other ranks."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from gradstore.recording.capture import fingerprint_of
from gradstore.torch import shards
from gradstore.torch.device.measuring import measure
from gradstore.torch.live import Live


class LocalGradients:
    """Takes each backward pass apart from the others: `.grad` may already hold a sum over all ranks."""

    def __init__(self, is_wanted: Callable[[str], bool]) -> None:
        self._is_wanted = is_wanted
        self._passes: list[dict[str, Callable[[], Any]]] = []
        self._counts = Counter[str]()
        self._hooks: dict[str, tuple[torch.Tensor, RemovableHandle]] = {}

    def take(self) -> list[dict[str, Callable[[], Any]]]:
        """For each pass since the last call, functions that give its fingerprints, in the order in which they came."""
        passes, self._passes, self._counts = self._passes, [], Counter()
        return passes

    def hook(self, name: str, weight: torch.Tensor) -> None:
        earlier, handle = self._hooks.get(name, (None, None))
        if weight is not earlier and weight.requires_grad:
            if handle:
                handle.remove()
            self._hooks[name] = weight, weight.register_hook(partial(self._note, name))

    @contextmanager
    def attached(self, live: Live) -> Iterator[None]:
        """FSDP's backward pass meets no shard, but the whole weight that stood in its place in the forward pass."""
        names = {id(each): name for name, each in live.sharded.items()}
        with ExitStack() as hooks:
            for module in shards.fsdp_modules(live.model):
                places = [
                    (owner, key, names[id(each)], each)
                    for owner in module.modules()
                    for key, each in owner._parameters.items()
                    if id(each) in names
                ]
                hook = torch.compiler.disable(partial(self._hook_whole_weights, places))
                hooks.enter_context(module.register_forward_pre_hook(hook))
            try:
                yield
            finally:
                for _, handle in self._hooks.values():
                    handle.remove()

    def _hook_whole_weights(self, places: list[tuple[nn.Module, str, str, torch.Tensor]], *_: object) -> None:
        for owner, key, name, shard in places:
            if (shown := owner._parameters[key]) is not shard and shown is not None:
                self.hook(name, shown)

    def _note(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None and self._is_wanted(name):
            if self._counts[name] == len(self._passes):
                self._passes.append({})
            self._passes[self._counts[name]][name] = fingerprint_of(
                shards.local(gradient), f"the gradient of {name!r}", measure
            )
            self._counts[name] += 1
