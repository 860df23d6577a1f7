"""Collect fingerprints of this rank's own gradients, before an all-reduce mixes them with those of other ranks."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from gradstore.recording.capture import Captured, fingerprint_of
from gradstore.recording.step import Step
from gradstore.runs.attachments import LOCAL
from gradstore.torch import shards
from gradstore.torch.loop import TorchCollector, TorchLoop
from gradstore.torch.objects import is_plain


class LocalGradients(TorchCollector):
    """Each backward pass is fingerprinted separately, because `.grad` may already hold a sum over all ranks."""

    def __init__(self, loop: TorchLoop, is_wanted: Callable[[str], bool]) -> None:
        self.loop, self._is_wanted = loop, is_wanted
        self._passes: list[dict[str, Callable[[], Any]]] = []
        self._of_step: list[dict[str, Callable[[], Any]]] = []  # those before the step's earlier updates
        self._passes_seen = Counter[str]()
        self._hooked: dict[str, tuple[torch.Tensor, RemovableHandle]] = {}

    def hook_model(self, hooks: ExitStack) -> None:
        """FSDP computes the gradient of an unsharded weight, which replaces the shard only in the forward pass."""
        names = {id(shard): name for name, shard in self.loop.live.sharded.items()}
        for module in shards.fsdp_modules(self.loop.live.model):
            slots = [
                (owner, key, names[id(shard)], shard)
                for owner in module.modules()
                for key, shard in owner.named_parameters(recurse=False, remove_duplicate=False)
                if id(shard) in names
            ]
            hook = torch.compiler.disable(partial(self._hook_unsharded_weights, slots))
            hooks.enter_context(module.register_forward_pre_hook(hook))
        hooks.callback(self._unhook)

    def hook_weight(self, name: str, weight: torch.Tensor, hooks: ExitStack) -> None:
        self._hook(name, weight)

    def after_update(self, step: Step) -> None:
        passes = self._of_step = (self._of_step if step.call else []) + self._passes
        self._passes, self._passes_seen = [], Counter()

        def finish(step: Step) -> None:
            step.attach(LOCAL, Captured([{name: read() for name, read in each.items()} for each in passes]))

        if passes:
            step.finishers.append(finish)

    def _hook_unsharded_weights(self, slots: list[tuple[nn.Module, str, str, torch.Tensor]], *_: object) -> None:
        for owner, key, name, shard in slots:
            if (weight := getattr(owner, key)) is not shard and weight is not None:
                self._hook(name, weight)

    def _hook(self, name: str, weight: torch.Tensor) -> None:
        earlier, handle = self._hooked.get(name, (None, None))
        if weight is not earlier and weight.requires_grad:
            if handle:
                handle.remove()
            self._hooked[name] = weight, weight.register_hook(partial(self._fingerprint, name))

    def _unhook(self) -> None:
        for _, handle in self._hooked.values():
            handle.remove()

    def _fingerprint(self, name: str, gradient: torch.Tensor | None) -> None:
        if is_plain(shards.local(gradient)) and self._is_wanted(name):
            if self._passes_seen[name] == len(self._passes):
                self._passes.append({})
            fingerprint = fingerprint_of(shards.local(gradient), f"the gradient of {name!r}", self.loop.rules.measure)
            self._passes[self._passes_seen[name]][name] = fingerprint
            self._passes_seen[name] += 1
