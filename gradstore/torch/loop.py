"""A PyTorch training loop as the collectors see it, and the base class of collectors that need their own hooks."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradstore.recording.options import Options
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Loop
from gradstore.runs.ranks import Rank
from gradstore.torch import shards
from gradstore.torch.device import generators, placement, switches
from gradstore.torch.live import LiveModel, plain_defaults
from gradstore.torch.rules import TorchRules, class_name


class TorchLoop(Loop):
    rules: TorchRules

    def __init__(self, model: nn.Module, optimizer: Optimizer, options: Options, rank: Rank | None) -> None:
        self.optimizer, self.live = optimizer, LiveModel(model, optimizer)
        rules = TorchRules(optimizer, self.live.devices())
        rules.devices = self.live.trained_devices()
        super().__init__(self.live.state(), rules, options, rank)
        self._raw_defaults: list[Any] = []
        self._defaults: dict[str, Any] = {}

    def refresh(self) -> None:
        """Pick up parameters that have been added, replaced or moved since the last update."""
        self.live = self.live.refreshed()
        self.rules.devices = self.live.trained_devices()

    def read_state(self) -> State:
        return self.live.refreshed().state()

    def read_settings(self) -> Any:
        return {"groups": self.live.refreshed().groups()}

    def read_random_state(self) -> dict[str, Any]:
        return super().read_random_state() | generators.read(set(self.live.devices().values()))

    def read_environment(self) -> dict[str, Any]:
        layouts = {name: placement.layout_of(shards.local(weight)) for name, weight in self.live.weights.items()}
        environment = {
            "optimizer": class_name(self.optimizer),
            "defaults": self._read_defaults(),
            "threads": torch.get_num_threads(),
            "layouts": {name: layout for name, layout in layouts.items() if layout != placement.PLAIN},
            "aliases": self.live.aliases(),
        }
        if any(device != "cpu" for device, _ in layouts.values()):
            environment["placements"] = placement.GroupPlacement.of_groups(self.optimizer)
            environment["switches"] = switches.read()
        return environment | ({"shards": True} if self.live.sharded else {})

    def _read_defaults(self) -> dict[str, Any]:
        """Cached until a default is replaced, because reading a learning rate from a GPU tensor waits for the GPU."""
        raw = list(self.optimizer.defaults.values())
        if list(map(id, raw)) != list(map(id, self._raw_defaults)):
            self._raw_defaults, self._defaults = raw, plain_defaults(self.optimizer)
        return self._defaults


class TorchCollector(Collector):
    """A collector that can also observe the forward and backward pass. It adds its hooks' handles to `hooks`."""

    loop: TorchLoop

    def hook_model(self, hooks: ExitStack) -> None:
        """Called once, when recording begins."""

    def hook_weight(self, name: str, weight: torch.Tensor, hooks: ExitStack) -> None:
        """Called once for each trainable weight, including those that are added or unfrozen later."""
